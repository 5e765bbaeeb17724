"""Checking appends and regions against the variables that they change."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from slabio.cf import missing
from slabio.cf.references import referred_to
from slabio.cf.times import is_time_coordinate as is_time
from slabio.cf.times import time_order_warning, units_of_bounds
from slabio.engine.collective.schedule import Placement, Slabs
from slabio.engine.source import MemorySource, Source, read, tiles
from slabio.errors import naming
from slabio.file_formats.base import Catalog, Change, Format
from slabio.geometry.index import (
    Array,
    Index,
    Indices,
    Shape,
    as_array,
    cells_of,
    simplify,
    sort_for_writing,
    whole,
)
from slabio.geometry.selection import Selection, parse_selection
from slabio.join.inputs import index_coordinate
from slabio.loading.request import find_variable
from slabio.saving import ragged
from slabio.saving.encode import Conversion, conversion_into, recount_into
from slabio.saving.inputs import Item, Payload, check_same_values
from slabio.saving.jobs import Job
from slabio.saving.options import Settings
from slabio.schema import Schema, default_dims, group_of, leaf_of
from slabio.structs import replace
from slabio.views.closeness import same_value
from slabio.views.decoded import decoded
from slabio.views.labelled import relabelled, selected

Updates = tuple[dict[str, Change], dict[str, Job]]
_MADE_UP = re.compile(r"(.+_)?dim_\d+")
"""Matches the names that slabio gives to dimensions that have none."""
ROUNDING = 4 * float(np.finfo(float).eps)
"""The relative error that a conversion between time units may leave."""
_NEAR_EXTREME = 256
"""A marker this near to the end of its type may be one that slabio has chosen."""


def is_one_step(name: str, item: Item, dim: str) -> bool:
    """Tell whether an item is a single step of an append along `dim`, and so needs that axis."""
    if dim in item.schema.dims or item.is_static:
        return False
    return (
        not item.is_label or dim in item.dropped or (leaf_of(name) == dim and not item.schema.ndim)
    )


def with_static_variables(payload: Payload, dim: str | None) -> Payload:
    """Mark the variables of a dataset that lack `dim` as static, if others have it.

    An append writes a static variable once, instead of adding a step to it.
    """
    items = payload.items
    if not payload.is_dataset:
        return payload
    counts = ragged.counts_in(items, dim)
    steady = [n for n in payload.data if set(counts.values()).isdisjoint(items[n].schema.dims)]
    lacking = [n for n in steady if dim not in {*items[n].schema.dims, *items[n].dropped}]
    if len(lacking) == len(steady) or not (lacking := [n for n in lacking if n not in counts]):
        return payload
    return replace(
        payload, items={**items, **{n: replace(items[n], is_static=True) for n in lacking}}
    )


def with_inherited_units(existing: Catalog) -> Catalog:
    """Return the catalog with the units of each time also on its cell bounds."""
    variables = dict(existing.variables)
    for name, units in units_of_bounds(variables).items():
        attrs = {**units, **variables[name].schema.attrs}
        variables[name] = relabelled(variables[name], attrs=attrs)
    return replace(existing, variables=variables)


def extends(payload: Payload, settings: Settings, existing: Catalog) -> bool:
    """Tell whether the save appends to existing variables, as opposed to creating them."""
    if settings.append is None:
        return False
    if payload.nameless:
        return bool(existing.variables)
    return any(n in existing.variables and not payload.items[n].is_static for n in payload.data)


def as_companion(name: str, item: Item, existing: Catalog) -> Item:
    """Mark a copied item as static if a variable of the file refers to its `name`.

    An earlier conversion of that variable brought it along, so it only has to be equal.
    """
    if item.is_label or item.is_static or item.is_array or not isinstance(item.data, Source):
        return item
    variables = existing.including(None).variables
    referred = (place for owner in variables for _, place in referred_to(owner, variables))
    return replace(item, is_static=name in referred)


def check_already_there(name: str, item: Item, existing: Catalog, settings: Settings) -> None:
    """Raise `ValueError` for an item whose name the file has already.

    A coordinate or static variable is allowed if its values equal those in the file.
    """
    path = settings.path
    if not (item.is_label or item.is_static):
        raise ValueError(
            f'{path} already has a variable {name!r}; use region= to overwrite it, or mode="w"'
        )
    if not _equals(existing.variables[name], item, settings.of(name, item), f"{path}: {name}"):
        kind = "coordinate" if item.is_label else "variable"
        raise ValueError(f"{path}: the {kind} {name!r} differs from the one in the file")


def counterparts(
    names: Iterable[str], payload: Payload, settings: Settings, existing: Catalog
) -> dict[str, Source]:
    """Return the cells of the file that each of these items must equal, if it has them."""
    found, growing = {}, {settings.append, *ragged.samples_in(payload.items, settings.append)}
    for name in names:
        item, region = payload.items[name], None
        users = [n for n in payload.data if name in payload.items[n].schema.coords]
        owners = {n: existing.variables[n].schema for n in users if n in existing.variables}
        places = (c for s in owners.values() for c in s.coords if leaf_of(c) == leaf_of(name))
        source = existing.variables.get(name) or existing.variables.get(next(places, ""))
        if source is None or growing.intersection(source.schema.dims):
            continue
        schema = source.schema
        for user, owner in owners.items() if settings.needs_file else ():
            cells = _region_in(user, owner, payload, existing, settings).indices
            region = dict(zip(owner.dims, cells, strict=True))
        if region is not None:
            pairs = zip(schema.dims, schema.shape, strict=True)
            cells = tuple(region.get(dim, range(n)) for dim, n in pairs)
            pairs = zip(schema.dims, map(len, cells), strict=True)
            kept = tuple(n != 1 or dim in item.schema.dims for dim, n in pairs)
            source = selected(source, Selection(cells, kept))
        if source.schema.shape == item.schema.shape:  # The plan refuses any other.
            found[name] = source.located(whole(source.schema.shape))
    return found


def check_own_cells(payload: Payload, stored: Mapping[str, Source], settings: Settings) -> None:
    """Raise `ValueError` unless this rank's cells of these items equal the stored ones."""
    for name, source in stored.items():
        item = payload.items[name]
        if isinstance(data := item.data, Slabs) and source.schema.shape == item.schema.shape:
            own = replace(item.schema, shape=data.local.shape)
            item = replace(item, schema=own, data=MemorySource(own, data.local))
            source = selected(source, Selection(cells_of(data.box), (True,) * own.ndim))
        check_already_there(name, item, Catalog({name: source}), settings)


