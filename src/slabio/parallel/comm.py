"""Collectives that succeed on every rank or raise on every rank.

Each method takes the local work as a function. The work must not communicate: it runs, the
ranks learn whether any of them failed, and only then do results travel. Code that may raise
belongs inside such a function, and then no rank can be left waiting for another. What raises
between them all the same, as any allocation may, is passed on by `Team.together`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, TypeVar

from slabio import activity
from slabio.geometry.index import Array, Shape
from slabio.geometry.partition import Partition
from slabio.parallel import interrupts

T = TypeVar("T")
U = TypeVar("U")


class Comm:
    """A group of ranks. This base class is the group of one process, which needs no MPI.

    Attributes
    ----------
    rank : int
        This process's number, from 0.
    size : int
        The number of ranks.
    mpi : mpi4py.MPI.Intracomm or None
        The communicator behind it; None for a process that runs without MPI.
    """

    rank: int = 0
    size: int = 1
    mpi: Any = None

    def __repr__(self) -> str:
        return f"<slabio communicator: rank {self.rank} of {self.size}>"

    def __reduce__(self) -> tuple[Callable[[], Comm], tuple[()]]:
        if self.size > 1:
            raise TypeError("a communicator of several ranks cannot be pickled")
        return _alone, ()

    @property
    def _team(self) -> Team:
        return _ALONE


class Runs(NamedTuple):
    """A run of the bytes of `buffer` for each rank."""

    buffer: Array
    sizes: Array
    starts: Array

    @classmethod
    def in_turn(cls, buffer: Array, sizes: Array) -> Runs:
        return cls(buffer, sizes, sizes.cumsum() - sizes)

    def of(self, rank: int) -> Array:
        return self.buffer[self.starts[rank] :][: self.sizes[rank]]


class Team:
    """The collectives of a group of ranks. With one rank, each is a plain call."""

    rank: int = 0
    size: int = 1
    hosts: int = 1
    rank_on_host: int = 0
    """This rank's number among those of its host."""
    topology: Shape = ()
    """The number of ranks along each axis of a Cartesian communicator."""
    is_broken = False
    """Whether a rank has given up waiting, so that no further collective is possible."""

    @property
    def group(self) -> Hashable:
        """What tells these ranks from others. Duplicates have the same. Not collective."""
        return ()

    def balanced(self, shape: Shape, axes: tuple[int, ...]) -> Partition:
        """The default partition of an array among these ranks. Not collective."""
        return Partition.balanced(shape, axes, self.size, self.topology)

    def agree(self, work: Callable[[], T]) -> T:
        """Run `work` on every rank. Each keeps its own result."""
        return interrupts.allowing(work)

    def most(self, work: Callable[[], int]) -> int:
        """Run `work` on every rank, and give all of them the largest result."""
        return interrupts.allowing(work)

    def from_root(self, work: Callable[[], T], root: int = 0) -> T:
        """Run `work` on the rank `root`, and give every rank its result."""
        return interrupts.allowing(work)

    def from_all(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank, and give every rank all results."""
        return [interrupts.allowing(work)]

    def route(
        self, work: Callable[[], Mapping[int, T]], receive: Callable[[Mapping[int, T]], int | None]
    ) -> int:
        """Deliver the messages that `work` addresses to ranks, and pass them to `receive`.

        It gets them by sender. As in `most`, every rank learns the largest number that it returns.
        """
        return interrupts.allowing(lambda: receive(work())) or 0

    def vote(self, work: Callable[[], tuple[T, int, int]]) -> tuple[T, int, bool]:
        """Run `work`, which gives a result, a number and a fingerprint of 62 bits, on every rank.

        Each gets its own result, the largest number, and whether all fingerprints are equal.
        """
        result, number, _ = interrupts.allowing(work)
        return result, number, True

    def ask_root_numbers(
        self, work: Callable[[], tuple[T, int]], answer: Callable[[T], list[int]]
    ) -> list[int]:
        """`ask_root` in three messages, for short questions whose answers are integers.

        `work` gives the question and the length of its answer. Rank 0 answers rank by rank.
        """
        return interrupts.allowing(lambda: answer(work()[0]))

    def duplicate(self) -> Team:
        """The same ranks, with messages that never mix with these. Collective."""
        return self

    def free(self) -> None:
        """Release what `duplicate` made. Collective."""

    def allows_threads(self) -> bool:
        """Whether one thread may run collectives while another communicates."""
        return True

    def before_finalize(self, finish: Callable[[], None]) -> None:
        """Have `finish` called if the program finalises MPI itself, while MPI can still be used."""

    @contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """In this block, a collective that waits so long for a rank raises `TimeoutError`.

        The object is then unusable, so this is for a duplicate.
        """
        yield

    def swap(self, sent: Runs, received: Runs) -> None:
        """Send each rank its run of bytes, and receive one from each.

        It cannot report a failure, so it must directly follow another collective.
        """
        received.of(0)[:] = sent.of(0)

    def is_agreed(self, error: BaseException) -> bool:
        """Whether every rank is raising this error, so that they may still communicate."""
        return True

    def together(self, *, ends_with_collective: bool = False) -> AbstractContextManager[None]:
        """A block of collectives that all ranks leave alike, wherever in it one of them raises.

        All begin with the same message, so a rank that fails between two can tell the others in
        whichever comes next. Signals wait for the work of a collective. A block that
        `ends_with_collective` needs no further message to close it.
        """
        interrupts.refuse_within_call()
        return interrupts.held()

    def ask_root(self, work: Callable[[], T], answer: Callable[[list[T]], Sequence[U]]) -> U:
        """Send each rank's result to rank 0, which gives each its own answer."""
        asked, answers = dict[int, T](), dict[int, U]()
        self.route(lambda: {0: work()}, asked.update)
        self.route(
            lambda: {} if self.rank else dict(enumerate(answer([*asked.values()]))), answers.update
        )
        return answers[0]

    def same(self, work: Callable[[], Mapping[str, Any]]) -> None:
        """Raise `ValueError` unless `work` gives equal facts, by name, on every rank."""
        work()


def _alone() -> Comm:
    return SELF


def team_of(comm: Comm) -> Team:
    """The collectives of `comm`. The first use is itself collective."""
    return comm._team


@contextmanager
def collective_call(name: str, path: Any, comm: Comm) -> Iterator[Team]:
    """Yield the collectives of a call that is logged, and that all ranks leave alike.

    The first use of a communicator already waits for every rank, so it belongs to the call.
    """
    with activity.call(name, path, comm):
        team = team_of(comm)
        with team.together():
            yield team


_ALONE = Team()
SELF = Comm()
"""The communicator of this process alone. With ``comm=slabio.SELF`` no call waits for other ranks.

Like the result of `world`, it has ``rank``, ``size`` and ``mpi``, which is mpi4py's communicator or
None.
"""
