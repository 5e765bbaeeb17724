"""Collecting the data of a save into items: its variables and coordinates, by full name."""

from __future__ import annotations

import posixpath
import sys
from collections.abc import Collection, Mapping
from dataclasses import field
from typing import TYPE_CHECKING, Any

import numpy as np

from slabio.array import DistArray
from slabio.blank import Blank
from slabio.cf.references import coordinates_of, with_listed_coordinates
from slabio.cf.times import as_cf_times
from slabio.engine.collective.schedule import Slabs
from slabio.engine.graphs import Computed, is_dask_array
from slabio.engine.source import MemorySource, Source, read
from slabio.errors import naming
from slabio.file_formats.base import UNNAMED, Origin
from slabio.geometry.index import Array
from slabio.labels import Labels, as_block, coordinate_of, is_xarray, labels_of, make_labels
from slabio.loading.digest import summary
from slabio.schema import Attrs, Coordinate, Schema, group_of, leaf_of, native, own_copy
from slabio.structs import dataclass, replace
from slabio.views import xarrays
from slabio.views.closeness import other_units, same_attrs, same_value
from slabio.views.labelled import expanded

if TYPE_CHECKING:
    from slabio.dataset.dataset import Dataset


@dataclass(frozen=True, eq=False)
class Item:
    """One variable of a save: its schema, its values, and what the planner must know of them."""

    schema: Schema
    data: Slabs | Source
    """Integers in memory may be a masked array, until `surveyed` has put a marker in its place."""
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
    is_array: bool = False
    """Whether it is a caller's array, where NaN means missing, and not a copy of stored values."""
    is_exact: bool = False
    """Whether it says where or when the data is, so that it is never rounded."""
    is_range_doubtful: bool = False
    """Whether its valid range may have been inherited from other values."""
    is_as_read: bool = False
    """Whether this rank's values seem to be those that their file had with that range."""
    encoding: Attrs = field(default_factory=dict)
    """Attributes for a new variable, from the ``encoding`` of an xarray variable."""
    characters: MemorySource | None = None
    """For xarray's text, the same as netCDF's character array, which has one more axis."""
    span: tuple[float, float] | None = None
    """The least and the greatest value on all ranks, where ``pack=`` needs them."""
    holds_default: bool | None = None
    """Whether some integer is data and equals netCDF's default fill value; None if not surveyed."""
    spare: Any = None
    """If so, a value that no cell holds, if there is one."""
    is_optional: bool = False
    """Whether it comes only because an attribute names it. An append skips it if the file does."""
    keeps_storage: bool = False
    """Whether a new variable takes its chunks and codec from the schema's `encoding`."""
    is_verbatim: bool = False
    """Whether it is copied within a format, with its type, its markers and its stored values."""

    @property
    def local(self) -> Array | None:
        """The values that this rank holds in memory: its slab, or all."""
        data = self.data
        if isinstance(data, Slabs):
            return data.local
        return data.values if isinstance(data, MemorySource) else None

    def with_local(self, values: Array) -> Item:
        """Return the item with other values in memory, which are split as its own are."""
        if isinstance(self.data, Slabs):
            return replace(self, data=replace(self.data, local=values))
        return replace(self, data=MemorySource(self.schema, values))

    def converts_like(self, other: Item) -> bool:
        """Tell whether the same conversion serves both items."""
        a, b = self.schema, other.schema
        return (
            a.dtype == b.dtype
            and a.implied_fill == b.implied_fill
            # The survey of data may have found that no cell held the marker, and dropped it.
            and (a.implied_fill is None or self.is_label)
            and (self.is_literal, self.is_dates) == (other.is_literal, other.is_dates)
            and self.is_as_read == other.is_as_read
            and same_attrs(a.attrs, b.attrs)
        )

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
        if isinstance(self.data, Computed):
            return replace(self, schema=schema, data=self.data.with_axis(axis, schema))
        if isinstance(self.data, Source):
            return replace(self, schema=schema, data=expanded(self.data, axis, dim))
        return replace(self, schema=schema, data=self.data.with_axis(axis))

    def facts(self) -> str:
        """Return a description of the variable, which must be equal on all ranks."""
        schema, data = self.schema, self.data
        text = f"shape {schema.shape}, type {schema.dtype}, dimensions {schema.dims}"
        if isinstance(data, Slabs):
            slabs = data.partition
            order = "" if slabs.ranks is None else f" among the ranks {summary(slabs.ranks)}"
            return f"{text}, split along {slabs.axes} at {summary(slabs.grid.edges)}{order}"
        if isinstance(data, MemorySource):
            shown = data.values.tolist() if data.values.size <= 8 else data.values
            return f"{text}, not split, values {summary(shown)}"
        return text


