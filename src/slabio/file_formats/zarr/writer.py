"""Laying out Zarr arrays, so that each chunk or shard has one writer."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from slabio.engine.sink import Sink
from slabio.engine.storage.stores import Store
from slabio.errors import FileChangedError
from slabio.file_formats.base import Change, FileWriter, Plan
from slabio.file_formats.zarr import ome
from slabio.file_formats.zarr.definition import check_name, define, define_copy, is_of, shards_for
from slabio.file_formats.zarr.metadata import FILL, describe, to_json
from slabio.file_formats.zarr.nodes import Hierarchy, Node, join, parents
from slabio.file_formats.zarr.sink import ObjectSink, ObjectWriter
from slabio.file_formats.zarr.source import ZarrArray
from slabio.file_formats.zarr.stages import StoreStage
from slabio.geometry.grid import Grid
from slabio.geometry.index import Shape
from slabio.structs import replace


def _is_one_object(change: Change, node: Node) -> bool:
    pairs = zip(change.target, node.object_shape, strict=True)
    return all(
        len(cells) and size and cells[0] // size == cells[-1] // size for cells, size in pairs
    )


class ZarrWriter(FileWriter):
    """Writes the metadata of a save.

    Names in the plan are relative to the saved path. Those here are relative to the root of the
    hierarchy that contains it.
    """

    def __init__(self, stage: StoreStage, plan: Plan) -> None:
        self._stage, self._plan, self._path = stage, plan, stage.path
        self._store, self._prefix = stage.store, stage.prefix
        self._tree = Hierarchy(stage.store, plan.existing.version if plan.existing else None)
        self._edited: dict[str, Node] = {}
        self._replaces = plan.existing is None
        self._grown: set[str] = set()
        self._keys: dict[str, str] = {}
        self._sinks: dict[str, ObjectSink] = {}
        self._stepping: dict[str, Node] = {}
        """The variables that may get further steps, as `finish` has left them."""
        self._unlocked: dict[str, Node | None] = {}
        """The arrays whose objects are written while other jobs may commit, as they were found."""
        self._dropped: list[Iterator[str]] = []
        """For each shortened array, the keys of the objects beyond its new end."""
        known = plan.existing.groups.values() if plan.existing else ()
        self._ome = ome.demands_of([*plan.groups.values(), *known])
        self._version = self._choose_version()

    def _choose_version(self) -> int:
        asked, existing = self._plan.options.get("zarr_format"), self._plan.existing
        if asked not in (None, 2, 3):
            raise ValueError(f"{self._path}: zarr_format must be 2 or 3, not {asked!r}")
        found = existing.version if existing else None
        for name in parents(self._prefix):
            if (node := self._stored(name)) is not None:
                if node.is_array:
                    raise ValueError(f"{self._path} lies within the array {self._store.name(name)}")
                found = node.version
        if None not in (asked, found) and asked != found:
            raise ValueError(f"{self._path} is in a store with zarr_format={found}, not {asked}")
        needed = self._ome and self._ome.zarr_format
        if found is None and None not in (asked, needed) and asked != needed:
            raise ValueError(
                f"{self._path}: the metadata of this OME-Zarr image is valid only with "
                f"zarr_format={needed}, not {asked}"
            )
        origin = self._plan.origin
        own = origin.version if origin and self._plan.options.get("shards") is None else None
        return int(asked or found or needed or own or 3)

    def _stored(self, name: str) -> Node | None:
        """Return the node as it is in the store, or None if this save replaces it."""
        replaced = self._replaces and self._prefix in (*parents(name), name)
        return None if replaced else self._tree.get(name)

    def lay_out(self) -> Mapping[str, Sink]:
        plan = self._plan
        is_bare = plan.existing.nameless if plan.existing else plan.nameless
        if plan.existing is not None and is_bare and plan.created:
            raise ValueError(
                f"{self._path} is a bare array, which can hold no other variable; save the first "
                "one with a name"
            )
        # Only a group can hold coordinates.
        is_bare = is_bare and len(plan.created) <= 1
        names = self._keys = {
            name: self._prefix if is_bare else join(self._prefix, name)
            for name in (*plan.created, *plan.changed)
        }
        if plan.existing is not None:
            for name, source in plan.existing.variables.items():
                if name in plan.changed and isinstance(source, ZarrArray):
                    self._tree.nodes[names[name]] = source.node  # This saves a round trip.
            new = [names[name] for name in plan.created]
            self._tree.read(above for key in new for above in (*parents(key), key))
        shards = shards_for(plan.created, plan.options.get("shards"), self._version, self._path)
        separator = self._ome.separator if self._ome else "."
        for name, schema in plan.created.items():
            where = self._path if is_bare else f"{self._path}: {name}"
            shuffle = plan.options_of(name).get("shuffle")
            if schema.dtype.kind in "fc" and schema.fill_value is None and FILL not in schema.attrs:
                # A chunk that is lost must not pass for zeros.
                schema = replace(schema, fill_value=schema.dtype.type("nan"))
            if plan.origin and name in plan.origin.verbatim and is_of(schema, self._version):
                array = define_copy(schema, shards.get(name), shuffle, where)
            else:
                array = define(schema, self._version, shards.get(name), shuffle, where, separator)
            self._create(names[name], array)
        for name, change in plan.changed.items():
            self.extend(name, change.shape)
        for name, attrs in plan.groups.items():
            self._set_attrs(self._prefix if is_bare else join(self._prefix, name), attrs)
        fresh = None if plan.existing else self._stage.replace()
        for name, key in names.items():
            node = self._node(key)
            assert node is not None
            if name in plan.changed and name not in plan.created:
                document, appends = join(key, node.mark), key in self._grown
                is_lone = len(names) == 1 and _is_one_object(plan.changed[name], node)
                target = self._stage.change(document, appends=appends, is_one_object=is_lone)
            else:
                target = fresh or self._stage.add(key)
            if name not in plan.blank:
                self._sinks[name] = self._sink(name, node, target)
        if plan.changed and not self._edited and all(map(self._is_overwritten, plan.changed)):
            keys = names.values() if self._stage.unlock() else ()
            self._unlocked = {key: self._node(key) for key in keys}
        return self._sinks

    def _is_overwritten(self, name: str) -> bool:
        """Tell whether a change covers each object that it touches, and so reads no old cell."""
        change, node = self._plan.changed[name], self._node(self._keys[name])
        assert node is not None
        grid = Grid.regular(change.shape, node.object_shape)
        return all(
            span.size == min(edges[span.block + 1], n) - edges[span.block]
            for spans, edges, n in zip(
                grid.project(change.target), grid.edges, grid.shape, strict=True
            )
            for span in spans
        )

    def _node(self, name: str) -> Node | None:
        return self._edited.get(name) or self._stored(name)

    def _create(self, name: str, node: Node) -> None:
        if name != self._prefix:
            check_name(name.removeprefix(self._prefix).lstrip("/"), self._version, self._path)
            self._group(name.rpartition("/")[0])
        if self._node(name) is not None:
            raise ValueError(f"{self._path}: {name!r} would be both a group and a variable")
        self._edited[name] = node

    def _group(self, name: str) -> Node:
        node = self._node(name)
        if node is None:
            self._create(name, node := Node.group(self._version))
        elif node.is_array:
            raise ValueError(f"{self._path}: {name!r} would be both a group and a variable")
        return node

    def extend(self, name: str, shape: Shape) -> None:
        key = self._keys[name]
        node = self._node(key)
        assert node is not None
        if list(shape) != (before := node.document["shape"]):
            if 0 in node.object_shape:
                raise ValueError(f"{self._store.name(key)} has empty chunks, so it cannot grow")
            self._edited[key] = node.with_fields(shape=list(shape))
            self._grown.add(key)
            if any(map(int.__lt__, shape, before)):
                self._dropped.append(self._objects_beyond(key, node, shape))

    def _objects_beyond(self, key: str, node: Node, shape: Shape) -> Iterator[str]:
        found = describe(self._store, key, node)
        old, new = (Grid.regular(s, node.object_shape).counts for s in (found.schema.shape, shape))
        for axis, kept in enumerate(new):
            blocks = [*map(range, old[:axis]), range(kept, old[axis]), *map(range, old[axis + 1 :])]
            yield from (found.keys % block for block in itertools.product(*blocks))

    def free_space(self) -> None:
        for key in itertools.chain(*self._dropped):
            self._store.remove(key)

    def _set_attrs(self, name: str, attrs: Mapping[str, Any]) -> None:
        node = self._node(name) if name == self._prefix else None
        node = node or self._group(name)
        self._edited[name] = replace(node, attrs=node.attrs | to_json(attrs, self._path))

    def _sink(self, name: str, node: Node, target: Store) -> ObjectSink:
        key, is_new = self._keys[name], name in self._plan.created
        found = describe(self._store, key, node)
        return ObjectSink(
            Grid.regular(self._plan.reach(name, found.schema.shape), found.form.object_shape),
            found.keys,
            ObjectWriter(found.form, target, None if is_new else self._store),
        )

    def finish(self) -> None:
        self._stage.lock()
        known, self._tree = self._tree, Hierarchy(self._store, self._tree.version)
        if not self._replaces:
            self._tree.read(group for name in self._edited for group in (*parents(name), name))
            self._check_unchanged(known)
        for key, node in self._unlocked.items():
            if self._tree.get(key) != node:
                raise FileChangedError(
                    f"another job has changed the array {self._store.name(key)} during this save; "
                    "nothing was stored, so save the region again"
                )
        consolidates = self._plan.options.get("consolidated", self._stage.can_consolidate)
        replaced = self._prefix if self._replaces else None
        self._stage.publish(self._tree.documents(self._edited, {}, replaced, consolidates))
        stepping = self._plan.stepping.keys() & self._sinks.keys()
        self._stepping = {n: node for n in stepping if (node := self._node(self._keys[n]))}

    def can_resume(self, path: str) -> bool:
        """Tell whether only the attributes of the growing arrays have changed since `finish`."""
        self._tree = Hierarchy(self._store, self._version)
        self._tree.read(self._keys[name] for name in self._stepping)
        return all(
            (now := self._tree.get(self._keys[name])) and now.is_defined_like(node)
            for name, node in self._stepping.items()
        )

    def resume(self, stage: StoreStage) -> Mapping[str, Sink]:
        self._stage, self._replaces, self._edited, sinks = stage, False, {}, {}
        for name, node in self._stepping.items():
            document, sink = join(self._keys[name], node.mark), self._sinks[name]
            target = stage.change(document, appends=True, is_one_object=False)
            objects = replace(sink.objects, target=target, old=self._store)
            sinks[name] = replace(sink, objects=objects)
        return sinks

    def _check_unchanged(self, known: Hierarchy) -> None:
        """Raise if another job has made or resized one of the arrays, as only a lock prevents."""
        for name, node in self._edited.items():
            before, now = (tree.nodes.get(name) for tree in (known, self._tree))
            shapes = [found and found.document.get("shape") for found in (before, now)]
            if node.is_array and shapes[0] != shapes[1]:
                raise FileChangedError(
                    f"another job has changed {self._store.name(name)} during this save, and the "
                    "new cells of the two may be mixed; write them again from one job"
                )
