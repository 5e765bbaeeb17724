"""A text file as bytes that can be read by range, and the grammar of its rows and fields.

UTF-8 and the common one-byte encodings are read in place. Gzip and other encodings are read from a
temporary copy in UTF-8, so no separator is ever found inside a character.
"""

import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import NamedTuple

from slabio.engine.storage.inflated import Inflated
from slabio.engine.storage.ranges import File, RangeReader
from slabio.errors import FormatError
from slabio.file_formats.csv.notation import SPREADSHEET_ERROR

ALIGNED = " "
"""The separator that stands for any run of spaces and tabs."""
QUOTED = '"[^"]*(?:""[^"]*)*"'
MAX_ROW = 256 * 2**20
MAX_QUOTED = 16 * 2**20
"""A quote that is not closed within this many bytes is an ordinary character."""

_HEAD = 16 * 2**10
_LINE_END = re.compile(rb"\r\n?|\n")
_READ_IN_PLACE = ("utf-8", "ascii", "cp125", "iso8859")


def terminated(data: bytes) -> bytes:
    return data if data.endswith(b"\n") or not data else data + b"\n"


def with_line_feeds(data: bytes) -> bytes:
    """Return whole lines so that each ends with a line feed, at the offsets that they had."""
    return terminated(re.sub(rb"\r(?!\n)", b"\n", data) if b"\r" in data else data)


def unquoted(field: bytes) -> bytes:
    """Return a field without its padding and quotes."""
    field = field.strip(b" \t\r\n")
    if field.startswith(b'"') and re.fullmatch(QUOTED.encode(), field):
        return field[1:-1].replace(b'""', b'"').strip(b" \t\r\n")
    return field


def not_text(raw: bytes, encoding: str) -> str:
    """Say that bytes cannot be decoded, and which option settles it."""
    return (
        f"{raw[:40]!r} is not text in {encoding}; name the file's encoding, such as "
        'encoding="cp1252" for Western Windows and Excel, or "cp1251" or "shift_jis"'
    )


class Grammar:
    """The patterns of lines that `with_line_feeds` has prepared.

    A field is quoted only if a quote stands at each of its edges. Any other quote, as in
    ``5" pipe``, is an ordinary character. With `inline`, `` # text`` after numbers is a comment.
    """

    def __init__(self, sep: str, comments: bool, inline: bool) -> None:
        self.sep = sep.encode()
        pad, ends = r"[ \r]*" if sep == "\t" else r"[ \t\r]*", rf"\x{ord(sep):02x}\n"
        self.field = f"(?:{pad}{QUOTED}{pad}|[^{ends}]*)[{ends}]"
        """A field with the separator or line feed that ends it, for Python and for polars."""
        if sep == ALIGNED:
            self.field = rf"[ \t]*(?:{QUOTED}|[^ \t\n]+)(?:{pad}\n|[ \t])|[ \t]*\n"
        # A spreadsheet's error in the first column must not turn its row into a comment.
        mark = rf"(?!#N/?A\b|{SPREADSHEET_ERROR})#" if comments else "(?!)"
        self._line_comment = rf"[ \t]*+{mark}[^\n]*+\n".encode()
        numbers = r"[-+\d.,;|eEdD \t]*[\d.][ \t]* " if inline else "(?!)"
        self._comment = rf'(?:{numbers}{mark}[^"\n]*+\n|%b)'.encode() % self._line_comment
        free, closed = (
            rf'[^"\n]*+\n|{field}(?:(?<!\n){field})*+(?<=\n)'.encode()
            for field in (f"(?>{self.field})", rf"(?!{pad}{QUOTED[:-1]}+\Z)(?>{self.field})")
        )
        self.row = b"%b|%b" % (self._line_comment, free)
        self.closed_rows = b"(?:%b|%b)*+" % (self._line_comment, closed)
        """All rows before the first in which a quote is still open at the end of the text."""
        self._until_comment = rb'(?:[^"#\n]*+\n|(?!%b)(?:%b))*+' % (self._comment, free)

    def rows(self, data: bytes) -> list[bytes]:
        data = with_line_feeds(data)
        return re.findall(self.row, data) if b'"' in data else data.splitlines(True)

    def is_comment(self, row: bytes) -> bool:
        return b"#" in row and re.match(self._line_comment, row) is not None

    def comments(self, data: bytes) -> Iterator[tuple[int, int]]:
        """Yield where each comment starts, and where its line feed is."""
        stop = 0 if b"#" in data else len(data)
        while stop < len(data) and (start := _end(self._until_comment, data, stop)) < len(data):
            yield data.index(b"#", start), (stop := data.index(b"\n", start) + 1) - 1

    def split(self, row: bytes) -> list[bytes]:
        """Return the fields of a row with their padding and quotes."""
        if b" #" in row and re.match(self._comment, row) and not self.is_comment(row):
            row = row[: row.index(b"#")] + b"\n"
        if b'"' in row:
            return [field[:-1] for field in re.findall(self.field.encode(), row)]
        return row.split() if self.sep == b" " else row.split(self.sep)


