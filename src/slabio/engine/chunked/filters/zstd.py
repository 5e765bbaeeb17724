"""Zstandard."""

from __future__ import annotations

from dataclasses import dataclass

import imagecodecs
import numpy as np
import xxhash

from slabio.engine.chunked.filters.base import Filter, Kernel, as_bytes
from slabio.engine.native import kernels
from slabio.engine.native.symbols import addresses
from slabio.geometry.index import Array

_DESCRIPTOR, _HAS_CHECKSUM = 4, 0b100
"""The byte of a frame that holds its flags, and the flag for a checksum."""


@dataclass(frozen=True)
class Zstd(Filter):
    level: int = 3
    checksum: bool = False

    def encode(self, chunks: list[Array], buffers: Array) -> list[Array]:
        frames = super().encode(chunks, buffers)
        return list(map(_with_checksum, frames, chunks)) if self.checksum else frames

    def _decode(self, data: Array, out: Array) -> Array:
        return as_bytes(imagecodecs.zstd_decode(data, out=out))

    def _encode(self, data: Array, out: Array) -> Array:
        return as_bytes(imagecodecs.zstd_encode(data, self.level, out=out))

    def decoding_kernel(self) -> Kernel | None:
        return "unzstd", addresses("zstd decoding")

    def _encode_in_kernel(self, chunks: list[Array], buffers: Array) -> list[Array]:
        return kernels.run_filter("zstd", chunks, buffers, addresses("zstd encoding"), self.level)


def _with_checksum(frame: Array, content: Array) -> Array:
    """End a frame with the low 32 bits of its content's XXH64, which imagecodecs cannot do."""
    digest = xxhash.xxh64_intdigest(content.data).to_bytes(8, "little")
    frame = np.concatenate([frame, as_bytes(digest[:4])])
    frame[_DESCRIPTOR] |= _HAS_CHECKSUM
    return frame
