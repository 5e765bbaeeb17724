"""Getting cells from the ranks that hold them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from slabio.engine import kernels
from slabio.geometry.grid import Overlap, inner_of, outer_of
from slabio.geometry.index import (
    Array,
    Box,
    Indices,
    Key,
    Shape,
    as_key,
    lengths,
    sort_for_reading,
    take,
)
from slabio.geometry.partition import Partition
from slabio.parallel.comm import Steps
from slabio.parallel.exchange import Streams, transfer
from slabio.parallel.scratch import Scratch, cut


@dataclass(frozen=True, eq=False)
class Patchwork:
    """A block whose cells still lie in the slab, and in what other ranks have sent.

    The thread that needs the block joins it: then it is copied once, into that core's cache, and
    while other ranks write.
    """

    shape: Shape
    """Of the joined patches, whose cells ascend."""
    dtype: np.dtype[Any]
    order: Indices
    """Where the wanted cells lie among those."""
    patches: list[tuple[Box, Array]] = field(default_factory=list)

    @property
    def size(self) -> int:
        return math.prod(lengths(self.order))

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


def joined(blocks: Sequence[Array | Patchwork], scratch: Scratch) -> list[Array]:
    """The blocks as arrays, which last until `scratch` joins again."""
    loose = [block for block in blocks if isinstance(block, Patchwork)]
    rooms = scratch.arrays("joined", [b.shape for b in loose], loose[0].dtype) if loose else []
    pairs = list(zip(loose, rooms, strict=True))
    kernels.copy_all([(room, *patch, None) for block, room in pairs for patch in block.patches])
    whole = (take(room, [*map(as_key, block.order)]) for block, room in pairs)
    return [next(whole) if isinstance(block, Patchwork) else block for block in blocks]


def fetch(
    steps: Steps,
    partition: Partition,
    local: Array,
    wanted: Callable[[], Sequence[Indices]],
    scratch: Scratch,
) -> list[Array | Patchwork]:
    """Give each rank the cells that it asks for.

    Those inside its own slab come as views, and the others last until `scratch` fetches again.
    """
    blocks: list[Array | Patchwork] = []
    awaited: dict[int, list[tuple[Patchwork, Overlap]]] = defaultdict(list)
    slab = partition.box(steps.rank)

    def ask() -> dict[int, list[tuple[Key, ...]]]:
        for indices in wanted():
            if (keys := _inside(indices, slab)) is not None:
                blocks.append(local[keys])
                continue
            ascending, back = zip(*map(sort_for_reading, indices), strict=True)
            blocks.append(block := Patchwork(lengths(ascending), local.dtype, back))
            for rank, overlap in partition.holders(ascending):
                if rank == steps.rank:
                    block.patches.append((outer_of(overlap), take(local, inner_of(overlap))))
                else:
                    awaited[rank].append((block, overlap))
        return {rank: [inner_of(o) for _, o in parts] for rank, parts in awaited.items()}

    def plan() -> tuple[Streams, Streams]:
        shapes = {r: [tuple(s.size for s in o) for _, o in parts] for r, parts in awaited.items()}
        sizes = [(sum(map(math.prod, of_rank)),) for of_rank in shapes.values()]
        rooms = dict(zip(shapes, scratch.arrays("fetched", sizes, local.dtype), strict=True))
        for rank, parts in awaited.items():
            for (block, overlap), patch in zip(parts, cut(rooms[rank], shapes[rank]), strict=True):
                block.patches.append((outer_of(overlap), patch))
        outgoing = {rank: [take(local, keys) for keys in parts] for rank, parts in asked.items()}
        return outgoing, {rank: [room] for rank, room in rooms.items()}

    asked = steps.route(ask)
    transfer(steps, local.dtype, plan, scratch)
    return blocks


def _inside(indices: Indices, slab: Sequence[slice]) -> tuple[slice, ...] | None:
    keys = []
    for index, part in zip(indices, slab, strict=True):
        if not isinstance(index, range) or index.step != 1:
            return None
        if index.start < part.start or index.stop > part.stop:
            return None
        keys.append(slice(index.start - part.start, index.stop - part.start))
    return tuple(keys)
