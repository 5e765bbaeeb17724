"""The collectives of several ranks, on top of five operations of the transport.

Each begins with one reduction, which tells all ranks whether any has failed and whether all are in
the same kind of collective. MPI and PyTorch each supply the operations.
"""

from __future__ import annotations

import enum
import math
import pickle
import sys
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np

from slabio.geometry.index import Array
from slabio.parallel import interrupts
from slabio.parallel.comm import Runs, Team
from slabio.structs import dataclass

T = TypeVar("T")

_LARGEST_MESSAGE = 2**30
_SMALL_MESSAGE = 2**16
"""A buffer of up to this size is allocated without agreeing on a `MemoryError`."""
_PADDED = 256
"""`from_all` pads pickles of up to this size to one length, which spares exchanging the lengths."""
_USUAL_QUESTION = 2048
"""The buffer of `ask_root_numbers` holds so many numbers a rank from the start."""


def _buffer_for(sizes: Array) -> Runs:
    return Runs.in_turn(np.empty(sizes.sum(), np.uint8), sizes)


def _dumps(value: Any) -> bytes:
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)


def agreed(error: BaseException) -> BaseException:
    """Mark an error as one that every rank is raising."""
    vars(error)["_agreed"] = True
    return error


def _raise_any(error: BaseException | None) -> None:
    if error is not None:
        raise error


class _Kind(enum.IntEnum):
    """The kind of a collective. Its first reduction checks that all ranks are in the same."""

    AGREE, MOST, FROM_ROOT, FROM_ALL, ROUTE, VOTE, ASK, SAME = range(8)


