"""Copying the structure of an HDF5 file, with all that a catalog does not describe.

A catalog has variables and plain attributes. The file itself also has links, named types, exact
attribute types, references, a user block and an order of creation, on which the readers of MATLAB,
CGNS, MINC and NWB files depend. So the writer of a copy opens the source again and walks it. The
plan says which variables to make and how; everything else is made as it is there.

A variable that keeps its name and its dimensions also keeps the attributes that tie it to its
scales. Any other is left to the writer, which defines it as it would in an update.

If a copy changes nothing, its small datasets need no plan at all: `divide` sets them apart, and the
walk has HDF5 copy them.
"""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5i, h5l, h5o, h5p, h5r, h5s, h5t

from slabio.cf.references import resolve
from slabio.engine.storage.files import FileRef
from slabio.engine.storage.ranges import File
from slabio.errors import FormatError
from slabio.file_formats.base import Origin, Plan
from slabio.file_formats.hdf5.access import is_complaint, is_live, links_of, opened_file
from slabio.file_formats.hdf5.attributes import (
    RESERVED,
    attr_names,
    is_same_attr,
    read_attrs,
    text_of,
    values_of,
)
from slabio.file_formats.hdf5.inspection import DEEPEST_WALK
from slabio.file_formats.hdf5.pipeline import FilterPipeline, plugins
from slabio.file_formats.hdf5.scales import (
    NOT_A_COORDINATE,
    create_placeholder,
    is_bare,
    object_at,
)
from slabio.file_formats.hdf5.types import cell_type, with_references_replaced
from slabio.schema import Attrs, Schema, group_of, leaf_of

_Address: TypeAlias = tuple[Any, Any]
_MERGE_COMMITTED_TYPES = 0x40
"""HDF5's ``H5O_COPY_MERGE_COMMITTED_DTYPE_FLAG``, which h5py does not name."""
SMALL_BYTES = 2**18
"""HDF5 copies a dataset of up to so many bytes in less time than planning its copy takes."""
_TIES = (b"DIMENSION_LIST", b"REFERENCE_LIST", b"_Netcdf4Coordinates", b"_Netcdf4Dimid")
"""The attributes that point to other datasets, by address or by the id of a dimension."""


class _Link(NamedTuple):
    """A link of the source, and the group of the copy that it belongs in."""

    name: str
    leaf: bytes
    source: h5g.GroupID
    target: h5g.GroupID


def _address(node: Any) -> _Address:
    found = h5g.get_objinfo(node)
    return found.fileno, found.objno


def link_properties(leaf: bytes) -> h5p.PropLCID | None:
    """Return the properties that mark a link's name as UTF-8, unless it is ASCII."""
    if leaf.isascii():
        return None
    properties = h5p.create(h5p.LINK_CREATE)
    properties.set_char_encoding(h5t.CSET_UTF8)
    return properties


def put_in_order(group: h5g.GroupID, ranks: Mapping[bytes, int]) -> None:
    """Give a group's links the creation order of `ranks`. Links without a rank come last."""
    if not h5g.open(group, b".").get_create_plist().get_link_creation_order():
        return
    present = list(links_of(group))
    wanted = sorted(present, key=lambda leaf: ranks.get(leaf, len(ranks)))
    spare = b"\1" + max(present, key=len, default=b"")
    remaining = iter(present)
    for leaf in wanted:
        if leaf not in remaining:  # A link that is moved counts as the newest.
            group.links.move(leaf, group, spare)
            group.links.move(spare, group, leaf, lcpl=link_properties(leaf))


