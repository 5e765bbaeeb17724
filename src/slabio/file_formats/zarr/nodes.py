"""The hierarchy of a store: the JSON documents of its arrays and groups, its *nodes*.

Consolidated metadata may be stale, since any program can change an array without it. So it serves
only to tell which nodes there are, and each node is read from its own documents.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import field
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from slabio.engine.overlap import overlapped_map
from slabio.engine.storage.files import FileVersion, is_file, status
from slabio.engine.storage.folders import Folder
from slabio.engine.storage.stores import PackedStore, Store
from slabio.engine.storage.urls import StoreUrl, is_url
from slabio.engine.threads import borrowed_scratch
from slabio.errors import FormatError
from slabio.file_formats.base import FEW_OBJECTS
from slabio.file_formats.zarr import MARKS
from slabio.geometry.index import Array
from slabio.structs import dataclass, replace

Json: TypeAlias = dict[str, Any]
DOCUMENTS = frozenset({*MARKS, ".zattrs", ".zmetadata"})
_DOCUMENT_BYTES = 2**28
_DEEPEST = 100
_INLINE = "consolidated_metadata"
_MARKS_OF = {2: MARKS[1:], 3: MARKS[:1], None: MARKS}


def join(*parts: str) -> str:
    return "/".join(part for part in parts if part)


def is_inside(name: str) -> bool:
    """Tell whether a name stays within the store: no part is empty, all dots, or has a NUL."""
    return all(part.strip(".") and "\0" not in part for part in name.split("/"))


def encoded(document: Json) -> Array:
    """Return a document's bytes, not indented, since that makes `json` twenty times as slow."""
    return np.frombuffer(json.dumps(document).encode(), np.uint8)


OnDisk: TypeAlias = tuple[int, FileVersion]


def on_disk(document: str) -> OnDisk | None:
    """Return the inode of a local node's folder and the version of its document, if it is there."""
    found = status(document, follow=True)
    folder = found and status(os.path.dirname(document), follow=True)
    return (folder.st_ino, FileVersion.of(found)) if found and folder else None


@dataclass(frozen=True)
class Node:
    """The metadata of an array or a group, including the fields that slabio does not interpret."""

    version: int
    is_array: bool
    document: Json
    """The JSON of its main document, without the attributes."""
    attrs: Json
    on_disk: OnDisk | None = field(default=None, compare=False)
    """For a node that was read from a local folder: which version of it this is."""

    @classmethod
    def group(cls, version: int) -> Node:
        kind = {"node_type": "group"} if version == 3 else {}
        return cls(version, False, {"zarr_format": version, **kind}, {})

    @property
    def mark(self) -> str:
        """The name of its main document."""
        return "zarr.json" if self.version == 3 else ".zarray" if self.is_array else ".zgroup"

    @property
    def object_shape(self) -> list[int]:
        """The shape of an array's chunks, or of its shards if it has them."""
        if self.version == 2:
            return list(self.document["chunks"])
        return list(self.document["chunk_grid"]["configuration"]["chunk_shape"])

    def is_defined_like(self, other: Node) -> bool:
        """Tell whether their main documents are equal, where NaN equals NaN."""
        a, b = self.document, other.document
        return a == b or json.dumps(a, sort_keys=True) == json.dumps(b, sort_keys=True)

    def documents(self, name: str) -> dict[str, Json]:
        """Return its documents by key, for the node `name`. The one that makes it exist is last."""
        if self.version == 3:
            return {join(name, self.mark): {**self.document, "attributes": self.attrs}}
        return {join(name, ".zattrs"): self.attrs, join(name, self.mark): self.document}

    def with_fields(self, **fields: Any) -> Node:
        return replace(self, document={**self.document, **fields})


def _object(value: Any, where: str) -> Json:
    if not isinstance(value, dict):
        raise FormatError(f"{where} is damaged: it holds {value!r:.40} in place of a JSON object")
    return value


