"""Routing the values of a save to the rank that writes each unit, round by round."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from slabio.engine.collective.fetching import Patchwork, fetch, joined
from slabio.engine.sink import Batch, DirectSink, LibrarySink, PackedSink, Sink
from slabio.engine.source import MemorySource, Source, read_tile
from slabio.engine.threads import batched
from slabio.geometry.grid import Grid, Overlap, outer_of
from slabio.geometry.index import (
    Array,
    Box,
    Indices,
    are_ranges,
    as_array,
    as_key,
    cells_of,
    compose,
    is_whole,
    lengths,
    take,
    view,
)
from slabio.geometry.owners import Units, owned_units
from slabio.geometry.partition import Partition
from slabio.parallel.comm import Steps
from slabio.parallel.scratch import Scratch

ROUND_BYTES = 32 * 2**20
"""The most bytes of values, encoded or not, that a rank holds in one round."""
_VIEWS_AT_ONCE = 4096
"""The most units in a round of a single process, whose blocks are all views."""
_LONGER_FOR_VIEWS = 8
"""How many times longer a round is if all its blocks are views of the slab.

Such a round takes no memory, and ends only so that the ranks learn of progress and failures.
"""

Round: TypeAlias = Sequence[tuple[Overlap, Array | Patchwork]]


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

    def data_at(self, box: Box) -> Indices:
        """Return the cells of the data that go to the positions `box` of `target`."""
        return tuple(map(compose, self.order, cells_of(box)))


def feed(
    steps: Steps, data: Slabs | Source, sink: Sink, placement: Placement, nbytes: int
) -> Iterator[Round]:
    """Yield this rank's units with their values, in rounds of about `nbytes`. Collective.

    All ranks get the same number of rounds, some of which may be empty.
    """
    if 0 in lengths(placement.target):
        return iter(())
    if steps.size == 1 and are_ranges(placement.order) and isinstance(data, Slabs | MemorySource):
        values = data.local if isinstance(data, Slabs) else data.values
        return _feed_views(values, sink.grid, placement)
    in_turn = isinstance(sink, LibrarySink) or _is_ordered(sink)
    if isinstance(data, Slabs) and not in_turn:
        return _feed_in_place(steps, data, sink, placement, nbytes)
    return _feed_in_turn(steps, data, sink, placement, nbytes)


def tiles_for(
    data: Slabs | Source, sink: Sink, placement: Placement, nbytes: int, ranks: int
) -> Grid:
    """Return the tiles, each a box of whole units, in which the values are read or fetched.

    They grow as large as `nbytes` only if that avoids reading the source's chunks twice.
    """
    itemsize = itemsize_of(data)
    units = sink.grid.within(placement.target)
    itemsize *= sink.growth if isinstance(sink, PackedSink) else 1
    if isinstance(data, Slabs) and _is_ordered(sink) and _follow_in_order(data, placement):
        slabs = data.partition.grid
        # Slabs that fit in one round need not travel.
        if math.prod(slabs.largest_block) * itemsize <= min(nbytes, ROUND_BYTES):
            return slabs
    most = min(nbytes // itemsize, -(-math.prod(units.shape) // _writers(sink, ranks)))
    tiles = units.coarsened(min(most, ROUND_BYTES // itemsize))
    if isinstance(data, Slabs | MemorySource) or _is_ordered(sink):
        return tiles
    grain = data.grain().within(placement.order)
    covering = units.covering(grain.largest_block, most)
    choices = [
        tiles,
        covering.coarsened(min(most, ROUND_BYTES // itemsize)),
        covering.coarsened(most),
    ]
    return min(choices, key=lambda choice: max(choice.amplification(grain), 1.1))


def itemsize_of(data: Slabs | Source) -> int:
    return max(data.local.itemsize if isinstance(data, Slabs) else data.schema.dtype.itemsize, 1)


def _is_ordered(sink: Sink) -> bool:
    return isinstance(sink, PackedSink) and sink.ordered


def _follow_in_order(data: Slabs, placement: Placement) -> bool:
    """Tell whether the slabs, rank after rank, are the cells to be written in C order."""
    return data.partition.axes == (0,) and all(
        is_whole(order, n) for order, n in zip(placement.order, data.partition.shape, strict=True)
    )


def _writers(sink: Sink, ranks: int) -> int:
    return 1 if isinstance(sink, LibrarySink) else ranks


def _feed_views(values: Array, grid: Grid, placement: Placement) -> Iterator[Batch]:
    """Feed a single process with views of its array.

    Views take no memory, so rounds can be long, and threads seldom wait at the end of one.
    """
    wanted = take(values, [as_key(index) for index in placement.order])
    units = grid.overlaps(placement.target)
    return batched(((unit, view(wanted, outer_of(unit))) for unit in units), _VIEWS_AT_ONCE)


def _own_units(sink: Sink, partition: Partition, placement: Placement, rank: int) -> Units:
    """Return the units that `rank` writes, after aligning the sink's units with the slabs."""
    # A unit that ends where a slab does needs no cell from another rank.
    for axis in sorted(partition.axes):
        target, order = placement.target[axis], placement.order[axis]
        if is_whole(order, len(target)):
            edges = as_array(partition.grid.edges[axis])
            sink.cut_at(axis, as_array(compose(target, edges[edges < len(target)])))
    return owned_units(sink.grid, placement.target, placement.order, partition, rank)


