"""Decoders for the HDF5 filters that instruments use: LZF, szip, LZ4, bitshuffle and Blosc2.

The engine does not encode these. HDF5 does that, with the filter's own plug-in.
"""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Callable
from typing import Any

import imagecodecs
import numpy as np

from slabio.engine.chunked.filters import Filter, Routine, as_bytes, check_size
from slabio.engine.native import kernels
from slabio.engine.native.symbols import addresses
from slabio.geometry.index import Array, Shape
from slabio.structs import dataclass

_HEADER = struct.Struct(">QI")
"""Starts a chunk of LZ4 or bitshuffle: its decoded size and that of a block, both in bytes."""


class ForeignChunkError(ValueError):
    """A chunk may be sound, but uses a feature that only the filter's own plug-in decodes."""


class Decoder(Filter):
    """A filter that only decodes."""

    def _encode(self, data: Array, out: Array) -> Array:
        raise TypeError(f"the engine cannot encode {type(self).__name__}")


@dataclass(frozen=True)
class Lzf(Decoder):
    def _decode(self, data: Array, out: Array) -> Array:
        return as_bytes(imagecodecs.lzf_decode(data, header=False, out=out))

    def decoding_kernel(self) -> Routine | None:
        return "unlzf", addresses("lzf decoding")


@dataclass(frozen=True)
class Szip(Decoder):
    """The fields are the filter's parameters, in HDF5's order."""

    options: int
    pixels_per_block: int
    bits_per_pixel: int
    pixels_per_scanline: int

    def _decode(self, data: Array, out: Array) -> Array:
        check_size(size := int.from_bytes(data[:4].tobytes(), "little"), out)
        settings = self.options, self.pixels_per_block, self.bits_per_pixel
        return as_bytes(
            imagecodecs.szip_decode(data[4:], *settings, self.pixels_per_scanline, out=out[:size])
        )


@dataclass(frozen=True)
class Lz4Blocks(Decoder):
    """HDF5's LZ4 filter. A block that LZ4 could not shorten is stored as it is."""

    def _decode(self, data: Array, out: Array) -> Array:
        return _decode_blocks(data, out, imagecodecs.lz4_decode)[0]

    def decoding_kernel(self) -> Routine | None:
        return "unlz4_blocks", addresses("lz4 decoding")


@dataclass(frozen=True)
class Bitshuffle(Decoder):
    """Each block holds the first bit of all its items, then the second, and may be compressed.

    A block has a multiple of eight items. The last few items of a chunk follow as they are.
    """

    itemsize: int
    block_items: int = 0
    """0 is the library's default. A compressed chunk states its own."""
    compressor: str | None = None
    """``"lz4"`` or ``"zstd"``."""

    def _decode(self, data: Array, out: Array) -> Array:
        items = self.block_items
        if self.compressor:
            decode = getattr(imagecodecs, f"{self.compressor}_decode")
            data, block = _decode_blocks(data, np.empty_like(out), decode, 8 * self.itemsize)
            items = block // self.itemsize
        check_size(len(data), out)
        if len(data) % self.itemsize:
            raise ValueError(f"its {len(data)} bytes are no whole items of {self.itemsize}")
        part = out[: len(data)]
        imagecodecs.bitshuffle_decode(
            data.data, itemsize=self.itemsize, blocksize=items, out=part.data
        )
        return part

    def decoding_kernel(self) -> Routine | None:
        if not self.compressor:
            return None
        functions = addresses(f"{self.compressor} decoding"), addresses("bitshuffle decoding")
        return f"unbitshuffle_{self.compressor}", *functions, self.itemsize


def _decode_blocks(
    data: Array, out: Array, decode: Callable[..., Any], unit: int = 1
) -> tuple[Array, int]:
    """Decompress a chunk of LZ4 or bitshuffle into `out`; return its bytes and its block size.

    Each block follows its stored size, and holds whole `unit`s. The remaining bytes come last.
    """
    if len(data) < _HEADER.size:
        raise ValueError("it is cut short")
    size, block = _HEADER.unpack_from(data.data)
    check_size(size, out)
    if not block or block % unit:
        raise (ValueError if block else ForeignChunkError)(f"it claims blocks of {block} bytes")
    at, end = _HEADER.size, size - size % unit
    for start in range(0, end, block):
        first, part = at + 4, out[start : min(start + block, end)]
        if (at := first + int.from_bytes(data[at:first].tobytes(), "big")) > len(data):
            raise ValueError("it is cut short")
        if unit == 1 and at - first == len(part):
            part[:] = data[first:at]
        elif (found := len(decode(data[first:at], out=part))) != len(part):
            raise ValueError(f"a block holds {found} bytes where {len(part)} are expected")
    if len(data) - at < size - end:
        raise ValueError("it is cut short")
    out[end:size] = data[at : at + size - end]
    return out[:size], block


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
    """A frame that holds one Blosc2 chunk. imagecodecs decodes the chunk, but not the frame.

    The frame's header is MessagePack with fields of fixed width. Where it has the metalayer
    ``b2nd``, the chunk holds N-d blocks in C order, each padded to the full block shape.
    """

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
