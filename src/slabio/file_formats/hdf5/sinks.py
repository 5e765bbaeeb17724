"""Writing a dataset's chunks: through the engine if it has the filters, and else through h5py.

HDF5 silently clips values to a narrow type, and a filter such as scale-offset may change any cell
of a chunk, also one that is not written. So where the storage is not known to be exact, each
chunk is read back. The file must have no chunk cache, which would answer in place of the filter.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import h5py
import numpy as np

from slabio.engine.chunked.chunks import ChunkCodec
from slabio.engine.sink import Batch, PackedSink
from slabio.engine.storage.files import Buffer, bytes_of
from slabio.engine.storage.output import Output, Outputs
from slabio.engine.storage.ranges import read_extents
from slabio.engine.stored import ChunkForm, Encoded
from slabio.file_formats.hdf5.pipeline import FilterPipeline
from slabio.file_formats.hdf5.storage import (
    ChunkIndex,
    is_filled,
    netcdf_padding,
    unwritten_value,
)
from slabio.file_formats.hdf5.types import cell_type, ragged_type
from slabio.geometry.grid import Grid, Overlap, block_of, covers, inner_of, row_block
from slabio.geometry.index import Array, Box, Shape, as_index, as_key, put, shift, whole
from slabio.parallel.scratch import Scratch
from slabio.structs import dataclass


@dataclass(eq=False)
class ChunkSink(PackedSink):
    grid: Grid
    output: Output
    name: str
    codec: ChunkCodec
    old: ChunkIndex | None
    """Where the stored chunks lie that the save covers only in part, and so must read first."""
    is_new: bool = False
    """Whether the dataset has no chunk yet."""

    task_bytes = 2**20  # Larger than usual, since threads queue for HDF5 after each task.

    def __post_init__(self) -> None:
        self.unit_bytes = None if self.codec.filters else self.codec.nbytes

    def as_stored(self, block: Array) -> Buffer | None:
        codec = self.codec
        is_chunk = block.shape == codec.shape and block.dtype == codec.dtype
        return (
            bytes_of(block) if self.unit_bytes and is_chunk and block.flags.c_contiguous else None
        )

    def chunk_form(self) -> ChunkForm:
        return self.codec.form._replace(may_be_absent=self.is_new)

    def encodes_apart(self, units: Sequence[Overlap]) -> bool:
        is_whole = self.old is None or all(covers(self.grid, unit) for unit in units)
        return is_whole and bool(self.codec.filters)

    def encoded(self, batch: Batch, scratch: Scratch) -> list[Encoded]:
        return [Encoded(data) for data in self.encode(batch, Outputs(), scratch)]

    def encode(self, batch: Batch, files: Outputs, scratch: Scratch) -> list[Buffer]:
        # An unfiltered chunk may be the caller's own memory, which needs no copy.
        return [
            data.tobytes() if self.codec.filters or scratch.holds(data) else data
            for data in self.encode_in_scratch(batch, files, scratch)
        ]

    def encode_in_scratch(self, batch: Batch, files: Outputs, scratch: Scratch) -> list[Array]:
        cells, old = [block_of(unit) for unit, _ in batch], None
        if self.old is not None:
            kept = [block_of(unit) for unit, _ in batch if not covers(self.grid, unit)]
            found = (
                self.old.read(
                    partial(read_extents, files.get(self.output).read_into), kept, scratch
                )
                if kept
                else []
            )
            old = list(map(dict(zip(kept, found, strict=True)).get, cells))
        chunks = self.codec.assemble(
            batch, scratch, old, lambda n: f"{self.output.target}: chunk {cells[n]} of {self.name}"
        )
        return self.codec.encode(chunks, scratch)


def grid_of(dataset: h5py.Dataset) -> Grid:
    """Return the grid of the units that `put_unit` takes: the chunks, or runs of rows."""
    return Grid.regular(dataset.shape, dataset.chunks or row_block(dataset.shape, 2**16))


def put_unit(dataset: h5py.Dataset, unit: Overlap, block: Array, what: str) -> None:
    """Write `block` to its cells. `what` names the file and the variable in an error."""
    unit = unit[: dataset.ndim]  # The axes of an array type come last, and are whole.
    box = grid_of(dataset).box(block_of(unit))
    with _mask_updated(dataset, tuple(part.start for part in box)):
        _put(dataset, box, unit, block, what)


def put_unconverted(dataset: h5py.Dataset, unit: Overlap, block: Array) -> None:
    """Write a whole unit of a new dataset whose type `has_bytes_of_numpy`."""
    box = grid_of(dataset).box(block_of(unit[: dataset.ndim]))
    _put_bytes(dataset, [part.start for part in box], block.astype(dataset.dtype.base))


@contextmanager
def _mask_updated(dataset: h5py.Dataset, corner: Shape) -> Iterator[None]:
    """Around a write to one chunk, see that the index gets the chunk's new filter mask.

    Where the stored size stays the same, HDF5 leaves the old mask in the index, and readers then
    decode the chunk with the wrong filters. Until the next chunk is touched it knows the right one.
    """
    may_change = FilterPipeline.of(dataset.id.get_create_plist()).may_be_skipped
    old = _stored_chunk(dataset, corner) if may_change else None
    yield
    if old and (new := _stored_chunk(dataset, corner)):
        mask, data = new
        if mask != old[0] and len(data) == len(old[1]):
            dataset.id.write_direct_chunk(corner, bytes(len(data) + 1), mask)
            dataset.id.write_direct_chunk(corner, data, mask)


def _stored_chunk(dataset: h5py.Dataset, corner: Shape) -> tuple[int, memoryview] | None:
    """Return a chunk's mask and bytes; None if it is missing or far larger than its values."""
    # Without a buffer, h5py takes uninitialised memory for the size of a missing chunk.
    size = math.prod(dataset.chunks) * dataset.id.get_type().get_size()
    try:
        mask, data = dataset.id.read_direct_chunk(corner, out=np.empty(2 * size + 4096, np.uint8))
    except (OSError, RuntimeError, ValueError):
        return None
    return mask, data


