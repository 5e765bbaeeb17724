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
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from slabio.engine.collective.rechunking import prepare_sources, read_from_copies
from slabio.engine.collective.schedule import (
    ROUND_BYTES,
    GrowingTrack,
    Keys,
    Lane,
    Round,
    Spread,
    Track,
    lane_of_tile,
    schedule,
)
from slabio.engine.graphs import Computed, TileWork, computed_tiles
from slabio.engine.native import kernels
from slabio.engine.sink import Allocator, Batch, DirectSink, Encoded, PackedSink, Sink
from slabio.engine.source import check_fits, read_into
from slabio.engine.storage.files import Buffer
from slabio.engine.storage.output import Output, Outputs
from slabio.engine.threads import batch_size, batched, borrowed_scratch, run, unthreaded
from slabio.geometry.grid import BlockIndex, Overlap, Span, block_of, outer_of, project
from slabio.geometry.index import Array, Box, Shape, cells_of, lengths, take, view
from slabio.parallel import exchange
from slabio.parallel.comm import Team
from slabio.parallel.exchange import Streams, Transfer
from slabio.parallel.scratch import Scratch

Blocks: TypeAlias = Mapping[str, Array]
"""This rank's values of the tracks that lie in memory, by name."""
Progress: TypeAlias = Callable[[int, int], object]
_Place: TypeAlias = Callable[[int, Sequence[BlockIndex], Sequence[int]], Sequence[int]]
"""Finds offsets for units, given the number of their track, their positions and their sizes."""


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
    done, total = 0, sum(track.cells * track.stored_itemsize for track in tracks)
    is_watched = team.most(lambda: progress is not None)

    def report(lanes: Sequence[Lane]) -> None:
        nonlocal done
        if is_watched:
            own = sum(_cells_in(lane) * lane.track.stored_itemsize for lane in lanes)
            done += sum(team.from_all(lambda: own))
            team.agree(lambda: progress and progress(done, total))

    def write_scheduled(some: Sequence[Track]) -> None:
        executor = _Executor(team, some)
        for current in schedule(team, some, nbytes) if some else ():
            executor.run(executor.fetch(current, blocks, 1), files, root)
            report(current.lanes)

    report([])
    copies = prepare_sources(team, tracks, nbytes, scratch_file)
    first = [copies.get(track, track) for track in tracks]
    computed = [track for track in first if track.cells and isinstance(track.source, Computed)]
    _write_computed(team, computed, files, root, report)
    write_scheduled([track for track in copies.values() if track not in computed])
    read_from_copies(team, copies, files)
    write_scheduled([track for track in tracks if not isinstance(track.source, Computed)])


def _write_computed(
    team: Team,
    tracks: Sequence[Track],
    files: Outputs,
    root: Allocator | None,
    report: Callable[[Sequence[Lane]], None],
) -> None:
    """Write tracks that dask computes. A round takes whichever tile is ready next on each rank."""
    executor, works, turns = _Executor(team, tracks), [], itertools.count()
    for track in tracks:
        assert isinstance(track.source, Computed) and track.tiles is not None
        numbers, writers = range(math.prod(track.tiles.counts)), track.writers(team.size)
        own = [number for number in numbers if next(turns) % writers == team.rank]
        task = partial(_encode_tile, replace(track, source=None))
        works.append(TileWork(track.source, track.tiles, own, task))
    left, lanes = sum(len(work.numbers) for work in works), list[Lane]()

    def next_tile() -> Iterator[tuple[Lane, _Values]]:
        nonlocal left
        lanes.clear()
        for number, (units, values) in itertools.islice(results, 1 if left else 0):
            left -= 1
            lanes.append(Lane(tracks[number], (), units, []))
            yield lanes[0], values

    with closing(computed_tiles(works)) as results:
        is_unfinished = bool(tracks)
        while is_unfinished:
            is_unfinished = executor.run(next_tile(), files, root, finish=lambda: left > 0)
            report(lanes)


def _encode_tile(track: Track, number: int, tile: Array) -> tuple[list[Overlap], _Values]:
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


def _cells_in(lane: Lane) -> int:
    if lane.is_whole:
        return lane.track.cells
    return sum(math.prod(span.size for span in unit) for unit in lane.units)


