"""Statistics and differences, computed for each tile in forms that can be added together."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabio.file_formats.conventions import DEFAULT_FILLS
from slabio.file_formats.grid_attributes import undeclared_markers
from slabio.geometry.index import Array, Box
from slabio.schema import Schema
from slabio.views.cf import Packing


def markers_of(schema: Schema, further: Sequence[float]) -> tuple[Any, ...]:
    """Return the values, besides NaN, that mark a missing cell in a decoded variable."""
    packing = Packing.of(schema, "")
    is_netcdf_float = schema.dtype in (np.float32, np.float64)
    return (
        *(packing.missing if packing else ()),
        *([DEFAULT_FILLS["f4"]] if is_netcdf_float else ()),
        *undeclared_markers(schema),
        *further,
    )


def is_missing(values: Array, markers: Sequence[Any]) -> Array:
    missing = np.asarray(values != values)
    with np.errstate(over="ignore"):
        for marker in markers:
            missing |= values == marker
    return missing


@dataclass(frozen=True)
class Summary:
    """The count, extremes and sum of the cells that are not missing."""

    count: int = 0
    missing: int = 0
    minimum: Any = None
    maximum: Any = None
    total: Any = 0

    @classmethod
    def of(cls, values: Array, markers: Sequence[Any]) -> Summary:
        missing = is_missing(values, markers)
        good = values[~missing] if missing.any() else values
        if not good.size:
            return cls(missing=values.size)
        with np.errstate(all="ignore"):
            total: Any = good.sum(dtype=np.float64)
            total = np.longdouble(total) if np.isfinite(total) else good.sum(dtype=np.longdouble)
        return cls(good.size, values.size - good.size, good.min(), good.max(), total)

    def __add__(self, other: Summary) -> Summary:
        both = [part for part in (self, other) if part.count]
        with np.errstate(all="ignore"):
            return Summary(
                self.count + other.count,
                self.missing + other.missing,
                min((part.minimum for part in both), default=None),
                max((part.maximum for part in both), default=None),
                self.total + other.total,
            )

    @property
    def mean(self) -> float | None:
        return float(self.total / self.count) if self.count else None


@dataclass(frozen=True)
class Tolerance:
    relative: float = 0
    absolute: float = 0


@dataclass(frozen=True)
class Worst:
    """The cell in which two sources differ most, and its values in both."""

    gap: float
    """The absolute difference. It is infinite for NaN against a number, and for text."""
    cell: tuple[int, ...]
    a: Any
    b: Any


@dataclass(frozen=True)
class Difference:
    """The number of cells in which two sources differ, and the worst of them."""

    count: int = 0
    one_sided: int = 0
    """How many of those cells are NaN in only one source."""
    worst: Worst | None = None

    @classmethod
    def of(cls, box: Box, a: Array, b: Array, tolerance: Tolerance) -> Difference:
        cells = np.flatnonzero(_unequal(a.ravel(), b.ravel()))
        left, right = a.ravel()[cells], b.ravel()[cells]
        gaps, one_sided = np.full(len(cells), np.inf), 0
        if a.dtype.kind in _NUMBERS:
            gaps, beyond = _gaps(left, right, tolerance)
            one_sided = int(np.count_nonzero((left != left) | (right != right)))
            cells, gaps, left, right = cells[beyond], gaps[beyond], left[beyond], right[beyond]
        if not len(cells):
            return cls()
        at = int(gaps.argmax())
        inner = np.unravel_index(cells[at], a.shape) if a.ndim else ()
        cell = tuple(int(part.start + n) for part, n in zip(box, inner, strict=True))
        return cls(len(cells), one_sided, Worst(float(gaps[at]), cell, left[at], right[at]))

    def __add__(self, other: Difference) -> Difference:
        found = [part.worst for part in (self, other) if part.worst]
        return Difference(
            self.count + other.count,
            self.one_sided + other.one_sided,
            min(found, key=lambda worst: (-worst.gap, worst.cell), default=None),
        )


_NUMBERS, _TEXT = "biufc", "OSUT"


def are_comparable(a: np.dtype[Any], b: np.dtype[Any]) -> bool:
    if a.names or b.names:
        return a.names == b.names and all(
            a[name].shape == b[name].shape and are_comparable(a[name].base, b[name].base)
            for name in a.names or ()
        )
    return a == b or any(a.kind in kinds and b.kind in kinds for kinds in (_NUMBERS, _TEXT, *"Mm"))


def _unequal(a: Array, b: Array) -> Array:
    """Return a mask of the items that differ. NaN equals NaN, and text equals its UTF-8 bytes."""
    if a.dtype.names:
        unequal = np.any([_unequal(a[name], b[name]) for name in a.dtype.names], axis=0)
    elif a.dtype.kind in _TEXT and (a.dtype.hasobject or a.dtype.kind != b.dtype.kind):
        pairs = zip(a.ravel().tolist(), b.ravel().tolist(), strict=True)
        unequal = np.array([_as_plain(x) != _as_plain(y) for x, y in pairs], bool)
    else:
        if (a.dtype.kind in "fc") != (b.dtype.kind in "fc"):
            a, b = _widened(a, b)
        unequal = (a != b) & ((a == a) | (b == b))
    return np.asarray(np.reshape(unequal, (len(a), -1)).any(axis=1))


def _as_plain(cell: Any) -> Any:
    if isinstance(cell, str):
        return cell.encode("utf-8", "surrogateescape")
    return repr(cell.tolist()) if isinstance(cell, np.ndarray) else cell


def _widened(a: Array, b: Array) -> tuple[Array, Array]:
    """Cast both to one float type: long double for 64-bit integers, which float64 would round."""
    is_long = any(side.dtype.kind in "iu" and side.itemsize > 4 for side in (a, b))
    dtype = np.result_type(a, b, np.longdouble if is_long else np.float64)
    return a.astype(dtype), b.astype(dtype)


def _gaps(a: Array, b: Array, tolerance: Tolerance) -> tuple[Array, Array]:
    """Return the absolute differences, and a mask of those beyond the tolerance."""
    a, b = _widened(a, b)
    with np.errstate(all="ignore"):
        gaps = np.abs(a - b)
        allowed = tolerance.absolute + tolerance.relative * np.abs(b)
        within = (gaps <= allowed) & np.isfinite(gaps) & (allowed > 0)
    return np.where(np.isnan(gaps), math.inf, gaps), ~within
