"""Sorting the steps of a join along one dimension, and dealing with repeated ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from slabio.engine.source import Source, read
from slabio.geometry.index import simplify
from slabio.geometry.selection import parse_selection
from slabio.loading import series
from slabio.loading.inputs import JoinInput, coordinate_values, index_coordinate
from slabio.views.closeness import ranks_of, tolerance
from slabio.views.reshaped import selected
from slabio.views.time_order import is_time, time_order_warning


def in_coordinate_order(inputs: Sequence[JoinInput]) -> list[JoinInput]:
    """Sort the inputs by their first value of the joined coordinate.

    The order is descending if the coordinate descends within the inputs.
    """
    first, dim = inputs[0], inputs[0].dims[0]
    if (name := index_coordinate(first.catalog.variables, dim)) is not None:
        values = coordinate_values(inputs, name)
    elif steps := series.step_numbers([one.catalog for one in inputs], dim):
        values = list(steps.values[:, None])
    else:
        raise _no_coordinate('order="coords"', first.label, dim)
    trends = {bool(part[-1] < part[0]) for part in values if len(part) > 1}
    filled = [number for number, part in enumerate(values) if len(part)]
    order = sorted(filled, key=lambda number: values[number][0], reverse=trends == {True})
    empty = [one for one, part in zip(inputs, values, strict=True) if not len(part)]
    return [inputs[number] for number in order] + empty


def without_duplicates(
    variables: Mapping[str, Source], dim: str, keep: str, label: str
) -> dict[str, Source]:
    """Of steps with equal coordinates, keep the ``"first"`` or the ``"last"``.

    The kept step takes the position of the first, so a rerun of some steps replaces them in place.
    """
    name = index_coordinate(variables, dim)
    if name is None or not variables[name].schema.ndim:
        raise _no_coordinate("duplicates=", label, dim)
    values = read(variables[name])
    ranks = ranks_of(values, tolerance([values], single=False))
    firsts = np.unique(ranks, return_index=True)[1]
    lasts = len(ranks) - 1 - np.unique(ranks[::-1], return_index=True)[1]
    kept = simplify((firsts if keep == "first" else lasts)[np.argsort(firsts)])

    def thinned(source: Source) -> Source:
        schema = source.schema
        select = {dim: kept} if dim in schema.dims else None
        return selected(source, parse_selection(select, schema.shape, schema.dims))

    return {name: thinned(source) for name, source in variables.items()}


def order_warnings(variables: Mapping[str, Source], dim: str, label: str) -> list[str]:
    """Return a warning if the joined coordinate is a time that repeats or runs backwards."""
    name = index_coordinate(variables, dim)
    if name is None or not is_time(name, variables[name].schema):
        return []
    problem = time_order_warning(None, read(variables[name]), f"{label}: {name}")
    remedy = 'order="coords" sorts the files, and duplicates="first" or "last" drops repeats'
    return [f"{problem}; {remedy}"] if problem else []


def _no_coordinate(option: str, label: str, dim: str) -> ValueError:
    return ValueError(f"{option} needs a coordinate along {dim!r}, and {label} has none")
