"""Saving xarray's variables: undoing its CF decoding, and reading lazy ones tile by tile."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabio.engine.source import Source
from slabio.geometry.grid import Grid, edges_of
from slabio.geometry.index import Array, Indices, as_key
from slabio.schema import Schema, native
from slabio.views import cf
from slabio.views.times import NOT_A_TIME

_WORTH_STREAMING = 2**20
"""A lazy variable of more bytes than this is not loaded whole."""


def encoded(variable: Any) -> Any:
    """Encode an `xarray.Variable` into a form that files can hold, with xarray's own coders.

    Times go back to the units that they came in, and masked text to its fill value. Numbers stay
    unpacked, so a valid range that was given in packed counts is unpacked too.
    """
    from xarray.conventions import CF_RELATED_DATA

    result, encoding = variable.copy(deep=False), variable.encoding
    # With decode_coords="all", xarray moves these from the attributes to the encoding.
    result.attrs |= {key: encoding[key] for key in CF_RELATED_DATA if key in encoding}
    kind = variable.dtype.kind
    if kind == "O" and variable.size:
        first = variable[(0,) * variable.ndim].values.item()
        if hasattr(first, "calendar"):
            # xarray would count from the first date, which differs between ranks and steps.
            result.encoding.setdefault("units", "seconds since 1970-01-01")
            result = _encoded_times(result)
        else:
            result = _encoded_text(result)
    elif kind in "Mm" and "units" in encoding:
        result = _encoded_times(result)
    if result.dtype.kind in "iuf" and any(key in encoding for key in cf.PACKING):
        stored = native(encoding.get("dtype", result.dtype))
        if packing := cf.Packing.of(Schema((), stored, (), encoding), "the encoding"):
            result.attrs = cf.with_unpacked_limits(result.attrs, packing, result.dtype)
    return result


def _encoded_times(variable: Any) -> Any:
    from xarray.coding.times import CFDatetimeCoder, CFTimedeltaCoder

    coder = CFTimedeltaCoder() if variable.dtype.kind == "m" else CFDatetimeCoder()
    variable = variable.compute().to_base_variable()
    if variable.dtype.kind == "M" and variable.size and np.isnat(variable.values).all():
        # xarray's coder needs a valid date, so it gets one for the units and the calendar alone.
        counted = coder.encode(variable.copy(data=np.zeros(variable.shape, variable.dtype)))
        result = counted.copy(data=np.full(variable.shape, NOT_A_TIME))
    else:
        result = coder.encode(variable)
    if result.dtype.kind == "f":
        return result
    is_missing = result.values == NOT_A_TIME
    if np.dtype(variable.encoding.get("dtype", result.dtype)).kind == "f":
        # Whole numbers that came as floats must stay floats, for later steps may have fractions.
        return result.copy(data=np.where(is_missing, np.nan, result.values))
    if is_missing.any():
        result.attrs["_FillValue"] = NOT_A_TIME
    return result


def _encoded_text(variable: Any) -> Any:
    """Replace NaN and None in text with its fill value, or with empty text."""
    from xarray import Variable

    values, attrs = variable.to_numpy(), variable.attrs
    present = np.asarray(variable.notnull().values)
    markers = {key: variable.encoding[key] for key in cf.MISSING if key in variable.encoding}
    markers = {key: value for key, value in markers.items() if isinstance(value, str | bytes)}
    fill = next(iter(markers.values()), None)
    sample = next(iter(values[present]), fill)
    if not isinstance(sample, str | bytes):
        return variable
    if fill is not None and isinstance(fill, str) == isinstance(sample, str):
        attrs = {**markers, **attrs}
    else:
        fill = sample[:0]
    values = np.where(present, values, np.array(np.asarray(fill).item(), object))
    values = values.astype(bytes) if isinstance(sample, bytes) else values
    return Variable(variable.dims, values, attrs, variable.encoding)


def as_characters(name: str, variable: Any) -> Any:
    """Convert text to the character array that ``to_netcdf`` stores, with one more dimension.

    Return None for text that ``to_netcdf`` stores as strings.
    """
    strings = importlib.import_module("xarray.coding.strings")
    text, encoding = variable.to_base_variable(), variable.encoding
    if text.dtype.kind != "S" and encoding.get("dtype") != "S1":
        return None
    text.attrs = {}
    if text.dtype.kind == "O":
        text = text.copy(data=text.values.astype(str))
    text = strings.EncodedStringCoder().encode(text, name)
    # Decoding strips the padding, which the character dimension of the source still counts.
    width = encoding.get("original_shape", (0,))[-1] if "char_dim_name" in encoding else 0
    text = text.copy(data=text.values.astype(f"S{max(width, text.dtype.itemsize)}"))
    return strings.CharacterArrayCoder().encode(text, name)


def is_worth_streaming(variable: Any) -> bool:
    """Tell whether a variable is large, and its values are still in a file or a dask graph."""
    is_large = variable.dtype.kind in "biufc" and variable.nbytes > _WORTH_STREAMING
    return bool(is_large and not variable._in_memory)


@dataclass(eq=False)
class LazyVariable(Source):
    """A lazy xarray variable, of which each rank reads or computes only the tiles it writes."""

    schema: Schema
    variable: Any

    def read(self, indices: Indices, out: Array) -> None:
        out[...] = self.variable[tuple(map(as_key, indices))].to_numpy()

    def grain(self) -> Grid:
        if self.variable.chunks is None:
            return super().grain()
        edges = (np.unique(edges_of(lengths)) for lengths in self.variable.chunks)
        return Grid(self.schema.shape, tuple(edges))

    def __getstate__(self) -> bytes:
        import cloudpickle  # A dask graph may hold lambdas.

        return bytes(cloudpickle.dumps(vars(self)))

    def __setstate__(self, state: bytes) -> None:
        import cloudpickle

        vars(self).update(cloudpickle.loads(state))
