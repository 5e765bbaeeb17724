"""Where the values of a round's units come from: this rank's memory, other ranks, or a source."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import field
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from slabio.engine.collective.schedule import Blocks, Keys, Lane, Round, Spread
from slabio.engine.native import kernels
from slabio.engine.overlap import overlapped_map
from slabio.engine.source import Source, check_fits, read_into
from slabio.engine.stored import Encoded
from slabio.geometry.grid import Overlap, covers
from slabio.geometry.index import (
    Array,
    Box,
    Indices,
    Shape,
    are_runs,
    cells_of,
    lengths,
    take,
    view,
)
from slabio.parallel import exchange
from slabio.parallel.comm import Team
from slabio.parallel.exchange import Streams, Transfer
from slabio.parallel.scratch import Arena, Scratch
from slabio.structs import dataclass


@dataclass(eq=False)
class Patchwork:
    """A block whose cells are not yet assembled: they lie in the slab and in received messages.

    The thread that writes the block assembles it. So it is copied only once, into that core's
    cache, and while other ranks are writing.
    """

    shape: Shape
    dtype: np.dtype[Any]
    order: Keys | None
    """The positions of the block's cells in the assembled patches, unless that is their order."""
    patches: list[tuple[Box, Array]] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


UnitValues: TypeAlias = Array | Patchwork | Encoded
Values: TypeAlias = Sequence[UnitValues]
Pending: TypeAlias = Sequence[tuple[Overlap, UnitValues]]


def steps_in(block: UnitValues, steps: Box) -> UnitValues:
    """Return some steps of a block. The last slice of `steps` selects them."""
    if isinstance(block, np.ndarray):
        return block[steps]
    assert isinstance(block, Patchwork)
    patches, axis = [(box, cells[steps]) for box, cells in block.patches], len(steps) - 1
    shape = (*block.shape[:axis], patches[0][1].shape[axis], *block.shape[axis + 1 :])
    return Patchwork(shape, block.dtype, block.order, patches)


def assembled(blocks: Values, scratch: Scratch) -> list[Array]:
    """Return the blocks as arrays, in a buffer that the next call with `scratch` reuses."""
    loose = [block for block in blocks if isinstance(block, Patchwork) and len(block.patches) > 1]
    buffers = dict(zip(loose, _with_patches(loose, "assembled", scratch), strict=True))

    def array_of(block: Patchwork) -> Array:
        cells = buffers.get(block, block.patches[0][1])
        return cells if block.order is None else take(cells, block.order)

    return [array_of(b) if isinstance(b, Patchwork) else np.asarray(b) for b in blocks]


def _with_patches(blocks: Sequence[Patchwork], name: str, scratch: Scratch) -> list[Array]:
    """Return an array for each block, filled with the patches that it has so far."""
    if not blocks:
        return []
    buffers = scratch.mixed(name, [(block.shape, block.dtype) for block in blocks], align=64)
    for block, buffer in zip(blocks, buffers, strict=True):
        kernels.copy_all([(buffer, *patch, None) for patch in block.patches])
    return buffers


def _cut(lane: Lane, tile: Array) -> list[Array]:
    boxes: list[Any] = lane.places
    return [tile] if lane.track.is_whole else [view(tile, box) for box in boxes]


def _read_lanes(lanes: Sequence[Lane], arena: Arena) -> list[Values]:
    """Read the units of lanes whose tracks have sources. The results last until the next call."""
    arena.reset()
    read, requests = partial(_read_lane, arena=arena), _source_of(lanes[0]).access().requests
    return overlapped_map(read, lanes, requests) if requests else list(map(read, lanes))


def _source_of(lane: Lane) -> Source:
    assert lane.track.source is not None
    return lane.track.source


