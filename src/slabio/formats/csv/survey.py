"""Share the first pass between ranks and threads, and add up what it finds."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from slabio.engine import threads
from slabio.formats.base import Catalog, Survey
from slabio.formats.csv.inference import Evidence
from slabio.formats.csv.notation import Notation
from slabio.formats.csv.scan import Scanner, Segment, Tally, misaligned
from slabio.formats.csv.source import CsvSource, table_catalog, table_schema
from slabio.formats.csv.text import TextFile
from slabio.geometry.grid import edges_of
from slabio.geometry.index import as_array
from slabio.parallel.scratch import Scratch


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
        notation, dtype = conclude(self.file, self.scanner, tallies)
        rows = as_array(edges_of([tally.rows for tally in tallies]))
        labels = dialect.labels and [dialect.labels[column] for column in dialect.columns]
        source = CsvSource(
            table_schema((int(rows[-1]), len(dialect.columns)), dtype, bool(labels)),
            self.file,
            dialect,
            notation,
            offsets=np.array([dialect.start, *(tally.stop for tally in tallies)]),
            rows=rows,
            lines=dialect.first_line + as_array(edges_of([tally.lines for tally in tallies])),
            plain=np.array([tally.plain for tally in tallies]),
        )
        return table_catalog(source, labels or None, describe(self.file, self.scanner, notation))


def conclude(
    file: TextFile, scanner: Scanner, tallies: Sequence[Tally]
) -> tuple[Notation, np.dtype[Any]]:
    """Settle the decimal mark and the type, or refuse a file that leaves the mark open."""
    options, dialect = scanner.options, scanner.dialect
    evidence: Evidence = sum((tally.evidence for tally in tallies), scanner.known)
    if not (options.decimal or evidence.decimal):
        line = dialect.first_line
        for tally in tallies:
            if tally.evidence.doubt:
                raise tally.evidence.doubt.error(file.file.path, dialect, line)
            line += tally.lines
    notation = evidence.notation(options, dialect.sep)
    return notation, evidence.dtype(notation.decimal)


def describe(file: TextFile, scanner: Scanner, notation: Notation) -> dict[str, object]:
    """Return the options that would read the file as it was read, for `Catalog.details`."""
    return {
        "sep": scanner.dialect.sep,
        "decimal": notation.decimal,
        "header_lines": scanner.dialect.first_line - 1,
        **({"encoding": file.encoding} if file.encoding else {}),
        **({"compression": "gzip"} if file.gzipped else {}),
    }
