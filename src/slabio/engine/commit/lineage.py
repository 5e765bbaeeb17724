"""Telling a file that has only been appended to from one that was changed or replaced.

Size, time and inode cannot tell: a second run of a simulation makes a longer file with the same
labels, often on the same inode, and an append that commits into a copy gets a new one. So appends
leave a mark, the extended attribute ``user.slabio.appends``. It holds two modification times: since
the first, and until the second, nothing but appends has changed the file. While one is under way
the second is ``open``.

The mark is only a hint for readers. A file system that cannot store it fails no save.
A writer relies on a `Witness` instead.
"""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Callable
from contextlib import suppress

from slabio.engine.storage.files import FileVersion, status
from slabio.errors import FileChangedError

_SAMPLES, _SAMPLE_BYTES = 8, 4096
MARK = "user.slabio.appends"
_OPEN = "open"


class Witness:
    """Tells a writer whether a path still holds the file or folder that it is adding to.

    Copying over a file keeps its inode, and the writer's own ranks change its time. But they leave
    its first `size` bytes alone until the commit, so samples of those are compared.
    """

    def __init__(self, path: str, size: int | None = None) -> None:
        # While it is open, its inode cannot be given to a new file.
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        try:
            self._status = os.fstat(self._descriptor)
            size = self._status.st_size if size is None else size
            self._kept = self._size = size * stat.S_ISREG(self._status.st_mode)
            self._samples = self._sample()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        with suppress(OSError):
            os.close(self._descriptor)

    def allow_changes(self) -> None:
        """From now on, notice only another file under the path."""
        self._kept, self._size, self._samples = 0, 0, []

    def holds(self) -> bool:
        now = status(self._path, follow=True)
        if now is None or not os.path.samestat(now, self._status) or now.st_size < self._size:
            return False
        self._size = now.st_size if self._kept else 0
        return self._sample() == self._samples

    def check(self) -> None:
        if not self.holds():
            raise FileChangedError(
                f"{self._path} was moved, deleted or replaced while it was being written"
            )

    def _sample(self) -> list[bytes]:
        length = min(self._kept, _SAMPLE_BYTES)
        starts = {(self._kept - length) * n // (_SAMPLES - 1) for n in range(_SAMPLES)}
        return [os.pread(self._descriptor, length, start) for start in sorted(starts) if length]


def begin(path: str) -> None:
    """Before an append writes. It continues the last appends if nothing has happened since."""
    modified, mark = FileVersion.of(path).modified, _read(path)
    since = mark[0] if mark and mark[1] == str(modified) else modified
    _write(path, min(since, modified), _OPEN)


def end(path: str) -> None:
    """After an append, whether it was committed or taken back."""
    with suppress(OSError):
        if mark := _read(path):
            _write(path, mark[0], FileVersion.of(path).modified)


def seal(path: str) -> FileVersion | None:
    """Give a file a stamp that any later write changes. None if the file system cannot keep it.

    Modification times advance in ticks of milliseconds, so two writes may get the same one. The
    time is therefore moved a few nanoseconds off its tick.
    """
    with suppress(OSError):
        found = os.stat(path)
        modified = found.st_mtime_ns + 1 + os.urandom(1)[0]
        os.utime(path, ns=(found.st_atime_ns, modified))
        if (stamp := FileVersion.of(path)).modified == modified:
            return stamp
    return None


def hand_on(path: str, copy: str) -> None:
    """For a copy in which an append goes on."""
    if mark := _read(path):
        _write(copy, *mark)


def cut(path: str) -> None:
    """Before cells that the file has are changed or dropped."""
    if _read(path):
        _write(path, FileVersion.of(path).modified + 1, 0)


def was_only_appended_to(
    path: str, known: FileVersion, is_written: Callable[[], bool]
) -> bool | None:
    """Whether only appends have changed the file since `known`. None if there is no telling.

    `is_written` tells whether a slabio writer has the file.
    """
    now, mark = FileVersion.of(path), _read(path)
    if mark is None:
        return (is_written() or None) if now.inode == known.inode else False
    since, until = mark
    if since > known.modified:
        return False
    if until == str(now.modified) or (until == _OPEN and is_written()):
        return True
    return None if now.inode == known.inode else False


def _read(path: str) -> tuple[int, str] | None:
    if sys.platform == "linux":
        with suppress(OSError, ValueError):
            since, until = os.getxattr(path, MARK).decode().split()
            return int(since), until
    return None


def _write(path: str, since: int, until: int | str) -> None:
    if sys.platform == "linux":
        with suppress(OSError):
            os.setxattr(path, MARK, f"{since} {until}".encode())
