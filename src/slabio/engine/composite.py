"""`Composite`: an array that is made of boxes of other sources.

Files that are concatenated or stacked, the tiles of a model's ranks, a virtual dataset and a netCDF
variable that is shorter than its unlimited dimension are all such arrays.
"""

from __future__ import annotations

import itertools
import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from slabio.engine.overlap import overlap
from slabio.engine.source import TILE_BYTES, MemorySource, Source
from slabio.engine.storage.ranges import Access
from slabio.engine.stored import ChunkForm, Encoded
from slabio.engine.threads import run
from slabio.geometry.grid import Edges, Grid, edges_within
from slabio.geometry.index import (
    Array,
    Box,
    Index,
    Indices,
    Shape,
    are_runs,
    as_array,
    as_key,
    cells_of,
    lengths,
    shift,
    simplify,
    sort_for_reading,
    whole,
)
from slabio.parallel.scratch import Arena, Scratch
from slabio.schema import Schema
from slabio.structs import dataclass, replace

if TYPE_CHECKING:
    from slabio.engine.readcache.holding import Holding

Ranges: TypeAlias = tuple[range, ...]
Axes: TypeAlias = tuple[int | None, ...]

_ALL = slice(None)
_FEW = 8
"""Fewer parts than this are read one after another, and rank 0 looks up their chunks for all."""
_MEDIUM = range(2**17, 2**23 + 1)
"""Parts of so many bytes are read side by side.

A larger one uses all threads by itself, and with smaller ones threads only contend for the GIL.
"""


class Component(NamedTuple):
    """The cells `origin` of a source, which appear at `place` in a composite."""

    source: Source
    origin: Ranges
    place: Ranges
    axes: Axes
    """For each axis of the composite, that of the source, or None where a stack has added one.

    Along an axis that has no partner, `origin` or `place` is one cell long.
    """
    owned: tuple[Ranges, ...] = ()
    """The boxes of `place` that the part supplies, if other parts supply the rest."""


class _Read(NamedTuple):
    """What one part contributes to a read: its source's `cells`, which go to ``out[key]``."""

    part: Component
    cells: Indices
    key: tuple[Any, ...]


