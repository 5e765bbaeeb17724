"""The schema of a variable that a save creates, and the conversion of its values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from slabio.engine.source import MemorySource
from slabio.file_formats.base import Ability, Catalog, Format
from slabio.file_formats.conventions import DEFAULT_FILLS, bounds_of
from slabio.geometry.grid import default_chunks
from slabio.geometry.index import Shape
from slabio.saving.conversion import Conversion, Filling, requested_cast, rounding_for
from slabio.saving.items import Item
from slabio.saving.rounding import RECORDS
from slabio.saving.settings import Settings, UnmarkedFill
from slabio.schema import Attrs, Schema
from slabio.views import cf
from slabio.views.cast import Cast, cast_attrs
from slabio.views.times import NOT_A_TIME, Recount, is_duration, units_to_store


def new_variable(
    name: str,
    items: Mapping[str, Item],
    settings: Settings,
    format: Format,
    existing: Catalog | None,
) -> tuple[Schema, Conversion]:
    """Return the schema in which the item `name` is stored, and the conversion of its values.

    `items` must have their final axes and unlimited dimensions already.
    """
    item, what = items[name], f"{settings.path}: {name}"
    settings = settings.of(name, item)
    if settings.pack is not None:
        schema, conversion = _packed(item, settings, what)
    else:
        given, recount = item.schema, None
        if item.is_dates or (given.dtype.kind == "m" and format.has_netcdf_types):
            given = _counted(name, items, format)
            recount = Recount.between(item.schema.attrs, given.attrs, what)
        schema, conversion = _cast(item, given, settings, format, existing, what)
        conversion = conversion if recount is None else replace(conversion, recount=recount)
    # A format without attributes cannot tell its readers of a fill value.
    marked = schema if Ability.LABELS in format.abilities else replace(schema, attrs={})
    is_recoded = conversion.recount is not None or conversion.packing is not None
    marker = schema.attrs.get("_FillValue")
    fill = marker if schema.dtype.kind in "iuf" and np.isscalar(marker) else None
    is_as_it_was = schema.dtype == item.schema.dtype and settings.fill_value is None
    if item.unwritten is not None and is_as_it_was:
        fill = item.unwritten
    schema = replace(
        schema,
        chunks=_chunks(schema, settings),
        compression=settings.compression or format.default_compression,
        level=settings.level,
        fill_value=asked.value if isinstance(asked := settings.fill_value, UnmarkedFill) else fill,
    )
    filling = Filling.of(item, marked, what, is_recoded=is_recoded)
    return schema, conversion if filling is None else replace(conversion, filling=filling)


def _counted(name: str, items: Mapping[str, Item], format: Format) -> Schema:
    """Return the numeric schema for dates or durations. A time and its bounds share units."""
    item = items[name]
    attrs, dtype = dict(item.schema.attrs), np.dtype(np.int64)
    if item.is_dates:
        families = ([owner, *bounds_of(owner, other.schema)] for owner, other in items.items())
        names = {member for family in families if name in family for member in family}
        dates = [items[n] for n in names if n in items and items[n].is_dates]
        can_grow = all(
            date.schema.unlimited or (format.grows_anywhere and date.schema.ndim) for date in dates
        )
        known = [(date.schema.attrs, _values_of(date)) for date in dates]
        attrs["units"], dtype = units_to_store(known, can_grow)
    values = _values_of(item)
    if values is None or np.any(values.view(np.int64) == NOT_A_TIME):
        attrs["_FillValue"] = np.float64(np.nan) if dtype.kind == "f" else NOT_A_TIME
    return replace(item.schema, dtype=dtype, attrs=attrs)


def _values_of(item: Item) -> Any:
    """Return the item's values if this rank holds them all in memory, and else None."""
    return item.data.values if isinstance(item.data, MemorySource) else None


def _cast(
    item: Item,
    given: Schema,
    settings: Settings,
    format: Format,
    existing: Catalog | None,
    what: str,
) -> tuple[Schema, Conversion]:
    """Return the schema and conversion of a variable that is cast, and perhaps rounded."""
    asked = given.dtype if settings.dtype is None else settings.dtype
    Cast(what).check_types(given.dtype, asked)
    is_flag = asked.kind == "b" and format.has_netcdf_types
    stored = np.dtype(np.int8) if is_flag else asked
    stored = stored if item.is_label else format.stored_type(stored, settings.path)
    is_time = item.schema.dtype.kind in "Mm" or is_duration(given.attrs)
    if settings.dtype is None and not is_flag and (item.is_exact or is_time):
        stored = format.label_type(
            replace(given, dtype=stored), settings.path, settings.options, existing
        )
    attrs = cast_attrs(_without_old_records(item, given.attrs), given.dtype, stored, what)
    if is_flag:
        attrs["dtype"] = "bool"  # xarray reads these integers as booleans.
    fill = settings.fill_value
    if fill is None:
        attrs |= _default_markers(item, attrs, stored, format, what)
    elif not isinstance(fill, UnmarkedFill) and (fill is not False or stored.kind == "b"):
        attrs["_FillValue"] = _fill_value(fill, stored, attrs.get("_FillValue"), what)
    schema = replace(given, dtype=stored, attrs=attrs)
    rounding = rounding_for(settings.rounding, given, asked, schema, what)
    if rounding is not None and stored.kind == "f":
        attrs = {key: value for key, value in attrs.items() if key not in RECORDS.values()}
        number = np.float64 if rounding.option == "max_error" else np.int32
        attrs[RECORDS.get(rounding.option, rounding.option)] = number(rounding.amount)
        schema = replace(schema, attrs=attrs)
    casts = ((requested_cast(given, asked, what), asked), (Cast(what, exact=True), stored))
    return schema, Conversion(stored, casts, None, rounding)


