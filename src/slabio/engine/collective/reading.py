"""The collective read: every rank gets its slab of a source.

Each rank reads its own slab, unless slabs cut across the stored blocks, so that every rank would
decode most blocks only to keep a sliver. Then the array is cut into tiles of whole blocks. In each
round every rank reads one tile, and sends its cells to the ranks that need them.
"""

from __future__ import annotations

from functools import partial

from slabio import activity
from slabio.engine.source import Source, allocate, read_into
from slabio.geometry.grid import common_part, outer_of
from slabio.geometry.index import Array, Box, cells_of, lengths
from slabio.geometry.partition import Partition
from slabio.parallel.comm import Team
from slabio.parallel.exchange import ROUND_BYTES, Streams, transfer
from slabio.parallel.scratch import Scratch

_TOLERATED_AMPLIFICATION = 1.5
"""If the ranks would read the data more often than this, they exchange cells instead."""
_SMALL = 2**16
"""An array of up to this many bytes is never worth an exchange."""
_TILES_AHEAD = 4
"""A rank that reads ahead gets at least so many tiles, so that one more adds little memory."""


def read_slab(team: Team, source: Source, partition: Partition, out: Array | None = None) -> Array:
    """Read this rank's slab into `out`, which may have any strides, or a new array. Collective."""

    def start() -> SlabRead:
        (slab := SlabRead(team, source, partition, out)).read()
        return slab

    return team.agree(start).finish(Scratch())


class SlabRead:
    """A collective read in two halves: `read`, which any thread may run, and then `finish`.

    With `ahead`, the first half also reads the tiles that this rank is to send, so that the second
    touches no file. Arrays are allocated here, by the caller's thread, whose freed memory they
    can reuse.
    """

    def __init__(
        self,
        team: Team,
        source: Source,
        partition: Partition,
        out: Array | None = None,
        *,
        ahead: bool = False,
    ) -> None:
        self._team, self._source, self._partition, self._out = team, source, partition, out
        self._box = partition.box(team.rank)
        self._tiles = self._tiles_to_deal(_TILES_AHEAD if ahead else 1)
        self._buffers: list[tuple[Box, Array]] = []
        if not self._tiles:
            self._buffers = [(self._box, self._slab())]
        elif ahead:
            mine, dtype = self._tiles[team.rank :: team.size], source.schema.dtype
            self._buffers = [(box, allocate(lengths(cells_of(box)), dtype)) for box in mine]

    def read(self) -> None:
        """Do all that needs no other rank."""
        for box, buffer in self._buffers:
            read_into(self._source, cells_of(box), buffer)

    def finish(self, scratch: Scratch) -> Array:
        """Return the slab, and keep no array. Collective."""
        team, schema = self._team, self._source.schema
        activity.count("data", schema.nbytes)
        if not self._tiles:
            return self._buffers.pop()[1]
        slab = team.agree(self._slab)
        for first in range(0, len(self._tiles), team.size):
            boxes = self._tiles[first : first + team.size]
            transfer(team, schema.dtype, partial(self._deal, boxes, slab, scratch), scratch)
        return slab

    def _slab(self) -> Array:
        shape = lengths(cells_of(self._box))
        return allocate(shape, self._source.schema.dtype) if self._out is None else self._out

    def _tiles_to_deal(self, per_rank: int) -> list[Box]:
        """Return the tiles that the ranks read in turn, or none if each can read its own slab."""
        schema, ranks = self._source.schema, self._team.size
        if ranks == 1 or not self._partition.axes or schema.nbytes <= _SMALL:
            return []
        grain = self._source.grain()
        if self._partition.grid.amplification(grain) <= _TOLERATED_AMPLIFICATION:
            return []
        nbytes = min(ROUND_BYTES, -(-schema.nbytes // (ranks * per_rank)))
        return list(grain.coarsened(max(nbytes // schema.dtype.itemsize, 1)).boxes())

    def _deal(self, boxes: list[Box], slab: Array, scratch: Scratch) -> tuple[Streams, Streams]:
        """Return what to send and to receive in a round in which rank ``r`` reads ``boxes[r]``."""
        rank = self._team.rank
        awaited = {reader: slab[common_part(box, self._box)] for reader, box in enumerate(boxes)}
        incoming = {reader: [part] for reader, part in awaited.items() if part.size}
        if rank >= len(boxes):
            return {}, incoming
        holders = dict(self._partition.holders(cells_of(boxes[rank])))
        own = {rank: awaited[rank]} if awaited[rank].flags.c_contiguous else {}
        parts = [(outer_of(overlap), own.get(holder)) for holder, overlap in holders.items()]
        if self._buffers:
            tile = self._buffers.pop(0)[1]
            dealt = [tile[place] for place, _ in parts]
        else:
            dealt = self._source.deal(boxes[rank], parts, scratch)
        return {holder: [part] for holder, part in zip(holders, dealt, strict=True)}, incoming
