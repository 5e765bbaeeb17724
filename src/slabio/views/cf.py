"""The CF conventions for packed and missing values."""

from __future__ import annotations

import copy
import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slabio.engine.source import Source
from slabio.errors import FormatError
from slabio.geometry.index import Array
from slabio.schema import Attrs, Schema
from slabio.views.cast import Cast
from slabio.views.mapped import Mapped

PACKING = ("scale_factor", "add_offset", "_Unsigned")
MISSING = ("_FillValue", "missing_value")
VALID = ("valid_min", "valid_max", "valid_range")


@dataclass(frozen=True, eq=False)
class Packing:
    """How a variable's stored values are decoded, as its CF attributes say."""

    what: str
    """The variable's name in error messages."""
    stored: np.dtype[Any]
    signed: np.dtype[Any]
    """The type that the stored bits are read as: `stored`, unless ``_Unsigned`` changes it."""
    scale: Array | None
    offset: Array | None
    missing: tuple[Any, ...]
    """The values that mark a missing cell, in the type `signed`."""

    @classmethod
    def of(cls, schema: Schema, what: str) -> Packing | None:
        """Return the packing of a numeric variable, or None if it has none of the attributes."""
        attrs, stored = schema.attrs, schema.dtype
        if stored.kind not in "iuf" or not any(key in attrs for key in PACKING + MISSING):
            return None
        signed = meant_type(attrs, stored)
        scale, offset = (_factor(attrs, key, what) for key in PACKING[:2])
        markers = [cell for key in MISSING for cell in _numbers(attrs.get(key, ()))]
        found = [_as_stored(marker, stored, signed) for marker in markers]
        return cls(what, stored, signed, scale, offset, tuple(m for m in found if m is not None))

    @property
    def is_scaled(self) -> bool:
        return self.scale is not None or self.offset is not None

    def result_type(self, wants_float: bool) -> np.dtype[Any]:
        """Return the type of the decoded values. With `wants_float`, missing cells can be NaN."""
        factors = [factor.dtype for factor in (self.scale, self.offset) if factor is not None]
        if not factors:
            masks = wants_float and self.missing and self.signed.kind != "f"
            return np.dtype(np.float64) if masks else self.signed
        if any(dtype.kind == "f" for dtype in (self.signed, *factors)):
            return np.result_type(self.signed, *factors)
        if self.missing or wants_float:
            return np.dtype(np.float64)
        return self.signed if self.signed.itemsize == 8 else np.dtype(np.int64)

    def __call__(self, values: Array, out: Array) -> None:
        """Decode the stored `values` into `out`, which may be the same memory."""
        values = values.view(self.signed)
        masks = [values == marker for marker in self.missing] if out.dtype.kind == "f" else []
        if self.is_scaled and out.dtype.kind != "f" and values.size:
            self._check_range(values, out.dtype)
        if not np.may_share_memory(values, out):
            out[...] = values
        with np.errstate(all="ignore"):
            if self.scale is not None:
                out *= self.scale.astype(out.dtype)
            if self.offset is not None:
                out += self.offset.astype(out.dtype)
        for mask in masks:
            if mask.any():
                out[mask] = np.nan

    def _check_range(self, values: Array, result: np.dtype[Any]) -> None:
        scale = 1 if self.scale is None else int(self.scale)
        offset = 0 if self.offset is None else int(self.offset)
        for stored in (int(values.min()), int(values.max())):
            if not np.iinfo(result).min <= stored * scale + offset <= np.iinfo(result).max:
                raise ValueError(
                    f"the stored value {stored} unpacks to {stored * scale + offset}, which "
                    f"{result} cannot hold; pass a float dtype, or decode=False"
                )

    def pack(self, values: Array) -> Array:
        """Return the stored form of decoded values. Packing rounds, and raises on overflow."""
        missing = np.isnan(values) if self.missing and values.dtype.kind == "f" else None
        if self.is_scaled:
            # A double would round the last digits of a 64-bit integer.
            values = values.astype(np.float64 if values.dtype.kind == "f" else np.longdouble)
            with np.errstate(all="ignore"):
                values -= 0 if self.offset is None else self.offset
                values /= 1 if self.scale is None else self.scale
        if missing is not None:
            values = np.where(missing, 0, values)
        try:
            packed = Cast(self.what, exact=not self.is_scaled).to(values, self.signed)
        except ValueError as error:
            if not self.is_scaled or self.signed.kind == "f":
                raise
            ends = np.array([np.iinfo(self.signed).min, np.iinfo(self.signed).max], self.signed)
            replace(self, missing=())(ends, span := np.empty(2))
            raise ValueError(
                f"{error} once packed; this packing holds {span.min():.7g} to {span.max():.7g}"
            ) from None
        if self.is_scaled:
            clash = np.isin(packed, self.missing) & (True if missing is None else ~missing)
            if clash.any():
                raise ValueError(
                    f"{self.what}: a value would be packed as the one that means missing"
                )
        if missing is not None:
            packed[missing] = self.missing[0]
        return packed.view(self.stored)


