"""Collecting the data of a save into items: its variables and coordinates, by full name."""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from slabio.array import DistArray
from slabio.engine.collective.routing import Slabs
from slabio.engine.source import MemorySource, Source, read
from slabio.file_formats.base import UNNAMED
from slabio.file_formats.conventions import (
    DEFAULT_FILLS,
    coordinates_of,
    listed_coordinates,
    named_in,
    places_of,
)
from slabio.labels import Labels, as_numpy, coordinate_of, is_xarray, labels_of, make_labels
from slabio.loading.digest import digest, summary
from slabio.saving import encodings
from slabio.schema import Attrs, Coordinate, Schema, group_of, leaf_of, native, own_copy
from slabio.views import xarrays
from slabio.views.joined import other_units, same_value
from slabio.views.reshaped import expanded
from slabio.views.times import as_cf_times


@dataclass(frozen=True, eq=False)
class Item:
    """One variable of a save: its schema, its values, and what the planner must know of them."""

    schema: Schema
    data: Slabs | Source
    is_label: bool = False
    """Whether it is a coordinate or its bounds. These keep their type, and may be in the file."""
    dropped: frozenset[str] = frozenset()
    """The dimensions that integer selections removed, along which an append extends it."""
    is_literal: bool = False
    """Whether it came as Python numbers, which take the type of the variable they go into."""
    is_dates: bool = False
    """Whether it came as ``datetime64``. Its ``units`` are then provisional: a file's win."""
    is_static: bool = False
    """Whether it lacks the dimension of an append, which the rest of its dataset has."""
    is_decoded: bool = False
    """Whether it is a caller's array, where NaN means missing, and not a copy of stored values."""
    is_exact: bool = False
    """Whether it holds coordinates, bounds or times, which are never rounded."""
    masked: Any = None
    """For a masked array of integers, the value put into its masked cells and no others."""
    encoding: Attrs = field(default_factory=dict)
    """Attributes for a new variable, from the ``encoding`` of an xarray variable."""
    characters: MemorySource | None = None
    """For xarray's text, the same as netCDF's character array, which has one more axis."""
    span: tuple[float, float] | None = None
    """The least and the greatest value on all ranks, where ``pack=`` needs them."""
    is_optional: bool = False
    """Whether it comes only because an attribute names it. An append skips it if the file does."""
    unwritten: Any = None
    """In a Zarr to Zarr copy, the source's fill value: what the cells of absent chunks read as."""

    def with_attrs(self, attrs: Attrs) -> Item:
        return replace(self, schema=replace(self.schema, attrs=attrs))

    def as_characters(self, dim: str, width: int) -> Item:
        """Return the text as a character array, padded or cut to `width` along `dim`."""
        assert self.characters is not None
        old, own = self.schema, self.characters.values[..., :width]
        values = np.zeros((*old.shape, width), "S1")
        values[..., : own.shape[-1]] = own
        attrs = {**old.attrs, **self.characters.schema.attrs}
        for key in {"_FillValue", "missing_value"} & set(attrs):
            marker = attrs.pop(key)
            if len(marker := marker.encode() if isinstance(marker, str) else bytes(marker)) < 2:
                attrs[key] = marker
        dims = (*old.dims, dim)
        schema = replace(old, shape=values.shape, dtype=values.dtype, dims=dims, attrs=attrs)
        return replace(self, schema=schema, data=MemorySource(schema, values))

    def with_axis(self, axis: int, dim: str) -> Item:
        """Return the item with a new axis of length one."""
        old = self.schema
        shape = (*old.shape[:axis], 1, *old.shape[axis:])
        schema = replace(old, shape=shape, dims=(*old.dims[:axis], dim, *old.dims[axis:]))
        if isinstance(self.data, Source):
            return replace(self, schema=schema, data=expanded(self.data, axis, dim))
        data = self.data.with_axis(axis)
        return replace(self, schema=schema, data=data)

    def facts(self) -> str:
        """Return a description of the variable, which must be equal on all ranks."""
        schema, data = self.schema, self.data
        text = f"shape {schema.shape}, type {schema.dtype}, dimensions {schema.dims}"
        if isinstance(data, Slabs):
            slabs = data.partition
            order = "" if slabs.ranks is None else f" among the ranks {summary(slabs.ranks)}"
            return f"{text}, split along {slabs.axes} at {summary(slabs.grid.edges)}{order}"
        if isinstance(data, MemorySource):
            return f"{text}, not split, values with digest {digest(data.values):x}"
        return text


