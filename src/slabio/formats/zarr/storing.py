"""Writing one object: a chunk, or a shard of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np

from slabio.engine.chunks import damaged
from slabio.engine.objects import Store
from slabio.engine.threads import batch_size, batched, run
from slabio.errors import naming
from slabio.formats.zarr.layout import Layout
from slabio.formats.zarr.library import LibraryCodec
from slabio.formats.zarr.shards import Shard, ShardWriter
from slabio.geometry.grid import Overlap, Span
from slabio.geometry.index import Array, Box
from slabio.parallel.scratch import Scratch

_BATCH_BYTES = 2**20


class Edit(NamedTuple):
    """New values for some cells of one chunk."""

    where: Overlap
    """With `points`, the spans' `inner` arrays list single cells, and not their product."""
    values: Array
    covers: bool
    """Whether the chunk's old values are not needed."""
    points: bool = False
    inside: Box = ()
    """The part of the chunk that lies inside the array. All of it by default."""


@dataclass(frozen=True, eq=False)
class Storing:
    layout: Layout
    target: Store
    old: Store | None
    """Where the cells that an edit leaves alone are; None if the array is new."""

    def write_chunks(self, keys: Sequence[str], edits: Sequence[Edit], scratch: Scratch) -> None:
        if self._go_together(edits):
            self._store(keys, self._encode_together(edits, scratch))
        else:
            for key, edit in zip(keys, edits, strict=True):
                self._store([key], [self._rewrite(key, edit, scratch)])

    def _store(self, keys: Sequence[str], encoded: Sequence[Array | None]) -> None:
        objects = list(zip(keys, encoded, strict=True))
        self.target.put_all([(key, data) for key, data in objects if data is not None])
        for key, data in objects:
            if data is None and self.old is not None:
                self.target.remove(key)

    def _go_together(self, edits: Sequence[Edit]) -> bool:
        return self.layout.codec.goes_together(len(edits)) and all(
            not edit.points and (edit.covers or self.old is None) for edit in edits
        )

    def _encode_together(self, edits: Sequence[Edit], scratch: Scratch) -> list[Array | None]:
        layout = self.layout
        chunks = layout.codec.assemble_all([edit[:2] for edit in edits], scratch)
        kept = [not (layout.omits_fill and layout.is_fill(chunk)) for chunk in chunks]
        encoded = iter(layout.codec.encode_all(list(compress(chunks, kept)), scratch))
        return [next(encoded) if is_kept else None for is_kept in kept]

    def _rewrite(self, key: str, edit: Edit, scratch: Scratch) -> Array | None:
        old = None
        if self.old is not None and not edit.covers:
            (old,) = self.old.fetch([key], self.layout.limit, scratch)
        try:
            chunk = self._assemble(edit, old, scratch)
        except (ValueError, RuntimeError) as error:
            if self.old is None or old is None:
                raise
            raise damaged(f"the chunk {self.old.name(key)}", error) from error
        return self._encode(key, chunk, edit, scratch)

    def write_shard(
        self, key: str, edits: Mapping[int, Edit], covers: bool, scratch: Scratch
    ) -> None:
        """`edits` go by the chunks' numbers. Other chunks are copied, unless the edits `covers`."""
        layout, sharding = self.layout, self.layout.sharding
        assert sharding is not None
        old = None if covers or self.old is None else Shard(self.old, key, layout)

        def work(task: tuple[int, list[int]], scratch: Scratch) -> None:
            with writer.working():
                writer.add(task[0], *self._pack(key, task[1], edits, old, scratch))

        try:
            slots = sorted({*edits, *(old.present() if old else ())})
            nbytes = layout.codec.nbytes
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
        edits: Mapping[int, Edit],
        old: Shard | None,
        scratch: Scratch,
    ) -> tuple[list[int], list[int], Array]:
        """The chunks that are to be stored, their sizes, and their bytes back to back."""
        needed = [slot for slot in slots if slot not in edits or not edits[slot].covers]
        stored = dict(zip(needed, old.fetch(needed, scratch), strict=True)) if old else {}
        if not needed or old is None:
            changes = [edits[slot] for slot in slots]
            if self._go_together(changes):
                stored = dict(zip(slots, self._encode_together(changes, scratch), strict=True))
                edits = {}
        room = scratch.bytes("shard", len(slots) * (self.layout.codec.nbytes + 64))
        kept, sizes, end = [], [], 0
        for slot in slots:
            data = stored.get(slot)
            if slot in edits:
                try:
                    chunk = self._assemble(edits[slot], data, scratch)
                except (ValueError, RuntimeError) as error:
                    if old is None or data is None:
                        raise
                    raise damaged(old.describe(slot), error) from error
                data = self._encode(key, chunk, edits[slot], scratch)
            if data is not None:
                if end + len(data) > len(room):
                    room = np.concatenate([room[:end], np.empty(end + len(data), np.uint8)])
                room.data[end : end + len(data)] = data.data
                end += len(data)
                kept.append(slot)
                sizes.append(len(data))
        return kept, sizes, room[:end]

    def _assemble(self, edit: Edit, old: Array | None, scratch: Scratch) -> Array:
        codec, stored = self.layout.codec, None if old is None else (old, 0)
        if not edit.points:
            return codec.assemble(edit.where, edit.values, stored, scratch)
        chunk = scratch.array("points", codec.shape, codec.dtype)
        chunk[...] = codec.fill if stored is None else codec.decode(stored, scratch)
        chunk[tuple(span.inner for span in edit.where)] = edit.values
        whole = tuple(Span(0, slice(0, n), slice(0, n), n) for n in codec.shape)
        return codec.assemble(whole, chunk, None, scratch)

    def _encode(self, key: str, chunk: Array, edit: Edit, scratch: Scratch) -> Array | None:
        if self.layout.omits_fill and self.layout.is_fill(chunk):
            return None
        try:
            data = self.layout.codec.encode(chunk, scratch)
            if isinstance(self.layout.codec, LibraryCodec) and len(data):
                self.layout.codec.check_exact(chunk, data, edit.inside)
        except (TypeError, ValueError) as error:
            raise naming(self.target.name(key), error) from None
        return data if len(data) else None