@dataclass(frozen=True, eq=False)
class Payload:
    """All that one save writes: items by full name, and attributes by group."""

    items: Mapping[str, Item]
    groups: Mapping[str, Attrs]
    nameless: bool = False
    """Whether the caller gave the one data variable no name."""
    is_dataset: bool = False
    """Whether the variables come from one file or `xarray.Dataset`, and so share dimensions."""
    origin: Origin | None = None
    """Their source, if it has the target's format. They then keep their dimension names."""

    @property
    def data(self) -> list[str]:
        """The names of the items that are not coordinates or bounds."""
        return [name for name, item in self.items.items() if not item.is_label]

    def bytes_copied_beside(self, written: Collection[str]) -> int:
        """Return the size of the variables that the format's library copies while it lays out."""
        untouched = self.origin.untouched if self.origin else ()
        return sum(
            self.items[n].schema.nbytes for n in untouched if n in self.items and n not in written
        )


def arrays_in(data: Any) -> list[DistArray]:
    """Return the `DistArray` objects in the data of a save."""
    if isinstance(data, DistArray):
        split = data._labels.split_coords
        return [data, *split.values()] if split else [data]
    if type(data) is np.ndarray or not isinstance(data, Mapping) or _is_dataset(data):
        return []
    return [array for value in data.values() for array in arrays_in(value)]


def collect(data: Any, name: str | None, attrs: Attrs | None) -> Payload:
    """Turn the ``data``, ``name`` and ``attrs`` of a save into its payload.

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
        _add_group(items, groups, group, data)
    else:
        item, labels = _item(data)
        nameless = not (name or labels.name)
        _add_array(items, check_name(name or labels.name or UNNAMED), data, item, labels)
    groups[""].update(attrs or {})
    return Payload(with_coordinates(items), groups, nameless, _is_dataset(data))


def is_opened(data: Any, kind: str) -> bool:
    """Tell whether `data` is of the class `kind`, `Dataset` or `Variable`, without importing it."""
    module = sys.modules.get("slabio.dataset.dataset")
    return module is not None and isinstance(data, getattr(module, kind, ()))


def _is_dataset(data: Any) -> bool:
    return is_opened(data, "Dataset") or is_xarray(data, "Dataset") or is_xarray(data, "DataTree")


def _add_group(
    items: dict[str, Item], groups: dict[str, dict[str, Any]], group: str, data: Any
) -> None:
    """Add the variables of a dict or a dataset to `items`, and its attributes to `groups`."""
    if is_xarray(data, "DataTree"):
        for node in data.subtree:
            path = posixpath.normpath(f"/{group}/{node.relative_to(data)}").strip("/")
            groups[path] = _add_dataset(items, path, node.to_dataset(), node.encoding)
    elif is_opened(data, "Dataset"):
        groups |= _add_opened(items, group, data)
    elif is_xarray(data, "Dataset"):
        groups[group] = _add_dataset(items, group, data, data.encoding)
    elif not data:
        groups.setdefault(group, {})
    else:
        for key, value in data.items():
            name = name_in(group, key)
            if isinstance(value, Mapping):
                _add_group(items, groups, name, value)
                continue
            try:
                item, labels = _item(value)
            except (TypeError, ValueError) as error:
                raise naming(name, error) from None
            _add_array(items, name, value, item, labels)


def _add_array(items: dict[str, Item], name: str, array: Any, item: Item, labels: Labels) -> None:
    _add(items, name, item, labels)
    if is_xarray(array, "DataArray"):
        _note_encodings(
            items, group_of(name), {**array.coords.variables, leaf_of(name): array.variable}, ()
        )


def _add_opened(items: dict[str, Item], group: str, dataset: Dataset) -> dict[str, dict[str, Any]]:
    """Add the variables of slabio's own dataset to `items`, unread; return its groups."""
    data = set(dataset.data_variables)
    for key, variable in dataset.items():
        source = variable._labelled().source
        coords = tuple(name_in(group, coord) for coord in source.schema.coords)
        items[name_in(group, key)] = Item(
            replace(source.schema, coords=coords), source, key not in data
        )
    return {f"{group}/{path}".strip("/"): dict(attrs) for path, attrs in dataset.groups.items()}


def _add_dataset(
    items: dict[str, Item], group: str, dataset: Any, encoding: Attrs
) -> dict[str, Any]:
    """Add the variables of an `xarray.Dataset` to `items`; return the attributes of its group."""
    dataset = xarrays.with_encoded_bounds(dataset)
    attached: set[str] = set()
    for key, value in dataset.items():
        value, is_dates = xarrays.without_foreign_coordinates(value, dataset), False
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
    numeric = xarrays.numeric_dims(variables)
    for key, variable in variables.items():
        item = items[name := name_in(group, str(key))]
        growing = frozenset(unlimited) & set(item.schema.dims)
        storage = xarrays.storage_in(variable, item.schema)
        items[name] = replace(
            item,
            schema=replace(item.schema, unlimited=growing, encoding=storage),
            keeps_storage=True,
            encoding=xarrays.encoded_attrs(variable, item.schema),
            characters=xarrays.characters_of(str(key), variable, numeric),
        )


