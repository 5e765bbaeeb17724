"""Writing netCDF-4, which is HDF5 whose dimensions are numbered dimension scales.

Going through h5py keeps one HDF5 library on the file, and puts every write under the journal.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import h5py
import numpy as np

from slabio.formats.conventions import places_of
from slabio.formats.hdf5.attributes import NETCDF_TYPES
from slabio.formats.hdf5.inspection import BARE_DIMENSION, NOT_A_COORDINATE
from slabio.formats.hdf5.writer import Hdf5Writer
from slabio.geometry.index import Shape
from slabio.schema import Schema, group_of, leaf_of

_LEGAL_NAME = re.compile(r"[\w\x80-\U0010ffff]([^\x00-\x1f/\x7f]*[^\x00-\x20/\x7f])?")
_NUMBER = "_Netcdf4Dimid"


class NetcdfWriter(Hdf5Writer):
    netcdf = True

    def define(self, created: Mapping[str, Schema]) -> None:
        if self.plan.existing is None:
            provenance = f"version=2,slabio=1,hdf5={h5py.version.hdf5_version}"
            self.h5.attrs["_NCProperties"] = np.bytes_(provenance)
        if not created:
            return
        self._check_names(created)
        self._numbers = self._highest_number() + 1
        # A dimension can grow for all its variables or for none, and an empty one always can.
        self._growing = {
            (group_of(name), dim)
            for name, schema in created.items()
            for dim, n in zip(schema.dims, schema.shape, strict=True)
            if dim in schema.unlimited or not n
        }
        by_depth = sorted(created, key=lambda name: name.count("/"))
        for name in by_depth:
            if created[name].dims == (leaf_of(name),):
                self._define_coordinate(name, created[name])
        scales = {
            name: [self._dimension(name, *axis) for axis in zip(s.dims, s.shape, strict=True)]
            for name in by_depth
            if name not in self.datasets and (s := created[name])
        }
        for name, schema in created.items():
            if name in scales:
                self._define_variable(name, schema, scales[name])

    def find(self, name: str) -> h5py.Dataset:
        return super().find(other if (other := _not_a_coordinate(name)) in self.h5 else name)

    def stored_type(self, name: str, schema: Schema) -> np.dtype[Any]:
        if schema.dtype.kind not in "OUTS" and schema.dtype.str[1:] not in NETCDF_TYPES:
            raise TypeError(
                f"{self.path}: netCDF has no type for {schema.dtype}, that of {name!r}; "
                + ("use Zarr" if schema.dtype.kind in "Mm" else "pass dtype=, or use HDF5 or Zarr")
            )
        # An enumeration would need a named type beside it; its values are plain integers.
        dtype = np.dtype(schema.dtype.str) if schema.dtype.kind in "iu" else schema.dtype
        return super().stored_type(name, replace(schema, dtype=dtype))

    def fill_value(self, schema: Schema) -> Any:
        default = NETCDF_TYPES.get(schema.dtype.str[1:]) or None
        return default if schema.fill_value is None else schema.fill_value

    def resize(self, name: str, shape: Shape) -> None:
        super().resize(name, shape)
        dataset = self.datasets[name]
        for length, references in zip(shape, dataset.attrs.get("DIMENSION_LIST", ()), strict=False):
            for scale in (self.h5[reference] for reference in references):
                if _is_bare(scale) and scale.maxshape == (None,) and len(scale) < length:
                    scale.resize((length,))

    def _check_names(self, created: Mapping[str, Schema]) -> None:
        for name, schema in created.items():
            for part in (*name.split("/"), *schema.dims, *schema.attrs):
                if (
                    not isinstance(part, str)
                    or not _LEGAL_NAME.fullmatch(part)
                    or len(part.encode()) > 255
                ):
                    raise ValueError(f"{self.path}: netCDF does not allow the name {part!r}")

    def _highest_number(self) -> int:
        numbers = [-1]
        self.h5.visititems(lambda _, node: numbers.append(int(node.attrs.get(_NUMBER, -1))))
        return max(numbers)

    def _number(self, scale: h5py.Dataset, label: str, number: int | None = None) -> None:
        scale.make_scale(label)
        scale.attrs[_NUMBER] = np.int32(self._numbers if number is None else number)
        self._numbers += number is None

    def _define_coordinate(self, name: str, schema: Schema) -> None:
        """A coordinate is its dimension's scale, so it takes the place of a bare one."""
        bare, users, number = self.h5.get(name), [], None
        grows = (group_of(name), leaf_of(name)) in self._growing
        if isinstance(bare, h5py.Dataset) and _is_bare(bare):
            self._check_length(bare, name, leaf_of(name), schema.shape[0])
            number, grows = bare.attrs.get(_NUMBER), bare.maxshape == (None,)
            users = [(self.h5[ref], axis) for ref, axis in bare.attrs.get("REFERENCE_LIST", ())]
            for user, axis in users:
                user.dims[axis].detach_scale(bare)
            del self.h5[name]
        unlimited = frozenset(schema.dims if grows else ())
        scale = self.datasets[name] = self.create(name, replace(schema, unlimited=unlimited))
        self._number(scale, leaf_of(name), number)
        for user, axis in users:
            user.dims[axis].attach_scale(scale)

    def _dimension(self, name: str, dim: str, length: int) -> h5py.Dataset:
        """The nearest dimension of this name if it fits, or else a new one beside the variable."""
        own = posixpath.join(group_of(name), dim)
        for place in places_of(dim, name):
            scale = self.h5.get(place)
            if isinstance(scale, h5py.Dataset) and scale.is_scale:
                if place == own:
                    self._check_length(scale, name, dim, length)
                if self._length(scale) == length:
                    return scale
                break
        group = self.group(group_of(name))
        if dim in group:
            group.move(dim, NOT_A_COORDINATE + dim)
        growing = (
            {"maxshape": (None,), "chunks": (1024,)}
            if (group_of(name), dim) in self._growing
            else {}
        )
        scale = group.create_dataset(dim, (length,), ">f4", track_order=True, **growing)
        self._number(scale, f"{BARE_DIMENSION}{length:10d}")
        return scale

    def _length(self, scale: h5py.Dataset) -> int:
        users = scale.attrs.get("REFERENCE_LIST", ()) if scale.maxshape[0] is None else ()
        return int(max([scale.shape[0], *(self.h5[ref].shape[axis] for ref, axis in users)]))

    def _check_length(self, scale: h5py.Dataset, name: str, dim: str, length: int) -> None:
        if (stored := self._length(scale)) != length:
            raise ValueError(
                f"{self.path}: the dimension {dim!r} has length {stored}, but {length} in {name!r}"
            )

    def _define_variable(self, name: str, schema: Schema, scales: list[h5py.Dataset]) -> None:
        pairs = zip(schema.dims, scales, strict=True)
        unlimited = frozenset(dim for dim, scale in pairs if scale.maxshape[0] is None)
        namesake = self.h5.get(name)
        is_dimension = isinstance(namesake, h5py.Dataset) and _is_bare(namesake)
        stored = _not_a_coordinate(name) if is_dimension else name
        dataset = self.datasets[name] = self.create(stored, replace(schema, unlimited=unlimited))
        for axis, scale in enumerate(scales):
            dataset.dims[axis].attach_scale(scale)
        if scales and all(_NUMBER in scale.attrs for scale in scales):
            numbers = [scale.attrs[_NUMBER] for scale in scales]
            dataset.attrs["_Netcdf4Coordinates"] = np.array(numbers, np.int32)


def _not_a_coordinate(name: str) -> str:
    return posixpath.join(group_of(name), NOT_A_COORDINATE + leaf_of(name))


def _is_bare(dataset: h5py.Dataset) -> bool:
    label = dataset.attrs.get("NAME")
    return isinstance(label, bytes) and label.startswith(BARE_DIMENSION.encode())
