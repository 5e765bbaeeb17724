"""The ranks of one command, and how a signal stops them all without leaving files behind.

The library holds Ctrl-C back until it can be cleared up after, and then raises on all ranks. So
the other signals that ask for an end are turned into that one.
"""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import ClassVar

from slabio.parallel import interrupts
from slabio.parallel.comm import Comm, steps_of
from slabio.parallel.launch import launcher, world


class Stopped(BaseException):
    """One type for each signal, since only types and messages travel between ranks."""

    signal: ClassVar[int]
    word: ClassVar[str]


class Interrupted(Stopped):
    signal, word = signal.SIGINT, "interrupted"


class Terminated(Stopped):
    signal, word = signal.SIGTERM, "terminated"


class HungUp(Stopped):
    signal, word = signal.SIGHUP, "hung up"


_until_the_end = ExitStack()


@contextmanager
def command() -> Iterator[None]:
    """The block in which a subcommand runs."""
    with _signals_handled(), _until_the_end:
        if launcher():
            # A rank that left before MPI had started would leave the others waiting for it.
            _until_the_end.enter_context(interrupts.held())
        yield


def ranks() -> Comm:
    """All launched ranks. From here on, whatever one of them raises is raised on all."""
    comm = world()
    _until_the_end.enter_context(steps_of(comm).together())
    return comm


@contextmanager
def _signals_handled() -> Iterator[None]:
    stops: dict[int, type[Stopped]] = {stop.signal: stop for stop in (Terminated, HungUp)}
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, *stops)}
    reasons: list[type[Stopped]] = []

    def interrupt(*_: object) -> None:
        if reasons or before[signal.SIGINT] is not signal.SIG_IGN:
            raise reasons[0] if reasons else Interrupted

    def forward(number: int, _: object) -> None:
        # Both a scheduler and a launcher may send one, and a second interrupt is not held back.
        if not reasons:
            reasons.append(stops[number])
            signal.raise_signal(signal.SIGINT)

    try:
        signal.signal(signal.SIGINT, interrupt)
        for number in stops:
            if before[number] is not signal.SIG_IGN:  # As under nohup.
                signal.signal(number, forward)
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
