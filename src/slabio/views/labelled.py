"""A source together with its coordinates, which follow it through selections."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from slabio.engine.source import Source, read
from slabio.file_formats.base import Catalog
from slabio.file_formats.grid_attributes import attrs_of_selection
from slabio.geometry.index import whole
from slabio.geometry.selection import Selection, parse_selection
from slabio.schema import Coordinate, Schema, leaf_of, own_copy
from slabio.views.reshaped import selected


def relabelled(source: Source, **changes: Any) -> Source:
    """Return a source with the same values, and these fields of its schema replaced."""
    result = copy.copy(source)
    result.schema = replace(source.schema, **changes)
    return result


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
        renamed = dict(
            zip(
                np.array(schema.dims)[list(selection.kept)].tolist(),
                source.schema.dims,
                strict=True,
            )
        )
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

    def read_coords(self) -> dict[str, Coordinate]:
        return {
            name: Coordinate(
                read(coord),
                coord.schema.dims,
                own_copy(coord.schema.attrs),
                self.dropped.get(name, frozenset()),
            )
            for name, coord in self.coords.items()
        }


def _axis_of(dim: str, schema: Schema, selection: Selection) -> int | None:
    """Return the axis of the dimension `dim`, or None if its coordinate cannot be kept.

    A matrix may have a dimension twice. If its two axes are selected differently, no coordinate
    fits both.
    """
    named = [axis for axis, name in enumerate(schema.dims) if name == dim]
    first, *others = [axis for axis in named if selection.kept[axis]] or named
    alike = (np.array_equal(selection.indices[first], selection.indices[a]) for a in others)
    return first if all(alike) else None
