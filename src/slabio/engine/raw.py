"""Arrays stored uncompressed, as strided blocks of a file."""

from __future__ import annotations

import functools
import heapq
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from slabio.engine import kernels
from slabio.engine.files import FileRef, Reader, bytes_of
from slabio.engine.source import Source
from slabio.engine.threads import batched, run
from slabio.errors import FormatError
from slabio.geometry.grid import Grid, Overlap, cell_of, inner_of, row_block
from slabio.geometry.index import (
    Array,
    Box,
    Index,
    Indices,
    Key,
    Shape,
    as_array,
    cells_of,
    lengths,
    view,
)
from slabio.parallel.cores import threads
from slabio.parallel.scratch import Scratch
from slabio.schema import Schema

_GAP = 4096
"""Unwanted bytes up to a page are read over: the kernel fetches them anyway."""
_PIECE = 2**19
"""What passes through a buffer does so in pieces that stay in the core's cache."""
_DIRECT_PIECE = 2**22
_TASK = 2**25
"""Long tasks keep the disk reading ahead, and two threads from clearing the same fresh page."""
_PIECES_IN_A_TASK = 64
_PLANNED_ONCE = 2**25
_MERGED_BLOCKS = 64
_GRAIN = 2**15
_SCATTERED_RUN = 512
"""The system takes longer over shorter runs than a second copy does."""