def read_document(store: Store, key: str) -> Json | None:
    with borrowed_scratch() as scratch:
        (data,) = store.fetch([key], _DOCUMENT_BYTES, scratch)
        if data is None:
            return None
        try:
            value = json.loads(data.tobytes())
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{store.name(key)} is damaged: {error}") from error
    return _object(value, store.name(key))


def _node(version: int, is_array: bool, document: Json, attrs: Any, where: str) -> Node:
    if document.get("zarr_format") != version:
        raise FormatError(
            f"{where} has zarr_format {document.get('zarr_format')!r}, where {version} is expected"
        )
    return Node(version, is_array, document, _object({} if attrs is None else attrs, where))


def _v3_node(document: Json, where: str) -> Node:
    document = dict(document)
    kind, attrs = document.get("node_type"), document.pop("attributes", None)
    if kind not in ("array", "group"):
        raise FormatError(f"{where} is damaged: its node_type is {kind!r}")
    if kind == "group":
        for key in document.keys() - {"zarr_format", "node_type", _INLINE}:
            extension = document[key]
            if not (isinstance(extension, dict) and extension.get("must_understand") is False):
                raise FormatError(f"{where} needs the extension {key!r}, which is not supported")
    return _node(3, kind == "array", document, attrs, where)


def together(store: Store, calls: Iterable[Callable[[], Any]]) -> list[Any]:
    """Return the results of calls that ask a store, made side by side if each is a round trip."""
    if store.requests:
        return overlapped_map(lambda call: call(), calls, store.requests)
    return [call() for call in calls]


