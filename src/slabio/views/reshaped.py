"""Views of a source: a selection of its cells, or the source with a new axis."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slabio.engine.source import MemorySource, Source, View, read_into
from slabio.geometry.grid import Grid, edges_of, edges_within, regular_edges
from slabio.geometry.index import Array, Indices, Shape, as_array, as_key, take
from slabio.geometry.selection import Selection, integer_at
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
    schema = _with_axis(source.schema, axis, dim)
    if isinstance(source, MemorySource):
        return MemorySource(schema, np.expand_dims(source.values, axis))
    return Expanded(schema, source, axis)


@functools.lru_cache(maxsize=1)
def _with_axis(old: Schema, axis: int, dim: str) -> Schema:
    """Insert an axis into a schema. It is cached, because the files of a series share one."""
    shape, dims = _inserted(old.shape, axis, 1), _inserted(old.dims, axis, dim)
    return replace(old, shape=shape, dims=dims, chunks=None)


def _inserted(items: tuple[Any, ...], at: int, item: Any) -> tuple[Any, ...]:
    return (*items[:at], item, *items[at:])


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


@dataclass(eq=False)
class Expanded(View):
    """`base` with a new axis of length one."""

    schema: Schema
    base: Source
    axis: int

    def base_indices(self, indices: Indices) -> Indices:
        return indices[: self.axis] + indices[self.axis + 1 :]

    def read(self, indices: Indices, out: Array) -> None:
        self.base.read(self.base_indices(indices), out.squeeze(self.axis))

    def grain(self) -> Grid:
        return Grid(
            self.schema.shape, _inserted(self.base.grain().edges, self.axis, regular_edges(1, 1))
        )

    def file_lengths(self) -> dict[int, Shape]:
        return {a + (a >= self.axis): n for a, n in self.base.file_lengths().items()}

    def pick(self, key: Any, stacked: bool, out: Array | None) -> Array | None:
        if stacked or (found := integer_at(key, self.axis)) is None or found[1] != 0:
            return None
        return self.base.pick(found[0] + found[2], False, out)
