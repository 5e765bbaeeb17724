"""Reading a Zarr array: its chunks and shards, for `slabio.load` and zarr-python's pipeline."""

from __future__ import annotations

import itertools
import json
import math
import os
import struct
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from typing import Any

from slabio.engine.chunked.chunks import Stored, chunks_a_batch, copy_chunks, read_chunks, unmasked
from slabio.engine.readcache import plans
from slabio.engine.readcache.holding import ChunkCache, Entry, Holding
from slabio.engine.readcache.plans import WHOLE_FILE, Kind, Place
from slabio.engine.readcache.sources import HeldChunks
from slabio.engine.source import Source
from slabio.engine.storage.files import FileVersion, file_changed
from slabio.engine.storage.ranges import Access
from slabio.engine.storage.stores import PackedStore, Store
from slabio.engine.stored import ChunkForm, Encoded
from slabio.engine.threads import batched, grouped
from slabio.errors import FormatError
from slabio.file_formats.base import MEANING_ATTRS
from slabio.file_formats.zarr.codecs import StoredForm
from slabio.file_formats.zarr.nodes import Hierarchy, Node, join, on_disk
from slabio.file_formats.zarr.shards import Shard, split
from slabio.geometry.grid import BlockIndex, Grid, Overlap, block_of
from slabio.geometry.index import Array, Indices, as_key, c_strides
from slabio.parallel.scratch import Arena, Scratch
from slabio.schema import Schema
from slabio.structs import dataclass, replace

_REQUEST_BYTES = 2 * 2**20


def _meaning(node: Node) -> str:
    """Return what gives an array's stored bytes their values, as text in which NaN equals NaN."""
    attrs = {key: node.attrs.get(key) for key in MEANING_ATTRS if "range" not in key}
    return json.dumps([{**node.document, "shape": None}, attrs], sort_keys=True)


@dataclass(eq=False)
class ZarrArray(Source):
    schema: Schema
    form: StoredForm
    keys: str
    """``keys % position`` is the key of an object."""
    store: Store
    name: str
    node: Node
    is_held: bool = False

    def grain(self) -> Grid:
        return Grid.regular(self.schema.shape, self.form.codec.shape)

    def access(self) -> Access:
        return self.store.access

    def suits_tiles(self) -> bool:
        return self.store.requests is None

    def read(self, indices: Indices, out: Array) -> None:
        if self.node.on_disk and plans.is_raw_part(self.form.codec, indices):
            key = tuple(map(as_key, indices))
            if HeldObjects(self, Holding(0)).pick(key, False, out) is not None:
                return None
        spans = Grid.regular(self.schema.shape, self.form.object_shape).project(indices)
        parts = ((self.keys % block_of(part), part) for part in itertools.product(*spans))
        read = partial(read_objects, self.store, self.form, parts, math.prod(map(len, spans)), out)
        try:
            if self.is_held:
                # Time has passed since the metadata was read, so the store is asked for it again.
                with ThreadPoolExecutor(1) as beside:
                    checked = beside.submit(self.check_version)
                    read()
                return checked.result()
            missing = read()
        except FormatError:
            self.check_version()
            raise
        if missing or self.node.on_disk:
            self.check_version()

    def stored_chunks(
        self, boxes: Sequence[tuple[range, ...]], form: ChunkForm, arena: Arena
    ) -> list[Encoded | None]:
        def fetch(cells: Sequence[BlockIndex]) -> Sequence[Stored | None]:
            return unmasked(self.store.fetch([self.keys % cell for cell in cells], limit, arena))

        if (own := self.form.of_objects()) is None:
            return super().stored_chunks(boxes, form, arena)
        limit = self.form.limit * math.prod(self.form.sharding.counts if self.form.sharding else ())
        requests = self.store.workers(math.prod(own.shape) * self.schema.dtype.itemsize)
        found = copy_chunks(own, self.schema.shape, boxes, form, fetch=fetch, requests=requests)
        if any(found) and (self.node.on_disk or any(c and c.data is None for c in found)):
            self.check_version()
        return found

    @property
    def document(self) -> str:
        return self.store.name(join(self.name, self.node.mark))

    def held(self, holding: Holding) -> Source:
        if self.node.on_disk is None:
            # Only a request for each chunk could tell whether a cached one is still current.
            return replace(self, is_held=not isinstance(self.store, PackedStore))
        return HeldObjects(self, holding) if self.schema.ndim else self

    def check_version(self) -> None:
        """Raise unless the array is still the one whose metadata was read, or has only grown.

        The chunks of one that was replaced would read as missing, or with another array's meaning.
        A `PackedStore` checks the files that hold its objects instead.
        """
        known, shape = self.node.on_disk, self.schema.shape
        if isinstance(self.store, PackedStore) or (known and on_disk(self.document) == known):
            return
        with suppress(ValueError, KeyError, TypeError):
            if node := Hierarchy(self.store).fresh(self.name, self.node.version):
                now = tuple(node.document["shape"])
                if known and node.on_disk:
                    # A new document of the same shape is the sign of a region being saved.
                    is_same = node.on_disk[0] == known[0] and now != shape
                else:
                    is_same = _meaning(node) == _meaning(self.node)
                if is_same and all(a >= b for a, b in zip(now, shape, strict=True)):
                    return
        raise file_changed(self.store.name(self.name))


