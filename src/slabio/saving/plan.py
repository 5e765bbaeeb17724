"""Working out, on one rank and before anything is written, what a save will do."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from slabio.blank import Blank
from slabio.cf.missing import markers_in
from slabio.cf.packing import Packing
from slabio.engine.collective.schedule import Placement
from slabio.engine.source import MemorySource, Source
from slabio.file_formats.base import Ability, Catalog, Change, Format, Plan
from slabio.geometry.index import lengths, whole
from slabio.saving import update
from slabio.saving.encode import Conversion, Filling, adapted, new_variable
from slabio.saving.inputs import Contents, Item, check_listed_coordinates
from slabio.saving.jobs import Job
from slabio.saving.lossy import ErrorMeter
from slabio.saving.options import GrowingRegion, Settings
from slabio.schema import DEEPEST_GROUP, MOST_DIMS, Schema, group_of, leaf_of

_UNNAMED_DIM = re.compile(r"dim_\d+")


def make_plan(
    contents: Contents, settings: Settings, format: Format, existing: Catalog | None
) -> tuple[Plan, dict[str, Job]]:
    """The plan for the format, and a job for each variable to write, by its name in the file."""
    if isinstance(settings.region, GrowingRegion):
        return _plan_growing_region(contents, settings, format, existing)
    path = settings.path
    settings.check_names({*contents.items, *(existing.variables if existing else ())})
    given = contents.items
    stored = existing and update.with_inherited_units(existing)
    contents = adapted(update.with_static_variables(contents, settings.append), format, stored)
    created: dict[str, Schema] = {}
    changed: dict[str, Change] = {}
    jobs: dict[str, Job] = {}
    if settings.region is not None:
        assert stored is not None
        changed, jobs = update.plan_region(contents, settings, stored)
    elif stored is not None and update.extends(contents, settings, stored):
        changed, jobs = update.plan_append(contents, settings, format, stored)
    else:
        _check_named_dims(contents, settings)
        shaped = {name: _shaped(name, item, settings) for name, item in contents.items.items()}
        for name, item in contents.items.items():
            if stored is not None and name in stored.variables:
                item = update.as_companion(name, item, stored)
                update.check_already_there(name, item, stored, settings)
            else:
                make = _new_blank if isinstance(item.data, Blank) else new_variable
                created[name], conversion = make(name, shaped, settings, format, existing)
                new_axes = (0,) if created[name].ndim > item.schema.ndim else ()
                cells = whole(created[name].shape)
                dims = created[name].dims
                axis = dims.index(settings.append) if settings.append in dims else None
                jobs[name] = Job(name, new_axes, Placement(cells, cells), conversion, axis=axis)
            if Ability.LABELS in format.abilities:
                check_listed_coordinates(name, contents.items, path)
        if format.shares_dims and not (contents.is_verbatim and existing is None):
            created = _with_shared_dims(created, existing, path)
    for name, job in jobs.items():
        if (schema := contents.items[job.item].schema).ndim > given[job.item].schema.ndim:
            jobs[name] = replace(job, width=schema.shape[-1])
        if settings.losses is not None and (job.conversion.rounding or job.conversion.packing):
            target = stored.variables[name].schema if stored and name in changed else created[name]
            meter = ErrorMeter(Packing.of(target, f"{path}: {name}"))
            jobs[name] = replace(job, conversion=replace(job.conversion, meter=meter))
    own = {n: settings.of(n, contents.items[n]).options for n in created if settings.variables}
    labels = {
        n: i.data for n, i in contents.items.items() if i.is_label and isinstance(i.data, Source)
    }
    groups = {name: attrs for name, attrs in contents.groups.items() if attrs or existing is None}
    growing = frozenset(filter(None, {*_unlimited(settings), settings.append}))
    return Plan(
        created,
        changed,
        groups,
        settings.options,
        existing,
        contents.nameless,
        labels,
        own,
        growing,
        mode=settings.mode,
        origin=contents.origin if existing is None else None,
        blank=frozenset(n for n in created if isinstance(contents.items[n].data, Blank)),
    ), jobs


def _new_blank(
    name: str,
    items: Mapping[str, Item],
    settings: Settings,
    format: Format,
    existing: Catalog | None,
) -> tuple[Schema, Conversion]:
    """`new_variable` for one without values, whose unwritten cells are to read as missing."""
    if (pack := settings.of(name, items[name]).pack) is not None and pack.factors is None:
        raise ValueError(f"{settings.path}: {name} has no values; pass pack=(type, scale, offset)")
    schema, conversion = new_variable(name, items, settings, format, existing)
    fills = [*markers_in(schema.attrs, schema.dtype)] if schema.dtype.kind in "iuf" else []
    if fills and items[name].schema.dtype.itemsize == 1:  # Bytes have no marker, and come as zeros.
        what = f"{settings.path}: {name}"
        conversion = Conversion(schema.dtype, filling=Filling(what, fills[0], (0,), ()))
    fills += [schema.dtype.type("nan")] if schema.dtype.kind in "fc" else []
    return replace(schema, fill_value=fills[0]) if fills else schema, conversion


def _plan_growing_region(
    contents: Contents, settings: Settings, format: Format, existing: Catalog | None
) -> tuple[Plan, dict[str, Job]]:
    """Create the variable if it is missing, lengthen it, and then plan a plain region."""
    region: GrowingRegion = settings.region
    ((name, item),) = contents.items.items()
    if existing is not None and name in existing.variables:
        plan = Plan({}, {}, {}, settings.options, existing)
        before = existing.variables[name].schema
    else:
        blank = replace(item.schema, shape=region.initial_shape, dims=region.dims)
        alone = replace(contents, items={name: replace(item, schema=blank)})
        fill = False if settings.fill_value is None else settings.fill_value
        plan, _ = make_plan(
            alone, replace(settings, region=None, fill_value=fill), format, existing
        )
        before = plan.created[name]
    after = replace(before, shape=tuple(map(max, before.shape, region.shape)))
    grown = Catalog({name: MemorySource(after, np.empty(0))})  # Only the schema is used.
    changed, jobs = update.plan_region(contents, replace(settings, region=region.cells), grown)
    # netCDF's library stores NaN as it is, whatever the fill value.
    jobs[name] = replace(jobs[name], conversion=replace(jobs[name].conversion, filling=None))
    if plan.created and before.shape == after.shape == lengths(changed[name].target):
        return plan, jobs
    return replace(plan, changed=changed), jobs


def _unlimited(settings: Settings) -> set[str]:
    asked = settings.options.get("unlimited") or ()
    if not isinstance(asked, str | tuple | list | set | frozenset):
        raise TypeError(f"{settings.path}: unlimited takes the names of dimensions, not {asked!r}")
    return {asked} if isinstance(asked, str) else set(asked)


def _check_named_dims(contents: Contents, settings: Settings) -> None:
    """Refuse ``chunks=`` or ``unlimited=`` if it applies to no variable."""
    schemas = [contents.items[name].schema for name in contents.data]
    dims = {dim for schema in schemas for dim in schema.dims}
    chunks = settings.chunks
    for dim in [*_unlimited(settings), *(chunks if isinstance(chunks, Mapping) else ())]:
        if dim not in dims and dim != settings.append:
            raise ValueError(f"{settings.path}: there is no dimension {dim!r} among {sorted(dims)}")
    if isinstance(chunks, tuple | list):
        counts = {s.ndim + (settings.append not in (None, *s.dims)) for s in schemas}
        if len(chunks) not in counts:
            raise ValueError(
                f"{settings.path}: chunks={chunks} does not have one length for each of the "
                f"{max(counts, default=0)} axes"
            )


def _shaped(name: str, item: Item, settings: Settings) -> Item:
    """The item with the axes of the variable that it creates, and their limits checked."""
    what, dim = f"{settings.path}: {name}", settings.append
    if dim is not None and update.is_one_step(name, item, dim):
        item = item.with_axis(0, dim)
    schema = item.schema
    if schema.ndim > MOST_DIMS:
        raise ValueError(f"{what} has {schema.ndim} dimensions, and a file holds {MOST_DIMS}")
    if (depth := name.count("/")) > DEEPEST_GROUP:
        raise ValueError(
            f"{settings.path}: a variable is nested {depth} groups deep, and a file holds "
            f"{DEEPEST_GROUP}"
        )
    unlimited = frozenset(schema.dims) & {*schema.unlimited, *_unlimited(settings), dim}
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
