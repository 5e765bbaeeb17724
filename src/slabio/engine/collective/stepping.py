"""Writing the steps of many variables by a plan that is made once.

All variables share a step's messages: one carries the cells of units that straddle slabs, three ask
rank 0 for places in the file, and one agrees on the outcome. A step that would take more memory
than a round allows is written in several rounds.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Protocol, TypeAlias

import numpy as np

from slabio.engine.collective.lanes import Lane, Track, plan_lanes, shape_of
from slabio.engine.collective.routing import ROUND_BYTES
from slabio.engine.collective.writing import write_runs
from slabio.engine.sink import Allocator, Batch, DirectSink, PackedSink, Sink
from slabio.engine.storage.files import Buffer
from slabio.engine.storage.output import Outputs
from slabio.engine.threads import run
from slabio.geometry.index import Array, Box, Shape
from slabio.parallel.comm import Runs, Steps
from slabio.parallel.cores import threads
from slabio.parallel.scratch import Scratch

Blocks: TypeAlias = Mapping[str, Array]
"""This rank's slab of the next steps of each track, by name, in the type that its sink takes."""
_Task: TypeAlias = Callable[[Scratch], object]
_NO_BYTES = np.empty(0, np.uint8)


class Extender(Allocator, Protocol):
    def extend(self, name: str, shape: Shape) -> None: ...


class _Messages:
    """The buffers through which the cells of some lanes travel, for writes of `count` steps."""

    def __init__(self, lanes: Sequence[Lane], count: int, steps: Steps, scratch: Scratch) -> None:
        self.lanes, self._rank = lanes, steps.rank
        self.are_needed = bool(count) and any(lane.is_exchanged for lane in lanes)
        outgoing = [(rank, lane.track, box) for lane in lanes for rank, box in lane.sent]
        incoming = [
            (patch.rank, lane.track, patch.in_slab)
            for lane in lanes
            for unit in lane.units
            for patch in unit.patches
            if patch.rank != steps.rank
        ]
        self.sent, places = _laid_out(outgoing, count, steps.size, partial(scratch.bytes, "sent"))
        self._packing = [(t.name, box, p) for (_, t, box), p in zip(outgoing, places, strict=True)]
        self.received, self._arrivals = _laid_out(
            incoming, count, steps.size, partial(scratch.bytes, "received")
        )
        straddlers = [
            (0, lane.track, tuple(slice(0, span.size) for span in unit.where))
            for lane in lanes
            for unit in lane.units
            if len(unit.patches) > 1
        ]
        _, self._joined = _laid_out(straddlers, count, 1, partial(scratch.bytes, "joined"))

    def pack(self, blocks: Blocks) -> None:
        for name, box, place in self._packing:
            place[...] = blocks[name][box]

    def unpack(self, blocks: Blocks) -> Iterator[list[Array]]:
        """For each lane, the values of its units."""
        arrivals, joined = iter(self._arrivals), iter(self._joined)
        for lane in self.lanes:
            slab, found = blocks[lane.track.name], []
            for _, patches in lane.units:
                parts = [
                    slab[p.in_slab] if p.rank == self._rank else next(arrivals) for p in patches
                ]
                found.append(parts[0] if len(parts) == 1 else next(joined))
                for patch, part in zip(patches, parts, strict=True) if len(parts) > 1 else ():
                    found[-1][patch.in_unit] = part
            yield found


