"""The signature of a step, which tells whether later steps can be written by the same plan.

A step with other variables, shapes or types than the first is refused. One that is like the step
which the current plan was made for reuses that plan. Any other step needs a new plan, and so meets
all the checks of ``save``.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from slabio.array import DistArray
from slabio.cf.references import bounds_of
from slabio.cf.times import is_time_coordinate, time_order_warning
from slabio.engine.collective.schedule import ROUND_BYTES, Slabs
from slabio.engine.collective.stepper import Steps
from slabio.engine.source import MemorySource
from slabio.geometry.index import Array, Shape
from slabio.join.inputs import index_coordinate
from slabio.loading.digest import digest
from slabio.saving import ragged
from slabio.saving.encode import Conversion, conversion_into
from slabio.saving.inputs import Item, Payload, coordinate_item, name_in, without_values
from slabio.saving.jobs import Job, converted_bytes
from slabio.saving.session import Session
from slabio.saving.update import ROUNDING, guarding_marker
from slabio.schema import Attrs, Coordinate, leaf_of, own_copy
from slabio.structs import replace
from slabio.views.closeness import same_attrs


class _Times(NamedTuple):
    """Of a time coordinate in the file."""

    least: Any
    greatest: Any
    last: Any


class Fitted(NamedTuple):
    """Steps that fit the current plan, ready for its `Stepper`."""

    steps: Steps
    fingerprint: int
    """Of what all ranks must have alike."""
    times: dict[str, _Times]
    """As they will be with these steps."""
    warnings: list[str]
    borrowed: set[str]
    """The blocks that may lie in the caller's arrays."""

    def detached(self) -> Fitted:
        blocks = self.steps.blocks
        copies = {name: blocks[name].copy() for name in self.borrowed}
        return self._replace(steps=self.steps._replace(blocks={**blocks, **copies}), borrowed=set())


class _Growing(NamedTuple):
    """A variable that gets steps, with the last item that it got and the conversion for that."""

    job: Job
    like: Item
    layout: tuple[Any, ...]
    conversion: Conversion
    is_direct: bool
    """Whether the conversion changes nothing."""
    with_step_axis: tuple[Any, ...]
    """That of the job, worked out once."""


class _Entry(NamedTuple):
    """One entry of the caller's last dict."""

    name: str
    traits: tuple[Any, ...]
    attrs: Attrs


