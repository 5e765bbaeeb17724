"""HDF5's types as NumPy's: which can be stored, and the names under which netCDF commits them."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5t

from slabio.lru import LRU


class CellType(NamedTuple):
    """What h5py makes of a stored type."""

    dtype: np.dtype[Any]
    in_memory: h5t.TypeID
    """The type that HDF5 converts to when it reads into an array of `dtype`."""
    is_plain: bool
    """Whether the stored type is exactly NumPy's, so that the stored bytes are the values."""


_described: LRU[bytes, CellType] = LRU(256)


def cell_type(owner: h5py.h5d.DatasetID | h5py.h5a.AttrID) -> CellType:
    """Describe a dataset's or attribute's type. `TypeError` or `ValueError` if NumPy lacks it."""
    stored = owner.get_type()
    return _described.get_or_make(stored.encode(), lambda: _cell_type(stored))


def _cell_type(stored: h5t.TypeID) -> CellType:
    if (dtype := stored.dtype) == "S1":
        # netCDF's characters are declared as ending in NUL, though they have no byte left for it.
        is_plain = stored.get_strpad() != h5t.STR_SPACEPAD
    else:
        is_plain = not (dtype.hasobject or dtype.subdtype) and stored == h5t.py_create(dtype, True)
    return CellType(dtype, h5t.py_create(dtype), is_plain)


def ragged_type(dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    """Return the element type of a variable-length array type, and None for any other type."""
    found = h5py.check_vlen_dtype(dtype)
    return found if isinstance(found, np.dtype) else None


def with_true_byte_order(values: Any, dtype: np.dtype[Any]) -> Any:
    """Mend, in place, the arrays of variable length that h5py has read from the type `dtype`.

    h5py labels them as native without swapping their bytes.
    """
    for field in dtype.names or () if dtype.hasobject else ():
        with_true_byte_order(values[field], dtype[field].base)
    if (inner := ragged_type(dtype)) is not None and not inner.isnative and _leaves_unswapped():
        for cell in values.flat if values.dtype.hasobject else [values]:
            cell.byteswap(inplace=True)
    return values


@functools.cache
def _leaves_unswapped() -> bool:
    with h5py.File(io.BytesIO(), "w") as h5:
        probe = h5.create_dataset("probe", (1,), h5py.vlen_dtype(np.dtype("i4").newbyteorder()))
        probe[0] = np.array([1, 2], "i4")
        return bool(probe[0][0] != 1)


def holds_references(dtype: np.dtype[Any]) -> bool:
    """Tell whether a type holds object references, which mean nothing in another file."""
    if dtype.names:
        return any(holds_references(dtype[name].base) for name in dtype.names)
    if (inner := ragged_type(dtype)) is not None:
        return holds_references(inner)
    return h5py.check_ref_dtype(dtype) is not None


def with_references_replaced(values: Any, new: Callable[[h5py.Reference], Any]) -> Any:
    """Replace each reference among the values, in place, also within records and ragged cells."""
    if isinstance(values, h5py.Reference):
        return new(values)
    if isinstance(values, np.ndarray) and values.dtype.hasobject:
        for field in values.dtype.names or ():
            with_references_replaced(values[field], new)
        for index in () if values.dtype.names else np.ndindex(values.shape):
            values[index] = with_references_replaced(values[index], new)
    return values


def stored_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dataset type for values of `dtype`, or raise `TypeError` if HDF5 has none."""
    if dtype.kind in "biufc":
        return dtype
    if holds_references(dtype):
        raise TypeError("no other file can resolve a reference")
    if dtype.kind in "OUT" and ragged_type(dtype) is None:
        dtype = h5py.string_dtype()
    try:
        h5t.py_create(dtype, logical=True)
    except TypeError:
        raise TypeError(f"HDF5 has no type for {dtype}") from None
    return dtype


def is_user_defined(dtype: np.dtype[Any]) -> bool:
    """Tell whether netCDF gives a type a name: a compound, an enum, or arrays of any length."""
    return bool(dtype.names or h5py.check_enum_dtype(dtype)) or ragged_type(dtype) is not None


def name_of(group: h5py.Group, wanted: h5t.TypeID) -> str | None:
    """Return the name of the committed type equal to `wanted`, in `group` or one above it."""
    for name in group:
        if isinstance(found := group.get(name), h5py.Datatype) and found.id == wanted:
            return str(name)
    return None if group.name == "/" else name_of(group.parent, wanted)
