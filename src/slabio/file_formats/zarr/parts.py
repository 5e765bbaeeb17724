"""Cutting a selection within a shard into the parts of its chunks."""

from __future__ import annotations

import itertools
import math

import numpy as np

from slabio.engine.chunked.chunks import Points
from slabio.geometry.grid import Overlap, Span, project, regular_edges
from slabio.geometry.index import Key, Shape, as_array, as_index, as_key, compose


def span(block: int, inner: Key, outer: Key, size: int) -> Span:
    """Make a `Span` whose `outer` may be any key, since zarr's selections need not ascend."""
    return Span(block, inner, outer, size)  # type: ignore[arg-type]


def split(part: Overlap, chunks: Shape, counts: Shape) -> dict[int, Overlap]:
    """Cut a shard's overlap into those of its chunks, keyed by their numbers in the shard.

    `chunks` is the shape of a chunk, and `counts` the number of chunks along each axis.
    """
    if isinstance(part, Points):
        return _split_points(part, chunks, counts)
    axes, slots = [], []
    for axis, (along, step) in enumerate(zip(part, chunks, strict=True)):
        outer = as_index(along.outer)
        pieces = project(as_index(along.inner), regular_edges(step * counts[axis], step))
        axes.append(
            [
                span(p.block, p.inner, as_key(compose(outer, as_index(p.outer))), p.size)
                for p in pieces
            ]
        )
        slots.append([piece.block * math.prod(counts[axis + 1 :]) for piece in pieces])
    return dict(zip(map(sum, itertools.product(*slots)), itertools.product(*axes), strict=True))


def _split_points(part: Points, chunks: Shape, counts: Shape) -> dict[int, Overlap]:
    pairs = [np.divmod(as_array(as_index(s.inner)), n) for s, n in zip(part, chunks, strict=True)]
    slots = np.ravel_multi_index([blocks for blocks, _ in pairs], counts)
    order = np.argsort(slots, kind="stable")
    slots, outer = slots[order], as_array(as_index(part[0].outer))[order]
    cells = [inner[order] for _, inner in pairs]
    cuts = [0, *(np.flatnonzero(np.diff(slots)) + 1).tolist(), len(slots)]
    return {
        int(slots[a]): Points([span(0, along[a:b], outer[a:b], b - a) for along in cells])
        for a, b in itertools.pairwise(cuts)
    }
