"""Who writes which units of a variable's steps, and which cells travel for that.

Every step of a variable is cut into the same units, so owners and messages are planned once. A
*lane* is a share of those units that is small enough for one round. Most variables have one.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from slabio.engine.collective.routing import ROUND_BYTES
from slabio.engine.sink import LibrarySink, PackedSink, Sink
from slabio.geometry.grid import Grid, Overlap, Span, inner_of, outer_of, project
from slabio.geometry.index import Array, Box, Shape, as_array, cells_of, whole
from slabio.geometry.owners import owned_units
from slabio.geometry.partition import Partition
from slabio.parallel.comm import Steps

_ALL = slice(None)


@dataclass(eq=False)
class Track:
    """A variable that grows by steps along `axis`."""

    name: str
    sink: Sink
    axis: int
    length: int
    """The number of its steps so far."""
    dtype: np.dtype[Any]
    """Of the blocks that the sink takes."""
    partition: Partition | None
    """The slabs of the data, which are not cut along `axis`. None if every rank holds all."""

    @cached_property
    def before_steps(self) -> Box:
        """The start of an index whose next item selects steps."""
        return (_ALL,) * self.axis

    def shape_with(self, steps: int) -> Shape:
        return self.along(self.sink.grid.shape, steps)

    def along(self, values: Sequence[Any], value: Any) -> tuple[Any, ...]:
        """`values`, one for each axis, with `value` for the axis of the steps."""
        return (*values[: self.axis], value, *values[self.axis + 1 :])

    def align_units(self) -> None:
        """Let the sink's units end where slabs do, if it can. Then none of their cells travels."""
        for axis in sorted(self.partition.axes) if self.partition else ():
            assert self.partition is not None
            edges = as_array(self.partition.grid.edges[axis])
            self.sink.cut_at(axis, edges[edges < self.partition.shape[axis]])

    def one_step_of(self, grid: Grid) -> Grid:
        return Grid(self.along(grid.shape, 1), self.along(grid.edges, range(2)))


class Patch(NamedTuple):
    """The cells of a unit that one rank holds. Both boxes take all steps."""

    rank: int
    in_unit: Box
    in_slab: Box


class Unit(NamedTuple):
    where: Overlap
    """Its place in the sink's grid, in the first step."""
    patches: list[Patch]


