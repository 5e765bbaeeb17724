"""The catalog of an HDF5 file, netCDF-4's conventions included."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import h5py
import numpy as np

from slabio.engine.source import Source
from slabio.engine.storage.files import FileRef
from slabio.engine.storage.header_cache import LastInspection
from slabio.engine.storage.ranges import File
from slabio.engine.strided.source import RawSource
from slabio.errors import FormatError
from slabio.file_formats.base import Catalog
from slabio.file_formats.conventions import bounds_of, coordinates_of, places_of
from slabio.file_formats.hdf5.access import flush_writers, opened, opened_file, without_waiting
from slabio.file_formats.hdf5.attributes import BARE_DIMENSION, read_attrs, text_of
from slabio.file_formats.hdf5.mosaic import padded
from slabio.file_formats.hdf5.sources import ELSEWHERE, ChunkedDataset, Resolver, lies_elsewhere
from slabio.file_formats.hdf5.storage import check_dataset, netcdf_padding
from slabio.file_formats.hdf5.template import KnownDataset, Template, members_of
from slabio.file_formats.hdf5.types import type_name_of
from slabio.schema import Schema, default_dims, group_of, leaf_of

NOT_A_COORDINATE = "_nc4_non_coord_"
"""The prefix of a variable that has a dimension's name without being its coordinate."""
_DEEPEST_WALK = 100
_KEPT_TEMPLATES = 8
_MOST_REVISITS = 10_000

_last: LastInspection[Catalog] = LastInspection()
"""The catalog of the file before, which serves a file whose bytes differ only in values."""
_templates: dict[tuple[str | None, bool], Template] = {}
"""The latest template for each variable name and format, for the files of a series."""


def inspect(path: str, name: str | None) -> Catalog:
    """Return the catalog of a local file."""
    return inspect_file(FileRef.of(path), name)


def inspect_file(
    file: File, name: str | None, *, netcdf: bool = False, in_series: bool = False
) -> Catalog:
    """Return a file's catalog. With `in_series`, it may be an abridged one from a `Template`."""
    return without_waiting(file, lambda: _inspect(file, name, netcdf, in_series))


def _inspect(file: File, name: str | None, netcdf: bool, in_series: bool) -> Catalog:
    # Comparing the metadata of a remote file with the last one's would cost more than parsing it.
    is_near = file.access.requests is None
    is_closed, key = not (isinstance(file, FileRef) and flush_writers(file.path)), (name, netcdf)
    if is_closed and is_near and (twin := _last.recall(file, key)) is not None:
        return _for_file(twin, file)
    template = _templates.get(key) if is_closed and in_series else None
    if template is not None and (abridged := template.catalog_of(file)) is not None:
        return abridged
    with opened_file(file) as (h5, file):
        inspection = _Inspection(h5, file, netcdf)
        catalog = inspection.catalog(name)
        if in_series and (template := inspection.template(catalog)) is not None:
            if len(_templates) >= _KEPT_TEMPLATES:
                _templates.clear()
            _templates[key] = template
    if (
        is_near
        and inspection.is_self_contained
        and (values := _extents_of_values(catalog)) is not None
    ):
        _last.remember(file, key, values, _for_file(catalog, file))
    return catalog


def inspect_for_adding(
    path: str, added: Mapping[str, Sequence[str]], *, netcdf: bool = False
) -> Catalog:
    """Look up the names and dimensions of variables to be added, and leave the rest unread."""
    flush_writers(path)
    with opened(path) as (h5, file):
        return _Inspection(h5, file, netcdf).catalog_around(added)


def _for_file(catalog: Catalog, file: File) -> Catalog:
    """Return the catalog with all its sources pointing at `file`."""
    sources: Mapping[str, Any] = catalog.variables
    return replace(catalog, variables={n: replace(s, file=file) for n, s in sources.items()})


def _extents_of_values(catalog: Catalog) -> list[tuple[int, int]] | None:
    """Return the offsets and sizes of all values, or None if the catalog lacks some."""
    extents = set()
    for source in catalog.variables.values():
        if isinstance(source, RawSource):
            extents.add((int(source.layout.offsets.max()), source.schema.nbytes))
        elif isinstance(source, ChunkedDataset) and source.index is not None:
            extents.update(map(tuple, source.index.entries[1:3, :-1].T.tolist()))
        else:
            return None
    return list(extents)


