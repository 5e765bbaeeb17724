"""The catalog of a Zarr store: all of it, or the parts that are asked for."""

from __future__ import annotations

import errno
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial

from slabio.cf.references import bounds_of, coordinates_of, named_in, places_of
from slabio.engine.commit.locks import retry
from slabio.engine.commit.recovery import HiddenFolder, settled
from slabio.engine.storage.files import file_changed
from slabio.engine.storage.folders import Folder
from slabio.engine.storage.stores import Store
from slabio.errors import FileChangedError, FormatError
from slabio.file_formats.base import FEW_OBJECTS, OUTLINE, UNNAMED, Catalog
from slabio.file_formats.zarr.metadata import describe, dims_of
from slabio.file_formats.zarr.nodes import (
    Hierarchy,
    Node,
    UnlistedError,
    enclosing,
    join,
    on_disk,
    parents,
)
from slabio.file_formats.zarr.source import ZarrArray
from slabio.schema import Schema

_WAIT_FOR_A_PAUSE = 0.5
_REFERENCES = ("coordinates", "grid_mapping", "bounds", "climatology")


def inspect_store(store: Store, name: str | None) -> Catalog:
    """Return the catalog of a store, as `Format.inspect` does."""
    return _of_one_commit(store, None, lambda inspection: inspection.around(name))


def outline_of(tree: Hierarchy) -> Catalog:
    """Return the outline of a remote store, some of whose nodes have been read."""
    return _Inspection(tree).around(OUTLINE)


def _more(store: Store, version: int | None, inode: int, names: Sequence[str] | None) -> Catalog:
    """The catalog's `more`. `inode` is that of a local store's folder, which a save replaces."""
    if inode and _inode(Hierarchy(store, version).get("")) != inode:
        raise file_changed(store.name(""))
    return _of_one_commit(store, version, lambda i: i.whole() if names is None else i.parts(names))


def _inode(root: Node | None) -> int:
    return root.on_disk[0] if root and root.on_disk else 0


def _of_one_commit(
    store: Store, version: int | None, make: Callable[[_Inspection], Catalog]
) -> Catalog:
    """Return a catalog whose local arrays all have the steps of the same commit.

    A running writer may commit more often than the documents can be interpreted. They are then
    first read one right after the other, which is much faster.
    """
    if not isinstance(store, Folder):
        return make(_Inspection(Hierarchy(store, version)))
    outer, prefix = enclosing(store)
    journal = HiddenFolder(outer.name(""))  # Saves keep it beside the outermost group.

    def arrays(tree: Hierarchy) -> dict[str, Node]:
        return {name: node for name, node in tree.nodes.items() if node and node.is_array}

    def is_current(tree: Hierarchy) -> bool:
        # In this order: a commit that ends between the two has changed a version.
        return not journal.is_unfinished() and all(
            on_disk(store.name(join(name, node.mark))) == node.on_disk
            for name, node in arrays(tree).items()
        )

    def read_again(tree: Hierarchy) -> bool:
        tree.nodes |= {name: tree.fresh(name, old.version) for name, old in arrays(tree).items()}
        return is_current(tree)

    def look() -> Catalog:
        catalog = make(_Inspection(tree := Hierarchy(store, version)))
        if len(arrays(tree)) < 2 or is_current(tree):
            return catalog
        if not retry(partial(read_again, tree), _WAIT_FOR_A_PAUSE):
            raise FileChangedError(f"{store.name('')} is changed faster than it can be opened")
        return make(_Inspection(tree))

    return settled(outer.name(""), look) if prefix else look()