def _equals(stored: Source, item: Item, settings: Settings, what: str) -> bool:
    """Tell whether an item has the values of `stored`: as they are, decoded, or once encoded."""
    recount, given = recount_into(item, stored.schema, what), item.data
    if stored.schema.shape != item.schema.shape or not isinstance(given, Source):
        return stored.schema.shape == item.schema.shape
    forms = stored, decoded(stored, what)

    def agree(cells: Indices) -> bool:
        values = read(given, cells)
        counted = values if recount is None else recount(values)
        if stored.schema.dtype.kind == counted.dtype.kind == "f" and item.is_label:
            counted = _rounded_like(counted, stored.schema.dtype)
            if recount is not None:
                counted = snapped(counted, read(forms[1], cells))
        if any(same_value(read(form, cells), counted) for form in forms):
            return True
        with suppress(TypeError, ValueError):
            conversion = conversion_into(item, stored.schema, settings, what)
            return same_value(read(stored, cells), conversion(values))
        return False

    return all(agree(cells_of(box)) for box in tiles(stored, whole(stored.schema.shape)).boxes())


def _rounded_like(values: Array, dtype: np.dtype[Any]) -> Array:
    """Return floats as a coordinate of a narrower type has them."""
    with np.errstate(over="ignore"):
        return values.astype(dtype) if values.dtype.itemsize > dtype.itemsize else values


def _stored_names(payload: Payload, existing: Catalog, path: str) -> dict[str, str]:
    """Map each data variable of the save to its name in the file."""
    if payload.nameless or (existing.nameless and len(payload.data) == 1):
        source = find_variable(existing, None, path)[1]
        return {payload.data[0]: next(n for n, s in existing.variables.items() if s is source)}
    for name in payload.data:
        find_variable(replace(existing, nameless=False), name, path)
    return {name: name for name in payload.data}