@dataclass(eq=False)
class Composite(Source):
    """An array of `parts`, with the value `fill` in the cells that none of them supplies."""

    schema: Schema
    parts: Sequence[Component]
    """The parts, of which none is empty, in the order of their places along ``cut[0]``."""
    cut: tuple[int, ...]
    """The axes along which the parts differ. Along the others, each spans the whole array."""
    fill: Any = None
    holes: Sequence[Ranges] = ()
    """Boxes that cover all cells which no part supplies. They may cover others too."""
    holding: Holding | None = None
    _ready: dict[Source, Source] = field(default_factory=dict, init=False)
    """The sources as they are read. Each is held when it is first needed."""

    @classmethod
    def of(
        cls,
        schema: Schema,
        parts: Sequence[Component],
        fill: Any,
        holes: Sequence[Ranges] | None = None,
    ) -> Composite:
        """Make a composite of `parts` in any order. No two may supply the same cell."""
        parts = [part for part in parts if all(part.place)]
        if holes is None:
            size = sum(math.prod(lengths(part.place)) for part in parts)
            holes = [whole(schema.shape)] if size < math.prod(schema.shape) else []
        axes = range(schema.ndim)
        cut = sorted(axes, key=lambda axis: -len({part.place[axis] for part in parts}))
        cut[1:] = [a for a in cut[1:] if not all(_spans(p, a, schema.shape[a]) for p in parts)]
        parts.sort(key=lambda part: part.place[cut[0]].start)
        return cls(schema, parts, tuple(cut), fill, holes)

    def read(self, indices: Indices, out: Array) -> None:
        def read_part(found: _Read, _: object = None) -> None:
            part, cells, key = found
            target = values = out[key]
            if part.owned:
                values = np.empty_like(target)
            extra = len(cells) > values.ndim and [
                a for a in range(len(cells)) if a not in part.axes
            ]
            self._source(part).read(cells, np.expand_dims(values, extra) if extra else values)
            for box in part.owned:
                inside = _positions(box, [index[k] for index, k in zip(indices, key, strict=False)])
                target[inside] = values[inside]

        reads = self._reads(indices)
        if self.holes and sum(out[r.key].size for r in reads if not r.part.owned) < out.size:
            for hole in self.holes:
                out[_positions(hole, indices)] = self.fill
        nbytes = out.nbytes // max(len(reads), 1)
        if len(reads) > 1 and (requests := reads[0].part.source.access().requests):
            overlap(read_part, reads, requests, buffered=min(nbytes, TILE_BYTES))
        elif len(reads) >= _FEW and nbytes in _MEDIUM:
            run(read_part, reads)
        else:
            for found in reads:
                read_part(found)

    def _reads(self, indices: Indices) -> list[_Read]:
        """Cut a read of the ascending `indices` into one for each part that it touches."""
        reads, uncut = [], [a for a in range(len(indices)) if a not in self.cut]
        for part in self._near(indices[self.cut[0]]):
            _, origin, place, axes, _ = part
            cells: list[Index] = [*origin]
            key: list[Any] = [_ALL] * len(indices) + [...]
            for axis in self.cut:
                index, along, own = indices[axis], place[axis], axes[axis]
                start, stop = bisect_left(index, along.start), bisect_left(index, along.stop)
                if start == stop:
                    break
                if own is None:
                    key[axis] = start
                else:
                    key[axis] = slice(start, stop)
                    cells[own] = simplify(shift(index[start:stop], origin[own].start - along.start))
            else:
                for axis in uncut:
                    if (own := axes[axis]) is not None:
                        cells[own] = indices[axis]
                reads.append(_Read(part, tuple(cells), tuple(key)))
        return reads

    def _near(self, index: Index) -> Sequence[Component]:
        """Return the parts that an ascending index along ``cut[0]`` may touch, by bisection."""
        starts, reach = self._bounds
        first, stop = bisect_right(reach, index[0]), bisect_right(starts, index[-1])
        if stop - first <= len(index) or len(index) == 1:
            return self.parts[first:stop]
        runs = {range(bisect_right(reach, cell), bisect_right(starts, cell)) for cell in index}
        return [self.parts[number] for number in sorted(set().union(*runs))]

    @cached_property
    def _bounds(self) -> tuple[list[int], list[int]]:
        """Along ``cut[0]``: where each part starts, and how far it or any before it reaches."""
        places = [part.place[self.cut[0]] for part in self.parts]
        return [p.start for p in places], list(itertools.accumulate((p.stop for p in places), max))

    @cached_property
    def _uses(self) -> Counter[Source]:
        return Counter([part.source for part in self.parts])

    def _source(self, part: Component) -> Source:
        """Return the source to read a part from. If it serves several, it lists its chunks once."""
        source = part.source
        if self.holding is None and len(self._uses) == len(self.parts):
            return source
        if (ready := self._ready.get(source)) is None:
            ready = source.located(whole(source.schema.shape)) if self._uses[source] > 1 else source
            ready = ready if self.holding is None else ready.held(self.holding)
            ready = self._ready.setdefault(source, ready)
        return ready

    def deal(
        self, box: Box, parts: Sequence[tuple[Box, Array | None]], scratch: Scratch
    ) -> list[Array]:
        found = self._in_one_part(indices := cells_of(box))
        if found and len(found.cells) == len(indices) and None not in found.part.axes:
            inner = tuple(slice(index[0], index[-1] + 1) for index in found.cells)
            return self._source(found.part).deal(inner, parts, scratch)
        return super().deal(box, parts, scratch)

    def grain(self) -> Grid:
        return super().grain() if self.schema.chunks or not self.parts else self._grain

    @cached_property
    def _grain(self) -> Grid:
        edges: list[Edges] = []
        largest = list(self.schema.shape)
        for axis, length in enumerate(self.schema.shape):
            if axis not in self.cut:
                edges.append(_block_edges(self.parts[0], axis))
                continue
            parts = {part.place[axis]: part for part in self.parts}
            inner = [as_array(_block_edges(part, axis)) for part in parts.values()]
            starts = [found[:-1] + place.start for found, place in zip(inner, parts, strict=True)]
            cuts = np.concatenate([*starts, [0, length], [p.stop for p in parts]])
            edges.append(np.array(sorted(set(cuts.tolist()))))  # np.unique would import numpy.ma.
            if self.holes:
                largest[axis] = max(int(np.diff(found).max()) for found in inner)
        grid = Grid(self.schema.shape, tuple(edges))
        # A wide hole must not be one block.
        return grid.refined(largest) if self.holes else grid

    def access(self) -> Access:
        return self.parts[0].source.access() if self.parts else super().access()

    def suits_tiles(self) -> bool:
        return all(part.source.suits_tiles() for part in self.parts)

    def file_lengths(self) -> dict[int, Shape]:
        found = {}
        for axis in self.cut if self.parts else ():
            ends = {end for p in self.parts for end in (p.place[axis].start, p.place[axis].stop)}
            found[axis] = tuple(np.diff(sorted({0, *ends, self.schema.shape[axis]})).tolist())
        return found

    def by_block(self) -> None:
        return None  # Points are picked from a join, and never joined.

    def located(self, indices: Indices) -> Source:
        """Keep the parts near `indices`. The chunks of many files are left to their readers."""
        if not all(map(len, indices)):
            return self
        indices = tuple(sort_for_reading(index)[0] for index in indices)
        parts = self._near(indices[self.cut[0]])
        if len({part.source for part in parts}) < (2 if self.access().requests else _FEW):
            reads = self._reads(indices)
            parts = [p._replace(source=self._source(p).located(cells)) for p, cells, _ in reads]
        return replace(self, parts=parts)

    def held(self, holding: Holding) -> Source:
        return replace(self, holding=holding)

    def pick(self, key: Any, stacked: bool, out: Array | None) -> Array | None:
        if not stacked:
            found = self._translated(key)
            return found and found[0].pick(found[1], False, out)
        batches: dict[Source, dict[int, Any]] = {}
        for number, item in enumerate(key):
            if (found := self._translated(item)) is None:
                return None
            batches.setdefault(found[0], {})[number] = found[1]
        for source, keys in batches.items():
            if (values := source.pick(tuple(keys.values()), True, None)) is None:
                return None
            shape = (len(key), *values.shape[1:])
            if (out := np.empty(shape, values.dtype) if out is None else out).shape != shape:
                return None
            out[list(keys)] = values
        return out if batches else None

    def stored_chunks(
        self, boxes: Sequence[Ranges], form: ChunkForm, arena: Arena
    ) -> list[Encoded | None]:
        asked: dict[tuple[Source, Shape], dict[int, Any]] = {}
        for number, box in enumerate(boxes):
            if (one := self._in_one_part(box)) and are_runs(one.cells):
                given = dict(zip(one.part.axes, form.shape, strict=True))
                shape = tuple(given.get(axis, 1) for axis in range(len(one.cells)))
                if math.prod(shape) == math.prod(form.shape):
                    asked.setdefault((self._source(one.part), shape), {})[number] = one.cells
        found: dict[int, Encoded | None] = {}

        def ask(item: tuple[tuple[Source, Shape], dict[int, Any]], _: object = None) -> None:
            (source, shape), some = item
            chunks = source.stored_chunks(list(some.values()), form._replace(shape=shape), arena)
            found.update(zip(some, chunks, strict=True))

        overlap(ask, asked.items(), self.access().requests or 1)
        return list(map(found.get, range(len(boxes))))

    def _in_one_part(self, indices: Indices) -> _Read | None:
        """Return the read of the part that supplies all cells at `indices`, if one does."""
        match self._reads(indices):
            case [one] if not one.part.owned and _cells(one.cells) == _cells(indices):
                return one
        return None

    def _translated(self, key: Any) -> tuple[Source, tuple[Any, ...]] | None:
        """If one part supplies all cells of a user's key, return its source and the key there."""
        shape, items = self.schema.shape, key if type(key) is tuple else (key,)
        if not all(type(item) in (int, slice) or isinstance(item, np.integer) for item in items):
            return None
        items += (_ALL,) * (len(shape) - len(items))
        try:
            chosen = [range(length)[item] for length, item in zip(shape, items, strict=True)]
        except (IndexError, TypeError, ValueError):
            return None
        runs = tuple([c if isinstance(c, range) else range(c, c + 1) for c in chosen])
        if not all(run and run.step > 0 for run in runs) or not (one := self._in_one_part(runs)):
            return None
        kept = [own for own, item in zip(one.part.axes, items, strict=True) if type(item) is slice]
        if None in kept:
            return None  # The result has an axis that the source lacks.
        inner = [as_key(cells) if a in kept else cells[0] for a, cells in enumerate(one.cells)]
        return self._source(one.part), tuple(inner)


