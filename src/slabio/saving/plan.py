"""Working out, on one rank and before anything is written, what a save will do."""

from __future__ import annotations

import math
import posixpath
import re
from collections.abc import Mapping
from functools import partial

import numpy as np

from slabio.blank import Blank
from slabio.cf.missing import markers_in
from slabio.cf.packing import Packing
from slabio.cf.references import bounds_of
from slabio.engine.collective.schedule import Placement
from slabio.engine.source import MemorySource, Source
from slabio.file_formats.base import Ability, Catalog, Format, Plan
from slabio.geometry.grid import default_chunks
from slabio.geometry.index import lengths, whole
from slabio.saving import ragged, update
from slabio.saving.encode import Conversion, Filling, adapted, new_variable
from slabio.saving.inputs import Item, Payload, check_listed_coordinates
from slabio.saving.jobs import Job
from slabio.saving.lossy import ErrorMeter
from slabio.saving.options import GrowingRegion, Settings
from slabio.schema import DEEPEST_GROUP, MOST_DIMS, Schema, group_of, leaf_of
from slabio.structs import replace

_UNNAMED_DIM = re.compile(r"dim_\d+")
_LEAST_RAGGED_BYTES = 2**16
"""A ragged variable is chunked as if its first step had at least this size."""


def make_plan(
    payload: Payload,
    settings: Settings,
    format: Format,
    existing: Catalog | None,
    *,
    adds: bool = False,
) -> tuple[Plan, dict[str, Job]]:
    """The plan for the format, and a job for each variable to write, by its name in the file.

    With `adds`, an append creates the variables that the file lacks, where it would refuse them.
    """
    if isinstance(settings.region, GrowingRegion):
        return _plan_growing_region(payload, settings, format, existing)
    settings.check_names({*payload.items, *(existing.variables if existing else ())})
    given, stored = payload.items, existing and update.with_inherited_units(existing)
    payload = adapted(update.with_static_variables(payload, settings.append), format, stored)
    ragged.check_counts(payload.items, settings.append, settings.path)
    samples = ragged.samples_in(payload.items, settings.append)
    if samples and settings.duplicates is not None:
        raise ValueError(f"{settings.path}: duplicates= cannot choose among ragged steps")
    create = partial(_created, payload, settings, format, existing, stored)
    created: dict[str, Schema] = {}
    if stored is not None and settings.region is not None:
        changed, jobs = update.plan_region(payload, settings, stored)
    elif stored is not None and update.extends(payload, settings, stored):
        new = update.new_items(payload, settings, stored) if adds else {}
        changed, jobs = update.plan_append(payload, new, settings, format, stored)
        created = create(new, jobs)
        for name, schema in created.items():
            if late := update.started_late(schema, jobs[name], changed, jobs, stored, settings):
                created[name], changed[name], jobs[name] = late
    else:
        _check_named_dims(payload, settings)
        changed, jobs = {}, {}
        created = create(payload.items, jobs)
        if settings.duplicates is not None and settings.first_step is None:
            update.without_duplicates(payload, settings, created, jobs)
    if created and format.shares_dims and (payload.origin is None or existing is not None):
        created = _with_shared_dims(created, existing, settings.path)
    items = payload.items
    for name, job in jobs.items():
        if (item := items[job.item]).characters and item.schema.ndim > given[job.item].schema.ndim:
            job = jobs[name] = replace(job, width=item.schema.shape[-1])
        if settings.losses is not None and (job.conversion.rounding or job.conversion.packing):
            found = stored.variables[name].schema if stored and name not in created else None
            meter = ErrorMeter(Packing.of(found or created[name], f"{settings.path}: {name}"))
            jobs[name] = replace(job, conversion=replace(job.conversion, meter=meter))
    return Plan(
        created,
        changed,
        {name: attrs for name, attrs in payload.groups.items() if attrs or existing is None},
        settings.options,
        existing,
        payload.nameless,
        {n: i.data for n, i in items.items() if i.is_label and isinstance(i.data, Source)},
        {n: settings.of(n, items[n]).options for n in created if settings.variables},
        frozenset(settings.unlimited | samples),
        mode=settings.mode,
        origin=payload.origin if existing is None else None,
        blank=frozenset(name for name in created if type(items[name].data) is Blank),
    ), jobs


