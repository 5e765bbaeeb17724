"""The collective read: every rank gets its slab of a source."""

from __future__ import annotations

import math
from functools import partial

from slabio.engine.source import Source, allocate, check_fits, read_into
from slabio.geometry.grid import Grid, common_part, outer_of
from slabio.geometry.index import Array, Box, cells_of, lengths
from slabio.geometry.partition import Partition
from slabio.parallel.comm import Steps
from slabio.parallel.exchange import ROUND_BYTES, Streams, transfer
from slabio.parallel.scratch import Scratch

_TOLERATED_AMPLIFICATION = 1.5
_SMALL = 2**16


def read_slab(steps: Steps, source: Source, partition: Partition) -> Array:
    """Each rank reads its own slab, unless slabs cut across the way the data is stored.

    Then every rank would read and decode most blocks only to keep a sliver. Instead each block
    is read once, by the ranks in turn, and its cells are sent to where they belong.
    """
    schema = source.schema

    def start() -> tuple[Array, Grid | None]:
        slab = allocate(partition.local_shape(steps.rank), schema.dtype)
        if steps.size > 1 and partition.axes and schema.nbytes > _SMALL:
            grain = source.grain()
            if partition.grid.amplification(grain) > _TOLERATED_AMPLIFICATION:
                nbytes = min(ROUND_BYTES, -(-schema.nbytes // steps.size))
                return slab, grain.coarsened(max(nbytes // schema.dtype.itemsize, 1))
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


def _read_and_deal(
    source: Source, partition: Partition, boxes: list[Box], rank: int, slab: Array, scratch: Scratch
) -> tuple[Streams, Streams]:
    """One round, in which rank ``r`` reads ``boxes[r]``."""
    outgoing, incoming, mine = {}, {}, partition.box(rank)
    if rank < len(boxes):
        cells = cells_of(boxes[rank])
        check_fits(lengths(cells), slab.dtype)
        parts = dict(partition.holders(cells))
        shapes = {r: [span.size for span in part] for r, part in parts.items() if r != rank}
        rooms = dict(
            zip(shapes, scratch.arrays("dealt", [*shapes.values()], slab.dtype), strict=True)
        )
        outgoing = {holder: [room] for holder, room in rooms.items()}
        rooms[rank] = slab[common_part(boxes[rank], mine)]
        source.deal(boxes[rank], [(outer_of(part), rooms[r]) for r, part in parts.items()], scratch)
    for reader, box in enumerate(boxes):
        if reader != rank and (part := slab[common_part(box, mine)]).size:
            incoming[reader] = [part]
    return outgoing, incoming
