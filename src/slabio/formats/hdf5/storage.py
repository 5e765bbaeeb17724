"""Where a dataset's bytes are, if the engine can address them."""

from __future__ import annotations

import array
import ctypes
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5t, h5z

from slabio.engine import filters
from slabio.engine.chunks import ChunkCodec, Stored, read_extents
from slabio.engine.layout import RawLayout
from slabio.errors import FormatError
from slabio.geometry.grid import Cell
from slabio.geometry.index import Array, Shape
from slabio.parallel.scratch import Scratch

_BLOSC, _ZSTD = 32001, 32015
_COMPRESSION = {h5z.FILTER_DEFLATE: "gzip", _BLOSC: "blosc", _ZSTD: "zstd"}
_BLOSC_COMPRESSORS = {0: "blosclz", 1: "lz4", 2: "lz4hc", 4: "zlib", 5: "zstd"}


@dataclass(frozen=True)
class Storage:
    """With neither a layout nor a codec, the values must go through h5py."""

    layout: RawLayout | None = None
    codec: ChunkCodec | None = None
    chunks: Shape | None = None
    compression: str | None = None


def storage_of(dataset: h5py.Dataset) -> Storage:
    properties, dtype = dataset.id.get_create_plist(), dataset.dtype
    # Only if the stored type is exactly NumPy's are stored bytes and values the same thing.
    plain = (
        not dtype.hasobject
        and not dtype.subdtype
        and dataset.id.get_type() == h5t.py_create(dtype, logical=True)
    )
    kind = properties.get_layout()
    if kind == h5d.CONTIGUOUS and plain and not properties.get_external_count():
        if dataset.id.get_storage_size():
            return Storage(RawLayout.single(dataset.shape, dtype, dataset.id.get_offset()))
    elif kind == h5d.CHUNKED:
        chunks = properties.get_chunk()
        stored = [properties.get_filter(n) for n in range(properties.get_nfilters())]
        chain = [_filter(code, values, dtype.itemsize) for code, _, values, _ in stored]
        names = [
            _COMPRESSION.get(code) or name.decode(errors="replace").split(";")[0] or str(code)
            for code, _, _, name in stored
            if code not in (h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32)
        ]
        codec = None
        if plain and None not in chain and not (chain and _leaves_edges_unfiltered(properties)):
            fill = np.array(dataset.fillvalue, dtype)
            codec = ChunkCodec(chunks, dtype, tuple(step for step in chain if step), fill)
        return Storage(None, codec, chunks, names[0] if names else None)
    return Storage()


def _filter(code: int, values: tuple[int, ...], itemsize: int) -> filters.Filter | None:
    if code == h5z.FILTER_DEFLATE:
        return filters.Zlib(*values[:1])
    if code == h5z.FILTER_SHUFFLE:
        return filters.Shuffle(values[0] if values and values[0] else itemsize)
    if code == h5z.FILTER_FLETCHER32:
        return filters.Fletcher32()
    if code == _ZSTD:
        return filters.Zstd(ctypes.c_int32(values[0]).value if values else 3)
    if code == _BLOSC:
        level, shuffle, compressor = (*values[4:7], *(5, 1, 0)[len(values[4:7]) :])
        if compressor in _BLOSC_COMPRESSORS:
            return filters.Blosc(itemsize, level, _BLOSC_COMPRESSORS[compressor], shuffle)
    return None


@functools.cache
def plugins() -> Any:
    """hdf5plugin, with its filters registered in h5py's HDF5.

    By force: importing netCDF4 first points HDF5 at filters built for that wheel's own HDF5.
    """
    import hdf5plugin

    hdf5plugin.register(force=True)
    return hdf5plugin


@functools.cache
def _get_chunk_options() -> Any:
    return ctypes.CDLL(h5py.h5p.__file__).H5Pget_chunk_opts


def _leaves_edges_unfiltered(properties: Any) -> bool:
    """An option that no filter mask shows, and that h5py has no call for."""
    options = ctypes.c_uint()
    with h5py._objects.phil:
        _get_chunk_options()(ctypes.c_int64(properties.id), ctypes.byref(options))
    return bool(options.value)


class ChunkList:
    """Chunks as h5py describes them, packed: millions of its tuples would take gigabytes."""

    def __init__(self, chunks: Iterable[Any] = ()) -> None:
        self.numbers = array.array("Q")
        for chunk in chunks:
            self.add(chunk)

    def add(self, chunk: Any) -> None:
        corner, mask, offset, size = chunk
        if size:
            self.numbers.extend((*corner, offset, size, mask))


@dataclass(frozen=True, eq=False)
class ChunkIndex:
    """The extents of some chunks. Those that it does not list were never written."""

    strides: Array
    """Turns a cell into its number."""
    entries: Array
    """The rows are numbers (ascending), offsets, sizes and masks. The last column is "missing"."""

    @classmethod
    def of(cls, shape: Shape, chunks: Shape, found: ChunkList, end: int) -> ChunkIndex:
        """`end` is the size of the file."""
        counts = [-(-n // c) for n, c in zip(shape, chunks, strict=True)]
        if math.prod(counts) >= 2**62:
            raise OSError(f"a grid of {counts} chunks cannot be real")
        strides = np.array([math.prod(counts[axis + 1 :]) for axis in range(len(counts))])
        table = np.frombuffer(found.numbers, np.uint64).reshape(-1, len(shape) + 3)
        table = table[(table[:, :-3] < np.array(shape, np.uint64)).all(axis=1)]
        if (table[:, -3:-1] > end).any() or (table[:, -3] + table[:, -2] > end).any():
            raise OSError(f"a chunk lies beyond the file's {end} bytes")
        signed = table.astype(np.int64)
        entries = np.column_stack([signed[:, :-3] // chunks @ strides, signed[:, -3:]])
        entries = np.vstack([entries[np.argsort(entries[:, 0])], [2**62, -1, 0, 0]])
        return cls(strides, entries.T.copy())

    def fetch(
        self, read_into: Callable[[Array, int], None], cells: Sequence[Cell], scratch: Scratch
    ) -> list[Stored | None]:
        numbers = np.array(cells) @ self.strides
        rows = np.searchsorted(self.entries[0], numbers)
        rows[self.entries[0, rows] != numbers] = -1
        offsets, sizes, masks = self.entries[1:, rows].tolist()
        extents = read_extents(read_into, offsets, sizes, scratch)
        return [None if data is None else (data, m) for data, m in zip(extents, masks, strict=True)]


def all_chunks(dataset: h5py.Dataset) -> ChunkList:
    found = ChunkList()
    dataset.id.chunk_iter(found.add)
    return found


def check_dataset(dataset: h5py.Dataset, path: str) -> None:
    if math.prod(n or 1 for n in dataset.shape) * dataset.dtype.itemsize >= 2**62:
        raise FormatError(f"{path}: {dataset.name} claims the shape {dataset.shape}")