def new_items(payload: Payload, settings: Settings, existing: Catalog) -> dict[str, Item]:
    """Return the variables of an append that the file lacks, with their coordinates."""
    lacking = {n: item for n, item in payload.items.items() if n not in existing.variables}
    if payload.nameless or existing.nameless or all(item.is_label for item in lacking.values()):
        return {}
    dim = str(settings.append)
    samples = ragged.samples_in(payload.items, dim)

    def has_earlier_cells(name: str, item: Item) -> bool:
        if (along := ragged.dim_of(item, dim, samples)) == dim:
            return dim in item.schema.dims or is_one_step(name, item, dim)
        return bool(_variables_along(along, name, existing))

    return {n: i for n, i in lacking.items() if not (i.is_label and has_earlier_cells(n, i))}


def started_late(
    schema: Schema,
    job: Job,
    changes: Mapping[str, Change],
    jobs: Mapping[str, Job],
    existing: Catalog,
    settings: Settings,
) -> tuple[Schema, Change, Job] | None:
    """For a new variable of an append: create it with the file's steps missing, and lengthen it.

    `changes` and `jobs` are those of the file's variables. None if it has no earlier steps.
    """
    if (axis := job.axis) is None:
        return None
    dim, what = schema.dims[axis], f"{settings.path}: {job.item}"
    if not (older := _variables_along(dim, job.item, existing)):
        return None
    length, steps, order = max(older.values()), np.empty(0, int), np.empty(0, int)
    if (model := next((jobs[name] for name in older if name in changes), None)) is not None:
        assert model.axis is not None
        steps, order = (
            as_array(cells[model.axis]) for cells in (model.placement.target, model.placement.order)
        )
    elif schema.shape[axis] and settings.duplicates is None:
        raise ValueError(
            f"{settings.path}: {min(older)!r} runs along {dim!r} too, so this append must "
            "include it"
        )
    if schema.dtype.kind not in "iufcOUT" or schema.attrs.get("dtype") == "bool":
        raise TypeError(f"{what} is new, and its type cannot be missing in the earlier steps")
    filling = job.conversion.filling
    if ragged.counted_dim(schema, dim):
        schema = replace(schema, fill_value=schema.dtype.type(0))
    elif schema.dtype.kind in "iufc":
        known = missing.markers_of(schema)
        schema, fill = missing.with_fill(replace(schema, implied_fill=None))
        schema = replace(schema, fill_value=schema.dtype.type(fill))
        if filling is not None and schema.dtype.kind in "iu" and fill not in known:
            filling = replace(filling, fill=fill, reserved=(*filling.reserved, fill))
    job = replace(job, conversion=replace(job.conversion, filling=filling))
    change, job = _placed(Change(schema.shape, whole(schema.shape)), job, length, steps, order)
    shape = (*schema.shape[:axis], length, *schema.shape[axis + 1 :])
    return replace(schema, shape=shape), change, job


def _variables_along(dim: str, name: str, existing: Catalog) -> dict[str, int]:
    """Return the length of `dim` in each variable beside `name` that has it."""
    schemas = {n: s.schema for n, s in existing.variables.items() if group_of(n) == group_of(name)}
    return {n: s.shape[s.dims.index(dim)] for n, s in schemas.items() if dim in s.dims}


def guarding_marker(
    conversion: Conversion, item: Item, stored: Schema, settings: Settings
) -> Conversion:
    """Return a conversion that refuses plain integers which equal a marker of slabio's choice.

    Masked cells of an earlier step were stored as a value that none of its other cells had:
    netCDF's default fill value, or else one from the end of the type. In a later step that value
    is data, unless the caller says otherwise.
    """
    filling, kinds = conversion.filling, {item.schema.dtype.kind, stored.dtype.kind}
    if filling is None or not kinds <= set("iu") or missing.markers_of(item.schema):
        return conversion
    info, reserved = np.iinfo(stored.dtype), filling.reserved
    fill, is_named = filling.fill, settings.fill_value is not None or conversion.packing is not None
    if (
        fill is not None
        and not is_named
        and abs(int(fill) - (info.min or info.max)) < _NEAR_EXTREME
    ):
        reserved = (*(marker for marker in reserved if marker != fill), fill)
    return replace(conversion, filling=replace(filling, markers=(), reserved=reserved))


