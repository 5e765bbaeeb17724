"""Writing variables of any size and origin, one after the other and in rounds of bounded memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeAlias

from slabio.engine.collective import rechunking, routing
from slabio.engine.collective.writing import Writing
from slabio.engine.sink import Allocator, Sink
from slabio.engine.source import MemorySource, Source
from slabio.engine.storage.output import Output, Outputs
from slabio.geometry.index import is_whole, lengths, whole
from slabio.parallel.comm import Steps
from slabio.saving.items import Item
from slabio.saving.jobs import Job
from slabio.saving.small import write_small

Progress: TypeAlias = Callable[[int, int], object]


def write_all(
    steps: Steps,
    items: Mapping[str, Item],
    jobs: Mapping[str, tuple[Job, Sink]],
    files: Outputs,
    allocator: Allocator | None,
    scratch_file: Callable[[], Output] | None,
    nbytes: int,
    progress: Progress | None,
) -> None:
    """Carry out `jobs`, with about `nbytes` of values in memory at a time on each rank."""
    meter = _Meter(steps, progress, sum(_size(job) for job, _ in jobs.values()))
    if written := write_small(steps, items, jobs, files):
        meter.add(0 if steps.rank else sum(written.values()))
    for name, (job, sink) in jobs.items():
        if name not in written:
            data = _data(steps, items[job.item], job, sink, nbytes, scratch_file)
            itemsize = max(routing.itemsize_of(data), job.conversion.dtype.itemsize)
            writing = Writing(steps, name, sink, files, allocator, job.conversion, itemsize)
            _write(writing, data, job, nbytes, meter)


def _size(job: Job) -> int:
    return math.prod(lengths(job.placement.target)) * job.conversion.dtype.itemsize


def _data(
    steps: Steps,
    item: Item,
    job: Job,
    sink: Sink,
    nbytes: int,
    scratch_file: Callable[[], Output] | None,
) -> routing.Slabs | Source:
    """The item's values, with the variable's axes, in a form that is cheap to read by units."""
    source = job.data_of(item)
    if isinstance(source, routing.Slabs | MemorySource) or not _size(job):
        return source
    cells = whole(source.schema.shape)
    located = steps.from_root(lambda: source.located(cells))
    tiles = steps.agree(
        partial(routing.tiles_for, located, sink, job.placement, nbytes, steps.size)
    )
    in_order = all(
        is_whole(a, n) for a, n in zip(job.placement.order, source.schema.shape, strict=True)
    )
    if in_order and source.schema.nbytes > nbytes and not source.schema.dtype.hasobject:
        waste = steps.agree(lambda: tiles.amplification(located.grain()))
        if scratch_file is not None and waste > rechunking.TOLERATED_AMPLIFICATION:
            return rechunking.restage(steps, located, tiles, nbytes, scratch_file)
    return located


def _write(
    writing: Writing, data: routing.Slabs | Source, job: Job, nbytes: int, meter: _Meter
) -> None:
    widening = max(writing.itemsize // routing.itemsize_of(data), 1)
    for batch in routing.feed(writing.steps, data, writing.sink, job.placement, nbytes // widening):
        writing.write(batch)
        meter.add(sum(block.size for _, block in batch) * job.conversion.dtype.itemsize)
        del batch  # Or its values would live on while the next are read.


class _Meter:
    """Tells the user's callback, on each rank that has one, how far all ranks have got."""

    def __init__(self, steps: Steps, progress: Progress | None, total: int) -> None:
        self._steps, self._progress, self._done, self._total = steps, progress, 0, total
        self._wanted = steps.most(lambda: progress is not None)
        self.add(0)

    def add(self, nbytes: int) -> None:
        if self._wanted:
            self._done += sum(self._steps.from_all(lambda: nbytes))
            self._steps.agree(lambda: self._progress and self._progress(self._done, self._total))
