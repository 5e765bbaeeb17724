"""Local files: what lies at a path, which version of it, and reading it by range.

`os.path.exists` and its kin say no on any error. A save that took a stale handle or an I/O error
for "there is no such file" would replace what it was to extend, so here such errors are raised.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import os
import stat
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import field
from itertools import islice, repeat
from operator import eq
from typing import NamedTuple, TypeAlias

import numpy as np

from slabio import activity
from slabio.engine.storage.ranges import DISK, Access, RangeReader, cut_short
from slabio.engine.threads import run
from slabio.errors import FileChangedError, FormatError
from slabio.geometry.index import Array
from slabio.parallel.scratch import Scratch
from slabio.structs import dataclass

Buffer: TypeAlias = Array | bytes | bytearray | memoryview
"""Contiguous bytes. An array must be 1-D and of uint8."""

_STAMP = struct.Struct("=Qqqq")
_SECOND = 10**9
_TICK, _COARSE_TICK = 2 * 10**7, 2 * _SECOND
"""How long a file's times may stand still: in general, and where they are whole seconds."""

only_grows: ContextVar[Callable[[os.stat_result], bool]] = ContextVar(
    "only_grows", default=lambda _: False
)
"""Set by a reader that holds off commits: tells a file that can change only beyond its end."""


def file_changed(path: str) -> FileChangedError:
    return FileChangedError(f"{path} has changed since it was opened; open it again")


def bytes_of(array: Array) -> Array:
    """Return the memory of a C-contiguous array as a 1-D array of bytes."""
    return array.reshape(-1).view(np.uint8)


def status(path: str, *, follow: bool = False) -> os.stat_result | None:
    """Return the result of ``stat``, or None if nothing lies at the path."""
    try:
        return os.stat(path, follow_symlinks=follow)
    except (FileNotFoundError, NotADirectoryError):
        return None


def exists(path: str) -> bool:
    """Tell whether anything lies at the path. A dangling link counts."""
    return status(path) is not None


def is_folder(path: str) -> bool:
    found = status(path, follow=True)
    return found is not None and stat.S_ISDIR(found.st_mode)


def is_file(path: str) -> bool:
    found = status(path, follow=True)
    return found is not None and stat.S_ISREG(found.st_mode)


def followed(path: str) -> str:
    """Return the absolute path with a final symbolic link resolved; its target need not exist."""
    path = os.path.abspath(path)
    for _ in range(40):
        found = status(path)
        if found is None or not stat.S_ISLNK(found.st_mode):
            return path
        folder, name = os.path.split(os.path.join(os.path.dirname(path), os.readlink(path)))
        path = os.path.normpath(os.path.join(os.path.realpath(folder), name))
    raise ValueError(f"{path} is a symbolic link that leads in a circle")


def privacy(path: str) -> int:
    """Return the mode for a folder with contents of `path`, closed to those who cannot read it."""
    found = status(path, follow=True)
    mode = 0o777 if found is None else found.st_mode
    with suppress(OSError, AttributeError):  # There is no such attribute, or this is not Linux.
        if os.getxattr(path, "system.posix_acl_access"):
            mode = 0  # Under an ACL, the mode does not tell who may read.
    return 0o700 | (0o070 if mode & stat.S_IRGRP else 0) | (0o007 if mode & stat.S_IROTH else 0)


@dataclass(frozen=True, slots=True)
class FileVersion:
    """One version of a local file. Versions are equal unless it was written to or replaced."""

    inode: int
    size: int
    modified: int
    """In nanoseconds, as is `changed`."""
    changed: int = field(compare=False)
    """The ctime, which also moves with permissions, links and extended attributes."""

    @classmethod
    def of(cls, file: str | int | os.stat_result) -> FileVersion:
        """Return the version of a path, of a descriptor, or in a result of ``stat``."""
        found = file if isinstance(file, os.stat_result) else os.stat(file)
        return cls(found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)

    @classmethod
    def at(cls, path: str) -> FileVersion:
        """Like `of`, but `ABSENT` if there is no file, and never from an NFS client's cache."""
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # This asks the server.
        except (FileNotFoundError, NotADirectoryError):
            return ABSENT
        try:
            return cls.of(descriptor)
        finally:
            os.close(descriptor)

    @property
    def stamp(self) -> bytes:
        """All four numbers, as the C routines pack them. What is cached of a file carries this.

        Unlike ``==`` it notices a writer that puts the modification time back, and it also
        changes with a ``chmod``. So a new stamp is a reason to read again, never an error.
        """
        return _STAMP.pack(self.inode, self.size, self.modified, self.changed)


ABSENT = FileVersion(0, 0, 0, 0)
"""The version of a file that is not there."""


def is_settled(stamp: bytes, now: int) -> bool:
    """Tell whether a change of the file after `now`, in nanoseconds, is sure to change its stamp.

    A second write within one tick of the file system's clock leaves the times as they are.
    """
    changed: int = _STAMP.unpack(stamp)[-1]
    return abs(now - changed) > (_TICK if changed % _SECOND else _COARSE_TICK)