def plan_append(
    payload: Payload, new: Collection[str], settings: Settings, format: Format, existing: Catalog
) -> Updates:
    """Check an append against the file; return the change and the job for each variable.

    The items `new` are left out.
    """
    dim, changes, jobs = str(settings.append), dict[str, Change](), dict[str, Job]()
    samples = ragged.samples_in(payload.items, dim)
    old = {name: item for name, item in payload.items.items() if name not in new}
    for along in (dim, *sorted(samples)):
        part = {n: item for n, item in old.items() if ragged.dim_of(item, dim, samples) == along}
        more = _plan_along(along, replace(payload, items=part), settings, format, existing)
        changes, jobs = changes | more[0], jobs | more[1]
    return changes, jobs


def _plan_along(
    dim: str, payload: Payload, settings: Settings, format: Format, existing: Catalog
) -> Updates:
    """`plan_append` for the steps' dimension or a ragged one, and the items that go with it."""
    path, is_ragged = settings.path, dim != settings.append
    names = _stored_names(payload, existing, path)
    # The file may keep a coordinate in another group than the variable's.
    places = {
        posixpath.join(group_of(name), leaf_of(coord)): coord
        for name, stored_name in names.items()
        for coord in existing.variables[stored_name].schema.coords
    }
    labels: dict[str, Item] = {}
    planned = set(names.values())
    for name, item in payload.items.items():
        if item.is_static:
            check_already_there(names.pop(name), item, existing, settings)
        if not item.is_label:
            continue
        place = name if name in existing.variables else places.get(name)
        if place is not None and dim not in existing.variables[place].schema.dims:
            check_already_there(place, item, existing, settings)
        elif place is not None:
            check_same_values(place, labels.setdefault(place, item), item)
            if place not in planned:
                planned.add(place)
                names[name] = place
        elif item.is_optional:
            continue
        elif not existing.nameless and (dim in item.schema.dims or is_one_step(name, item, dim)):
            raise ValueError(
                f"{path} has no coordinate {name!r} for its earlier steps; append without it"
            )
    changes, jobs, extents = {}, {}, {}
    for name, stored_name in names.items():
        item, stored = payload.items[name], existing.variables[stored_name].schema
        what = f"{path}: {stored_name}"
        axis = _growing_axis(item.schema, stored, dim, what)
        new_axes = (axis,) if item.schema.ndim < stored.ndim else ()
        shape = (item.with_axis(axis, dim) if new_axes else item).schema.shape
        _check_step(what, item.schema, shape, stored, axis)
        start, stop = stored.shape[axis], stored.shape[axis] + shape[axis]
        extents[stored_name] = (start, stop)
        target = tuple(range(start, stop) if a == axis else range(n) for a, n in enumerate(shape))
        changes[stored_name] = Change((*shape[:axis], stop, *shape[axis + 1 :]), target)
        own = settings.of(name, item)
        conversion = guarding_marker(conversion_into(item, stored, own, what), item, stored, own)
        placement = Placement(target, whole(shape))
        jobs[stored_name] = Job(name, new_axes, placement, conversion, axis=axis)
    is_shared = is_ragged or format.shares_dims or existing.is_netcdf4
    _check_in_step(extents, dim, is_shared, existing, path)
    is_asked = settings.duplicates is not None
    groups = _by_coordinate(() if is_ragged else jobs, existing, dim, only_times=not is_asked)
    if is_asked and not groups:
        raise _without_index(settings)
    for index, timed in groups.items():
        job = jobs[index]
        if not isinstance(given := payload.items[job.item].data, Source):
            continue
        old = read(existing.variables[index])[: settings.rewound]
        new = snapped(job.conversion(read(given)).ravel(), old)
        if not is_asked and len(repeated := new[np.isin(new, old)]):
            from slabio.cf.dates import format_values

            (time,) = format_values(repeated[:1], existing.variables[index].schema.attrs)
            raise ValueError(
                f"{path}: {index} has the time {time} already. To go on from a checkpoint, use a "
                'Writer with mode="a" and rewind=; to keep or to overwrite the steps that the file '
                'has, pass duplicates="first" or duplicates="last"'
            )
        steps, order = _places_of_times(old, new, settings)
        added = new[order][steps >= len(old)]
        if is_time(index, existing.variables[index].schema):
            jobs[index] = _with_known_times(job, old, added, path, index)
        for name in timed if len(added) < len(new) else ():
            changes[name], jobs[name] = _placed(changes[name], jobs[name], len(old), steps, order)
    jobs = {n: job for n, job in jobs.items() if len(job.placement.target[job.axis or 0])}
    return {name: changes[name] for name in jobs}, jobs


