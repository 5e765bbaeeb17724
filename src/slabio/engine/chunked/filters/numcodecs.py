"""LZ4, bzip2 and LZMA, framed as numcodecs frames them for Zarr."""

from __future__ import annotations

import io
from dataclasses import dataclass
from typing import Any

import imagecodecs

from slabio.engine.chunked.filters.base import Filter, as_bytes, read_stream
from slabio.geometry.index import Array


@dataclass(frozen=True)
class Lz4(Filter):
    """One block behind its decoded size, as numcodecs stores it."""

    def _decode(self, data: Array, out: Array) -> Array:
        size = int.from_bytes(data[:4].tobytes(), "little")
        if not 0 < size <= len(out):
            raise ValueError(f"it claims {size} bytes where at most {len(out)} are expected")
        return as_bytes(imagecodecs.lz4_decode(data[4:], header=False, out=out[:size]))

    def _encode(self, data: Array, out: Array) -> Array:
        return as_bytes(imagecodecs.lz4_encode(data, header=True, out=out))


@dataclass(frozen=True)
class Bz2(Filter):
    level: int = 1

    def _decode(self, data: Array, out: Array) -> Array:
        import bz2

        return read_stream(bz2.BZ2File(io.BytesIO(data.data)), out)

    def _encode(self, data: Array, out: Array) -> Array:
        import bz2

        return as_bytes(bz2.compress(data.data, self.level))


@dataclass(frozen=True)
class Lzma(Filter):
    """The fields are the arguments of `lzma.compress`."""

    format: int = 1
    check: int = -1
    preset: int | None = None
    filters: Any = None

    def _decode(self, data: Array, out: Array) -> Array:
        import lzma

        chain = self.filters if self.format == lzma.FORMAT_RAW else None
        try:
            with lzma.LZMAFile(io.BytesIO(data.data), format=self.format, filters=chain) as stream:
                return read_stream(stream, out)
        except lzma.LZMAError as error:
            raise ValueError(str(error)) from error

    def _encode(self, data: Array, out: Array) -> Array:
        import lzma

        return as_bytes(
            lzma.compress(data.data, self.format, self.check, self.preset, self.filters)
        )