class Signature:
    """What steps must have in common with `payload`, which `session` has just begun with.

    It keeps no reference to the values of the caller's variables. `first` is an earlier signature
    of the same writer. With `copies`, the steps will be copied anyway, so any number of them may
    be converted at a time. `room` is the most steps that may follow in this file, and
    `follows` tells that earlier files have times too.
    """

    def __init__(
        self,
        payload: Payload,
        session: Session,
        dim: str,
        first: Signature | None = None,
        copies: bool = False,
        room: int = sys.maxsize,
        follows: bool = False,
    ) -> None:
        self._settings, self._is_shared = session.settings, session.team.size > 1
        self._dim, items = dim, payload.items
        self._samples = ragged.samples_in(items, self._dim)
        likes = {name: without_values(item) for name, item in items.items()}
        self._first: dict[str, Item] = first._first if first else _data_of(likes)
        self._follows = follows
        self._entries: dict[str, _Entry] = {}
        self._labels: dict[str, Item] = {}
        self._made_by_at: list[str] = []
        self._entry_count = self._room = self._most = 0
        if (stepper := session.stepper) is None:
            return
        jobs = {name: job for name, job in session.jobs.items() if job.stored is not None}
        self._names, self._groups = set(items), own_copy(payload.groups)
        self._growing = {
            name: self._expecting(job, items[job.item], job.conversion)
            for name, job in jobs.items()
        }
        self._static = {
            name: (likes[name], _digest_of(items[name]))
            for name in self._names - {job.item for job in jobs.values()}
        }
        # Cell bounds count in the units of their time, so those cannot change for it alone.
        self._has_bounds = any(bounds_of(name, item.schema) for name, item in items.items())
        rooms = {
            track: track.sink.grid.shape[track.axis] - track.length for track in stepper.tracks
        }
        self._ragged = [t for t in rooms if self._dim_of(items[jobs[t.name].item]) != self._dim]
        self._room = min(room, *(n for track, n in rooms.items() if track not in self._ragged))
        self._ragged_room = min((rooms[track] for track in self._ragged), default=0)
        self._varies = any(job.varies for job in jobs.values())
        count = max(_count_of(items[job.item], self._dim) for job in jobs.values())
        ranks = session.team.size
        converted = sum(converted_bytes(items[job.item], job, ranks) for job in jobs.values())
        affordable = math.inf if copies or not converted else ROUND_BYTES * count // converted
        self._most = int(min(stepper.most_at_once, max(count, affordable)))
        self._times: dict[str, _Times] = {}
        for name in _time_coordinates(jobs, self._dim):
            job = jobs[name]
            if isinstance(data := items[job.item].data, MemorySource):
                self._times[name] = _with(job.times or (), job.conversion(data.values).ravel())
        if self._settings.duplicates is not None and not self._times:
            self._room = 0  # Only a plan compares other labels than times with the file's.

    def count(self, payload: Payload) -> int:
        """Return the number of steps. Refuse other variables, shapes or types than the first's."""
        items, path = _data_of(payload.items), self._settings.path
        if items.keys() != self._first.keys():
            raise ValueError(
                f"{path}: the first step had the variables {sorted(self._first)}, but this one has "
                f"{sorted(items)}"
            )
        for name, first in self._first.items():
            item, dtype = items[name], first.schema.dtype
            if self._step_shape(item) != (shape := self._step_shape(first)):
                raise ValueError(
                    f"{path}: {name}: a step has shape {shape}, so data of shape "
                    f"{item.schema.shape} does not fit"
                )
            # Python's numbers, text and dates have no fixed type; they must only fit the file's.
            is_free = first.is_literal or item.is_literal or dtype.kind in "OSUTMm"
            if item.schema.dtype != dtype and not is_free:
                raise TypeError(
                    f"{path}: {name} had the type {dtype} in the first step, but has "
                    f"{item.schema.dtype}"
                )
        return count_steps(payload, self._dim, path)

    def fit(self, payload: Payload, count: int) -> Fitted | None:
        """Return `count` steps in their stored types, or None if they need a new plan.

        Values that cannot be stored raise here, before any of them is written.
        """
        self._entries, groups = {}, payload.groups
        if not self._room or payload.items.keys() != self._names:
            return None
        if groups.keys() != self._groups.keys() or not all(
            same_attrs(attrs, self._groups[name]) for name, attrs in groups.items()
        ):
            return None
        return self._fit(payload.items, {}, count)

    def remember(self, data: Any, group: str, payload: Payload, count: int, has_at: bool) -> None:
        """After `fit`: note the dict that `payload` came from, so that `fit_dict` knows its like.

        A solver passes a dict of arrays with the same names and labels at every step, and making
        items of them would cost more than the rest of a small step.
        """
        if type(data) is not dict or self._varies:
            return
        entries, labels = {}, dict(payload.items)
        for key, value in data.items():
            item = labels.pop(name := name_in(group, key), None)
            if (traits := _traits_of(value)) is None or item is None or item.is_label:
                return
            entries[key] = _Entry(name, traits, own_copy(_attrs_of(value)))
        self._entries, self._labels, self._entry_count = entries, labels, count
        self._made_by_at = [name for name in labels if has_at and leaf_of(name) == self._dim]

    def fit_dict(self, data: Any, at: Coordinate | None) -> Fitted | None:
        """`fit` for a dict that differs from the remembered one only in its values; else None."""
        if not self._entries or type(data) is not dict or data.keys() != self._entries.keys():
            return None
        if (at is not None) != bool(self._made_by_at):
            return None
        values, labels = {}, self._labels
        for key, value in data.items():
            name, traits, attrs = self._entries[key]
            if _traits_of(value) != traits or not same_attrs(_attrs_of(value), attrs):
                return None
            values[name] = value._local if type(value) is DistArray else np.asarray(value)
        if at is not None:
            labels = labels | dict.fromkeys(self._made_by_at, coordinate_item(at))
        return self._fit(labels, values, self._entry_count)

    def advance(self, fitted: Fitted) -> None:
        """Note that all ranks have accepted these steps."""
        self._room, self._times = self._room - fitted.steps.length, fitted.times
        if self._ragged:
            self._ragged_room -= max(map(fitted.steps.added_to, self._ragged))

    def _fit(
        self, items: Mapping[str, Item], values: Mapping[str, Array], count: int
    ) -> Fitted | None:
        """`values` stand for the items that are known to be like the last."""
        if not 0 < count <= min(self._room, self._most):
            return None
        for name, (like, found) in self._static.items():
            item = items[name]
            is_alike = item.schema.dims == like.schema.dims and item.converts_like(like)
            if found is None or not is_alike or _digest_of(item) != found:
                return None
        blocks, partitions, borrowed, fingerprint = {}, {}, set(), count
        for name, growing in self._growing.items():
            job = growing.job
            if (given := values.get(job.item)) is None:
                item = items[job.item]
                if self._layout(item, job) != growing.layout:
                    return None
                if self._dim_of(item) == self._dim and _count_of(item, self._dim) != count:
                    return None
                if job.varies and isinstance(slabs := job.data_of(item), Slabs):
                    partitions[name] = slabs.partition
                    fingerprint = hash((fingerprint, slabs.partition.key[:3]))
                if not item.converts_like(growing.like):
                    if (anew := self._converting(name, item, job)) is None:
                        return None
                    growing = self._growing[name] = anew
                given = item.local
                assert given is not None
            if growing.with_step_axis:
                given = given[growing.with_step_axis]
            is_direct = growing.is_direct and type(given) is np.ndarray
            block = blocks[name] = given if is_direct else growing.conversion(given)
            if block is given or np.may_share_memory(block, given):
                borrowed.add(name)
            if self._is_shared and growing.layout[0] is MemorySource:
                fingerprint = hash((fingerprint, digest(block)))
        steps = Steps(blocks, count, partitions)
        if any(steps.added_to(track) > self._ragged_room for track in self._ragged):
            return None
        return self._in_time(Fitted(steps, fingerprint % 2**62, {}, [], borrowed))

    def _in_time(self, fitted: Fitted) -> Fitted | None:
        """Add the times to `fitted`. None if one may be a repeat, which only a plan can tell."""
        for name, (least, greatest, last) in self._times.items():
            new = fitted.steps.blocks[name]
            slack = ROUNDING * max(abs(least), abs(greatest)) if new.dtype.kind == "f" else 0
            if len(new) == 1 and new[0] > greatest + slack:
                fitted.times[name] = _Times(least, new[0], new[0])
                continue
            is_within = (self._follows | (new >= least - slack)) & (new <= greatest + slack)
            if is_within.any() or len(np.unique(new)) < len(new):
                return None
            fitted.times[name] = _with((least, greatest), new)
            if warning := time_order_warning(last, new, f"{self._settings.path}: {name}"):
                fitted.warnings.append(warning)
        return fitted

    def _dim_of(self, item: Item) -> str:
        return ragged.dim_of(item, self._dim, self._samples)

    def _step_shape(self, item: Item) -> Shape:
        dims, shape, dim = item.schema.dims, item.schema.shape, self._dim_of(item)
        axis = dims.index(dim) if dim in dims else len(dims)
        return shape[:axis] + shape[axis + 1 :]

    def _layout(self, item: Item, job: Job) -> tuple[Any, ...]:
        """Which rank holds which cells of an item, its dimensions, and the shape of a step."""
        data = item.data
        holders = (
            data.partition.key[1:] if isinstance(data, Slabs) and not job.varies else type(data)
        )
        kind = item.is_label, item.is_static, item.dropped
        return holders, item.schema.dims, self._step_shape(item), kind

    def _expecting(self, job: Job, item: Item, conversion: Conversion) -> _Growing:
        assert job.stored is not None
        conversion = guarding_marker(
            conversion, item, job.stored, self._settings.of(job.item, item)
        )
        is_direct = conversion.leaves_alone(item.schema.dtype)
        like, layout = without_values(item), self._layout(item, job)
        return _Growing(job, like, layout, conversion, is_direct, job.with_step_axis)

    def _converting(self, name: str, item: Item, job: Job) -> _Growing | None:
        """For numbers of another type or in other units than the last; None for other values."""
        assert job.stored is not None
        if self._has_bounds or not {item.schema.dtype.kind, job.stored.dtype.kind} <= set("iuf"):
            return None
        exact = replace(item, is_exact=item.is_label or is_time_coordinate(name, job.stored))
        settings, what = self._settings.of(job.item, exact), f"{self._settings.path}: {name}"
        return self._expecting(job, item, conversion_into(exact, job.stored, settings, what))


