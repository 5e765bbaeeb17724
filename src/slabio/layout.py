"""`Layout`: the caller's own decomposition of an array, checked and planned once.

The engine reads and writes by a `Partition`: a grid with at most one block for each rank. If the
caller's parts form a grid, they are that partition. Otherwise a partition is made with slabs about
as large as the parts, and cells are exchanged between the parts and the slabs.
"""

from __future__ import annotations

import math
import operator
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from slabio import activity
from slabio.array import DistArray, Split
from slabio.cf.casts import Cast, parse_dtype
from slabio.construct import joined_coordinates
from slabio.dataset.indexer import as_result
from slabio.engine.collective.reading import read_slab
from slabio.engine.collective.rearrangement import Rearrangement
from slabio.engine.source import Source, allocate
from slabio.geometry.index import Array, Box, Key, Shape, lengths
from slabio.geometry.partition import Partition, parse_split
from slabio.geometry.parts import Part, check_cover, parse_cells, parse_halo, parse_periodic
from slabio.labels import Labels, as_block, gives_range, make_labels
from slabio.loading.catalogs import agree_on, read_latest
from slabio.loading.paths import Sources
from slabio.loading.request import Concat, Request
from slabio.parallel.comm import Comm, team_of
from slabio.parallel.launch import comm_of_parts
from slabio.schema import Coordinate
from slabio.views.labelled import Labelled


