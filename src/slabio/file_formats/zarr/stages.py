"""Committing a save to a Zarr store, so that its objects become visible together."""

from __future__ import annotations

import errno
import itertools
import os
import shutil
import stat
import tempfile
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import field
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, NoReturn, Self

import numpy as np

from slabio.engine.commit.transaction import Stage, Transaction
from slabio.engine.storage.files import exists, is_folder, sync_paths, tree_of
from slabio.engine.storage.folders import Draft, Folder
from slabio.engine.storage.remote import Remote
from slabio.engine.storage.stores import Store
from slabio.engine.storage.urls import StoreUrl, is_url
from slabio.engine.threads import run
from slabio.errors import FormatError
from slabio.file_formats.zarr import MARKS, is_node, pending
from slabio.file_formats.zarr.bridge import Bridge, adopt
from slabio.file_formats.zarr.nodes import (
    DOCUMENTS,
    Hierarchy,
    Json,
    enclosing,
    encoded,
    join,
    parents,
    read_document,
    together,
)
from slabio.geometry.index import Array
from slabio.schema import group_of
from slabio.structs import dataclass


class StoreStage(Transaction):
    """A save of one node, which may lie within a larger hierarchy. All keys start from its root."""

    store: Store
    prefix: str
    """The node's name in `store`."""
    can_consolidate = True
    begun_tree: Hierarchy | None = None
    """The node's hierarchy, if entering the stage has read its document already."""
    _documents: Mapping[str, Json] = MappingProxyType({})

    @abstractmethod
    def replace(self) -> Store:
        """Return the store for objects that will replace all that lies under `prefix`."""

    @abstractmethod
    def add(self, name: str) -> Store:
        """Return the store for the objects of a new array within the existing node."""

    @abstractmethod
    def change(self, document: str, *, appends: bool, is_one_object: bool) -> Store:
        """Return the store for new versions of objects of the array that `document` describes."""

    def publish(self, documents: Mapping[str, Json]) -> None:
        """Have the commit put all objects in place, and then these documents in their order."""
        self._documents = documents

    def lock(self) -> None:
        """From now on, keep other writers from changing the hierarchy, if the store can."""

    def unlock(self) -> bool:
        """Let other writers in until `lock`. False if the store has no lock to give up."""
        return False

    def occupied(self) -> FileExistsError:
        return FileExistsError(
            errno.EEXIST, f'{self.path} exists; mode="w" would replace it, and mode="a" add to it'
        )


def _not_a_store(path: str) -> FileExistsError:
    return FileExistsError(
        errno.EEXIST, f"{path} exists and is not a Zarr store; remove it, or save elsewhere"
    )


def not_an_array(path: str) -> FileExistsError:
    return FileExistsError(errno.EEXIST, f"{path} exists and is not a Zarr array")


def stage_for(path: str, options: Any, settings: Mapping[str, Any]) -> StoreStage:
    if isinstance(path, StoreUrl):
        if path.store.read_only:
            raise PermissionError(errno.EROFS, f"{path!r} is read-only")
        if isinstance(store := adopt(path.store), Bridge):
            return ObjectStage(path, store, settings.get("exclusive", False))
        path = store.name("")
    if is_url(path):
        return RemoteStage(path, options, **settings)
    return FolderStage(path, **settings)