class FileRef(NamedTuple):
    """A local file as it was when its metadata was read. Offsets are good for that version only.

    It has the part of a `FileVersion` that holds on every host and may be stored in an index.
    Inode numbers do not: FUSE file systems make them up anew on each mount.
    """

    path: str
    size: int
    version: int
    """The file's modification time, in nanoseconds."""

    @property
    def access(self) -> Access:
        return DISK

    @classmethod
    def of(cls, path: str, found: os.stat_result | None = None) -> FileRef:
        """Return the file as it is now, or as a call of ``stat`` has `found` it."""
        found = found or os.stat(path)
        return cls(path, found.st_size, found.st_mtime_ns)

    def check(self, descriptor: int | None = None) -> None:
        found = os.stat(self.path if descriptor is None else descriptor)
        if FileRef.of(self.path, found) != self and not only_grows.get()(found):
            raise file_changed(self.path)

    def open(self) -> Reader:
        """To be used in a ``with`` block."""
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            self.check(descriptor)
        except BaseException:
            os.close(descriptor)
            raise
        return Reader(self.path, descriptor, self)


class Reader(RangeReader):
    """An open local file. Its `version` is checked at the end of the ``with`` block."""

    __slots__ = ("descriptor", "path", "version")
    descriptor: int

    def __init__(self, path: str, descriptor: int, version: FileRef | None = None) -> None:
        self.path, self.descriptor, self.version = path, descriptor, version

    def close(self) -> None:
        os.close(self.descriptor)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if self.version is not None and (kind is None or issubclass(kind, FormatError)):
                self.version.check(self.descriptor)
        finally:
            self.close()

    def read_into(self, buffer: Array, offset: int) -> None:
        done, size = 0, len(buffer)
        while done < size:
            with activity.phase("reading", size - done):
                rest = buffer[done:] if done else buffer
                count = os.preadv(self.descriptor, [rest.data], offset + done)
            if not count:
                raise cut_short(self.path, offset, size, os.fstat(self.descriptor).st_size)
            done += count

    def holds(self, offsets: Sequence[int], parts: Sequence[bytes]) -> bool:
        return all(map(eq, map(os.pread, repeat(self.descriptor), map(len, parts), offsets), parts))

    def read(self, offset: int, size: int) -> bytes:
        data = os.pread(self.descriptor, size, offset)
        return data if len(data) == size else super().read(offset, size)


_SYNCED_ONE_BY_ONE = 12
_SYNC_FILE_RANGE_WRITE = 2


@functools.cache
def libc(name: str) -> Callable[..., int] | None:
    """Return a function of the C library, if this system has it. It keeps ``errno`` for ctypes."""
    return getattr(ctypes.CDLL(None, use_errno=True), name, None)


def sync_path(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with activity.phase("syncing"):
            os.fsync(descriptor)
    except OSError as error:
        # Some file systems cannot sync a folder, and need not.
        if not (os.path.isdir(path) and error.errno in (errno.EINVAL, errno.EOPNOTSUPP)):
            raise
    finally:
        os.close(descriptor)


def start_writeback(descriptor: int, offset: int, size: int) -> None:
    """Have Linux begin to write an extent to disk. It does not wait, and a sync reports errors."""
    if (call := libc("sync_file_range")) is not None:
        call(descriptor, ctypes.c_int64(offset), ctypes.c_int64(size), _SYNC_FILE_RANGE_WRITE)


def sync_paths(folder: str, paths: Iterable[str]) -> None:
    """Sync those of `paths` that exist. If they are many, sync the file system of `folder`."""
    rest = iter(paths)
    first = list(islice(rest, _SYNCED_ONE_BY_ONE + 1))
    if len(first) > _SYNCED_ONE_BY_ONE and _sync_file_system(folder):
        return

    def sync(path: str, _: Scratch) -> None:
        with suppress(FileNotFoundError):
            sync_path(path)

    # A file system commits the syncs that wait side by side as one.
    run(sync, sorted([*first, *rest]), workers=8)


def sync_files(folder: str, keys: Iterable[str]) -> None:
    """Sync files below `folder`, and the folders that lead to them."""
    names = set(keys)
    for key in list(names):
        while key and (key := os.path.dirname(key)) not in names:
            names.add(key)
    sync_paths(folder, [os.path.join(folder, name) for name in names])


def tree_of(path: str) -> Iterator[str]:
    """Yield a path and, if it is a folder, all that lies below it."""
    yield path
    if is_folder(path):
        for name in os.listdir(path):
            yield from tree_of(f"{path}/{name}")


def _sync_file_system(folder: str) -> bool:
    """Call Linux's ``syncfs``. False where there is none."""
    if (syncfs := libc("syncfs")) is None:
        return False
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with activity.phase("syncing"):
            code = ctypes.get_errno() if syncfs(descriptor) else 0
    finally:
        os.close(descriptor)
    if code not in (0, errno.ENOSYS):
        raise OSError(code, os.strerror(code), folder)
    return not code
