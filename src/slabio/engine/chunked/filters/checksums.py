"""Filters that append a checksum to a chunk, and verify it."""

from __future__ import annotations

import struct
from abc import abstractmethod
from dataclasses import dataclass

import imagecodecs

from slabio.engine.chunked.filters.base import Filter
from slabio.geometry.index import Array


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
