"""netCDF4-python's ``variable[key] = data``, translated into arguments of `slabio.save`.

Such an assignment may reach beyond the end of an unlimited dimension, and the data may have axes
of length one that the variable lacks. Rank 0 looks at the file and does the translation.
"""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabio.engine.commit.recovery import settled
from slabio.errors import naming
from slabio.file_formats import registry
from slabio.file_formats.base import finish_alone
from slabio.file_formats.netcdf.classic import is_classic
from slabio.geometry.index import Shape
from slabio.geometry.selection import _expand_ellipsis, parse_selection
from slabio.heat import options
from slabio.heat.arguments import checked_dims
from slabio.saving.settings import GrowingRegion
from slabio.schema import Schema, group_of
from slabio.views.cf import Packing


@dataclass(frozen=True)
class Assignment:
    """One call of ``save_netcdf``."""

    path: str
    name: str
    mode: str
    key: Any
    dims: Sequence[str]
    """The dimensions of the variable, if it has to be created."""
    is_unlimited: bool
    """Whether the dimensions that have to be created can grow."""
    keywords: Mapping[str, Any]
    """The keyword arguments for netCDF4's ``createVariable``."""

    def translate(self, shape: Shape, dtype: np.dtype[Any]) -> tuple[list[int], dict[str, Any]]:
        """Return the axes to drop from data of this shape and type, and the arguments of `save`."""
        arguments = options.for_netcdf(self.path, self.keywords)
        if self.mode == "w" or not os.path.exists(self.path):
            variable, is_new = self._new_variable(shape, dtype, {}), True
            can_chunk = True
        else:
            variable, is_new = settled(self.path, lambda: self._in_file(shape, dtype))
            can_chunk = not is_classic(self.path)
        try:
            items = _items_of(self.key, variable.ndim)
            dropped = _extra_axes(items, variable, shape)
            remaining = tuple(n for axis, n in enumerate(shape) if axis not in dropped)
            cells, needed = _reach(items, variable, remaining)
            written = parse_selection(cells, needed, variable.dims).indices
        except (IndexError, TypeError, ValueError) as error:
            raise naming(f"{self.path}: {self.name}", error) from None
        if is_new:
            arguments["unlimited"] = sorted(variable.unlimited)
            # HDF5 reads unwritten chunks as the fill value, but not unwritten contiguous bytes.
            needs_chunks = variable.unlimited or tuple(map(len, written)) != needed
            if needs_chunks and can_chunk and arguments["chunks"] is None:
                growing = [dim in variable.unlimited for dim in variable.dims]
                arguments["chunks"] = options.chunks_for(needed, variable.dtype, growing)
        else:
            arguments = {"least_significant_digit": arguments["least_significant_digit"]}
        region = GrowingRegion(cells, needed, variable.dims, variable.shape)
        return dropped, {**arguments, "region": region, "dtype": self._type_for(variable)}

    def _in_file(self, shape: Shape, dtype: np.dtype[Any]) -> tuple[Schema, bool]:
        """Return the variable's schema in an existing file, and whether it is yet to be created."""
        from slabio.file_formats.netcdf.dimensions import visible_dimensions

        format = registry.choose(self.path, "netcdf", existing=True)
        variables = finish_alone(format.inspect(self.path, self.name, {})).variables
        if self.name in variables:
            return variables[self.name].schema, False
        known = visible_dimensions(self.path, group_of(self.name))
        return self._new_variable(shape, dtype, known), True

    def _new_variable(
        self, shape: Shape, dtype: np.dtype[Any], known: Mapping[str, tuple[int, bool]]
    ) -> Schema:
        """Return the schema of a new variable, before anything is written to it.

        `known` has the length of each of the file's dimensions, and whether it is unlimited.
        """
        dims, known = checked_dims(self.dims, len(shape), self.path), dict(known)
        for dim, n in zip(dims, shape, strict=True):
            known.setdefault(dim, (0, True) if self.is_unlimited else (n, False))
        return Schema(
            tuple(known[dim][0] for dim in dims),
            np.dtype(np.uint8) if dtype.kind == "b" else dtype,
            dims,
            unlimited=frozenset(dim for dim in dims if known[dim][1]),
        )

    def _type_for(self, variable: Schema) -> np.dtype[Any] | None:
        """Return the type to cast the data to, or None if the variable is scaled and packs it."""
        packing = Packing.of(variable, f"{self.path}: {self.name}")
        if packing is None:
            return variable.dtype
        return None if packing.is_scaled else packing.signed


