"""Converting attributes between HDF5 and plain Python values."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5a

from slabio.cf.missing import DEFAULT_FILLS
from slabio.file_formats.base import MEANING_ATTRS
from slabio.file_formats.hdf5.types import cell_type, ragged_type, with_true_byte_order
from slabio.geometry.index import Array
from slabio.schema import Attrs

RESERVED = frozenset(
    {
        "DIMENSION_LABELS",
        "DIMENSION_LIST",
        "REFERENCE_LIST",
        "_NCProperties",
        "_Netcdf4Coordinates",
        "_Netcdf4Dimid",
        "_nc3_strict",
    }
)
"""The attributes that describe dimensions. On a scale, ``CLASS`` and ``NAME`` do so too."""
_ESCAPED_BYTE = r"[\udc80-\udcff]"
"""Matches the surrogates that h5py puts in place of bytes that are not valid UTF-8."""
_LONGEST_NAME = 2**16 - 2
_UNSTORABLE = r"[\0\ud800-\udfff]"


def text_of(value: bytes) -> str | bytes:
    """Decode UTF-8, or return the bytes if they are not valid in it."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return bytes(value)


def attr_names(node: Any) -> list[bytes]:
    """Return the attribute names of an object's id, in the order of creation if that is kept."""
    names: list[bytes] = []
    if count := h5a.get_num_attrs(node):
        is_ordered = count > 1 and node.get_create_plist().get_attr_creation_order()
        index = h5py.h5.INDEX_CRT_ORDER if is_ordered else h5py.h5.INDEX_NAME
        h5a.iterate(node, names.append, index_type=index)
    return names


def values_of(attribute: h5a.AttrID) -> Any:
    """Return an attribute as an array, with text as bytes; `h5py.Empty` if it has no dataspace."""
    dtype, in_memory, _ = cell_type(attribute)
    if (shape := attribute.shape) is None:
        return h5py.Empty(dtype)
    attribute.read(values := np.zeros(shape, dtype), in_memory)
    return with_true_byte_order(values, dtype.base) if dtype.hasobject else values


class Attributes(NamedTuple):
    """The attributes of an object, by what they are to slabio."""

    plain: dict[Any, Any]
    reserved: dict[str, Any]
    """Those that describe dimensions. Only those of the scales and the labels have their values."""
    opaque: tuple[str, ...]
    """The names of references, which mean nothing in another file, and of types NumPy lacks."""


def read_attrs(node: Any, *, netcdf: bool) -> Attributes:
    """Return the attributes of the object with the id `node`."""
    attrs: dict[Any, Any] = {}
    reserved: dict[Any, Any] = {}
    opaque: list[Any] = []
    for stored in attr_names(node):
        if (name := text_of(stored)) in RESERVED and not stored.startswith(b"DIMENSION_"):
            reserved[name] = None
            continue
        try:
            value = values_of(h5a.open(node, stored))
        except (TypeError, ValueError, OSError):
            if name in MEANING_ATTRS:
                raise  # Without it the values would be wrong.
            opaque.append(name)
            continue
        if name in RESERVED:
            reserved[name] = value
        elif (value := _plain(value, netcdf, name)) is not None:
            attrs[name] = value
        else:
            opaque.append(name)
    if isinstance(attrs.get("CLASS"), str) and attrs["CLASS"] == "DIMENSION_SCALE":
        reserved["CLASS"], reserved["NAME"] = attrs.pop("CLASS"), attrs.pop("NAME", "")
    return Attributes(attrs, reserved, tuple(opaque))


def _plain(values: Any, netcdf: bool, name: str | bytes) -> Any:
    """Convert the result of `values_of` to a plain value, or to None if it holds references."""
    dtype = values.dtype
    if isinstance(values, h5py.Empty):
        return "" if dtype.kind in "SO" else np.empty(0, dtype)
    if netcdf and values.shape == (1,):
        values = values.reshape(())
    if dtype.kind == "S" or (dtype.hasobject and h5py.check_string_dtype(dtype)):
        if values.ndim:
            return [_plain(values[row, ...], False, name) for row in range(len(values))]
        if dtype.hasobject:
            return values.item().decode(errors="surrogateescape")
        return values.item() if name == "_FillValue" else text_of(values.item())
    if dtype.hasobject and ((inner := ragged_type(dtype)) is None or inner.hasobject):
        return None
    return values if values.ndim else values[()]


def is_same_attr(a: Any, b: Any) -> bool:
    """Tell whether two plain attributes have the same type, shape and bits."""
    if type(a) is not type(b):
        return False
    if isinstance(a, np.ndarray) and a.dtype.kind == "O":
        return a.shape == b.shape and all(map(is_same_attr, a.flat, b.flat))
    if isinstance(a, list):
        return len(a) == len(b) and all(map(is_same_attr, a, b))
    if isinstance(a, np.ndarray | np.generic):
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return False
        if fields := a.dtype.names:  # The padding between them holds anything.
            pair: list[Any] = [a, b]
            return all(is_same_attr(pair[0][field], pair[1][field]) for field in fields)
        return bool(a.tobytes() == b.tobytes())
    return bool(a == b)