def divide(file: File) -> tuple[list[str], dict[str, int]]:
    """Return the variables that a plain copy must plan, and the bytes of each other dataset.

    Those are the small ones of plain types. Both are empty if the file has an object that cannot be
    read, an external link or two names for one object, which only an inspection can deal with.
    """
    planned, sizes, links = list[str](), dict[str, int](), dict[int, bytes]()

    def note(link: bytes, info: h5l.LinkInfo) -> bool | None:
        """True ends the visit. It must not raise, since h5py would make that a `SystemError`."""
        if info.type != h5l.TYPE_HARD:
            return info.type != h5l.TYPE_SOFT or None
        return links.setdefault(info.u, link) != link or link.count(b"/") >= DEEPEST_WALK or None

    with suppress(FormatError), opened_file(file) as (h5, _):
        file.check()
        if not (is_live(h5) or (root := h5.id).links.visit(note, info=True)):
            for link in links.values():
                name, found = link.decode(), h5o.open(root, link)
                if not isinstance(found, h5d.DatasetID):
                    continue
                if (nbytes := _size_if_small(found)) is not None:
                    sizes[name] = nbytes
                else:
                    planned.append(_variable_name(name))
            return planned, sizes
    return [], {}


def _size_if_small(dataset: h5d.DatasetID) -> int | None:
    """Return the bytes of a small dataset's values, if they are plain and lie in its own file."""
    dtype, _, is_plain = cell_type(dataset)
    nbytes: int = dataset.get_space().get_simple_extent_npoints() * dtype.itemsize
    if nbytes > SMALL_BYTES or not is_plain or dataset.get_type().committed():
        return None
    if dataset.get_offset() is None or not dataset.get_storage_size():
        properties = dataset.get_create_plist()
        if properties.get_layout() == h5d.VIRTUAL or properties.get_external_count():
            return None
    return nbytes


