"""Parsing ``select=`` into a `Selection`, its canonical form."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from slabio.geometry.index import Index, Indices, Shape, compose, is_whole, simplify, whole
from slabio.structs import dataclass


@dataclass(frozen=True, eq=False)
class Selection:
    """The cells chosen on each axis. An axis chosen by an integer is not `kept`."""

    indices: Indices
    kept: tuple[bool, ...]

    @property
    def shape(self) -> Shape:
        return tuple(len(i) for i, kept in zip(self.indices, self.kept, strict=True) if kept)

    def is_whole(self, shape: Shape) -> bool:
        """Tell whether this selects all of an array of `shape`, in order and with all its axes."""
        return all(self.kept) and all(
            is_whole(index, n) for index, n in zip(self.indices, shape, strict=True)
        )

    def narrow(self, inner: Indices) -> Indices:
        """Translate indices into the selected array to indices into the original one."""
        remaining = iter(inner)
        return tuple(
            compose(index, next(remaining)) if kept else index
            for index, kept in zip(self.indices, self.kept, strict=True)
        )


def parse_selection(select: Any, shape: Shape, dims: Sequence[str]) -> Selection:
    """Validate `select` against an array's shape and dimensions, and return its canonical form."""
    if select is None:
        return Selection(whole(shape), (True,) * len(shape))
    if isinstance(select, Mapping):
        for name in select:
            if name not in dims:
                raise KeyError(f"there is no dimension {name!r}; the dimensions are {tuple(dims)}")
        items = [select.get(name, slice(None)) for name in dims]
    else:
        items = _expand_ellipsis(select if isinstance(select, tuple) else (select,), len(shape))
    axes = [_parse_axis(item, n, name) for item, n, name in zip(items, shape, dims, strict=True)]
    return Selection(tuple(index for index, _ in axes), tuple(kept for _, kept in axes))


def parse_shape(shape: Any) -> Shape:
    """Return a shape that was given as lengths, or as one."""
    lengths = tuple(map(operator.index, shape if np.ndim(shape) else (shape,)))
    if min(lengths, default=0) < 0:
        raise ValueError(f"a shape has no negative length, unlike {lengths}")
    return lengths


def find_axis(axis: Any, dims: Sequence[str], role: str) -> int:
    """Return the number of an axis given by number or name. `role` names the argument in errors."""
    if isinstance(axis, str):
        if axis not in dims:
            raise ValueError(f"{role}={axis!r} is not among the dimensions {tuple(dims)}")
        return list(dims).index(axis)
    if isinstance(axis, bool) or not isinstance(axis, (int, np.integer)):
        raise TypeError(f"{role} takes an axis number or a dimension name, not {axis!r}")
    if not -len(dims) <= axis < len(dims):
        raise ValueError(f"{role}={axis} is out of range for an array of {len(dims)} dimensions")
    return int(axis) % len(dims)


def _expand_ellipsis(items: tuple[Any, ...], ndim: int) -> list[Any]:
    dots = [position for position, item in enumerate(items) if item is Ellipsis]
    if len(dots) > 1:
        raise IndexError("a selection can hold only one '...'")
    missing = ndim - len(items) + len(dots)
    if missing < 0:
        raise IndexError(f"{len(items) - len(dots)} indices for an array of {ndim} dimensions")
    at = dots[0] if dots else len(items)
    return [*items[:at], *[slice(None)] * missing, *items[at + 1 :]]


def _parse_axis(item: Any, length: int, name: str) -> tuple[Index, bool]:
    """Return the index for one item of a selection, and whether its axis is kept."""
    if item is Ellipsis:
        return range(length), True
    if isinstance(item, slice):
        try:
            return simplify(range(length)[item]), True
        except (TypeError, ValueError) as error:
            raise type(error)(f"bad slice {item} for dimension {name!r}: {error}") from None
    if type(item) is int:
        _check_bounds(item, item, length, name)
        return range(item % length, item % length + 1), False
    if (cells := np.asarray(item)).ndim == 0 and cells.dtype.kind in "iu":
        return _parse_axis(cells.item(), length, name)
    if cells.ndim != 1 or (cells.size and cells.dtype.kind not in "biu"):
        raise IndexError(
            f"dimension {name!r} takes an integer, a slice, or a 1-D array of integers or "
            f"booleans, not {item!r}"
        )
    if cells.dtype.kind == "b":
        if len(cells) != length:
            raise IndexError(f"a mask of {len(cells)} for dimension {name!r} of length {length}")
        return simplify(np.flatnonzero(cells)), True
    if not cells.size:
        return range(0), True
    _check_bounds(int(cells.min()), int(cells.max()), length, name)
    return simplify(cells.astype(np.int64) % length), True


def _check_bounds(lowest: int, highest: int, length: int, name: str) -> None:
    if lowest < -length or highest >= length:
        cell = highest if highest >= length else lowest
        raise IndexError(f"index {cell} is out of range for dimension {name!r} of length {length}")
