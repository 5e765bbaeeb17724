"""Finding out where a file's steps end, and dropping those after a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from slabio.engine.commit import lineage
from slabio.engine.commit.recovery import recover
from slabio.engine.commit.transaction import Stage
from slabio.engine.source import Source, read
from slabio.file_formats.base import Catalog, Change, Format, Plan
from slabio.geometry.index import Array, whole
from slabio.join.inputs import index_coordinate
from slabio.labels import step_coordinate
from slabio.parallel import interrupts
from slabio.saving.encode import recount_into
from slabio.saving.inputs import coordinate_item
from slabio.saving.options import Settings
from slabio.saving.target import inspect_whole
from slabio.schema import Coordinate, Schema
from slabio.views.decoded import decoded


@interrupts.held()
def continued(settings: Settings, rewind: Any, *, drop: bool) -> tuple[Settings, int, bool]:
    """For ``mode="a"``, on one rank: look at the steps that there are, and perhaps `drop` some.

    Return the settings of the first write, the number of steps that are not beyond `rewind`, and
    whether any is.
    """
    format = settings.choose_format()
    point = None if rewind is None else step_coordinate(str(settings.append), rewind)
    if point is not None and point.values.ndim:
        raise ValueError(f"{settings.path}: rewind takes one number or date, not {rewind!r}")
    look = _continue_file if settings.first_step is None else _continue_series
    return look(settings, format, point, drop)


def _continue_file(
    settings: Settings, format: Format, rewind: Coordinate | None, drop: bool
) -> tuple[Settings, int, bool]:
    dim = str(settings.append)
    with format.stage(
        settings.path, settings.options, update=True, exclusive=False, durable=True, appends=True
    ) as stage:
        if not stage.exists():
            return settings, 0, False
        existing = inspect_whole(stage.path, settings, format)
        axes = _step_axes(existing, dim)
        lengths = {name: existing.variables[name].schema.shape[axis] for name, axis in axes.items()}
        changes = {}
        for name, axis in axes.items() if rewind is not None else ():
            assert rewind is not None
            kept = _steps_up_to(existing.variables, name, dim, rewind, settings.path)
            if kept < lengths[name]:
                shape = existing.variables[name].schema.shape
                shape = (*shape[:axis], kept, *shape[axis + 1 :])
                changes[name], lengths[name] = Change(shape, whole((0,) * len(shape))), kept
        if changes and drop:
            plan = Plan({}, changes, {}, settings.options, existing)
            with closing(format.writer(stage, plan)) as writer:
                writer.lay_out()
                writer.finish()
                lineage.cut(stage.path)  # Readers must not take what follows for mere growth.
                stage.commit()
                writer.free_space()
                lineage.cut(stage.path)
        return settings, max(lengths.values(), default=0), bool(changes)


def _continue_series(
    settings: Settings, format: Format, rewind: Coordinate | None, drop: bool
) -> tuple[Settings, int, bool]:
    recover(settings.path)
    files = format.numbered_files(settings.path) or {}
    if rewind is not None and (rewind.values.dtype.kind not in "iu" or rewind.attrs):
        raise ValueError(
            f"{settings.path}: these files hold no time, so rewind= takes the number of a file, "
            f"not {rewind.values}"
        )
    kept = [number for number in files if rewind is None or number <= rewind.values]
    if (later := list(files)[len(kept) :]) and drop:
        with Stage(settings.path, update=True, durable=True) as stage:
            for path in (path for number in reversed(later) for path in files[number]):
                stage.move(None, path)
            stage.commit()
    return replace(settings, mode="x", first_step=max(kept, default=-1) + 1), len(kept), bool(later)


def _step_axes(existing: Catalog, dim: str) -> dict[str, int]:
    """The axis of the steps in each variable that has them."""
    schemas = {name: source.schema for name, source in existing.variables.items()}
    return {name: schema.dims.index(dim) for name, schema in schemas.items() if dim in schema.dims}


def _steps_up_to(
    variables: Mapping[str, Source], name: str, dim: str, rewind: Coordinate, path: str
) -> int:
    """How many steps of the variable `name` have a coordinate that is not beyond `rewind`."""
    own = {n: variables[n] for n in (name, *variables[name].schema.coords) if n in variables}
    index = index_coordinate(own, dim) or index_coordinate(variables, dim)
    if index is None or variables[index].schema.ndim != 1:
        raise ValueError(
            f"{path} has no coordinate {dim!r} for rewind= to go by; write it with at="
        )
    what = f"{path}: {index}"
    source = decoded(variables[index], what)
    times, point = read(source), _in_terms_of(source.schema, rewind, what)
    is_later = times > point
    kept = int(np.argmax(is_later)) if is_later.any() else len(is_later)
    if not is_later[kept:].all():
        raise ValueError(
            f"{what} falls back to {rewind.values} or before after it has passed it, at step "
            f"{kept}; rewind= drops only the last steps"
        )
    return kept + (kept < len(times) and _is_rounding_error(times, kept, point))


def _is_rounding_error(times: Array, step: int, point: Array) -> bool:
    """Tell whether a step lies beyond `point` only because one of the two was summed up in floats.

    Three additions of 0.1 give 0.30000000000000004, and the error grows with their number. So half
    of the digits may differ, if that is also a small part of the distance to the next steps.
    """
    floats = [values.dtype for values in (times, point) if values.dtype.kind == "f"]
    if not floats or (times[step] % 1 == 0 and point % 1 == 0):
        return False
    eps = max(float(np.finfo(dtype).eps) for dtype in floats)
    near = times[max(step - 1, 0) : step + 2].astype(float)
    spacing = np.abs(np.diff(near)).min(initial=np.inf)
    size = max(abs(float(times[0])), abs(float(times[step])))
    return bool(times[step] - point <= min(eps**0.5 * size, eps**0.25 * spacing))


def _in_terms_of(stored: Schema, rewind: Coordinate, what: str) -> np.ndarray:
    """The value of `rewind` as the coordinate would store it, so that it equals its own step."""
    if stored.dtype.kind in "Mm" and rewind.values.dtype.kind == stored.dtype.kind:
        return rewind.values
    item = coordinate_item(rewind)
    if stored.dtype.kind not in "iuf" or item.schema.dtype.kind not in "iuf":
        raise TypeError(f"{what} holds {stored.dtype}, so it cannot be rewound to {rewind.values}")
    assert isinstance(item.data, Source)
    recount, values = recount_into(item, stored, what), read(item.data)
    values = values if recount is None else recount(values)
    return values.astype(stored.dtype) if stored.dtype.kind == "f" else values
