"""A text file as a sequence of code units, whatever its encoding and compression.

Digits, separators and line ends are ASCII, so the text is never decoded as a whole: a code
unit of UTF-16 is narrowed to one byte, and only names and odd cells become strings.
"""

import codecs
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from slabio.engine.files import FileRef
from slabio.errors import FormatError
from slabio.formats.csv.streams import GZIP_MAGIC, Content, open_content

MAX_ROW = 256 * 2**20

_HEAD = 256
LINE_END = re.compile(rb"\r\n?|\n")
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: None,
}
_UNITS = {"utf-16-le": "<u2", "utf-16-be": ">u2", "utf-32-le": "<u4", "utf-32-be": ">u4"}


@dataclass(frozen=True)
class Piece:
    """A run of text in memory."""

    data: bytes
    """One byte for each code unit; exact for ASCII."""
    raw: bytes
    encoding: str | None
    """None for UTF-8 where that is valid, and Windows-1252 elsewhere."""

    @classmethod
    def of(cls, text: str) -> "Piece":
        """Wrap a string."""
        data = text.encode(errors="replace")
        return cls(data, data, None)

    def __getitem__(self, span: slice) -> "Piece":
        data = self.data[span]
        if self.raw is self.data:
            return Piece(data, data, self.encoding)
        start, stop, _ = span.indices(len(self.data))
        unit = _unit_size(self.encoding)
        return Piece(data, self.raw[start * unit : stop * unit], self.encoding)

    def text(self, start: int, stop: int) -> str:
        """Decode a range."""
        unit = _unit_size(self.encoding)
        raw = self.raw[start * unit : stop * unit]
        if self.encoding:
            return raw.decode(self.encoding, errors="replace")
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return raw.decode("cp1252", errors="replace")

    def lines(self, stop: int) -> int:
        """Count the line ends before an offset."""
        count = self.data.count
        returns = count(b"\r", 0, stop)
        return count(b"\n", 0, stop) + (returns and returns - count(b"\r\n", 0, stop))


@dataclass(frozen=True)
class TextFile:
    """A text file that any rank can open."""

    file: FileRef
    gzipped: bool
    encoding: str | None
    start: int
    """The offset after the byte order mark."""

    @classmethod
    def detect(cls, path: str, encoding: str | None) -> "TextFile":
        """Find the compression, and the encoding as far as `encoding` leaves it open."""
        file = FileRef.of(path)
        with open_content(file, gzipped=False) as content:
            head = content.read(0, _HEAD)
        if gzipped := head.startswith(GZIP_MAGIC):
            with open_content(file, gzipped=True) as content:
                head = content.read(0, _HEAD)
        mark = next((mark for mark in _MARKS if head.startswith(mark)), b"")
        found = _MARKS[mark] if mark else _unmarked_utf16(head)
        if encoding in ("utf-16", "utf-32"):
            encoding = found if found and found.startswith(encoding) else encoding + "-le"
        elif encoding == "utf-8-sig":
            encoding = "utf-8"
        encoding = encoding or found
        if mark and _UNITS.get(encoding or "") != _UNITS.get(found or ""):
            raise FormatError(
                f"{path} is marked as {found or 'utf-8'}, not {encoding}; leave encoding= out"
            )
        return cls(file, gzipped, encoding, len(mark) // _unit_size(encoding))

    @property
    def end(self) -> int | None:
        """The offset at which the text ends, unless only inflating it can tell."""
        return None if self.gzipped else -(-self.file.size // _unit_size(self.encoding))

    @contextmanager
    def open(self) -> Iterator["Text"]:
        """Open the file for reading."""
        with open_content(self.file, self.gzipped) as content:
            yield Text(content, self.encoding, self.start)


@dataclass(frozen=True)
class Text:
    """An open text file. Offsets count code units."""

    source: Content
    encoding: str | None
    start: int

    @property
    def name(self) -> str:
        """What messages call the file."""
        return self.source.file.path

    @property
    def unit(self) -> int:
        """The bytes in a code unit."""
        return _unit_size(self.encoding)

    def piece(self, start: int, stop: int) -> Piece:
        """Read a range, cut short by the end of the file."""
        raw = self.source.read(start * self.unit, stop * self.unit)
        if self.unit == 1:
            return Piece(raw, raw, self.encoding)
        if len(raw) % self.unit:
            raise FormatError(f"{self.name} is cut off within a character of {self.encoding}")
        units = np.frombuffer(raw, _UNITS[self.encoding or ""])
        return Piece(np.minimum(units, 255).astype(np.uint8).tobytes(), raw, self.encoding)

    def keep_from(self, offset: int) -> None:
        """Announce that the next reads lie at or after an offset."""
        self.source.keep_from(offset * self.unit)

    def ends_by(self, offset: int) -> bool:
        """Tell whether no text lies at or after an offset."""
        return not self.source.read(offset * self.unit, offset * self.unit + 1)

    def line_border(self, offset: int, limit: int | None = None) -> int:
        """Return the first start of a line at or after `offset`, or else `limit`.

        The end of the file counts as one. Past it, the result is `offset`.
        """
        position, step = offset - 1, 2**10
        while limit is None or position < limit:
            if position - offset > MAX_ROW:
                raise FormatError(
                    f"{self.name}: the line at byte {offset * self.unit} is longer than the "
                    f"limit of {MAX_ROW // 2**20} MiB"
                )
            # One unit more shows whether a CR at the end is half of a CRLF.
            data = self.piece(position, position + step + 1).data
            match = LINE_END.search(data)
            if match and match.start() < step:
                return position + match.end()
            if len(data) <= step:
                return max(offset, position + len(data))
            position, step = position + step, min(4 * step, 2**20)
        return limit


def _unit_size(encoding: str | None) -> int:
    return int(_UNITS[encoding][2]) if encoding in _UNITS else 1


def _unmarked_utf16(head: bytes) -> str | None:
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) * 4 <= len(head) or min(even, odd) * 8 > len(head):
        return None
    return "utf-16-be" if even > odd else "utf-16-le"