class ParallelTeam(Team, ABC):
    """The collectives of several ranks. A subclass supplies `swap` and the abstract methods."""

    _limit = math.inf
    """The seconds after which `_maximum`, which begins each collective, raises `TimeoutError`."""
    _widest = 0
    _rows: Array
    """The buffer of `ask_root_numbers`, with `_widest` numbers a rank."""

    @abstractmethod
    def _maximum(self, numbers: Array) -> None:
        """Replace each int64 in `numbers` by its maximum over the ranks: an all-reduce."""

    @abstractmethod
    def _send_from(self, root: int, data: memoryview) -> None:
        """Copy the bytes of `root` into `data` on all other ranks: a broadcast."""

    @abstractmethod
    def _swap_sizes(self, sent: Array, received: Array) -> None:
        """Send each rank one int64, and receive one from each: an all-to-all."""

    @abstractmethod
    def _gather(self, data: bytes, received: Runs) -> None:
        """Send `data` to all ranks, and receive that of each: an all-gather."""

    def agree(self, work: Callable[[], T]) -> T:
        return self._settle(_Kind.AGREE, work)[0]

    def most(self, work: Callable[[], int]) -> int:
        return self._settle(_Kind.MOST, work, int)[1]

    def from_root(self, work: Callable[[], T], root: int = 0) -> T:
        is_root = self.rank == root

        def prepare() -> tuple[Any, bytes]:
            return (result := work(), _dumps(result)) if is_root else (None, b"")

        def allocate() -> bytes | bytearray:
            return pickled if is_root else bytearray(size)

        (result, pickled), size = self._settle(_Kind.FROM_ROOT, prepare, lambda both: len(both[1]))
        received = self.agree(allocate) if size > _SMALL_MESSAGE else allocate()
        self._broadcast(received, root)
        value: T = self.agree(lambda: result if is_root else pickle.loads(received))
        return value

    def from_all(self, work: Callable[[], T]) -> list[T]:
        # Allocated first: a rank that failed between two messages could not tell the others.
        sizes, buffer = np.zeros(self.size, np.int64), np.empty(self.size * _PADDED, np.uint8)
        pickled, longest = self._settle(_Kind.FROM_ALL, lambda: _dumps(work()), len)
        if longest <= _PADDED:
            sizes[:], pickled = longest, pickled.ljust(longest)
            received = Runs.in_turn(buffer[: self.size * longest], sizes)
        else:
            sizes[self.rank] = len(pickled)
            self._maximum(sizes)
            received = self.agree(lambda: _buffer_for(sizes))
        self._gather(pickled, received)
        return self.agree(lambda: [pickle.loads(received.of(r).data) for r in range(self.size)])

    def route(
        self, work: Callable[[], Mapping[int, T]], receive: Callable[[Mapping[int, T]], int | None]
    ) -> int:
        sent_sizes, sizes = np.zeros(self.size, np.int64), np.empty(self.size, np.int64)

        def prepare() -> Runs:
            pickles = {rank: _dumps(message) for rank, message in work().items()}
            sent_sizes[list(pickles)] = [len(pickled) for pickled in pickles.values()]
            joined = b"".join(pickles[rank] for rank in sorted(pickles))
            return Runs.in_turn(np.frombuffer(joined, np.uint8), sent_sizes)

        def unpack() -> int:
            senders = np.flatnonzero(sizes).tolist()
            return receive({rank: pickle.loads(received.of(rank).data) for rank in senders}) or 0

        sent, _ = self._settle(_Kind.ROUTE, prepare)
        self._swap_sizes(sent_sizes, sizes)
        received = self.agree(lambda: _buffer_for(sizes))
        self.swap(sent, received)
        return self.most(unpack)

    def vote(self, work: Callable[[], tuple[T, int, int]]) -> tuple[T, int, bool]:
        (result, *_), number, is_alike = self._reduce(_Kind.VOTE, work, itemgetter(1, 2))
        return result, number, is_alike

    def same(self, work: Callable[[], Mapping[str, Any]]) -> None:
        def compare() -> None:
            for name in {**first, **mine}:
                if mine.get(name) != first.get(name):
                    raise ValueError(
                        f"the ranks disagree on {name}: rank 0 has {first.get(name)}, rank "
                        f"{self.rank} has {mine.get(name)}; every rank must make the same call"
                    )

        mine, _, is_alike = self._reduce(_Kind.SAME, work, lambda own: (0, zlib.crc32(_dumps(own))))
        if not is_alike:  # Equal facts may still have been pickled differently.
            first = self.from_root(lambda: mine)
            self.agree(compare)

    def ask_root_numbers(
        self, work: Callable[[], tuple[T, int]], answer: Callable[[T], list[int]]
    ) -> list[int]:
        askers = 0 if self.rank else self.size

        def widen(width: int) -> None:
            if width > self._widest:
                self._rows, self._widest = np.empty(width * (askers + 1), np.int64), width

        def ask() -> tuple[bytes, int]:
            widen(_USUAL_QUESTION)
            question, count = work()
            return _dumps(question), count

        # A row has a pickled question, and then in its place a flag of failure and the answer.
        (pickled, count), width = self._settle(
            _Kind.ASK, ask, lambda both: max(len(both[0]) // 8, both[1]) + 1
        )
        if width > _USUAL_QUESTION:
            # A rank that failed between two messages could not tell the others.
            self.agree(partial(widen, width))
        own, flat = self._rows[:width], self._rows[width : width * (askers + 1)]
        rows, ranks, error = flat.reshape(askers, width), np.arange(self.size), None
        mine = Runs.in_turn(own.view(np.uint8), (ranks == 0) * own.nbytes)
        at_root = Runs.in_turn(flat.view(np.uint8), (ranks < askers) * own.nbytes)
        mine.buffer.data[: len(pickled)] = pickled
        self.swap(mine, at_root)
        try:
            for row in rows:
                numbers = answer(pickle.loads(row.data))
                row[: len(numbers) + 1] = [0, *numbers]
        except BaseException as caught:
            error, rows[:, 0] = caught, 1
        self.swap(at_root, mine)
        if own[0]:
            self.agree(partial(_raise_any, error))
        answered: list[int] = own[1 : count + 1].tolist()
        return answered

    @contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        self._limit = seconds
        try:
            yield
        except TimeoutError as error:
            self.is_broken |= not self.is_agreed(error)
            raise
        finally:
            self._limit = math.inf

    @contextmanager
    def together(self, *, ends_with_collective: bool = False) -> Iterator[None]:
        earlier = sys.exception()
        with super().together():
            try:
                yield
            except BaseException as error:
                if self.is_agreed(error):
                    raise
                # Clearing up after an error of all ranks may have failed on this one.
                cause = error.__context__
                while cause is not None and cause is not earlier:
                    if self.is_agreed(cause):
                        raise cause from error
                    cause = cause.__context__
                self.agree(partial(_raise_any, error))
            if not ends_with_collective:
                self.agree(lambda: None)

    def is_agreed(self, error: BaseException) -> bool:
        return "_agreed" in vars(error)

    def _settle(
        self, kind: _Kind, work: Callable[[], T], measure: Callable[[T], int] = lambda _: 0
    ) -> tuple[T, int]:
        """Run `work`, and return its result and the largest `measure` of it over the ranks.

        If it fails anywhere, raise the error of the lowest such rank on all of them.
        """
        return self._reduce(kind, work, lambda result: (measure(result), 0))[:2]

    def _reduce(
        self, kind: _Kind, work: Callable[[], T], measure: Callable[[T], tuple[int, int]]
    ) -> tuple[T, int, bool]:
        """Like `_settle`, where `measure` also gives a fingerprint; also tell if all are equal."""
        if self.is_broken:
            raise TimeoutError("the other ranks did not join in time")
        error, number, mark = None, 0, 0
        try:
            result = interrupts.allowing(work)
            number, mark = measure(result)
        except BaseException as caught:
            error = caught
        precedence = 0 if error is None else self.size - self.rank
        outcome = np.array([precedence, number, kind, -kind, mark, -mark], np.int64)
        self._maximum(outcome)
        interrupts.note_meeting()
        precedence, number, highest, negated_lowest, mark, negated_mark = outcome.tolist()
        if not precedence and highest == -negated_lowest:
            return result, number, mark == -negated_mark
        if not precedence:
            raise agreed(
                ValueError(
                    "the ranks disagree on which call they make; every rank must make the same "
                    "collective calls in the same order, or pass comm=slabio.SELF to work alone"
                )
            )
        failed = self.size - precedence
        pickled = b"" if error is None else _dumps(Failure.of(error, self.rank))
        size = np.array([len(pickled)], np.int64)
        self._send_from(failed, size.view(np.uint8).data)
        received = pickled if self.rank == failed else bytearray(int(size[0]))
        self._broadcast(received, failed)
        failure: Failure = pickle.loads(received)
        try:
            raise agreed(failure.rebuild()) from error
        finally:
            # The error's traceback leads back to this frame. In a cycle, the failed work's files
            # and arrays would stay until the garbage collector runs.
            del error

    def _broadcast(self, data: bytes | bytearray, root: int) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _LARGEST_MESSAGE):
            self._send_from(root, view[start : start + _LARGEST_MESSAGE])


