"""Selections of a source, and of the coordinates that follow it through them."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Any

import numpy as np

from slabio.engine.overlap import overlapped_map
from slabio.engine.source import (
    BlockOrder,
    MemorySource,
    Source,
    View,
    read,
    read_into,
    with_schema,
)
from slabio.engine.stored import ChunkForm, Encoded
from slabio.file_formats.base import Catalog
from slabio.file_formats.grid_attributes import attrs_of_selection
from slabio.geometry.grid import Grid, edges_of, edges_within
from slabio.geometry.index import (
    Array,
    Indices,
    Shape,
    are_runs,
    as_array,
    as_key,
    simplify,
    take,
    whole,
)
from slabio.geometry.selection import Selection, parse_selection
from slabio.parallel.scratch import Arena
from slabio.schema import Coordinate, Schema, default_dims, leaf_of, own_copy
from slabio.structs import dataclass, replace


def relabelled(source: Source, **changes: Any) -> Source:
    """Return a source with the same values, and these fields of its schema replaced."""
    return with_schema(source, replace(source.schema, **changes))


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
    from slabio.engine.composite import end_to_end  # A plain load has no use for it.

    old = source.schema
    shape = (*old.shape[:axis], 1, *old.shape[axis:])
    dims = (*old.dims[:axis], dim, *old.dims[axis:])
    return end_to_end(replace(old, shape=shape, dims=dims, chunks=None), [source], axis)


@dataclass(eq=False)
class Selected(View):
    """Some cells of `base`."""

    schema: Schema
    base: Source
    selection: Selection

    def base_indices(self, indices: Indices) -> Indices:
        return self.selection.narrow(indices)

    def read(self, indices: Indices, out: Array) -> None:
        axes = [slice(None) if kept else None for kept in self.selection.kept]
        read_into(self.base, self.base_indices(indices), out[(*axes, ...)])

    def grain(self) -> Grid:
        edges = self.base.grain().within(self.selection.indices).edges
        kept = tuple(e for e, keep in zip(edges, self.selection.kept, strict=True) if keep)
        return Grid(self.schema.shape, kept)

    def by_block(self) -> BlockOrder | None:
        indices, kept = list(self.selection.indices), self.selection.kept
        if (found := self.base.by_block()) is None or not kept[found.axis]:
            return None
        cells = found.back[as_key(indices[found.axis])]
        indices[found.axis] = simplify(cells[order := np.argsort(cells)])
        source = Selected(self.schema, found.source, Selection(tuple(indices), kept))
        return BlockOrder(source, sum(kept[: found.axis]), np.argsort(order))

    def stored_chunks(
        self, boxes: Sequence[tuple[range, ...]], form: ChunkForm, arena: Arena
    ) -> list[Encoded | None]:
        own = iter(form.shape)
        shape = tuple(next(own) if kept else 1 for kept in self.selection.kept)
        inner = {
            n: cells for n, box in enumerate(boxes) if are_runs(cells := self.base_indices(box))
        }
        found = self.base.stored_chunks(list(inner.values()), form._replace(shape=shape), arena)
        return list(map(dict(zip(inner, found, strict=True)).get, range(len(boxes))))

    def file_lengths(self) -> dict[int, Shape]:
        indices, kept = self.selection.indices, self.selection.kept
        return {
            sum(kept[:axis]): tuple(
                np.diff(as_array(edges_within(indices[axis], edges_of(lengths)))).tolist()
            )
            for axis, lengths in self.base.file_lengths().items()
            if kept[axis] and len(indices[axis])
        }


@dataclass(frozen=True, eq=False)
class Labelled:
    """A variable's source, with the sources of its coordinates."""

    name: str | None
    source: Source
    coords: Mapping[str, Source]
    dropped: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """For each coordinate, the dimensions that integer selections removed from it."""

    @classmethod
    def of(cls, catalog: Catalog, name: str | None, source: Source) -> Labelled:
        coords = {leaf_of(coord): catalog.variables[coord] for coord in source.schema.coords}
        return cls(name, source, coords)

    def select(self, select: Any, *, lenient: bool = False) -> Labelled:
        """Apply ``select=`` to the variable and its coordinates.

        With `lenient`, names of dimensions that this variable lacks are ignored.
        """
        schema = self.source.schema
        if select is None:
            return self
        if lenient and isinstance(select, Mapping):
            select = {dim: item for dim, item in select.items() if dim in schema.dims}
        selection = parse_selection(select, schema.shape, schema.dims)
        source = selected(self.source, selection)
        if source is self.source:
            return self
        attrs = attrs_of_selection(schema.attrs, zip(schema.dims, selection.indices, strict=True))
        if attrs is not schema.attrs:
            source = relabelled(source, attrs=attrs)
        kept = itertools.compress(schema.dims, selection.kept)
        renamed = dict(zip(kept, source.schema.dims, strict=True))
        coords, dropped = {}, {}
        for name, coord in self.coords.items():
            found = [_axis_of(dim, schema, selection) for dim in coord.schema.dims]
            axes = [axis for axis in found if axis is not None]
            if len(axes) < len(found):
                continue
            part = Selection(
                tuple(selection.indices[axis] for axis in axes),
                tuple(selection.kept[axis] for axis in axes),
            )
            dims = tuple(renamed[schema.dims[axis]] for axis in axes if selection.kept[axis])
            coords[name] = relabelled(selected(coord, part), dims=dims)
            dropped[name] = frozenset(schema.dims[a] for a in axes if not selection.kept[a])
        return Labelled(self.name, source, coords, dropped)

    def located(self) -> Source:
        """Return the source with all its chunks looked up, ready to be sent to other ranks."""
        return self.source.located(whole(self.source.schema.shape))

    def read_coords(self, known: dict[Source, Coordinate] | None = None) -> dict[str, Coordinate]:
        """Read the coordinates that are not yet `known`, and add them to it."""
        known = {} if known is None else known
        new = {name: coord for name, coord in self.coords.items() if coord not in known}
        requests = self.source.access().requests if len(new) > 1 else None
        found = (
            overlapped_map(read, new.values(), requests) if requests else map(read, new.values())
        )
        for (name, coord), values in zip(new.items(), found, strict=True):
            schema, dropped = coord.schema, self.dropped.get(name, frozenset())
            attrs = own_copy(schema.attrs)
            known[coord] = Coordinate(values, schema.dims, attrs, dropped, schema.implied_fill)
        return {name: known[coord] for name, coord in self.coords.items()}


def _axis_of(dim: str, schema: Schema, selection: Selection) -> int | None:
    """Return the axis of the dimension `dim`, or None if its coordinate cannot be kept.

    A matrix may have a dimension twice. If its two axes are selected differently, no coordinate
    fits both.
    """
    named = [axis for axis, name in enumerate(schema.dims) if name == dim]
    first, *others = [axis for axis in named if selection.kept[axis]] or named
    alike = (np.array_equal(selection.indices[first], selection.indices[a]) for a in others)
    return first if all(alike) else None
