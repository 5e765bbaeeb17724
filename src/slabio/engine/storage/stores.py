"""Stores: many objects under keys such as ``temp/c/0/1``, each written whole."""

from __future__ import annotations

import errno
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from slabio.engine.storage.ranges import DISK, Access, File, RangeReader
from slabio.errors import FormatError
from slabio.geometry.index import Array
from slabio.parallel.cores import threads
from slabio.parallel.scratch import Scratch

_BYTES_IN_FLIGHT = 64 * 2**20


class Opened(NamedTuple):
    """One version of an object, for reading parts of it."""

    reader: RangeReader
    size: int
    edge: Array
    """The bytes asked for at the opening; fewer if the object is shorter."""


Upload: TypeAlias = Callable[[Array, int], None]
"""Writes bytes at an offset of an object. Threads may share it, for disjoint extents."""


class Store(ABC):
    """Objects by key. A store holds nothing open, so it can be sent to other ranks."""

    access: Access = DISK
    can_list = True

    @property
    def requests(self) -> int | None:
        """How many requests are best made at once, where they wait more than they compute."""
        return self.access.requests

    def workers(self, nbytes: int) -> int | None:
        """The number of threads for objects of `nbytes`, where it should not follow the cores."""
        return self.requests and max(min(self.requests, _BYTES_IN_FLIGHT // nbytes), threads())

    def are_near(self, first: str, second: str) -> bool:
        """Whether one request can fetch both objects, as when one follows the other in a file."""
        return False

    @abstractmethod
    def name(self, key: str) -> str:
        """The path or URL of an object."""

    @abstractmethod
    def fetch(self, keys: Sequence[str], limit: int, scratch: Scratch) -> Iterable[Array | None]:
        """Whole objects in turn, None for a missing one. They last until `scratch` fetches again.

        An object of more than `limit` bytes is a `FormatError`.
        """

    @abstractmethod
    def open(self, key: str, edge: int) -> Opened | None:
        """An object with its first `edge` bytes, or its last if `edge` is negative."""

    def verify(self, key: str) -> None:  # noqa: B027
        """Raise `FormatError` if an object that `open` has found fails the store's checksum."""

    @contextmanager
    def create(self, key: str) -> Iterator[Upload]:
        """The object appears when the block ends without an error, unless nothing was written."""
        parts: dict[int, Array] = {}
        yield lambda data, offset: parts.update({offset: data.copy()})
        if parts:
            self.put(key, np.concatenate([parts.pop(offset) for offset in sorted(parts)]))

    @abstractmethod
    def remove(self, key: str) -> None:
        """Remove an object, if it is there."""

    @abstractmethod
    def put(self, key: str, data: Array) -> None: ...

    def put_all(self, objects: Sequence[tuple[str, Array]]) -> None:
        for key, data in objects:
            self.put(key, data)

    def children(self, key: str) -> list[str]:
        """The names of the folders directly under `key`."""
        raise NotImplementedError

    def parent(self) -> tuple[Store, str] | None:
        """The store one level up, and the name of this one in it."""
        return None

    def too_large(self, key: str, size: int, limit: int) -> FormatError:
        return FormatError(
            f"{self.name(key)} is damaged: it has {size} bytes where at most {limit} are expected"
        )


class PackedStore(Store):
    """A read-only store whose objects are extents of other files: an archive, or references."""

    @abstractmethod
    def listed_keys(self) -> Iterable[str]:
        """Return at least one key from each folder; `children` builds the tree from them."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_folders"}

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
