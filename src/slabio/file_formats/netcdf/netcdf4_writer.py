"""Writing netCDF-4, which is HDF5 whose dimensions are numbered dimension scales.

Going through h5py keeps one HDF5 library on the file, and puts every write under the undo log.
"""

from __future__ import annotations

import itertools
import posixpath
from collections.abc import Mapping
from typing import Any, NamedTuple

import h5py
import numpy as np

from slabio.cf.missing import DEFAULT_FILLS
from slabio.cf.references import places_of
from slabio.engine.commit.transaction import Stage
from slabio.engine.sink import Sink
from slabio.engine.storage.files import FileVersion
from slabio.file_formats.base import Plan
from slabio.file_formats.capacity import Capacity
from slabio.file_formats.hdf5.access import has_link
from slabio.file_formats.hdf5.attributes import create_attr, storable
from slabio.file_formats.hdf5.original import put_in_order
from slabio.file_formats.hdf5.scales import (
    DIMENSION_ID,
    NOT_A_COORDINATE,
    attach_scales,
    create_placeholder,
    dimension_length,
    is_bare,
    is_scale,
    make_dimension,
    number_of,
    users_of,
)
from slabio.file_formats.hdf5.types import name_of, ragged_type, stored_type
from slabio.file_formats.hdf5.writer import Hdf5Writer
from slabio.file_formats.netcdf import HIDDEN_ATTRS
from slabio.file_formats.netcdf.dimensions import (
    Dimension,
    inherited_outline,
    next_ids,
    number_all_scales,
)
from slabio.file_formats.netcdf.model import (
    RECODED,
    ClassicModel,
    check_name,
    check_names,
)
from slabio.geometry.index import Shape
from slabio.schema import Attrs, Schema, group_of, leaf_of
from slabio.structs import replace

_CLASSIC = ClassicModel(
    "netCDF-4 classic model",
    1,
    "make a full netCDF-4 copy with slabio.convert and "
    'netcdf_format="netcdf4", which has no such limit',
)


class _Scale(NamedTuple):
    """A netCDF dimension: its scale, whether it is unlimited, and its id."""

    scale: h5py.Dataset
    grows: bool
    number: int | None
    is_resized: bool
    """Whether the scale is a placeholder that must grow with the variables."""

    @classmethod
    def of(cls, scale: h5py.Dataset) -> _Scale:
        limits = scale.maxshape
        return cls(scale, limits[0] is None, number_of(scale), limits == (None,) and is_bare(scale))


