"""MPI: collective operations over mpi4py, and files that several hosts write through MPI-IO.

Only collective operations are used, so no message can be mistaken for one of the caller's. A
communicator is duplicated only for work that outlasts a call.
"""

from __future__ import annotations

import errno
import math
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from slabio import activity
from slabio.geometry.index import Array
from slabio.parallel import cores, interrupts
from slabio.parallel.comm import Comm, Runs, Team
from slabio.parallel.environment import starting_mpi
from slabio.parallel.protocol import ParallelTeam, agreed

with starting_mpi():  # PyTorch's ranks need MPI-IO too.
    from mpi4py import MPI

_SPIN_SECONDS = 0.002
_SIGNALLED_SECONDS = 5.0
"""How long a rank with a deferred signal waits for the others to enter a call."""
_HOSTS_KEY = MPI.Comm.Create_keyval()
_abandoned: list[MPI.Request] = []
"""A collective operation cannot be cancelled, and its request keeps its buffer alive."""
_finishers: set[Callable[[], None]] = set()


class MpiComm(Comm):
    def __init__(self, mpi: MPI.Intracomm) -> None:
        self.mpi, self.rank, self.size = mpi, mpi.Get_rank(), mpi.Get_size()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MpiComm) and bool(self.mpi == other.mpi)

    def __hash__(self) -> int:
        return hash(self.mpi.handle)

    @cached_property
    def _team(self) -> Team:
        if self.size == 1:
            return Team()
        # MPI drops the attribute when the communicator is freed.
        hosts = self.mpi.Get_attr(_HOSTS_KEY)
        if hosts is None:
            hosts = _survey_hosts(self.mpi)
            self.mpi.Set_attr(_HOSTS_KEY, hosts)
        return MpiTeam(self.mpi, *hosts)


def _survey_hosts(mpi: MPI.Intracomm) -> tuple[int, int]:
    """Return the number of hosts and this rank's number on its own; note who shares its cores."""
    _wait(mpi.Ibarrier())
    host = mpi.Split_type(MPI.COMM_TYPE_SHARED)
    try:
        cores.share_with(host.allgather(cores.usable()))
        return int(mpi.allreduce(int(host.Get_rank() == 0))), host.Get_rank()
    finally:
        host.Free()


def _wait(request: MPI.Request, *, nap: bool = True, limit: float = math.inf) -> None:
    """Wait without holding on to a core that a late rank, or its threads, may need."""
    start, has_warned = time.monotonic(), False
    with activity.phase("waiting" if nap else "exchanging"):
        while not request.Test():
            waited = time.monotonic() - start
            if waited > limit:
                _abandoned.append(request)
                raise TimeoutError(f"the other ranks did not join within {limit:g} s")
            if waited > _SIGNALLED_SECONDS:
                try:
                    interrupts.deliver_if_alone()
                except BaseException as error:
                    _abandoned.append(request)
                    raise agreed(error)  # noqa: B904 (there is no rank to tell)
            if waited > activity.PATIENCE and not has_warned:
                has_warned = True
                activity.warn_of_waiting()
            if nap and waited > _SPIN_SECONDS:
                time.sleep(min(waited / 50, 0.002))
            else:
                os.sched_yield()


def _message(runs: Runs) -> Any:
    # An empty buffer may have the address of the other one. Open MPI would take that for
    # MPI_IN_PLACE on this rank alone, and hang.
    return [runs.buffer if runs.buffer.size else None, (runs.sizes, runs.starts), MPI.BYTE]


class MpiTeam(ParallelTeam):
    def __init__(self, mpi: MPI.Intracomm, hosts: int, rank_on_host: int) -> None:
        self.rank_on_host = rank_on_host
        self._mpi, self.rank, self.size, self.hosts = mpi, mpi.Get_rank(), mpi.Get_size(), hosts
        if mpi.Get_topology() == MPI.CART:
            self.topology = tuple(MPI.Cartcomm(mpi).dims)

    @cached_property
    def group(self) -> Hashable:
        own, world = self._mpi.Get_group(), MPI.COMM_WORLD.Get_group()
        ranks = tuple(own.Translate_ranks(None, world))
        own.Free()
        world.Free()
        return ranks

    def duplicate(self) -> Team:
        copy, request = self._mpi.Idup()
        _wait(request)
        return MpiTeam(copy, self.hosts, self.rank_on_host)

    def free(self) -> None:
        self._mpi.Free()

    def allows_threads(self) -> bool:
        return MPI.Query_thread() == MPI.THREAD_MULTIPLE

    def before_finalize(self, finish: Callable[[], None]) -> None:
        # Finalisation begins by deleting the attributes of COMM_SELF.
        if finish not in _finishers:
            _finishers.add(finish)
            MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: finish()), True)

    def swap(self, sent: Runs, received: Runs) -> None:
        activity.count("exchanging", int(sent.sizes.sum()))
        _wait(self._mpi.Ialltoallv(_message(sent), _message(received)), nap=False)

    def _maximum(self, numbers: Array) -> None:
        _wait(self._mpi.Iallreduce(MPI.IN_PLACE, numbers, MPI.MAX), limit=self._limit)

    def _send_from(self, root: int, data: memoryview) -> None:
        _wait(self._mpi.Ibcast(data, root), nap=False)

    def _swap_sizes(self, sent: Array, received: Array) -> None:
        _wait(self._mpi.Ialltoall(sent, received))

    def _gather(self, data: bytes, received: Runs) -> None:
        _wait(self._mpi.Iallgatherv(data, _message(received)), nap=False)


