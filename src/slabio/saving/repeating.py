"""Comparing a writer's later steps with its earlier ones.

A step with other variables, shapes or types than the first is refused. One that is like the step
which the current plan was made for reuses that plan. Any other step needs a new plan, and so meets
all the checks of ``save``.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from slabio.engine.collective.routing import ROUND_BYTES, Slabs
from slabio.engine.source import MemorySource
from slabio.file_formats.conventions import bounds_of
from slabio.geometry.index import Array, Shape
from slabio.loading.digest import digest
from slabio.saving.conversion import Conversion
from slabio.saving.items import Contents, Item, without_values
from slabio.saving.jobs import Job
from slabio.saving.session import Session
from slabio.saving.stepwise import converted_bytes, next_steps
from slabio.saving.updates import conversion_into
from slabio.schema import leaf_of, own_copy
from slabio.views.joined import same_attrs
from slabio.views.time_order import is_time, time_order_warning


def count_of(item: Item, dim: str) -> int:
    """The number of steps in an item that is not static."""
    dims = item.schema.dims
    return item.schema.shape[dims.index(dim)] if dim in dims else 1


class Form:
    """The variables of a writer's first step, with the shape and type of one step of each."""

    def __init__(self, contents: Contents, dim: str, path: str) -> None:
        self._dim, self._path = dim, path
        self._first = {
            name: (self._step_shape(item), item.schema.dtype, item.is_literal)
            for name, item in _growing(contents).items()
        }

    def check(self, contents: Contents) -> int:
        """Refuse steps of another form. Return their number."""
        items = _growing(contents)
        if items.keys() != self._first.keys():
            raise ValueError(
                f"{self._path}: the first step had the variables {sorted(self._first)}, but this "
                f"one has {sorted(items)}"
            )
        for name, (shape, dtype, is_literal) in self._first.items():
            item, what = items[name], f"{self._path}: {name}"
            if self._step_shape(item) != shape:
                raise ValueError(
                    f"{what}: a step has shape {shape}, so data of shape {item.schema.shape} does "
                    "not fit"
                )
            # Python's numbers, text and dates have no fixed type; they must only fit the file's.
            is_free = is_literal or item.is_literal or dtype.kind in "OSUTMm"
            if item.schema.dtype != dtype and not is_free:
                raise TypeError(
                    f"{what} had the type {dtype} in the first step, but has {item.schema.dtype}"
                )
        counts = {name: count_of(item, self._dim) for name, item in items.items()}
        if len(set(counts.values())) > 1:
            raise ValueError(
                f"{self._path}: the variables must bring the same number of steps along "
                f"{self._dim!r}, not {counts}"
            )
        return max(counts.values(), default=0)

    def _step_shape(self, item: Item) -> Shape:
        pairs = zip(item.schema.shape, item.schema.dims, strict=True)
        return tuple(n for n, dim in pairs if dim != self._dim)


def _growing(contents: Contents) -> dict[str, Item]:
    return {n: item for n, item in contents.items.items() if not (item.is_label or item.is_static)}


class Steady(NamedTuple):
    """The next steps, ready for the `Stepper` of the current plan."""

    blocks: dict[str, Array]
    length: int
    """The number of these steps."""
    fingerprint: int
    """Of what all ranks must have alike."""
    last_time: Any
    warnings: list[str]


@dataclass
class _Expected:
    """A growing variable, and the item that it last got."""

    job: Job
    like: Item
    """Without values, and with its own copy of the attributes."""
    layout: tuple[Any, ...]
    conversion: Conversion
    is_direct: bool
    """Whether the conversion changes nothing."""


