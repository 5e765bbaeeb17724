"""Writing arrays that are stored uncompressed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from slabio.engine import kernels
from slabio.engine.files import bytes_of
from slabio.engine.layout import RawLayout, slowest_first
from slabio.engine.output import Output, OutputFile, Outputs
from slabio.engine.sink import Batch, DirectSink
from slabio.geometry.grid import Grid, Overlap, block_at
from slabio.geometry.index import Array, Index, as_array, as_index, as_key, put, shift
from slabio.parallel.scratch import Scratch

# The page cache fills faster from large writes, which it can keep in large pages.
_UNIT = _GATHERED = 2**22
_AS_IT_IS = 2**26


class _Extent(NamedTuple):
    """From the first cell that a unit writes to its last."""

    offset: int
    size: int
    strides: list[int]
    cells: list[Index]
    block: Array


class RawSink(DirectSink):
    """Units are single extents, so no two writers' bytes interleave."""

    task_bytes = _GATHERED

    def __init__(self, output: Output, layout: RawLayout) -> None:
        self.output, self.layout = output, layout
        self.grid = layout.runs(_UNIT)

    def cut_at(self, axis: int, cells: Array) -> None:
        axes, grid = slowest_first(self.layout.largest_strides), self.grid
        # Only across the slowest axis that it spans does a unit fall into two extents.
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
            else:
                self._patch(file, extent, scratch)
        for run in _runs(ready, _AS_IT_IS):
            file.write_parts([extent.block for extent in run], run[0].offset)
        for run in _runs(gathered, _GATHERED):
            self._gather(file, run, scratch)

    def _stored_bytes(self, extent: _Extent) -> Array | None:
        block = extent.block.transpose(slowest_first(extent.strides))
        is_stored_form = block.dtype == self.layout.dtype and block.flags.c_contiguous
        return bytes_of(block) if is_stored_form and extent.size == block.nbytes else None

    def _gather(self, file: OutputFile, run: list[_Extent], scratch: Scratch) -> None:
        start, dtype = run[0].offset, self.layout.dtype
        room = scratch.bytes("raw", run[-1].offset + run[-1].size - start)
        kernels.copy_all(
            [
                (np.ndarray(block.shape, dtype, room, offset - start, strides), None, block, None)
                for offset, _, strides, _, block in run
            ]
        )
        file.write(room, start)

    def _patch(self, file: OutputFile, extent: _Extent, scratch: Scratch) -> None:
        room = scratch.bytes("raw", extent.size)
        file.read_into(room, extent.offset)
        reach = [int(index[-1] - index[0]) + 1 for index in extent.cells]
        keys = [as_key(shift(index, -int(index[0]))) for index in extent.cells]
        put(np.ndarray(reach, self.layout.dtype, room, 0, extent.strides), keys, extent.block)
        file.write(room, extent.offset)

    def _locate(self, unit: Overlap, block: Array) -> _Extent:
        stored = self.layout.grid.edges
        corner = [int(edges[span.block]) for span, edges in zip(unit, self.grid.edges, strict=True)]
        cell = tuple(map(block_at, stored, corner))
        strides: list[int] = self.layout.strides[cell].tolist()
        cells = [as_index(span.inner) for span in unit]
        offset, size = int(self.layout.offsets[cell]), self.layout.dtype.itemsize
        for axis, (index, stride) in enumerate(zip(cells, strides, strict=True)):
            offset += int(corner[axis] - stored[axis][cell[axis]] + index[0]) * stride
            size += int(index[-1] - index[0]) * stride
        return _Extent(offset, size, strides, cells, block)


def _runs(extents: list[_Extent], nbytes: int) -> Iterator[list[_Extent]]:
    """Extents that follow one another in the file, up to `nbytes` of them."""
    run: list[_Extent] = []
    for extent in sorted(extents, key=lambda extent: extent.offset):
        if run and (
            extent.offset != run[-1].offset + run[-1].size
            or extent.offset + extent.size - run[0].offset > nbytes
        ):
            yield run
            run = []
        run.append(extent)
    if run:
        yield run
