"""Chunks whose codecs the engine lacks: zarr-python turns their bytes into values."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from zarr.abc.codec import Codec
from zarr.codecs import ShardingCodec

from slabio.engine.chunked.chunks import ChunkCodec, Describe, Stored
from slabio.engine.chunked.filters import Filter, bound
from slabio.engine.sink import Batch
from slabio.engine.storage.files import bytes_of
from slabio.file_formats.zarr import internals
from slabio.geometry.grid import inner_of
from slabio.geometry.index import Array, Box, Shape, put
from slabio.parallel.scratch import Scratch

_WIDEST_CELL = 32
"""An upper bound on the bytes that any codec makes of one number, index included."""
_MOST_TEXT = 2**31


@dataclass(frozen=True, eq=False)
class LibraryCodec(ChunkCodec):
    """A codec chain that zarr-python runs, except for the `filters` at its end.

    The engine runs those itself, to limit how far a chunk can decompress.
    """

    codecs: tuple[Codec, ...] = ()
    spec: internals.ArraySpec = None  # type: ignore[assignment]
    order: Shape | None = None
    """The order of axes that the transposes at the head of `codecs` make, if it is another."""

    @cached_property
    def _pipeline(self) -> internals.BatchedCodecPipeline:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Combining a `sharding_indexed`")
            return internals.BatchedCodecPipeline.from_codecs(self.codecs)

    def _inflate(self, step: Filter, data: Array) -> Array:
        size = bound(math.prod(self.shape) * max(self.dtype.itemsize, _WIDEST_CELL))
        while True:
            try:
                return step.decode([data], np.empty((1, size), np.uint8))[0]
            except (ValueError, RuntimeError):
                # Text declares no size, so its buffer grows up to a fixed limit.
                if not self.dtype.hasobject or size >= _MOST_TEXT:
                    raise
                size = min(size * 8, _MOST_TEXT)

    def _decode(self, chunks: Sequence[Stored], scratch: Scratch, out: Array | None) -> list[Array]:
        return [self._values(data) for data, _ in chunks]

    def _values(self, data: Array) -> Array:
        for step in reversed(self.filters):
            data = self._inflate(step, data)
        if self._counts_cells:
            count = int.from_bytes(data[:4].tobytes(), "little")
            if count != math.prod(self.shape):
                raise ValueError(f"it holds {count} cells where {self.shape} are expected")
        buffer = self.spec.prototype.buffer.from_bytes(data.tobytes())
        sync, pipeline = internals.sync, self._pipeline
        try:
            (chunk,) = sync(pipeline.decode([(buffer, self.spec)]))
        except Exception as error:  # A codec may raise anything for bytes that are not its own.
            raise ValueError(f"{type(error).__name__}: {error}") from error
        assert chunk is not None
        return np.asarray(chunk.as_numpy_array(), self.dtype).reshape(self.shape)

    @cached_property
    def _counts_cells(self) -> bool:
        """Whether a chunk starts with its number of cells, by which the vlen codecs allocate."""
        last: Any = self.codecs[-1]
        last = (getattr(last, "filters", None) or [last])[-1]
        return type(last).__name__.startswith("VLen")

    def _is_stored_form(self, array: Array) -> bool:
        return False

    def assemble(
        self,
        batch: Batch,
        scratch: Scratch,
        old: Sequence[Stored | None] | None = None,
        describe: Describe = str,
    ) -> list[Array]:
        around = self.decode(old or [None] * len(batch), scratch, describe)
        chunks = [np.array(values, order="C") for values in around]
        for chunk, (unit, block) in zip(chunks, batch, strict=True):
            put(chunk, inner_of(unit), block)
        return [chunk.reshape(-1) if self.dtype.hasobject else bytes_of(chunk) for chunk in chunks]

    def encode(self, chunks: list[Array], scratch: Scratch) -> list[Array]:
        """Encode the chunks. A shard of nothing but the fill value gives no bytes."""
        found = list(map(self._serialised, chunks))
        # The scratch is fresh, because chunks of text differ too much in size to share buffers.
        encode = super().encode
        return [encode([data], Scratch())[0] if len(data) else data for data in found]

    def _serialised(self, data: Array) -> Array:
        if self.dtype.hasobject:
            kind = type(self.fill[()])
            for cell in data:
                if not isinstance(cell, kind):
                    raise TypeError(f"its cells must be {kind.__name__}, not {type(cell).__name__}")
            chunk = data
        else:
            chunk = data.view(self.dtype)
        try:
            chunk = chunk.astype(self.spec.dtype.to_native_dtype())  # Some codecs round in place.
            values = self.spec.prototype.nd_buffer.from_numpy_array(self._laid_out(chunk))
            (buffer,) = internals.sync(self._pipeline.encode([(values, self.spec)]))
        except UnicodeEncodeError as error:
            raise ValueError(
                f"Zarr's text is UTF-8, which cannot hold {error.object!r:.80}"
            ) from None
        return np.empty(0, np.uint8) if buffer is None else buffer.as_numpy_array().view(np.uint8)

    def _laid_out(self, cells: Array) -> Array:
        """Shape a chunk so that it is in C order after the transposes at the head of the chain.

        The codecs of text take the cells as they lie in memory, which would undo a transpose.
        """
        chunk = cells.reshape(self.shape)
        if self.order is None:
            return chunk
        return chunk.transpose(self.order).copy().transpose(np.argsort(self.order))

    def check_exact(self, data: Array, encoded: Array, inside: Box) -> None:
        """Raise `ValueError` unless the cells at `inside` are decoded as they were given.

        Codecs such as ``fixedscaleoffset``, ``quantize`` and ``delta`` round or wrap silently,
        and a transpose inside a shard can misplace text.
        """
        is_sharded = any(isinstance(codec, ShardingCodec) for codec in self.codecs)
        if self.dtype.kind not in "biufcMm" and not (self.dtype.hasobject and is_sharded):
            return
        key: Any = (*inside, ...)
        given = data.view(self.dtype).reshape(self.shape)[key]
        stored = self._values(encoded)[key]
        changed = (given != stored) & ((given == given) | (stored == stored))
        if changed.any():
            raise ValueError(
                f"the array's codecs cannot store {given[changed][0]} exactly, and would turn it "
                f"into {stored[changed][0]}; round the values as the codecs do, or save a new array"
            )
