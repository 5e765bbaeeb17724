"""A transfer between the ranks' own blocks and the slabs of a partition, planned once.

Each rank works out which slabs hold its cells and tells their holders. So a rank knows only the
cells of its blocks and of its slab, however scattered they are. One plan serves every field of a
grid, and fields that move together share their messages.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from slabio.engine.native.kernels import Copy, copy_all
from slabio.geometry.index import Array, Key, Shape, take
from slabio.geometry.partition import Partition
from slabio.geometry.parts import Part
from slabio.geometry.pieces import Pieces, cut_part
from slabio.parallel.comm import Runs, Team
from slabio.parallel.exchange import ROUND_BYTES
from slabio.parallel.scratch import Scratch

_MOST_FORMS = 64
"""For so many forms of field, the subscripts of all pieces are kept."""


class FieldForm(NamedTuple):
    """How the axes of a field, and of its blocks, relate to those of the layout."""

    axes: tuple[int | None, ...]
    """For each axis of the field, that of the layout. None is one that the layout lacks."""
    shape: Shape
    has_halo: bool = True


class Field(NamedTuple):
    """The arrays of one field on this rank."""

    form: FieldForm
    blocks: Sequence[Array]
    slab: Array


class _Piece(NamedTuple):
    block: int
    subscript: tuple[Key, ...]
    shape: Shape
    cells: int


_ByRank = dict[int, list[_Piece]]


class _Route(NamedTuple):
    """The pieces of one form of field."""

    own: list[tuple[int, tuple[Key, ...], tuple[Key, ...]]]
    """Those that stay on this rank: the block, and the subscripts in it and in the slab."""
    in_blocks: list[_ByRank]
    """For each round, those that travel."""
    in_slab: list[_ByRank]


class Rearrangement:
    """The plan of which cells go between which ranks. Making one is collective.

    It is for the cells that are `owned`, or else for all cells of the blocks. `scattered` is the
    axis along which any rank has scattered indices.
    """

    def __init__(
        self, team: Team, part: Part, partition: Partition, scattered: int | None, *, owned: bool
    ) -> None:
        self.team, self._scattered, self._halo = team, scattered, np.array(part.halo)[:, 0]

        def ask() -> dict[int, Pieces]:
            self._in_blocks, asked = cut_part(part, partition, team.rank, owned=owned)
            return asked.by_rank()

        def count() -> int:
            named = [p._replace(ranks=np.full_like(p.ranks, r)) for r, p in sorted(asked.items())]
            self.in_slab = Pieces.joined([self._in_blocks.where(slice(0)), *named])
            ends = self._in_blocks, self.in_slab
            return max(int(end.sizes[end.ranks != team.rank].prod(1).sum()) for end in ends)

        asked = team.route(ask)
        self._most_cells, self._shape = team.most(count), part.shape
        self.scratch = Scratch()
        self.route = functools.lru_cache(_MOST_FORMS)(self._route)
        self.gaps = functools.lru_cache(_MOST_FORMS)(self._gaps)

    def rounds_for(self, fields: Sequence[Field]) -> int:
        """Return the rounds in which the busiest rank's cells travel. All ranks get one result."""
        depth = sum(math.prod(field.form.shape) * field.slab.itemsize for field in fields)
        return -(-self._most_cells * depth // (max(math.prod(self._shape), 1) * ROUND_BYTES))

    def _gaps(self, form: FieldForm, shape: Shape) -> Array:
        """Return the read-only mask of the cells that no block has, for a slab of `shape`."""
        mask = np.ones([1 if a is None else n for a, n in zip(form.axes, shape, strict=True)], bool)
        for subscript in self.in_slab.subscripts(form.axes, self._scattered):
            mask[subscript] = False
        return np.broadcast_to(mask, shape)

    def _route(self, form: FieldForm, rounds: int) -> _Route:
        lacking = [axis for axis in range(len(self._shape)) if axis not in form.axes]
        ends = []
        for end, shift in ((self._in_blocks, self._halo * (not form.has_halo)), (self.in_slab, 0)):
            end = end._replace(starts=end.starts - shift).where(~end.is_wrapped[:, lacking].any(1))
            end.sizes[:, lacking] = 1
            ends.append(end.by_rank())
        own = [self._listed(end.pop(self.team.rank, None), form) for end in ends]
        in_blocks, in_slab = (
            [
                {r: self._listed(p.share(n, rounds, self._scattered), form) for r, p in end.items()}
                for n in range(rounds)
            ]
            for end in ends
        )
        pairs = zip(*own, strict=True)
        return _Route([(a.block, a.subscript, b.subscript) for a, b in pairs], in_blocks, in_slab)

    def _listed(self, pieces: Pieces | None, form: FieldForm) -> list[_Piece]:
        if pieces is None:
            return []
        shapes = np.tile(form.shape, (len(pieces.ranks), 1))
        for column, axis in enumerate(form.axes):
            if axis is not None:
                shapes[:, column] = pieces.sizes[:, axis]
        subscripts, cells = pieces.subscripts(form.axes, self._scattered), shapes.prod(1).tolist()
        return [
            *map(_Piece, pieces.blocks.tolist(), subscripts, map(tuple, shapes.tolist()), cells)
        ]


class Move:
    """One run of a `Rearrangement`, for any number of fields: into the slabs, or out of them.

    Making it copies the cells that stay on this rank and packs the first message. That must be the
    work of a collective call, which `finish` directly follows. `in_place` is the subscript of the
    block that the slab is a view of, if it is one.
    """

    def __init__(
        self,
        plan: Rearrangement,
        fields: Sequence[Field],
        *,
        to_slab: bool,
        in_place: tuple[slice, ...] | None = None,
    ) -> None:
        self._team, self._scratch, self._to_slab = plan.team, plan.scratch, to_slab
        self._rounds = plan.rounds_for(fields)
        routed = [(field, plan.route(field.form, self._rounds)) for field in fields]
        self._raw = [pair for pair in routed if not pair[0].slab.dtype.hasobject]
        self._objects = [pair for pair in routed if pair[0].slab.dtype.hasobject]
        for (_, blocks, slab), route in routed:
            if to_slab:
                copy_all([(slab, there, blocks[n], here) for n, here, there in route.own])
            else:
                own = [piece for piece in route.own if not in_place or piece[1] != in_place]
                copy_all([(blocks[n], here, slab, there) for n, here, there in own])
        if self._rounds:
            self._pack(0)

    def finish(self) -> None:
        """Send and receive. Collective."""
        for turn in range(self._rounds):
            if turn:
                self._team.agree(partial(self._pack, turn))
            self._team.swap(self._sent, self._received)
            for copies in self._unpacking:
                copy_all(copies)
            for field, route in self._objects:
                self._send_objects(field, route, turn)

    def _end(
        self, field: Field, route: _Route, turn: int, *, sends: bool
    ) -> tuple[Sequence[Array], _ByRank]:
        """Return the arrays that this rank sends from or receives into, and their pieces."""
        if sends == self._to_slab:
            return field.blocks, route.in_blocks[turn]
        return [field.slab], route.in_slab[turn]

    def _pack(self, turn: int) -> None:
        self._sent, packing = self._message(turn, sends=True)
        self._received, self._unpacking = self._message(turn, sends=False)
        for copies in packing:
            copy_all(copies)

    def _message(self, turn: int, *, sends: bool) -> tuple[Runs, list[list[Copy]]]:
        """Return a round's buffer, and for each field the copies into it or out of it."""
        ends = [(f.slab.dtype, *self._end(f, route, turn, sends=sends)) for f, route in self._raw]
        sizes = np.zeros(self._team.size, np.int64)
        for dtype, _, by_rank in ends:
            for rank, pieces in by_rank.items():
                sizes[rank] += sum([piece.cells for piece in pieces]) * dtype.itemsize
        runs = Runs.in_turn(self._scratch.bytes(sends, int(sizes.sum())), sizes)
        offsets, buffer, copies = runs.starts.tolist(), runs.buffer, defaultdict(list)
        for dtype, arrays, by_rank in ends:
            some, itemsize = copies[dtype], dtype.itemsize
            for rank, pieces in by_rank.items():
                offset = offsets[rank]
                for block, subscript, shape, cells in pieces:
                    packed, array = np.ndarray(shape, dtype, buffer, offset), arrays[block]
                    offset += cells * itemsize
                    some.append(
                        (packed, None, array, subscript)
                        if sends
                        else (array, subscript, packed, None)
                    )
                offsets[rank] = offset
        return runs, list(copies.values())

    def _send_objects(self, field: Field, route: _Route, turn: int) -> None:
        """Move cells that have no fixed size, such as text, as pickled arrays. Collective."""
        sources, sent = self._end(field, route, turn, sends=True)
        targets, awaited = self._end(field, route, turn, sends=False)
        received = self._team.route(
            lambda: {r: [take(sources[p.block], p.subscript) for p in s] for r, s in sent.items()}
        )
        for rank, pieces in awaited.items():
            for piece, values in zip(pieces, received[rank], strict=True):
                targets[piece.block][piece.subscript] = values
