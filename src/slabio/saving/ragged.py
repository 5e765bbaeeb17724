"""Steps whose length varies along a dimension, stored as CF's contiguous ragged array.

The variables that have that *sample dimension* get no axis for the steps. Each step adds its cells
at their end, and their number to a *count variable*, which is an ordinary variable of the steps.
Its attribute ``sample_dimension`` is all that tells a ragged append from another.
"""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Mapping

import numpy as np

from slabio.cf.references import without_coordinates
from slabio.engine.source import MemorySource, Source, read
from slabio.geometry.index import Array
from slabio.saving.inputs import Item, Payload, coordinate_item, with_coordinates
from slabio.schema import Coordinate, Schema, group_of
from slabio.structs import replace


def counted_dim(schema: Schema, dim: str | None) -> str | None:
    """Return the sample dimension, if this is the count variable of steps along `dim`."""
    sample = schema.attrs.get("sample_dimension")
    is_count = isinstance(sample, str) and schema.dims in ((), (dim,)) and schema.dtype.kind in "iu"
    return sample if is_count and dim not in (None, sample) else None


def counts_in(items: Mapping[str, Item], dim: str | None) -> dict[str, str]:
    """Map the name of each count variable of an append along `dim` to its sample dimension."""
    return {n: found for n, i in items.items() if dim and (found := counted_dim(i.schema, dim))}


def samples_in(items: Mapping[str, Item], dim: str | None) -> set[str]:
    """Return the sample dimensions of an append along `dim`."""
    return set(counts_in(items, dim).values())


def dim_of(item: Item, dim: str, samples: Collection[str]) -> str:
    """Return the dimension along which an item grows in an append along `dim`, if it grows."""
    return next((own for own in item.schema.dims if own in samples), dim) if samples else dim


def counts_of(item: Item, what: str) -> Array:
    if not isinstance(item.data, Source):
        raise ValueError(f"{what} counts the cells of each step, so it cannot be split")
    return read(item.data).ravel()


def check_counts(items: Mapping[str, Item], dim: str | None, path: str) -> None:
    """Raise `ValueError` unless each ragged variable has as many cells as its steps count."""
    for count, sample in counts_in(items, dim).items():
        total = int(counts_of(items[count], f"{path}: {count}").sum())
        for name, item in items.items():
            lengths = dict(zip(item.schema.dims, item.schema.shape, strict=True))
            if sample in lengths and dim in lengths:
                raise ValueError(f"{path}: {name} is ragged along {sample!r}, so it has no {dim!r}")
            if lengths.get(sample, total) != total and group_of(name) == group_of(count):
                raise ValueError(
                    f"{path}: {name} has {lengths[sample]} cells along {sample!r}, but the other "
                    f"variables of this step have {total}"
                )


def with_counts(payload: Payload, dim: str, samples: Collection[str]) -> Payload:
    """Return one step with a count variable for each of `samples` that it has and does not count.

    A coordinate `dim` of the ragged variables passes to their count.
    """
    items = dict(payload.items)
    counted = {(group_of(name), sample) for name, sample in counts_in(items, dim).items()}
    for name, item in payload.items.items():
        schema, group = item.schema, group_of(name)
        if (sample := dim_of(item, dim, samples)) == dim:
            continue
        time = posixpath.join(group, dim)
        if time in schema.coords:
            coords = tuple(coord for coord in schema.coords if coord != time)
            listed = without_coordinates(schema.attrs, {dim})
            items[name] = replace(item, schema=replace(schema, attrs=listed, coords=coords))
        if (group, sample) in counted:
            continue
        counted.add((group, sample))
        if (count := posixpath.join(group, f"{sample}_count")) in items:
            raise ValueError(f"the name {count!r} is needed for the number of cells in each step")
        attrs = {"long_name": f"length of {sample} in each step", "sample_dimension": sample}
        value = np.array(schema.shape[schema.dims.index(sample)], np.int64)
        own = Schema((), value.dtype, (), attrs, (time,) if time in items else ())
        items[count] = Item(own, MemorySource(own, value))
    if not counted and (bare := [n for n in payload.data if "dim_0" in items[n].schema.dims]):
        raise ValueError(
            f"no variable has a ragged dimension, and {bare[0]!r} has no names for its own; pass "
            f"from_local(values, dims=({min(samples)!r}, ...))"
        )
    return replace(payload, items=items, nameless=payload.nameless and not counted)


def at_step(payload: Payload, dim: str, coord: Coordinate) -> Payload:
    """Return `payload` with `coord` as the coordinate `dim` of all but static and ragged data."""
    items, samples = dict(payload.items), samples_in(payload.items, dim)
    ragged = {name: item for name, item in items.items() if dim_of(item, dim, samples) != dim}
    users = [name for name in payload.data if not (items[name].is_static or name in ragged)]
    places = {name: posixpath.join(group_of(name), dim) for name in users}
    for place in dict.fromkeys(places.values()):
        if place in places:
            raise ValueError(f"the data has a variable {place!r}; pass either that or at=")
        items[place] = coordinate_item(coord)
    for name, place in places.items():
        item, schema = items[name], items[name].schema
        if place not in schema.coords:
            items[name] = replace(item, schema=replace(schema, coords=(*schema.coords, place)))
    return replace(payload, items=with_coordinates(items) | ragged)
