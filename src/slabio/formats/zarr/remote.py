"""Saving to an object store, which has neither renames nor locks.

What no reader can see yet goes straight to its place. What would overwrite visible data waits
under ``.slabio-ID/`` within the store, and the commit has the server copy it.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from slabio.engine.objects import Store
from slabio.engine.remote import Remote
from slabio.engine.threads import run
from slabio.formats.zarr import MARKS
from slabio.formats.zarr.nodes import DOCUMENTS, Json, encoded, join
from slabio.formats.zarr.places import enclosing
from slabio.formats.zarr.stages import StoreStage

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
        self._is_begun = self._replaces = False

    def __enter__(self) -> Self:
        store, self.prefix = enclosing(self._node)
        assert isinstance(store, Remote)
        self.store = store
        self._work = join(self.prefix, _WORK + os.urandom(6).hex())
        if self.exclusive and self.exists():
            raise FileExistsError(errno.EEXIST, f'{self.path} exists; mode="w" would replace it')
        return self

    def exists(self) -> bool:
        return any(self._has(join(self.prefix, mark)) for mark in MARKS)

    def _has(self, key: str) -> bool:
        with suppress(FileNotFoundError), self.store.asking(key) as (client, path):
            client.head(path)
            return True
        return False

    def _is_empty(self, key: str) -> bool:
        return next(self.store.objects(key), None) is None

    def _was_interrupted(self) -> bool:
        """Whether objects that belong to no array may be what a killed save left."""
        return any(
            name.startswith(_WORK) and join(self.prefix, name) != self._work
            for name in self.store.children(self.prefix)
        )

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
        if not (self.exists() or self._was_interrupted()):
            raise self.not_a_store(self.path)
        self._replaces = True
        return self._begin()

    def add(self, name: str) -> Store:
        if not self._is_empty(name):
            if not self._was_interrupted():
                raise FileExistsError(
                    errno.EEXIST, f"{self.store.name(name)} exists and is not a Zarr array"
                )
            self._remove(self._keys(name))
        self._begin()
        self._added.append(name)
        return self.store

    def change(self, document: str, *, appends: bool) -> Store:
        # A chunk that an append rewrites keeps the cells that readers can see.
        return self.store if appends else self._begin()

    def publish(self, documents: Mapping[str, Json]) -> None:
        self._documents = documents

    def commit(self) -> None:
        store, new = self.store, f"{self._work}/new/"
        found = store.objects(new) if self._is_begun else ()
        waiting = {key.removeprefix(new): size for key, size in found}
        if self._replaces:
            # Without its metadata, no reader takes the mix of old and new chunks for an array.
            old = [key for key in self._keys(self.prefix) if key not in waiting]
            self._remove([join(self.prefix, name) for name in DOCUMENTS])
            self._added.append(self.prefix)
            self._remove(old)
        store.remove_all([key for key, size in waiting.items() if not size])
        copied = [key for key, size in waiting.items() if size]
        run(lambda key, _: store.copy(new + key, key), copied, workers=store.requests)
        for key, document in self._documents.items():
            store.put(key, encoded(document))
        self._added.clear()

    def _keys(self, name: str) -> list[str]:
        """All under a name but this save's work."""
        return [key for key, _ in self.store.objects(name) if not key.startswith(self._work)]

    def _remove(self, keys: Iterable[str]) -> None:
        """Metadata goes first, or an array would be left that reads as its fill value."""
        keys = list(keys)
        self.store.remove_all([key for key in keys if key.rpartition("/")[2] in DOCUMENTS])
        self.store.remove_all([key for key in keys if key.rpartition("/")[2] not in DOCUMENTS])

    def close(self) -> None:
        # Where the server is what failed, the mark of this save stays for the next one to find.
        with suppress(OSError):
            for name in self._added:
                self._remove(self._keys(name))
            if self._is_begun:
                self.store.remove_all([key for key, _ in self.store.objects(self._work)])
        self._added, self._is_begun = [], False
