"""The files of a cache, and the locks on them."""

import errno
import fcntl
import os
import stat
import struct
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress

import h5py

from slabio.cache import layout
from slabio.cache.values import Data
from slabio.engine.commit import locks, recovery
from slabio.engine.commit.transaction import Stage
from slabio.engine.storage.files import ABSENT, FileVersion, sync_path
from slabio.file_formats.hdf5.editor import Editor, edit

_WAIT_FOR_OTHER_PROGRAM = 10.0
_ACL = "system.posix_acl_access"
_ACL_ENTRY = struct.Struct("<HHI")
"""After a header of four bytes, an ACL is entries of a tag, permissions and a user or group."""

# The threads of a process use caches one at a time, as they do HDF5. A fork waits for this lock, or
# the child would inherit locks that it can never release. Fork handlers run in reverse order, so
# this one, registered after the import of h5py, takes its lock before h5py's does.
PROCESS_LOCK = threading.RLock()
os.register_at_fork(
    before=PROCESS_LOCK.acquire,
    after_in_parent=PROCESS_LOCK.release,
    after_in_child=PROCESS_LOCK.release,
)
_holding = False


class CacheFiles:
    """The files of one cache: the HDF5 file, and the journal and lock in its hidden folder."""

    def __init__(self, path: str | os.PathLike[str], *, locking: bool = True) -> None:
        # All names of one file must lead to one lock.
        self.path = os.path.realpath(os.fsdecode(path))
        self._hidden = recovery.HiddenFolder(self.path)
        self._folder = self._hidden.folder
        self.journal_path = os.path.join(self._folder, "cache.sqlite")
        self._lock = os.path.join(self._folder, "cache.lock")
        self._overflow = f"{self.journal_path}-overflow"
        self._journal_files = self.journal_path, f"{self.journal_path}-journal", self._overflow
        self.locking = locking

    def follow_permissions(self) -> None:
        """Give the hidden folder and its files the permissions that the HDF5 file has now."""
        for path in self._folder, self._lock, *self._journal_files:
            self._share(path)

    def require_privacy(self) -> None:
        """Raise if others can read the journal but not the file, as when it is another user's."""
        with suppress(FileNotFoundError):
            if os.stat(self.journal_path).st_mode & ~os.stat(self.path).st_mode & 0o044:
                raise PermissionError(
                    f"{self.path}: its journal {self.journal_path} is open to users who cannot "
                    "read the file; have the journal's owner open the cache once"
                )

    def is_writable(self) -> bool:
        if self.is_gone():
            return True
        folder = self._folder if os.path.exists(self._folder) else self._hidden.home
        needed = [self.path, folder, *filter(os.path.exists, (self.journal_path, self._lock))]
        # The mode is looked at too, so that root respects a file that was made read-only.
        return all(os.access(path, os.W_OK) and os.stat(path).st_mode & 0o222 for path in needed)

    def is_gone(self) -> bool:
        return not os.path.exists(self.path)

    def is_blank(self) -> bool:
        """Tell whether the HDF5 file is absent or empty."""
        return self.is_gone() or (os.path.isfile(self.path) and not os.path.getsize(self.path))

    def stamp(self) -> str:
        """Return the HDF5 file's inode, size and times, which differ after any change to it."""
        found = FileVersion.at(self.path)
        return (
            "gone"
            if found is ABSENT
            else f"{found.inode} {found.size} {found.modified} {found.changed}"
        )

    @contextmanager
    def lock(self, *, exclusive: bool, writer: bool) -> Iterator[None]:
        """Hold the cache's lock. A reader goes on without it if the file system has no locks."""
        global _holding
        with PROCESS_LOCK:
            if _holding:
                raise OSError(
                    errno.EDEADLK,
                    f"{self.path}: a cache was used in the middle of another call, as from a "
                    "signal handler; set a flag there instead, for stored entries are safe",
                )
            descriptor = None
            try:
                _holding = True
                descriptor = self._open_lock(exclusive)
                if descriptor is not None and self.locking:
                    self._acquire(descriptor, exclusive, writer)
                yield
            finally:
                _holding = False
                if descriptor is not None:
                    os.close(descriptor)

    def recover(self, *, writer: bool) -> None:
        """Roll back an interrupted flush. A read-only user waits for another process to do so."""
        if writer:
            recovery.recover(self.path)
        elif not locks.retry(lambda: not self._hidden.is_unfinished(), locks.patience(2.0)):
            raise PermissionError(
                f"{self.path}: a flush was interrupted, and reading alone cannot undo it; "
                "open the cache once with the right to write"
            )

    def read(self) -> h5py.File:
        """Open the HDF5 file, waiting a while for another program that is writing it."""
        opened: list[h5py.File] = []

        def attempt() -> bool:
            try:
                opened.append(h5py.File(self.path, "r"))
            except BlockingIOError:
                return False
            except OSError as error:
                if error.errno not in locks.NO_LOCKS:
                    raise
                opened.append(h5py.File(self.path, "r", locking=False))
            return True

        seconds = locks.patience(_WAIT_FOR_OTHER_PROGRAM)
        with layout.damage_reported(self.path):
            if locks.retry(attempt, seconds):
                return opened[0]
        raise BlockingIOError(
            errno.EWOULDBLOCK,
            f"cannot read {self.path}: another program holds it open for writing; close it there",
        )

    def edit(self) -> AbstractContextManager[h5py.File]:
        """Open the HDF5 file for an atomic change."""
        return edit(self.path, locks.patience(_WAIT_FOR_OTHER_PROGRAM))

    def create(self) -> None:
        """Create an empty cache file, atomically."""
        with Stage(self.path, durable=True) as stage:
            with closing(Editor(stage.new_file())) as editor:
                layout.set_version(editor.h5)
                editor.finish()
            stage.commit()

    def create_journal(self) -> int:
        """Create an empty journal, and return its inode."""
        os.close(self._create(self.journal_path))
        return os.stat(self.journal_path).st_ino

    def delete_journal(self) -> None:
        for path in self._journal_files:
            locks.remove(path)

    def append_overflow(self, pieces: Iterable[Data], *, sync: bool) -> int:
        """Append a large entry of the journal to the overflow file, and return its offset."""
        if not os.path.exists(self._overflow):
            os.close(self._create(self._overflow))
        try:
            with open(self._overflow, "ab") as file:
                offset = file.tell()
                file.writelines(pieces)
        except OSError as error:
            message = f"{self.path}: cannot use its journal {self._overflow} ({error.strerror})"
            raise OSError(error.errno, message) from error
        for path in (self._overflow, self._folder) if sync else ():
            sync_path(path)
        return offset

    def read_overflow(self, offset: int, size: int) -> bytes:
        with open(self._overflow, "rb") as file:
            file.seek(offset)
            return file.read(size)

    def delete_overflow(self) -> None:
        """Delete the overflow file. No row of the journal may be pending."""
        locks.remove(self._overflow)

    def _open_lock(self, exclusive: bool) -> int | None:
        try:
            return os.open(self._lock, os.O_RDWR if exclusive else os.O_RDONLY)
        except FileNotFoundError:
            # Without a lock file nobody is writing, and a reader is to leave nothing behind.
            return self._create(self._lock) if exclusive else None

    def _create(self, path: str) -> int:
        """Create a file in the hidden folder, and the folder if need be; return a descriptor."""
        while True:
            try:
                os.mkdir(self._folder)
                self._share(self._folder)
            except FileExistsError:
                pass
            except OSError as error:
                raise OSError(error.errno, error.strerror, self.path) from None
            try:
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
                self._share(path)
                return descriptor
            except FileNotFoundError:
                # A save of the same path removes the folder when it finds it empty.
                if os.path.islink(self._folder):
                    raise

    def _share(self, path: str) -> None:
        """Give a file or folder the group, the ACL and the mode of the HDF5 file, if it is ours."""
        if os.path.islink(path):
            return
        with suppress(OSError):
            wanted, found, is_folder = os.stat(self.path), os.stat(path), path == self._folder
            if found.st_gid != wanted.st_gid:
                with suppress(PermissionError):
                    os.chown(path, -1, wanted.st_gid)
            # The owner keeps the right to write, or a file that was once read-only would stay so.
            mode, acl = wanted.st_mode & 0o066 | found.st_mode & 0o600, _acl_of(self.path)
            if is_folder:
                mode |= (mode & 0o444) >> 2 | found.st_mode & stat.S_ISGID
                acl = acl[:4] + b"".join(
                    _ACL_ENTRY.pack(tag, may | may >> 2, who)
                    for tag, may, who in _ACL_ENTRY.iter_unpack(acl[4:])
                )
            if sys.platform == "linux" and acl != _acl_of(path):
                os.setxattr(path, _ACL, acl) if acl else os.removexattr(path, _ACL)
            if acl or mode != stat.S_IMODE(found.st_mode):
                os.chmod(path, mode)

    def _acquire(self, descriptor: int, exclusive: bool, writer: bool) -> None:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        except OSError as error:
            if error.errno not in locks.NO_LOCKS:
                raise
            if writer:
                raise OSError(
                    error.errno,
                    f"{self.path}: the file system has no locks, so processes cannot share a cache "
                    "on it; use one that has (Lustre: mount option flock), or give each process "
                    "its own file with locking=False and join them with Cache.update",
                ) from None
            self.locking = False


def _acl_of(path: str) -> bytes:
    with suppress(OSError):
        return os.getxattr(path, _ACL) if sys.platform == "linux" else b""
    return b""


class LazyFile:
    """The HDF5 file, opened for reading when this object is first called."""

    def __init__(self, files: CacheFiles) -> None:
        self._files = files
        self._file: h5py.File | None = None

    def __call__(self) -> h5py.File:
        if self._file is None:
            self._file = self._files.read()
        return self._file

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()
