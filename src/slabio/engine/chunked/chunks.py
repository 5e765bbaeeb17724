"""Arrays stored as chunks of one shape, each behind a chain of filters."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from slabio import activity
from slabio.engine.chunked.filters import Filter, bound
from slabio.engine.native import kernels
from slabio.engine.overlap import decoding, fetching, overlap, share_of
from slabio.engine.storage.files import bytes_of
from slabio.engine.stored import ChunkForm, Encoded
from slabio.engine.threads import batch_size, batched, run
from slabio.errors import FormatError
from slabio.geometry.grid import BlockIndex, Overlap, Span, inner_of, is_box, outer_of
from slabio.geometry.index import Array, Shape, view
from slabio.parallel.scratch import Scratch
from slabio.structs import dataclass

if TYPE_CHECKING:
    from slabio.engine.sink import Batch

Stored: TypeAlias = tuple[Array, int]
"""A chunk's stored bytes, and a mask with bit ``i`` set if filter ``i`` was skipped."""
Describe: TypeAlias = Callable[[int], str]
"""Names the chunk at a position of a batch, for an error message."""
Address = TypeVar("Address")

_SMALL_BUFFERS = 2**22
_DECODED_ALONE = 2**19
"""Decoding fewer bytes than this takes less time than a second thread would save."""


class PointOverlap(tuple[Span, ...]):
    """Scattered cells of a chunk: the n-th entries of all its spans together name one cell.

    Their values lie in a 1-D array, at the positions that every span has as `outer`.
    """


@dataclass(frozen=True, eq=False)
class ChunkCodec:
    """How the values of a chunk become its stored bytes.

    Every method takes a batch, so that small chunks share each release of the GIL. Results are
    valid until `scratch` is used again.
    """

    shape: Shape
    dtype: np.dtype[Any]
    """As stored, byte order included."""
    filters: tuple[Filter, ...]
    """In the order of encoding."""
    fill: Array
    """0-d: the value of missing chunks, and of the cells of a chunk beyond the array's end."""
    axes: tuple[int, ...] | None = None
    """The axes from slowest to fastest, if not in C order."""

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the cached properties, of which one would become a whole blank chunk."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if not state["dtype"].isnative:  # NumPy may unpickle an array in the machine's byte order.
            state["fill"] = np.asarray(state["fill"], state["dtype"])
        vars(self).update(state)

    @cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def strides(self) -> Shape:
        strides, step = [0] * len(self.shape), self.dtype.itemsize
        for axis in reversed(self.axes or range(len(self.shape))):
            strides[axis], step = step, step * self.shape[axis]
        return tuple(strides)

    @property
    def form(self) -> ChunkForm:
        return ChunkForm(self.shape, (self.dtype, self.axes, self.filters), self.fill.tobytes())

    def _is_stored_form(self, array: Array) -> bool:
        return (
            self.axes is None
            and array.flags.c_contiguous
            and array.shape == self.shape
            and array.dtype == self.dtype
        )

    def view(self, data: Array | bytes) -> Array:
        """Return the cells of a chunk, given its unfiltered bytes."""
        return np.ndarray(self.shape, self.dtype, data, 0, self.strides)

    def _unfilter(
        self, chunks: Sequence[Stored], scratch: Scratch, out: Array | None
    ) -> list[Array]:
        found = [data for data, _ in chunks]
        for position in reversed(range(len(self.filters))):
            numbers = [n for n, (_, skipped) in enumerate(chunks) if not skipped >> position & 1]
            if position or out is None:
                buffers = _buffers(scratch, position, len(numbers), bound(self.nbytes))
            else:
                buffers = out
            with activity.phase("codec"):
                decoded = self.filters[position].decode([found[n] for n in numbers], buffers)
            for number, data in zip(numbers, decoded, strict=True):
                found[number] = data
        for data in found:
            if len(data) != self.nbytes:
                raise ValueError(f"it holds {len(data)} bytes where {self.nbytes} are expected")
        return found

    def _decode(self, chunks: Sequence[Stored], scratch: Scratch, out: Array | None) -> list[Array]:
        return list(map(self.view, self._unfilter(chunks, scratch, out)))

    def decode(
        self,
        chunks: Sequence[Stored | None],
        scratch: Scratch,
        describe: Describe,
        out: Array | None = None,
    ) -> list[Array]:
        """The values of whole chunks. A damaged one is a `FormatError`.

        `out` has a row of bytes for each stored chunk, which the last filter may decode into.
        """
        present = {n: stored for n, stored in enumerate(chunks) if stored is not None}
        if not present:
            return [self._missing] * len(chunks)
        try:
            decoded = iter(self._decode(list(present.values()), scratch, out))
        except (ValueError, RuntimeError):
            for position, stored in present.items():
                try:
                    self._decode([stored], scratch, None)
                except (ValueError, RuntimeError) as error:
                    raise damaged(describe(position), error) from error
            raise
        return [self._missing if stored is None else next(decoded) for stored in chunks]

    def place(
        self,
        chunks: Sequence[Stored | None],
        overlaps: Sequence[Overlap],
        out: Array,
        scratch: Scratch,
        describe: Describe,
    ) -> None:
        """Decode chunks, and copy their parts of a selection to `out`, by keys of any kind."""
        if isinstance(overlaps[0], PointOverlap):
            for chunk, points in zip(self.decode(chunks, scratch, describe), overlaps, strict=True):
                out[points[0].outer] = chunk[inner_of(points)]
            return
        target = None
        if len(chunks) == 1 and is_box(overlaps[0]):
            box = view(out, outer_of(overlaps[0]))
            target = bytes_of(box)[None] if self._is_stored_form(box) else None
        decoded = self.decode(chunks, scratch, describe, target)
        if target is None or not np.may_share_memory(decoded[0], target):
            pairs = zip(decoded, overlaps, strict=True)
            kernels.copy_all([(out, outer_of(o), chunk, inner_of(o)) for chunk, o in pairs])

    @cached_property
    def _missing(self) -> Array:
        return np.broadcast_to(np.asarray(self.fill, self.dtype), self.shape)

    def assemble(
        self,
        batch: Batch,
        scratch: Scratch,
        old: Sequence[Stored | None] | None = None,
        describe: Describe = str,
    ) -> list[Array]:
        """The unfiltered bytes of chunks that hold the blocks, amid `old` values or the fill."""
        around = self.decode(old or [None] * len(batch), scratch, describe)
        assembled = list(_buffers(scratch, "chunk", len(batch), self.nbytes))
        backgrounds: list[kernels.Copy] = []
        blocks: list[kernels.Copy] = []
        for number, (unit, block) in enumerate(batch):
            if isinstance(unit, PointOverlap):
                chunk = self.view(assembled[number])
                chunk[...] = around[number]
                chunk[inner_of(unit)] = block
            elif self._is_stored_form(block):
                assembled[number] = bytes_of(block)
            elif block.shape == self.shape:
                blocks.append((self.view(assembled[number]), None, block, None))
            else:
                chunk = self.view(assembled[number])
                backgrounds.append((chunk, None, around[number], None))
                blocks.append((chunk, inner_of(unit), block, None))
        kernels.copy_all(backgrounds)
        kernels.copy_all(blocks)
        return assembled

    @cached_property
    def _encoders(self) -> list[Filter]:
        pairs = zip(self.filters, (None, *self.filters), strict=False)
        return [codec.tuned(self.dtype, previous) for codec, previous in pairs]

    def encode(self, chunks: list[Array], scratch: Scratch) -> list[Array]:
        """Encode the chunks that `assemble` gave, with each filter in turn."""
        for position, encoder in enumerate(self._encoders):
            size = bound(max(map(len, chunks), default=0))
            with activity.phase("codec"):
                chunks = encoder.encode(chunks, _buffers(scratch, position, len(chunks), size))
        return chunks


