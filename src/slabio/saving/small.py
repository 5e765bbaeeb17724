"""Writing many small variables together.

Cutting a variable into units, finding their owners and agreeing on each round costs far more than
writing a few kilobytes. So rank 0 writes, in one collective step, the small variables that it holds
whole and that are one extent of the file.
"""

from __future__ import annotations

from collections.abc import Mapping

from slabio.engine.sink import Sink
from slabio.engine.source import MemorySource
from slabio.engine.storage.output import Outputs
from slabio.engine.strided.sink import RawSink
from slabio.geometry.index import Array, is_whole
from slabio.parallel.comm import Steps
from slabio.saving.items import Item
from slabio.saving.jobs import Job

_SMALL = 2**18
"""The most bytes of a variable that is written this way."""


def write_small(
    steps: Steps, items: Mapping[str, Item], jobs: Mapping[str, tuple[Job, Sink]], files: Outputs
) -> dict[str, int]:
    """Write the small variables among `jobs`, and return the bytes of each. Collective.

    The other jobs are left to the caller.
    """
    small: dict[str, tuple[Job, RawSink, Array]] = {}
    for name, (job, sink) in jobs.items():
        if isinstance(sink, RawSink):
            data = job.data_of(items[job.item])
            if isinstance(data, MemorySource) and _is_small_and_whole(data.values, job, sink):
                small[name] = job, sink, data.values
    if len(small) < 2:
        return {}

    def write() -> None:
        for job, sink, values in small.values():
            sink.write_whole(job.conversion(values), files)

    steps.from_root(write)
    return {name: v.size * job.conversion.dtype.itemsize for name, (job, _, v) in small.items()}


def _is_small_and_whole(values: Array, job: Job, sink: RawSink) -> bool:
    """Tell whether `values` are small, and are all cells of the variable in their stored order."""
    shape = sink.layout.grid.shape
    return (
        0 < values.nbytes <= _SMALL
        and values.shape == shape
        and all(map(is_whole, job.placement.target + job.placement.order, shape + shape))
        and sink.is_one_extent
    )
