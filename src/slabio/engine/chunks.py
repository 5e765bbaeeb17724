"""Arrays stored as chunks of one shape, each behind a chain of filters."""

from __future__ import annotations

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from slabio.engine import kernels
from slabio.engine.files import bytes_of
from slabio.engine.filters import Filter, bound
from slabio.engine.sink import Batch
from slabio.engine.source import Source
from slabio.engine.threads import batch_size, batched, run
from slabio.errors import FormatError
from slabio.geometry.grid import Cell, Grid, Overlap, Span, cell_of, inner_of, is_box, outer_of
from slabio.geometry.index import Array, Indices, Shape, put, view
from slabio.parallel.scratch import Scratch

Stored: TypeAlias = tuple[Array, int]
"""A chunk's stored bytes, and a mask with bit ``i`` set if filter ``i`` was skipped."""
Fetch: TypeAlias = Callable[[Sequence[Cell], Scratch], Sequence[Stored | None]]
"""Gives the chunks, None for a missing one. They last until the next fetch with that scratch."""

_SMALL = 2**17
_LIGHT = 2**22


@dataclass(frozen=True, eq=False)
class ChunkCodec:
    """How the values of a chunk become its stored bytes."""

    shape: Shape
    dtype: np.dtype[Any]
    """As stored, byte order included."""
    filters: tuple[Filter, ...]
    """In the order of encoding."""
    fill: Array
    """0-d: the value of missing chunks, and of the cells of a chunk beyond the array's end."""
    axes: tuple[int, ...] | None = None
    """The axes from slowest to fastest, if not in C order."""

    @cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def _strides(self) -> Shape:
        strides, step = [0] * len(self.shape), self.dtype.itemsize
        for axis in reversed(self.axes or range(len(self.shape))):
            strides[axis], step = step, step * self.shape[axis]
        return tuple(strides)

    def _is_stored_form(self, array: Array) -> bool:
        return (
            self.axes is None
            and array.flags.c_contiguous
            and array.shape == self.shape
            and array.dtype == self.dtype
        )

    def _view(self, data: Array) -> Array:
        return np.ndarray(self.shape, self.dtype, data, 0, self._strides)

    def _unfilter(self, stored: Stored, scratch: Scratch, out: Array | None = None) -> Array:
        data, skipped = stored
        for position in range(len(self.filters) - 1, -1, -1):
            if not skipped >> position & 1:
                if position or out is None:
                    room = scratch.bytes(position, bound(self.nbytes))
                else:
                    room = out
                data = self.filters[position].decode(data, room)
        if len(data) != self.nbytes:
            raise ValueError(f"it holds {len(data)} bytes where {self.nbytes} are expected")
        return data

    def decode(self, stored: Stored, scratch: Scratch) -> Array:
        """The whole chunk, valid until `scratch` is used again. Raises as `Filter.decode`."""
        return self._view(self._unfilter(stored, scratch))

    def place(self, stored: Stored | None, overlap: Overlap, out: Array, scratch: Scratch) -> None:
        """Decode a chunk, and copy its part of a selection to `out`, by keys of any kind."""
        places = outer_of(overlap)
        if stored is None:
            put(out, places, self.fill)
        elif is_box(overlap) and self._is_stored_form(target := view(out, places)):
            room = bytes_of(target)
            data = self._unfilter(stored, scratch, room)
            if not np.may_share_memory(data, room):
                room[:] = data
        else:
            kernels.copy_all([(out, places, self.decode(stored, scratch), inner_of(overlap))])

    @property
    def is_light(self) -> bool:
        """Whether a thread's buffers are so small that further threads cost little memory."""
        return self.nbytes <= _LIGHT

    def goes_together(self, count: int) -> bool:
        """Whether so many chunks are best taken through each step side by side.

        Threads that let go of the interpreter several times for every small chunk spend more time
        waiting for it than working.
        """
        return count > 1 and self.nbytes <= _SMALL

    def place_all(
        self,
        chunks: Sequence[Stored | None],
        overlaps: Sequence[Overlap],
        out: Array,
        scratch: Scratch,
        describe: Callable[[int], str],
    ) -> None:
        """`place` for each. A damaged chunk is a `FormatError`, with `describe` of its position."""
        if self.goes_together(len(chunks)) and not any(stored and stored[1] for stored in chunks):
            # After an error, the loop below finds the chunk.
            with suppress(ValueError, RuntimeError):
                return self._place_together(chunks, overlaps, out, scratch)
        for position, (stored, overlap) in enumerate(zip(chunks, overlaps, strict=True)):
            try:
                self.place(stored, overlap, out, scratch)
            except (ValueError, RuntimeError) as error:
                raise damaged(describe(position), error) from error

    def _place_together(
        self,
        chunks: Sequence[Stored | None],
        overlaps: Sequence[Overlap],
        out: Array,
        scratch: Scratch,
    ) -> None:
        found = [stored[0] for stored in chunks if stored is not None]
        for position in reversed(range(len(self.filters))):
            rooms = _rooms(scratch, position, len(found), bound(self.nbytes))
            found = self.filters[position].decode_all(found, rooms)
        if any(len(data) != self.nbytes for data in found):
            raise ValueError("a chunk has the wrong size")
        decoded = map(self._view, found)
        kernels.copy_all(
            [
                (out, outer_of(o), self._missing if stored is None else next(decoded), inner_of(o))
                for stored, o in zip(chunks, overlaps, strict=True)
            ]
        )

    @cached_property
    def _missing(self) -> Array:
        return np.broadcast_to(np.asarray(self.fill, self.dtype), self.shape)

    def assemble(self, unit: Overlap, block: Array, old: Stored | None, scratch: Scratch) -> Array:
        """The unfiltered bytes of the chunk that holds `block`, and `old` or fill around it."""
        if self._is_stored_form(block):
            return bytes_of(block)
        data = scratch.bytes("chunk", self.nbytes)
        chunk = self._view(data)
        if not (is_whole := block.shape == self.shape):
            chunk[...] = self.fill if old is None else self.decode(old, scratch)
        kernels.copy_all([(chunk, None if is_whole else inner_of(unit), block, None)])
        return data

    def assemble_all(self, batch: Batch, scratch: Scratch) -> list[Array]:
        """`assemble` for chunks that go together, and have no old values."""
        rooms = _rooms(scratch, "chunk", len(batch), self.nbytes)
        strides = (self.nbytes, *self._strides)
        chunks = np.ndarray((len(batch), *self.shape), self.dtype, rooms, 0, strides)
        copies: list[kernels.Copy] = []
        fills: list[kernels.Copy] = []
        for number, (unit, block) in enumerate(batch):
            if not (is_whole := block.shape == self.shape):
                fills.append((rooms[number], None, self._filled, None))
            copies.append((chunks[number, ...], None if is_whole else inner_of(unit), block, None))
        kernels.copy_all(fills)
        kernels.copy_all(copies)
        return list(rooms)

    @cached_property
    def _filled(self) -> Array:
        return bytes_of(np.ascontiguousarray(self._missing))

    @cached_property
    def _encoders(self) -> list[Filter]:
        return [step.for_values(self.dtype) for step in self.filters]

    def encode(self, data: Array, scratch: Scratch) -> Array:
        """Filter what `assemble` gave. The result is valid until `scratch` is used again."""
        for position, step in enumerate(self._encoders):
            data = step.encode(data, scratch.bytes(position, bound(len(data))))
        return data

    def encode_all(self, chunks: list[Array], scratch: Scratch) -> list[Array]:
        for position, step in enumerate(self._encoders):
            size = bound(max(map(len, chunks), default=0))
            chunks = step.encode_all(chunks, _rooms(scratch, position, len(chunks), size))
        return chunks


