"""Dimension scales, which tie the axes of datasets to coordinates and to netCDF's dimensions.

A dataset lists its scales in ``DIMENSION_LIST``, and a scale its users in ``REFERENCE_LIST``. Both
hold bare addresses, and deleting a dataset updates neither. So in a sound file an entry may lead to
free space, or to an object that has taken that space since.
"""

from __future__ import annotations

import itertools
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5i, h5r

from slabio.cf.references import places_of
from slabio.file_formats.hdf5.access import links_of
from slabio.file_formats.hdf5.attributes import create_attr, values_of
from slabio.geometry.index import Array
from slabio.schema import group_of

BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable."
"""The start of the attribute ``NAME`` of a netCDF dimension that has no coordinate variable."""
NOT_A_COORDINATE = "_nc4_non_coord_"
"""The prefix of a variable that has a dimension's name without being its coordinate."""
DIMENSION_ID = "_Netcdf4Dimid"
_SCALES = h5py.vlen_dtype(h5py.ref_dtype)
_USERS = np.dtype([("dataset", h5py.ref_dtype), ("dimension", np.int32)], align=True)


def is_scale(node: Any) -> bool:
    return isinstance(node, h5py.Dataset) and node.is_scale


def is_bare(node: Any) -> bool:
    """Tell whether an object is only the placeholder of a dimension without a coordinate."""
    label = node.attrs.get("NAME") if isinstance(node, h5py.Dataset) else None
    return isinstance(label, bytes) and label.startswith(BARE_DIMENSION.encode())


def object_at(reference: h5py.Reference, file: Any) -> Any:
    """Return the id of the object behind a reference, if there is one. `file` is any id in it."""
    try:
        return h5r.dereference(reference, file)
    except (KeyError, OSError, RuntimeError, ValueError):
        return None


def dataset_at(reference: h5py.Reference, file: Any) -> h5d.DatasetID | None:
    return found if isinstance(found := object_at(reference, file), h5d.DatasetID) else None


def name_of_scale(scale: h5d.DatasetID, user: str) -> str:
    """Return the full name of a scale of the dataset `user`; it is empty if the scale has none.

    HDF5 would search the whole file. But a scale nearly always lies in its user's group or in one
    above, and a coordinate states its own name, so those places come first.
    """
    address, label = h5g.get_objinfo(scale).objno[0], h5py.Dataset(scale).attrs.get("NAME")
    root, group = h5g.open(scale, b"/"), user
    if isinstance(label, bytes) and label.isascii():
        for place in filter(None, places_of(label.decode(), user)):
            if place.encode() in root and root.links.get_info(place.encode()).u == address:
                return place
    while group:
        group = group_of(group)
        for leaf, target in links_of(h5g.open(scale, f"/{group}".encode())).items():
            if target == address:
                return posixpath.join(group, leaf.decode(errors="backslashreplace"))
    return str((h5i.get_name(scale) or b"").decode(errors="backslashreplace").lstrip("/"))


def _listed(dataset: h5d.DatasetID, name: bytes) -> Any:
    return values_of(h5a.open(dataset, name)) if h5a.exists(dataset, name) else ()


def _put(dataset: h5py.Dataset, name: str, values: Array) -> None:
    if h5a.exists(dataset.id, name.encode()):
        h5a.delete(dataset.id, name.encode())
    create_attr(dataset, name, values)


def number_of(scale: h5py.Dataset) -> int | None:
    """Return the netCDF id of a dimension, if it has one."""
    return next(iter(np.ravel(_listed(scale.id, DIMENSION_ID.encode()))), None)


def users_of(scale: h5py.Dataset, longer_than: int = -1) -> Iterator[tuple[h5py.Dataset, int]]:
    """Yield each dataset and axis that has this scale, and is `longer_than` so many cells."""
    for reference, axis in _listed(scale.id, b"REFERENCE_LIST"):
        found = dataset_at(reference, scale.id)
        if found and 0 <= axis < found.rank and found.shape[axis] > longer_than:
            user = h5py.Dataset(found)
            lists = itertools.islice(_listed(found, b"DIMENSION_LIST"), axis, axis + 1)
            scales = [dataset_at(ref, found) for refs in lists for ref in refs]
            # The header of a deleted dataset may still be intact, but no link leads to it.
            if scale.id in scales and user.name:
                yield user, int(axis)


def dimension_length(scale: h5py.Dataset, known: int) -> int:
    """Return a netCDF dimension's length, which is `known` unless it is unlimited.

    An unlimited dimension is as long as its longest variable, so all its users are visited.
    """
    users = users_of(scale, known) if scale.maxshape[:1] == (None,) else ()
    return max([known, *(user.shape[axis] for user, axis in users)])


def attach_scales(uses: Iterable[tuple[h5py.Dataset, Sequence[h5py.Dataset | None]]]) -> None:
    """Give datasets that have no scales yet a scale, or None, for each of their axes.

    HDF5's own call rewrites a scale's list for every dataset, which takes quadratic time, and it
    refuses a dataset that has an attribute named ``CLASS``.
    """
    users: dict[int, tuple[h5py.Dataset, Any, list[tuple[Any, int]]]] = {}
    """By `id`, since h5py hashes slowly: a scale, the list of it alone, and its new users."""
    for dataset, scales in uses:
        if all(scale is None for scale in scales):
            continue
        listed, reference = np.empty(len(scales), _SCALES), h5r.create(dataset.id, b".", h5r.OBJECT)
        for axis, scale in enumerate(scales):
            listed[axis] = np.empty(0, h5py.ref_dtype)
            if scale is not None:
                if id(scale) not in users:
                    users[id(scale)] = scale, np.array([scale.ref], h5py.ref_dtype), []
                _, listed[axis], added = users[id(scale)]
                added.append((reference, axis))
        _put(dataset, "DIMENSION_LIST", listed)
    for scale, _, added in users.values():
        known = [tuple(user) for user in _listed(scale.id, b"REFERENCE_LIST")]
        _put(scale, "REFERENCE_LIST", np.array(known + added, _USERS))


def create_placeholder(group: h5py.Group, leaf: str, length: int, grows: bool) -> h5py.Dataset:
    """Create the scale of a netCDF dimension that has no coordinate, as yet without its id."""
    growing = {"maxshape": (None,), "chunks": (1024,)} if grows else {}
    scale = group.create_dataset(leaf, (length,), ">f4", track_order=True, **growing)
    scale.make_scale(f"{BARE_DIMENSION}{length:10d}")
    return scale


def make_dimension(
    scale: h5py.Dataset, number: int, users: Sequence[tuple[h5py.Dataset, int]] = ()
) -> None:
    """Give a new scale its netCDF id, and make it the only one of the axes of a deleted scale."""
    _put(scale, DIMENSION_ID, np.array(number, np.int32))
    for user, axis in users:
        listed = user.attrs["DIMENSION_LIST"]
        listed[axis] = np.array([scale.ref], h5py.ref_dtype)
        _put(user, "DIMENSION_LIST", listed.view(_SCALES))
    if users:
        _put(scale, "REFERENCE_LIST", np.array([(u.ref, axis) for u, axis in users], _USERS))
