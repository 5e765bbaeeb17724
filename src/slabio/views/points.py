"""A source that holds scattered cells of another, such as those nearest to weather stations."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from slabio.engine.source import BlockOrder, Source, View
from slabio.geometry.grid import Grid
from slabio.geometry.index import Array, Box, Index, Indices, Shape, as_array, simplify
from slabio.schema import Schema
from slabio.structs import dataclass, replace
from slabio.views.mapped import for_each_tile


def at_points(source: Source, cells: Mapping[str, Array], dim: str, axis: int = -1) -> Points:
    """Replace the dimensions of `cells` by one, `dim`, which has a cell of them for each point."""
    schema = source.schema
    picked = {a: cells[name] for a, name in enumerate(schema.dims) if name in cells}
    dims = [name for name in schema.dims if name not in cells]
    shape = [n for a, n in enumerate(schema.shape) if a not in picked]
    axis %= len(dims) + 1
    dims.insert(axis, dim)
    shape.insert(axis, len(next(iter(picked.values()))))
    unlimited = schema.unlimited.difference(cells)
    # Chunks that suit a field, such as one for each step, would be tiny.
    encoding = schema.encoding and schema.encoding._replace(chunks=None, shards=None)
    schema = replace(schema, shape=(*shape,), dims=(*dims,), chunks=None)
    schema = replace(schema, unlimited=unlimited, encoding=encoding)
    return Points(schema, source, picked, axis)


@dataclass(eq=False)
class Points(View):
    """A read decodes each block of `base` that holds a point once, and no other block."""

    schema: Schema
    base: Source
    cells: Mapping[int, Array]
    """For some axes of `base`, in ascending order, the cell of each point."""
    axis: int
    """The axis of the points in this source."""

    @property
    def _others(self) -> list[int]:
        """The axes of `base` that this source has too."""
        return [axis for axis in range(self.base.schema.ndim) if axis not in self.cells]

    def _with_others(self, picked: Mapping[int, Index], indices: Indices) -> Indices:
        rest = iter(indices[: self.axis] + indices[self.axis + 1 :])
        return tuple(picked[a] if a in picked else next(rest) for a in range(self.base.schema.ndim))

    def _blocks(self) -> Array:
        """Return the block of each point (a column) along each of the picked axes (a row)."""
        edges = self.base.grain().edges
        rows = [np.searchsorted(as_array(edges[a]), c, "right") for a, c in self.cells.items()]
        return np.array(rows)

    def base_indices(self, indices: Indices) -> Indices:
        points = as_array(indices[self.axis])
        spans = {a: np.unique(cells[points]) for a, cells in self.cells.items()}
        return self._with_others({a: simplify(cells) for a, cells in spans.items()}, indices)

    def read(self, indices: Indices, out: Array) -> None:
        points = as_array(indices[self.axis])
        blocks = self._blocks()[:, points]
        for group in _groups(blocks, np.arange(len(points))):
            cells = {axis: along[points[group]] for axis, along in self.cells.items()}
            covers = dict(zip(cells, map(_cover, cells.values(), blocks[:, group]), strict=True))
            at = {a: np.searchsorted(as_array(covers[a]), cells[a]) for a in cells}
            self._read_group(self._with_others(covers, indices), at, group, out)

    def _read_group(self, cover: Indices, at: dict[int, Array], group: Array, out: Array) -> None:
        """Read the cells `cover` of the base. The points `group` of `out` lie `at` these places."""

        def pick(box: Box, tile: Array) -> None:
            inside = np.all([(box[a].start <= c) & (c < box[a].stop) for a, c in at.items()], 0)
            key = tuple(c[inside] - box[a].start for a, c in at.items())
            values = np.moveaxis(tile, list(at), range(len(at)))[key]
            place: Any = (group[inside], *[box[axis] for axis in others])
            np.moveaxis(out, self.axis, 0)[place] = values

        others = self._others
        for_each_tile(self.base, cover, pick)

    def grain(self) -> Grid:
        """Along the points, a block ends only where no stored block has points on both sides."""
        base, count = self.base.grain(), self.schema.shape[self.axis]
        kinds = np.unique(self._blocks(), axis=1, return_inverse=True)[1].ravel()
        last = np.zeros(count, np.int64)
        np.maximum.at(last, kinds, np.arange(count))
        ends = np.flatnonzero(np.maximum.accumulate(last[kinds]) == np.arange(count)) + 1
        edges = [base.edges[axis] for axis in self._others]
        edges.insert(self.axis, np.append(0, ends))
        return Grid(self.schema.shape, tuple(edges))

    def suits_tiles(self) -> bool:
        return False

    def file_lengths(self) -> dict[int, Shape]:
        lengths = self.base.file_lengths()
        others = enumerate(self._others)
        return {n + (n >= self.axis): lengths[axis] for n, axis in others if axis in lengths}

    def by_block(self) -> BlockOrder:
        order = np.lexsort(self._blocks()[::-1])
        cells = {axis: along[order] for axis, along in self.cells.items()}
        return BlockOrder(replace(self, cells=cells), self.axis, np.argsort(order))


def _groups(blocks: Array, points: Array) -> Iterator[Array]:
    """Divide `points` into groups whose blocks form an outer product, which one read can take."""
    own = blocks[:, points]
    counts = [len(np.unique(row)) for row in own]
    if np.unique(own, axis=1).shape[1] == np.prod(counts):
        yield points
        return
    row = next(row for row, count in zip(own, counts, strict=True) if count > 1)
    for block in np.unique(row):
        yield from _groups(blocks, points[row == block])


def _cover(cells: Array, blocks: Array) -> Index:
    """Return an index with all `cells`: a run, which copies fastest, if it adds no block."""
    if np.ptp(blocks) < len(np.unique(blocks)):
        return range(cells.min(), cells.max() + 1)
    return simplify(np.unique(cells))
