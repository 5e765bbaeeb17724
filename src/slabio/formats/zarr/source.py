"""Reading a Zarr array."""

from __future__ import annotations

import itertools
import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np

from slabio.engine.chunks import ChunkedSource, Fetch, Stored, unmasked
from slabio.engine.objects import Store
from slabio.engine.threads import batched
from slabio.errors import FileChangedError, FormatError
from slabio.formats.zarr.layout import Layout
from slabio.formats.zarr.shards import Shard, chunks_per_fetch
from slabio.geometry.grid import Cell, Overlap, Span
from slabio.geometry.index import Array, Indices, Shape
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
class ZarrArray(ChunkedSource):
    """An array with an object for each chunk."""

    schema: Schema
    store: Store
    keys: str
    """``keys % cell`` is the key of an object."""
    layout: Layout
    version: Version | None

    def __post_init__(self) -> None:
        self.codec = self.layout.codec
        self.workers = self.store.workers(self.codec.nbytes)

    def read(self, indices: Indices, out: Array) -> None:
        try:
            super().read(indices, out)
        except FormatError:
            self._check_version()
            raise
        self._check_version()

    def _check_version(self) -> None:
        if self.version is not None:
            self.version.check(self.schema.shape)

    @contextmanager
    def open(self, indices: Indices) -> Iterator[Fetch]:
        def fetch(cells: Sequence[Cell], scratch: Scratch) -> list[Stored | None]:
            keys = [self.keys % cell for cell in cells]
            return unmasked(self.store.fetch(keys, self.layout.limit, scratch))

        yield fetch

    def describe(self, cell: Cell) -> str:
        return f"the chunk {self.store.name(self.keys % cell)}"

    def batches(self, spans: Sequence[Sequence[Span]]) -> Iterable[Sequence[Overlap]]:
        # Each request needs a thread, and chunks that zarr-python decodes may have any size.
        if self.workers or not self.layout.is_direct:
            return batched(itertools.product(*spans), 1)
        return super().batches(spans)


@dataclass(eq=False)
class ShardedArray(ZarrArray):
    @property
    def _counts(self) -> Shape:
        assert self.layout.sharding is not None
        return self.layout.sharding.counts

    def _by_shard(self, spans: Sequence[Sequence[Span]]) -> list[dict[int, list[Span]]]:
        axes: list[dict[int, list[Span]]] = [{} for _ in spans]
        for shards, along, count in zip(axes, spans, self._counts, strict=True):
            for span in along:
                shards.setdefault(span.block // count, []).append(span)
        return axes

    def _batch_size(self, spans: Sequence[Sequence[Span]]) -> int:
        return chunks_per_fetch(self.store, math.prod(map(len, spans)), self.codec.nbytes)

    def batches(self, spans: Sequence[Sequence[Span]]) -> Iterator[Sequence[Overlap]]:
        size = self._batch_size(spans)
        for shard in itertools.product(*(axis.values() for axis in self._by_shard(spans))):
            yield from batched(itertools.product(*shard), size)

    @contextmanager
    def open(self, indices: Indices) -> Iterator[Fetch]:
        spans, counts = self.grain().project(indices), self._counts
        axes, size = self._by_shard(spans), self._batch_size(spans)
        shards: dict[Cell, Shard] = {}

        def fetch(cells: Sequence[Cell], scratch: Scratch) -> list[Stored | None]:
            cell = tuple([block // n for block, n in zip(cells[0], counts, strict=True)])
            chunks = math.prod(len(axis[block]) for axis, block in zip(axes, cell, strict=True))
            new = Shard(self.store, self.keys % cell, self.layout, -(-chunks // size))
            slots = np.ravel_multi_index(tuple(np.array(cells).T), counts, mode="wrap").tolist()
            return unmasked(shards.setdefault(cell, new).fetch(slots, scratch))

        try:
            yield fetch
        finally:
            for shard in shards.values():
                shard.close()

    def describe(self, cell: Cell) -> str:
        shard, inner = zip(*map(divmod, cell, self._counts), strict=True)
        return f"chunk {inner} of the shard {self.store.name(self.keys % shard)}"
