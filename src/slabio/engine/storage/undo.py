"""The undo log of an update in place.

The undo log is a folder. ``head`` holds a signature and the file's first bytes; every other entry
is one writer's file of records, each a little-endian header (offset u64, length u64, CRC-32 u32 of
both and the data) and the bytes that were there. A record is on disk before its extent is
overwritten, and no byte is overwritten twice, so records may be undone in any order and a torn one
may be ignored. A record whose offset has the top bit set is a witness: it holds the first of the
new bytes, by which a half-written file is told from one changed since.

An append that commits again and again keeps its folder, and writes each commit's records over those
of the last. So that none of those is taken for its own, it begins with a *salt*: a record of random
bytes, whose CRC-32 starts the checksums of all that follow. Its ``head`` has only the signature,
and the file's first bytes are a record with a witness.
"""

from __future__ import annotations

import errno
import os
import struct
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import BinaryIO

import numpy as np

from slabio import activity
from slabio.engine.storage.files import exists, privacy, sync_path
from slabio.errors import FormatError

_SIGNATURE = b"slabio undo 2\n"
_KNOWN_SIGNATURES = (b"slabio undo 1\n", _SIGNATURE)
"""Version 1 differs only in having no salt."""
_SALT, _SALT_BYTES = 2**64 - 1, 8
_HEAD_BYTES = 4096
_WITNESS, _WITNESS_BYTES = 2**63, 4096
_EXTENT = struct.Struct("<QQ")
_CHECKSUM = struct.Struct("<I")
_BATCH_BYTES = 16 * 2**20

_Write = tuple[int, bytes | memoryview]
"""An offset, and the new bytes for it."""


def begin(folder: str, path: str, head_bytes: int = _HEAD_BYTES) -> None:
    """Create the undo log `folder` for the file `path`, as yet without records."""
    with open(path, "rb") as file:
        head = file.read(head_bytes)
    os.mkdir(folder, privacy(path))
    with open(os.path.join(folder, "head"), "wb") as file:
        file.write(_SIGNATURE + head)


def record(folder: str, changes: Iterable[tuple[Sequence[int], memoryview, memoryview]]) -> None:
    """Put the old bytes of some extents safely on disk.

    A change has the offsets of extents of equal size, and their old and new bytes back to back.
    Only its first extent gets a witness.
    """
    with open(os.path.join(folder, f"log-{os.urandom(8).hex()}"), "xb", 2**18) as log:
        for offsets, old, new in changes:
            size = len(old) // len(offsets)
            for number, offset in enumerate(offsets):
                log.writelines(_record(offset, old[number * size : (number + 1) * size]))
                if not number:
                    log.writelines(_record(offset | _WITNESS, new[: min(size, _WITNESS_BYTES)]))
        log.flush()
        _sync(log.fileno())
    _sync_folder(folder)


class AppendLog:
    """The undo log of an append, for all of its commits. Its folder is synced only once."""

    def __init__(self, folder: str, path: str) -> None:
        begin(folder, path, 0)
        self._path, self._log = path, os.path.join(folder, "log-appends")
        open(self._log, "xb").close()
        _sync_folder(folder)
        self.is_retired = True
        """Whether there is nothing to undo."""
        self._is_retired_on_disk = True

    def overwrite(self, writes: Iterable[_Write]) -> None:
        """Replace disjoint extents of the file, each once it is recorded, and sync the file."""
        # A power cut must not leave a part of the last commit's records under a valid first one.
        mode, salt = "r+b" if self._is_retired_on_disk else "wb", os.urandom(_SALT_BYTES)
        self.is_retired = self._is_retired_on_disk = False
        records, seed, end = _record(_SALT, salt), zlib.crc32(salt), 0
        with open(self._path, "r+b", 0) as file, open(self._log, mode, 0) as log:
            descriptor = file.fileno()
            for batch in _batches(descriptor, writes):
                for offset, data in batch:
                    records += _record(offset, _read(descriptor, len(data), offset), seed)
                    records += _record(offset | _WITNESS, data[:_WITNESS_BYTES], seed)
                _write(log.fileno(), joined := b"".join(records), end)
                _sync(log.fileno(), data_only=True)
                records, end = [], end + len(joined)
                for offset, data in batch:
                    _write(descriptor, data, offset)
            _sync(descriptor)

    def retire(self, *, sync: bool) -> None:
        """Commit, by spoiling the first record, which hides the rest. An error takes that back."""
        descriptor = os.open(self._log, os.O_RDWR)
        try:
            checksum = _read(descriptor, _CHECKSUM.size, _EXTENT.size)
            try:
                _write(descriptor, bytes(~byte & 255 for byte in checksum), _EXTENT.size)
                if sync:
                    _sync(descriptor, data_only=True)
            except BaseException:
                _write(descriptor, checksum, _EXTENT.size)
                raise
            self.is_retired, self._is_retired_on_disk = True, sync
        finally:
            with suppress(OSError):
                os.close(descriptor)


def _batches(descriptor: int, writes: Iterable[_Write]) -> Iterator[list[_Write]]:
    """Group writes by their size. Those to the head of the file come last, as one of all of it."""
    head, size = bytearray(os.pread(descriptor, _HEAD_BYTES, 0)), 0
    batch: list[_Write] = []
    for offset, data in writes:
        if (inside := min(len(head) - offset, len(data))) > 0:
            head[offset : offset + inside] = data[:inside]
            offset, data = offset + inside, data[inside:]
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
        if data:
            batch.append((offset, data))
            size += len(data)
    yield [*batch, (0, bytes(head))]


def _read(descriptor: int, size: int, offset: int) -> bytes:
    data = os.pread(descriptor, size, offset)
    while len(data) < size:
        if not (more := os.pread(descriptor, size - len(data), offset + len(data))):
            raise OSError(errno.EIO, "a file was cut short during its commit")
        data += more
    return data


def _write(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    view = memoryview(data)
    while view:
        if not (count := os.pwrite(descriptor, view, offset)):
            raise OSError(errno.EIO, "nothing was written")
        view, offset = view[count:], offset + count


def _record(offset: int, data: bytes | memoryview, seed: int = 0) -> list[bytes | memoryview]:
    extent = _EXTENT.pack(offset, len(data))
    return [extent, _CHECKSUM.pack(zlib.crc32(data, zlib.crc32(extent, seed))), data]


def _sync(descriptor: int, *, data_only: bool = False) -> None:
    """Without the file's times, bytes that replace others need no commit of the disk's journal."""
    with activity.phase("syncing"):
        (os.fdatasync if data_only and sys.platform == "linux" else os.fsync)(descriptor)


def _sync_folder(folder: str) -> None:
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
    if not head.startswith(_KNOWN_SIGNATURES):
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
            size, seed = os.fstat(log.fileno()).st_size, 0
            while log.tell() + _EXTENT.size + _CHECKSUM.size <= size:
                extent, checksum = log.read(_EXTENT.size), log.read(_CHECKSUM.size)
                if len(checksum) < _CHECKSUM.size:  # A live writer has emptied the log.
                    break
                offset, length = _EXTENT.unpack(extent)
                old = log.read(min(length, size))
                if _record(offset, old, seed)[:2] != [extent, checksum]:
                    break
                if offset == _SALT:
                    seed = zlib.crc32(old)
                else:
                    yield offset, old
