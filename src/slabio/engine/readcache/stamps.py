"""Stamps: the inode, size and times of a local file, which tell its versions apart.

Whatever is kept of a file carries its stamp, and is used only while the file still has that stamp.
The kernel of small reads makes the same bytes.
"""

from __future__ import annotations

import os
import struct

_STAMP = struct.Struct("=Qqqq")
ABSENT = bytes(_STAMP.size)
"""The stamp of a file that is not there."""

_SECOND = 10**9
_TICK, _COARSE_TICK = 2 * 10**7, 2 * _SECOND
"""How long a file's times may stand still: in general, and where they are whole seconds."""


def stamp_of(descriptor: int) -> bytes:
    status = os.fstat(descriptor)
    return _STAMP.pack(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def stamp_at(path: str) -> bytes:
    """Opening the file makes an NFS client ask the server, which a plain stat need not."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except (FileNotFoundError, NotADirectoryError):
        return ABSENT
    try:
        return stamp_of(descriptor)
    finally:
        os.close(descriptor)


def is_settled(stamp: bytes, now: int) -> bool:
    """Whether a change of the file after `now`, in nanoseconds, is sure to change its stamp.

    A second write within one tick of the file system's clock leaves the times as they are.
    """
    changed: int = _STAMP.unpack(stamp)[-1]
    return abs(now - changed) > (_TICK if changed % _SECOND else _COARSE_TICK)
