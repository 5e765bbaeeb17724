"""Streams that can only be read from their start, as files that can be read by range.

The first read in a process copies the stream into a temporary file, a *spool*. That file has no
name, so it vanishes with the process however that ends. The latest few are kept for further reads.
"""

from __future__ import annotations

import codecs
import io
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from slabio.engine.storage.fileobj import BulkStream
from slabio.engine.storage.files import Reader
from slabio.engine.storage.ranges import DISK, Access, File, RangeReader
from slabio.errors import FormatError
from slabio.lru import LRU

if TYPE_CHECKING:
    import gzip
    import zlib as zlib
else:
    try:  # ISA-L inflates two to three times as fast, but has no wheels for some processors.
        from isal import igzip as gzip
        from isal import isal_zlib as zlib
    except ImportError:
        import gzip
        import zlib

B = TypeVar("B", bound=bytes | memoryview)

MAX_INFLATED = 16 * 2**30
"""The default limit on what one stream may inflate to."""
_BLOCK = 2**18
_KEPT_BYTES = 2**31


class Spool:
    """Bytes in a temporary file, which lasts as long as this object or one of its readers."""

    def __init__(self, blocks: Iterable[bytes]) -> None:
        with tempfile.TemporaryFile(prefix="slabio-") as file:
            file.writelines(blocks)
            self.size, self._descriptor = file.tell(), os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    def open(self, path: str) -> Reader:
        return Reader(path, os.dup(self._descriptor))


spools = LRU[Any, Spool](64, nbytes=_KEPT_BYTES, size_of=lambda s: min(s.size, _KEPT_BYTES))
_makers: weakref.WeakValueDictionary[object, threading.Lock] = weakref.WeakValueDictionary()


def spooled(key: object, blocks: Callable[[], Iterable[bytes]]) -> Spool:
    """Return the spool that is kept under `key`. Of the threads that want it, only one makes it."""
    # A forked child must not wait for a lock that a thread of its parent held.
    with _makers.setdefault((os.getpid(), key), threading.Lock()):
        return spools.get_or_make(key, lambda: Spool(blocks()))


class Inflated(NamedTuple):
    """The contents of a gzip file or of a zip file's deflated member, or a text as UTF-8."""

    path: str
    outer: File
    """The gzip file, the member's stored bytes, or the text."""
    size: int
    crc: int | None = None
    """A member's, from the directory of its archive. A gzip file holds its own."""
    encoding: str | None = None

    @classmethod
    def of_gzip(cls, file: File, limit: int) -> Inflated:
        """A gzip file does not declare its size reliably, so this inflates it."""
        return cls(file.path, file, limit)._measured()

    @classmethod
    def of_text(cls, file: File, encoding: str, limit: int) -> Inflated:
        """Return a text as UTF-8. Bytes that are not of its `encoding` raise `UnicodeError`."""
        return cls(file.path, file, limit, encoding=encoding)._measured()

    def _measured(self) -> Inflated:
        """Return this with its true size. Until now `size` is the limit."""
        if (size := self._spool().size) > self.size:
            raise over_limit(self.path, self.size)
        return self._replace(size=size)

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
        return self._spool().open(self.path)

    def _spool(self) -> Spool:
        return spooled((self.outer, self.crc, self.encoding), self._blocks)

    def _blocks(self) -> Iterator[bytes]:
        blocks, left = blocks_of(self.outer), self.size
        if self.encoding is not None:
            blocks = map(str.encode, codecs.iterdecode(blocks, self.encoding))
        elif self.crc is not None:
            blocks = checked(self.path, inflate(self.path, blocks), self.size, self.crc)
        else:
            blocks = _gunzip(self.outer)
        for block in blocks:
            if (left := left - len(block)) < 0:
                raise over_limit(self.path, self.size)
            yield block


def _gunzip(file: File) -> Iterator[bytes]:
    with file.open() as reader:
        try:
            with gzip.open(
                io.BufferedReader(BulkStream(reader, file.size), _read_size(file))
            ) as raw:
                yield from iter(lambda: raw.read(_BLOCK), b"")
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise FormatError(f"{file.path} is damaged: {error}") from error


def over_limit(path: str, limit: int) -> FormatError:
    return FormatError(
        f"{path} inflates past the limit of {limit:,} bytes; if that is as it should be, and the "
        "temporary folder has the space, raise max_inflated="
    )


def _read_size(file: File) -> int:
    return 8 * 2**20 if file.access.requests else _BLOCK


def blocks_of(file: File) -> Iterator[bytes]:
    """Yield the bytes of a file from its start to its end."""
    with file.open() as reader:
        step = _read_size(file)
        yield from (reader.read(at, min(step, file.size - at)) for at in range(0, file.size, step))


def inflate(path: str, stored: Iterable[bytes | memoryview], most: int = _BLOCK) -> Iterator[bytes]:
    """Yield the contents of a raw deflate stream, up to `most` bytes at a time."""
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    try:
        for data in stored:
            while not inflater.eof and (block := inflater.decompress(data, most)):
                yield block
                data = inflater.unconsumed_tail
    except zlib.error as error:
        raise FormatError(f"{path} is damaged: {error}") from None


def checked(path: str, blocks: Iterable[B], size: int, crc: int | None) -> Iterator[B]:
    """Yield the blocks of a zip file's member, and raise unless they have its size and its CRC."""
    left, found = size, 0
    for block in blocks:
        if (left := left - len(block)) < 0:
            break
        found = zlib.crc32(block, found)
        yield block
    if left:
        raise FormatError(f"{path} is damaged: it does not have the {size} bytes it declares")
    if found != crc:
        raise FormatError(f"{path} is damaged: its CRC does not match")
