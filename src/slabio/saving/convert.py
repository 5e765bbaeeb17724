"""What `convert` saves: the variables of a catalog, checked against what the target can hold."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from slabio.cf.missing import default_fill, implied_marker, marked
from slabio.cf.packing import is_scaled
from slabio.cf.references import (
    bounds_of,
    companions_of,
    data_variables,
    named_in,
    without_coordinates,
)
from slabio.engine.collective.write import Progress
from slabio.engine.source import Source
from slabio.errors import FormatError, naming
from slabio.file_formats.base import UNNAMED, Ability, Catalog, Format
from slabio.file_formats.capacity import Capacity
from slabio.geometry.index import Array, as_key
from slabio.geometry.selection import parse_selection
from slabio.loading.catalogs import warn
from slabio.loading.paths import is_pattern
from slabio.loading.request import Request, find_variable
from slabio.parallel.comm import Team
from slabio.saving.batches import store_in_batches
from slabio.saving.copies import as_copy, as_stored, format_of_copy, is_update
from slabio.saving.inputs import Item, Payload, check_name, with_coordinates
from slabio.saving.options import Settings
from slabio.schema import Attrs, group_of, leaf_of
from slabio.structs import replace
from slabio.views.labelled import Labelled
from slabio.views.mapped import Mapped

_LARGE = 2**23
"""The bytes from which a second read of a variable costs more than the rest of its copy."""


def payload_of(
    catalog: Catalog,
    request: Request,
    select: Any,
    rename: str | None,
    attrs: Attrs | None,
    target: Format,
    append: str | None,
) -> Payload:
    """Return what a conversion writes: one variable with its coordinates, or the whole file."""
    has_labels = Ability.LABELS in target.abilities
    single = (
        request.name is not None
        or rename is not None
        or not has_labels
        or (len(data_variables(catalog)) == 1 and not isinstance(select, Mapping | None))
    )
    try:
        if single or catalog.nameless:
            payload = _one(catalog, request, select, rename, has_labels, append)
        else:
            payload = Payload(_all(catalog, select), catalog.groups, is_dataset=True)
    except (IndexError, KeyError, ValueError) as error:
        raise naming(request.label, error) from None
    groups = dict(payload.groups) if has_labels else {}
    return replace(payload, groups={**groups, "": {**groups.get("", {}), **(attrs or {})}})


def fitted(
    payload: Payload,
    settings: Settings,
    catalog: Catalog,
    formats: tuple[Format, Format],
    *,
    is_whole: bool,
    skip: bool,
) -> tuple[Payload, Settings]:
    """Return what a conversion from the first of `formats` to the second writes, and how.

    It keeps all that the target can hold, and the rest is named in an error, or with `skip` in a
    warning. `is_whole` says that the caller chose no variables by name.
    """
    if formats[0].name == formats[1].name == "csv":  # The notes around the table stay.
        settings = replace(settings, options={"preamble": True, "footer": True, **settings.options})
    own = format_of_copy(catalog, *formats)
    payload, settings = as_copy(payload, settings, catalog, own, is_whole=is_whole)
    writer = own or formats[1]
    # Between HDF5 files the library copies even what slabio cannot read.
    is_hdf5 = catalog.file is not None and catalog.version is None
    by_library = own is not None and is_hdf5 and not is_update(settings)
    by_library = by_library and writer.takes_chunks(settings.path, settings.options, None)
    if catalog.unreadable and is_whole and not (skip or by_library):
        raise FormatError(
            f'{"; ".join(catalog.unreadable.values())}; pass unsupported="skip" to copy the rest'
        )
    if skip and payload.origin is not None:
        payload = replace(payload, origin=replace(payload.origin, unreadable=frozenset()))
    lost = list(catalog.extras) if is_whole and not by_library else []
    if own is not None and own.name == "netcdf":
        lost = []  # Every variant keeps its dimensions, and an update adds only variables.
    if own is None and settings.options.get("zarr_format") == 2:
        encodings = {name: item.schema.encoding for name, item in payload.items.items()}
        lost += [f"the checksums of {n!r}" for n, e in encodings.items() if e and e.checksum]
    if lost:
        warn([f"{settings.path}: the copy cannot keep {_listed(lost)}"])
    opaque = [] if by_library else _opaque_parts(payload, catalog, is_whole)
    return _screened(payload, settings, writer, skip, opaque, by_library), settings


def store_copy(team: Team, payload: Payload, settings: Settings, progress: Progress | None) -> None:
    """Save the result of `fitted`. Collective.

    Across formats, integers need a ``_FillValue`` only if some cell holds netCDF's default fill
    value, and a save reads them once more to find out. Few large variables do. So those are
    checked as they are written, and the copy starts over if one does.
    """
    items = payload.items.items()
    hopeful = team.agree(lambda: {name: _unmarked(i, settings.of(name, i)) for name, i in items})
    with suppress(_HoldsDefaultError):
        return store_in_batches(team, replace(payload, items=hopeful), settings, progress)
    return store_in_batches(team, payload, settings, progress)


class _HoldsDefaultError(Exception):
    """A cell holds netCDF's default fill value, though its variable was planned without it."""