class Layout:
    """How a program has divided an array among its ranks. Making one is collective.

    Parameters
    ----------
    shape
        The shape of the global array.
    part
        This rank's cells, perhaps none: a slice for each axis. One axis may have an array of
        indices in any order instead. The parts must cover every cell exactly once.
    split
        Without `part`: the axes along which the array is balanced, as in `load`.
    dims, coords
        Labels for the arrays that `wrap` makes, as in `from_local`. Along an axis with scattered
        indices, a coordinate has the values of the whole array.
    halo
        The widths of the ghost cells: a number for all axes, or a dict by dimension of numbers
        or of ``(low, high)``.
    periodic
        The dimensions that wrap round.
    comm
        The ranks, as in `load`.

    Examples
    --------
    >>> slabio.save(np.arange(1, 5), "ring.npy")
    >>> layout = slabio.Layout((4,), (slice(0, 4),), dims=["x"], halo=1, periodic="x")
    >>> (block := layout.load("ring.npy"))
    array([4, 1, 2, 3, 4, 1])
    >>> layout.wrap(block).gather()
    array([1, 2, 3, 4])
    """

    __module__ = "slabio"

    def __init__(
        self,
        shape: int | Sequence[int],
        part: Any = None,
        *,
        split: Split = 0,
        dims: Sequence[str] | None = None,
        coords: Mapping[str, Any] | None = None,
        halo: int | Mapping[Any, int | tuple[int, int]] = 0,
        periodic: Any = (),
        comm: Any = None,
    ) -> None:
        self._comm = comm_of_parts(comm)
        team = self._team = team_of(self._comm)

        def parse() -> tuple[Labels, Part, Partition | None]:
            whole = _parse_shape(shape)
            labels = make_labels(whole, None, dims=dims, coords=coords, checked=False)
            names = labels.dims
            balanced = team.balanced(whole, parse_split(split, names)) if part is None else None
            cells = parse_cells(balanced.box(team.rank) if balanced else part, whole, names)
            mine = Part(whole, cells, parse_halo(halo, names), parse_periodic(periodic, names))
            return labels, mine, balanced

        with team.together():
            labels, self._part, balanced = team.agree(parse)
            self._dims, self._interior = labels.dims, self._part.interior
            self._local_shape, self._own_shape = self._part.block_shape, lengths(self._part.cells)
            facts = {"shape": self.shape, "dims": self.dims, "halo": self.halo}
            axes = balanced.axes if balanced else "part="
            team.same(lambda: {**facts, "periodic": self.periodic, "split": axes})
            boxes = self._plan(balanced)
            self._coords = joined_coordinates(team, labels, self.shape, boxes)

    def _plan(self, balanced: Partition | None) -> list[Box]:
        """Choose the partition and plan the transfers. Return the box around each rank's part."""
        team, part = self._team, self._part
        size = math.prod(self._own_shape)
        found = team.from_all(lambda: (part.box(), size, part.scattered_axis, part.hull))
        boxes, sizes, axes, hulls = zip(*found, strict=True)
        axis = team.agree(partial(self._scattered_axis, set(axes) - {None}))
        grid = balanced or (
            None if None in boxes else team.agree(partial(Partition.of_boxes, self.shape, boxes))
        )
        self._partition = grid or Partition.weighted(self.shape, sizes, axis)
        self._slab_shape = self._partition.local_shape(team.rank)
        plan = partial(Rearrangement.plan, team, self._partition, scattered_axis=axis)
        self._own = None if grid else plan(lambda: [part.own_segments()])
        if self._own is not None:
            team.agree(partial(check_cover, self._partition.box(team.rank), self._own.in_slab))
        self._ghosts = plan(part.ghost_segments) if any(map(any, part.halo)) else None
        if axis is None:
            return list(hulls)
        return [(*hull[:axis], slice(0, self.shape[axis]), *hull[axis + 1 :]) for hull in hulls]

    def _scattered_axis(self, axes: set[int]) -> int | None:
        names = [self.dims[axis] for axis in sorted(axes)]
        if len(axes) > 1:
            raise ValueError(f"the parts have scattered indices along {names}; only one axis can")
        if names and any(self.halo[names[0]]):
            raise ValueError(f"{names[0]!r} has scattered indices, so it cannot have a halo")
        return min(axes, default=None)

    @property
    def shape(self) -> Shape:
        """The shape of the global array."""
        return self._part.shape

    @property
    def dims(self) -> tuple[str, ...]:
        """The names of the axes."""
        return self._dims

    @property
    def coords(self) -> Mapping[str, Coordinate]:
        """The coordinates of the global array, by name."""
        return self._coords

    @property
    def comm(self) -> Comm:
        """The communicator whose ranks hold the parts."""
        return self._comm

    @property
    def part(self) -> tuple[Key, ...]:
        """This rank's cells: for each axis a slice, or the array of scattered indices."""
        cells = self._part.cells
        return tuple(slice(i.start, i.stop) if isinstance(i, range) else i.copy() for i in cells)

    @property
    def halo(self) -> dict[str, tuple[int, int]]:
        """The numbers of ghost cells below and above the part, by dimension."""
        return dict(zip(self.dims, self._part.halo, strict=True))

    @property
    def periodic(self) -> tuple[str, ...]:
        """The dimensions that wrap round."""
        return tuple(self.dims[axis] for axis in sorted(self._part.periodic))

    @property
    def local_shape(self) -> Shape:
        """The shape of this rank's part with its ghost cells."""
        return self._local_shape

    @property
    def interior(self) -> Box:
        """The slices that take the part out of a block with ghost cells."""
        return self._interior

    def __repr__(self) -> str:
        axes = ", ".join(f"{dim}: {n}" for dim, n in zip(self.dims, self.shape, strict=True))
        cells = ", ".join(
            f"{i.start}:{i.stop}" if isinstance(i, range) else f"{len(i)} indices"
            for i in self._part.cells
        )
        return f"<Layout ({axes}); rank {self.comm.rank} of {self.comm.size} has [{cells}]>"

    def load(
        self,
        source: Sources,
        name: str | None = None,
        *,
        out: Array | None = None,
        fill: Any = 0,
        select: Any = None,
        dtype: Any = None,
        decode: bool | Literal["mask"] = True,
        concat: Concat = None,
        stack: str | None = None,
        format: str | None = None,
        **options: Any,
    ) -> Array:
        """Read this rank's part of a variable, with its ghost cells and corners. Collective.

        Parameters
        ----------
        source, name, select, dtype, decode, concat, stack, format, **options
            As in `slabio.load`. What is selected must have the layout's shape.
        out
            A NumPy array of `local_shape` to read into and return. Values are cast to its type.
            Integers with missing cells are returned as a masked view of it.
        fill
            The value of ghost cells beyond an edge that does not wrap. In `out` they are kept.

        Examples
        --------
        >>> slabio.save(np.array([[1, 2], [3, 4]]), "steps.npy")
        >>> slabio.Layout((2,), halo=1).load("steps.npy", select=1, fill=-9)
        array([-9,  3,  4, -9])
        """
        team = self._team

        def make() -> Request:
            wanted = dtype if out is None else self._type_of(out, dtype)
            return Request.of(source, name, wanted, decode, concat, stack, format, options)

        def read(choose: Callable[[], Labelled]) -> Array:
            stored = team.from_root(partial(self._locate, choose, request.label))
            block, slab = team.agree(partial(self._buffers, stored.schema.dtype, out, fill))
            read_slab(team, stored, self._partition, slab)
            if self._own is not None:
                self._own.to_block(team, slab, block[self._interior])
            if self._ghosts is not None:
                self._ghosts.to_block(team, slab, block)
            return as_result(block if out is None else out, stored.schema)

        with activity.call("Layout.load", source, team), team.together():
            request = agree_on(team, make, select=select, layout=self.shape)
            return read_latest(team, request, select, read)

    def _type_of(self, out: Any, dtype: Any) -> np.dtype[Any]:
        """Validate ``out=``, and return its type."""
        if not isinstance(out, np.ndarray) or not out.dtype.isnative:
            raise TypeError("out must be a NumPy array in native byte order")
        if out.shape != self._local_shape:
            raise ValueError(f"out has shape {out.shape}, not the local_shape {self._local_shape}")
        if not out.flags.writeable:
            raise ValueError("out is read-only")
        if dtype is not None and parse_dtype(dtype) != out.dtype:
            raise ValueError(f"out has the type {out.dtype}, not dtype={dtype!r}")
        return np.dtype(out.dtype)

    def _locate(self, choose: Callable[[], Labelled], path: str) -> Source:
        """Select the variable, check it against the layout, and look up its chunks."""
        variable = choose()
        schema = variable.source.schema
        is_transposed = any(
            a != b and a in self.dims for a, b in zip(schema.dims, self.dims, strict=False)
        )
        if schema.shape != self.shape or (is_transposed and schema.has_named_dims):
            raise ValueError(
                f"{path}: {variable.name or 'the array'} has the dimensions {schema.dims} and "
                f"shape {schema.shape}, but the layout has {self.dims} and {self.shape}"
            )
        return variable.located()

    def _buffers(self, dtype: np.dtype[Any], out: Array | None, fill: Any) -> tuple[Array, Array]:
        """Allocate the block to return and the slab to read into, which may be a view of it."""
        block = allocate(self._local_shape, dtype) if out is None else np.asarray(out)
        for box in self._part.outside() if out is None else ():
            block[box] = _fill_value(fill, dtype)
        is_in_place = self._own is None and self._own_shape == self._slab_shape
        slab = block[self._interior] if is_in_place else allocate(self._slab_shape, dtype)
        return block, slab

    def wrap(
        self,
        block: Any,
        *,
        name: str | None = None,
        attrs: Mapping[str, Any] | None = None,
        coords: Mapping[str, Any] | None = None,
    ) -> DistArray:
        """Return the `DistArray` of this rank's block, for `save` or a `Writer`.

        Where the parts form a grid, its ``local`` is a view of the block and no message is sent.
        Otherwise the call is collective, and copies the cells into slabs.

        Parameters
        ----------
        block
            The part, with its ghost cells or without.
        name, attrs, coords
            Labels, as in `from_local`. The coordinates join the layout's, and have the values of
            the whole array.

        Examples
        --------
        >>> mesh = slabio.Layout((3,), ([2, 0, 1],), dims=["cell"])
        >>> mesh.wrap(np.array([30, 10, 20])).gather()
        array([10, 20, 30])
        """
        if self._own is None:
            values, labels = self._checked(block, name, attrs, coords)
            if values.shape != self._slab_shape:  # Only an empty part differs from its slab.
                values = values.reshape(self._slab_shape)
            return DistArray(values, self._partition, labels, self._comm)

        def allocate_slab() -> Array:
            if code != highest:
                raise ValueError(f"the ranks' blocks differ in type; one has {values.dtype}")
            return allocate(self._slab_shape, values.dtype)

        team = self._team
        with team.together():
            values, labels = team.agree(partial(self._checked, block, name, attrs, coords))
            code = zlib.crc32(str(values.dtype).encode())
            highest = team.most(lambda: code)
            self._own.to_slab(team, np.asarray(values), slab := team.agree(allocate_slab))
            if values.dtype.kind in "iu" and team.most(lambda: int(np.ma.is_masked(values))):
                mask = team.agree(partial(allocate, self._slab_shape, np.dtype(bool)))
                self._own.to_slab(team, np.ma.getmaskarray(values), mask)
                slab = np.ma.MaskedArray(slab, mask) if mask.any() else slab
        return DistArray(slab, self._partition, labels, self._comm)

    def _checked(self, block: Any, name: Any, attrs: Any, coords: Any) -> tuple[Array, Labels]:
        """Validate the arguments of `wrap`.

        Return the block without ghost cells, and its labels.
        """
        is_plain = type(block) is np.ndarray and block.dtype.kind in "biufc"
        values = block if is_plain and block.dtype.isnative else as_block(block)
        if values.shape == self._local_shape:
            values = values[self._interior]
        elif values.shape != self._own_shape:
            raise ValueError(
                f"the block has shape {values.shape}, but the part has {self._own_shape}, and "
                f"{self._local_shape} with its ghost cells"
            )
        found = dict(self._coords)
        if coords or not (name is None or type(name) is str):
            found |= make_labels(self.shape, None, name, self._dims, None, coords).coords
        own = dict(attrs) if attrs else {}
        return values, Labels(name, self._dims, own, found, is_range_given=gives_range(attrs))


def _parse_shape(shape: Any) -> Shape:
    found = tuple(map(operator.index, shape if np.ndim(shape) else (shape,)))
    if not found or min(found) < 0:
        raise ValueError(f"a layout needs one axis or more, and no negative length: {shape!r}")
    return found


def _fill_value(fill: Any, dtype: np.dtype[Any]) -> Array:
    """Cast `fill` to the type of the block. The default, 0, also stands for empty text."""
    if type(fill) is int and not fill:
        return np.array("", object) if dtype.kind == "O" else np.zeros((), dtype)
    if np.ndim(fill):
        raise ValueError(f"fill must be one value, not {fill!r}")
    return Cast("fill", exact=dtype.kind in "biu").to(np.asarray(fill), dtype)