class Hierarchy:
    """The nodes of a store. Each is read when it is first asked for, and only once."""

    def __init__(self, store: Store, version: int | None = None) -> None:
        self.store, self.version = store, version
        self.nodes: dict[str, Node | None] = {}
        self.refusal: PermissionError | None = None
        """An answer of a server that refuses missing keys, instead of reporting them missing."""
        self._children: dict[str, dict[str, None]] = {}

    def get(self, name: str) -> Node | None:
        self.read([name])
        return self.nodes.get(name)

    def read(self, names: Iterable[str]) -> None:
        """Read several nodes side by side. The root's version of Zarr holds for those after it."""
        names = [name for name in dict.fromkeys(names) if self._is_unknown(name)]
        for version in (3, 2):
            if names and self.version in (version, None):
                found = together(self.store, [partial(self.fresh, n, version) for n in names])
                self.nodes.update(zip(names, found, strict=True))
                if "" in names and self.nodes[""] is not None:
                    self.version = version
                names = [name for name in names if self.nodes[name] is None]

    def _is_unknown(self, name: str) -> bool:
        """Tell whether only a read can show if there is a node of this name."""
        group = name.rpartition("/")[0]
        # Consolidated metadata, unlike a listing of the store, may lack the latest arrays.
        is_absent = self.store.can_list and name not in self._children.get(group, [name])
        return name not in self.nodes and (not name or (is_inside(name) and not is_absent))

    def fresh(self, name: str, version: int | None = None) -> Node | None:
        """Return a node as it is now, if there is one. Knowing its `version` saves requests."""
        store, marks, found_as = self.store, _MARKS_OF[version], None
        if isinstance(store, Folder):
            # The version comes first: only what is read after it is of that version.
            for mark in marks:
                if found_as := on_disk(store.name(join(name, mark))):
                    marks = (mark,)
                    break
            else:
                return None
        leaves = marks if marks == MARKS[:1] else (*marks, ".zattrs")
        calls = [partial(self._document, join(name, leaf)) for leaf in leaves]
        # An archive or an index knows without a request which documents it lacks.
        documents = (
            [call() for call in calls] if isinstance(store, PackedStore) else together(store, calls)
        )
        for mark, document in zip(marks, documents, strict=False):
            if document is not None:
                where, is_array = store.name(join(name, mark)), mark == ".zarray"
                if mark == "zarr.json":
                    return replace(_v3_node(document, where), on_disk=found_as)
                return replace(_node(2, is_array, document, documents[-1], where), on_disk=found_as)
        return None

    def _document(self, key: str) -> Json | None:
        """Read a document. S3 refuses a missing key to whoever may not list the bucket."""
        try:
            return read_document(self.store, key)
        except PermissionError as error:
            try:
                if self.refusal is None:
                    read_document(self.store, f"absent-{os.urandom(8).hex()}")
            except PermissionError:
                self.refusal = error
            if self.refusal is None or isinstance(self.store, Folder | PackedStore):
                raise
            return None

    def listing(self, name: str, group: Node) -> dict[str, Node] | None:
        """Return the nodes in a group's consolidated metadata, or None if it has none."""
        key = join(name, ".zmetadata" if group.version == 2 else group.mark)
        summary = self._document(key) if group.version == 2 else group.document.get(_INLINE)
        if summary is None:
            return None
        where, nodes = self.store.name(key), {}
        entries = _object(_object(summary, where).get("metadata"), where)
        for entry, document in entries.items():
            member, _, mark = entry.rpartition("/")
            if not is_inside(entry):
                raise FormatError(f"{where} is damaged: the name {entry!r} leads outside the store")
            if group.version == 3:
                nodes[entry] = _v3_node(_object(document, where), where)
            elif member and mark in MARKS:
                attrs = entries.get(join(member, ".zattrs"))
                nodes[member] = _node(2, mark == ".zarray", _object(document, where), attrs, where)
        return nodes

    def children(self, group: str) -> list[str]:
        """Return the full names of what may be nodes directly in a group."""
        store = self.store
        if store.can_list and group not in self._children:
            leaves = [leaf for leaf in store.children(group) if is_inside(leaf)]
            leaves = [leaf for leaf in leaves if not _leads_back(store, group, leaf)]
            self._children[group] = dict.fromkeys(join(group, leaf) for leaf in leaves)
        elif not store.can_list and not self._children:
            if (root := self.get("")) is None or (listed := self.listing("", root)) is None:
                raise UnlistedError(
                    f"{store.name('')} has no consolidated metadata, and its variables cannot be "
                    "listed; name one"
                )
            for name in sorted(listed):
                self._children.setdefault(name.rpartition("/")[0], {})[name] = None
        return list(self._children.get(group, ()))

    def walk(self, top: str, most: float = math.inf) -> dict[str, Node] | None:
        """Return the nodes below the group `top`, parents first, or None if there are too many."""
        store, groups, found = self.store, [top], dict[str, Node]()
        summary = node.document.get(_INLINE) if (node := self.nodes.get(top)) else None
        listed = summary.get("metadata") if isinstance(summary, dict) else None
        if store.requests and isinstance(listed, dict) and len(listed) <= most:
            likely = [join(top, name) for name in listed]  # This saves a round trip.
            together(store, [partial(self.children, top), partial(self.read, likely)])
        for _ in range(_DEEPEST):
            inside = together(store, [partial(self.children, group) for group in groups])
            names = [name for some in inside for name in some]
            if len(found) + len(names) > most:
                return None
            self.read(names)
            found |= {name: node for name in names if (node := self.nodes[name]) is not None}
            groups = [name for name in names if name in found and not found[name].is_array]
            if not groups:
                return found
        raise FormatError(f"{store.name(top)} has groups nested more than {_DEEPEST} deep")

    def documents(
        self,
        edited: Mapping[str, Node],
        places: Mapping[str, str | None],
        replaced: str | None = None,
        consolidates: bool = False,
    ) -> dict[str, Json]:
        """Return the documents of the `edited` nodes, and the consolidated metadata above them.

        A group comes after its members, so that it never lists what is not there yet. `places` has
        the new names of nodes that move, and None for those that go. All that lies at `replaced`
        goes too. If that is the root, `consolidates` says whether it gets consolidated metadata.
        """

        def is_kept(name: str) -> bool:
            return replaced not in (*parents(name), name)

        affected = {group for name in edited for group in (*parents(name), name)}
        self.read(filter(is_kept, affected))
        documents: dict[str, Json] = {}
        for name in sorted(affected, key=lambda name: (-len(parents(name)), name)):
            stored = self.get(name) if is_kept(name) else None
            node, place = edited.get(name) or stored, places.get(name, name)
            if node is None or place is None:
                continue
            listed: dict[str, Node] | None = {} if consolidates and not (name or stored) else None
            if stored is not None and not node.is_array:
                listed = self._members(name, stored)
            if node.is_array or listed is None:
                documents |= node.documents(place) if name in edited else {}
                continue
            members = {member: kept for member, kept in listed.items() if is_kept(member)}
            members = {
                moved.removeprefix(name).lstrip("/"): member
                for key, member in {**members, **edited}.items()
                if name in parents(key) and (moved := places.get(key, key))
            }
            documents |= _consolidated(name, node, members)
        return documents

    def _members(self, name: str, group: Node) -> dict[str, Node] | None:
        """Return the nodes below a group by their full names, if it has consolidated metadata.

        A short listing is made anew, which mends what other programs have left stale. A long one
        is taken as it is, so that an update need not read all the other nodes.
        """
        if (listed := self.listing(name, group)) is None:
            return None
        if len(listed) <= FEW_OBJECTS:
            return self.walk(name) or {}
        return {join(name, member): node for member, node in listed.items()}


