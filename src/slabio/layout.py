"""`Layout`: the caller's own decomposition of a grid, checked and planned once.

This module takes the caller's arguments and labels; the cells are moved by a `Decomposition`.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, overload

import numpy as np

from slabio import activity
from slabio.array import DistArray, Split
from slabio.cf.casts import Cast, parse_dtype
from slabio.cf.missing import masked, with_fill
from slabio.construct import joined_coordinates
from slabio.engine.collective.decomposition import Decomposition, FieldGeometry
from slabio.engine.collective.rearrangement import FieldArrays, FieldForm, Passage
from slabio.engine.source import Source, allocate, check_fits, read
from slabio.geometry.index import Array, Box, Indices, Shape, whole
from slabio.geometry.partition import Partition, parse_split
from slabio.geometry.parts import (
    Part,
    is_list_of_boxes,
    parse_boxes,
    parse_halo,
    parse_owned,
    parse_periodic,
)
from slabio.geometry.selection import parse_shape
from slabio.labels import (
    PLAIN_TYPES,
    Labels,
    as_block,
    dims_of_coord,
    gives_range,
    make_labels,
    names_dims,
)
from slabio.loading.catalogs import agree_on, read_latest
from slabio.loading.paths import Sources
from slabio.loading.request import Concat, Request
from slabio.parallel.comm import Comm, team_of
from slabio.parallel.launch import comm_of_parts
from slabio.saving.encode import recount_into
from slabio.saving.inputs import coordinate_item
from slabio.schema import Attrs, Coordinate, Schema, default_dims
from slabio.structs import replace
from slabio.views.closeness import are_close
from slabio.views.decoded import decoded
from slabio.views.labelled import Labelled

_Dims = str | Sequence[str] | None
_Traits = tuple[np.dtype[Any], Shape]
"""The type and the global shape of a field."""


class _Given(NamedTuple):
    """One field in a call of `Layout.wrap`."""

    blocks: Any
    dims: _Dims
    name: str | None
    attrs: Attrs | None


class Layout:
    """How a program has divided a grid among its ranks. Making one is collective.

    One layout serves all fields of the grid. A field may have further dimensions, lack those that
    the layout does not cut, and have them in any order.

    Parameters
    ----------
    shape
        The shape of the global array.
    part
        This rank's cells. A box is a tuple with a slice for each axis, or a dict of some by
        dimension; one axis may have an array of indices in any order instead. A list of boxes,
        perhaps empty, stands for several blocks: then `load` returns a list, and `wrap` takes one.
    split
        Without `part`: the axes along which the array is balanced, as in `slabio.load`.
    dims, coords
        Labels for the arrays that `wrap` makes, as in `from_local`. Along scattered indices, and
        with a list of boxes, a coordinate has the values of the whole array.
    halo
        The widths of the ghost cells round each box: a number for all axes, or a dict by dimension
        of numbers or of ``(low, high)``.
    periodic
        The dimensions that wrap round.
    gaps
        Allow cells that no rank owns, such as land. They are missing in what is saved.
    owned
        The cells of the part that this rank saves: slices that count from the box's corner, or a
        mask along its scattered indices; for several boxes, one value for all or a list. The other
        cells, such as shared faces and ghost nodes, are only loaded. No cell may be owned twice.
    comm
        The ranks, as in `slabio.load`.

    Examples
    --------
    >>> slabio.save(np.arange(1, 5), "ring.npy")
    >>> layout = slabio.Layout((4,), (slice(0, 4),), dims=["x"], halo=1, periodic="x")
    >>> (block := layout.load("ring.npy"))
    array([4, 1, 2, 3, 4, 1])
    >>> layout.wrap(block).gather()
    array([1, 2, 3, 4])
    >>> sea = slabio.Layout((4,), [(slice(0, 2),), (slice(3, 4),)], gaps=True)
    >>> sea.wrap([np.array([1.0, 2.0]), np.array([4.0])]).gather()
    array([ 1.,  2., nan,  4.])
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
        gaps: bool = False,
        owned: Any = None,
        comm: Any = None,
    ) -> None:
        self._comm = comm_of_parts(comm)
        team = self._team = team_of(self._comm)

        def parse() -> tuple[Labels, Part, Partition | None]:
            if not (lengths := parse_shape(shape)):
                raise ValueError("a layout needs one axis or more")
            labels = make_labels(lengths, None, dims=dims, coords=coords, checked=False)
            if labels.split_coords:
                raise TypeError("a coordinate that is split over ranks goes to wrap, not to Layout")
            names, self._gaps, self._is_list = labels.dims, bool(gaps), is_list_of_boxes(part)
            balanced = team.balanced(lengths, parse_split(split, names)) if part is None else None
            if balanced and owned is not None:
                raise ValueError("owned= needs part=, since a balanced part shares no cells")
            boxes = part if self._is_list else [balanced.box(team.rank) if balanced else part]
            cells = parse_boxes(boxes, lengths, names)
            around = parse_halo(halo, names), parse_periodic(periodic, names)
            return labels, Part(lengths, cells, parse_owned(owned, cells, names), *around), balanced

        with team.together():
            labels, self._part, balanced = team.agree(parse)
            self._dims = labels.dims
            facts = {"shape": self.shape, "dims": self.dims, "halo": self.halo, "gaps": self._gaps}
            facts["coords"] = sorted(labels.coords)
            axes = balanced.axes if balanced else "part="
            team.same(lambda: {**facts, "periodic": self.periodic, "split": axes})
            # On one axis, ``[]`` beside other ranks' lists of indices is no indices, not no boxes.
            has_indices = len(self.shape) == 1 and team.most(lambda: not self._is_list)
            if has_indices and not self._part.cells:
                nothing, self._is_list = [(np.empty(0, np.int64),)], False
                self._part = replace(self._part, cells=nothing, owned=[(range(0),)])
            self._parts = Decomposition(team, self._part, self.dims, balanced, gaps=self._gaps)
            frames = team.from_all(self._frame) if labels.coords else []
            self._coords = joined_coordinates(team, labels, self.shape, frames)
            self._own_geometry = self._parts.geometry(self.dims, self.shape)

    def _frame(self) -> Box:
        """Return the cells for which this rank may give a coordinate, if it does not give all."""
        cells = whole(self.shape) if self._is_list else self._part.cells[0]
        pairs = zip(cells, self.shape, strict=True)
        return tuple(slice(i.start, i.stop) if type(i) is range else slice(0, n) for i, n in pairs)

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
    def part(self) -> Any:
        """This rank's box, or list of boxes: for each axis a slice, or the scattered indices."""
        return self._as_given([*map(_subscript, self._part.cells)])

    @property
    def owned(self) -> Any:
        """The subscript of the cells that are saved, in a box without ghost cells; or a list."""
        return self._as_given([*map(_subscript, self._part.owned)])

    @property
    def halo(self) -> dict[str, tuple[int, int]]:
        """The numbers of ghost cells below and above each box, by dimension."""
        return dict(zip(self.dims, self._part.halo, strict=True))

    @property
    def periodic(self) -> tuple[str, ...]:
        """The dimensions that wrap round."""
        return tuple(self.dims[axis] for axis in sorted(self._part.periodic))

    @property
    def gaps(self) -> bool:
        """Whether there may be cells that no rank owns."""
        return self._gaps

    @functools.cached_property
    def local_shape(self) -> Any:
        """The shape of this rank's box with its ghost cells, or a list with that of each box."""
        return self._as_given([*map(tuple, self._part.block_sizes.tolist())])

    @functools.cached_property
    def interior(self) -> Any:
        """The slices that take the box out of a block with ghost cells, or a list of them."""
        lows = [low for low, _ in self._part.halo]
        return self._as_given([(*map(slice, lows, s),) for s in (self._part.sizes + lows).tolist()])

    def _as_given(self, each: list[Any]) -> Any:
        return each if self._is_list else each[0]

    def __repr__(self) -> str:
        axes = ", ".join(f"{dim}: {n}" for dim, n in zip(self.dims, self.shape, strict=True))
        boxes = self._part.cells
        cells = ", ".join(
            f"{i.start}:{i.stop}" if isinstance(i, range) else f"{len(i)} indices"
            for box in boxes[:1]
            for i in box
        )
        held = f"[{cells}]" if len(boxes) == 1 else f"{len(boxes)} boxes"
        return f"<Layout ({axes}); rank {self.comm.rank} of {self.comm.size} has {held}>"

    def load(
        self,
        source: Sources,
        name: str | None = None,
        *,
        dims: _Dims = None,
        out: Any = None,
        fill: Any = 0,
        select: Any = None,
        sel: Mapping[str, Any] | None = None,
        dtype: Any = None,
        decode: bool | Literal["mask"] = True,
        concat: Concat = None,
        stack: str | None = None,
        format: str | None = None,
        **options: Any,
    ) -> Any:
        """Read this rank's part of a variable, with its ghost cells and corners. Collective.

        The result is a NumPy array, or a list with one for each box if the part is a list.
        Dimensions that the layout lacks are whole. A coordinate that both the layout and the
        variable have must be the same in both.

        Parameters
        ----------
        source, name, select, sel, dtype, decode, concat, stack, format, **options
            As in `slabio.load`. What is selected must have the layout's lengths.
        dims
            The dimensions of the result. If they are the variable's in another order, it is
            transposed; otherwise they rename its axes. By default they are the variable's, or the
            layout's if the shapes are equal.
        out
            A NumPy array to read into and return, or one for each box. Values are cast to its type.
            Integers with missing cells are returned as a masked view of it.
        fill
            The value of ghost cells beyond an edge that does not wrap. In `out` they are kept.

        Examples
        --------
        >>> slabio.save(np.array([[1, 2], [3, 4]]), "steps.npy")
        >>> line = slabio.Layout((2,), dims=["x"], halo=1)
        >>> line.load("steps.npy", select=1, fill=-9)
        array([-9,  3,  4, -9])
        >>> line.load("steps.npy", dims=("time", "x"))
        array([[0, 1, 2, 0],
               [0, 3, 4, 0]])
        """
        team, given = self._team, list[Array]()

        def wanted_type() -> Any:
            given[:] = () if out is None else self._each(out, "out")
            return _type_of(given, dtype) if given else dtype

        def make() -> Request:
            others = options | {"sel": sel}
            return Request.of(source, name, wanted_type(), decode, concat, stack, format, others)

        def read(choose: Callable[[], Labelled]) -> Any:
            stored, names, order = team.from_root(lambda: self._locate(choose(), dims, request))
            schema = stored.schema
            geometry = self._parts.geometry(names, tuple(schema.shape[axis] for axis in order))
            make_blocks = partial(self._blocks, geometry, schema.dtype, given, fill)
            blocks = self._parts.read(stored, order, geometry, make_blocks)
            return self._as_given([masked(block, schema) for block in given or blocks])

        with activity.call("Layout.load", source, team), team.together():
            if 0 < len(busy := self._parts.busy_ranks) < team.size:
                dtype = team.from_root(wanted_type, busy[0])  # The others have no ``out=``.
            request = agree_on(team, make, select=select, layout=self.shape, dims=dims)
            return read_latest(team, request, select, read)

    def _locate(
        self, variable: Labelled, dims: _Dims, request: Request
    ) -> tuple[Source, tuple[str, ...], list[int]]:
        """Check a variable against the layout, and look up its chunks.

        Return it with the dimensions of the blocks, and for each the variable's axis.
        """
        schema, what = variable.source.schema, f"{request.label}: {variable.name or 'the array'}"
        names = self._dims_of(schema) if dims is None else _names(dims)
        is_permuted = sorted(names) == sorted(schema.dims) and schema.has_named_dims
        order = [*(map(schema.dims.index, names) if is_permuted else range(schema.ndim))]
        shape, own = (
            tuple(schema.shape[a] for a in order),
            dict(zip(self.dims, self.shape, strict=True)),
        )
        try:
            if len(names) != schema.ndim:
                raise ValueError("dims= must name each axis of the variable")
            if unequal := [d for d, n in zip(names, shape, strict=True) if own.get(d, n) != n]:
                raise ValueError(f"they differ along {unequal[0]!r}")
            self._parts.geometry(names, shape)
        except ValueError as error:
            raise ValueError(
                f"{what} has the dimensions {schema.dims} and shape {schema.shape}, but the "
                f"layout has {self.dims} and {self.shape}: {error}"
            ) from None
        coords = self._coords_of(names)
        for key in coords.keys() & variable.coords.keys():
            _check_coordinate(coords[key], variable.coords[key], f"{request.label}: {key}")
        return variable.located(), names, order

    def _dims_of(self, schema: Schema) -> tuple[str, ...]:
        """Return the dimensions as which a variable is loaded by default."""
        are_named = schema.has_named_dims and self.dims != default_dims(len(self.shape))
        if schema.shape == self.shape:
            pairs = zip(schema.dims, self.dims, strict=True)
            if not (are_named and any(a != b and a in self.dims for a, b in pairs)):
                return self.dims
        return schema.dims if are_named else self.dims

    def _blocks(
        self, geometry: FieldGeometry, dtype: np.dtype[Any], given: list[Array], fill: Any
    ) -> list[Array]:
        """Return the blocks to read into: the `given` ones, or new ones with their outer ghosts."""
        part, shapes, axes = self._part, geometry.block_shapes, geometry.form.axes
        for block, shape in zip(given, shapes, strict=False):
            if block.shape != shape:
                raise ValueError(f"out has shape {block.shape}, not the local_shape {shape}")
        if given:
            return [*map(np.asarray, given)]
        check_fits((int(np.prod(shapes, -1).sum()),), dtype)
        blocks = [np.empty(shape, dtype) for shape in shapes]
        outside = [(n, axes.index(axis), cells) for n, axis, cells in part.outside if axis in axes]
        # A box that is empty only along axes that the field lacks has a block, but no cells.
        outside += [(int(n), 0, slice(None)) for n in np.flatnonzero(~part.block_sizes.all(1))]
        value = _fill_value(fill, dtype) if outside or any(map(any, part.halo)) else None
        for number, axis, cells in outside:
            blocks[number][(*[slice(None)] * axis, cells)] = value
        return blocks

    def _coords_of(self, dims: tuple[str, ...]) -> dict[str, Coordinate]:
        """Return those of the layout's coordinates that fit a field."""
        if dims is self._dims:
            return dict(self._coords)
        return {name: coord for name, coord in self._coords.items() if set(coord.dims) <= set(dims)}

    def _each(self, blocks: Any, what: str) -> list[Any]:
        """Return the argument `what` as a list with an item for each box."""
        if not self._is_list:
            return [blocks]
        if len(blocks) != (count := len(self._part.cells)):
            raise ValueError(f"{what} needs an array for each of {count} boxes, not {len(blocks)}")
        return list(blocks)

    @overload
    def wrap(
        self,
        block: dict[str, Any],
        *,
        dims: _Dims = ...,
        attrs: Attrs | None = ...,
        coords: Mapping[str, Any] | None = ...,
    ) -> dict[str, DistArray]: ...
    @overload
    def wrap(
        self,
        block: Array | Sequence[Any],
        *,
        name: str | None = ...,
        dims: _Dims = ...,
        attrs: Attrs | None = ...,
        coords: Mapping[str, Any] | None = ...,
    ) -> DistArray: ...
    def wrap(
        self,
        block: Any,
        *,
        name: str | None = None,
        dims: _Dims = None,
        attrs: Attrs | None = None,
        coords: Mapping[str, Any] | None = None,
    ) -> DistArray | dict[str, DistArray]:
        """Return the `DistArray` of this rank's block or blocks, for `save` or a `Writer`.

        Where each rank has one box and their owned cells form a grid, its ``local`` is a view of
        the block and no message is sent. Otherwise the call is collective, and copies the cells
        into slabs.

        Parameters
        ----------
        block
            The part, with its ghost cells or without; for a list of boxes, a sequence of blocks.
            Or a dict of fields by name, which share their messages and give a dict. Its values may
            also be ``(dims, block)`` or ``(dims, block, attrs)``.
        dims
            The dimensions of the block, by default the layout's.
        name, attrs, coords
            Labels, as in `from_local`. The coordinates join the layout's. Each has the values of
            the whole array, or is itself a result of `wrap`. Each field of a dict gets those
            coordinates whose dimensions it has.

        Examples
        --------
        >>> mesh = slabio.Layout((3,), ([2, 0, 1],), dims=["cell"])
        >>> mesh.wrap(np.array([30, 10, 20])).gather()
        array([10, 20, 30])
        >>> fields = {"h": np.zeros(3), "u": (("cell", "level"), np.zeros((3, 5)))}
        >>> mesh.wrap(fields, coords={"lat": mesh.wrap(np.array([62.0, 60.0, 61.0]))})["u"]
        <DistArray 'u' (cell: 3, level: 5) float64, split=0; rank 0 of 1 holds [0:3, 0:5]>
          lat (cell: 3) float64
        """
        if not isinstance(block, dict):
            if self._parts.saved is None:
                return self._viewed((block, dims, name, attrs), coords)
            return self._copied(lambda: [_Given(block, dims, name, attrs)], coords)[0]

        def fields() -> list[_Given]:
            if name is not None:
                raise TypeError("the keys of a dict are the names of its fields; pass no name=")
            return [_given(key, value, dims, attrs) for key, value in block.items()]

        if self._parts.saved is None:
            arrays = [self._viewed(field, coords, is_shared=True) for field in fields()]
        else:
            arrays = self._copied(fields, coords, is_shared=True)
        for key in coords or ():
            if not any(key in a.coords or key in a._labels.split_coords for a in arrays):
                raise ValueError(
                    f"no field has the dimensions of the coordinate {key!r}; give it as (dims, "
                    "values)"
                )
        return dict(zip(block, arrays, strict=True))

    def _viewed(
        self,
        given: tuple[Any, _Dims, str | None, Attrs | None],
        coords: Mapping[str, Any] | None,
        is_shared: bool = False,
    ) -> DistArray:
        """`wrap` where the owned cells are the slab. A solver calls it for each field and step."""
        block, dims, name, attrs = given
        if self._is_list or not (type(block) is np.ndarray and block.dtype in PLAIN_TYPES):
            (block,) = self._as_arrays(block)
        geometry, names = self._own_geometry, self._dims if dims is None else _names(dims)
        if dims is not None or block.ndim != len(names):
            geometry = self._parts.geometry(names, self._shape_of(names, block))
        labels = self._labels(name, names, attrs, geometry.form.shape, coords, is_shared)
        return DistArray(geometry.slab_in(block), geometry.partition, labels, self._comm)

    def _copied(
        self,
        listed: Callable[[], list[_Given]],
        coords: Mapping[str, Any] | None,
        *,
        is_shared: bool = False,
    ) -> list[DistArray]:
        """`wrap` where the cells must be copied into slabs. Collective."""
        team, parts = self._team, self._parts
        checked: list[tuple[_Given, tuple[str, ...], list[Array]]] = []
        traits: list[_Traits] = []
        fields: list[FieldArrays] = []
        labelled: list[tuple[Partition, Labels]] = []

        def check() -> list[_Traits]:
            for given in () if checked else listed():
                dims = self._dims if given.dims is None else _names(given.dims)
                checked.append((given, dims, self._as_arrays(given.blocks)))
            return [(b[0].dtype, self._shape_of(dims, b[0])) for _, dims, b in checked if b]

        def facts() -> dict[str, Any]:
            found: dict[str, Any] = {"the fields": [g.name for g, _, _ in checked if is_shared]}
            for (given, dims, _), (dtype, shape) in zip(checked, traits, strict=False):
                field = given.name if is_shared else "the field"
                found[f"the type, dimensions and shape of {field}"] = dtype, dims, shape
            return found

        def start() -> tuple[Passage, int, int]:
            traits[:], is_masked = check() or traits, False
            if checked and not parts.busy_ranks:
                raise ValueError("no rank has a block, so the type of the field is unknown")
            for (given, dims, blocks), (dtype, shape) in zip(checked, traits, strict=False):
                geometry = parts.geometry(dims, shape)
                form = FieldForm(geometry.form.axes, shape, geometry.has_halo(blocks))
                slab = allocate(geometry.slab_shape, dtype)
                if parts.slab_has_gaps:
                    slab[...] = with_fill(Schema((), dtype, ()))[1]
                fields.append(FieldArrays(form, blocks, slab))
                labels = self._labels(given.name, dims, given.attrs, shape, coords, is_shared)
                labelled.append((geometry.partition, labels))
                is_masked |= dtype.kind in "iu" and np.ma.MaskedArray in map(type, blocks)
            named = [(given.name if is_shared else None, dims) for given, dims, _ in checked]
            types = [(dtype.descr if dtype.names else dtype.str, shape) for dtype, shape in traits]
            assert parts.saved is not None
            passage = Passage(parts.saved, fields, to_slab=True)
            return passage, is_masked, zlib.crc32(repr((types, named)).encode())

        with team.together():
            if 0 < len(parts.busy_ranks) < team.size:  # The others cannot tell types or lengths.
                traits[:] = team.from_root(check, parts.busy_ranks[0])
            passage, is_masked, is_alike = team.vote(start)
            if not is_alike:
                team.same(facts)
            passage.finish()
            pairs = zip(parts.masked_slabs(fields, exchange=bool(is_masked)), labelled, strict=True)
            return [DistArray(slab, *labels, self._comm) for slab, labels in pairs]

    def _labels(
        self,
        name: str | None,
        dims: tuple[str, ...],
        attrs: Attrs | None,
        shape: Shape,
        coords: Mapping[str, Any] | None,
        is_shared: bool,
    ) -> Labels:
        """Return the labels of a field. Of `coords` that are shared, it takes those that fit it."""
        found, split = self._coords_of(dims), {}
        if coords and is_shared:
            coords = {k: c for k, c in coords.items() if set(dims_of_coord(k, c)) <= set(dims)}
        if coords or not (name is None or type(name) is str):
            own = make_labels(shape, None, name, dims, None, coords)
            split = dict(own.split_coords)
            found = {key: c for key, c in (found | dict(own.coords)).items() if key not in split}
        attrs, has_range = dict(attrs or ()), gives_range(attrs)
        return Labels(name, dims, attrs, found, is_range_given=has_range, split_coords=split)

    def _as_arrays(self, given: Any) -> list[Array]:
        """Return the blocks of a field as NumPy arrays of one type."""
        blocks = self._each(given, "wrap")
        types = {block.dtype if type(block) is np.ndarray else None for block in blocks}
        if not types <= PLAIN_TYPES:
            blocks = [*map(as_block, blocks)]
            types = {block.dtype for block in blocks}
        if len(types) > 1:
            raise ValueError(f"the blocks of a field differ in type: {sorted(map(str, types))}")
        return blocks

    def _shape_of(self, dims: tuple[str, ...], block: Array) -> Shape:
        """Return the global shape of the field that has this block."""
        if block.ndim != len(dims):
            raise ValueError(
                f"the block has shape {block.shape}, which does not fit the dimensions {dims}; "
                "name its own in dims="
            )
        if dims is self._dims:
            return self._part.shape
        return tuple(map(dict(zip(self._dims, self.shape, strict=True)).get, dims, block.shape))


