"""Grids, which cut an array into blocks by a list of edges on each axis.

The slabs of ranks, the chunks of a file and the files of a series are all blocks of a grid. So one
function, `project`, finds the part of a selection that falls in each of them.
"""

from __future__ import annotations

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from slabio.geometry.index import Box, Index, Key, Shape, as_array, as_key, shift, simplify
from slabio.structs import dataclass

Edges: TypeAlias = Index
"""Block ``b`` covers ``edges[b]:edges[b + 1]``. Blocks may be empty, or reach past the array."""
BlockIndex: TypeAlias = tuple[int, ...]
"""The position of a block in its grid."""


class Span(NamedTuple):
    """The part of an ascending index that falls in one block."""

    block: int
    inner: Key
    """The selected cells, counted from the block's start."""
    outer: slice
    """The positions of those cells in the index."""
    size: int


Overlap: TypeAlias = tuple[Span, ...]
"""The part of a selection that falls in one block of a grid: a span for each axis."""


def block_of(overlap: Overlap) -> BlockIndex:
    """Return the position in the grid of an overlap's block."""
    return tuple([span.block for span in overlap])


def inner_of(overlap: Overlap) -> tuple[Key, ...]:
    """Return the subscript that selects an overlap's cells from its block."""
    return tuple([span.inner for span in overlap])


def outer_of(overlap: Overlap) -> Box:
    """Return the box that an overlap's cells take in the selected array."""
    return tuple([span.outer for span in overlap])


def is_box(overlap: Overlap) -> bool:
    """Tell whether an overlap consists of slices only, so that views can copy it."""
    return all(type(span.inner) is type(span.outer) is slice for span in overlap)


def block_at(edges: Edges, cell: int) -> int:
    """Return the number of the block that holds `cell`."""
    if isinstance(edges, range):
        return (cell - edges.start) // edges.step
    return bisect_right(edges, cell) - 1


