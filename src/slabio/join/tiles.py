"""Tiles, such as the files of a model's ranks, placed by their coordinates or a nested list."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import field
from typing import Any

import numpy as np

from slabio.cf.missing import with_fill
from slabio.cf.times import is_time_coordinate, is_time_name
from slabio.engine.composite import Component, Composite, Ranges
from slabio.engine.source import Source
from slabio.geometry.cover import HOLE, Cover
from slabio.geometry.grid import edges_of
from slabio.geometry.index import Array, lengths
from slabio.join.inputs import JoinInput, coordinate_values, index_coordinate
from slabio.join.variables import check_shapes, harmonised
from slabio.schema import Schema
from slabio.structs import dataclass, replace
from slabio.views.closeness import ranks_of, tolerance
from slabio.views.decoded import declared


@dataclass(frozen=True, eq=False)
class TilePlacement:
    """The tiles of a join, sorted by their first corner, and their boxes in the global array."""

    tiles: Sequence[JoinInput]
    boxes: Array
    """The start and stop of each tile along each joined dimension."""
    coordinates: set[str]
    """The variables by which the tiles were placed."""
    times: set[str]
    """The joined dimensions that are times."""
    duplicates: str | None
    _covers: dict[tuple[str, ...], tuple[list[int], Array, Cover]] = field(default_factory=dict)

    @property
    def dims(self) -> tuple[str, ...]:
        return self.tiles[0].dims

    def peers(self, dims: Sequence[str]) -> list[list[int]]:
        """Group the numbers of the tiles that hold the same cells of a variable with `dims`."""
        groups: dict[bytes, list[int]] = {}
        for number, box in enumerate(self._boxes_along(dims)):
            groups.setdefault(box.tobytes(), []).append(number)
        return list(groups.values())

    def drops_duplicates(self, dims: Sequence[str]) -> bool:
        """Tell whether ``duplicates=`` chooses among the tiles of a variable with `dims`."""
        return self.duplicates is not None and not set(dims).isdisjoint(self.times or self.dims)

    def join(self, sources: Sequence[Source], dtype: Any) -> Source:
        """Return the global variable whose part in each tile is the corresponding source."""
        all_dims = sources[0].schema.dims
        dims = tuple(dim for dim in all_dims if dim in self.dims)
        numbers, boxes, cover = self._cover(dims)
        axes = [axis for axis, dim in enumerate(all_dims) if dim in dims]
        sources, labels = [sources[n] for n in numbers], [self.tiles[n].label for n in numbers]
        for source, label, sizes in zip(sources, labels, np.diff(boxes)[..., 0], strict=True):
            shape = source.schema.shape
            if len(shape) != len(all_dims) or [shape[a] for a in axes] != sizes.tolist():
                raise ValueError(
                    f"{label} does not fit: it has a variable of shape {shape}, where its place "
                    f"along {dims} has the lengths {tuple(sizes.tolist())}"
                )
        check_shapes(sources, labels, axes)
        return _composite(*harmonised(sources, labels, dtype), axes, boxes[..., 0].tolist(), cover)

    def check_times(self) -> list[str]:
        """Refuse repeated times, and warn of missing ones. In space, both are normal."""
        found, label = [], self.tiles[0].label
        sources = filter(
            None, [(catalog := self.tiles[0].catalog).plain, *catalog.variables.values()]
        )
        kinds = {tuple(dim for dim in s.schema.dims if dim in self.dims) for s in sources}
        for axis, dim in enumerate(self.dims):
            if dim not in self.times:
                continue
            if self.duplicates is None and (number := self._repeating(axis)) is not None:
                raise ValueError(
                    f"{self.tiles[number].label} repeats times along {dim!r} that another tile "
                    'has; pass duplicates="first" or "last" to choose'
                )
            if any(self._has_gaps(dims, dim) for dims in kinds if dim in dims):
                found.append(
                    f"{label}, ...: a tile is there at some times along {dim!r} but not at others, "
                    "where its cells are missing"
                )
        return found

    def _has_gaps(self, dims: tuple[str, ...], time: str) -> bool:
        """Tell whether a variable with `dims` lacks some cell at some times, but not at all."""
        holes, axis = self._cover(dims)[2].suppliers == HOLE, dims.index(time)
        return bool((holes.any(axis) != holes.all(axis)).any())

    def _repeating(self, axis: int) -> int | None:
        """Return the number of a tile that repeats times along `axis`, if there is one.

        Tiles at different places may be cut at different times, and ghost cells overlap their
        neighbours. So only the tiles that hold the same tile's centre are compared.
        """
        if twins := [group[1] for group in self.peers(self.dims) if len(group) > 1]:
            return twins[0]
        spans = np.unique(self.boxes[:, axis], axis=0)
        if (spans[1:, 0] >= spans[:-1, 1]).all():
            return None
        space = np.delete(self.boxes, axis, 1)
        for centre in np.unique(space.sum(2) // 2, axis=0):
            holders = np.flatnonzero(((space[..., 0] <= centre) & (centre < space[..., 1])).all(1))
            spans, firsts = np.unique(self.boxes[holders, axis], axis=0, return_index=True)
            if (overlaps := spans[1:, 0] < spans[:-1, 1]).any():
                return int(holders[firsts[1:][overlaps][0]])
        return None

    def _boxes_along(self, dims: Sequence[str]) -> Array:
        return self.boxes[:, [self.dims.index(dim) for dim in dims if dim in self.dims]]

    def _cover(self, dims: tuple[str, ...]) -> tuple[list[int], Array, Cover]:
        """Return the numbers, boxes and `Cover` of the tiles that supply a variable with `dims`."""
        if dims not in self._covers:
            last = self.duplicates == "last" and self.drops_duplicates(dims)
            numbers = [group[-1 if last else 0] for group in self.peers(dims)]
            by_order = [
                axis
                for axis, dim in enumerate(dims)
                if dim in self.times or self.drops_duplicates([dim])
            ]
            boxes = self._boxes_along(dims)[numbers]
            self._covers[dims] = numbers, boxes, Cover.of(boxes, by_order, last=last)
        return self._covers[dims]


def _composite(
    tiles: Sequence[Source], schema: Schema, axes: list[int], corners: list[list[int]], cover: Cover
) -> Source:
    """Return the array in which `tiles` start at `corners` along `axes`. Holes are missing."""
    along = [[range(n)] for n in schema.shape]
    for axis, edges in zip(axes, cover.edges, strict=True):
        along[axis] = [range(*pair) for pair in itertools.pairwise(edges.tolist())]
    blocks: dict[int, list[Ranges]] = {}
    for box, supplier in zip(itertools.product(*along), cover.suppliers.flat, strict=True):
        blocks.setdefault(supplier, []).append(box)
    schema, fill = replace(schema, shape=tuple(sum(map(len, runs)) for runs in along)), None
    if holes := blocks.pop(HOLE, []):
        schema, fill = with_fill(schema)
    parts, same = [], tuple(range(schema.ndim))
    for number, owned in blocks.items():
        hull = owned[0]
        if len(owned) > 1:
            hull = tuple(
                range(min(r.start for r in runs), max(r.stop for r in runs))
                for runs in zip(*owned, strict=True)
            )
        origin = list(hull)
        for axis, corner in zip(axes, corners[number], strict=True):
            origin[axis] = range(hull[axis].start - corner, hull[axis].stop - corner)
        is_box = sum(math.prod(lengths(box)) for box in owned) == math.prod(lengths(hull))
        parts.append(
            Component(tiles[number], tuple(origin), hull, same, () if is_box else (*owned,))
        )
    whole = Composite.of(schema, parts, fill, holes)
    # xarray would take holes that only netCDF's default fill value marks for data.
    return declared(whole) if holes and schema.dtype.kind in "iu" else whole


def place(tiles: Sequence[JoinInput], duplicates: str | None) -> TilePlacement:
    """Place each tile along each joined dimension."""
    first, nesting = tiles[0], [tile.position for tile in tiles if tile.position]
    variables = first.catalog.variables
    intervals, coordinates, times = [], set(), set()
    for axis, dim in enumerate(first.dims):
        name = index_coordinate(variables, dim)
        name = name if name and variables[name].schema.ndim else None
        if is_time_coordinate(name, variables[name].schema) if name else is_time_name(dim):
            times.add(dim)
        if nesting:
            slots = np.array([position[axis] for position in nesting])
            found = _by_coordinate_in_order(tiles, name, slots) if name else None
        elif name is not None:
            found = _by_coordinate(tiles, name)
        else:
            raise ValueError(
                f"{first.label} has no coordinate along {dim!r} that would place it among the "
                f"tiles; pass the files as a list that is nested as {first.dims}"
            )
        if found is not None:
            coordinates.add(str(name))
        intervals.append(_end_to_end(tiles, axis, slots) if found is None else found)
    boxes = np.stack(intervals, 1)
    order = np.lexsort(boxes[:, ::-1, 0].T)
    tiles = [tiles[number] for number in order]
    return TilePlacement(tiles, boxes[order], coordinates, times, duplicates)


def _by_coordinate(tiles: Sequence[JoinInput], name: str) -> Array:
    """Return each tile's start and stop among the sorted, distinct values of a coordinate."""
    values = coordinate_values(tiles, name)
    keys = [(part.dtype, part.tobytes()) for part in values]
    # The tiles of a row have the same coordinate values, which are ranked only once.
    distinct = {key: (part, tile) for key, part, tile in zip(keys, values, tiles, strict=True)}
    parts = [part for part, _ in distinct.values()]
    ranks = ranks_of(np.concatenate(parts), tolerance(parts))
    if next((part[-1] < part[0] for part in parts if len(part) > 1), False):
        ranks = ranks.max() - ranks
    intervals, own = {}, np.split(ranks, edges_of([len(part) for part in parts])[1:-1])
    for (key, (part, tile)), cells in zip(distinct.items(), own, strict=True):
        if (np.diff(cells) != 1).any() or (part != part).any():
            raise ValueError(
                f"{tile.label} cannot be placed by its coordinate {name!r}: the values must run "
                "in one direction in all tiles, with none of another tile in between; pass the "
                "files as a nested list"
            )
        intervals[key] = (cells[0], cells[-1] + 1) if len(cells) else (0, 0)
    return np.array([intervals[key] for key in keys])


