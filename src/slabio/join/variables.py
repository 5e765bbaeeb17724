"""Stacking and concatenating sources, with the checks that their values mean the same."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slabio.engine.composite import end_to_end
from slabio.engine.source import MemorySource, Source, read
from slabio.geometry.index import Array
from slabio.schema import Attrs, Schema, default_dims
from slabio.views.cast import cast
from slabio.views.cf import MISSING, PACKING, markers_in
from slabio.views.limits import LIMITS, with_widest_limits
from slabio.views.times import Recount, calendar_of, is_time, same_times

_MEANING = (*PACKING, *MISSING, "units", "calendar")
"""Attributes that say what the numbers mean, so that all parts must agree on them."""


def stacked(parts: Sequence[Source], names: Sequence[str], dim: str, dtype: Any = None) -> Source:
    """Join `parts` along a new first dimension. `names` are their names in error messages."""
    check_shapes(parts, names, ())
    dims = parts[0].schema.dims
    if dim in dims:
        raise ValueError(f"{names[0]} has a dimension {dim!r} already; use concat= to extend it")
    parts, schema = harmonised(parts, names, dtype)
    dims = dims if schema.has_named_dims else default_dims(len(dims) + 1)[1:]
    schema = replace(schema, shape=(len(parts), *schema.shape), dims=(dim, *dims))
    return _end_to_end(schema, parts, 0, np.stack)


def concatenated(
    parts: Sequence[Source], names: Sequence[str], axis: int, dtype: Any = None
) -> Source:
    """Join `parts` along an existing axis. The other arguments are those of `harmonised`."""
    check_shapes(parts, names, (axis,))
    parts, schema = harmonised(parts, names, dtype)
    length = sum([part.schema.shape[axis] for part in parts])
    schema = replace(schema, shape=(*schema.shape[:axis], length, *schema.shape[axis + 1 :]))
    return _end_to_end(schema, parts, axis, np.concatenate)


def _end_to_end(
    schema: Schema, parts: Sequence[Source], axis: int, in_memory: Callable[..., Array]
) -> Source:
    values = [part.values for part in parts if isinstance(part, MemorySource)]
    if len(values) == len(parts):
        return MemorySource(schema, in_memory(values, axis))
    return end_to_end(schema, parts, axis)


def harmonised(
    parts: Sequence[Source], names: Sequence[str], dtype: Any
) -> tuple[Sequence[Source], Schema]:
    """Convert the parts to one type and the same time units, for a join.

    Return them with the schema of the join, whose shape the caller must still set. The type is
    `dtype`, or else the smallest that holds every value.
    """
    parts = in_common_time_units(parts, names)
    if dtype is None:
        try:
            common = np.result_type(*{part.schema.dtype for part in parts})
        except TypeError as error:
            raise TypeError(f"{names[0]} and the others have no common type: {error}") from None
    parts = [
        cast(part, common if dtype is None else dtype, name, exact=dtype is None)
        for part, name in zip(parts, names, strict=True)
    ]
    fill = next((part for part in parts if part.schema.is_masked), parts[0]).schema.fill_value
    attrs = _common_attrs(parts, names)
    return parts, replace(parts[0].schema, attrs=attrs, chunks=None, fill_value=fill)


def check_shapes(parts: Sequence[Source], names: Sequence[str], axes: Sequence[int]) -> None:
    """Refuse parts that differ in their dimensions, or in a length other than along `axes`."""
    first = parts[0].schema
    for part, name in zip(parts, names, strict=True):
        schema = part.schema
        if schema.shape != first.shape and (
            schema.ndim != first.ndim
            or any(
                a != b
                for i, (a, b) in enumerate(zip(schema.shape, first.shape, strict=True))
                if i not in axes
            )
        ):
            raise ValueError(
                f"{name} does not fit: its shape is {schema.shape}, but that of {names[0]} is "
                f"{first.shape}"
            )
        if schema.dims != first.dims and schema.has_named_dims and first.has_named_dims:
            raise ValueError(
                f"{name} does not fit: its dimensions are {schema.dims}, but those of "
                f"{names[0]} are {first.dims}"
            )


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


def packed_alike(parts: Sequence[Source]) -> bool:
    """Tell whether all parts have the same packing and the same missing values."""
    first = parts[0].schema.attrs
    return all(
        first.get(key) is attrs.get(key) or same_value(first.get(key), attrs.get(key))
        for attrs in (part.schema.attrs for part in parts)
        if attrs is not first
        for key in PACKING + MISSING
    )


def _common_attrs(parts: Sequence[Source], names: Sequence[str]) -> Attrs:
    """Return the first part's attributes, with valid ranges widened to cover all parts.

    Raise `ValueError` if the parts differ in packing, missing values or units.
    """
    first = parts[0].schema.attrs
    for part, name in zip(parts, names, strict=True):
        attrs = part.schema.attrs
        for key in _MEANING:
            a, b = first.get(key), attrs.get(key)
            if a is b or same_value(a, b):
                continue
            if key in ("units", "calendar") and (
                a is None or b is None or not other_units(first, attrs)
            ):
                continue
            # Decoded floats use NaN for missing cells, whether or not they say so.
            if key in MISSING and all(v is None or same_value(v, np.nan) for v in (a, b)):
                continue
            remedy = "" if key in ("units", "calendar") else "; load it decoded, with a float dtype"
            raise ValueError(
                f"{name} does not fit: its {key} is {b!r}, but that of {names[0]} is {a!r}{remedy}"
            )
    return with_widest_limits([part.schema.attrs for part in parts])


def in_common_time_units(parts: Sequence[Source], names: Sequence[str]) -> Sequence[Source]:
    """Convert times to the units of the first part, since files often have their own origins."""
    first = parts[0].schema.attrs
    if not all(is_time(part.schema.attrs) for part in parts):
        return parts
    recounted = []
    for part, name in zip(parts, names, strict=True):
        attrs = part.schema.attrs
        if not same_times(attrs, first):
            old = read(part)
            new = Recount.between(attrs, first, f"{name} does not fit {names[0]}")(old)
            values = np.where(
                np.isin(old, markers_in(attrs, old.dtype)), old.astype(new.dtype), new
            )
            attrs = {key: v for key, v in attrs.items() if key not in (*LIMITS, "calendar")}
            attrs |= {key: first[key] for key in ("units", "calendar") if key in first}
            schema = replace(part.schema, dtype=new.dtype, attrs=attrs)
            part = MemorySource(schema, values)
        recounted.append(part)
    return recounted