def _created(
    payload: Payload,
    settings: Settings,
    format: Format,
    existing: Catalog | None,
    stored: Catalog | None,
    new: Mapping[str, Item],
    jobs: dict[str, Job],
) -> dict[str, Schema]:
    """Return the schemas of those `new` items that the file lacks, and add their `jobs`.

    `stored` is `existing`, with the units of each time on its cell bounds too.
    """
    path, dim, created = settings.path, settings.append, {}
    samples = ragged.samples_in(payload.items, dim)
    growing = settings.unlimited | samples
    shaped = {n: _shaped(n, i, settings, samples, growing) for n, i in payload.items.items() if new}
    for name, item in new.items():
        if item.schema.coords and Ability.LABELS in format.abilities:
            check_listed_coordinates(name, payload.items, path)
        if stored is not None and name in stored.variables:
            item = update.as_companion(name, item, stored)
            update.check_already_there(name, item, stored, settings)
            continue
        make = _new_blank if type(item.data) is Blank else new_variable
        schema, conversion = make(name, shaped, settings, format, existing)
        along, cells = dim and ragged.dim_of(item, dim, samples), whole(schema.shape)
        axis = schema.dims.index(along) if along in schema.dims else None
        new_axes = (0,) * (schema.ndim > item.schema.ndim)
        jobs[name] = Job(name, new_axes, Placement(cells, cells), conversion, axis=axis)
        is_ragged = along in samples and settings.options.get("shards") is None
        if along and is_ragged and format.takes_chunks(path, settings.options, existing):
            schema = _with_ragged_chunks(schema, along)
        is_copy = item.keeps_storage and not item.is_array
        if (item.is_label or schema.dims == (leaf_of(name),)) and not is_copy:
            schema = _without_dangling_bounds(name, schema, payload, existing)
        created[name] = schema
    return created


def _without_dangling_bounds(
    name: str, schema: Schema, payload: Payload, existing: Catalog | None
) -> Schema:
    """Remove the attribute that names a coordinate's cell bounds, if the file will lack them.

    An array carries its coordinates, but not their bounds.
    """
    places = bounds_of(name, schema)
    if not places or any(place in payload.items for place in places):
        return schema
    if existing is not None and existing.including(places).variables.keys() & places:
        return schema
    attrs = {k: v for k, v in schema.attrs.items() if k not in ("bounds", "climatology")}
    return replace(schema, attrs=attrs)


def _new_blank(
    name: str,
    items: Mapping[str, Item],
    settings: Settings,
    format: Format,
    existing: Catalog | None,
) -> tuple[Schema, Conversion]:
    """`new_variable` for one without values, whose unwritten cells are to read as missing."""
    own, given = settings.of(name, items[name]), items[name].schema.dtype
    if own.pack is not None and own.pack.factors is None:
        raise ValueError(f"{settings.path}: {name} has no values; pass pack=(type, scale, offset)")
    if not (own.pack or own.dtype is None or own.dtype == given or own.dtype.kind == "f"):
        raise ValueError(f"{settings.path}: {name} has no values to cast; give its type to empty")
    schema, conversion = new_variable(name, items, settings, format, existing)
    fills = [*markers_in(schema.attrs, schema.dtype)] if schema.dtype.kind in "iuf" else []
    if fills and items[name].schema.dtype.itemsize == 1:  # Bytes have no marker, and come as zeros.
        what = f"{settings.path}: {name}"
        conversion = Conversion(schema.dtype, filling=Filling(what, fills[0], (0,), ()))
    fills += [schema.dtype.type("nan")] if schema.dtype.kind in "fc" else []
    return replace(schema, fill_value=fills[0]) if fills else schema, conversion


def _plan_growing_region(
    payload: Payload, settings: Settings, format: Format, existing: Catalog | None
) -> tuple[Plan, dict[str, Job]]:
    """Create the variable if it is missing, lengthen it, and then plan a plain region."""
    region: GrowingRegion = settings.region
    ((name, item),) = payload.items.items()
    if existing is not None and name in existing.variables:
        plan = Plan({}, {}, {}, settings.options, existing)
        before = existing.variables[name].schema
    else:
        blank = replace(item.schema, shape=region.initial_shape, dims=region.dims)
        alone = replace(payload, items={name: replace(item, schema=blank)})
        fill = False if settings.fill_value is None else settings.fill_value
        plan, _ = make_plan(
            alone, replace(settings, region=None, fill_value=fill), format, existing
        )
        before = plan.created[name]
    after = replace(before, shape=tuple(map(max, before.shape, region.shape)))
    grown = Catalog({name: MemorySource(after, np.empty(0))})  # Only the schema is used.
    changed, jobs = update.plan_region(payload, replace(settings, region=region.cells), grown)
    # netCDF's library stores NaN as it is, whatever the fill value.
    jobs[name] = replace(jobs[name], conversion=replace(jobs[name].conversion, filling=None))
    if plan.created and before.shape == after.shape == lengths(changed[name].target):
        return plan, jobs
    return replace(plan, changed=changed), jobs


