"""Which of many boxes supplies each cell, where the boxes may overlap or leave holes."""

from __future__ import annotations

import functools
from collections.abc import Collection

import numpy as np

from slabio.geometry.index import Array
from slabio.structs import dataclass

HOLE = -1
"""The supplier of a block that lies in no box."""


@dataclass(frozen=True, eq=False)
class Cover:
    """A grid of blocks, each of which is supplied by one box or by none."""

    edges: tuple[Array, ...]
    suppliers: Array
    """For each block, the number of its box, or `HOLE`."""

    @classmethod
    def of(cls, boxes: Array, by_order: Collection[int] = (), *, last: bool = False) -> Cover:
        """Find the supplier of each cell, for `boxes` of shape (boxes, axes, 2): starts and stops.

        A cell in several boxes comes from the box whose boundary is farthest from it, so a tile's
        ghost cells give way to the tile that owns them. That distance is ignored along the axes
        `by_order`. In a tie the first box wins, or with `last` the last.
        """
        axes = range(boxes.shape[1])
        middles = [np.empty(0, int) if a in by_order else _middles(boxes[:, a]) for a in axes]
        edges = [np.union1d(boxes[:, a], middles[a]) for a in axes]
        blocks = np.stack([np.searchsorted(edges[a], boxes[:, a]) for a in axes], 1)
        suppliers = np.full([len(cuts) - 1 for cuts in edges], HOLE)
        best = np.full(suppliers.shape, -1.0)
        # The least depth over the axes decides. Those differ by at least a half, so with this
        # weight the sum of the depths only settles ties.
        weight = 1 / (4 * len(axes) * max(int(boxes.max()), 1))
        for number, ranges in enumerate(blocks.tolist()):
            depths = [
                _depths(edges[a][start : stop + 1]).reshape(-1, *[1] * (len(axes) - 1 - a))
                for a, (start, stop) in enumerate(ranges)
                if len(middles[a])
            ]
            score = functools.reduce(np.minimum, depths) + weight * sum(depths) if depths else 0
            place = tuple(slice(*bounds) for bounds in ranges)
            suppliers[place][score >= best[place] if last else score > best[place]] = number
            best[place] = np.maximum(best[place], score)
        for axis in axes:
            others = tuple(a for a in axes if a != axis)
            changes = np.flatnonzero(np.diff(suppliers, axis=axis, prepend=HOLE - 1).any(others))
            suppliers = suppliers.take(changes, axis)
            edges[axis] = np.append(edges[axis][changes], edges[axis][-1])
        return cls(tuple(edges), suppliers)


def _middles(intervals: Array) -> Array:
    """Return the midpoint of every overlap between two of the intervals."""
    distinct = np.unique(intervals, axis=0)
    found = [np.empty(0, int)]
    for later, (_, stop) in enumerate(distinct, 1):
        overlapping = distinct[later : np.searchsorted(distinct[:, 0], stop)]
        found.append((overlapping[:, 0] + np.minimum(overlapping[:, 1], stop) + 1) // 2)
    return np.concatenate(found)


def _depths(edges: Array) -> Array:
    """Return the distance from each block's centre to the nearer of the first and last edge."""
    centres = (edges[1:] + edges[:-1]) / 2
    depths: Array = np.minimum(centres - edges[0], edges[-1] - centres)
    return depths