class Original:
    """The source of a copy, open for reading while the copy is laid out."""

    def __init__(self, plan: Plan, origin: Origin, path: str, *, netcdf: bool) -> None:
        assert origin.file is not None
        self._plan, self._origin, self._path, self._netcdf = plan, origin, path, netcdf
        pipelines = (s.encoding and s.encoding.exact for s in plan.created.values())
        if any(isinstance(found, FilterPipeline) and found.needs_plugins for found in pipelines):
            plugins()  # HDF5 does not replace a filter once a dataset that has it is open.
        self._file, self._stack = origin.file, ExitStack()
        self.h5, _ = self._stack.enter_context(opened_file(origin.file))
        try:
            if not is_live(self.h5):
                origin.file.check()
            with origin.file.open() as reader:
                self._head = reader.read(0, self.h5.userblock_size + 9)
        except BaseException:
            self.close()
            raise
        self._copies: dict[_Address, Any] = {}
        self._groups: dict[str, tuple[h5g.GroupID, h5g.GroupID]] = {}
        self._datasets: list[_Link] = []
        self._symbolic: list[_Link] = []
        self._aliases: set[str] = set()
        """The links that stand for whatever the plan has under their names."""
        self._models: dict[str, h5py.Dataset | None] = {}
        self._others: dict[File, h5py.File | None] = {}
        self._ties: list[tuple[Any, Any, bytes]] = []
        self._referring: list[tuple[Any, Any, bytes | None]] = []
        """Objects and their copies, with the attribute that holds references; None for values."""
        self._copying = h5p.create(h5p.OBJECT_COPY)
        self._copying.set_copy_object(h5o.COPY_WITHOUT_ATTR_FLAG | _MERGE_COMMITTED_TYPES)
        self.omitted = {b"_nc3_strict"}
        """The reserved attributes of the root that the copy is not to have."""

    def close(self) -> None:
        self._models = {}
        self._stack.close()

    @property
    def user_block(self) -> bytes:
        return self._head[:-9]

    @property
    def file_settings(self) -> dict[str, Any]:
        """The arguments of `h5py.File` for a file like this one."""
        root = h5g.open(self.h5.id, b"/").get_create_plist()
        settings = {
            "track_order": bool(root.get_link_creation_order() or root.get_attr_creation_order()),
            "userblock_size": len(self.user_block) or None,
        }
        has_old_superblock = self._head[-1] < 2
        return settings | ({"libver": ("earliest", "latest")} if has_old_superblock else {})

    def model_of(self, name: str, schema: Schema) -> h5py.Dataset | None:
        """Return the dataset that a variable comes from. In a merge it may lie in another file."""
        if not (stored := schema.encoding and schema.encoding.name):
            return None
        if (model := self._dataset(stored)) is not None or name not in self._origin.homes:
            return model
        found = self._in_other(self._origin.homes[name], stored)
        return found if isinstance(found, h5py.Dataset) else None

    def merged_group(self, name: str) -> h5py.Group | None:
        """Return a group that the first file of a merge lacks, from the next file that has it."""
        found = (self._in_other(home, name) for home in dict.fromkeys(self._origin.homes.values()))
        return next((group for group in found if isinstance(group, h5py.Group)), None)

    def _in_other(self, home: File, name: str) -> Any:
        if home not in self._others:
            self._others[home] = None
            with suppress(FormatError):  # It is a classic file.
                self._others[home] = self._stack.enter_context(opened_file(home))[0]
        return h5.get(name) if (h5 := self._others[home]) else None

    def _dataset(self, name: str) -> h5py.Dataset | None:
        if name not in self._models:
            found = _opened(self.h5.id, name.encode())
            is_dataset = isinstance(found, h5d.DatasetID)
            self._models[name] = h5py.Dataset(found, readonly=True) if is_dataset else None
        return self._models[name]

    def lay_out(
        self,
        h5: h5py.File,
        create: Callable[[str, h5py.Group, str], h5py.Dataset],
        write_attrs: Callable[[h5py.HLObject, Attrs], None],
    ) -> tuple[dict[str, Schema], dict[str, Attrs]]:
        """Make all that is as in the source; return the variables and the groups that are not.

        ``create(name, group, leaf)`` makes the dataset of a variable, without its attributes.
        """
        plan, self._write_attrs, self._root = self._plan, write_attrs, h5g.open(h5.id, b"/")
        self._wanted = {*plan.groups, *(g for name in plan.created for g in _groups_above(name))}
        self._copy_group("", h5g.open(self.h5.id, b"/"), self._root)
        for name, (source, target) in self._groups.items():
            self.copy_attrs(source, target, plan.groups.get(name), True)
        unplanned = self._origin.unplanned
        alike = {name: s for name, s in plan.created.items() if self._keeps_axes(name, s)}
        lengths = self._dimension_lengths(alike) if self._netcdf and not unplanned else {}
        rest, first = dict(plan.created), dict[_Address, Schema]()
        for link in self._datasets:
            found = plan.created.get(name := _variable_name(link.name))
            is_planned = found and found.encoding and found.encoding.name == link.name
            if is_planned and (schema := alike.get(name)):
                model = self._dataset(link.name)
                assert model is not None
                earlier = first.setdefault(address := _address(model.id), schema)
                if earlier is not schema and _is_same_variable(earlier, schema):
                    self._link(link, self._copies[address])
                else:
                    made = create(name, h5py.Group(link.target), leaf_of(link.name))
                    self.copy_attrs(model.id, made.id, schema.attrs, True)
                    _copy_comment(link)
                del rest[name]
            elif link.name in lengths:
                self._copy_dimension(link, lengths[link.name])
            elif is_planned:
                continue  # The writer defines it.
            elif unplanned or (self._origin.is_whole and self._is_unlisted(link)):
                self._copy_unlisted(link)
        self._tie_scales()
        self._copy_symbolic_links()
        groups = {name: a for name, a in plan.groups.items() if name not in self._groups}
        return self._without_aliases(rest), self._without_aliases(groups)

    def finish(self) -> None:
        """Once every object exists: point the references at the copies, and order the links."""
        while self._referring:
            source, target, name = self._referring.pop()
            stored = h5py.Dataset(source) if name is None else h5a.open(source, name)
            values = stored[...] if name is None else values_of(stored)
            values = with_references_replaced(values, partial(self._reference, near=source))
            if name is None:
                target.write(h5s.ALL, h5s.ALL, values, h5t.py_create(stored.dtype))
            else:
                h5a.open(target, name).write(values, h5t.py_create(stored.dtype))
        renamed = {
            schema.encoding.name: leaf_of(name).encode()
            for name, schema in self._plan.created.items()
            if schema.encoding and schema.encoding.name != name
        }
        for path, (source, target) in self._groups.items():
            if not source.get_create_plist().get_link_creation_order():
                continue
            leaves = list(links_of(source))
            ranks = {leaf: rank for rank, leaf in enumerate(leaves)}
            for rank, leaf in enumerate(leaves) if renamed else ():
                if new := renamed.get(posixpath.join(path, leaf.decode(errors="replace"))):
                    ranks.setdefault(new, rank)
            put_in_order(target, ranks)

    def _copy_group(self, path: str, source: h5g.GroupID, target: h5g.GroupID) -> None:
        """Make the groups and named types within a group, and list its other links for later."""
        self._groups[path], self._copies[_address(source)] = (source, target), target
        unplanned, prefix = self._origin.unplanned, path and f"{path}/"
        for leaf, address in links_of(source).items():
            name = prefix + leaf.decode(errors="backslashreplace")
            link = _Link(name, leaf, source, target)
            if address is None:
                self._symbolic.append(link)
                continue
            try:
                found = None if name in unplanned else h5g.get_objinfo(source, leaf)
            except (KeyError, RuntimeError, ValueError):
                found = None  # It is damaged, which matters only if it is to be copied.
            if found is None or found.type == h5g.DATASET:
                self._datasets.append(link)
            elif (copy := self._copies.get((found.fileno, found.objno))) is not None:
                if self._origin.is_whole or name in self._wanted:
                    self._link(link, copy)
            elif found.type == h5g.TYPE:
                self.copy_by_library(h5o.open(source, leaf), target, leaf, with_attrs=True)
            elif unplanned or name in self._wanted or self._is_unreadable(name):
                if name.count("/") >= DEEPEST_WALK:
                    raise FormatError(
                        f"{self._file.path} has groups nested more than {DEEPEST_WALK} deep; "
                        'pass unsupported="skip" to copy the rest'
                    )
                member = h5g.open(source, leaf)
                self._copy_group(name, member, _group_like(member, target, leaf))
                _copy_comment(link)

    def _link(self, link: _Link, copy: Any) -> None:
        h5o.link(copy, link.target, link.leaf, lcpl=link_properties(link.leaf))
        self._aliases.add(link.name)

    def _without_aliases(self, named: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: value
            for name, value in named.items()
            if self._aliases.isdisjoint([name, *_groups_above(name)])
        }

    def _keeps_axes(self, name: str, schema: Schema) -> bool:
        """Tell whether a variable has the name, dimensions and unlimited axes of its dataset."""
        if (
            schema.encoding is None
            or (model := self._dataset(stored := schema.encoding.name or "/")) is None
        ):
            return False
        growing = [dim in schema.unlimited for dim in schema.dims[: model.ndim]]
        return (
            name == _variable_name(stored)
            and schema.dims == schema.encoding.stored_dims
            and growing == [limit is None for limit in model.maxshape]
        )

    def _dimension_lengths(self, alike: dict[str, Schema]) -> dict[str, int | None]:
        """Return the length of each bare netCDF dimension to keep; None where it is the old one.

        Variables whose dimensions cannot stay as they are, are taken out of `alike`.
        """
        names = (link.name for link in self._datasets)
        scales = {n: d for n in names if (d := self._dataset(n)) is not None and d.is_scale}
        bare = {name for name, scale in scales.items() if is_bare(scale)}
        lengths: dict[str, int | None] = dict.fromkeys(bare if self._origin.is_whole else ())
        for name, schema in self._plan.created.items():
            for dim in schema.encoding.stored_dims if schema.encoding else ():
                lengths.pop(resolve(dim, name, scales) or "", None)
        # Coordinates go first, since the other variables follow them.
        for name, schema in sorted(self._plan.created.items(), key=lambda i: i[0] not in scales):
            for axis, (dim, n) in enumerate(zip(schema.dims, schema.shape, strict=True)):
                if (place := resolve(dim, name, scales)) is None:
                    continue
                scale, model = scales[place], self.model_of(name, schema)
                grows = scale.maxshape[0] is None
                fits = grows == (dim in schema.unlimited)
                if model is not None and name in alike:
                    fits = fits and (grows or model.shape[axis] == len(scale))
                if place in bare and fits and lengths.get(place) is None:
                    lengths[place] = None if name in self._origin.untouched else n
                if not (fits and (place in bare or place in alike)):
                    alike.pop(name, None)
        return lengths

    def _copy_dimension(self, link: _Link, length: int | None) -> None:
        model = self._dataset(link.name)
        assert model is not None
        if length in (None, len(model)):
            self.copy_by_library(model.id, link.target, link.leaf, with_attrs=True)
            return
        group, grows = h5py.Group(link.target), model.maxshape[0] is None
        made = create_placeholder(group, leaf_of(link.name), length or 0, grows)
        self._copies[_address(model.id)] = made.id
        self._ties += [(model.id, made.id, name) for name in attr_names(model.id) if name in _TIES]

    def _is_unreadable(self, name: str) -> bool:
        """Tell whether the inspection has failed on an object, or on a group above it."""
        unreadable = self._origin.unreadable
        return bool(unreadable) and not unreadable.isdisjoint([name, *_groups_above(name)])

    def _is_unlisted(self, link: _Link) -> bool:
        """Tell whether a dataset is absent from the catalog, and not left out by the caller."""
        if self._is_unreadable(link.name):
            return True
        model = None if link.name in self._plan.created else self._dataset(link.name)
        return model is not None and (model.shape is None or (not self._netcdf and is_bare(model)))

    def _copy_unlisted(self, link: _Link) -> None:
        try:
            is_unplanned = link.name in self._origin.unplanned
            if is_unplanned and not h5o.get_info(link.source, link.leaf).num_attrs:
                # Neither is opened, unless a reference leads to it.
                properties = link_properties(link.leaf)
                h5o.copy(link.source, link.leaf, link.target, link.leaf, None, properties)
            elif copy := self._copies.get(_address(source := h5o.open(link.source, link.leaf))):
                self._link(link, copy)
            else:
                self.copy_by_library(source, link.target, link.leaf, with_attrs=True)
        except Exception as error:
            if not is_complaint(error):
                raise
            raise FormatError(
                f"{self._file.path}: {link.name} cannot be read: it is damaged: {error}; "
                'pass unsupported="skip" to copy the rest'
            ) from error

    def _copy_symbolic_links(self) -> None:
        """Make the soft and external links that lead to the same in the copy as in the source."""
        plan, origin, soft = self._plan, self._origin, []
        for link in self._symbolic:
            below = [n for n in plan.created if f"{n}/".startswith(f"{link.name}/")]
            found = _opened(link.source, link.leaf)
            is_variable = isinstance(found, h5d.DatasetID) and found.shape is not None
            is_unlisted = origin.unplanned or self._is_unreadable(link.name) or not is_variable
            if not (below or (origin.is_whole and is_unlisted)):
                continue
            value, properties = link.source.links.get_val(link.leaf), link_properties(link.leaf)
            if link.source.links.get_info(link.leaf).type == h5l.TYPE_SOFT:
                link.target.links.create_soft(link.leaf, value, lcpl=properties)
                soft.append((link, below))
                continue
            is_kept = origin.is_whole and origin.untouched.keys() >= set(below)
            if is_kept and (filename := self._linked_file(value[0], found)):
                link.target.links.create_external(link.leaf, filename, value[1], properties)
                self._aliases.add(link.name)
        for link, below in soft:
            path = link.source.links.get_val(link.leaf).decode(errors="backslashreplace")
            path = posixpath.normpath(posixpath.join("/", group_of(link.name), path)).lstrip("/")
            paths = [path + name.removeprefix(link.name) for name in below]
            pairs = map(plan.created.get, paths), map(plan.created.get, below)
            if origin.unplanned or all(map(_is_same_variable, *pairs)):
                self._aliases.add(link.name)
            else:
                link.target.unlink(link.leaf)  # What it led to is gone, so it takes the values.

    def _linked_file(self, filename: bytes, found: Any) -> bytes | None:
        """Return the name under which the copy finds the file of an external link to `found`.

        None if that is the source, which may be deleted next, or the file that the copy replaces.
        """
        if found is None or not isinstance(self._file, FileRef):
            return filename
        linked = os.path.realpath(h5py.h5f.get_name(found))
        source, target = (os.fsencode(path) for path in (self._file.path, self._path))
        if linked in map(os.path.realpath, (source, target)):
            return None
        beside = os.path.realpath(os.path.join(os.path.dirname(target), filename))
        # Where an absolute name fails, HDF5 still looks for the file beside the copy.
        return filename if beside == linked else bytes(linked)

    def type_of(self, stored: h5t.TypeID) -> h5t.TypeID:
        """Return a type of the source for use in the copy: a named one is the copy's own."""
        if not stored.committed():
            return stored
        return self._copies.get(_address(stored)) or stored.copy()

    def copy_by_library(
        self, source: Any, group: h5g.GroupID, leaf: bytes, *, with_attrs: bool = False
    ) -> Any:
        """Have HDF5 copy a dataset or a named type, and return the copy."""
        h5o.copy(source, b".", group, leaf, self._copying, link_properties(leaf))
        copy = self._copies[_address(source)] = h5o.open(group, leaf)
        is_dataset = isinstance(source, h5d.DatasetID)
        if (
            is_dataset
            and source.get_type().detect_class(h5t.REFERENCE)
            and source.shape is not None
        ):
            self._referring.append((source, copy, None))
        if with_attrs:
            self.copy_attrs(source, copy, None, True)
        return copy

    def copy_attrs(self, source: Any, target: Any, attrs: Attrs | None, is_alike: bool) -> None:
        """Give `target` the attributes `attrs`, or for None all those of `source`.

        Any that `source` has with the same value keeps its exact type and shape, and so does any
        that has no plain value. Those that describe dimensions are copied only if it `is_alike`.
        """
        self._copies.setdefault(_address(source), target)
        names = attr_names(source)
        old, reserved, _ = (
            read_attrs(source, netcdf=self._netcdf) if names and attrs is not None else ({}, {}, ())
        )
        new = dict(attrs or {})
        for name in names:
            key: Any = text_of(name)
            if key in RESERVED or key in reserved:
                if not is_alike or name in self.omitted:
                    continue
                if name in _TIES:
                    self._ties.append((source, target, name))
                    continue
            elif key in old and key not in new:
                continue
            elif key in new and not (key in old and is_same_attr(old[key], new[key])):
                self._write_attrs(h5py.HLObject(target), {key: new.pop(key)})
                continue
            new.pop(key, None)
            self._copy_attr(source, target, name)
        if new:
            self._write_attrs(h5py.HLObject(target), new)

    def _copy_attr(self, source: Any, target: Any, name: bytes, values: Any = None) -> None:
        """Copy one attribute in its own type, with other `values` if they are given."""
        attribute = h5a.open(source, name)
        stored, space = attribute.get_type(), attribute.get_space()
        if values is not None and values.shape != attribute.shape:
            space = h5s.create_simple(values.shape)
        copy = h5a.create(target, name, self.type_of(stored), space)
        if not space.get_simple_extent_npoints():
            return
        dtype = None
        with suppress(TypeError, ValueError):
            dtype = cell_type(attribute).dtype
        if values is None and stored.detect_class(h5t.REFERENCE):
            if dtype is None:
                raise TypeError(
                    f"{self._path}: the attribute {name!r} holds references of a kind that h5py "
                    "cannot follow; copy the file with h5repack"
                )
            self._referring.append((source, target, name))
        elif values is not None or (dtype is not None and dtype.hasobject):
            copy.write(values_of(attribute) if values is None else values, h5t.py_create(dtype))
        else:
            attribute.read(data := np.empty(attribute.shape, f"V{stored.get_size()}"), stored)
            copy.write(data, stored)

    def _tie_scales(self) -> None:
        """Copy the attributes between datasets and their scales, for those that the copy has."""
        tied = {_address(source) for source, _, name in self._ties if name == b"DIMENSION_LIST"}
        ties = [(*tie, values_of(h5a.open(tie[0], tie[2]))) for tie in self._ties]
        # Programs for the classic model expect the ids of the dimensions to count up from 0.
        scales = [c for c in self._copies.values() if isinstance(c, h5d.DatasetID)]
        scales = list(filter(h5py.h5ds.is_scale, scales)) if ties else []
        stated = [int(v.item()) for _, t, name, v in ties if name == _TIES[3] and t in scales]
        ids = {old: new for new, old in enumerate(sorted(stated))}
        for source, target, name, values in ties:
            if name == b"DIMENSION_LIST":
                for axis, references in enumerate(values):
                    found = (self._copied_reference(r, source) for r in references)
                    values[axis] = np.array([r for r in found if r], h5py.ref_dtype)
            elif name == b"REFERENCE_LIST":
                users = values[values.dtype.names[0]]
                users[:] = [self._copied_reference(r, source, tied) for r in users]
                if not len(values := values[[bool(r) for r in users]]):
                    continue
            elif len(ids) == len(scales):
                values.flat = [ids.get(number, number) for number in values.ravel().tolist()]
            self._copy_attr(source, target, name, values)
        self._ties = []

    def _copied_reference(self, reference: Any, near: Any, among: Any = None) -> Any:
        """Return a reference to the copy of an object; a null one if it has none `among` these."""
        address = None if (found := object_at(reference, near)) is None else _address(found)
        if address not in self._copies or (among is not None and address not in among):
            return h5py.Reference()
        return h5r.create(self._copies[address], b".", h5r.OBJECT)

    def _reference(self, reference: Any, near: Any) -> Any:
        if (source := object_at(reference, near)) is None:
            return type(reference)()
        copy = self._copies.get(_address(source)) or self._bring(source)
        if not isinstance(reference, h5py.RegionReference):
            return h5r.create(copy, b".", h5r.OBJECT)
        if source.rank != copy.rank or any(map(int.__gt__, source.shape, copy.shape)):
            raise ValueError(
                f"{self._path}: {h5i.get_name(near).decode()} refers to a region of "
                f"{h5i.get_name(source).decode()}, which a selection would move; copy all its cells"
            )
        region = h5r.get_region(reference, near)
        region.set_extent_simple(copy.shape)
        return h5r.create(copy, b".", h5r.DATASET_REGION, region)

    def _bring(self, source: Any) -> Any:
        """Copy an object that is not in the plan but that a reference leads to, to its own path."""
        path = h5i.get_name(source) or b""
        if path[1:].decode(errors="replace") in self._origin.unplanned:
            return h5o.open(self._root, path)
        group, parent = self._root, h5g.open(source, b"/")
        *above, leaf = path.strip(b"/").split(b"/")
        for part in above:
            parent = h5g.open(parent, part)
            group = self._copies.get(_address(parent)) or self._bring(parent)
        if not leaf or group.links.exists(leaf):
            raise ValueError(f"{self._path}: a reference leads to {path!r}, whose name is taken")
        make = _group_like if isinstance(source, h5g.GroupID) else self.copy_by_library
        self.copy_attrs(source, copy := make(source, group, leaf), None, False)
        return copy


