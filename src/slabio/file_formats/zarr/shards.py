"""Shards: reading parts of one, writing one, and cutting a selection along its chunks."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from slabio.engine.chunked.chunks import PointOverlap, damaged
from slabio.engine.storage.stores import Opened, Store, Upload
from slabio.errors import FormatError
from slabio.file_formats.zarr.codecs import Sharding, StoredForm
from slabio.geometry.grid import Overlap, Span, project, regular_edges
from slabio.geometry.index import Array, Key, Shape, as_array, as_index, as_key, compose
from slabio.parallel.scratch import Scratch

_ABSENT = 2**64 - 1


def _parse_index(sharding: Sharding, data: Array, size: int, limit: int) -> Array:
    """A row of offset and size for each chunk, in C order. A missing chunk has (-1, 0).

    `size` is the shard's. Raises `ValueError` unless every chunk lies within it.
    """
    if len(data) < sharding.index_bytes:
        raise ValueError(f"it has {size} bytes, and its index alone takes {sharding.index_bytes}")
    try:
        (table,) = sharding.index.decode([(data, 0)], Scratch(), lambda _: "its index")
    except FormatError as error:
        raise ValueError(f"it is cut short, or {error}") from error
    index = table.astype(np.uint64).reshape(-1, 2)
    offsets, sizes = index.T
    absent = (offsets & sizes) == _ABSENT
    start = sharding.index_bytes if sharding.index_first else 0
    stop = start + size - sharding.index_bytes
    wrong = (offsets < start) | (offsets > stop) | (sizes > min(size, limit))
    wrong = (wrong | (offsets + sizes > stop)) & ~absent
    if wrong.any():
        slot = int(wrong.argmax())
        cell = tuple(map(int, np.unravel_index(slot, sharding.counts)))
        raise ValueError(
            f"its index gives chunk {cell} {sizes[slot]} bytes at {offsets[slot]}, and it has "
            f"{size} bytes"
        )
    extents = index.astype(np.int64)
    extents[absent] = -1, 0
    return extents


class Shard:
    """A shard that is opened by the first thread that reads it, and closed after `uses` fetches.

    If `wanted` of its chunks will be read, and it has no more, the store's checksum is verified.
    """

    def __init__(
        self, store: Store, key: str, form: StoredForm, uses: int = -1, wanted: int = 0
    ) -> None:
        assert form.sharding is not None
        self.key, self._store, self._uses, self._wanted = key, store, uses, wanted
        self._sharding, self._limit = form.sharding, form.limit
        self._turn = threading.Lock()
        self._opened: Opened | None = None
        self._extents: Array | None = None
        self.is_missing = False

    def describe(self, slot: int) -> str:
        cell = tuple(map(int, np.unravel_index(slot, self._sharding.counts)))
        return f"chunk {cell} of the shard {self._store.name(self.key)}"

    def fetch(self, slots: Sequence[int], scratch: Scratch) -> list[Array | None]:
        """Chunks by their numbers in the shard, valid until `scratch` reads again."""
        chunks: list[Array | None] = [None] * len(slots)
        if (extents := self.extents()) is not None and self._opened is not None:
            offsets, sizes = extents[slots].T.tolist()
            chunks = self._opened.reader.read_extents(offsets, sizes, scratch)
        with self._turn:
            self._uses -= 1
            if not self._uses:
                self.close()
        return chunks

    def present(self) -> list[int]:
        """Return the numbers of the chunks that it holds."""
        return (
            [] if (found := self.extents()) is None else np.flatnonzero(found[:, 0] >= 0).tolist()
        )

    def extents(self) -> Array | None:
        """Return each chunk's offset and size, as (-1, 0) if absent. None if there is no shard."""
        with self._turn:
            if self._extents is None and not self.is_missing:
                self._open()
            return self._extents

    def _open(self) -> None:
        self.close()
        edge = self._sharding.index_bytes * (1 if self._sharding.index_first else -1)
        opened = self._opened = self._store.open(self.key, edge)
        self.is_missing = opened is None
        if opened is not None:
            try:
                self._extents = _parse_index(self._sharding, opened.edge, opened.size, self._limit)
            except ValueError as error:
                raise damaged(f"the shard {self._store.name(self.key)}", error) from error
            if self._wanted >= np.count_nonzero(self._extents[:, 0] >= 0):
                self._store.verify(self.key)

    def close(self) -> None:
        opened, self._opened, self._extents = self._opened, None, None
        if opened is not None:
            opened.reader.close()


