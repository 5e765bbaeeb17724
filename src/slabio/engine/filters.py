"""The byte-to-byte codecs of HDF5 and Zarr. All release the interpreter lock."""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from dataclasses import dataclass

import imagecodecs
import numpy as np

from slabio.engine import kernels
from slabio.geometry.index import Array


def _array(data: bytes | bytearray | memoryview | Array) -> Array:
    return data if isinstance(data, np.ndarray) else np.frombuffer(data, np.uint8)


class Filter(ABC):
    """Bytes are 1-D uint8 arrays. `out` is room for the result, which may or may not lie in it."""

    @abstractmethod
    def decode(self, data: Array, out: Array) -> Array:
        """Raises `ValueError` or `RuntimeError` for damaged data, or if `out` is too small."""

    @abstractmethod
    def encode(self, data: Array, out: Array) -> Array:
        """`out` has at least ``bound(len(data))`` bytes."""


def bound(size: int) -> int:
    """More than any filter makes of `size` bytes."""
    return size + size // 64 + 1024


@dataclass(frozen=True)
class Shuffle(Filter):
    itemsize: int

    def decode(self, data: Array, out: Array) -> Array:
        if len(data) > len(out):
            raise ValueError(f"it has {len(data)} bytes, more than its declared size")
        kernels.unshuffle(out[: len(data)], data, self.itemsize)
        return out[: len(data)]

    def encode(self, data: Array, out: Array) -> Array:
        kernels.shuffle(out[: len(data)], data, self.itemsize)
        return out[: len(data)]


@dataclass(frozen=True)
class Zlib(Filter):
    """Deflate in a zlib wrapper, which is what HDF5 calls gzip."""

    level: int = 4

    def decode(self, data: Array, out: Array) -> Array:
        return _array(imagecodecs.deflate_decode(data, out=out))

    def encode(self, data: Array, out: Array) -> Array:
        return _array(imagecodecs.deflate_encode(data, self.level, out=out))


@dataclass(frozen=True)
class Gzip(Filter):
    level: int = 4

    def decode(self, data: Array, out: Array) -> Array:
        return _array(imagecodecs.gzip_decode(data, out=out))

    def encode(self, data: Array, out: Array) -> Array:
        return _array(imagecodecs.gzip_encode(data, self.level, out=out))


@dataclass(frozen=True)
class Zstd(Filter):
    level: int = 3

    def decode(self, data: Array, out: Array) -> Array:
        return _array(imagecodecs.zstd_decode(data, out=out))

    def encode(self, data: Array, out: Array) -> Array:
        return _array(imagecodecs.zstd_encode(data, self.level, out=out))


@dataclass(frozen=True)
class Blosc(Filter):
    itemsize: int = 1
    level: int = 5
    compressor: str = "lz4"
    shuffle: int = 1
    blocksize: int = 0

    def decode(self, data: Array, out: Array) -> Array:
        # Blosc trusts the size in its header, and would read past a chunk that is cut short.
        if len(data) < 16 or struct.unpack_from("<I", data.data, 12)[0] > len(data):
            raise ValueError("its blosc frame is cut short")
        return _array(imagecodecs.blosc_decode(data, numthreads=1, out=out))

    def encode(self, data: Array, out: Array) -> Array:
        return _array(
            imagecodecs.blosc_encode(
                data,
                self.level,
                compressor=self.compressor,
                shuffle=self.shuffle,
                typesize=self.itemsize,
                blocksize=self.blocksize,
                numthreads=1,
                out=out,
            )
        )


class Checksum(Filter):
    """Four little-endian bytes after the data."""

    @abstractmethod
    def checksum(self, data: Array) -> int: ...

    def accepts(self, stored: int, computed: int) -> bool:
        return stored == computed

    def decode(self, data: Array, out: Array) -> Array:
        stored = int.from_bytes(data[-4:].tobytes(), "little")
        if len(data) < 4 or not self.accepts(stored, self.checksum(data[:-4])):
            raise ValueError(f"its {type(self).__name__.lower()} checksum is wrong")
        return data[:-4]

    def encode(self, data: Array, out: Array) -> Array:
        out[: len(data)] = data
        struct.pack_into("<I", out.data, len(data), self.checksum(data))
        return out[: len(data) + 4]


@dataclass(frozen=True)
class Fletcher32(Checksum):
    def checksum(self, data: Array) -> int:
        return int(imagecodecs.h5checksum_fletcher32(data))

    def accepts(self, stored: int, computed: int) -> bool:
        # Before 1.6.3, HDF5 on little-endian machines swapped the bytes of each half.
        swapped = (computed & 0x00FF00FF) << 8 | (computed & 0xFF00FF00) >> 8
        return stored in (computed, swapped)