def name_in(group: str, key: Any) -> str:
    return check_name(f"{group}/{key}" if isinstance(key, str) else key)


def check_name(name: Any) -> str:
    """Validate the full name of a variable, and return it without outer slashes."""
    if not isinstance(name, str):
        raise TypeError(f"the name of a variable must be a str, not {name!r}")
    if "\0" in name or not {"", ".", ".."}.isdisjoint((bare := name.strip("/")).split("/")):
        raise ValueError(f"{name!r} cannot be the name of a variable")
    return bare


def _item(value: Any) -> tuple[Item, Labels]:
    """Make the item for one array of any kind, and return it with the array's labels."""
    if isinstance(value, Blank):
        return Item(value.schema, value, is_array=True), value.labels
    if is_opened(value, "Variable"):
        variable = value._labelled()
        schema = replace(variable.source.schema, coords=())
        name = variable.name and leaf_of(variable.name)
        return Item(schema, variable.source), Labels.of(name, schema, variable.read_coords())
    data: Slabs | Source
    if isinstance(value, DistArray):
        labels = value._labels
        schema = _schema(value, labels)
        is_whole = value.split is None or value.comm.size == 1
        data = (
            MemorySource(schema, value.local)
            if is_whole
            else Slabs(value._partition, value.local, value.region)
        )
        item = Item(schema, data, is_array=True, is_range_doubtful=not labels.is_range_given)
        return replace(item, is_as_read=True) if value._is_as_read() else item, labels
    values, own = labels_of(value)
    graph = values if own is None else values._data
    if is_dask_array(graph) and (own is None or own.name not in own.coords):
        own = make_labels(graph.shape, own)
        data = Computed(schema := _schema(graph, own), graph)
        return Item(schema, data, is_array=True, is_range_doubtful=not own.is_as_read), own
    if own is not None and own.name not in own.coords and xarrays.is_worth_streaming(values):
        data = xarrays.LazyVariable(schema := _schema(values, own), values)
        return Item(schema, data, is_array=True, is_range_doubtful=not own.is_as_read), own
    array = as_block(values)
    labels = make_labels(array.shape, own)
    data = MemorySource(schema := _schema(array, labels), array)
    literal = type(value) in (int, float, complex, list, tuple)
    item = Item(schema, data, is_literal=literal, is_array=True, is_range_doubtful=True)
    return replace(item, is_as_read=True) if labels.is_as_read else item, labels


def _schema(array: Any, labels: Labels) -> Schema:
    # New values of another type have lost the markers of the file that the labels came from.
    dtype, fill = native(array.dtype), labels.implied_fill
    implied = fill if fill is not None and np.asarray(fill).dtype == dtype else None
    return Schema(array.shape, dtype, labels.dims, labels.attrs, implied_fill=implied)


def _add(items: dict[str, Item], name: str, item: Item, labels: Labels) -> None:
    """Add a data variable and its coordinates to `items`."""
    given: dict[str, Coordinate | DistArray] = {**labels.coords, **labels.split_coords}
    coords = {posixpath.join(group_of(name), leaf): c for leaf, c in given.items()}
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
    is_held = coord._implied_fill is not None and np.any(values == coord._implied_fill)
    implied = coord._implied_fill if is_held else None
    schema = Schema(values.shape, values.dtype, coord.dims, attrs, implied_fill=implied)
    data, is_dates = MemorySource(schema, values), coord.values.dtype.kind == "M"
    return Item(
        schema, data, True, coord._dropped, is_dates=is_dates, is_array=True, is_range_doubtful=True
    )


def _add_coordinate(items: dict[str, Item], name: str, coord: Coordinate | DistArray) -> None:
    if isinstance(coord, DistArray):
        item = replace(_item(coord)[0], is_label=True)
    else:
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
    elif isinstance(a := known.data, Slabs) and isinstance(b := item.data, Slabs):
        same = same and a.box == b.box and (a.local is b.local or same_value(a.local, b.local))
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


def copied(payload: Payload) -> Payload:
    """Return `payload` with its own copy of all values and attributes that lie in memory."""
    items = {}
    for name, item in payload.items.items():
        item = item.with_attrs(own_copy(item.schema.attrs))
        items[name] = item if (local := item.local) is None else item.with_local(local.copy())
    return replace(payload, items=items, groups=own_copy(payload.groups))


def without_values(item: Item) -> Item:
    """Return the item with its own attributes, and no reference to the caller's array."""
    item = item.with_attrs(own_copy(item.schema.attrs))
    return replace(item.with_local(np.empty(0)), characters=None)


def with_coordinates(items: Mapping[str, Item]) -> dict[str, Item]:
    """List each variable's auxiliary coordinates in its attribute ``coordinates``, as in CF."""
    schemas = {name: item.schema for name, item in items.items()}
    return {
        name: replace(item, schema=with_listed_coordinates(name, schemas))
        if item.schema.coords
        else item
        for name, item in items.items()
    }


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
