"""Split whole lines of text into rows and fields, with array operations and no loop over fields."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from slabio.file_formats.csv.notation import SPREADSHEET_ERROR
from slabio.file_formats.csv.text import Piece

ALIGNED = " "
"""The separator that stands for any run of spaces and tabs."""

LF, CR, SPACE, QUOTE = b'\n\r "'
QUOTE_MARK = 1
"""The byte in `Fields.flat` for a quote that encloses a field; other quotes are kept."""

# A spreadsheet's error in the first column must not turn its row into a comment.
_ERROR_FIELD = rb"N/?A\b|" + SPREADSHEET_ERROR[1:].encode()
_QUOTED_BODY = rb'"[^"]*+(?:""[^"]*+)*+'
_BEFORE_INLINE_COMMENT = re.compile(rb"[-+\d.,;|eEdD \t]*[\d.][ \t]* ")
# CRLF becomes a line and a blank one. DOS ends a file with Ctrl-Z.
_LINE_FEEDS = bytes.maketrans(b"\r\x1a", b"\n ")

Offsets = NDArray[np.intp]


@dataclass(frozen=True)
class Fields:
    """Every field of a piece, and the rows that are neither blank nor a comment."""

    piece: Piece
    flat: NDArray[np.uint8]
    """The text as ASCII with one field a line, at the offsets that it has in the piece."""
    starts: Offsets
    ends: Offsets
    empty: NDArray[np.bool_]
    """For each field, whether it holds nothing but spaces and quotes."""
    first: Offsets
    """The index of each row's first field."""
    widths: Offsets
    """Each row's number of fields."""
    comments: list[tuple[int, int]]
    """Where the comments that fill a line start and end."""

    def text(self, field: int) -> str:
        """Return a field without its padding and quotes."""
        start = int(self.starts[field])
        flat = self.flat[start : self.ends[field]].tobytes().rstrip(b" ")
        text = self.piece.text(start, start + len(flat)).replace("\x1a", " ").strip()
        if flat.endswith(b"\1") and text.startswith('"'):
            return text[1:-1].replace('""', '"').strip()
        return text

    def row(self, row: int, limit: int | None = None) -> list[str]:
        """Return the fields of a row, up to a limit."""
        first = int(self.first[row])
        return [self.text(field) for field in range(first, first + int(self.widths[row]))[:limit]]

    def line(self, field: int) -> int:
        """Count the line ends before a field."""
        return self.piece.lines(int(self.starts[field]))

    def holding(self, first: str, count: int = 1) -> NDArray[np.bool_]:
        """Tell for each field whether it has one of `count` consecutive characters from `first`."""
        return np.logical_or.reduceat(self.flat - np.uint8(ord(first)) < count, self.starts)


def split_fields(piece: Piece, sep: str, *, single_column: bool = False) -> Fields:
    """Find the fields and rows of a piece that starts where a row does."""
    text = piece.data.translate(_LINE_FEEDS) + b"\n"
    quoted, comments, _ = _find_spans(text, sep)
    flat = np.frombuffer(bytearray(text.translate(_plain_ascii(sep))), np.uint8)
    for start, stop in comments:
        flat[start:stop] = SPACE

    line_end = flat == LF
    if sep == ALIGNED:
        blank = flat == SPACE
        border = line_end.copy()
        border[1:] |= blank[1:] & ~(blank | line_end)[:-1]
    else:
        border = line_end | (flat == ord(sep))
    ends = np.flatnonzero(border)
    if len(quoted):
        inside = _inside(quoted.ravel(), len(flat))
        flat[inside & line_end] = SPACE
        ends = ends[~inside[ends]]
        flat[quoted] = QUOTE_MARK
    last = np.flatnonzero(flat[ends] == LF)
    flat[ends] = LF

    starts = np.concatenate(([0], ends[:-1] + 1))
    first = np.concatenate(([0], last[:-1] + 1))
    filled = np.logical_or.reduceat(flat > SPACE, starts)
    widths = last - first + 1
    keep = np.logical_or.reduceat(filled, first)
    if sep == ALIGNED or (single_column and len(quoted)):
        written = filled | np.logical_or.reduceat(flat == QUOTE_MARK, starts)
        if sep == ALIGNED:
            widths -= ~written[last]
        if single_column:
            # pandas writes the missing value of a lone column as "", to tell it from no row.
            keep |= written[first] & (widths == 1)
    whole_lines = [
        span for span in comments if not text[_line_start(text, span[0]) : span[0]].strip()
    ]
    return Fields(piece, flat, starts, ends, ~filled, first[keep], widths[keep], whole_lines)


