"""An array made of boxes of other sources, with a fill value in all other cells.

Virtual datasets are such arrays. So is a netCDF variable that is shorter than its unlimited
dimension.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from slabio.engine.readcache.holding import Holding
from slabio.engine.source import Source
from slabio.engine.storage.ranges import Access
from slabio.engine.threads import run
from slabio.geometry.grid import Grid, edges_within
from slabio.geometry.index import (
    Array,
    Box,
    Index,
    Indices,
    Shape,
    as_array,
    shift,
    simplify,
    sort_for_reading,
    whole,
)
from slabio.schema import Schema

_SHARED_PARTS = range(2**17, 2**23 + 1)
"""Parts of so many bytes are read side by side. Larger ones use the threads by themselves."""


@dataclass(frozen=True, eq=False)
class Part:
    """The cells `origin` of a source, which appear at `place`.

    The two boxes have the same shape, apart from axes of length one.
    """

    source: Source
    origin: tuple[range, ...]
    place: tuple[range, ...]

    @cached_property
    def axes(self) -> dict[int, int]:
        """For each axis of `origin` that is longer than one, the matching axis of `place`."""
        return dict(zip(long_axes(self.origin), long_axes(self.place), strict=True))

    def select(self, indices: Indices) -> tuple[Indices, Box] | None:
        """The source's cells among the mosaic's `indices`, and their positions in those."""
        box = tuple(
            slice(bisect_left(index, cells.start), bisect_left(index, cells.stop))
            for index, cells in zip(indices, self.place, strict=True)
        )
        if any(positions.start == positions.stop for positions in box):
            return None
        inner: list[Index] = list(self.origin)
        for own, axis in self.axes.items():
            distance = self.origin[own].start - self.place[axis].start
            inner[own] = simplify(shift(indices[axis][box[axis]], distance))
        return tuple(inner), box

    def read(self, inner: Indices, out: Array) -> None:
        """`out` has the mosaic's axes."""
        dropped = tuple(axis for axis in range(out.ndim) if axis not in self.axes.values())
        added = tuple(axis for axis in range(len(inner)) if axis not in self.axes)
        self.source.read(inner, np.expand_dims(out.squeeze(dropped), added))


def long_axes(box: Sequence[range]) -> list[int]:
    return [axis for axis, cells in enumerate(box) if len(cells) > 1]


@dataclass(eq=False)
class Mosaic(Source):
    schema: Schema
    parts: Sequence[Part]
    """None is empty, and no two overlap."""
    fill: Array
    """0-d."""

    def read(self, indices: Indices, out: Array) -> None:
        tasks = [(part, inner, out[box]) for part, inner, box in self._located_parts(indices)]
        if sum(place.size for _, _, place in tasks) < out.size:
            out[...] = self.fill
        if len(tasks) >= 8 and out.nbytes // len(tasks) in _SHARED_PARTS:
            run(lambda task, _: task[0].read(*task[1:]), tasks)
        else:
            for part, inner, place in tasks:
                part.read(inner, place)

    def access(self) -> Access:
        return self.parts[0].source.access() if self.parts else super().access()

    def located(self, indices: Indices) -> Mosaic:
        ascending = tuple(sort_for_reading(index)[0] for index in indices)
        return replace(self, parts=[part for part, _, _ in self._located_parts(ascending)])

    def held(self, holding: Holding) -> Source:
        sources = {source: source.held(holding) for source in {part.source for part in self.parts}}
        return replace(self, parts=[replace(p, source=sources[p.source]) for p in self.parts])

    def grain(self) -> Grid:
        return self._grain

    @cached_property
    def _grain(self) -> Grid:
        if self.schema.chunks or not self.parts:
            return super().grain()
        grains = {source: source.grain() for source in {part.source for part in self.parts}}
        cuts = [[np.array([0, n])] for n in self.schema.shape]
        largest = [1] * self.schema.ndim
        for part in self.parts:
            grain = grains[part.source]
            for axis, cells in enumerate(part.place):
                cuts[axis].append(np.array([cells.start, cells.stop]))
            for own, axis in part.axes.items():
                edges = as_array(edges_within(part.origin[own], grain.edges[own]))
                cuts[axis].append(edges[:-1] + part.place[axis].start)
                largest[axis] = max(largest[axis], int(np.diff(edges).max()))
        merged = tuple(np.unique(np.concatenate(edges)) for edges in cuts)
        # Without this last step, a wide gap between parts would be one block.
        return Grid(self.schema.shape, merged).refined(largest)

    @cached_property
    def _corners(self) -> Array:
        return corners_of([part.place for part in self.parts], self.schema.ndim)

    def _located_parts(self, indices: Indices) -> list[tuple[Part, Indices, Box]]:
        """The parts that the ascending `indices` touch, each with what `Part.select` gives."""
        if not all(map(len, indices)):
            return []
        starts, stops = self._corners
        first, last = [index[0] for index in indices], [index[-1] for index in indices]
        near = np.flatnonzero(((starts <= last) & (stops > first)).all(axis=1)).tolist()
        found = [(p, *cells) for n in near if (cells := (p := self.parts[n]).select(indices))]
        # A source that serves several parts looks up its chunks once.
        uses = Counter(part.source for part, _, _ in found)
        shared = {s: s.located(whole(s.schema.shape)) for s, count in uses.items() if count > 1}
        return [
            (
                replace(part, source=shared.get(part.source) or part.source.located(inner)),
                inner,
                box,
            )
            for part, inner, box in found
        ]


def corners_of(boxes: Sequence[Sequence[range]], ndim: int) -> Array:
    """The starts and the stops of the boxes, in an array of shape (2, boxes, axes)."""
    corners = [[(cells.start, cells.stop) for cells in box] for box in boxes]
    return np.array(corners, np.int64).reshape(-1, ndim, 2).transpose(2, 0, 1)


def overlap(boxes: Sequence[Sequence[range]], ndim: int) -> bool:
    """Whether any two of the boxes share a cell."""
    starts, stops = corners_of(boxes, ndim)
    # In the order of one axis, a box need only be compared with those that start before it stops.
    axis = max(range(ndim), key=lambda axis: len(np.unique(starts[:, axis])))
    order = np.argsort(starts[:, axis])
    starts, stops = starts[order], stops[order]
    ends = np.searchsorted(starts[:, axis], stops[:, axis]).tolist()
    return any(
        ((starts[n + 1 : end] < stops[n]) & (stops[n + 1 : end] > starts[n])).all(axis=1).any()
        for n, end in enumerate(ends)
        if end > n + 1
    )


def padded(source: Source, shape: Shape, fill: Array) -> Mosaic:
    """The source, extended to `shape` with the 0-d `fill`."""
    cells = whole(source.schema.shape)
    parts = [Part(source, cells, cells)] if all(cells) else []
    return Mosaic(replace(source.schema, shape=shape), parts, fill)
