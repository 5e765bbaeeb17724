"""Joining tiles, such as the files that a model's ranks write, along several axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slabio.engine.composite import Composite, Part, Ranges
from slabio.engine.source import Source
from slabio.file_formats.conventions import DEFAULT_FILLS
from slabio.geometry.cover import HOLE, Cover
from slabio.geometry.index import Array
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
    blocks: dict[int, list[Ranges]] = {}
    runs = [[range(*pair) for pair in itertools.pairwise(e.tolist())] for e in cover.edges]
    along = [runs[axes.index(a)] if a in axes else [range(n)] for a, n in enumerate(shape)]
    for box, supplier in zip(itertools.product(*along), cover.suppliers.flat, strict=True):
        blocks.setdefault(supplier, []).append(box)
    holes, parts, corners = blocks.pop(HOLE, []), [], boxes[..., 0].tolist()
    for number, owned in blocks.items():
        origin = list(place := _hull(owned))
        for axis, corner in zip(axes, corners[number], strict=True):
            origin[axis] = range(place[axis].start - corner, place[axis].stop - corner)
        own = () if sum(map(_size, owned)) == _size(place) else tuple(owned)
        parts.append(Part(tiles[number], tuple(origin), place, tuple(range(len(shape))), own))
    return Composite.of(schema, parts, fill, holes)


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


def _hull(boxes: Sequence[Ranges]) -> Ranges:
    """Return the smallest box that holds all `boxes`."""
    return tuple(
        range(min(r.start for r in along), max(r.stop for r in along))
        for along in zip(*boxes, strict=True)
    )


def _size(box: Ranges) -> int:
    return math.prod(map(len, box))
