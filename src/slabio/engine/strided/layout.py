"""`RawLayout`: where each cell of an uncompressed array lies in its file."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from slabio.geometry.grid import Grid, block_of, inner_of, row_block
from slabio.geometry.index import Array, Box, Shape, c_strides, cells_of
from slabio.structs import dataclass


def is_dense(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    """Tell whether cells with these strides lie back to back in C order."""
    packed = c_strides(tuple(shape), itemsize)
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, packed, strict=True))


@functools.lru_cache(maxsize=8)
def _one_block(shape: Shape, itemsize: int, strides: Shape | None) -> tuple[Grid, Array]:
    """Return the grid and the strides of a `RawLayout`, which variables of one shape share."""
    steps = c_strides(shape, itemsize) if strides is None else strides
    grid = Grid(shape, tuple([range(0, 2 * max(n, 1), max(n, 1)) for n in shape]))
    return grid, np.array(steps, np.int64, ndmin=len(shape) + 1)


@dataclass(frozen=True, eq=False)
class RawLayout:
    """For each block of a grid, the offset of its first cell and its strides, in bytes."""

    grid: Grid
    dtype: np.dtype[Any]
    """The stored type, with its byte order."""
    offsets: Array
    """The offset of each block's first cell, in an array of shape ``grid.counts``."""
    strides: Array
    """Each block's strides, of shape ``(*grid.counts, ndim)``. All order their axes alike."""

    @classmethod
    def single(
        cls, shape: Shape, dtype: np.dtype[Any], offset: int, strides: Shape | None = None
    ) -> RawLayout:
        """Return the layout of one block at `offset`, by default in C order."""
        grid, table = _one_block(shape, dtype.itemsize, strides)
        return cls(grid, dtype, np.array(offset, np.int64, ndmin=len(shape)), table)

    @classmethod
    def packed(cls, grid: Grid, dtype: np.dtype[Any], start: int = 0, gap: int = 0) -> RawLayout:
        """Return the layout of C-ordered blocks in C order, each after a header of `gap` bytes."""
        sizes = np.full(grid.counts, dtype.itemsize, np.int64)
        strides = np.empty((*grid.counts, len(grid.shape)), np.int64)
        for axis in reversed(range(len(grid.shape))):
            strides[..., axis] = sizes
            sizes *= np.diff(grid.edges[axis]).reshape([-1] + [1] * (sizes.ndim - axis - 1))
        ends = start + np.cumsum(sizes + gap).reshape(grid.counts)
        return cls(grid, dtype, ends - sizes, strides)

    @property
    def is_one_extent(self) -> bool:
        """Whether all cells lie back to back in C order."""
        if self.offsets.size != 1:
            return False
        shape, size = self.grid.shape, self.dtype.itemsize
        is_usual = self.strides is _one_block(shape, size, None)[1]
        return is_usual or is_dense(shape, self.largest_strides, size)

    @property
    def largest_strides(self) -> Shape:
        if self.offsets.size == 1:
            return tuple(self.strides.ravel().tolist())
        return tuple(self.strides.max(axis=tuple(range(len(self.grid.shape))), initial=0).tolist())

    def offset_of(self, box: Box) -> int | None:
        """Return the offset of a box whose cells are one extent in C order, and else None."""
        overlap, *others = itertools.islice(self.grid.overlaps(cells_of(box)), 2)
        cell, shape = block_of(overlap), [span.size for span in overlap]
        strides: list[int] = self.strides[cell].tolist()
        if others or not is_dense(shape, strides, self.dtype.itemsize):
            return None
        corner = [index[0] for index in cells_of(inner_of(overlap))]
        return int(self.offsets[cell] + np.dot(corner, strides))

    def runs(self, nbytes: int) -> Grid:
        """Return the grid, cut into blocks of at most `nbytes` that are each one extent."""
        shape, strides = self.grid.largest_block, self.largest_strides
        axes = slowest_first(strides)
        dense, run_bytes = list(shape), self.dtype.itemsize
        for axis in reversed(axes):
            if strides[axis] > run_bytes:
                dense[axis] = 1
            run_bytes *= dense[axis]
        block = row_block([dense[axis] for axis in axes], nbytes // max(self.dtype.itemsize, 1))
        return self.grid.refined([block[axes.index(axis)] for axis in range(len(shape))])


def slowest_first(strides: Sequence[int]) -> list[int]:
    """Return the axes in the order of descending strides."""
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])
