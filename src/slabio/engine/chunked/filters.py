"""The byte-to-byte codecs of HDF5 and Zarr. They take chunks in batches, and release the GIL."""

from __future__ import annotations

import io
import struct
import zlib
from abc import ABC, abstractmethod
from typing import Any, ClassVar, TypeAlias

import imagecodecs
import numpy as np

from slabio.engine.native import kernels
from slabio.engine.native.symbols import NO_ISAL, addresses
from slabio.geometry.index import Array
from slabio.structs import dataclass, replace

Routine: TypeAlias = tuple[Any, ...]
"""The name of a C routine of _kernels.c, and its settings. A None among them rules it out."""


class Filter(ABC):
    """A codec for chunks, which are 1-D uint8 arrays. Each has a row of `buffers` for its result.

    A filter with a C routine passes the whole batch to it in one call. If there is none, or it
    declines, the chunks go through the codec's Python functions, which report errors.
    """

    def decode(self, chunks: list[Array], buffers: Array) -> list[Array]:
        """Decode chunks. Damaged data or a short buffer raises `ValueError` or `RuntimeError`."""
        done = _in_c(self.decoding_kernel(), chunks, buffers)
        return done or list(map(self._decode, chunks, buffers))

    def encode(self, chunks: list[Array], buffers: Array) -> list[Array]:
        """Encode chunks. Each buffer must have at least ``bound(len(chunk))`` bytes."""
        done = _in_c(self.encoding_kernel(), chunks, buffers)
        return done or list(map(self._encode, chunks, buffers))

    def tuned(self, dtype: np.dtype[Any], previous: Filter | None) -> Filter:
        """Return this filter with the best settings for values of `dtype` after `previous`."""
        return self

    def decoding_kernel(self) -> Routine | None:
        return None

    def encoding_kernel(self) -> Routine | None:
        return None

    @abstractmethod
    def _decode(self, data: Array, out: Array) -> Array: ...

    @abstractmethod
    def _encode(self, data: Array, out: Array) -> Array: ...


def _in_c(routine: Routine | None, chunks: list[Array], buffers: Array) -> list[Array]:
    return kernels.run_filter(routine[0], chunks, buffers, *routine[1:]) if routine else []


def bound(size: int) -> int:
    """Return the most bytes that any filter makes of `size` bytes."""
    return size + size // 64 + 1024


def as_bytes(data: bytes | bytearray | memoryview | Array) -> Array:
    return data if isinstance(data, np.ndarray) else np.frombuffer(data, np.uint8)


def check_size(size: int, out: Array) -> None:
    if not 0 < size <= len(out):
        raise ValueError(f"it claims {size} bytes where at most {len(out)} are expected")


def read_stream(stream: io.BufferedIOBase, out: Array) -> Array:
    """Read a decompressing stream to its end, which must come before `out` overflows."""
    try:
        size = stream.readinto(out.data)
        if stream.read(1):
            raise ValueError(f"it inflates past {len(out)} bytes")
    except (EOFError, OSError, zlib.error) as error:
        raise ValueError(str(error)) from error
    return out[:size]


@dataclass(frozen=True)
class Shuffle(Filter):
    """The shuffle of values of `itemsize` bytes. Leftover bytes stay at the end."""

    itemsize: int

    def _decode(self, data: Array, out: Array) -> Array:
        if len(data) > len(out):
            raise ValueError(f"it has {len(data)} bytes, more than its declared size")
        return _transposed(data, out, self.itemsize, len(data) // self.itemsize)

    def _encode(self, data: Array, out: Array) -> Array:
        return _transposed(data, out, len(data) // self.itemsize, self.itemsize)

    def decoding_kernel(self) -> Routine | None:
        return "shuffle", self.itemsize, False

    def encoding_kernel(self) -> Routine | None:
        return "shuffle", self.itemsize, True


def _transposed(data: Array, out: Array, rows: int, columns: int) -> Array:
    size = rows * columns
    source, target = data[:size].reshape(rows, columns), out[:size].reshape(columns, rows).T
    # NumPy copies fastest along the longer axis.
    for source_line, target_line in zip(
        *((source, target) if rows < columns else (source.T, target.T)), strict=True
    ):
        target_line[:] = source_line
    out[size : len(data)] = data[size:]
    return out[: len(data)]


_TOLERANCES = {1: 0.16, 2: 0.1, 3: 0.05, 4: 0.027}
"""By level, the fraction by which a chunk may grow if the faster ISA-L replaces libdeflate.

The growth is estimated from a sample; see ``planes.h``.
"""


@dataclass(frozen=True)
class _Deflate(Filter):
    """Deflate, for which the C routine picks an encoder for each byte plane; see ``planes.h``."""

    wrapper: ClassVar[str]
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

    def decoding_kernel(self) -> Routine | None:
        return "inflate", addresses(f"{self.wrapper} decoding")

    def encoding_kernel(self) -> Routine | None:
        functions = addresses(f"{self.wrapper} encoding"), addresses("deflating floats") or NO_ISAL
        settings = self.wrapper == "gzip", self.level, self.planes, self.tolerance
        return "deflate", *functions, *settings


@dataclass(frozen=True)
class Zlib(_Deflate):
    """Deflate in a zlib wrapper, which is what HDF5 calls gzip."""

    wrapper = "zlib"

    def _decode(self, data: Array, out: Array) -> Array:
        return as_bytes(imagecodecs.deflate_decode(data, out=out))

    def _encode(self, data: Array, out: Array) -> Array:
        return as_bytes(imagecodecs.deflate_encode(data, self.level, out=out))


@dataclass(frozen=True)
class Gzip(_Deflate):
    wrapper = "gzip"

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

    def decoding_kernel(self) -> Routine | None:
        return "unzstd", addresses("zstd decoding")

    def encoding_kernel(self) -> Routine | None:
        return "zstd", addresses("zstd encoding"), self.level


def _with_checksum(frame: Array, content: Array) -> Array:
    """End a frame with the low 32 bits of its content's XXH64, which imagecodecs cannot do."""
    import xxhash

    digest = xxhash.xxh64_intdigest(content.data).to_bytes(8, "little")
    frame = np.concatenate([frame, as_bytes(digest[:4])])
    frame[_DESCRIPTOR] |= _HAS_CHECKSUM
    return frame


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

    def decoding_kernel(self) -> Routine | None:
        return "unblosc", addresses("blosc decoding")

    def encoding_kernel(self) -> Routine | None:
        settings = self.itemsize, self.level, self.compressor, self.shuffle, self.blocksize
        return "blosc", addresses("blosc encoding"), *settings


@dataclass(frozen=True)
class Lz4(Filter):
    """One block behind its decoded size, as numcodecs stores it."""

    def _decode(self, data: Array, out: Array) -> Array:
        check_size(size := int.from_bytes(data[:4].tobytes(), "little"), out)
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
        return as_bytes(imagecodecs.bz2_encode(data, self.level))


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


class Checksum(Filter):
    """A filter that appends a checksum of four little-endian bytes."""

    @abstractmethod
    def checksum(self, data: Array) -> int: ...

    def accepts(self, stored: int, computed: int) -> bool:
        return stored == computed

    def _decode(self, data: Array, out: Array) -> Array:
        stored = int.from_bytes(data[-4:].tobytes(), "little")
        if len(data) < 4 or not self.accepts(stored, self.checksum(data[:-4])):
            raise ValueError(f"its {type(self).__name__.lower()} checksum is wrong")
        return data[:-4]

    def _encode(self, data: Array, out: Array) -> Array:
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