@dataclass(eq=False)
class Lane:
    """This rank's part in writing some units of a track."""

    track: Track
    units: list[Unit]
    sent: list[tuple[int, Box]] = field(default_factory=list)
    """The boxes of this rank's slab that other ranks need, each with that rank."""
    is_exchanged: bool = False
    """Whether any rank sends cells."""
    step_bytes: int = 0
    """The memory that a step takes on the busiest rank, for messages and encoded units."""
    _kept: list[Array] = field(default_factory=list)
    """For each unit, the steps that wait for the rest of their chunk."""
    _kept_span: Span | None = None

    @property
    def kept_bytes(self) -> int:
        if self._kept_span is None:
            return 0
        axis = self.track.axis
        return self._kept_span.size * sum(k.nbytes // k.shape[axis] for k in self._kept)

    def batch(self, blocks: list[Array], count: int, *, drain: bool) -> list[tuple[Overlap, Array]]:
        """The units to write now, given a block of the next `count` steps for each of `units`.

        Where a chunk spans several steps they are kept back until it is complete or `drain` is
        set, so that a transaction writes each chunk once.
        """
        track, batch = self.track, []
        edges, front = track.sink.grid.edges[track.axis], track.before_steps
        for span in project(range(track.length, track.length + count), edges) if blocks else ():
            some = blocks if span.size == count else [b[(*front, span.outer)] for b in blocks]
            depth = int(edges[span.block + 1] - edges[span.block])
            assert isinstance(span.inner, slice)
            is_due = span.inner.stop == depth or drain
            if self._kept_span is None and is_due:
                batch += self._placed(span, some)
                continue
            self._keep(span, some, depth)
            if is_due:
                batch += self._release()
        return batch + self._release() if drain else batch

    def _keep(self, span: Span, blocks: list[Array], depth: int) -> None:
        track, first = self.track, self._kept_span or span
        if self._kept_span is None:
            self._kept = [np.empty(track.along(b.shape, depth), track.dtype) for b in blocks]
        for kept, block in zip(self._kept, blocks, strict=True):
            kept[(*track.before_steps, span.inner)] = block
        assert isinstance(first.inner, slice) and isinstance(span.inner, slice)
        start, stop = first.inner.start, span.inner.stop
        self._kept_span = Span(
            span.block, slice(start, stop, 1), slice(0, stop - start), stop - start
        )

    def _release(self) -> list[tuple[Overlap, Array]]:
        span, kept, self._kept_span, self._kept = self._kept_span, self._kept, None, []
        if span is None:
            return []
        return self._placed(span, [k[(*self.track.before_steps, span.inner)] for k in kept])

    def _placed(self, span: Span, blocks: list[Array]) -> list[tuple[Overlap, Array]]:
        along = self.track.along
        return [(along(u.where, span), block) for u, block in zip(self.units, blocks, strict=True)]


def plan_lanes(steps: Steps, tracks: Sequence[Track], count: int) -> list[Lane]:
    """The lanes of all tracks, for writes of `count` steps. Collective."""
    lanes: list[Lane] = []

    def ask() -> dict[int, list[tuple[int, Box]]]:
        wanted = defaultdict(list)
        for salt, track in enumerate(tracks):
            lanes.extend(_lanes_of(track, count, steps, salt))
        for number, lane in enumerate(lanes):
            for unit in lane.units:
                for patch in unit.patches:
                    if patch.rank != steps.rank:
                        wanted[patch.rank].append((number, patch.in_slab))
        return wanted

    def measure() -> list[tuple[int, bool]]:
        for rank, boxes in sorted(asked.items()):
            for number, box in boxes:
                lanes[number].sent.append((rank, box))
        return [(_step_bytes(lane, steps.rank), bool(lane.sent)) for lane in lanes]

    asked = steps.route(ask)
    for lane, of_ranks in zip(lanes, zip(*steps.from_all(measure), strict=True), strict=True):
        lane.step_bytes = max(nbytes for nbytes, _ in of_ranks)
        lane.is_exchanged = any(sends for _, sends in of_ranks)
    return lanes


def _lanes_of(track: Track, count: int, steps: Steps, salt: int) -> Iterator[Lane]:
    track.align_units()
    grid = track.one_step_of(track.sink.grid)
    cells, writers = whole(grid.shape), 1 if isinstance(track.sink, LibrarySink) else steps.size
    nbytes = math.prod(grid.shape) * count * track.dtype.itemsize
    parts = -(-nbytes // (writers * ROUND_BYTES))
    slabs = track.partition and replace(
        track.partition, grid=track.one_step_of(track.partition.grid)
    )
    if slabs is not None and writers > 1:
        owned = owned_units(grid, cells, cells, slabs, steps.rank, salt)
        shares = [owned.share(part, parts) for part in range(parts)]
    else:
        first = (steps.rank + salt) % writers
        own = list(grid.overlaps(cells))[first::writers] if steps.rank < writers else []
        shares = [own[len(own) * n // parts : len(own) * (n + 1) // parts] for n in range(parts)]
    for share in shares:
        yield Lane(track, [Unit(w, _patches(track, slabs, w, steps.rank)) for w in share])


def _patches(track: Track, slabs: Partition | None, where: Overlap, rank: int) -> list[Patch]:
    if slabs is None:
        return [Patch(rank, (), track.along(outer_of(where), _ALL))]
    return [
        Patch(holder, track.along(outer_of(part), _ALL), track.along(inner_of(part), _ALL))
        for holder, part in slabs.holders(cells_of(outer_of(where)))
    ]


def shape_of(track: Track, box: Box, count: int) -> Shape:
    """The shape of `count` steps of a patch's box."""
    return tuple(count if a == track.axis else p.stop - p.start for a, p in enumerate(box))


def _step_bytes(lane: Lane, rank: int) -> int:
    track, sink = lane.track, lane.track.sink
    is_encoded = isinstance(sink, PackedSink) and sink.unit_bytes is None
    cells = sum(
        math.prod(span.size for span in unit.where)
        for unit in lane.units
        if is_encoded or any(patch.rank != rank for patch in unit.patches)
    )
    sent = sum(math.prod(shape_of(track, box, 1)) for _, box in lane.sent)
    return max(cells, sent) * track.dtype.itemsize
