"""Reading and writing one value of an entry as one HDF5 dataset.

An entry is about twenty tiny datasets, so this uses h5py's low-level calls, which cost a fraction
of the high-level ones.
"""

import math
from functools import cache, lru_cache
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5p, h5s, h5t
from numpy.typing import NDArray

from slabio.cache.values import (
    ARRAY,
    CSR,
    DENSE_FORMS,
    KINDS,
    SCALAR_FORMS,
    SPARSE_FORMS,
    Value,
    from_array,
    from_csr,
)

Note = dict[str, Any]
"""What an HDF5 dataset cannot express: a value's ``form``, and the ``dtype`` of a string."""

_COMPACT_BYTES = 1024
"""A dataset of up to this size is stored within its object header."""
_TRUSTED_BYTES = 1 << 20
"""A larger dataset is checked against its stored size before memory is allocated for it."""
_memory_types: dict[bytes, tuple[np.dtype[Any], Any]] = {}


def write_value(group: Any, link: bytes, value: Value) -> Note:
    """Create a dataset in a low-level group, and return the note that reading it back needs."""
    if value.form in SPARSE_FORMS:
        nonzeros, indices, indptr = value.csr()
        dataset = h5py.Dataset(write_array(group, link, nonzeros, large_attributes=True))
        dataset.attrs.update(indices=indices, indptr=indptr, shape=value.shape, sparse=True)
        return {} if value.form == CSR else {"form": value.form}
    note = {} if value.form == ARRAY else {"form": value.form}
    array = value.array()
    if array.dtype.kind in "SU":
        if array.dtype.kind == "U":
            array = _encode_text(array)
        if value.dtype != f"<U{array.itemsize}":
            note["dtype"] = value.dtype
    write_array(group, link, array)
    return note


def read_value(dataset: Any, note: Note) -> Value:
    """Read a low-level dataset, or raise `ValueError` if it is no value."""
    array = read_array(dataset)
    if h5a.exists(dataset, b"sparse") and (attrs := h5py.Dataset(dataset).attrs)["sparse"]:
        form = note.get("form", CSR)
        if form not in SPARSE_FORMS:
            raise ValueError(f"{form!r} is no kind of sparse matrix")
        indices, indptr, shape = (
            np.asarray(attrs[name]).astype(np.int64, casting="same_kind")
            for name in ("indices", "indptr", "shape")
        )
        return from_csr(array, indices, indptr, tuple(shape.tolist()), form)
    form = note.get("form", ARRAY if array.ndim else "0-d")
    if form not in DENSE_FORMS or (form in SCALAR_FORMS and array.size != 1):
        raise ValueError(f"an array of shape {array.shape} is marked as {form!r}")
    if array.dtype.kind == "S":
        array = _decode_text(array, note.get("dtype"))
    return from_array(array, form)


def write_array(
    group: Any, link: bytes, array: NDArray[Any], *, large_attributes: bool = False
) -> Any:
    stored, space = _file_type(array.dtype.str, bool(array.dtype.metadata)), _space(array.shape)
    properties = _properties(0 < array.nbytes <= _COMPACT_BYTES, large_attributes)
    names = None if link.isascii() else utf8_links()
    dataset = h5d.create(group, link, stored, space, dcpl=properties, lcpl=names)
    dataset.write(h5s.ALL, h5s.ALL, array, stored)
    return dataset


def read_array(dataset: Any) -> NDArray[Any]:
    dtype, memory_type = _memory_type(dataset.get_type())
    shape = dataset.get_space().get_simple_extent_dims()
    if shape is None:
        raise ValueError("a dataset has no shape")
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes > _TRUSTED_BYTES:
        # No filter in common use shrinks data more than zstd's 32,768 times.
        ratio = 1 << 15 if dataset.get_create_plist().get_nfilters() else 1
        stored = min(dataset.get_storage_size(), h5py.h5i.get_file_id(dataset).get_filesize())
        if nbytes > stored * ratio:
            raise ValueError(f"a dataset of shape {shape} has only {stored} bytes")
    array = np.zeros(shape, dtype)
    dataset.read(h5s.ALL, h5s.ALL, array, memory_type)
    return array


def utf8_links() -> Any:
    """Return the link creation properties for names in UTF-8."""
    properties = h5p.create(h5p.LINK_CREATE)
    properties.set_char_encoding(h5t.CSET_UTF8)
    return properties


def _encode_text(array: NDArray[Any]) -> NDArray[Any]:
    # GEMSEO takes the width of the text type from that of the bytes, and hashes by it.
    width = array.itemsize // 4
    items = [text.encode("utf-8", "surrogatepass") for text in array.ravel().tolist()]
    if all(item.isascii() for item in items):
        dtype = np.dtype(f"S{width}")
    else:
        dtype = h5py.string_dtype("utf-8", max(width, *map(len, items)))
    return np.array(items, dtype).reshape(array.shape)


def _decode_text(array: NDArray[Any], noted: str | None) -> NDArray[Any]:
    dtype = np.dtype(noted or f"<U{array.itemsize}")
    if dtype.kind == "S":
        return array
    if dtype.kind != "U" or dtype.itemsize > 4 * array.itemsize:
        raise ValueError(f"text of {array.itemsize} bytes is marked as {dtype}")
    items = [item.decode("utf-8", "surrogatepass") for item in array.ravel().tolist()]
    return np.array(items, dtype).reshape(array.shape)


def _memory_type(stored: Any) -> tuple[np.dtype[Any], Any]:
    key = stored.encode()
    if key not in _memory_types:
        dtype = stored.dtype
        if dtype.kind not in KINDS:
            raise ValueError(f"a dataset has the type {dtype}, which a cache does not use")
        _memory_types[key] = dtype, h5t.py_create(dtype)
    return _memory_types[key]


@lru_cache(maxsize=64)
def _file_type(code: str, utf8: bool) -> Any:
    dtype = np.dtype(code)
    return h5t.py_create(h5py.string_dtype("utf-8", dtype.itemsize) if utf8 else dtype)


@lru_cache(maxsize=64)
def _space(shape: tuple[int, ...]) -> Any:
    return h5s.create_simple(shape)


@cache
def _properties(compact: bool, large_attributes: bool) -> Any:
    properties = h5p.create(h5p.DATASET_CREATE)
    properties.set_obj_track_times(False)
    if compact:
        properties.set_layout(h5d.COMPACT)
    if large_attributes:
        # Tracking the order selects the attribute storage that has no 64 KiB limit.
        properties.set_attr_creation_order(h5p.CRT_ORDER_TRACKED)
    return properties
