"""The first pass: cut a file into pieces of whole rows, count them, and settle the type."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from slabio.formats.csv import kernel as plain
from slabio.formats.csv import lazy_polars as runtime
from slabio.formats.csv.dialect import Dialect, ReadOptions
from slabio.formats.csv.fields import split_cells
from slabio.formats.csv.inference import Evidence, examine
from slabio.formats.csv.notation import MISSING
from slabio.formats.csv.parse import tabulate
from slabio.formats.csv.row_ends import whole_rows
from slabio.formats.csv.text import Piece, Text

PIECE = 2**20 if runtime.kernel else 4 * 2**20
"""The text in a piece, but for the end of its last row. polars needs large pieces."""
_CELLS_IN_PIECE = PIECE // 8
# Every rank holds a tally of each piece, so in a huge file the pieces grow instead.
_MOST_PIECES = 2**16
# Cutting irregular text into cells takes several times the memory.
_IRREGULAR_PIECE = 2**20


@dataclass(frozen=True)
class Part:
    """The rows that start within a range of offsets."""

    start: int
    stop: int | None
    """None for the end of the file."""
    exact: bool
    """Whether a row is known to start at `start`. If not, the next line is taken for one."""


@dataclass(frozen=True)
class Tally:
    """What a piece holds."""

    start: int
    stop: int
    rows: int
    lines: int
    plain: bool
    evidence: Evidence


@dataclass(frozen=True)
class Scanner:
    """Counts the rows of any part of one file."""

    dialect: Dialect
    options: ReadOptions
    known: Evidence
    piece_size: int

    @classmethod
    def from_sample(cls, dialect: Dialect, options: ReadOptions, sample: Piece) -> "Scanner":
        """Learn from the first rows what the others need not be asked."""
        count = plain.count_rows(sample.data, dialect.sep)
        cells = max(dialect.width * (count.rows if count else sample.lines(len(sample.data))), 1)
        size = min(PIECE, len(sample.data) * _CELLS_IN_PIECE // cells)
        size = max(size if count else min(size, _IRREGULAR_PIECE), 1)
        scanner = cls(dialect, options, Evidence(), size)
        return replace(scanner, known=scanner._tally(dialect.start, sample).evidence)

    def parts(self, end: int | None) -> list[Part]:
        """Divide the data evenly. A stream, whose `end` is unknown, is one part."""
        start = self.dialect.start
        if end is None:
            return [Part(start, None, exact=True)]
        count = min(-(-(end - start) // self.piece_size), _MOST_PIECES)
        borders = [start + (end - start) * i // count for i in range(count)] + [end]
        return [Part(borders[i], borders[i + 1], exact=i == 0) for i in range(count)]

    def scan(self, text: Text, part: Part) -> list[Tally]:
        """Tally the pieces of a part."""
        return [self._tally(start, piece) for start, piece in self._pieces(text, part)]

    def _pieces(self, text: Text, part: Part) -> Iterator[tuple[int, Piece]]:
        start = part.start if part.exact else text.line_border(part.start, part.stop)
        while part.stop is None or start < part.stop:
            offset = start + self.piece_size if part.stop is None else part.stop
            text.keep_from(start)
            piece = whole_rows(text, start, offset, self.dialect.sep)
            if not piece.data:
                return
            yield start, piece
            start += len(piece.data)

    def _tally(self, start: int, piece: Piece) -> Tally:
        data, dialect = piece.data, self.dialect
        stop = start + len(data)
        count = plain.count_rows(data, dialect.sep)
        evidence = Evidence() if self.known.is_final(self.options) else None
        if count and (evidence := evidence or self._glance(data, count.rows)):
            return Tally(start, stop, count.rows, count.lines, True, evidence)
        if evidence is None:
            cells, table, _ = tabulate(piece, dialect)
            evidence = examine(cells, table, dialect.sep)
        else:
            cells = split_cells(piece, dialect.sep, single_column=dialect.width == 1)
        return Tally(start, stop, len(cells.first), piece.lines(len(data)), bool(count), evidence)

    def _glance(self, data: bytes, rows: int) -> Evidence | None:
        """Judge plain rows without cutting them into cells, if that is enough."""
        dialect, options = self.dialect, self.options
        if options.missing != MISSING:
            return None
        commas_separate = dialect.sep == "," and options.decimal != "," and b'"' not in data
        if commas_separate and dialect.used is None and b"." in data:
            return Evidence(frozenset(".,"), decimal=".")
        if plain.are_integers(data, dialect, rows):
            return Evidence(negative=b"-" in data)
        return None


def misaligned(parts: Sequence[Part], tallies: Sequence[list[Tally]]) -> dict[int, Part]:
    """Find the parts that took a quoted line break for the start of a row, and correct them.

    The first correction is certain. Later ones trust the part before them, which is nearly
    always right about its end even if it began within quotes; so one more scan usually does.
    """
    corrected: dict[int, Part] = {}
    position = parts[0].start if parts else 0
    for index, (part, found) in enumerate(zip(parts, tallies, strict=True)):
        has_rows = part.stop is None or position < part.stop
        start = found[0].start if found else part.start if part.exact else None
        if start != position and (found or has_rows):
            corrected[index] = Part(position, part.stop, exact=True)
        if found and has_rows:
            position = max(position, found[-1].stop)
    return corrected
