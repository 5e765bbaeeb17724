"""A text file as bytes in which digits, separators and line ends are ASCII.

UTF-8 and the common one-byte encodings are read in place, and only names and unusual fields are
decoded. Any other encoding is recoded to UTF-8 on the way in, so no separator is ever found
inside a character.
"""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from slabio.engine.overlap import overlap
from slabio.engine.storage.ranges import File
from slabio.engine.threads import run
from slabio.errors import FormatError
from slabio.file_formats.csv.encoding import NARROW, WIDE, detect_encoding, is_western
from slabio.file_formats.csv.streams import Seekable, Stream, open_content
from slabio.parallel.scratch import Scratch

T = TypeVar("T")

MAX_ROW = 256 * 2**20
LINE_END = re.compile(rb"\r\n?|\n")

_HEAD = 256
_TASK_BYTES = 2 * 2**20
_GZIP_MAGIC = b"\x1f\x8b"
_READ_IN_PLACE = ("utf-8", "ascii", "cp125", "iso8859")
_NOT_ASCII_TEXT = re.compile(rb"[\0\x80-\xff]")
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Piece:
    """A run of a file's text in memory."""

    data: bytes
    encoding: str | None
    """None if it is to be detected, which happens when the first non-ASCII byte is decoded."""

    def __getitem__(self, span: slice) -> "Piece":
        return Piece(self.data[span], self.encoding)

    @cached_property
    def _codec(self) -> str:
        return self.encoding or detect_encoding(self.data, NARROW) or "ascii"

    def text(self, start: int, stop: int) -> str:
        """Decode a range. Invalid bytes become surrogates, for `decoding_fault` to find."""
        data = self.data[start:stop]
        return data.decode() if data.isascii() else data.decode(self._codec, "surrogateescape")

    def decoding_fault(self, text: str) -> str | None:
        """Say why `text` from this piece cannot be given to the caller, if it was misdecoded."""
        if text.isascii():
            return None
        guessed = self.encoding is None and self._codec == "cp1252"
        if not _UNDECODED.search(text) and (not guessed or is_western(text)):
            return None
        return (
            f"{text[:40].encode(self._codec, 'surrogateescape')!r} is not text in "
            f"{self.encoding or 'UTF-8 or Windows-1252'}; name the file's encoding, as in "
            'encoding="cp1251" or encoding="shift_jis"'
        )

    def lines(self, stop: int) -> int:
        """Count the line ends before an offset."""
        count = self.data.count
        returns = count(b"\r", 0, stop)
        return count(b"\n", 0, stop) + (returns and returns - count(b"\r\n", 0, stop))


@dataclass(frozen=True)
class TextFile:
    """A text file that any rank can open."""

    file: File
    gzipped: bool
    encoding: str | None

    @classmethod
    def detect(cls, file: File, encoding: str | None) -> "TextFile":
        """Recognise gzip, and UTF-16 or UTF-32 as far as `encoding` leaves that open."""
        with open_content(file) as content:
            head = content.read(0, _HEAD)
        if gzipped := head.startswith(_GZIP_MAGIC):
            with open_content(file, gzipped) as content:
                head = content.read(0, _HEAD)
        if encoding in ("utf-16", "utf-32") or (not encoding and _NOT_ASCII_TEXT.search(head)):
            family = (encoding or "").replace("-", "_")
            candidates = [name for name in WIDE if name.startswith(family)]
            found = detect_encoding(head[: len(head) // 4 * 4 or 2], candidates)
            encoding = codecs.lookup(found).name if found else encoding
        return cls(file, gzipped, "utf-8" if encoding == "utf-8-sig" else encoding)

    @property
    def _recoded_from(self) -> str | None:
        in_place = self.encoding is None or self.encoding.startswith(_READ_IN_PLACE)
        return None if in_place else self.encoding

    @property
    def end(self) -> int | None:
        """The offset at which the text ends; None for a stream, which is read from its start."""
        return None if self.gzipped or self._recoded_from else self.file.size

    def on_threads(self, work: Callable[[T, Scratch], object], tasks: Iterable[T]) -> None:
        """Run tasks that each read and parse a piece. For a remote file, more of them at a time."""
        if (requests := self.file.access.requests) and self.end is not None:
            overlap(work, tasks, requests, buffered=_TASK_BYTES)
        else:
            run(work, tasks)

    @contextmanager
    def open(self) -> Iterator["Text"]:
        """Open the file for reading."""
        with open_content(self.file, self.gzipped, self._recoded_from) as content:
            yield Text(self.file.path, content, "utf-8" if self._recoded_from else self.encoding)


@dataclass(frozen=True)
class Text:
    """An open text file."""

    name: str
    content: Seekable | Stream
    encoding: str | None

    @cached_property
    def start(self) -> int:
        """The offset after the byte order mark, if there is one."""
        return 3 if self.content.read(0, 3) == codecs.BOM_UTF8 else 0

    def piece(self, start: int, stop: int) -> Piece:
        """Read a range, cut short by the end of the file."""
        return Piece(self.content.read(start, stop), self.encoding)

    def line_border(self, offset: int, limit: int | None = None) -> int:
        """Return the first start of a line at or after `offset`, or else `limit`.

        The end of the file counts as a start. For an offset past it, the result is `offset`.
        """
        position, step = offset - 1, 2**10
        while limit is None or position < limit:
            if position - offset > MAX_ROW:
                raise FormatError(
                    f"{self.name}: the line at byte {offset} is longer than the "
                    f"limit of {MAX_ROW // 2**20} MiB"
                )
            # One byte more shows whether a CR at the end is half of a CRLF.
            data = self.content.read(position, position + step + 1)
            match = LINE_END.search(data)
            if match and match.start() < step:
                return position + match.end()
            if len(data) <= step:
                return max(offset, position + len(data))
            position, step = position + step, min(4 * step, 2**20)
        return limit
