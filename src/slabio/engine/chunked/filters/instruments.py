"""Decoders for the HDF5 filters that instruments use: LZF, szip, LZ4 and bitshuffle.

The engine does not encode these. HDF5 does that, with the filter's own plug-in.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass

import imagecodecs
import numpy as np

from slabio.engine.chunked.filters.base import Filter, Kernel, as_bytes
from slabio.engine.native.symbols import addresses
from slabio.geometry.index import Array

_HEADER = struct.Struct(">QI")
"""Starts a chunk of LZ4 or bitshuffle: its decoded size and that of a block, both in bytes."""


class ForeignChunkError(ValueError):
    """A chunk may be sound, but uses a feature that only the filter's own plug-in decodes."""


class Decoder(Filter):
    """A filter that only decodes."""

    def _encode(self, data: Array, out: Array) -> Array:
        raise TypeError(f"the engine cannot encode {type(self).__name__}")


def check_size(size: int, out: Array) -> None:
    if not 0 < size <= len(out):
        raise ValueError(f"it claims {size} bytes where at most {len(out)} are expected")


@dataclass(frozen=True)
class Lzf(Decoder):
    def _decode(self, data: Array, out: Array) -> Array:
        return as_bytes(imagecodecs.lzf_decode(data, header=False, out=out))

    def decoding_kernel(self) -> Kernel | None:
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
        size, block = _read_header(data, out)
        at = _HEADER.size
        for start in range(0, size, block):
            part = out[start : min(start + block, size)]
            stored, at = _next_block(data, at)
            if len(stored) == len(part):
                part[:] = stored
            else:
                _decompress("lz4", stored, part)
        return out[:size]

    def decoding_kernel(self) -> Kernel | None:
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
            data, items = self._decompress_blocks(self.compressor, data, out)
        check_size(len(data), out)
        if len(data) % self.itemsize:
            raise ValueError(f"its {len(data)} bytes are no whole items of {self.itemsize}")
        part = out[: len(data)]
        imagecodecs.bitshuffle_decode(
            data.data, itemsize=self.itemsize, blocksize=items, out=part.data
        )
        return part

    def _decompress_blocks(self, compressor: str, data: Array, out: Array) -> tuple[Array, int]:
        """The chunk with its bits still shuffled, and the number of items in a block."""
        size, block = _read_header(data, out)
        if block % (8 * self.itemsize):
            raise ValueError(f"its blocks of {block} bytes are no multiple of eight items")
        shuffled, at = np.empty(size, np.uint8), _HEADER.size
        end = size - size % (8 * self.itemsize)
        for start in range(0, end, block):
            stored, at = _next_block(data, at)
            _decompress(compressor, stored, shuffled[start : min(start + block, end)])
        if len(data) - at < size - end:
            raise ValueError("it is cut short")
        shuffled[end:] = data[at : at + size - end]
        return shuffled, block // self.itemsize

    def decoding_kernel(self) -> Kernel | None:
        if not self.compressor:
            return None
        functions = addresses(f"{self.compressor} decoding"), addresses("bitshuffle decoding")
        name = f"unbitshuffle_{self.compressor}"
        return name, *functions, self.itemsize


def _read_header(data: Array, out: Array) -> tuple[int, int]:
    if len(data) < _HEADER.size:
        raise ValueError("it is cut short")
    size, block = _HEADER.unpack_from(data.data)
    check_size(size, out)
    if not block:
        raise ForeignChunkError("it does not state the size of its blocks")
    return size, block


def _next_block(data: Array, at: int) -> tuple[Array, int]:
    """The block whose length stands at `at`, and where it ends."""
    stop = at + 4 + int.from_bytes(data[at : at + 4].tobytes(), "big")
    if stop > len(data):
        raise ValueError("it is cut short")
    return data[at + 4 : stop], stop


def _decompress(compressor: str, block: Array, out: Array) -> None:
    decode = imagecodecs.lz4_decode if compressor == "lz4" else imagecodecs.zstd_decode
    if (size := len(decode(block, out=out))) != len(out):
        raise ValueError(f"a block holds {size} bytes where {len(out)} are expected")
