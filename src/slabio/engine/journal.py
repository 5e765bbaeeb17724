"""The hidden folder beside a file, and recovery from what a killed writer left in it.

``.NAME.slabio/`` exists only during a save of ``NAME``, or after a kill. It holds ``lock``,
the ``undo`` journal of an update in place, and one ``work-*`` folder for each writer.
"""

from __future__ import annotations

import errno
import glob
import hashlib
import os
import shutil
from contextlib import suppress

from slabio.engine import moves, undo
from slabio.engine.locks import LockFile, patience, retry

WAIT_FOR_WRITER = 60.0


class Journal:
    def __init__(self, path: str) -> None:
        self.path = os.path.realpath(path) if os.path.islink(path) else os.path.abspath(path)
        self.home, name = os.path.split(self.path)
        if len(os.fsencode(name)) > 240:
            name = hashlib.sha256(os.fsencode(name)).hexdigest()
        self.folder = os.path.join(self.home, f".{name}.slabio")
        self.undo = os.path.join(self.folder, "undo")
        self._lock = LockFile(os.path.join(self.folder, "lock"))

    def lock(self, wait: float | None = None) -> None:
        """Exclude other writers of this path, and clear up after dead ones."""
        if self._lock.held:
            return
        seconds = patience(WAIT_FOR_WRITER) if wait is None else wait
        if not retry(self._try_lock, seconds):
            raise BlockingIOError(
                errno.EWOULDBLOCK,
                f"another process has been writing {self.path} for {seconds:g} s; try again, or "
                "raise SLABIO_LOCK_TIMEOUT",
            )
        if os.path.isdir(self.undo):
            self.roll_back()
        for work in self._work_folders():
            owner = LockFile(os.path.join(work, "owner"))
            with suppress(FileNotFoundError):
                if owner.try_acquire():
                    try:
                        moves.resume(work, self.home)
                        remove_work(work)
                    finally:
                        owner.release()

    def unlock(self) -> None:
        self._lock.release()
        with suppress(OSError):
            os.rmdir(self.folder)

    def roll_back(self) -> None:
        undo.roll_back(self.undo, self.path)
        # The logs go first: without them, what is left means that there is nothing to undo.
        for name in sorted(os.listdir(self.undo), reverse=True):
            os.unlink(os.path.join(self.undo, name))
        os.rmdir(self.undo)

    def is_unfinished(self) -> bool:
        """Whether the path may be between two versions."""
        try:
            return (os.path.isdir(self.undo) and undo.has_records(self.undo)) or any(
                os.path.exists(os.path.join(work, moves.MANIFEST)) for work in self._work_folders()
            )
        except FileNotFoundError:
            return False

    def _work_folders(self) -> list[str]:
        names = os.listdir(self.folder)
        return [os.path.join(self.folder, name) for name in names if name.startswith("work-")]

    def _try_lock(self) -> bool:
        with suppress(FileExistsError):
            os.mkdir(self.folder)
        try:
            return self._lock.try_acquire()
        except FileNotFoundError:
            return False  # The last holder has just removed it.


def remove_work(work: str) -> None:
    # The manifest goes first, or it could be resumed with some of its files missing.
    with suppress(OSError):
        os.unlink(os.path.join(work, moves.MANIFEST))
    shutil.rmtree(work, ignore_errors=True)


def recover(path: str | os.PathLike[str]) -> None:
    """Make `path` whole before it is read: wait for a commit, or mend what a kill left."""
    journal = Journal(os.fspath(path))
    if not os.path.isdir(journal.folder) or not journal.is_unfinished():
        return
    try:
        journal.lock()
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EROFS):
            raise
        if not retry(lambda: not journal.is_unfinished(), patience(2.0)):
            raise PermissionError(
                f"a save of {journal.path} is unfinished; someone who may write there must open "
                "it once with slabio, which completes or undoes the save"
            ) from error
    finally:
        journal.unlock()


def recover_series(folder: str) -> None:
    """Likewise for numbered files, whose one journal is named after their pattern."""
    for name in glob.glob(".*%*.slabio", root_dir=folder):
        recover(os.path.join(folder, name[1:].removesuffix(".slabio")))
