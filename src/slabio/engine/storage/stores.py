"""Stores: many objects under keys such as ``temp/c/0/1``, each written whole."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import numpy as np

from slabio.errors import FormatError
from slabio.geometry.index import Array
from slabio.parallel.cores import threads
from slabio.parallel.scratch import Scratch

_BYTES_IN_FLIGHT = 64 * 2**20
BRIDGED_GAP = 64 * 1024
"""Remote extents that lie closer than this are fetched as one."""


class Opened(Protocol):
    """One version of an object, for reading parts of it. Threads may share it."""

    size: int
    edge: Array
    """The bytes asked for at the opening; fewer if the object is shorter."""

    def read(
        self, offsets: Sequence[int], sizes: Sequence[int], scratch: Scratch
    ) -> list[Array | None]:
        """Extents, valid until `scratch` reads again. A negative offset gives None."""

    def close(self) -> None: ...


class Upload(Protocol):
    """An object while it is written. Threads may share it, for disjoint extents."""

    def write(self, data: Array, offset: int) -> None: ...


class Store(ABC):
    """Holds nothing open, so it can be sent to other ranks."""

    requests: int | None = None
    """How many requests are best made at once, where they wait more than they compute."""
    can_list = True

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

    @contextmanager
    def create(self, key: str) -> Iterator[Upload]:
        """The object appears when the block ends without an error, unless nothing was written."""
        yield (assembly := _Assembly())
        if (data := assembly.joined()) is not None:
            self.put(key, data)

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


class _Assembly:
    """An upload in memory, for stores that take an object in one piece."""

    def __init__(self) -> None:
        self._parts: dict[int, Array] = {}

    def write(self, data: Array, offset: int) -> None:
        self._parts[offset] = data.copy()

    def joined(self) -> Array | None:
        parts, self._parts = self._parts, {}
        return np.concatenate([parts[offset] for offset in sorted(parts)]) if parts else None


def read_ranges(
    get: Callable[[Sequence[tuple[int, int]]], Sequence[Array | None]],
    offsets: Sequence[int],
    sizes: Sequence[int],
    name: str,
) -> list[Array | None]:
    """`Opened.read` for stores where a request costs more than the bytes between two extents."""
    found: list[Array | None] = [None if at < 0 else np.empty(0, np.uint8) for at in offsets]
    ranges: list[tuple[int, int]] = []
    members: list[list[int]] = []
    for number in sorted((n for n, size in enumerate(sizes) if size), key=offsets.__getitem__):
        start, stop = offsets[number], offsets[number] + sizes[number]
        if not ranges or start > ranges[-1][1] + BRIDGED_GAP:
            ranges.append((start, stop))
            members.append([])
        ranges[-1] = ranges[-1][0], max(ranges[-1][1], stop)
        members[-1].append(number)
    fetched = get(ranges) if ranges else []
    for (start, stop), numbers, data in zip(ranges, members, fetched, strict=True):
        if data is None or len(data) != stop - start:
            raise FormatError(f"{name} is cut short: bytes {start} to {stop} are needed")
        for number in numbers:
            found[number] = data[offsets[number] - start :][: sizes[number]]
    return found
