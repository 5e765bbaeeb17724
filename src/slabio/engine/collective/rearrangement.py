"""A transfer between the ranks' own blocks and the slabs of a partition, planned once.

Each rank works out which slabs hold its cells and tells their holders. So a rank knows only the
cells of its blocks and of its slab, however scattered they are. One plan serves every field of a
grid, and fields that move together share their messages.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from slabio.engine.native.kernels import copy_all
from slabio.geometry.index import Array, Key, Shape, take
from slabio.geometry.partition import Partition
from slabio.geometry.parts import Part
from slabio.geometry.pieces import Pieces, cut_part
from slabio.parallel.comm import Runs, Team
from slabio.parallel.exchange import ROUND_BYTES
from slabio.parallel.scratch import Scratch

MOST_FORMS = 64
"""For so many forms of field, a layout keeps what it has worked out."""


class FieldForm(NamedTuple):
    """How the axes of a field, and of its blocks, relate to those of the layout."""

    axes: tuple[int | None, ...]
    """For each axis of the field, that of the layout. None is one that the layout lacks."""
    shape: Shape
    has_halo: bool = True

    def shapes_of(self, sizes: Array) -> list[Shape]:
        """Return the field's shape in each box of a table with a column for each layout axis."""
        shapes = np.tile(self.shape, (len(sizes), 1))
        for column, axis in enumerate(self.axes):
            if axis is not None:
                shapes[:, column] = sizes[:, axis]
        return [*map(tuple, shapes.tolist())]


class FieldArrays(NamedTuple):
    """The arrays of one field on this rank."""

    form: FieldForm
    blocks: Sequence[Array]
    slab: Array


class _Piece(NamedTuple):
    block: int
    subscript: tuple[Key, ...]
    shape: Shape


_ByRank = dict[int, list[_Piece]]


class _Route(NamedTuple):
    """The pieces of one form of field."""

    own: list[tuple[int, tuple[Key, ...], tuple[Key, ...]]]
    """Those that stay on this rank: the block, and the subscripts in it and in the slab."""
    in_blocks: list[_ByRank]
    """For each round, those that travel."""
    in_slab: list[_ByRank]


_Kinds = tuple[tuple[FieldForm, np.dtype[Any]], ...]
"""The form and the type of each field that shares a message."""


