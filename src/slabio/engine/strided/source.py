"""Reading arrays that are stored uncompressed."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from slabio.engine.native import kernels
from slabio.engine.overlap import fetching, overlap, share_of
from slabio.engine.readcache import plans
from slabio.engine.readcache.holding import Holding
from slabio.engine.source import Source
from slabio.engine.storage.files import bytes_of
from slabio.engine.storage.ranges import DISK, Access, File, RangeReader, joined
from slabio.engine.strided.extents import PIECE, Placed, pieces_of
from slabio.engine.strided.layout import RawLayout
from slabio.engine.threads import batched, run
from slabio.errors import FormatError
from slabio.geometry.grid import Grid
from slabio.geometry.index import Array, Box, Indices, cells_of, lengths, view
from slabio.parallel.cores import threads
from slabio.parallel.scratch import Scratch
from slabio.schema import Schema
from slabio.structs import dataclass

_TASK = 2**26
"""Long calls keep the disk reading ahead, and two threads from clearing the same fresh page."""
_SHORTEST_CALL = 2**22
"""A read straight into the result is not cut into calls shorter than this for more threads."""
_PIECES_IN_A_TASK = 64
_SORTED_AT_ONCE = 4096
_GRAIN = 2**15
_SMALL = 2**20
"""Up to this size, planning a read for the threads would take longer than one C call."""
_SCATTERED_RUN = 512
"""Shorter runs of bytes are copied out of one buffer faster than ``preadv`` scatters them."""


@dataclass(eq=False)
class RawSource(Source):
    schema: Schema
    file: File
    layout: RawLayout

    def grain(self) -> Grid:
        return self.layout.runs(_GRAIN)

    def access(self) -> Access:
        return self.file.access

    def suits_tiles(self) -> bool:
        return True

    def held(self, holding: Holding) -> Source:
        from slabio.engine.readcache.sources import HeldStrided  # It imports the codecs.

        return HeldStrided(self, holding, self.file, self.layout)

    def layout_for(self, reader: RangeReader, indices: Indices) -> RawLayout:
        """Where these cells lie, for a format that checks that only when they are read."""
        return self.layout

    def read(self, indices: Indices, out: Array) -> None:
        def work(task: list[Placed], scratch: Scratch) -> None:
            _read_pieces(reader, layout.dtype, task, out, scratch)

        with self.file.open() as reader:
            layout = self.layout_for(reader, indices)
            if (access := self.file.access).requests:
                return _read_by_requests(reader, access, layout, indices, out)
            if out.nbytes <= _SMALL and reader.descriptor is not None:
                plan = _plan_of(self.schema, layout, reader.base)
                if plans.read_once(plan, reader, indices, out):
                    return None
            share = min(_TASK, max(-(-out.nbytes // threads()), PIECE))
            direct = _run_of(out) if out.dtype == layout.dtype else 0
            pieces = pieces_of(layout, indices, min(max(share, _SHORTEST_CALL), direct))
            return run(work, _tasks(pieces, share), nbytes=out.nbytes)

    def deal(
        self, box: Box, parts: Sequence[tuple[Box, Array | None]], scratch: Scratch
    ) -> list[Array]:
        """Where the parts alternate in one extent, ``preadv`` scatters it with no further copy."""
        cells, dtype = cells_of(box), self.schema.dtype
        rows = _runs_of_each([place for place, _ in parts])
        if (
            0 < rows * len(parts) * _SCATTERED_RUN <= math.prod(lengths(cells)) * dtype.itemsize
            and dtype == self.layout.dtype
        ):
            shapes = [lengths(cells_of(place)) for place, out in parts if out is None]
            buffers = iter(scratch.arrays("tile", shapes, dtype))
            outs = [next(buffers) if out is None else out for _, out in parts]
            with self.file.open() as reader:
                offset = self.layout_for(reader, cells).offset_of(box)
                if offset is not None and kernels.scatter(reader, offset, rows, outs):
                    return outs
        return super().deal(box, parts, scratch)


def _run_of(out: Array) -> int:
    """Return the bytes that one call may read straight into `out`, or 0 if that is not worth it."""
    if out.flags.c_contiguous:
        return _TASK
    return out[0].nbytes if out[0].nbytes >= PIECE and out[0].flags.c_contiguous else 0


def _runs_of_each(places: list[Box]) -> int:
    """Count the runs of bytes that each box has in the C-ordered array that the boxes divide.

    The left and right halves of a 3 x 8 array have 3 each, which alternate. It is 0 unless the
    boxes follow each other along one axis.
    """
    first, last = places[0], places[-1]
    axes = [axis for axis in range(len(first)) if first[axis] != last[axis]]
    starts = [place[axis].start for place in places for axis in axes]
    if len(axes) > 1 or starts != sorted(starts):
        return 0
    return math.prod(lengths(cells_of(first[: max(axes, default=0)])))


def _tasks(pieces: Iterable[Placed], nbytes: int) -> Iterator[list[Placed]]:
    task: list[Placed] = []
    size = 0
    for placed in pieces:
        # Every call costs about as much as a page, which also bounds the length of a task.
        cost = (placed[1].size + DISK.gap) * len(placed[1].starts)
        if task and (size + cost // 2 > nbytes or len(task) == _PIECES_IN_A_TASK):
            yield task
            task, size = [], 0
        task.append(placed)
        size += cost
    if task:
        yield task


_plan_of = functools.lru_cache(maxsize=8)(plans.strided_plan)
"""The files of a series share their schema and layout."""


def _read_pieces(
    reader: RangeReader, dtype: np.dtype[Any], task: list[Placed], out: Array, scratch: Scratch
) -> None:
    reads: list[kernels.Read] = []
    copies: list[kernels.Copy | None] = []
    is_stored_type = out.dtype == dtype
    for offset, piece, box in task:
        if piece.dense and is_stored_type and (place := view(out, box)).flags.c_contiguous:
            buffer = bytes_of(place)
            copies.append(None)
        else:
            buffer = scratch.bytes("raw", piece.size * len(piece.starts))
            cells = np.ndarray(piece.shape, dtype, buffer, 0, piece.strides)
            copies.append((out, box, cells, piece.picks))
        reads.append((buffer, offset, piece.starts))
    kernels.read_all(reader, reads, copies)


def _read_by_requests(
    reader: RangeReader, access: Access, layout: RawLayout, indices: Indices, out: Array
) -> None:
    """Read from storage where every read is a request. Pieces near each other share one."""
    requests = share_of(access.requests or 1)
    limit = min(max(out.nbytes // requests, PIECE), access.request_bytes // 2)

    def tasks() -> Iterator[list[Placed]]:
        for pieces in batched(pieces_of(layout, indices, 0, access), _SORTED_AT_ONCE):
            for _, _, members in joined(*_extents(pieces), access.gap, limit):
                yield [pieces[number] for number in members]

    def work(pieces: list[Placed], _: Scratch) -> None:
        with fetching():
            found = reader.read_extents(*_extents(pieces), Scratch())
            kernels.copy_all(
                [
                    (out, box, np.ndarray(p.shape, layout.dtype, data, 0, p.strides), p.picks)
                    for (_, p, box), data in zip(pieces, found, strict=True)
                ]
            )

    overlap(work, tasks(), requests)


def _extents(pieces: list[Placed]) -> tuple[list[int], list[int]]:
    return [offset for offset, _, _ in pieces], [piece.size for _, piece, _ in pieces]


def check_extent(file: File, end: int, what: str) -> None:
    """Refuse a header that promises more than the file holds, before anything is allocated."""
    if end > file.size:
        raise FormatError(
            f"{file.path} is cut short: {what} needs {end} bytes, but the file has {file.size}"
        )