def _unmarked(item: Item, own: Settings) -> Item:
    """Return a large item of integers as one without netCDF's default, and any other as it is."""
    schema, data = item.schema, item.data
    if schema.dtype.kind not in "iu" or schema.nbytes < _LARGE or item.is_verbatim:
        return item
    # Chunks that can be moved are better decoded for a look than encoded anew.
    may_move = (
        schema.encoding and schema.encoding.compression and not (own.compression or own.chunks)
    )
    is_recoded = own.dtype is not None or own.pack or own.fill_value is not None or own.updates
    is_marked = "_FillValue" in schema.attrs or schema.is_decoded or is_scaled(schema.attrs)
    default, implied = default_fill(schema.dtype), implied_marker(schema)
    format = own.choose_format()
    is_crossing = (implied is None) == format.has_netcdf_types and implied in (None, default)
    if may_move or is_recoded or is_marked or default is None or not is_crossing:
        return item
    if Ability.LABELS not in format.abilities or not isinstance(data, Source):
        return item
    schema = replace(schema, implied_fill=None)
    checked = Mapped(schema, data, partial(_copy_unless_held, default))
    return replace(item, schema=schema, data=checked, holds_default=False)


def _copy_unless_held(default: Any, values: Array, out: Array) -> None:
    if marked(values, [default]) is not None:
        raise _HoldsDefaultError
    if out is not values:
        out[...] = values


def _opaque_parts(payload: Payload, catalog: Catalog, is_whole: bool) -> list[str]:
    """Return a phrase for each thing that only a new file of the source's format can hold."""
    parts = [
        f"the attribute {key!r} of {name!r}"
        for name, item in payload.items.items()
        for key in (item.schema.encoding.opaque_attrs if item.schema.encoding else ())
    ]
    return parts + [part for g in payload.groups if is_whole for part in catalog.opaque.get(g, ())]


def _with_copied_levels(group: str, attrs: Attrs, items: Mapping[str, Item]) -> Attrs:
    """Remove from an OME-Zarr image's attributes the resolution levels that are not copied."""
    if "ome" not in attrs and "multiscales" not in attrs:
        return attrs
    from slabio.file_formats.zarr.ome import demands_of, with_levels

    if demands_of([attrs]) is None:
        return attrs
    return with_levels(attrs, lambda path: posixpath.join(group, path) in items)


