"""Finding where a dataset's bytes lie, and whether the engine can read them itself."""

from __future__ import annotations

import array
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import h5py
import numpy as np
from h5py import h5d, h5s, h5t

from slabio.cf.missing import DEFAULT_FILLS
from slabio.engine.native import h5py_internals
from slabio.engine.strided.layout import RawLayout
from slabio.errors import FormatError
from slabio.file_formats.hdf5.types import cell_type
from slabio.geometry.grid import BlockIndex
from slabio.geometry.index import Array, Shape, c_strides
from slabio.parallel.scratch import Scratch
from slabio.structs import dataclass

if TYPE_CHECKING:
    from slabio.engine.chunked.chunks import ChunkCodec, Stored
    from slabio.file_formats.hdf5.pipeline import FilterPipeline

_ADDRESSES_COUNT_USER_BLOCK = (1, 14, 4)
"""Older versions of HDF5 report a chunk's address from the end of the user block."""


class Storage(NamedTuple):
    """How a dataset is stored: contiguously by `layout`, or in chunks behind `codec`.

    If it has neither, its values must go through h5py.
    """

    dtype: np.dtype[Any]
    shape: Shape
    layout: RawLayout | None = None
    codec: ChunkCodec | None = None
    chunks: Shape | None = None
    pipeline: FilterPipeline | None = None
    is_virtual: bool = False
    is_external: bool = False
    """Whether the values lie in raw files that the dataset names."""

    @property
    def is_encodable(self) -> bool:
        """Whether the engine can write the chunks, and not only read them."""
        return bool(self.codec and self.pipeline and self.pipeline.can_encode)


def extent_of(dataset: h5d.DatasetID) -> tuple[Any, tuple[bool, ...]]:
    """Return a dataset's shape, None without a dataspace, and whether each axis is unlimited."""
    space = dataset.get_space()
    limits = space.get_simple_extent_dims(True) or ()
    return space.get_simple_extent_dims(), tuple([n == h5s.UNLIMITED for n in limits])


def storage_of(dataset: h5d.DatasetID, shape: Shape) -> Storage:
    try:
        dtype, _, is_plain = cell_type(dataset)
    except (TypeError, ValueError) as error:
        raise FormatError(f"it has a type that NumPy lacks: {error}") from error
    # Only contiguous values in the file itself have an offset. It means nothing without storage.
    if is_plain and (offset := dataset.get_offset()) is not None and dataset.get_storage_size():
        return Storage(dtype, shape, RawLayout.single(shape, dtype, offset))
    properties = dataset.get_create_plist()
    if (kind := properties.get_layout()) != h5d.CHUNKED:
        is_external = bool(properties.get_external_count())
        return Storage(dtype, shape, is_virtual=kind == h5d.VIRTUAL, is_external=is_external)
    from slabio.engine.chunked.chunks import ChunkCodec
    from slabio.file_formats.hdf5.pipeline import FilterPipeline

    chunks, pipeline, codec = properties.get_chunk(), FilterPipeline.of(properties), None
    chain = pipeline.filters(dtype.itemsize) if is_plain else None
    if chain is not None and not (chain and h5py_internals.may_skip_filters_at_edges(properties)):
        codec = ChunkCodec(chunks, dtype, chain, unwritten_value(properties, dtype))
    return Storage(dtype, shape, None, codec, chunks, pipeline)


def has_bytes_of_numpy(stored: h5t.TypeID) -> bool:
    """Tell whether values that h5py has read from this type have the bytes that it stores.

    h5py's conversion on the way back would cut the last byte off text that fills its cell.
    """
    if isinstance(stored, h5t.TypeCompoundID):
        members = map(stored.get_member_type, range(stored.get_nmembers()))
        return stored.dtype.itemsize == stored.get_size() and all(map(has_bytes_of_numpy, members))
    if isinstance(stored, h5t.TypeArrayID):
        return has_bytes_of_numpy(stored.get_super())
    if isinstance(stored, h5t.TypeStringID):
        return not stored.is_variable_str() and stored.get_strpad() != h5t.STR_SPACEPAD
    if isinstance(stored, h5t.TypeBitfieldID):
        return True
    return not stored.dtype.hasobject and stored == h5t.py_create(stored.dtype, logical=True)


def is_filled(properties: Any) -> bool:
    """Tell whether HDF5 gives unwritten cells the fill value. If not, h5py reads zero bytes."""
    return bool(
        properties.get_fill_time() != h5d.FILL_TIME_NEVER
        and properties.fill_value_defined() != h5d.FILL_VALUE_UNDEFINED
    )