def _read_lane(lane: Lane, arena: Arena) -> Values:
    """Return each unit's stored bytes if they would not change, and else its values."""
    source, sink, cells = _source_of(lane), lane.track.sink, cells_of(lane.tile)

    def read(indices: Indices) -> Array:
        check_fits(lengths(indices), lane.track.dtype)
        read_into(source, indices, out := arena.array("tile", lengths(indices), lane.track.dtype))
        return out

    if lane.track.convert or (form := sink.chunk_form()) is None or not are_runs(cells):
        return _cut(lane, read(cells))
    boxes = [tuple(c[span.outer] for c, span in zip(cells, u, strict=True)) for u in lane.units]
    whole = [number for number, unit in enumerate(lane.units) if covers(sink.grid, unit)]
    found = source.stored_chunks([boxes[number] for number in whole], form, arena)
    stored = {number: chunk for number, chunk in zip(whole, found, strict=True) if chunk}
    if 2 * len(stored) < len(boxes):
        return [stored.get(n, block) for n, block in enumerate(_cut(lane, read(cells)))]
    return [stored.get(number) or read(box) for number, box in enumerate(boxes)]


class RoundValues:
    """The values of a round's lanes. Those of other ranks' slabs arrive in `exchange`."""

    def __init__(
        self,
        team: Team,
        current: Round,
        blocks: Blocks,
        count: int,
        scratch: Scratch,
        arena: Arena,
    ) -> None:
        self._arena = arena
        self._team, self._blocks, self._count, self._scratch = team, blocks, count, scratch
        self._lanes, self._rounds = current.lanes, exchange.rounds_for(current.moved_bytes * count)
        self._awaited: dict[int, list[tuple[Patchwork, Box]]] = defaultdict(list)
        self._of_slabs = {
            lane: self._in_slabs(lane) for lane in self._lanes if lane.track.partition
        }
        if self._rounds:
            outgoing = defaultdict(list)
            for rank, track, keys in current.sent:
                outgoing[rank].append(take(track.values_in(blocks), keys))
            self._transfer = Transfer(
                team, outgoing, self._incoming(), scratch, has_objects=current.has_objects
            )
            self._transfer.pack(0, self._rounds)

    def exchange(self) -> None:
        """Send and receive. It must directly follow the collective call that made these cells."""
        if self._rounds:
            self._transfer.send(self._rounds)

    def __iter__(self) -> Iterator[tuple[Lane, Values]]:
        """Yield each lane with the values of its units. Sources are read now."""
        lazy = [lane for lane in self._lanes if lane.track.source is not None]
        of_sources = dict(zip(lazy, _read_lanes(lazy, self._arena), strict=True)) if lazy else {}
        for lane in self._lanes:
            if (values := self._of_slabs.get(lane) or of_sources.get(lane)) is None:
                values = _cut(lane, take(lane.track.values_in(self._blocks), lane.tile))
            yield lane, values

    def _in_slabs(self, lane: Lane) -> Values:
        track, slab = lane.track, lane.track.values_in(self._blocks)
        values: list[Array | Patchwork] = []
        for place in lane.places:
            if not isinstance(place, Spread):
                values.append(slab[place])
                continue
            block = Patchwork(track.with_steps(place.shape, self._count), track.dtype, place.order)
            for rank, in_unit, in_slab in place.patches:
                if rank == self._team.rank:
                    block.patches.append((in_unit, take(slab, in_slab)))
                else:
                    self._awaited[rank].append((block, in_unit))
            values.append(block)
        return values

    def _incoming(self) -> Streams:
        """Return the arrays that receive each rank's cells, and make them patches of their blocks.

        They lie back to back, so they are the message buffer. But a large block receives its cells
        in place, since assembling it later would take twice its memory.
        """
        awaited = [(r, *patch) for r in sorted(self._awaited) for patch in self._awaited[r]]
        large = list({block: 0 for _, block, _ in awaited if block.nbytes > exchange.ROUND_BYTES})
        buffers = dict(zip(large, _with_patches(large, "large", self._scratch), strict=True))
        for block, buffer in buffers.items():
            block.patches = [((), buffer)]
        wanted = [
            ([len(range(n)[part]) for n, part in zip(block.shape, box, strict=True)], block.dtype)
            for _, block, box in awaited
            if block not in buffers
        ]
        patches, incoming = iter(self._scratch.mixed("patches", wanted)), defaultdict(list)
        for rank, block, box in awaited:
            incoming[rank].append(buffers[block][box] if block in buffers else next(patches))
            if block not in buffers:
                block.patches.append((box, incoming[rank][-1]))
        return incoming
