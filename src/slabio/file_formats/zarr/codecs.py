"""Translating Zarr's codecs to the engine's. An *object* is a stored chunk, or a shard of them."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from zarr.abc.codec import Codec
from zarr.codecs import ShardingCodec

from slabio.engine.chunked import filters
from slabio.engine.chunked.chunks import ChunkCodec, Describe, Stored
from slabio.engine.chunked.filters import Filter, bound
from slabio.engine.sink import Batch
from slabio.engine.storage.files import bytes_of
from slabio.engine.stored import ChunkForm
from slabio.file_formats.zarr import internals
from slabio.geometry.grid import inner_of
from slabio.geometry.index import Array, Box, Shape, put
from slabio.parallel.scratch import Scratch
from slabio.structs import dataclass

if TYPE_CHECKING:
    from slabio.file_formats.zarr.internals import ArraySpec

_LARGEST_CHUNK = 2**35
_MOST_CHUNKS_IN_A_SHARD = 2**24
_BLOSC_SHUFFLES = {"noshuffle": 0, "shuffle": 1, "bitshuffle": 2}


@dataclass(frozen=True, eq=False)
class Sharding:
    """A shard's structure: its chunks in any order, and an index of their offsets and sizes."""

    shape: Shape
    index: ChunkCodec
    index_first: bool

    @property
    def counts(self) -> Shape:
        """The number of chunks in a shard, along each axis."""
        return self.index.shape[:-1]

    @property
    def index_bytes(self) -> int:
        return self.index.nbytes + 4 * len(self.index.filters)


@dataclass(frozen=True, eq=False)
class StoredForm:
    """How an array's values are encoded into objects."""

    codec: ChunkCodec
    """The codec of one chunk, whether it lies in a shard or not."""
    sharding: Sharding | None
    omits_fill: bool
    """Whether a chunk of nothing but the fill value is left out."""

    @property
    def object_shape(self) -> Shape:
        return self.sharding.shape if self.sharding else self.codec.shape

    @cached_property
    def is_direct(self) -> bool:
        """Whether the engine does all the decoding."""
        return type(self.codec) is ChunkCodec

    @cached_property
    def limit(self) -> int:
        """An upper bound on the bytes of a stored chunk, however poor its encoder."""
        return 2 * self.codec.nbytes + 2**16 if self.is_direct else _LARGEST_CHUNK

    def of_objects(self) -> ChunkForm | None:
        """Return the form of a stored object, unless only zarr-python knows its codecs."""
        form, sharding = self.codec.form._replace(may_be_absent=self.omits_fill), self.sharding
        if sharding is not None:
            inner = form[:3], sharding.index.form[:2], sharding.index_first
            form = form._replace(shape=sharding.shape, encoding=inner)
        return form if self.is_direct else None

    def is_fill(self, data: Array) -> bool:
        """Tell whether an assembled chunk has the bits of the fill value in every cell."""
        if self.codec.dtype.hasobject:
            return bool((data == self.codec.fill[()]).all())
        fill = self.codec.fill.tobytes()
        size = len(fill)
        return data[:size].tobytes() == fill and bool((data[size:] == data[:-size]).all())


class PickleCodecError(ValueError):
    """An array's codecs would unpickle its chunks."""


def refuse_pickle(description: Any) -> None:
    """Raise `PickleCodecError` if the JSON of some codecs names one that unpickles chunks."""
    if isinstance(description, Mapping):
        description = list(description.values())
    if isinstance(description, list | tuple):
        for item in description:
            refuse_pickle(item)
    elif isinstance(description, str) and "pickle" in description.lower():
        raise PickleCodecError(
            "its chunks are pickled, and unpickling can run any code; if you trust the store, "
            "rewrite it with zarr-python and another codec"
        )


def form_of(codecs: Sequence[Codec], spec: ArraySpec) -> StoredForm:
    """Return the form for these codecs and objects like `spec`; `ValueError` if it is absurd."""
    # Version 2 leaves the values of missing chunks undefined if the fill value is null.
    omits_fill = spec.fill_value is not None
    first = codecs[0]
    if len(codecs) == 1 and isinstance(first, ShardingCodec) and spec.shape:
        sharding = _sharding(first, spec.shape)
        if sharding is not None:
            inner = type(spec)(
                first.chunk_shape, spec.dtype, spec.fill_value, spec.config, spec.prototype
            )
            return StoredForm(_chunk_codec(first.codecs, inner), sharding, omits_fill)
    return StoredForm(_chunk_codec(codecs, spec), None, omits_fill)


