"""The hidden folder beside a file, and recovery from what a killed writer left in it.

``.NAME.slabio/`` exists only during a save of ``NAME``, or after a kill. It holds ``lock``,
the ``undo`` log of an update in place, and one ``work-*`` folder for each writer.
A cache keeps its index there too, so its folder stays.
"""

from __future__ import annotations

import errno
import itertools
import os
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import TypeVar

from slabio.engine.commit import locks, renames
from slabio.engine.commit.locks import LockFile, patience, remove, retry
from slabio.engine.storage import undo
from slabio.engine.storage.files import (
    FileVersion,
    exists,
    followed,
    is_file,
    is_folder,
    only_grows,
    status,
)
from slabio.errors import FileChangedError, FormatError
from slabio.parallel import interrupts

T = TypeVar("T")

WAIT_FOR_WRITER = 60.0
_STAND_BACK = 2.0
_LOOKS = 20


class HiddenFolder:
    """The hidden folder of one path, with the lock that excludes its other writers."""

    def __init__(self, path: str) -> None:
        self.path = followed(path)
        home, _, name = self.path.rpartition("/")
        if len(os.fsencode(name)) > 240:
            import hashlib  # Loading OpenSSL would add to the start of every script.

            name = hashlib.sha256(os.fsencode(name)).hexdigest()
        self.home, self.folder = home or "/", f"{home}/.{name}.slabio"
        self.undo = f"{self.folder}/undo"
        self._lock = LockFile(f"{self.folder}/lock")

    def lock(self, wait: float | None = None, unless: Callable[[], bool] = bool) -> None:
        """Exclude other writers of this path, and clear up after dead ones.

        The wait for another writer ends without the lock as soon as `unless` is true.
        """
        if self._lock.held:
            return
        seconds = patience(WAIT_FOR_WRITER) if wait is None else wait
        if not retry(lambda: self._try_lock() or unless(), seconds):
            raise BlockingIOError(
                errno.EWOULDBLOCK,
                f"another writer has been writing {self.path} for {seconds:g} s; try again, or "
                "raise SLABIO_LOCK_TIMEOUT",
            )
        if not self._lock.held:
            return
        names = os.listdir(self.folder)
        if locks.WAITING in names:
            remove(f"{self.folder}/{locks.WAITING}")
        if "undo" in names and is_folder(self.undo):
            self.roll_back()
        for name in names:
            if name.startswith("work-") and (work := Work(f"{self.folder}/{name}")).try_own():
                try:
                    renames.resume(work.path, self.home)
                    work.remove()
                finally:
                    work.release()

    def unlock(self) -> None:
        self._lock.release()
        _remove_if_empty(self.folder)

    @interrupts.uninterrupted
    def mend(self) -> None:
        """Wait for a live writer's commit, or clear up after a dead one."""
        try:
            # A `Writer` keeps the lock between its commits.
            self.lock(unless=lambda: not self.is_unfinished())
        finally:
            self.unlock()

    def roll_back(self, *, own: bool = False) -> None:
        """Undo an update in place, and remove its undo log."""
        undo.roll_back(self.undo, self.path, own=own)
        # The logs go first: without them, what is left means that there is nothing to undo.
        for name in sorted(os.listdir(self.undo), reverse=True):
            os.unlink(os.path.join(self.undo, name))
        os.rmdir(self.undo)

    def remove_log(self) -> None:
        """Remove an undo log that has no records. The save is over, so errors are ignored."""
        for _ in range(2):
            with suppress(OSError):
                self.roll_back(own=True)

    def is_written(self) -> bool:
        """Whether a writer has the path, or had it when it was killed."""
        with suppress(PermissionError):
            return exists(self._lock.path)
        return False

    def is_appended_to(self) -> bool:
        """Whether a writer has the path and has changed none of its old bytes."""
        return self.is_written() and not self.is_unfinished()

    def is_unfinished(self) -> bool:
        """Whether the path may be between two versions."""
        try:
            return any(
                undo.has_records(self.undo)
                if name == "undo"
                else exists(os.path.join(self.folder, name, renames.MANIFEST))
                for name in os.listdir(self.folder)
                if name == "undo" or name.startswith("work-")
            )
        except (FileNotFoundError, NotADirectoryError):
            return False
        except PermissionError:
            return exists(self.folder)  # Another user's, so there is no telling.

    def _try_lock(self) -> bool:
        for _ in range(3):
            with suppress(FileExistsError):
                os.mkdir(self.folder)
            try:
                return self._lock.try_acquire()
            except FileNotFoundError:
                continue  # The last holder has just removed it.
            except OSError:
                # Only its holder may remove the file that this attempt has left.
                with suppress(OSError):
                    self._lock.try_acquire()
                self._lock.release()
                raise
        return False


