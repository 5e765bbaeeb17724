"""The first pass: cut a file into pieces of whole rows, count them, and settle the type."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from slabio.file_formats.csv import kernel
from slabio.file_formats.csv.dialect import Dialect, ReadOptions
from slabio.file_formats.csv.index_reading import IndexValues, read_labels
from slabio.file_formats.csv.inference import Evidence, examine, find_rounded
from slabio.file_formats.csv.notation import MISSING
from slabio.file_formats.csv.parse import Fault, tabulate
from slabio.file_formats.csv.row_ends import whole_rows
from slabio.file_formats.csv.text import Piece, Text

PIECE = 2**20
"""The most bytes in a piece, not counting the rest of its last row."""
_FIELDS_IN_PIECE = PIECE // 8
# Every rank holds a tally of each piece, so in a huge file the pieces grow instead.
_MOST_PIECES = 2**16


@dataclass(frozen=True)
class Segment:
    """A unit of the first pass: the rows that start within a range of offsets."""

    start: int
    stop: int | None
    """None for the end of the file."""
    exact: bool
    """Whether a row is known to start at `start`. If not, the next line is assumed to start one."""


@dataclass(frozen=True)
class Tally:
    """The result of scanning one piece."""

    start: int
    stop: int
    rows: int
    lines: int
    plain: bool
    """Whether the kernel could count the rows, and so may be able to parse them."""
    evidence: Evidence
    index: tuple[IndexValues, ...] = ()
    ragged: Fault | None = None
    """The first ragged row, at which the index columns stop."""


@dataclass(frozen=True)
class Scanner:
    """Counts the rows of any segment of one file."""

    dialect: Dialect
    options: ReadOptions
    known: Evidence
    """The evidence of the first rows."""
    piece_size: int

    @classmethod
    def from_sample(cls, dialect: Dialect, options: ReadOptions, sample: Piece) -> "Scanner":
        """Choose the size of the pieces, and examine the first rows."""
        fields = max(dialect.width * sample.lines(len(sample.data)), 1)
        size = max(min(PIECE, len(sample.data) * _FIELDS_IN_PIECE // fields), 1)
        scanner = cls(dialect, options, Evidence(), size)
        return replace(scanner, known=scanner._tally(dialect.start, sample).evidence)

    def segments(self, end: int | None) -> list[Segment]:
        """Divide the data evenly. A stream, whose `end` is unknown, is one segment."""
        start = self.dialect.start
        if end is None:
            return [Segment(start, None, exact=True)]
        count = min(-(-(end - start) // self.piece_size), _MOST_PIECES)
        borders = [start + (end - start) * i // count for i in range(count)] + [end]
        return [Segment(borders[i], borders[i + 1], exact=i == 0) for i in range(count)]

    def scan(self, text: Text, segment: Segment) -> list[Tally]:
        """Tally the pieces of a segment."""
        return [self._tally(start, piece) for start, piece in self._pieces(text, segment)]

    def _pieces(self, text: Text, segment: Segment) -> Iterator[tuple[int, Piece]]:
        start = segment.start if segment.exact else text.line_border(segment.start, segment.stop)
        while segment.stop is None or start < segment.stop:
            offset = start + self.piece_size if segment.stop is None else segment.stop
            text.content.keep_from(start)
            piece = whole_rows(text, start, offset, self.dialect.sep)
            if not piece.data:
                return
            yield start, piece
            start += len(piece.data)

    def _tally(self, start: int, piece: Piece) -> Tally:
        data, dialect, options = piece.data, self.dialect, self.options
        stop = start + len(data)
        count = kernel.count_rows(data, dialect.sep)
        evidence = Evidence() if self.known.is_final(options) else None
        if count:
            evidence = evidence or self._quick_evidence(data, count.rows)
        decimal = options.decimal or self.known.decimal or "."
        may_round = not self.known.rounded and kernel.may_have_long_integers(
            data, "." if decimal == dialect.sep else decimal
        )
        if count and evidence and not may_round and not dialect.index:
            return Tally(start, stop, count.rows, count.lines, True, evidence)
        fields, table, ragged = tabulate(piece, dialect)
        evidence = evidence or examine(fields, table, dialect.sep)
        if may_round:
            evidence = replace(evidence, rounded=find_rounded(fields, table))
        index = tuple(read_labels(fields, len(table), column, options) for column in dialect.index)
        rows, lines = len(fields.first), piece.lines(len(data))
        return Tally(start, stop, rows, lines, bool(count), evidence, index, ragged)

    def _quick_evidence(self, data: bytes, rows: int) -> Evidence | None:
        """Return the evidence of plain rows, if it is clear without splitting them into fields."""
        dialect, options = self.dialect, self.options
        if options.missing != MISSING:
            return None
        commas_separate = dialect.sep == "," and options.decimal != "," and b'"' not in data
        if commas_separate and dialect.used is None and b"." in data:
            return Evidence(frozenset(".,"), decimal=".")
        if kernel.are_integers(data, dialect, rows):
            return Evidence(negative=b"-" in data)
        return None


def misaligned(segments: Sequence[Segment], tallies: Sequence[list[Tally]]) -> dict[int, Segment]:
    """Find the segments that took a quoted line break for the start of a row, and correct them.

    The first correction is certain. Later ones trust the segment before them, which is nearly
    always right about its end even if it began within quotes; so one more scan usually does.
    """
    corrected: dict[int, Segment] = {}
    position = segments[0].start if segments else 0
    for index, (segment, found) in enumerate(zip(segments, tallies, strict=True)):
        has_rows = segment.stop is None or position < segment.stop
        start = found[0].start if found else segment.start if segment.exact else None
        if start != position and (found or has_rows):
            corrected[index] = Segment(position, segment.stop, exact=True)
        if found and has_rows:
            position = max(position, found[-1].stop)
    return corrected
