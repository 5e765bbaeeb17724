"""Views of a source: a selection of its cells, or the source with a new axis."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slabio.engine.readcache.holding import Holding
from slabio.engine.source import MemorySource, Source, read_into
from slabio.engine.storage.ranges import Access
from slabio.geometry.grid import Grid, regular_edges
from slabio.geometry.index import Array, Indices, as_key, take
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
class Selected(Source):
    schema: Schema
    base: Source
    selection: Selection

    def read(self, indices: Indices, out: Array) -> None:
        dropped = tuple(axis for axis, kept in enumerate(self.selection.kept) if not kept)
        read_into(self.base, self.selection.narrow(indices), np.expand_dims(out, dropped))

    def grain(self) -> Grid:
        edges = self.base.grain().within(self.selection.indices).edges
        kept = tuple(e for e, keep in zip(edges, self.selection.kept, strict=True) if keep)
        return Grid(self.schema.shape, kept)

    def access(self) -> Access:
        return self.base.access()

    def suits_tiles(self) -> bool:
        return self.base.suits_tiles()

    def located(self, indices: Indices) -> Source:
        return replace(self, base=self.base.located(self.selection.narrow(indices)))

    def held(self, holding: Holding) -> Source:
        return replace(self, base=self.base.held(holding))


@dataclass(eq=False)
class Expanded(Source):
    schema: Schema
    base: Source
    axis: int

    def read(self, indices: Indices, out: Array) -> None:
        self.base.read(indices[: self.axis] + indices[self.axis + 1 :], out.squeeze(self.axis))

    def grain(self) -> Grid:
        return Grid(
            self.schema.shape, _inserted(self.base.grain().edges, self.axis, regular_edges(1, 1))
        )

    def access(self) -> Access:
        return self.base.access()

    def suits_tiles(self) -> bool:
        return self.base.suits_tiles()

    def located(self, indices: Indices) -> Source:
        return replace(
            self, base=self.base.located(indices[: self.axis] + indices[self.axis + 1 :])
        )

    def held(self, holding: Holding) -> Source:
        return replace(self, base=self.base.held(holding))

    def pick(self, key: Any, stacked: bool, out: Array | None) -> Array | None:
        if stacked or (found := integer_at(key, self.axis)) is None or found[1] != 0:
            return None
        return self.base.pick(found[0] + found[2], False, out)
