"""A rank's part of a `Layout`: its boxes or scattered indices, what it owns, and its halo."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from slabio.geometry.index import Array, Box, Index, Indices, Shape, are_runs, as_array, simplify
from slabio.geometry.selection import find_axis, parse_selection
from slabio.structs import dataclass

_ALL = slice(None)


class Scattered(NamedTuple):
    """Cells along one axis, in any order, and the position of each in the rank's block."""

    axis: int
    cells: Array
    places: Index


@dataclass(frozen=True, eq=False)
class Part:
    """One rank's cells of an array of `shape`. It keeps each box in a block, with a halo round it.

    Tables have a row for each box and a column for each axis.
    """

    shape: Shape
    cells: Sequence[Indices]
    """For each box, a range with step 1 on each axis. A lone box may have an array on one."""
    owned: Sequence[Indices]
    """For each box, the positions within it of the cells that this rank saves."""
    halo: tuple[tuple[int, int], ...]
    """For each axis, the number of ghost cells below and above a box."""
    periodic: frozenset[int]

    @cached_property
    def scattered_axis(self) -> int | None:
        """The axis that was given an array of indices, if there is one."""
        axes = (a for box in self.cells[:1] for a, i in enumerate(box) if type(i) is not range)
        return next(axes, None)

    @cached_property
    def _runs(self) -> tuple[Sequence[Indices], Sequence[Indices], int | None]:
        """`cells`, `owned` and `scattered_axis`, with consecutive indices taken for a range."""
        if self.scattered_axis is None:
            return self.cells, self.owned, None
        cells, owned = (tuple(map(simplify, box[0])) for box in (self.cells, self.owned))
        if are_runs(cells) and are_runs(owned):
            return [cells], [owned], None
        return self.cells, self.owned, self.scattered_axis

    @property
    def is_one_box(self) -> bool:
        return len(self.cells) == 1 and self._runs[2] is None

    @cached_property
    def starts(self) -> Array:
        """The table of the boxes' first cells. It has 0 for a scattered axis."""
        return self._table([[getattr(i, "start", 0) for i in box] for box in self._runs[0]])

    @cached_property
    def sizes(self) -> Array:
        return self._table([[*map(len, box)] for box in self.cells])

    @cached_property
    def owned_starts(self) -> Array:
        """The table of the first owned cells, counted from the boxes' corners."""
        return self._table([[getattr(i, "start", 0) for i in box] for box in self._runs[1]])

    @cached_property
    def owned_sizes(self) -> Array:
        """The table of the owned cells' shapes. A box that has none has 0 on every axis."""
        sizes = self._table([[*map(len, box)] for box in self.owned])
        return self._table(sizes * sizes.all(1, keepdims=True))

    @cached_property
    def block_sizes(self) -> Array:
        """The table of the blocks' shapes: the boxes with their halos."""
        return self._table(self.sizes + np.sum(self.halo, 1))

    @property
    def loads_what_it_owns(self) -> bool:
        return bool((self.owned_sizes.prod(1) == self.block_sizes.prod(1)).all())

    def _table(self, rows: Any) -> Array:
        return np.asarray(rows, np.int64).reshape(-1, len(self.shape))

    def scattered(self, *, owned: bool) -> Scattered | None:
        """Return the scattered cells, all or the `owned` ones. None if the part is boxes."""
        if (axis := self._runs[2]) is None:
            return None
        cells = as_array(self.cells[0][axis])
        places = self.owned[0][axis] if owned else range(len(cells))
        return Scattered(axis, cells if len(places) == len(cells) else cells[places], places)

    def hull(self) -> Box:
        """Return the smallest box of the global array that holds the owned cells."""
        if not (kept := self.owned_sizes.all(1)).any():
            return (slice(0, 0),) * len(self.shape)
        starts = (self.starts + self.owned_starts)[kept]
        low, high = starts.min(0), (starts + self.owned_sizes[kept]).max(0)
        if (found := self.scattered(owned=True)) is not None:
            low[found.axis], high[found.axis] = found.cells.min(), found.cells.max() + 1
        return tuple(map(slice, low.tolist(), high.tolist()))

    def cut_axes(self) -> set[int]:
        """Return the axes of which some box has or owns less than all, or all in another order."""
        short = [sizes[sizes.all(1)] != self.shape for sizes in (self.sizes, self.owned_sizes)]
        axes = np.flatnonzero(np.concatenate(short).any(0)).tolist()
        return {axis for axis in (*axes, self._runs[2]) if axis is not None}

    @cached_property
    def outside(self) -> list[tuple[int, int, slice]]:
        """The ghost cells beyond edges that do not wrap: as a block, an axis and a slice."""
        found = []
        for axis, (length, (low, high)) in enumerate(zip(self.shape, self.halo, strict=True)):
            if (low or high) and not (length and axis in self.periodic):
                origins = self.starts[:, axis] - low
                for block in np.flatnonzero(origins < 0).tolist():
                    found.append((block, axis, slice(0, -int(origins[block]))))
                for block in np.flatnonzero(origins + self.block_sizes[:, axis] > length).tolist():
                    found.append((block, axis, slice(length - int(origins[block]), None)))
        return found


