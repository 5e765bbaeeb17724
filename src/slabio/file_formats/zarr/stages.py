"""Committing a save to a Zarr store, so that its objects become visible together."""

from __future__ import annotations

import errno
import os
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from slabio.engine.commit.staging import Stage
from slabio.engine.commit.transaction import Transaction
from slabio.engine.storage.files import exists, is_folder
from slabio.engine.storage.folders import Draft, Folder
from slabio.engine.storage.stores import Store
from slabio.engine.storage.syncing import sync_files
from slabio.file_formats.registry import is_url
from slabio.file_formats.zarr import is_node
from slabio.file_formats.zarr.nodes import Json, encoded, join
from slabio.file_formats.zarr.places import enclosing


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
        from slabio.file_formats.zarr.remote import RemoteStage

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
