"""What the ranks are told to do with each variable, and which appends they can repeat by steps."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from slabio.engine.collective.schedule import Placement, Slabs
from slabio.engine.source import MemorySource, Source
from slabio.file_formats.base import Plan
from slabio.geometry.index import Array, lengths
from slabio.saving.encode import Conversion
from slabio.saving.inputs import Item, Payload
from slabio.saving.ragged import samples_in
from slabio.schema import Schema
from slabio.structs import dataclass, replace

_MANY_STEPS = 1024


@dataclass(frozen=True, eq=False)
class Job:
    item: str
    """The variable's name in the save, which may differ from that in the file."""
    new_axes: tuple[int, ...]
    """Axes of length one to insert in the data, in this order, so that it matches the variable."""
    placement: Placement
    conversion: Conversion
    warnings: tuple[str, ...] = ()
    """What every rank is to warn of before it writes."""
    width: int | None = None
    """For text that is stored as characters: their number, which is the length of a last axis."""
    axis: int | None = None
    """In an append, the axis along which the variable grows."""
    times: tuple[Any, Any] | None = None
    """For the time coordinate of an append: the least and the greatest time that the file has."""
    stored: Schema | None = None
    """The variable in the file, if it is written step by step."""
    varies: bool = False
    """If so, whether each write may split its cells differently, or bring another number."""

    @property
    def with_step_axis(self) -> tuple[Any, ...]:
        """The subscript that gives one step's values the axis of the steps; empty if needless."""
        return (*(slice(None),) * self.new_axes[0], None, ...) if self.new_axes else ()

    def data_of(self, item: Item) -> Slabs | Source:
        """The item's values, with the axes of the stored variable."""
        if self.width is not None:
            item = item.as_characters("", self.width)
        for axis in self.new_axes:
            item = item.with_axis(axis, f"_{axis}")
        return item.data


class Budget(NamedTuple):
    """Limits in bytes a rank, beyond which an append is written variable by variable."""

    data: float
    converted: float
    """For values that change on their way, all of which are converted before any is written."""


def with_stepping(
    plan: Plan, jobs: dict[str, Job], payload: Payload, dim: str, budget: Budget, ranks: int
) -> tuple[Plan, dict[str, Job]]:
    """The plan and jobs of an append, made ready for further steps if all variables allow it."""
    growing = {name: job for name, job in jobs.items() if job.axis is not None}
    known = {n: s.schema for n, s in plan.existing.variables.items()} if plan.existing else {}
    stored, samples = {**known, **plan.created}, samples_in(payload.items, dim)
    data = converted = 0
    counts, stepping, ragged, is_cut = set(), {}, set(), False
    for name, job in growing.items():
        assert job.axis is not None
        item, stepping[name] = payload.items[job.item], job.axis
        if not (_is_in_memory(item, job) and _only_adds(item, job, plan, name)):
            return plan, jobs
        if samples.isdisjoint(item.schema.dims):
            counts.add(lengths(job.placement.target)[job.axis])
            slabs = job.data_of(item)
            is_cut |= isinstance(slabs, Slabs) and job.axis in slabs.partition.axes
        else:
            ragged.add(name)
        data += item.schema.nbytes // ranks
        converted += converted_bytes(item, job, ranks)
    # A writer that is given many small steps at a time will not get the same number again.
    is_cut |= budget.data == math.inf and max(counts, default=0) >= _MANY_STEPS
    if len(counts) != 1 or data > budget.data or converted > budget.converted:
        return plan, jobs
    return replace(plan, stepping=stepping), jobs | {
        name: replace(job, stored=stored[name], varies=is_cut or name in ragged)
        for name, job in growing.items()
    }


def converted_bytes(item: Item, job: Job, ranks: int) -> int:
    """The memory that a rank needs for the item's converted values."""
    if job.conversion.leaves_alone(item.schema.dtype):
        return 0
    return item.schema.nbytes // (ranks if isinstance(item.data, Slabs) else 1)


def next_steps(item: Item, job: Job) -> Array:
    """This rank's values of an item that lies in memory, with the axes of the stored variable."""
    values = item.local
    assert values is not None
    return values[job.with_step_axis] if job.new_axes else values


def _only_adds(item: Item, job: Job, plan: Plan, name: str) -> bool:
    """Whether all steps of the item go behind the file's last, as they do without duplicates."""
    assert job.axis is not None
    length = 0
    if plan.existing is not None and name in plan.changed:
        length = (plan.created.get(name) or plan.existing.variables[name].schema).shape[job.axis]
    count = 1 if job.new_axes else item.schema.shape[job.axis]
    target = job.placement.target[job.axis]
    return isinstance(target, range) and target == range(length, length + count)


def _is_in_memory(item: Item, job: Job) -> bool:
    if job.width is not None or 0 in item.schema.shape:
        return False
    data = job.data_of(item)
    if not isinstance(data, Slabs):
        return isinstance(data, MemorySource)
    return not (data.local.dtype.hasobject or job.conversion.dtype.hasobject)
