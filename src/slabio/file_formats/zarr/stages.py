"""Committing a save to a Zarr store, so that its objects become visible together."""

from __future__ import annotations

import errno
import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from slabio.engine.commit.staging import Stage
from slabio.engine.commit.transaction import Transaction
from slabio.engine.storage.files import exists, is_folder, sync_files
from slabio.engine.storage.folders import Draft, Folder
from slabio.engine.storage.remote import Remote
from slabio.engine.storage.stores import Store
from slabio.engine.threads import run
from slabio.file_formats.registry import is_url
from slabio.file_formats.zarr import MARKS, is_node
from slabio.file_formats.zarr.nodes import DOCUMENTS, Json, enclosing, encoded, join


class StoreStage(Transaction):
    """A save of one node, which may lie within a larger hierarchy. All keys start from its root."""

    store: Store
    prefix: str
    """The node's name in `store`."""

    @abstractmethod
    def replace(self) -> Store:
        """Return the store for objects that will replace all that lies under `prefix`."""

    @abstractmethod
    def add(self, name: str) -> Store:
        """Return the store for the objects of a new array within the existing node."""

    @abstractmethod
    def change(self, document: str, *, appends: bool) -> Store:
        """Return the store for new versions of objects of the array that `document` describes."""

    @abstractmethod
    def publish(self, documents: Mapping[str, Json]) -> None:
        """Have the commit put all objects in place, and then these documents in their order."""

    def lock(self) -> None:
        """From now on, keep other writers from changing the hierarchy, if the store can."""

    def folder_to_sync(self) -> str | None:
        """Return the folder whose new files the ranks must sync, if they must."""
        return None

    def not_a_store(self, path: str) -> FileExistsError:
        return FileExistsError(
            errno.EEXIST, f"{path} exists and is not a Zarr store; remove it, or save elsewhere"
        )


def stage_for(path: str, options: Any, settings: Mapping[str, Any]) -> StoreStage:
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
        self._draft = Draft(self._root, self.new_path())
        self._whole: set[str] = set()
        self._overwritten: list[str] = []

    def exists(self) -> bool:
        """Tell whether the target exists. An empty folder does not count."""
        if not is_folder(self.path):
            return super().exists()
        with os.scandir(self.path) as entries:
            return next(entries, None) is not None

    def needs_sync(self, target: str | None = None) -> bool:
        return self.durable or self.exists()

    def folder_to_sync(self) -> str | None:
        return self._draft.hidden if self.needs_sync() else None

    def lock(self) -> None:
        self._journal.lock(self._wait)

    def _check_replaceable(self) -> None:
        if self.exists() and not is_node(self.path):
            raise self.not_a_store(self.path)

    def replace(self) -> Store:
        self._check_replaceable()
        self._whole.add(self.prefix)
        return self._made_draft()

    def add(self, name: str) -> Store:
        path = self.store.name(name)
        if exists(path) and (not is_folder(path) or os.listdir(path)):
            raise FileExistsError(errno.EEXIST, f"{path} exists and is not a Zarr array")
        return self._made_draft()

    def change(self, document: str, *, appends: bool) -> Store:
        if not appends:
            self._overwritten.append(document)
        return self._made_draft()

    def _made_draft(self) -> Draft:
        with suppress(FileExistsError):
            os.mkdir(self._draft.hidden)
        return self._draft

    def publish(self, documents: Mapping[str, Json]) -> None:
        draft = self._made_draft()
        if self._whole:
            self.lock()
            self._check_replaceable()
        for key, document in documents.items():
            draft.put(key, encoded(document))
        order = {key: number for number, key in enumerate(documents)}
        # A fresh copy of an array's document goes ahead of its chunks, and so tells whoever is
        # reading them to start again.
        for key in set(self._overwritten) - set(documents):
            draft.put(key, np.fromfile(self.store.name(key), np.uint8))
            order[key] = -2
        if self.needs_sync():
            sync_files(draft.hidden, list(order))
        for key, removes in sorted(self._entries(""), key=lambda e: order.get(e[0], -1)):
            source = os.path.join(draft.hidden, key) if key else draft.hidden
            self.move(None if removes else source, self.store.name(key))

    def _entries(self, key: str) -> Iterator[tuple[str, bool]]:
        """Yield the keys to move for a folder of the draft, and whether each is a removal.

        A new folder moves as a whole. An empty file stands for an object to be removed.
        """
        if key in self._whole or not is_folder(self.store.name(key)):
            yield key, False
            return
        with os.scandir(os.path.join(self._draft.hidden, key)) as entries:
            found = [(e.name, e.is_dir(), not e.stat().st_size) for e in entries]
        for name, has_parts, is_empty in sorted(found):
            if has_parts:
                yield from self._entries(join(key, name))
            else:
                yield join(key, name), is_empty


_WORK = ".slabio-"
_NOTHING = np.empty(0, np.uint8)


@dataclass(frozen=True)
class _Waiting(Remote):
    """Objects that wait for the commit. An empty one stands for a removal."""

    def remove(self, key: str) -> None:
        self.put(key, _NOTHING)


