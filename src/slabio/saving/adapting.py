"""Adapting the items of a save to their target: times become numbers, and text characters.

`collect` does not know the target. Here each item takes the form of the variable that it goes into,
or for a new variable the form that is usual in the format.
"""

from __future__ import annotations

from dataclasses import replace

from slabio.file_formats.base import Catalog, Format
from slabio.file_formats.conventions import bounds_of, named_in, places_of
from slabio.saving.items import Contents, Item
from slabio.schema import Schema, leaf_of
from slabio.views.cf import MISSING
from slabio.views.times import is_time, time_attrs, units_of_bounds


def adapted(contents: Contents, format: Format, existing: Catalog | None) -> Contents:
    """Return `contents` adapted to the format and to the variables of the `existing` file."""
    stored = {name: s.schema for name, s in existing.variables.items()} if existing else {}
    describing = _describing(contents)
    inherited = units_of_bounds(contents.items) if stored else {}
    items = {}
    for name, item in contents.items.items():
        if name in inherited and name in stored and item.schema.dtype.kind in "iuf":
            item = item.with_attrs({**inherited[name], **item.schema.attrs})
        item = _with_counted_times(item, format, stored.get(name))
        item = _with_characters(item, format, stored.get(name))
        is_exact = item.is_label or name in describing or is_time(item.schema.attrs)
        items[name] = replace(item, is_exact=True) if is_exact else item
    return replace(contents, items=items)


def _describing(contents: Contents) -> set[str]:
    """Return the names of coordinates and bounds, also of those passed as data variables."""
    found = set()
    for name, item in contents.items.items():
        if item.schema.attrs:
            found.update(bounds_of(name, item.schema))
            for reference in named_in(item.schema.attrs, "coordinates"):
                found.update(places_of(reference, name))
        if item.schema.dims == (leaf_of(name),):
            found.add(name)
    return found


def _with_counted_times(item: Item, format: Format, stored: Schema | None) -> Item:
    """Give NumPy's dates and durations ``units`` if they are to be stored as numbers."""
    dtype = item.schema.dtype
    as_numbers = format.has_netcdf_types if stored is None else stored.dtype.kind in "iuf"
    if dtype.kind not in "Mm" or not as_numbers:
        return item
    attrs = {key: value for key, value in item.schema.attrs.items() if key not in MISSING}
    return replace(item.with_attrs(attrs | time_attrs(dtype)), is_dates=dtype.kind == "M")


def _with_characters(item: Item, format: Format, stored: Schema | None) -> Item:
    """Convert xarray's text to a character array if the variable or the format calls for one."""
    if item.characters is None:
        return item
    own = item.characters.schema
    if stored is None:
        return item.as_characters(own.dims[-1], own.shape[-1]) if format.has_netcdf_types else item
    has_length = stored.ndim and stored.dims[-1] not in {*item.schema.dims, *stored.unlimited}
    if stored.dtype != "S1" or not has_length:
        return item
    is_too_long = (item.characters.values[..., stored.shape[-1] :] != b"").any()
    return item.as_characters(stored.dims[-1], (own if is_too_long else stored).shape[-1])
