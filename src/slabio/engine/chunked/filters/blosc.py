"""Blosc 1: a container that shuffles and compresses a chunk block by block."""

from __future__ import annotations

import struct
from dataclasses import dataclass

import imagecodecs

from slabio.engine.chunked.filters.base import Filter, Kernel, as_bytes
from slabio.engine.native import kernels
from slabio.engine.native.symbols import addresses
from slabio.geometry.index import Array


@dataclass(frozen=True)
class Blosc(Filter):
    itemsize: int = 1
    level: int = 5
    compressor: str = "lz4"
    shuffle: int = 1
    blocksize: int = 0

    def _decode(self, data: Array, out: Array) -> Array:
        # Blosc trusts the size in its header, and would read past a chunk that is cut short.
        if len(data) < 16 or struct.unpack_from("<I", data.data, 12)[0] > len(data):
            raise ValueError("its blosc frame is cut short")
        return as_bytes(imagecodecs.blosc_decode(data, numthreads=1, out=out))

    def _encode(self, data: Array, out: Array) -> Array:
        # imagecodecs shuffles by the buffer's item size, whatever its typesize= says.
        items = data if len(data) % self.itemsize else data.view(f"V{self.itemsize}")
        return as_bytes(
            imagecodecs.blosc_encode(
                items,
                self.level,
                compressor=self.compressor,
                shuffle=self.shuffle,
                blocksize=self.blocksize,
                numthreads=1,
                out=out,
            )
        )

    def decoding_kernel(self) -> Kernel | None:
        return "unblosc", addresses("blosc decoding")

    def _encode_in_kernel(self, chunks: list[Array], buffers: Array) -> list[Array]:
        settings = self.itemsize, self.level, self.compressor, self.shuffle, self.blocksize
        return kernels.run_filter("blosc", chunks, buffers, addresses("blosc encoding"), *settings)
