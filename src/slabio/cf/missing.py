"""Which cells are missing. Every route by which values are read or written asks this module.

A cell is missing if it holds NaN or a *marker*. The markers of a variable are its ``_FillValue``
and ``missing_value``, and the value that its format implies where there is no ``_FillValue``:
netCDF's default fill value, or ParFlow's value for inactive cells. Cells outside the valid range
are not missing unless the caller asks for that, because the range is often what is wrong.

Sources carry markers in their cells. Decoding turns those of floats into NaN, and `masked` puts a
mask over those of integers as the values are handed to the user.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from slabio.cf.casts import ROUNDING_RECORDS, Cast, meant_type, without_records
from slabio.engine.native import kernels
from slabio.geometry.index import Array
from slabio.schema import Attrs, Schema
from slabio.structs import dataclass, replace

MISSING = ("_FillValue", "missing_value")
VALID = ("valid_min", "valid_max", "valid_range")
LIMITS = (*VALID, "actual_range")
DEFAULT_FILLS = {
    "i1": -127,
    "u1": 255,
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
    "S1": b"",
}
"""netCDF's default fill value for each of its types."""
_TYPED_FILLS = {k: np.dtype(k).type(fill) for k, fill in DEFAULT_FILLS.items() if k[1] != "1"}


def default_fill(dtype: np.dtype[Any]) -> Any:
    """Return the marker that netCDF implies for a type. Bytes and text have none."""
    return _TYPED_FILLS.get(dtype.str[1:])


def numbers_in(value: Any) -> Array:
    """Return an attribute as a 1-D array of numbers, which is empty if it is not numeric."""
    array = np.asarray(value).ravel()
    if array.dtype.kind in "US":
        try:
            return array.astype(np.float64)
        except ValueError:
            return np.empty(0)
    return array if array.dtype.kind in "iuf" else np.empty(0)


def _declared(attrs: Attrs, dtype: np.dtype[Any], keys: Sequence[str] = MISSING) -> list[Any]:
    """Return the attributes' markers as cells of `dtype` hold them, without those that none can."""
    found = []
    for marker in (m for key in keys if key in attrs for m in numbers_in(attrs[key])):
        for held in (meant_type(attrs, dtype), dtype):
            with suppress(ValueError):
                cell = Cast("", exact=held.kind != "f").to(np.asarray(marker), held)
                found.append(cell.view(dtype)[()])
                break
    return found


def markers_in(attrs: Attrs, dtype: np.dtype[Any]) -> Array:
    """Return the markers that attributes declare, in the type `dtype` and without NaN."""
    return np.array([marker for marker in _declared(attrs, dtype) if marker == marker], dtype)


def implied_marker(schema: Schema) -> Any:
    """Return the format's own marker, or None if ``_FillValue`` or ``_Unsigned`` overrules it."""
    attrs, dtype = schema.attrs, schema.dtype
    if schema.implied_fill is None or dtype.kind not in "iuf" or meant_type(attrs, dtype) != dtype:
        return None
    return None if _declared(attrs, dtype, ["_FillValue"]) else dtype.type(schema.implied_fill)


@functools.lru_cache(maxsize=256)
def markers_of(schema: Schema) -> tuple[Any, ...]:
    """Return all values but NaN that mark a variable's missing cells, in its stored type."""
    if schema.dtype.kind not in "iuf" or (not schema.attrs and schema.implied_fill is None):
        return ()
    found = [*_declared(schema.attrs, schema.dtype), implied_marker(schema)]
    return tuple(dict.fromkeys([m for m in found if m is not None and m == m]))


def fill_of(schema: Schema) -> Any:
    """Return the value to store for a missing cell, or None if the variable has no way to say so.

    Floats that declare no marker take NaN.
    """
    if schema.dtype.kind not in "iuf":
        return None
    if declared := _declared(schema.attrs, schema.dtype):
        return declared[0]
    return schema.dtype.type(np.nan) if schema.dtype.kind == "f" else implied_marker(schema)


def with_fill(schema: Schema) -> tuple[Schema, Any]:
    """Return the schema and value for cells that nothing supplies, such as those of a lost tile.

    Integers that have no marker declare netCDF's default fill value.
    """
    dtype = schema.dtype
    if dtype.kind not in "iuf":
        by_kind = {"c": np.nan, "M": "NaT", "m": "NaT", "O": ""}
        return schema, by_kind.get(dtype.kind, np.zeros((), dtype))
    if (fill := fill_of(schema)) is None:
        fill = dtype.type(DEFAULT_FILLS[dtype.str[1:]])
        schema = replace(schema, attrs={**schema.attrs, "_FillValue": fill})
    return schema, fill