def _cells(indices: Indices) -> int:
    return math.prod(map(len, indices))


def _spans(part: Component, axis: int, length: int) -> bool:
    """Tell whether a part and its source both span all `length` cells of a composite's axis."""
    own = part.axes[axis]
    return own is not None and len(part.place[axis]) == part.source.schema.shape[own] == length


def _positions(box: Ranges, indices: Sequence[Index]) -> Box:
    """Return the positions in the ascending `indices` of the cells that lie in `box`."""
    pairs = zip(box, indices, strict=True)
    return tuple([slice(bisect_left(i, r.start), bisect_left(i, r.stop)) for r, i in pairs])


def _block_edges(part: Component, axis: int) -> Edges:
    """Return the edges of a part's grain along a composite's axis, from the part's own start."""
    if (own := part.axes[axis]) is None or len(part.place[axis]) == 1:
        return range(2)
    return edges_within(part.origin[own], part.source.grain().edges[own])


def end_to_end(schema: Schema, sources: Sequence[Source], axis: int) -> Source:
    """Concatenate `sources` along `axis`, or stack them if they lack that axis of `schema`."""
    is_stack = sources[0].schema.ndim < schema.ndim
    values = [source.values for source in sources if isinstance(source, MemorySource)]
    if len(values) == len(sources):
        return MemorySource(schema, (np.stack if is_stack else np.concatenate)(values, axis))
    axes: Axes = tuple(range(schema.ndim))
    cells, parts, start = whole(schema.shape), [], 0
    before, after = cells[:axis], cells[axis + 1 :]
    origin, count = before + after, 1
    if is_stack:
        axes = (*axes[:axis], None, *axes[axis:-1])
    for source in sources if all(cells) else ():
        if not is_stack:
            origin = (*before, range(count := source.schema.shape[axis]), *after)
        if count:
            place = (*before, range(start, start := start + count), *after)
            parts.append(Component(source, origin, place, axes))
    return Composite(schema, parts, (axis,))


def padded(source: Source, shape: Shape, fill: Array) -> Composite:
    """Return the source, extended to `shape` with the 0-d `fill`."""
    cells = whole(source.schema.shape)
    part = Component(source, cells, cells, tuple(range(len(cells))))
    return Composite.of(replace(source.schema, shape=shape), [part], fill)