def _items_of(key: Any, ndim: int) -> list[Any]:
    """Expand an index to one item for each axis of the variable."""
    # As in netCDF4, a list of integers picks cells of the first axis, and any other is a tuple.
    is_mixed = isinstance(key, list) and not all(np.isscalar(item) for item in key)
    items = tuple(key) if isinstance(key, tuple) or is_mixed else (key,)
    return _expand_ellipsis(() if not ndim and isinstance(key, slice) else items, ndim)


def _extra_axes(items: Sequence[Any], variable: Schema, data: Shape) -> list[int]:
    """Return the data's axes of length one to drop, so that it fits the selected cells.

    As in NumPy, leading axes go first. If that is not enough, as for (1, 2, 1) into (2,), all go.
    """
    single = [_selects_one_cell(item, variable, axis) for axis, item in enumerate(items)]
    kept = [single[axis] for axis, item in enumerate(items) if _keeps_axis(item)]

    def fits(lengths: Shape, singles: Sequence[bool]) -> bool:
        return all(n == 1 for n, is_single in zip(lengths, singles, strict=True) if is_single)

    surplus = len(data) - len(kept)
    if surplus <= 0 or (len(data) == len(items) and fits(data, single)):
        return []
    if set(data[:surplus]) == {1} and fits(data[surplus:], kept):
        return list(range(surplus))
    return [axis for axis, n in enumerate(data) if n == 1]


def _reach(items: Sequence[Any], variable: Schema, data: Shape) -> tuple[tuple[Any, ...], Shape]:
    """Return the cells to write, and the shape that the variable needs to hold them."""
    cells = list(items)
    for axis, item in enumerate(items):
        # Data without this axis must not be broadcast along it, but line up with the others.
        is_lacking = len(data) < sum(map(_keeps_axis, cells))
        if is_lacking and isinstance(item, slice) and _selects_one_cell(item, variable, axis):
            is_unlimited = variable.dims[axis] in variable.unlimited
            cells[axis] = item.start or 0 if is_unlimited else range(variable.shape[axis])[item][0]
    kept = [axis for axis, item in enumerate(cells) if _keeps_axis(item) or len(data) == len(cells)]
    counts = dict(zip(kept[::-1], data[::-1], strict=False))
    shape = list(variable.shape)
    for axis, dim in enumerate(variable.dims):
        if dim in variable.unlimited:
            cells[axis], end = _on_unlimited(cells[axis], shape[axis], counts.get(axis))
            shape[axis] = max(shape[axis], end)
    return tuple(cells), tuple(shape)


def _keeps_axis(item: Any) -> bool:
    return isinstance(item, slice) or np.ndim(item) > 0


def _selects_one_cell(item: Any, variable: Schema, axis: int) -> bool:
    """Tell whether an item selects one cell of the axis, however long the data is."""
    if not isinstance(item, slice):
        return not np.ndim(item)
    if variable.dims[axis] not in variable.unlimited:
        return len(range(variable.shape[axis])[item]) == 1
    start = item.start or 0
    return item.step in (None, 1) and start >= 0 and item.stop == start + 1


def _on_unlimited(item: Any, length: int, count: int | None) -> tuple[Any, int]:
    """Resolve negative and open ends of an unlimited axis's index; also return the length needed.

    The axis has `length` cells so far. `count` is the data's length along it, which closes a slice
    that has no stop.
    """
    if not isinstance(item, slice):
        cells = np.asarray(item)
        if cells.dtype.kind not in "iu" or not cells.size:
            return item, cells.size
        if cells.min() < -length:
            raise IndexError(f"index {cells.min()} is out of range for a length of {length}")
        return np.where(cells < 0, cells + length, cells), int(cells.max()) + 1
    step = operator.index(1 if item.step is None else item.step)
    if step < 0:
        return item, (length or count or 0) if item.start is None else item.start + 1
    start, stop = (
        n if n is None or n >= 0 else max(n + length, 0) for n in (item.start, item.stop)
    )
    start = start or 0
    if stop is None:
        stop = max(length, start + 1) if count is None else start + count * step
    run = range(start, stop, step)
    return slice(start, stop, step), run[-1] + 1 if run else 0
