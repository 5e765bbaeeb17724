"""The sink of a chunked HDF5 dataset whose filters the engine can encode."""

from __future__ import annotations

from dataclasses import dataclass

from slabio.engine.chunked.chunks import ChunkCodec, covers
from slabio.engine.sink import Batch, PackedSink
from slabio.engine.storage.files import Buffer
from slabio.engine.storage.output import Output, Outputs
from slabio.file_formats.hdf5.storage import ChunkIndex
from slabio.geometry.grid import Grid, block_of
from slabio.parallel.scratch import Scratch


@dataclass(eq=False)
class ChunkSink(PackedSink):
    grid: Grid
    output: Output
    name: str
    codec: ChunkCodec
    old: ChunkIndex | None
    """The chunks that keep some of their cells."""

    task_bytes = 2**20  # Each task ends with a turn at HDF5's index.

    def encode(self, batch: Batch, files: Outputs, scratch: Scratch) -> list[Buffer]:
        cells, old = [block_of(unit) for unit, _ in batch], None
        if self.old is not None:
            kept = [block_of(unit) for unit, _ in batch if not covers(self.grid, unit)]
            found = self.old.fetch(files.get(self.output).read_into, kept, scratch) if kept else []
            old = list(map(dict(zip(kept, found, strict=True)).get, cells))
        chunks = self.codec.assemble(
            batch, scratch, old, lambda n: f"{self.output.target}: chunk {cells[n]} of {self.name}"
        )
        # An unfiltered chunk may be the caller's own memory, which needs no copy.
        is_filtered = bool(self.codec.filters)
        return [
            data.tobytes() if is_filtered or scratch.holds(data) else data
            for data in self.codec.encode(chunks, scratch)
        ]