def _names(dims: str | Sequence[str]) -> tuple[str, ...]:
    names = (dims,) if isinstance(dims, str) else tuple(dims)
    if not all(isinstance(dim, str) and dim for dim in names):
        raise ValueError(f"dims={dims!r} must give a name to each axis")
    return names


def _subscript(cells: Indices) -> tuple[Any, ...]:
    return tuple(slice(i.start, i.stop) if isinstance(i, range) else i.copy() for i in cells)


def _given(name: str, value: Any, dims: _Dims, attrs: Attrs | None) -> _Given:
    """Parse one item of a dict of fields, for which `dims` and `attrs` are the defaults."""
    if isinstance(value, tuple) and len(value) in (2, 3) and names_dims(*value[:2]):
        return _Given(value[1], value[0], name, {**(attrs or {}), **dict(*value[2:])})
    return _Given(value, dims, name, attrs)


def _type_of(blocks: Sequence[Any], dtype: Any) -> np.dtype[Any]:
    """Validate the arrays of ``out=``, and return their type."""
    for block in blocks:
        if not isinstance(block, np.ndarray) or not block.dtype.isnative:
            raise TypeError("out must be a NumPy array in native byte order")
        if not block.flags.writeable:
            raise ValueError("out is read-only")
        if block.dtype != (dtype := block.dtype if dtype is None else parse_dtype(dtype)):
            raise ValueError(f"out has the type {block.dtype}, not dtype={str(dtype)!r}")
    return parse_dtype(dtype)