class ShardWriter:
    """Lays out batches of chunks in the order of their numbers, whichever thread is first."""

    def __init__(self, sharding: Sharding, upload: Upload) -> None:
        self._sharding, self._upload = sharding, upload
        self._index = np.full(sharding.index.shape, _ABSENT, np.uint64)
        self._end = self._start = sharding.index_bytes if sharding.index_first else 0
        self._next, self._failed = 0, False
        self._turn = threading.Condition()

    @contextmanager
    def working(self) -> Iterator[None]:
        """Around the making and adding of a batch, so that none waits for one that failed."""
        try:
            yield
        except BaseException:
            with self._turn:
                self._failed = True
                self._turn.notify_all()
            raise

    def add(self, number: int, slots: list[int], sizes: list[int], data: Array) -> None:
        """Add batch `number`, whose chunks lie back to back in `data`."""
        with self._turn:
            self._turn.wait_for(lambda: self._next == number or self._failed)
            if self._failed:
                return
            offset = self._end
            self._next, self._end = number + 1, offset + len(data)
            self._turn.notify_all()
        if slots:
            rows, lengths = self._index.reshape(-1, 2), np.array(sizes)
            rows[slots, 0], rows[slots, 1] = offset + np.cumsum(lengths) - lengths, lengths
            self._upload(data, offset)

    def finish(self, scratch: Scratch) -> bool:
        """Write the index, unless the shard holds no chunk. Tells whether it does."""
        if self._end == self._start:
            return False
        codec = self._sharding.index
        index = self._index.astype(codec.dtype).transpose(codec.axes or range(len(codec.shape)))
        (data,) = codec.encode([np.frombuffer(index.tobytes(), np.uint8)], scratch)
        self._upload(data, 0 if self._sharding.index_first else self._end)
        return True


def span(block: int, inner: Key, outer: Key, size: int) -> Span:
    """Make a `Span` whose `outer` may be any key, since zarr's selections need not ascend."""
    return Span(block, inner, outer, size)  # type: ignore[arg-type]


def split(part: Overlap, chunks: Shape, counts: Shape) -> dict[int, Overlap]:
    """Cut a shard's overlap into those of its chunks, keyed by their numbers in the shard.

    `chunks` is the shape of a chunk, and `counts` the number of chunks along each axis.
    """
    if isinstance(part, PointOverlap):
        return _split_points(part, chunks, counts)
    axes, slots = [], []
    for axis, (along, step) in enumerate(zip(part, chunks, strict=True)):
        outer = as_index(along.outer)
        pieces = project(as_index(along.inner), regular_edges(step * counts[axis], step))
        axes.append(
            [
                span(p.block, p.inner, as_key(compose(outer, as_index(p.outer))), p.size)
                for p in pieces
            ]
        )
        slots.append([piece.block * math.prod(counts[axis + 1 :]) for piece in pieces])
    return dict(zip(map(sum, itertools.product(*slots)), itertools.product(*axes), strict=True))


def _split_points(part: PointOverlap, chunks: Shape, counts: Shape) -> dict[int, Overlap]:
    pairs = [np.divmod(as_array(as_index(s.inner)), n) for s, n in zip(part, chunks, strict=True)]
    slots = np.ravel_multi_index([blocks for blocks, _ in pairs], counts)
    order = np.argsort(slots, kind="stable")
    slots, outer = slots[order], as_array(as_index(part[0].outer))[order]
    cells = [inner[order] for _, inner in pairs]
    cuts = [0, *(np.flatnonzero(np.diff(slots)) + 1).tolist(), len(slots)]
    return {
        int(slots[a]): PointOverlap([span(0, along[a:b], outer[a:b], b - a) for along in cells])
        for a, b in itertools.pairwise(cuts)
    }
