"""Assigning each stored unit to the one rank that writes it, without communication."""

from __future__ import annotations

from bisect import bisect_left

import numpy as np

from slabio.geometry.grid import Edges, Grid, Overlap, Span, block_at, project
from slabio.geometry.index import Index, Indices, Integers, as_array, is_whole
from slabio.geometry.partition import Partition
from slabio.structs import dataclass

# The fractional part of the golden ratio in 32 bits. Its multiples are evenly distributed.
_GOLDEN = 0x9E3779B9


@dataclass(frozen=True, eq=False)
class Units:
    """Some blocks of a grid, kept as numbers because an `Overlap` each takes much memory."""

    spans: list[list[Span]]
    numbers: Integers
    """The blocks' positions in the C-ordered product of `spans`."""

    def __len__(self) -> int:
        return len(self.numbers)

    def share(self, part: int, parts: int) -> list[Overlap]:
        """Return the units of share number `part`, of `parts` nearly equal shares.

        Each takes a run from every quarter, so that no rank has only cheap units, such as those
        on an edge, in a round in which another has only costly ones.
        """
        numbers = self.numbers
        if parts > 1:
            numbers = np.concatenate(np.array_split(numbers, 4 * parts)[part::parts])
        if not len(numbers):
            return []
        positions = np.unravel_index(numbers, [len(spans) for spans in self.spans])
        columns = zip(self.spans, positions, strict=True)
        return list(zip(*([spans[i] for i in at.tolist()] for spans, at in columns), strict=True))


def spans_between(index: Index, edges: Edges, start: int, stop: int) -> list[Span]:
    """Return the complete spans of `index` in the blocks that ``index[start:stop]`` touches."""
    if start >= stop:
        return []
    first = bisect_left(index, edges[block_at(edges, int(index[start]))])
    last = bisect_left(index, edges[block_at(edges, int(index[stop - 1])) + 1])
    return [
        Span(block, inner, slice(outer.start + first, outer.stop + first), size)
        for block, inner, outer, size in project(index[first:last], edges)
    ]


def owned_units(
    grid: Grid, target: Indices, order: Indices, partition: Partition, rank: int, salt: int = 0
) -> Units:
    """Return the blocks that `rank` writes, when cell ``target[i]`` gets ``data[order[i]]``.

    A block belongs to the rank that holds one of its cells, picked by a hash of the block's
    position. So a block inside a slab stays there, and blocks that straddle slabs are dealt out
    in proportion to the overlap, even when all of them straddle all ranks. Variables that
    are written together differ in `salt`, or the same rank would own the first block of each.
    """
    slab = partition.box(rank)
    spans = []
    for index, source, edges, part in zip(target, order, grid.edges, slab, strict=True):
        in_order = is_whole(source, len(index))
        start, stop = (part.start, part.stop) if in_order else (0, len(index))
        # The slabs may reach further than the cells that are written.
        spans.append(spans_between(index, edges, min(start, len(index)), min(stop, len(index))))

    def along(axis: int, values: list[int]) -> Integers:
        return np.array(values, np.int64).reshape([-1] + [1] * (len(spans) - axis - 1))

    number = np.zeros((), np.int64)
    for axis, count in enumerate(grid.counts):
        number = number * (count | 1) + along(axis, [span.block for span in spans[axis]])
    number += salt
    mine = np.ones(number.shape, bool)
    for turn, axis in enumerate(partition.axes):
        fraction = (number * pow(_GOLDEN, turn + 1, 2**32) + 2**30) & 0xFFFFFFFF
        sizes = along(axis, [span.size for span in spans[axis]])
        picked = along(axis, [span.outer.start for span in spans[axis]]) + (fraction * sizes >> 32)
        source = order[axis]
        if isinstance(source, range):
            picked = source.start + source.step * picked
        else:
            picked = as_array(source)[picked]
        mine &= (slab[axis].start <= picked) & (picked < slab[axis].stop)
    return Units(spans, np.flatnonzero(mine))
