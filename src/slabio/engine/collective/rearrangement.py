"""A transfer between the ranks' own blocks and the slabs of a partition, planned once.

Each rank works out which slabs hold its cells and tells their holders. So a rank knows only the
cells of its block and of its slab, however scattered they are.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

import numpy as np

from slabio.geometry.grid import inner_of, outer_of
from slabio.geometry.index import (
    Array,
    Indices,
    are_ranges,
    as_key,
    cells_of,
    compose,
    lengths,
    put,
    take,
)
from slabio.geometry.partition import Partition
from slabio.geometry.parts import Segment
from slabio.parallel.comm import Team
from slabio.parallel.exchange import ROUND_BYTES, Streams, transfer
from slabio.parallel.scratch import Scratch

Pieces: TypeAlias = Mapping[int, Sequence[Indices]]
"""For each rank, the cells of a local array that go to it or come from it."""


@dataclass(frozen=True, eq=False)
class Rearrangement:
    """The plan of which cells go between which ranks. It can be run in both directions."""

    in_block: Pieces
    """For each rank, the cells of this rank's block that lie in that rank's slab."""
    in_slab: Pieces
    """For each rank, the cells of this rank's slab that lie in that rank's block."""
    scattered_axis: int | None
    most_cells: int
    """The number of cells in the pieces of the busiest rank."""
    _scratch: Scratch = field(default_factory=Scratch)

    @classmethod
    def plan(
        cls,
        team: Team,
        partition: Partition,
        segments: Callable[[], Iterable[tuple[Segment, ...]]],
        scattered_axis: int | None,
    ) -> Rearrangement:
        """Plan the transfer of the cells of this rank's block that `segments` lists. Collective."""
        in_block: dict[int, list[Indices]] = defaultdict(list)

        def ask() -> Pieces:
            asked = defaultdict(list)
            for piece in segments():
                cells, places = zip(*piece, strict=True)
                for holder, overlap in partition.holders(cells):
                    rank = holder if partition.axes else team.rank
                    in_block[rank].append(tuple(map(compose, places, cells_of(outer_of(overlap)))))
                    asked[rank].append(cells_of(inner_of(overlap)))
            return asked

        in_slab = team.route(ask)
        most = team.most(lambda: max(_count(in_block), _count(in_slab)))
        return cls(dict(in_block), in_slab, scattered_axis, most)

    def to_slab(self, team: Team, block: Array, slab: Array) -> None:
        """Copy the cells of every rank's block into the slabs. Collective."""
        self._move(team, block, self.in_block, slab, self.in_slab)

    def to_block(self, team: Team, slab: Array, block: Array) -> None:
        """Copy the cells that every rank's block needs out of the slabs. Collective."""
        self._move(team, slab, self.in_slab, block, self.in_block)

    def _move(
        self, team: Team, source: Array, sent: Pieces, target: Array, received: Pieces
    ) -> None:
        # Scattered cells have no view. They pass through buffers, which rounds keep small.
        nbytes = 0 if self.scattered_axis is None else self.most_cells * source.itemsize
        rounds = max(-(-nbytes // ROUND_BYTES), 1)
        buffered: list[tuple[Indices, Array]] = []

        def place(piece: Indices) -> Array:
            if are_ranges(piece):
                return take(target, [*map(as_key, piece)])
            buffered.append((piece, np.empty(lengths(piece), target.dtype)))
            return buffered[-1][1]

        def streams(turn: int) -> tuple[Streams, Streams]:
            share = partial(self._share, turn, rounds)
            return (
                {r: [take(source, [*map(as_key, share(p))]) for p in s] for r, s in sent.items()},
                {r: [place(share(p)) for p in some] for r, some in received.items()},
            )

        for turn in range(rounds):
            transfer(team, source.dtype, partial(streams, turn), self._scratch)
            while buffered:
                piece, values = buffered.pop()
                put(target, [*map(as_key, piece)], values)

    def _share(self, turn: int, rounds: int, piece: Indices) -> Indices:
        """Return one round's fraction of a piece. Sender and receiver cut at the same cells."""
        if (axis := self.scattered_axis) is None:
            return piece
        count = len(piece[axis])
        some = piece[axis][count * turn // rounds : count * (turn + 1) // rounds]
        return (*piece[:axis], some, *piece[axis + 1 :])


def _count(pieces: Pieces) -> int:
    return sum(math.prod(lengths(piece)) for some in pieces.values() for piece in some)
