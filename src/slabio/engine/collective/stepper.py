"""Writing the steps of a run.

Tracks whose steps are all alike are scheduled once. Those whose slabs change from write to write,
as particles' do, are scheduled for each. Either way a chunk is written only once in a transaction:
cells that do not complete one are kept back until later steps do, or until the commit.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from slabio.engine.collective.schedule import (
    ROUND_BYTES,
    GrowingTrack,
    Lane,
    Placement,
    Round,
    Slabs,
    Track,
    schedule,
)
from slabio.engine.collective.values import (
    Blocks,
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
from slabio.geometry.grid import BlockIndex, Grid, Overlap, Span, block_at, project
from slabio.geometry.index import Array, Box, as_array, whole
from slabio.geometry.partition import Partition
from slabio.parallel.comm import Team

_TAIL_BYTES = 2**19
"""Fewer bytes of a varying track are not worth a schedule, and wait for more."""

_TAIL = "/"
"""Added to the name of a variable, it names its kept cells, which share a write with others."""

_Patches: TypeAlias = list[tuple[Box, Array]]
_Part: TypeAlias = tuple[Track, Array]
"""Some cells of a varying track, with this rank's values of them."""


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
        self._rounds = list(schedule(team, steady, ROUND_BYTES, count)) if steady else []
        busiest = team.most(lambda: max((one.held_bytes for one in self._rounds), default=0))
        self.most_at_once = max(count, ROUND_BYTES * count // max(busiest, 1))
        """The largest number of steps that one write may bring."""
        self.slab_bytes = sys.maxsize if self._tails else sum(map(_largest_slab_bytes, tracks))
        """The size of one step of all tracks on one rank, at most."""
        self._step_bytes = sum(track.cells * track.dtype.itemsize for track in steady)
        self._executor = Executor(team, steady)
        self._backlogs = {lane: _Backlog(lane) for one in self._rounds for lane in one.lanes}
        self._extended: dict[Track, int] = {}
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
            grids = before.grid, track.sink.grid
            if type(before) is not type(track.sink) or len({g.largest_block for g in grids}) > 1:
                return False
        return True

    def pack(self, steps: Steps) -> None:
        """Prepare the first message of a write, as the work of the collective call just before."""
        rounds, merged = self._rounds, self._expected // steps.length
        if merged > 1:  # With fewer steps than expected, several rounds fit in one.
            starts = range(0, len(rounds), merged)
            rounds = [sum(rounds[at : at + merged], Round([])) for at in starts]
        if rounds:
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
        packed, self._next, self._is_drained = self._next, None, drain
        count = steps.length

        def finish() -> bool:
            for track in self._steady:
                track.length += count
            return wish()

        def batch_of(lane: Lane, values: Values) -> Pending:
            return self._backlogs[lane].due(values, count, drain=drain)

        if packed is None:
            self._write_varying(steps, files, root, drain=drain)
            return bool(self.team.most(wish))
        rounds, cells = packed
        cells.exchange()
        self._write_varying(steps, files, root, drain=drain)
        extend = partial(self._extend_steady, root, count)
        for following in rounds[1:]:
            self._executor.run(cells, files, root, batch_of, extend)
            cells = self._executor.fetch(following, steps.blocks, count)
        return self._executor.run(cells, files, root, batch_of, extend, finish)

    def drain(self, files: Outputs, root: Allocator | None) -> None:
        """Write the steps that are kept back. Collective."""
        if self._is_drained:
            return
        self._is_drained = True
        self._write_once([tail.take() for tail in self._tails if tail.cells], files, root)
        nothing: list[tuple[Lane, Values]] = [(lane, []) for lane in self._backlogs]
        extend = partial(self._extend_steady, root, 0)
        self._executor.run(nothing, files, root, lambda n, _: self._backlogs[n].release(), extend)

    def extend_all(self, root: Allocator) -> None:
        """Give every variable the length of its track, before a commit."""
        for track in self.tracks:
            self._extend(root, track, track.length)

    def _extend_steady(self, root: Allocator | None, count: int, number: int) -> None:
        self._extend(root, track := self._steady[number], track.length + count)

    def _extend(self, root: Allocator | None, track: GrowingTrack, length: int) -> None:
        if root is not None and self._extended.get(track) != length:
            root.extend(track.name, track.shape_with(length))
            self._extended[track] = length

    def _write_varying(
        self, steps: Steps, files: Outputs, root: Allocator | None, *, drain: bool
    ) -> None:
        """Write whole chunks from the slabs. The cells before and after them go to rank 0."""
        if not self._tails:
            return
        rank, parts = self.team.rank, list[_Part]()
        cuts = {tail: tail.cut(steps.added_to(tail.track), drain=drain) for tail in self._tails}

        def ends() -> dict[int, list[tuple[_Patches, _Patches]]]:
            own = []
            for tail, (before, _, after) in cuts.items():
                self._extend(root, tail.track, after.stop)
                own.append((tail.patches(steps, before, rank), tail.patches(steps, after, rank)))
            return {0: own} if any(map(any, own)) else {}

        def arrange() -> None:
            for number, (tail, (before, middle, after)) in enumerate(cuts.items()):
                tail.keep(before, [patch for own in sent.values() for patch in own[number][0]])
                if tail.cells and (drain or tail.is_complete):
                    parts.append(tail.take())
                if middle:
                    parts.append(tail.middle(steps, middle, rank))
                tail.keep(after, [patch for own in sent.values() for patch in own[number][1]])
                tail.track.length = after.stop

        sent = self.team.route(ends)
        self.team.agree(arrange)
        self._write_once(parts, files, root)

    def _write_once(self, parts: Sequence[_Part], files: Outputs, root: Allocator | None) -> None:
        if parts:
            tracks, blocks = [t for t, _ in parts], {t.name: values for t, values in parts}
            write(self.team, tracks, blocks, files, root and _TailAllocator(root), ROUND_BYTES)


class _TailAllocator:
    """Passes requests on to the format's writer, which knows a tail by its variable's name."""

    def __init__(self, root: Allocator) -> None:
        self._root, self.extend = root, root.extend

    def reserve(
        self, name: str, cells: Sequence[BlockIndex], sizes: Sequence[int]
    ) -> Sequence[int]:
        return self._root.reserve(name.removesuffix(_TAIL), cells, sizes)

    def put(self, name: str, unit: Overlap, block: Array) -> None:
        self._root.put(name.removesuffix(_TAIL), unit, block)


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
    """Cells of a varying track in one write. They leave the sink's units as they are."""

    def align_units(self) -> None:
        pass


class _OnRoot(_Passing):
    """Such cells that only rank 0 holds."""

    def writers(self, ranks: int) -> int:
        return 1


class _Tail:
    """The last cells of a varying track, which wait on rank 0 for the rest of their chunks."""

    def __init__(self, track: VaryingTrack) -> None:
        self.track, self.cells = track, range(0)
        self._values: Array = np.empty(0)
        depth = track.sink.grid.largest_block[track.axis]
        self._run = max(_TAIL_BYTES // max(depth * track.cells * track.itemsize, 1), 1)

    @property
    def is_complete(self) -> bool:
        return self._chunks_at(self.cells.stop).start == self.cells.stop

    def cut(self, count: int, *, drain: bool) -> tuple[range, range, range]:
        """Cut the next cells into those for the kept chunk, those to write, and those to keep."""
        start, stop = self.track.length, self.track.length + count
        first = min(self._chunks_at(start).stop, stop) if self.cells else start
        has_chunks = not isinstance(self.track.sink, RawSink)
        last = stop if drain or not has_chunks else max(self._chunks_at(stop).start, first)
        return range(start, first), range(first, last), range(last, stop)

    def patches(self, steps: Steps, cells: range, rank: int) -> _Patches:
        """Return this rank's part of `cells`, if it has one, with its box in the variable."""
        track, block = self.track, steps.blocks[self.track.name]
        partition = steps.partitions.get(track.name)
        box = partition.box(rank) if partition else tuple(slice(0, n) for n in block.shape)
        first = track.length + box[track.axis].start
        start, stop = max(cells.start, first), min(cells.stop, first + block.shape[track.axis])
        if start >= stop or not block.size or (rank and not partition):
            return []
        values = block[(*track.before_steps, slice(start - first, stop - first))]
        return [(track.with_steps(box, slice(start, stop)), values)]

    def keep(self, cells: range, patches: _Patches) -> None:
        """Add `cells` to the kept ones. Their `patches` are given on rank 0 only."""
        if not cells:
            return
        track, start = self.track, self.cells.start if self.cells else cells.start
        if patches and not self.cells:
            shape = track.shape_with(self._chunks_at(start).stop - start)
            self._values = np.empty(shape, track.dtype)
        for box, values in patches:
            own = box[track.axis]
            self._values[track.with_steps(box, slice(own.start - start, own.stop - start))] = values
        self.cells = range(start, cells.stop)

    def take(self) -> _Part:
        """Remove and return the kept cells. The values may be followed by unused space."""
        cells, values, self.cells, self._values = self.cells, self._values, range(0), np.empty(0)
        track = self.track
        return _OnRoot(track.name + _TAIL, track.sink, self._to(cells), track.dtype), values

    def middle(self, steps: Steps, cells: range, rank: int) -> _Part:
        """Return those `cells` of the steps that are written straight from the slabs."""
        track, values = self.track, steps.blocks[self.track.name]
        start, stop = cells.start - track.length, cells.stop - track.length
        if (partition := steps.partitions.get(track.name)) is None:
            values = values[(*track.before_steps, slice(start, stop))]
        else:
            slabs = cut_slabs(partition, values, rank, track.axis, range(start, stop))
            partition, values = slabs.partition, slabs.local
        return _Passing(track.name, track.sink, self._to(cells), track.dtype, partition), values

    def _to(self, cells: range) -> Placement:
        every = whole(self.track.shape_with(len(cells)))
        return Placement(self.track.with_steps(every, cells), every)

    def _chunks_at(self, cell: int) -> range:
        """Return the cells of the run of chunks that has `cell`, which is written in one go."""
        grid, axis = self.track.sink.grid, self.track.axis
        edges, last = grid.edges[axis], len(grid.edges[axis]) - 1
        first = min(block_at(edges, cell), last - 1) // self._run * self._run
        return range(int(edges[first]), int(edges[min(first + self._run, last)]))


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

    def due(self, values: Values, count: int, *, drain: bool) -> Pending:
        """Return the units to write now, given the next `count` steps of each of the lane's."""
        track, batch = self._track, list[tuple[Overlap, UnitValues]]()
        edges = track.sink.grid.edges[track.axis]
        spans = project(range(track.length, track.length + count), edges)
        if isinstance(edges, range) and edges.step == 1:  # Each step completes its chunks.
            axis, before = track.axis, track.before_steps
            return [
                ((*unit[:axis], span, *unit[axis + 1 :]), steps_in(block, (*before, span.outer)))
                for span in spans
                for unit, block in zip(self._units, values, strict=True)
            ]
        for span in spans:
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