def count_steps(payload: Payload, dim: str, path: str) -> int:
    """Return the number of steps in `payload`, which must be the same in all variables."""
    samples = ragged.samples_in(payload.items, dim)
    ragged.check_counts(payload.items, dim, path)
    counts = {
        name: _count_of(item, dim)
        for name, item in _data_of(payload.items).items()
        if samples.isdisjoint(item.schema.dims)
    }
    if len(set(counts.values())) > 1:
        raise ValueError(
            f"{path}: the variables must bring the same number of steps along {dim!r}, not {counts}"
        )
    return max(counts.values(), default=0)


def _count_of(item: Item, dim: str) -> int:
    dims = item.schema.dims
    return item.schema.shape[dims.index(dim)] if dim in dims else 1


def _data_of(items: Mapping[str, Item]) -> dict[str, Item]:
    """The items that are neither coordinates nor static."""
    return {name: item for name, item in items.items() if not (item.is_label or item.is_static)}


def _time_coordinates(jobs: Mapping[str, Job], dim: str) -> list[str]:
    stored = {name: job.stored for name, job in jobs.items() if job.stored is not None}
    index = index_coordinate({n: MemorySource(s, np.empty(0)) for n, s in stored.items()}, dim)
    return [
        name
        for name, schema in stored.items()
        if name == index or leaf_of(name) == dim or jobs[name].times
        if schema.ndim == 1 and is_time_coordinate(name, schema)
    ]