class NetcdfWriter(Hdf5Writer):
    """An HDF5 writer that also keeps netCDF-4's conventions for dimensions and types."""

    netcdf = True

    def __init__(self, stage: Stage, plan: Plan) -> None:
        check_names(plan, stage.path)
        if plan.origin is None or plan.origin.version is not None:  # Else they are hidden already.
            _check_visible(plan, stage.path)
        self._next_id = 0 if plan.existing is None else next_ids.get(FileVersion.of(stage.path))
        super().__init__(stage, plan)
        self._is_classic = False
        self._inherited: dict[str, Dimension] = {}
        """The dimensions of a classic file that is copied. Their order gives their ids."""
        self._bare_scales: dict[str, list[tuple[int, h5py.Dataset]]] = {}

    def lay_out(self) -> Mapping[str, Sink]:
        if self.original is not None:
            self._next_id = None
            if "_nc3_strict" in self.original.h5.attrs and _fits_classic_model(self.plan):
                self.original.omitted.clear()
                self._is_classic = True
        elif self.plan.existing is not None and "_nc3_strict" in self.h5.attrs:
            self._is_classic = True
            _CLASSIC.check(self.plan, self.path)
        elif self.plan.origin is not None:
            return self._lay_out_as_classic_source()
        return super().lay_out()

    def _lay_out_as_classic_source(self) -> Mapping[str, Sink]:
        """Lay out the copy of a classic file, with all its dimensions and in its order."""
        self._inherited, order = inherited_outline(self.plan)
        self._next_id = len(self._inherited)
        sinks = super().lay_out()
        for dim, (length, grows) in self._inherited.items():
            if not is_scale(self.h5.get(dim)):
                self._new_dimension("", dim, length, grows)
        ranks = {name.encode(): rank for rank, name in enumerate(order)}
        ranks |= {NOT_A_COORDINATE.encode() + leaf: rank for leaf, rank in ranks.items()}
        put_in_order(self.h5.id, ranks)
        return sinks

    def _write_attrs(self, node: h5py.HLObject, attrs: Attrs) -> None:
        super()._write_attrs(
            node, _CLASSIC.narrowed(attrs, self.path) if self._is_classic else attrs
        )

    def finish(self) -> None:
        super().finish()
        if self._next_id is not None:
            next_ids.put(FileVersion.of(self._output.path), self._next_id)

    def define(self, created: Mapping[str, Schema]) -> None:
        if self.plan.existing is None and self.original is None:
            provenance = f"version=2,slabio=1,hdf5={h5py.version.hdf5_version}"
            create_attr(self.group(""), "_NCProperties", np.array(provenance, "S"))
        if not created:
            return
        # A dimension can grow for all its variables or for none, and an empty one always can.
        self._growing = {
            (group_of(name), dim)
            for name, schema in created.items()
            for dim, n in zip(schema.dims, schema.shape, strict=True)
            if dim in schema.unlimited or not n
        }
        by_depth = sorted(created, key=lambda name: name.count("/"))
        self._define_types({name: created[name] for name in by_depth})
        for name in by_depth:
            if created[name].dims == (leaf_of(name),):
                self._define_coordinate(name, created[name])
        # The variables of a group share the search for each dimension.
        dimensions: dict[tuple[str, str, int], _Scale] = {}
        along: dict[str, list[_Scale]] = {}
        for name in (name for name in by_depth if name not in self.datasets):
            along[name] = []
            for dim, length in zip(created[name].dims, created[name].shape, strict=True):
                if (key := (group_of(name), dim, length)) not in dimensions:
                    dimensions[key] = _Scale.of(self._dimension(name, dim, length))
                along[name].append(dimensions[key])
        attach_scales(
            (self._define_variable(name, schema, along[name]), [d.scale for d in along[name]])
            for name, schema in created.items()
            if name in along
        )
        if self._is_classic and self.original is None:
            self._check_unlimited(created)

    def find(self, name: str) -> h5py.Dataset:
        return super().find(other if (other := _not_a_coordinate(name)) in self.h5 else name)

    def stored_type(self, schema: Schema) -> np.dtype[Any]:
        return schema.dtype if self._has_user_type(schema) else _atomic_type(schema.dtype)

    def fill_value(self, schema: Schema) -> Any:
        # With a fill value in HDF5, netCDF4-python would mask the bytes that equal it.
        default = DEFAULT_FILLS.get(schema.dtype.str[1:]) if schema.dtype.itemsize > 1 else None
        return default if schema.fill_value is None else schema.fill_value

    def resize_dimensions(self, shapes: Mapping[str, Shape]) -> None:
        """Resize the placeholder dataset of each dimension that has no coordinate variable."""
        lengths: dict[h5py.Dataset, int] = {}
        for name, shape in shapes.items():
            if name not in self._bare_scales:
                listed = enumerate(self.datasets[name].attrs.get("DIMENSION_LIST", ()))
                self._bare_scales[name] = [
                    (axis, scale)
                    for axis, references in listed
                    if self.datasets[name].maxshape[axis] is None
                    for scale in (self.h5[reference] for reference in references)
                    if is_bare(scale) and scale.maxshape == (None,)
                ]
            for axis, scale in self._bare_scales[name]:
                lengths[scale] = max(lengths.get(scale, 0), shape[axis])
        for scale, length in lengths.items():
            if len(scale) != length:
                scale.resize((length,))

    def _has_user_type(self, schema: Schema) -> bool:
        return not self._is_classic and _is_user_type(schema)

    def _define_types(self, created: Mapping[str, Schema]) -> None:
        if typed := {name: s for name, s in created.items() if self._has_user_type(s)}:
            taken = {part for name, s in created.items() for part in (*name.split("/"), *s.dims)}
            for name, schema in typed.items():
                _commit(self.group(group_of(name)), str(schema.type_name), schema.dtype, taken)

    def _check_unlimited(self, created: Mapping[str, Schema]) -> None:
        """Enforce the classic model's one unlimited dimension, which must be the first axis."""
        members = (self.h5.get(name) for name in self.h5)
        count = sum(is_scale(node) and node.maxshape[:1] == (None,) for node in members)
        for name, schema in created.items():
            for axis, limit in enumerate(self.find(name).maxshape):
                if limit is None and (axis or count > 1):
                    raise _CLASSIC.not_unlimited(schema.dims[axis], f"{self.path}: {name}")

    def _number_old_scales(self) -> int:
        """Make sure that every scale has an id, and return the next free one."""
        if self._next_id is None:
            self._next_id = number_all_scales(self.h5)
        return self._next_id

    def _new_id(self, name: str) -> int:
        if name in self._inherited:
            return list(self._inherited).index(name)
        number = self._number_old_scales()
        self._next_id = number + 1
        return number

    def _at(self, name: str) -> Any:
        """Return the object of this full name, or None. Asking is far cheaper than failing."""
        return self.h5.get(name) if "/" in name or has_link(self.group(""), name) else None

    def _define_coordinate(self, name: str, schema: Schema) -> None:
        """Create a coordinate variable as its dimension's scale, replacing any placeholder."""
        bare, users = self._at(name), []
        grows = (group_of(name), leaf_of(name)) in self._growing
        if is_bare(bare):
            self._check_length(bare, name, leaf_of(name), schema.shape[0])
            self._number_old_scales()
            number, grows = bare.attrs[DIMENSION_ID], bare.maxshape == (None,)
            users = list(users_of(bare))
            del self.h5[name]
        else:
            number = self._new_id(name)
        unlimited = frozenset(schema.dims if grows else ())
        scale = self.create(name, replace(schema, unlimited=unlimited))
        scale.make_scale(leaf_of(name))
        make_dimension(scale, number, users)

    def _dimension(self, name: str, dim: str, length: int) -> h5py.Dataset:
        """Return the nearest dimension of this name if it fits, or else a new one in the group."""
        own = posixpath.join(group_of(name), dim)
        for place in places_of(dim, name):
            scale = self._at(place)
            if is_scale(scale):
                if place == own:
                    self._check_length(scale, name, dim, length)
                if dimension_length(scale, len(scale)) == length:
                    return scale
                break
        grows = (group_of(name), dim) in self._growing
        return self._new_dimension(group_of(name), dim, length, grows)

    def _new_dimension(self, path: str, dim: str, length: int, grows: bool) -> h5py.Dataset:
        """Create a dimension without a coordinate in the group `path`."""
        group, number = self.group(path), self._new_id(posixpath.join(path, dim))
        if has_link(group, dim):
            group.move(dim, NOT_A_COORDINATE + dim)
        make_dimension(scale := create_placeholder(group, dim, length, grows), number)
        return scale

    def _check_length(self, scale: h5py.Dataset, name: str, dim: str, length: int) -> None:
        if (stored := dimension_length(scale, len(scale))) != length:
            raise ValueError(
                f"{self.path}: the dimension {dim!r} has length {stored}, but {length} in {name!r}"
            )

    def _define_variable(self, name: str, schema: Schema, dims: list[_Scale]) -> h5py.Dataset:
        unlimited = frozenset(n for n, dim in zip(schema.dims, dims, strict=True) if dim.grows)
        group, leaf = self.group(group_of(name)), leaf_of(name)
        if has_link(group, leaf) and is_bare(group.get(leaf)):
            leaf = NOT_A_COORDINATE + leaf
        schema = schema if unlimited == schema.unlimited else replace(schema, unlimited=unlimited)
        dataset = self.create(name, schema, leaf)
        self._bare_scales[name] = [(n, dim.scale) for n, dim in enumerate(dims) if dim.is_resized]
        if dims and all(dim.number is not None for dim in dims):
            numbers = np.array([dim.number for dim in dims], np.int32)
            create_attr(dataset, "_Netcdf4Coordinates", numbers)
        return self.release(name)


