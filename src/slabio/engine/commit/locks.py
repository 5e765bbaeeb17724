"""Locks between processes, which the kernel releases when their holder dies.

A `LockFile` keeps slabio's writers of one path apart. A `FileLock` shares a file with the programs
that read it: HDF5 holds a shared ``flock`` on each file that it reads, and an exclusive one on each
that it writes. An append takes the shared lock, which admits readers and keeps writers out, and the
exclusive one only for the moment of its commit. Readers that overlap each other could keep it from
ever getting that, so while it waits it holds a second lock, for which slabio's readers stand back.
"""

from __future__ import annotations

import errno
import fcntl
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from slabio import activity
from slabio.engine.storage.files import only_grows
from slabio.parallel import interrupts

# 524 is the kernel's own ENOTSUPP, which some cluster file systems let out.
NO_LOCKS = frozenset({errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524})
_SILENT_OWNER_SECONDS = 24 * 3600
_UNSIGNED_CLAIM_SECONDS = 10


def patience(default: float) -> float:
    """Return the seconds to wait for a lock: ``SLABIO_LOCK_TIMEOUT``, or `default`."""
    setting = os.environ.get("SLABIO_LOCK_TIMEOUT")
    with suppress(ValueError):
        if not math.isnan(seconds := float(setting) if setting else default):
            return seconds
    raise ValueError(f"SLABIO_LOCK_TIMEOUT must be seconds, not {setting!r}")


def retry(attempt: Callable[[], bool], seconds: float) -> bool:
    """Repeat `attempt` until it returns True or the time is up; tell whether it did."""
    deadline, pause = time.monotonic() + seconds, 0.0005
    while not attempt():
        if time.monotonic() >= deadline:
            return False
        with activity.phase("waiting"):
            interrupts.allowing(partial(time.sleep, pause))
        pause = min(pause * 1.5, 0.02)
    return True


def try_flock(descriptor: int, *, shared: bool = False) -> bool | None:
    """Try to lock a file. Return whether that worked, or None if the file system has no locks."""
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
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
    with suppress(OSError):  # The descriptor is gone all the same, and nothing was written.
        os.close(descriptor)


def remove(path: str) -> None:
    """Unlink a file that means nothing once its writer is gone, so no error matters."""
    for _ in range(2):
        with suppress(OSError):
            with suppress(FileNotFoundError):
                os.unlink(path)
            return


class LockFile:
    """A lock whose file exists only while it is held, or after its holder was killed.

    Where the file system has no locks, a *claim* file beside it names the holder's host and
    process.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._descriptor: int | None = None
        self._claims: list[str] = []

    @property
    def held(self) -> bool:
        return self._descriptor is not None

    def try_acquire(self) -> bool:
        descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            locked = try_flock(descriptor)
            if locked is None:
                self._claims = _claim(self.path)
                if self._claims:
                    self._descriptor = descriptor
            # The last holder unlinks the file, and a lock on an unlinked file excludes nobody.
            elif locked and os.path.samestat(os.fstat(descriptor), os.stat(self.path)):
                self._descriptor = descriptor
        finally:
            if self._descriptor is None:
                unlock_and_close(descriptor)
        return self.held

    def release(self) -> None:
        if self._descriptor is not None:
            descriptor, self._descriptor = self._descriptor, None
            for path in (self.path, *self._claims):
                remove(path)
            self._claims = []
            unlock_and_close(descriptor)


def _claim(path: str) -> list[str]:
    """Create the first of ``path.0``, ``path.1``, ... that follows only those of dead holders.

    A dead holder's claim is passed over and not replaced, which two processes could do at once.
    The result lists the claims to remove afterwards, and is empty if the lock is taken.
    """
    dead: dict[str, str] = {}
    while True:
        claim = f"{path}.{len(dead)}"
        try:
            file = open(claim, "x", encoding="utf-8")  # noqa: SIM115
        except FileExistsError:
            if (holder := _dead_holder(claim)) is None:
                return []
            dead[claim] = holder
            continue
        claims = []
        try:
            with file:
                file.write(f"{os.uname().nodename} {os.getpid()}\n")
            # Another process may have held the lock and removed those claims meanwhile.
            if all(_dead_holder(earlier) == holder for earlier, holder in dead.items()):
                claims = [*dead, claim]
        finally:
            if not claims:
                remove(claim)
        return claims


def _dead_holder(claim: str) -> str | None:
    """Return the text of a claim file if its holder is known or presumed dead, and else None."""
    try:
        with open(claim, encoding="utf-8", errors="replace") as file:
            text, age = file.read(512), time.time() - os.fstat(file.fileno()).st_mtime
    except FileNotFoundError:
        return None
    host, _, process = text.removesuffix("\n").rpartition(" ")
    if not text.endswith("\n") or not process.isdecimal():
        return text if age > _UNSIGNED_CLAIM_SECONDS else None
    if host != os.uname().nodename:
        return text if age > _SILENT_OWNER_SECONDS else None
    try:
        with suppress(PermissionError):
            os.kill(int(process), 0)
    except ProcessLookupError:
        return text
    return None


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
