"""Writing the steps of a run.

Tracks whose steps are all alike are scheduled once. Those whose slabs change from write to write,
as particles' do, are scheduled for each. Either way a chunk is written only once in a transaction:
cells that do not complete one are kept back until later steps do, or until the commit.
"""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from slabio.engine.collective.schedule import (
    ROUND_BYTES,
    Blocks,
    GrowingTrack,
    Lane,
    Placement,
    Round,
    Slabs,
    Track,
    schedule,
)
from slabio.engine.collective.values import (
    Patchwork,
    Pending,
    RoundValues,
    UnitValues,
    Values,
    steps_in,
)
from slabio.engine.collective.write import Executor, write
from slabio.engine.sink import Allocator, Sink
from slabio.engine.storage.output import Outputs
from slabio.engine.strided.sink import RawSink
from slabio.geometry.grid import Grid, Overlap, Span, block_at, common_part, outer_of, project
from slabio.geometry.index import Array, Box, as_array, as_key, shift, view, whole
from slabio.geometry.partition import Partition
from slabio.parallel.comm import Team
from slabio.parallel.exchange import Streams, transfer
from slabio.parallel.scratch import Scratch
from slabio.structs import replace

_TAIL_BYTES = 2**19
"""Fewer bytes of a varying track are not worth a schedule, and wait for more."""

_Ends: TypeAlias = tuple[dict[int, list[Array]], dict[int, list[Array]]]
"""The outgoing and the incoming streams of the cells that rank 0 is to keep."""


class VaryingTrack(GrowingTrack):
    """A variable that gets any number of cells along `axis` in a write, in any partition."""


class Steps(NamedTuple):
    """This rank's values for one write, in their stored types."""

    blocks: Blocks
    length: int
    """The number of steps."""
    partitions: Mapping[str, Partition] = {}
    """Of the varying tracks that are split."""

    def added_to(self, track: GrowingTrack) -> int:
        """Return by how many cells these steps lengthen a track."""
        return (self.partitions.get(track.name) or self.blocks[track.name]).shape[track.axis]


