"""The sink of a Zarr array. Each unit is one object: a chunk or a shard."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from slabio.engine.chunked.chunks import covers
from slabio.engine.sink import Batch, DirectSink
from slabio.engine.storage.output import Outputs
from slabio.file_formats.zarr.storing import Edit, Storing
from slabio.geometry.grid import Grid, Overlap, block_of, project, regular_edges
from slabio.geometry.index import Array, Box, as_index
from slabio.parallel.scratch import Scratch


@dataclass(eq=False)
class ObjectSink(DirectSink):
    grid: Grid
    keys: str
    """The pattern of the objects' keys: ``keys % position``, for a position in the grid."""
    storing: Storing
    synced: str | None
    """The folder in which each rank syncs its files at the end."""

    def __post_init__(self) -> None:
        layout = self.storing.layout
        nbytes = math.prod(layout.object_shape) * layout.codec.dtype.itemsize
        self.workers = self.storing.target.workers(nbytes)

    def write(self, batch: Batch, files: Outputs, scratch: Scratch) -> None:
        storing = self.storing
        keys = [self.keys % block_of(unit) for unit, _ in batch]
        edits = [
            Edit(unit, block, True)
            if storing.old is None
            else Edit(unit, block, covers(self.grid, unit), inside=self._inside(unit))
            for unit, block in batch
        ]
        if storing.layout.sharding is None:
            storing.write_chunks(keys, edits, scratch)
        else:
            for key, (unit, block, whole, *_) in zip(keys, edits, strict=True):
                storing.write_shard(key, self._edits(unit, block), whole, scratch)
        if self.synced is not None:
            files.sync_at_end(self.synced, keys)

    def _inside(self, unit: Overlap) -> Box:
        return tuple([slice(part.stop - part.start) for part in self.grid.box(block_of(unit))])

    def _edits(self, unit: Overlap, block: Array) -> dict[int, Edit]:
        """Cut a shard's block into an `Edit` for each chunk, keyed by the chunk's number."""
        layout = self.storing.layout
        assert layout.sharding is not None
        counts, spans, slots, ends = layout.sharding.counts, [], [], []
        for axis, (span, box) in enumerate(zip(unit, self.grid.box(block_of(unit)), strict=True)):
            step, length = layout.codec.shape[axis], box.stop - box.start
            parts = project(as_index(span.inner), regular_edges(length, step))
            spans.append(parts)
            slots.append([part.block * math.prod(counts[axis + 1 :]) for part in parts])
            ends.append([slice(min(step, length - part.block * step)) for part in parts])
        boxes = [[part.outer for part in parts] for parts in spans]
        whole = [
            [part.size == end.stop for part, end in zip(parts, along, strict=True)]
            for parts, along in zip(spans, ends, strict=True)
        ]
        columns = (itertools.product(*column) for column in (slots, spans, boxes, whole, ends))
        return {
            sum(slot): Edit(where, block[box], all(flags), inside)
            for slot, where, box, flags, inside in zip(*columns, strict=True)
        }
