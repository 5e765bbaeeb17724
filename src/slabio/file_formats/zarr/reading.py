"""Reading parts of chunks and shards, for `slabio.load` and for zarr-python's pipeline."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from slabio.engine.chunked.chunks import Stored, read_chunks, unmasked
from slabio.engine.storage.stores import Store
from slabio.engine.threads import batch_size, batched
from slabio.file_formats.zarr.layout import Layout
from slabio.file_formats.zarr.parts import split
from slabio.file_formats.zarr.shards import Shard
from slabio.geometry.grid import Overlap
from slabio.geometry.index import Array
from slabio.parallel.scratch import Scratch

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
