"""The schedule of a write: which rank writes which units, in which round, and which cells travel.

Each variable is a *track*. A rank's share of a track is cut into *lanes*, and the lanes of all
tracks are packed into *rounds* of bounded memory. All tracks share a round's messages, so the
number of collective calls follows the bytes, and not the number of variables.

A track that grows by steps is scheduled for one step. Every step has the same units, so that
schedule serves for all of them.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import field
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from slabio.engine.sink import Allocator, LibrarySink, PackedSink, Sink
from slabio.engine.source import Source
from slabio.geometry.grid import Grid, Overlap, inner_of, outer_of
from slabio.geometry.index import (
    Array,
    Box,
    Indices,
    Key,
    Shape,
    are_ranges,
    as_array,
    as_key,
    cells_of,
    compose,
    is_whole,
    lengths,
    sort_for_reading,
    whole,
)
from slabio.geometry.owners import Units, owned_units
from slabio.geometry.partition import Partition
from slabio.parallel.comm import Team
from slabio.structs import dataclass, replace

ROUND_BYTES = 32 * 2**20
"""The most bytes of values, encoded or not, that a rank holds in one round."""
_UNIT_BYTES = ROUND_BYTES // 4096
"""What a unit counts for in a round besides its values, so that a round has few enough units."""
_LONGER_FOR_VIEWS = 8
"""How many times longer a round is if it writes straight from the slabs.

Such a round takes no memory, and ends only so that the ranks learn of progress and failures. On
several hosts there is none, because all bytes travel to the writers.
"""
_SMALL = 2**18
"""A variable of up to this many bytes is written with one call, if its sink allows that."""

Keys: TypeAlias = tuple[Key, ...]
Blocks: TypeAlias = Mapping[str, Array]
"""This rank's values of the tracks that lie in memory, by name."""


@dataclass(frozen=True, eq=False)
class Slabs:
    """A distributed array as the engine sees it: the partition, and this rank's slab."""

    partition: Partition
    local: Array
    box: Box
    """The box of the global array that `local` covers."""

    def with_axis(self, axis: int) -> Slabs:
        box = (*self.box[:axis], slice(0, 1), *self.box[axis:])
        return Slabs(self.partition.with_axis(axis, 1), np.expand_dims(self.local, axis), box)


@dataclass(frozen=True, eq=False)
class Placement:
    """Cell ``target[i]`` of the stored variable gets cell ``order[i]`` of the data."""

    target: Indices
    """The cells to write, strictly ascending on each axis."""
    order: Indices


@dataclass(eq=False)
class Track:
    """A variable on its way into a file.

    Its values lie in the slabs of `partition`, or are read from `source`. With neither, every rank
    holds them all.
    """

    name: str
    sink: Sink
    placement: Placement
    dtype: np.dtype[Any]
    """The type of the given values."""
    partition: Partition | None = None
    source: Source | None = None
    convert: Callable[[Array], Array] | None = None
    """Turns given values into stored ones, if they differ."""
    stored_itemsize: int = 0
    tiles: Grid | None = None
    """The boxes of whole units in which a source is read, if they are chosen already."""
    is_located: bool = False
    """Whether the source needs no look into a file, so that rank 0 need not send it to all."""
    is_whole: bool = False
    """Whether the schedule has found it so small that it is one unit, for `Sink.write_whole`."""

    @property
    def itemsize(self) -> int:
        """The size of a given or a stored cell, whichever is larger."""
        return max(self.dtype.itemsize, self.stored_itemsize, 1)

    @property
    def cells(self) -> int:
        return math.prod(map(len, self.placement.target))

    @property
    def grid(self) -> Grid:
        """The units that are scheduled."""
        return self.sink.grid

    @cached_property
    def unit_bytes(self) -> int:
        return math.prod(self.sink.grid.largest_block) * self.itemsize

    @property
    def is_encoded_first(self) -> bool:
        """Whether a unit must be encoded before it can be given a place in the file."""
        return isinstance(self.sink, PackedSink) and self.sink.unit_bytes is None

    @property
    def is_ordered(self) -> bool:
        return isinstance(self.sink, PackedSink) and self.sink.ordered

    def writers(self, ranks: int) -> int:
        """Return how many of the first ranks can write its units."""
        return 1 if isinstance(self.sink, LibrarySink) else ranks

    def values_in(self, blocks: Blocks) -> Array:
        return blocks[self.name]

    def extend(self, root: Allocator) -> None:
        """Lengthen the stored variable, if it grows, before units are placed in it."""

    def with_steps(self, values: Sequence[Any], steps: Any = slice(None)) -> tuple[Any, ...]:
        """Return a subscript or shape of the schedule as it is for a write of many steps."""
        return tuple(values)

    def align_units(self) -> None:
        """Let the sink's units end where slabs do, if it can. Then none of their cells travels."""
        for axis in sorted(self.partition.axes) if self.partition else ():
            assert self.partition is not None
            target, order = self.placement.target[axis], self.placement.order[axis]
            if is_whole(order, len(target)):
                edges = as_array(self.partition.grid.edges[axis])
                self.sink.cut_at(axis, as_array(compose(target, edges[edges < len(target)])))


