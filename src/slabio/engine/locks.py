"""Locks between processes, which the kernel releases when their holder dies."""

from __future__ import annotations

import errno
import fcntl
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress

# 524 is the kernel's own ENOTSUPP, which some cluster file systems let out.
NO_LOCKS = frozenset({errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524})
_SILENT_OWNER_SECONDS = 24 * 3600


def patience(default: float) -> float:
    """How many seconds to wait for a lock: ``SLABIO_LOCK_TIMEOUT``, or `default`."""
    setting = os.environ.get("SLABIO_LOCK_TIMEOUT")
    try:
        return float(setting) if setting else default
    except ValueError:
        raise ValueError(f"SLABIO_LOCK_TIMEOUT must be seconds, not {setting!r}") from None


def retry(attempt: Callable[[], bool], seconds: float) -> bool:
    """Repeat `attempt` until it succeeds or the time is up."""
    deadline, pause = time.monotonic() + seconds, 0.0005
    while not attempt():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.5, 0.02)
    return True


def try_flock(descriptor: int) -> bool | None:
    """Whether the exclusive lock was had; None where the file system has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno in NO_LOCKS:
            return None
        raise
    return True


def unlock_and_close(descriptor: int) -> None:
    # A forked child shares the lock, which closing alone would leave to it.
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


class LockFile:
    """A lock whose file exists only while it is held, or after its holder was killed.

    Where the file system has no locks, the file names its holder's host and process instead.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._descriptor: int | None = None

    @property
    def held(self) -> bool:
        return self._descriptor is not None

    def try_acquire(self) -> bool:
        descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            locked = try_flock(descriptor)
            if locked is None:
                locked = _claim(descriptor)
            # The last holder unlinks the file, and a lock on an unlinked file excludes nobody.
            if locked and os.path.samestat(os.fstat(descriptor), os.stat(self.path)):
                self._descriptor = descriptor
        finally:
            if self._descriptor is None:
                unlock_and_close(descriptor)
        return self.held

    def release(self) -> None:
        if self._descriptor is not None:
            descriptor, self._descriptor = self._descriptor, None
            with suppress(OSError):
                os.unlink(self.path)
            unlock_and_close(descriptor)


def _claim(descriptor: int) -> bool:
    host, _, process = os.pread(descriptor, 512, 0).decode(errors="replace").rpartition(" ")
    if host == socket.gethostname() and process.isdigit():
        with suppress(ProcessLookupError):
            with suppress(PermissionError):
                os.kill(int(process), 0)
            return False
    elif host and time.time() - os.fstat(descriptor).st_mtime < _SILENT_OWNER_SECONDS:
        return False
    os.ftruncate(descriptor, 0)
    os.pwrite(descriptor, f"{socket.gethostname()} {os.getpid()}".encode(), 0)
    return True