def is_list_of_boxes(part: Any) -> bool:
    """Tell a list of boxes from a list of indices, and from a list with an item for each axis."""
    return isinstance(part, list) and all(
        isinstance(box, Mapping)
        or (isinstance(box, tuple | list) and bool(box) and not np.isscalar(box[0]))
        for box in part
    )


def parse_boxes(boxes: Sequence[Any], shape: Shape, dims: Sequence[str]) -> list[Indices]:
    """Parse ``part=`` into `Part.cells`. A slice with a step counts as scattered."""
    cells = [tuple(map(_parse_axis, _by_axis(box, dims, "part"), shape, dims)) for box in boxes]
    scattered = sum(type(index) is not range for box in cells for index in box)
    if scattered and len(cells) > 1:
        raise ValueError("a part of several boxes takes slices only, and no scattered indices")
    if scattered > 1:
        raise ValueError("only one axis of a part can have scattered indices")
    return cells


def _by_axis(given: Any, dims: Sequence[str], what: str) -> Sequence[Any]:
    """Return an item for each axis, from a sequence of them or a dict of some by dimension."""
    if isinstance(given, tuple) or (
        isinstance(given, list) and given and not np.isscalar(given[0])
    ):
        items = given
    elif isinstance(given, Mapping):
        by_axis = {find_axis(dim, dims, what): item for dim, item in given.items()}
        items = [by_axis.get(axis, _ALL) for axis in range(len(dims))]
    else:
        items = [given]
    if len(items) != len(dims):
        raise ValueError(
            f"{what} needs a slice for each of the {len(dims)} axes, not {len(items)}; several "
            "boxes are a list of tuples"
        )
    return items


def _parse_axis(item: Any, length: int, dim: str) -> Index:
    if isinstance(item, slice) and item.step in (None, 1):
        start, stop, _ = item.indices(length)
        return range(start, max(start, stop))
    selection = parse_selection((item,), (length,), (dim,))
    if not selection.kept[0]:
        raise TypeError(f"part takes a slice or an array of indices for {dim!r}, not {item!r}")
    index = selection.indices[0]
    is_run = isinstance(item, range) and item.step == 1
    return index if is_run or item is Ellipsis else np.array(as_array(index))


def parse_owned(owned: Any, cells: Sequence[Indices], dims: Sequence[str]) -> list[Indices]:
    """Parse ``owned=`` into `Part.owned`: one value for all boxes, or a list with one for each."""
    if owned is None:
        return [tuple([range(len(index)) for index in box]) for box in cells]
    is_each = is_list_of_boxes(owned) and (bool(owned) or not cells)
    if len(each := owned if is_each else [owned] * len(cells)) != len(cells):
        raise ValueError(f"owned has {len(each)} items, but the part has {len(cells)} boxes")
    found = []
    for given, box in zip(each, cells, strict=True):
        if isinstance(given, np.ndarray | list) and all(map(np.isscalar, given[:1])):
            scattered = [dim for dim, i in zip(dims, box, strict=True) if type(i) is not range]
            given = {(scattered or dims)[0]: given}
        found.append(tuple(map(_parse_owned_axis, _by_axis(given, dims, "owned"), box, dims)))
    return found


def _parse_owned_axis(item: Any, index: Index, dim: str) -> Index:
    if isinstance(item, slice) and item.step in (None, 1):
        return _parse_axis(item, len(index), dim)
    mask = np.asarray(item)
    if type(index) is range or (mask.dtype != bool and mask.size):
        raise TypeError(
            f"owned takes slices without a step, or a mask of booleans along scattered indices; "
            f"for {dim!r} it has {item!r}"
        )
    if mask.shape != (len(index),):
        raise ValueError(
            f"the mask of owned has shape {mask.shape}, but the part has {len(index)} indices"
        )
    return np.flatnonzero(mask)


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