def _feed_in_place(
    steps: Steps, data: Slabs, sink: Sink, placement: Placement, nbytes: int
) -> Iterator[Round]:
    """Feed each unit to a rank that holds cells of it. Only units that straddle slabs move."""
    units = steps.agree(partial(_own_units, sink, data.partition, placement, steps.rank))
    if isinstance(sink, DirectSink) and _are_views(units, placement, data.box):
        nbytes *= _LONGER_FOR_VIEWS
    per_round = max(nbytes // max(math.prod(sink.grid.largest_block) * data.local.itemsize, 1), 1)
    rounds = steps.most(lambda: -(-len(units) // per_round))
    scratch = Scratch()
    for turn in range(rounds):
        share = steps.agree(partial(units.share, turn, rounds))
        wanted = partial(_cells_of_units, placement, share)
        blocks = fetch(steps, data.partition, data.local, wanted, scratch)
        yield list(zip(share, blocks, strict=True))


def _are_views(units: Units, placement: Placement, slab: Box) -> bool:
    """Tell whether every unit that touches this rank's slab lies wholly within it."""
    return all(
        is_whole(order, len(order))
        and all(part.start <= span.outer.start and span.outer.stop <= part.stop for span in spans)
        for order, spans, part in zip(placement.order, units.spans, slab, strict=True)
    )


def _cells_of_units(placement: Placement, units: Sequence[Overlap]) -> list[Indices]:
    return [placement.data_at(outer_of(unit)) for unit in units]


def _feed_in_turn(
    steps: Steps, data: Slabs | Source, sink: Sink, placement: Placement, nbytes: int
) -> Iterator[Batch]:
    """Feed tiles of units to the ranks in turn, in C order.

    This serves data that is read from a source, and sinks that need their units in order.
    """
    tiles = steps.agree(partial(tiles_for, data, sink, placement, nbytes, steps.size))
    count, writers = math.prod(tiles.counts), _writers(sink, steps.size)
    scratch = Scratch()
    for first in range(0, count, writers):
        mine = steps.rank < writers and first + steps.rank < count
        boxes = [tiles.nth_box(first + steps.rank)] if mine else []
        boxes = [box for box in boxes if 0 not in lengths(cells_of(box))]  # A slab may be empty.
        yield _get_tiles(steps, data, sink.grid, placement, boxes, scratch)


def _get_tiles(
    steps: Steps,
    data: Slabs | Source,
    grid: Grid,
    placement: Placement,
    boxes: list[Box],
    scratch: Scratch,
) -> Batch:
    """Read or fetch this rank's tiles of one round, and cut them into units. Collective."""

    def wanted() -> list[Indices]:
        return [placement.data_at(box) for box in boxes]

    if isinstance(data, Slabs):
        fetched = fetch(steps, data.partition, data.local, wanted, scratch)
        tiles = steps.agree(lambda: joined(fetched, scratch))
    elif isinstance(data, MemorySource):
        tiles = steps.agree(lambda: [take(data.values, list(map(as_key, i))) for i in wanted()])
    else:
        tiles = steps.agree(lambda: [read_tile(data, indices, scratch) for indices in wanted()])
    return steps.agree(
        lambda: [
            (unit, view(tile, outer_of(unit)))
            for box, tile in zip(boxes, tiles, strict=True)
            for unit in itertools.product(
                *grid.project(tuple(map(compose, placement.target, cells_of(box))))
            )
        ]
    )
