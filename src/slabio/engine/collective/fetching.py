"""Fetching the cells of a unit from the ranks whose slabs hold them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from slabio.engine.native import kernels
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
from slabio.parallel.exchange import ROUND_BYTES, Streams, transfer
from slabio.parallel.scratch import Scratch, cut


@dataclass(frozen=True, eq=False)
class Patchwork:
    """A block whose cells are not yet assembled: they lie in the slab and in received messages.

    The thread that writes the block assembles it. So it is copied only once, into that core's
    cache, and while other ranks are writing.
    """

    shape: Shape
    """The shape of the assembled patches, which hold the cells in ascending order."""
    dtype: np.dtype[Any]
    order: Indices
    """The positions of the wanted cells in the assembled patches."""
    patches: list[tuple[Box, Array]] = field(default_factory=list)
    """Each patch's box within `shape`, and its values."""

    @property
    def size(self) -> int:
        return math.prod(lengths(self.order))

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


_Awaited: TypeAlias = dict[int, list[tuple[Patchwork, Overlap]]]
"""For each other rank, the parts of blocks that it is to send."""


def joined(blocks: Sequence[Array | Patchwork], scratch: Scratch) -> list[Array]:
    """Assemble the blocks into arrays, in a buffer that the next call with `scratch` reuses."""
    loose = [block for block in blocks if isinstance(block, Patchwork) and len(block.patches) > 1]
    buffers = dict(zip(loose, _copied(loose, "joined", scratch), strict=True))
    return [
        take(buffers.get(block, block.patches[0][1]), [*map(as_key, block.order)])
        if isinstance(block, Patchwork)
        else block
        for block in blocks
    ]


def _copied(blocks: list[Patchwork], name: str, scratch: Scratch) -> list[Array]:
    """Return an array for each block, filled with the patches that it has so far."""
    buffers = scratch.arrays(name, [b.shape for b in blocks], blocks[0].dtype) if blocks else []
    pairs = zip(blocks, buffers, strict=True)
    kernels.copy_all([(buffer, *patch, None) for block, buffer in pairs for patch in block.patches])
    return buffers


def fetch(
    steps: Steps,
    partition: Partition,
    local: Array,
    wanted: Callable[[], Sequence[Indices]],
    scratch: Scratch,
) -> list[Array | Patchwork]:
    """Return the blocks of the global array that this rank's `wanted` lists. Collective.

    A block inside this rank's slab is a view of `local`. Any other is a `Patchwork`, which is valid
    until the next call with `scratch`.
    """
    blocks: list[Array | Patchwork] = []
    awaited: _Awaited = defaultdict(list)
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
        outgoing = {rank: [take(local, keys) for keys in parts] for rank, parts in asked.items()}
        loose = [block for block in blocks if isinstance(block, Patchwork)]
        # Joining a large block later would take twice its memory.
        if any(block.nbytes > ROUND_BYTES for block in loose):
            return outgoing, _into_blocks(loose, awaited, scratch)
        return outgoing, _as_patches(awaited, local.dtype, scratch)

    asked = steps.route(ask)
    transfer(steps, local.dtype, plan, scratch)
    return blocks


def _as_patches(awaited: _Awaited, dtype: np.dtype[Any], scratch: Scratch) -> Streams:
    """Return one receive buffer for each rank, and add its parts to the blocks as patches."""
    shapes = {r: [[span.size for span in o] for _, o in parts] for r, parts in awaited.items()}
    sizes = [[sum(map(math.prod, of_rank))] for of_rank in shapes.values()]
    buffers = dict(zip(shapes, scratch.arrays("fetched", sizes, dtype), strict=True))
    for rank, parts in awaited.items():
        for (block, overlap), patch in zip(parts, cut(buffers[rank], shapes[rank]), strict=True):
            block.patches.append((outer_of(overlap), patch))
    return {rank: [buffer] for rank, buffer in buffers.items()}


def _into_blocks(blocks: list[Patchwork], awaited: _Awaited, scratch: Scratch) -> Streams:
    """Allocate each block whole, and return the places in it that each rank's cells go to."""
    buffers = dict(zip(blocks, _copied(blocks, "fetched", scratch), strict=True))
    for block, buffer in buffers.items():
        block.patches[:] = [(tuple(map(slice, block.shape)), buffer)]
    return {r: [buffers[block][outer_of(o)] for block, o in parts] for r, parts in awaited.items()}


def _inside(indices: Indices, slab: Sequence[slice]) -> tuple[slice, ...] | None:
    """Return the slices of the slab that hold `indices`, if they are a box inside it."""
    keys = []
    for index, part in zip(indices, slab, strict=True):
        if not isinstance(index, range) or index.step != 1:
            return None
        if index.start < part.start or index.stop > part.stop:
            return None
        keys.append(slice(index.start - part.start, index.stop - part.start))
    return tuple(keys)