def _member(group: h5py.Group, name: str) -> h5py.Dataset | h5py.Group | None:
    """Return ``group.get(name)``, without the cost of an `h5py.File` for every dataset."""
    try:
        identifier = h5py.h5o.open(group.id, name.encode())
    except KeyError:
        # h5py says the same of a damaged object as of a missing one or a dangling link.
        if name in group and isinstance(group.get(name, getlink=True), h5py.HardLink):
            raise
        return None
    if isinstance(identifier, h5py.h5d.DatasetID):
        return h5py.Dataset(identifier, readonly=True)
    return h5py.Group(identifier) if isinstance(identifier, h5py.h5g.GroupID) else None


@dataclass
class _Node:
    """A dataset with its attributes: the user's, and those reserved for dimensions."""

    dataset: h5py.Dataset
    attrs: dict[str, Any]
    reserved: dict[str, Any]

    @property
    def is_scale(self) -> bool:
        return "CLASS" in self.reserved

    @property
    def is_bare_dimension(self) -> bool:
        return str(self.reserved.get("NAME", "")).startswith(BARE_DIMENSION)


class _Inspection:
    """Builds one file's catalog. It looks at each object once, and only if it is needed."""

    def __init__(self, h5: h5py.File, file: File, netcdf: bool) -> None:
        self._h5, self._file = h5, file
        self._written_by_netcdf = "_NCProperties" in h5.attrs or "_nc3_strict" in h5.attrs
        self._netcdf = netcdf or self._written_by_netcdf
        self._nodes: dict[str, _Node | None] = {}
        self._sources: dict[str, Source | None] = {}
        self._names: dict[Any, str] = {}
        self._scale_dims: dict[str, str] = {}
        self._lengths: dict[str, int] = {}
        self._visited: set[Any] = set()
        self._revisits = 0
        self._walked: dict[str, h5py.Group] = {}
        self._resolver = Resolver()
        self.is_self_contained = True
        """False once a link has led to another file, or to nothing."""

    def catalog(self, wanted: str | None) -> Catalog:
        """Return the catalog of the variable `wanted` if that exists, and else of the file."""
        groups = {"": read_attrs(self._h5, netcdf=self._netcdf)[0]}
        wanted = wanted and wanted.strip("/")
        if wanted and self._source(wanted) is not None:
            names, group = [wanted], wanted
            while group := group_of(group):
                groups[group] = read_attrs(self._h5[group], netcdf=self._netcdf)[0]
        else:
            names = self._walk(self._h5, "", groups, {self._h5.id})
        return self._catalog(names, groups)

    def catalog_around(self, added: Mapping[str, Sequence[str]]) -> Catalog:
        """Return a catalog of the existing variables and dimensions that `added` names."""
        if not self._netcdf and self._h5["/"].id.get_create_plist().get_link_creation_order():
            # An old netCDF-4 file has this setting, and only its scales tell it from plain HDF5.
            return self.catalog(None)
        names, dims = list(added), {}
        for own in {posixpath.join(group_of(n), dim) for n, axes in added.items() for dim in axes}:
            scales = [
                p for p in places_of(leaf_of(own), own) if (n := self._node(p)) and n.is_scale
            ]
            if scales[:1] == [own] and (node := self._node(own)) and node.dataset.ndim:
                grows = node.dataset.maxshape[0] is None
                dims[own] = self._length(own) if grows else node.dataset.shape[0]
            elif scales and isinstance(group := self._h5.get(f"/{group_of(own)}"), h5py.Group):
                # The group's variables may use the dimension of a group further up.
                names += [posixpath.join(group_of(own), n) for n in group if isinstance(n, str)]
        groups = {"": read_attrs(self._h5, netcdf=self._netcdf)[0]}
        return replace(self._catalog(names, groups), dims=dims)

    def _catalog(self, names: list[str], groups: dict[str, Any]) -> Catalog:
        # Scales learn the name of their dimension from the datasets that use them.
        for name in sorted(names, key=lambda name: bool((n := self._node(name)) and n.is_scale)):
            self._source(name)
        variables: dict[str, Source] = {}
        for name in names:
            if name not in variables and (source := self._source(name)) is not None:
                source.schema = coordinates_of(name, source.schema, self._schema)
                variables[name] = source
                names += [*source.schema.coords, *bounds_of(name, source.schema)]
        numbered = any(node and "_Netcdf4Dimid" in node.reserved for node in self._nodes.values())
        details = {"netcdf": True} if self._written_by_netcdf or numbered else {}
        return Catalog(variables, groups, details=details, warnings=tuple(self._resolver.warnings))

    def template(self, catalog: Catalog) -> Template | None:
        """Return the template for files like this one, if the engine reads all its datasets."""
        datasets, absent = {}, []
        for name, node in list(self._nodes.items()):
            if node is None:
                absent += [name] if name and not self._walked else []
                continue
            source = None if node.is_bare_dimension else self._sources.get(name)
            is_plain = isinstance(source, RawSource | ChunkedDataset)
            if not (node.is_bare_dimension or is_plain) or NOT_A_COORDINATE in name:
                return None
            scales = self._scales(name, node)
            if source and (node.is_scale and len(scales) > 1):
                return None  # Its further dimensions are listed by number.
            datasets[name] = KnownDataset(node.dataset, source.schema if source else None, scales)
        used = {scale for known in datasets.values() for axis in known.scales for scale in axis}
        if not self.is_self_contained or catalog.warnings or not used <= datasets.keys():
            return None
        listings = {path: members_of(group.id) for path, group in self._walked.items()}
        return Template(catalog, self._netcdf, datasets, absent, listings)

    def _walk(
        self, group: h5py.Group, path: str, groups: dict[str, Any], above: set[Any]
    ) -> list[str]:
        """Return the datasets below `group`.

        A link to one of the groups `above` is not followed.
        """
        if path.count("/") >= _DEEPEST_WALK:
            raise FormatError(
                f"{self._file.path} has groups nested more than {_DEEPEST_WALK} deep; name the "
                "variable"
            )
        names, self._walked[path] = [], group
        for leaf in group:
            if not isinstance(leaf, str):
                continue  # Not UTF-8, so nobody could ask for it.
            name, member = posixpath.join(path, leaf), _member(group, leaf)
            self._note_link(name, member)
            if member is None:
                self._resolver.warn_if_dangling(group, leaf, f"{self._file.path}: {name}")
            elif not isinstance(self._file, FileRef) and lies_elsewhere(member, self._h5):
                self._resolver.warnings.append(
                    f"{self._file.path}: {name} is left out: {ELSEWHERE}"
                )
                continue
            if isinstance(member, h5py.Dataset):
                self._adopt(name, member)
                names.append(posixpath.join(path, leaf.removeprefix(NOT_A_COORDINATE)))
            elif isinstance(member, h5py.Group) and member.id not in above:
                if not self._may_enter(member):
                    continue
                groups[name] = read_attrs(member, netcdf=self._netcdf)[0]
                names += self._walk(member, name, groups, {*above, member.id})
        return names

    def _may_enter(self, group: h5py.Group) -> bool:
        """Tell whether to list a group that may have been seen under another name already.

        Nested links multiply a group's names, so such repeats are limited.
        """
        self._revisits += group.id in self._visited
        if group.id in self._visited and self._revisits > _MOST_REVISITS:
            self._resolver.warnings.append(
                f"{self._file.path} has more than {_MOST_REVISITS} further names for its groups; "
                "the rest are not listed, but their variables can be loaded by name"
            )
            return False
        self._visited.add(group.id)
        return True

    def _note_link(self, name: str, member: h5py.HLObject | None) -> None:
        if member is None:
            self.is_self_contained &= not name or "\0" in name or name not in self._h5
        elif member.id.fileno != self._h5.id.fileno:
            self.is_self_contained = False

    def _adopt(self, name: str, dataset: h5py.Dataset) -> None:
        self._nodes[name] = _Node(dataset, *read_attrs(dataset, netcdf=self._netcdf))
        self._names.setdefault(dataset.id, name)

    def _node(self, name: str) -> _Node | None:
        if name not in self._nodes:
            self._nodes[name] = None
            member = _member(self._h5, name) if name and "\0" not in name else None
            self._note_link(name, member)
            if isinstance(member, h5py.Dataset):
                self._adopt(name, member)
        return self._nodes[name]

    def _schema(self, name: str) -> Schema | None:
        source = self._source(name)
        return None if source is None else source.schema

    def _source(self, name: str) -> Source | None:
        if name not in self._sources:
            self._sources[name] = None
            stored, node = name, self._node(name)
            if node is None or node.is_scale:
                other = posixpath.join(group_of(name), NOT_A_COORDINATE + leaf_of(name))
                if self._node(other) is not None:
                    stored, node = other, self._node(other)
            if node is not None and not node.is_bare_dimension and node.dataset.shape is not None:
                self._sources[name] = self._describe(stored, node)
        return self._sources[name]

    def _describe(self, name: str, node: _Node) -> Source:
        """Return a dataset's source, with its dimensions, attributes and coordinates."""
        dataset, file = node.dataset, self._file
        try:
            dtype = dataset.dtype
        except (TypeError, ValueError) as error:
            raise OSError(f"{name} has a type that h5py cannot read: {error}") from error
        check_dataset(dataset, file.path)
        scales = self._scales(name, node)
        dims = self._dims(name, node, scales, len(dataset.shape + dtype.shape))
        growing = [limit is None for limit in dataset.maxshape]
        shape = tuple(
            self._length(found[0]) if grows and found and self._netcdf else n
            for n, grows, found in zip(dataset.shape, growing, scales, strict=True)
        )
        source = self._resolver.source(dataset, self._h5, file, name)
        if shape != dataset.shape:
            source = padded(source, shape + dtype.shape, netcdf_padding(dataset))
        source.schema = replace(
            source.schema,
            dims=dims,
            attrs=node.attrs,
            type_name=type_name_of(dataset) if self._netcdf else None,
            coords=tuple(scale for found in scales for scale in found if scale != name),
            unlimited=frozenset(dim for dim, grows in zip(dims, growing, strict=False) if grows),
        )
        return source

    def _scales(self, name: str, node: _Node) -> list[list[str]]:
        """Return for each axis the names of its dimension scales."""
        ndim = node.dataset.ndim
        lists = node.reserved.get("DIMENSION_LIST")
        if lists is not None and node.dataset.id.fileno != self._h5.id.fileno:
            lists = None  # Behind an external link, references are addresses in the other file.
        if lists is not None and np.shape(lists) == (ndim,):
            return [[found for ref in refs if (found := self._resolve(ref))] for refs in lists]
        scales: list[list[str]] = [[] for _ in range(ndim)]
        if node.is_scale and ndim:
            scales[0] = [name]
            # A scale cannot have scales, so netCDF lists the further dimensions by number.
            numbers = node.dataset.attrs.get("_Netcdf4Coordinates", ()) if ndim > 1 else ()
            for axis, number in enumerate(numbers[1:ndim], 1):
                scales[axis] = self._numbered_dimension(group_of(name), number)
        return scales

    def _numbered_dimension(self, group: str, number: int) -> list[str]:
        for leaf in self._h5[group or "/"]:
            node = self._node(name := posixpath.join(group, leaf))
            if node and node.is_scale and node.dataset.attrs.get("_Netcdf4Dimid") == number:
                return [name]
        return self._numbered_dimension(group_of(group), number) if group else []

    def _resolve(self, reference: h5py.Reference) -> str | None:
        """Return the name behind an object reference.

        It is cached, as HDF5 searches the file for it.
        """
        try:
            identifier = h5py.h5r.dereference(reference, self._h5.id)
        except (KeyError, ValueError):
            return None  # The scale was deleted.
        if identifier is not None and identifier not in self._names:
            self._names[identifier] = (h5py.h5i.get_name(identifier) or b"").decode().lstrip("/")
        return self._names.get(identifier)

    def _dims(self, name: str, node: _Node, scales: list[list[str]], ndim: int) -> tuple[str, ...]:
        dims = list(default_dims(ndim))
        labels = node.reserved.get("DIMENSION_LABELS", ())
        for axis, found in enumerate(scales):
            label = labels[axis] if axis < len(labels) else ""
            label = text_of(label) if isinstance(label, bytes) else label
            if isinstance(label, str) and label:
                dims[axis] = label
            elif found:
                dims[axis] = self._scale_dims.get(found[0], leaf_of(found[0]))
            for scale in found:
                self._scale_dims.setdefault(scale, dims[axis])
        return tuple(dims)

    def _length(self, scale: str) -> int:
        """Return an unlimited netCDF dimension's length, which is that of its longest variable."""
        if scale not in self._lengths:
            node = self._node(scale)
            assert node is not None
            own = 0 if node.is_bare_dimension else node.dataset.shape[0]
            users = node.dataset.attrs.get("REFERENCE_LIST", ())
            others = [h5py.h5r.dereference(ref, self._h5.id).shape[axis] for ref, axis in users]
            self._lengths[scale] = max([own, *others])
        return self._lengths[scale]
