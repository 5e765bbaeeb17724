"""zarr-python's selections within one object, as the engine's overlaps."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from slabio.geometry.grid import Overlap, Span, is_box, project, regular_edges
from slabio.geometry.index import (
    Array,
    Index,
    Key,
    Shape,
    as_array,
    as_index,
    as_key,
    compose,
    is_ascending,
    simplify,
)


class Part(NamedTuple):
    """Some cells of an object, and their places in the user's array, which may be any `Key`."""

    where: Overlap
    points: bool
    """Whether the spans list single cells, all with the same places on the array's one axis."""
    is_box: bool
    """Whether all keys are slices."""


def _span(block: int, inner: Key, outer: Key, size: int) -> Span:
    return Span(block, inner, outer, size)  # type: ignore[arg-type]


def _boxed(where: Overlap) -> Part:
    return Part(where, False, is_box(where))


def _cells(key: Any, length: int) -> Index:
    if isinstance(key, slice):
        return range(*key.indices(length))
    if isinstance(key, int | np.integer):
        return range(int(key), int(key) + 1)
    array = np.asarray(key).reshape(-1)
    return np.flatnonzero(array) if array.dtype.kind == "b" else array.astype(np.int64, copy=False)


def _token(key: Any) -> Any:
    if type(key) is slice:
        return key.start, key.stop, key.step
    return (key.dtype, key.tobytes()) if isinstance(key, np.ndarray) else key


_ONLY_PLACE = slice(0, 1)
_ANY_LENGTH = 2**62


class Translator:
    """For the objects of one call. They share their selections axis by axis, so those are kept."""

    def __init__(self, first: Any, places: Any, drop_axes: Sequence[int], *, writes: bool) -> None:
        self.points = not isinstance(places, tuple)
        self.dropped = tuple(
            axis
            for axis, key in enumerate(() if self.points else first)
            if axis in drop_axes or isinstance(key, int | np.integer)
        )
        """The axes that the user's array lacks. Parts take it with an axis of one cell there."""
        self.extent = [0] * (1 if self.points else len(first))
        """The shape of that array, as far as the parts so far have shown it."""
        self._writes = writes
        self._known: dict[Any, Span] = {}
        self._only_boxes = True

    def part(self, cells: Any, places: Any, shape: Shape) -> Part:
        if self.points:
            return self._points(cells, places)
        if self.dropped:
            places = list(places)
            for axis in self.dropped:
                places.insert(axis, _ONLY_PLACE)
        spans = []
        for axis, length in enumerate(shape):
            token = (axis, length, _token(cells[axis]), _token(places[axis]))
            if (span := self._known.get(token)) is None:
                span = self._known[token] = self._axis(axis, cells[axis], places[axis], length)
                self._only_boxes = self._only_boxes and is_box((span,))
            spans.append(span)
        return Part(tuple(spans), False, True) if self._only_boxes else _boxed(tuple(spans))

    def _axis(self, axis: int, cells: Any, places: Any, length: int) -> Span:
        """Cells come out ascending. Of a cell that is written twice, the last place counts."""
        inner = _cells(cells, length)
        # For a slice that ends before it starts, zarr gives places with a negative end.
        outer = _cells(places, _ANY_LENGTH) if len(inner) else range(0)
        if len(outer):
            last = outer[-1] if isinstance(outer, range) else outer.max()
            self.extent[axis] = max(self.extent[axis], int(last) + 1)
        if not is_ascending(inner):
            inner, outer = as_array(inner), as_array(outer)
            order = np.lexsort((outer, inner))
            if self._writes:
                order = order[np.append(np.diff(inner[order]) != 0, True)]
            inner, outer = inner[order], outer[order]
        return _span(0, as_key(simplify(inner)), as_key(simplify(outer)), len(inner))

    def _points(self, cells: Any, places: Any) -> Part:
        outer = _cells(places, _ANY_LENGTH)
        if self._writes:
            if not isinstance(outer, range):
                order = np.argsort(outer)  # NumPy lets the last of a repeated cell count.
                cells, outer = [key[order] for key in cells], outer[order]
            self.extent[0] = max(self.extent[0], int(outer[-1]) + 1)
        return Part(tuple([_span(0, key, as_key(outer), len(outer)) for key in cells]), True, False)


def split(part: Part, chunks: Shape, counts: Shape) -> dict[int, Part]:
    """A part of a shard, by the numbers of the chunks in it."""
    if part.points:
        return _split_points(part.where, chunks, counts)
    axes, slots = [], []
    for axis, (span, step) in enumerate(zip(part.where, chunks, strict=True)):
        outer = as_index(span.outer)
        pieces = project(as_index(span.inner), regular_edges(step * counts[axis], step))
        axes.append(
            [
                _span(
                    piece.block,
                    piece.inner,
                    as_key(compose(outer, as_index(piece.outer))),
                    piece.size,
                )
                for piece in pieces
            ]
        )
        slots.append([piece.block * math.prod(counts[axis + 1 :]) for piece in pieces])
    return {
        sum(slot): Part(where, False, True) if part.is_box else _boxed(where)
        for slot, where in zip(itertools.product(*slots), itertools.product(*axes), strict=True)
    }


def _split_points(where: Overlap, chunks: Shape, counts: Shape) -> dict[int, Part]:
    pairs = [np.divmod(as_array(as_index(s.inner)), n) for s, n in zip(where, chunks, strict=True)]
    slots = np.ravel_multi_index([blocks for blocks, _ in pairs], counts)
    order = np.argsort(slots, kind="stable")
    slots, outer = slots[order], as_array(as_index(where[0].outer))[order]
    cells: list[Array] = [inner[order] for _, inner in pairs]
    cuts = [0, *(np.flatnonzero(np.diff(slots)) + 1).tolist(), len(slots)]
    return {
        int(slots[a]): Part(
            tuple([_span(0, c[a:b], outer[a:b], b - a) for c in cells]), True, False
        )
        for a, b in itertools.pairwise(cuts)
    }
