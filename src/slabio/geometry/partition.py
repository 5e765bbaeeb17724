"""`Partition`: which rank holds which slab of an array."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from slabio.geometry.grid import Grid, Overlap, even_edges
from slabio.geometry.index import Box, Index, Shape
from slabio.geometry.selection import find_axis
from slabio.structs import dataclass

_CELLS_A_RANK = 8
"""An axis is long enough to be split evenly if it has this many cells for each rank."""


def parse_split(split: Any, dims: Sequence[str]) -> tuple[int, ...]:
    """Return the axes that ``split=`` names: none for ``None``, and none for a 0-d array."""
    if split is None or not dims:
        return ()
    if not isinstance(split, (tuple, list)):
        return (find_axis(split, dims, "split"),)
    axes = tuple(find_axis(item, dims, "split") for item in split)
    if len(set(axes)) < len(axes):
        raise ValueError(f"split={split!r} names an axis twice")
    return axes


def process_grid(ranks: int, ndim: int, topology: Shape = ()) -> Shape:
    """Factor `ranks` into `ndim` counts, as nearly equal as possible, the larger first.

    `topology` is the shape of a Cartesian communicator. It is returned instead if it has `ndim`
    counts, either as it is or without its counts of 1.
    """
    for counts in (topology, tuple(count for count in topology if count > 1)):
        if counts and len(counts) == ndim:
            return counts
    if ndim <= 1:
        return (ranks,) * ndim
    candidates = (
        (first, *process_grid(ranks // first, ndim - 1))
        for first in range(1, ranks + 1)
        if ranks % first == 0 and first**ndim >= ranks
    )
    return next(counts for counts in candidates if counts[0] >= counts[1])


@dataclass(frozen=True, eq=False)
class Partition:
    """A grid in which each block is the slab of one rank.

    `axes` are the split axes. Blocks are numbered through them, with the last varying fastest.
    """

    grid: Grid
    axes: tuple[int, ...]
    ranks: tuple[int, ...] | None = None
    """The rank that holds each block, or None if rank ``r`` holds block ``r``.

    A rank that is not listed has an empty slab.
    """

    @classmethod
    @lru_cache(maxsize=8)  # The variables of a file mostly share a few shapes.
    def balanced(
        cls, shape: Shape, axes: tuple[int, ...], ranks: int, topology: Shape = ()
    ) -> Partition:
        """Return the partition that splits `axes` among `ranks` as evenly as possible."""
        parts = dict(zip(axes, process_grid(ranks, len(axes), topology), strict=True))
        edges = tuple(even_edges(n, parts.get(axis, 1)) for axis, n in enumerate(shape))
        return cls(Grid(shape, edges), axes)

    @classmethod
    def of_blocks(cls, shapes: Sequence[Shape], axes: tuple[int, ...], parts: Shape) -> Partition:
        """Return the partition with the process grid `parts` where rank ``r`` has ``shapes[r]``."""
        if len(shapes) == 1:
            return cls(Grid(shapes[0], tuple([even_edges(n, 1) for n in shapes[0]])), axes)
        counts = [[n] for n in shapes[0]]
        for position, axis in enumerate(axes):
            stride = math.prod(parts[position + 1 :])
            counts[axis] = [shapes[i * stride][axis] for i in range(parts[position])]
        blocks = itertools.product(*(counts[axis] for axis in axes)) if axes else [()] * len(shapes)
        for rank, (shape, lengths) in enumerate(zip(shapes, blocks, strict=True)):
            split = dict(zip(axes, lengths, strict=True))
            if shape != (expected := tuple(map(split.get, range(len(counts)), shapes[0]))):
                raise ValueError(
                    f"the blocks do not join along {axes}: rank {rank} has shape {shape} "
                    f"where its neighbours call for {expected}"
                )
        edges = tuple(np.array([0, *itertools.accumulate(c)], np.int64) for c in counts)
        return cls(Grid(tuple(map(sum, counts)), edges), axes)

    @classmethod
    def of_boxes(cls, shape: Shape, boxes: Sequence[Box]) -> Partition | None:
        """Return the partition where rank ``r`` holds ``boxes[r]``, if the boxes form a grid."""
        if 0 in shape:
            return cls.balanced(shape, (0,), len(boxes))
        held = {r: box for r, box in enumerate(boxes) if all(p.start < p.stop for p in box)}
        edges = [
            np.unique(
                [0, n, *(end for box in held.values() for end in (box[a].start, box[a].stop))]
            )
            for a, n in enumerate(shape)
        ]
        grid = Grid(shape, tuple(edges))
        if math.prod(grid.counts) != len(held):
            return None
        by_bounds = {_bounds(box): rank for rank, box in held.items()}
        ranks = tuple(by_bounds.get(_bounds(box), -1) for box in grid.boxes())
        if -1 in ranks:
            return None
        axes = tuple(axis for axis, count in enumerate(grid.counts) if count > 1) or (0,)
        return cls(grid, axes, None if ranks == tuple(range(len(boxes))) else ranks)

    @classmethod
    def weighted(cls, shape: Shape, weights: Sequence[int], axes: Sequence[int]) -> Partition:
        """Return a partition with slabs in proportion to `weights`.

        It splits the first of `axes` that is long enough, or else the longest.
        """
        enough = min(_CELLS_A_RANK * len(weights), max(shape[axis] for axis in axes))
        axis = next(axis for axis in axes if shape[axis] >= enough)
        sums = [0, *itertools.accumulate(weights if any(weights) else [1] * len(weights))]
        edges = [even_edges(n, 1) for n in shape]
        edges[axis] = np.array([shape[axis] * some // sums[-1] for some in sums], np.int64)
        return cls(Grid(shape, tuple(edges)), (axis,))

    @property
    def shape(self) -> Shape:
        return self.grid.shape

    @property
    def is_balanced(self) -> bool:
        return self.ranks is None and all(
            np.array_equal(edges, even_edges(n, len(edges) - 1))
            for n, edges in zip(self.shape, self.grid.edges, strict=True)
        )

    @cached_property
    def key(self) -> tuple[Any, ...]:
        """A value that is equal for partitions that give each rank the same slab."""
        edges = tuple(tuple(map(int, self.grid.edges[axis])) for axis in self.axes)
        return self.shape, self.axes, edges, self.ranks

    @cached_property
    def _block_of_rank(self) -> dict[int, int]:
        return {rank: block for block, rank in enumerate(self.ranks or ())}

    def box(self, rank: int) -> Box:
        """Return the slab of `rank`, as slices of the global array."""
        block = rank if self.ranks is None else self._block_of_rank.get(rank)
        if block is None:
            return tuple(slice(0, 0 if a in self.axes else n) for a, n in enumerate(self.shape))
        position = [0] * len(self.grid.shape)
        for axis in reversed(self.axes) if block else ():
            block, position[axis] = divmod(block, len(self.grid.edges[axis]) - 1)
        return self.grid.box(position)

    def local_shape(self, rank: int) -> Shape:
        return tuple(part.stop - part.start for part in self.box(rank))

    def holders(self, indices: Sequence[Index]) -> Iterator[tuple[int, Overlap]]:
        """Iterate over the ranks that hold some of the ascending `indices`, with their overlaps."""
        counts = self.grid.counts
        for overlap in self.grid.overlaps(indices):
            block = 0
            for axis in self.axes:
                block = block * counts[axis] + overlap[axis].block
            yield block if self.ranks is None else self.ranks[block], overlap

    def with_axis(self, axis: int, length: int) -> Partition:
        """Return the same partition with a new axis that is not split."""
        axes = [*range(axis), None, *range(axis, len(self.shape))]
        return self.for_axes(axes, (*self.shape[:axis], length, *self.shape[axis:]))

    def for_axes(self, axes: Sequence[int | None], shape: Shape) -> Partition:
        """Return the same slabs for an array of `shape` whose axis ``i`` is ``axes[i]`` of this.

        None is a further axis, which is not split. An axis that is left out must be one block.
        """
        pairs = zip(axes, shape, strict=True)
        edges = tuple(even_edges(n, 1) if a is None else self.grid.edges[a] for a, n in pairs)
        split = tuple(axes.index(axis) for axis in self.axes if axis in axes)
        if self.axes and not split:  # One rank has all, which differs from every rank having it.
            split = (next(at for at, axis in enumerate(axes) if axis is not None),)
        return Partition(Grid(shape, edges), split, self.ranks)


def _bounds(box: Box) -> tuple[tuple[int, int], ...]:
    return tuple((part.start, part.stop) for part in box)
