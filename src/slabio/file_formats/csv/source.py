"""The second pass: a source that parses only the pieces that a read touches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from slabio.engine.source import MemorySource, Source
from slabio.engine.storage.ranges import Access
from slabio.errors import FileChangedError
from slabio.file_formats.base import UNNAMED, Catalog
from slabio.file_formats.csv import kernel
from slabio.file_formats.csv.dialect import Dialect
from slabio.file_formats.csv.notation import Notation
from slabio.file_formats.csv.parse import Fault, parse
from slabio.file_formats.csv.text import Piece, Text, TextFile
from slabio.geometry.grid import Grid, Span, project, regular_edges
from slabio.geometry.index import Array, Index, Indices, as_key, take
from slabio.parallel.scratch import Scratch
from slabio.schema import Schema

DIMS = ROW, COLUMN = ("row", "column")


def table_schema(shape: tuple[int, int], dtype: np.dtype[np.generic]) -> Schema:
    """Describe a table."""
    return Schema(shape, dtype, DIMS)


def table_catalog(
    source: Source,
    labels: Sequence[str] | None,
    details: dict[str, object],
    warnings: Sequence[str],
    index: Sequence[tuple[str, Array]] = (),
) -> Catalog:
    """Make the catalog of a table, with its column names and index columns as coordinates."""
    coords: dict[str, Source] = {}
    if labels is not None:
        names = np.array(labels, object)
        coords[COLUMN] = MemorySource(Schema(names.shape, names.dtype, (COLUMN,)), names)
    for header, values in index:
        # A slash in a variable's name would stand for a group.
        name = " ".join(header.replace("/", "_").split())
        while name in (UNNAMED, COLUMN, *coords):
            name += "_"
        attrs = {} if name == header else {"long_name": header}
        coords[name] = MemorySource(Schema(values.shape, values.dtype, (ROW,), attrs), values)
    source.schema = replace(source.schema, coords=tuple(coords))
    variables = {UNNAMED: source, **coords}
    return Catalog(variables, nameless=True, details=details, warnings=tuple(warnings))


@dataclass(eq=False)
class CsvSource(Source):
    """The rows of a file, cut into pieces.

    Piece ``i`` runs from entry ``i`` to ``i + 1`` of `offsets`, `rows` and `lines`. `plain` tells
    for each piece whether the kernel may be able to parse it.
    """

    schema: Schema
    file: TextFile
    dialect: Dialect
    notation: Notation
    offsets: Array
    rows: Array
    lines: Array
    plain: Array

    def grain(self) -> Grid:
        shape = self.schema.shape
        return Grid(shape, (self.rows, regular_edges(shape[1], shape[1])))

    def access(self) -> Access:
        return self.file.file.access

    def read(self, indices: Indices, out: Array) -> None:
        spans = project(indices[0], self.rows)

        def work(task: tuple[Span, Piece | None], scratch: Scratch) -> None:
            span, piece = task
            self._place(
                piece or self._piece(text, span), span, indices[1], out[span.outer], scratch
            )

        def tasks() -> Iterator[tuple[Span, Piece | None]]:
            # Tasks are drawn one at a time and in order, which is how a stream must be read.
            for span in spans:
                yield span, self._piece(text, span) if self.file.end is None else None

        with self.file.open() as text:
            self.file.on_threads(work, tasks())

    def _piece(self, text: Text, span: Span) -> Piece:
        start, stop = self.offsets[span.block : span.block + 2].tolist()
        text.content.keep_from(start)
        return text.piece(start, stop)

    def _place(
        self, piece: Piece, span: Span, columns: Index, out: Array, scratch: Scratch
    ) -> None:
        """Parse one piece, and copy its selected rows and columns into `out`."""
        number, dtype = span.block, self.schema.dtype
        shape = (int(self.rows[number + 1] - self.rows[number]), self.schema.shape[1])
        values: Array | Fault | None = None
        if self.plain[number]:
            direct = out.shape == shape and out.flags.c_contiguous and out.flags.aligned
            values = out if direct else scratch.array("csv", shape, dtype)
            if not kernel.parse_rows(piece.data, self.dialect, self.notation.decimal, values):
                values = None
        if values is None:
            values = parse(piece, self.dialect, self.notation, dtype)
        path = self.file.file.path
        if isinstance(values, Fault):
            raise values.error(path, self.dialect, int(self.lines[number]))
        if values.shape != shape:
            raise FileChangedError(f"{path} has changed since it was opened; open it again")
        if values is not out:
            out[...] = take(values, [span.inner, as_key(columns)])
