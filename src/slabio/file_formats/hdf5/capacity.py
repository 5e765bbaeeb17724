"""What an HDF5 file can hold."""

from __future__ import annotations

from typing import Any

import h5py
import numpy as np

from slabio.file_formats.capacity import Capacity
from slabio.file_formats.hdf5.attributes import check_name, storable
from slabio.schema import Schema


def ragged_type(dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    """Return the element type of a variable-length array type, and None for any other type."""
    found = h5py.check_vlen_dtype(dtype)
    return found if isinstance(found, np.dtype) else None


def holds_references(dtype: np.dtype[Any]) -> bool:
    """Tell whether a type holds object references, which mean nothing in another file."""
    if dtype.names:
        return any(holds_references(dtype[name].base) for name in dtype.names)
    if (inner := ragged_type(dtype)) is not None:
        return holds_references(inner)
    return h5py.check_ref_dtype(dtype) is not None


def stored_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dataset type for values of `dtype`, or raise `TypeError` if HDF5 has none."""
    if dtype.kind in "biufc":
        return dtype
    if holds_references(dtype):
        raise TypeError("no other file can resolve a reference")
    if dtype.kind in "OUT" and ragged_type(dtype) is None:
        dtype = h5py.string_dtype()
    try:
        h5py.h5t.py_create(dtype, logical=True)
    except TypeError:
        raise TypeError(f"HDF5 has no type for {dtype}") from None
    return dtype


class Hdf5Capacity(Capacity):
    def check_variable(self, name: str, schema: Schema, is_label: bool) -> None:
        check_name(name, "a variable")
        stored_type(schema.dtype)

    def check_group(self, name: str) -> None:
        check_name(name, "a group")

    def check_attribute(self, name: str, value: Any) -> None:
        check_name(name, "an attribute")
        stored_type(np.asarray(storable(value, netcdf=False)).dtype)
