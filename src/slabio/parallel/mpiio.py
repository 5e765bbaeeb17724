"""Writing a file through MPI-IO, which keeps it consistent among several hosts."""

from __future__ import annotations

import errno
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from slabio.parallel.launch import starting_mpi

with starting_mpi():  # The ranks may be PyTorch's.
    from mpi4py import MPI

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


class MpiFile:
    """An MPI file handle. Each rank opens its own, so a failure on one cannot block another.

    MPI guarantees that what one handle wrote is seen through another after sync, barrier, sync,
    or after closing and reopening. Ranks write disjoint ranges, read only what no rank has
    written in this save, and close before the commit.
    """

    def __init__(self, path: str, descriptor: int) -> None:
        self._path, self._descriptor = path, descriptor
        # ROMIO takes what precedes a colon for the name of a file system driver.
        name = f"/dev/fd/{descriptor}" if ":" in path or not path.isascii() else path
        with self._call():
            self._file = MPI.File.Open(MPI.COMM_SELF, name, MPI.MODE_RDWR)

    def read(self, buffer: memoryview, offset: int) -> int:
        status = MPI.Status()
        with self._call():
            self._file.Read_at(offset, [buffer[:_LARGEST_CALL], MPI.BYTE], status)
            return status.Get_count(MPI.BYTE)

    def write(self, buffer: memoryview, offset: int) -> int:
        status = MPI.Status()
        with self._call():
            self._file.Write_at(offset, [buffer[:_LARGEST_CALL], MPI.BYTE], status)
            return status.Get_count(MPI.BYTE)

    def sync(self) -> None:
        with self._call():
            self._file.Sync()
        # MPI promises only that other handles see the bytes, not that they outlast a power cut.
        os.fsync(self._descriptor)

    def close(self) -> None:
        with self._call():
            self._file.Close()

    @contextmanager
    def _call(self) -> Iterator[None]:
        try:
            with _TURN:
                yield
        except MPI.Exception as error:
            detail = " ".join(error.Get_error_string().split())
            # ROMIO gives most failures the class ERR_IO, and the system's cause only as text.
            causes = (
                code for code in (*_ERRNO.values(), errno.EFBIG) if os.strerror(code) in detail
            )
            code = _ERRNO.get(error.Get_error_class()) or next(causes, errno.EIO)
            raise OSError(code, f"{os.strerror(code)} (MPI-IO: {detail})", self._path) from error
