"""One variable of many files: stacked, concatenated or compared, if its values mean the same."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from slabio.cf import missing
from slabio.cf.missing import LIMITS, MISSING
from slabio.cf.packing import PACKING
from slabio.cf.times import Recount, is_time, same_times
from slabio.engine.composite import end_to_end
from slabio.engine.overlap import overlap
from slabio.engine.source import MemorySource, Source, read, tiles
from slabio.geometry.index import Array, cells_of, whole
from slabio.schema import Attrs, Schema, default_dims
from slabio.structs import replace
from slabio.views.closeness import are_close, other_units, same_value
from slabio.views.decoded import cast, decoded
from slabio.views.mapped import Mapped

_MEANING = (*PACKING, *MISSING, "units", "calendar")
"""Attributes that say what the numbers mean, so that all parts must agree on them."""
_FLAG_NUMBERS = ("flag_masks", "flag_values")
_FLAGS = (*_FLAG_NUMBERS, "flag_meanings")


def stacked(parts: Sequence[Source], names: Sequence[str], dim: str, dtype: Any = None) -> Source:
    """Join `parts` along a new first dimension. `names` are their names in error messages."""
    check_shapes(parts, names, ())
    dims = parts[0].schema.dims
    if dim in dims:
        raise ValueError(f"{names[0]} has a dimension {dim!r} already; use concat= to extend it")
    parts, schema = harmonised(parts, names, dtype)
    dims = dims if schema.has_named_dims else default_dims(len(dims) + 1)[1:]
    schema = replace(schema, shape=(len(parts), *schema.shape), dims=(dim, *dims))
    return end_to_end(schema, parts, 0)


def concatenated(
    parts: Sequence[Source], names: Sequence[str], axis: int, dtype: Any = None
) -> Source:
    """Join `parts` along an existing axis. The other arguments are those of `harmonised`."""
    check_shapes(parts, names, (axis,))
    parts, schema = harmonised(parts, names, dtype)
    length = sum([part.schema.shape[axis] for part in parts])
    schema = replace(schema, shape=(*schema.shape[:axis], length, *schema.shape[axis + 1 :]))
    return end_to_end(schema, parts, axis)


def harmonised(
    parts: Sequence[Source], names: Sequence[str], dtype: Any
) -> tuple[Sequence[Source], Schema]:
    """Convert the parts to one type and the same time units, for a join.

    Return them with the schema of the join, whose shape the caller must still set. The type is
    `dtype`, or else the smallest that holds every value.
    """
    parts = in_common_time_units(parts, names)
    members = [dict(part.schema.dtype.metadata or {}).get("enum") for part in parts]
    for own, name in zip(members, names, strict=True):
        if own != members[0]:
            raise ValueError(
                f"{name} does not fit: its enum has the members {own}, but that of {names[0]} has "
                f"{members[0]}"
            )
    if dtype is None:
        types = {part.schema.dtype for part in parts}
        try:
            # NumPy would take the padding out of a type of records, even beside itself.
            common = np.result_type(*types) if len(types) > 1 else types.pop()
        except TypeError as error:
            raise TypeError(f"{names[0]} and the others have no common type: {error}") from None
    parts = [
        cast(part, common if dtype is None else dtype, name, exact=dtype is None)
        for part, name in zip(parts, names, strict=True)
    ]
    parts = _with_one_implied_marker(parts, names)
    fill = next((part for part in parts if part.schema.is_masked), parts[0]).schema.fill_value
    attrs = _common_attrs(parts, names)
    implied = next((m for part in parts if (m := part.schema.implied_fill) is not None), None)
    changes = {"attrs": attrs, "chunks": None, "fill_value": fill, "implied_fill": implied}
    encoding = parts[0].schema.encoding
    encoding = encoding and encoding.joined_with(part.schema.encoding for part in parts)
    return parts, replace(parts[0].schema, encoding=encoding, **changes)


def _with_one_implied_marker(parts: Sequence[Source], names: Sequence[str]) -> Sequence[Source]:
    """Mark missing cells alike in parts whose formats or stored types imply different markers."""
    if len({part.schema.implied_fill for part in parts}) == 1:
        return parts
    dtype, own = parts[0].schema.dtype, [missing.implied_marker(part.schema) for part in parts]
    if not (markers := sorted(set(own) - {None})):
        return parts
    marker = markers[0] if len(markers) == 1 else missing.default_fill(dtype)
    return [
        part
        if old == marker or (old is None and dtype.kind == "f")
        else Mapped(
            replace(part.schema, implied_fill=marker), part, partial(_mark, name, old, marker)
        )
        for part, name, old in zip(parts, names, own, strict=True)
    ]


def _mark(name: str, old: Any, new: Any, values: Array, out: Array) -> None:
    if (values == new).any():
        raise ValueError(
            f"{name} holds the value {new}, which marks missing cells in the files that it is "
            "joined with; load them with a float dtype"
        )
    out[...] = values if old is None else np.where(values == old, new, values)


def check_shapes(parts: Sequence[Source], names: Sequence[str], axes: Sequence[int]) -> None:
    """Refuse parts that differ in their dimensions, or in a length other than along `axes`."""
    first = parts[0].schema
    fixed = [axis for axis in range(first.ndim) if axis not in axes]
    for part, name in zip(parts, names, strict=True):
        schema = part.schema
        if schema.ndim != first.ndim or any(schema.shape[a] != first.shape[a] for a in fixed):
            raise ValueError(
                f"{name} does not fit: its shape is {schema.shape}, but that of {names[0]} is "
                f"{first.shape}"
            )
        if schema.dims != first.dims and schema.has_named_dims and first.has_named_dims:
            raise ValueError(
                f"{name} does not fit: its dimensions are {schema.dims}, but those of "
                f"{names[0]} are {first.dims}"
            )


def other_packing(a: Attrs, b: Attrs) -> str | None:
    """Return the first attribute of packing or missing values in which two variables differ."""
    keys = () if a is b else PACKING + MISSING
    return next((key for key in keys if not same_value(a.get(key), b.get(key))), None)


def packed_alike(parts: Sequence[Source]) -> bool:
    return not any(other_packing(parts[0].schema.attrs, part.schema.attrs) for part in parts)


def _common_attrs(parts: Sequence[Source], names: Sequence[str]) -> Attrs:
    """Return the first part's attributes, with valid ranges widened to cover all parts.

    Raise `ValueError` if the parts differ in packing, missing values or units.
    """
    first = parts[0].schema.attrs
    for part, name in zip(parts, names, strict=True):
        attrs = part.schema.attrs
        for key in () if attrs is first else _MEANING:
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
    return missing.with_widest_limits([part.schema.attrs for part in parts])


def all_flags(parts: Sequence[Source], names: Sequence[str], dtype: Any) -> dict[str, Any]:
    """Return the flag attributes that explain the values of all parts, if the first's do not.

    Later files of a product often add flags. One that gives a value another meaning is refused.
    `dtype` is the type of the join.
    """
    flagged = {
        id(attrs): (attrs, name)
        for attrs, name in zip((part.schema.attrs for part in parts), names, strict=True)
        if "flag_meanings" in attrs
    }
    if not flagged:
        return {}
    first, home = next(iter(flagged.values()))
    keys = [key for key in _FLAG_NUMBERS if key in first]
    if all(same_value(first.get(k), a.get(k)) for a, _ in flagged.values() for k in _FLAGS):
        return {} if first is parts[0].schema.attrs else {k: first[k] for k in _FLAGS if k in first}
    table: dict[tuple[Any, ...], str] = {}
    for attrs, name in flagged.values():
        words = " ".join(map(str, np.ravel(attrs["flag_meanings"]))).split()
        columns = [missing.numbers_in(attrs[key]).tolist() for key in _FLAG_NUMBERS if key in attrs]
        is_table = all(key in attrs for key in keys) and [*map(len, columns)] == [len(words)] * len(
            keys
        )
        rows = zip(zip(*columns, strict=True), words, strict=True)
        if not (keys and is_table) or any(table.setdefault(n, word) != word for n, word in rows):
            ours, theirs = ({key: a[key] for key in _FLAGS if key in a} for a in (attrs, first))
            raise ValueError(
                f"{name} does not fit: its flags {ours} contradict those of the files before it, "
                f'such as {theirs} of {home}; pass join="override" to use the first'
            )
    numbers = zip(keys, zip(*table, strict=True), strict=True)
    found = {key: np.array(column).astype(dtype) for key, column in numbers}
    return found | {"flag_meanings": " ".join(table.values())}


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
                np.isin(old, missing.markers_of(part.schema)), old.astype(new.dtype), new
            )
            attrs = {key: v for key, v in attrs.items() if key not in (*LIMITS, "calendar")}
            attrs |= {key: first[key] for key in ("units", "calendar") if key in first}
            schema = replace(part.schema, dtype=new.dtype, attrs=attrs)
            part = MemorySource(schema, values)
        recounted.append(part)
    return recounted


def same_as(used: Source, others: Sequence[Source], what: str) -> list[bool]:
    """Tell for each of `others` whether it equals `used` once decoded. `used` is read only once."""
    if not packed_alike([used, *others]):
        used, *others = (decoded(source, what, float) for source in (used, *others))
    # If the times cannot be converted, the comparison of the units below fails.
    with suppress(ValueError):
        used, *others = in_common_time_units([used, *others], [what] * (len(others) + 1))
    schema = used.schema
    same = [
        other.schema.shape == schema.shape and not other_units(schema.attrs, other.schema.attrs)
        for other in others
    ]

    def compare(number: int, _: object) -> None:
        same[number] = are_close(values, read(others[number], part))

    for cells in map(cells_of, tiles(used, whole(schema.shape)).boxes()):
        values, part = read(used, cells), None if cells == whole(schema.shape) else cells
        numbers = [n for n, other in enumerate(others) if same[n] and other is not used]
        overlap(compare, numbers, others[0].access().requests or 1, buffered=values.nbytes)
    return same
