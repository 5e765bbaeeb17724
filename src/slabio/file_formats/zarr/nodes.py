"""The JSON documents of a store's arrays and groups, and their consolidated copies."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from slabio.engine.storage.files import is_file, is_folder
from slabio.engine.storage.folders import Folder
from slabio.engine.storage.stores import Store
from slabio.engine.storage.urls import is_url
from slabio.engine.threads import borrowed_scratch, run
from slabio.errors import FormatError
from slabio.file_formats.zarr import MARKS
from slabio.geometry.index import Array
from slabio.parallel.scratch import Scratch

Json: TypeAlias = dict[str, Any]
DOCUMENTS = frozenset({*MARKS, ".zattrs", ".zmetadata"})
_DOCUMENT_BYTES = 2**28
_DEEPEST = 100
_INLINE = "consolidated_metadata"


def join(*parts: str) -> str:
    return "/".join(part for part in parts if part)


def is_inside(name: str) -> bool:
    """Tell whether a name stays within the store: no part is empty, all dots, or has a NUL."""
    return all(part.strip(".") and "\0" not in part for part in name.split("/"))


def encoded(document: Json) -> Array:
    return np.frombuffer(json.dumps(document, indent=2).encode(), np.uint8)


@dataclass(frozen=True)
class Node:
    """The metadata of an array or a group, including the fields that slabio does not interpret."""

    version: int
    is_array: bool
    document: Json
    """The JSON of its main document, without the attributes."""
    attrs: Json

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
            field = document[key]
            if not (isinstance(field, dict) and field.get("must_understand") is False):
                raise FormatError(f"{where} needs the extension {key!r}, which is not supported")
    return _node(3, kind == "array", document, attrs, where)


def read_node(store: Store, name: str, version: int | None = None) -> Node | None:
    """Read the node under a name, if there is one. Knowing its `version` saves requests."""
    if isinstance(store, Folder) and not is_folder(store.name(name)):
        return None
    if version != 2 and (found := read_document(store, key := join(name, "zarr.json"))) is not None:
        return _v3_node(found, store.name(key))
    for mark in (".zarray", ".zgroup") if version != 3 else ():
        if (found := read_document(store, key := join(name, mark))) is not None:
            attrs = read_document(store, join(name, ".zattrs"))
            return _node(2, mark == ".zarray", found, attrs, store.name(key))
    return None


def walk(store: Store, top: str, version: int | None) -> dict[str, Node]:
    """Read all nodes below the group `top`, parents first, by their names within it."""
    found: dict[str, Node] = {}

    def look(name: str, _: Scratch) -> None:
        if (node := read_node(store, join(top, name), version)) is not None:
            found[name] = node

    groups = [""]
    for _ in range(_DEEPEST):
        names = [
            join(group, leaf)
            for group in groups
            for leaf in store.children(join(top, group))
            if is_inside(leaf) and not _leads_back(store, join(top, group), leaf)
        ]
        run(look, names, workers=store.requests or 1)
        groups = [name for name in names if name in found and not found[name].is_array]
        if not groups:
            return {name: found[name] for name in _in_order(found)}
    raise FormatError(f"{store.name(top)} has groups nested more than {_DEEPEST} deep")


def _leads_back(store: Store, group: str, leaf: str) -> bool:
    """Tell whether a folder is a link to one of its ancestors, making the tree endless."""
    if not (isinstance(store, Folder) and os.path.islink(path := store.name(join(group, leaf)))):
        return False
    return any(os.path.samefile(path, store.name(above)) for above in [*parents(group), group])


def parents(name: str) -> list[str]:
    """Return the groups above a node, from the root down."""
    parts = name.split("/") if name else []
    return ["/".join(parts[:count]) for count in range(len(parts))]


def _in_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (name.count("/"), name.split("/")))


def read_consolidated(store: Store, top: str, group: Node) -> dict[str, Node] | None:
    """Return the nodes in a group's consolidated metadata, or None if it has none."""
    key = join(top, ".zmetadata" if group.version == 2 else group.mark)
    where = store.name(key)
    summary = read_document(store, key) if group.version == 2 else group.document.get(_INLINE)
    if summary is None:
        return None
    entries = _object(_object(summary, where).get("metadata"), where)
    nodes = {}
    for entry, document in entries.items():
        name, _, mark = entry.rpartition("/")
        if not is_inside(entry):
            raise FormatError(f"{where} is damaged: the name {entry!r} leads outside the store")
        if group.version == 3:
            nodes[entry] = _v3_node(_object(document, where), where)
        elif name and mark in MARKS:
            attrs = entries.get(join(name, ".zattrs"))
            nodes[name] = _node(2, mark == ".zarray", _object(document, where), attrs, where)
    return {name: nodes[name] for name in _in_order(nodes)}


def is_consolidated(store: Store, name: str, group: Node) -> bool:
    if group.version == 3:
        return group.document.get(_INLINE) is not None
    return read_document(store, join(name, ".zmetadata")) is not None


def consolidated(name: str, group: Node, members: Mapping[str, Node]) -> dict[str, Json]:
    """Return the documents of a group with consolidated metadata for its `members`."""
    ordered = [(member, members[member]) for member in _in_order(members)]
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
            if read_node(above[0], "") is None:
                break
        except (PermissionError, FormatError):
            break  # The folder above may be unreadable, or hold anything.
        store, prefix = above[0], join(above[1], prefix)
    return store, prefix
