"""The ranks of one command, and how a signal stops them all without leaving files behind.

An exception from a signal handler can strike anywhere: in the middle of clearing up, or on one
rank while the others wait for it. So wherever that matters the handler only takes note, and the
next collective step raises on all ranks together.
"""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from slabio.cli import output
from slabio.geometry.index import Array
from slabio.parallel.comm import Comm, Steps, steps_of
from slabio.parallel.launch import launcher, world

T = TypeVar("T")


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


_STOPS: dict[int, type[Stopped]] = {stop.signal: stop for stop in (Interrupted, Terminated, HungUp)}


@dataclass
class _State:
    defers: bool = False
    pending: type[Stopped] | None = None
    comm: Comm | None = None


_state = _State()


@contextmanager
def signals_handled() -> Iterator[None]:
    global _state
    _state = _State(defers=launcher() is not None)
    # nohup and background jobs have some of them ignored, and that stays so.
    handled = [number for number in _STOPS if signal.getsignal(number) is not signal.SIG_IGN]
    before = {number: signal.signal(number, _on_signal) for number in handled}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _on_signal(number: int, _: object) -> None:
    insists = number == signal.SIGINT and _state.pending is not None and launcher() is None
    _state.pending = _STOPS[number]
    if insists or not _state.defers:
        raise _state.pending


def ranks(*, writes: bool = False) -> Comm:
    """All launched ranks. A command that `writes` is stopped between steps even when alone."""
    _state.defers |= writes
    _state.comm = _StoppableComm(world())
    return _state.comm


def abort_unless_shared(error: Exception, status: int) -> None:
    """End the job over an error that the other ranks know nothing of, and would wait for ever."""
    comm = _state.comm
    if comm is not None and comm.size > 1 and not steps_of(comm).is_agreed(error):
        message = output.printable(f"slabio: error: {output.explain(error)} (on rank {comm.rank})")
        print(message, file=sys.__stderr__, flush=True)
        comm.mpi.Abort(status)


class _StoppableComm(Comm):
    def __init__(self, comm: Comm) -> None:
        self.rank, self.size, self.mpi = comm.rank, comm.size, comm.mpi
        self._stoppable = _StoppableSteps(steps_of(comm))

    @property
    def _steps(self) -> Steps:
        return self._stoppable


class _StoppableSteps(Steps):
    def __init__(self, steps: Steps) -> None:
        self._inner, self.rank, self.size, self.hosts = steps, steps.rank, steps.size, steps.hosts

    def agree(self, work: Callable[[], T]) -> T:
        return self._inner.agree(_then_stop(work))

    def most(self, work: Callable[[], int]) -> int:
        return self._inner.most(_then_stop(work))

    def from_root(self, work: Callable[[], T]) -> T:
        return self._inner.from_root(_then_stop(work))

    def from_all(self, work: Callable[[], T]) -> list[T]:
        return self._inner.from_all(_then_stop(work))

    def route(self, work: Callable[[], Mapping[int, T]]) -> dict[int, T]:
        return self._inner.route(_then_stop(work))

    def swap(
        self, sent: Array, sent_counts: Sequence[int], received: Array, counts: Sequence[int]
    ) -> None:
        self._inner.swap(sent, sent_counts, received, counts)

    def is_agreed(self, error: BaseException) -> bool:
        return self._inner.is_agreed(error)


def _then_stop(work: Callable[[], T]) -> Callable[[], T]:
    def run() -> T:
        result = work()
        # Steps that are taken while an error is handled clear up, and must all be made.
        if _state.pending is not None and sys.exception() is None:
            raise _state.pending
        return result

    return run
