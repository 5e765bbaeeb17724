"""The bytes of a file, inflated on the way if it is gzipped."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from slabio.engine.files import FileRef, Reader
from slabio.errors import FormatError

GZIP_MAGIC = b"\x1f\x8b"
_STEP = 2**18


@dataclass
class Content:
    """The bytes of an uncompressed file."""

    file: FileRef
    reader: Reader

    def read(self, start: int, stop: int) -> bytes:
        """Return a range, cut short by the end of the content."""
        size = min(stop, self.file.size) - start
        return self.reader.read(start, size) if size > 0 else b""

    def keep_from(self, start: int) -> None:
        """Announce that the next reads lie at or after an offset."""


@dataclass
class _Cursor:
    """How far a gzip file has been inflated."""

    inflater: Any = None
    """None between members."""
    consumed: int = 0
    pending: bytes = b""
    start: int = 0
    window: bytearray = field(default_factory=bytearray)
    """The content from `start` on."""


@dataclass
class _Inflated(Content):
    """Gzip can be read only forwards, so a window of it is kept. One thread at a time."""

    cursor: _Cursor

    def read(self, start: int, stop: int) -> bytes:
        if start < self.cursor.start:
            self.keep_from(start)
        cursor = self.cursor
        while cursor.start + len(cursor.window) < stop and self._inflate():
            pass
        return bytes(memoryview(cursor.window)[start - cursor.start : stop - cursor.start])

    def keep_from(self, start: int) -> None:
        if start < self.cursor.start:
            self.cursor = _Cursor()
        cursor = self.cursor
        while True:
            dropped = min(start - cursor.start, len(cursor.window))
            del cursor.window[:dropped]
            cursor.start += dropped
            if cursor.start == start or not self._inflate():
                return

    def _inflate(self) -> bool:
        """Take one bounded step; False at the end."""
        cursor = self.cursor
        if not cursor.pending:
            cursor.pending = super().read(cursor.consumed, cursor.consumed + _STEP // 4)
            cursor.consumed += len(cursor.pending)
        starved = not cursor.pending
        if cursor.inflater is None:
            # Members follow one another, and tape archives pad them with zeros.
            cursor.pending = cursor.pending.lstrip(b"\0")
            if not cursor.pending:
                return not starved
            cursor.inflater = zlib.decompressobj(wbits=31)
        try:
            data = cursor.inflater.decompress(cursor.pending, _STEP)
        except zlib.error as error:
            raise FormatError(f"{self.file.path} is a damaged gzip file: {error}") from None
        cursor.window += data
        if cursor.inflater.eof:
            cursor.pending, cursor.inflater = cursor.inflater.unused_data, None
        elif starved and not data:
            raise FormatError(f"{self.file.path} is a gzip file that is cut short")
        else:
            cursor.pending = cursor.inflater.unconsumed_tail
        return True


_parked: list[tuple[FileRef, _Cursor]] = []
"""Where the last read stopped, so that reading a file block by block inflates it only once."""


@contextmanager
def open_content(file: FileRef, gzipped: bool) -> Iterator[Content]:
    """Open a file for reading its content."""
    with file.open() as reader:
        if not gzipped:
            yield Content(file, reader)
            return
        try:
            last, cursor = _parked.pop()
        except IndexError:
            last = None
        content = _Inflated(file, reader, cursor if last == file else _Cursor())
        yield content
        _parked[:] = [(file, content.cursor)] if content.cursor.start else []
