"""Plans for the saves that `slabio.save` has no arguments for. They are made on rank 0."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slabio.engine.source import MemorySource
from slabio.errors import naming
from slabio.formats.base import Catalog, Format, Plan
from slabio.formats.netcdf.classic import is_classic
from slabio.geometry.grid import default_chunks
from slabio.geometry.index import Shape, lengths
from slabio.geometry.selection import _expand_ellipsis
from slabio.heat.casts import HeatCast
from slabio.saving.items import Contents
from slabio.saving.jobs import Conversion, Job
from slabio.saving.planning import make_plan
from slabio.saving.settings import Settings
from slabio.saving.updates import plan_region
from slabio.schema import Schema, group_of

Planned = tuple[Plan, dict[str, Job]]
_CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class NewArray:
    """Plans a new array that is cast as Heat would, and described as its library would."""

    fill_value: Any = None
    """What unwritten cells read as. Unlike slabio's, it does not mark cells as missing."""
    chunked: bool = False
    dims: Sequence[str] | None = None
    lzf: bool = False
    """The codec that comes with h5py. Other readers lack it, so `slabio.save` does not offer it."""

    def __call__(
        self, contents: Contents, settings: Settings, format: Format, existing: Catalog | None
    ) -> Planned:
        plan, jobs = make_plan(contents, settings, format, existing)
        name, schema = plan.only
        if self.fill_value is not None:
            fill = HeatCast(f"{settings.path}: the fill value")
            schema = replace(
                schema, fill_value=fill.to(np.asarray(self.fill_value), schema.dtype)[()]
            )
        if self.dims is not None:
            schema = replace(schema, dims=_checked_dims(self.dims, schema.ndim, settings.path))
        if self.lzf:
            schema = replace(schema, compression="lzf")
        if self.chunked or schema.unlimited:
            schema = _chunked(schema, schema.shape)
        return replace(plan, created={name: schema}), {name: _cast(jobs[name], settings.path)}


@dataclass(frozen=True)
class NetcdfAssignment:
    """Plans ``variable[key] = data``, which creates the variable and lengthens it as needed."""

    dims: Sequence[str]
    unlimited: bool
    """Whether the dimensions that this save creates can grow."""
    key: Any

    def __call__(
        self, contents: Contents, settings: Settings, format: Format, existing: Catalog | None
    ) -> Planned:
        ((name, item),) = contents.items.items()
        path, data = settings.path, item.schema
        is_new = existing is None or name not in existing.variables
        if existing is not None and not is_new:
            before = existing.variables[name].schema
        else:
            known = {} if existing is None else _dimensions(path, name)
            before = self._new_variable(data, known, path)
        try:
            region, shape = _reach(self.key, before, data.shape)
        except (IndexError, TypeError, ValueError) as error:
            raise naming(f"{path}: {name}", error) from None
        after = replace(before, shape=shape)
        described = MemorySource(after, np.empty(0))  # Only its schema is looked at.
        # The other settings are for a new variable; Heat passes over them if it is there.
        update = Settings(path, region=region, options=settings.options)
        changed, jobs = plan_region(contents, update, Catalog({name: described}))
        jobs = {name: _cast(jobs[name], f"{path}: {name}")}
        if not is_new:
            return Plan({}, changed, {}, settings.options, existing), jobs
        # The variable is made with the lengths that the file's dimensions have, and grows later.
        sizes = [known[d][0] if d in known else n for d, n in zip(after.dims, shape, strict=True)]
        blank = replace(item, schema=replace(after, shape=tuple(sizes)))
        plan, _ = make_plan(replace(contents, items={name: blank}), settings, format, existing)
        schema = plan.created[name]
        in_part = lengths(changed[name].target) != shape
        # HDF5 gives the fill value for unwritten chunks, but not for unwritten contiguous bytes.
        if (after.unlimited or in_part) and not (existing and is_classic(path)):
            schema = _chunked(schema, shape)
        changed = changed if in_part or schema.shape != shape else {}
        return replace(plan, created={name: schema}, changed=changed), jobs

    def _new_variable(self, data: Schema, known: dict[str, tuple[int, bool]], path: str) -> Schema:
        dims = _checked_dims(self.dims, data.ndim, path)
        found = [
            known.setdefault(dim, (n, False)) if not self.unlimited else known.get(dim, (0, True))
            for dim, n in zip(dims, data.shape, strict=True)
        ]
        return Schema(
            tuple(n for n, _ in found),
            np.dtype(np.uint8) if data.dtype.kind == "b" else data.dtype,
            dims,
            unlimited=frozenset(dim for dim, (_, grows) in zip(dims, found, strict=True) if grows),
        )


