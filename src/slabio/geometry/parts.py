"""The geometry behind `Layout`: each rank's part, its ghost cells, and the check of the cover."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from slabio.geometry.index import (
    Box,
    Index,
    Indices,
    Key,
    Shape,
    as_array,
    as_key,
    is_ascending,
    put,
    shift,
    simplify,
    take,
)
from slabio.geometry.selection import find_axis, parse_selection


class Segment(NamedTuple):
    """Some cells along one axis of the global array, and their positions in a rank's block."""

    cells: Index
    """The cells in the global array, strictly ascending."""
    places: Index
    """The position of each in the block."""


@dataclass(frozen=True, eq=False)
class Part:
    """One rank's cells of an array of `shape`, and the ghost cells around them in its block."""

    shape: Shape
    cells: Indices
    """For each axis a range with step 1. One axis may be scattered: an array in any order."""
    halo: tuple[tuple[int, int], ...]
    """For each axis, the number of ghost cells below and above the part."""
    periodic: frozenset[int]

    @property
    def scattered_axis(self) -> int | None:
        """The axis that has an array of indices, if there is one."""
        return next((a for a, index in enumerate(self.cells) if not isinstance(index, range)), None)

    @property
    def block_shape(self) -> Shape:
        """The shape of the part with its ghost cells."""
        return tuple(len(i) + sum(widths) for i, widths in zip(self.cells, self.halo, strict=True))

    @property
    def interior(self) -> Box:
        """The box of the block that holds the part, without the ghost cells."""
        pairs = zip(self.cells, self.halo, strict=True)
        return tuple(slice(low, low + len(index)) for index, (low, _) in pairs)

    @property
    def hull(self) -> Box:
        """The part as a box of the global array, widened to the full length of a scattered axis."""
        pairs = zip(self.cells, self.shape, strict=True)
        return tuple(slice(i.start, i.stop) if type(i) is range else slice(0, n) for i, n in pairs)

    def box(self) -> Box | None:
        """Return the part as a box, or None if its scattered indices are not consecutive."""
        runs = [index if isinstance(index, range) else simplify(index) for index in self.cells]
        box = tuple(slice(r.start, r.stop) for r in runs if isinstance(r, range) and r.step == 1)
        return box if len(box) == len(runs) else None

    def own_segments(self) -> tuple[Segment, ...]:
        """Return the part as one segment for each axis, with places counted within the interior."""
        return tuple(map(self._own_segment, range(len(self.shape))))

    def ghost_segments(self) -> Iterator[tuple[Segment, ...]]:
        """Iterate over the halo's faces, edges and corners that lie in the global array."""
        axes = [
            [Segment(cells, shift(places, self.halo[axis][0])), *self._ghosts(axis)]
            for axis, (cells, places) in enumerate(self.own_segments())
        ]
        return itertools.islice(itertools.product(*axes), 1, None)

    def outside(self) -> Iterator[Box]:
        """Iterate over the boxes of the block that lie beyond an edge that is not periodic."""
        for axis, (index, (low, high)) in enumerate(zip(self.cells, self.halo, strict=True)):
            if (low or high) and not self._wraps(axis):
                assert isinstance(index, range)
                before, origin = (slice(None),) * axis, index.start - low
                yield (*before, slice(0, max(-origin, 0)))
                yield (*before, slice(self.shape[axis] - origin, None))

    def _wraps(self, axis: int) -> bool:
        return axis in self.periodic and self.shape[axis] > 0

    def _own_segment(self, axis: int) -> Segment:
        index = self.cells[axis]
        if is_ascending(index):
            return Segment(index, range(len(index)))
        order = np.argsort(index)
        cells = as_array(index)[order]
        if len(repeats := cells[1:][cells[1:] == cells[:-1]]):
            raise ValueError(f"the part has the index {repeats[0]} twice")
        return Segment(cells, order)

    def _ghosts(self, axis: int) -> Iterator[Segment]:
        """Iterate over the ghost cells below and above the part on one axis.

        A wide halo may wrap round a periodic axis more than once, and is cut at every wrap.
        """
        index, length, (low, high) = self.cells[axis], self.shape[axis], self.halo[axis]
        if not isinstance(index, range):
            return
        origin = index.start - low
        for start, stop in ((origin, index.start), (index.stop, index.stop + high)):
            if not self._wraps(axis):
                start, stop = max(start, 0), min(stop, length)
            while start < stop:
                first = start % length
                count = min(stop - start, length - first)
                place = start - origin
                yield Segment(range(first, first + count), range(place, place + count))
                start += count


