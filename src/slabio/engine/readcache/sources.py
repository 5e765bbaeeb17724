"""Sources that are held for a loop of reads.

Each wraps the source that the format made. A read tries the C routine first, then the cache in
Python, and then the wrapped source, which is also the one to raise every error.
"""

from __future__ import annotations

import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from slabio.engine.chunked.chunks import ChunkCodec
from slabio.engine.native import kernels
from slabio.engine.readcache import plans
from slabio.engine.readcache.holding import OVERHEAD, Entry, Holding, Key
from slabio.engine.readcache.plans import ReadPlan
from slabio.engine.source import Source, View, read
from slabio.engine.storage.files import ABSENT, FileRef, FileVersion
from slabio.engine.storage.ranges import File, Window
from slabio.errors import FormatError
from slabio.geometry.grid import BlockIndex, block_of, covers, inner_of, outer_of
from slabio.geometry.index import Array, Indices, are_ranges, as_key, c_strides, simplify

if TYPE_CHECKING:
    from slabio.engine.strided.layout import RawLayout


class Held(View):
    """A held source whose cells lie in `file`. One that has many files overrides `pick`."""

    def __init__(self, base: Source, holding: Holding, file: File | None) -> None:
        self.schema, self.base, self._holding = base.schema, base, holding
        self._offset, inner = 0, file
        while isinstance(inner, Window):
            self._offset, inner = self._offset + inner.start, inner.outer
        self._file, self._local = file, inner if isinstance(inner, FileRef) else None
        self._plan: ReadPlan | None = None
        self._is_planned = False

    def read(self, indices: Indices, out: Array) -> None:
        if not are_ranges(indices) or self.pick(tuple(map(as_key, indices)), False, out) is None:
            self._read_slowly(indices, out)

    def pick(self, key: Any, stacked: bool, out: Array | None) -> Array | None:
        if not self._is_planned:
            self._make_plan(stacked)
        plan, file, holding = self._plan, self._local, self._holding
        if plan is None or file is None:
            return None
        handle = holding.handles.get(file) or holding.open(file)
        result = plans.read(plan, key, stacked, out, handle.descriptor, handle.path, handle.stamp)
        if result is False:
            holding.handles.pop(file, None)
            return None
        return result

    def _make_plan(self, stacked: bool) -> None:
        raise NotImplementedError

    def _read_slowly(self, indices: Indices, out: Array) -> None:
        self.base.read(indices, out)


class HeldStrided(Held):
    """Uncompressed cells. The kernel's page cache keeps them, so no other cache does."""

    def __init__(self, base: Source, holding: Holding, file: File, layout: RawLayout) -> None:
        super().__init__(base, holding, file)
        self._layout = layout

    def _make_plan(self, stacked: bool) -> None:
        self._plan = plans.strided_plan(self.schema, self._layout, self._offset)
        self._is_planned = True


