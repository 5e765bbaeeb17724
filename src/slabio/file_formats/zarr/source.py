"""Reading a Zarr array."""

from __future__ import annotations

import itertools
import json
import math
import os
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from slabio.engine.chunked.chunks import Stored, read_chunks, unmasked
from slabio.engine.readcache import plans
from slabio.engine.readcache.cache import ChunkCache, Entry
from slabio.engine.readcache.holding import Holding
from slabio.engine.readcache.plans import WHOLE_FILE, Kind, Place
from slabio.engine.readcache.sources import HeldChunks
from slabio.engine.readcache.stamps import stamp_at
from slabio.engine.source import Source
from slabio.engine.storage.ranges import Access
from slabio.engine.storage.stores import Store
from slabio.engine.threads import batch_size, batched
from slabio.errors import FileChangedError, FormatError
from slabio.file_formats.zarr.codecs import Layout
from slabio.file_formats.zarr.shards import Shard, parse_index, split
from slabio.geometry.grid import BlockIndex, Grid, Overlap, block_of
from slabio.geometry.index import Array, Indices, Shape, c_strides
from slabio.parallel.scratch import Scratch
from slabio.schema import Schema


@dataclass(frozen=True)
class Version:
    """Tells whether a local array is still the one whose metadata was read.

    The chunks of one that was replaced would read as missing, or as another array's.
    """

    document: str
    identity: tuple[int, int, int]

    @classmethod
    def of(cls, document: str) -> Version:
        folder, status = os.stat(os.path.dirname(document)), os.stat(document)
        return cls(document, (folder.st_ino, status.st_ino, status.st_mtime_ns))

    def check(self, shape: Shape) -> None:
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            now = Version.of(self.document)
            if now == self or (now.identity[0] == self.identity[0] and self._has_grown(shape)):
                return
        raise FileChangedError(
            f"{os.path.dirname(self.document)} has changed since it was opened; open it again"
        )

    def _has_grown(self, shape: Shape) -> bool:
        with open(self.document, "rb") as file:
            now = tuple(json.load(file)["shape"])
        return now != shape and all(a >= b for a, b in zip(now, shape, strict=True))


@dataclass(eq=False)
class ZarrArray(Source):
    schema: Schema
    store: Store
    keys: str
    """``keys % cell`` is the key of an object."""
    layout: Layout
    version: Version | None

    def grain(self) -> Grid:
        return Grid.regular(self.schema.shape, self.layout.codec.shape)

    def access(self) -> Access:
        return self.store.access

    def suits_tiles(self) -> bool:
        return self.store.requests is None

    def read(self, indices: Indices, out: Array) -> None:
        spans = Grid.regular(self.schema.shape, self.layout.object_shape).project(indices)
        parts = ((self.keys % block_of(part), part) for part in itertools.product(*spans))
        try:
            read_objects(self.store, self.layout, parts, math.prod(map(len, spans)), out)
        except FormatError:
            self._check_version()
            raise
        self._check_version()

    def held(self, holding: Holding) -> Source:
        # Only a request for each chunk could tell whether a remote one is still current.
        if self.version is None or not self.schema.ndim:
            return self
        objects = Objects(self.store, self.keys, self.layout, self.schema.shape)
        document = self.version.document
        return HeldObjects(self, holding, self.layout, objects, document, self._check_version)

    def _check_version(self) -> None:
        if self.version is not None:
            self.version.check(self.schema.shape)


_REQUEST_BYTES = 2 * 2**20


def read_objects(
    store: Store, layout: Layout, parts: Iterable[tuple[str, Overlap]], count: int, out: Array
) -> set[str]:
    """Read a part of each of `count` objects into `out`; return the keys of the missing ones."""
    read = _read_chunks if layout.sharding is None else _read_shards
    return read(store, layout, parts, count, out)


def _read_chunks(
    store: Store, layout: Layout, parts: Iterable[tuple[str, Overlap]], count: int, out: Array
) -> set[str]:
    codec, missing = layout.codec, set[str]()

    def fetch(keys: Sequence[str], scratch: Scratch) -> list[Stored | None]:
        chunks = unmasked(store.fetch(keys, layout.limit, scratch))
        missing.update([key for key, chunk in zip(keys, chunks, strict=True) if chunk is None])
        return chunks

    if not layout.is_direct:
        batches = batched(parts, 1)  # Chunks that zarr-python decodes may have any size.
    elif store.requests:
        batches = _by_request(store, parts, _REQUEST_BYTES // codec.nbytes)
    else:
        batches = batched(parts, batch_size(count, codec.nbytes))
    read_chunks(
        codec,
        batches,
        out,
        fetch=fetch,
        describe=lambda key: f"the chunk {store.name(key)}",
        count=count,
        requests=store.workers(codec.nbytes),
    )
    return missing


def _by_request(
    store: Store, parts: Iterable[tuple[str, Overlap]], most: int
) -> Iterator[list[tuple[str, Overlap]]]:
    """Group the chunks into batches of up to `most` that can be fetched with one request."""
    batch: list[tuple[str, Overlap]] = []
    for part in parts:
        if batch and (len(batch) >= most or not store.are_near(batch[-1][0], part[0])):
            yield batch
            batch = []
        batch.append(part)
    if batch:
        yield batch


def _read_shards(
    store: Store, layout: Layout, parts: Iterable[tuple[str, Overlap]], count: int, out: Array
) -> set[str]:
    codec, sharding, shards = layout.codec, layout.sharding, list[Shard]()
    assert sharding is not None

    def batches() -> Iterator[list[tuple[tuple[Shard, int], Overlap]]]:
        for key, part in parts:
            chunks = split(part, codec.shape, sharding.counts)
            if store.requests:
                size = max(_REQUEST_BYTES // codec.nbytes, 1)
            else:
                size = batch_size(len(chunks) * count, codec.nbytes)
            shards.append(shard := Shard(store, key, layout, -(-len(chunks) // size)))
            yield from batched([((shard, slot), where) for slot, where in chunks.items()], size)

    def fetch(addresses: Sequence[tuple[Shard, int]], scratch: Scratch) -> list[Stored | None]:
        return unmasked(addresses[0][0].fetch([slot for _, slot in addresses], scratch))

    try:
        read_chunks(
            codec,
            batches(),
            out,
            fetch=fetch,
            describe=lambda address: address[0].describe(address[1]),
            count=count * math.prod(sharding.counts),
            requests=store.workers(codec.nbytes),
        )
    finally:
        for shard in shards:
            shard.close()
    return {shard.key for shard in shards if shard.is_missing}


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
