"""Deflate, in the wrappers of zlib and gzip."""

from __future__ import annotations

import io
import struct
from dataclasses import dataclass, replace
from typing import Any

import imagecodecs
import numpy as np

from slabio.engine import kernels
from slabio.engine.filters.base import Filter, as_bytes, read_stream
from slabio.engine.symbols import addresses
from slabio.geometry.index import Array


@dataclass(frozen=True)
class _Deflate(Filter):
    level: int = 4

    def for_values(self, dtype: np.dtype[Any]) -> Filter:
        # Levels are zlib's. Floats have few long matches, and there libdeflate reaches the sizes
        # of zlib's levels 3 and 4 at its own level 2, with a shorter search.
        return replace(self, level=2) if dtype.kind in "fc" and self.level in (3, 4) else self


@dataclass(frozen=True)
class Zlib(_Deflate):
    """Deflate in a zlib wrapper, which is what HDF5 calls gzip."""

    def _decode(self, data: Array, out: Array) -> Array:
        return as_bytes(imagecodecs.deflate_decode(data, out=out))

    def _encode(self, data: Array, out: Array) -> Array:
        return as_bytes(imagecodecs.deflate_encode(data, self.level, out=out))

    def _decode_in_kernel(self, chunks: list[Array], buffers: Array) -> list[Array]:
        return kernels.run_filter("inflate", chunks, buffers, addresses("zlib decoding"))

    def _encode_in_kernel(self, chunks: list[Array], buffers: Array) -> list[Array]:
        return kernels.run_filter(
            "deflate", chunks, buffers, addresses("zlib encoding"), self.level
        )


@dataclass(frozen=True)
class Gzip(_Deflate):
    def _decode(self, data: Array, out: Array) -> Array:
        result = as_bytes(imagecodecs.gzip_decode(data, out=out))
        trailer = struct.pack("<II", imagecodecs.deflate_crc32(result), len(result) % 2**32)
        if data[-8:].tobytes() == trailer:
            return result
        # libdeflate stops after the first member, and a gzip stream may have several.
        import gzip

        return read_stream(gzip.GzipFile(fileobj=io.BytesIO(data.data)), out)

    def _encode(self, data: Array, out: Array) -> Array:
        return as_bytes(imagecodecs.gzip_encode(data, self.level, out=out))

    def _encode_in_kernel(self, chunks: list[Array], buffers: Array) -> list[Array]:
        return kernels.run_filter(
            "deflate", chunks, buffers, addresses("gzip encoding"), self.level
        )