class FolderStage(Stage, StoreStage):
    """Writes new and changed objects to a hidden folder beside the root, and then moves them in."""

    def __init__(self, path: str, **settings: Any) -> None:
        self.store, self.prefix = enclosing(Folder(path))
        super().__init__(self.store.name(""), **settings)
        self._root = self.path
        self.store = Folder(self._root)
        self.path = self.store.name(self.prefix)
        self._new = os.path.basename(self.new_path())
        """The folder, within the work folder, in which new nodes are drafted under their keys."""
        self._aliases: dict[str, str] = {}
        """For existing folders of the store: the text that starts the names of their drafts."""
        self._replaces = False
        self._overwritten: list[str] = []

    def exists(self) -> bool:
        """Tell whether the target exists. An empty folder does not count."""
        if not is_folder(self.path):
            return super().exists()
        with os.scandir(self.path) as entries:
            return next(entries, None) is not None

    def needs_sync(self, target: str | None = None) -> bool:
        return self.durable or self.exists()

    def lock(self) -> None:
        self._journal.lock(self._wait)

    def unlock(self) -> bool:
        self._journal.unlock()
        return True

    def _check_replaceable(self) -> None:
        if self.exists() and not is_node(self.path):
            raise _not_a_store(self.path)

    def replace(self) -> Store:
        self._check_replaceable()
        self._replaces = True
        return self._new_draft()

    def add(self, name: str) -> Store:
        path = self.store.name(name)
        if exists(path) and (not is_folder(path) or os.listdir(path)):
            raise not_an_array(path)
        return self._new_draft()

    def change(self, document: str, *, appends: bool, is_one_object: bool) -> Store:
        if not appends:
            self._overwritten.append(document)
        array = group_of(document)
        return self._draft_within(join(array, "c"), array)

    def _draft(self, *aliases: tuple[str, str]) -> Draft:
        # On one host, rank 0 syncs the files of all ranks together with the documents.
        return Draft(self._root, self._work, aliases, self.hosts > 1 and self.needs_sync())

    def _new_draft(self) -> Draft:
        with suppress(FileExistsError):
            os.mkdir(f"{self._work}/{self._new}")
        return self._draft(("", f"{self._new}/"))

    def _draft_within(self, *folders: str) -> Draft:
        """Return a draft for objects that lie in those of `folders` that exist, or elsewhere."""
        known = self._aliases
        found = [name for name in folders if name in known or is_folder(self.store.name(name))]
        aliases = [(f"{n}/".lstrip("/"), known.setdefault(n, f"at{len(known)}-")) for n in found]
        return self._draft(*aliases, ("", f"{self._new}/"))

    def publish(self, documents: Mapping[str, Json]) -> None:
        if self._replaces:
            self.lock()
            self._check_replaceable()
        contents = {key: encoded(document) for key, document in documents.items()}
        order = {key: number for number, key in enumerate(documents)}
        # A fresh copy of an array's document goes ahead of its chunks, and so tells whoever is
        # reading them to start again.
        for key in set(self._overwritten) - set(documents):
            contents[key], order[key] = np.fromfile(self.store.name(key), np.uint8), -2
        for key, data in contents.items():
            is_new = self._replaces and self.prefix in parents(key)
            self._draft_within(*[] if is_new else [group_of(key)]).put(key, data)
        drafts = sorted(self._drafts(), key=lambda draft: (order.get(draft[0], -1), draft[0]))
        if self.needs_sync():
            tops = [top for _, top in drafts if top]
            # The list of renames leads to a draft by way of these folders.
            above = {name for top in tops for name in parents(top[len(self._work) + 1 :])[1:]}
            folders = [f"{self._work}/{name}" for name in above]
            sync_paths(self._work, itertools.chain(folders, *map(tree_of, tops)))
        for key, source in drafts:
            self.move(source, self.store.name(key))

    def _drafts(self) -> Iterator[tuple[str, str | None]]:
        """Yield the keys that the commit changes, each with its draft, or None for a removal."""
        folders = {alias: folder for folder, alias in self._aliases.items()}
        for name in os.listdir(self._work):
            path, (alias, _, leaf) = f"{self._work}/{name}", name.partition("-")
            if name == self._new:
                yield from self._drafts_at("", path)
            elif (folder := folders.get(f"{alias}-")) is not None:
                yield from self._drafts_at(join(folder, leaf), path)

    def _drafts_at(self, key: str, path: str) -> Iterator[tuple[str, str | None]]:
        """A new folder moves as a whole. An empty file stands for an object to be removed."""
        if not stat.S_ISDIR((found := os.stat(path)).st_mode):
            yield key, path if found.st_size else None
        elif (self._replaces and key == self.prefix) or not is_folder(self.store.name(key)):
            yield key, path
        else:
            for name in os.listdir(path):
                yield from self._drafts_at(join(key, name), f"{path}/{name}")


