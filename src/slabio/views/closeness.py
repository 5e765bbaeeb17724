"""Whether two attributes, units or coordinates are the same.

Two programs, or one on two machines, seldom compute a grid to the same bits, and one file may
hold it in single precision and the next in double. Values count as the same if they differ by
no more than such rounding, and by no more than a tenth of the grid's spacing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from slabio.cf.times import calendar_of, is_time, same_times
from slabio.geometry.index import Array
from slabio.schema import Attrs

_DOUBLE = 1e-12
"""The relative error that a chain of operations in double precision may leave."""
_SINGLE = 4 * float(np.finfo(np.float32).eps)


def same_value(a: Any, b: Any) -> bool:
    """Tell whether two attributes or arrays are equal, with NaN equal to itself."""
    if type(a) is type(b) and isinstance(a, str | int | dict | None):
        return bool(a == b)
    a, b = (
        np.asarray(a, object if isinstance(a, list) else None),
        np.asarray(b, object if isinstance(b, list) else None),
    )
    if {a.dtype.kind, b.dtype.kind} == {"S", "O"}:
        # netCDF stores byte strings as text.
        a, b = (
            np.char.decode(x, errors="surrogateescape") if x.dtype.kind == "S" else x
            for x in (a, b)
        )
    return a.shape == b.shape and bool(np.all((a == b) | ((a != a) & (b != b))))


def same_attrs(a: Attrs, b: Attrs) -> bool:
    return not (a or b) or (
        a.keys() == b.keys() and all(v is b[k] or same_value(v, b[k]) for k, v in a.items())
    )


def other_units(a: Attrs, b: Attrs) -> str | None:
    """Return ``"units"`` or ``"calendar"`` if two variables differ in that, and else None."""
    if is_time(a) and is_time(b):
        is_same_calendar = calendar_of(a) == calendar_of(b)
        in_units = is_same_calendar and a["units"] != b["units"]
        return None if same_times(a, b) else "units" if in_units else "calendar"
    differ = (k for k in ("units", "calendar") if k in a and k in b and not same_value(a[k], b[k]))
    return next(differ, None)


def tolerance(arrays: Sequence[Array], *, single: bool = True) -> float:
    """Return the largest difference between values of `arrays` that counts as rounding.

    With ``single=False`` only rounding in double precision counts, for values that form no grid.
    """
    if not any(array.dtype.kind == "f" for array in arrays):
        return 0.0
    largest, spacing, is_single = 0.0, np.inf, False
    for array in arrays:
        values = array[np.isfinite(array)].astype(np.float64)
        if not values.size:
            continue
        largest = max(largest, float(np.abs(values).max()))
        if span := float(np.ptp(values)):
            spacing = min(spacing, span / (max(array.shape) - 1))
        # A double may hold what was once rounded to single precision.
        with np.errstate(over="ignore"):
            is_single = is_single or bool((values.astype(np.float32) == values).all())
    # Without a spacing to bound it, single precision would confuse distinct times.
    relative = _SINGLE if single and is_single and np.isfinite(spacing) else _DOUBLE
    return min(relative * largest, spacing / 10)


def are_close(a: Array, b: Array) -> bool:
    """Tell whether two arrays are equal but for rounding. NaN equals itself."""
    if a.shape != b.shape:
        return False
    if a.dtype == b.dtype and not a.dtype.hasobject and a.tobytes() == b.tobytes():
        return True
    if not {a.dtype.kind, b.dtype.kind} <= set("iuf"):
        return same_value(a, b)
    if a.dtype.kind == b.dtype.kind == "f":
        narrow = min(a.dtype, b.dtype)
        with np.errstate(over="ignore"):
            if same_value(a.astype(narrow), b.astype(narrow)):
                return True
    if not (margin := tolerance([a, b])):
        return same_value(a, b)
    return bool(np.isclose(a, b, rtol=0, atol=margin, equal_nan=True).all())


def ranks_of(values: Array, margin: float) -> Array:
    """Return for each value how many distinct ones are smaller. Those within `margin` are equal."""
    distinct, ranks = np.unique(values, return_inverse=True, equal_nan=False)
    if not margin:
        return ranks
    merged: Array = np.append(0, np.cumsum(~(np.diff(distinct) <= margin)))[ranks]
    return merged