def _sharding(codec: Any, shape: Shape) -> Sharding | None:
    """Return the sharding of a codec, or None if the engine cannot read its index."""
    chunks = codec.chunk_shape
    if len(chunks) != len(shape) or any(c < 1 or n % c for n, c in zip(shape, chunks, strict=True)):
        raise ValueError(f"its chunks {chunks} do not divide its shards {shape}")
    counts = tuple(n // c for n, c in zip(shape, chunks, strict=True))
    if math.prod(counts) > _MOST_CHUNKS_IN_A_SHARD:
        raise ValueError(f"a shard has more than {_MOST_CHUNKS_IN_A_SHARD:,} chunks")
    index = _direct(codec.index_codecs, (*counts, 2), np.array(2**64 - 1, np.uint64))
    if index is None or not all(isinstance(step, filters.Crc32c) for step in index.filters):
        return None
    return Sharding(shape, index, _described(codec)[1].get("index_location") == "start")


def _chunk_codec(codecs: Sequence[Codec], spec: ArraySpec) -> ChunkCodec:
    dtype = spec.dtype.to_native_dtype()
    if not 0 < math.prod(spec.shape) * dtype.itemsize <= _LARGEST_CHUNK:
        raise ValueError(f"chunks of {dtype} with the shape {spec.shape} cannot be real")
    fill = np.empty((), object if dtype.hasobject else dtype)
    fill[()] = spec.dtype.default_scalar() if spec.fill_value is None else spec.fill_value
    rest: Sequence[Codec]
    first: Any = codecs[0]
    if hasattr(first, "compressor"):  # All the codecs of version 2 come as one.
        steps = [*(first.filters or ()), *([first.compressor] if first.compressor else [])]
        known = _known_tail(list(map(_described, steps)), dtype.itemsize)
        if len(known) == len(steps) and not dtype.hasobject:
            axes = tuple(reversed(range(len(spec.shape)))) if spec.order == "F" else None
            return ChunkCodec(spec.shape, dtype, known, fill, axes or None)
        rest, order = [internals.V2Codec(tuple(steps[: len(steps) - len(known)]), None)], None
    else:
        if (codec := _direct(codecs, spec.shape, fill)) is not None:
            return codec
        known = _known_tail(list(map(_described, codecs)), dtype.itemsize)
        rest = codecs[: len(codecs) - len(known)]
        order, _ = _transposed(rest, len(spec.shape))
    return LibraryCodec(spec.shape, fill.dtype, known, fill, None, tuple(rest), spec, order)


def _direct(codecs: Sequence[Codec], shape: Shape, fill: Array) -> ChunkCodec | None:
    """Return the engine's codec if it can run the whole chain of version 3, and else None."""
    axes, steps = _transposed(codecs, len(shape))
    known = _known_tail(steps[1:], fill.itemsize)
    if len(known) != len(steps) - 1 or steps[0][0] != "bytes" or fill.dtype.kind in "OV":
        return None
    dtype = fill.dtype.newbyteorder(">" if steps[0][1].get("endian") == "big" else "<")
    return ChunkCodec(shape, dtype, known, fill.astype(dtype), axes)


def _transposed(
    codecs: Sequence[Codec], ndim: int
) -> tuple[Shape | None, list[tuple[str, Mapping[str, Any]]]]:
    """Return the order of axes after a chain's leading transposes, and the steps that follow.

    The order is None if the axes stay as they are.
    """
    steps = [_described(codec) for codec in codecs]
    axes = in_order = tuple(range(ndim))
    while steps and steps[0][0] == "transpose":
        order = steps.pop(0)[1]["order"]
        if sorted(order) != list(in_order):
            raise ValueError(f"{order} is not an order of {ndim} axes")
        axes = tuple(axes[axis] for axis in order)
    return None if axes == in_order else axes, steps


def _described(codec: Any) -> tuple[str, Mapping[str, Any]]:
    """Return the name and settings of a codec of zarr-python's or numcodecs', or of its JSON."""
    if not isinstance(codec, Mapping):
        codec = codec.get_config() if hasattr(codec, "get_config") else codec.to_dict()
    rest = {key: value for key, value in codec.items() if key not in ("name", "id")}
    name = str(codec.get("id", codec.get("name"))).removeprefix("numcodecs.")
    return name, rest.get("configuration", rest) or {}


def _known_tail(
    steps: Sequence[tuple[str, Mapping[str, Any]]], itemsize: int
) -> tuple[Filter, ...]:
    """Return the engine's filters for the last steps of a chain, as far back as it has them."""
    refuse_pickle(steps)
    known: list[Filter] = []
    for name, config in reversed(steps):
        if (step := _filter(name, config, itemsize)) is None:
            break
        known.insert(0, step)
    return tuple(known)


def known_filters(codecs: Sequence[Any], itemsize: int) -> list[Filter]:
    """Return the engine's filters for those of zarr-python's or numcodecs' codecs that it has."""
    named = [c for c in codecs if isinstance(c, Codec | Mapping) or hasattr(c, "get_config")]
    return [step for codec in named if (step := _filter(*_described(codec), itemsize))]


def _filter(name: str, config: Mapping[str, Any], itemsize: int) -> Filter | None:
    match name:
        case "zstd":
            return filters.Zstd(int(config.get("level", 0)), bool(config.get("checksum")))
        case "gzip" | "zlib":
            level = int(config.get("level", 1))
            return (filters.Gzip if name == "gzip" else filters.Zlib)(6 if level < 0 else level)
        case "blosc":
            size = int(config.get("typesize") or itemsize)
            shuffle = config.get("shuffle", 1)
            shuffle = int(_BLOSC_SHUFFLES.get(shuffle, shuffle))
            return filters.Blosc(
                size,
                int(config.get("clevel", 5)),
                str(config.get("cname", "lz4")),
                shuffle if shuffle >= 0 else 2 if size == 1 else 1,  # Negative means automatic.
                int(config.get("blocksize", 0)),
            )
        case "crc32c" if config.get("location") in (None, "end"):
            return filters.Crc32c()
        case "fletcher32":
            return filters.Fletcher32()
        case "shuffle":
            return filters.Shuffle(max(int(config.get("elementsize", 4)), 1))
        case "lz4":
            return filters.Lz4()
        case "bz2":
            return filters.Bz2(int(config.get("level", 1)))
        case "lzma":
            return filters.Lzma(**config)
    return None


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
