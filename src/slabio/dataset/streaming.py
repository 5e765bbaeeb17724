"""A variable as a sequence of blocks along one dimension, within a memory budget.

Four arrays of a block's size live at once in a usual loop: the block, the next one that is being
read, and the caller's result and one temporary. So a block takes a quarter of the budget.
"""

from __future__ import annotations

import itertools
import math
import threading
from bisect import bisect_right
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from typing import Any

from slabio import activity
from slabio.array import DistArray
from slabio.cf.missing import masked
from slabio.engine.collective.reading import SlabRead
from slabio.engine.native import h5py_internals
from slabio.engine.sizes import parse_size
from slabio.geometry.grid import Edges, even_edges
from slabio.geometry.index import whole
from slabio.geometry.partition import parse_split
from slabio.geometry.selection import find_axis
from slabio.labels import Labels
from slabio.parallel.comm import Comm, Team, team_of
from slabio.parallel.scratch import Scratch
from slabio.schema import Coordinate
from slabio.structs import dataclass, replace
from slabio.views.labelled import Labelled

_BLOCKS_IN_BUDGET = 4


@dataclass(frozen=True, eq=False)
class StreamPlan:
    """How a variable is cut into blocks. Rank 0 makes it for all."""

    variable: Labelled
    """With only those coordinates that run along `axis`. They are read block by block."""
    coords: Mapping[str, Coordinate | None]
    """All coordinates in their order, with the values of those that every block shares."""
    axis: int
    edges: list[int]
    split: tuple[int, ...]
    reads_ahead: bool
    """False if the budget cannot hold two of the smallest blocks."""


def plan_stream(
    team: Team, variable: Labelled, along: int | str, memory: int | str, split: Any
) -> StreamPlan:
    """Validate the arguments of `Variable.stream`, and look up what all blocks need."""
    schema, budget = variable.source.schema, parse_size(memory)
    axis = find_axis(along, schema.dims, "along")
    others = [other for other in range(schema.ndim) if other != axis]
    axes = parse_split([*others, axis][0] if split is ... else split, schema.dims)
    moving = {
        name: coord.located(whole(coord.schema.shape))
        for name, coord in variable.coords.items()
        if schema.dims[axis] in coord.schema.dims
    }
    fixed = {name: coord for name, coord in variable.coords.items() if name not in moving}
    coords = dict.fromkeys(variable.coords) | replace(variable, coords=fixed).read_coords()

    # A rank's share of one step, and the steps that the ranks hold side by side.
    length, slabs = max(schema.shape[axis], 1), team.balanced(schema.shape, axes).grid
    step_bytes = math.prod(slabs.largest_block[other] for other in others) * schema.dtype.itemsize
    abreast = slabs.counts[axis]
    label_bytes = sum(coord.schema.nbytes // length for coord in moving.values())
    rounds = budget // max(step_bytes + abreast * label_bytes, 1)
    most = max(rounds // _BLOCKS_IN_BUDGET, 1) * abreast
    edges = block_edges(variable.source.grain().edges[axis], schema.shape[axis], most)
    located = replace(variable, source=variable.located(), coords=moving)
    return StreamPlan(located, coords, axis, edges, axes, rounds >= 2)


def block_edges(chunks: Edges, length: int, most: int) -> list[int]:
    """Cut `length` steps into blocks of at most `most`, at edges of the chunks where they fit.

    A chunk that is longer is cut into equal parts, and decoded once for each.

    >>> block_edges(range(0, 12, 3), 8, 7), block_edges(range(0, 20, 10), 10, 4)
    ([0, 6, 8], [0, 4, 7, 10])
    """
    edges = [0]
    while (start := edges[-1]) + most < length:
        after = bisect_right(chunks, start + most)
        if chunks[after - 1] > start:
            edges.append(int(chunks[after - 1]))
        else:
            size = min(int(chunks[after]), length) - start
            edges += [start + int(edge) for edge in even_edges(size, -(-size // most))[1:]]
    return edges if edges[-1] == length else [*edges, length]


class _Block:
    """One block on its way from the file to the caller. A thread may read it ahead."""

    def __init__(self, team: Team, plan: StreamPlan, start: int, stop: int) -> None:
        part = plan.variable.select((*[slice(None)] * plan.axis, slice(start, stop)))
        self._plan, self._part = plan, replace(part, dropped=plan.variable.dropped)
        self._partition = team.balanced(part.source.schema.shape, plan.split)
        self._slab = SlabRead(team, part.source, self._partition, ahead=True)
        self._thread: threading.Thread | None = None
        self._labels: Labels | None = None

    def read_ahead(self) -> None:
        # A thread that needs h5py's lock would wait forever for a caller that holds it.
        if not h5py_internals.holds_lock():
            with suppress(RuntimeError):  # No more threads are to be had.
                (thread := activity.thread(self._read_on_thread)).start()
                self._thread = thread

    def wait(self) -> None:
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()

    def read(self) -> Labels:
        """Do all that needs no other rank, unless the thread has."""
        self.wait()
        return self._labels or self._read()

    def _read_on_thread(self) -> None:
        with suppress(Exception):  # The caller's own read then meets the same error.
            self._labels = self._read()

    def _read(self) -> Labels:
        self._slab.read()
        own, known = self._part.read_coords(), self._plan.coords
        coords = {name: c for name in known if (c := known[name] or own.get(name)) is not None}
        return Labels.of(self._part.name, self._part.source.schema, coords)

    def finish(self, labels: Labels, comm: Comm, scratch: Scratch) -> DistArray:
        local = masked(self._slab.finish(scratch), self._part.source.schema)
        return DistArray(local, self._partition, labels, comm)


def blocks(
    comm: Comm, plan: StreamPlan, ledger: activity.Ledger, check_open: Callable[[], None]
) -> Generator[DistArray, None, None]:
    """Yield the blocks. Each ``next`` is collective; closing the generator is not."""
    team, scratch, queue = team_of(comm), Scratch(), list[_Block]()
    coming = (_Block(team, plan, *bounds) for bounds in itertools.pairwise(plan.edges))

    def read() -> Labels:
        check_open()
        if not queue:
            queue.append(next(coming))
        return queue[0].read()

    def advance() -> DistArray:
        with ledger.during("Variable.stream"), team.together():
            labels = team.agree(read)
            array = queue.pop().finish(labels, comm, scratch)
            if plan.reads_ahead and (block := next(coming, None)):
                queue.append(block)
                block.read_ahead()
            return array

    try:
        for _ in plan.edges[1:]:
            yield advance()
    finally:
        for block in queue:
            block.wait()
        ledger.report("Variable.stream")