@dataclass(frozen=True, eq=False)
class Contents:
    """All that one save writes: items by full name, and attributes by group."""

    items: Mapping[str, Item]
    groups: Mapping[str, Attrs]
    nameless: bool = False
    """Whether the caller gave the one data variable no name."""
    is_dataset: bool = False
    """Whether the variables come from one file or `xarray.Dataset`, and so share dimensions."""
    is_verbatim: bool = False
    """Whether they come from a store of the target's format, and keep their dimension names."""

    @property
    def data(self) -> list[str]:
        """The names of the items that are not coordinates or bounds."""
        return [name for name, item in self.items.items() if not item.is_label]


def arrays_in(data: Any) -> list[DistArray]:
    """Return the `DistArray` objects in the data of a save."""
    values = data.values() if isinstance(data, Mapping) else [data]
    return [value for value in values if isinstance(value, DistArray)]


def collect(data: Any, name: str | None, attrs: Attrs | None) -> Contents:
    """Turn the ``data``, ``name`` and ``attrs`` of a save into its contents.

    For a dict or a dataset, `name` is the group that its variables go into.
    """
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a str, not {name!r}")
    groups: dict[str, dict[str, Any]] = {"": {}}
    items: dict[str, Item] = {}
    nameless = False
    if isinstance(data, Mapping):
        group = check_name(name) if name else ""
        if not data and not attrs and not getattr(data, "coords", None):
            raise ValueError("there is nothing to save: the dict of variables is empty")
        if is_xarray(data, "DataTree"):
            tree: Any = data
            for node in tree.subtree:
                path = posixpath.normpath(f"/{group}/{node.relative_to(tree)}").strip("/")
                groups[path] = _add_dataset(items, path, node.to_dataset(), node.encoding)
        elif is_xarray(data, "Dataset"):
            dataset: Any = data
            groups[group] = _add_dataset(items, group, dataset, dataset.encoding)
        else:
            for key, value in data.items():
                _add_array(items, name_in(group, key), value, *_item(value))
    else:
        item, labels = _item(data)
        nameless = not (name or labels.name)
        _add_array(items, check_name(name or labels.name or UNNAMED), data, item, labels)
    groups[""].update(attrs or {})
    is_dataset = is_xarray(data, "Dataset") or is_xarray(data, "DataTree")
    return Contents(with_coordinates(items), groups, nameless, is_dataset)


def _add_array(items: dict[str, Item], name: str, array: Any, item: Item, labels: Labels) -> None:
    _add(items, name, item, labels)
    if is_xarray(array, "DataArray"):
        _note_encodings(
            items, group_of(name), {**array.coords.variables, leaf_of(name): array.variable}, ()
        )


def _add_dataset(
    items: dict[str, Item], group: str, dataset: Any, encoding: Attrs
) -> dict[str, Any]:
    """Add the variables of an `xarray.Dataset` to `items`; return the attributes of its group."""
    dataset = encodings.with_encoded_bounds(dataset)
    attached: set[str] = set()
    for key, value in dataset.items():
        value, is_dates = encodings.without_foreign_coordinates(value, dataset), False
        if value.dtype.kind in "Mm" and "units" not in value.encoding:
            numbers, units = as_cf_times(value.values)
            is_dates = value.dtype.kind == "M"
            value = value.copy(deep=False, data=numbers).assign_attrs(units)
        item, labels = _item(value)
        _add(items, name_in(group, key), replace(item, is_dates=is_dates), labels)
        attached.update(value.coords)
    loose = [key for key in dataset.coords if key not in attached]
    for key in loose:
        _add_coordinate(items, name_in(group, key), coordinate_of(key, dataset[key]))
    unlimited = encoding.get("unlimited_dims") or ()
    _note_encodings(
        items, group, dataset.variables, {unlimited} if isinstance(unlimited, str) else unlimited
    )
    # This is how xarray tells a coordinate that belongs to no variable from data.
    listed = [key for key in loose if key not in dataset.dims]
    return {**dataset.attrs, **({"coordinates": " ".join(listed)} if listed else {})}


def _note_encodings(
    items: dict[str, Item], group: str, variables: Mapping[Any, Any], unlimited: Collection[str]
) -> None:
    """Note on the items of xarray's `variables` how ``to_netcdf`` would store them."""
    numeric = encodings.numeric_dims(variables)
    for key, variable in variables.items():
        item = items[name := name_in(group, str(key))]
        items[name] = replace(
            item,
            schema=replace(item.schema, unlimited=frozenset(unlimited) & set(item.schema.dims)),
            encoding=encodings.encoded_attrs(variable, item.schema),
            characters=encodings.characters_of(str(key), variable, numeric),
        )


