"""The ranks of one command, and how a signal stops them all without leaving files behind.

The library defers the handler of Ctrl-C until it can clean up, and then raises on all ranks.
SIGTERM and SIGHUP get the same handler here, and so the same treatment.
"""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from slabio.parallel import interrupts
from slabio.parallel.comm import Comm, team_of
from slabio.parallel.environment import launcher
from slabio.parallel.launch import world

SIGNALS: dict[int, str] = {
    signal.SIGINT: "interrupted",
    signal.SIGTERM: "terminated",
    signal.SIGHUP: "hung up",
}
"""The signals that end a command, each with the word that reports it."""


class Stopped(BaseException):
    """A signal has ended the command. The message, which is what other ranks get, is its name."""


_until_the_end = ExitStack()


@contextmanager
def command() -> Iterator[None]:
    """Run a subcommand with the signal handlers installed."""
    with _signals_handled(), _until_the_end:
        if launcher():
            # A rank that left before MPI had started would leave the others waiting for it.
            _until_the_end.enter_context(interrupts.held())
        yield


def ranks() -> Comm:
    """Return all launched ranks. Until the command ends, an error on one is raised on all."""
    comm = world()
    _until_the_end.enter_context(team_of(comm).together())
    return comm


@contextmanager
def _signals_handled() -> Iterator[None]:
    before: dict[int, Any] = {number: signal.getsignal(number) for number in SIGNALS}
    received = []

    def stop(number: int, _: object) -> None:
        if before[number] is signal.SIG_IGN:  # As under nohup.
            return
        received.append(number)
        # Both scheduler and launcher may send a signal, and a second must not end the clean-up.
        if len(received) == 1 or number == signal.SIGINT:
            raise Stopped(signal.Signals(received[0]).name)

    try:
        for number in SIGNALS:
            signal.signal(number, stop)
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
