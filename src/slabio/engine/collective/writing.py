"""The collective write: units are encoded and written side by side, on all ranks and threads."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from slabio.engine.collective.fetching import Patchwork, joined
from slabio.engine.collective.routing import Round
from slabio.engine.sink import Allocator, Batch, DirectSink, PackedSink, Sink
from slabio.engine.storage.files import Buffer
from slabio.engine.storage.output import OutputFile, Outputs
from slabio.engine.threads import batch_size, run
from slabio.geometry.grid import BlockIndex, block_of
from slabio.geometry.index import Array
from slabio.parallel.comm import Steps
from slabio.parallel.scratch import Scratch


@dataclass(frozen=True)
class Writing:
    """One variable on its way into a file."""

    steps: Steps
    name: str
    sink: Sink
    files: Outputs
    allocator: Allocator | None
    """On rank 0 only."""
    convert: Callable[[Array], Array]
    """From the data's values to the stored ones."""
    itemsize: int
    """Of the wider of those."""

    def write(self, batch: Round) -> None:
        """Collective: write one round's units."""
        sink = self.sink
        if isinstance(sink, PackedSink) and self.steps.size == 1:
            self.steps.agree(lambda: self._write_as_encoded(sink, batch))
        elif isinstance(sink, PackedSink):
            self._write_packed(sink, batch)
        elif isinstance(sink, DirectSink):
            self.steps.agree(lambda: self._write_direct(sink, batch))
        else:
            self.steps.agree(lambda: self._put(batch))

    def _each(
        self, batch: Round, work: Callable[[int, Batch, Scratch], None], size: int | None = None
    ) -> None:
        """Share out tasks of `size` units. `work` is told where in the batch each starts."""

        def serve(first: int, scratch: Scratch) -> None:
            work(first, self._stored(batch[first : first + step], scratch), scratch)

        if batch:
            sink, nbytes = self.sink, sum(block.nbytes for _, block in batch)
            unit_bytes = math.prod(sink.grid.largest_block) * self.itemsize
            step = 1 if sink.workers else batch_size(len(batch), unit_bytes, sink.task_bytes)
            step = size or step
            run(serve, range(0, len(batch), step), nbytes=nbytes, workers=sink.workers)

    def _stored(self, task: Round, scratch: Scratch) -> Batch:
        blocks = joined([block for _, block in task], scratch)
        return [(unit, self.convert(block)) for (unit, _), block in zip(task, blocks, strict=True)]

    def _write_direct(self, sink: DirectSink, batch: Round) -> None:
        is_ready = any(
            not isinstance(block, Patchwork)
            and sink.takes_as_it_is(unit, block)
            and self.convert(block) is block
            for unit, block in batch[:1]
        )
        size = len(batch) if is_ready else None
        self._each(batch, lambda _, task, scratch: sink.write(task, self.files, scratch), size)

    def _put(self, batch: Round) -> None:
        scratch = Scratch()
        for item in batch:
            assert self.allocator is not None
            self.allocator.put(self.name, *self._stored([item], scratch)[0])

    def _write_as_encoded(self, sink: PackedSink, batch: Round) -> None:
        """With no rank to wait for, a unit is written as soon as those before it have a size."""
        ready: dict[int, list[Buffer]] = {}
        turn, placed = threading.Lock(), 0

        def encode(number: int, task: Batch, scratch: Scratch) -> None:
            nonlocal placed
            assert self.allocator is not None
            encoded, due = sink.encode(task, self.files, scratch), []
            with turn:
                ready[number], first = encoded, placed
                while placed in ready:
                    due += ready.pop(placed)
                    placed = first + len(due)
                cells = [block_of(unit) for unit, _ in batch[first:placed]]
                offsets = self.allocator.reserve(self.name, cells, list(map(len, due)))
            self._write_at(sink, offsets, due)

        self._each(batch, encode)

    def _write_packed(self, sink: PackedSink, batch: Round) -> None:
        encoded: list[Buffer] = [b""] * len(batch)

        def encode(first: int, task: Batch, scratch: Scratch) -> None:
            encoded[first : first + len(task)] = sink.encode(task, self.files, scratch)

        def request() -> tuple[list[BlockIndex], list[int]]:
            self._each(batch, encode)
            return [block_of(unit) for unit, _ in batch], [len(data) for data in encoded]

        def reserve(requests: list[tuple[list[BlockIndex], list[int]]]) -> list[Sequence[int]]:
            assert self.allocator is not None
            return [self.allocator.reserve(self.name, *request) for request in requests]

        offsets = self.steps.ask_root(request, reserve)
        self.steps.agree(lambda: self._write_at(sink, offsets, encoded))

    def _write_at(self, sink: PackedSink, offsets: Sequence[int], encoded: list[Buffer]) -> None:
        if encoded:
            write_runs(self.files.get(sink.output), offsets, encoded)


def write_runs(file: OutputFile, offsets: Sequence[int], encoded: Sequence[Buffer]) -> None:
    """Write encoded units. Those that follow one another in the file make one write."""
    start = 0
    for stop, (offset, data) in enumerate(zip(offsets, encoded, strict=True), 1):
        if stop == len(encoded) or offsets[stop] != offset + len(data):
            file.write_parts(encoded[start:stop], offsets[start])
            start = stop
