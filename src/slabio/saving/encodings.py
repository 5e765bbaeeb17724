"""Using xarray's ``encoding``, which records how a variable was stored in its source file.

It is noted on the items of a save, and their values stay as they are in memory. The planner uses
the notes where they apply to the target.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from slabio.engine.source import MemorySource
from slabio.file_formats.conventions import DEFAULT_FILLS, named_in
from slabio.saving.rounding import RECORDS
from slabio.schema import Schema
from slabio.views import cf, xarrays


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
    for key in (key for key in cf.MISSING if key in encoding):
        markers = cf.markers_in({key: encoding[key]}, schema.dtype)
        if encoding[key] is None:
            found[key] = None
        elif len(markers) and not any(factor in encoding for factor in cf.PACKING):
            found[key] = markers if len(markers) > 1 else markers[0]
        elif key == "_FillValue":
            found[key] = schema.dtype.type(np.nan)
    if not found and "dtype" in encoding and not cf.is_scaled(encoding):
        found |= _keeping_default_fill(variable, schema.dtype)
    if "original_shape" in encoding:
        # Arithmetic drops the encoding, so these values are still as their file had rounded them.
        found |= {key: schema.attrs[key] for key in RECORDS.values() if key in schema.attrs}
    return found


def _keeping_default_fill(variable: Any, dtype: np.dtype[Any]) -> dict[str, Any]:
    """The markers for floats from a file that declared none, where NaN as the fill would harm.

    netCDF4 masks cells that hold netCDF's default fill value, but only while their variable has no
    ``_FillValue``. As ``missing_value``, NaN leaves those cells masked.
    """
    if (default := DEFAULT_FILLS.get(dtype.str[1:])) is None or variable.dtype.kind != "f":
        return {}
    if not xarrays.is_worth_streaming(variable):
        values = variable.to_numpy()
        if not (values == dtype.type(default)).any():
            return {}
        if not np.isnan(values).any():
            return {"_FillValue": None}
    return {"missing_value": dtype.type(np.nan)}


def numeric_dims(variables: Mapping[Any, Any]) -> set[str]:
    """Return the dimensions of numeric variables, which cannot be the length of a string."""
    return {dim for v in variables.values() if v.dtype.kind not in "OSUT" for dim in v.dims}


def characters_of(name: str, variable: Any, numeric: Collection[str]) -> MemorySource | None:
    """Return a text variable as netCDF's character array, or None if it needs no conversion."""
    if variable.dtype.kind not in "OSUT":
        return None
    text = xarrays.encoded(variable)
    is_single = text.dtype == "S1" and "char_dim_name" not in text.encoding
    if is_single and (not text.ndim or text.dims[-1] in numeric):
        return None
    characters = xarrays.as_characters(name, text)
    if characters is None:
        return None
    values, dims = characters.values, tuple(map(str, characters.dims))
    return MemorySource(Schema(values.shape, values.dtype, dims, characters.attrs), values)
