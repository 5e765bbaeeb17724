"""Deflate, in the wrappers of zlib and gzip."""

from __future__ import annotations

import io
import struct
from dataclasses import dataclass, replace
from typing import Any

import imagecodecs
import numpy as np

from slabio.engine.chunked.filters.base import Filter, Kernel, as_bytes, read_stream
from slabio.engine.chunked.filters.shuffle import Shuffle
from slabio.engine.native import kernels
from slabio.engine.native.symbols import addresses
from slabio.geometry.index import Array

_TOLERANCES = {1: 0.18, 2: 0.1, 3: 0.05, 4: 0.027}
"""By level, the fraction by which a chunk may grow if the faster ISA-L replaces libdeflate.

The growth is estimated from a sample, and the estimate errs high.
"""
_NO_ISAL = (0, 0)


@dataclass(frozen=True)
class _Deflate(Filter):
    """Deflate, for which the kernel chooses an encoder for each byte plane; see ``planes.h``."""

    level: int = 4
    planes: int = 1
    tolerance: float = 0.0

    def tuned(self, dtype: np.dtype[Any], previous: Filter | None) -> Filter:
        planes = previous.itemsize if isinstance(previous, Shuffle) else 1
        if self.level not in _TOLERANCES:
            return replace(self, planes=planes)
        # libdeflate's levels 1 to 3 are hardly faster on planes than its level 4, and can be twice
        # as large. So the quick levels differ only in how much they leave to ISA-L.
        if planes == dtype.itemsize or planes > 1:
            return replace(self, level=4, planes=planes, tolerance=_TOLERANCES[self.level])
        # Values that are not shuffled have short matches, on which ISA-L loses up to a tenth. For
        # floats, libdeflate reaches the size of zlib's level 4 at its own level 2.
        tolerance = _TOLERANCES[self.level] if self.level < 3 else 0.0
        return replace(self, level=2 if dtype.kind in "fc" else 4, tolerance=tolerance)

    def _deflate(self, chunks: list[Array], buffers: Array, wrapper: str) -> list[Array]:
        functions = addresses(f"{wrapper} encoding"), addresses("deflating floats") or _NO_ISAL
        settings = wrapper == "gzip", self.level, self.planes, self.tolerance
        return kernels.run_filter("deflate", chunks, buffers, *functions, *settings)


@dataclass(frozen=True)
class Zlib(_Deflate):
    """Deflate in a zlib wrapper, which is what HDF5 calls gzip."""

    def _decode(self, data: Array, out: Array) -> Array:
        return as_bytes(imagecodecs.deflate_decode(data, out=out))

    def _encode(self, data: Array, out: Array) -> Array:
        return as_bytes(imagecodecs.deflate_encode(data, self.level, out=out))

    def decoding_kernel(self) -> Kernel | None:
        return "inflate", addresses("zlib decoding")

    def _encode_in_kernel(self, chunks: list[Array], buffers: Array) -> list[Array]:
        return self._deflate(chunks, buffers, "zlib")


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

    def decoding_kernel(self) -> Kernel | None:
        return "gunzip", addresses("gzip decoding")

    def _encode_in_kernel(self, chunks: list[Array], buffers: Array) -> list[Array]:
        return self._deflate(chunks, buffers, "gzip")
