"""`Filter`: a codec from bytes to bytes, which takes chunks in batches."""

from __future__ import annotations

import io
import zlib
from abc import ABC, abstractmethod
from typing import Any, TypeAlias

import numpy as np

from slabio.engine.native import kernels
from slabio.geometry.index import Array

Kernel: TypeAlias = tuple[Any, ...]
"""The name of a filter of _kernels.c, followed by its settings."""


class Filter(ABC):
    """A codec for chunks, which are 1-D uint8 arrays. Each has a row of `buffers` for its result.

    A filter with a C kernel passes the whole batch to it in one call. If there is no kernel, or it
    declines, the chunks go through the codec's Python functions, which report errors.
    """

    def decode(self, chunks: list[Array], buffers: Array) -> list[Array]:
        """Decode chunks. Damaged data or a short buffer raises `ValueError` or `RuntimeError`."""
        return self._decode_in_kernel(chunks, buffers) or list(map(self._decode, chunks, buffers))

    def encode(self, chunks: list[Array], buffers: Array) -> list[Array]:
        """Encode chunks. Each buffer must have at least ``bound(len(chunk))`` bytes."""
        return self._encode_in_kernel(chunks, buffers) or list(map(self._encode, chunks, buffers))

    def tuned(self, dtype: np.dtype[Any], previous: Filter | None) -> Filter:
        """Return this filter with the best settings for values of `dtype` after `previous`."""
        return self

    def decoding_kernel(self) -> Kernel | None:
        """The filter of _kernels.c that decodes this one, if there is any."""
        return None

    @abstractmethod
    def _decode(self, data: Array, out: Array) -> Array: ...

    @abstractmethod
    def _encode(self, data: Array, out: Array) -> Array: ...

    def _decode_in_kernel(self, chunks: list[Array], buffers: Array) -> list[Array]:
        kernel = self.decoding_kernel()
        return kernels.run_filter(kernel[0], chunks, buffers, *kernel[1:]) if kernel else []

    def _encode_in_kernel(self, chunks: list[Array], buffers: Array) -> list[Array]:
        return []


def bound(size: int) -> int:
    """Return the most bytes that any filter makes of `size` bytes."""
    return size + size // 64 + 1024


def as_bytes(data: bytes | bytearray | memoryview | Array) -> Array:
    return data if isinstance(data, np.ndarray) else np.frombuffer(data, np.uint8)


def read_stream(stream: io.BufferedIOBase, out: Array) -> Array:
    """Read a decompressing stream to its end, which must come before `out` overflows."""
    try:
        size = stream.readinto(out.data)
        if stream.read(1):
            raise ValueError(f"it inflates past {len(out)} bytes")
    except (EOFError, OSError, zlib.error) as error:
        raise ValueError(str(error)) from error
    return out[:size]