def _buffers(scratch: Scratch, name: object, count: int, size: int) -> Array:
    return scratch.bytes(name, count * size).reshape(count, size)


def unmasked(chunks: Iterable[Array | None]) -> list[Stored | None]:
    """Give stored chunks the filter mask 0, for a format in which no filter is ever skipped."""
    return [None if data is None else (data, 0) for data in chunks]


def damaged(where: str, error: Exception) -> FormatError:
    return FormatError(f"{where} is damaged: {error}")


def chunks_a_batch(count: int, codec: ChunkCodec) -> int:
    """Return the size of the batches of a local read. What one thread decodes is one batch."""
    is_alone = count * codec.nbytes < _DECODED_ALONE
    return min(max(count, 1), 256) if is_alone else batch_size(count, codec.nbytes)


def read_chunks(
    codec: ChunkCodec,
    batches: Iterable[Sequence[tuple[Address, Overlap]]],
    out: Array,
    *,
    fetch: Callable[[Sequence[Address], Scratch], Sequence[Stored | None]],
    describe: Callable[[Address], str],
    count: int,
    requests: int | None = None,
) -> None:
    """Fetch, decode and place about `count` chunks on the threads, a batch at a time.

    `fetch` gives None for a missing chunk; its results last until the scratch is used again.
    If fetches wait for a server, up to `requests` are made at a time. Each batch is then decoded
    when it has arrived and a core is free.
    """

    def work(batch: Sequence[tuple[Address, Overlap]], scratch: Scratch) -> None:
        addresses, overlaps = zip(*batch, strict=True)
        chunks = fetch(addresses, scratch)
        codec.place(chunks, overlaps, out, scratch, lambda n: describe(addresses[n]))

    def request(batch: Sequence[tuple[Address, Overlap]], _: Scratch) -> None:
        addresses, overlaps = zip(*batch, strict=True)
        with fetching():
            chunks = fetch(addresses, Scratch())
            with decoding(buffers) as scratch:
                codec.place(chunks, overlaps, out, scratch, lambda n: describe(addresses[n]))

    if requests:
        buffers: list[Scratch] = []
        return overlap(request, batches, requests)
    # Further threads are worth starting only if the buffers of each take little memory.
    may_grow = codec.nbytes <= _SMALL_BUFFERS
    nbytes = count * codec.nbytes
    run(work, batches, nbytes=0 if nbytes < _DECODED_ALONE else nbytes, decodes=may_grow)


def copy_chunks(
    own: ChunkForm,
    shape: Shape,
    boxes: Sequence[tuple[range, ...]],
    target: ChunkForm,
    *,
    fetch: Callable[[Sequence[BlockIndex]], Sequence[Stored | None]],
    requests: int | None,
) -> list[Encoded | None]:
    """Do `Source.stored_chunks` for an array of `shape`, whose chunks have the form `own`.

    If `fetch` waits for a server, up to `requests` calls are made at a time.
    """
    found: list[Encoded | None] = [None] * len(boxes)
    if (own.shape, own.encoding) != (target.shape, target.encoding):
        return found
    cells = [(n, own.chunk_at(box, shape, target)) for n, box in enumerate(boxes)]
    wanted = [(number, cell) for number, cell in cells if cell is not None]

    def work(batch: Sequence[tuple[int, BlockIndex]], _: Scratch) -> None:
        with fetching():
            for (number, _cell), stored in zip(batch, fetch([c for _, c in batch]), strict=True):
                data, skipped = stored or (None, 0)
                found[number] = None if skipped else own.for_target(data, target)

    size = max(-(-len(wanted) // share_of(requests or 1)), 1)
    overlap(work, batched(wanted, size), requests or 1)
    return found