class RemoteStage(StoreStage):
    store: Remote

    def __init__(
        self, url: str, options: Any, *, update: bool, exclusive: bool, **_: object
    ) -> None:
        self._node = Remote.at(url, options)
        if self._node.is_web:
            raise ValueError(f"{url} cannot be written over HTTP; save to an s3:// URL")
        self.path, self.update, self.exclusive = url, update, exclusive
        self._documents: Mapping[str, Json] = {}
        self._added: list[str] = []
        self._is_begun = self._replaces = self._holds_only_copy = False

    def __enter__(self) -> Self:
        store, self.prefix = enclosing(self._node)
        assert isinstance(store, Remote)
        self.store = store
        self._work = join(self.prefix, _WORK + os.urandom(6).hex())
        if (self.update or self.exclusive) and not self.exists():
            self._finish_interrupted()
        if self.exclusive and self.exists():
            raise FileExistsError(errno.EEXIST, f'{self.path} exists; mode="w" would replace it')
        return self

    def exists(self) -> bool:
        return self._is_node(self.prefix)

    def _is_node(self, name: str) -> bool:
        return any(self._has(join(name, mark)) for mark in MARKS)

    def _has(self, key: str) -> bool:
        with suppress(FileNotFoundError), self.store.asking(key) as (client, path):
            client.head(path)
            return True
        return False

    def _is_empty(self, key: str) -> bool:
        return next(self.store.objects(key), None) is None

    def _other_work(self) -> list[str]:
        """The work folders that interrupted saves left."""
        names = [name for name in self.store.children(self.prefix) if name.startswith(_WORK)]
        return [work for name in names if (work := join(self.prefix, name)) != self._work]

    def _finish_interrupted(self) -> None:
        """Install a complete replacement whose commit failed."""
        for work in self._other_work():
            if self._is_node(join(work, "new", self.prefix)):
                documents = self._install(work, replaces=True)
                for key in sorted(documents, key=_writing_order):
                    self.store.copy(f"{work}/new/{key}", key)
                self._remove_work(work)
                return

    def _begin(self) -> Store:
        if not self._is_begun:
            self._is_begun = True
            self.store.put(f"{self._work}/begun", _NOTHING)
        waiting = self.store.within(f"{self._work}/new")
        return _Waiting(waiting.origin, waiting.prefix, waiting.options)

    def replace(self) -> Store:
        if self._is_empty(self.prefix):
            self._begin()
            self._added.append(self.prefix)
            return self.store
        if not (self.exists() or self._other_work()):
            raise self.not_a_store(self.path)
        self._replaces = True
        return self._begin()

    def add(self, name: str) -> Store:
        if not self._is_empty(name):
            if not self._other_work():
                raise FileExistsError(
                    errno.EEXIST, f"{self.store.name(name)} exists and is not a Zarr array"
                )
            self._remove(self._keys(name, self._work))
        self._begin()
        self._added.append(name)
        return self.store

    def change(self, document: str, *, appends: bool) -> Store:
        # A chunk that an append rewrites keeps the cells that readers can see.
        return self.store if appends else self._begin()

    def publish(self, documents: Mapping[str, Json]) -> None:
        self._documents = documents

    def commit(self) -> None:
        if self._replaces:
            waiting = self._begin()
            for key in sorted(self._documents, key=_writing_order):
                if not self.prefix or key.startswith(f"{self.prefix}/"):
                    waiting.put(key, encoded(self._documents[key]))
            self._holds_only_copy = True
        try:
            if self._is_begun:
                self._install(self._work, replaces=self._replaces)
            for key, document in self._documents.items():
                self.store.put(key, encoded(document))
        except OSError as error:
            if self._replaces:
                copy = self.store.name(join(self._work, "new", self.prefix))
                error.add_note(f"{self.path} is incomplete; all the new data is kept at {copy}")
            raise
        self._added.clear()
        self._holds_only_copy = False

    def _install(self, work: str, *, replaces: bool) -> list[str]:
        """Copy the chunks that wait in `work` into place, and list the documents that wait."""
        store, new = self.store, f"{work}/new/"
        waiting = {key.removeprefix(new): size for key, size in store.objects(new)}
        chunks = {key: size for key, size in waiting.items() if not _is_document(key)}
        if replaces:
            # Without its metadata, no reader takes the mix of old and new chunks for an array.
            self._remove([join(self.prefix, name) for name in DOCUMENTS])
            self._remove(key for key in self._keys(self.prefix, work) if key not in chunks)
        store.remove_all([key for key, size in chunks.items() if not size])
        copied = [key for key, size in chunks.items() if size]
        run(lambda key, _: store.copy(new + key, key), copied, workers=store.requests)
        return [key for key in waiting if key not in chunks]

    def _keys(self, name: str, work: str) -> list[str]:
        """The keys under `name`, apart from those in the work folder `work`."""
        return [key for key, _ in self.store.objects(name) if not key.startswith(work)]

    def _remove(self, keys: Iterable[str]) -> None:
        """Remove metadata first, or an array would be left that reads as its fill value."""
        keys = list(keys)
        self.store.remove_all([key for key in keys if _is_document(key)])
        self.store.remove_all([key for key in keys if not _is_document(key)])

    def _remove_work(self, work: str) -> None:
        self._remove(key for key, _ in self.store.objects(work))

    def close(self) -> None:
        # If the server is what failed, the work folder stays for the next save to find.
        with suppress(OSError):
            for name in self._added:
                self._remove(self._keys(name, self._work))
            if self._is_begun and not self._holds_only_copy:
                self._remove_work(self._work)
        self._added, self._is_begun = [], False


def _is_document(key: str) -> bool:
    return key.rpartition("/")[2] in DOCUMENTS


def _writing_order(key: str) -> tuple[int, bool]:
    """Sorts members before their group, and last the document that makes a node exist."""
    return -key.count("/"), key.rpartition("/")[2] in MARKS