def name_in(group: str, key: Any) -> str:
    return check_name(f"{group}/{key}" if isinstance(key, str) else key)


def check_name(name: Any) -> str:
    """Validate the full name of a variable, and return it without outer slashes."""
    if not isinstance(name, str):
        raise TypeError(f"the name of a variable must be a str, not {name!r}")
    if any(part in ("", ".", "..") or "\0" in part for part in name.strip("/").split("/")):
        raise ValueError(f"{name!r} cannot be the name of a variable")
    return name.strip("/")


def _item(value: Any) -> tuple[Item, Labels]:
    """Make the item for one array of any kind, and return it with the array's labels."""
    if isinstance(value, DistArray):
        labels = value._labels
        schema = Schema(value.shape, value.dtype, labels.dims, labels.attrs)
        if value.split is None or value.comm.size == 1:
            return Item(schema, MemorySource(schema, value.local), is_decoded=True), labels
        slabs = Slabs(value._partition, value.local, value.region)
        return Item(schema, slabs, is_decoded=True), labels
    values, own = labels_of(value)
    if own is not None and own.name not in own.coords and xarrays.is_worth_streaming(values):
        schema = Schema(values.shape, native(values.dtype), own.dims, own.attrs)
        return Item(schema, xarrays.LazyVariable(schema, values), is_decoded=True), own
    masked = _unused_integer(values)
    array = as_numpy(values if masked is None else values.filled(masked))
    labels = make_labels(array.shape, own)
    schema = Schema(array.shape, array.dtype, labels.dims, labels.attrs)
    literal = type(value) in (int, float, complex, list, tuple)
    data = MemorySource(schema, array)
    return Item(schema, data, is_literal=literal, is_decoded=True, masked=masked), labels


def _unused_integer(values: Any) -> Any:
    """Return a value that no unmasked cell has, for a masked array of integers; else None.

    netCDF's default fill value is preferred.
    """
    if not np.ma.isMaskedArray(values) or values.dtype.kind not in "iu" or not values.mask.any():
        return None
    dtype, used = native(values.dtype), values.compressed()
    if (default := dtype.type(DEFAULT_FILLS[dtype.str[1:]])) not in used:
        return default
    least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
    candidates = np.arange(least, min(least + used.size, greatest) + 1, dtype=dtype)
    return next(iter(np.setdiff1d(candidates, used)), None)


def _add(items: dict[str, Item], name: str, item: Item, labels: Labels) -> None:
    """Add a data variable and its coordinates to `items`."""
    coords = {posixpath.join(group_of(name), leaf): c for leaf, c in labels.coords.items()}
    if leaf_of(name) == labels.name:
        coords.pop(name, None)  # xarray's coordinates are their own coordinates.
    for full, coord in coords.items():
        _add_coordinate(items, full, coord)
    if name in items and not items[name].is_label:
        raise ValueError(f"two variables of this save are named {name!r}")
    check_same_values(name, items.get(name), item)
    if coords:
        listed = tuple(full for full in coords if full != name)
        item = replace(item, schema=replace(item.schema, coords=listed))
    items[name] = _as_label(item, items[name]) if name in items else item


def coordinate_item(coord: Coordinate) -> Item:
    values, attrs = coord.values, coord.attrs
    if values.dtype.kind in "Mm":
        values, units = as_cf_times(values)
        attrs = {**attrs, **units}
    schema = Schema(values.shape, values.dtype, coord.dims, attrs)
    data, is_dates = MemorySource(schema, values), coord.values.dtype.kind == "M"
    return Item(schema, data, True, coord._dropped, is_dates=is_dates, is_decoded=True)


def _add_coordinate(items: dict[str, Item], name: str, coord: Coordinate) -> None:
    item = coordinate_item(coord)
    check_same_values(name, items.get(name), item)
    items[name] = _as_label(items[name], item) if name in items else item


def _as_label(variable: Item, coord: Item) -> Item:
    """Mark `variable` as a coordinate, unsplit so that rank 0 can compare it with a file's."""
    if isinstance(variable.data, Slabs) and isinstance(coord.data, MemorySource):
        values = coord.data.values.astype(variable.schema.dtype, copy=False)
        variable = replace(variable, data=MemorySource(variable.schema, values))
    return replace(variable, is_label=True)


