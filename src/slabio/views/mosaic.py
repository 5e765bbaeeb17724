"""Joining tiles, such as the files that a model's ranks write, along several axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slabio.engine.concatenated import block_starts, read_parts
from slabio.engine.source import Source
from slabio.engine.storage.ranges import Access
from slabio.file_formats.conventions import DEFAULT_FILLS
from slabio.geometry.cover import HOLE, Cover
from slabio.geometry.grid import Grid, project
from slabio.geometry.index import Array, Box, Indices, Shape, as_index, compose, shift, view
from slabio.schema import Schema
from slabio.views.cf import markers_in
from slabio.views.joined import check_shapes, harmonised


def mosaic(
    tiles: Sequence[Source],
    names: Sequence[str],
    axes: Sequence[int],
    boxes: Array,
    cover: Cover,
    dtype: Any = None,
) -> Source:
    """Return the source in which `tiles` lie at their `boxes` along `axes`.

    Cells that no tile holds are missing. `cover` is the `Cover` of the boxes, and `names` are the
    tiles' names in error messages.
    """
    check_shapes(tiles, names, axes)
    tiles, schema = harmonised(tiles, names, dtype)
    shape = list(schema.shape)
    for axis, edges in zip(axes, cover.edges, strict=True):
        shape[axis] = int(edges[-1])
    schema, fill = replace(schema, shape=tuple(shape)), None
    if (cover.suppliers == HOLE).any():
        schema, fill = _with_missing_value(schema)
    return Mosaic(schema, tiles, tuple(axes), boxes[..., 0].tolist(), cover, fill)


def _with_missing_value(schema: Schema) -> tuple[Schema, Any]:
    """Return the schema and value for cells that no tile holds.

    Integers that declare no missing value get netCDF's default fill value.
    """
    dtype = schema.dtype
    if dtype.kind in "iuf" and len(markers := markers_in(schema.attrs, dtype)):
        return schema, markers[0]
    if dtype.kind in "iu":
        fill = dtype.type(DEFAULT_FILLS[dtype.str[1:]])
        return replace(schema, attrs={**schema.attrs, "_FillValue": fill}), fill
    by_kind = {"f": np.nan, "c": np.nan, "M": "NaT", "m": "NaT", "O": ""}
    return schema, by_kind.get(dtype.kind, np.zeros((), dtype))


@dataclass(eq=False)
class Mosaic(Source):
    """An array made of tiles, in which `cover` says which tile supplies each cell."""

    schema: Schema
    tiles: Sequence[Source]
    axes: tuple[int, ...]
    starts: Sequence[Sequence[int]]
    """Where each tile begins along `axes`."""
    cover: Cover
    fill: Any
    """The value of cells that no tile holds."""

    def read(self, indices: Indices, out: Array) -> None:
        spans = [project(indices[a], e) for a, e in zip(self.axes, self.cover.edges, strict=True)]
        wanted: dict[int, list[Box]] = {}
        for overlap in itertools.product(*spans):
            box = [slice(0, n) for n in out.shape]
            for axis, span in zip(self.axes, overlap, strict=True):
                box[axis] = span.outer
            supplier = int(self.cover.suppliers[tuple([span.block for span in overlap])])
            wanted.setdefault(supplier, []).append(tuple(box))
        for hole in wanted.pop(HOLE, ()):
            out[hole] = self.fill
        read_parts(
            lambda n: self._read_tile(n, wanted[n], indices, out),
            list(wanted),
            out.nbytes,
            self.access(),
        )

    def access(self) -> Access:
        return self.tiles[0].access()

    def _read_tile(self, number: int, boxes: list[Box], indices: Indices, out: Array) -> None:
        """Fill the `boxes` of `out` from one tile, with a single read."""
        hull = [
            slice(min(part.start for part in parts), max(part.stop for part in parts))
            for parts in zip(*boxes, strict=True)
        ]
        cells = [compose(index, as_index(part)) for index, part in zip(indices, hull, strict=True)]
        for axis, start in zip(self.axes, self.starts[number], strict=True):
            cells[axis] = shift(cells[axis], -start)
        target = view(out, hull)
        if sum(math.prod(part.stop - part.start for part in box) for box in boxes) == target.size:
            return self.tiles[number].read(tuple(cells), target)
        # Other tiles supply some cells of the bounding box, so read into a buffer first.
        self.tiles[number].read(tuple(cells), values := np.empty_like(target))
        for box in boxes:
            pairs = zip(box, hull, strict=True)
            out[box] = view(values, [slice(a.start - b.start, a.stop - b.start) for a, b in pairs])

    def suits_tiles(self) -> bool:
        return all(tile.suits_tiles() for tile in self.tiles)

    def file_lengths(self) -> dict[int, Shape]:
        pairs = zip(self.axes, self.cover.edges, strict=True)
        return {axis: tuple(np.diff(edges).tolist()) for axis, edges in pairs}

    def grain(self) -> Grid:
        edges = list(self.tiles[0].grain().edges)
        for number, axis in enumerate(self.axes):
            at = {
                starts[number]: tile for starts, tile in zip(self.starts, self.tiles, strict=True)
            }
            within = [block_starts(tile, axis) + start for start, tile in at.items()]
            edges[axis] = np.unique(np.concatenate([*within, self.cover.edges[number]]))
        return Grid(self.schema.shape, tuple(edges))