def c_strides(shape: Sequence[int], itemsize: int) -> Shape:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _is_dense(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    packed = c_strides(shape, itemsize)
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
        counts = (1,) * len(shape)
        steps = c_strides(shape, dtype.itemsize) if strides is None else strides
        return cls(
            Grid(shape, tuple(range(0, 2 * max(n, 1), max(n, 1)) for n in shape)),
            dtype,
            np.full(counts, offset, np.int64),
            np.array(steps, np.int64).reshape(*counts, len(shape)),
        )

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
        cell, shape = cell_of(overlap), [span.size for span in overlap]
        strides: list[int] = self.strides[cell].tolist()
        if others or not _is_dense(shape, strides, self.dtype.itemsize):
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


def slowest_first(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


class _Piece(NamedTuple):
    """Runs of equal size that are read back to back, and how the wanted cells lie in them."""

    place: Box
    starts: list[int]
    size: int
    shape: Shape
    strides: Shape
    picks: tuple[Key, ...] | None
    """The wanted cells of that array, if not all are."""
    dense: bool
    """Whether the runs hold the wanted cells in C order, and nothing else."""


_Placed: TypeAlias = tuple[int, _Piece, Box]
"""A piece, with the offset of its block and its place in the result."""


@dataclass(eq=False)
class RawSource(Source):
    schema: Schema
    file: FileRef
    layout: RawLayout

    def grain(self) -> Grid:
        return self.layout.runs(_GRAIN)

    def read(self, indices: Indices, out: Array) -> None:
        layout, direct = self.layout, out.dtype == self.layout.dtype
        tasks: Iterable[list[_Placed]]
        ranges = tuple([index for index in indices if isinstance(index, range)])
        if out.nbytes <= _GRAIN and len(ranges) == len(indices):
            tasks = _small_read(layout, ranges, direct)
        else:
            pieces = _pieces(layout, indices, direct and out.flags.c_contiguous)
            tasks = _tasks(pieces, min(_TASK, max(out.nbytes // threads(), _PIECE)))

        def work(task: list[_Placed], scratch: Scratch) -> None:
            _read_pieces(reader, layout.dtype, task, out, scratch)

        with self.file.open() as reader:
            run(work, tasks, nbytes=out.nbytes)

    def deal(self, box: Box, parts: Sequence[tuple[Box, Array]], scratch: Scratch) -> None:
        """Where the parts take turns in one extent, the system scatters it with no further copy."""
        offset, rows = self.layout.offset_of(box), _rows_of_turns([place for place, _ in parts])
        outs = [out for _, out in parts]
        if (
            offset is not None
            and rows
            and all(out.dtype == self.layout.dtype and out.flags.c_contiguous for out in outs)
            and sum(out.nbytes for out in outs) >= rows * len(outs) * _SCATTERED_RUN
        ):
            with self.file.open() as reader:
                if kernels.scatter(reader, offset, rows, list(map(bytes_of, outs))):
                    return
        super().deal(box, parts, scratch)


def _rows_of_turns(places: list[Box]) -> int:
    """How often boxes that lie in order along one axis each get a turn in C order; else 0."""
    first, last = places[0], places[-1]
    axes = [axis for axis in range(len(first)) if first[axis] != last[axis]]
    starts = [place[axis].start for place in places for axis in axes]
    if len(axes) > 1 or starts != sorted(starts):
        return 0
    return math.prod(lengths(cells_of(first[: max(axes, default=0)])))


def _pieces(layout: RawLayout, indices: Indices, direct: bool) -> Iterator[_Placed]:
    """In the order of the result's first axis, so that its fresh pages are filled while cached.

    `direct` tells that the result is one run of memory in the stored type.
    """
    # Subgrids come in a few shapes, so their plans repeat.
    plans: dict[object, list[_Piece]] = {}
    itemsize, counts = layout.dtype.itemsize, lengths(indices)

    def of_block(overlap: Overlap) -> Iterator[_Placed]:
        cell, inner = cell_of(overlap), cells_of(inner_of(overlap))
        strides, offset = layout.strides[cell].tolist(), int(layout.offsets[cell])
        shape = tuple([span.size for span in overlap])
        pieces: Iterable[_Piece] = _plan(
            inner, strides, itemsize, direct and shape[1:] == counts[1:]
        )
        if all(
            isinstance(index, range) and (index.stop - index.start) * stride <= _PLANNED_ONCE
            for index, stride in zip(inner, strides, strict=True)
        ):
            key = (inner, *strides)
            pieces = plans.get(key) or plans.setdefault(key, list(pieces))
        for piece in pieces:
            box = [
                slice(span.outer.start + part.start, span.outer.start + part.stop)
                for span, part in zip(overlap, piece.place, strict=True)
            ]
            yield offset, piece, tuple(box)

    for _, layer in itertools.groupby(layout.grid.overlaps(indices), lambda o: cell_of(o[:1])):
        for neighbours in batched(layer, _MERGED_BLOCKS):
            yield from heapq.merge(*map(of_block, neighbours), key=_first_row)


def _first_row(placed: _Placed) -> int:
    return placed[2][0].start if placed[2] else 0


def _tasks(pieces: Iterable[_Placed], nbytes: int) -> Iterator[list[_Placed]]:
    task, size = [], 0
    for placed in pieces:
        task.append(placed)
        # Every call costs about as much as a page, which also bounds the length of a task.
        size += (placed[1].size + _GAP) * len(placed[1].starts)
        if size >= nbytes or len(task) == _PIECES_IN_A_TASK:
            yield task
            task, size = [], 0
    if task:
        yield task


@functools.lru_cache(maxsize=8)
def _small_read(layout: RawLayout, indices: Indices, direct: bool) -> list[list[_Placed]]:
    """The files of a series share their layout, and get asked for the same few cells."""
    return list(_tasks(_pieces(layout, indices, direct), _TASK))


def _read_pieces(
    reader: Reader, dtype: np.dtype[Any], task: list[_Placed], out: Array, scratch: Scratch
) -> None:
    reads: list[kernels.Read] = []
    copies: list[kernels.Copy | None] = []
    is_stored_type = out.dtype == dtype
    for offset, piece, box in task:
        if piece.dense and is_stored_type and (place := view(out, box)).flags.c_contiguous:
            room = bytes_of(place)
            copies.append(None)
        else:
            room = scratch.bytes("raw", piece.size * len(piece.starts))
            cells = np.ndarray(piece.shape, dtype, room, 0, piece.strides)
            copies.append((out, box, cells, piece.picks))
        reads.append((room, offset, piece.starts))
    kernels.read_all(reader, reads, copies)


def _plan(
    indices: Indices, strides: Sequence[int], itemsize: int, direct: bool
) -> Iterator[_Piece]:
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
        limit = _DIRECT_PIECE if direct and packed and axes == sorted(axes) else _PIECE
        starts = _neighbours(index, strides[axis], run_bytes, limit)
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
    runs = row_block([len(indices[axis]) for axis in outer], min(_PIECE // max(run_bytes, 1), 4096))
    for axis, step in zip(outer, runs, strict=True):
        count = len(indices[axis])
        parts[axis] = [slice(at, min(at + step, count)) for at in range(0, count, step)]
    for place in itertools.product(*parts):
        cells = [index[part] for index, part in zip(indices, place, strict=True)]
        yield _piece(place, cells, strides, itemsize, outer)


def _neighbours(index: Index, stride: int, run_bytes: int, limit: int) -> Index:
    """Where each group of the positions of `index` starts, whose runs are best read as one."""
    reach = max((limit - run_bytes) // max(stride, 1), 0)
    if isinstance(index, range):
        step = reach // index.step + 1 if index.step * stride - run_bytes <= _GAP else 1
        return range(0, len(index), step)
    far = np.diff(index) * stride - run_bytes > _GAP
    return np.flatnonzero(np.append(True, far | (np.diff(index // (reach + 1)) > 0)))


def _piece(
    place: Box, cells: Sequence[Index], strides: Sequence[int], itemsize: int, outer: list[int]
) -> _Piece:
    shape, steps = [len(index) for index in cells], list(strides)
    picks: list[Key] = [slice(None)] * len(cells)
    first, size = 0, itemsize
    for axis, index in enumerate(cells):
        if axis in outer:
            continue
        first += int(index[0]) * strides[axis]
        size += int(index[-1] - index[0]) * strides[axis]
        if isinstance(index, range):
            steps[axis] *= index.step
        else:
            shape[axis], picks[axis] = int(index[-1] - index[0]) + 1, index - index[0]
    starts = np.array([first], np.int64)
    for axis in reversed(outer):
        steps[axis] = size * len(starts)
        starts = (as_array(cells[axis])[:, None] * strides[axis] + starts).ravel()
    picked = not all(isinstance(key, slice) for key in picks)
    return _Piece(
        place,
        starts.tolist(),
        size,
        tuple(shape),
        tuple(steps),
        tuple(picks) if picked else None,
        not picked and _is_dense(shape, steps, itemsize),
    )


def check_extent(file: FileRef, end: int, what: str) -> None:
    """Refuse a header that promises more than the file holds, before anything is allocated."""
    if end > file.size:
        raise FormatError(
            f"{file.path} is cut short: {what} needs {end} bytes, but the file has {file.size}"
        )