def _one(
    catalog: Catalog,
    request: Request,
    select: Any,
    rename: str | None,
    has_labels: bool,
    append: str | None,
) -> Payload:
    """Return the payload for one variable: it, its coordinates, and what its attributes name."""
    found, source = find_variable(catalog, request.name, request.label)
    stored_name = next((n for n, other in catalog.variables.items() if other is source), None)
    if found is not None and request.joins and is_pattern(found):
        found = UNNAMED if is_pattern(leaf_of(found)) else leaf_of(found)
    name = check_name(rename or found or UNNAMED)
    variable = Labelled.of(catalog, name, source).select(select)
    items = {}
    for leaf, coord in variable.coords.items():
        dropped = variable.dropped.get(leaf, frozenset())
        item = Item(replace(coord.schema, coords=()), coord, True, dropped)
        items[posixpath.join(group_of(name), leaf)] = item
    if name in (coords := tuple(items)):
        raise ValueError(f"{name!r} is the name of one of the variable's coordinates")
    if has_labels and stored_name is not None:
        step_dim = None if append in source.schema.dims else append
        companions = _companions(catalog, stored_name, group_of(name), select, step_dim)
        items |= {full: item for full, item in companions.items() if full not in (*items, name)}
    items[name] = Item(replace(variable.source.schema, coords=coords), variable.source)
    groups = {
        g: _with_copied_levels(g, a, items)
        for g, a in catalog.groups.items()
        if not g or any(n.startswith(f"{g}/") for n in items)
    }
    return Payload(with_coordinates(items), groups, nameless=not (rename or found))


def _companions(
    catalog: Catalog, name: str, group: str, select: Any, step_dim: str | None
) -> dict[str, Item]:
    """Return the variables that the CF attributes of `name` refer to, as items in `group`.

    They get the same selection as the variable. If it is appended as one step along `step_dim`, so
    are they, except for coordinates and bounds.
    """
    variables, schema = catalog.variables, catalog.variables[name].schema
    selection = parse_selection(select, schema.shape, schema.dims)
    by_dim = {
        dim: as_key(index) if kept else index[0]
        for dim, index, kept in zip(schema.dims, selection.indices, selection.kept, strict=True)
    }
    bounds = {place for c in schema.coords for place in bounds_of(c, variables[c].schema)}
    data = set(data_variables(catalog)) - set(named_in(schema.attrs, "coordinates"))
    items: dict[str, Item] = {}
    for place, reference in companions_of(name, variables).items():
        if place in schema.coords:
            continue
        stored = variables[place]
        part = Labelled(place, stored, {}).select(by_dim, lenient=True).source
        dropped = frozenset(stored.schema.dims) - set(part.schema.dims)
        dropped |= {step_dim} if step_dim and place in data else set()
        item = Item(replace(part.schema, coords=()), part, True, dropped)
        # A reference with a path stays true only if its variable stays where it is.
        full = place if "/" in reference else posixpath.join(group, leaf_of(place))
        items.setdefault(full, replace(item, is_optional=place not in bounds))
    return items


def _all(catalog: Catalog, select: Any) -> dict[str, Item]:
    """Return every variable as an item, with `select` applied to the dimensions that it has."""
    if select is not None and not isinstance(select, Mapping):
        raise ValueError("with several variables, select takes a dict by dimension name")
    dims = {dim for source in catalog.variables.values() for dim in source.schema.dims}
    for dim in select or ():
        if dim not in dims:
            raise KeyError(f"there is no dimension {dim!r}; the dimensions are {sorted(dims)}")
    data = set(data_variables(catalog))
    items = {}
    for name, stored in catalog.variables.items():
        part = Labelled(name, stored, {}).select(select, lenient=True).source
        dropped = frozenset(stored.schema.dims) - set(part.schema.dims)
        items[name] = Item(part.schema, part, name not in data, dropped)
    return with_coordinates(items)


_NAMED = 50
"""The most variables and attributes that one message names."""


def _listed(phrases: Sequence[str]) -> str:
    more = f"; and {len(phrases) - _NAMED} more" if len(phrases) > _NAMED else ""
    return "; ".join(phrases[:_NAMED]) + more


