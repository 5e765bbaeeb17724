"""Finding out where a file's steps end, and dropping those after a checkpoint."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from slabio.engine.commit import lineage
from slabio.engine.commit.recovery import recover
from slabio.engine.commit.transaction import Stage
from slabio.engine.source import Source, read
from slabio.file_formats.base import Catalog, Change, Plan
from slabio.geometry.index import Array, Shape, whole
from slabio.join.inputs import index_coordinate
from slabio.labels import step_coordinate
from slabio.parallel import interrupts
from slabio.saving.encode import recount_into
from slabio.saving.inputs import coordinate_item
from slabio.saving.numbered import NumberedFiles
from slabio.saving.options import Settings
from slabio.saving.ragged import counted_dim
from slabio.saving.target import inspect_whole
from slabio.schema import Coordinate, Schema, group_of
from slabio.structs import replace
from slabio.views.decoded import decoded


class Ending(NamedTuple):
    """Where the steps end that are not beyond ``rewind=``."""

    settings: Settings
    """Those of the first write."""
    lengths: dict[str, int]
    """The number of these steps in that file, by dimension."""
    has_later: bool = False
    """Whether there are steps beyond."""
    number: int = 0
    """Among numbered files, the number of that file."""


@interrupts.uninterrupted
def continued(
    settings: Settings, rewind: Any, files: NumberedFiles | None, *, drop: bool
) -> Ending:
    """For ``mode="a"``, on one rank: look at the steps that there are, and perhaps `drop` some."""
    asked = rewind if isinstance(rewind, Mapping) else {str(settings.append): rewind}
    points = {dim: step_coordinate(dim, at) for dim, at in asked.items() if at is not None}
    if not all(isinstance(dim, str) and not point.values.ndim for dim, point in points.items()):
        raise ValueError(
            f"{settings.path}: rewind takes one number or date, or a dict of them by dimension, "
            f"not {rewind!r}"
        )
    if files is not None and files.can_grow:
        return _continue_numbered(settings, files, points, drop)
    if files is not None or settings.first_step is not None:
        return _continue_series(settings, files, points.get(str(settings.append)), drop)
    return _continue_file(settings, points, drop)


def _continue_file(settings: Settings, points: Mapping[str, Coordinate], drop: bool) -> Ending:
    format = settings.choose_format()
    with format.stage(
        settings.path, settings.options, update=True, exclusive=False, durable=True, appends=True
    ) as stage:
        if not stage.exists():
            return Ending(settings, {})
        existing = inspect_whole(stage.path, settings, format)
        shapes = {name: source.schema.shape for name, source in existing.variables.items()}
        lengths = {
            dim: _shorten(shapes, existing, dim, points.get(dim), settings.path)
            for dim in dict.fromkeys([str(settings.append), *points])
        }
        changes = {
            name: Change(shape, whole((0,) * len(shape)))
            for name, shape in shapes.items()
            if shape != existing.variables[name].schema.shape
        }
        if changes and drop:
            plan = Plan({}, changes, {}, settings.options, existing)
            with closing(format.writer(stage, plan)) as writer:
                writer.lay_out()
                writer.finish()
                lineage.cut(stage.path)  # Readers must not take what follows for mere growth.
                stage.commit()
                writer.free_space()
                lineage.cut(stage.path)
        return Ending(settings, lengths, bool(changes))


def _shorten(
    shapes: dict[str, Shape], existing: Catalog, dim: str, rewind: Coordinate | None, path: str
) -> int:
    """Cut `shapes` to the steps along `dim` that are not beyond `rewind`; return their number."""

    def cut(name: str, axis: int, length: int) -> None:
        shapes[name] = (*shapes[name][:axis], length, *shapes[name][axis + 1 :])

    axes = _axes_along(existing, dim)
    for name, axis in axes.items() if rewind is not None else ():
        assert rewind is not None
        source = existing.variables[name]
        cut(name, axis, kept := _steps_up_to(existing.variables, name, dim, rewind, path))
        if (sample := counted_dim(source.schema, dim)) and kept < source.schema.shape[0]:
            cells = int(read(source)[:kept].sum())
            for other, along in _axes_along(existing, sample).items():
                if group_of(other) == group_of(name):
                    cut(other, along, cells)
    return max((shapes[name][axis] for name, axis in axes.items()), default=0)


def _continue_numbered(
    settings: Settings, files: NumberedFiles, points: Mapping[str, Coordinate], drop: bool
) -> Ending:
    """Go back from the last file, until each dimension has a step that stays.

    The later files go before an earlier one is cut, so that a kill leaves no gap.
    """
    dim, paths = str(settings.append), files.existing()
    endings: list[Ending] = []
    unsettled = {dim, *points}
    for number in reversed(paths):
        if unsettled:
            ending = _continue_file(replace(settings, path=paths[number]), points, drop=False)
            endings.append(ending._replace(number=number))
            unsettled -= {name for name, length in ending.lengths.items() if length}
    if not endings:
        return Ending(replace(settings, path=files.path(0)), {})
    last = next((ending for ending in endings if ending.lengths.get(dim)), endings[-1])
    later = [ending for ending in endings if ending.number > last.number]
    for ending in later:
        if staying := [name for name, length in ending.lengths.items() if length]:
            raise ValueError(
                f"{ending.settings.path}: rewind= drops all its steps along {dim!r}, but not those "
                f"along {staying[0]!r}, which were written after them"
            )
    if later and drop:
        _remove(last.settings.path, (ending.settings.path for ending in later))
    for ending in endings[len(later) :] if drop else ():
        if ending.has_later:
            _continue_file(ending.settings, points, drop=True)
    return last._replace(has_later=bool(later) or any(ending.has_later for ending in endings))


def _continue_series(
    settings: Settings, numbered: NumberedFiles | None, rewind: Coordinate | None, drop: bool
) -> Ending:
    """For files of one step each, which the format numbers itself unless they are `numbered`."""
    if numbered is None:
        recover(settings.path)
        files = settings.choose_format().numbered_files(settings.path) or {}
    else:
        files = {number: [path] for number, path in numbered.existing().items()}
    if rewind is not None and (rewind.values.dtype.kind not in "iu" or rewind.attrs):
        raise ValueError(
            f"{settings.path}: these files hold no time, so rewind= takes the number of a file, "
            f"not {rewind.values}"
        )
    kept = [number for number in files if rewind is None or number <= rewind.values]
    if (later := list(files)[len(kept) :]) and drop:
        _remove(settings.path, (path for number in reversed(later) for path in files[number]))
    if numbered is not None:
        last = max(kept, default=0)
        settings = replace(settings, path=numbered.path(last), mode="x", replaces=True)
        return Ending(settings, {str(settings.append): min(len(kept), 1)}, bool(later), last)
    settings = replace(settings, mode="x", first_step=max(kept, default=-1) + 1)
    return Ending(settings, {str(settings.append): len(kept)}, bool(later))


def _remove(beside: str, paths: Iterable[str]) -> None:
    """Remove files together, under the lock and the journal of a path in their folder."""
    with Stage(beside, update=True, durable=True) as stage:
        for path in paths:
            stage.move(None, path)
        stage.commit()


def _axes_along(existing: Catalog, dim: str) -> dict[str, int]:
    """Return the axis of `dim` in each variable that has it."""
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