def _check_named_dims(payload: Payload, settings: Settings) -> None:
    """Refuse ``chunks=`` or ``unlimited=`` if it applies to no variable."""
    if settings.chunks is None and not settings.options:
        return
    schemas = [payload.items[name].schema for name in payload.data]
    dims = {dim for schema in schemas for dim in schema.dims}
    chunks = settings.chunks
    for dim in [*settings.unlimited, *(chunks if isinstance(chunks, Mapping) else ())]:
        if dim not in dims and dim != settings.append:
            raise ValueError(f"{settings.path}: there is no dimension {dim!r} among {sorted(dims)}")
    if isinstance(chunks, tuple | list):
        counts = {s.ndim + (settings.append not in (None, *s.dims)) for s in schemas}
        if len(chunks) not in counts:
            raise ValueError(
                f"{settings.path}: chunks={chunks} does not have one length for each of the "
                f"{max(counts, default=0)} axes"
            )


def _with_ragged_chunks(schema: Schema, dim: str) -> Schema:
    """The first step may have few cells or none, and says little of how many will follow."""
    if schema.chunks is not None or not (nbytes := schema.dtype.itemsize):
        return schema
    growing = [own == dim for own in schema.dims]
    cell = nbytes * math.prod(
        n for n, grows in zip(schema.shape, growing, strict=True) if not grows
    )
    least = _LEAST_RAGGED_BYTES // max(cell, 1)
    shape = tuple(max(n, least * grows) for n, grows in zip(schema.shape, growing, strict=True))
    return replace(schema, chunks=default_chunks(shape, nbytes, growing, 2**20))


def _shaped(
    name: str, item: Item, settings: Settings, samples: set[str], growing: set[str]
) -> Item:
    """The item with the axes of the variable that it creates, and their limits checked."""
    what, dim = f"{settings.path}: {name}", settings.append
    if dim and samples.isdisjoint(item.schema.dims) and update.is_one_step(name, item, dim):
        item = item.with_axis(0, dim)
    schema = item.schema
    if schema.ndim > MOST_DIMS:
        raise ValueError(f"{what} has {schema.ndim} dimensions, and a file holds {MOST_DIMS}")
    if (depth := name.count("/")) > DEEPEST_GROUP:
        raise ValueError(
            f"{settings.path}: a variable is nested {depth} groups deep, and a file holds "
            f"{DEEPEST_GROUP}"
        )
    unlimited = (schema.unlimited | growing).intersection(schema.dims)
    if unlimited != schema.unlimited:
        item = replace(item, schema=replace(schema, unlimited=unlimited))
    if settings.variables:
        _check_own_chunks(what, schema, settings.of(name, item).chunks, settings.chunks)
    return item


def _check_own_chunks(what: str, schema: Schema, chunks: object, of_the_call: object) -> None:
    """The call's ``chunks=`` passes over a variable that it does not fit, but its own must fit."""
    is_unknown = isinstance(chunks, Mapping) and not set(chunks) <= set(schema.dims)
    is_miscounted = isinstance(chunks, tuple | list) and len(chunks) != schema.ndim
    if chunks is not of_the_call and (is_unknown or is_miscounted):
        raise ValueError(
            f"{what} has the dimensions {schema.dims}, so chunks={chunks} does not fit"
        )


def _with_shared_dims(
    created: Mapping[str, Schema], existing: Catalog | None, path: str
) -> dict[str, Schema]:
    """Give each name one length in a group. Unnamed dimensions that clash are renamed."""
    known = {dim: (n, "the file") for dim, n in (existing.dims if existing else {}).items()}
    for name, source in existing.variables.items() if existing else ():
        for dim, n in zip(source.schema.dims, source.schema.shape, strict=True):
            known[posixpath.join(group_of(name), dim)] = n, repr(name)
    result = {}
    for name, schema in created.items():
        dims = []
        for dim, n in zip(schema.dims, schema.shape, strict=True):
            length, owner = known.setdefault(posixpath.join(group_of(name), dim), (n, repr(name)))
            if length != n and not _UNNAMED_DIM.fullmatch(dim):
                raise ValueError(
                    f"{path}: the dimension {dim!r} has length {length} in {owner}, but {n} "
                    f"in {name!r}"
                )
            dims.append(dim if length == n else f"{leaf_of(name)}_{dim}")
        result[name] = schema if tuple(dims) == schema.dims else replace(schema, dims=tuple(dims))
    return result
