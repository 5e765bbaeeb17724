"""Writing the steps of a run, all by one schedule."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from slabio.engine.collective.schedule import (
    ROUND_BYTES,
    GrowingTrack,
    Lane,
    Round,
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
from slabio.engine.collective.write import Executor
from slabio.engine.sink import Allocator, Sink
from slabio.engine.storage.output import Outputs
from slabio.geometry.grid import Overlap, Span, project
from slabio.geometry.index import (
    Array,
)
from slabio.parallel.comm import Team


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
        self._executor = Executor(team, tracks)
        self._backlogs = {lane: _Backlog(lane) for one in self._rounds for lane in one.lanes}
        self._extended: dict[Track, int] = {}
        self._next: tuple[int, list[Round], RoundValues] | None = None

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

        def batch_of(lane: Lane, values: Values) -> Pending:
            return self._backlogs[lane].due(values, count, drain=drain)

        cells.exchange()
        extend = partial(self._extend, root, count)
        for following in rounds[1:]:
            self._executor.run(cells, files, root, batch_of, extend)
            cells = self._executor.fetch(following, blocks, count)
        return self._executor.run(cells, files, root, batch_of, extend, finish)

    def drain(self, files: Outputs, root: Allocator | None) -> None:
        """Write the steps that are kept back. Collective."""
        nothing: list[tuple[Lane, Values]] = [(lane, []) for lane in self._backlogs]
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
        for span in project(range(track.length, track.length + count), edges):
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