def open_quote(data: bytes, sep: str) -> int | None:
    """Return the offset of a quote that whole lines leave open, if there is one."""
    if b'"' not in data:
        return None
    return _find_spans(data.translate(_LINE_FEEDS) + b"\n", sep)[2]


def quoted_length(data: bytes, sep: str) -> int | None:
    """Return the length of the quoted field that starts `data`; 0 if its quote is stray.

    Return None if `data` ends before that can be told.
    """
    match = re.match(_QUOTED_BODY, data)
    if match is None or match.end() >= len(data) - 1:
        return None
    return match.end() + 1 if data[match.end() + 1] in _neighbours(sep) + b"\r" else 0


def _neighbours(sep: str) -> bytes:
    """Return what may stand before an opening quote and after a closing one."""
    return b"\n \t" + sep.encode()


def _find_spans(text: bytes, sep: str) -> tuple[Offsets, list[tuple[int, int]], int | None]:
    """Find pairs of quotes, comments, and a quote that is left open.

    A quote that does not stand at the edges of a field (5" pipe) is an ordinary character.
    """
    if b"#" not in text and (pairs := _regular_quotes(text, sep)) is not None:
        return pairs, [], None
    quoted, comments, unclosed = [], [], None
    position = line_stop = 0
    search = _span_pattern(sep).search
    while match := search(text, position):
        start, position = match.span()
        if text[start] != QUOTE:
            if start < line_stop:  # Only the first # of a line can start a comment.
                continue
            line_stop = text.index(b"\n", start)
            before = text[_line_start(text, start) : start]
            if not before.strip() or _BEFORE_INLINE_COMMENT.fullmatch(before):
                comments.append((start, position := line_stop))
        elif position == len(text):
            unclosed, position = start if unclosed is None else unclosed, start + 1
        else:
            quoted.append((start, position - 1))
    return np.array(quoted, np.intp).reshape(-1, 2), comments, unclosed


def _line_start(text: bytes, offset: int) -> int:
    return text.rfind(b"\n", 0, offset) + 1


def _span_pattern(sep: str) -> re.Pattern[bytes]:
    edge = re.escape(_neighbours(sep))
    quoted = rb'"(?<![^%b]")%b(?:"(?=[%b])|\Z)' % (edge, _QUOTED_BODY[1:], edge)
    return re.compile(quoted + rb"|#(?<![^\n \t]#)(?!%b)" % _ERROR_FIELD)


def _regular_quotes(text: bytes, sep: str) -> Offsets | None:
    """Pair the quotes in one step if all of them stand at the edges of fields."""
    if b'"' not in text:
        return np.empty((0, 2), np.intp)
    codes = np.frombuffer(text, np.uint8)
    quotes = np.flatnonzero(codes == QUOTE)
    if len(quotes) % 2:
        return None
    pairs = quotes.reshape(-1, 2)
    edge = np.zeros(256, bool)
    edge[list(_neighbours(sep))] = True
    # Offset -1 is the line feed that ends the text, which serves for its start too.
    regular = edge[codes[pairs[:, 0] - 1]].all() and edge[codes[pairs[:, 1] + 1]].all()
    return pairs if regular else None


def _inside(switches: Offsets, size: int) -> NDArray[np.bool_]:
    """Make a mask that starts false and flips at each offset."""
    states = np.arange(len(switches) + 1) % 2 == 1
    return np.repeat(states, np.diff(switches, prepend=0, append=size))


def _plain_ascii(sep: str) -> bytes:
    """Return a translation table that turns padding into spaces, and non-ASCII bytes into `?`."""
    table = bytearray(b"?" * 32 + bytes(range(32, 127)) + b"?" * 129)
    table[LF], table[ord("\t")], table[ord("\f")] = LF, SPACE, SPACE
    table[ord(sep)] = ord(sep)
    return bytes(table)
