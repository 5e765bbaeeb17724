"""Saving xarray's variables: undoing its CF decoding, and reading lazy ones tile by tile.

A variable's ``encoding`` records how it was stored in its source file. What of that still fits the
values in memory is noted for the planner, which uses it where it applies to the target.
"""

from __future__ import annotations

import importlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from slabio.cf.casts import ROUNDING_RECORDS
from slabio.cf.missing import MISSING, default_fill, markers_in
from slabio.cf.packing import PACKING, Packing, with_unpacked_limits
from slabio.cf.references import named_in
from slabio.cf.times import NOT_A_TIME
from slabio.engine.source import MemorySource, SentByValue
from slabio.file_formats.encodings import codec_fields
from slabio.geometry.grid import Grid, edges_of
from slabio.geometry.index import Array, Indices, Shape, as_key
from slabio.schema import Encoding, Schema, native
from slabio.structs import dataclass

_WORTH_STREAMING = 2**20
"""A lazy variable of more bytes than this is not loaded whole."""
_STORAGE_KEYS = (
    *("chunksizes", "zlib", "zstd", "blosc", "compression", "fletcher32"),
    *("chunks", "shards", "compressors", "compressor"),
)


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
    if result.dtype.kind in "iuf" and any(key in encoding for key in PACKING):
        stored = native(encoding.get("dtype", result.dtype))
        if packing := Packing.of(Schema((), stored, (), encoding), "the encoding"):
            result.attrs = with_unpacked_limits(result.attrs, packing, result.dtype)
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
    markers = {key: variable.encoding[key] for key in MISSING if key in variable.encoding}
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


def with_encoded_bounds(dataset: Any) -> Any:
    """Return a shallow copy of a dataset in which bounds are encoded in their times' units."""
    dataset = dataset.copy(deep=False)
    for time in dataset.variables.values():
        for name in named_in({**time.encoding, **time.attrs}, "bounds", "climatology"):
            bounds = dataset.variables.get(name)
            if bounds is not None and time.dtype.kind in "MO" and bounds.dtype.kind in "MO":
                own = {k: v for k, v in bounds.encoding.items() if k not in ("units", "calendar")}
                shared = {k: v for k, v in time.encoding.items() if k in ("units", "calendar")}
                bounds.encoding = own | shared
    return dataset


def without_foreign_coordinates(array: Any, dataset: Any) -> Any:
    """Drop from `array` the coordinates that its file listed for other variables only.

    xarray attaches each coordinate to every variable whose dimensions allow it.
    """
    if "coordinates" not in array.encoding:
        return array
    listed = {n for v in dataset.variables.values() for n in named_in(v.encoding, "coordinates")}
    foreign = listed - {*named_in(array.encoding, "coordinates"), *array.dims}
    return array.drop_vars([name for name in array.coords if name in foreign])


def encoded_attrs(variable: Any, schema: Schema) -> dict[str, Any]:
    """Return the attributes that ``to_netcdf`` would restore, if they fit unpacked values."""
    encoding = variable.encoding
    found: dict[str, Any] = {}
    if schema.dtype.kind != "f":
        return {}
    for key in (key for key in MISSING if key in encoding):
        markers = markers_in({key: encoding[key]}, schema.dtype)
        if encoding[key] is None:
            found[key] = None
        elif len(markers) and not any(factor in encoding for factor in PACKING):
            found[key] = markers if len(markers) > 1 else markers[0]
        elif key == "_FillValue":
            found[key] = schema.dtype.type(np.nan)
    if "original_shape" in encoding:
        # Arithmetic drops the encoding, so these values are still as their file had rounded them.
        found |= {key: schema.attrs[key] for key in ROUNDING_RECORDS if key in schema.attrs}
    return found


def storage_in(variable: Any, schema: Schema) -> Encoding | None:
    """Return the chunks and the codec that a variable's ``encoding`` names, if it names any."""
    given = variable.encoding
    if given.keys().isdisjoint(_STORAGE_KEYS):
        return None
    chunks = None if given.get("contiguous") else given.get("chunksizes") or given.get("chunks")
    shards, ndim = given.get("shards"), schema.ndim
    # Only the preferred chunks name their dimensions, and so survive a transpose or a selection.
    dims = tuple(map(str, given.get("preferred_chunks") or ()))
    chunks = (chunks,) * ndim if isinstance(chunks, int) else chunks
    if chunks is None or len(chunks) != len(dims):
        dims = schema.dims
    chunks, shards = (_lengths(lengths, len(dims)) for lengths in (chunks, shards))
    if "compressors" in given or "compressor" in given:
        from slabio.file_formats.zarr.codecs import known_filters

        listed = given.get("compressors", given.get("compressor")) or ()
        listed = listed if isinstance(listed, tuple | list) else [listed]
        codecs = known_filters([*(given.get("filters") or ()), *listed], schema.dtype.itemsize)
        fields = {} if listed == ["auto"] else {"compression": "none", **codec_fields(codecs)}
    else:
        fields = _netcdf_codec(given)
    return Encoding(schema.dtype, dims, chunks, shards=shards, **fields)


