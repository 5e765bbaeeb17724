"""The dimensions of a netCDF file, and their ids, which in netCDF-4 are unique in the whole file.

A dimension scale states its id in ``_Netcdf4Dimid``. Older libraries left the attribute out, and
a reader then counts the scales as it meets them. In a file with both kinds, two dimensions may get
one id, and variables appear with the wrong shape. So before a dimension is added, every scale is
given the id that a reader counts for it.

Nothing in a file states its highest id, so finding it takes a visit to every object. The result is
kept for the version of the file that a save leaves, so that a series of saves pays once.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import h5py
import numpy as np
from h5py import h5a, h5d, h5ds, h5g, h5o

from slabio.engine.storage.files import FileRef, FileVersion
from slabio.file_formats.base import Plan
from slabio.file_formats.hdf5.access import links_of, opened, opened_file
from slabio.file_formats.hdf5.attributes import values_of
from slabio.file_formats.hdf5.scales import (
    DIMENSION_ID,
    NOT_A_COORDINATE,
    dimension_length,
    is_scale,
)
from slabio.file_formats.netcdf.classic import Header, is_classic, read_header
from slabio.lru import LRU

next_ids: LRU[FileVersion, int] = LRU(64)
"""For the versions of files that this process wrote, an id above those of all their scales."""


class Dimension(NamedTuple):
    length: int
    is_unlimited: bool


def visible_dimensions(path: str, group: str) -> dict[str, Dimension]:
    """Return the dimensions that a variable in `group` can use: its own and its ancestors'."""
    if is_classic(path):
        return _classic_dimensions(read_header(FileRef.of(path)))
    parts = group.split("/") if group else []
    with opened(path) as (h5, _):
        groups = [h5.get("/" + "/".join(parts[:depth])) for depth in range(len(parts) + 1)]
        found = [_dimensions_in(one) for one in groups if isinstance(one, h5py.Group)]
    return {name: dimension for own in found for name, dimension in own.items()}


def _classic_dimensions(header: Header) -> dict[str, Dimension]:
    return {dim: Dimension(n or header.records, not n) for dim, n in header.dims.items()}


def _dimensions_in(group: h5py.Group) -> dict[str, Dimension]:
    """Return the dimensions that a group defines, in the order of their ids."""
    scales = {name: node for name, node in group.items() if is_scale(node) and node.ndim}
    return {
        name: Dimension(dimension_length(scale, len(scale)), scale.maxshape[0] is None)
        for name, scale in sorted(scales.items(), key=lambda i: i[1].attrs.get(DIMENSION_ID, 0))
    }


def inherited_outline(plan: Plan) -> tuple[dict[str, Dimension], list[str]]:
    """Return the root's dimensions that a copy keeps, and its source's variables, both in order.

    A dimension that no variable of the copy has is kept only if none had it in the source.
    """
    origin = plan.origin
    assert origin is not None
    assert origin.file is not None
    if origin.version is not None:
        header = read_header(origin.file)
        dims, order = _classic_dimensions(header), list(header.variables)
    else:
        with opened_file(origin.file) as (h5, _):
            dims, order = _dimensions_in(h5), [name.removeprefix(NOT_A_COORDINATE) for name in h5]
    schemas = plan.created.values()
    used = {dim for schema in schemas for dim in schema.dims}
    gone = {dim for schema in schemas if schema.encoding for dim in schema.encoding.stored_dims}
    kept = {d: v for d, v in dims.items() if d in used or (origin.is_whole and d not in gone)}
    return kept, order


def number_all_scales(file: h5py.File) -> int:
    """Give an id to each scale that lacks one, and return the lowest id above all in use."""
    stated: set[int] = set()
    counted: list[tuple[h5py.Dataset, int]] = []
    following = 0
    for scale in _scales(h5g.open(file.id, b"/"), set()):
        if h5a.exists(scale, DIMENSION_ID.encode()):
            stated.add(number := int(values_of(h5a.open(scale, DIMENSION_ID.encode())).item()))
        else:
            counted.append((h5py.Dataset(scale), number := following))
        following = max(following, number + 1)
    for dataset, number in counted:
        if number in stated:
            # The file is mixed already, and variables refer to this id as the other scale's.
            number, following = following, following + 1
        dataset.attrs[DIMENSION_ID] = np.int32(number)
    return following


def _scales(group: h5g.GroupID, seen: set[int]) -> Iterator[h5d.DatasetID]:
    """Yield the dimension scales in the netCDF library's order: a group's, then its subgroups'."""
    subgroups = []
    for name, address in links_of(group).items():
        if address is None or address in seen:
            continue
        seen.add(address)
        member = h5o.open(group, name)
        if isinstance(member, h5g.GroupID):
            subgroups.append(name)
        elif isinstance(member, h5d.DatasetID) and h5ds.is_scale(member):
            yield member
    for name in subgroups:
        yield from _scales(h5g.open(group, name), seen)