def _laid_out(
    boxes: Sequence[tuple[int, Track, Box]],
    count: int,
    ranks: int,
    allocate: Callable[[int], Array],
) -> tuple[Runs, list[Array]]:
    """A buffer with a run for each rank, and in it an array for each box of a track's steps."""
    sizes, offsets = np.zeros(ranks, np.int64), []
    shapes = [shape_of(track, box, count) for _, track, box in boxes]
    for (rank, track, _), shape in zip(boxes, shapes, strict=True):
        offsets.append(int(sizes[rank]))
        sizes[rank] += -(-math.prod(shape) * track.dtype.itemsize // 16) * 16
    runs = Runs.in_turn(allocate(int(sizes.sum())) if boxes else _NO_BYTES, sizes)
    return runs, [
        np.ndarray(shape, track.dtype, runs.buffer, int(runs.starts[rank]) + offset)
        for (rank, track, _), shape, offset in zip(boxes, shapes, offsets, strict=True)
    ]


def _largest_slab_bytes(track: Track) -> int:
    shape = track.partition.grid.largest_block if track.partition else track.sink.grid.shape
    return math.prod(track.along(shape, 1)) * track.dtype.itemsize


class Stepper:
    """Appends steps to `tracks`, all of which get the same number in each write."""

    def __init__(self, steps: Steps, tracks: Sequence[Track], count: int) -> None:
        """Collective. `count` is the number of steps that a write is expected to bring."""
        self.steps, self.tracks = steps, tracks
        self._lanes = plan_lanes(steps, tracks, count)
        self._numbers = {track: number for number, track in enumerate(tracks)}
        busiest = max(lane.step_bytes for lane in self._lanes)
        self.most_at_once = max(count, ROUND_BYTES // max(busiest, 1))
        """The largest number of steps that one write may bring."""
        self.step_bytes = sum(math.prod(t.shape_with(1)) * t.dtype.itemsize for t in tracks)
        """The size of one step of all tracks, on all ranks together."""
        self.slab_bytes = sum(map(_largest_slab_bytes, tracks))
        """The same on one rank, at most."""
        self._scratch = Scratch()
        self._rounds: tuple[int, list[_Messages]] = (-1, [])
        self._extended: dict[Track, int] = {}

    @property
    def kept_bytes(self) -> int:
        """The size of this rank's steps that wait for the rest of their chunks."""
        return sum(lane.kept_bytes for lane in self._lanes)

    def continue_in(self, sinks: Mapping[str, Sink]) -> bool:
        """Take the sinks of a new transaction. False if their units are not those of the plan."""
        for track in self.tracks:
            before, track.sink = track.sink, sinks[track.name]
            track.align_units()
            grids = before.grid, track.sink.grid
            if type(before) is not type(track.sink) or len({g.largest_block for g in grids}) > 1:
                return False
        return True

    def pack(self, blocks: Blocks, count: int) -> None:
        """Prepare the first message of a write. It must be the work of the step just before."""
        if self._rounds[0] != count:
            self._rounds = (
                count,
                [
                    _Messages(lanes, count, self.steps, self._scratch)
                    for lanes in self._grouped(count)
                ],
            )
        self._rounds[1][0].pack(blocks)

    def write(
        self,
        blocks: Blocks,
        files: Outputs,
        root: Extender | None,
        *,
        drain: bool,
        wish: Callable[[], bool] = bool,
    ) -> bool:
        """Write what `pack` was given. Collective; `root` is on rank 0 only.

        With `drain`, no step is kept back. True if `wish` is true afterwards on any rank.
        """
        count, rounds = self._rounds
        for number, messages in enumerate(rounds, 1):
            if messages.are_needed:
                self.steps.swap(messages.sent, messages.received)

            def finish(number: int = number) -> bool:
                if number < len(rounds):
                    rounds[number].pack(blocks)
                    return False
                for track in self.tracks:
                    track.length += count
                return wish()

            units = partial(messages.unpack, blocks)
            is_wished = self._round(messages.lanes, units, count, files, root, drain, finish)
        return is_wished

    def drain(self, files: Outputs, root: Extender | None) -> None:
        """Write the steps that are kept back. Collective."""
        nothing = partial(itertools.repeat, [], len(self._lanes))
        self._round(self._lanes, nothing, 0, files, root, True, bool)

    def extend_all(self, root: Extender) -> None:
        """Give every variable the length of its track, before a commit."""
        for track in self.tracks:
            self._extend(root, track, 0)

    def _extend(self, root: Extender, track: Track, count: int) -> None:
        if self._extended.get(track) != (length := track.length + count):
            root.extend(track.name, track.shape_with(length))
            self._extended[track] = length

    def _grouped(self, count: int) -> Iterator[list[Lane]]:
        lanes: list[Lane] = []
        nbytes = 0
        for lane in self._lanes:
            if lanes and nbytes + lane.step_bytes * count > ROUND_BYTES:
                yield lanes
                lanes, nbytes = [], 0
            lanes.append(lane)
            nbytes += lane.step_bytes * count
        yield lanes

    def _round(
        self,
        lanes: Sequence[Lane],
        units: Callable[[], Iterator[list[Array]]],
        count: int,
        files: Outputs,
        root: Extender | None,
        drain: bool,
        finish: Callable[[], bool],
    ) -> bool:
        work = _Work(files)

        def encode() -> list[int]:
            for lane, blocks in zip(lanes, units(), strict=True):
                if not (batch := lane.batch(blocks, count, drain=drain)):
                    continue
                if isinstance(lane.track.sink, DirectSink | PackedSink):
                    work.add(self._numbers[lane.track], lane.track.sink, batch)
                    continue
                assert root is not None
                self._extend(root, lane.track, count)
                for unit, block in batch:
                    root.put(lane.track.name, unit, block)
            return work.encode()

        def reserve(questions: list[list[int]]) -> list[list[int]]:
            assert root is not None
            return [self._reserve(root, question, count) for question in questions]

        def write() -> bool:
            work.write(encode() if offsets is None else offsets)
            return finish()

        has_places = not any(isinstance(lane.track.sink, PackedSink) for lane in lanes)
        offsets = None if has_places else self.steps.ask_root_numbers(encode, reserve)
        return bool(self.steps.most(write))

    def _reserve(self, root: Extender, question: list[int], count: int) -> list[int]:
        """The offsets of the units that `_Work.encode` has listed on one rank."""
        offsets: list[int] = []
        at = 0
        while at < len(question):
            track, units = self.tracks[question[at]], question[at + 1]
            ndim, sizes = len(track.sink.grid.shape), question[at + 2 : at + 2 + units]
            first, at = at + 2 + units, at + 2 + units * (1 + ndim)
            blocks = [tuple(question[n : n + ndim]) for n in range(first, at, ndim)]
            self._extend(root, track, count)
            offsets += root.reserve(track.name, blocks, sizes)
        return offsets


class _Work:
    """One rank's units of a round, of all variables, on their way through its threads."""

    def __init__(self, files: Outputs) -> None:
        self._files = files
        self._direct: list[tuple[DirectSink, Batch]] = []
        self._packed: list[tuple[int, PackedSink, Batch, list[Buffer | None]]] = []

    def add(self, track: int, sink: DirectSink | PackedSink, batch: Batch) -> None:
        if isinstance(sink, DirectSink):
            self._direct.append((sink, batch))
        else:
            self._packed.append((track, sink, batch, [sink.as_stored(block) for _, block in batch]))

    def encode(self) -> list[int]:
        """Write the units that have their place, and encode those whose size is not yet known.

        The result lists, track by track: its number, how many units need a place, their sizes,
        and their positions in the grid.
        """
        tasks = _Tasks()
        for sink, batch in self._direct:
            is_ready = sink.takes_as_it_is(*batch[0])
            for part in [slice(None)] if is_ready else tasks.cut(sink, batch):
                tasks.add(partial(sink.write, batch[part], self._files))
        for _, packed, batch, encoded in self._packed:
            for part in tasks.cut(packed, batch) if packed.unit_bytes is None else ():
                tasks.add(partial(self._encode, packed, batch, encoded, part))
        tasks.run()
        question: list[int] = []
        for track, packed, batch, encoded in self._packed:
            question += track, len(batch)
            question += [
                (packed.unit_bytes or 0) if data is None else len(data) for data in encoded
            ]
            question += [span.block for unit, _ in batch for span in unit]
        return question

    def _encode(
        self,
        sink: PackedSink,
        batch: Batch,
        encoded: list[Buffer | None],
        part: slice,
        scratch: Scratch,
    ) -> None:
        encoded[part] = sink.encode(batch[part], self._files, scratch)

    def write(self, offsets: Sequence[int]) -> None:
        """Write the units that `encode` has listed, at these offsets."""
        tasks, remaining = _Tasks(), iter(offsets)
        ready: dict[str, list[tuple[int, Buffer]]] = defaultdict(list)
        outputs = {}
        for _, sink, batch, encoded in self._packed:
            outputs[sink.output.path] = sink.output
            late, places = [], []
            for item, data, offset in zip(batch, encoded, remaining, strict=False):
                if data is None:
                    late.append(item)
                    places.append(offset)
                else:
                    ready[sink.output.path].append((offset, data))
            for part in tasks.cut(sink, late) if late else ():
                tasks.add(partial(self._write_late, sink, late[part], places[part]))
        for path, extents in ready.items():
            write_runs(self._files.get(outputs[path]), *zip(*extents, strict=True))
        tasks.run()

    def _write_late(
        self, sink: PackedSink, batch: Batch, offsets: Sequence[int], scratch: Scratch
    ) -> None:
        """Units whose size was known are put together only now, in the cache of this core."""
        encoded = sink.encode_in_scratch(batch, self._files, scratch)
        write_runs(self._files.get(sink.output), offsets, encoded)


class _Tasks:
    def __init__(self) -> None:
        self._tasks: list[_Task] = []
        self._nbytes = self._workers = 0

    def cut(self, sink: Sink, batch: Batch) -> list[slice]:
        """Parts of a batch that each make a task. Only such work is worth further threads."""
        nbytes = sum(block.nbytes for _, block in batch)
        self._nbytes += nbytes
        self._workers = max(self._workers, sink.workers or 0)
        size = 1 if sink.workers else sink.task_bytes * len(batch) // max(nbytes, 1)
        size = max(min(size, -(-len(batch) // threads())), 1)
        return [slice(first, first + size) for first in range(0, len(batch), size)]

    def add(self, task: _Task) -> None:
        self._tasks.append(task)

    def run(self) -> None:
        if self._tasks:
            workers = self._workers or None
            run(
                lambda task, scratch: task(scratch),
                self._tasks,
                nbytes=self._nbytes,
                workers=workers,
            )
