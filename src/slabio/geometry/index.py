"""Indices along one axis, and orthogonal indexing, in which each axis is indexed on its own."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, TypeGuard

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Integers: TypeAlias = np.ndarray[Any, np.dtype[np.int64]]
Shape: TypeAlias = tuple[int, ...]
Index: TypeAlias = range | Integers
"""The non-negative numbers of some cells along one axis."""
Indices: TypeAlias = tuple[Index, ...]
"""An `Index` for each axis. It selects their outer product."""
Key: TypeAlias = slice | Integers
"""An `Index` in the form that NumPy subscripts take."""
Box: TypeAlias = tuple[slice, ...]
"""A rectangular part of an array: a slice for each axis, with explicit start and stop."""


def whole(shape: Sequence[int]) -> tuple[range, ...]:
    """Return the indices that select every cell of `shape`."""
    return tuple(map(range, shape))


def is_whole(index: Index, length: int) -> bool:
    """Tell whether a simplified index selects every cell of an axis, in order."""
    return isinstance(index, range) and index == range(length)


def lengths(indices: Sequence[Index]) -> Shape:
    """Return the shape of the array that `indices` select."""
    return tuple(map(len, indices))


def are_ranges(indices: Indices) -> TypeGuard[tuple[range, ...]]:
    return set(map(type, indices)) <= {range}


def are_runs(indices: Indices) -> TypeGuard[tuple[range, ...]]:
    """Tell whether `indices` select a box: adjacent cells, ascending, along each axis."""
    return all(isinstance(index, range) and index.step == 1 for index in indices)


def simplify(index: Index) -> Index:
    """Return an index in canonical form: a range if its cells are evenly spaced."""
    if len(index) == 0:
        return range(0)
    if isinstance(index, range) and index.step == 1:
        return index
    first = int(index[0])
    if len(index) == 1:
        return range(first, first + 1)
    step = int(index[1]) - first
    if isinstance(index, range) or (step and (np.diff(index) == step).all()):
        return range(first, int(index[-1]) + (1 if step > 0 else -1), step)
    return index


def as_array(index: Index) -> Integers:
    if isinstance(index, range):
        return np.arange(index.start, index.stop, index.step, dtype=np.int64)
    return index


def as_key(index: Index) -> Key:
    """Convert an index to a NumPy subscript: a range becomes a slice."""
    if not isinstance(index, range):
        return index
    if not index:
        return slice(0, 0, 1)
    return slice(index.start, index.stop if index.stop >= 0 else None, index.step)


def as_index(key: Key) -> Index:
    """Convert a subscript from `as_key`, or a slice of a `Box`, to an index."""
    if isinstance(key, slice):
        return range(key.start, -1 if key.stop is None else key.stop, key.step or 1)
    return key


def cells_of(box: Sequence[Key]) -> Indices:
    """Convert a box, or any subscript for each axis, to indices."""
    return tuple(map(as_index, box))


def shift(index: Index, by: int) -> Index:
    if isinstance(index, range):
        return range(index.start + by, index.stop + by, index.step)
    return index + by


def compose(outer: Index, inner: Index) -> Index:
    """Return ``outer[inner]``: the cells of `outer` at the positions `inner`."""
    if isinstance(outer, range) and not isinstance(inner, range):
        return simplify(outer.start + outer.step * inner)
    key: Any = as_key(inner)
    return simplify(outer[key])


def is_ascending(index: Index) -> bool:
    """Tell whether an index is strictly ascending."""
    if isinstance(index, range):
        return index.step > 0 or len(index) < 2
    return bool((index[1:] > index[:-1]).all())


def sort_for_reading(index: Index) -> tuple[Index, Index]:
    """Return an index's distinct cells in ascending order, and the positions that restore it.

    For ``[7, 2, 7]`` they are ``[2, 7]`` and ``[1, 0, 1]``.
    """
    if is_ascending(index):
        return simplify(index), range(len(index))
    if isinstance(index, range):
        return simplify(index[::-1]), range(len(index))[::-1]
    cells, positions = np.unique(index, return_inverse=True)
    return simplify(cells), simplify(positions)


def sort_for_writing(index: Index) -> tuple[Index, Index]:
    """Return an index's distinct cells in ascending order, and the position of each one's value.

    A repeated cell gets its last value, as in NumPy: ``[7, 2, 7]`` gives ``[2, 7]`` and ``[1, 2]``.
    """
    if isinstance(index, range) or is_ascending(index):
        return sort_for_reading(index)
    cells, from_end = np.unique(index[::-1], return_index=True)
    return simplify(cells), simplify(len(index) - 1 - from_end)


def view(array: Array, box: Iterable[slice]) -> Array:
    """Return ``array[box]`` as a view, also for a 0-d array, where NumPy would give a scalar."""
    key: Any = (*box, ...)
    part: Array = array[key]
    return part


def take(array: Array, keys: Sequence[Key]) -> Array:
    """Apply each key to its own axis. The result is a view if all are slices, and else a copy."""
    if set(map(type, keys)) <= {slice}:
        return view(array, keys)  # type: ignore[arg-type]
    part = view(array, [key if isinstance(key, slice) else slice(None) for key in keys])
    for axis, key in enumerate(keys):
        if not isinstance(key, slice):
            part = part[(slice(None),) * axis + (key,)]
    return part


def put(array: Array, keys: Sequence[Key], values: Array) -> None:
    """Assign `values` to the cells that `take` selects with the same keys."""
    if sum([not isinstance(key, slice) for key in keys]) <= 1:
        array[(*keys, ...)] = values
    else:
        array[np.ix_(*(np.arange(n)[k] for k, n in zip(keys, array.shape, strict=True)))] = values


def c_strides(shape: Shape, itemsize: int) -> Shape:
    """Return the strides in bytes of a C-ordered array."""
    return tuple([itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
