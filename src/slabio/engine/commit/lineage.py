"""Telling a file that has only been appended to from one that was changed or replaced.

Size, time and inode cannot tell: a second run of a simulation makes a longer file with the same
labels, often on the same inode, and an append that commits into a copy gets a new one. So appends
leave a mark, the extended attribute ``user.slabio.appends``. It holds two modification times: since
the first, and until the second, nothing but appends has changed the file. While one is under way
the second is ``open``.

The mark is only a hint for readers. A file system that cannot store it fails no save.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import suppress

from slabio.engine.storage.files import FileVersion

_NAME = "user.slabio.appends"
_OPEN = "open"
Stamp = FileVersion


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
        status = os.stat(path)
        modified = status.st_mtime_ns + 1 + os.urandom(1)[0]
        os.utime(path, ns=(status.st_atime_ns, modified))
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
            since, until = os.getxattr(path, _NAME).decode().split()
            return int(since), until
    return None


def _write(path: str, since: int, until: int | str) -> None:
    if sys.platform == "linux":
        with suppress(OSError):
            os.setxattr(path, _NAME, f"{since} {until}".encode())
