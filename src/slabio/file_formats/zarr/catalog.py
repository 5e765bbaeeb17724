"""The catalog of a Zarr store."""

from __future__ import annotations

import errno
from collections.abc import Mapping
from functools import partial
from typing import Any

from slabio.engine.commit.locks import retry
from slabio.engine.commit.recovery import HiddenFolder, settled
from slabio.engine.storage.folders import Folder
from slabio.engine.storage.stores import Store
from slabio.errors import FileChangedError, FormatError
from slabio.file_formats.base import UNNAMED, Catalog
from slabio.file_formats.conventions import bounds_of, coordinates_of
from slabio.file_formats.zarr import nodes
from slabio.file_formats.zarr.metadata import describe
from slabio.file_formats.zarr.nodes import Node, enclosing, is_inside, join, store_at
from slabio.file_formats.zarr.source import Version, ZarrArray
from slabio.schema import Attrs, Schema, group_of

_WAIT_FOR_A_PAUSE = 0.5


def inspect(path: str, name: str | None, options: Mapping[str, Any] | None) -> Catalog:
    store = store_at(path, options)
    if not isinstance(store, Folder):
        return inspect_store(store, name)
    # Saves keep their journal beside the outermost group.
    outer, prefix = enclosing(store)
    look = partial(_catalog_between_commits, store, name, HiddenFolder(outer.name("")))
    return settled(outer.name(""), look) if prefix else look()


def inspect_store(store: Store, name: str | None) -> Catalog:
    """Return the catalog of a store that is not a local folder."""
    return _Inspection(store, {}).catalog(name)


def _catalog_between_commits(store: Folder, name: str | None, journal: HiddenFolder) -> Catalog:
    """Return a catalog whose arrays all have the steps of the same commit.

    A running writer may commit more often than the documents can be interpreted. They are then
    first read one right after the other, which is much faster.
    """
    inspection = _Inspection(store, {})
    catalog, arrays = inspection.catalog(name), inspection.arrays

    def are_current() -> bool:
        # In this order: a commit that ends between the two has changed a version.
        return not journal.is_unfinished() and all(
            Version.of(version.document) == version for version, _ in arrays.values()
        )

    def read_again() -> bool:
        arrays.update({key: _versioned(store, key, node) for key, (_, node) in arrays.items()})
        return are_current()

    if len(arrays) < 2 or are_current():
        return catalog
    if not retry(read_again, _WAIT_FOR_A_PAUSE):
        raise FileChangedError(f"{store.name('')} is changed faster than it can be opened")
    return _Inspection(store, arrays).catalog(name)


def _versioned(store: Store, name: str, node: Node) -> tuple[Version, Node]:
    """Read an array's documents again: only what is read after a version is of that version."""
    version = Version.of(store.name(join(name, node.mark)))
    return version, nodes.read_node(store, name, node.version) or node


class _Inspection:
    """Builds a catalog from each array's own metadata, as consolidated copies may be stale."""

    def __init__(self, store: Store, arrays: dict[str, tuple[Version, Node]]) -> None:
        self._store = store
        self.arrays = arrays
        """The documents of the local arrays that have been read, by name."""
        self._nodes: dict[str, Node | None] = {}
        self._sources: dict[str, ZarrArray] = {}
        self._format: int | None = None
        self._listed = False

    def catalog(self, wanted: str | None) -> Catalog:
        root = self._node("")
        self._format = root.version if root else None
        if root is not None and root.is_array:
            source = self._source("")
            assert source is not None
            return self._catalog_of({UNNAMED: source}, {}, nameless=True)
        if root is not None and not self._store.can_list:
            self._adopt(nodes.read_consolidated(self._store, "", root))
        if wanted and self._source(wanted) is not None:
            names, group = [wanted], wanted
            while group := group_of(group):
                self._node(group)  # For its attributes.
        else:
            self._list(wanted)
            names = [name for name, node in self._nodes.items() if node and node.is_array]
        variables = {}
        for name in names:
            if name not in variables and (source := self._source(name)) is not None:
                source.schema = coordinates_of(name, source.schema, self._schema)
                variables[name] = source
                names += [*source.schema.coords, *bounds_of(name, source.schema)]
        groups = {n: node.attrs for n, node in self._nodes.items() if node and not node.is_array}
        return self._catalog_of(variables, groups, nameless=False)

    def _catalog_of(
        self, variables: Mapping[str, ZarrArray], groups: Mapping[str, Attrs], *, nameless: bool
    ) -> Catalog:
        shards = {
            name or UNNAMED: list(source.layout.object_shape)
            for name, source in self._sources.items()
            if source.layout.sharding
        }
        version = next(node.version for node in self._nodes.values() if node)
        details = {"zarr_format": version, **({"shards": shards} if shards else {})}
        return Catalog(
            variables, {"": {}, **groups}, nameless=nameless, details=details, version=version
        )

    def _adopt(self, found: Mapping[str, Node] | None) -> None:
        if found is not None:
            self._nodes = {"": self._nodes[""], **found}
            self._listed = True

    def _list(self, wanted: str | None) -> None:
        path = self._store.name("")
        if self._store.can_list:
            self._adopt(nodes.walk(self._store, "", self._format))
        if not any(self._nodes.values()):
            if isinstance(self._store, Folder):
                raise FormatError(
                    f"{path} is not a Zarr store: it has no zarr.json, .zarray or .zgroup"
                )
            raise FileNotFoundError(errno.ENOENT, f"there is no Zarr store at {path}")
        if not self._listed and wanted:
            raise KeyError(f"{path} has no variable {wanted!r}")
        if not self._listed:
            raise ValueError(
                f"{path} has no consolidated metadata, and HTTP cannot list its variables; name one"
            )

    def _node(self, name: str) -> Node | None:
        if name not in self._nodes and not self._listed and (not name or is_inside(name)):
            self._nodes[name] = nodes.read_node(self._store, name, self._format)
        return self._nodes.get(name)

    def _schema(self, name: str) -> Schema | None:
        source = self._source(name)
        return None if source is None else source.schema

    def _source(self, name: str) -> ZarrArray | None:
        node = self._node(name)
        if node is None or not node.is_array:
            return None
        if name not in self._sources:
            where, version = self._store.name(join(name, node.mark)), None
            if isinstance(self._store, Folder):
                if name not in self.arrays:
                    self.arrays[name] = _versioned(self._store, name, node)
                version, node = self.arrays[name]
            found = describe(node, name, where)
            self._sources[name] = ZarrArray(
                found.schema, self._store, found.keys, found.layout, version
            )
        return self._sources[name]
