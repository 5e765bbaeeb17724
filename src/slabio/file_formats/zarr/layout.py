"""Translating Zarr's codecs to the engine's. An *object* is a stored chunk, or a shard of them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from slabio.engine.chunked import filters
from slabio.engine.chunked.chunks import ChunkCodec
from slabio.engine.chunked.filters import Filter
from slabio.file_formats.zarr import internals
from slabio.geometry.index import Array, Shape

if TYPE_CHECKING:
    from zarr.abc.codec import Codec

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
class Layout:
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

    @cached_property
    def _fill_bytes(self) -> bytes:
        return self.codec.fill.tobytes()

    def is_fill(self, data: Array) -> bool:
        """Tell whether an assembled chunk has the bits of the fill value in every cell."""
        if self.codec.dtype.hasobject:
            return bool((data == self.codec.fill[()]).all())
        fill = self._fill_bytes
        size = len(fill)
        return data[:size].tobytes() == fill and bool((data[size:] == data[:-size]).all())


class PickledError(ValueError):
    """An array's codecs would unpickle its chunks."""


def refuse_pickle(description: Any) -> None:
    """Raise `PickledError` if the JSON of some codecs names one that unpickles chunks."""
    if isinstance(description, Mapping):
        description = list(description.values())
    if isinstance(description, list | tuple):
        for item in description:
            refuse_pickle(item)
    elif isinstance(description, str) and "pickle" in description.lower():
        raise PickledError(
            "its chunks are pickled, and unpickling can run any code; if you trust the store, "
            "rewrite it with zarr-python and another codec"
        )


def layout_of(codecs: Sequence[Codec], spec: ArraySpec) -> Layout:
    """Return the layout for these codecs and objects like `spec`; `ValueError` if it is absurd."""
    from zarr.codecs import ShardingCodec

    # Version 2 leaves the values of missing chunks undefined if the fill value is null.
    omits_fill = spec.fill_value is not None
    first = codecs[0]
    if len(codecs) == 1 and isinstance(first, ShardingCodec) and spec.shape:
        sharding = _sharding(first, spec.shape)
        if sharding is not None:
            inner = type(spec)(
                first.chunk_shape, spec.dtype, spec.fill_value, spec.config, spec.prototype
            )
            return Layout(_chunk_codec(first.codecs, inner), sharding, omits_fill)
    return Layout(_chunk_codec(codecs, spec), None, omits_fill)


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
        configs = [dict(step.get_config()) for step in steps]
        refuse_pickle(configs)
        known = _known_tail([(str(c.pop("id")), c) for c in configs], dtype.itemsize)
        if len(known) == len(steps) and not dtype.hasobject:
            axes = tuple(reversed(range(len(spec.shape)))) if spec.order == "F" else None
            return ChunkCodec(spec.shape, dtype, known, fill, axes or None)
        rest, order = [internals.V2Codec(tuple(steps[: len(steps) - len(known)]), None)], None
    else:
        if (codec := _direct(codecs, spec.shape, fill)) is not None:
            return codec
        described = [_described(step) for step in codecs]
        refuse_pickle(described)
        known = _known_tail(described, dtype.itemsize)
        rest = codecs[: len(codecs) - len(known)]
        order, _ = _transposed(rest, len(spec.shape))
    from slabio.file_formats.zarr.library import LibraryCodec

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


def _described(codec: Codec) -> tuple[str, Mapping[str, Any]]:
    description: Any = codec.to_dict()
    return description["name"], description.get("configuration") or {}


def _known_tail(
    steps: Sequence[tuple[str, Mapping[str, Any]]], itemsize: int
) -> tuple[Filter, ...]:
    """Return the engine's filters for the last steps of a chain, as far back as it has them."""
    known: list[Filter] = []
    for name, config in reversed(steps):
        if (step := _filter(name.removeprefix("numcodecs."), config, itemsize)) is None:
            break
        known.insert(0, step)
    return tuple(known)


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