def read_objects(
    store: Store, form: StoredForm, parts: Iterable[tuple[str, Overlap]], count: int, out: Array
) -> set[str]:
    """Read a part of each of `count` objects into `out`; return the keys of the missing ones."""
    if form.sharding is not None:
        return _read_shards(store, form, parts, count, out)
    codec, missing = form.codec, set[str]()

    def fetch(keys: Sequence[str], scratch: Scratch) -> list[Stored | None]:
        chunks = unmasked(store.fetch(keys, form.limit, scratch))
        missing.update([key for key, chunk in zip(keys, chunks, strict=True) if chunk is None])
        return chunks

    if not form.is_direct:
        batches = batched(parts, 1)  # Chunks that zarr-python decodes may have any size.
    elif store.requests:
        most = _REQUEST_BYTES // codec.nbytes  # Neighbours in an archive share a request.
        batches = grouped(parts, lambda b, p: len(b) < most and store.are_near(b[-1][0], p[0]))
    else:
        batches = batched(parts, chunks_a_batch(count, codec))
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


def _read_shards(
    store: Store, form: StoredForm, parts: Iterable[tuple[str, Overlap]], count: int, out: Array
) -> set[str]:
    codec, sharding, shards = form.codec, form.sharding, list[Shard]()
    assert sharding is not None

    cut = ((key, split(part, codec.shape, sharding.counts)) for key, part in parts)
    if (first := next(cut, None)) is None:
        return set()

    def batches() -> Iterator[list[tuple[tuple[Shard, int], Overlap]]]:
        for key, chunks in itertools.chain([first], cut):
            if store.requests:
                size = max(_REQUEST_BYTES // codec.nbytes, 1)
            else:
                size = chunks_a_batch(len(chunks) * count, codec)
            shards.append(shard := Shard(store, key, form, -(-len(chunks) // size), len(chunks)))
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
            # The first shard may be cut by the selection, so the size of `out` is a bound too.
            count=max(count * len(first[1]), out.nbytes // codec.nbytes),
            requests=store.workers(codec.nbytes),
        )
    finally:
        for shard in shards:
            shard.close()
    return {shard.key for shard in shards if shard.is_missing}


_EXTENT = struct.Struct("=qq")
_shard_indexes = ChunkCache(32 * 2**20)
"""Of all arrays in the process."""


class HeldObjects(HeldChunks):
    """A local array that is held for a loop of reads.

    A writer may replace any chunk without touching the metadata, and a reader then gets the new
    values. So each chunk in the cache, and each shard's index, has the stamp of its own file.
    """

    def __init__(self, array: ZarrArray, holding: Holding) -> None:
        super().__init__(array, holding, None, array.form.codec)
        self._store, self._keys, self._form = array.store, array.keys, array.form
        self._document, self._check = os.fsencode(array.document), array.check_version
        self._stamp: bytes | None = None
        counts, sharding = array.grain().counts, array.form.sharding
        self._numbering = list(zip(c_strides(counts, 1), counts, strict=True))
        self._in_object = sharding.counts if sharding else (1,) * len(counts)
        self._paths = os.fsencode(array.store.name("").replace("%", "%%") + "/" + array.keys)

    def _key(self, cell: Sequence[int]) -> str:
        """The key of the object that holds a chunk."""
        return self._keys % tuple(map(int.__floordiv__, cell, self._in_object))

    def _stamps(self, cells: Sequence[BlockIndex]) -> list[bytes]:
        keys = list(map(self._key, cells))
        stamps = {key: FileVersion.at(self._store.name(key)).stamp for key in set(keys)}
        return [stamps[key] for key in keys]

    def _locate(self, number: int) -> Place | None:
        """Tell the C routine where the chunk with this number, in C order, lies."""
        cell = [number // step % count for step, count in self._numbering]
        if self._form.sharding is None:
            return self._paths % tuple(cell), 0, WHOLE_FILE, None
        shard, slot, first = [], 0, number
        for at, count, (step, _) in zip(cell, self._in_object, self._numbering, strict=True):
            shard.append(at // count)
            slot, first = slot * count + at % count, first - at % count * step
        entry = _shard_indexes.entries.get((self._token, first)) or self._read_index(cell, first)
        if entry is None:
            return None
        offset, size = _EXTENT.unpack_from(entry[1], slot * _EXTENT.size) if entry[1] else (-1, 0)
        return self._paths % tuple(shard), offset, size, entry[0]

    def _read_index(self, cell: Sequence[int], first: int) -> Entry | None:
        """Cache and return a shard's stamp and extents, under the number of its `first` chunk."""
        sharding, key, began = self._form.sharding, self._key(cell), time.time_ns()
        assert sharding is not None
        if math.prod(sharding.counts) * _EXTENT.size > _shard_indexes.capacity // 4:
            return None
        stamp = FileVersion.at(self._store.name(key)).stamp
        try:
            with closing(Shard(self._store, key, self._form)) as shard:
                extents = b"" if (index := shard.extents()) is None else index.tobytes()
        except FormatError:
            return None  # The general read reports the damage.
        _shard_indexes.keep([((self._token, first), (stamp, extents))], began)
        return _shard_indexes.entries.get((self._token, first))

    def pick(self, key: Any, stacked: bool, out: Array | None) -> Array | None:
        if not self._is_planned:
            self._make_plan(stacked)
        if self._plan is None:
            return None
        if (stamp := self._stamp) is None:
            stamp = FileVersion.at(os.fsdecode(self._document)).stamp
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
        self._plan = plan and plan._replace(locate=self._locate)
        self._is_planned = True

    def _confirm_version(self) -> None:
        self._check()