def _copy_comment(link: _Link) -> None:
    if comment := link.source.get_comment(link.leaf):
        link.target.set_comment(link.leaf, comment)


def _opened(group: Any, name: bytes) -> Any:
    """Return the object of this name, or None if the link is missing or leads nowhere."""
    with suppress(KeyError, RuntimeError, ValueError, OSError):
        return h5o.open(group, name)
    return None


def _group_like(model: h5g.GroupID, parent: h5g.GroupID, leaf: bytes) -> h5g.GroupID:
    old, properties = model.get_create_plist(), h5p.create(h5p.GROUP_CREATE)
    properties.set_link_creation_order(old.get_link_creation_order())
    properties.set_attr_creation_order(old.get_attr_creation_order())
    properties.set_obj_track_times(False)
    return h5g.create(parent, leaf, link_properties(leaf), properties)


def _groups_above(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[:depth]) for depth in range(len(parts))]


def _variable_name(link: str) -> str:
    group, slash, leaf = link.rpartition("/")
    return group + slash + leaf.removeprefix(NOT_A_COORDINATE)


def _is_same_variable(a: Schema | None, b: Schema | None) -> bool:
    """Tell whether the plan treats two names of one dataset alike."""
    if a is None or b is None:
        return False
    facts = [(s.shape, s.dtype, s.chunks, s.compression, s.level, [*s.attrs]) for s in (a, b)]
    return facts[0] == facts[1]