def check_same_values(name: str, known: Item | None, item: Item) -> None:
    """Raise `ValueError` if two items of one name differ: a coordinate is stored only once."""
    if known is None or known is item:
        return
    held = [other.data for other in (known, item) if isinstance(other.data, MemorySource)]
    same = known.schema.shape == item.schema.shape and known.schema.dims == item.schema.dims
    same = same and not other_units(known.schema.attrs, item.schema.attrs)
    if len(held) == 2:
        same = same and same_value(held[0].values, held[1].values)
    elif held and same and any(isinstance(other.data, Slabs) for other in (known, item)):
        (slabs,) = (other.data for other in (known, item) if isinstance(other.data, Slabs))
        same = same_value(held[0].values[slabs.box], slabs.local)
    elif same and isinstance(known.data, Source) and isinstance(item.data, Source):
        same = same_value(read(known.data), read(item.data))
    if not same:
        raise ValueError(
            f"the variables of this save disagree on the coordinate {name!r}; rename one, or put "
            "the variables into different groups"
        )


def at_step(contents: Contents, dim: str, coord: Coordinate) -> Contents:
    """`contents`, with `coord` as the coordinate `dim` of all variables that are not static."""
    items = dict(contents.items)
    places = {n: posixpath.join(group_of(n), dim) for n in contents.data if not items[n].is_static}
    for place in dict.fromkeys(places.values()):
        if place in places:
            raise ValueError(f"the data has a variable {place!r}; pass either that or at=")
        items[place] = coordinate_item(coord)
    for name, place in places.items():
        if place not in (schema := items[name].schema).coords:
            items[name] = replace(
                items[name], schema=replace(schema, coords=(*schema.coords, place))
            )
    return replace(contents, items=with_coordinates(items))


def copied(contents: Contents) -> Contents:
    """`contents` with its own copy of all values and attributes that lie in memory."""
    items = {}
    for name, item in contents.items.items():
        schema, data = replace(item.schema, attrs=own_copy(item.schema.attrs)), item.data
        if isinstance(data, Slabs):
            data = replace(data, local=data.local.copy())
        elif isinstance(data, MemorySource):
            data = MemorySource(schema, data.values.copy())
        items[name] = replace(item, schema=schema, data=data)
    return replace(contents, items=items, groups=own_copy(contents.groups))


def without_values(item: Item) -> Item:
    """The item with its own copy of the attributes, and no reference to the caller's array."""
    schema = replace(item.schema, attrs=own_copy(item.schema.attrs))
    return replace(item, schema=schema, data=MemorySource(schema, np.empty(0)), characters=None)


def with_coordinates(items: Mapping[str, Item]) -> dict[str, Item]:
    """List each variable's auxiliary coordinates in its attribute ``coordinates``, as in CF."""
    return {
        name: replace(item, schema=_with_listed_coordinates(name, item.schema, items))
        if item.schema.coords or "coordinates" in item.schema.attrs
        else item
        for name, item in items.items()
    }


def _with_listed_coordinates(name: str, schema: Schema, items: Mapping[str, Item]) -> Schema:
    def meant_by(reference: str) -> str | None:
        return next((place for place in places_of(reference, name) if place in items), None)

    listed = listed_coordinates(schema.attrs, meant_by)
    known = set(map(meant_by, listed + named_in(schema.attrs, "grid_mapping")))
    listed += [
        leaf_of(coord) if meant_by(leaf_of(coord)) == coord else f"/{coord}"
        for coord in schema.coords
        if coord not in known and items[coord].schema.dims != (leaf_of(coord),)
    ]
    text = " ".join(listed)
    if not listed or text.split() == named_in(schema.attrs, "coordinates"):
        return schema
    return replace(schema, attrs={**schema.attrs, "coordinates": text})


def check_listed_coordinates(name: str, items: Mapping[str, Item], path: str) -> None:
    """Refuse a coordinate whose name a reader would not find again in ``coordinates``."""
    schema = items[name].schema
    if unclear := [c for c in schema.coords if leaf_of(c).split() != [leaf_of(c)]]:
        found = coordinates_of(
            name, replace(schema, coords=()), lambda n: items[n].schema if n in items else None
        )
        if lost := [coord for coord in unclear if coord not in found.coords]:
            raise ValueError(
                f"{path}: the attribute 'coordinates' separates names by blanks, so it cannot "
                f"list the coordinate {lost[0]!r} of {name!r}; rename it"
            )
