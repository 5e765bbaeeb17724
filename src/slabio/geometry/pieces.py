"""Cutting a rank's part into pieces, each of which lies in one block and in one slab.

Pieces are the rows of tables, so that thousands of boxes are cut by a few calls of NumPy.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slabio.geometry.index import Array, Box, Index, Key, as_array, as_key, compose, simplify
from slabio.geometry.partition import Partition
from slabio.geometry.parts import Part, Scattered


class Pieces(NamedTuple):
    """One end of some pieces: where they lie in a rank's blocks, or in its slab.

    Each field has a row for each piece. Both ends list the pieces of a pair of ranks in one order.
    """

    ranks: Array
    """The rank at the other end."""
    blocks: Array
    """The number of the block. A slab is block 0."""
    starts: Array
    """The first cell on each axis, counted from the corner of the block or slab."""
    sizes: Array
    is_wrapped: Array
    """For each axis, whether these are ghost cells from across its periodic edge."""
    listed: Array
    """For a piece with scattered cells, their `Index`, which replaces the start. Else None."""

    @classmethod
    def joined(cls, some: Sequence[Pieces]) -> Pieces:
        return cls(*map(np.concatenate, zip(*some, strict=True)))

    def where(self, rows: Array | slice) -> Pieces:
        return Pieces(*(column[rows] for column in self))

    def by_rank(self) -> dict[int, Pieces]:
        """Group pieces that are sorted by rank."""
        ranks, firsts = np.unique(self.ranks, return_index=True)
        bounds = itertools.pairwise([*firsts.tolist(), len(self.ranks)])
        return {r: self.where(slice(*b)) for r, b in zip(ranks.tolist(), bounds, strict=True)}

    def subscripts(
        self, axes: Sequence[int | None], scattered: int | None
    ) -> list[tuple[Key, ...]]:
        """Return each piece's subscript for an array with these `axes`. None is a whole axis."""
        starts, stops = self.starts.T.tolist(), (self.starts + self.sizes).T.tolist()
        columns: list[list[Key]] = [
            [slice(None)] * len(self.ranks) if a is None else [*map(slice, starts[a], stops[a])]
            for a in axes
        ]
        for row, index in enumerate(self.listed) if scattered is not None else ():
            if index is not None:
                columns[axes.index(scattered)][row] = as_key(index)
        return list(zip(*columns, strict=True))

    def share(self, turn: int, rounds: int, scattered: int | None) -> Pieces:
        """Return one of `rounds` consecutive fractions of the cells. Both ends cut alike."""
        if rounds == 1:
            return self
        cells, rows = self.sizes.prod(1), np.arange(len(self.ranks))
        axes = self.sizes.argmax(1) if scattered is None else np.full(len(rows), scattered)
        lengths, before = self.sizes[rows, axes], np.cumsum(cells) - cells
        first, stop = (
            np.clip(int(cells.sum()) * n // rounds - before, 0, cells) // (cells // lengths)
            for n in (turn, turn + 1)
        )
        starts, sizes, listed = self.starts.copy(), self.sizes.copy(), self.listed.copy()
        starts[rows, axes] += first
        sizes[rows, axes] = stop - first
        for row, index in enumerate(listed) if scattered is not None else ():
            listed[row] = None if index is None else index[first[row] : stop[row]]
        return self._replace(starts=starts, sizes=sizes, listed=listed).where(first < stop)


def cut_part(part: Part, partition: Partition, rank: int, *, owned: bool) -> tuple[Pieces, Pieces]:
    """Cut the owned cells of a part, or else all cells of its blocks, at the edges of the slabs.

    Return the pieces as they lie in the blocks, and in the slabs. In both, `Pieces.ranks` are the
    holders of the slabs, in ascending order.
    """
    low, scattered = np.array(part.halo)[:, 0], part.scattered(owned=owned)
    places = low + part.owned_starts if owned else np.zeros_like(part.starts)
    sizes = part.owned_sizes if owned else part.block_sizes
    count, origins = len(sizes), part.starts - low
    # Until the end, the starts are cells of the array or of a slab, and `ranks` number the slabs.
    zeros, nothing = np.zeros(count, np.int64), np.full(count, None)
    found = Pieces(zeros, np.arange(count), origins + places, sizes, sizes < 0, nothing)
    kept = np.flatnonzero(sizes.all(1))
    found, places = found.where(kept), places[kept]
    strides = dict.fromkeys(range(len(part.shape)), 0)
    stride = 1
    for axis in reversed(partition.axes):
        strides[axis], stride = stride, stride * partition.grid.counts[axis]
    for axis, length in enumerate(part.shape):
        if scattered is not None and axis == scattered.axis:
            continue
        reach = -(-max(part.halo[axis]) // length) if length and axis in part.periodic else 0
        found, places, periods = _cut(found, places, axis, np.arange(-reach, reach + 2) * length)
        found.is_wrapped[:, axis] = periods != reach
        found, places, slabs = _cut(found, places, axis, as_array(partition.grid.edges[axis]))
        found.ranks[:] += slabs * strides[axis]
    in_block = found.listed
    if scattered is not None:
        edges = as_array(partition.grid.edges[scattered.axis])
        found, rows, in_block, slabs = _dealt(found, scattered, edges)
        found.ranks[:] += slabs * strides[scattered.axis]
        places = places[rows]
    if not partition.axes or partition.ranks is not None:
        found.ranks[:] = np.array(partition.ranks if partition.axes else [rank])[found.ranks]
    order = np.argsort(found.ranks, kind="stable")
    return (
        found._replace(starts=places, listed=in_block).where(order),
        found._replace(blocks=np.zeros_like(found.blocks)).where(order),
    )


def _cut(pieces: Pieces, places: Array, axis: int, edges: Array) -> tuple[Pieces, Array, Array]:
    """Cut pieces at the `edges` of one axis, and drop what lies beyond the outermost.

    Return the new pieces, with starts that count from the edge before each; their places in the
    blocks; and the numbers of those edges.
    """
    starts = pieces.starts[:, axis]
    first = np.maximum(np.searchsorted(edges, starts, "right") - 1, 0)
    last = np.minimum(np.searchsorted(edges, starts + pieces.sizes[:, axis]), len(edges) - 1)
    counts = np.maximum(last - first, 0)
    rows = np.repeat(np.arange(len(counts)), counts)
    numbers = np.arange(len(rows)) + (first - np.cumsum(counts) + counts)[rows]
    low = np.maximum(starts[rows], edges[numbers])
    high = np.minimum(starts[rows] + pieces.sizes[rows, axis], edges[numbers + 1])
    rows, numbers, low, high = (column[low < high] for column in (rows, numbers, low, high))
    found, places = pieces.where(rows), places[rows]
    places[:, axis] += low - starts[rows]
    found.starts[:, axis], found.sizes[:, axis] = low - edges[numbers], high - low
    return found, places, numbers


def _dealt(
    pieces: Pieces, scattered: Scattered, edges: Array
) -> tuple[Pieces, Array, Array, Array]:
    """Divide each piece by the slabs, between `edges`, in which its scattered cells lie.

    Return the new pieces, and for each the row that it came from, the places of its cells in the
    block, and the number of its slab. The cells keep the order of the block, so only the slab is
    accessed at random.
    """
    axis, cells, places = scattered
    # NumPy sorts small integers by radix, in linear time.
    holders = np.searchsorted(edges[1:], cells, "right").astype(np.min_scalar_type(len(edges)))
    order, counts = np.argsort(holders, kind="stable"), np.bincount(holders)
    slabs = np.flatnonzero(counts)
    in_slab, in_block = np.full((2, len(slabs)), None)
    for n, (slab, stop) in enumerate(zip(slabs, np.cumsum(counts)[slabs], strict=True)):
        positions = order[stop - counts[slab] : stop]
        in_slab[n] = simplify(cells[positions] - edges[slab])
        in_block[n] = compose(places, positions)
    rows, groups = np.indices((len(pieces.ranks), len(slabs))).reshape(2, -1)
    found = pieces.where(rows)._replace(listed=in_slab[groups])
    found.starts[:, axis], found.sizes[:, axis] = 0, counts[slabs][groups]
    return found, rows, in_block[groups], slabs[groups]


def check_cover(slab: Box, pieces: Pieces, scattered: int | None, *, gaps: bool) -> bool:
    """Raise `ValueError` if two `pieces` share a cell of `slab`. Tell whether none has some cell.

    That is an error too, unless `gaps` are allowed. To save memory, a run of cells that lies in
    the same pieces is checked as one cell.
    """
    starts, stops, firsts = pieces.starts.copy(), pieces.starts + pieces.sizes, list[Index]()
    for axis, length in enumerate(part.stop - part.start for part in slab):
        if axis == scattered:
            firsts.append(range(length))
            continue
        edges = np.unique(np.concatenate([[0, length], starts[:, axis], stops[:, axis]]))
        starts[:, axis], stops[:, axis] = np.searchsorted(edges, [starts[:, axis], stops[:, axis]])
        firsts.append(edges[:-1])
    runs = pieces._replace(starts=starts, sizes=stops - starts)
    subscripts, shape = runs.subscripts(range(len(slab)), scattered), [*map(len, firsts)]

    def cell_at(flat: np.intp) -> tuple[int, ...]:
        triples = zip(slab, firsts, np.unravel_index(flat, shape), strict=True)
        return tuple(part.start + int(cells[at]) for part, cells, at in triples)

    is_held = np.zeros(shape, bool)
    for subscript in subscripts:
        is_held[subscript] = True
    if (held := np.count_nonzero(is_held)) < runs.sizes.prod(1).sum():
        numbers = np.arange(is_held.size).reshape(shape)
        cells = np.concatenate([numbers[subscript].ravel() for subscript in subscripts])
        shared = np.argmax(np.bincount(cells) > 1)
        one, other = np.repeat(runs.ranks, runs.sizes.prod(1))[cells == shared][:2]
        if one == other:
            raise ValueError(f"the part of rank {one} has the cell {cell_at(shared)} twice")
        raise ValueError(
            f"the parts of ranks {one} and {other} both have the cell {cell_at(shared)}; ghost "
            "cells belong in halo=, and owned= says which rank saves a cell that several hold"
        )
    if held < is_held.size and not gaps:
        raise ValueError(
            f"no rank's part has the cell {cell_at(is_held.argmin())}; with gaps=True such cells "
            "are saved as missing"
        )
    return bool(held < is_held.size)