class UnlistedError(ValueError):
    """Neither the store nor its consolidated metadata can tell which nodes there are."""


def _leads_back(store: Store, group: str, leaf: str) -> bool:
    """Tell whether a folder is a link to one of its ancestors, making the tree endless."""
    if not (isinstance(store, Folder) and os.path.islink(path := store.name(join(group, leaf)))):
        return False
    return any(os.path.samefile(path, store.name(above)) for above in [*parents(group), group])


def parents(name: str) -> list[str]:
    """Return the groups above a node, from the root down."""
    parts = name.split("/") if name else []
    return ["/".join(parts[:count]) for count in range(len(parts))]


def _consolidated(name: str, group: Node, members: Mapping[str, Node]) -> dict[str, Json]:
    """Return the documents of a group with consolidated metadata for its `members`."""
    ordered = sorted(members.items(), key=lambda item: (item[0].count("/"), item[0].split("/")))
    if group.version == 2:
        entries = group.documents("")
        for member, node in ordered:
            entries |= node.documents(member)
        summary = {"zarr_consolidated_format": 1, "metadata": entries}
        return {**group.documents(name), join(name, ".zmetadata"): summary}

    def listing(node: Node, entries: Json) -> Node:
        inline = {"kind": "inline", "must_understand": False, "metadata": entries}
        return node if node.is_array else node.with_fields(**{_INLINE: inline})

    entries = {member: listing(node, {}).documents("")["zarr.json"] for member, node in ordered}
    return listing(group, entries).documents(name)


def store_at(path: str, options: Mapping[str, Any] | None) -> Store:
    if isinstance(path, StoreUrl):
        from slabio.file_formats.zarr.bridge import adopt

        return adopt(path.store)
    if is_url(path):
        from slabio.engine.storage.remote import Remote

        return Remote.at(path, options)
    if is_file(path):
        raise FormatError(f"{path} is a file, and a Zarr store is a folder")
    return Folder(path)


def enclosing(store: Store) -> tuple[Store, str]:
    """Return the root of the hierarchy that `store` is part of, and its name from there."""
    prefix = ""
    while (above := store.parent()) is not None:
        try:
            if Hierarchy(above[0]).fresh("") is None:
                break
        except (PermissionError, FormatError):
            break  # The folder above may be unreadable, or hold anything.
        store, prefix = above[0], join(above[1], prefix)
    return store, prefix
