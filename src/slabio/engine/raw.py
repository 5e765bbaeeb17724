"""Arrays stored uncompressed, as strided blocks of a file."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from slabio.engine.files import FileRef, Reader, bytes_of
from slabio.engine.output import Output, Outputs
from slabio.engine.sink import DirectSink
from slabio.engine.source import Source
from slabio.engine.threads import Scratch, run
from slabio.errors import FormatError
from slabio.geometry.grid import Grid, Overlap, block_at, cell_of, inner_of, row_block
from slabio.geometry.index import (
    Array,
    Box,
    Index,
    Indices,
    Key,
    Shape,
    as_array,
    as_index,
    as_key,
    cells_of,
    lengths,
    put,
    shift,
    take,
    view,
)
from slabio.schema import Schema

_GAP = 4096
"""Unwanted bytes up to a page are read over: the kernel fetches them anyway."""
_PIECE = 2**19
"""What passes through a buffer does so in pieces that stay in the core's cache."""
_DIRECT_PIECE = 2**22
_UNIT = 2**20
_GRAIN = 2**15


def c_strides(shape: Sequence[int], itemsize: int) -> Shape:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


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

    def runs(self, nbytes: int) -> Grid:
        """The grid, cut into blocks of at most `nbytes` that are each one extent."""
        shape = self.grid.largest_block
        strides = self.strides.max(axis=tuple(range(len(shape))), initial=0).tolist()
        axes = _slowest_first(strides)
        dense, run_bytes = list(shape), self.dtype.itemsize
        for axis in reversed(axes):
            if strides[axis] > run_bytes:
                dense[axis] = 1
            run_bytes *= dense[axis]
        block = row_block([dense[axis] for axis in axes], nbytes // max(self.dtype.itemsize, 1))
        return self.grid.refined([block[axes.index(axis)] for axis in range(len(shape))])


def _slowest_first(strides: Sequence[int]) -> list[int]:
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


@dataclass(eq=False)
class RawSource(Source):
    schema: Schema
    file: FileRef
    layout: RawLayout

    def grain(self) -> Grid:
        return self.layout.runs(_GRAIN)

    def read(self, indices: Indices, out: Array) -> None:
        layout, direct = self.layout, out.dtype == self.layout.dtype
        tasks: Iterable[tuple[int, _Piece, Box]]
        ranges = tuple([index for index in indices if isinstance(index, range)])
        if out.nbytes <= _GRAIN and len(ranges) == len(indices):
            tasks = _small_read(layout, ranges, direct)
        else:
            tasks = _tasks(layout, indices, direct and out.flags.c_contiguous)

        def work(task: tuple[int, _Piece, Box], scratch: Scratch) -> None:
            offset, piece, box = task
            _read_piece(reader, layout.dtype, offset, piece, view(out, box), scratch)

        with self.file.open() as reader:
            run(work, tasks, nbytes=out.nbytes)


def _tasks(layout: RawLayout, indices: Indices, direct: bool) -> Iterator[tuple[int, _Piece, Box]]:
    """Each piece, with the offset of its block and its place in the result.

    `direct` tells that the result is one run of memory in the stored type.
    """
    # Subgrids come in a few shapes, so their plans repeat.
    plans: dict[object, list[_Piece]] = {}
    itemsize, counts = layout.dtype.itemsize, lengths(indices)
    for overlap in layout.grid.overlaps(indices):
        cell, inner = cell_of(overlap), cells_of(inner_of(overlap))
        strides, offset = layout.strides[cell].tolist(), int(layout.offsets[cell])
        shape = lengths(inner)
        pieces: Iterable[_Piece] = _plan(
            inner, strides, itemsize, direct and shape[1:] == counts[1:]
        )
        if math.prod(shape) * itemsize <= _DIRECT_PIECE and all(
            isinstance(i, range) for i in inner
        ):
            key = (inner, *strides)
            pieces = plans.get(key) or plans.setdefault(key, list(pieces))
        for piece in pieces:
            box = [
                slice(span.outer.start + part.start, span.outer.start + part.stop)
                for span, part in zip(overlap, piece.place, strict=True)
            ]
            yield offset, piece, tuple(box)


@functools.lru_cache(maxsize=8)
def _small_read(layout: RawLayout, indices: Indices, direct: bool) -> list[tuple[int, _Piece, Box]]:
    """The files of a series share their layout, and get asked for the same few cells."""
    return list(_tasks(layout, indices, direct))


def _read_piece(
    reader: Reader, dtype: np.dtype[Any], offset: int, piece: _Piece, out: Array, scratch: Scratch
) -> None:
    direct = piece.dense and out.dtype == dtype and out.flags.c_contiguous
    buffer = bytes_of(out) if direct else scratch.bytes("raw", piece.size * len(piece.starts))
    if len(piece.starts) == 1:
        reader.read_into(buffer, offset + piece.starts[0])
    else:
        reader.read_runs(buffer, [offset + start for start in piece.starts], piece.size)
    if not direct:
        cells = np.ndarray(piece.shape, dtype, buffer, 0, piece.strides)
        out[...] = cells if piece.picks is None else take(cells, piece.picks)


def _plan(
    indices: Indices, strides: Sequence[int], itemsize: int, direct: bool
) -> Iterator[_Piece]:
    """Cut the cells of one block into pieces.

    From the fastest axis outwards, cells join one run while gaps are small and the run is not
    too long. On the axes beyond, each cell starts a run of its own, and several make a piece.
    """
    axes = _slowest_first(strides)
    parts: list[list[slice]] = [[slice(0, len(index))] for index in indices]
    run_bytes, wanted_bytes = itemsize, itemsize
    outer = list(axes)
    while outer:
        axis = outer[-1]
        index = indices[axis]
        packed = isinstance(index, range) and index.step * strides[axis] == wanted_bytes
        limit = _DIRECT_PIECE if direct and packed and axes == sorted(axes) else _PIECE
        parts[axis] = _neighbours(index, strides[axis], run_bytes, limit)
        if len(parts[axis]) == len(index) > 1:
            break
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


def _neighbours(index: Index, stride: int, run_bytes: int, limit: int) -> list[slice]:
    """Group the positions of `index` whose runs are best read as one."""
    reach = max((limit - run_bytes) // max(stride, 1), 0)
    if isinstance(index, range):
        step = reach // index.step + 1 if index.step * stride - run_bytes <= _GAP else 1
        starts = list(range(0, len(index), step))
    else:
        far = np.diff(index) * stride - run_bytes > _GAP
        starts = [0, *(np.flatnonzero(far | (np.diff(index // (reach + 1)) > 0)) + 1).tolist()]
    return [slice(start, stop) for start, stop in itertools.pairwise([*starts, len(index)])]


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
    dense = not picked and all(
        n == 1 or step == packed
        for n, step, packed in zip(shape, steps, c_strides(shape, itemsize), strict=True)
    )
    return _Piece(
        place,
        starts.tolist(),
        size,
        tuple(shape),
        tuple(steps),
        tuple(picks) if picked else None,
        dense,
    )


def check_extent(file: FileRef, end: int, what: str) -> None:
    """Refuse a header that promises more than the file holds, before anything is allocated."""
    if end > file.size:
        raise FormatError(
            f"{file.path} is cut short: {what} needs {end} bytes, but the file has {file.size}"
        )


class RawSink(DirectSink):
    """Units are single extents, so no two writers' bytes interleave."""

    def __init__(self, output: Output, layout: RawLayout) -> None:
        self.output, self.layout = output, layout
        self.grid = layout.runs(_UNIT)

    def write(self, unit: Overlap, block: Array, files: Outputs, scratch: Scratch) -> None:
        file, dtype = files.get(self.output), self.layout.dtype
        offset, strides = self._locate(unit)
        axes = _slowest_first(strides)
        cells = [as_index(span.inner) for span in unit]
        offset += sum(int(index[0]) * stride for index, stride in zip(cells, strides, strict=True))
        reach = [int(index[-1] - index[0]) + 1 for index in cells]
        size = dtype.itemsize + sum((n - 1) * s for n, s in zip(reach, strides, strict=True))
        covered = size == block.nbytes
        if covered and block.dtype == dtype and block.transpose(axes).flags.c_contiguous:
            file.write(bytes_of(block.transpose(axes)), offset)
            return
        buffer = scratch.bytes("raw", size)
        extent = np.ndarray(reach, dtype, buffer, 0, strides)
        if covered:
            extent[...] = block
        else:
            file.read_into(buffer, offset)
            put(extent, [as_key(shift(index, -int(index[0]))) for index in cells], block)
        file.write(buffer, offset)

    def _locate(self, unit: Overlap) -> tuple[int, list[int]]:
        """The offset of the unit's first cell, and its strides."""
        stored = self.layout.grid.edges
        corner = [int(edges[span.block]) for span, edges in zip(unit, self.grid.edges, strict=True)]
        cell = tuple(map(block_at, stored, corner))
        strides: list[int] = self.layout.strides[cell].tolist()
        inside = zip(corner, stored, cell, strides, strict=True)
        offset = sum((at - int(edges[block])) * stride for at, edges, block, stride in inside)
        return int(self.layout.offsets[cell]) + offset, strides
