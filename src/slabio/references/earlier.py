"""The chunks that an earlier index lists, so that a new one can take them over unread."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from slabio.engine.chunked.chunks import ChunkCodec
from slabio.engine.composite import Component
from slabio.engine.source import Source, View, read
from slabio.engine.storage.ranges import File
from slabio.engine.strided.layout import RawLayout
from slabio.engine.strided.source import RawSource
from slabio.file_formats.kerchunk.store import References
from slabio.file_formats.zarr.source import ZarrArray
from slabio.geometry.index import Array, Indices, c_strides, cells_of, whole
from slabio.schema import Schema
from slabio.structs import dataclass


@dataclass(eq=False)
class Indexed(View):
    """A variable of an index, with the addresses of all its chunks."""

    schema: Schema
    base: Source
    codec: ChunkCodec
    files: list[File]
    rows: Array
    """For each stored chunk: its number in C order, the number of its file, offset and size."""
    fills: list[Array]
    """What the other chunks read as."""
    marks: Mapping[str, str]
    """The fingerprints that the index has of its files, by their present paths."""

    @property
    def file(self) -> File:
        """The file that messages name."""
        return self.files[0]

    def read(self, indices: Indices, out: Array) -> None:
        self.base.read(indices, out)

    def raw_parts(self) -> list[Component]:
        """Return each chunk, which must be uncompressed, as a variable of its own."""
        codec, grid, parts = self.codec, self.base.grain(), []
        step = 1 if codec.axes is None else -1
        strides = c_strides(codec.shape[::step], codec.dtype.itemsize)[::step]
        schema = Schema(codec.shape, self.schema.dtype, self.schema.dims)
        for number, file, offset, _ in self.rows.tolist():
            layout = RawLayout.single(codec.shape, codec.dtype, offset, strides)
            place = tuple(range(cells.start, cells.stop) for cells in grid.nth_box(number))
            origin, source = (
                whole(list(map(len, place))),
                RawSource(schema, self.files[file], layout),
            )
            parts.append(Component(source, origin, place, tuple(range(len(place)))))
        return parts


def with_addresses(source: Source) -> Source:
    """Return a variable of an index as `Indexed`, unless the index itself holds its values."""
    if not (isinstance(source, ZarrArray) and isinstance(store := source.store, References)):
        return source
    if source.form.sharding or (source.form.codec.axes and source.form.codec.filters):
        return source
    grid, codec = source.grain(), source.form.codec
    paths: dict[str, int] = {}
    rows, held = [], dict[bytes | None, int]()
    for number, cell in enumerate(np.ndindex(grid.counts)):
        reference = store.table.get(source.keys % cell)
        if isinstance(reference, tuple):
            path, offset, size = store.extent(reference)
            rows.append((number, paths.setdefault(path, len(paths)), offset, size))
        else:
            held.setdefault(reference, number)
    # An index holds one chunk of fill values for all that were never written.
    blanks = [read(source, cells_of(grid.nth_box(number))).ravel() for number in held.values()]
    if not rows or any(b.tobytes() != b[:1].tobytes() * math.prod(b.shape) for b in blanks):
        return source
    files, marks = [store.file(path) for path in paths], store.table.notes.get("marks", {})
    known = {
        file.path: marks[path] for path, file in zip(paths, files, strict=True) if path in marks
    }
    fills = [blank[:1].reshape(()) for blank in blanks]
    return Indexed(source.schema, source, codec, files, np.array(rows, np.int64), fills, known)
