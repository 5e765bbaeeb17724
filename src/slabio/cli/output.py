"""What the command prints. Text from files passes through `printable`, and never through markup."""

from __future__ import annotations

import io
import os
import re
import shlex
import sys
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout

from slabio.activity import format_size
from slabio.parallel.environment import launcher
from slabio.parallel.protocol import describe
from slabio.structs import dataclass

_RANK_VARIABLES = (
    "OMPI_COMM_WORLD_RANK",
    "PMI_RANK",
    "PMI_ID",
    "PMIX_RANK",
    "MV2_COMM_WORLD_RANK",
    "PALS_RANKID",
    "ALPS_APP_PE",
    "SLURM_PROCID",
)
flags: list[str] = []
"""The flags of the running subcommand."""
# A keyword argument in a message, with its value. Quoted text is the user's, and is passed over.
_KEYWORD = re.compile(
    r"""(?<!\w)'[^']*'|(?<![^ (])([a-z_]+)=("[^"]*"|'[^']*'|\([^()]*\)|\[[^]]*]|{[^}]*}|[\w.-]*?)"""
    r"(?=[,;:.)]?(?: |$))"
)
_OWN_FLAGS = {'mode="w"': "--overwrite", 'mode="a"': "--add", 'decode="mask"': "--mask"}


def launched_rank() -> int:
    """Return this process's rank from the launcher's variables, without starting MPI."""
    given = (os.environ.get(name, "") for name in _RANK_VARIABLES)
    return next((int(rank) for rank in given if rank.isdecimal()), 0) if launcher() else 0


@contextmanager
def from_first_rank() -> Iterator[None]:
    """Discard stdout and stderr on all ranks but the first."""
    with ExitStack() as stack:
        if launched_rank():
            nowhere = stack.enter_context(open(os.devnull, "w"))
            stack.enter_context(redirect_stdout(nowhere))
            stack.enter_context(redirect_stderr(nowhere))
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        yield


def printable(text: object) -> str:
    """Return text on one line, with control and direction characters escaped."""
    return "".join(
        c if c.isprintable() or unicodedata.category(c) == "Zs" else ascii(c)[1:-1]
        for c in str(text)
    )


def say(line: str = "") -> None:
    print(printable(line))


def complain(message: str) -> None:
    print(f"slabio: {printable(message)}", file=sys.stderr, flush=True)


def warn(message: str) -> None:
    complain(f"warning: {with_flags(message)}")


def explain(error: BaseException) -> str:
    """Return an error's message for the command line, with keyword arguments turned into flags."""
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    message = re.sub(r"^\[Errno \d+\] | \(on rank 0\)$", "", describe(error))
    return with_flags(message)


def with_flags(message: str) -> str:
    """Rewrite the keyword arguments that a message of the library names as the command's flags."""
    return _KEYWORD.sub(_as_flag, message)


def _as_flag(found: re.Match[str]) -> str:
    from slabio.file_formats import registry

    name, value = found.groups()
    if name is None:
        return found[0]
    formats = list(registry.built_in())
    flag = _OWN_FLAGS.get(found[0].replace("'", '"'), f"--{name.replace('_', '-')}")
    if any(name in format.read_options for format in formats):
        return f"--read {shlex.quote(found[0])}"
    if flag not in flags:
        writes = "--write" in flags and any(name in format.write_options for format in formats)
        return f"--write {shlex.quote(found[0])}" if writes else found[0]
    if value == "False":
        return flag.replace("--", "--no-")
    if value in ("", "True") or flag in _OWN_FLAGS.values():
        return flag
    # ("y", "x") becomes y,x, and {"row": slice(-1)} becomes row=:-1.
    value = re.sub(r"slice\((-?\d+)\)", r":\1", value.replace(": ", "="))
    return " ".join([flag, re.sub(r"""[ "'(){}]""", "", value)])


def table(rows: Sequence[Sequence[object]], indent: str = "") -> list[str]:
    """Return lines with aligned columns. Nothing is cut or wrapped, so they can be searched."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    padded = (
        [cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        for row in cells
    )
    return [indent + "  ".join(row).rstrip() for row in padded]


def _width(text: str) -> int:
    """Return the columns that text takes on a terminal."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


@dataclass
class Progress:
    """A callback for the work done and its total, which keeps the last of both."""

    draw: Callable[[int, int], None] = lambda done, total: None
    done: int = 0
    total: int = 0

    def __call__(self, done: int, total: int) -> None:
        self.done, self.total = done, total
        self.draw(done, total)


@contextmanager
def progress_bar(label: str, shown: bool | None, unit: str = "") -> Iterator[Progress]:
    """Show the work in bytes, unless `unit` names another. By default only on a terminal."""
    if launched_rank() or not (sys.stderr.isatty() if shown is None else shown):
        yield Progress()
        return
    from rich import progress
    from rich.console import Console
    from rich.table import Column

    bar = progress.Progress(
        progress.TextColumn(
            "{task.description}", markup=False, table_column=Column(max_width=24, no_wrap=True)
        ),
        progress.BarColumn(bar_width=None),
        progress.MofNCompleteColumn() if unit else progress.DownloadColumn(binary_units=True),
        progress.TextColumn("{task.fields[speed]}"),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
        console=Console(stderr=True, force_terminal=True),
        transient=True,
        redirect_stdout=False,
    )
    task = bar.add_task(printable(label), total=None, speed="")

    def advance(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        if speed := bar.tasks[0].speed:
            bar.update(task, speed=f"{speed:.0f} {unit}/s" if unit else f"{format_size(speed)}/s")

    with bar:
        yield Progress(advance)
