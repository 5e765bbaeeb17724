"""The dimensions of a netCDF file, including those that no variable uses yet."""

from __future__ import annotations

from typing import NamedTuple

import h5py

from slabio.engine.storage.files import FileRef
from slabio.file_formats.hdf5.opening import opened
from slabio.file_formats.netcdf.classic import is_classic
from slabio.file_formats.netcdf.header import read_header


class Dimension(NamedTuple):
    length: int
    is_unlimited: bool


def visible_dimensions(path: str, group: str) -> dict[str, Dimension]:
    """Return the dimensions that a variable in `group` can use: its own and its ancestors'."""
    if is_classic(path):
        header = read_header(FileRef.of(path))
        return {dim: Dimension(n or header.records, not n) for dim, n in header.dims.items()}
    parts = group.split("/") if group else []
    with opened(path) as (h5, _):
        groups = [h5.get("/" + "/".join(parts[:depth])) for depth in range(len(parts) + 1)]
        return {
            name: Dimension(dimension_length(node), node.maxshape[0] is None)
            for found in groups
            if isinstance(found, h5py.Group)
            for name, node in found.items()
            if isinstance(node, h5py.Dataset) and node.ndim and node.is_scale
        }


def dimension_length(scale: h5py.Dataset) -> int:
    """Return a netCDF-4 dimension's length: if unlimited, that of its longest variable."""
    users = scale.attrs.get("REFERENCE_LIST", ()) if scale.maxshape[0] is None else ()
    return int(max([scale.shape[0], *(scale.file[ref].shape[axis] for ref, axis in users)]))
