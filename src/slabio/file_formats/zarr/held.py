"""A local Zarr array that is held for a loop of reads.

A writer may replace any chunk without touching the metadata, and a reader then gets the new
values. So each chunk in the cache, and each shard's index, has the stamp of its own file.
"""

from __future__ import annotations

import math
import os
import struct
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from slabio.engine.readcache import plans
from slabio.engine.readcache.cache import ChunkCache, Entry
from slabio.engine.readcache.holding import Holding
from slabio.engine.readcache.plans import WHOLE_FILE, Kind, Place
from slabio.engine.readcache.sources import HeldChunks
from slabio.engine.readcache.stamps import stamp_at
from slabio.engine.source import Source
from slabio.engine.storage.stores import Store
from slabio.file_formats.zarr.layout import Layout
from slabio.file_formats.zarr.shards import parse_index
from slabio.geometry.grid import BlockIndex
from slabio.geometry.index import Array, Shape, c_strides

_EXTENT = struct.Struct("=qq")
_shard_indexes = ChunkCache(32 * 2**20)
"""Of all arrays in the process."""


class Objects:
    """Finds the chunks of an array in a folder, by their numbers in C order."""

    def __init__(self, store: Store, keys: str, layout: Layout, shape: Shape) -> None:
        self._store, self._keys, self._layout = store, keys, layout
        counts = tuple(-(-n // c) for n, c in zip(shape, layout.codec.shape, strict=True))
        self._numbering = list(zip(c_strides(counts, 1), counts, strict=True))
        self._in_object = layout.sharding.counts if layout.sharding else (1,) * len(shape)
        self._paths = os.fsencode(store.name("").replace("%", "%%") + "/" + keys)
        self.token = -1

    def key(self, cell: Sequence[int]) -> str:
        """The key of the object that holds a chunk."""
        return self._keys % tuple(map(int.__floordiv__, cell, self._in_object))

    def stamps(self, cells: Sequence[BlockIndex]) -> list[bytes]:
        keys = list(map(self.key, cells))
        stamps = {key: stamp_at(self._store.name(key)) for key in set(keys)}
        return [stamps[key] for key in keys]

    def locate(self, number: int) -> Place | None:
        cell = [number // step % count for step, count in self._numbering]
        if self._layout.sharding is None:
            return self._paths % tuple(cell), 0, WHOLE_FILE, None
        shard, slot, first = [], 0, number
        for at, count, (step, _) in zip(cell, self._in_object, self._numbering, strict=True):
            shard.append(at // count)
            slot, first = slot * count + at % count, first - at % count * step
        entry = _shard_indexes.entries.get((self.token, first)) or self._read_index(cell, first)
        if entry is None:
            return None
        offset, size = _EXTENT.unpack_from(entry[1], slot * _EXTENT.size) if entry[1] else (-1, 0)
        return self._paths % tuple(shard), offset, size, entry[0]

    def _read_index(self, cell: Sequence[int], first: int) -> Entry | None:
        """The stamp and the extents of the shard whose `first` chunk has this number, once kept."""
        sharding, key, began = self._layout.sharding, self.key(cell), time.time_ns()
        assert sharding is not None
        if math.prod(sharding.counts) * _EXTENT.size > _shard_indexes.capacity // 4:
            return None
        stamp, extents = stamp_at(self._store.name(key)), b""
        edge = sharding.index_bytes * (1 if sharding.index_first else -1)
        if (opened := self._store.open(key, edge)) is not None:
            with closing(opened.reader):
                try:
                    index = parse_index(sharding, opened.edge, opened.size, self._layout.limit)
                except ValueError:
                    return None
            extents = index.tobytes()
        _shard_indexes.keep([((self.token, first), (stamp, extents))], began)
        return _shard_indexes.entries.get((self.token, first))


class HeldObjects(HeldChunks):
    """`check` raises unless the array that `document` describes is still the one that it was."""

    def __init__(
        self,
        base: Source,
        holding: Holding,
        layout: Layout,
        objects: Objects,
        document: str,
        check: Callable[[], None],
    ) -> None:
        super().__init__(base, holding, None, layout.codec)
        self._objects, self._document, self._check = objects, os.fsencode(document), check
        self._stamp: bytes | None = None
        objects.token = self._token

    def pick(self, key: Any, stacked: bool, out: Array | None) -> Array | None:
        if not self._is_planned:
            self._make_plan(stacked)
        if self._plan is None:
            return None
        if (stamp := self._stamp) is None:
            stamp = stamp_at(os.fsdecode(self._document))
            self._check()
            self._stamp = stamp
        result = plans.read(self._plan, key, stacked, out, -1, self._document, stamp)
        if result is False:
            self._stamp = None
            for cache in (self._holding.cache, _shard_indexes):
                cache.discard({self._token})
            return None
        return result

    def _make_plan(self, stacked: bool) -> None:
        plan, decoders = self._cached_plan(), plans.decoders_of(self._codec)
        if plan is not None and decoders is not None:
            plan = plan._replace(kind=Kind.OBJECTS, decoders=decoders)
        self._plan = plan and plan._replace(locate=self._objects.locate)
        self._is_planned = True

    def _stamps(self, cells: Sequence[BlockIndex]) -> list[bytes]:
        return self._objects.stamps(cells)

    def _confirm_version(self) -> None:
        self._check()
