"""The byte-to-byte codecs of HDF5 and Zarr. All release the interpreter lock."""

from __future__ import annotations

import array
import io
import struct
import zlib
from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import imagecodecs
import numpy as np
import zstandard

from slabio.engine import kernels
from slabio.geometry.index import Array

Kernel: TypeAlias = tuple[Any, ...]
"""The name of a compiled filter, and its settings."""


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

    def decode_all(self, chunks: list[Array], rooms: Array) -> list[Array]:
        """`decode` for small chunks, each with a row of `rooms`."""
        done = self._decoder and kernels.filter_all(chunks, rooms, *self._decoder)
        return done or list(map(self.decode, chunks, rooms))

    def encode_all(self, chunks: list[Array], rooms: Array) -> list[Array]:
        done = self._encoder and kernels.filter_all(chunks, rooms, *self._encoder)
        return done or list(map(self.encode, chunks, rooms))

    @property
    def _decoder(self) -> Kernel | None:
        return None

    @property
    def _encoder(self) -> Kernel | None:
        return None

    def for_values(self, dtype: np.dtype[Any]) -> Filter:
        """The filter that encodes values of this type best, in the same format."""
        return self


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

    @property
    def _decoder(self) -> Kernel:
        return "shuffle", self.itemsize, False

    @property
    def _encoder(self) -> Kernel:
        return "shuffle", self.itemsize, True


def _libdeflate(*names: str) -> list[int | None]:
    return [kernels.address_of(f"libdeflate_{name}", "imagecodecs._deflate") for name in names]


@dataclass(frozen=True)
class _Deflate(Filter):
    level: int = 4

    def for_values(self, dtype: np.dtype[Any]) -> Filter:
        # Levels are zlib's. Floats have few long matches, and there libdeflate reaches the sizes
        # of zlib's levels 3 and 4 at its own level 2, with a shorter search.
        return replace(self, level=2) if dtype.kind in "fc" and self.level in (3, 4) else self

    def _deflater(self, function: str) -> Kernel:
        return "deflate", *_libdeflate("alloc_compressor", function, "free_compressor"), self.level


@dataclass(frozen=True)
class Zlib(_Deflate):
    """Deflate in a zlib wrapper, which is what HDF5 calls gzip."""

    def decode(self, data: Array, out: Array) -> Array:
        return _array(imagecodecs.deflate_decode(data, out=out))

    def encode(self, data: Array, out: Array) -> Array:
        return _array(imagecodecs.deflate_encode(data, self.level, out=out))

    @property
    def _decoder(self) -> Kernel:
        return "inflate", *_libdeflate("alloc_decompressor", "zlib_decompress", "free_decompressor")

    @property
    def _encoder(self) -> Kernel:
        return self._deflater("zlib_compress")


@dataclass(frozen=True)
class Gzip(_Deflate):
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

    @property
    def _encoder(self) -> Kernel:
        return self._deflater("gzip_compress")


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
_ONE_BYTE_REPEATED = 1
_TAKES_MANY = {"multi_compress_to_buffer", "multi_decompress_to_buffer"} <= set(
    zstandard.backend_features
)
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
            context = _decompressor()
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

    def decode_all(self, chunks: list[Array], rooms: Array) -> list[Array]:
        frames = [data.data for data in chunks]
        sizes = array.array("Q", [_size_of_lone_frame(frame, rooms.shape[1]) for frame in frames])
        if not (_TAKES_MANY and sizes and all(sizes)):
            return super().decode_all(chunks, rooms)
        context: Any = _decompressor()
        try:
            decoded = context.multi_decompress_to_buffer(frames, sizes)
        except zstandard.ZstdError as error:
            raise ValueError(str(error)) from error
        _decompressors.append(context)
        return [_array(decoded[number]) for number in range(len(frames))]

    def encode(self, data: Array, out: Array) -> Array:
        context = self._compressor()
        encoded = context.compress(data.data)
        self._keep(context)
        return _array(encoded)

    def encode_all(self, chunks: list[Array], rooms: Array) -> list[Array]:
        if not (_TAKES_MANY and chunks):
            return super().encode_all(chunks, rooms)
        context: Any = self._compressor()
        encoded = context.multi_compress_to_buffer([data.data for data in chunks])
        self._keep(context)
        return [_array(encoded[number]) for number in range(len(chunks))]

    def _compressor(self) -> zstandard.ZstdCompressor:
        try:
            return _compressors[self].pop()
        except IndexError:
            return zstandard.ZstdCompressor(self.level, write_checksum=self.checksum)

    def _keep(self, context: zstandard.ZstdCompressor) -> None:
        if context.memory_size() <= _POOLED_BYTES:
            _compressors[self].append(context)


def _decompressor() -> zstandard.ZstdDecompressor:
    try:
        return _decompressors.pop()
    except IndexError:
        return zstandard.ZstdDecompressor()


def _size_of_lone_frame(frame: memoryview, limit: int) -> int:
    """The decoded size if these bytes are exactly one frame that declares it, else 0."""
    try:
        size, at = zstandard.frame_content_size(frame), zstandard.frame_header_size(frame)
    except zstandard.ZstdError:
        return 0
    while 0 < size <= limit and at + 3 <= len(frame):
        # A block's header: a bit for the last one, two for its kind, and its length.
        header = int.from_bytes(frame[at : at + 3], "little")
        at += 3 + (1 if header >> 1 & 3 == _ONE_BYTE_REPEATED else header >> 3)
        if header & 1:
            return size if at + (4 if frame[4] & _HAS_CHECKSUM else 0) == len(frame) else 0
    return 0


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

    @property
    def _decoder(self) -> Kernel:
        return "unblosc", kernels.address_of("blosc_decompress_ctx", "imagecodecs._blosc")

    @property
    def _encoder(self) -> Kernel:
        function = kernels.address_of("blosc_compress_ctx", "imagecodecs._blosc")
        return (
            "blosc",
            function,
            self.itemsize,
            self.level,
            self.compressor,
            self.shuffle,
            self.blocksize,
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
