"""The collective steps over mpi4py.

Only collective operations are used, so no message can be mistaken for one of the caller's and
no communicator has to be duplicated.
"""

from __future__ import annotations

import enum
import os
import pickle
import time
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from mpi4py import MPI

from slabio.geometry.index import Array
from slabio.parallel import cores, interrupts
from slabio.parallel.comm import Comm, Runs, Steps
from slabio.parallel.failure import Failure

T = TypeVar("T")

_LARGEST_MESSAGE = 2**30
_SMALL_MESSAGE = 2**16
_SPIN_SECONDS = 0.002
_STEPS_KEY = MPI.Comm.Create_keyval()


class MpiComm(Comm):
    def __init__(self, mpi: MPI.Intracomm) -> None:
        self.mpi, self.rank, self.size = mpi, mpi.Get_rank(), mpi.Get_size()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MpiComm) and bool(self.mpi == other.mpi)

    def __hash__(self) -> int:
        return hash(self.mpi.handle)

    @cached_property
    def _steps(self) -> Steps:
        if self.size == 1:
            return Steps()
        # MPI drops the attribute when the communicator is freed.
        hosts = self.mpi.Get_attr(_STEPS_KEY)
        if hosts is None:
            hosts = _survey_hosts(self.mpi)
            self.mpi.Set_attr(_STEPS_KEY, hosts)
        return MpiSteps(self.mpi, hosts)


def _survey_hosts(mpi: MPI.Intracomm) -> int:
    """Count the hosts, and note with how many ranks this one shares its cores."""
    _wait(mpi.Ibarrier())
    host = mpi.Split_type(MPI.COMM_TYPE_SHARED)
    try:
        cores.share_with(host.allgather(cores.usable()))
        return int(mpi.allreduce(int(host.Get_rank() == 0)))
    finally:
        host.Free()


def _wait(request: MPI.Request, *, nap: bool = True) -> None:
    """Wait without holding on to a core that a late rank, or its threads, may need."""
    start = time.monotonic()
    while not request.Test():
        waited = time.monotonic() - start
        if nap and waited > _SPIN_SECONDS:
            time.sleep(min(waited / 50, 0.002))
        else:
            os.sched_yield()


def _room_for(sizes: Array) -> Runs:
    return Runs.in_turn(np.empty(sizes.sum(), np.uint8), sizes)


def _message(runs: Runs) -> Any:
    return [runs.buffer, (runs.sizes, runs.starts), MPI.BYTE]


def _dumps(value: Any) -> bytes:
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)


def _agreed(error: BaseException) -> BaseException:
    vars(error)["_agreed"] = True
    return error


class _Kind(enum.IntEnum):
    """Steps begin alike and go on differently, so the ranks first check that they take the same."""

    AGREE, MOST, FROM_ROOT, FROM_ALL, ROUTE = range(5)


class MpiSteps(Steps):
    def __init__(self, mpi: MPI.Intracomm, hosts: int) -> None:
        self._mpi, self.rank, self.size, self.hosts = mpi, mpi.Get_rank(), mpi.Get_size(), hosts

    def agree(self, work: Callable[[], T]) -> T:
        return self._settle(_Kind.AGREE, work)[0]

    def most(self, work: Callable[[], int]) -> int:
        return self._settle(_Kind.MOST, work, int)[1]

    def from_root(self, work: Callable[[], T]) -> T:
        def prepare() -> tuple[Any, bytes]:
            result = work() if self.rank == 0 else None
            return result, _dumps(result) if self.rank == 0 else b""

        (result, pickled), size = self._settle(_Kind.FROM_ROOT, prepare, lambda both: len(both[1]))

        def make_room() -> bytes | bytearray:
            return pickled if self.rank == 0 else bytearray(size)

        received = self.agree(make_room) if size > _SMALL_MESSAGE else make_room()
        self._broadcast(received, 0)
        value: T = self.agree(lambda: result if self.rank == 0 else pickle.loads(received))
        return value

    def from_all(self, work: Callable[[], T]) -> list[T]:
        # Allocated first: a rank that failed between two messages could not tell the others.
        mine, sizes = np.empty(1, np.int64), np.empty(self.size, np.int64)
        pickled, _ = self._settle(_Kind.FROM_ALL, lambda: _dumps(work()))
        mine[0] = len(pickled)
        _wait(self._mpi.Iallgather(mine, sizes))
        received = self.agree(lambda: _room_for(sizes))
        _wait(self._mpi.Iallgatherv(pickled, _message(received)), nap=False)
        return self.agree(lambda: [pickle.loads(received.of(r).data) for r in range(self.size)])

    def route(self, work: Callable[[], Mapping[int, T]]) -> dict[int, T]:
        sent_sizes, sizes = np.zeros(self.size, np.int64), np.empty(self.size, np.int64)

        def prepare() -> Runs:
            pickles = {rank: _dumps(message) for rank, message in work().items()}
            sent_sizes[list(pickles)] = [len(pickled) for pickled in pickles.values()]
            joined = b"".join(pickles[rank] for rank in sorted(pickles))
            return Runs.in_turn(np.frombuffer(joined, np.uint8), sent_sizes)

        sent, _ = self._settle(_Kind.ROUTE, prepare)
        _wait(self._mpi.Ialltoall(sent_sizes, sizes))
        received = self.agree(lambda: _room_for(sizes))
        self.swap(sent, received)
        return self.agree(
            lambda: {r: pickle.loads(received.of(r).data) for r in np.flatnonzero(sizes).tolist()}
        )

    def swap(self, sent: Runs, received: Runs) -> None:
        _wait(self._mpi.Ialltoallv(_message(sent), _message(received)), nap=False)

    def is_agreed(self, error: BaseException) -> bool:
        return "_agreed" in vars(error)

    def _settle(
        self, kind: _Kind, work: Callable[[], T], measure: Callable[[T], int] = lambda _: 0
    ) -> tuple[T, int]:
        """Run `work`. Raise the lowest failed rank's error, or give the largest measure."""
        error, number = None, 0
        try:
            result = interrupts.allowing(work)
            number = measure(result)
        except BaseException as caught:
            error = caught
        precedence = 0 if error is None else self.size - self.rank
        outcome = np.array([precedence, number, kind, -kind], np.int64)
        _wait(self._mpi.Iallreduce(MPI.IN_PLACE, outcome, MPI.MAX))
        precedence, number, highest, negated_lowest = outcome.tolist()
        if not precedence and highest == -negated_lowest:
            return result, number
        if not precedence:
            raise _agreed(
                ValueError(
                    "the ranks disagree on which call they make; every rank must make the same "
                    "collective calls in the same order, or pass comm=slabio.SELF to work alone"
                )
            )
        failed = self.size - precedence
        pickled = b"" if error is None else _dumps(Failure.of(error, self.rank))
        size = np.array([len(pickled)], np.int64)
        _wait(self._mpi.Ibcast(size, failed))
        received = pickled if self.rank == failed else bytearray(int(size[0]))
        self._broadcast(received, failed)
        failure: Failure = pickle.loads(received)
        raise _agreed(failure.rebuild()) from error

    def _broadcast(self, data: bytes | bytearray, root: int) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _LARGEST_MESSAGE):
            _wait(self._mpi.Ibcast(view[start : start + _LARGEST_MESSAGE], root), nap=False)
