"""Compressed streams as files that can be read by range.

A deflate stream can only be read from its start, so the first read in a process inflates it into a
temporary file. That file has no name, so it vanishes with the process however that ends. The latest
few are kept for further reads.
"""

from __future__ import annotations

import atexit
import gzip
import io
import os
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

from slabio.engine.storage.fileobj import BulkStream
from slabio.engine.storage.files import Reader
from slabio.engine.storage.ranges import DISK, Access, File, RangeReader
from slabio.errors import FormatError

MAX_INFLATED = 16 * 2**30
"""The default limit on what one stream may inflate to."""
DAMAGE = (EOFError, zlib.error, zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError)
"""What `zipfile` and `gzip` raise for bad input, but for `gzip.BadGzipFile`."""
_BLOCK = 2**20
_KEPT_BYTES = 2**30
_KEPT_FILES = 32

_copies: dict[tuple[File, str | None], tuple[IO[bytes], int]] = {}
"""The temporary files with their sizes, the one that was used last at the end."""
_turn = threading.Lock()
_makers = [threading.Lock() for _ in range(16)]
"""Threads that want the same stream take the same lock, so only one of them inflates it."""


def _unlock() -> None:
    global _turn
    _turn, _makers[:] = threading.Lock(), [threading.Lock() for _ in _makers]


os.register_at_fork(after_in_child=_unlock)


class Inflated(NamedTuple):
    """The contents of a gzip file, or of a compressed member of a zip file."""

    path: str
    outer: File
    member: str | None
    size: int

    @classmethod
    def of_gzip(cls, file: File, limit: int) -> Inflated:
        """A gzip file does not declare its size reliably, so this inflates it."""
        descriptor = _copy_of(file, None, file.path, limit)
        try:
            if (size := os.fstat(descriptor).st_size) > limit:
                raise over_limit(file.path, limit)
        finally:
            os.close(descriptor)
        return cls(file.path, file, None, size)

    @property
    def version(self) -> Hashable:
        return self.outer.version

    @property
    def access(self) -> Access:
        return DISK

    def check(self) -> None:
        self.outer.check()

    def open(self) -> RangeReader:
        self.outer.check()
        return Reader(self.path, _copy_of(self.outer, self.member, self.path, self.size))


def over_limit(path: str, limit: int) -> FormatError:
    return FormatError(
        f"{path} inflates past the limit of {limit:,} bytes; if that is as it should be, and the "
        "temporary folder has the space, raise max_inflated="
    )


def _copy_of(outer: File, member: str | None, path: str, limit: int) -> int:
    """A new descriptor of the inflated stream."""
    key = outer, member
    with _makers[hash(key) % len(_makers)]:
        with _turn:
            found = _copies.pop(key, None)
        found = found or _inflate(outer, member, path, limit)
        with _turn:
            _copies[key] = found
            while len(_copies) > 1 and (
                len(_copies) > _KEPT_FILES or sum(n for _, n in _copies.values()) > _KEPT_BYTES
            ):
                _copies.pop(next(iter(_copies)))[0].close()
            return os.dup(found[0].fileno())


@atexit.register
def _close_copies() -> None:
    while _copies:
        _copies.popitem()[1][0].close()


def _inflate(outer: File, member: str | None, path: str, limit: int) -> tuple[IO[bytes], int]:
    copy = tempfile.TemporaryFile(prefix="slabio-")  # noqa: SIM115
    try:
        with _stream(outer, member, path) as stream:
            while block := stream.read(min(_BLOCK, limit + 1 - copy.tell())):
                if copy.tell() + len(block) > limit:
                    raise over_limit(path, limit)
                copy.write(block)
        if member is not None and copy.tell() != limit:
            raise FormatError(f"{path} is damaged: it has {copy.tell()} of its {limit} bytes")
        copy.flush()
    except BaseException:
        copy.close()
        raise
    return copy, copy.tell()


@contextmanager
def _stream(outer: File, member: str | None, path: str) -> Iterator[IO[bytes]]:
    """Both kinds check their CRC at the end, and `zipfile` stops at the declared size."""
    with outer.open() as reader:
        ahead = 8 * _BLOCK if outer.access.requests else _BLOCK // 8
        raw = io.BufferedReader(BulkStream(reader, outer.size), ahead)
        try:
            if member is None:
                with gzip.open(raw) as whole:
                    yield whole  # type: ignore[misc]
            else:
                with zipfile.ZipFile(raw) as archive, archive.open(member) as part:
                    yield part
        except (*DAMAGE, gzip.BadGzipFile) as error:
            raise FormatError(f"{path} is damaged: {error}") from error
