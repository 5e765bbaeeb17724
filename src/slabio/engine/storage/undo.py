"""The undo log of an update in place.

The undo log is a folder. ``head`` holds a signature and the file's first bytes; every other entry
is one writer's file of records, each a little-endian header (offset u64, length u64, CRC-32 u32 of
both and the data) and the bytes that were there. A record is on disk before its extent is
overwritten, and no byte is overwritten twice, so records may be undone in any order and a torn one
may be ignored. A record whose offset has the top bit set is a witness: it holds the first of the
new bytes, by which a half-written file is told from one changed since.
"""

from __future__ import annotations

import os
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO

import numpy as np

from slabio import activity
from slabio.engine.storage.files import exists, privacy, sync_path
from slabio.errors import FormatError

_SIGNATURE = b"slabio undo 1\n"
_HEAD_BYTES = 4096
_WITNESS, _WITNESS_BYTES = 2**63, 4096
_EXTENT = struct.Struct("<QQ")
_CHECKSUM = struct.Struct("<I")


def begin(folder: str, path: str) -> None:
    """Create the undo log `folder` for the file `path`, as yet without records."""
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    os.mkdir(folder, privacy(path))
    with open(os.path.join(folder, "head"), "wb") as file:
        file.write(_SIGNATURE + head)


def record(folder: str, changes: Iterable[tuple[Sequence[int], memoryview, memoryview]]) -> None:
    """Put the old bytes of some extents safely on disk.

    A change has the offsets of extents of equal size, and their old and new bytes back to back.
    Only its first extent gets a witness.
    """
    with open(os.path.join(folder, f"log-{os.urandom(8).hex()}"), "xb", 2**18) as log:

        def append(offset: int, data: memoryview) -> None:
            extent = _EXTENT.pack(offset, len(data))
            log.write(extent + _CHECKSUM.pack(zlib.crc32(data, zlib.crc32(extent))))
            log.write(data)

        for offsets, old, new in changes:
            size = len(old) // len(offsets)
            for number, offset in enumerate(offsets):
                append(offset, old[number * size : (number + 1) * size])
                if not number:
                    append(offset | _WITNESS, new[: min(size, _WITNESS_BYTES)])
        log.flush()
        with activity.phase("syncing"):
            os.fsync(log.fileno())
    hidden = os.path.dirname(folder)
    for path in (os.path.join(folder, "head"), folder, hidden, os.path.dirname(hidden)):
        sync_path(path)


def has_records(folder: str) -> bool:
    return next(_records(folder), None) is not None


def roll_back(folder: str, path: str, *, own: bool = False) -> None:
    """Restore every recorded extent. Doing so twice does no harm.

    Unless the log is this process's `own`, the file must still be the one that its writer left.
    """
    if not has_records(folder) or not exists(path):
        return
    with open(os.path.join(folder, "head"), "rb") as file:
        head = file.read(len(_SIGNATURE) + _HEAD_BYTES)
    if not head.startswith(_SIGNATURE):
        raise FormatError(f"{folder} is the journal of a newer slabio; upgrade to open {path}")
    with open(path, "r+b") as file:
        if not own and not _is_as_left(file, folder, head[len(_SIGNATURE) :]):
            raise FormatError(
                f"an update of {path} was interrupted, and another program has changed the file "
                f"since; check the file, then delete {folder} to use it as it is"
            )
        for offset, old in _records(folder):
            if offset < _WITNESS:
                file.seek(offset)
                file.write(old)
        file.flush()
        os.fsync(file.fileno())


def _is_as_left(file: BinaryIO, folder: str, old_head: bytes) -> bool:
    """Tell whether the file's head, and each witnessed byte, is either the old or the new one."""
    head, old = bytearray(file.read(len(old_head))), b""
    for offset, data in _records(folder):
        if offset < _WITNESS:
            old = data
            if offset < len(head):
                head[offset : offset + len(old)] = old
            continue
        file.seek(offset - _WITNESS)
        now, before, after = (
            np.frombuffer(part, np.uint8) for part in (file.read(len(data)), old[: len(data)], data)
        )
        if len(now) < len(after) or not np.all((now == before) | (now == after)):
            return False
    return head[: len(old_head)] == old_head


def _records(folder: str) -> Iterator[tuple[int, bytes]]:
    for name in os.listdir(folder):
        if not name.startswith("log-"):
            continue
        with open(os.path.join(folder, name), "rb") as log:
            size = os.fstat(log.fileno()).st_size
            while log.tell() + _EXTENT.size + _CHECKSUM.size <= size:
                extent, checksum = log.read(_EXTENT.size), log.read(_CHECKSUM.size)
                offset, length = _EXTENT.unpack(extent)
                old = log.read(min(length, size))
                if _CHECKSUM.pack(zlib.crc32(old, zlib.crc32(extent))) != checksum:
                    break
                yield offset, old
