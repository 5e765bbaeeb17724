"""The collective write: it runs a schedule, once for a save or again for each step of a run.

In a round, each rank fetches the cells of its units, and its threads convert, encode and write
them. However many variables there are, one message carries the cells of the units that straddle
slabs, three ask rank 0 for places in the file, and one agrees on the outcome.
"""

from __future__ import annotations

import itertools
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, TypeAlias, cast

import numpy as np

from slabio.engine.collective.rechunking import prepare_sources, read_from_copies
from slabio.engine.collective.records import as_records
from slabio.engine.collective.schedule import Blocks, Lane, Round, Track, lane_of_tile, schedule
from slabio.engine.collective.values import Pending, RoundValues, Values, assembled
from slabio.engine.graphs import Computed, TileWork, computed_tiles
from slabio.engine.sink import Allocator, Batch, DirectSink, LibrarySink, PackedSink
from slabio.engine.storage.files import Buffer
from slabio.engine.storage.output import Output, Outputs
from slabio.engine.stored import Encoded
from slabio.engine.threads import batch_size, batched, borrowed_scratch, run, unthreaded
from slabio.geometry.grid import BlockIndex, Overlap, block_of, outer_of
from slabio.geometry.index import Array, view
from slabio.parallel.comm import Team
from slabio.parallel.scratch import Arena, Scratch
from slabio.structs import dataclass, replace

Progress: TypeAlias = Callable[[int, int], object]
_Request: TypeAlias = tuple[int, list[BlockIndex], list[int]]
"""Units that need a place in the file: the number of their track, their positions and sizes."""
_Place: TypeAlias = Callable[[list[_Request]], list[int]]
"""Finds the offsets of those units, on rank 0."""


def write(
    team: Team,
    tracks: Sequence[Track],
    blocks: Blocks,
    files: Outputs,
    root: Allocator | None,
    nbytes: int,
    scratch_file: Callable[[], Output] | None = None,
    progress: Progress | None = None,
) -> None:
    """Write `tracks`, with at most about `nbytes` of values in memory at a time. Collective.

    `root` and `scratch_file` are used on rank 0 only. `progress` gets the bytes written by all
    ranks, and the total.
    """
    done = 0

    def join_records() -> bool:
        nonlocal tracks, blocks
        tracks, blocks = as_records(tracks, blocks)
        return progress is not None

    def report(lanes: Sequence[Lane]) -> None:
        nonlocal done
        if is_watched:
            done += sum(team.from_all(lambda: sum(map(_stored_bytes, lanes))))
            team.agree(lambda: progress and progress(done, total))

    def write_scheduled(some: Sequence[Track]) -> None:
        if some:
            executor = Executor(team, some)
            for current in schedule(team, some, nbytes):
                executor.run(_batches(executor.fetch(current, blocks, 1)), files, root)
                report(current.lanes)

    is_watched = team.most(join_records)
    total = sum(track.cells * track.stored_itemsize for track in tracks) if is_watched else 0
    report([])
    copies = prepare_sources(team, tracks, nbytes, scratch_file)
    computed = [copies.get(t, t) for t in tracks if isinstance(t.source, Computed) and t.cells]
    if computed:
        _write_computed(team, computed, files, root, report)
    if copies:
        write_scheduled([track for track in copies.values() if track not in computed])
        read_from_copies(team, copies, files)
    write_scheduled([track for track in tracks if not isinstance(track.source, Computed)])


def _batches(cells: RoundValues) -> Iterator[tuple[Track, Pending]]:
    for lane, values in cells:
        yield lane.track, [*zip(lane.units, values, strict=True)]


def _write_computed(
    team: Team,
    tracks: Sequence[Track],
    files: Outputs,
    root: Allocator | None,
    report: Callable[[Sequence[Lane]], None],
) -> None:
    """Write tracks that dask computes. A round takes whichever tile is ready next on each rank."""
    executor, works, turns = Executor(team, tracks), [], itertools.count()
    for track in tracks:
        assert isinstance(track.source, Computed) and track.tiles is not None
        numbers, writers = range(math.prod(track.tiles.counts)), track.writers(team.size)
        own = [number for number in numbers if next(turns) % writers == team.rank]
        task = partial(_encode_tile, replace(track, source=None))
        works.append(TileWork(track.source, track.tiles, own, task))
    left, lanes = sum(len(work.numbers) for work in works), list[Lane]()

    def next_tile() -> Iterator[tuple[Track, Pending]]:
        nonlocal left
        lanes.clear()
        for number, (units, values) in itertools.islice(results, 1 if left else 0):
            left -= 1
            lanes.append(Lane(tracks[number], (), units, []))
            yield tracks[number], [*zip(units, values, strict=True)]

    with closing(computed_tiles(works)) as results:
        while executor.run(next_tile(), files, root, lambda: left > 0):
            report(lanes)
        report(lanes)


