"""Stores whose objects are extents of other files: archives, and tables of references."""

from __future__ import annotations

import errno
from abc import abstractmethod
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from slabio.engine.storage.ranges import File
from slabio.engine.storage.stores import Opened, Store
from slabio.geometry.index import Array


class PackedStore(Store):
    """It can only be read."""

    @abstractmethod
    def listed_keys(self) -> Iterable[str]:
        """Keys that show all the folders there are."""

    def children(self, key: str) -> list[str]:
        return sorted(self._folders.get(key, ()))

    @cached_property
    def _folders(self) -> dict[str, set[str]]:
        folders: dict[str, set[str]] = {}
        for path in {key.rpartition("/")[0] for key in self.listed_keys()}:
            while path:
                path, _, leaf = path.rpartition("/")
                folders.setdefault(path, set()).add(leaf)
        return folders

    def put(self, key: str, data: Array) -> None:
        raise OSError(errno.EROFS, f"{self.name('')} is read-only")

    def remove(self, key: str) -> None:
        raise OSError(errno.EROFS, f"{self.name('')} is read-only")


def opened(file: File, edge: int) -> Opened:
    """Open a whole file as an object of a store."""
    data, reader = np.empty(min(abs(edge), file.size), np.uint8), file.open()
    try:
        reader.read_into(data, file.size - len(data) if edge < 0 else 0)
    except BaseException:
        reader.close()
        raise
    return Opened(reader, file.size, data)