class HeldChunks(Held):
    """Chunks that the wrapped source decodes, and the cache keeps if they were read in part."""

    def __init__(
        self, base: Source, holding: Holding, file: File | None, codec: ChunkCodec
    ) -> None:
        super().__init__(base, holding, file)
        self._codec, self._token = codec, holding.new_token()

    def _make_plan(self, stacked: bool) -> None:
        self._plan, self._is_planned = self._cached_plan(), True

    def _cached_plan(self) -> ReadPlan | None:
        plan = plans.chunk_plan(self.schema, self._codec)
        return plan and plans.cached(plan, self._holding.cache, self._token)

    def _stamps(self, cells: Sequence[BlockIndex]) -> list[bytes]:
        """For each chunk, the stamp that its file has now. Raises if the array has changed."""
        assert self._file is not None
        with self._file.open() as reader:
            version = ABSENT if reader.descriptor is None else FileVersion.of(reader.descriptor)
        return [version.stamp] * len(cells)

    def _confirm_version(self) -> None:
        """Raise if the array has changed. It follows a read that the cache has answered alone."""
        assert self._file is not None
        if self._local is None:
            # Such storage checks the version with each request, so the smallest one is made.
            with self._file.open() as reader:
                reader.read_into(np.empty(1, np.uint8), self._file.size - 1)

    def _read_slowly(self, indices: Indices, out: Array) -> None:
        codec, cache, grid = self._codec, self._holding.cache, self.grain()
        spans = grid.project(indices)
        # The chunks pass through one array, which is to be no larger than half the cache.
        nbytes = math.prod(map(len, spans)) * (codec.nbytes + OVERHEAD)
        if 2 * nbytes > cache.capacity or not plans.has_plain_cells(codec.dtype):
            return self.base.read(indices, out)
        overlaps, began = list(itertools.product(*spans)), time.time_ns()
        cells = list(map(block_of, overlaps))
        numbering, stamps = c_strides(grid.counts, 1), self._stamps(cells)
        keys = [(self._token, sum(map(int.__mul__, cell, numbering))) for cell in cells]
        found = list(map(cache.find, keys, stamps))
        chunks = {n: codec.view(data) for n, data in enumerate(found) if data is not None}
        missing = [n for n, data in enumerate(found) if data is None]
        wanted = [n for n in missing if not covers(grid, overlaps[n])]
        if not (chunks or wanted):
            return self.base.read(indices, out)
        if missing:
            chunks |= zip(missing, self._whole_chunks([cells[n] for n in missing]), strict=True)
        else:
            self._confirm_version()
        for n, chunk in chunks.items():
            kernels.copy_all([(out, outer_of(overlaps[n]), chunk, inner_of(overlaps[n]))])
        entries: list[tuple[Key, Entry]] = [
            (keys[n], (stamps[n], _as_stored(codec, chunks[n]))) for n in wanted
        ]
        cache.keep(entries, began)

    def _whole_chunks(self, cells: Sequence[BlockIndex]) -> list[Array]:
        """The cells of some chunks that lie inside the array, got with a single read."""
        indices, places = [], []
        for blocks, size, length in zip(
            zip(*cells, strict=True), self._codec.shape, self.schema.shape, strict=True
        ):
            order = sorted(set(blocks))
            index = (np.array(order)[:, None] * size + np.arange(min(size, length))).ravel()
            indices.append(simplify(index[index < length]))
            places.append({b: slice(n * size, (n + 1) * size) for n, b in enumerate(order)})
        tile = read(self.base, tuple(indices))
        return [tile[tuple(map(dict.__getitem__, places, cell))] for cell in cells]


class HeldIndexed(HeldChunks):
    """Chunks in one file. `list_chunks` gives the table of `Kind.INDEXED`, and may take long.

    The first read may be the only one, so it has no table unless that `is_listed` already.
    """

    def __init__(
        self,
        base: Source,
        holding: Holding,
        file: File,
        codec: ChunkCodec,
        list_chunks: Callable[[], Array],
        is_listed: bool,
    ) -> None:
        super().__init__(base, holding, file, codec)
        self._list_chunks, self._is_due = list_chunks, is_listed
        # By process, since a fork may find the parent's lock taken.
        self._locks: dict[int, threading.Lock] = {}

    def _read_slowly(self, indices: Indices, out: Array) -> None:
        if not self._is_planned:
            self._make_plan(False)
        self._is_due = True
        super()._read_slowly(indices, out)

    def _make_plan(self, stacked: bool) -> None:
        if self._is_due or stacked:
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                if not self._is_planned:
                    self._plan, self._is_planned = self._indexed_plan(), True

    def _indexed_plan(self) -> ReadPlan | None:
        plan = self._cached_plan()
        try:
            table = self._list_chunks()
        except FormatError:
            return plan  # The damage may lie in a part of the index that no read needs.
        return plan and plans.indexed(plan, self._codec, table, self._offset)


def _as_stored(codec: ChunkCodec, cells: Array) -> bytes:
    """The bytes of a chunk as its filters would give them, from its cells inside the array."""
    data = np.zeros(codec.nbytes, np.uint8)
    codec.view(data)[tuple(map(slice, cells.shape))] = cells
    return data.tobytes()
