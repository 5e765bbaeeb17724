"""The byte-to-byte codecs of HDF5 and Zarr. All release the interpreter lock."""

from __future__ import annotations

import io
import struct
import zlib
from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import imagecodecs
import numpy as np
import zstandard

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
        result = _array(imagecodecs.gzip_decode(data, out=out))
        trailer = struct.pack("<II", imagecodecs.deflate_crc32(result), len(result) % 2**32)
        if data[-8:].tobytes() == trailer:
            return result
        # libdeflate stops after the first member, and a gzip stream may have several.
        import gzip

        return _drained(gzip.GzipFile(fileobj=io.BytesIO(data.data)), out)

    def encode(self, data: Array, out: Array) -> Array:
        return _array(imagecodecs.gzip_encode(data, self.level, out=out))


def _drained(stream: io.BufferedIOBase, out: Array) -> Array:
    try:
        size = stream.readinto(out.data)
        if stream.read(1):
            raise ValueError(f"it inflates past {len(out)} bytes")
    except (EOFError, OSError, zlib.error) as error:
        raise ValueError(str(error)) from error
    return out[:size]


_HAS_CHECKSUM = 4
"""In the fifth byte of a zstd frame."""
_POOLED_BYTES = 4 * 2**20
# Setting up a context costs as much as a small chunk, so idle ones wait here.
_decompressors: list[zstandard.ZstdDecompressor] = []
_compressors: defaultdict[Zstd, list[zstandard.ZstdCompressor]] = defaultdict(list)


@dataclass(frozen=True)
class Zstd(Filter):
    level: int = 3
    checksum: bool = False

    def decode(self, data: Array, out: Array) -> Array:
        frame = data.data
        if len(frame) > 4 and not frame[4] & _HAS_CHECKSUM:
            try:
                context = _decompressors.pop()
            except IndexError:
                context = zstandard.ZstdDecompressor()
            try:
                size = zstandard.frame_content_size(frame)
                if 0 < size <= len(out):
                    stream, room = context.stream_reader(frame, len(data)), out[:size]
                    if stream.readinto(room.data) == size and not stream.read(1):
                        return room
            except zstandard.ZstdError:
                pass
            finally:
                _decompressors.append(context)
        # A stream cannot tell that its end is missing, so all that is in doubt is decoded here.
        return _array(imagecodecs.zstd_decode(data, out=out))

    def encode(self, data: Array, out: Array) -> Array:
        idle = _compressors[self]
        try:
            context = idle.pop()
        except IndexError:
            context = zstandard.ZstdCompressor(self.level, write_checksum=self.checksum)
        encoded = context.compress(data.data)
        if context.memory_size() <= _POOLED_BYTES:
            idle.append(context)
        return _array(encoded)


@dataclass(frozen=True)
class Lz4(Filter):
    """One block behind its decoded size, as numcodecs stores it."""

    def decode(self, data: Array, out: Array) -> Array:
        size = int.from_bytes(data[:4].tobytes(), "little")
        if not 0 < size <= len(out):
            raise ValueError(f"it claims {size} bytes where at most {len(out)} are expected")
        return _array(imagecodecs.lz4_decode(data[4:], header=False, out=out[:size]))

    def encode(self, data: Array, out: Array) -> Array:
        return _array(imagecodecs.lz4_encode(data, header=True, out=out))


@dataclass(frozen=True)
class Bz2(Filter):
    level: int = 1

    def decode(self, data: Array, out: Array) -> Array:
        import bz2

        return _drained(bz2.BZ2File(io.BytesIO(data.data)), out)

    def encode(self, data: Array, out: Array) -> Array:
        import bz2

        return _array(bz2.compress(data.data, self.level))


@dataclass(frozen=True)
class Lzma(Filter):
    """The fields are the arguments of `lzma.compress`."""

    format: int = 1
    check: int = -1
    preset: int | None = None
    filters: Any = None

    def decode(self, data: Array, out: Array) -> Array:
        import lzma

        chain = self.filters if self.format == lzma.FORMAT_RAW else None
        try:
            with lzma.LZMAFile(io.BytesIO(data.data), format=self.format, filters=chain) as stream:
                return _drained(stream, out)
        except lzma.LZMAError as error:
            raise ValueError(str(error)) from error

    def encode(self, data: Array, out: Array) -> Array:
        import lzma

        return _array(lzma.compress(data.data, self.format, self.check, self.preset, self.filters))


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
        # imagecodecs shuffles by the buffer's item size, whatever its typesize= says.
        items = data if len(data) % self.itemsize else data.view(f"V{self.itemsize}")
        return _array(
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


@dataclass(frozen=True)
class Crc32c(Checksum):
    def checksum(self, data: Array) -> int:
        import google_crc32c

        return int(google_crc32c.value(data))