_NOTHING = np.empty(0, np.uint8)


@dataclass(frozen=True, eq=False)
class _Waiting(Remote):
    """Objects that wait for the commit. An empty one stands for a removal."""

    written: list[tuple[str, int] | None] = field(default_factory=list)
    """The keys and sizes of the objects. None says that other processes may have added more."""

    def __getstate__(self) -> dict[str, Any]:
        self.written.append(None)
        return {**super().__getstate__(), "written": []}

    def put(self, key: str, data: Array) -> None:
        super().put(key, data)
        self.written.append((key, len(data)))

    def remove(self, key: str) -> None:
        self.put(key, _NOTHING)


class RemoteStage(StoreStage):
    """A save to an object store, which has neither renames nor locks.

    What no reader can see yet goes straight to its place. What would overwrite visible data waits
    under ``.slabio-ID/`` within the store, and the commit has the server copy it. A replacement is
    complete there, metadata included, before the old store is touched. If its commit then fails,
    that copy is kept, and the next update puts it in place.
    """

    store: Remote

    def __init__(
        self,
        url: str,
        options: Any,
        *,
        update: bool,
        exclusive: bool,
        appends: bool = False,
        **_: object,
    ) -> None:
        self._node = Remote.at(url, options)
        if self._node.is_web:
            raise ValueError(f"{url} cannot be written over HTTP; save to an s3:// URL")
        self.path, self.update, self.exclusive = url, update, exclusive
        self._appends, self._notes = appends, list[str]()
        self._added: list[str] = []
        self._is_marked = self._replaces = self._holds_only_copy = False
        self._waiting: _Waiting | None = None
        self._left: list[str] | None = None
        """The objects in the work folder, once the commit has listed them."""

    def __enter__(self) -> Self:
        node = self._node
        (store, self.prefix), self._exists, self._is_blank, note, top = together(
            node,
            [
                partial(enclosing, node),
                partial(_is_node, node, ""),
                lambda: not self.update and _is_empty(node, ""),
                lambda: self._appends and self.update and read_document(node, pending.NOTE),
                lambda: self.update and _read_ahead(node),
            ],
        )
        self.store, self._work = store, join(self.prefix, pending.WORK + os.urandom(6).hex())
        if note and self._exists:
            pending.complete(store, join(self.prefix, pending.NOTE), note)
        elif top:
            self.begun_tree = top
        if (self.update or self.exclusive) and not (self._exists or self._is_blank):
            self._finish_interrupted()
        if self.exclusive and self._exists:
            raise self.occupied()
        return self

    def exists(self) -> bool:
        return bool(self._exists)

    def _other_work(self) -> list[str]:
        """The work folders that interrupted saves left."""
        names = [name for name in self.store.children(self.prefix) if name.startswith(pending.WORK)]
        return [work for name in names if (work := join(self.prefix, name)) != self._work]

    def _finish_interrupted(self) -> None:
        """Install a complete replacement whose commit failed."""
        for work in self._other_work():
            if _is_node(self.store, join(work, "new", self.prefix)):
                self._install(work, waiting := self._waiting_in(work), replaces=True)
                for key in sorted(filter(_is_document, waiting), key=_writing_order):
                    self.store.copy(f"{work}/new/{key}", key)
                self._remove(key for key, _ in self.store.objects(work))
                self._exists = True
                return

    def _mark(self) -> None:
        """Make the work folder, by which a later save knows stray chunks to be slabio's."""
        if not self._is_marked:
            self._is_marked = True
            self.store.put(f"{self._work}/begun", _NOTHING)

    def _wait(self) -> _Waiting:
        """Return the store for the objects that the commit is to put in place."""
        if self._waiting is None:
            work = self.store.within(f"{self._work}/new")
            self._waiting = _Waiting(work.origin, work.prefix, work.options)
        return self._waiting

    def replace(self) -> Store:
        if not self._exists and (self._is_blank or _is_empty(self.store, self.prefix)):
            self._mark()
            self._added.append(self.prefix)
            return self.store
        if not (self._exists or self._other_work()):
            raise _not_a_store(self.path)
        self._replaces = True
        return self._wait()

    def add(self, name: str) -> Store:
        if not _is_empty(self.store, name):
            if not self._other_work():
                raise not_an_array(self.store.name(name))
            self._remove(self._keys(name, self._work))
        self._mark()
        self._added.append(name)
        return self.store

    def change(self, document: str, *, appends: bool, is_one_object: bool) -> Store:
        # A chunk that an append rewrites keeps the cells that readers can see.
        return self.store if appends or is_one_object else self._wait()

    def commit(self) -> None:
        if self._replaces:
            inside = f"{self.prefix}/".lstrip("/")
            self._put_documents(self._wait(), inside)
            self._holds_only_copy = True
        try:
            if self._waiting is not None:
                waiting = dict(filter(None, written := self._waiting.written))
                waiting = self._waiting_in(self._work) if None in written else waiting
                self._left = [f"{self._work}/new/{key}" for key in waiting]
                self._install(self._work, waiting, replaces=self._replaces)
            if self._appends:
                note, key = (
                    pending.note_of(self._documents, self._work),
                    join(self.prefix, pending.NOTE),
                )
                self.store.put(key, encoded(note))
            self._put_documents(self.store, "")
            self._notes = [key] if self._appends else []
        except OSError as error:
            if self._replaces:
                copy = self.store.name(join(self._work, "new", self.prefix))
                error.add_note(f"{self.path} is incomplete; all the new data is kept at {copy}")
            raise
        self._added.clear()
        self._holds_only_copy = False

    def _put_documents(self, store: Store, inside: str) -> None:
        """Write the documents whose keys start with `inside`, those of one level side by side."""
        keys = sorted((k for k in self._documents if k.startswith(inside)), key=_writing_order)
        for _, level in itertools.groupby(keys, _writing_order):
            together(store, [partial(store.put, k, encoded(self._documents[k])) for k in level])

    def _waiting_in(self, work: str) -> dict[str, int]:
        """Return the keys and sizes of the objects that wait in a work folder."""
        new = f"{work}/new/"
        return {key.removeprefix(new): size or 0 for key, size in self.store.objects(new)}

    def _install(self, work: str, waiting: Mapping[str, int], *, replaces: bool) -> None:
        """Copy the chunks that wait in `work` into place."""
        store, new = self.store, f"{work}/new/"
        chunks = {key: size for key, size in waiting.items() if not _is_document(key)}
        if replaces:
            # Without its metadata, no reader takes the mix of old and new chunks for an array.
            old = self._keys(self.prefix, work)
            top = {join(self.prefix, name) for name in DOCUMENTS}
            store.remove_all([key for key in old if key in top])
            self._remove(key for key in old if key not in chunks and key not in top)
        store.remove_all([key for key, size in chunks.items() if not size])
        copied = [key for key, size in chunks.items() if size]
        run(lambda key, _: store.copy(new + key, key), copied, workers=store.requests)

    def _keys(self, name: str, work: str) -> list[str]:
        """The keys under `name`, apart from those in the work folder `work`."""
        return [key for key, _ in self.store.objects(name) if not key.startswith(work)]

    def _remove(self, keys: Iterable[str]) -> None:
        """Remove metadata first, or an array would be left that reads as its fill value."""
        keys = list(keys)
        self.store.remove_all([key for key in keys if _is_document(key)])
        self.store.remove_all([key for key in keys if not _is_document(key)])

    def close(self) -> None:
        # If the server is what failed, the work folder stays for the next save to find.
        with suppress(OSError):
            for name in self._added:
                self._remove(self._keys(name, self._work))
            if not self._holds_only_copy:
                left = self._left or []
                if self._waiting is not None and self._left is None:
                    left = [key for key, _ in self.store.objects(self._work)]
                self._remove([*left, *[f"{self._work}/begun"] * self._is_marked, *self._notes])
        self._added, self._left, self._waiting, self._is_marked = [], None, None, False
        self._notes = []