def parse_cells(part: Any, shape: Shape, dims: Sequence[str]) -> Indices:
    """Parse ``part=`` into `Part.cells`. A slice with a step counts as scattered."""
    if isinstance(part, Mapping):
        by_axis = {find_axis(dim, dims, "part"): item for dim, item in part.items()}
        part = tuple(by_axis.get(axis, slice(None)) for axis in range(len(shape)))
    is_list_of_axes = isinstance(part, list) and part and not np.isscalar(part[0])
    items = tuple(part) if isinstance(part, tuple) or is_list_of_axes else (part,)
    if len(items) != len(shape):
        raise ValueError(f"part needs a slice for each of the {len(shape)} axes, not {len(items)}")
    cells = tuple(map(_parse_axis, items, shape, dims))
    if sum(not isinstance(index, range) for index in cells) > 1:
        raise ValueError("only one axis of a part can have scattered indices")
    return cells


def _parse_axis(item: Any, length: int, dim: str) -> Index:
    if isinstance(item, slice) and item.step in (None, 1):
        start, stop, _ = item.indices(length)
        return range(start, max(start, stop))
    selection = parse_selection((item,), (length,), (dim,))
    if not selection.kept[0]:
        raise TypeError(f"part takes a slice or an array of indices for {dim!r}, not {item!r}")
    index = selection.indices[0]
    is_run = isinstance(item, range) and item.step == 1
    return index if is_run or item is Ellipsis else as_array(index)


def parse_halo(halo: Any, dims: Sequence[str]) -> tuple[tuple[int, int], ...]:
    """Parse ``halo=`` into the widths below and above the part on each axis."""
    given = halo if isinstance(halo, Mapping) else dict.fromkeys(dims, halo)
    widths = [(0, 0)] * len(dims)
    for dim, width in given.items():
        axis = find_axis(dim, dims, "halo")
        is_pair = isinstance(halo, Mapping) and isinstance(width, tuple | list) and len(width) == 2
        try:
            low, high = map(operator.index, width if is_pair else (width, width))
        except TypeError:
            raise TypeError(
                f"halo takes a number, or a dict by dimension of numbers or (low, high): {halo!r}"
            ) from None
        if min(low, high) < 0:
            raise ValueError(f"halo={halo!r} has a negative width")
        widths[axis] = (low, high)
    return tuple(widths)


def parse_periodic(periodic: Any, dims: Sequence[str]) -> frozenset[int]:
    """Parse ``periodic=`` into axis numbers. True stands for all axes."""
    if periodic is None or isinstance(periodic, bool):
        return frozenset(range(len(dims)) if periodic else ())
    named = periodic if isinstance(periodic, tuple | list | set | frozenset) else (periodic,)
    return frozenset(find_axis(dim, dims, "periodic") for dim in named)


def check_cover(slab: Box, pieces: Mapping[int, Sequence[Indices]]) -> None:
    """Raise `ValueError` unless the ranks' `pieces` cover each cell of `slab` exactly once.

    The pieces' indices count from the slab's corner. To save memory, a run of cells that lies in
    the same pieces is checked as one cell.
    """
    listed = [(rank, piece) for rank, some in sorted(pieces.items()) for piece in some]
    axes = [
        _compressed(part.stop - part.start, [piece[axis] for _, piece in listed])
        for axis, part in enumerate(slab)
    ]
    owners = np.full([len(starts) for starts, _ in axes], -1, np.int32)

    def cell(position: Sequence[Any]) -> tuple[int, ...]:
        triples = zip(slab, axes, position, strict=True)
        return tuple(part.start + int(starts[at]) for part, (starts, _), at in triples)

    for number, (rank, _) in enumerate(listed):
        keys = [keys[number] for _, keys in axes]
        if (earlier := take(owners, keys)).max() >= 0:
            within = np.unravel_index(earlier.argmax(), earlier.shape)
            at = [np.arange(n)[k][i] for n, k, i in zip(owners.shape, keys, within, strict=True)]
            raise ValueError(
                f"the parts of ranks {earlier.max()} and {rank} both have the cell {cell(at)}; "
                "ghost cells belong in halo=, not in the part"
            )
        put(owners, keys, np.array(rank))
    if owners.size and owners.min() < 0:
        missing = cell(np.unravel_index(owners.argmin(), owners.shape))
        raise ValueError(f"no rank's part has the cell {missing}")


def _compressed(length: int, indices: Sequence[Index]) -> tuple[Index, list[Key]]:
    """Merge the cells of an axis into runs that no index starts or ends within.

    Return the first cell of each run, and each index as a subscript into the runs.
    """
    runs = [index for index in indices if isinstance(index, range) and index.step == 1]
    if len(runs) < len(indices):
        return range(length), [as_key(index) for index in indices]
    edges = np.unique([0, length, *(end for run in runs for end in (run.start, run.stop))])
    return edges[:-1], [slice(*np.searchsorted(edges, (r.start, r.stop)).tolist()) for r in runs]
