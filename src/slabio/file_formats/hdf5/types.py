"""Named (committed) datatypes, which netCDF uses for enum, compound and variable-length types."""

from __future__ import annotations

import h5py

from slabio.file_formats.hdf5.capacity import ragged_type


def type_name_of(dataset: h5py.Dataset) -> str | None:
    """Return the name of a dataset's user-defined type, if the file has one for it."""
    dtype = dataset.dtype
    is_plain = not (dtype.names or h5py.check_enum_dtype(dtype)) and ragged_type(dtype) is None
    return None if is_plain else name_of(dataset.parent, dataset.id.get_type())


def name_of(group: h5py.Group, wanted: h5py.h5t.TypeID) -> str | None:
    """Return the name of the committed type equal to `wanted`, in `group` or one above it."""
    for name in group:
        if isinstance(found := group.get(name), h5py.Datatype) and found.id == wanted:
            return str(name)
    return None if group.name == "/" else name_of(group.parent, wanted)