def unwritten_value(properties: Any, dtype: np.dtype[Any]) -> Array:
    """Return what h5py reads in cells that were never written, given the creation properties."""
    value = np.zeros(1, dtype)
    if is_filled(properties):
        properties.get_fill_value(value)
    return value.reshape(())


def netcdf_padding(dataset: h5py.Dataset) -> Array:
    """Return what netCDF reads where an unlimited dimension is longer than the variable.

    That is HDF5's fill value if one was set, and else the type's default, whatever the fill mode
    and the attribute ``_FillValue`` say.
    """
    value = np.zeros((), dataset.dtype.base)
    is_set = dataset.id.get_create_plist().fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED
    if value.dtype.kind == "O" and h5py.check_string_dtype(value.dtype):
        value[()] = dataset.fillvalue.decode(errors="surrogateescape") if is_set else ""
    elif isinstance(cell_type := h5py.check_vlen_dtype(value.dtype), np.dtype):
        value[()] = np.empty(0, cell_type)
    elif is_set:
        value[()] = dataset.fillvalue
    elif value.dtype.str[1:] in DEFAULT_FILLS:
        value[()] = DEFAULT_FILLS[value.dtype.str[1:]]
    return value


def can_list_chunks(dataset: h5d.DatasetID) -> bool:
    """Tell whether HDF5 is known to report the right coordinates and addresses of these chunks."""
    if not h5py_internals.has_chunk_iter():
        return False
    if (
        h5py.version.hdf5_version_tuple < _ADDRESSES_COUNT_USER_BLOCK
        and h5py.h5i.get_file_id(dataset).get_create_plist().get_userblock()
    ):
        return False
    # An extensible array numbers the chunks with the unlimited axis first, and HDF5 does not put
    # that axis back when it turns the numbers into coordinates.
    growing = extent_of(dataset)[1]
    is_reordered = sum(growing) == 1 and not growing[0]
    return not (is_reordered and h5py_internals.may_have_extensible_array(dataset))


class ChunkList:
    """h5py's descriptions of chunks, packed into one array: millions of tuples take gigabytes."""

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
    """The extents of a dataset's chunks. A chunk that is not listed was never written."""

    strides: Array
    """The factors that turn a chunk's position in the grid into its number in C order."""
    entries: Array
    """Four rows: chunk numbers (ascending), offsets, sizes and filter masks.

    The last column is a sentinel that stands for any missing chunk.
    """

    @classmethod
    def of(cls, shape: Shape, chunks: Shape, found: ChunkList, end: int) -> ChunkIndex:
        """Build the index, and check that no chunk lies beyond `end`, the size of the file."""
        counts = [-(-n // c) for n, c in zip(shape, chunks, strict=True)]
        if math.prod(counts) >= 2**62:
            raise OSError(f"a grid of {counts} chunks cannot be real")
        strides = np.array(c_strides(tuple(counts), 1))
        # As signed numbers, the corners and extents of a damaged index may be negative.
        table = np.frombuffer(found.numbers, np.int64).reshape(-1, len(shape) + 3)
        table = table[((table[:, :-3] < shape) & (table[:, :-3] >= 0)).all(axis=1)]
        extents = table[:, -3:-1]
        if len(table) and max(extents.view(np.uint64).max(), extents.sum(axis=1).max()) > end:
            raise OSError(f"a chunk lies beyond the file's {end} bytes")
        numbers = table[:, :-3] // chunks @ strides
        entries, order = np.empty((4, len(table) + 1), np.int64), numbers.argsort()
        entries[0, :-1], entries[1:, :-1] = numbers[order], table[order, -3:].T
        entries[:, -1] = 2**62, -1, 0, 0
        return cls(strides, entries)

    def read(
        self,
        read_extents: Callable[..., Sequence[Array | None]],
        cells: Sequence[BlockIndex],
        scratch: Scratch,
    ) -> list[Stored | None]:
        """Return the stored bytes and filter mask of each chunk, or None if it is missing."""
        numbers = np.array(cells) @ self.strides
        rows = np.searchsorted(self.entries[0], numbers)
        rows[self.entries[0, rows] != numbers] = -1
        offsets, sizes, masks = self.entries[1:, rows].tolist()
        found = zip(read_extents(offsets, sizes, scratch), masks, strict=True)
        return [None if data is None else (data, mask) for data, mask in found]


def all_chunks(dataset: h5d.DatasetID) -> ChunkList:
    found = ChunkList()
    dataset.chunk_iter(found.add)
    return found