grammar_of = cache(Grammar)


def _end(pattern: bytes, data: bytes, position: int) -> int:
    match = re.compile(pattern).match(data, position)
    return max(match.end() if match else 0, position)


class TextFile(NamedTuple):
    """A text file that any rank can open."""

    file: File
    """Its bytes are in `encoding`, which keeps ASCII as it is."""
    encoding: str
    stored_as: dict[str, str]
    """The compression and the encoding of the file itself, where they are not the usual ones."""

    @contextmanager
    def open(self, end: int) -> Iterator["Text"]:
        """Open the file as if it ended at the offset `end`."""
        with self.file.open() as reader:
            yield Text(self.file.path, reader, self.encoding, end)


@contextmanager
def open_text(file: File, encoding: str | None, limit: int) -> Iterator[tuple[TextFile, "Text"]]:
    """Open a file that may be gzip and, unless `encoding` is given, in any form of Unicode."""
    with ExitStack() as stack:

        def opened(file: File) -> tuple[File, RangeReader, bytes]:
            reader = stack.enter_context(file.open())
            return file, reader, reader.read(0, min(file.size, _HEAD)) if file.size else b""

        stored_as, (file, reader, head) = {}, opened(file)
        if head.startswith(b"\x1f\x8b"):
            stored_as["compression"] = "gzip"
            file, reader, head = opened(Inflated.of_gzip(file, limit))
        # Like JSON, a table starts with a byte order mark or with ASCII.
        if (encoding := (encoding or json.detect_encoding(head)).removesuffix("-sig")) != "utf-8":
            stored_as["encoding"] = encoding
        if not encoding.startswith(_READ_IN_PLACE):
            try:
                file, reader, head = opened(Inflated.of_text(file, encoding, limit))
            except UnicodeError as error:
                raise FormatError(
                    f"{file.path} is cut off or is not {encoding} ({error}); "
                    "if it has another encoding, name that with encoding="
                ) from None
            encoding = "utf-8"
        yield (
            TextFile(file, encoding, stored_as),
            Text(file.path, reader, encoding, file.size, head),
        )


class Text(NamedTuple):
    """An open text file."""

    path: str
    reader: RangeReader
    encoding: str
    end: int
    head: bytes = b""
    """The first bytes, if they have been read."""

    def read(self, start: int, stop: int) -> bytes:
        """Read a range, cut short by the end."""
        if (stop := min(stop, self.end)) <= max(len(self.head), start):
            return self.head[start:stop]
        return self.reader.read(start, stop - start)

    def line(self, offset: int) -> int:
        """Return the number of the line at an offset, from 1."""
        return len((self.read(0, offset) + b".").splitlines())

    def error(self, offset: int, cause: str, column: int = 0) -> FormatError:
        return FormatError(f"{self.path}, line {self.line(offset)}, column {column + 1}: {cause}")

    def line_border(self, offset: int, limit: int | None = None) -> int:
        """Return the first start of a line at or after `offset`; the end and `limit` count too."""
        position, step, limit = offset - 1, 2**10, self.end if limit is None else limit
        while position < limit - 1:
            if position - offset > MAX_ROW:
                cause = f"is longer than the limit of {MAX_ROW // 2**20} MiB"
                raise FormatError(f"{self.path}: the line at byte {offset} {cause}")
            # One byte more shows whether a CR at the end is half of a CRLF.
            match = _LINE_END.search(self.read(position, position + step + 1))
            if match and match.start() < step:
                return position + match.end()
            position, step = position + step, min(4 * step, 2**20)
        return limit

    def after_lines(self, count: int) -> int:
        """Return the offset after the first `count` lines."""
        offset = 0
        for _ in range(count):
            if offset == self.end:
                raise FormatError(f"{self.path}: header_lines={count} reaches past the end")
            offset = self.line_border(offset + 1)
        return offset

    def before_lines(self, count: int, floor: int) -> int:
        """Return the offset of the last `count` lines, which must not lie before `floor`."""
        start, lines = self.end, list[bytes]()
        while count and len(lines) <= count and start > floor:
            start = max(4 * start - 3 * self.end - 2**10, floor)
            lines = self.read(start, self.end).splitlines(True)
        if len(lines) < count:
            raise FormatError(f"{self.path}: footer_lines={count} reaches past the table's start")
        return self.end - sum(map(len, lines[-count:]))

    def whole_rows(self, start: int, data: bytes, grammar: Grammar) -> bytes:
        """Extend the lines `data`, which start a row at `start`, until no quote is left open."""
        if b'"' not in data:
            return data
        checked, lines = 0, with_line_feeds(data)
        while (checked := _end(grammar.closed_rows, lines, checked)) < len(data):
            for size in (2**10, 2**17, MAX_QUOTED):
                stop = self.line_border(start + checked + size)
                ahead = with_line_feeds(self.read(start + checked, stop))
                if stop == self.end or _end(grammar.closed_rows, ahead, 0):
                    break
            checked += _end(grammar.row, ahead, 0)
        return data + self.read(start + len(data), start + checked)