def _screened(
    payload: Payload,
    settings: Settings,
    format: Format,
    skip: bool,
    opaque: Sequence[str],
    by_library: bool,
) -> Payload:
    """Return `payload` as `format` can hold it.

    All variables and attributes that it cannot hold are named in one error. With `skip` they are
    named in a warning, and left out. The `opaque` parts of the source are among them. With
    `by_library`, whatever is as in the source passes.
    """
    if (capacity := format.capacity(settings.path, settings.options)) is None:
        return payload
    items = {name: _with_user_type(name, i, capacity) for name, i in payload.items.items()}
    payload = replace(payload, items=items)
    warn(
        f"{settings.path}: {name!r} {loss}"
        for name, item in items.items()
        if payload.origin is None and (loss := capacity.loss_of(item.schema))
    )
    refusals: dict[str, Exception] = dict.fromkeys(
        opaque, TypeError("only a copy to a new HDF5 file keeps it")
    )

    def passes(what: str, check: Callable[..., None], *arguments: Any) -> bool:
        try:
            check(*arguments)
        except (TypeError, ValueError) as error:
            refusals[what] = error
        return what not in refusals

    def check_attribute(key: str, value: Any) -> None:
        if key in format.hidden_attrs:
            raise ValueError("the format keeps that name for itself")
        if key != "_FillValue":  # It has its variable's type, and is stored in its own way.
            capacity.check_attribute(key, value)

    def held_attrs(owner: str, attrs: Attrs) -> Attrs:
        return {
            key: value
            for key, value in attrs.items()
            if by_library
            or passes(f"the attribute {key!r} of {owner}", check_attribute, key, value)
        }

    def holds(name: str, item: Item) -> bool:
        if name in untouched or (item.is_verbatim and capacity.keeps(item.schema)):
            return True
        schema = as_stored(item, settings.of(name, item))
        return passes(repr(name), capacity.check_variable, name, schema, item.is_label)

    untouched, kept = payload.origin.untouched if payload.origin and by_library else {}, payload
    # In an update the variables in the file decide what fits, and the plan checks that.
    if skip or not settings.updates:
        items = {name: item for name, item in items.items() if holds(name, item)}
        gone = {leaf_of(name) for name in payload.items} - set(map(leaf_of, items))
        for name, item in items.items():
            attrs = without_coordinates(held_attrs(repr(name), item.schema.attrs), gone)
            coords = tuple(coord for coord in item.schema.coords if coord in items)
            items[name] = replace(item, schema=replace(item.schema, attrs=attrs, coords=coords))
        groups = {
            name: held_attrs(f"the group {f'/{name}'!r}", attrs)
            for name, attrs in payload.groups.items()
            if not name or passes(f"the group {name!r}", capacity.check_group, name)
        }
        kept = replace(payload, items=items, groups=groups)
    if not refusals:
        return kept
    listed = _listed([f"{what} ({error})" for what, error in refusals.items()])
    problem = f"{settings.path}: {format.name} cannot hold {listed}"
    is_type = any(isinstance(error, TypeError) for error in refusals.values())
    if payload.data and not kept.data:
        raise (TypeError if is_type else ValueError)(problem)
    if not skip:
        remedy = 'pass unsupported="skip" to leave these out'
        raise (TypeError if is_type else ValueError)(f"{problem}; {remedy}")
    warn([f"{problem}; these are left out"])
    return kept


def _with_user_type(name: str, item: Item, capacity: Capacity) -> Item:
    """Give an enum, compound or variable-length type a name.

    In a format without enums, CF's flag attributes describe the members instead.
    """
    schema = item.schema
    metadata = dict(schema.dtype.metadata or {})
    members = metadata.get("enum")
    if members and not capacity.has_enums:
        flags = {
            "flag_values": np.array(list(members.values()), schema.dtype.str),
            "flag_meanings": " ".join("_".join(label.split()) for label in members),
        }
        has_flags = not flags.keys().isdisjoint(schema.attrs)
        return item if has_flags else item.with_attrs({**schema.attrs, **flags})
    if members or schema.dtype.names or isinstance(metadata.get("vlen"), np.dtype):
        schema = replace(schema, type_name=schema.type_name or f"{leaf_of(name)}_t")
    return replace(item, schema=schema)