@dataclass(frozen=True)
class Failure:
    """The type and message of an exception that one rank raised."""

    rank: int
    lineage: tuple[bytes, ...]
    """The pickled exception type and its base classes, nearest first."""
    message: str
    errno: int | None

    @classmethod
    def of(cls, error: BaseException, rank: int) -> Failure:
        lineage = []
        for kind in type(error).__mro__:
            # NumPy's private MemoryError and the like cannot be built from a message.
            if issubclass(kind, BaseException) and _takes_message(kind):
                try:
                    lineage.append(pickle.dumps(kind))
                except (pickle.PicklingError, AttributeError):
                    continue
        errno = error.errno if isinstance(error, OSError) else None
        return cls(rank, tuple(lineage), describe(error), errno)

    def rebuild(self) -> BaseException:
        """Return an exception with the same message, of the nearest type that can be loaded."""
        for pickled in self.lineage:
            try:
                kind = pickle.loads(pickled)
            except (ImportError, AttributeError):
                continue
            error: BaseException = kind(f"{self.message} (on rank {self.rank})")
            if isinstance(error, OSError):
                error.errno = self.errno
            return error
        raise AssertionError("BaseException ends every lineage")


def describe(error: BaseException) -> str:
    """Return the message of an error, without the quotes that `KeyError` adds."""
    if isinstance(error, KeyError) and len(error.args) == 1:
        return str(error.args[0])
    try:
        return str(error) or type(error).__name__
    except Exception:
        return type(error).__name__


def _takes_message(kind: type[BaseException]) -> bool:
    try:
        return "probe" in str(kind("probe"))
    except Exception:
        return False
