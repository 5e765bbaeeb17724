"""The collective write: units are encoded and written side by side, on all ranks and threads."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from slabio.engine.feeds import Batch
from slabio.engine.files import Buffer
from slabio.engine.output import Outputs
from slabio.engine.sink import Allocator, DirectSink, PackedSink, Sink
from slabio.engine.threads import Scratch, batch_size, batched, run
from slabio.geometry.grid import Cell, cell_of
from slabio.geometry.index import Array
from slabio.parallel.comm import Steps

_JOINED_WRITE = 2**19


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

    def write(self, batch: Batch) -> None:
        """Collective: write one round's units."""
        sink = self.sink
        if isinstance(sink, PackedSink) and sink.ordered and self.steps.size == 1:
            self.steps.agree(lambda: self._write_as_encoded(sink, batch))
        elif isinstance(sink, PackedSink):
            self._write_packed(sink, batch)
        elif isinstance(sink, DirectSink):
            self.steps.agree(lambda: self._write_direct(sink, batch))
        else:
            self.steps.agree(lambda: self._put(batch))

    def _each(self, batch: Batch, work: Callable[[int, Array, Scratch], None]) -> None:
        def serve(numbers: list[int], scratch: Scratch) -> None:
            for number in numbers:
                work(number, self.convert(batch[number][1]), scratch)

        if batch:
            nbytes = sum(block.nbytes for _, block in batch)
            size = 1 if self.sink.workers else batch_size(len(batch), nbytes // len(batch), 2**18)
            run(serve, batched(range(len(batch)), size), nbytes=nbytes, workers=self.sink.workers)

    def _write_direct(self, sink: DirectSink, batch: Batch) -> None:
        self._each(
            batch, lambda n, block, scratch: sink.write(batch[n][0], block, self.files, scratch)
        )

    def _put(self, batch: Batch) -> None:
        for unit, block in batch:
            assert self.allocator is not None
            self.allocator.put(self.name, unit, self.convert(block))

    def _write_as_encoded(self, sink: PackedSink, batch: Batch) -> None:
        """With no rank to wait for, a unit is written as soon as those before it have a size."""
        ready: dict[int, Buffer] = {}
        turn, placed = threading.Lock(), 0

        def encode(number: int, block: Array, scratch: Scratch) -> None:
            nonlocal placed
            assert self.allocator is not None
            encoded = sink.encode(batch[number][0], block, self.files, scratch)
            with turn:
                ready[number], first = encoded, placed
                while placed in ready:
                    placed += 1
                due = [ready.pop(n) for n in range(first, placed)]
                cells = [cell_of(unit) for unit, _ in batch[first:placed]]
                offsets = self.allocator.reserve(self.name, cells, list(map(len, due)))
            for offset, data in _joined(offsets, due):
                self.files.get(sink.output).write(data, offset)

        self._each(batch, encode)

    def _write_packed(self, sink: PackedSink, batch: Batch) -> None:
        encoded: list[Buffer] = [b""] * len(batch)

        def encode(number: int, block: Array, scratch: Scratch) -> None:
            encoded[number] = sink.encode(batch[number][0], block, self.files, scratch)

        def request() -> tuple[list[Cell], list[int]]:
            self._each(batch, encode)
            return [cell_of(unit) for unit, _ in batch], [len(data) for data in encoded]

        def reserve(requests: list[tuple[list[Cell], list[int]]]) -> list[Sequence[int]]:
            assert self.allocator is not None
            return [self.allocator.reserve(self.name, *request) for request in requests]

        def write() -> None:
            for offset, data in _joined(offsets, encoded):
                self.files.get(sink.output).write(data, offset)

        offsets = self.steps.ask_root(request, reserve)
        self.steps.agree(write)


def _joined(offsets: Sequence[int], encoded: Sequence[Buffer]) -> Iterator[tuple[int, Buffer]]:
    """Small units that follow one another in the file, as one write."""
    cuts, end, size = [], -1, 0
    for number, (offset, data) in enumerate(zip(offsets, encoded, strict=True)):
        if offset != end or size + len(data) > _JOINED_WRITE:
            cuts.append(number)
            size = 0
        end, size = offset + len(data), size + len(data)
    for start, stop in itertools.pairwise([*cuts, len(encoded)]):
        parts = encoded[start:stop]
        yield offsets[start], parts[0] if len(parts) == 1 else b"".join(parts)  # type: ignore[arg-type]
