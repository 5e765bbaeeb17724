"""A collective read in two halves, so that the first can overlap the caller's work.

A thread reads from the file and never communicates. If the slabs cut across the way the data is
stored, it reads this rank's share of the stored blocks instead of its slab, and the calling thread
exchanges the cells when it asks for the result.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

from slabio import activity
from slabio.engine.collective.reading import tiles_to_deal
from slabio.engine.native import h5py_internals
from slabio.engine.source import Source, allocate, read_into
from slabio.geometry.grid import common_part, outer_of
from slabio.geometry.index import Array, Box, cells_of, lengths, view
from slabio.geometry.partition import Partition
from slabio.parallel.comm import Steps
from slabio.parallel.exchange import Streams, transfer
from slabio.parallel.scratch import Scratch

T = TypeVar("T")

_TILES_A_RANK = 4
"""With fewer, one more tile on some rank would add much to its memory."""


class Ahead(Generic[T]):
    """Local work that a thread may begin. If none has, `result` does it."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work = work
        self._thread: threading.Thread | None = None
        self._results: list[T] = []
        self._error: BaseException | None = None

    def start(self) -> None:
        # A thread that needs h5py's lock would wait forever for a caller that holds it.
        if not h5py_internals.holds_lock():
            with suppress(RuntimeError):  # No more threads are to be had.
                thread = activity.thread(self._run)
                thread.start()
                self._thread = thread

    def wait(self) -> None:
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()

    def result(self) -> T:
        if self._thread is None:
            return self._work()
        self.wait()
        if self._error is not None:
            raise self._error
        return self._results.pop()

    def _run(self) -> None:
        try:
            self._results.append(self._work())
        except BaseException as error:
            self._error = error


class SlabRead:
    """This rank's slab of `source`: `read`, which is local, and then `finish`.

    Its arrays are allocated here, by the caller's thread, whose freed memory they can reuse.
    """

    def __init__(self, steps: Steps, source: Source, partition: Partition) -> None:
        self._steps, self._source, self._partition = steps, source, partition
        grid = tiles_to_deal(steps, source, partition, _TILES_A_RANK)
        self._dealt = None if grid is None else list(grid.boxes())
        own = [partition.box(steps.rank)]
        self._tiles = [
            (box, allocate(lengths(cells_of(box)), source.schema.dtype))
            for box in (own if self._dealt is None else self._dealt[steps.rank :: steps.size])
        ]

    def read(self) -> None:
        for box, tile in self._tiles:
            read_into(self._source, cells_of(box), tile)

    def finish(self, scratch: Scratch) -> Array:
        """Return the slab, and keep no array. Collective."""
        steps, partition, dtype = self._steps, self._partition, self._source.schema.dtype
        tiles, self._tiles = self._tiles, []
        if (boxes := self._dealt) is None:
            return tiles[0][1]
        slab = steps.agree(lambda: allocate(partition.local_shape(steps.rank), dtype))
        transfer(steps, dtype, lambda: (self._sent(tiles), self._received(boxes, slab)), scratch)
        return slab

    def _sent(self, tiles: list[tuple[Box, Array]]) -> Streams:
        streams = defaultdict(list)
        for box, tile in tiles:
            for holder, overlap in self._partition.holders(cells_of(box)):
                streams[holder].append(view(tile, outer_of(overlap)))
        return streams

    def _received(self, boxes: list[Box], slab: Array) -> Streams:
        streams, mine = defaultdict(list), self._partition.box(self._steps.rank)
        for number, box in enumerate(boxes):
            if (part := view(slab, common_part(box, mine))).size:
                streams[number % self._steps.size].append(part)
        return streams