class Stepper:
    """Appends steps to `tracks`, all of which get the same number in each write."""

    def __init__(self, team: Team, tracks: Sequence[GrowingTrack], count: int) -> None:
        """Collective. `count` is the number of steps that a write is expected to bring."""
        self.team, self.tracks, self._expected = team, tracks, count
        self._rounds = list(schedule(team, tracks, ROUND_BYTES, count))
        busiest = team.most(lambda: max((one.held_bytes for one in self._rounds), default=0))
        self.most_at_once = max(count, ROUND_BYTES * count // max(busiest, 1))
        """The largest number of steps that one write may bring."""
        self.step_bytes = sum(track.cells * track.dtype.itemsize for track in tracks)
        """The size of one step of all tracks, on all ranks together."""
        self.slab_bytes = sum(map(_largest_slab_bytes, tracks))
        """The same on one rank, at most."""
        self._executor = _Executor(team, tracks)
        self._backlogs = {lane: _Backlog(lane) for one in self._rounds for lane in one.lanes}
        self._extended: dict[Track, int] = {}
        self._next: tuple[int, list[Round], _Cells] | None = None

    @property
    def kept_bytes(self) -> int:
        """The size of this rank's steps that wait for the rest of their chunks."""
        return sum(backlog.nbytes for backlog in self._backlogs.values())

    def continue_in(self, sinks: Mapping[str, Sink]) -> bool:
        """Take the sinks of a new transaction. False if their units are not the scheduled ones."""
        for track in self.tracks:
            before, track.sink = track.sink, sinks[track.name]
            track.align_units()
            grids = before.grid, track.sink.grid
            if type(before) is not type(track.sink) or len({g.largest_block for g in grids}) > 1:
                return False
        return True

    def pack(self, blocks: Blocks, count: int) -> None:
        """Prepare the first message of a write, as the work of the collective call just before."""
        rounds, merged = self._rounds, self._expected // count
        if merged > 1:  # With fewer steps than expected, several rounds fit in one.
            starts = range(0, len(rounds), merged)
            rounds = [sum(rounds[at : at + merged], Round([])) for at in starts]
        self._next = count, rounds, self._executor.pack(rounds[0], blocks, count)

    def write(
        self,
        blocks: Blocks,
        files: Outputs,
        root: Allocator | None,
        *,
        drain: bool,
        wish: Callable[[], bool] = bool,
    ) -> bool:
        """Write what `pack` was given. Collective; `root` is given on rank 0 only.

        With `drain`, no step is kept back. True if `wish` is true afterwards on any rank.
        """
        assert self._next is not None
        (count, rounds, cells), self._next = self._next, None

        def finish() -> bool:
            for track in self.tracks:
                track.length += count
            return wish()

        def batch_of(lane: Lane, values: _Values) -> _Units:
            return self._backlogs[lane].due(values, count, drain=drain)

        cells.exchange()
        extend = partial(self._extend, root, count)
        for following in rounds[1:]:
            self._executor.run(cells, files, root, batch_of, extend)
            cells = self._executor.fetch(following, blocks, count)
        return self._executor.run(cells, files, root, batch_of, extend, finish)

    def drain(self, files: Outputs, root: Allocator | None) -> None:
        """Write the steps that are kept back. Collective."""
        nothing: list[tuple[Lane, _Values]] = [(lane, []) for lane in self._backlogs]
        extend = partial(self._extend, root, 0)
        self._executor.run(nothing, files, root, lambda n, _: self._backlogs[n].release(), extend)

    def extend_all(self, root: Allocator) -> None:
        """Give every variable the length of its track, before a commit."""
        for number in range(len(self.tracks)):
            self._extend(root, 0, number)

    def _extend(self, root: Allocator | None, count: int, number: int) -> None:
        track = self.tracks[number]
        if root is not None and self._extended.get(track) != (length := track.length + count):
            root.extend(track.name, track.shape_with(length))
            self._extended[track] = length


def _largest_slab_bytes(track: Track) -> int:
    cells = math.prod(track.partition.grid.largest_block) if track.partition else track.cells
    return cells * track.dtype.itemsize


@dataclass(eq=False)
class _Patchwork:
    """A block whose cells are not yet assembled: they lie in the slab and in received messages.

    The thread that writes the block assembles it. So it is copied only once, into that core's
    cache, and while other ranks are writing.
    """

    shape: Shape
    dtype: np.dtype[Any]
    order: Keys | None
    """The positions of the block's cells in the assembled patches, unless that is their order."""
    patches: list[tuple[Box, Array]] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


_Block: TypeAlias = Array | _Patchwork | Encoded
_Values: TypeAlias = Sequence[_Block]
_Units: TypeAlias = Sequence[tuple[Overlap, _Block]]


def _part(block: _Block, steps: Box) -> _Block:
    """Return some steps of a block. The last slice of `steps` selects them."""
    if not isinstance(block, _Patchwork):
        return np.asarray(block)[steps]
    patches, axis = [(box, cells[steps]) for box, cells in block.patches], len(steps) - 1
    shape = (*block.shape[:axis], patches[0][1].shape[axis], *block.shape[axis + 1 :])
    return _Patchwork(shape, block.dtype, block.order, patches)


def _assembled(blocks: _Values, scratch: Scratch) -> list[Array]:
    """Return the blocks as arrays, in a buffer that the next call with `scratch` reuses."""
    loose = [block for block in blocks if isinstance(block, _Patchwork) and len(block.patches) > 1]
    buffers = dict(zip(loose, _with_patches(loose, "assembled", scratch), strict=True))

    def array_of(block: _Patchwork) -> Array:
        cells = buffers.get(block, block.patches[0][1])
        return cells if block.order is None else take(cells, block.order)

    return [array_of(b) if isinstance(b, _Patchwork) else np.asarray(b) for b in blocks]


def _with_patches(blocks: Sequence[_Patchwork], name: str, scratch: Scratch) -> list[Array]:
    """Return an array for each block, filled with the patches that it has so far."""
    if not blocks:
        return []
    buffers = scratch.mixed(name, [(block.shape, block.dtype) for block in blocks], align=64)
    for block, buffer in zip(blocks, buffers, strict=True):
        kernels.copy_all([(buffer, *patch, None) for patch in block.patches])
    return buffers


class _Cells:
    """The values of a round's lanes. Those of other ranks' slabs arrive in `exchange`."""

    def __init__(
        self, team: Team, current: Round, blocks: Blocks, count: int, scratch: Scratch
    ) -> None:
        self._has_objects = current.has_objects
        self._team, self._blocks, self._count, self._scratch = team, blocks, count, scratch
        self._lanes, self._rounds = current.lanes, exchange.rounds_for(current.moved_bytes * count)
        self._awaited: dict[int, list[tuple[_Patchwork, Box]]] = defaultdict(list)
        self._of_slabs = {
            lane: self._in_slabs(lane) for lane in self._lanes if lane.track.partition
        }
        if self._rounds:
            outgoing = defaultdict(list)
            for rank, track, keys in current.sent:
                outgoing[rank].append(take(blocks[track.name], keys))
            incoming = self._incoming()
            self._raw, self._objects = (
                Transfer(team, _of_kind(outgoing, objects), _of_kind(incoming, objects), scratch)
                for objects in (False, True)
            )
            self._raw.pack(0, self._rounds)

    def exchange(self) -> None:
        """Send and receive. It must directly follow the collective call that made these cells."""
        if self._rounds:
            self._raw.send(self._rounds)
            self._objects.send_objects(self._rounds * self._has_objects)

    def __iter__(self) -> Iterator[tuple[Lane, _Values]]:
        """Yield each lane with the values of its units. Sources are read now."""
        tiles = self._tiles([lane for lane in self._lanes if lane.track.source is not None])
        for lane in self._lanes:
            if lane in self._of_slabs:
                yield lane, self._of_slabs[lane]
                continue
            tile = tiles[lane] if lane in tiles else take(self._blocks[lane.track.name], lane.tile)
            boxes: list[Any] = lane.places
            yield lane, [tile] if lane.is_whole else [view(tile, box) for box in boxes]

    def _tiles(self, lanes: list[Lane]) -> dict[Lane, Array]:
        wanted = [(lengths(cells_of(lane.tile)), lane.track.dtype) for lane in lanes]
        for shape, dtype in wanted:
            check_fits(shape, dtype)
        tiles = dict(zip(lanes, self._scratch.mixed("tiles", wanted, align=64), strict=True))
        for lane, tile in tiles.items():
            assert lane.track.source is not None
            read_into(lane.track.source, cells_of(lane.tile), tile)
        return tiles

    def _in_slabs(self, lane: Lane) -> _Values:
        track, slab = lane.track, self._blocks[lane.track.name]
        values: list[Array | _Patchwork] = []
        for place in lane.places:
            if not isinstance(place, Spread):
                values.append(slab[place])
                continue
            block = _Patchwork(track.with_steps(place.shape, self._count), track.dtype, place.order)
            for rank, in_unit, in_slab in place.patches:
                if rank == self._team.rank:
                    block.patches.append((in_unit, take(slab, in_slab)))
                else:
                    self._awaited[rank].append((block, in_unit))
            values.append(block)
        return values

    def _incoming(self) -> Streams:
        """Return the arrays that receive each rank's cells, and make them patches of their blocks.

        They lie back to back, so they are the message buffer. But a large block receives its cells
        in place, since assembling it later would take twice its memory.
        """
        awaited = [(r, *patch) for r in sorted(self._awaited) for patch in self._awaited[r]]
        large = list({block: 0 for _, block, _ in awaited if block.nbytes > exchange.ROUND_BYTES})
        buffers = dict(zip(large, _with_patches(large, "large", self._scratch), strict=True))
        for block, buffer in buffers.items():
            block.patches = [((), buffer)]
        wanted = [
            ([len(range(n)[part]) for n, part in zip(block.shape, box, strict=True)], block.dtype)
            for _, block, box in awaited
            if block not in buffers
        ]
        patches, incoming = iter(self._scratch.mixed("patches", wanted)), defaultdict(list)
        for rank, block, box in awaited:
            incoming[rank].append(buffers[block][box] if block in buffers else next(patches))
            if block not in buffers:
                block.patches.append((box, incoming[rank][-1]))
        return incoming


def _of_kind(streams: Streams, objects: bool) -> Streams:
    return {r: [a for a in arrays if a.dtype.hasobject == objects] for r, arrays in streams.items()}


class _Backlog:
    """The steps of a lane that wait for the rest of their chunks.

    Where a chunk spans several steps, they are kept back until it is complete or a commit is due,
    so that a transaction writes each chunk once.
    """

    def __init__(self, lane: Lane) -> None:
        assert isinstance(lane.track, GrowingTrack)
        self._track, self._units = lane.track, lane.units
        self._kept: list[Array] = []
        self._span: Span | None = None
        """The steps that `_kept` holds, within their chunk."""

    @property
    def nbytes(self) -> int:
        steps, axis = 0 if self._span is None else self._span.size, self._track.axis
        return steps * sum(kept.nbytes // kept.shape[axis] for kept in self._kept)

    def due(self, values: _Values, count: int, *, drain: bool) -> _Units:
        """Return the units to write now, given the next `count` steps of each of the lane's."""
        track, batch = self._track, list[tuple[Overlap, _Block]]()
        edges = track.sink.grid.edges[track.axis]
        for span in project(range(track.length, track.length + count), edges):
            depth = int(edges[span.block + 1] - edges[span.block])
            assert isinstance(span.inner, slice)
            is_due = span.inner.stop == depth or drain
            steps = (*track.before_steps, span.outer)
            some = values if span.size == count else [_part(block, steps) for block in values]
            if self._span is None and is_due:
                batch += self._placed(span, some)
                continue
            self._keep(span.block, span.inner, some, depth)
            if is_due:
                batch += self.release()
        return batch

    def release(self) -> _Units:
        span, kept, self._span, self._kept = self._span, self._kept, None, []
        if span is None:
            return []
        return self._placed(span, [k[(*self._track.before_steps, span.inner)] for k in kept])

    def _keep(self, chunk: int, steps: slice, blocks: _Values, depth: int) -> None:
        track, size = self._track, steps.stop - steps.start + (self._span.size if self._span else 0)
        if self._span is None:
            shapes = ([span.size for span in unit] for unit in self._units)
            self._kept = [np.empty(track.with_steps(s, depth), track.dtype) for s in shapes]
        for kept, block in zip(self._kept, blocks, strict=True):
            for box, cells in block.patches if isinstance(block, _Patchwork) else [((), block)]:
                kept[(*track.before_steps, steps)][box] = cells
        self._span = Span(chunk, slice(steps.stop - size, steps.stop, 1), slice(0, size), size)

    def _placed(self, span: Span, values: _Values) -> _Units:
        pairs = zip(self._units, values, strict=True)
        return [(self._track.with_steps(unit, span), block) for unit, block in pairs]


class _Executor:
    """Runs the rounds of a schedule. Its buffers serve one round after the other."""

    def __init__(self, team: Team, tracks: Sequence[Track]) -> None:
        self._team, self._tracks, self._scratch = team, tracks, Scratch()
        self._numbers = {track: number for number, track in enumerate(tracks)}
        self._needs_places = any(isinstance(track.sink, PackedSink) for track in tracks)

    def pack(self, current: Round, blocks: Blocks, count: int) -> _Cells:
        return _Cells(self._team, current, blocks, count, self._scratch)

    def fetch(self, current: Round, blocks: Blocks, count: int) -> _Cells:
        """Return the values of a round's lanes, those from other ranks included. Collective."""
        if not current.moved_bytes:
            return self.pack(current, blocks, count)
        cells = self._team.agree(partial(self.pack, current, blocks, count))
        cells.exchange()
        return cells

    def run(
        self,
        cells: Iterable[tuple[Lane, _Values]],
        files: Outputs,
        root: Allocator | None,
        batch_of: Callable[[Lane, _Values], _Units] | None = None,
        extend: Callable[[int], object] = bool,
        finish: Callable[[], bool] = bool,
    ) -> bool:
        """Write a round. Collective. True if `finish`, which comes last, is true on any rank.

        `batch_of` picks the units to write, and `extend` lengthens a track before it gets any.
        """

        def place(number: int, units: Sequence[BlockIndex], sizes: Sequence[int]) -> Sequence[int]:
            assert root is not None
            extend(number)
            return root.reserve(self._tracks[number].name, units, sizes)

        work = _Work(files, place if self._team.size == 1 else None)

        def encode() -> list[int]:
            for lane, values in cells:
                track, number = lane.track, self._numbers[lane.track]
                if lane.is_whole:
                    assert isinstance(values[0], np.ndarray)
                    track.sink.write_whole((track.convert or np.asarray)(values[0]), files)
                    continue
                units = (
                    batch_of(lane, values) if batch_of else [*zip(lane.units, values, strict=True)]
                )
                if isinstance(track.sink, DirectSink | PackedSink):
                    work.add(number, track, units)
                    continue
                for unit in units:
                    assert root is not None
                    extend(number)
                    root.put(track.name, *_Task(number, track, [unit]).stored(Scratch())[0])
            return work.encode()

        def answer(questions: list[list[int]]) -> list[list[int]]:
            return [self._places(question, place) for question in questions]

        def write() -> bool:
            work.write(encode() if offsets is None else offsets)
            return finish()

        offsets = self._team.ask_root_numbers(encode, answer) if self._needs_places else None
        outcome = bool(self._team.most(write))
        files.deliver()
        return outcome

    def _places(self, question: list[int], place: _Place) -> list[int]:
        """Return the offsets of the units that `_Work.encode` has listed on one rank."""
        offsets: list[int] = []
        at = 0
        while at < len(question):
            number, count = question[at : at + 2]
            ndim, first = len(self._tracks[number].sink.grid.shape), at + 2 + count
            units = [
                tuple(question[first + n * ndim : first + (n + 1) * ndim]) for n in range(count)
            ]
            offsets += place(number, units, question[at + 2 : first])
            at = first + count * ndim
        return offsets


@dataclass(eq=False)
class _Task:
    """Some units of one track, which one thread takes through all stages."""

    number: int
    """The track's number."""
    track: Track
    units: _Units
    encoded: Sequence[Buffer] | None = None
    offsets: Sequence[int] = ()

    @property
    def sink(self) -> PackedSink:
        assert isinstance(self.track.sink, PackedSink)
        return self.track.sink

    def stored(self, scratch: Scratch) -> Batch:
        """Return the units with their values assembled and converted."""
        blocks = _assembled([block for _, block in self.units], scratch)
        if (convert := self.track.convert) is not None:
            blocks = [convert(block) for block in blocks]
        return [(unit, block) for (unit, _), block in zip(self.units, blocks, strict=True)]

    def as_stored(self) -> list[Buffer] | None:
        """Return the caller's own memory, if it is the encoded form of every unit."""
        found = []
        for _, block in self.units:
            is_plain = self.track.convert is None and isinstance(block, np.ndarray)
            if not is_plain or (data := self.sink.as_stored(np.asarray(block))) is None:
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

    def add(self, number: int, track: Track, units: _Units) -> None:
        ready = [(unit, block) for unit, block in units if isinstance(block, Encoded)]
        if len(ready) < len(units):
            rest = [pair for pair in units if not isinstance(pair[1], Encoded)] if ready else units
            self._batches.append(_Task(number, track, rest))
        if isinstance(sink := track.sink, DirectSink):
            size = 1 if sink.workers else batch_size(len(ready), track.unit_bytes)
            self._copied += [_Task(number, track, some) for some in batched(ready, size)]
        elif stored := [(unit, block) for unit, block in ready if block.data is not None]:
            encoded: list[Any] = [block.data for _, block in stored]
            self._copied.append(_Task(number, track, stored, encoded))

    def encode(self) -> list[int]:
        """Write the units that have their place, and encode those whose size is not yet known.

        The result lists the units that need a place, task by task: the number of the track, how
        many units there are, their sizes, and their positions in the grid.
        """
        count = sum(len(batch.units) for batch in self._batches)
        shared, sized = list[_Task](), list[_Task]()
        for batch in self._batches:
            sink, (unit, block) = batch.track.sink, batch.units[0]
            is_plain = batch.track.convert is None
            if is_plain and isinstance(block, np.ndarray) and sink.takes_as_it_is(unit, block):
                self._start(batch, Scratch())  # Threads would only queue for the file.
                continue
            size = 1 if sink.workers else batch_size(count, batch.track.unit_bytes, sink.task_bytes)
            tasks = sized if isinstance(sink, PackedSink) and sink.unit_bytes else shared
            for first in range(0, len(batch.units), size):
                tasks.append(_Task(batch.number, batch.track, batch.units[first : first + size]))
        self._unplaced = [task for task in shared if task.track.is_encoded_first]
        _share_out(self._start, shared + [task for task in self._copied if not task.encoded])
        self._unplaced = self._unplaced[self._placed :] + sized
        self._unplaced += [task for task in self._copied if task.encoded]
        question: list[int] = []
        for task in self._unplaced:
            sizes = [task.sink.unit_bytes or 0] * len(task.units)
            question += task.number, len(task.units)
            question += sizes if task.encoded is None else map(len, task.encoded)
            question += [span.block for unit, _ in task.units for span in unit]
        return question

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
                units = [block_of(unit) for unit, _ in first.units]
                first.offsets = self._place(first.number, units, list(map(len, first.encoded)))
                self._placed += 1
                due.append(first)
        self._write_encoded(due)
        for written in due:
            written.encoded = ()
        return None

    def _finish(self, task: _Task, scratch: Scratch) -> None:
        """Units whose size was known are put together only now, in the cache of this core."""
        encoded = task.sink.encode_in_scratch(task.stored(scratch), self._files, scratch)
        self._write_runs(task.sink.output, task.offsets, encoded)

    def _write_encoded(self, tasks: Sequence[_Task]) -> None:
        by_path: dict[str, list[_Task]] = defaultdict(list)
        for task in tasks:
            by_path[task.sink.output.path].append(task)
        for some in by_path.values():
            offsets = [offset for task in some for offset in task.offsets]
            encoded = [data for task in some for data in task.encoded or ()]
            self._write_runs(some[0].sink.output, offsets, encoded)

    def _write_runs(
        self, output: Output, offsets: Sequence[int], encoded: Sequence[Buffer]
    ) -> None:
        """Write encoded units. Those that follow one another in the file make one write."""
        file, start = self._files.get(output), 0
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