def _checked_dims(dims: Sequence[str], ndim: int, path: str) -> tuple[str, ...]:
    if len(dims) != ndim or not all(isinstance(dim, str) for dim in dims):
        raise ValueError(f"{path}: dimension_names={dims!r} must name each of the {ndim} axes")
    return tuple(dims)


def _dimensions(path: str, name: str) -> dict[str, tuple[int, bool]]:
    """The length of each dimension that `name` could use, and whether it is unlimited.

    A catalog lacks those that no variable uses yet.
    """
    import netCDF4

    with netCDF4.Dataset(path) as root:
        group: Any = root
        found = dict(root.dimensions)
        for part in filter(None, group_of(name).split("/")):
            if (group := group.groups.get(part)) is None:
                break
            found |= group.dimensions
        return {key: (len(dim), dim.isunlimited()) for key, dim in found.items()}


def _reach(key: Any, variable: Schema, data: Shape) -> tuple[tuple[Any, ...], Shape]:
    """The key with one item an axis, and the shape that the variable needs for it."""
    # As in netCDF4, a list of integers picks cells of the first axis, and any other is a tuple.
    is_mixed = isinstance(key, list) and not all(np.isscalar(item) for item in key)
    items = tuple(key) if isinstance(key, tuple) or is_mixed else (key,)
    if not variable.ndim and isinstance(key, slice):
        items = ()
    axes = _expand_ellipsis(items, variable.ndim)
    for axis, item in enumerate(axes):
        # Data without this axis must not be broadcast along it, but line up with the others.
        if len(data) < sum(map(_keeps_axis, axes)) and _is_one_cell(item):
            axes[axis] = item.start or 0
    kept = [axis for axis, item in enumerate(axes) if _keeps_axis(item) or len(data) == len(axes)]
    counts = dict(zip(kept[::-1], data[::-1], strict=False))
    shape = list(variable.shape)
    for axis, dim in enumerate(variable.dims):
        if dim in variable.unlimited:
            axes[axis], end = _on_unlimited(axes[axis], shape[axis], counts.get(axis))
            shape[axis] = max(shape[axis], end)
    return tuple(axes), tuple(shape)


def _keeps_axis(item: Any) -> bool:
    return isinstance(item, slice) or np.ndim(item) > 0


def _is_one_cell(item: Any) -> bool:
    if not isinstance(item, slice):
        return False
    start = item.start or 0
    return item.step in (None, 1) and start >= 0 and item.stop == start + 1


def _on_unlimited(item: Any, length: int, count: int | None) -> tuple[Any, int]:
    """An index that may lie beyond the end, and where it ends. Negatives count from `length`."""
    if not isinstance(item, slice):
        cells = np.asarray(item)
        if cells.dtype.kind not in "iu" or not cells.size:
            return item, cells.size
        if cells.min() < -length:
            raise IndexError(f"index {cells.min()} is out of range for a length of {length}")
        return np.where(cells < 0, cells + length, cells), int(cells.max()) + 1
    step = operator.index(1 if item.step is None else item.step)
    if step < 0:
        return item, (length or count or 0) if item.start is None else item.start + 1
    start, stop = (
        n if n is None or n >= 0 else max(n + length, 0) for n in (item.start, item.stop)
    )
    start = start or 0
    if stop is None:
        stop = max(length, start + 1) if count is None else start + count * step
    run = range(start, stop, step)
    return slice(start, stop, step), run[-1] + 1 if run else 0


def _chunked(schema: Schema, shape: Shape) -> Schema:
    """Heat makes all axes unlimited or none, so only those of one cell are taken for steps."""
    if schema.chunks or not shape:
        return schema
    steps = [dim in schema.unlimited and n <= 1 for dim, n in zip(schema.dims, shape, strict=True)]
    return replace(schema, chunks=default_chunks(shape, schema.dtype.itemsize, steps, _CHUNK_BYTES))


def _cast(job: Job, what: str) -> Job:
    old = job.conversion
    if old.packing is not None and old.packing.is_scaled:
        return job
    casts = ((HeatCast(what), old.dtype if old.packing is None else old.packing.signed),)
    return replace(job, conversion=Conversion(old.dtype, casts, old.packing, old.rounding))