def _check_coordinate(own: Coordinate, stored: Source, what: str) -> None:
    """Raise `ValueError` unless a file's coordinate is the layout's, but for rounding."""
    if not own.dims:  # A scalar, such as a time, says nothing about which cell is which.
        return
    stored = stored if stored.schema.is_decoded else decoded(stored, what)
    item, schema = coordinate_item(own), stored.schema
    recount, values, found = recount_into(item, schema, what), np.asarray(item.local), read(stored)
    values = values if recount is None else recount(values)
    if sorted(own.dims) == sorted(schema.dims):
        found = found.transpose([*map(schema.dims.index, own.dims)])
    if values.shape == found.shape and values.dtype.kind == found.dtype.kind == "f":
        values = np.where(np.isnan(found), np.nan, values)  # A run with gaps has saved none there.
    if not are_close(values, found):
        shown = partial(np.array2string, threshold=6, edgeitems=2, separator=", ")
        raise ValueError(
            f"{what} has the values {shown(found.ravel())}, but the layout has "
            f"{shown(values.ravel())}; select the layout's cells in its order, or load with a "
            "layout that lacks this coordinate"
        )


def _fill_value(fill: Any, dtype: np.dtype[Any]) -> Array:
    """Cast `fill` to the type of the block. The default, 0, also stands for empty text."""
    if type(fill) is int and not fill:
        return np.array("", object) if dtype.kind == "O" else np.zeros((), dtype)
    if np.ndim(fill):
        raise ValueError(f"fill must be one value, not {fill!r}")
    return Cast("fill", exact=dtype.kind in "biu").to(np.asarray(fill), dtype)
