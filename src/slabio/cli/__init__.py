"""The ``slabio`` command.

``app`` declares the subcommands and ``arguments`` parses their values. A subcommand's module is
imported when it runs. All ranks run the same code, and only rank 0 prints.
"""

from __future__ import annotations

import atexit
import gc
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress

from slabio.cli import output, process

ERROR = 2


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    if arguments is None:
        # At its exit Python searches all modules' objects for cycles, which takes a tenth of the
        # time of a short command. Every file is closed by then.
        atexit.register(gc.freeze)
        gc.set_threshold(50_000)  # Imports make many objects, and no garbage.
    with output.from_first_rank(), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: output.warn(str(message))
        try:
            with process.command():
                status = _dispatch(sys.argv[1:] if arguments is None else arguments)
            sys.stdout.flush()
        except process.Stopped as stop:
            number = signal.Signals[str(stop).split()[0]]
            output.complain(process.SIGNALS[number])
            return 128 + number
        except BrokenPipeError:
            # The pipe's reader has exited. Redirect stdout, or Python's flush at exit fails again.
            with suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), sys.stdout.fileno())
            return 141
        except Exception as error:
            if os.environ.get("SLABIO_TRACEBACK"):
                raise
            output.complain(f"error: {output.explain(error)}")
            return ERROR
        return status


def _dispatch(arguments: Sequence[str]) -> int:
    import click

    from slabio.cli.app import app

    try:
        with app.make_context("slabio", list(arguments) or ["--help"]) as context:
            return int(app.invoke(context))
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else "slabio"
        output.complain(f"error: {error.format_message().rstrip('.')}; see {path} --help")
        # MPI has not started, and some launchers kill all ranks as soon as one of them fails.
        return ERROR if output.launched_rank() == 0 else 0