def project(index: Index, edges: Edges) -> list[Span]:
    """Cut a strictly ascending index at the edges, into a span for each block that it touches.

    The cost grows with the number of blocks touched, and not with the size of the grid.
    """
    spans, position, count = [], 0, len(index)
    while position < count:
        cell = int(index[position])
        block = block_at(edges, cell)
        start, stop = int(edges[block]), int(edges[block + 1])
        inner: Key
        if isinstance(index, range):
            size = min(count - position, -((cell - stop) // index.step))
            step = index.step if size > 1 else 1
            inner = slice(cell - start, cell - start + (size - 1) * step + 1, step)
        else:
            size = bisect_left(index, stop) - position
            inner = as_key(simplify(shift(index[position : position + size], -start)))
        spans.append(Span(block, inner, slice(position, position + size), size))
        position += size
    return spans


def common_part(box: Box, frame: Box) -> Box:
    """Return the cells of `box` that lie in `frame`, counted from the frame's corner."""
    return tuple(
        slice(max(a.start - b.start, 0), max(min(a.stop, b.stop) - b.start, 0))
        for a, b in zip(box, frame, strict=True)
    )


def even_edges(length: int, parts: int) -> Edges:
    """Return the edges of `parts` blocks; the first ``length % parts`` are one cell longer."""
    if parts == 1:
        return np.array([0, length], np.int64)
    steps = np.arange(parts + 1, dtype=np.int64)
    return steps * (length // parts) + np.minimum(steps, length % parts)


def edges_of(counts: Sequence[int]) -> Edges:
    """Return the edges of consecutive blocks with the lengths `counts`."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def regular_edges(length: int, step: int) -> range:
    """Return the edges of blocks of `step` cells. The last block may reach past `length`."""
    return range(0, length + step, step)


def edges_within(index: Index, edges: Edges) -> Edges:
    """Return the positions in `index` where a new block starts, and the length of `index`."""
    if isinstance(index, range) and index.step == 1:
        if index.start == 0 and isinstance(edges, range):
            return regular_edges(len(index), edges.step)
        between = edges[bisect_right(edges, index.start) : bisect_left(edges, index.stop)]
        inner = as_array(between) - index.start
    else:
        cells = as_array(index)
        if isinstance(edges, range):
            blocks = cells // edges.step
        else:
            blocks = np.searchsorted(edges, cells, side="right")
        inner = np.flatnonzero(np.diff(blocks)) + 1
    return np.concatenate([[0], inner, [len(index)]])


@dataclass(frozen=True, eq=False)
class Grid:
    """An array of `shape`, cut into blocks along each axis."""

    shape: Shape
    edges: tuple[Edges, ...]

    @classmethod
    def regular(cls, shape: Shape, block: Sequence[int]) -> Grid:
        """Return the grid whose blocks all have the shape `block`."""
        pairs = zip(shape, block, strict=True)
        return cls(shape, tuple(regular_edges(n, max(step, 1)) for n, step in pairs))

    @property
    def counts(self) -> Shape:
        """The number of blocks along each axis."""
        return tuple([len(edges) - 1 for edges in self.edges])

    @property
    def largest_block(self) -> Shape:
        """The greatest length of a block along each axis."""
        return tuple(
            min(n, edges.step if isinstance(edges, range) else int(np.diff(edges).max(initial=0)))
            for n, edges in zip(self.shape, self.edges, strict=True)
        )

    def box(self, cell: Sequence[int]) -> Box:
        """Return the box of one block, clipped to the array."""
        axes = zip(cell, self.edges, self.shape, strict=True)
        return tuple([slice(int(edges[b]), min(int(edges[b + 1]), n)) for b, edges, n in axes])

    def nth_box(self, number: int) -> Box:
        """Return the box of the block that has this number in C order."""
        return self.box([int(block) for block in np.unravel_index(number, self.counts)])

    def boxes(self) -> Iterator[Box]:
        """Iterate over the boxes of all blocks, in C order."""
        return map(self.box, itertools.product(*map(range, self.counts)))

    def project(self, indices: Sequence[Index]) -> list[list[Span]]:
        """Return for each axis the spans of the blocks that the ascending `indices` touch."""
        return [project(index, edges) for index, edges in zip(indices, self.edges, strict=True)]

    def overlaps(self, indices: Sequence[Index]) -> Iterator[Overlap]:
        """Iterate over the overlaps of the ascending `indices` with the blocks, in C order."""
        return itertools.product(*self.project(indices))

    def within(self, indices: Sequence[Index]) -> Grid:
        """Return the grid that this one induces on the array that `indices` select."""
        edges = tuple(edges_within(i, e) for i, e in zip(indices, self.edges, strict=True))
        return Grid(tuple(len(index) for index in indices), edges)

    def amplification(self, stored: Grid) -> float:
        """Return the read amplification if each block reads all blocks of `stored` that it touches.

        That is the cells read in all, divided by the cells of the array: 1 if no stored block is
        cut.
        """
        factor = 1.0
        for n, edges, blocks in zip(self.shape, self.edges, stored.edges, strict=True):
            if len(edges) <= 2 or (isinstance(blocks, range) and blocks.step == 1):
                continue
            cuts = as_array(edges)
            cuts = cuts[1:][(cuts[1:] > cuts[:-1]) & (cuts[1:] < n)]
            if isinstance(blocks, range):
                starts = cuts - cuts % blocks.step
                stops = starts + blocks.step
            else:
                after = np.searchsorted(blocks, cuts, side="right")
                starts, stops = blocks[after - 1], blocks[after]
            factor *= 1 + int((np.minimum(stops, n) - starts)[starts < cuts].sum()) / max(n, 1)
        return factor

    def refined(self, block: Sequence[int]) -> Grid:
        """Return a finer grid, cutting each block from its start into blocks of shape `block`."""
        axes: list[Edges] = []
        for n, edges, step in zip(self.shape, self.edges, block, strict=True):
            if len(edges) <= 2:
                axes.append(regular_edges(n, step))
            else:
                starts = [np.arange(a, min(b, n), step) for a, b in itertools.pairwise(edges)]
                axes.append(np.concatenate([*starts, [n]]))
        return Grid(self.shape, tuple(axes))

    def coarsened(self, cells: int) -> Grid:
        """Return a coarser grid, merging blocks, last axis first, up to `cells` cells each."""
        return self.covering(self.shape, cells)

    def covering(self, block: Sequence[int], cells: int) -> Grid:
        """Return a coarser grid whose blocks span the shape `block`, as far as `cells` cells allow.

        Blocks are merged along the last axis first.
        """
        sizes = [max(n, 1) for n in self.largest_block]
        axes = list(self.edges)
        for axis in reversed(range(len(axes))):
            n, edges, size = max(self.shape[axis], 1), axes[axis], sizes[axis]
            longest = cells // (math.prod(sizes) // size)
            if min(longest, block[axis]) >= n:
                axes[axis], sizes[axis] = regular_edges(self.shape[axis], n), n
                continue
            joined = max(min(longest // size, -(-block[axis] // size)), 1)
            if isinstance(edges, range):
                axes[axis] = regular_edges(self.shape[axis], edges.step * joined)
            else:
                axes[axis] = np.append(edges[:-1:joined], edges[-1])
            sizes[axis] = min(size * joined, n)
        return Grid(self.shape, tuple(axes))


def covers(grid: Grid, unit: Overlap) -> bool:
    """Whether `unit` is all of its block that lies inside the array."""
    box = grid.box(block_of(unit))
    return all(span.size == part.stop - part.start for span, part in zip(unit, box, strict=True))


def row_block(shape: Sequence[int], cells: int) -> Shape:
    """Return the shape of the largest block of at most `cells` that is contiguous in C order."""
    block = []
    for n in reversed(shape):
        block.append(max(min(n, cells), 1))
        cells //= max(n, 1)
    return tuple(reversed(block))


def default_chunks(shape: Shape, itemsize: int, growing: Sequence[bool], size: int) -> Shape:
    """Choose a chunk shape of at most `size` bytes, as near to a cube as `shape` allows.

    Along an axis that is `growing`, a chunk is one cell long, so that an append rewrites nothing.
    If a step is so small that the chunk index would outweigh the data, a chunk holds several: 4 KiB
    of them, or about as many as `shape` has, up to half of `size`, as later appends will be alike.
    """
    fixed = [1 if grows else max(n, 1) for n, grows in zip(shape, growing, strict=True)]
    parts, chunks = [1] * len(shape), list(fixed)
    while math.prod(chunks) * itemsize > size and max(chunks, default=1) > 1:
        # Long rows copy and compress faster, so the last axis is cut less readily.
        weights = [*chunks[:-1], max(chunks[-1] / 4, min(chunks[-1], 1.5))]
        axis = weights.index(max(weights))
        parts[axis] *= 2
        chunks[axis] = -(-fixed[axis] // parts[axis])
    if any(growing):
        axis, step = list(growing).index(True), math.prod(chunks) * itemsize
        if (fewest := 4096 // step) > 1:
            chunks[axis] = max(fewest, min(2 ** shape[axis].bit_length() // 2, size // 2 // step))
    return tuple(chunks)