def _rooms(scratch: Scratch, name: object, count: int, size: int) -> Array:
    return scratch.bytes(name, count * size).reshape(count, size)


def unmasked(chunks: Iterable[Array | None]) -> list[Stored | None]:
    """Chunks that went through all their filters."""
    return [None if data is None else (data, 0) for data in chunks]


def covers(grid: Grid, unit: Overlap) -> bool:
    """Whether `unit` is all of its block that lies inside the array."""
    box = grid.box(cell_of(unit))
    return all(span.size == part.stop - part.start for span, part in zip(unit, box, strict=True))


def damaged(where: str, error: Exception) -> FormatError:
    return FormatError(f"{where} is damaged: {error}")


class ChunkedSource(Source):
    """A format says how to fetch chunks; decoding and placing them is the same for all."""

    codec: ChunkCodec
    workers: int | None = None
    """The number of threads, where it should not follow the cores."""

    @abstractmethod
    def open(self, indices: Indices) -> AbstractContextManager[Fetch]:
        """Prepare for one read. Threads share the function."""

    @abstractmethod
    def describe(self, cell: Cell) -> str:
        """Name a chunk and its file, for an error message."""

    def batches(self, spans: Sequence[Sequence[Span]]) -> Iterable[Sequence[Overlap]]:
        """Group the touched chunks into tasks, each fetched with one call."""
        count = math.prod(map(len, spans))
        return batched(itertools.product(*spans), batch_size(count, self.codec.nbytes))

    def grain(self) -> Grid:
        return Grid.regular(self.schema.shape, self.codec.shape)

    def suits_tiles(self) -> bool:
        return self.workers is None

    def read(self, indices: Indices, out: Array) -> None:
        codec = self.codec
        spans = Grid.regular(self.schema.shape, codec.shape).project(indices)

        def work(batch: Sequence[Overlap], scratch: Scratch) -> None:
            cells = [cell_of(overlap) for overlap in batch]
            chunks = fetch(cells, scratch)
            codec.place_all(chunks, batch, out, scratch, lambda n: self.describe(cells[n]))

        with self.open(indices) as fetch:
            nbytes = math.prod(map(len, spans)) * codec.nbytes
            run(
                work,
                self.batches(spans),
                nbytes=nbytes,
                workers=self.workers,
                decodes=codec.is_light,
            )


def read_extents(
    read_into: Callable[[Array, int], None],
    offsets: Sequence[int],
    sizes: Sequence[int],
    scratch: Scratch,
) -> list[Array | None]:
    """Read extents, those that follow one another as one. A negative offset gives None."""
    runs: list[list[int]] = []
    starts, total, end = [0] * len(offsets), 0, -1
    for number in sorted(range(len(offsets)), key=offsets.__getitem__):
        offset = offsets[number]
        if offset < 0:
            continue
        if offset != end:
            runs.append([offset, total, total])
        starts[number] = total
        total, end = total + sizes[number], offset + sizes[number]
        runs[-1][2] = total
    buffer = scratch.bytes("stored", total)
    for offset, start, stop in runs:
        read_into(buffer[start:stop], offset)
    return [
        None if offset < 0 else buffer[start : start + size]
        for offset, start, size in zip(offsets, starts, sizes, strict=True)
    ]
