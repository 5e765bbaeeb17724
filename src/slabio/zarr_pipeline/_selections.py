"""Translating zarr-python's selections within one chunk or shard into the engine's overlaps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from slabio.engine.chunked.chunks import Points
from slabio.file_formats.zarr.parts import span
from slabio.geometry.grid import Overlap, Span
from slabio.geometry.index import Index, Shape, as_array, as_key, is_ascending, simplify


def _cells(key: Any, length: int) -> Index:
    if isinstance(key, slice):
        return range(*key.indices(length))
    if isinstance(key, int | np.integer):
        return range(int(key), int(key) + 1)
    array = np.asarray(key).reshape(-1)
    return np.flatnonzero(array) if array.dtype.kind == "b" else array.astype(np.int64, copy=False)


def _token(key: Any) -> Any:
    """Return a hashable stand-in for a slice or an index array."""
    if type(key) is slice:
        return key.start, key.stop, key.step
    return (key.dtype, key.tobytes()) if isinstance(key, np.ndarray) else key


_ONLY_PLACE = slice(0, 1)
_ANY_LENGTH = 2**62


class Translator:
    """Translates the selections of one call, and caches the spans that objects in a row share.

    zarr describes each object's share by `cells`, a subscript into the object, and `places`, the
    subscript of the same cells in the user's array.
    """

    def __init__(self, first: Any, places: Any, drop_axes: Sequence[int], *, writes: bool) -> None:
        self.points = not isinstance(places, tuple)
        self.dropped = tuple(
            axis
            for axis, key in enumerate(() if self.points else first)
            if axis in drop_axes or isinstance(key, int | np.integer)
        )
        """The axes that the user's array lacks. Overlaps treat them as axes of length one."""
        self.extent = [0] * (1 if self.points else len(first))
        """The shape of the user's array, as far as the selections so far have revealed it."""
        self._writes = writes
        self._known: dict[Any, Span] = {}

    def part(self, cells: Any, places: Any, shape: Shape) -> Overlap:
        """Return the overlap for one object of `shape`."""
        if self.points:
            return self._points(cells, places)
        if self.dropped:
            places = list(places)
            for axis in self.dropped:
                places.insert(axis, _ONLY_PLACE)
        spans = []
        for axis, length in enumerate(shape):
            token = (axis, length, _token(cells[axis]), _token(places[axis]))
            if token not in self._known:
                self._known[token] = self._axis(axis, cells[axis], places[axis], length)
            spans.append(self._known[token])
        return tuple(spans)

    def _axis(self, axis: int, cells: Any, places: Any, length: int) -> Span:
        """Return one axis's span, with ascending cells.

        A cell written twice gets its last value.
        """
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
        return span(0, as_key(simplify(inner)), as_key(simplify(outer)), len(inner))

    def _points(self, cells: Any, places: Any) -> Points:
        outer = _cells(places, _ANY_LENGTH)
        if self._writes:
            if not isinstance(outer, range):
                order = np.argsort(outer)  # As in NumPy, the last value wins.
                cells, outer = [key[order] for key in cells], outer[order]
            self.extent[0] = max(self.extent[0], int(outer[-1]) + 1)
        return Points([span(0, key, as_key(outer), len(outer)) for key in cells])
