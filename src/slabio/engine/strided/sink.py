"""Writing arrays that are stored uncompressed."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from slabio.engine.native import kernels
from slabio.engine.sink import Batch, DirectSink
from slabio.engine.storage.files import bytes_of
from slabio.engine.storage.output import Output, OutputFile, Outputs
from slabio.engine.strided.layout import RawLayout, slowest_first
from slabio.engine.threads import grouped
from slabio.geometry.grid import Grid, Overlap, block_at
from slabio.geometry.index import (
    Array,
    Index,
    Indices,
    as_array,
    as_index,
    as_key,
    is_whole,
    put,
    shift,
)
from slabio.parallel.scratch import Scratch

# The page cache fills faster from large writes, which it can keep in large pages.
_UNIT = _GATHERED = 2**22
_AS_IT_IS = 2**26
"""The most bytes in one write straight from the caller's array."""
_SPACING, _SPACING_WITH_MPIIO = 2**9, 2**16
"""Runs of cells that start at least this many bytes apart are worth a system call each."""


class _Located(NamedTuple):
    """The bytes of the file from the first cell that a unit writes to its last."""

    offset: int
    size: int
    strides: list[int]
    cells: list[Index]
    block: Array


class Records(NamedTuple):
    """Where variables take turns in a file, each with one index of its first axis a record."""

    offset: int
    blank: bytes
    """A record with only its padding."""
    variables: int


class RawSink(DirectSink):
    """The sink of an uncompressed array. Each unit is one extent, so writers never interleave."""

    task_bytes = _GATHERED

    def __init__(self, output: Output, layout: RawLayout, records: Records | None = None) -> None:
        self.output, self.layout, self.records = output, layout, records

    @cached_property
    def grid(self) -> Grid:  # type: ignore[override]
        return self.layout.runs(_UNIT)

    def takes_whole(self, cells: Indices) -> bool:
        return self.layout.is_one_extent and all(map(is_whole, cells, self.layout.grid.shape))

    def write_whole(self, values: Array, files: Outputs) -> None:
        stored = np.ascontiguousarray(values, self.layout.dtype)
        files.get(self.output).write(bytes_of(stored), self.layout.offsets.item())

    def cut_at(self, axis: int, cells: Array) -> None:
        axes, grid = slowest_first(self.layout.largest_strides), self.grid
        # A unit stays one extent only if it is cut along the slowest axis that it spans.
        if axis == next((a for a in axes if grid.largest_block[a] > 1), None):
            edges = list(grid.edges)
            edges[axis] = np.union1d(np.minimum(as_array(edges[axis]), grid.shape[axis]), cells)
            self.grid = Grid(grid.shape, tuple(edges))

    def takes_as_it_is(self, unit: Overlap, block: Array) -> bool:
        return self._stored_bytes(self._locate(unit, block)) is not None

    def write(self, batch: Batch, files: Outputs, scratch: Scratch) -> None:
        file = files.get(self.output)
        ready, gathered = [], []
        for unit, block in batch:
            extent = self._locate(unit, block)
            if (data := self._stored_bytes(extent)) is not None:
                ready.append(extent._replace(block=data))
            elif extent.size == block.nbytes:
                gathered.append(extent)
            elif not self._scatter(file, extent):
                self._patch(file, extent, scratch)
        for run in _runs(ready, _AS_IT_IS):
            file.write_parts([extent.block for extent in run], run[0].offset)
        for run in _runs(gathered, _GATHERED):
            self._gather(file, run, scratch)

    def _stored_bytes(self, extent: _Located) -> Array | None:
        """Return the block's own memory if that is exactly the extent's bytes, and else None."""
        block = extent.block.transpose(slowest_first(extent.strides))
        is_stored_form = block.dtype == self.layout.dtype and block.flags.c_contiguous
        return bytes_of(block) if is_stored_form and extent.size == block.nbytes else None

    def _gather(self, file: OutputFile, run: list[_Located], scratch: Scratch) -> None:
        start, dtype = run[0].offset, self.layout.dtype
        buffer = scratch.bytes("raw", run[-1].offset + run[-1].size - start)
        kernels.copy_all(
            [
                (np.ndarray(block.shape, dtype, buffer, offset - start, strides), None, block, None)
                for offset, _, strides, _, block in run
            ]
        )
        file.write(buffer, start)

    def _scatter(self, file: OutputFile, extent: _Located) -> bool:
        """Overwrite each run of adjacent cells by itself, or return False if they lie too densely.

        The bytes between the runs are then neither written nor copied to the undo log.
        """
        is_old = extent.offset + extent.size <= self.output.kept
        if not is_old or 4 * extent.block.nbytes > 3 * extent.size:
            return False
        axes = slowest_first(extent.strides)
        outer, run_bytes = list(axes), self.layout.dtype.itemsize
        while True:
            index = extent.cells[outer[-1]]
            if (index[-1] - index[0]) * extent.strides[outer[-1]] != (len(index) - 1) * run_bytes:
                break
            run_bytes *= len(index)
            outer.pop()
        spacing = _SPACING_WITH_MPIIO if self.output.mpiio else _SPACING
        if (extent.block.nbytes // run_bytes - 1) * spacing > extent.size:
            return False
        offsets = np.array(extent.offset)
        for axis in outer:
            index = as_array(extent.cells[axis])
            offsets = np.add.outer(offsets, (index - index[0]) * extent.strides[axis])
        stored = np.ascontiguousarray(extent.block.transpose(axes), self.layout.dtype)
        file.overwrite(offsets.ravel().tolist(), bytes_of(stored))
        return True

    def _patch(self, file: OutputFile, extent: _Located, scratch: Scratch) -> None:
        """Read the whole extent, put the new cells into it, and write it back."""
        buffer = scratch.bytes("raw", extent.size)
        file.read_into(buffer, extent.offset)
        reach = [int(index[-1] - index[0]) + 1 for index in extent.cells]
        keys = [as_key(shift(index, -int(index[0]))) for index in extent.cells]
        put(np.ndarray(reach, self.layout.dtype, buffer, 0, extent.strides), keys, extent.block)
        file.write(buffer, extent.offset)

    def _locate(self, unit: Overlap, block: Array) -> _Located:
        stored = self.layout.grid.edges
        corner = [int(edges[span.block]) for span, edges in zip(unit, self.grid.edges, strict=True)]
        cell = tuple(map(block_at, stored, corner))
        strides: list[int] = self.layout.strides[cell].tolist()
        cells = [as_index(span.inner) for span in unit]
        offset, size = int(self.layout.offsets[cell]), self.layout.dtype.itemsize
        for axis, (index, stride) in enumerate(zip(cells, strides, strict=True)):
            offset += int(corner[axis] - stored[axis][cell[axis]] + index[0]) * stride
            size += int(index[-1] - index[0]) * stride
        return _Located(offset, size, strides, cells, block)


def _runs(extents: list[_Located], nbytes: int) -> Iterator[list[_Located]]:
    """Group extents that follow one another in the file, into runs of up to `nbytes`."""

    def follows(run: list[_Located], extent: _Located) -> bool:
        is_next = extent.offset == run[-1].offset + run[-1].size
        return is_next and extent.offset + extent.size - run[0].offset <= nbytes

    return grouped(sorted(extents, key=lambda extent: extent.offset), follows)
