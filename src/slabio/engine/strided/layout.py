"""Where the cells of an array lie that is stored uncompressed, as strided blocks of a file."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabio.geometry.grid import Grid, block_of, inner_of, row_block
from slabio.geometry.index import (
    Array,
    Box,
    Shape,
    cells_of,
)


@functools.lru_cache(maxsize=256)
def c_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_dense(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    packed = c_strides(tuple(shape), itemsize)
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, packed, strict=True))


@dataclass(frozen=True, eq=False)
class RawLayout:
    """For each block of a grid, the offset of its first cell and its strides, in bytes."""

    grid: Grid
    dtype: np.dtype[Any]
    """As stored, byte order included."""
    offsets: Array
    """Of shape ``grid.counts``."""
    strides: Array
    """Of shape ``(*grid.counts, ndim)``. All blocks order their axes alike."""

    @classmethod
    def single(
        cls, shape: Shape, dtype: np.dtype[Any], offset: int, strides: Shape | None = None
    ) -> RawLayout:
        """One block, by default in C order."""
        steps = c_strides(shape, dtype.itemsize) if strides is None else strides
        grid, table = _one_block(shape, steps)
        return cls(grid, dtype, np.array(offset, np.int64, ndmin=len(shape)), table)

    @classmethod
    def packed(cls, grid: Grid, dtype: np.dtype[Any], start: int = 0, gap: int = 0) -> RawLayout:
        """C-ordered blocks that follow one another in C order, each behind a header of `gap`."""
        sizes = np.full(grid.counts, dtype.itemsize, np.int64)
        strides = np.empty((*grid.counts, len(grid.shape)), np.int64)
        for axis in reversed(range(len(grid.shape))):
            strides[..., axis] = sizes
            sizes *= np.diff(grid.edges[axis]).reshape([-1] + [1] * (sizes.ndim - axis - 1))
        ends = start + np.cumsum(sizes + gap).reshape(grid.counts)
        return cls(grid, dtype, ends - sizes, strides)

    @property
    def largest_strides(self) -> Shape:
        return tuple(self.strides.max(axis=tuple(range(len(self.grid.shape))), initial=0).tolist())

    def offset_of(self, box: Box) -> int | None:
        """Where the cells of a box start, if they are one extent in C order."""
        overlap, *others = itertools.islice(self.grid.overlaps(cells_of(box)), 2)
        cell, shape = block_of(overlap), [span.size for span in overlap]
        strides: list[int] = self.strides[cell].tolist()
        if others or not is_dense(shape, strides, self.dtype.itemsize):
            return None
        corner = [index[0] for index in cells_of(inner_of(overlap))]
        return int(self.offsets[cell] + np.dot(corner, strides))

    def runs(self, nbytes: int) -> Grid:
        """The grid, cut into blocks of at most `nbytes` that are each one extent."""
        shape, strides = self.grid.largest_block, self.largest_strides
        axes = slowest_first(strides)
        dense, run_bytes = list(shape), self.dtype.itemsize
        for axis in reversed(axes):
            if strides[axis] > run_bytes:
                dense[axis] = 1
            run_bytes *= dense[axis]
        block = row_block([dense[axis] for axis in axes], nbytes // max(self.dtype.itemsize, 1))
        return self.grid.refined([block[axes.index(axis)] for axis in range(len(shape))])


@functools.lru_cache(maxsize=256)
def _one_block(shape: Shape, strides: Shape) -> tuple[Grid, Array]:
    """The grid and the strides of a layout with one block. Variables of one shape share them."""
    table = np.array(strides, np.int64, ndmin=len(shape) + 1)
    table.flags.writeable = False
    return Grid(shape, tuple(range(0, 2 * max(n, 1), max(n, 1)) for n in shape)), table


def slowest_first(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])