class Pattern:
    """What later steps must have in common with the first of a session, to follow its plan."""

    def __init__(self, contents: Contents, session: Session, *, copies: bool = False) -> None:
        """With `copies`, the steps will be copied anyway, so any number may be converted."""
        stepper, items, ranks = session.stepper, contents.items, session.steps.size
        assert stepper is not None
        self._settings, self._is_shared = session.settings, ranks > 1
        self._dim, self._groups = str(session.settings.append), own_copy(contents.groups)
        jobs = {name: job for name, job in session.jobs.items() if job.stored is not None}
        self._growing = {
            name: self._expected(job, items[job.item], job.conversion) for name, job in jobs.items()
        }
        self._names = set(items)
        self._static = {
            name: (without_values(items[name]), _digest_of(items[name]))
            for name in self._names - {job.item for job in jobs.values()}
        }
        # Cell bounds count in the units of their time, so those cannot change for it alone.
        self._has_bounds = any(bounds_of(name, item.schema) for name, item in items.items())
        self._room = min(t.sink.grid.shape[t.axis] - t.length for t in stepper.tracks)
        count = count_of(items[next(iter(jobs.values())).item], self._dim)
        converted = sum(converted_bytes(items[job.item], job, ranks) for job in jobs.values())
        affordable = math.inf if copies or not converted else ROUND_BYTES * count // converted
        self._most = min(stepper.most_at_once, max(count, affordable))
        self._time, self._last_time = None, None
        for name, job in jobs.items():
            assert job.stored is not None
            item = items[job.item]
            is_index = leaf_of(name) == self._dim and job.stored.ndim == 1
            if is_index and is_time(name, job.stored) and isinstance(item.data, MemorySource):
                self._time, self._last_time = name, job.conversion(next_steps(item, job))[-1]

    def follow(self, contents: Contents, count: int, *, copy: bool = False) -> Steady | None:
        """The steps in their stored types, or None if they need a new plan.

        With `copy`, they never share memory with the caller's arrays.
        Values that cannot be stored raise here, before any of them is written.
        """
        items = contents.items
        if not 0 < count <= min(self._room, self._most) or items.keys() != self._names:
            return None
        if contents.groups.keys() != self._groups.keys() or not all(
            same_attrs(attrs, self._groups[name]) for name, attrs in contents.groups.items()
        ):
            return None
        for name, (like, found) in self._static.items():
            item = items[name]
            is_alike = item.schema.dims == like.schema.dims and _means_the_same(item, like)
            if found is None or not is_alike or _digest_of(item) != found:
                return None
        blocks, fingerprint = {}, count
        for name, expected in self._growing.items():
            item = items[expected.job.item]
            if self._layout(item) != expected.layout or count_of(item, self._dim) != count:
                return None
            if not _means_the_same(item, expected.like):
                if not self._can_convert_anew(item, expected):
                    return None
                expected = self._growing[name] = self._converting(name, item, expected.job)
            given = next_steps(item, expected.job)
            block = given if expected.is_direct else expected.conversion(given)
            is_borrowed = copy and (block is given or np.may_share_memory(block, given))
            blocks[name] = block.copy() if is_borrowed else block
            if self._is_shared and not isinstance(item.data, Slabs):
                fingerprint = hash((fingerprint, digest(block)))
        return Steady(blocks, count, fingerprint % 2**62, *self._check_order(blocks))

    def advance(self, steady: Steady) -> None:
        """Note that all ranks have accepted these steps."""
        self._room, self._last_time = self._room - steady.length, steady.last_time

    def _check_order(self, blocks: Mapping[str, Array]) -> tuple[Any, list[str]]:
        """The last time, and a warning if the times do not rise."""
        if self._time is None:
            return None, []
        times, what = blocks[self._time], f"{self._settings.path}: {self._time}"
        if len(times) == 1 and times[0] > self._last_time:
            return times[0], []
        return times[-1], list(filter(None, [time_order_warning(self._last_time, times, what)]))

    def _layout(self, item: Item) -> tuple[Any, ...]:
        """The dimensions of an item, the shape of a step, and which rank holds which cells."""
        data, dims, shape = item.data, item.schema.dims, item.schema.shape
        if self._dim in dims:
            axis = dims.index(self._dim)
            shape = shape[:axis] + shape[axis + 1 :]
        holders = data.partition.key[1:] if isinstance(data, Slabs) else type(data)
        return dims, shape, holders, item.is_label, item.is_static, item.dropped

    def _expected(self, job: Job, item: Item, conversion: Conversion) -> _Expected:
        is_direct = conversion.leaves_alone(item.schema.dtype)
        return _Expected(job, without_values(item), self._layout(item), conversion, is_direct)

    def _can_convert_anew(self, item: Item, expected: _Expected) -> bool:
        assert expected.job.stored is not None
        kinds = item.schema.dtype.kind, expected.job.stored.dtype.kind
        return not self._has_bounds and all(kind in "iuf" for kind in kinds)

    def _converting(self, name: str, item: Item, job: Job) -> _Expected:
        assert job.stored is not None
        exact = replace(item, is_exact=item.is_label or is_time(name, job.stored))
        settings, what = self._settings.of(job.item, exact), f"{self._settings.path}: {name}"
        return self._expected(job, item, conversion_into(exact, job.stored, settings, what))


def _digest_of(item: Item) -> int | None:
    """Of the values that this rank holds, or None if they are not in memory."""
    data = item.data
    if isinstance(data, Slabs | MemorySource):
        return digest(data.local if isinstance(data, Slabs) else data.values)
    return None


def _means_the_same(item: Item, like: Item) -> bool:
    """Whether the same conversion serves both items."""
    return (
        item.schema.dtype == like.schema.dtype
        and (item.is_literal, item.is_dates) == (like.is_literal, like.is_dates)
        and item.masked == like.masked
        and same_attrs(item.schema.attrs, like.schema.attrs)
    )