def clear_cut_cells(dataset: h5py.Dataset, shape: Shape, what: str) -> None:
    """Before a dataset shrinks to `shape`, fill the cells that its remaining chunks will lose.

    HDF5 would do so itself, but might leave a chunk's old filter mask in the index.
    """
    properties = dataset.id.get_create_plist()
    if dataset.dtype.hasobject or not FilterPipeline.of(properties).may_be_skipped:
        return
    is_set = properties.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED
    fill = np.array(dataset.fillvalue, dataset.dtype) if is_set else np.zeros((), dataset.dtype)
    sides = zip(shape, dataset.shape, dataset.chunks, strict=True)
    kept = tuple(min(n + -n % chunk, old) for n, old, chunk in sides)
    _fill_between(dataset, tuple(map(min, shape, kept)), kept, fill, what)


def _put(dataset: h5py.Dataset, box: Box, unit: Overlap, block: Array, what: str) -> None:
    if dataset.dtype.kind == "O" and h5py.check_string_dtype(dataset.dtype):
        block = _encoded_text(block, what)
    if limit := _limit(dataset):
        values = dataset[(*box, ...)]
        put(values, inner_of(unit), block)
        dataset[(*box, ...)] = values
        _check_stored(values, dataset[(*box, ...)], f"{what} is stored with {limit}")
        return
    cells = [shift(as_index(s.inner), p.start) for s, p in zip(unit, box, strict=True)]
    around = (*(slice(int(index[0]), int(index[-1]) + 1) for index in cells), ...)
    if any(index[-1] - index[0] >= len(index) for index in cells):
        values = dataset[around]
        put(values, [as_key(shift(index, -int(index[0]))) for index in cells], block)
        block = values
    if dataset.dtype == "S1" and cell_type(dataset.id).is_plain:
        _put_bytes(dataset, [int(index[0]) for index in cells], block)
    elif ragged_type(dataset.dtype) is not None:
        # If all cells are equally long, h5py's assignment sees one more axis and refuses them.
        dataset.write_direct(np.asarray(block, dataset.dtype, order="C"), dest_sel=around)
    else:
        dataset[around] = block