class Work:
    """One writer's folder of temporary files.

    The writer is alive while ``owner`` in it is locked.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._owner = LockFile(os.path.join(path, "owner"))

    def try_own(self) -> bool:
        try:
            return self._owner.try_acquire()
        except FileNotFoundError:
            return False  # Its writer is just removing it.

    def release(self) -> None:
        self._owner.release()

    def clear(self) -> None:
        """Remove what a commit has left here, and keep the folder for the next."""
        remove(os.path.join(self.path, renames.MANIFEST))
        with suppress(OSError):
            for entry in list(os.scandir(self.path)):
                if not entry.name.startswith("owner"):
                    (_remove_tree if entry.is_dir() else remove)(entry.path)

    def remove(self) -> None:
        """Remove the folder. Errors are ignored: the save is over, and the next clears up."""
        # The manifest goes first, or it could be resumed with some of its files missing.
        remove(os.path.join(self.path, renames.MANIFEST))
        # The lock goes next, since NFS keeps a folder while a file in it is open. Whoever takes
        # the folder for a dead writer's from here on can only help to remove it.
        self.release()
        _remove_tree(self.path)


def _remove_tree(folder: str) -> None:
    for _ in range(2):
        if _remove_if_empty(folder):
            return
        import shutil  # With its compressors, it would add to the start of every script.

        with suppress(OSError):
            shutil.rmtree(folder, ignore_errors=True)


def _remove_if_empty(folder: str) -> bool:
    """Tell whether the folder is gone. A passing error gets a second try."""
    for _ in range(2):
        try:
            os.rmdir(folder)
            return True
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.ENOENT):
                return error.errno == errno.ENOENT
    return False


def recover(path: str | os.PathLike[str]) -> None:
    """Make `path` consistent before it is read: wait for a commit, or repair what a kill left."""
    if exists((journal := HiddenFolder(os.fspath(path))).folder):
        _recover(journal)


def _recover(journal: HiddenFolder) -> None:
    retry(lambda: not locks.is_commit_waiting(journal.folder), _STAND_BACK)
    if not journal.is_unfinished():
        return
    try:
        journal.mend()
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EROFS):
            raise
        if not retry(lambda: not journal.is_unfinished(), patience(2.0)):
            raise PermissionError(
                f"a save of {journal.path} is unfinished; someone who may write there must open "
                "it once with slabio, which completes or undoes the save"
            ) from error


def settled(path: str, look: Callable[[], T]) -> T:
    """Return the result of `look` from a time when no update of `path` is half made.

    A reader notes the file's version before it reads and checks it afterwards. That misses only
    an update that began before the look and pauses during the read, which is caught here. A file
    that is being appended to has no lasting version, so its commits are held off instead.
    """
    journal, began = HiddenFolder(path), time.monotonic()
    for looks in itertools.count(1):
        if has_folder := exists(journal.folder):
            _recover(journal)
        is_busy = (looks > 1 or (has_folder and journal.is_written())) and is_file(path)
        with locks.commits_held_off(path, journal.is_appended_to) if is_busy else nullcontext():
            before = status(path, follow=True)
            try:
                found = look()
            except (FormatError, KeyError, FileNotFoundError, FileChangedError):
                if not journal.is_unfinished() and _is_unchanged(path, before):
                    raise
            else:
                if not journal.is_unfinished():
                    return found
        seconds = patience(WAIT_FOR_WRITER) if journal.is_written() else 0
        if looks >= _LOOKS and time.monotonic() - began >= seconds:
            break
    raise FileChangedError(f"{path} is changed faster than it can be opened; try again later")


def _is_unchanged(path: str, before: os.stat_result | None) -> bool:
    now = status(path, follow=True)
    if before is None or now is None:
        return before is now
    is_same = FileVersion.of(now) == FileVersion.of(before)
    return os.path.samestat(now, before) and (is_same or only_grows.get()(now))


def recover_series(folder: str) -> None:
    """Likewise for numbered files, whose one journal is named after their pattern."""
    import glob

    for name in glob.glob(".*%*.slabio", root_dir=folder):
        recover(os.path.join(folder, name[1:].removesuffix(".slabio")))
