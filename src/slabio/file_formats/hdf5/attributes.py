"""Converting attributes between HDF5 and plain Python values."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from slabio.cf.missing import DEFAULT_FILLS
from slabio.file_formats.base import MEANING_ATTRS
from slabio.file_formats.hdf5.types import with_true_byte_order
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
_ESCAPED_BYTE = re.compile(r"[\udc80-\udcff]")
"""Matches the surrogates that h5py puts in place of bytes that are not valid UTF-8."""
_LONGEST_NAME = 2**16 - 2
_UNSTORABLE = re.compile(r"[\0\ud800-\udfff]")


def text_of(value: bytes) -> str | bytes:
    """Decode UTF-8, or return the bytes if they are not valid in it."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return bytes(value)


def read_attrs(
    node: h5py.HLObject, *, netcdf: bool, opaque: list[str] | None = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the user's attributes, and the reserved ones that describe dimensions.

    References, which mean nothing outside their file, and types that NumPy lacks are left out.
    Their names are added to `opaque`.
    """
    opaque = [] if opaque is None else opaque
    attrs: dict[str, Any] = {}
    reserved: dict[str, Any] = {}
    stored = node.attrs
    for name in stored:
        if name in RESERVED and not name.startswith("DIMENSION_"):
            reserved[name] = None  # Its value is seldom needed, and each costs a call.
            continue
        try:
            value = stored[name]
        except (TypeError, ValueError, OSError):
            if name in MEANING_ATTRS:
                raise  # Without it the values would be wrong.
            opaque.append(name)
            continue
        if name in RESERVED:
            reserved[name] = value
        elif (value := _plain(value, netcdf, name)) is not None:
            is_ragged = isinstance(value, np.ndarray) and value.dtype.hasobject
            attrs[name] = with_true_byte_order(value, value.dtype) if is_ragged else value
        else:
            opaque.append(name)
    if isinstance(attrs.get("CLASS"), str) and attrs["CLASS"] == "DIMENSION_SCALE":
        reserved["CLASS"], reserved["NAME"] = attrs.pop("CLASS"), attrs.pop("NAME", "")
    return attrs, reserved


def _plain(value: Any, netcdf: bool, name: str) -> Any:
    """Convert an attribute from h5py to a plain value, or to None if it holds references."""
    if isinstance(value, h5py.Empty):
        return "" if value.dtype.kind in "SO" else np.empty(0, value.dtype)
    if isinstance(value, np.ndarray):
        if netcdf and value.shape == (1,):
            return _plain(value[0], netcdf, name)
        if value.dtype.kind == "S" or h5py.check_string_dtype(value.dtype):
            return [_plain(item, False, name) for item in value]
        if value.dtype.hasobject and not isinstance(h5py.check_vlen_dtype(value.dtype), np.dtype):
            return None
        if value.dtype.hasobject and any(item.dtype.hasobject for item in value.flat):
            return None
    if isinstance(value, bytes):
        return bytes(value) if name == "_FillValue" else text_of(value)
    if isinstance(value, h5py.Reference) or (isinstance(value, np.void) and value.dtype.hasobject):
        return None
    return value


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
    if not isinstance(name, str) or not name or _UNSTORABLE.search(name):
        rule = "HDF5 takes Unicode text that is not empty and has no NUL"
    elif (size := len(name.encode())) > _LONGEST_NAME:
        rule = f"it has {size} bytes, and HDF5's limit is {_LONGEST_NAME}"
    else:
        return
    raise ValueError(f"{name!r:.100} cannot be the name of {of}: {rule}")


def create_attr(node: h5py.HLObject, name: str, values: Array) -> None:
    """Add an attribute that `node` lacks, at a fraction of the cost of h5py's ``attrs``."""
    stored_type = h5py.h5t.py_create(values.dtype, logical=True)
    space = h5py.h5s.create_simple(values.shape)
    h5py.h5a.create(node.id, name.encode(), stored_type, space).write(values)


def write_attrs(node: h5py.HLObject, attrs: Attrs, *, netcdf: bool) -> None:
    for name, value in attrs.items():
        check_name(name, "an attribute")
        is_scale_mark = name == "CLASS" and isinstance(value, str) and value == "DIMENSION_SCALE"
        if name in RESERVED or is_scale_mark:
            raise ValueError(f"{name!r} cannot be the name of an attribute: it marks dimensions")
        try:
            stored = storable(value, netcdf)
            is_plain = isinstance(stored, np.ndarray | np.bytes_) and stored.dtype.kind in "iufS"
            if is_plain and stored.size and not h5py.h5a.exists(node.id, name.encode()):
                create_attr(node, name, np.asarray(stored, order="C"))
            else:
                node.attrs[name] = stored
        except (TypeError, ValueError) as error:
            raise TypeError(f"the attribute {name!r} cannot be stored: {error}") from error


def storable(value: Any, netcdf: bool) -> Any:
    """Convert an attribute to a value that h5py stores; raise `TypeError` if netCDF cannot."""
    if isinstance(value, str) and _ESCAPED_BYTE.search(value):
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
    if value is None or isinstance(value, Mapping) or _is_mixed(value):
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
