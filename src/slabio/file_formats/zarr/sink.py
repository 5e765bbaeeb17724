"""Writing a Zarr array. Each unit is one object: a chunk, or a shard of them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from slabio.engine.chunked.chunks import Describe, unmasked
from slabio.engine.sink import Batch, DirectSink
from slabio.engine.storage.folders import Draft
from slabio.engine.storage.output import Outputs
from slabio.engine.storage.stores import Store
from slabio.engine.stored import ChunkForm, Encoded
from slabio.engine.threads import batch_size, batched, run
from slabio.errors import naming
from slabio.file_formats.zarr.codecs import LibraryCodec, StoredForm
from slabio.file_formats.zarr.shards import Shard, ShardWriter, split
from slabio.geometry.grid import Grid, Overlap, block_of, covers, outer_of
from slabio.geometry.index import Array, Box
from slabio.parallel.scratch import Scratch
from slabio.structs import dataclass

_BATCH_BYTES = 2**20


class ChunkUpdate(NamedTuple):
    """New values for some cells of one chunk."""

    where: Overlap
    values: Array
    covers: bool
    """Whether the edit overwrites all the chunk's cells, so that the old ones are not needed."""
    inside: Box = ()
    """The part of the chunk that lies inside the array. All of it by default."""


@dataclass(frozen=True, eq=False)
class ObjectWriter:
    """Encodes and writes the objects of one array to `target`."""

    form: StoredForm
    target: Store
    old: Store | None
    """The store with the old objects, if there are any, for cells that an edit leaves alone."""

    def write_chunks(
        self, keys: Sequence[str], edits: Sequence[ChunkUpdate], scratch: Scratch
    ) -> None:
        """Write one edited chunk under each key. A chunk of only the fill value may be removed."""
        old, stored = self.old, dict[str, Array | None]()
        if old is not None:
            needed = [key for key, edit in zip(keys, edits, strict=True) if not edit.covers]
            stored = dict(zip(needed, old.fetch(needed, self.form.limit, scratch), strict=True))
        name = (old or self.target).name
        found = list(map(stored.get, keys))
        encoded = self.encode(
            keys[0], edits, found, scratch, lambda n: f"the chunk {name(keys[n])}"
        )
        self.put(keys, encoded)

    def put(self, keys: Sequence[str], encoded: Sequence[Array | None]) -> None:
        """Store objects. For None there is to be no object."""
        objects = list(zip(keys, encoded, strict=True))
        self.target.put_all([(key, data) for key, data in objects if data is not None])
        for key, data in objects:
            if data is None and self.old is not None:
                self.target.remove(key)

    def write_shard(
        self, key: str, edits: Mapping[int, ChunkUpdate], covers: bool, scratch: Scratch
    ) -> None:
        """Write a shard with `edits`, which are keyed by the chunks' numbers.

        Its other chunks are copied from the old shard, unless `covers` says that nothing of it is
        kept.
        """
        form, sharding = self.form, self.form.sharding
        assert sharding is not None
        old = None if covers or self.old is None else Shard(self.old, key, form)

        def work(task: tuple[int, list[int]], scratch: Scratch) -> None:
            with writer.working():
                writer.add(task[0], *self._pack(key, task[1], edits, old, scratch))

        try:
            slots = sorted({*edits, *(old.present() if old else ())})
            nbytes = form.codec.nbytes
            tasks = enumerate(batched(slots, batch_size(len(slots), nbytes, _BATCH_BYTES)))
            with self.target.create(key) as upload:
                writer = ShardWriter(sharding, upload)
                run(work, tasks, nbytes=len(edits) * nbytes)
                written = writer.finish(scratch)
        finally:
            if old is not None:
                old.close()
        if not written and self.old is not None:
            self.target.remove(key)

    def _pack(
        self,
        key: str,
        slots: list[int],
        edits: Mapping[int, ChunkUpdate],
        old: Shard | None,
        scratch: Scratch,
    ) -> tuple[list[int], list[int], Array]:
        """Return the numbers and sizes of the chunks to store, and their bytes back to back."""
        needed = [slot for slot in slots if slot not in edits or not edits[slot].covers]
        stored = dict(zip(needed, old.fetch(needed, scratch), strict=True)) if old else {}
        changed = [slot for slot in slots if slot in edits]
        encoded = self.encode(
            key,
            [edits[slot] for slot in changed],
            list(map(stored.get, changed)),
            scratch,
            lambda n: old.describe(changed[n]) if old else key,
        )
        stored.update(zip(changed, encoded, strict=True))
        kept = {slot: data for slot in slots if (data := stored[slot]) is not None}
        sizes, end = list(map(len, kept.values())), 0
        packed = scratch.bytes("shard", sum(sizes))
        for data in kept.values():
            packed.data[end : end + len(data)] = data.data  # NumPy would release the GIL.
            end += len(data)
        return list(kept), sizes, packed

    def encode(
        self,
        key: str,
        edits: Sequence[ChunkUpdate],
        old: Sequence[Array | None],
        scratch: Scratch,
        describe: Describe,
    ) -> list[Array | None]:
        """Return each edited chunk's stored bytes, or None if it is left out. Errors name `key`."""
        form, codec = self.form, self.form.codec
        chunks = codec.assemble([edit[:2] for edit in edits], scratch, unmasked(old), describe)
        kept = [n for n, data in enumerate(chunks) if not (form.omits_fill and form.is_fill(data))]
        try:
            pairs = zip(kept, codec.encode([chunks[n] for n in kept], scratch), strict=True)
            encoded = {number: data for number, data in pairs if len(data)}
            if isinstance(codec, LibraryCodec):
                for number, data in encoded.items():
                    codec.check_exact(chunks[number], data, edits[number].inside)
        except (TypeError, ValueError) as error:
            raise naming(self.target.name(key), error) from None
        return list(map(encoded.get, range(len(edits))))


