"""The catalog of an HDF5 file, netCDF-4's conventions included.

An inspection looks only at the objects that are asked for, and at their coordinates. An object that
cannot be read is noted with the reason, and keeps nobody from the others.
"""

from __future__ import annotations

import itertools
import math
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5o

from slabio.cf.missing import default_fill
from slabio.cf.references import bounds_of, coordinates_of, places_of
from slabio.engine.source import Source
from slabio.engine.storage.files import FileRef
from slabio.engine.storage.header_cache import LastInspection
from slabio.engine.storage.ranges import File
from slabio.engine.strided.source import RawSource
from slabio.errors import FormatError
from slabio.file_formats.base import FEW_OBJECTS, OUTLINE, Catalog
from slabio.file_formats.hdf5.access import (
    ELSEWHERE,
    flush_writers,
    is_complaint,
    is_live,
    links_of,
    opened_file,
    without_waiting,
)
from slabio.file_formats.hdf5.attributes import read_attrs, text_of
from slabio.file_formats.hdf5.scales import (
    BARE_DIMENSION,
    NOT_A_COORDINATE,
    dataset_at,
    dimension_length,
    name_of_scale,
)
from slabio.file_formats.hdf5.sources import ChunkedDataset, LibraryDataset, schema_of, source_of
from slabio.file_formats.hdf5.storage import extent_of, netcdf_padding, storage_of
from slabio.file_formats.hdf5.types import is_user_defined, name_of
from slabio.lru import LRU
from slabio.schema import Attrs, Schema, default_dims, group_of, leaf_of, native
from slabio.structs import replace

if TYPE_CHECKING:
    from slabio.file_formats.hdf5.template import Template

DEEPEST_WALK = 100
_NETCDF_MARKS = (b"_NCProperties", b"_nc3_strict")
_MOST_REVISITS = 10_000

_last: LastInspection[Catalog] = LastInspection()
"""The catalog of the file before, which serves a file whose bytes differ only in values."""
_templates: LRU[tuple[str | None, bool], Template] = LRU(8)
"""The latest template for each variable name and format, for the files of a series."""


def inspect_file(
    file: File, name: str | None, *, netcdf: bool = False, in_series: bool = False
) -> Catalog:
    """Return a file's catalog. With `in_series`, it may be an abridged one from a `Template`."""
    return without_waiting(file, lambda: _inspect(file, name, netcdf, in_series))


def _inspect(file: File, name: str | None, netcdf: bool, in_series: bool) -> Catalog:
    key = name, netcdf
    # Comparing the metadata of a remote file with the last one's would cost more than parsing it.
    is_repeat = file.access.requests is None and _last.is_repeat(file, key)
    if (is_repeat or in_series) and not (isinstance(file, FileRef) and flush_writers(file.path)):
        if is_repeat and (twin := _last.recall(file, key)) is not None:
            return _for_file(twin, file, netcdf)
        template = _templates.get(key) if in_series else None
        if template is not None and (abridged := template.catalog_of(file)) is not None:
            more = abridged.more and partial(_inspect_parts, file, netcdf)
            return replace(abridged, file=file, more=more)
    with opened_file(file) as (h5, file):
        inspection = _Hdf5Inspection(h5, file, netcdf)
        catalog = inspection.catalog(name)
        template = inspection.template(catalog) if in_series else None
    if template is not None:  # Only now is it certain that no read has failed.
        _templates.put(key, template)
    if is_repeat and inspection.is_reusable and (values := _extents_of_values(catalog)):
        _last.remember(file, key, values, _for_file(catalog, file, netcdf))
    return catalog


def _inspect_parts(file: File, netcdf: bool, names: Sequence[str] | None) -> Catalog:
    """Return the catalog of some variables, dimensions and groups, as `Catalog.more` does."""

    def look() -> Catalog:
        with opened_file(file) as (h5, latest):
            if not is_live(h5):
                file.check()
            inspection = _Hdf5Inspection(h5, latest, netcdf)
            return inspection.catalog(None) if names is None else inspection.parts(names)

    return without_waiting(file, look)


def _for_file(catalog: Catalog, file: File, netcdf: bool) -> Catalog:
    """Return a copy of the catalog that describes `file`."""
    sources: dict[str, Any] = dict(catalog.variables)
    return replace(
        catalog,
        variables={name: replace(source, file=file) for name, source in sources.items()},
        file=file,
        more=catalog.more and partial(_inspect_parts, file, netcdf),
    )