class _Message(NamedTuple):
    runs: Runs
    pieces: list[list[tuple[int, tuple[Key, ...], Array]]]
    """For each field and piece: the block, the subscript in it, and the place in the buffer."""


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

        def count(asked: Mapping[int, Pieces]) -> int:
            named = [p._replace(ranks=np.full_like(p.ranks, r)) for r, p in sorted(asked.items())]
            self.in_slab = Pieces.joined([self._in_blocks.where(slice(0)), *named])
            ends = self._in_blocks, self.in_slab
            return max(int(end.sizes[end.ranks != team.rank].prod(1).sum()) for end in ends)

        self._most_cells, self._shape = team.route(ask, count), part.shape
        self._scratch = Scratch()
        self.message = functools.lru_cache(MOST_FORMS)(self._message)
        self.route = functools.lru_cache(MOST_FORMS)(self._route)
        self.gaps = functools.lru_cache(MOST_FORMS)(self._gaps)

    def rounds_for(self, fields: Sequence[FieldArrays]) -> int:
        """Return the rounds in which the busiest rank's cells travel. All ranks get one result."""
        depth = sum(math.prod(field.form.shape) * field.slab.itemsize for field in fields)
        return -(-self._most_cells * depth // (max(math.prod(self._shape), 1) * ROUND_BYTES))

    def _gaps(self, form: FieldForm, shape: Shape) -> Array:
        """Return the read-only mask of the cells that no block has, for a slab of `shape`."""
        mask = np.ones([1 if a is None else n for a, n in zip(form.axes, shape, strict=True)], bool)
        for subscript in self.in_slab.subscripts(form.axes, self._scattered):
            mask[subscript] = False
        return np.broadcast_to(mask, shape)

    def _message(self, kinds: _Kinds, turn: int, rounds: int, of_blocks: bool) -> _Message:
        """Lay out one round's cells of the blocks, or else of the slab, in a reused buffer."""
        routes = [self.route(form, rounds) for form, _ in kinds]
        ends = [(route.in_blocks if of_blocks else route.in_slab)[turn] for route in routes]
        sizes = np.zeros(self.team.size, np.int64)
        for (_, dtype), by_rank in zip(kinds, ends, strict=True):
            for rank, pieces in by_rank.items():
                sizes[rank] += sum(math.prod(piece.shape) for piece in pieces) * dtype.itemsize
        held = self._scratch.nbytes
        runs = Runs.in_turn(self._scratch.bytes(of_blocks, int(sizes.sum())), sizes)
        if self._scratch.nbytes != held:  # Earlier messages would keep the old buffer alive.
            self.message.cache_clear()
        offsets, message = runs.starts.tolist(), _Message(runs, [[] for _ in kinds])
        for (_, dtype), by_rank, placed in zip(kinds, ends, message.pieces, strict=True):
            for rank, pieces in by_rank.items():
                for block, subscript, shape in pieces:
                    packed = np.ndarray(shape, dtype, runs.buffer, offsets[rank])
                    placed.append((block, subscript, packed))
                    offsets[rank] += packed.nbytes
        return message

    def _route(self, form: FieldForm, rounds: int) -> _Route:
        lacking = [axis for axis in range(len(self._shape)) if axis not in form.axes]
        ends = []
        for end, shift in ((self._in_blocks, self._halo * (not form.has_halo)), (self.in_slab, 0)):
            kept = np.flatnonzero(~end.is_wrapped[:, lacking].any(1))
            end = end._replace(starts=end.starts - shift).where(kept)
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
        subscripts = pieces.subscripts(form.axes, self._scattered)
        return [*map(_Piece, pieces.blocks.tolist(), subscripts, form.shapes_of(pieces.sizes))]


class Passage:
    """One run of a `Rearrangement`, for any number of fields: into the slabs, or out of them.

    Making it copies the cells that stay on this rank and packs the first message. That must be the
    work of a collective call, which `finish` directly follows. `in_place` is the subscript of the
    block that the slab is a view of, if it is one.
    """

    def __init__(
        self,
        plan: Rearrangement,
        fields: Sequence[FieldArrays],
        *,
        to_slab: bool,
        in_place: tuple[slice, ...] | None = None,
    ) -> None:
        self._plan, self._team, self._to_slab = plan, plan.team, to_slab
        self._rounds = plan.rounds_for(fields)
        self._raw = [field for field in fields if not field.slab.dtype.hasobject]
        self._objects = [field for field in fields if field.slab.dtype.hasobject]
        for form, blocks, slab in fields:
            route = plan.route(form, self._rounds)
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
            self._team.swap(self._sent, self._received.runs)
            for field, pieces in zip(self._raw, self._received.pieces, strict=True):
                arrays = self._arrays(field, sends=False)
                copy_all([(arrays[n], subscript, packed, None) for n, subscript, packed in pieces])
            for field in self._objects:
                self._send_objects(field, turn)

    def _arrays(self, field: FieldArrays, *, sends: bool) -> Sequence[Array]:
        """Return the arrays of a field that this rank sends from, or receives into."""
        return field.blocks if sends == self._to_slab else [field.slab]

    def _pack(self, turn: int) -> None:
        kinds = tuple([(field.form, field.slab.dtype) for field in self._raw])
        ends = [self._plan.message(kinds, turn, self._rounds, end) for end in (True, False)]
        sent, self._received = ends if self._to_slab else ends[::-1]
        self._sent = sent.runs
        for field, pieces in zip(self._raw, sent.pieces, strict=True):
            arrays = self._arrays(field, sends=True)
            copy_all([(packed, None, arrays[n], subscript) for n, subscript, packed in pieces])

    def _send_objects(self, field: FieldArrays, turn: int) -> None:
        """Move cells that have no fixed size, such as text, as pickled arrays. Collective."""
        sources, targets = self._arrays(field, sends=True), self._arrays(field, sends=False)
        route = self._plan.route(field.form, self._rounds)
        ends = route.in_blocks[turn], route.in_slab[turn]
        sent, awaited = ends if self._to_slab else ends[::-1]

        def cells() -> dict[int, list[Array]]:
            return {r: [take(sources[p.block], p.subscript) for p in s] for r, s in sent.items()}

        def store(received: Mapping[int, list[Array]]) -> None:
            for rank, pieces in awaited.items():
                for piece, values in zip(pieces, received[rank], strict=True):
                    targets[piece.block][piece.subscript] = values

        self._team.route(cells, store)
