"""Editing the metadata of an HDF5 or netCDF-4 file in place, under the undo log.

HDF5 keeps neither soft links nor the lists of dimension scales true when a dataset is renamed or
deleted, so that is done here. In netCDF-4 a coordinate variable is also its dimension: renaming it
renames both, and when it is dropped a placeholder takes over as the dimension.
"""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from slabio.engine.commit.transaction import Stage
from slabio.errors import naming
from slabio.file_formats.edits import Edit, check_deletions
from slabio.file_formats.hdf5.access import has_link
from slabio.file_formats.hdf5.attributes import RESERVED, check_name, create_attr, write_attrs
from slabio.file_formats.hdf5.editor import editing
from slabio.file_formats.hdf5.scales import (
    DIMENSION_ID,
    NOT_A_COORDINATE,
    create_placeholder,
    dataset_at,
    dimension_length,
    is_bare,
    make_dimension,
    users_of,
)
from slabio.file_formats.netcdf import HIDDEN_ATTRS, model
from slabio.file_formats.netcdf.dimensions import number_all_scales
from slabio.schema import Attrs, group_of, leaf_of

_CLASSIC = model.ClassicModel("netCDF-4 classic model", 1, "give text or numbers of its types")
_MOST_SOFT_LINKS = 16
"""How many soft links HDF5 follows in one name."""


def apply(stage: Stage, edit: Edit, *, netcdf: bool) -> None:
    with editing(stage) as h5:
        _EditedFile(h5, stage.path, netcdf).change(edit)


class _EditedFile:
    def __init__(self, h5: h5py.File, path: str, netcdf: bool) -> None:
        self._h5, self._path, self._netcdf = h5, path, netcdf

    def change(self, edit: Edit) -> None:
        for name, attrs in edit.attrs.items():
            self._set_attrs(name, attrs)
        for name, dims in edit.dims.items():
            dataset = self._open(name)
            for axis, label in enumerate(dataset.attrs.get("DIMENSION_LABELS", ())):
                if label and label != dims[axis]:
                    dataset.dims[axis].label = dims[axis]
        if not edit.names:
            return
        names = {self._link_of(old): new and leaf_of(new) for old, new in edit.names.items()}
        self._mend_other_objects(names)
        if self._netcdf:
            number_all_scales(self._h5)
        for group in dict.fromkeys(map(group_of, names)):
            leaves = {leaf_of(old): new for old, new in names.items() if group_of(old) == group}
            self._relink(self._h5[f"/{group}"], leaves)

    def _resolved(self, name: str, depth: int = 0) -> str | None:
        """Return the name without its soft links; None if it leads out of the file, or nowhere."""
        done: str | None = ""
        for part in filter(None, name.split("/")):
            if done is None or depth > _MOST_SOFT_LINKS:
                return None
            link = self._h5.get(place := posixpath.join(done, part), getlink=True)
            if isinstance(link, h5py.SoftLink):
                done = self._resolved(_absolute(done, link.path), depth + 1)
            else:
                done = place if isinstance(link, h5py.HardLink) else None
        return done

    def _within(self, name: str) -> str:
        if (found := self._resolved(name)) is None:
            raise ValueError(f"{self._path}: {name!r} lies in another file; edit that")
        return found

    def _link_of(self, name: str) -> str:
        """Return the full name of the link to a variable."""
        group, leaf = self._within(group_of(name)), leaf_of(name)
        other = posixpath.join(group, NOT_A_COORDINATE + leaf)
        return other if other in self._h5 else posixpath.join(group, leaf)

    def _open(self, name: str) -> Any:
        return self._h5[f"/{self._within(self._link_of(name))}"]

    def _set_attrs(self, name: str, changes: Attrs) -> None:
        node, what = self._open(name), f"{self._path}: /{name}"
        hidden = RESERVED | (HIDDEN_ATTRS if self._netcdf else set())
        if isinstance(node, h5py.Dataset) and node.is_scale:
            hidden |= {"CLASS", "NAME"}
        if reserved := hidden.intersection(changes):
            raise ValueError(f"{what}: the format keeps the attribute {min(reserved)!r} for itself")
        check_deletions(changes, [key for key in node.attrs if key not in hidden], what)
        for key, value in changes.items():
            try:
                stored = {} if value is None else {key: self._storable(node, key, value)}
                if key in node.attrs:
                    del node.attrs[key]
                write_attrs(node, stored, netcdf=self._netcdf)
            except (TypeError, ValueError) as error:
                raise naming(what, error) from None

    def _storable(self, node: Any, key: str, value: Any) -> Any:
        check_name(key, "an attribute")
        if not self._netcdf:
            # Readers in C and Fortran that expect text of fixed length fail on any other.
            is_fixed = key in node.attrs and isinstance(node.attrs[key], np.bytes_)
            is_text = isinstance(value, str) and value.isascii()
            return value.encode() if is_fixed and is_text else value
        model.check_name(key)
        if "_nc3_strict" in self._h5.attrs:
            return _CLASSIC.narrowed({key: value}, self._path)[key]
        is_string = isinstance(node, h5py.Dataset) and node.dtype.hasobject
        return [value] if key == "_FillValue" and is_string and isinstance(value, str) else value

    def _mend_other_objects(self, names: Mapping[str, str | None]) -> None:
        """Redirect soft links to renamed variables, and refuse what would lose another's values."""
        h5, links, redirected = self._h5, list[bytes](), {}
        h5.id.links.visit(links.append)

        def changed(target: str) -> str | None:
            group = self._resolved(group_of(target))
            place = None if group is None else posixpath.join(group, leaf_of(target))
            return place if place in names else None

        for name in (link.decode(errors="ignore") for link in links):
            link = None if names.get(name, name) is None else h5.get(name, getlink=True)
            needed = []
            if isinstance(link, h5py.SoftLink):
                if (old := changed(_absolute(group_of(name), link.path))) and (new := names[old]):
                    redirected[name] = posixpath.join(posixpath.dirname(link.path), new)
                else:
                    needed = [old]
            elif link and self._resolved(name) and getattr(node := h5[name], "is_virtual", False):
                own = (".", os.path.basename(self._path), self._path)
                parts = [part for part in node.virtual_sources() if part.file_name in own]
                needed = [changed(_absolute("", part.dset_name)) for part in parts]
            if old := next(filter(None, needed), None):
                raise ValueError(
                    f"{self._path}: {name!r} takes its values from {old!r}; drop it too, or leave "
                    "that as it is"
                )
        for name, target in redirected.items():
            del h5[name]
            h5[name] = h5py.SoftLink(target)

    def _relink(self, group: h5py.Group, names: Mapping[str, str | None]) -> None:
        """Drop and rename members of one group, and keep their order if the group tracks it."""
        order = list(group)
        for old in (old for old, new in names.items() if new is None):
            self._drop(group, old)
        renamed = {old: new for old, new in names.items() if new is not None}
        for old, new in renamed.items():
            self._prepare_for_name(group, old, new)
        # A link that is moved goes last. By way of other names, two variables can swap theirs.
        first = min(map(order.index, names))
        is_ordered = group.id.get_create_plist().get_link_creation_order()
        moved = [
            leaf for leaf in (order[first:] if is_ordered else renamed) if has_link(group, leaf)
        ]
        aside = {leaf: os.urandom(8).hex() for leaf in moved}
        for leaf, temporary in aside.items():
            group.move(leaf, temporary)
        for leaf, temporary in aside.items():
            if has_link(group, new := renamed.get(leaf, leaf)):
                raise ValueError(f"{self._path} already has something named {new!r}")
            group.move(temporary, new)

    def _drop(self, group: h5py.Group, leaf: str) -> None:
        dataset = _own_dataset(group, leaf)
        if dataset is None or h5py.h5g.get_objinfo(dataset.id).nlink > 1:
            del group[leaf]  # The dataset lives on under another name.
            return
        _leave_scales(dataset)
        users = list(users_of(dataset)) if dataset.is_scale else []
        if self._netcdf and dataset.is_scale and dataset.ndim:
            length, number = dimension_length(dataset, len(dataset)), dataset.attrs[DIMENSION_ID]
            grows = dataset.maxshape[0] is None
            _delete(group, leaf, dataset)
            make_dimension(create_placeholder(group, leaf, length, grows), number, users)
            return
        for user, axis in users:
            listed = user.attrs["DIMENSION_LIST"]
            listed[axis] = listed[axis][
                [dataset_at(r, user.id) != dataset.id for r in listed[axis]]
            ]
            _replace_list(user, "DIMENSION_LIST", listed, is_needed=any(map(len, listed)))
            if not len(listed[axis]) and not user.dims[axis].label:
                user.dims[axis].label = leaf  # The dimension had its name from the scale.
        _delete(group, leaf, dataset)

    def _prepare_for_name(self, group: h5py.Group, old: str, new: str) -> None:
        """Give a scale its new name, or make a variable the scale of the dimension `new`."""
        check_name(new, f"a variable in {self._path}")
        if self._netcdf:
            model.check_name(new, self._path)
        if new == "." or new.startswith(NOT_A_COORDINATE):
            raise ValueError(f"{self._path}: the format keeps the name {new!r} for itself")
        if (dataset := _own_dataset(group, old)) is None:
            return
        if dataset.is_scale:
            if dataset.attrs.get("NAME") == old.encode():
                del dataset.attrs["NAME"]
                dataset.make_scale(new)
        elif dataset.ndim == 1 and (bare := _own_dataset(group, new)) and is_bare(bare):
            users = list(users_of(bare))
            if (dataset, 0) in users:
                users.remove((dataset, 0))
                number = bare.attrs[DIMENSION_ID]
                del dataset.attrs["DIMENSION_LIST"]
                _delete(group, new, bare)
                dataset.make_scale(new)
                make_dimension(dataset, number, users)


