"""Cut whole lines of text into rows and cells, with array operations and no loop over cells."""

import re
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from slabio.formats.csv.notation import SPREADSHEET_ERROR
from slabio.formats.csv.text import Piece

ALIGNED = " "
"""The separator that stands for any run of spaces and tabs."""

LF, CR, SPACE, QUOTE = b'\n\r "'
QUOTE_MARK = 1
"""Stands in `Cells.flat` for a quote around a cell, as opposed to one within it."""

# A spreadsheet's error in the first column must not turn its row into a comment.
_ERROR_CELL = rb"N/?A\b|" + SPREADSHEET_ERROR[1:].encode()
_QUOTED_BODY = rb'"[^"]*+(?:""[^"]*+)*+'
_BEFORE_INLINE_COMMENT = re.compile(rb"[-+\d.,;|eEdD \t]*[\d.][ \t]* ")

Offsets = NDArray[np.intp]


@dataclass(frozen=True)
class Cells:
    """Every cell of a piece, and the rows that are neither blank nor a comment."""

    piece: Piece
    flat: NDArray[np.uint8]
    """The text as ASCII with one cell a line, at the offsets that it has in the piece."""
    starts: Offsets
    ends: Offsets
    empty: NDArray[np.bool_]
    first: Offsets
    """Each row's first cell."""
    widths: Offsets
    """Each row's number of cells."""
    comments: list[tuple[int, int]]
    """Where the comments that fill a line start and end."""

    def text(self, cell: int) -> str:
        """Return a cell without its padding and quotes."""
        start = int(self.starts[cell])
        flat = self.flat[start : self.ends[cell]].tobytes().rstrip(b" ")
        text = self.piece.text(start, start + len(flat)).replace("\x1a", " ").strip()
        if flat.endswith(b"\1") and text.startswith('"'):
            return text[1:-1].replace('""', '"').strip()
        return text

    def row(self, row: int, limit: int | None = None) -> list[str]:
        """Return the cells of a row, up to a limit."""
        first = int(self.first[row])
        return [self.text(cell) for cell in range(first, first + int(self.widths[row]))[:limit]]

    def line(self, cell: int) -> int:
        """Count the line ends before a cell."""
        return self.piece.lines(int(self.starts[cell]))

    def holding(self, first: str, count: int = 1) -> NDArray[np.bool_]:
        """Tell for each cell whether it contains a character, or one of `count` from it on."""
        return np.logical_or.reduceat(self.flat - np.uint8(ord(first)) < count, self.starts)


def split_cells(piece: Piece, sep: str, *, single_column: bool = False) -> Cells:
    """Find the cells and rows of a piece that starts at a row's border."""
    text = piece.data.translate(_line_feeds()) + b"\n"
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
    return Cells(piece, flat, starts, ends, ~filled, first[keep], widths[keep], whole_lines)


def open_quote(data: bytes, sep: str) -> int | None:
    """Return the offset of a quote that whole lines leave open, if there is one."""
    if b'"' not in data:
        return None
    return _find_spans(data.translate(_line_feeds()) + b"\n", sep)[2]


def quoted_length(data: bytes, sep: str) -> int | None:
    """Measure the quoted cell that starts `data`: 0 if it is none, None if more text must tell."""
    match = re.match(_QUOTED_BODY, data)
    if match is None or match.end() >= len(data) - 1:
        return None
    return match.end() + 1 if data[match.end() + 1] in _neighbours(sep) + b"\r" else 0


def _neighbours(sep: str) -> bytes:
    """Return what may stand before an opening quote and after a closing one."""
    return b"\n \t" + sep.encode()


def _find_spans(text: bytes, sep: str) -> tuple[Offsets, list[tuple[int, int]], int | None]:
    """Find pairs of quotes, comments, and a quote that is left open.

    A quote that does not stand at the edges of a cell (5" pipe) is an ordinary character.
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


@cache
def _span_pattern(sep: str) -> re.Pattern[bytes]:
    edge = re.escape(_neighbours(sep))
    quoted = rb'"(?<![^%b]")%b(?:"(?=[%b])|\Z)' % (edge, _QUOTED_BODY[1:], edge)
    return re.compile(quoted + rb"|#(?<![^\n \t]#)(?!%b)" % _ERROR_CELL)


def _regular_quotes(text: bytes, sep: str) -> Offsets | None:
    """Pair the quotes in one step if all of them stand at the edges of cells."""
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


@cache
def _line_feeds() -> bytes:
    # CRLF becomes a line and a blank one. DOS ends a file with Ctrl-Z.
    return bytes.maketrans(b"\r\x1a", b"\n ")


@cache
def _plain_ascii(sep: str) -> bytes:
    table = bytearray(code if 32 <= code < 127 else ord("?") for code in range(256))
    table[LF], table[ord("\t")], table[ord("\f")] = LF, SPACE, SPACE
    table[ord(sep)] = ord(sep)
    return bytes(table)