def _is_node(store: Remote, name: str) -> bool:
    return any(together(store, [partial(store.has, join(name, mark)) for mark in MARKS]))


def _read_ahead(store: Remote) -> Hierarchy | None:
    """Return the hierarchy of a Zarr 3 node, with its root read. An inspection reports errors."""
    with suppress(OSError, FormatError):
        if (tree := Hierarchy(store, 3)).get("") is not None:
            return tree
    return None


def _is_empty(store: Remote, key: str) -> bool:
    return next(store.objects(key), None) is None


def _is_document(key: str) -> bool:
    return key.rpartition("/")[2] in DOCUMENTS


def _writing_order(key: str) -> tuple[int, bool]:
    """Sorts members before their group, and last the document that makes a node exist."""
    return -key.count("/"), key.rpartition("/")[2] in MARKS


@dataclass(frozen=True)
class _Staged(Draft):
    """The objects of a save to a ``Store`` object. An empty file stands for a removal."""

    def remove(self, key: str) -> None:
        (mark := Path(self.hidden, key)).parent.mkdir(parents=True, exist_ok=True)
        mark.write_bytes(b"")

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"{self.path} is a Store object, which ranks cannot write together; save to a path or "
            "a URL, or gather the data and pass comm=slabio.SELF"
        )


class ObjectStage(StoreStage):
    """A save to a ``Store`` object of zarr-python's, from one process.

    The objects wait in a temporary folder, so the store is not touched until all are encoded.
    """

    store: Bridge
    prefix = ""

    def __init__(self, path: str, store: Bridge, exclusive: bool) -> None:
        self.path, self.store, self._exclusive = path, store, exclusive
        self.can_consolidate = store.store.supports_consolidated_metadata
        self._replaces = False

    def __enter__(self) -> Self:
        self._exists = Hierarchy(self.store).get("") is not None
        if self._exclusive and self._exists:
            raise self.occupied()
        self._staged = _Staged(self.store.name(""), tempfile.mkdtemp(prefix="slabio-"))
        return self

    def exists(self) -> bool:
        return self._exists

    def replace(self) -> Store:
        if self._exists and not self.store.store.supports_deletes:
            raise PermissionError(errno.EROFS, f"{self.store.name('')} cannot be replaced")
        self._replaces = self._exists
        return self._staged if self._exists else self.add("")

    def add(self, name: str) -> Store:
        if not self.store.wait(self.store.store.is_empty(name))[0]:
            raise _not_a_store(self.store.name(name))
        return self._staged

    def change(self, document: str, *, appends: bool, is_one_object: bool) -> Store:
        return self._staged

    def commit(self) -> None:
        store, folder = self.store, Path(self._staged.hidden)

        def upload(file: Path, _: object) -> None:
            key, data = file.relative_to(folder).as_posix(), np.fromfile(file, np.uint8)
            if len(data):
                store.put(key, data)
            else:
                store.remove(key)

        def put_chunks() -> None:
            run(upload, filter(Path.is_file, folder.rglob("*")), workers=store.requests or 1)

        if self._replaces:
            store.wait(store.store.delete_dir(""))
        # A store that interprets the metadata, as Icechunk does, takes no chunk of an array that
        # it does not know. In any other the metadata goes last, to name only what is there.
        if self.can_consolidate:
            put_chunks()
        for key in sorted(self._documents, key=_writing_order, reverse=not self.can_consolidate):
            store.put(key, encoded(self._documents[key]))
        if not self.can_consolidate:
            put_chunks()

    def close(self) -> None:
        shutil.rmtree(self._staged.hidden, ignore_errors=True)