def _check_visible(plan: Plan, path: str) -> None:
    """Refuse attributes that the netCDF library would hide."""
    owners = {**plan.groups, **{name: schema.attrs for name, schema in plan.created.items()}}
    for owner, attrs in owners.items():
        if hidden := HIDDEN_ATTRS.intersection(attrs):
            raise ValueError(
                f"{path}: /{owner}: netCDF-4 keeps the attribute name {min(hidden)!r} for itself; "
                "rename the attribute"
            )


def _fits_classic_model(plan: Plan) -> bool:
    """Tell whether the copy of a file in the classic model can stay in it, and is to."""
    schemas = plan.created.values()
    growing = {dim for schema in schemas for dim in schema.unlimited}
    try:
        _CLASSIC.check(plan, "")
        _CLASSIC.narrowed(plan.groups.get("", {}), "")
    except (TypeError, ValueError):
        return False
    return len(growing) < 2 and "netcdf_format" not in plan.options


def _not_a_coordinate(name: str) -> str:
    return posixpath.join(group_of(name), NOT_A_COORDINATE + leaf_of(name))


def _atomic_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return netCDF's own type for values of `dtype`, or raise `TypeError` if it has none."""
    if dtype.str[1:] in DEFAULT_FILLS:
        return np.dtype(dtype.str)  # An enum without a named type is stored as plain integers.
    if dtype.kind in "OUTS" and ragged_type(stored_type(dtype)) is None:
        # netCDF has single characters and strings of any length, and nothing between.
        return stored_type(np.dtype(object))
    remedy = "use Zarr" if dtype.kind in "Mm" else "pass dtype=, or use HDF5 or Zarr"
    raise TypeError(f"netCDF has no type for {dtype}; {remedy}")