def _with(bounds: tuple[Any, ...], new: Array) -> _Times:
    """The times of a file once `new` follow those between `bounds`."""
    both = np.append(np.array(bounds, new.dtype), new)
    return _Times(np.fmin.reduce(both), np.fmax.reduce(both), new[-1])


def _digest_of(item: Item) -> int | None:
    """Of the values that this rank holds, or None if they are not in memory."""
    return None if item.local is None else digest(item.local)


def _traits_of(value: Any) -> tuple[Any, ...] | None:
    """All that decides a value's item, but for its attributes. None unless that is quickly told."""
    if type(value) is DistArray:
        labels, local = value._labels, value._local
        # The item of dates is a copy, which would miss a change that the caller makes in place.
        if local.dtype.kind in "biufc" and type(local) is np.ndarray:
            coords = (*labels.coords.items(),) if labels.coords else ()  # They compare by identity.
            if not (coords and any(coord.values.dtype.kind in "Mm" for _, coord in coords)):
                named = labels.name, labels.dims, labels.implied_fill
                ranged = labels.is_range_given, value._is_as_read()
                split = (*labels.split_coords.items(),) if labels.split_coords else ()
                return value._partition, value._comm, local.dtype, named, ranged, coords, split
    elif type(value) in (int, float, np.ndarray) or isinstance(value, np.number):
        array = np.asarray(value)
        if array.dtype.kind in "biufc" and array.dtype.isnative:
            return type(value), array.dtype, array.shape
    return None


def _attrs_of(value: Any) -> Attrs:
    return value._labels.attrs if type(value) is DistArray else {}
