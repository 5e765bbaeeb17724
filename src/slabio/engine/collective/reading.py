"""The collective read: every rank gets its slab of a source."""

from __future__ import annotations

import math
from functools import partial

from slabio import activity
from slabio.engine.source import Source, allocate, read_into
from slabio.geometry.grid import Grid, common_part, outer_of
from slabio.geometry.index import Array, Box, cells_of
from slabio.geometry.partition import Partition
from slabio.parallel.comm import Steps
from slabio.parallel.exchange import ROUND_BYTES, Streams, transfer
from slabio.parallel.scratch import Scratch

_TOLERATED_AMPLIFICATION = 1.5
"""If the ranks would read the data more often than this, they exchange cells instead."""
_SMALL = 2**16
"""An array of up to this many bytes is never worth an exchange."""


def read_slab(
    steps: Steps, source: Source, partition: Partition, out: Array | None = None
) -> Array:
    """Read this rank's slab into `out`, which may have any strides, or a new array. Collective.

    Each rank reads its own slab, unless slabs cut across the stored blocks, so that every rank
    would decode most blocks only to keep a sliver. Then each block is read by one rank, and its
    cells are sent to the ranks that need them.
    """
    schema = source.schema
    activity.count("data", schema.nbytes)

    def start() -> tuple[Array, Grid | None]:
        slab = allocate(partition.local_shape(steps.rank), schema.dtype) if out is None else out
        if (tiles := tiles_to_deal(steps, source, partition)) is not None:
            return slab, tiles
        read_into(source, cells_of(partition.box(steps.rank)), slab)
        return slab, None

    slab, tiles = steps.agree(start)
    if tiles is not None:
        count, scratch = math.prod(tiles.counts), Scratch()
        for first in range(0, count, steps.size):
            boxes = [tiles.nth_box(n) for n in range(first, min(first + steps.size, count))]
            deal = partial(_read_and_deal, source, partition, boxes, steps.rank, slab, scratch)
            transfer(steps, schema.dtype, deal, scratch)
    return slab


def tiles_to_deal(
    steps: Steps, source: Source, partition: Partition, per_rank: int = 1
) -> Grid | None:
    """Return the tiles that the ranks read in turn, or None if each can read its own slab."""
    schema = source.schema
    if steps.size == 1 or not partition.axes or schema.nbytes <= _SMALL:
        return None
    grain = source.grain()
    if partition.grid.amplification(grain) <= _TOLERATED_AMPLIFICATION:
        return None
    nbytes = min(ROUND_BYTES, -(-schema.nbytes // (steps.size * per_rank)))
    return grain.coarsened(max(nbytes // schema.dtype.itemsize, 1))


def _read_and_deal(
    source: Source, partition: Partition, boxes: list[Box], rank: int, slab: Array, scratch: Scratch
) -> tuple[Streams, Streams]:
    """Do the read of one round, in which rank ``r`` reads ``boxes[r]``; return the streams."""
    mine = partition.box(rank)
    awaited = {reader: slab[common_part(box, mine)] for reader, box in enumerate(boxes)}
    incoming = {reader: [part] for reader, part in awaited.items() if part.size}
    if rank >= len(boxes):
        return {}, incoming
    holders = dict(partition.holders(cells_of(boxes[rank])))
    parts = [(outer_of(o), awaited[rank] if r == rank else None) for r, o in holders.items()]
    dealt = source.deal(boxes[rank], parts, scratch)
    return {holder: [part] for holder, part in zip(holders, dealt, strict=True)}, incoming
