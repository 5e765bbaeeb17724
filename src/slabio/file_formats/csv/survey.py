"""The two passes over a table: a survey that counts and types its rows, and a source that parses.

The ranks share the first pass. It also reads the index columns, of which every rank needs all. If
it finds that the dialect is another, as by a late decimal comma or a column of ids, it runs again.
"""

from collections.abc import Mapping, Sequence
from dataclasses import field
from functools import reduce
from itertools import accumulate, pairwise
from operator import or_
from typing import Any, NamedTuple

import numpy as np

from slabio.engine import threads
from slabio.engine.overlap import overlap
from slabio.engine.source import MemorySource, Source
from slabio.engine.storage.ranges import Access
from slabio.errors import FileChangedError, FormatError
from slabio.file_formats.base import UNNAMED, Catalog, Survey, finish_alone
from slabio.file_formats.csv import routines
from slabio.file_formats.csv.dialect import Dialect, Fault, IndexValues, ReadOptions, Tally, Trait
from slabio.file_formats.csv.lazy_polars import with_polars
from slabio.file_formats.csv.notation import Marks
from slabio.file_formats.csv.outline import find_table
from slabio.file_formats.csv.text import Text, TextFile
from slabio.geometry.grid import Grid, Span, project, regular_edges
from slabio.geometry.index import Array, Indices, as_key, take
from slabio.parallel.scratch import Scratch
from slabio.schema import Attrs, Schema
from slabio.structs import dataclass, replace

DIMS = ROW, COLUMN = ("row", "column")
UNITS = "units"
PIECE = 2**20
"""The most bytes in a piece, not counting the rest of its last row."""
# Every rank holds a tally of each piece, so in a huge file the pieces grow instead.
_MOST_PIECES = 2**16
_NEAR_AN_END = 100
"""Within this many lines of the table's start or end, a damaged row may be no part of it."""


_last: tuple[bytes, Dialect, Attrs] | None = None
"""The lines above the rows of the latest file of a series, and what was found in that file."""


def inspect(file: TextFile, text: Text, options: ReadOptions, in_series: bool) -> Catalog | Survey:
    """Find a file's table. Return its catalog, or the first pass if that is worth sharing."""
    global _last
    if in_series and (catalog := _like_last(file, text, options)):
        return catalog
    dialect, attrs = find_table(text, options)
    # Beside text, or where a comma may be the decimal mark, each file has doubts of its own.
    has_one_mark = options.decimal or (dialect.sep != ";" and dialect.decimal == ".")
    if in_series and dialect.names and has_one_mark and not dialect.words:
        has_footer = dialect.bounds.stop < text.end
        _last = None if has_footer else (text.read(0, dialect.bounds.start), dialect, attrs)
    survey = CsvSurvey.of(file, dialect, attrs)
    return survey if len(survey.parts) > 1 else finish_alone(survey)


def _like_last(file: TextFile, text: Text, options: ReadOptions) -> Catalog | None:
    """Return the catalog of a small file that has the last one's header, above only plain rows.

    Finding the table again would take as long as reading such a file twice.
    """
    if (last := _last) is None or text.end > PIECE:
        return None
    head, dialect, attrs = last
    if (dialect.options, dialect.encoding, head) != (
        options,
        text.encoding,
        text.read(0, len(head)),
    ):
        return None
    bounds = dialect.bounds._replace(stop=text.end)
    # Without traits to start from, every field is examined.
    dialect = replace(dialect, bounds=bounds, traits=bytes(dialect.width))
    survey = CsvSurvey.of(file, dialect, dict(attrs))
    tally = survey.tally_plain(text.read(bounds.start, bounds.stop), Scratch())
    if (
        not tally
        or not 1 < tally.rows == tally.lines
        or any(x.fault for x in tally.labels.values())
    ):
        return None
    found = survey.finish([tally._replace(start=bounds.start, stop=bounds.stop)])
    return found if isinstance(found, Catalog) else None