class _Inspection:
    """Makes one catalog from the nodes of a hierarchy."""

    def __init__(self, tree: Hierarchy) -> None:
        self._tree, self._path = tree, tree.store.name("")
        self._sources: dict[str, ZarrArray] = {}

    def around(self, wanted: str | None) -> Catalog:
        self._tree.read([*parents(wanted or ""), wanted or ""])
        if (root := self._tree.get("")) is not None and root.is_array:
            return self._catalog({UNNAMED: self._source("", root)}, is_whole=True, nameless=True)
        if wanted and self._schema(wanted) is not None:
            return self.parts([wanted])
        try:
            return self.whole(FEW_OBJECTS if wanted == OUTLINE and root else math.inf)
        except UnlistedError:
            if root is None or (wanted and self._tree.refusal):
                raise self._no_store() from None
            if wanted == OUTLINE:
                return self._catalog({}, is_whole=False)
            if wanted:
                raise KeyError(f"{self._path} has no variable {wanted!r}") from None
            raise

    def whole(self, most: float = math.inf) -> Catalog:
        self._tree.get("")
        found = self._tree.walk("", most)
        return self._catalog(self._variables(found or ()), is_whole=found is not None)

    def parts(self, wanted: Sequence[str]) -> Catalog:
        tree, names = self._tree, [name.rstrip("/") for name in wanted]
        tree.read(["", *(above for name in names for above in parents(name)), *names])
        for group in [name[:-1] for name in wanted if name.endswith("/")]:
            if (node := tree.get(group)) is not None and not node.is_array:
                names += tree.children(group)
        return self._catalog(self._variables(names), is_whole=False)

    def _variables(self, wanted: Iterable[str]) -> dict[str, ZarrArray]:
        """Return those of the names that are arrays, with their coordinates and bounds."""
        names, variables = list(wanted), dict[str, ZarrArray]()
        while names:
            self._tree.read(names)
            arrays = {n: node for n in names if (node := self._array(n)) and n not in variables}
            if self._tree.store.requests:
                self._tree.read(p for n, node in arrays.items() for p in _references(n, node))
            names = []
            for name, node in arrays.items():
                source = variables[name] = self._source(name, node)
                source.schema = coordinates_of(name, source.schema, self._schema)
                names += [*source.schema.coords, *bounds_of(name, source.schema)]
        return variables

    def _catalog(
        self, variables: dict[str, ZarrArray], *, is_whole: bool, nameless: bool = False
    ) -> Catalog:
        nodes = {name: node for name, node in self._tree.nodes.items() if node is not None}
        if not nodes:
            raise self._no_store()
        version = self._tree.version or next(iter(nodes.values())).version
        shards = {n: list(v.form.object_shape) for n, v in variables.items() if v.form.sharding}
        more = partial(_more, self._tree.store, self._tree.version, _inode(nodes.get("")))
        return Catalog(
            variables,
            {"": {}} | {name: node.attrs for name, node in nodes.items() if not node.is_array},
            nameless=nameless,
            details={"zarr_format": version, **({"shards": shards} if shards else {})},
            version=version,
            more=None if is_whole else more,
        )

    def _no_store(self) -> Exception:
        if isinstance(self._tree.store, Folder):
            return FormatError(
                f"{self._path} is not a Zarr store: it has no zarr.json, .zarray or .zgroup"
            )
        absent = FileNotFoundError(errno.ENOENT, f"there is no Zarr store at {self._path}")
        return self._tree.refusal or absent

    def _array(self, name: str) -> Node | None:
        return node if (node := self._tree.get(name)) is not None and node.is_array else None

    def _schema(self, name: str) -> Schema | None:
        return None if (node := self._array(name)) is None else self._source(name, node).schema

    def _source(self, name: str, node: Node) -> ZarrArray:
        if name not in self._sources:
            store = self._tree.store
            self._sources[name] = ZarrArray(*describe(store, name, node), store, name, node)
        return self._sources[name]


def _references(name: str, node: Node) -> list[str]:
    """Return the names at which an array's coordinates and bounds may lie, to read them ahead."""
    words = named_in(node.attrs, *_REFERENCES)
    with suppress(KeyError, TypeError):  # `describe` reports a document without a shape.
        words += dims_of(node, len(node.document["shape"]))
    return [place for word in words for place in places_of(word, name)]