class Stepper:
    """Appends steps to `tracks`. All but the varying ones get the same number in each write."""

    def __init__(self, team: Team, tracks: Sequence[GrowingTrack], count: int) -> None:
        """Collective. `count` is the number of steps that a write is expected to bring."""
        self.team, self.tracks, self._expected = team, tracks, count
        steady = self._steady = [t for t in tracks if not isinstance(t, VaryingTrack)]
        self._tails = [_Tail(track) for track in tracks if isinstance(track, VaryingTrack)]
        self._rounds = [*schedule(team, steady, ROUND_BYTES, count)] or [Round([])]
        busiest = team.most(lambda: max(one.held_bytes for one in self._rounds))
        self.most_at_once = max(count, ROUND_BYTES * count // max(busiest, 1))
        """The largest number of steps that one write may bring."""
        self.slab_bytes = sys.maxsize if self._tails else sum(map(_largest_slab_bytes, tracks))
        """The size of one step of all tracks on one rank, at most."""
        self._step_bytes = sum(track.cells * track.dtype.itemsize for track in steady)
        self._executor = Executor(team, steady)
        self._backlogs = {lane: _Backlog(lane) for one in self._rounds for lane in one.lanes}
        self._scratch = Scratch()
        self._next: tuple[list[Round], RoundValues] | None = None
        self._is_drained = True

    @property
    def kept_bytes(self) -> int:
        """The size of this rank's steps that wait for the rest of their chunks."""
        return sum(backlog.nbytes for backlog in self._backlogs.values())

    def bytes_of(self, steps: Steps) -> int:
        """Return the size of these steps on all ranks together."""
        varying = (steps.added_to(t.track) * t.track.cells * t.track.itemsize for t in self._tails)
        return steps.length * self._step_bytes + sum(varying)

    def continue_in(self, sinks: Mapping[str, Sink]) -> bool:
        """Take the sinks of a new transaction. False if their units are not the scheduled ones."""
        for track in self.tracks:
            before, track.sink = track.sink, sinks[track.name]
            track.align_units()
            old, new = before.grid, track.sink.grid
            is_alike = old is new or old.largest_block == new.largest_block
            if type(before) is not type(track.sink) or not is_alike:
                return False
        return True

    def pack(self, steps: Steps) -> None:
        """Prepare the first message of a write, as the work of the collective call just before."""
        rounds, merged = self._rounds, self._expected // steps.length
        if merged > 1:  # With fewer steps than expected, several rounds fit in one.
            starts = range(0, len(rounds), merged)
            rounds = [sum(rounds[at : at + merged], Round([])) for at in starts]
        self._next = rounds, self._executor.pack(rounds[0], steps.blocks, steps.length)

    def write(
        self,
        steps: Steps,
        files: Outputs,
        root: Allocator | None,
        *,
        drain: bool,
        wish: Callable[[], bool] = bool,
    ) -> bool:
        """Write the steps that `pack` was given. Collective; `root` is given on rank 0 only.

        With `drain`, no step is kept back. True if `wish` is true afterwards on any rank.
        """
        assert self._next is not None
        (rounds, cells), self._next, self._is_drained = self._next, None, drain

        def due(cells: RoundValues) -> Iterator[tuple[Track, Pending]]:
            for lane, values in cells:
                yield lane.track, self._backlogs[lane].due(values, steps.length, drain=drain)

        cells.exchange()
        if self._tails:
            self._write_varying(steps, files, root, drain=drain)
        for track in self._steady:
            track.length += steps.length
        for following in rounds[1:]:
            self._executor.run(due(cells), files, root)
            cells = self._executor.fetch(following, steps.blocks, steps.length)
        return self._executor.run(due(cells), files, root, wish)

    def drain(self, files: Outputs, root: Allocator | None) -> None:
        """Write the steps that are kept back. Collective."""
        if self._is_drained:
            return
        self._is_drained = True
        if parts := [tail.take() for tail in self._tails if tail.cells]:
            write(self.team, parts, {}, files, root, ROUND_BYTES)
        kept = ((lane.track, backlog.release()) for lane, backlog in self._backlogs.items())
        self._executor.run(kept, files, root)

    def extend_all(self, root: Allocator) -> None:
        """Give every variable the length of its track, before a commit."""
        for track in self.tracks:
            track.extend(root)

    def _write_varying(
        self, steps: Steps, files: Outputs, root: Allocator | None, *, drain: bool
    ) -> None:
        """Write whole chunks from the slabs. The cells before and after them go to rank 0."""
        parts: list[Track] = []

        def plan() -> tuple[Streams, Streams]:
            ends: _Ends = defaultdict(list), defaultdict(list)
            for tail in self._tails:
                parts.extend(tail.add(steps, self.team, ends, drain=drain))
            return ends

        transfer(self.team, np.dtype(np.uint8), plan, self._scratch)
        if parts:
            write(self.team, parts, {}, files, root, ROUND_BYTES)


def cut_slabs(partition: Partition, local: Array, rank: int, axis: int, cells: range) -> Slabs:
    """Return a run of the cells of a distributed array along one axis. Nothing moves."""
    shape, edges = list(partition.shape), list(partition.grid.edges)
    shape[axis], first = len(cells), partition.box(rank)[axis].start
    edges[axis] = np.clip(as_array(edges[axis]) - cells.start, 0, len(cells))
    cut = replace(partition, grid=Grid(tuple(shape), tuple(edges)))
    own = slice(max(cells.start - first, 0), max(cells.stop - first, 0))
    return Slabs(cut, local[(*[slice(None)] * axis, own)], cut.box(rank))


def _largest_slab_bytes(track: Track) -> int:
    cells = math.prod(track.partition.grid.largest_block) if track.partition else track.cells
    return cells * track.dtype.itemsize


class _Passing(Track):
    """Some `cells` of a varying track, with this rank's values of them.

    Without a partition, only rank 0 is sure to have the values if they are `kept`.
    """

    def __init__(
        self,
        of: VaryingTrack,
        cells: range,
        values: Array,
        partition: Partition | None = None,
        *,
        kept: bool = False,
    ) -> None:
        every = whole(of.shape_with(len(cells)))
        placement = Placement(of.with_steps(every, cells), every)
        super().__init__(of.name, of.sink, placement, of.dtype, partition)
        self._of, self._values, self._is_kept = of, values, kept

    def writers(self, ranks: int) -> int:
        return 1 if self._is_kept else super().writers(ranks)

    def values_in(self, blocks: Blocks) -> Array:
        return self._values

    def extend(self, root: Allocator) -> None:
        self._of.extend(root)

    def align_units(self) -> None:
        """Leave the units as they are, since the next write has other slabs."""


class _Tail:
    """The last cells of a varying track, which wait on rank 0 for the rest of their chunks."""

    def __init__(self, track: VaryingTrack) -> None:
        self.track, self.cells = track, range(0)
        self._values: Array = np.empty(0)
        depth = track.sink.grid.largest_block[track.axis]
        self._run = max(_TAIL_BYTES // max(depth * track.cells * track.itemsize, 1), 1)

    def add(self, steps: Steps, team: Team, ends: _Ends, *, drain: bool) -> Iterator[Track]:
        """Lengthen the track by `steps`, and yield the cells to write once `ends` have travelled.

        The first cells fill the kept chunks, the next are whole chunks, and the last are kept.
        """
        track, values = self.track, steps.blocks[self.track.name]
        partition = steps.partitions.get(track.name) if team.size > 1 else None
        start, stop = track.length, track.length + steps.added_to(track)
        end = self._chunks_at(start).stop if self.cells else start
        first = last = min(end, stop)
        if first < stop:
            is_open = not (drain or isinstance(track.sink, RawSink))
            last = max(self._chunks_at(stop).start, first) if is_open else stop
        self._keep(range(start, first), values, partition, team.rank, ends)
        if self.cells and (drain or first == end):
            yield self.take()
        if middle := range(first - start, last - start):
            if partition is None:
                some = values[(*track.before_steps, as_key(middle))]
                yield _Passing(track, range(first, last), some)
            else:
                slabs = cut_slabs(partition, values, team.rank, track.axis, middle)
                yield _Passing(track, range(first, last), slabs.local, slabs.partition)
        self._keep(range(last, stop), values, partition, team.rank, ends)
        track.length = stop

    def take(self) -> Track:
        """Remove and return the kept cells."""
        cells, values, self.cells, self._values = self.cells, self._values, range(0), np.empty(0)
        return _Passing(self.track, cells, values, kept=True)

    def _keep(
        self, cells: range, values: Array, partition: Partition | None, rank: int, ends: _Ends
    ) -> None:
        """Add `cells` to the kept ones, from the steps of which this rank has `values`."""
        if not cells:
            return
        track, start = self.track, self.cells.start if self.cells else cells.start
        if not (rank or self.cells):
            shape = track.shape_with(self._chunks_at(start).stop - start)
            self._values = np.empty(shape, track.dtype)
        self.cells, new = range(start, cells.stop), shift(cells, -track.length)
        place = (*track.before_steps, slice(cells.start - start, cells.stop - start))
        if partition is None:
            if not rank:
                self._values[place] = values[(*track.before_steps, as_key(new))]
            return
        wanted = track.with_steps(whole(partition.shape), new)
        box = tuple(slice(index.start, index.stop) for index in wanted)
        if (own := view(values, common_part(box, partition.box(rank)))).size:
            ends[0][0].append(own)
        for holder, overlap in () if rank else partition.holders(wanted):
            ends[1][holder].append(self._values[place][outer_of(overlap)])

    def _chunks_at(self, cell: int) -> range:
        """Return the cells of the run of chunks that has `cell`, which is written in one go."""
        grid, axis = self.track.sink.grid, self.track.axis
        edges, last = grid.edges[axis], len(grid.edges[axis]) - 1
        first = min(block_at(edges, cell), last - 1) // self._run * self._run
        return range(int(edges[first]), int(edges[min(first + self._run, last)]))


@lru_cache(maxsize=2)  # The tracks of a write mostly have the same length.
def _single_steps(first: int, count: int, axis: int) -> list[tuple[Span, Box]]:
    """Return for steps that each have their own chunks the span, and the subscript in a block."""
    keys = [(*[slice(None)] * axis, slice(step, step + 1)) for step in range(count)]
    return [(Span(first + n, slice(0, 1, 1), key[-1], 1), key) for n, key in enumerate(keys)]


class _Backlog:
    """The steps of a lane that wait for the rest of their chunks.

    Where a chunk spans several steps, they are kept back until it is complete or a commit is due,
    so that a transaction writes each chunk once.
    """

    def __init__(self, lane: Lane) -> None:
        assert isinstance(lane.track, GrowingTrack)
        self._track, self._units = lane.track, lane.units
        axis = lane.track.axis
        self._around = [(unit[:axis], unit[axis + 1 :]) for unit in lane.units]
        """The spans of each unit along the axes before and after that of the steps."""
        self._kept: list[Array] = []
        self._span: Span | None = None
        """The steps that `_kept` holds, within their chunk."""

    @property
    def nbytes(self) -> int:
        steps, axis = 0 if self._span is None else self._span.size, self._track.axis
        return steps * sum(kept.nbytes // kept.shape[axis] for kept in self._kept)

    def due(self, values: Values, count: int, *, drain: bool) -> Pending:
        """Return the units to write now, given the last `count` steps of each of the lane's."""
        track, batch = self._track, list[tuple[Overlap, UnitValues]]()
        edges = track.sink.grid.edges[track.axis]
        if isinstance(edges, range) and edges.step == 1:  # Each step completes its chunks.
            return [
                ((*before, span, *after), block if count == 1 else steps_in(block, key))
                for span, key in _single_steps(track.length - count, count, track.axis)
                for (before, after), block in zip(self._around, values, strict=True)
            ]
        for span in project(range(track.length - count, track.length), edges):
            depth = int(edges[span.block + 1] - edges[span.block])
            assert isinstance(span.inner, slice)
            is_due = span.inner.stop == depth or drain
            steps = (*track.before_steps, span.outer)
            some = values if span.size == count else [steps_in(block, steps) for block in values]
            if self._span is None and is_due:
                batch += self._placed(span, some)
                continue
            self._keep(span.block, span.inner, some, depth)
            if is_due:
                batch += self.release()
        return batch

    def release(self) -> Pending:
        span, kept, self._span, self._kept = self._span, self._kept, None, []
        if span is None:
            return []
        return self._placed(span, [k[(*self._track.before_steps, span.inner)] for k in kept])

    def _keep(self, chunk: int, steps: slice, blocks: Values, depth: int) -> None:
        track, size = self._track, steps.stop - steps.start + (self._span.size if self._span else 0)
        if self._span is None:
            shapes = ([span.size for span in unit] for unit in self._units)
            self._kept = [np.empty(track.with_steps(s, depth), track.dtype) for s in shapes]
        for kept, block in zip(self._kept, blocks, strict=True):
            for box, cells in block.patches if isinstance(block, Patchwork) else [((), block)]:
                kept[(*track.before_steps, steps)][box] = cells
        self._span = Span(chunk, slice(steps.stop - size, steps.stop, 1), slice(0, size), size)

    def _placed(self, span: Span, values: Values) -> Pending:
        pairs = zip(self._units, values, strict=True)
        return [(self._track.with_steps(unit, span), block) for unit, block in pairs]