def _delete(group: h5py.Group, leaf: str, dataset: h5py.Dataset) -> None:
    """Delete a dataset now. An open one would be freed by its finaliser, which cannot raise."""
    dataset.id.close()
    del group[leaf]


def _absolute(group: str, target: str) -> str:
    return posixpath.normpath(posixpath.join("/", group, target)).lstrip("/")


def _own_dataset(group: h5py.Group, leaf: str) -> h5py.Dataset | None:
    """Return the dataset behind a hard link, and None for any other member."""
    found = group[leaf] if isinstance(group.get(leaf, getlink=True), h5py.HardLink) else None
    return found if isinstance(found, h5py.Dataset) else None


def _leave_scales(dataset: h5py.Dataset) -> None:
    """Take a dataset off its scales' lists. HDF5's own call fails on a list with a stale entry."""
    references = [ref for refs in dataset.attrs.get("DIMENSION_LIST", ()) for ref in refs]
    for found in filter(None, {dataset_at(ref, dataset.id) for ref in references}):
        scale = h5py.Dataset(found)
        if (listed := scale.attrs.get("REFERENCE_LIST")) is not None:
            stays = [dataset_at(user[0], found) not in (None, dataset.id) for user in listed]
            _replace_list(scale, "REFERENCE_LIST", listed[stays], is_needed=any(stays))


def _replace_list(dataset: h5py.Dataset, key: str, entries: Any, *, is_needed: bool) -> None:
    del dataset.attrs[key]
    if is_needed:
        create_attr(dataset, key, entries)
