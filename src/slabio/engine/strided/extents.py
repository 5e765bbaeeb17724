"""Cutting a read of uncompressed cells into few system calls and little waste."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from slabio.engine.storage.ranges import DISK, Access
from slabio.engine.strided.layout import RawLayout, is_dense, slowest_first
from slabio.engine.threads import batched
from slabio.geometry.grid import row_block
from slabio.geometry.index import (
    Box,
    Index,
    Indices,
    Key,
    Shape,
    are_ranges,
    as_array,
    as_index,
    lengths,
)

PIECE = 2**19
"""The most bytes that are read into a buffer at a time: few enough to stay in a core's cache."""
_PLANNED_ONCE = 2**25
_MERGED_BLOCKS = 64
_CALLS_PER_PLAN = 16
"""Planning one piece takes about as long as so many short reads of a local file."""


class Piece(NamedTuple):
    """Runs of equal size that are read back to back, and how the wanted cells lie in them."""

    starts: list[int]
    size: int
    shape: Shape
    strides: Shape
    picks: tuple[Key, ...] | None
    """The wanted cells of that array, if not all are."""
    dense: bool
    """Whether the runs hold the wanted cells in C order, and nothing else."""


Placed: TypeAlias = tuple[int, Piece, Box]
"""A piece, with the offset of its first run and its place in the result."""


def pieces_of(
    layout: RawLayout, indices: Indices, direct: int, access: Access = DISK
) -> Iterator[Placed]:
    """Yield the pieces that hold the cells at `indices`.

    They come in the order of the result's first axis, so that each new page of the result is
    filled while it is still in the processor's cache.

    `direct` is the most bytes to read straight into the result with one call, or 0 unless that is
    one run of memory in the stored type.
    """
    # Subgrids come in a few shapes, so their plans repeat.
    plans: dict[object, list[Placed]] = {}
    itemsize, counts = layout.dtype.itemsize, lengths(indices)
    is_regular = are_ranges(indices)

    def plan(inner: Indices, strides: list[int]) -> Iterable[Placed]:
        if is_regular and (known := plans.get(key := (inner, *strides))):
            return known
        pieces = _plan(
            inner, strides, itemsize, direct if lengths(inner)[1:] == counts[1:] else 0, access
        )
        if is_regular and all(
            (index[-1] - index[0]) * stride < _PLANNED_ONCE
            for index, stride in zip(inner, strides, strict=True)
        ):
            return plans.setdefault(key, list(pieces))
        return pieces

    def of_block(block: tuple[tuple[int, Index, int], ...]) -> Iterator[Placed]:
        cell, inner, corner = zip(*block, strict=True) if block else ((), (), ())
        offset = int(layout.offsets[cell])
        for first, piece, place in plan(inner, layout.strides[cell].tolist()):
            box = [slice(at + p.start, at + p.stop) for at, p in zip(corner, place, strict=True)]
            yield offset + first, piece, tuple(box)

    axes = [
        [(span.block, as_index(span.inner), span.outer.start) for span in spans]
        for spans in layout.grid.project(indices)
    ]
    for _, layer in itertools.groupby(itertools.product(*axes), lambda b: b and b[0][0]):
        for neighbours in batched(layer, _MERGED_BLOCKS):
            yield from heapq.merge(*map(of_block, neighbours), key=_first_row)


def _first_row(placed: Placed) -> int:
    return placed[2][0].start if placed[2] else 0


def _plan(
    indices: Indices, strides: Sequence[int], itemsize: int, direct: int, access: Access
) -> Iterator[Placed]:
    """Cut the cells of one block into pieces.

    From the fastest axis outwards, cells join one run while gaps are small and the run is not
    too long. On the axes beyond, each cell starts a run of its own, and several make a piece.
    """
    axes = slowest_first(strides)
    parts: list[list[slice]] = [[slice(0, len(index))] for index in indices]
    run_bytes, wanted_bytes = itemsize, itemsize
    outer = list(axes)
    while outer:
        axis = outer[-1]
        index = indices[axis]
        packed = isinstance(index, range) and index.step * strides[axis] == wanted_bytes
        limit = direct if direct and packed and axes == sorted(axes) else PIECE
        starts = _neighbours(index, strides[axis], run_bytes, limit, access)
        if len(starts) == len(index) > 1:
            break
        edges = [*as_array(starts).tolist(), len(index)]
        parts[axis] = [slice(start, stop) for start, stop in itertools.pairwise(edges)]
        outer.pop()
        run_bytes += (
            max(int(index[p.stop - 1] - index[p.start]) for p in parts[axis]) * strides[axis]
        )
        wanted_bytes *= len(index)
        if len(parts[axis]) > 1:
            break
    # Where every run is a request, each is a piece of its own, so that they overlap in time.
    most_runs = 1 if access.requests else min(PIECE // max(run_bytes, 1), 4096)
    runs = row_block([len(indices[axis]) for axis in outer], most_runs)
    for axis, step in zip(outer, runs, strict=True):
        count = len(indices[axis])
        parts[axis] = [slice(at, min(at + step, count)) for at in range(0, count, step)]
    # Evenly spaced cells make pieces of a few sizes, which differ in nothing else.
    alike: dict[Shape, Piece] = {}
    is_regular = are_ranges(indices)
    for place in itertools.product(*parts):
        cells = [index[part] for index, part in zip(indices, place, strict=True)]
        if (piece := alike.get(shape := tuple(map(len, cells)))) is None:
            piece = _piece(cells, strides, itemsize, outer)
            if is_regular:
                alike[shape] = piece
        yield sum([int(i[0]) * n for i, n in zip(cells, strides, strict=True)]), piece, place


def _neighbours(index: Index, stride: int, run_bytes: int, limit: int, access: Access) -> Index:
    """Group the positions of `index` that are best read with one call; return the first of each."""
    gap, reach = access.gap, max((limit - run_bytes) // max(stride, 1), 0)
    if isinstance(index, range):
        step = reach // index.step + 1 if index.step * stride - run_bytes <= gap else 1
        return range(0, len(index), step)
    # Uneven groups all differ, so each is planned on its own, whereas single positions share a
    # piece. Both ways are priced in bytes, with a call at the price of a gap.
    price = gap if access.requests else _CALLS_PER_PLAN * gap
    gaps = np.diff(index) * stride - run_bytes
    is_cut = (gaps > price) | (np.diff(index // (reach + 1)) > 0)
    if np.where(is_cut, price, gaps).sum() > len(gaps) * gap:
        return range(len(index))
    return np.flatnonzero(np.append(True, is_cut))


def _piece(
    cells: Sequence[Index], strides: Sequence[int], itemsize: int, outer: list[int]
) -> Piece:
    shape, steps = [len(index) for index in cells], list(strides)
    picks: list[Key] = [slice(None)] * len(cells)
    size = itemsize
    for axis, index in enumerate(cells):
        if axis in outer:
            continue
        size += int(index[-1] - index[0]) * strides[axis]
        if isinstance(index, range):
            steps[axis] *= index.step
        else:
            shape[axis], picks[axis] = int(index[-1] - index[0]) + 1, index - index[0]
    starts = np.zeros(1, np.int64)
    for axis in reversed(outer):
        steps[axis] = size * len(starts)
        starts = (
            (as_array(cells[axis]) - cells[axis][0])[:, None] * strides[axis] + starts
        ).ravel()
    picked = not all(isinstance(key, slice) for key in picks)
    return Piece(
        starts.tolist(),
        size,
        tuple(shape),
        tuple(steps),
        tuple(picks) if picked else None,
        not picked and is_dense(shape, steps, itemsize),
    )