@dataclass(eq=False)
class ObjectSink(DirectSink):
    grid: Grid
    keys: str
    """The pattern of the objects' keys: ``keys % position``, for a position in the grid."""
    objects: ObjectWriter

    def __post_init__(self) -> None:
        form = self.objects.form
        nbytes = math.prod(form.object_shape) * form.codec.dtype.itemsize
        self.workers = self.objects.target.workers(nbytes)

    def write(self, batch: Batch, files: Outputs, scratch: Scratch) -> None:
        objects = self.objects
        keys = [self.keys % block_of(unit) for unit, _ in batch]
        edits = [self._update(self.grid, unit, block) for unit, block in batch]
        if objects.form.sharding is None:
            objects.write_chunks(keys, edits, scratch)
        else:
            for key, (unit, block, whole, *_) in zip(keys, edits, strict=True):
                objects.write_shard(key, self._edits(unit, block), whole, scratch)
        self._sync_at_end(keys, files)

    def chunk_form(self) -> ChunkForm | None:
        return self.objects.form.of_objects()

    def encodes_apart(self, units: Sequence[Overlap]) -> bool:
        is_whole = self.objects.old is None or all(covers(self.grid, unit) for unit in units)
        return is_whole and self.objects.form.sharding is None

    def encoded(self, batch: Batch, scratch: Scratch) -> list[Encoded]:
        key = self.keys % block_of(batch[0][0])
        edits = [self._update(self.grid, unit, block) for unit, block in batch]
        chunks = self.objects.encode(key, edits, [None] * len(edits), scratch, str)
        return [Encoded(None if data is None else data.copy()) for data in chunks]

    def write_encoded(self, units: Sequence[tuple[Overlap, Encoded]], files: Outputs) -> None:
        keys = [self.keys % block_of(unit) for unit, _ in units]
        objects = [None if data is None else np.frombuffer(data, np.uint8) for _, (data,) in units]
        self.objects.put(keys, objects)
        self._sync_at_end(keys, files)

    def _sync_at_end(self, keys: Sequence[str], files: Outputs) -> None:
        if isinstance(target := self.objects.target, Draft) and target.syncs:
            files.sync_at_end(target.hidden, list(map(target.drafted, keys)))

    def _update(self, grid: Grid, unit: Overlap, block: Array) -> ChunkUpdate:
        if self.objects.old is None:
            return ChunkUpdate(unit, block, True)
        return ChunkUpdate(unit, block, covers(grid, unit), _inside(grid, unit))

    def _edits(self, unit: Overlap, block: Array) -> dict[int, ChunkUpdate]:
        """Cut a shard's block into an `ChunkUpdate` for each chunk, keyed by the chunk's number."""
        codec, sharding = self.objects.form.codec, self.objects.form.sharding
        assert sharding is not None
        own = tuple(span._replace(outer=slice(0, span.size)) for span in unit)
        grid = Grid.regular(tuple(part.stop for part in _inside(self.grid, unit)), codec.shape)
        return {
            slot: self._update(grid, where, block[outer_of(where)])
            for slot, where in split(own, codec.shape, sharding.counts).items()
        }


def _inside(grid: Grid, unit: Overlap) -> Box:
    """Return the part of a unit's block that lies inside the array."""
    return tuple([slice(part.stop - part.start) for part in grid.box(block_of(unit))])