class GrowingTrack(Track):
    """A variable that grows along `axis`, by steps that are in memory and in their stored type.

    `length` counts its steps, with those being written. The slabs are not cut along `axis`.
    """

    def __init__(
        self,
        name: str,
        sink: Sink,
        axis: int,
        length: int,
        dtype: np.dtype[Any],
        partition: Partition | None,
    ) -> None:
        self.axis, self.length, self._extended = axis, length, -1
        self.before_steps = (slice(None),) * axis
        """The start of a subscript whose next item selects steps."""
        cells = whole(self.with_steps(sink.grid.shape, 1))
        slabs = partition and replace(partition, grid=self._one_step_of(partition.grid))
        super().__init__(name, sink, Placement(cells, cells), dtype, slabs)

    @property
    def grid(self) -> Grid:
        return self._one_step_of(self.sink.grid)

    def with_steps(self, values: Sequence[Any], steps: Any = slice(None)) -> tuple[Any, ...]:
        return (*values[: self.axis], steps, *values[self.axis + 1 :])

    def extend(self, root: Allocator) -> None:
        if self._extended != self.length:
            root.extend(self.name, self.shape_with(self.length))
            self._extended = self.length

    def shape_with(self, steps: int) -> Shape:
        return self.with_steps(self.sink.grid.shape, steps)

    def _one_step_of(self, grid: Grid) -> Grid:
        return Grid(self.with_steps(grid.shape, 1), self.with_steps(grid.edges, range(2)))


class Patch(NamedTuple):
    """The cells of a unit that one rank holds."""

    rank: int
    in_unit: Box
    in_slab: Keys


class Spread(NamedTuple):
    """Where the cells of a unit lie that is no box of its owner's slab."""

    shape: Shape
    """The shape of the assembled patches, which hold the cells in ascending order."""
    patches: list[Patch]
    order: Keys | None
    """The positions of the unit's cells in the assembled patches, unless that is their order."""


@dataclass(eq=False)
class Lane:
    """The units of a track that this rank writes in one round."""

    track: Track
    tile: Keys
    """The part of this rank's values, or of the source, that `places` refer to."""
    units: list[Overlap]
    places: list[Box | Spread]
    """For each unit, its box in the tile, or else where its cells lie."""


@dataclass(eq=False)
class Round:
    """This rank's part in the work between two agreements of all ranks."""

    lanes: list[Lane]
    held_bytes: int = 0
    """The memory that its values take, beyond the caller's arrays."""
    sent: list[tuple[int, Track, Keys]] = field(default_factory=list)
    """The parts of this rank's slabs that other ranks need, each with that rank."""
    moved_bytes: int = 0
    """The most that any rank sends or receives."""
    has_objects: bool = False
    """Whether any rank may send cells that have no fixed size, such as text."""

    def __add__(self, other: Round) -> Round:
        return Round(
            self.lanes + other.lanes,
            self.held_bytes + other.held_bytes,
            self.sent + other.sent,
            self.moved_bytes + other.moved_bytes,
            self.has_objects or other.has_objects,
        )