def _is_user_type(schema: Schema) -> bool:
    """Whether the variable has a named type that netCDF can describe."""
    dtype = schema.dtype
    if schema.type_name is None:
        return False
    if dtype.names:
        members = [dtype[name].base for name in dtype.names]
    elif (inner := ragged_type(dtype)) is not None:
        members = [inner]
    else:
        return h5py.check_enum_dtype(dtype) is not None
    return all(m.kind in "iuf" and m.str[1:] in DEFAULT_FILLS and not m.metadata for m in members)


def _commit(group: h5py.Group, name: str, dtype: np.dtype[Any], taken: set[str]) -> None:
    """Store `dtype` in `group` under `name`, unless an equal type is there or in a group above.

    The library finds a variable's type by comparing. `taken` are names that are not free.
    """
    if name_of(group, h5py.h5t.py_create(dtype, logical=True)) is None:
        names = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))
        group[next(n for n in names if n not in group and n not in taken)] = dtype


class Netcdf4Capacity(Capacity):
    def check_variable(self, name: str, schema: Schema, is_label: bool) -> None:
        for part in (*name.split("/"), *schema.dims):
            check_name(part)
        if schema.dtype.kind not in RECODED and not _is_user_type(schema):
            _atomic_type(schema.dtype)

    def check_group(self, name: str) -> None:
        for part in name.split("/"):
            check_name(part)

    def check_attribute(self, name: str, value: Any) -> None:
        check_name(name)
        storable(value, netcdf=True)
