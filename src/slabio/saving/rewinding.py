"""Finding out where a file's steps end, and dropping those after a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing

import numpy as np

from slabio.engine.commit import lineage
from slabio.engine.commit.recovery import recover
from slabio.engine.commit.transaction import Stage
from slabio.engine.source import Source, read
from slabio.file_formats.base import Catalog, Change, Format, Plan
from slabio.geometry.index import whole
from slabio.loading.inputs import index_coordinate
from slabio.parallel import interrupts
from slabio.saving.items import coordinate_item
from slabio.saving.settings import Settings
from slabio.saving.target import inspect_whole
from slabio.saving.updates import recount_into
from slabio.schema import Coordinate, Schema
from slabio.views import cf


@interrupts.held()
def continue_file(settings: Settings, format: Format, rewind: Coordinate | None) -> int:
    """The number of steps in the file, once those after `rewind` are dropped. On one rank."""
    dim = str(settings.append)
    with format.stage(
        settings.path, settings.options, update=True, exclusive=False, durable=True, appends=True
    ) as stage:
        if not stage.exists():
            return 0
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
        if changes:
            plan = Plan({}, changes, {}, settings.options, existing)
            with closing(format.writer(stage, plan)) as writer:
                writer.lay_out()
                writer.finish()
                lineage.cut(stage.path)  # Readers must not take what follows for mere growth.
                stage.commit()
                writer.free_space()
                lineage.cut(stage.path)
        return max(lengths.values(), default=0)


def continue_series(settings: Settings, format: Format, rewind: Coordinate | None) -> list[int]:
    """The numbers of the files of a series, once those above `rewind` are removed. On one rank."""
    recover(settings.path)
    files = format.numbered_files(settings.path) or {}
    if rewind is None:
        return list(files)
    if rewind.values.dtype.kind not in "iu" or rewind.attrs:
        raise ValueError(
            f"{settings.path}: these files hold no time, so rewind= takes the number of a file, "
            f"not {rewind.values}"
        )
    if dropped := [number for number in files if number > rewind.values]:
        with Stage(settings.path, update=True, durable=True) as stage:
            for path in (path for number in reversed(dropped) for path in files[number]):
                stage.move(None, path)
            stage.commit()
    return [number for number in files if number <= rewind.values]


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
    source = cf.decoded(variables[index], what)
    is_later = read(source) > _in_terms_of(source.schema, rewind, what)
    kept = int(np.argmax(is_later)) if is_later.any() else len(is_later)
    if not is_later[kept:].all():
        raise ValueError(
            f"{what} falls back to {rewind.values} or before after it has passed it, at step "
            f"{kept}; rewind= drops only the last steps"
        )
    return kept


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
