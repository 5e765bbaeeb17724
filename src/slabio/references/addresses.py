"""Laying one regular grid of chunks over the pieces of a variable.

References describe a Zarr array, so all chunks have one shape and one chain of codecs, and only
those at the array's end may be partly used. Compressed pieces must fit such a grid as they are.
Uncompressed ones can be cut anywhere, so their grid is chosen to fit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from slabio.engine.chunked import filters
from slabio.engine.storage.inflated import Inflated
from slabio.engine.storage.ranges import File, Window
from slabio.engine.strided.source import RawSource
from slabio.file_formats.hdf5.sources import ChunkedDataset
from slabio.file_formats.zarr.nodes import Json
from slabio.geometry.index import Array, Shape, as_array
from slabio.references.pieces import Piece

_RAW_CHUNK = 4 * 2**20
_SMALLEST_RAW_CHUNK = 2**16
_MOST_CHUNKS = 10**9


class InexpressibleError(ValueError):
    """References cannot describe a variable. The message names the file and the reason."""


@dataclass(frozen=True, eq=False)
class Addresses:
    chunks: Shape
    dtype: np.dtype[Any]
    """As stored, byte order included."""
    order: str
    codecs: list[Json]
    """As numcodecs describes them, in the order of encoding."""
    files: list[File]
    rows: Array
    """For each stored chunk: its number in C order, the number of its file, offset and size."""
    fills: list[Any]
    """What the chunks that were never written read as."""


def has_addresses(piece: Piece) -> bool:
    source = piece.source
    return isinstance(source, RawSource | ChunkedDataset) and not isinstance(source.file, Inflated)


def addresses_of(pieces: Sequence[Piece], shape: Shape) -> Addresses:
    """For pieces that all have addresses."""
    _check_alike(pieces, "storage", lambda p: "chunked" if _is_chunked(p) else "contiguous")
    found = (_chunked if _is_chunked(pieces[0]) else _contiguous)(pieces, shape)
    # A member of an archive is referred to as a part of the archive.
    starts = np.array([file.start if isinstance(file, Window) else 0 for file in found.files])
    found.rows[:, 2] += starts[found.rows[:, 1]]
    return replace(found, files=[f.outer if isinstance(f, Window) else f for f in found.files])


def _is_chunked(piece: Piece) -> bool:
    return isinstance(piece.source, ChunkedDataset)


def _file(piece: Piece) -> File:
    return cast(RawSource | ChunkedDataset, piece.source).file


def _check_alike(pieces: Sequence[Piece], what: str, fact: Callable[[Any], object]) -> None:
    first = fact(pieces[0])
    for piece in pieces:
        if (other := fact(piece)) != first:
            raise InexpressibleError(
                f"its {what} is {other} in {_file(piece).path}, but {first} in "
                f"{_file(pieces[0]).path}"
            )


def _grid_strides(shape: Shape, chunks: Shape, path: str) -> list[int]:
    """A chunk's position in the grid, times these, is its number in C order."""
    counts = [-(-n // c) for n, c in zip(shape, chunks, strict=True)]
    if math.prod(counts) > _MOST_CHUNKS:
        raise InexpressibleError(
            f"chunks of the shape {chunks}, as in {path}, would be more than {_MOST_CHUNKS:,}"
        )
    return [math.prod(counts[axis + 1 :]) for axis in range(len(counts))]


def _chunk_shape(piece: Any) -> Shape:
    return tuple(1 if axis is None else piece.source.codec.shape[axis] for axis in piece.axes)


def _chain(piece: Any) -> str:
    """The filters, with only those of their settings that decoding needs."""
    names = [
        f"shuffle({step.itemsize})" if isinstance(step, filters.Shuffle) else type(step).__name__
        for step in piece.source.codec.filters
    ]
    return "+".join(names).lower() or "none"


def _chunked(pieces: Sequence[Piece], shape: Shape) -> Addresses:
    _check_alike(pieces, "stored type", lambda piece: piece.source.codec.dtype.str)
    _check_alike(pieces, "chunk shape", _chunk_shape)
    _check_alike(pieces, "compression", _chain)
    first, chunks = cast(ChunkedDataset, pieces[0].source), _chunk_shape(pieces[0])
    codecs, strides = _codecs(first), _grid_strides(shape, chunks, first.file.path)
    tables, fills = [], []
    for number, piece in enumerate(pieces):
        _check_even(piece, shape)
        tables.append(rows := _chunk_rows(piece, strides))
        rows[:, 1] = number
        if len(rows) < math.prod(-(-len(r) // c) for r, c in zip(piece.place, chunks, strict=True)):
            fills.append(cast(ChunkedDataset, piece.source).codec.fill)
    files = list(map(_file, pieces))
    return Addresses(chunks, first.codec.dtype, "C", codecs, files, np.vstack(tables), fills)


def _check_even(piece: Piece, shape: Shape) -> None:
    source = cast(ChunkedDataset, piece.source)
    for axis, (cells, step) in enumerate(zip(piece.origin, source.codec.shape, strict=True)):
        if axis in piece.axes:
            place = piece.place[outer := piece.axes.index(axis)]
            is_cut = place.start % step or (place.stop % step and place.stop < shape[outer])
        else:
            is_cut = step > 1
        if is_cut or cells.start % step:
            raise InexpressibleError(
                f"its chunks would be uneven: {source.file.path} supplies its cells {cells.start} "
                f"to {cells.stop - 1} along {source.schema.dims[axis]!r}, in chunks of {step}, and "
                "only the last chunk of the whole may be used in part"
            )


def _chunk_rows(piece: Piece, strides: Sequence[int]) -> Array:
    source = cast(ChunkedDataset, piece.source)
    assert source.index is not None
    numbers, offsets, sizes, masks = source.index.entries[:, :-1]
    if masks.any():
        raise InexpressibleError(
            f"some of its chunks in {source.file.path} were stored without one of its filters"
        )
    rows = np.zeros((len(numbers), 4), np.int64)
    rows[:, 2], rows[:, 3], wanted = offsets, sizes, np.ones(len(numbers), bool)
    corner = zip(piece.place, _chunk_shape(piece), strides, strict=True)
    rows[:, 0] = sum(cells.start // step * stride for cells, step, stride in corner)
    for axis, (cells, step) in enumerate(zip(piece.origin, source.codec.shape, strict=True)):
        along, numbers = np.divmod(numbers, source.index.strides[axis])
        if len(cells) < source.schema.shape[axis]:
            along -= cells.start // step
            wanted &= (along >= 0) & (along * step < len(cells))
        if axis in piece.axes:
            rows[:, 0] += along * strides[piece.axes.index(axis)]
    return rows[wanted]


def _codecs(source: ChunkedDataset) -> list[Json]:
    configs: list[Json] = []
    for step in source.codec.filters:
        match step:
            case filters.Zlib():
                configs.append({"id": "zlib", "level": step.level})
            case filters.Zstd():
                configs.append({"id": "zstd", "level": step.level})
            case filters.Blosc():
                settings = {"cname": step.compressor, "clevel": step.level, "shuffle": step.shuffle}
                configs.append({"id": "blosc", **settings})
            case filters.Fletcher32():
                configs.append({"id": "fletcher32"})
            case filters.Shuffle():
                # HDF5 leaves a remainder unshuffled, whereas numcodecs refuses one.
                ids = [config["id"] for config in configs]
                if ids and (ids != ["fletcher32"] or 4 % step.itemsize):
                    raise InexpressibleError(
                        f"{source.file.path} shuffles it after {ids[-1]}, which Zarr cannot undo"
                    )
                configs.append({"id": "shuffle", "elementsize": step.itemsize})
            case _:
                raise InexpressibleError(
                    f"Zarr has no codec for its filter {source.schema.compression} in "
                    f"{source.file.path}"
                )
    return configs


def _contiguous(pieces: Sequence[Piece], shape: Shape) -> Addresses:
    _check_alike(pieces, "stored type", lambda piece: piece.source.layout.dtype.str)
    _check_alike(pieces, "order", _order)
    first, order = cast(RawSource, pieces[0].source), _order(pieces[0])
    chunks = _raw_chunks(pieces, shape, order)
    strides = _grid_strides(shape, chunks, first.file.path)
    nbytes = math.prod(chunks) * first.layout.dtype.itemsize
    tables = []
    for number, piece in enumerate(pieces):
        numbers, offsets = _raw_rows(piece, chunks, strides)
        tables.append(rows := np.empty((len(numbers), 4), np.int64))
        rows[:, 0], rows[:, 1], rows[:, 2], rows[:, 3] = numbers, number, offsets, nbytes
    files = list(map(_file, pieces))
    return Addresses(chunks, first.layout.dtype, order, [], files, np.vstack(tables), [])


def _order(piece: Any) -> str:
    strides = piece.source.layout.largest_strides
    return "F" if len(strides) > 1 and strides[0] < strides[-1] else "C"


def _raw_chunks(pieces: Sequence[Piece], shape: Shape, order: str) -> Shape:
    """The largest chunks, within reason, that are each one extent of one piece."""
    chunks = [1] * len(shape)
    nbytes = cast(RawSource, pieces[0].source).layout.dtype.itemsize
    for axis in (axes := range(len(shape))[:: -1 if order == "C" else 1]):
        length, is_dense, widths = shape[axis], True, {}
        for piece in pieces:
            cuts = _cuts(piece, axis)
            length = math.gcd(length, *cuts)
            widths.update(dict.fromkeys(np.diff(cuts).tolist(), _file(piece).path))
            if is_dense and (inner := piece.axes[axis]) is not None:
                layout = cast(RawSource, piece.source).layout
                is_dense = bool((layout.strides[..., inner] == nbytes).all())
        if len(widths) > 1 and len(shape) > 1 and axis == axes[0]:
            (a, here), (b, there), *_ = widths.items()
            raise InexpressibleError(
                f"its chunks would be uneven: it has rows of {a} cells in {here}, and of {b} in "
                f"{there}"
            )
        chunks[axis] = _divisor(length, nbytes) if is_dense else 1
        nbytes *= chunks[axis]
    return tuple(chunks)


def _cuts(piece: Piece, axis: int) -> list[int]:
    """Where the piece and its blocks begin and end along an axis of the whole."""
    place, inner = piece.place[axis], piece.axes[axis]
    if inner is None:
        return [place.start, place.stop]
    cells, edges = piece.origin[inner], cast(RawSource, piece.source).layout.grid.edges[inner]
    within = [int(e) - cells.start + place.start for e in edges if cells.start < e < cells.stop]
    return [place.start, *within, place.stop]


def _divisor(length: int, nbytes: int) -> int:
    """How many of `length` rows of `nbytes` make a chunk. It divides `length`."""
    if length * nbytes <= _RAW_CHUNK:
        return length
    small = np.flatnonzero(length % np.arange(1, math.isqrt(length) + 1) == 0) + 1
    divisors = np.union1d(small, length // small).tolist()
    fitting = [n for n in divisors if _SMALLEST_RAW_CHUNK <= n * nbytes <= _RAW_CHUNK]
    return int(fitting[-1] if fitting else next(n for n in divisors if n * nbytes > _RAW_CHUNK))


def _raw_rows(piece: Piece, chunks: Shape, strides: Sequence[int]) -> tuple[Array, Array]:
    """The numbers and offsets of a piece's chunks."""
    layout = cast(RawSource, piece.source).layout
    numbers: Any = sum(
        cells.start // step * stride
        for cells, step, stride in zip(piece.place, chunks, strides, strict=True)
    )
    blocks, within = [], []
    for axis, cells in enumerate(piece.origin):
        outer = piece.axes.index(axis) if axis in piece.axes else None
        starts = as_array(cells[:: 1 if outer is None else chunks[outer]])
        starts = starts.reshape(-1, *[1] * (len(piece.origin) - 1 - axis))
        edges = as_array(layout.grid.edges[axis])
        blocks.append(block := np.searchsorted(edges, starts, "right") - 1)
        within.append(starts - edges[block])
        along = np.arange(starts.size).reshape(starts.shape)
        numbers = numbers + along * (0 if outer is None else strides[outer])
    offsets, steps = layout.offsets[tuple(blocks)], layout.strides[tuple(blocks)]
    offsets = offsets + sum(cells * steps[..., axis] for axis, cells in enumerate(within))
    return np.ravel(numbers), np.ravel(offsets)