def _lengths(given: Any, ndim: int) -> Shape | None:
    """Return the shape of chunks or shards, unless it is not a positive length for each axis."""
    fits = isinstance(given, tuple | list) and len(given) == ndim
    if fits and all(isinstance(n, int | np.integer) and n > 0 for n in given):
        return tuple(map(int, given))
    return None


def _netcdf_codec(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of an `Encoding` for the keys of xarray's netcdf4 and h5netcdf engines."""
    flags = (key for key in ("zlib", "zstd", "blosc", "szip", "bzip2") if given.get(key))
    name, blosc = given.get("compression") or next(flags, None), given.get("blosc")
    fields: dict[str, Any] = {"checksum": bool(given.get("fletcher32"))}
    if name is None:
        return fields
    name = str(blosc.get("compressor", name) if isinstance(blosc, Mapping) else name)
    level = given.get("complevel") or given.get("compression_opts")
    level = int(level) if isinstance(level, int | np.integer) else None
    if name.startswith("blosc"):
        shuffle = blosc.get("shuffle") if isinstance(blosc, Mapping) else given.get("blosc_shuffle")
        compressor = name.removeprefix("blosc").lstrip("_") or "lz4"
        inner = "blosclz" if compressor == "lz" else compressor, 1 if shuffle is None else shuffle
        return fields | {"compression": "blosc", "level": level, "blosc": inner}
    compression = name if name in ("zstd", "lzf") else "gzip"
    level = level if name in ("zlib", "gzip", "zstd") else None
    return fields | {"compression": compression, "level": level, "shuffle": given.get("shuffle")}


def implied_fill(variable: Any) -> Any:
    """Return netCDF's default fill value if it marks cells of a variable that xarray has read.

    xarray leaves it in place, where a save would take it for data.
    """
    encoding, dtype = variable.encoding, native(variable.dtype)
    is_as_stored = "dtype" in encoding and not any(k in encoding for k in (*PACKING, "_FillValue"))
    # Only netCDF's engines record the shape. The fill value of floats is no data in any format.
    is_netcdf = dtype.kind == "f" or "original_shape" in encoding
    fill = default_fill(native(encoding["dtype"])) if is_as_stored and is_netcdf else None
    return (
        dtype.type(fill)
        if fill is not None and np.can_cast(fill.dtype, dtype) and dtype.kind in "iuf"
        else None
    )


def numeric_dims(variables: Mapping[Any, Any]) -> set[str]:
    """Return the dimensions of numeric variables, which cannot be the length of a string."""
    return {dim for v in variables.values() if v.dtype.kind not in "OSUT" for dim in v.dims}


def characters_of(name: str, variable: Any, numeric: Collection[str]) -> MemorySource | None:
    """Return text as the character array that ``to_netcdf`` stores, with one more dimension.

    Return None for numbers, for single characters, and for text that is stored as strings.
    """
    if variable.dtype.kind not in "OSUT":
        return None
    text, encoding = encoded(variable).to_base_variable(), variable.encoding
    is_single = text.dtype == "S1" and "char_dim_name" not in encoding
    if is_single and (not text.ndim or text.dims[-1] in numeric):
        return None
    if text.dtype.kind != "S" and encoding.get("dtype") != "S1":
        return None
    strings = importlib.import_module("xarray.coding.strings")
    text.attrs = {}
    if text.dtype.kind == "O":
        text = text.copy(data=text.values.astype(str))
    text = strings.EncodedStringCoder().encode(text, name)
    # Decoding strips the padding, which the character dimension of the source still counts.
    width = encoding.get("original_shape", (0,))[-1] if "char_dim_name" in encoding else 0
    text = text.copy(data=text.values.astype(f"S{max(width, text.dtype.itemsize)}"))
    text = strings.CharacterArrayCoder().encode(text, name)
    values, dims = text.values, tuple(map(str, text.dims))
    return MemorySource(Schema(values.shape, values.dtype, dims, text.attrs), values)


def is_worth_streaming(variable: Any) -> bool:
    """Tell whether a variable is large, and its values are still in a file or a dask graph."""
    is_large = variable.dtype.kind in "biufc" and variable.nbytes > _WORTH_STREAMING
    return bool(is_large and not variable._in_memory)


@dataclass(eq=False)
class LazyVariable(SentByValue):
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
