"""CF's contiguous ragged arrays, in which each step has its own number of samples.

A *count variable*, such as ``particle_count(time)``, names a ``sample_dimension``. Its values say
how many consecutive cells of that dimension belong to each step.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from slabio.cf.missing import masked
from slabio.engine.source import Source, read
from slabio.geometry.index import Array, as_array, as_key, compose, simplify
from slabio.geometry.selection import parse_selection
from slabio.schema import group_of
from slabio.views.decoded import decoded


def counts_along(variables: Mapping[str, Source], dims: Collection[str]) -> dict[str, str]:
    """Return the count variables that run along one of `dims`, each with its sample dimension."""
    return {
        name: samples
        for name, source in variables.items()
        if isinstance(samples := source.schema.attrs.get("sample_dimension"), str)
        and source.schema.ndim == 1
        and source.schema.dims[0] in dims
    }


def counts_of(name: str, variables: Mapping[str, Source]) -> list[str]:
    """Return the count variables that divide the variable `name` into steps."""
    dims = variables[name].schema.dims
    return [
        count
        for count, source in variables.items()
        if str(source.schema.attrs.get("sample_dimension")) in dims
        and group_of(count) == group_of(name)
    ]


def check_counts(variables: Mapping[str, Source], select: Any) -> None:
    """Raise `ValueError` if a choice among the samples would leave a count variable untrue."""
    lengths = {
        (group_of(name), dim): length
        for name, source in variables.items()
        for dim, length in zip(source.schema.dims, source.schema.shape, strict=True)
    }
    for name, source in variables.items():
        place = group_of(name), str(source.schema.attrs.get("sample_dimension"))
        is_chosen = isinstance(select, Mapping) and place[1] in select
        if place in lengths and (is_chosen or _counts(source, name).sum() > lengths[place]):
            raise ValueError(
                f"{name!r} counts the cells of {place[1]!r} in each step, and would be wrong for "
                f"only some of them; choose whole steps, or pass drop={name!r}"
            )


def _counts(source: Source, name: str) -> Array:
    """Read a count variable. A step whose count is missing has no samples."""
    count = decoded(source, name)
    counts: Array = np.nan_to_num(np.ma.filled(masked(read(count), count.schema), 0))
    return counts.astype(np.int64)


def with_samples(select: Any, variables: Mapping[str, Source], owner: str | None = None) -> Any:
    """Add to a ``select=`` dict that chooses steps the samples which belong to these steps.

    Cells that it chooses of a sample dimension count among those. With `owner`, the result is for
    that variable alone, and lacks the dimensions of steps unless the variable has them.
    """
    if not isinstance(select, Mapping):
        return select
    result, dims = dict(select), None if owner is None else variables[owner].schema.dims
    for name, samples in counts_along(variables, select).items():
        if dims is not None and (samples not in dims or group_of(name) != group_of(str(owner))):
            continue
        schema, counts = variables[name].schema, _counts(variables[name], name)
        (steps,) = parse_selection((select[schema.dims[0]],), schema.shape, schema.dims).indices
        starts, lengths = (np.cumsum(counts) - counts)[as_key(steps)], counts[as_key(steps)]
        cells: Any = range(0)
        if isinstance(steps, range) and steps.step == 1 and steps:
            cells = range(starts[0], starts[0] + lengths.sum())
        elif len(steps):
            shifts = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
            cells = simplify(np.arange(lengths.sum()) + shifts)
        inner = parse_selection((select.get(samples, ...),), (len(cells),), (samples,))
        cells = compose(cells, inner.indices[0])
        result[samples] = as_key(cells) if inner.kept[0] else as_array(cells)[0]
        if dims is not None and schema.dims[0] not in dims:
            result.pop(schema.dims[0], None)
    return result
