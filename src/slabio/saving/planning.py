"""Working out, on one rank and before anything is written, what a save will do."""

from __future__ import annotations

import operator
import posixpath
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from slabio.engine.feeds import Placement
from slabio.engine.source import MemorySource, Source
from slabio.formats.base import Ability, Catalog, Change, Format, Plan
from slabio.geometry.grid import default_chunks
from slabio.geometry.index import Shape, lengths, whole
from slabio.saving import updates
from slabio.saving.items import Contents, Item, check_listed_coordinates
from slabio.saving.jobs import Conversion, Job, requested_cast, rounding
from slabio.saving.settings import GrowingRegion, Settings, UnmarkedFill
from slabio.schema import DEEPEST_GROUP, MOST_DIMS, Schema, group_of, leaf_of
from slabio.views.cast import Cast, cast_attrs
from slabio.views.times import Recount, at_least_seconds

_UNNAMED_DIM = re.compile(r"dim_\d+")


def make_plan(
    contents: Contents, settings: Settings, format: Format, existing: Catalog | None
) -> tuple[Plan, dict[str, Job]]:
    """The plan for the format, and a job for each variable to write, by its name in the file."""
    if isinstance(settings.region, GrowingRegion):
        return _plan_growing_region(contents, settings, format, existing)
    path = settings.path
    contents = updates.with_static_variables(contents, settings.append)
    created: dict[str, Schema] = {}
    changed: dict[str, Change] = {}
    jobs: dict[str, Job] = {}
    stored = existing and updates.with_inherited_units(existing)
    if settings.region is not None:
        assert stored is not None
        changed, jobs = updates.plan_region(contents, settings, stored)
    elif stored is not None and updates.extends(contents, settings, stored):
        changed, jobs = updates.plan_append(contents, settings, format, stored)
    else:
        _check_named_dims(contents, settings)
        for name, item in contents.items.items():
            if stored is not None and name in stored.variables:
                updates.check_already_there(name, item, stored, path)
            else:
                created[name], jobs[name] = _new_variable(name, item, settings, format)
            if Ability.LABELS in format.abilities:
                check_listed_coordinates(name, contents.items, path)
        if format.shares_dims:
            created = _with_shared_dims(created, existing, path)
    labels = {
        n: i.data for n, i in contents.items.items() if i.is_label and isinstance(i.data, Source)
    }
    groups = {name: attrs for name, attrs in contents.groups.items() if attrs or existing is None}
    return Plan(
        created, changed, groups, settings.options, existing, contents.nameless, labels
    ), jobs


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
        plan, _ = make_plan(alone, replace(settings, region=None), format, existing)
        before = plan.created[name]
    after = replace(before, shape=tuple(map(max, before.shape, region.shape)))
    grown = Catalog({name: MemorySource(after, np.empty(0))})  # Only the schema is used.
    changed, jobs = updates.plan_region(contents, replace(settings, region=region.cells), grown)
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


def _new_variable(name: str, item: Item, settings: Settings, format: Format) -> tuple[Schema, Job]:
    what, dim = f"{settings.path}: {name}", settings.append
    new_axes = (0,) if dim is not None and updates.is_one_step(name, item, dim) else ()
    schema = (item.with_axis(0, str(dim)) if new_axes else item).schema
    if schema.ndim > MOST_DIMS:
        raise ValueError(f"{what} has {schema.ndim} dimensions, and a file holds {MOST_DIMS}")
    if (depth := name.count("/")) > DEEPEST_GROUP:
        raise ValueError(
            f"{settings.path}: a variable is nested {depth} groups deep, and a file holds "
            f"{DEEPEST_GROUP}"
        )
    recount = None
    if item.is_dates and dim in schema.dims:
        schema = replace(schema, attrs=at_least_seconds(schema.attrs))
        recount = Recount.between(item.schema.attrs, schema.attrs, what)
    asked = schema.dtype if item.is_label or settings.dtype is None else settings.dtype
    Cast(what).check_types(schema.dtype, asked)
    stored = asked if item.is_label else format.stored_type(asked, settings.path)
    attrs = cast_attrs(schema.attrs, schema.dtype, stored, what)
    digits = None if item.is_label else settings.options.get("least_significant_digit")
    if digits is not None and stored.kind == "f":
        attrs["least_significant_digit"] = np.int32(operator.index(digits))
    asked_fill = None if item.is_label else settings.fill_value
    if isinstance(asked_fill, UnmarkedFill):
        fill = asked_fill.value
    else:
        if asked_fill is not None:
            attrs["_FillValue"] = _fill_value(asked_fill, stored, attrs.get("_FillValue"), what)
        marker = attrs.get("_FillValue")
        fill = marker if stored.kind in "iuf" and np.isscalar(marker) else None
    # An index along one axis is read whole and often, so it is not worth compressing.
    plain = item.is_label and schema.ndim < 2
    unlimited = frozenset(schema.dims) & {*schema.unlimited, *_unlimited(settings), dim}
    schema = replace(schema, dtype=stored, unlimited=unlimited)
    schema = replace(
        schema,
        attrs=attrs,
        chunks=_chunks(schema, settings, item.is_label),
        compression=(None if plain else settings.compression) or format.default_compression,
        level=None if plain else settings.level,
        fill_value=fill,
    )
    casts = ((requested_cast(item.schema, asked, what), asked), (Cast(what, exact=True), stored))
    cells = whole(schema.shape)
    return schema, Job(
        name,
        new_axes,
        Placement(cells, cells),
        Conversion(stored, casts, None, rounding(digits, attrs), recount),
    )


def _fill_value(value: Any, dtype: np.dtype[Any], known: Any, what: str) -> Any:
    if np.ndim(value):
        raise ValueError(f"{what}: fill_value must be one value, not {value!r}")
    fill = Cast(f"{what}: fill_value", dtype.kind in "biu").to(np.asarray(value), dtype)[()]
    if known is not None and known == known and known != fill:
        raise ValueError(
            f"{what} marks missing cells with {known}, so fill_value={value} would unmask them"
        )
    return fill


def _chunks(schema: Schema, settings: Settings, is_label: bool) -> Shape | None:
    """The chunk shape that ``chunks=`` asks for, in which -1 and None mean a whole axis."""
    asked = settings.chunks
    if asked is None or is_label or not schema.ndim:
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


def _with_shared_dims(
    created: Mapping[str, Schema], existing: Catalog | None, path: str
) -> dict[str, Schema]:
    """Give each name one length in a group. Unnamed dimensions that clash are renamed."""
    known: dict[str, tuple[int, str]] = {}
    for name, source in existing.variables.items() if existing else ():
        for dim, n in zip(source.schema.dims, source.schema.shape, strict=True):
            known[posixpath.join(group_of(name), dim)] = n, name
    result = {}
    for name, schema in created.items():
        dims = []
        for dim, n in zip(schema.dims, schema.shape, strict=True):
            length, owner = known.setdefault(posixpath.join(group_of(name), dim), (n, name))
            if length != n and not _UNNAMED_DIM.fullmatch(dim):
                raise ValueError(
                    f"{path}: the dimension {dim!r} has length {length} in {owner!r}, but {n} "
                    f"in {name!r}"
                )
            dims.append(dim if length == n else f"{leaf_of(name)}_{dim}")
        result[name] = replace(schema, dims=tuple(dims))
    return result