class Segment(NamedTuple):
    """A unit of the first pass: the rows that start within a range of offsets."""

    start: int
    stop: int
    is_exact: bool
    """Whether a row is known to start at `start`. If not, the next line is assumed to start one."""


@dataclass(frozen=True, eq=False)
class CsvSurvey(Survey):
    """One round of the first pass."""

    file: TextFile
    dialect: Dialect
    attrs: Attrs
    segments: Sequence[Segment]
    found: Mapping[int, Tally] = field(default_factory=dict)
    """What earlier rounds have found and still holds, by position in `segments`."""

    @classmethod
    def of(cls, file: TextFile, dialect: Dialect, attrs: Attrs) -> "CsvSurvey":
        start, size = dialect.bounds.start, dialect.bounds.stop - dialect.bounds.start
        count = min(-(-size // PIECE), _MOST_PIECES)
        borders = [start + size * n // count for n in range(count)] + [dialect.bounds.stop]
        return cls(file, dialect, attrs, [Segment(a, b, a == start) for a, b in pairwise(borders)])

    @property
    def parts(self) -> Sequence[Segment]:
        return [part for number, part in enumerate(self.segments) if number not in self.found]

    def scan(self, part: Segment) -> Tally:
        return self.scan_all([part])[0]

    def scan_all(self, parts: Sequence[Segment]) -> list[Tally]:
        tallies: dict[int, Tally] = {}

        def work(number: int, scratch: Scratch) -> None:
            tallies[number] = self._tally(text, parts[number], scratch)

        if parts:
            with self.file.open(self.dialect.bounds.stop) as text:
                threads.run(work, range(len(parts)), nbytes=parts[-1].stop - parts[0].start)
        return [tallies[number] for number in range(len(parts))]

    def _tally(self, text: Text, segment: Segment, scratch: Scratch) -> Tally:
        start = segment.start if segment.is_exact else text.line_border(segment.start, segment.stop)
        if start >= segment.stop:
            return Tally(start=start, stop=start)
        data = text.read(start, text.line_border(segment.stop))
        if not (tally := self.tally_plain(data, scratch)):
            data = text.whole_rows(start, data, self.dialect.grammar)
            tally = with_polars(_fields().examine, data, self.dialect)
        return tally._replace(start=start, stop=start + len(data))

    def tally_plain(self, data: bytes, scratch: Scratch) -> Tally | None:
        """Tally a piece with the C routines, if its numbers are plain."""
        if not (found := routines.examine(data, dialect := self.dialect, scratch)):
            return None
        tally, lines = found
        if not dialect.marks.decimal and any(byte & Trait.MARKED for byte in set(tally.traits)):
            # Beside semicolons, `1.200` may be a thousand, which takes a closer look.
            marks = Marks(".", grouped=dialect.sep == ",")
            return None if dialect.sep == ";" else tally._replace(marks=marks)
        if not dialect.index:
            return tally
        labels = routines.parse_dates(lines, tally.rows, dialect)
        if not (labels := labels or with_polars(_fields().plain_labels, lines, dialect)):
            return None
        is_misplaced = tally.rows < tally.lines and any(x.fault or x.doubt for x in labels.values())
        return None if is_misplaced else tally._replace(labels=labels)

    def finish(self, results: Sequence[Tally]) -> Catalog | Survey:
        settled = self.settle(results)
        return settled if isinstance(settled, Survey) else self._catalog(settled)

    def settle(self, results: Sequence[Tally]) -> "list[Tally] | CsvSurvey":
        """Return the tallies of all pieces, or else the next round."""
        fresh, dialect = iter(results), self.dialect
        found = [self.found.get(n) or next(fresh) for n in range(len(self.segments))]
        if corrected := _misaligned(self.segments, found):
            segments = [corrected.get(n, part) for n, part in enumerate(self.segments)]
            kept = {n: tally for n, tally in enumerate(found) if n not in corrected}
            return replace(self, segments=segments, found=kept)
        tallies = [tally for tally in found if tally.stop > tally.start]
        if marks := next((tally.marks for tally in tallies if tally.marks.decimal), None):
            dialect = replace(dialect, marks=marks)
        else:
            self._raise_first([tally.doubt for tally in tallies], tallies)
            dialect = _with_labels_apart(dialect, tallies)
        if dialect is not self.dialect:
            return replace(self, dialect=dialect, found={})
        # Where rows have labels, one without any holds nothing, and skipping it moves no other.
        if not (dialect.index or dialect.words):
            self._raise_first([tally.empty_row for tally in tallies], tallies)
        return tallies

    def lines(self, tallies: Sequence[Tally]) -> list[int]:
        """Return the number of each piece's first line, and of the line after the table."""
        return list(
            accumulate((tally.lines for tally in tallies), initial=self.dialect.bounds.first_line)
        )

    def _raise_first(self, faults: Sequence[Fault | None], tallies: Sequence[Tally]) -> None:
        for number, fault in enumerate(faults):
            if fault:
                raise error(self.file, self.dialect, fault, self.lines(tallies), number)

    def _catalog(self, tallies: list[Tally]) -> Catalog:
        dialect, traits = self.dialect, _all_traits(self.dialect, tallies)
        dtype = _type_for(found := _union(traits, dialect))
        for column in _rounded(dialect, traits) if dialect.options.index else ():
            advice = f"{dialect.as_labels(column)} to keep them as a coordinate, or "
            raise FormatError(
                f"{self.file.file.path}: {dialect.place(column)} has integers that float64 would "
                f"round; pass {advice * (len(set(dialect.used)) > 1)}index=False to round them"
            )
        index = self._index(tallies) if dialect.index else {}
        rows = list(accumulate((tally.rows for tally in tallies), initial=0))
        marker = np.int64(-(2**63)) if dtype.kind == "i" and found & Trait.EMPTY else None
        shape = rows[-1], len(dialect.used)
        schema = Schema(shape, dtype, DIMS, self.attrs, implied_fill=marker)
        offsets = [dialect.bounds.start, *(tally.stop for tally in tallies)]
        source = CsvSource(schema, self.file, dialect, offsets, np.array(rows), self.lines(tallies))
        names = [dialect.names[column] for column in dialect.used] if dialect.names else None
        units = [dialect.units[column] for column in dialect.used] if dialect.units else None
        return self.catalog(source, names, units, index)

    def _index(self, tallies: list[Tally]) -> dict[int, Array]:
        """Join the pieces of the index columns, or raise the first fault of any column."""
        faults = ([tally.fault, *(x.fault for x in tally.labels.values())] for tally in tallies)
        self._raise_first([min(filter(None, each), default=None) for each in faults], tallies)
        index = {}
        for column in self.dialect.index:
            parts = [tally.labels[column] for tally in tallies]
            if not any(part.is_month_first for part in parts):
                self._raise_first([part.doubt for part in parts], tallies)
            index[column] = np.concatenate([part.values for part in parts] or [np.empty(0, object)])
        return index

    def catalog(
        self,
        source: Source,
        names: Sequence[str] | None,
        units: Sequence[str] | None = None,
        index: Mapping[int, Array] | None = None,
    ) -> Catalog:
        """Make the catalog of a table, with its names, units and index columns as coordinates."""
        dialect, coords = self.dialect, {}
        for name, texts in ((COLUMN, names), (UNITS, units)):
            if texts is not None:
                values = np.array(texts, object)
                coords[name] = MemorySource(Schema(values.shape, values.dtype, (COLUMN,)), values)
        for column, values in (index or {}).items():
            # A slash in a variable's name would stand for a group.
            name = " ".join((header := dialect.name(column)).replace("/", "_").split())
            while name in (UNNAMED, COLUMN, *coords):
                name += "_"
            attrs = {} if name == header else {"long_name": header}
            if stated := dialect.units and dialect.units[column]:
                # Other formats store dates as numbers, whose own units would take this place.
                attrs["original_units" if values.dtype.kind == "M" else UNITS] = stated
            coords[name] = MemorySource(Schema(values.shape, values.dtype, (ROW,), attrs), values)
        source.schema = replace(source.schema, coords=tuple(coords))
        details = {
            "sep": dialect.sep,
            "decimal": dialect.decimal,
            "header_lines": dialect.bounds.first_line - 1,
            **({"footer_lines": dialect.bounds.lines_below} if dialect.bounds.lines_below else {}),
            **self.file.stored_as,
        }
        return Catalog({UNNAMED: source, **coords}, nameless=True, details=details)


def _fields() -> Any:
    """Import the general parser, and with it polars, which plain numbers do without."""
    from slabio.file_formats.csv import fields

    return fields


def _misaligned(segments: Sequence[Segment], tallies: Sequence[Tally]) -> dict[int, Segment]:
    """Find the segments that took a quoted line break for the start of a row, and correct them.

    The first correction is certain. Later ones trust the segment before them, which is nearly
    always right about its end even if it began within quotes; so one more scan usually does.
    """
    corrected: dict[int, Segment] = {}
    position = segments[0].start if segments else 0
    for number, (segment, tally) in enumerate(zip(segments, tallies, strict=True)):
        has_rows = position < segment.stop
        if tally.start != position and (has_rows or tally.stop > tally.start):
            corrected[number] = Segment(position, segment.stop, is_exact=True)
        if has_rows and tally.stop > tally.start:
            position = max(position, tally.stop)
    return corrected


def _all_traits(dialect: Dialect, tallies: Sequence[Tally]) -> bytes:
    """Return for each column the traits that it has in any piece."""
    each = (int.from_bytes(tally.traits, "little") for tally in tallies)
    total = reduce(or_, each, int.from_bytes(dialect.traits, "little"))
    return total.to_bytes(dialect.width, "little")


def _union(traits: bytes, dialect: Dialect) -> int:
    """Return the traits that any of the array's columns has."""
    return reduce(or_, {traits[column] for column in dialect.used})


def _type_for(traits: int) -> np.dtype[Any]:
    """Return the type that holds fields with these traits. Missing integers are NaN if it can."""
    if traits & Trait.UNSIGNED:
        is_mixed = traits & (Trait.REAL | Trait.NEGATIVE | Trait.EMPTY)
        return np.dtype(np.float64 if is_mixed else np.uint64)
    is_masked = traits & (Trait.ROUNDED | Trait.LOWEST) == Trait.ROUNDED
    is_real = traits & Trait.REAL or (traits & Trait.EMPTY and not is_masked)
    return np.dtype(np.float64 if is_real else np.int64)


def _rounded(dialect: Dialect, traits: bytes) -> list[int]:
    """Return the columns of integers that the array's type would round."""
    columns = [c for c in dialect.used if traits[c] & (Trait.ROUNDED | Trait.REAL) == Trait.ROUNDED]
    return columns if columns and _type_for(_union(traits, dialect)).kind == "f" else []


def _with_labels_apart(dialect: Dialect, tallies: Sequence[Tally]) -> Dialect:
    """Change the index columns that are not what they seemed, and add those of ids."""
    changed, traits, is_free = {}, _all_traits(dialect, tallies), dialect.options.index is True
    if is_free:
        changed = dict.fromkeys(_rounded(dialect, traits), "numbers")
        for c in dialect.used:
            is_measured = traits[c] & Trait.REAL or dialect.traits[c] & Trait.NEGATIVE
            changed |= {c: "text"} if traits[c] & Trait.PADDED and not is_measured else {}
        changed = changed if set(dialect.used) - set(changed) else {}
    for column, kind in dialect.index.items():
        retry = _retry([tally.labels[column] for tally in tallies])
        # Dates that are no dates are an error, unless the caller has named their column.
        if retry and not (retry == "text" and is_free and kind != "numbers"):
            changed[column] = retry
    if not changed:
        return dialect
    index = {**dialect.index, **changed}
    used = tuple(column for column in dialect.used if column not in index)
    return replace(dialect, index=dict(sorted(index.items())) if is_free else index, used=used)


def _retry(parts: Sequence[IndexValues]) -> str | None:
    """Return what an index column may hold, if its pieces show that it is not what it seemed."""
    is_month_first = False
    for part in parts:
        is_month_first |= part.is_month_first
        if part.retry:
            return "text" if is_month_first else part.retry
    # Joined with floats, long integers would be rounded.
    values = [part.values for part in parts if part.values is not None]
    if any(part.dtype.kind == "f" for part in values):
        integers = (part for part in values if part.dtype.kind == "i")
        return "text" if any((np.abs(part) > 2**53).any() for part in integers) else None
    return None


def error(
    file: TextFile, dialect: Dialect, fault: Fault, lines: Sequence[int], piece: int = 0
) -> FormatError:
    """Make the exception for a fault in a piece, given the result of `CsvSurvey.lines`."""
    line = lines[piece] + fault.line
    message = f"{file.file.path}, line {line}, {dialect.place(fault.column)}: {fault.cause}"
    if fault.is_about_row and line < min(lines[0] + _NEAR_AN_END, lines[-1] - 1):
        message += f". If the table starts below this line, pass header_lines={line}"
    if fault.is_about_row and max(lines[0], lines[-1] - _NEAR_AN_END) < line:
        below = lines[-1] - line + dialect.bounds.lines_below
        message += f". If the table ends above this line, pass footer_lines={below}"
    return FormatError(message)


@dataclass(eq=False)
class CsvSource(Source):
    """A table. Piece ``i`` runs from entry ``i`` to ``i + 1`` of `offsets`, `rows` and `lines`."""

    schema: Schema
    file: TextFile
    dialect: Dialect
    offsets: Sequence[int]
    rows: Array
    lines: Sequence[int]

    def grain(self) -> Grid:
        shape = self.schema.shape
        return Grid(shape, (self.rows, regular_edges(shape[1], shape[1])))

    def access(self) -> Access:
        return self.file.file.access

    def read(self, indices: Indices, out: Array) -> None:
        def work(span: Span, scratch: Scratch) -> None:
            data = text.read(*self.offsets[span.block : span.block + 2])
            target = out[span.outer]
            if (values := self._parse(data, span.block, target, scratch)) is not target:
                target[...] = take(values, [span.inner, as_key(indices[1])])

        spans = project(indices[0], self.rows)
        with self.file.open(self.dialect.bounds.stop) as text:
            if requests := self.access().requests:
                overlap(work, spans, requests, buffered=2 * PIECE)
            else:
                threads.run(work, spans, nbytes=self.offsets[-1])

    def _parse(self, data: bytes, piece: int, target: Array, scratch: Scratch) -> Array:
        """Parse a piece; straight into `target`, if that is to get all of it."""
        dtype = self.schema.dtype
        shape = (int(self.rows[piece + 1] - self.rows[piece]), self.schema.shape[1])
        is_direct = target.shape == shape and target.flags.c_contiguous and target.flags.aligned
        out = target if is_direct else scratch.array("csv", shape, dtype)
        if routines.parse_rows(data, self.dialect, out):
            return out
        values: Array | Fault = with_polars(_fields().parse, data, self.dialect, dtype)
        if isinstance(values, Fault):
            raise error(self.file, self.dialect, values, self.lines, piece)
        if values.shape != shape:
            path = self.file.file.path
            raise FileChangedError(f"{path} has changed since it was opened; open it again")
        return values