def _by_coordinate_in_order(tiles: Sequence[JoinInput], name: str, slots: Array) -> Array | None:
    """Place tiles by a coordinate, or return None if that contradicts the nested list.

    Coordinates are preferred, because they show where tiles overlap. They contradict the list if,
    for example, each tile counts its cells from its own corner.
    """
    try:
        intervals = _by_coordinate(tiles, name)
    except ValueError:
        return None
    rows = np.unique(np.column_stack([slots, intervals[:, 0]]), axis=0)
    return intervals if (np.diff(rows, axis=0) > 0).all() else None


def _end_to_end(tiles: Sequence[JoinInput], axis: int, slots: Array) -> Array:
    """Return each tile's start and stop if tiles abut; `slots` are their positions in the list."""
    sizes: dict[int, tuple[int, str]] = {}
    dim = tiles[0].dims[axis]
    for tile, slot in zip(tiles, slots.tolist(), strict=True):
        sources = [tile.catalog.plain, *tile.catalog.variables.values()]
        schemas = (source.schema for source in sources if source)
        length = next(s.shape[s.dims.index(d)] for s in schemas if (d := tile.dims[axis]) in s.dims)
        known, label = sizes.setdefault(slot, (length, tile.label))
        if length != known:
            raise ValueError(
                f"{tile.label} does not fit: it has {length} cells along {dim!r}, but {label} "
                f"beside it has {known}"
            )
    if unknown := set(range(max(sizes))) - set(sizes):
        raise ValueError(
            f"the nested list has no file at position {min(unknown)} along {dim!r}, so the "
            "length of the tiles there is unknown"
        )
    edges = np.asarray(edges_of([sizes[slot][0] for slot in sorted(sizes)]))
    return np.column_stack([edges[slots], edges[slots + 1]])
