"""The steps of a join along one dimension: their order, their numbers, repeats and gaps."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from slabio.cf.times import is_time_coordinate, time_order_warning
from slabio.engine.source import MemorySource, Source, read
from slabio.geometry.index import Array, simplify
from slabio.join.inputs import JoinInput, coordinate_values, index_coordinate
from slabio.schema import Schema
from slabio.views.closeness import ranks_of, tolerance
from slabio.views.labelled import Labelled
from slabio.views.ragged import with_samples

if TYPE_CHECKING:
    from slabio.loading.request import Request


def in_order(request: Request, inputs: Sequence[JoinInput]) -> tuple[Sequence[JoinInput], int]:
    """Sort the inputs by their first value of the joined coordinate, where the request says so.

    The order is descending if the coordinate descends within the inputs. Also return the direction
    in which `arranged` is to sort the steps of a glob or folder: 1, -1, or 0 for none.
    """
    first, dim, is_asked = inputs[0], inputs[0].dims[0], request.order == "coords"
    is_found = isinstance(request.source, str) and request.order is None  # By a glob or a folder.
    if not is_asked and (first.catalog.has_nominal_coords or not is_found):
        return inputs, 0
    if (name := index_coordinate(first.catalog.variables, dim)) is not None:
        values = coordinate_values(inputs, name)
    elif not is_asked:
        return inputs, 0
    elif steps := step_numbers(inputs, dim):
        values = list(steps.values[:, None])
    else:
        raise _no_coordinate('order="coords"', first.label, dim)
    long = [part for part in values if len(part) > 1]
    direction = -1 if {bool(part[-1] < part[0]) for part in long} == {True} else 1
    if not is_asked:
        # Text, NaN and labels that are unsorted within a file, such as station ids, give no order.
        is_ordered = all(part.dtype.kind in "iufMm" and (part == part).all() for part in values)
        if not (
            is_ordered and all((p[1:] >= p[:-1]).all() for p in (p[::direction] for p in long))
        ):
            return inputs, 0
        if request.duplicates:
            return inputs, direction  # The names tell which run came last, and the times do not.
    filled = [number for number, part in enumerate(values) if len(part)]
    order = sorted(filled, key=lambda number: values[number][0], reverse=direction < 0)
    empty = [one for one, part in zip(inputs, values, strict=True) if not len(part)]
    return [inputs[number] for number in order] + empty, 0 if is_asked else direction


def arranged(
    request: Request, variables: dict[str, Source], dim: str, direction: int
) -> dict[str, Source]:
    """Apply ``duplicates=``, and sort the steps in `direction` unless some are still repeated.

    A kept step takes the position of the first, so a rerun of some steps replaces them in place.
    """
    name = index_coordinate(variables, dim)
    if name is None or not variables[name].schema.ndim:
        if request.duplicates:
            raise _no_coordinate("duplicates=", request.label, dim)
        return variables
    if not (request.duplicates or direction):
        return variables
    values = read(variables[name])
    ranks = ranks_of(values, tolerance([values], single=False))
    kept = firsts = np.unique(ranks, return_index=True)[1]
    if len(kept) < len(values) and not request.duplicates:
        return variables
    if request.duplicates == "last":
        kept = len(ranks) - 1 - np.unique(ranks[::-1], return_index=True)[1]
    steps = simplify(kept[::direction] if direction else kept[np.argsort(firsts)])
    select = with_samples({dim: steps}, variables)

    return {n: Labelled(n, s, {}).select(select, lenient=True).source for n, s in variables.items()}


def order_warnings(variables: Mapping[str, Source], dim: str, label: str) -> list[str]:
    """Return a warning if the joined coordinate is a time that repeats or runs backwards."""
    name = index_coordinate(variables, dim)
    if name is None or not is_time_coordinate(name, variables[name].schema):
        return []
    problem = time_order_warning(None, read(variables[name]), f"{label}: {name}")
    remedy = 'order="coords" sorts the files, and duplicates="first" or "last" drops repeats'
    return [f"{problem}; {remedy}"] if problem else []


def _no_coordinate(option: str, label: str, dim: str) -> ValueError:
    return ValueError(f"{option} needs a coordinate along {dim!r}, and {label} has none")


def step_numbers(inputs: Sequence[JoinInput], dim: str) -> MemorySource | None:
    """Return the files' step numbers as a coordinate along `dim`, or None unless all have one."""
    if None in (steps := [one.catalog.step for one in inputs]):
        return None
    numbers = np.array(steps, np.int64)
    schema = Schema(numbers.shape, numbers.dtype, (dim,), {"long_name": "step number"})
    return MemorySource(schema, numbers)


def gap_warnings(inputs: Sequence[JoinInput], steps: Array | None) -> list[str]:
    """Warn if the files' runs of steps do not follow on, or their numbers `steps` jump unevenly.

    A series that is evenly thinned out, or is not ascending, is taken to be so on purpose.
    """
    runs = enumerate(itertools.pairwise(one.catalog.steps for one in inputs))
    gaps = [(at, a[-1], b[0]) for at, (a, b) in runs if a and b and b[0] > a.stop]
    if steps is not None and len(jumps := np.diff(steps)) and jumps.min() > 0:
        usual = jumps.min() if len(jumps) > 1 else 1
        gaps += [(at, steps[at], steps[at + 1]) for at in np.flatnonzero(jumps > usual).tolist()]
    more = f", and there are {len(gaps) - 1} more gaps" if len(gaps) > 1 else ""
    return [
        f"the series has a gap: step {after} ({inputs[at + 1].label}) follows step {before}{more}"
        for at, before, after in gaps[:1]
    ]
