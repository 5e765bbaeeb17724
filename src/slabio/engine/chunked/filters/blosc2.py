"""Blosc2 as HDF5's filter stores it: a frame that holds one Blosc2 chunk.

imagecodecs decodes chunks but not frames, so the frame's header is read here. It is MessagePack
with fields of fixed width. Where it has the metalayer ``b2nd``, the chunk holds N-d blocks in C
order, each padded to the full block shape.
"""

from __future__ import annotations

import itertools
import math
import struct
from dataclasses import dataclass

import imagecodecs
import numpy as np

from slabio.engine.chunked.filters.instruments import Decoder, ForeignChunkError, check_size
from slabio.engine.native import kernels
from slabio.geometry.index import Array, Shape

_FRAME = struct.Struct(">2x8sxI15xQxQxI")
"""The signature, then the sizes of the header, the decoded data, the chunks and an item."""
_METALAYERS = 0x5B
"""Where the number of metalayers stands, behind its type byte."""
_CHUNK = struct.Struct("<2xB1xI4xI6s")
"""The flags, the decoded size, the stored size and the filters."""
_PLUGIN_CODEC, _LAST_BUILT_IN_FILTER = 6, 4
_ALL_ZEROS = b"\0\0\0\0\0\0\0\x81"
"""The entry in a frame's index for a chunk of zeros, which takes no bytes."""


@dataclass(frozen=True)
class Blosc2(Decoder):
    def _decode(self, data: Array, out: Array) -> Array:
        try:
            signature, start, size, stored, itemsize = _FRAME.unpack_from(data.data)
            if signature != b"b2frame\0":
                raise ForeignChunkError("it is no Blosc2 frame")
            found = _blocks(data[:start].tobytes())
        except struct.error as error:
            raise ForeignChunkError(f"its frame cannot be parsed: {error}") from error
        shape, block, itemsize = (*found, itemsize) if found else ((size,), (size,), 1)
        check_size(nbytes := math.prod(shape) * itemsize, out)
        out = out[:nbytes]
        counts = [-(-n // b) for n, b in zip(shape, block, strict=True)]
        if size != math.prod([*counts, *block]) * itemsize:
            raise ForeignChunkError("its frame has blocks of another size")
        if not stored:
            if _decode_chunk(data[start:], np.empty(8, np.uint8)).tobytes() != _ALL_ZEROS:
                raise ForeignChunkError("its frame holds a special value")
            out[:] = 0
        elif size == nbytes and _are_rows(shape, block):
            _decode_chunk(data[start:], out)
        else:
            # Bytes stand in for items, so that every type takes the same copies.
            shape, block = ((*sizes[:-1], sizes[-1] * itemsize) for sizes in (shape, block))
            blocks = _decode_chunk(data[start:], np.empty(size, np.uint8)).reshape(-1, *block)
            _join(blocks, out.reshape(shape))
        return out


def _blocks(header: bytes) -> tuple[Shape, Shape] | None:
    """The shape of the array and of a block, if the frame holds an N-d array."""
    (count,) = struct.unpack_from(">H", header, _METALAYERS + 1)
    if not count:
        return None
    name, at = struct.unpack_from(">5sxI", header, _METALAYERS + 3)
    version, ndim = struct.unpack_from("6xBB", header, at)
    if name != b"\xa4b2nd" or version or not 0 < ndim < 16:
        raise ForeignChunkError("its frame has an unknown metalayer")
    sizes = struct.unpack_from(f">8xx{'xQ' * ndim}x{'xI' * ndim}x{'xI' * ndim}", header, at)
    shape, chunk, block = sizes[:ndim], sizes[ndim : 2 * ndim], sizes[2 * ndim :]
    if chunk != shape or not all(0 < b <= 2 * n for b, n in zip(block, shape, strict=True)):
        raise ForeignChunkError("its frame is not one chunk")
    return shape, block


def _are_rows(shape: Shape, block: Shape) -> bool:
    """Whether the blocks, one after the other, are the array in C order."""
    axis = next((axis for axis, n in enumerate(block) if n > 1), len(block))
    return block[axis + 1 :] == shape[axis + 1 :]


def _decode_chunk(data: Array, out: Array) -> Array:
    """Decode the Blosc2 chunk at the start of `data`, which must fill `out`."""
    if len(data) < _CHUNK.size:
        raise ValueError("it is cut short")
    flags, size, stored, filters = _CHUNK.unpack_from(data.data)
    if not _CHUNK.size <= stored <= len(data):
        raise ValueError("it is cut short")
    if size != len(out) or flags >> 5 == _PLUGIN_CODEC or max(filters) > _LAST_BUILT_IN_FILTER:
        raise ForeignChunkError("its frame has several chunks, or needs a plug-in of Blosc2")
    imagecodecs.blosc2_decode(data[:stored], numthreads=1, out=out)
    return out


def _join(blocks: Array, out: Array) -> None:
    """Copy padded blocks, which are stacked in C order along a first axis, to their places."""
    sides = [
        [slice(start, min(start + b, n)) for start in range(0, n, b)]
        for n, b in zip(out.shape, blocks.shape[1:], strict=True)
    ]
    kernels.copy_all(
        [
            (out, box, block, tuple(slice(0, side.stop - side.start) for side in box))
            for block, box in zip(blocks, itertools.product(*sides), strict=True)
        ]
    )
