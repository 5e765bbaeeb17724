"""The sink of a chunked HDF5 dataset whose filters the engine can encode."""

from __future__ import annotations

from dataclasses import dataclass

from slabio.engine.chunked.chunks import ChunkCodec, covers
from slabio.engine.sink import Batch, PackedSink
from slabio.engine.storage.files import Buffer, bytes_of
from slabio.engine.storage.output import Output, Outputs
from slabio.file_formats.hdf5.storage import ChunkIndex
from slabio.geometry.grid import Grid, block_of
from slabio.geometry.index import Array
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

    def __post_init__(self) -> None:
        self.unit_bytes = None if self.codec.filters else self.codec.nbytes

    def as_stored(self, block: Array) -> Buffer | None:
        codec = self.codec
        is_chunk = block.shape == codec.shape and block.dtype == codec.dtype
        return (
            bytes_of(block) if self.unit_bytes and is_chunk and block.flags.c_contiguous else None
        )

    def encode(self, batch: Batch, files: Outputs, scratch: Scratch) -> list[Buffer]:
        # An unfiltered chunk may be the caller's own memory, which needs no copy.
        return [
            data.tobytes() if self.codec.filters or scratch.holds(data) else data
            for data in self.encode_in_scratch(batch, files, scratch)
        ]

    def encode_in_scratch(self, batch: Batch, files: Outputs, scratch: Scratch) -> list[Array]:
        cells, old = [block_of(unit) for unit, _ in batch], None
        if self.old is not None:
            kept = [block_of(unit) for unit, _ in batch if not covers(self.grid, unit)]
            found = self.old.fetch(files.get(self.output).read_into, kept, scratch) if kept else []
            old = list(map(dict(zip(kept, found, strict=True)).get, cells))
        chunks = self.codec.assemble(
            batch, scratch, old, lambda n: f"{self.output.target}: chunk {cells[n]} of {self.name}"
        )
        return self.codec.encode(chunks, scratch)