def marked(values: Array, markers: Sequence[Any]) -> Array | None:
    """Return the mask of the cells that hold one of `markers`, or None if no cell does.

    NaN may be among them, and then stands for NaT too.
    """
    found = None
    for marker in markers:
        if values.dtype.kind in "iuf" and not _may_hold(values, marker):
            continue
        if np.count_nonzero(mask := values == marker if marker == marker else values != values):
            found = mask if found is None else found | mask
    return None if found is None else np.asarray(found)


def _may_hold(values: Array, marker: Any) -> bool:
    if marker == marker:
        return kernels.may_hold(values, marker)
    return values.size <= 2**14 or bool(np.isnan(values.min()))


def masked(values: Array, schema: Schema) -> Array:
    """Return values that were read as the user is to get them, without a copy.

    Decoded integers with missing cells become a masked array; all else is returned as it is. A
    masked array, which is the user's ``out=``, gets the new mask.
    """
    # The first test spares a short script the import of numpy.ma.
    if type(values) is not np.ndarray and isinstance(values, np.ma.MaskedArray):
        values.mask = np.ma.getmaskarray(masked(values.data, schema))
        return values
    if not schema.is_decoded or values.dtype.kind not in "iu":
        return values
    markers = markers_of(schema)
    mask = marked(np.asarray(values), markers)
    return values if mask is None else np.ma.MaskedArray(values, mask, fill_value=markers[0])


@dataclass(frozen=True)
class ValidRange:
    """The limits of a variable's stored values. None stands for no limit."""

    low: Any
    high: Any
    meant: np.dtype[Any]
    """The type of the limits, as which the stored values are read."""

    @classmethod
    def of(cls, attrs: Attrs, dtype: np.dtype[Any], *, exact: bool = True) -> ValidRange | None:
        """Return the range that the attributes declare, if any.

        With `exact`, as in netCDF4-python, a limit counts only if the type holds it exactly.
        """
        meant = meant_type(attrs, dtype)

        def limits(key: str, count: int) -> list[Any]:
            given = np.ravel(attrs.get(key, ()))
            for held in (dtype, meant) if given.size == count else ():
                with suppress(TypeError, ValueError):
                    return list(Cast(key, exact).to(given, held).view(meant))
            return [None] * count

        low, high = limits("valid_range", 2)
        if low is None:
            (low,), (high,) = limits("valid_min", 1), limits("valid_max", 1)
        return None if low is None and high is None else cls(low, high, meant)

    def excludes(self, values: Array) -> Any:
        """Return a mask of the stored values outside the range."""
        values = values.view(self.meant)
        below = False if self.low is None else values < self.low
        return below | (False if self.high is None else values > self.high)


def with_widest_limits(parts: Sequence[Attrs]) -> Attrs:
    """Return the first part's attributes, with limits that admit whatever any part admits.

    Readers mask the cells outside a valid range, so the first part's range would hide good values
    of the others. A side on which some part has no limit gets none. A record of rounding stays only
    if it is true of all parts.
    """
    first = parts[0]
    records = [key for key in ROUNDING_RECORDS if key in first]
    if any(not np.array_equal(part.get(key, ()), first[key]) for key in records for part in parts):
        first = without_records(first)
    if not any(key in first for key in LIMITS) or all(
        part is first or all(np.array_equal(part.get(k, ()), first.get(k, ())) for k in LIMITS)
        for part in parts
    ):
        return first
    attrs = {key: value for key, value in first.items() if key not in LIMITS}
    low = _extreme(min, [_limit(part, "valid_range", 0, "valid_min") for part in parts], first)
    high = _extreme(max, [_limit(part, "valid_range", 1, "valid_max") for part in parts], first)
    if "valid_range" in first and low is not None and high is not None:
        attrs["valid_range"] = np.array([low, high])
    else:
        attrs |= {k: v for k, v in (("valid_min", low), ("valid_max", high)) if v is not None}
    low = _extreme(min, [_limit(part, "actual_range", 0) for part in parts], first)
    high = _extreme(max, [_limit(part, "actual_range", 1) for part in parts], first)
    if low is not None and high is not None:
        attrs["actual_range"] = np.array([low, high])
    return attrs


def _limit(attrs: Attrs, pair: str, side: int, single: str = "") -> Any:
    """Return one end of the range attribute `pair`, or else the attribute `single`, or None."""
    limits = np.ravel(attrs.get(pair, ()))
    limits = limits[side : side + 1] if limits.size == 2 else np.ravel(attrs.get(single, ()))
    return limits[0] if limits.size == 1 and limits.dtype.kind in "iuf" else None


def _extreme(choose: Any, limits: Sequence[Any], attrs: Attrs) -> Any:
    """Return ``choose(limits)``, or None if a limit is missing or they are not comparable."""
    if any(limit is None for limit in limits) or "_Unsigned" in attrs:
        return None
    # The limits of packed integers are packed if they are integers, and unpacked if floats.
    is_packed = "scale_factor" in attrs or "add_offset" in attrs
    if is_packed and len({limit.dtype.kind == "f" for limit in limits}) > 1:
        return None
    return choose(limits)