def check_name(name: Any, of: str) -> None:
    """Refuse a name that HDF5 would cut short, or could not encode."""
    is_text = isinstance(name, str) and name
    if not is_text or (not name.isprintable() and re.search(_UNSTORABLE, name)):
        rule = "HDF5 takes Unicode text that is not empty and has no NUL"
    elif (size := len(name.encode())) > _LONGEST_NAME:
        rule = f"it has {size} bytes, and HDF5's limit is {_LONGEST_NAME}"
    else:
        return
    raise ValueError(f"{name!r:.100} cannot be the name of {of}: {rule}")


def create_attr(node: h5py.HLObject, name: str, values: Array) -> None:
    """Add an attribute that `node` lacks, at a fraction of the cost of h5py's ``attrs``."""
    is_tagged = values.dtype.metadata or values.dtype.names  # Equal types may then still differ.
    create = _types_for.__wrapped__ if is_tagged else _types_for
    (stored, in_memory), space = create(values.dtype), h5py.h5s.create_simple(values.shape)
    h5a.create(node.id, name.encode(), stored, space).write(values, in_memory)


@functools.lru_cache(maxsize=64)
def _types_for(dtype: np.dtype[Any]) -> tuple[h5py.h5t.TypeID, h5py.h5t.TypeID]:
    return h5py.h5t.py_create(dtype, logical=True), h5py.h5t.py_create(dtype)


def write_attrs(node: h5py.HLObject, attrs: Attrs, *, netcdf: bool) -> None:
    for name, value in attrs.items():
        check_name(name, "an attribute")
        is_scale_mark = name == "CLASS" and isinstance(value, str) and value == "DIMENSION_SCALE"
        if name in RESERVED or is_scale_mark:
            raise ValueError(f"{name!r} cannot be the name of an attribute: it marks dimensions")
        try:
            stored = storable(value, netcdf)
            is_plain = isinstance(stored, np.ndarray | np.bytes_) and stored.dtype.kind in "iufS"
            if is_plain and stored.size and not h5a.exists(node.id, name.encode()):
                create_attr(node, name, np.asarray(stored, order="C"))
            else:
                node.attrs[name] = stored
        except (TypeError, ValueError) as error:
            raise TypeError(f"the attribute {name!r} cannot be stored: {error}") from error


def storable(value: Any, netcdf: bool) -> Any:
    """Convert an attribute to a value that h5py stores; raise `TypeError` if netCDF cannot."""
    if isinstance(value, str) and not value.isascii() and re.search(_ESCAPED_BYTE, value):
        value = value.encode(errors="surrogateescape")
    if isinstance(value, str | bytes):
        if not netcdf:
            return str(value) if isinstance(value, str) else np.bytes_(value)
        # netCDF's char attributes are scalars of fixed length.
        data = value.encode() if isinstance(value, str) else value
        return np.bytes_(data) if data else h5py.Empty("S1")
    if isinstance(value, list) and value and all(isinstance(v, str | bytes) for v in value):
        texts = [v if isinstance(v, bytes) else v.encode(errors="surrogateescape") for v in value]
        return np.array(texts, h5py.string_dtype())
    is_integers = isinstance(value, list) and value and all(type(v) is int for v in value)
    if is_integers and min(value) >= 0 and 2**63 <= max(value) < 2**64:
        value = np.array(value, np.uint64)  # Beside a small integer, NumPy would make them floats.
    if value is None or isinstance(value, Mapping) or _is_mixed(value):
        import json

        # Zarr's attributes may be any JSON; HDF5 has no type for these but their text.
        return storable(json.dumps(value, ensure_ascii=False), netcdf)
    array = np.asarray(value)
    if array.dtype.kind in "UT" or (array.size and isinstance(array.flat[0], str)):
        return np.array(array.tolist(), h5py.string_dtype())
    if not netcdf:
        return array
    if array.dtype.kind == "S" and array.ndim == 1:
        return np.array(array.tolist(), h5py.string_dtype())
    if array.dtype.kind == "b":
        array = array.astype(np.int8)
    if array.ndim > 1 or array.dtype.str[1:] not in DEFAULT_FILLS:
        raise TypeError(f"netCDF has no attributes of {array.dtype} in {array.ndim} dimensions")
    return array.reshape(-1) if array.size else h5py.Empty(array.dtype)


def _is_mixed(value: Any) -> bool:
    """Tell whether a list would change as one array: ragged, nested, or text among numbers."""
    if not isinstance(value, list | tuple):
        return False
    cells = np.array(value, dtype=object).ravel()
    numbers = all(isinstance(cell, int | float | complex | np.number | np.bool_) for cell in cells)
    if numbers:
        # Among floats, or integers of the other signedness, NumPy would round a large integer.
        pairs = zip(cells, np.asarray(value).ravel().tolist(), strict=True)
        return any(isinstance(cell, int) and cell != held for cell, held in pairs)
    return not all(isinstance(cell, str) for cell in cells)