def meant_type(attrs: Attrs, stored: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type that stored integers are read as, which ``_Unsigned`` may change."""
    kind = {"true": "u", "false": "i"}.get(str(attrs.get("_Unsigned")).lower())
    return np.dtype(f"{kind}{stored.itemsize}") if kind and stored.kind in "iu" else stored


def is_scaled(attrs: Attrs) -> bool:
    """Whether ``scale_factor`` or ``add_offset`` makes the values differ from the stored ones."""
    neutral = {"scale_factor": 1, "add_offset": 0}
    return any(key in attrs and np.any(attrs[key] != value) for key, value in neutral.items())


def _numbers(value: Any) -> Array:
    """Return an attribute as a 1-D array of numbers, which is empty if it is not numeric."""
    array = np.asarray(value).ravel()
    if array.dtype.kind in "US":
        try:
            return array.astype(np.float64)
        except ValueError:
            return np.empty(0)
    return array if array.dtype.kind in "iuf" else np.empty(0)


def markers_in(attrs: Attrs, dtype: np.dtype[Any]) -> Array:
    """Return the values that mark a missing cell, in the type `dtype`."""
    found = [
        _as_stored(m, dtype, dtype) for key in MISSING if key in attrs for m in _numbers(attrs[key])
    ]
    return np.array([marker for marker in found if marker is not None], dtype)


def declared_fill(attrs: Attrs, dtype: np.dtype[Any]) -> Any:
    """Return the value to store for a missing cell: ``_FillValue``, ``missing_value`` or None."""
    for marker in (m for key in MISSING if key in attrs for m in _numbers(attrs[key])):
        if dtype.kind == "f" and np.isnan(marker):
            return dtype.type(np.nan)
        if (held := _as_stored(marker, dtype, meant_type(attrs, dtype))) is not None:
            return held.view(dtype)
    return None


def _factor(attrs: Any, key: str, what: str) -> Array | None:
    if key not in attrs:
        return None
    numbers = _numbers(attrs[key])
    if numbers.size != 1:
        raise FormatError(f"{what}: {key} is {attrs[key]!r}, not a number; pass decode=False")
    return numbers.reshape(())


def _as_stored(marker: Any, stored: np.dtype[Any], signed: np.dtype[Any]) -> Any:
    """Return a missing value as a cell holds it; None if no cell can, or if it is NaN."""
    for dtype in (signed, stored):
        try:
            value = Cast("", exact=dtype.kind != "f").to(np.asarray(marker), dtype)
        except ValueError:
            continue
        return None if np.isnan(value) else value.view(signed)[()]
    return None


def decoded(source: Source, what: str, dtype: Any = None) -> Source:
    """Return the source unpacked and masked as its CF attributes say, and without them.

    Integers that are not scaled stay integers and keep their missing values, unless `dtype` asks
    for floats. If cells may have become NaN, the schema's `fill_value` is NaN.
    """
    if not source.schema.attrs:
        return source
    try:
        decoding = _decoding(source.schema, dtype is not None and np.dtype(dtype).kind in "fc")
    except FormatError as error:
        raise FormatError(f"{what}{error}") from None
    if decoding is None:
        return source
    schema, packing = decoding
    if packing.is_scaled or packing.missing or schema.dtype != packing.stored:
        return Mapped(schema, source, packing)
    # The files of a series keep sharing one schema, so that work cached by schema is done once.
    unchanged = copy.copy(source)
    unchanged.schema = schema
    return unchanged


@functools.lru_cache(maxsize=64)
def _decoding(schema: Schema, wants_float: bool) -> tuple[Schema, Packing] | None:
    """Return the decoded schema and the packing, or None if decoding changes nothing.

    It is cached, because the files of a series share their schemas.
    """
    packing = Packing.of(schema, "")
    if packing is None:
        return None
    result = packing.result_type(wants_float)
    is_masked = result.kind == "f" and declared_fill(schema.attrs, schema.dtype) is not None
    if not (packing.is_scaled or packing.missing or is_masked) and result == schema.dtype:
        return None
    attrs = {key: value for key, value in schema.attrs.items() if key not in PACKING}
    for key in MISSING:
        markers = [
            _as_stored(m, schema.dtype, packing.signed) for m in _numbers(attrs.get(key, ()))
        ]
        if result.kind == "f":
            attrs.pop(key, None)
        elif markers and result != schema.dtype and None not in markers:
            attrs[key] = np.array(markers, result).squeeze()[()]
    if result != schema.dtype or packing.is_scaled:
        attrs = with_unpacked_limits(attrs, packing, result)
    elif result.kind != "f":
        return None
    fill = result.type(np.nan) if is_masked else None
    return replace(schema, dtype=result, attrs=attrs, fill_value=fill), packing


def with_unpacked_limits(attrs: Attrs, packing: Packing, result: np.dtype[Any]) -> dict[str, Any]:
    """Return `attrs` with the valid range unpacked; a packed range would mask good values."""
    flipped = packing.scale is not None and packing.scale < 0
    unpacked = {key: value for key, value in attrs.items() if key not in VALID}
    for key in (key for key in VALID if key in attrs):
        limits = np.asarray(attrs[key])
        if limits.dtype.kind not in ("iuf" if packing.stored.kind == "f" else "iu"):
            unpacked[key] = attrs[key]
            continue
        out = np.empty(limits.shape, result)
        if packing.signed != packing.stored:
            limits = limits.astype(packing.signed)
        replace(packing, signed=limits.dtype, missing=())(limits, out)
        name = (
            {"valid_min": "valid_max", "valid_max": "valid_min"}.get(key, key) if flipped else key
        )
        unpacked[name] = np.sort(out) if out.ndim else out[()]
    return unpacked