def without_duplicates(
    payload: Payload, settings: Settings, created: dict[str, Schema], jobs: dict[str, Job]
) -> None:
    """Apply ``duplicates=`` to the steps that start an append, by changing the last two."""
    growing = {n: MemorySource(created[n], np.empty(0)) for n in jobs if jobs[n].axis is not None}
    groups = _by_coordinate(growing, Catalog(growing), str(settings.append), only_times=False)
    if not groups:
        raise _without_index(settings)
    for index, names in groups.items():
        if isinstance(given := payload.items[index].data, Source):
            new = read(given).ravel()
            steps, order = _places_of_times(new[:0], new, settings)
            for name in names if len(steps) < len(new) else ():
                change = Change(created[name].shape, whole(created[name].shape))
                change, jobs[name] = _placed(change, jobs[name], 0, steps, order)
                created[name] = replace(created[name], shape=change.shape)


def _without_index(settings: Settings) -> ValueError:
    return ValueError(f"{settings.path}: duplicates= needs a coordinate along {settings.append!r}")


def _by_coordinate(
    jobs: Iterable[str], existing: Catalog, dim: str, *, only_times: bool
) -> dict[str, list[str]]:
    """Group the variables of an append by the coordinate that labels their steps."""
    growing = {name: existing.variables[name] for name in jobs}
    found: dict[str, list[str]] = {}
    common = index_coordinate(growing, dim)
    for name, source in growing.items():
        near = [name, *source.schema.coords, posixpath.join(group_of(name), dim)]
        index = index_coordinate({n: growing[n] for n in near if n in growing}, dim) or common
        if index is not None and (not only_times or is_time(index, growing[index].schema)):
            found.setdefault(index, []).append(name)
    return found


def snapped(new: Array, old: Array) -> Array:
    """Return `new` with each float replaced by one of `old` that is only a rounding error off.

    A time that was converted from other units may differ from its twin in the last bits.
    """
    if not (
        new.dtype.kind == old.dtype.kind == "f" and len(known := np.unique(old[np.isfinite(old)]))
    ):
        return new
    slack = min(ROUNDING * float(np.abs(known).max()), np.diff(known).min(initial=np.inf) / 1000)
    near = known[np.minimum(np.searchsorted(known, new - np.float64(slack)), len(known) - 1)]
    return np.where(np.abs(near - new) <= slack, near, new)


def _places_of_times(old: Array, new: Array, settings: Settings) -> tuple[Array, Array]:
    """Return the steps of the file to write, ascending, and the step of the data for each.

    With the times ``[0, 1]`` in the file and ``[1, 2]`` in the data, they are ``[2]`` and ``[1]``
    for ``duplicates="first"``, and ``[1, 2]`` and ``[0, 1]`` for ``"last"``.
    """
    if settings.duplicates is None:
        return len(old) + np.arange(len(new)), np.arange(len(new))
    _, firsts, kinds = np.unique(
        np.concatenate([old, new]), return_index=True, return_inverse=True, equal_nan=False
    )
    first = firsts[kinds[len(old) :]]  # Where each new time occurs first, among old and new.
    added = np.flatnonzero(first == len(old) + np.arange(len(new)))
    if settings.duplicates == "first":
        return len(old) + np.arange(len(added)), added
    places = np.where(first < len(old), first, len(old) + np.searchsorted(added, first - len(old)))
    target, order = sort_for_writing(places)
    return as_array(target), as_array(order)


def _with_known_times(job: Job, old: Array, added: Array, path: str, name: str) -> Job:
    """Note on the job of a time coordinate the range of the file's times, and any disorder."""
    known = old[old == old]
    warning = time_order_warning(old[-1] if len(old) else None, added, f"{path}: {name}")
    times = (known.min(), known.max()) if len(known) else None
    return replace(job, times=times, warnings=() if warning is None else (warning,))


def _placed(
    change: Change, job: Job, length: int, target: Array, order: Array
) -> tuple[Change, Job]:
    """Make step ``order[i]`` of the data go to step ``target[i]`` of a variable of `length`."""
    axis = job.axis
    assert axis is not None

    def along(values: tuple[Any, ...], value: Any) -> tuple[Any, ...]:
        return (*values[:axis], value, *values[axis + 1 :])

    cells = along(change.target, simplify(target))
    shape = along(change.shape, max(length, int(target.max(initial=-1)) + 1))
    placement = Placement(cells, along(job.placement.order, simplify(order)))
    return Change(shape, cells), replace(job, placement=placement)


