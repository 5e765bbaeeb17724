"""Describing an array to `_reads.c`, the C routine that makes a small read in one call."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np

from slabio.engine.chunked.chunks import ChunkCodec
from slabio.engine.native import kernels
from slabio.engine.readcache.holding import OVERHEAD, ChunkCache
from slabio.geometry.index import Array, as_array
from slabio.parallel.cores import threads
from slabio.schema import Schema

if TYPE_CHECKING:
    from slabio.engine.strided.layout import RawLayout

try:
    from slabio.engine.native import _kernels, _reads

    compiled = True
except ImportError:
    compiled = False

Place: TypeAlias = tuple[bytes, int, int, bytes | None]
"""A chunk's file, its offset (-1 if it is missing), its size, and the stamp that these rest on."""
WHOLE_FILE = -1
"""As the size of a `Place`."""
Result: TypeAlias = Array | Literal[False] | None
"""None if the C routine gives up, and False if a file has another stamp than it was told."""

_MOST_AXES = 8
_MOST_STRIDED, _MOST_CHUNKED = 2**22, 2**27
"""Beyond these bytes a selection is left to the general path, which is made for bulk."""


class Kind(IntEnum):
    """How the C routine finds a block."""

    STRIDED = 0
    """Uncompressed, at the offset that `table` has for it."""
    INDEXED = 1
    """In one file. The rows of `table` are the chunks' numbers, offsets, sizes and masks."""
    OBJECTS = 2
    """In the file that `locate` names."""
    CACHED = 3
    """In the cache or not at all, since only Python can decode it."""


class ReadPlan(NamedTuple):
    """An array, in the order of fields that the C routine parses. Numbers in buffers are int64."""

    kind: int
    allocate: Callable[..., Array]
    dtype: np.dtype[Any]
    itemsize: int
    swaps: bool
    axes: bytes
    """For each axis its length, the length of a block or 0 if they differ, and their number."""
    edges: bytes
    """Where the blocks start, for the axes on which they differ."""
    strides: bytes
    """Of each strided block, or those that all chunks share."""
    table: bytes | memoryview
    most_bytes: int
    chunk_bytes: int = 0
    fill: bytes = b""
    decoders: tuple[bytes, ...] = ()
    locate: Callable[[int], Place | None] | None = None
    threads: Callable[[], int] = threads
    token: int = 0
    entries: dict[Any, Any] = {}  # noqa: RUF012
    capacity: int = 0
    """How many chunks the cache has room for."""
    refresh: Callable[..., None] | None = None
    make_room: Callable[..., None] | None = None
    keep: Callable[..., None] | None = None


def suits(schema: Schema, stored: np.dtype[Any]) -> bool:
    """Whether the C routine can turn cells of the `stored` type into those of the schema."""
    dtype = schema.dtype
    is_swapped = dtype.kind in "iufMm" and dtype.itemsize <= 8 and dtype == stored.newbyteorder()
    return (
        compiled
        and kernels.compiled
        and has_plain_cells(dtype)
        and (dtype == stored or is_swapped)
        and 0 < schema.ndim <= _MOST_AXES
        and 0 not in schema.shape
    )


def has_plain_cells(dtype: np.dtype[Any]) -> bool:
    """Whether cells can be copied as bytes: they have a fixed size and hold no pointers."""
    return dtype.itemsize > 0 and not (dtype.hasobject or dtype.subdtype or dtype.kind == "T")


def decoders_of(codec: ChunkCodec) -> tuple[bytes, ...] | None:
    """The codec's filters as C calls them, or None unless it can call them all."""
    found = [step.decoding_kernel() for step in codec.filters]
    usable = [kernel for kernel in found if kernel and None not in kernel]
    if not compiled or type(codec) is not ChunkCodec or len(usable) < len(found):
        return None
    return tuple(getattr(_kernels, name)([], None, *settings) for name, *settings in usable)


def cached_plan(
    schema: Schema, codec: ChunkCodec, cache: ChunkCache, token: int
) -> ReadPlan | None:
    """Return the plan that copies cells out of cached chunks, and decodes none."""
    axes = [(n, c, -(-n // c)) for n, c in zip(schema.shape, codec.shape, strict=True)]
    if not suits(schema, codec.dtype) or np.prod([axis[2] for axis in axes], dtype=float) > 2**61:
        return None
    return ReadPlan(
        Kind.CACHED,
        *cell_fields(schema, codec.dtype),
        axes=packed(axes),
        edges=b"",
        strides=packed(codec.strides),
        table=b"",
        most_bytes=_MOST_CHUNKED,
        chunk_bytes=codec.nbytes,
        fill=np.asarray(codec.fill, codec.dtype).tobytes(),
        token=token,
        entries=cache.entries,
        capacity=cache.capacity // (codec.nbytes + OVERHEAD),
        refresh=cache.entries.move_to_end,
        make_room=cache.make_room_for,
        keep=cache.keep,
    )


def strided_plan(schema: Schema, layout: RawLayout, base: int) -> ReadPlan | None:
    """Return the plan for uncompressed cells. `base` is added to the layout's offsets."""
    grid = layout.grid
    if not suits(schema, layout.dtype) or grid.shape != schema.shape:
        return None
    axes = [(n, 0, count) for n, count in zip(grid.shape, grid.counts, strict=True)]
    edges = b"".join([packed(as_array(edges)[:-1]) for edges in grid.edges])
    tables = packed(axes), edges, packed(layout.strides), packed(layout.offsets + base)
    return ReadPlan(Kind.STRIDED, *cell_fields(schema, layout.dtype), *tables, _MOST_STRIDED)


def cell_fields(
    schema: Schema, stored: np.dtype[Any]
) -> tuple[Callable[..., Array], np.dtype[Any], int, bool]:
    return np.empty, schema.dtype, stored.itemsize, stored != schema.dtype


def packed(numbers: Any) -> bytes:
    return np.asarray(numbers, np.int64).tobytes()


def _give_up(*_: Any) -> Result:
    return None


read: Callable[..., Result] = _reads.read if compiled else _give_up
