"""Converting attributes between JSON and plain Python values, with xarray's conventions."""

from __future__ import annotations

import base64
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from slabio.file_formats.zarr.nodes import Json
from slabio.schema import Attrs

DIMENSIONS = "_ARRAY_DIMENSIONS"
"""The attribute that names the dimensions in version 2."""
FILL = "_FillValue"


def to_json(attrs: Attrs, where: str) -> Json:
    result = {}
    for name, value in attrs.items():
        if not isinstance(name, str) or not name or name == DIMENSIONS:
            raise ValueError(f"{where}: {name!r} cannot be the name of an attribute")
        try:
            result[name] = _plain(value)
        except (TypeError, ValueError, RecursionError) as error:
            raise TypeError(f"{where}: the attribute {name!r} cannot be stored: {error}") from error
    return result


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "Mm":
            value = value.astype(str)
        value = value.tolist()
    if isinstance(value, bytes | str):
        return _unicode(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _plain(item) for key, item in value.items()}
    if value is None or isinstance(value, int | float):
        return value
    raise TypeError(f"JSON has no form for {type(value).__name__}")


def _unicode(text: bytes | str) -> str:
    """Return text as valid Unicode, which JSON requires. Bytes that are not UTF-8 count as Latin-1.

    h5py gives such bytes, which older files have, as lone surrogates.
    """
    data = text.encode(errors="surrogateescape") if isinstance(text, str) else text
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("latin-1")


def marker_to_json(marker: np.generic) -> Any:
    """Encode ``_FillValue`` for version 3, where xarray wants a float as a double in base 64."""

    def text(number: float) -> str:
        return base64.standard_b64encode(struct.pack("<d", number)).decode()

    value: Any = marker.item()
    if isinstance(value, complex):
        return [text(value.real), text(value.imag)]
    return text(value) if isinstance(value, float) else value


def marker_from_json(value: Any, dtype: np.dtype[Any]) -> Any:
    """Decode ``_FillValue`` to the variable's type. A value that does not fit stays as it is."""

    def number(item: Any) -> Any:
        if isinstance(item, str) and len(item) == 12 and item.endswith("="):
            return struct.unpack("<d", base64.standard_b64decode(item))[0]
        return item

    try:
        if dtype.kind == "c" and isinstance(value, list):
            return dtype.type(complex(*map(number, value)))
        if dtype.kind == "f" and isinstance(value, str | int | float):
            with np.errstate(over="raise"):
                return dtype.type(number(value))
        if dtype.kind in "biu" and isinstance(value, int) and dtype.type(value) == value:
            return dtype.type(value)
    except (ValueError, TypeError, ArithmeticError, struct.error):
        pass
    return value
