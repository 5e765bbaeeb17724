"""zarr-python's ``Store`` objects, such as Icechunk's, as stores of the engine."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Coroutine, Sequence
from typing import Any

import numpy as np
from zarr import config
from zarr.abc.store import RangeByteRequest, SuffixByteRequest
from zarr.abc.store import Store as ZarrStore
from zarr.buffer.cpu import buffer_prototype
from zarr.storage import LocalStore, MemoryStore, ObjectStore, StorePath

from slabio.engine.storage.buckets import check_process
from slabio.engine.storage.folders import Folder
from slabio.engine.storage.ranges import NETWORK, RequestReader
from slabio.engine.storage.stores import Opened, Store
from slabio.engine.storage.urls import shown
from slabio.file_formats.zarr import MARKS, internals
from slabio.geometry.index import Array
from slabio.parallel.scratch import Scratch


def adopt(store: ZarrStore, loop: asyncio.AbstractEventLoop | None = None) -> Store:
    """Wrap a store of zarr's, which is used from `loop`, or else from zarr's own event loop."""
    # A subclass may do anything in its methods, so it is asked like any other store.
    if type(store) is LocalStore:
        return Folder(os.path.abspath(store.root))
    bridge = Bridge(store, loop)
    if loop is None:
        bridge.wait(StorePath.open(store, ""))
    return bridge


class Bridge(Store):
    """Any zarr store: the engine's threads hand their requests to its event loop, and wait."""

    def __init__(self, store: ZarrStore, loop: asyncio.AbstractEventLoop | None) -> None:
        self.store, self._loop, self.can_list = store, loop, store.supports_listing
        if not isinstance(store, MemoryStore):
            # zarr's own limit, of 10 requests by default, is a setting only for its pipeline.
            requests = config.get("async.concurrency") if loop else None
            self.access = NETWORK._replace(requests=requests or NETWORK.requests)

    def __reduce__(self) -> tuple[Any, ...]:
        return adopt, (self.store,)

    def name(self, key: str) -> str:
        is_plain = type(self.store).__str__ is object.__str__
        top = f"<{type(self.store).__name__}>" if is_plain else str(self.store)
        return f"{shown(top).rstrip('/')}/{key}".rstrip("/")

    def wait(self, *calls: Coroutine[Any, Any, Any]) -> list[Any]:
        """Run calls of the store's methods side by side, and return their results."""

        async def together() -> list[Any]:
            return await asyncio.gather(*calls)

        if isinstance(self.store, ObjectStore):
            check_process(self.name(""))
        if self._loop is None:
            return internals.sync(together())
        return asyncio.run_coroutine_threadsafe(together(), self._loop).result()

    def children(self, key: str) -> list[str]:
        async def names() -> set[str]:
            return {name.strip("/") async for name in self.store.list_dir(key)}

        return sorted(self.wait(names())[0] - {*MARKS, ".zattrs", ".zmetadata"})

    def get(self, requests: Sequence[tuple[str, Any]]) -> list[Array | None]:
        calls = [self.store.get(key, buffer_prototype, part) for key, part in requests]
        return [
            None if found is None else found.as_numpy_array().view(np.uint8)
            for found in self.wait(*calls)
        ]

    def fetch(self, keys: Sequence[str], limit: int, scratch: Scratch) -> list[Array | None]:
        return self.get([(key, None) for key in keys])

    def open(self, key: str, edge: int) -> Opened | None:
        (data,) = self.get(
            [(key, SuffixByteRequest(-edge) if edge < 0 else RangeByteRequest(0, edge))]
        )
        if data is None:
            return None
        # Many stores fetch all of an object to tell its size, so each extent is checked instead.
        return Opened(
            _BridgedObject(self, key), len(data) if len(data) < abs(edge) else 2**62, data
        )

    def put(self, key: str, data: Array) -> None:
        self.wait(self.store.set(key, buffer_prototype.buffer.from_bytes(data.tobytes())))

    def remove(self, key: str) -> None:
        # Icechunk refuses to delete a chunk beyond the end of its array, and a zip file any.
        if self._loop is not None or self.wait(self.store.exists(key))[0]:
            self.wait(self.store.delete(key))


class _BridgedObject(RequestReader):
    def __init__(self, store: Bridge, key: str) -> None:
        self._store, self._key, self.path = store, key, store.name(key)

    def request(self, ranges: Sequence[tuple[int, int]]) -> list[Array | None]:
        return self._store.get([(self._key, RangeByteRequest(*ends)) for ends in ranges])
