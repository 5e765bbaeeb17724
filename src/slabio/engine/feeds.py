"""Feeds: how the values of a save reach the rank that owns each unit, round by round."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from slabio.engine.sink import LibrarySink, PackedSink, Sink
from slabio.engine.source import MemorySource, Source, read
from slabio.geometry.grid import Grid, Overlap, outer_of
from slabio.geometry.index import Array, Box, Indices, as_key, cells_of, compose, lengths, take
from slabio.geometry.owners import owned_units
from slabio.geometry.partition import Partition
from slabio.parallel.comm import Steps
from slabio.parallel.exchange import fetch

ROUND_BYTES = 32 * 2**20
"""The values that a rank has in hand, encoded or not, at a time."""

Batch: TypeAlias = list[tuple[Overlap, Array]]


@dataclass(frozen=True, eq=False)
class Slabs:
    """An array of which each rank holds a part."""

    partition: Partition
    local: Array


@dataclass(frozen=True, eq=False)
class Placement:
    """Cell ``target[i]`` of the stored variable gets cell ``order[i]`` of the data."""

    target: Indices
    """Strictly ascending."""
    order: Indices

    def data_at(self, box: Box) -> Indices:
        return tuple(map(compose, self.order, cells_of(box)))


def feed(
    steps: Steps, data: Slabs | Source, sink: Sink, placement: Placement, nbytes: int
) -> Iterator[Batch]:
    """This rank's units with their values. Collective: all ranks get as many batches."""
    if 0 in lengths(placement.target):
        return iter(())
    in_turn = isinstance(sink, LibrarySink) or (isinstance(sink, PackedSink) and sink.ordered)
    if isinstance(data, Slabs) and not in_turn:
        return _feed_in_place(steps, data, sink.grid, placement, nbytes)
    writers = 1 if isinstance(sink, LibrarySink) else steps.size
    return _feed_in_turn(steps, data, sink.grid, placement, nbytes, writers)


def _feed_in_place(
    steps: Steps, data: Slabs, grid: Grid, placement: Placement, nbytes: int
) -> Iterator[Batch]:
    """Units stay with a rank that holds their cells; only the cells of straddlers travel."""
    units = steps.agree(
        lambda: owned_units(grid, placement.target, placement.order, data.partition, steps.rank)
    )
    per_round = max(nbytes // max(math.prod(grid.largest_block) * data.local.itemsize, 1), 1)
    rounds = steps.most(lambda: -(-len(units) // per_round))
    for turn in range(rounds):
        share = steps.agree(partial(units.share, turn, rounds))
        wanted = partial(_cells_of_units, placement, share)
        yield list(zip(share, fetch(steps, data.partition, data.local, wanted), strict=True))


def _cells_of_units(placement: Placement, units: Sequence[Overlap]) -> list[Indices]:
    return [placement.data_at(outer_of(unit)) for unit in units]


def _feed_in_turn(
    steps: Steps, data: Slabs | Source, grid: Grid, placement: Placement, nbytes: int, writers: int
) -> Iterator[Batch]:
    """Boxes of whole units are dealt to the writers in C order, and each is got in one piece."""
    tiles = steps.agree(partial(_tiles, data, grid, placement, nbytes, writers))
    count = math.prod(tiles.counts)
    for first in range(0, count, writers):
        mine = steps.rank < writers and first + steps.rank < count
        boxes = [tiles.nth_box(first + steps.rank)] if mine else []
        # No name holds the tile here, so it is freed before the next is read.
        yield _get_tiles(steps, data, grid, placement, boxes)


def _tiles(
    data: Slabs | Source, grid: Grid, placement: Placement, nbytes: int, writers: int
) -> Grid:
    itemsize = data.local.itemsize if isinstance(data, Slabs) else data.schema.dtype.itemsize
    units = grid.within(placement.target)
    cells = min(nbytes // max(itemsize, 1), -(-math.prod(units.shape) // writers))
    if isinstance(data, Source) and not isinstance(data, MemorySource):
        units = units.covering(data.grain().within(placement.order).largest_block, cells)
    return units.coarsened(cells)


def _get_tiles(
    steps: Steps, data: Slabs | Source, grid: Grid, placement: Placement, boxes: list[Box]
) -> Batch:
    def wanted() -> list[Indices]:
        return [placement.data_at(box) for box in boxes]

    if isinstance(data, Slabs):
        tiles = fetch(steps, data.partition, data.local, wanted)
    elif isinstance(data, MemorySource):
        tiles = steps.agree(lambda: [take(data.values, list(map(as_key, i))) for i in wanted()])
    else:
        tiles = steps.agree(lambda: [read(data, indices) for indices in wanted()])
    return steps.agree(
        lambda: [
            (unit, tile[(*outer_of(unit), ...)])
            for box, tile in zip(boxes, tiles, strict=True)
            for unit in itertools.product(
                *grid.project(tuple(map(compose, placement.target, cells_of(box))))
            )
        ]
    )
