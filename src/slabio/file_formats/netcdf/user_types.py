"""Enum, compound and variable-length types, which netCDF-4 requires to be stored under a name."""

from __future__ import annotations

import itertools
from typing import Any

import h5py
import numpy as np

from slabio.file_formats.conventions import DEFAULT_FILLS
from slabio.file_formats.hdf5.capacity import ragged_type
from slabio.file_formats.hdf5.types import name_of
from slabio.schema import Schema


def is_user_type(schema: Schema) -> bool:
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


def commit(group: h5py.Group, name: str, dtype: np.dtype[Any], taken: set[str]) -> None:
    """Store `dtype` in `group` under `name`, unless an equal type is there or in a group above.

    The library finds a variable's type by comparing. `taken` are names that are not free.
    """
    if name_of(group, h5py.h5t.py_create(dtype, logical=True)) is None:
        names = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))
        group[next(n for n in names if n not in group and n not in taken)] = dtype
