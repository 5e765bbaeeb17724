"""The byte shuffle: the first byte of every value, then the second, and so on."""

from __future__ import annotations

from dataclasses import dataclass

from slabio.engine.chunked.filters.base import Filter, Kernel
from slabio.engine.native import kernels
from slabio.geometry.index import Array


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

    def decoding_kernel(self) -> Kernel | None:
        return "shuffle", self.itemsize, False

    def _encode_in_kernel(self, chunks: list[Array], buffers: Array) -> list[Array]:
        return kernels.run_filter("shuffle", chunks, buffers, self.itemsize, True)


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