def _extents_of_values(catalog: Catalog) -> list[tuple[int, int]] | None:
    """Return the offsets and sizes of all values, or None if the catalog lacks some."""
    extents = set()
    for source in catalog.variables.values():
        if isinstance(source, RawSource):
            extents.add((source.layout.offsets.item(), source.schema.nbytes))
        elif isinstance(source, ChunkedDataset) and source.index is not None:
            extents.update(map(tuple, source.index.entries[1:3, :-1].T.tolist()))
        else:
            return None
    return list(extents)


class _Node:
    """A dataset with its extent and attributes. h5py's own objects cost more than all of this."""

    def __init__(
        self, dataset: h5d.DatasetID, root: h5g.GroupID, name: str, netcdf: bool, is_linked: bool
    ) -> None:
        self.id, self._root, self._name = dataset, root, name
        self.is_linked = is_linked
        """Whether it lies in another file, behind an external link."""
        self.shape, self.growing = extent_of(dataset)
        self.attrs, self.reserved, self.opaque = read_attrs(dataset, netcdf=netcdf)
        self.is_scale = "CLASS" in self.reserved
        self.is_bare_dimension = str(self.reserved.get("NAME", "")).startswith(BARE_DIMENSION)

    @cached_property
    def id(self) -> h5d.DatasetID:
        """Deleting it closes the dataset. With many open, HDF5 takes twice as long for each."""
        return h5o.open(self._root, self._name.encode())

    @property
    def dataset(self) -> h5py.Dataset:
        return h5py.Dataset(self.id, readonly=True)


