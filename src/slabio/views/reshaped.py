"""Views of a source: a selection of its cells, or the source with a new axis."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from slabio.engine.composite import end_to_end
from slabio.engine.source import MemorySource, Source, View, read_into
from slabio.geometry.grid import Grid, edges_of, edges_within
from slabio.geometry.index import Array, Indices, Shape, as_array, as_key, take
from slabio.geometry.selection import Selection
from slabio.schema import Schema, default_dims


def selected(source: Source, selection: Selection) -> Source:
    """Return the source that holds the selected cells of `source`."""
    schema = source.schema
    if selection.is_whole(schema.shape):
        return source
    dims = tuple(dim for dim, kept in zip(schema.dims, selection.kept, strict=True) if kept)
    dims = dims if schema.has_named_dims else default_dims(len(dims))
    schema = replace(schema, shape=selection.shape, dims=dims, chunks=None)
    if isinstance(source, MemorySource):
        values = take(source.values, [as_key(index) for index in selection.indices])
        return MemorySource(schema, values.reshape(schema.shape))
    return Selected(schema, source, selection)


def expanded(source: Source, axis: int, dim: str) -> Source:
    """Return `source` with a new axis of length one."""
    old = source.schema
    shape, dims = (
        (*old.shape[:axis], 1, *old.shape[axis:]),
        (*old.dims[:axis], dim, *old.dims[axis:]),
    )
    schema = replace(old, shape=shape, dims=dims, chunks=None)
    if isinstance(source, MemorySource):
        return MemorySource(schema, np.expand_dims(source.values, axis))
    return end_to_end(schema, [source], axis)


@dataclass(eq=False)
class Selected(View):
    """Some cells of `base`."""

    schema: Schema
    base: Source
    selection: Selection

    def base_indices(self, indices: Indices) -> Indices:
        return self.selection.narrow(indices)

    def read(self, indices: Indices, out: Array) -> None:
        dropped = tuple(axis for axis, kept in enumerate(self.selection.kept) if not kept)
        read_into(self.base, self.base_indices(indices), np.expand_dims(out, dropped))

    def grain(self) -> Grid:
        edges = self.base.grain().within(self.selection.indices).edges
        kept = tuple(e for e, keep in zip(edges, self.selection.kept, strict=True) if keep)
        return Grid(self.schema.shape, kept)

    def file_lengths(self) -> dict[int, Shape]:
        indices, kept = self.selection.indices, self.selection.kept
        return {
            sum(kept[:axis]): tuple(
                np.diff(as_array(edges_within(indices[axis], edges_of(lengths)))).tolist()
            )
            for axis, lengths in self.base.file_lengths().items()
            if kept[axis] and len(indices[axis])
        }