class _Share(NamedTuple):
    """A part of a rank's work. Its lanes are made only when due, since units take much memory."""

    weight: int
    """How much of a round it fills, in bytes."""
    held_bytes: int
    lane: Callable[..., Lane]
    is_divisible: bool = False
    """Whether ``lane(n, count)`` makes the lane number ``n`` of ``count`` equal ones."""


def schedule(team: Team, tracks: Sequence[Track], nbytes: int, count: int = 1) -> Iterator[Round]:
    """Yield this rank's rounds, as many on every rank. Collective.

    A round holds up to `ROUND_BYTES` of values. It holds up to `nbytes` if that is less, or if it
    spares reading a source's chunks twice. Growing tracks are expected to get `count` steps a time.
    """
    limit = max(min(nbytes, ROUND_BYTES), 1)
    shares: list[_Share] = []
    groups = [shares]

    def least_rounds() -> int:
        turns = itertools.count()
        for salt, track in enumerate(tracks):
            shares.extend(_shares_of(track, team, nbytes, count, salt, turns))
        return -(-sum(share.weight for share in shares) // limit)

    def group() -> int:
        groups[:] = _grouped(shares, limit, least)
        return len(groups)

    least = team.most(least_rounds)
    for number in range(least if least <= 1 else team.most(group)):
        yield _round(team, tracks, groups[number] if number < len(groups) else [])


def _grouped(shares: Sequence[_Share], limit: int, rounds: int) -> Iterator[list[_Share]]:
    """Pack shares into about `rounds` equal groups, so that no rank idles while others work."""
    even = max(-(-sum(share.weight for share in shares) // rounds), 1)
    group, weight = list[_Share](), 0
    for share in shares:
        parts = -(-share.weight // even) if share.is_divisible else 1
        for part in range(parts):
            if group and weight + share.weight // parts > min(limit, even * 3 // 2):
                yield group
                group, weight = [], 0
            lane = partial(share.lane, part, parts) if share.is_divisible else share.lane
            group.append(_Share(share.weight // parts, share.held_bytes // parts, lane))
            weight += share.weight // parts
    if group:
        yield group


def _round(team: Team, tracks: Sequence[Track], shares: Sequence[_Share]) -> Round:
    """Make the lanes of a round, and tell the other ranks which cells they need. Collective."""
    result = Round([], sum(share.held_bytes for share in shares))
    numbers = {track: n for n, track in enumerate(tracks) if track.partition and team.size > 1}
    received = 0

    def ask() -> dict[int, list[tuple[int, Keys]]]:
        nonlocal received
        result.lanes = [lane for share in shares if (lane := share.lane()).units]
        wanted = defaultdict(list)
        for lane in filter(lambda lane: lane.track in numbers, result.lanes):
            for place in lane.places:
                for patch in place.patches if isinstance(place, Spread) else ():
                    if patch.rank != team.rank:
                        wanted[patch.rank].append((numbers[lane.track], patch.in_slab))
                        received += _bytes_of(lane.track, patch.in_slab)
        return wanted

    def answer(asked: Mapping[int, list[tuple[int, Keys]]]) -> int:
        result.sent = [(rank, tracks[n], keys) for rank in asked for n, keys in asked[rank]]
        return max(received, sum(_bytes_of(track, keys) for _, track, keys in result.sent))

    if numbers:
        result.moved_bytes = team.route(ask, answer)
        result.has_objects = any(track.dtype.hasobject for track in numbers)
    else:
        team.agree(ask)
    return result


def _bytes_of(track: Track, keys: Keys) -> int:
    return math.prod(lengths(cells_of(track.with_steps(keys, slice(0, 1))))) * track.dtype.itemsize


def _shares_of(
    track: Track, team: Team, nbytes: int, count: int, salt: int, turns: Iterator[int]
) -> Iterator[_Share]:
    """Yield this rank's shares of a track. `turns` deals tiles to the ranks across all tracks."""
    if not (size := track.cells * track.itemsize):
        return
    if size <= _SMALL and _can_be_whole(track):
        track.is_whole, held = True, 0 if track.source is None and team.hosts == 1 else size
        if team.rank == (0 if track.source is None else next(turns) % team.size):
            tile = tuple(map(as_key, track.placement.order))
            yield _Share(held + _UNIT_BYTES, held, partial(Lane, track, tile, [()], []))
        return
    track.align_units()
    if track.partition and not (track.is_ordered or isinstance(track.sink, LibrarySink)):
        yield from _shares_in_place(track, track.partition, team, count, salt)
    else:
        yield from _shares_in_turn(track, team, nbytes, count, turns)


def _can_be_whole(track: Track) -> bool:
    """Tell whether one rank can write a track with one call, without cutting it into units."""
    target, order = track.placement.target, track.placement.order
    return (
        track.partition is None
        and not isinstance(track, GrowingTrack)
        and track.sink.takes_whole(target)
        and all(map(is_whole, order, map(len, target)))
    )


def _weight(nbytes: int, units: int, ranks: int, *, is_held: bool) -> int:
    return units * _UNIT_BYTES + (nbytes if is_held else (ranks > 1) * nbytes // _LONGER_FOR_VIEWS)


def _shares_in_place(
    track: Track, slabs: Partition, team: Team, count: int, salt: int
) -> Iterator[_Share]:
    """Give each unit to a rank that holds cells of it, so only those that straddle slabs move."""
    target, order, slab = track.placement.target, track.placement.order, slabs.box(team.rank)
    units = owned_units(track.grid, target, order, slabs, team.rank, salt)

    def lane(part: int = 0, parts: int = 1) -> Lane:
        return _lane_of_slabs(track, slabs, order, units.share(part, parts), team.rank)

    if len(units):
        largest = math.prod(max(span.size for span in spans) for spans in units.spans)
        nbytes = len(units) * largest * track.itemsize * count
        is_held = track.is_encoded_first or team.hosts > 1 or not _lie_within(units, order, slab)
        weight = _weight(nbytes, len(units), team.size, is_held=is_held)
        yield _Share(weight, nbytes * is_held, lane, is_divisible=True)


def _lie_within(units: Units, order: Indices, slab: Box) -> bool:
    """Tell whether every unit that touches this rank's slab lies wholly within it."""
    return all(
        is_whole(index, len(index))
        and all(part.start <= span.outer.start and span.outer.stop <= part.stop for span in spans)
        for index, spans, part in zip(order, units.spans, slab, strict=True)
    )


def _shares_in_turn(
    track: Track, team: Team, nbytes: int, count: int, turns: Iterator[int]
) -> Iterator[_Share]:
    """Deal tiles of units to the ranks in turn, in C order. Rank 0 gets all of a `LibrarySink`."""
    # A coordinate is not worth dealing out, and its owner must read the chunk that an append fills.
    is_tiny = track.source is None and track.cells * track.itemsize * count <= _UNIT_BYTES
    writers = 1 if is_tiny and not track.is_ordered else track.writers(team.size)
    is_view = not (track.partition or track.source) and are_ranges(track.placement.order)
    # A lone process writes a unit as soon as it is encoded.
    is_held = not is_view or team.hosts > 1 or (track.is_encoded_first and team.size > 1)
    if is_held or team.size > 1:
        tiles = track.tiles or tiles_of(track, nbytes, team.size, count)
    else:
        units = track.grid.within(track.placement.target)
        tiles = units.coarsened(math.prod(units.largest_block) * ROUND_BYTES // _UNIT_BYTES)
    cells = math.prod(tiles.largest_block)
    held = cells * track.itemsize * count
    units_a_tile = -(-cells // max(math.prod(track.grid.largest_block), 1))
    weight = _weight(held, units_a_tile, team.size, is_held=is_held)
    for number in range(math.prod(tiles.counts)):
        if (number if track.is_ordered else next(turns)) % writers == team.rank:
            lane = partial(lane_of_tile, track, tiles, number, team.rank)
            # Ordered units get their places rank after rank, so a round takes one tile of each.
            yield _Share(ROUND_BYTES if track.is_ordered else weight, held * is_held, lane)


def tiles_of(track: Track, nbytes: int, ranks: int, count: int = 1) -> Grid:
    """Return the tiles, each a box of whole units, in which the values are read or fetched.

    They grow as large as `nbytes` only if that avoids reading the source's chunks twice.
    """
    sink, slabs, order = track.sink, track.partition, track.placement.order
    cell_bytes = track.itemsize * count * (sink.growth if isinstance(sink, PackedSink) else 1)
    usual = min(nbytes, ROUND_BYTES) // cell_bytes
    # Slabs that follow one another in C order, and each fit in a round, need not travel.
    is_in_order = slabs and slabs.axes == (0,) and all(map(is_whole, order, slabs.shape))
    if slabs and is_in_order and track.is_ordered and math.prod(slabs.grid.largest_block) <= usual:
        return slabs.grid
    units = track.grid.within(track.placement.target)
    fair = -(-track.cells // track.writers(ranks))
    tiles = units.coarsened(min(usual, fair))
    if track.source is None or track.is_ordered or math.prod(tiles.counts) == 1:
        return tiles
    grain, most = track.source.grain().within(order), min(nbytes // cell_bytes, fair)
    covering = units.covering(grain.largest_block, most)
    choices = [tiles, covering.coarsened(min(usual, fair)), covering.coarsened(most)]
    return min(choices, key=lambda choice: max(choice.amplification(grain), 1.1))


def lane_of_tile(track: Track, tiles: Grid, number: int, rank: int) -> Lane:
    """Return the lane of the units in one of `tiles`."""
    positions = cells_of(tiles.nth_box(number))
    cells = tuple(map(compose, track.placement.order, positions))
    units = list(track.grid.overlaps(tuple(map(compose, track.placement.target, positions))))
    if track.partition:
        return _lane_of_slabs(track, track.partition, cells, units, rank)
    tile = track.with_steps([as_key(index) for index in cells])
    return Lane(track, tile, units, [track.with_steps(outer_of(unit)) for unit in units])


def _lane_of_slabs(
    track: Track, slabs: Partition, cells: Indices, units: list[Overlap], rank: int
) -> Lane:
    """Return the lane for `units`, whose outer slices are positions among the data's `cells`."""
    slab, places = slabs.box(rank), list[Box | Spread]()
    frames = [
        (index.start - part.start, part.stop - part.start)
        for index, part in zip(cells, slab, strict=True)
        if isinstance(index, range) and index.step == 1
    ]
    for unit in units:
        box = [
            slice(start, start + span.size)
            for span, (offset, length) in zip(unit, frames, strict=False)
            if 0 <= (start := span.outer.start + offset) <= length - span.size
        ]
        if len(box) == len(slab):  # The unit is a box inside this rank's slab.
            places.append(track.with_steps(box))
            continue
        wanted = tuple(map(compose, cells, cells_of(outer_of(unit))))
        ascending, back = zip(*map(sort_for_reading, wanted), strict=True)
        patches = [
            Patch(holder, track.with_steps(outer_of(part)), track.with_steps(inner_of(part)))
            for holder, part in slabs.holders(ascending)
        ]
        is_sorted = all(map(is_whole, back, lengths(ascending)))
        places.append(
            Spread(lengths(ascending), patches, None if is_sorted else (*map(as_key, back),))
        )
    return Lane(track, (slice(None),) * len(slab), units, places)
