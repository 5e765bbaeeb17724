"""The cells chosen along one axis, and orthogonal indexing with them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, TypeGuard

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
Index: TypeAlias = range | NDArray[np.int64]
"""Non-negative cell numbers along one axis."""
Indices: TypeAlias = tuple[Index, ...]
Key: TypeAlias = slice | NDArray[np.int64]
"""An `Index` in the form that NumPy subscripts take."""
Box: TypeAlias = tuple[slice, ...]


def whole(shape: Sequence[int]) -> tuple[range, ...]:
    """Every cell of `shape`."""
    return tuple(range(n) for n in shape)


def is_whole(index: Index, length: int) -> bool:
    """Whether a canonical index is every cell of an axis, in order."""
    return isinstance(index, range) and index == range(length)


def lengths(indices: Sequence[Index]) -> Shape:
    return tuple(len(index) for index in indices)


def are_ranges(indices: Indices) -> TypeGuard[tuple[range, ...]]:
    return set(map(type, indices)) <= {range}


def simplify(index: Index) -> Index:
    """The canonical form: a range wherever the cells are evenly spaced."""
    if len(index) == 0:
        return range(0)
    first = int(index[0])
    if len(index) == 1:
        return range(first, first + 1)
    step = int(index[1]) - first
    if isinstance(index, range) or (step and (np.diff(index) == step).all()):
        return range(first, int(index[-1]) + (1 if step > 0 else -1), step)
    return index


def as_array(index: Index) -> NDArray[np.int64]:
    if isinstance(index, range):
        return np.arange(index.start, index.stop, index.step, dtype=np.int64)
    return index


def as_key(index: Index) -> Key:
    if not isinstance(index, range):
        return index
    if not index:
        return slice(0, 0, 1)
    return slice(index.start, index.stop if index.stop >= 0 else None, index.step)


def as_index(key: Key) -> Index:
    """The inverse of `as_key`; also takes the slices of a `Box`."""
    if isinstance(key, slice):
        return range(key.start, -1 if key.stop is None else key.stop, key.step or 1)
    return key


def cells_of(box: Sequence[Key]) -> Indices:
    return tuple(as_index(key) for key in box)


def shift(index: Index, by: int) -> Index:
    if isinstance(index, range):
        return range(index.start + by, index.stop + by, index.step)
    return index + by


def compose(outer: Index, inner: Index) -> Index:
    """The cells of `outer` at the positions `inner`."""
    if isinstance(outer, range) and not isinstance(inner, range):
        return simplify(outer.start + outer.step * inner)
    key: Any = as_key(inner)
    return simplify(outer[key])


def is_ascending(index: Index) -> bool:
    if isinstance(index, range):
        return index.step > 0 or len(index) < 2
    return bool((index[1:] > index[:-1]).all())


def sort_for_reading(index: Index) -> tuple[Index, Index]:
    """The distinct cells in ascending order, and where each wanted cell lies among them."""
    if is_ascending(index):
        return simplify(index), range(len(index))
    if isinstance(index, range):
        return simplify(index[::-1]), range(len(index))[::-1]
    cells, positions = np.unique(index, return_inverse=True)
    return simplify(cells), simplify(positions)


def sort_for_writing(index: Index) -> tuple[Index, Index]:
    """The distinct cells in ascending order, and the position of the value that each gets.

    Of a repeated cell the last value counts, as in NumPy.
    """
    if isinstance(index, range) or is_ascending(index):
        return sort_for_reading(index)
    cells, from_end = np.unique(index[::-1], return_index=True)
    return simplify(cells), simplify(len(index) - 1 - from_end)


def view(array: Array, box: Iterable[slice]) -> Array:
    """``array[box]``, which stays a view when the array is 0-d."""
    key: Any = (*box, ...)
    part: Array = array[key]
    return part


def take(array: Array, keys: Sequence[Key]) -> Array:
    """Apply each key to its own axis: a view if all are slices, else a copy."""
    part = view(array, [key if isinstance(key, slice) else slice(None) for key in keys])
    for axis, key in enumerate(keys):
        if not isinstance(key, slice):
            part = part[(slice(None),) * axis + (key,)]
    return part


def put(array: Array, keys: Sequence[Key], values: Array) -> None:
    """Assign to the cells that `take` would give."""
    if sum([not isinstance(key, slice) for key in keys]) <= 1:
        array[(*keys, ...)] = values
    else:
        array[np.ix_(*(np.arange(n)[k] for k, n in zip(keys, array.shape, strict=True)))] = values
