"""Describing an array to `_reads.c`, the C routine that makes a small read in one call."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable
from enum import IntEnum
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np

from slabio import activity
from slabio.engine.native import kernels
from slabio.engine.readcache.holding import OVERHEAD, ChunkCache
from slabio.engine.source import TILE_BYTES, Source, tiles
from slabio.geometry.index import (
    Array,
    Indices,
    are_ranges,
    as_key,
    cells_of,
    compose,
    view,
)
from slabio.parallel.cores import threads
from slabio.schema import Schema

if TYPE_CHECKING:
    from slabio.engine.chunked.chunks import ChunkCodec
    from slabio.engine.storage.ranges import RangeReader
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
_TINY_CHUNK = 2**14
"""Below this size, the Python code for each chunk takes longer than decoding it."""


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
    from slabio.engine.chunked.chunks import ChunkCodec  # A strided read needs no codecs.

    found = [step.decoding_kernel() for step in codec.filters]
    usable = [kernel for kernel in found if kernel and None not in kernel]
    if not compiled or type(codec) is not ChunkCodec or len(usable) < len(found):
        return None
    return tuple(getattr(_kernels, name)([], None, *settings) for name, *settings in usable)


def chunk_plan(schema: Schema, codec: ChunkCodec) -> ReadPlan | None:
    """Return a plan that knows the grid of chunks, and as yet no place to find them."""
    axes = [(n, c, -(-n // c)) for n, c in zip(schema.shape, codec.shape, strict=True)]
    if not suits(schema, codec.dtype) or math.prod([count for _, _, count in axes]) > 2**61:
        return None
    return ReadPlan(
        Kind.CACHED,
        *cell_fields(schema, codec.dtype),
        axes=packed(*chain(*axes)),
        edges=b"",
        strides=packed(*codec.strides),
        table=b"",
        most_bytes=_MOST_CHUNKED,
        chunk_bytes=codec.nbytes,
        fill=np.asarray(codec.fill, codec.dtype).tobytes(),
    )


def indexed(plan: ReadPlan, codec: ChunkCodec, table: Array, base: int) -> ReadPlan:
    """Add the `table` of `Kind.INDEXED`, with `base` added to its offsets, if C has the filters."""
    if (decoders := decoders_of(codec)) is None:
        return plan
    if base:
        table = table.copy()
        table[1, table[1] >= 0] += base
    return plan._replace(kind=Kind.INDEXED, table=table.data, decoders=decoders)


def cached(plan: ReadPlan, cache: ChunkCache, token: int) -> ReadPlan:
    """Add a cache of decoded chunks, in which those of this array have the `token`."""
    return plan._replace(
        token=token,
        entries=cache.entries,
        capacity=cache.capacity // (plan.chunk_bytes + OVERHEAD),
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
    starts = [start for edges in grid.edges for start in edges[:-1]]
    offsets = layout.offsets + base if base else layout.offsets
    tables = packed(*chain(*axes)), packed(*starts), layout.strides.tobytes(), offsets.tobytes()
    return ReadPlan(Kind.STRIDED, *cell_fields(schema, layout.dtype), *tables, _MOST_STRIDED)


def cell_fields(
    schema: Schema, stored: np.dtype[Any]
) -> tuple[Callable[..., Array], np.dtype[Any], int, bool]:
    return np.empty, schema.dtype, stored.itemsize, stored != schema.dtype


def packed(*numbers: int) -> bytes:
    return struct.pack(f"{len(numbers)}q", *numbers)


def _give_up(*_: Any) -> Result:
    return None


read: Callable[..., Result] = _reads.read if compiled else _give_up


def read_once(plan: ReadPlan | None, reader: RangeReader, indices: Indices, out: Array) -> bool:
    """Fill `out` from an open file, whose version `reader` checks. False if C gives up."""
    if plan is None or reader.descriptor is None or not are_ranges(indices):
        return False
    key = tuple(map(as_key, indices))
    with activity.phase("reading"):
        is_done = read(plan, key, False, out, reader.descriptor, b"", b"") is out
    activity.count("reading", is_done and out.nbytes)
    return is_done


def is_raw_part(codec: ChunkCodec, indices: Indices) -> bool:
    """Whether the cells are at most half of their chunks, and no filter makes C read the rest."""
    if codec.filters or not are_ranges(indices):
        return False
    pairs = zip(indices, codec.shape, strict=True)
    touched = [min(cells[-1] // n - cells[0] // n + 1, len(cells)) * n for cells, n in pairs]
    return 2 * math.prod(map(len, indices)) <= math.prod(touched)


def read_chunks_once(
    source: Source,
    codec: ChunkCodec,
    table: Array,
    reader: RangeReader,
    indices: Indices,
    out: Array,
) -> bool:
    """Read chunks of one local file in C, where the general path is slow. Tell whether it did.

    That is so for tiny chunks, and where `is_raw_part` holds. `table` is that of `Kind.INDEXED`.
    """
    if reader.descriptor is None or not are_ranges(indices):
        return False
    if codec.nbytes >= _TINY_CHUNK and not is_raw_part(codec, indices):
        return False
    plan = chunk_plan(source.schema, codec)
    plan = plan and indexed(plan, codec, table, reader.base)
    if out.nbytes <= (most := min(TILE_BYTES, 2**16 * codec.nbytes)):
        return read_once(plan, reader, indices, out)
    return all(
        read_once(plan, reader, tuple(map(compose, indices, cells_of(box))), view(out, box))
        for box in tiles(source, indices, most).boxes()
    )