_LARGEST_CALL = 2**30
_ERRNO = {
    MPI.ERR_NO_SUCH_FILE: errno.ENOENT,
    MPI.ERR_ACCESS: errno.EACCES,
    MPI.ERR_NO_SPACE: errno.ENOSPC,
    MPI.ERR_QUOTA: errno.EDQUOT,
    MPI.ERR_READ_ONLY: errno.EROFS,
}
# MPI-IO libraries are not reliably thread-safe, whatever level MPI grants.
_TURN = threading.Lock()


def allows_threads() -> bool:
    """Whether other threads than the main one may call MPI."""
    return MPI.Query_thread() >= MPI.THREAD_SERIALIZED


def create_file(path: str, hints: Mapping[str, str]) -> None:
    """Create an empty file through MPI-IO, which applies hints such as its striping only then."""
    info, mode = MPI.Info.Create(hints), MPI.MODE_WRONLY | MPI.MODE_CREATE | MPI.MODE_EXCL
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        name = path if _is_plain(path) else f"/dev/fd/{folder}/{os.path.basename(path)}"
        with _calling(path):
            MPI.File.Open(MPI.COMM_SELF, name, mode, info).Close()
    finally:
        os.close(folder)
        info.Free()


def _is_plain(path: str) -> bool:
    """ROMIO takes what precedes a colon for the name of a file system driver."""
    return ":" not in path and path.isascii()


class MpiFile:
    """An MPI file handle. Each rank opens its own, so a failure on one cannot block another.

    MPI guarantees that what one handle wrote is seen through another after sync, barrier, sync,
    or after closing and reopening. Ranks write disjoint ranges, read only what no rank has
    written in this save, and close before the commit.
    """

    def __init__(self, path: str, descriptor: int) -> None:
        self._path, self._descriptor, self._process = path, descriptor, os.getpid()
        name = path if _is_plain(path) else f"/dev/fd/{descriptor}"
        with _calling(self._path):
            self._file = MPI.File.Open(MPI.COMM_SELF, name, MPI.MODE_RDWR)

    def read(self, buffer: memoryview, offset: int) -> int:
        status = MPI.Status()
        with _calling(self._path):
            self._file.Read_at(offset, [buffer[:_LARGEST_CALL], MPI.BYTE], status)
            return status.Get_count(MPI.BYTE)

    def write(self, buffer: memoryview, offset: int) -> int:
        status = MPI.Status()
        with _calling(self._path):
            self._file.Write_at(offset, [buffer[:_LARGEST_CALL], MPI.BYTE], status)
            return status.Get_count(MPI.BYTE)

    def sync(self) -> None:
        with _calling(self._path):
            self._file.Sync()
        # MPI promises only that other handles see the bytes, not that they outlast a power cut.
        os.fsync(self._descriptor)

    def close(self) -> None:
        if self._process == os.getpid():  # A forked child must not call MPI.
            with _calling(self._path):
                self._file.Close()


@contextmanager
def _calling(path: str) -> Iterator[None]:
    """Around a call of MPI-IO: one thread at a time, and its error as the system's."""
    try:
        with _TURN:
            yield
    except MPI.Exception as error:
        detail = " ".join(error.Get_error_string().split())
        # ROMIO gives most failures the class ERR_IO, and the system's cause only as text.
        causes = (code for code in (*_ERRNO.values(), errno.EFBIG) if os.strerror(code) in detail)
        code = _ERRNO.get(error.Get_error_class()) or next(causes, errno.EIO)
        raise OSError(code, f"{os.strerror(code)} (MPI-IO: {detail})", path) from error