def _growing_axis(given: Schema, stored: Schema, dim: str, what: str) -> int:
    """Return the axis of the stored variable that an append along `dim` extends."""
    if dim in stored.dims:
        return stored.dims.index(dim)
    if (
        not stored.has_named_dims
        and stored.ndim
        and given.ndim == stored.ndim - (dim not in given.dims)
    ):
        return given.dims.index(dim) if dim in given.dims else 0
    raise ValueError(f"{what} has the dimensions {stored.dims}, so it cannot grow along {dim!r}")


def _check_step(what: str, given: Schema, shape: Shape, stored: Schema, axis: int) -> None:
    step = stored.shape[:axis] + stored.shape[axis + 1 :]
    if len(shape) != stored.ndim or shape[:axis] + shape[axis + 1 :] != step:
        raise ValueError(
            f"{what}: a step has shape {step}, so data of shape {given.shape} does not fit"
        )
    dims = (
        stored.dims if given.ndim == stored.ndim else stored.dims[:axis] + stored.dims[axis + 1 :]
    )
    _check_dims(what, given.dims, dims)


def _check_dims(what: str, given: Iterable[str], stored: Iterable[str]) -> None:
    given, stored = tuple(given), tuple(stored)
    pairs = zip(given[::-1], stored[::-1], strict=False)
    if any(a != b and not (_MADE_UP.fullmatch(a) or _MADE_UP.fullmatch(b)) for a, b in pairs):
        raise ValueError(f"{what} has the dimensions {stored} there, but the data has {given}")


def _check_in_step(
    extents: dict[str, tuple[int, int]], dim: str, shared: bool, existing: Catalog, path: str
) -> None:
    """Raise `ValueError` unless all variables that share `dim` grow, and by the same steps."""
    groups = {group_of(name) for name in extents}
    coords = {coord for name in extents for coord in existing.variables[name].schema.coords}
    for name, source in existing.variables.items():
        tied = (
            (shared and group_of(name) in groups)
            or name in coords
            or any(coord in extents for coord in source.schema.coords)
        )
        if tied and dim in source.schema.dims and name not in extents:
            raise ValueError(
                f"{path}: {name!r} runs along {dim!r} too, so this append must include it"
            )
    if (shared or coords & set(extents)) and len(set(extents.values())) > 1:
        ranges = ", ".join(f"{name!r} {start}:{stop}" for name, (start, stop) in extents.items())
        raise ValueError(f"{path}: the variables would get different steps of {dim!r}: {ranges}")


def plan_region(payload: Payload, settings: Settings, existing: Catalog) -> Updates:
    """Check a ``region=`` against the file; return the change and the job for each variable.

    Only data variables are written. Their coordinates must equal those of the file's region.
    """
    changes, jobs = {}, {}
    for name, stored_name in _stored_names(payload, existing, settings.path).items():
        item, stored = payload.items[name], existing.variables[stored_name].schema
        what = f"{settings.path}: {stored_name}"
        selection = _region_in(name, stored, payload, existing, settings)
        # Axes that an integer picks may be left out of the data, or be there with length one.
        present = (
            selection.kept if item.schema.ndim <= sum(selection.kept) else (True,) * stored.ndim
        )
        axes = [axis for axis, is_there in enumerate(present) if is_there]
        lengths = dict(zip(axes[::-1], item.schema.shape[::-1], strict=False))
        if len(lengths) < item.schema.ndim or any(
            n not in (1, len(selection.indices[a])) for a, n in lengths.items()
        ):
            raise ValueError(
                f"{what}: data of shape {item.schema.shape} does not fit a region of shape "
                f"{selection.shape}"
            )
        _check_dims(what, item.schema.dims, [stored.dims[axis] for axis in axes])
        by_dim = dict(zip(stored.dims, selection.indices, strict=True))
        for place in stored.coords:
            coord = posixpath.join(group_of(name), leaf_of(place))
            if coord in payload.items and payload.items[coord].is_label:
                own = settings.of(coord, payload.items[coord])
                _check_region(place, existing.variables[place], payload.items[coord], by_dim, own)
        target: list[Index] = []
        order: list[Index] = []
        for axis, index in enumerate(selection.indices):
            cells, positions = sort_for_writing(index)
            repeated = lengths.get(axis, 1) != len(index)
            target.append(cells)
            order.append(np.zeros(len(cells), np.int64) if repeated else positions)
        new_axes = tuple(axis for axis in range(stored.ndim) if axis not in lengths)
        changes[stored_name] = Change(stored.shape, tuple(target))
        conversion = conversion_into(item, stored, settings.of(name, item), what)
        jobs[stored_name] = Job(name, new_axes, Placement(tuple(target), tuple(order)), conversion)
    return changes, jobs


