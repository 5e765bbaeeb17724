"""Share the first pass between ranks and threads, and add up what it finds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from slabio.engine import threads
from slabio.file_formats.base import Catalog, Survey
from slabio.file_formats.csv.index_reading import as_numbers, join_labels
from slabio.file_formats.csv.inference import Evidence
from slabio.file_formats.csv.notation import Notation
from slabio.file_formats.csv.parse import Fault
from slabio.file_formats.csv.scan import Scanner, Segment, Tally, misaligned
from slabio.file_formats.csv.source import CsvSource, table_catalog, table_schema
from slabio.file_formats.csv.text import TextFile
from slabio.geometry.grid import edges_of
from slabio.geometry.index import Array, as_array
from slabio.parallel.scratch import Scratch

_SUMMARY = re.compile(
    r"(grand )?(totals?|totale|totaal|sum|summe|somme|gesamt|mean|average|mittelwert):?",
    re.IGNORECASE,
)


@dataclass(frozen=True, eq=False)
class CsvSurvey(Survey):
    """One round of scanning. A further round corrects borders that fell within quotes."""

    file: TextFile
    scanner: Scanner
    segments: list[Segment]
    found: dict[int, list[Tally]] = field(default_factory=dict)
    """What earlier rounds have found, by position in `segments`."""

    @property
    def parts(self) -> Sequence[Segment]:
        return [part for index, part in enumerate(self.segments) if index not in self.found]

    def scan(self, part: Segment) -> list[Tally]:
        return self.scan_all([part])[0]

    def scan_all(self, parts: Sequence[Segment]) -> list[list[Tally]]:
        results: list[list[Tally]] = [[] for _ in parts]

        def work(index: int, _: Scratch) -> None:
            results[index] = self.scanner.scan(text, parts[index])

        if parts:
            with self.file.open() as text:
                threads.run(work, range(len(parts)))
        return results

    def finish(self, results: Sequence[list[Tally]]) -> Catalog | Survey:
        fresh = iter(results)
        found = [
            self.found[i] if i in self.found else next(fresh) for i in range(len(self.segments))
        ]
        if corrected := misaligned(self.segments, found):
            return replace(
                self,
                segments=[corrected.get(index, part) for index, part in enumerate(self.segments)],
                found={i: tallies for i, tallies in enumerate(found) if i not in corrected},
            )
        return self._catalog([tally for tallies in found for tally in tallies])

    def _catalog(self, tallies: list[Tally]) -> Catalog:
        dialect = self.scanner.dialect
        notation, evidence = conclude(self.file, self.scanner, tallies)
        dtype = evidence.dtype(notation.decimal)
        lines = dialect.first_line + as_array(edges_of([tally.lines for tally in tallies]))
        rows = as_array(edges_of([tally.rows for tally in tallies]))
        labels = dialect.labels and [dialect.labels[column] for column in dialect.columns]
        source = CsvSource(
            table_schema((int(rows[-1]), len(dialect.columns)), dtype),
            self.file,
            dialect,
            notation,
            offsets=np.array([dialect.start, *(tally.stop for tally in tallies)]),
            rows=rows,
            lines=lines,
            plain=np.array([tally.plain for tally in tallies]),
        )
        details = describe(self.file, self.scanner, notation)
        index = self._index(tallies, lines.tolist(), notation)
        warnings = [
            f"{self.file.file.path}: {dialect.label(found.column)} has integers that float64 "
            f"rounds, such as {found.cause[:40]}; read the column alone with columns=, or make it "
            "a coordinate with index="
            for found in evidence.rounded
            if dtype.kind == "f"
        ]
        warnings += [
            f"{self.file.file.path}: the last row, {values[-1]!r}, seems to sum up the others, but "
            'is read as data; leave it out with select={"row": slice(-1)}, or start it with #'
            for _, values in index
            if _ends_in_summary(values)
        ]
        return table_catalog(source, labels or None, details, warnings, index)

    def _index(
        self, tallies: list[Tally], lines: list[int], notation: Notation
    ) -> list[tuple[str, Array]]:
        """Return the names and values of the index columns."""
        path, dialect, index = self.file.file.path, self.scanner.dialect, []
        for tally, line in zip(tallies if dialect.index else (), lines, strict=False):
            if tally.ragged:
                raise tally.ragged.error(path, dialect, line)
        for place, column in enumerate(dialect.index):
            pieces = [tally.index[place] for tally in tallies]
            values = join_labels(pieces, lines) if pieces else np.empty(0, object)
            if isinstance(values, Fault):
                raise values.error(path, dialect)
            if not column.dates and self.scanner.options.index is not True:
                values = as_numbers(values, notation)
            index.append((dialect.name(column.position), values))
        return index


def _ends_in_summary(labels: Array) -> bool:
    """Tell whether the last label, and no other, is a word such as "Total"."""
    is_text = labels.dtype.kind == "O" and len(labels) > 1
    if not is_text or not _SUMMARY.fullmatch(labels[-1]):
        return False
    return not any(map(_SUMMARY.fullmatch, set(labels[:-1])))


def conclude(
    file: TextFile, scanner: Scanner, tallies: Sequence[Tally]
) -> tuple[Notation, Evidence]:
    """Add up the evidence and settle the decimal mark, or refuse a file that leaves it open."""
    options, dialect = scanner.options, scanner.dialect
    evidence: Evidence = sum((tally.evidence for tally in tallies), scanner.known)
    if not (options.decimal or evidence.decimal):
        line = dialect.first_line
        for tally in tallies:
            if tally.evidence.doubt:
                raise tally.evidence.doubt.error(file.file.path, dialect, line)
            line += tally.lines
    return evidence.notation(options, dialect.sep), evidence


def describe(file: TextFile, scanner: Scanner, notation: Notation) -> dict[str, object]:
    """Return the options that would read the file as it was read, for `Catalog.details`."""
    return {
        "sep": scanner.dialect.sep,
        "decimal": notation.decimal,
        "header_lines": scanner.dialect.first_line - 1,
        **({"encoding": file.encoding} if file.encoding else {}),
        **({"compression": "gzip"} if file.gzipped else {}),
    }
