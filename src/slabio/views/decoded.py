"""Views that change a variable's values and keep their meaning: decoded, cast, marked anew."""

from __future__ import annotations

import functools
from contextlib import suppress
from typing import Any

import numpy as np

from slabio.cf import missing
from slabio.cf.casts import Cast, cast_attrs, meant_type, parse_dtype
from slabio.cf.packing import PACKING, Packing, with_unpacked_limits
from slabio.engine.source import Source, with_schema
from slabio.errors import FormatError
from slabio.geometry.index import Array
from slabio.schema import Schema
from slabio.structs import dataclass, replace
from slabio.views.mapped import Mapped


def decoded(source: Source, what: str, dtype: Any = None) -> Source:
    """Return the source unpacked as its CF attributes say, and without them.

    Missing floats become NaN, and the schema's `fill_value` then is NaN. Integers that are not
    scaled stay integers and keep their markers, unless `dtype` asks for floats.
    """
    schema = source.schema
    if schema.dtype.kind not in "iuf":
        return source
    wanted = None if dtype is None or np.dtype(dtype).kind not in "fc" else np.finfo(dtype).dtype
    try:
        result, packing = _decoding(schema, wanted)
    except FormatError as error:
        raise FormatError(f"{what}{error}") from None
    return with_schema(source, result) if packing is None else Mapped(result, source, packing)


@functools.lru_cache(maxsize=64)
def _decoding(schema: Schema, wanted: np.dtype[Any] | None) -> tuple[Schema, Packing | None]:
    """Return the decoded schema, and the packing if any value changes.

    It is cached so that the files of a series, which share a schema, share the decoded one too.
    """
    if (packing := Packing.of(schema, "")) is None:
        return replace(schema, is_decoded=True), None
    result = packing.result_type(wanted is not None)
    if wanted is not None and not packing.is_scaled and result != packing.signed:
        result = np.promote_types(packing.signed, wanted)
    is_float, is_recoded = result.kind == "f", packing.is_scaled or result != schema.dtype
    attrs, fill = dict(schema.attrs), schema.fill_value
    if is_recoded:
        attrs, fill = with_unpacked_limits(attrs, packing, result), None
    for key in [key for key in missing.MISSING if key in attrs and (is_float or is_recoded)]:
        del attrs[key]
        if is_float:
            fill = result.type(np.nan)
        elif len(markers := missing.markers_in(_only(key, schema), schema.dtype)):
            attrs[key] = markers.view(result).squeeze()[()]
    keeps_markers = not is_float and packing.is_scaled and packing.missing
    implied = missing.default_fill(result) if keeps_markers else None
    new = replace(
        schema,
        dtype=result,
        attrs={key: value for key, value in attrs.items() if key not in PACKING},
        fill_value=result.type(np.nan) if is_float and packing.missing else fill,
        implied_fill=implied if is_recoded or is_float else schema.implied_fill,
        is_decoded=True,
    )
    return new, packing if is_recoded or (is_float and packing.missing) else None


def _only(key: str, schema: Schema) -> dict[str, Any]:
    """Return the attributes with `key` as the only one that declares markers."""
    return {k: v for k, v in schema.attrs.items() if k == key or k not in missing.MISSING}


def cast(source: Source, dtype: Any, what: str, *, exact: bool = False) -> Source:
    """Return `source` with its values cast to `dtype`. None keeps the type."""
    if dtype is None or (new := parse_dtype(dtype)) == source.schema.dtype:
        return source
    schema, function, implied = source.schema, Cast(what, exact), None
    function.check_types(schema.dtype, new)
    if schema.is_decoded and new.kind in "fc" and (markers := missing.markers_of(schema)):
        attrs = {key: value for key, value in schema.attrs.items() if key not in missing.MISSING}
        attrs, fill = cast_attrs(attrs, schema.dtype, new, what), new.type(np.nan)
        schema = replace(schema, dtype=new, attrs=attrs, fill_value=fill, implied_fill=None)
        return Mapped(schema, source, functools.partial(_cast_with_nan, function, markers))
    if (marker := missing.implied_marker(schema)) is not None and new.kind in "iuf":
        with suppress(ValueError):  # The cast then refuses any cell that holds the marker.
            implied = Cast(what).to(np.asarray(marker), new)[()]
    attrs = cast_attrs(schema.attrs, schema.dtype, new, what)
    fill = new.type(np.nan) if new.kind == "f" and schema.is_masked else None
    schema = replace(schema, dtype=new, attrs=attrs, fill_value=fill, implied_fill=implied)
    return Mapped(schema, source, function)


def _cast_with_nan(function: Cast, markers: tuple[Any, ...], values: Array, out: Array) -> None:
    mask = missing.marked(values, markers)
    function(values if mask is None else np.where(mask, 0, values), out)
    if mask is not None:
        out[mask] = np.nan


@dataclass(frozen=True, eq=False)
class _Marking:
    """Puts `fill` into the cells that hold one of `markers` or lie outside the `valid` range."""

    fill: Any
    markers: tuple[Any, ...]
    valid: missing.ValidRange | None = None

    def __call__(self, values: Array, out: Array) -> None:
        found = missing.marked(values, self.markers)
        invalid = None if self.valid is None else self.valid.excludes(values)
        out[...] = values
        for mask in (found, invalid):
            if mask is not None:
                out[mask] = self.fill


def declared(source: Source) -> Source:
    """Return the source with all its markers in its attributes, for readers that know no others."""
    schema = source.schema
    if (implied := missing.implied_marker(schema)) is None:
        return source
    result = replace(schema, implied_fill=None)
    if "missing_value" in schema.attrs and (fill := missing.fill_of(result)) is not None:
        # xarray cannot write a variable whose ``_FillValue`` and ``missing_value`` differ.
        return Mapped(result, source, _Marking(fill, (implied,)))
    return with_schema(source, replace(result, attrs={**schema.attrs, "_FillValue": implied}))


def with_invalid_marked(source: Source) -> Source:
    """Return the source with ``_FillValue`` in every cell that netCDF4-python would mask."""
    schema = source.schema
    attrs, dtype = schema.attrs, schema.dtype
    if dtype.kind not in "iuf" or dtype.str[1:] not in missing.DEFAULT_FILLS:
        return source
    meant, valid = meant_type(attrs, dtype), missing.ValidRange.of(attrs, dtype)
    if "_FillValue" in attrs:
        marker = missing.fill_of(schema)
    elif schema.implied_fill is None and meant == dtype:
        marker = missing.default_fill(dtype)
    else:
        marker = missing.implied_marker(schema)
    if marker is None and valid is not None:
        # In bytes and under _Unsigned the default fill value is data, so take an invalid value.
        ends = np.array([np.iinfo(meant).max, np.iinfo(meant).min], meant).view(dtype)
        marker = next(iter(ends[valid.excludes(ends)]), None)
    if marker is None:
        return source
    schema = replace(schema, attrs={**attrs, "_FillValue": marker})
    if valid is None:
        return with_schema(source, schema)
    return Mapped(schema, source, _Marking(marker, (), valid))
