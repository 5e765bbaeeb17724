"""Moving HDF5's shuffled gzip chunks into Zarr without decoding them.

Zarr has no shuffle that all its readers know, except the one inside Blosc. But a Blosc frame of one
block, shuffled and compressed with zlib, holds the very bytes that HDF5 stores for such a chunk. So
the chunk needs only a header.
"""

from __future__ import annotations

import struct

import numpy as np

from slabio.engine.chunked.chunks import ChunkCodec
from slabio.engine.chunked.filters import Blosc, Shuffle, Zlib
from slabio.engine.stored import ChunkForm
from slabio.file_formats.encodings import SHUFFLED_BLOCK
from slabio.geometry.index import Array
from slabio.parallel.scratch import Arena
from slabio.structs import replace

_HEADER = struct.Struct("<4B5I")
"""Two versions, flags and item size; the sizes of values, block and frame; the block's extent."""
_FLAGS = 0x01 | 0x10 | 3 << 5
"""Shuffled bytes, a block that is not split by byte plane, and zlib."""
_LARGEST_BLOCK = 2**29


def fits_blosc_frame(codec: ChunkCodec, target: ChunkForm) -> bool:
    """Tell whether the chunks of `codec` are those of `target` once they are in a frame."""
    match codec.filters:
        case (Shuffle(size), Zlib(level)) if size == codec.dtype.itemsize and size < 256:
            blosc = Blosc(size, level, "zlib", 1, SHUFFLED_BLOCK)
            framed = replace(codec, filters=(blosc,)).form
            return framed.encoding == target.encoding and codec.nbytes <= _LARGEST_BLOCK
    return False


def in_blosc_frame(chunk: Array, codec: ChunkCodec, arena: Arena) -> Array:
    """Return a stored chunk as a Blosc frame."""
    nbytes = codec.nbytes
    # Blosc takes a block as long as its values for uncompressed; zlib ignores one more byte.
    size = len(chunk) + (len(chunk) == nbytes)
    frame = arena.array("frame", (_HEADER.size + size,), np.dtype(np.uint8))
    sizes = nbytes, nbytes, len(frame), _HEADER.size - 4, size
    _HEADER.pack_into(frame.data, 0, 2, 1, _FLAGS, codec.dtype.itemsize, *sizes)
    frame[-1] = 0
    frame[_HEADER.size :][: len(chunk)] = chunk
    return frame
