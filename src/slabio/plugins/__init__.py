"""Read-only formats from outside slabio.

A plug-in says where the values of each variable lie. Splits, selections, joins, URLs, `convert`,
the command and the xarray engine then work as for a built-in format. Nothing here is collective.

The four constructors share `dims`, the names of the dimensions, and `attrs`, the attributes.
CF's ``_FillValue``, ``missing_value``, ``scale_factor`` and ``add_offset`` are applied on loading.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from slabio.engine.source import TILE_BYTES, MemorySource, SentByValue, Source
from slabio.engine.strided.layout import RawLayout
from slabio.engine.strided.source import RawSource, check_extent
from slabio.errors import FormatError
from slabio.file_formats import registry
from slabio.file_formats.external import Contents, InputFile, Plugin
from slabio.geometry.grid import Grid, outer_of, row_block
from slabio.geometry.index import (
    Array,
    Indices,
    as_array,
    as_index,
    as_key,
    c_strides,
    compose,
    simplify,
    take,
    view,
)
from slabio.schema import MOST_DIMS, Encoding, Schema, default_dims, native

__all__ = [
    "Contents",
    "InputFile",
    "Plugin",
    "callback",
    "chunked",
    "in_memory",
    "register",
    "strided",
]

_FILTERS = {
    "shuffle": None,
    "zlib": "gzip",
    "gzip": "gzip",
    "zstd": "zstd",
    "blosc": "blosc",
    "lz4": "blosc",
    "bz2": "gzip",
    "lzma": "gzip",
    "crc32c": None,
    "fletcher32": None,
}
"""The filters of `chunked`, each with the ``compression=`` that a copy of its variable gets."""


def register(plugin: type[Plugin]) -> None:
    """Add a format to this process. Every rank must call it, but it is not collective.

    A package does without it, by an entry point in the group ``slabio.formats``. Only that reaches
    the command.

    Parameters
    ----------
    plugin : type
        A subclass of `Plugin`. It replaces any other plug-in of its name.

    Examples
    --------
    >>> class Bytes(slabio.plugins.Plugin):
    ...     name, suffixes = "bytes", (".bytes",)
    ...     def inspect(self, file):
    ...         return Contents({"data": strided(file, (file.size,), "u1")})
    >>> slabio.plugins.register(Bytes)
    >>> slabio.formats()["bytes"]
    True
    """
    registry.register(plugin)


def strided(
    file: InputFile,
    shape: Sequence[int],
    dtype: DTypeLike,
    *,
    offset: int = 0,
    strides: Sequence[int] | None = None,
    dims: Sequence[str] | None = None,
    attrs: Mapping[str, Any] | None = None,
) -> Source:
    """Describe a variable whose cells lie uncompressed in a file. See `Plugin` for an example.

    Parameters
    ----------
    file : InputFile
        The file with the values.
    shape : sequence of int
        The lengths of the dimensions.
    dtype : dtype
        The stored type, with its byte order, such as ``">f4"``.
    offset : int
        The position of the first cell, in bytes.
    strides : sequence of int, optional
        The bytes from one cell to the next along each axis; by default those of C order. Others
        describe Fortran order, record markers and interleaved variables.

    Raises
    ------
    FormatError
        If the file is too short.
    """
    stored, offset = _stored_type(dtype), operator.index(offset)
    schema = _schema(shape, stored, dims, attrs)
    steps = c_strides(schema.shape, stored.itemsize) if strides is None else _integers(strides)
    if offset < 0 or len(steps) != schema.ndim or _overlap(schema.shape, steps, stored.itemsize):
        raise ValueError(
            f"offset {offset} and strides {steps} do not give each cell of shape {schema.shape} "
            "bytes of its own, in ascending order along each axis"
        )
    if schema.nbytes:
        last = sum((n - 1) * step for n, step in zip(schema.shape, steps, strict=True))
        check_extent(file._file, offset + last + stored.itemsize, f"the shape {schema.shape}")
    # The stride of an axis of length one means nothing, but the engine orders the axes by stride.
    widest = max([stored.itemsize, *(n * s for n, s in zip(schema.shape, steps, strict=True))])
    if strides is not None:
        steps = tuple(s if n > 1 else widest for n, s in zip(schema.shape, steps, strict=True))
    return RawSource(schema, file._file, RawLayout.single(schema.shape, stored, offset, steps))


def _overlap(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    """Tell whether some stride is shorter than the span of the axes with smaller strides."""
    span = itemsize
    for stride, length in sorted(zip(strides, shape, strict=True)) if all(shape) else ():
        if length > 1 and stride < span:
            return True
        span += stride * (length - 1)
    return False


def chunked(
    file: InputFile,
    shape: Sequence[int],
    dtype: DTypeLike,
    *,
    chunks: Sequence[int],
    extents: Mapping[tuple[int, ...], tuple[int, int]],
    filters: Sequence[str] = (),
    fill_value: Any = 0,
    dims: Sequence[str] | None = None,
    attrs: Mapping[str, Any] | None = None,
) -> Source:
    """Describe a variable that is stored in chunks of one shape, each in C order behind filters.

    Parameters
    ----------
    file : InputFile
        The file with the chunks.
    shape : sequence of int
        The lengths of the dimensions.
    dtype : dtype
        The stored type, with its byte order.
    chunks : sequence of int
        The shape of every chunk. Those at the array's edge are padded to it.
    extents : dict
        The offset and size in bytes of each stored chunk, by its position in the grid of chunks.
    filters : sequence of str
        In the order in which the writer applied them: ``"shuffle"``, ``"zlib"``, ``"gzip"``,
        ``"zstd"``, ``"blosc"``, ``"lz4"`` (as in numcodecs), ``"bz2"``, ``"lzma"``, ``"crc32c"``
        and ``"fletcher32"``. For another codec, use `callback`.
    fill_value : scalar
        The value of the chunks that `extents` leaves out.

    Examples
    --------
    >>> import zlib
    >>> class Row(slabio.plugins.Plugin):
    ...     name, suffixes = "row", (".row",)
    ...     def inspect(self, file):
    ...         where = dict(chunks=(1, 3), extents={(1, 0): (0, file.size)}, filters=["zlib"])
    ...         return Contents({"a": chunked(file, (2, 3), "u1", **where)})
    >>> register(Row)
    >>> with open("second.row", "wb") as out:
    ...     _ = out.write(zlib.compress(bytes([7, 8, 9])))
    >>> slabio.load("second.row").gather().tolist()
    [[0, 0, 0], [7, 8, 9]]
    """
    from slabio.engine.chunked import filters as codecs
    from slabio.engine.chunked.chunks import ChunkCodec
    from slabio.file_formats.hdf5.sources import ChunkedDataset
    from slabio.file_formats.hdf5.storage import ChunkIndex, ChunkList

    stored, fill = _stored_type(dtype), np.asarray(fill_value, dtype)
    schema = _schema(shape, stored, dims, attrs)
    block = _chunk_shape(chunks, schema)
    if unknown := [name for name in filters if name not in _FILTERS]:
        raise ValueError(f"there is no filter {unknown[0]!r}; they are {', '.join(_FILTERS)}")
    chain = tuple(
        codecs.Shuffle(stored.itemsize)
        if name == "shuffle"
        else getattr(codecs, name.capitalize())()
        for name in filters
    )
    counts, found = Grid.regular(schema.shape, block).counts, ChunkList()
    for position, (offset, size) in extents.items():
        is_inside = len(position) == len(counts) and all(map(operator.lt, position, counts))
        if not is_inside or min(*position, offset, size - 1) < 0:
            raise FormatError(
                f"{file.path}: chunk {position} with the extent {offset, size} is impossible in a "
                f"grid of {counts} chunks"
            )
        check_extent(file._file, offset + size, f"chunk {position}")
        found.add((tuple(map(operator.mul, position, block)), 0, offset, size))
    codec = next(filter(None, map(_FILTERS.get, filters)), None)
    has_checksum = not {"crc32c", "fletcher32"}.isdisjoint(filters)
    encoding = Encoding(
        stored, schema.dims, block, codec, shuffle="shuffle" in filters, checksum=has_checksum
    )
    return ChunkedDataset(
        replace(schema, chunks=block, compression=codec, fill_value=fill[()], encoding=encoding),
        file._file,
        "a plug-in's variable",
        ChunkCodec(block, stored, chain, fill),
        ChunkIndex.of(schema.shape, block, found, file.size),
    )


def callback(
    read: Callable[[tuple[slice, ...]], ArrayLike],
    shape: Sequence[int],
    dtype: DTypeLike,
    *,
    chunks: Sequence[int] | None = None,
    dims: Sequence[str] | None = None,
    attrs: Mapping[str, Any] | None = None,
) -> Source:
    """Describe a variable whose values a function of yours decodes.

    Parameters
    ----------
    read : callable
        It gets a box, as a slice with a start and a stop for each axis, and returns its values.
        It is sent to the other ranks with cloudpickle, so it may be a closure over an `InputFile`,
        and several threads may call it at once.
    shape : sequence of int
        The lengths of the dimensions.
    dtype : dtype
        The type of the values; ``object`` for text.
    chunks : sequence of int, optional
        The shape of the blocks that cost as much in part as in whole. No box then crosses a block.
        Without it, a box has at most 8 MiB.

    Examples
    --------
    >>> class Digits(slabio.plugins.Plugin):
    ...     name, suffixes = "digits", (".digits",)
    ...     def inspect(self, file):
    ...         def read(box):
    ...             text = file.read(box[0].start, box[0].stop - box[0].start)
    ...             return np.frombuffer(text, "u1") - ord("0")
    ...         return Contents({"digit": callback(read, (file.size,), "u1")})
    >>> register(Digits)
    >>> with open("pi.digits", "w") as out:
    ...     _ = out.write("314159")
    >>> slabio.load("pi.digits", select=slice(2, 5)).gather().tolist()
    [4, 1, 5]
    """
    if not callable(read):
        raise TypeError(f"read must be a function of a box, not {read!r}")
    schema = _schema(shape, np.dtype(dtype), dims, attrs)
    block = None if chunks is None else _chunk_shape(chunks, schema)
    return _Callback(replace(schema, chunks=block), read)


@dataclass(eq=False)
class _Callback(SentByValue):
    schema: Schema
    function: Callable[[tuple[slice, ...]], ArrayLike]

    def read(self, indices: Indices, out: Array) -> None:
        shape, cells = self.schema.shape, TILE_BYTES // max(out.itemsize, 1)
        blocks = Grid.regular(shape, self.schema.chunks or row_block(shape, cells))
        for overlap in blocks.overlaps(indices):
            place = outer_of(overlap)
            wanted = [compose(i, as_index(part)) for i, part in zip(indices, place, strict=True)]
            box = tuple(slice(int(index[0]), int(index[-1]) + 1) for index in wanted)
            values = np.asarray(self.function(box))
            self._check(values, box)
            picks = [as_key(simplify(as_array(index) - index[0])) for index in wanted]
            view(out, place)[...] = take(values, picks)

    def _check(self, values: Array, box: tuple[slice, ...]) -> None:
        """Refuse a result that NumPy would broadcast or round in silence."""
        shape, dtype = tuple(part.stop - part.start for part in box), self.schema.dtype
        if values.shape != shape or not np.can_cast(values.dtype, dtype):
            name = getattr(self.function, "__qualname__", self.function)
            raise FormatError(
                f"the plug-in's function {name} gave {values.dtype} of shape {values.shape}, "
                f"where {dtype} of shape {shape} was asked for"
            )


def in_memory(
    values: ArrayLike, *, dims: Sequence[str] | None = None, attrs: Mapping[str, Any] | None = None
) -> Source:
    """Describe a small variable, such as a coordinate, by its values. Every rank gets a copy.

    Parameters
    ----------
    values : array_like
        Numbers, dates or text.

    Examples
    --------
    >>> x = in_memory(0.5 + np.arange(3), dims=("x",), attrs={"units": "m"})
    >>> list(Contents({"x": x}).variables)
    ['x']
    """
    array = np.asarray(values)
    array = array.astype(object if array.dtype.kind == "U" else native(array.dtype))
    return MemorySource(_schema(array.shape, array.dtype, dims, attrs), array)


def _integers(numbers: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(operator.index, numbers))


def _stored_type(dtype: DTypeLike) -> np.dtype[Any]:
    stored = np.dtype(dtype)
    if stored.hasobject or stored.subdtype or not stored.itemsize:
        raise TypeError(
            f"{stored} is not the type of a stored cell; use callback() for such values"
        )
    return stored


def _schema(
    shape: Sequence[int],
    dtype: np.dtype[Any],
    dims: Sequence[str] | None,
    attrs: Mapping[str, Any] | None,
) -> Schema:
    lengths = _integers(shape)
    too_large = math.prod(n or 1 for n in lengths) * dtype.itemsize >= 2**62
    if len(lengths) > MOST_DIMS or min(lengths, default=0) < 0 or too_large:
        raise FormatError(f"no array has the shape {lengths}")
    names = default_dims(len(lengths)) if dims is None else dims
    names = (names,) if isinstance(names, str) else tuple(names)
    if len(set(names)) != len(lengths) or len(names) != len(lengths):
        raise ValueError(f"dims={dims!r} must give each axis of shape {lengths} a name of its own")
    return Schema(lengths, native(dtype), names, dict(attrs or {}))


def _chunk_shape(chunks: Sequence[int], schema: Schema) -> tuple[int, ...]:
    block = _integers(chunks)
    if len(block) != schema.ndim or min(block, default=0) < 1:
        raise FormatError(f"an array of shape {schema.shape} cannot have chunks of {block}")
    return block