def _put_bytes(dataset: h5py.Dataset, corner: list[int], block: Array) -> None:
    """Write without HDF5's conversion, which would replace each of netCDF's characters by NUL."""
    memory = space = dataset.id.get_space()
    if corner:
        memory = h5py.h5s.create_simple(shape := block.shape[: len(corner)])
        space.select_hyperslab(tuple(corner), shape)
    dataset.id.write(memory, space, np.ascontiguousarray(block), dataset.id.get_type())


def keep_padding(dataset: h5py.Dataset, before: Shape, padded: Shape, what: str) -> bool:
    """Write netCDF's padding value into the cells between the shapes `before` and `padded`.

    netCDF read them as padding while the variable was shorter than its unlimited dimension, and a
    resize must not change that. Return whether anything was written; nothing is if HDF5 fills them
    with the same value.
    """
    if all(map(int.__ge__, before, padded)) or dataset.dtype.hasobject or dataset.dtype.subdtype:
        return False
    padding, properties = netcdf_padding(dataset), dataset.id.get_create_plist()
    unwritten = unwritten_value(properties, dataset.dtype)
    if is_filled(properties) and padding.tobytes() == unwritten.tobytes():
        return False
    _fill_between(dataset, before, padded, padding, what)
    return True


def _fill_between(
    dataset: h5py.Dataset, inner: Shape, outer: Shape, value: Array, what: str
) -> None:
    """Write `value` to the cells that lie inside the shape `outer` but not inside `inner`."""
    for axis in range(len(inner)):
        gap = (*whole(inner[:axis]), range(inner[axis], outer[axis]), *whole(outer[axis + 1 :]))
        for unit in grid_of(dataset).overlaps(gap):
            put_unit(dataset, unit, np.full([span.size for span in unit], value), what)


def _limit(dataset: h5py.Dataset) -> str | None:
    """Name the type or filter that may change values written to the dataset, if there is one."""
    if dataset.dtype.hasobject or dataset.dtype.subdtype:
        return None
    if not cell_type(dataset.id).is_plain:
        stored = dataset.id.get_type()
        bits = stored.get_precision() if dataset.dtype.kind in "iuf" else None
        return f"{bits} bits a value" if bits else f"a type that differs from {dataset.dtype}"
    name = FilterPipeline.of(dataset.id.get_create_plist()).lossy()
    return name and f"the filter {name}"


def _check_stored(given: Array, stored: Array, what: str) -> None:
    for field in given.dtype.names or ():
        _check_stored(given[field], stored[field], what)
    if not given.dtype.names:
        changed = given != stored
        if given.dtype.kind in "fc":
            changed &= ~(np.isnan(given) & np.isnan(stored))
        if changed.any():
            raise ValueError(
                f"{what}, which would change {given[changed][0]} to {stored[changed][0]}; "
                "save the values as a new variable"
            )


def _encoded_text(block: Array, what: str) -> Array:
    cells, encoded = block.ravel().tolist(), np.empty(block.size, object)
    with suppress(TypeError):  # Where all cells are str, one call encodes them.
        parts = "\0".join(cells).encode(errors="surrogateescape").split(b"\0")
        if len(parts) == len(cells):
            encoded[:] = parts
            return encoded.reshape(block.shape)
    for position, cell in enumerate(cells):
        if not isinstance(cell, str | bytes):
            raise TypeError(f"{what} holds a {type(cell).__name__}, not text")
        if (b"\0" in cell) if isinstance(cell, bytes) else ("\0" in cell):
            raise ValueError(f"{what} holds NUL, which text in HDF5 cannot")
        encoded[position] = cell.encode(errors="surrogateescape") if isinstance(cell, str) else cell
    return encoded.reshape(block.shape)
