"""Writing cells through h5py, for storage that the engine cannot encode.

HDF5 silently clips values to a narrow type, and a filter such as scale-offset may change any cell
of a chunk, also one that is not written. So where the storage is not known to be exact, each
chunk is read back. The file must have no chunk cache, which would answer in place of the filter.
"""

from __future__ import annotations

import h5py
import numpy as np

from slabio.file_formats.hdf5.capacity import ragged_type
from slabio.file_formats.hdf5.pipeline import Pipeline
from slabio.file_formats.hdf5.storage import (
    has_plain_type,
    is_filled,
    netcdf_padding,
    unwritten_value,
)
from slabio.geometry.grid import Grid, Overlap, block_of, inner_of, row_block
from slabio.geometry.index import Array, Shape, as_index, as_key, put, shift, whole


def grid_of(dataset: h5py.Dataset) -> Grid:
    """Return the grid of the units that `put_unit` takes: the chunks, or runs of rows."""
    return Grid.regular(dataset.shape, dataset.chunks or row_block(dataset.shape, 2**16))


def put_unit(dataset: h5py.Dataset, unit: Overlap, block: Array, what: str) -> None:
    """Write `block` to its cells. `what` names the file and the variable in an error."""
    box = grid_of(dataset).box(block_of(unit))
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
    if dataset.dtype == "S1" and has_plain_type(dataset):
        _put_characters(dataset, [int(index[0]) for index in cells], block)
    elif ragged_type(dataset.dtype) is not None:
        # Assignment would take cells of equal length for one more axis.
        dataset.write_direct(np.asarray(block, dataset.dtype, order="C"), dest_sel=around)
    else:
        dataset[around] = block


def _put_characters(dataset: h5py.Dataset, corner: list[int], block: Array) -> None:
    """Write without HDF5's conversion, which would replace each of netCDF's characters by NUL."""
    memory = space = dataset.id.get_space()
    if corner:
        memory = h5py.h5s.create_simple(block.shape)
        space.select_hyperslab(tuple(corner), block.shape)
    dataset.id.write(memory, space, np.ascontiguousarray(block), dataset.id.get_type())


def keep_padding(dataset: h5py.Dataset, before: Shape, padded: Shape, what: str) -> bool:
    """Write netCDF's padding value into the cells between the shapes `before` and `padded`.

    netCDF read them as padding while the variable was shorter than its unlimited dimension, and a
    resize must not change that. Return whether anything was written; nothing is if HDF5 fills them
    with the same value.
    """
    if all(map(int.__ge__, before, padded)) or dataset.dtype.hasobject or dataset.dtype.subdtype:
        return False
    padding = netcdf_padding(dataset)
    if is_filled(dataset) and padding.tobytes() == unwritten_value(dataset).tobytes():
        return False
    for axis in range(len(before)):
        gap = (*whole(before[:axis]), range(before[axis], padded[axis]), *whole(padded[axis + 1 :]))
        for unit in grid_of(dataset).overlaps(gap):
            put_unit(dataset, unit, np.full([span.size for span in unit], padding), what)
    return True


def _limit(dataset: h5py.Dataset) -> str | None:
    """Name the type or filter that may change values written to the dataset, if there is one."""
    if dataset.dtype.hasobject or dataset.dtype.subdtype:
        return None
    if not has_plain_type(dataset):
        stored = dataset.id.get_type()
        bits = stored.get_precision() if dataset.dtype.kind in "iuf" else None
        return f"{bits} bits a value" if bits else f"a type that differs from {dataset.dtype}"
    name = Pipeline.of(dataset.id.get_create_plist()).lossy()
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
    encoded = np.empty(block.size, object)
    for position, cell in enumerate(block.ravel().tolist()):
        if not isinstance(cell, str | bytes):
            raise TypeError(f"{what} holds a {type(cell).__name__}, not text")
        if (b"\0" in cell) if isinstance(cell, bytes) else ("\0" in cell):
            raise ValueError(f"{what} holds NUL, which text in HDF5 cannot")
        encoded[position] = cell.encode(errors="surrogateescape") if isinstance(cell, str) else cell
    return encoded.reshape(block.shape)