def _region_in(
    name: str, stored: Schema, payload: Payload, existing: Catalog, settings: Settings
) -> Selection:
    """Return the cells of the variable `stored` that ``region=`` chooses for the item `name`."""
    region = _resolved_region(name, stored, payload, existing, settings)
    try:
        return parse_selection(region, stored.shape, stored.dims)
    except (IndexError, KeyError, ValueError) as error:
        raise naming(f"{settings.path}: {name}", error) from None


def _resolved_region(
    name: str, stored: Schema, payload: Payload, existing: Catalog, settings: Settings
) -> Any:
    """Return ``region=`` with ``"auto"``, for all or some dimensions, replaced by their cells."""
    region, places = settings.region, {leaf_of(place): place for place in stored.coords}
    given = {dim: payload.items.get(posixpath.join(group_of(name), dim)) for dim in stored.dims}
    if isinstance(region, str) and region == "auto":
        region = {dim: "auto" for dim, item in given.items() if item is not None}
        if not region and not any(i.schema.dims == (leaf_of(n),) for n, i in payload.items.items()):
            raise ValueError(f'{settings.path}: region="auto" needs data with coordinates')
    if not isinstance(region, Mapping):
        return region

    def cells_of_labels(dim: str) -> Any:
        what, item = f"{settings.path}: {dim}", given.get(dim)
        if item is None or dim not in places or not isinstance(item.data, Source):
            raise ValueError(f'{what}: "auto" needs this coordinate in the data and in the file')
        known, values = existing.variables[places[dim]], read(item.data)
        recount = recount_into(item, known.schema, what)
        values, labels = values if recount is None else recount(values), read(decoded(known, what))
        if values.dtype.kind == labels.dtype.kind == "f":
            values = snapped(_rounded_like(values, labels.dtype), labels)
        order = np.argsort(labels, kind="stable")
        first, stop = (np.searchsorted(labels, values, s, order) for s in ("left", "right"))
        if (wrong := np.ravel(stop - first != 1)).any():
            ends = [*labels[:1], *labels[-1:]]
            raise ValueError(
                f"{what} has the value {values.flat[wrong.argmax()]} in the data, and must have it "
                f"exactly once in the file, where it runs from {' to '.join(map(str, ends))}"
            )
        if len(np.unique(first)) < np.size(first):
            raise ValueError(f"{what} has a value twice in the data, and one cell for both")
        return order[first] if values.ndim else int(order[first])

    return {
        dim: cells_of_labels(dim) if isinstance(index, str) and index == "auto" else index
        for dim, index in region.items()
    }


def _check_region(
    name: str, stored: Source, item: Item, region: Mapping[str, Index], settings: Settings
) -> None:
    """Raise `ValueError` unless the data's coordinate `item` is the file's within `region`."""
    schema, what = stored.schema, f"{settings.path}: {name}"
    cells = tuple(region.get(d, range(n)) for d, n in zip(schema.dims, schema.shape, strict=True))
    values = read(stored, cells)
    if values.squeeze().shape == tuple(n for n in item.schema.shape if n != 1):
        values = values.reshape(item.schema.shape)
    part = replace(schema, shape=values.shape, dims=default_dims(values.ndim), chunks=None)
    if not _equals(MemorySource(part, values), item, settings, what):
        shown = partial(np.array2string, threshold=6, edgeitems=2, separator=", ")
        given = shown(read(item.data).ravel()) if isinstance(item.data, Source) else "others"
        raise ValueError(
            f"{what} has the values {shown(values.ravel())} in this region, but the data has "
            f"{given}; choose the region that the data belongs to, or pass the bare values"
        )