def _encode_tile(track: Track, number: int, tile: Array) -> tuple[list[Overlap], Values]:
    """Return the units of a tile with their values, encoded if the sink allows it. A dask task."""
    assert track.tiles is not None
    lane = lane_of_tile(track, track.tiles, number, 0)
    blocks, encoded = [view(tile, outer_of(unit)) for unit in lane.units], list[Encoded]()
    size = max(track.sink.task_bytes // track.unit_bytes, 1)
    if not track.sink.encodes_apart(lane.units):
        return lane.units, blocks
    with unthreaded(), borrowed_scratch() as scratch:
        for some in batched(zip(lane.units, blocks, strict=True), size):
            encoded += track.sink.encoded(_Task(0, track, some).stored(scratch), scratch)
    return lane.units, encoded


def _stored_bytes(lane: Lane) -> int:
    cells = sum(math.prod(span.size for span in unit) for unit in lane.units)
    return (lane.track.cells if lane.track.is_whole else cells) * lane.track.stored_itemsize


class Executor:
    """Runs the rounds of a schedule. Its buffers serve one round after the other."""

    def __init__(self, team: Team, tracks: Sequence[Track]) -> None:
        self._team, self._tracks, self._scratch = team, tracks, Scratch()
        self._arena = Arena()
        self._numbers = {track: number for number, track in enumerate(tracks)}
        self._needs_places = any(isinstance(track.sink, PackedSink) for track in tracks)

    def pack(self, current: Round, blocks: Blocks, count: int) -> RoundValues:
        return RoundValues(self._team, current, blocks, count, self._scratch, self._arena)

    def fetch(self, current: Round, blocks: Blocks, count: int) -> RoundValues:
        """Return the values of a round's lanes, those from other ranks included. Collective."""
        if not current.moved_bytes:
            return self.pack(current, blocks, count)
        cells = self._team.agree(partial(self.pack, current, blocks, count))
        cells.exchange()
        return cells

    def run(
        self,
        batches: Iterable[tuple[Track, Pending]],
        files: Outputs,
        root: Allocator | None,
        finish: Callable[[], bool] = bool,
    ) -> bool:
        """Write a round. Collective. True if `finish`, which comes last, is true on any rank.

        `batches` is iterated within a collective, so it may fail on any rank.
        """

        def place(requests: list[_Request]) -> list[int]:
            assert root is not None
            offsets = list[int]()
            for number, units, sizes in requests:
                (track := self._tracks[number]).extend(root)
                offsets += root.reserve(track.name, units, sizes)
            return offsets

        work = _Work(files, place if self._team.size == 1 else None)

        def encode() -> tuple[list[_Request], int]:
            for track, units in batches:
                if track.is_whole:
                    values: Any = units[0][1]
                    track.sink.write_whole((track.convert or np.asarray)(values), files)
                elif not isinstance(track.sink, LibrarySink):
                    work.add(self._numbers[track], track, units)
                elif units:
                    assert root is not None
                    track.extend(root)
                    for unit in units:
                        root.put(track.name, *_Task(0, track, [unit]).stored(Scratch())[0])
            requests = work.encode()
            return requests, sum(len(sizes) for _, _, sizes in requests)

        def write() -> bool:
            if not self._needs_places:
                encode()
            work.write(offsets)
            return finish()

        offsets = self._team.ask_root_numbers(encode, place) if self._needs_places else []
        outcome = bool(self._team.most(write))
        files.deliver()
        return outcome


@dataclass(eq=False)
class _Task:
    """Some units of one track, which one thread takes through all stages."""

    number: int
    """The track's number."""
    track: Track
    units: Pending
    encoded: Sequence[Buffer] | None = None
    offsets: Sequence[int] = ()

    @property
    def sink(self) -> PackedSink:
        return cast(PackedSink, self.track.sink)

    def request(self) -> _Request:
        units = [block_of(unit) for unit, _ in self.units]
        if self.encoded is None:
            return self.number, units, [self.sink.unit_bytes or 0] * len(units)
        return self.number, units, [*map(len, self.encoded)]

    def stored(self, scratch: Scratch) -> Batch:
        """Return the units with their values assembled and converted."""
        blocks = assembled([block for _, block in self.units], scratch)
        if (convert := self.track.convert) is not None:
            blocks = [convert(block) for block in blocks]
        return [(unit, block) for (unit, _), block in zip(self.units, blocks, strict=True)]

    def as_stored(self) -> list[Buffer] | None:
        """Return the caller's own memory, if it is the encoded form of every unit."""
        found, as_stored = [], self.sink.as_stored
        for _, block in self.units:
            if self.track.convert or type(block) is not np.ndarray:
                return None
            if (data := as_stored(block)) is None:
                return None
            found.append(data)
        return found


class _Work:
    """One rank's units of a round, of all variables, on their way through its threads.

    A lone process passes `place`, and then writes a unit as soon as those before it have a size.
    """

    def __init__(self, files: Outputs, place: _Place | None) -> None:
        self._files, self._place = files, place
        self._batches: list[_Task] = []
        self._copied: list[_Task] = []
        """The tasks whose units came in their stored form."""
        self._unplaced: list[_Task] = []
        """The tasks whose units still need a place in the file, in the order of their places."""
        self._turn, self._placed = threading.Lock(), 0

    def add(self, number: int, track: Track, units: Pending) -> None:
        ready = [(unit, block) for unit, block in units if isinstance(block, Encoded)]
        if len(ready) < len(units):
            rest = [pair for pair in units if not isinstance(pair[1], Encoded)] if ready else units
            self._batches.append(_Task(number, track, rest))
        if not ready:
            return
        if isinstance(sink := track.sink, DirectSink):
            size = 1 if sink.workers else batch_size(len(ready), track.unit_bytes)
            self._copied += [_Task(number, track, some) for some in batched(ready, size)]
        elif stored := [(unit, block) for unit, block in ready if block.data is not None]:
            encoded: list[Any] = [block.data for _, block in stored]
            self._copied.append(_Task(number, track, stored, encoded))

    def encode(self) -> list[_Request]:
        """Write the units that have their place, and encode those whose size is not yet known."""
        count = sum(len(batch.units) for batch in self._batches)
        shared, sized, sizes = list[_Task](), list[_Task](), dict[tuple[int, int], int]()
        for batch in self._batches:
            sink, (unit, block) = batch.track.sink, batch.units[0]
            is_plain = batch.track.convert is None
            if is_plain and isinstance(block, np.ndarray) and sink.takes_as_it_is(unit, block):
                self._start(batch, Scratch())  # Threads would only queue for the file.
                continue
            if (kind := (batch.track.unit_bytes, sink.task_bytes)) not in sizes:
                sizes[kind] = batch_size(count, *kind)
            size = 1 if sink.workers else sizes[kind]
            tasks = sized if isinstance(sink, PackedSink) and sink.unit_bytes else shared
            for first in range(0, len(batch.units), size):
                tasks.append(_Task(batch.number, batch.track, batch.units[first : first + size]))
        self._unplaced = [task for task in shared if task.track.is_encoded_first]
        _share_out(self._start, shared + [task for task in self._copied if not task.encoded])
        self._unplaced = self._unplaced[self._placed :] + sized
        self._unplaced += [task for task in self._copied if task.encoded]
        return [task.request() for task in self._unplaced]

    def write(self, offsets: Sequence[int]) -> None:
        """Write the units that `encode` has listed, at these offsets."""
        at = 0
        for task in self._unplaced:
            task.offsets = offsets[at : (at := at + len(task.units))]
            task.encoded = task.encoded or task.as_stored()
        self._write_encoded([task for task in self._unplaced if task.encoded])
        _share_out(self._finish, [task for task in self._unplaced if not task.encoded])

    def _start(self, task: _Task, scratch: Scratch) -> None:
        if isinstance(sink := task.track.sink, DirectSink):
            if ready := [(unit, b) for unit, b in task.units if isinstance(b, Encoded)]:
                return sink.write_encoded(ready, self._files)
            return sink.write(task.stored(scratch), self._files, scratch)
        encoded, due = task.sink.encode(task.stored(scratch), self._files, scratch), []
        with self._turn:
            task.encoded = encoded
            while self._place and self._placed < len(self._unplaced):
                if (first := self._unplaced[self._placed]).encoded is None:
                    break
                first.offsets = self._place([first.request()])
                self._placed += 1
                due.append(first)
        self._write_encoded(due)
        for written in due:
            written.encoded = ()
        return None

    def _finish(self, task: _Task, scratch: Scratch) -> None:
        """Units whose size was known are put together only now, in the cache of this core."""
        task.encoded = task.sink.encode_in_scratch(task.stored(scratch), self._files, scratch)
        self._write_encoded([task])
        task.encoded = ()

    def _write_encoded(self, tasks: Sequence[_Task]) -> None:
        """Write encoded units. Those that follow one another in the file make one write."""
        by_path: dict[str, list[_Task]] = defaultdict(list)
        for task in tasks:
            by_path[task.sink.output.path].append(task)
        for some in by_path.values():
            offsets = [offset for task in some for offset in task.offsets]
            encoded = [data for task in some for data in task.encoded or ()]
            file, start = self._files.get(some[0].sink.output), 0
            for stop, (offset, data) in enumerate(zip(offsets, encoded, strict=True), 1):
                if stop == len(encoded) or offsets[stop] != offset + len(data):
                    file.write_parts(encoded[start:stop], offsets[start])
                    start = stop


def _share_out(work: Callable[[_Task, Scratch], object], tasks: Sequence[_Task]) -> None:
    """Run tasks on the threads. Where sinks ask for a number of them, the least counts."""
    if tasks:
        nbytes = sum(block.nbytes for task in tasks for _, block in task.units)
        workers = min(filter(None, (task.track.sink.workers for task in tasks)), default=None)
        run(work, tasks, nbytes=nbytes, workers=workers)