def _without_old_records(item: Item, attrs: Attrs) -> Attrs:
    """Drop the attributes that record a rounding from a caller's array.

    The caller may have computed new values and kept the attributes. The record would then be false,
    and later appends would obey it.
    """
    old = set(RECORDS.values()) - set(item.encoding) if item.is_decoded else set()
    return {key: value for key, value in attrs.items() if key not in old}


def _default_markers(
    item: Item, attrs: Attrs, stored: np.dtype[Any], format: Format, what: str
) -> Attrs:
    """Return the attributes that mark missing cells, if neither caller nor data names any."""
    if any(key in attrs for key in cf.MISSING) or stored.kind not in "iuf":
        return {}
    if item.masked is not None and stored.kind != "f":
        is_same = stored == item.schema.dtype
        return {
            "_FillValue": stored.type(item.masked if is_same else DEFAULT_FILLS[stored.str[1:]])
        }
    if not format.has_netcdf_types or item.encoding.get("_FillValue", np.nan) is None:
        return {}
    known = {key: item.encoding[key] for key in cf.MISSING if item.encoding.get(key) is not None}
    known = cast_attrs(known, item.schema.dtype, stored, what)
    if known or stored.kind != "f":
        return known
    # CF allows no missing cells in coordinates, so they declare a fill value only if they need one.
    values = _values_of(item)
    may_be_missing = not item.is_exact or (values is not None and np.any(values != values))
    is_needed = item.schema.is_masked or (item.is_decoded and may_be_missing)
    return {"_FillValue": stored.type(np.nan)} if is_needed else {}


def _fill_value(value: Any, dtype: np.dtype[Any], known: Any, what: str) -> Any:
    """Validate ``fill_value=`` against the data's own ``_FillValue``, and cast it to `dtype`."""
    if np.ndim(value):
        raise ValueError(f"{what}: fill_value must be one value, not {value!r}")
    fill = Cast(f"{what}: fill_value", dtype.kind in "biu").to(np.asarray(value), dtype)[()]
    if known is not None and known == known and known != fill:
        raise ValueError(
            f"{what} marks missing cells with {known}, so fill_value={value} would unmask them"
        )
    return fill


def _packed(item: Item, settings: Settings, what: str) -> tuple[Schema, Conversion]:
    """Return the schema and conversion of a variable that is stored with ``pack=``."""
    pack, given, fill = settings.pack, item.schema, settings.fill_value
    assert item.span or pack.factors, "with_ranges must precede the plan"
    is_default = fill is None or fill is False
    fill = pack.default_fill if is_default else _fill_value(fill, pack.dtype, None, what)
    attrs = {key: value for key, value in given.attrs.items() if key not in RECORDS.values()}
    unpacked = settings.dtype if settings.dtype is not None and settings.dtype.kind == "f" else None
    given = replace(given, attrs=attrs, dtype=given.dtype if unpacked is None else unpacked)
    schema = replace(given, dtype=pack.dtype, attrs=pack.attrs_for(given, fill, item.span, what))
    return schema, Conversion(pack.dtype, packing=cf.Packing.of(schema, what))


def _chunks(schema: Schema, settings: Settings) -> Shape | None:
    """Return the chunk shape that ``chunks=`` asks for; -1 and None stand for a whole axis."""
    asked = settings.chunks
    if asked is None or not schema.ndim:
        return None
    if asked is True:
        growing = [dim in schema.unlimited for dim in schema.dims]
        return default_chunks(schema.shape, schema.dtype.itemsize, growing, 2**20)
    if isinstance(asked, Mapping):
        asked = [asked.get(dim) for dim in schema.dims]
    elif not isinstance(asked, tuple | list):
        asked = [asked] * schema.ndim
    if len(asked) != schema.ndim:
        return None
    if not all(
        c is None
        or (isinstance(c, int | np.integer) and not isinstance(c, bool) and (c > 0 or c == -1))
        for c in asked
    ):
        raise ValueError(f"{settings.path}: chunks takes positive lengths, not {settings.chunks!r}")
    return tuple(
        max(n, 1) if c in (None, -1) else int(c) for c, n in zip(asked, schema.shape, strict=True)
    )
