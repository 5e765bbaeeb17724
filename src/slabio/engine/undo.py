"""The undo journal of an update in place.

The journal is a folder. ``head`` holds a signature and the file's first bytes; every other
entry is one writer's log of records, each a little-endian header (offset u64, length u64,
CRC-32 u32 of both and the data) and the bytes that were there. A record is on disk before its
extent is overwritten, and no byte is overwritten twice, so records may be undone in any order
and a torn one may be ignored.
"""

from __future__ import annotations

import errno
import os
import struct
import tempfile
import zlib
from collections.abc import Iterable, Iterator

from slabio.errors import FormatError

_SIGNATURE = b"slabio undo 1\n"
_HEAD_BYTES = 4096
_EXTENT = struct.Struct("<QQ")
_CHECKSUM = struct.Struct("<I")


def sync_path(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some file systems cannot sync a folder, and need not.
        if not (os.path.isdir(path) and error.errno in (errno.EINVAL, errno.EOPNOTSUPP)):
            raise
    finally:
        os.close(descriptor)


def begin(folder: str, path: str) -> None:
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    os.mkdir(folder)
    with open(os.path.join(folder, "head"), "wb") as file:
        file.write(_SIGNATURE + head)


def record(folder: str, extents: Iterable[tuple[int, memoryview]]) -> None:
    """Put the old bytes of some extents safely on disk."""
    descriptor, _ = tempfile.mkstemp(prefix="log-", dir=folder)
    with open(descriptor, "wb") as log:
        os.fchmod(descriptor, os.stat(os.path.join(folder, "head")).st_mode & 0o666)
        for offset, old in extents:
            extent = _EXTENT.pack(offset, len(old))
            log.write(extent + _CHECKSUM.pack(zlib.crc32(old, zlib.crc32(extent))))
            log.write(old)
        log.flush()
        os.fsync(descriptor)
    hidden = os.path.dirname(folder)
    for path in (os.path.join(folder, "head"), folder, hidden, os.path.dirname(hidden)):
        sync_path(path)


def has_records(folder: str) -> bool:
    return next(_records(folder), None) is not None


def roll_back(folder: str, path: str) -> None:
    """Restore every recorded extent. Doing so twice does no harm."""
    if not has_records(folder) or not os.path.exists(path):
        return
    with open(os.path.join(folder, "head"), "rb") as file:
        expected = file.read(len(_SIGNATURE) + _HEAD_BYTES)
    if not expected.startswith(_SIGNATURE):
        raise FormatError(f"{folder} is the journal of a newer slabio; upgrade to open {path}")
    expected = expected[len(_SIGNATURE) :]
    with open(path, "r+b") as file:
        head = bytearray(file.read(len(expected)))
        for offset, old in _records(folder):
            if offset < len(head):
                head[offset : offset + len(old)] = old
        if head[: len(expected)] != expected:
            raise FormatError(
                f"an update of {path} was interrupted, and another program has changed the file "
                f"since; check the file, then delete {folder} to use it as it is"
            )
        for offset, old in _records(folder):
            file.seek(offset)
            file.write(old)
        file.flush()
        os.fsync(file.fileno())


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
