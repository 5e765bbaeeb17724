"""Adapting zarr-python's stores to the engine's interface."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Sequence
from typing import Any

import numpy as np
from zarr import config
from zarr.abc.store import RangeByteRequest, SuffixByteRequest
from zarr.abc.store import Store as ZarrStore
from zarr.buffer.cpu import buffer_prototype
from zarr.storage import LocalStore, MemoryStore, ObjectStore

from slabio.engine.storage.folders import Folder
from slabio.engine.storage.ranges import NETWORK, RequestReader
from slabio.engine.storage.remote import check_process
from slabio.engine.storage.stores import Opened, Store
from slabio.geometry.index import Array
from slabio.parallel.scratch import Scratch


def adopt(store: ZarrStore) -> Store:
    """Wrap a store of zarr's. This must run on the event loop that the store is used from."""
    if isinstance(store, ObjectStore):
        check_process(str(store))
    # A subclass may do anything in its methods, so it is asked like any other store.
    return Folder(str(store.root)) if type(store) is LocalStore else _Bridge(store)


class _Bridge(Store):
    """Any zarr store: the engine's threads hand their requests to its event loop, and wait."""

    def __init__(self, store: ZarrStore) -> None:
        self._store, self._loop = store, asyncio.get_running_loop()
        if not isinstance(store, MemoryStore):
            self.access = NETWORK._replace(
                requests=config.get("async.concurrency") or NETWORK.requests
            )

    def name(self, key: str) -> str:
        return f"{str(self._store).rstrip('/')}/{key}"

    def _wait(self, *calls: Coroutine[Any, Any, Any]) -> list[Any]:
        async def together() -> list[Any]:
            return await asyncio.gather(*calls)

        return asyncio.run_coroutine_threadsafe(together(), self._loop).result()

    def get(self, requests: Sequence[tuple[str, Any]]) -> list[Array | None]:
        calls = [self._store.get(key, buffer_prototype, part) for key, part in requests]
        return [
            None if found is None else found.as_numpy_array().view(np.uint8)
            for found in self._wait(*calls)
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
        self._wait(self._store.set(key, buffer_prototype.buffer.from_bytes(data.tobytes())))

    def remove(self, key: str) -> None:
        self._wait(self._store.delete(key))


class _BridgedObject(RequestReader):
    def __init__(self, store: _Bridge, key: str) -> None:
        self._store, self._key, self.path = store, key, store.name(key)

    def request(self, ranges: Sequence[tuple[int, int]]) -> list[Array | None]:
        return self._store.get([(self._key, RangeByteRequest(*ends)) for ends in ranges])
