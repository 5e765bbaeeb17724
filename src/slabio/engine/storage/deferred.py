"""Writes over old bytes that wait in a folder until an append is committed.

An append leaves the old part of its file alone until the commit, so that other programs can go on
reading it. Each rank sets its overwrites aside here, and rank 0 makes all of them at the commit.
These files mean nothing after a kill, so they are never synced.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable, Iterator

_EXTENT = struct.Struct("<QQ")
_PREFIX = "deferred-"


def set_aside(folder: str, writes: Iterable[tuple[int, memoryview]]) -> None:
    """Keep writes, each an offset and its new bytes."""
    with open(os.path.join(folder, _PREFIX + os.urandom(8).hex()), "xb") as file:
        for offset, data in writes:
            file.write(_EXTENT.pack(offset, len(data)))
            file.write(data)


def take(folder: str) -> Iterator[tuple[int, bytes]]:
    """Remove and yield the writes that were set aside. They are disjoint, so any order will do."""
    for name in os.listdir(folder):
        if name.startswith(_PREFIX):
            with open(path := os.path.join(folder, name), "rb") as file:
                while header := file.read(_EXTENT.size):
                    offset, size = _EXTENT.unpack(header)
                    yield offset, file.read(size)
            os.unlink(path)