class _Hdf5Inspection:
    """Builds one file's catalog. It looks at each object once, and only if it is needed."""

    def __init__(self, h5: h5py.File, file: File, netcdf: bool) -> None:
        self._h5, self._file = h5, file
        self._more = partial(_inspect_parts, file, netcdf)
        self._root = root = h5g.open(h5.id, b"/")
        self._number = root.fileno
        marks = _NETCDF_MARKS if h5a.get_num_attrs(root) else ()
        self._written_by_netcdf = any(h5a.exists(root, mark) for mark in marks)
        self._netcdf = netcdf or self._written_by_netcdf
        self._groups: dict[str, Attrs] = {}
        self._opaque: dict[str, list[str]] = {}
        self._note_group("", root)
        self._nodes: dict[str, _Node | None] = {}
        self._sources: dict[str, Source | None] = {}
        self._names: dict[h5d.DatasetID, str] = {}
        """The names of the scales."""
        self._scale_dims: dict[str, str] = {}
        self._lengths: dict[str, int] = {}
        self._listings: dict[str, set[bytes]] = {}
        self._visited: set[h5g.GroupID] = set()
        self._revisits = 0
        self._warnings: list[str] = []
        self._dangling: list[str] = []
        self._types: list[str] = []
        self._unreadable: dict[str, str] = {}
        self._has_outside_links = False

    @property
    def is_reusable(self) -> bool:
        """Whether the catalog follows from the file's own metadata, and so fits a similar file."""
        return not (self._has_outside_links or self._warnings or self._unreadable)

    def catalog(self, wanted: str | None) -> Catalog:
        """Return the catalog of the variable `wanted` if that exists, and else of the file."""
        if wanted == OUTLINE and not _has_few_objects(self._root):
            return self.parts([])
        if (name := (wanted or "").strip("/")) and self._source(name) is not None:
            return self.parts([name])
        if name in self._unreadable:
            raise FormatError(self._reason(name))
        return self._catalog(self._walk(self._root, "", {self._root}))

    def parts(self, wanted: Sequence[str]) -> Catalog:
        """Return the catalog of variables, dimensions, and groups, whose names end in a slash."""
        names, dims = [], {}
        for name in wanted:
            if name.endswith("/"):
                names += self._list(name.strip("/"))
                continue
            if self._source(name) is not None:
                names.append(name)
                self._enter(group_of(name))
            if (node := self._node(name)) is None:
                above = map(self._node, places_of(leaf_of(name), name))
                if any(other and other.is_scale for other in above):
                    # A new dimension of this name would hide one that the group may be using.
                    names += self._list(group_of(name))
            elif node.is_scale and node.shape:
                dims[name] = self._length(name, 0)
        return self._catalog(names, dims=dims, more=self._more)

    def _catalog(self, names: list[str], **fields: Any) -> Catalog:
        # Scales learn the name of their dimension from the datasets that use them.
        for name in names:
            if not ((node := self._node(name)) and node.is_scale):
                self._source(name)
        for name in names:
            self._source(name)
        variables: dict[str, Source] = {}
        for name in names:
            if name not in variables and (source := self._source(name)) is not None:
                variables[name] = source
                source.schema = coordinates_of(name, source.schema, self._schema)
                names += [*source.schema.coords, *bounds_of(name, source.schema)]
        is_netcdf4 = self._written_by_netcdf or self._has_numbered_scales()
        for source in variables.values() if is_netcdf4 and not self._netcdf else ():
            source.schema = replace(source.schema, implied_fill=default_fill(source.schema.dtype))
        left_out = [
            f"{self._file.path}: {n} is left out of the variables: {w}"
            for n, w in self._unreadable.items()
        ]
        return Catalog(
            variables,
            self._groups,
            warnings=(*self._warnings, *left_out),
            unreadable={name: self._reason(name) for name in self._unreadable},
            is_netcdf4=is_netcdf4,
            file=self._file,
            extras=tuple(self._extras(variables) if "more" not in fields else ()),
            opaque={group: tuple(parts) for group, parts in self._opaque.items() if parts},
            **fields,
        )

    def _extras(self, variables: Mapping[str, Source]) -> Iterator[str]:
        """Yield the `Catalog.extras` of the whole file."""
        if self._h5.id.get_create_plist().get_userblock():
            yield "the user block"
        yield from (f"the link {name!r}, which leads to nothing" for name in self._dangling)
        used = {source.schema.type_name for source in variables.values()}
        yield from (f"the named type {name!r}" for name in self._types if leaf_of(name) not in used)
        for name, node in self._nodes.items():
            if node and node.is_bare_dimension and name not in self._scale_dims:
                yield f"the dimension {name!r}, which no variable has"

    def _reason(self, name: str) -> str:
        return f"{self._file.path}: {name} cannot be read: {self._unreadable[name]}"

    def _has_numbered_scales(self) -> bool:
        """Recognise netCDF-4 from before version 4.4.1, which marks its scales and not the file.

        Such a file tracks the order of its links. Any dataset that has an axis settles it.
        """

        def has_axis(name: bytes) -> bool | None:
            source = self._source(name.decode(errors="backslashreplace"))
            return True if source is not None and source.schema.ndim else None

        is_settled = any(node and node.shape for node in self._nodes.values())
        if not is_settled and self._root.get_create_plist().get_link_creation_order():
            self._h5.id.links.visit(has_axis, order=h5py.h5.ITER_NATIVE)
        return any(node and "_Netcdf4Dimid" in node.reserved for node in self._nodes.values())

    def template(self, catalog: Catalog) -> Template | None:
        """Return the template for files like this one, if the engine reads all its datasets."""
        from slabio.file_formats.hdf5.template import KnownDataset, Template

        datasets, absent = {}, []
        for name, node in list(self._nodes.items()):
            if node is None:
                absent += [name] if name and not self._listings else []
                continue
            source = None if node.is_bare_dimension else self._sources.get(name)
            is_plain = isinstance(source, RawSource | ChunkedDataset)
            if not (node.is_bare_dimension or is_plain) or NOT_A_COORDINATE in name:
                return None
            scales = self._scales(name, node)
            if source and (node.is_scale and len(scales) > 1):
                return None  # Its further dimensions are listed by number.
            datasets[name] = KnownDataset(node.id, source.schema if source else None, scales)
        used = {scale for known in datasets.values() for axis in known.scales for scale in axis}
        if not self.is_reusable or not used <= datasets.keys():
            return None
        return Template(catalog, self._netcdf, datasets, absent, self._listings)

    def _note_failure(self, name: str, error: Exception) -> None:
        """Note the object `name` as unreadable, or raise an error that is not about it."""
        if not (isinstance(error, FormatError) or is_complaint(error)):
            raise error
        is_explained = isinstance(error, FormatError)
        self._unreadable[name] = str(error) if is_explained else f"it is damaged: {error}"

    def _note_group(self, path: str, group: h5g.GroupID) -> None:
        self._groups[path], _, opaque = read_attrs(group, netcdf=self._netcdf)
        self._opaque[path] = [
            f"the attribute {key!r} of the group {f'/{path}'!r}" for key in opaque
        ]

    def _enter(self, path: str) -> h5g.GroupID | None:
        """Return a group if it exists, having noted its attributes and those of the ones above."""
        if not path:
            return self._root
        if not isinstance(group := self._h5.get(f"/{path}"), h5py.Group):
            return None
        if path not in self._groups:
            self._enter(group_of(path))
            self._note_group(path, group.id)
        return group.id

    def _list(self, path: str) -> list[str]:
        """Return the variables that lie directly in a group."""
        return [] if (group := self._enter(path)) is None else self._walk(group, path, None)

    def _walk(self, group: h5g.GroupID, path: str, above: set[Any] | None) -> list[str]:
        """Return the variables in `group`, and unless `above` is None those in its subgroups.

        A link back to one of the groups `above` is not followed.
        """
        if path.count("/") >= DEEPEST_WALK:
            raise FormatError(f"it is nested more than {DEEPEST_WALK} deep; name the variable")
        names, links, prefix = [], links_of(group), path and f"{path}/"
        self._listings[path] = set(links)
        for link in links:
            name = prefix + (leaf := link.decode(errors="backslashreplace"))
            try:
                if leaf.encode() != link:
                    raise FormatError("its name is not UTF-8; rename it")
                member = self._member(group, link, name)
                if isinstance(member, _Node) and member.shape is None:
                    self._opaque[path].append(f"{name!r}, which has no dataspace")
                elif isinstance(member, _Node):
                    names.append(prefix + leaf.removeprefix(NOT_A_COORDINATE))
                    if not member.reserved and names[-1] == name:  # It depends on no other.
                        self._source(name)
                        del member.id
                elif member is None:
                    self._note_other_link(h5py.Group(group).get(leaf, getlink=True), name)
                elif above is not None and member not in above and self._may_enter(member):
                    self._note_group(name, member)
                    names += self._walk(member, name, {*above, member})
            except Exception as error:
                self._note_failure(name, error)
        return names

    def _may_enter(self, group: h5g.GroupID) -> bool:
        """Tell whether to list a group that may have been seen under another name already.

        Nested links multiply a group's names, so such repeats are limited.
        """
        self._revisits += group in self._visited
        if group in self._visited and self._revisits > _MOST_REVISITS:
            self._warnings.append(
                f"{self._file.path} has more than {_MOST_REVISITS} further names for its groups; "
                "the rest are not listed, but their variables can be loaded by name"
            )
            return False
        self._visited.add(group)
        return True

    def _note_other_link(self, link: Any, name: str) -> None:
        """Note a link that leads to neither a dataset nor a group."""
        if isinstance(link, h5py.ExternalLink):
            self._warnings.append(
                f"{self._file.path}: {name} is left out of the variables: it links to "
                f"{link.path} in {link.filename}, which cannot be opened"
            )
        else:
            (self._types if self._h5.get(name) else self._dangling).append(name)

    def _member(self, group: h5g.GroupID, link: bytes, name: str) -> _Node | h5g.GroupID | None:
        """Return the dataset or the group behind a link, whose full name is `name`."""
        try:
            identifier = h5o.open(group, link)
        except KeyError:
            # h5py says the same of a damaged object as of a missing one or a dangling link.
            if (is_linked := link in group) and group.links.get_info(link).type == h5l.TYPE_HARD:
                raise
            self._has_outside_links |= is_linked
            return None
        if is_linked := identifier.fileno != self._number:
            self._has_outside_links = True
            if not isinstance(self._file, FileRef):
                raise FormatError(ELSEWHERE)
        if not isinstance(identifier, h5d.DatasetID):
            return identifier if isinstance(identifier, h5g.GroupID) else None
        node = self._nodes[name] = _Node(identifier, self._root, name, self._netcdf, is_linked)
        if node.is_scale:
            self._names.setdefault(identifier, name)
        return node

    def _node(self, name: str) -> _Node | None:
        if name not in self._nodes:
            self._nodes[name] = None
            try:
                # Asking is far cheaper than failing to open, and most candidates are absent.
                link = name.encode()
                if name and "\0" not in name and ("/" in name or self._root.links.exists(link)):
                    self._member(self._root, link, name)
            except Exception as error:
                self._note_failure(name, error)
        return self._nodes[name]

    def _schema(self, name: str) -> Schema | None:
        source = self._source(name)
        return None if source is None else source.schema

    def _source(self, name: str) -> Source | None:
        if name not in self._sources:
            self._sources[name] = None
            stored, node = name, self._node(name)
            if node is None or node.is_scale:
                group, slash, leaf = name.rpartition("/")
                other = group + slash + NOT_A_COORDINATE + leaf
                if self._node(other) is not None:
                    stored, node = other, self._node(other)
            if node is not None and not node.is_bare_dimension and node.shape is not None:
                try:
                    self._sources[name] = self._describe(stored, node)
                except Exception as error:
                    self._note_failure(name, error)
        return self._sources[name]

    def _describe(self, name: str, node: _Node) -> Source:
        """Return a dataset's source, with its dimensions, attributes and coordinates."""
        storage = storage_of(node.id, node.shape)
        dtype = storage.dtype
        if math.prod([n or 1 for n in node.shape]) * dtype.itemsize >= 2**62:
            raise FormatError(f"it claims the shape {node.shape}, which no array can have")
        dims = default_dims(len(node.shape + dtype.shape))
        fields: dict[str, Any] = {"attrs": node.attrs}
        scales = self._scales(name, node) if node.reserved else []
        if scales:
            dims = self._dims(node, scales, dims)
            fields["coords"] = tuple(scale for found in scales for scale in found if scale != name)
        if any(node.growing):
            fields["unlimited"] = frozenset(itertools.compress(dims, node.growing))
        if self._netcdf:
            fields["implied_fill"] = default_fill(native(dtype.base))
        if self._netcdf and is_user_defined(dtype):
            fields["type_name"] = name_of(node.dataset.parent, node.id.get_type())
        schema = schema_of(storage, name, dims, node.opaque, **fields)
        library = LibraryDataset(schema, self._file, name)
        source = source_of(node.id, storage, library, self._h5, [], is_linked=node.is_linked)
        return self._as_long_as_its_dimensions(source, node, scales) if self._netcdf else source

    def _as_long_as_its_dimensions(
        self, source: Source, node: _Node, scales: list[list[str]]
    ) -> Source:
        """Pad a netCDF variable that is shorter than one of its unlimited dimensions."""
        shape = list(source.schema.shape)
        for axis, found in enumerate(scales):
            if found and node.growing[axis]:
                shape[axis] = self._length(found[0], shape[axis])
        if tuple(shape) == source.schema.shape:
            return source
        from slabio.engine.composite import padded

        return padded(source, tuple(shape), netcdf_padding(node.dataset))

    def _scales(self, name: str, node: _Node) -> list[list[str]]:
        """Return for each axis the names of its dimension scales."""
        ndim = len(node.growing)
        lists = node.reserved.get("DIMENSION_LIST")
        if node.is_linked:
            lists = None  # Behind an external link, references are addresses in the other file.
        if lists is not None and np.shape(lists) == (ndim,):
            return [[found for ref in refs if (found := self._scale(ref, name))] for refs in lists]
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

    def _scale(self, reference: h5py.Reference, user: str) -> str | None:
        """Return the name of a scale that the dataset `user` refers to, unless it was deleted."""
        scale = dataset_at(reference, self._h5.id)
        if scale is not None and scale not in self._names:
            self._names[scale] = name_of_scale(scale, user)
        return self._names.get(scale)

    def _dims(
        self, node: _Node, scales: list[list[str]], unnamed: tuple[str, ...]
    ) -> tuple[str, ...]:
        dims = list(unnamed)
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

    def _length(self, scale: str, known: int) -> int:
        """Return the length of a netCDF dimension, along which some variable is `known` long."""
        if scale not in self._lengths and (node := self._node(scale)) and node.shape:
            is_placeholder = node.is_bare_dimension and node.growing[0]
            own = 0 if is_placeholder else node.shape[0]
            self._lengths[scale] = dimension_length(node.dataset, max(own, known))
        return max(self._lengths.get(scale, 0), known)


def _has_few_objects(root: h5g.GroupID) -> bool:
    """Tell whether a file has at most `FEW_OBJECTS` links, without visiting more than that."""
    groups, count = [root], 0
    for group in groups:
        links = links_of(group, FEW_OBJECTS + 1)
        if (count := count + len(links)) > FEW_OBJECTS:
            return False
        for leaf, address in links.items():
            with suppress(KeyError):  # The walk reports a damaged member.
                member = address and h5o.open(group, leaf)
                groups += [member] if isinstance(member, h5g.GroupID) else []
    return True
