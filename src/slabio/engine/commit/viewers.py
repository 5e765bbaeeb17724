"""Sharing a file with the programs that read it while it is updated.

HDF5 holds a shared ``flock`` on each file that it reads, and an exclusive one on each that it
writes. An append takes the shared lock, which admits readers and keeps writers out, and the
exclusive one only for the moment of its commit. Readers that overlap each other could keep it from
ever getting that, so while it waits it holds a second lock, for which slabio's readers stand back.
"""

from __future__ import annotations

import errno
import fcntl
import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from slabio.engine.commit.locks import LockFile, patience, retry, try_flock, unlock_and_close
from slabio.engine.storage.files import only_grows
from slabio.engine.storage.probing import status
from slabio.errors import FileChangedError

_WAIT_FOR_OTHER_PROGRAM = 3.0
_WAIT_FOR_COMMIT = 1.0
WAITING = "waiting"
"""The lock in the hidden folder that a commit holds while it waits for readers."""


class FileLock:
    """The ``flock`` on a file that is being updated."""

    def __init__(self, path: str, wait: float | None) -> None:
        self._path = path
        self._seconds = patience(_WAIT_FOR_OTHER_PROGRAM) if wait is None else wait
        self._descriptor = os.open(path, os.O_RDWR)
        self._is_shared = False

    def acquire(self, *, shared: bool) -> None:
        """Raise `BlockingIOError` if another program does not let go of the file in time."""
        if not retry(
            lambda: try_flock(self._descriptor, shared=shared) is not False, self._seconds
        ):
            purpose = " for writing" if shared else ""
            raise BlockingIOError(
                errno.EWOULDBLOCK,
                f"cannot update {self._path}: this or another program holds it open{purpose}; "
                "close it there",
            )
        self._is_shared = shared

    def release(self) -> None:
        self._is_shared = False
        with suppress(OSError):
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def has_readers(self) -> bool:
        if self._try_alone():
            self._restore()
            return False
        return True

    def exclude_readers(self, hidden_folder: str, seconds: float) -> bool:
        """Take the exclusive lock as soon as no reader is left. False if they stay too long."""
        if self._try_alone():
            return True
        sign = LockFile(os.path.join(hidden_folder, WAITING))
        try:
            retry(sign.try_acquire, seconds)
            return retry(self._try_alone, seconds)
        finally:
            sign.release()

    def is_in_place(self) -> bool:
        """Whether the path still leads to the file that was locked."""
        found = status(self._path, follow=True)
        return found is not None and os.path.samestat(found, os.fstat(self._descriptor))

    def check_in_place(self) -> None:
        if not self.is_in_place():
            raise FileChangedError(
                f"{self._path} was moved, deleted or replaced while it was being written"
            )

    def close(self) -> None:
        unlock_and_close(self._descriptor)

    def _try_alone(self) -> bool:
        if try_flock(self._descriptor) is not False:
            return True
        self._restore()  # A failed attempt has dropped the shared lock.
        return False

    def _restore(self) -> None:
        if self._is_shared:
            self.acquire(shared=True)
        else:
            self.release()


@contextmanager
def commits_held_off(path: str, is_appended_to: Callable[[], bool]) -> Iterator[None]:
    """Read a file under the shared lock, if that can be had.

    An append then writes only beyond the old bytes, so while `is_appended_to`, the file's growth
    does not outdate what is inspected within the block.
    """
    with ExitStack() as exits:
        locked = None
        with suppress(OSError):  # The reader will meet the cause, and report it.
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            exits.callback(unlock_and_close, descriptor)
            attempt = partial(try_flock, descriptor, shared=True)
            retry(lambda: attempt() is not False, min(patience(math.inf), _WAIT_FOR_COMMIT))
            locked = os.fstat(descriptor) if attempt() else None
        if locked is not None:
            token = only_grows.set(lambda now: os.path.samestat(now, locked) and is_appended_to())
            exits.callback(only_grows.reset, token)
        yield


def is_commit_waiting(hidden_folder: str) -> bool:
    """Whether a live writer waits for the readers of its file to leave."""
    try:
        descriptor = os.open(os.path.join(hidden_folder, WAITING), os.O_RDONLY)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return False
    try:
        return try_flock(descriptor, shared=True) is False
    finally:
        unlock_and_close(descriptor)
