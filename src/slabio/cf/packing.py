"""Packed values: integers with ``scale_factor`` and ``add_offset``, or with ``_Unsigned``."""

from __future__ import annotations

from typing import Any

import numpy as np

from slabio.cf.casts import Cast, meant_type
from slabio.cf.missing import (
    MISSING,
    VALID,
    default_fill,
    marked,
    markers_in,
    markers_of,
    numbers_in,
)
from slabio.errors import FormatError
from slabio.geometry.index import Array
from slabio.schema import Attrs, Schema
from slabio.structs import dataclass, replace

PACKING = ("scale_factor", "add_offset", "_Unsigned")
_DECLARING = frozenset(PACKING + MISSING)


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
    is_declared: bool = False
    """Whether an attribute names one of them."""

    @classmethod
    def of(cls, schema: Schema, what: str) -> Packing | None:
        """Return the packing of a variable, or None if it is not packed and has no markers."""
        attrs, stored, implied = schema.attrs, schema.dtype, schema.implied_fill
        if stored.kind not in "iuf":
            return None
        if _DECLARING.isdisjoint(attrs):
            marker = None if implied is None else stored.type(implied)
            return None if marker is None else cls(what, stored, stored, None, None, (marker,))
        signed = meant_type(attrs, stored)
        scale, offset = (_factor(attrs, key, what) for key in PACKING[:2])
        is_declared = len(markers_in(attrs, stored)) > 0
        missing = tuple(marker.view(signed) for marker in markers_of(schema))
        return cls(what, stored, signed, scale, offset, missing, is_declared)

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
        if self.is_declared or wants_float:
            return np.dtype(np.float64)
        return self.signed if self.signed.itemsize == 8 else np.dtype(np.int64)

    def __call__(self, values: Array, out: Array) -> None:
        """Decode the stored `values` into `out`, which may be the same memory."""
        values = values.view(self.signed)
        is_float = out.dtype.kind == "f"
        mask = marked(values, self.missing) if is_float or self.is_scaled else None
        if self.is_scaled and not is_float and values.size:
            self._check_range(values if mask is None else np.where(mask, 0, values), out.dtype)
        if not np.may_share_memory(values, out):
            out[...] = values
        if self.is_scaled:
            with np.errstate(all="ignore"):
                if self.scale is not None:
                    out *= self.scale.astype(out.dtype)
                if self.offset is not None:
                    out += self.offset.astype(out.dtype)
        if mask is not None:
            out[mask] = np.nan if is_float else default_fill(out.dtype)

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


def is_scaled(attrs: Attrs) -> bool:
    """Whether ``scale_factor`` or ``add_offset`` makes the values differ from the stored ones."""
    neutral = {"scale_factor": 1, "add_offset": 0}
    return any(key in attrs and np.any(attrs[key] != value) for key, value in neutral.items())


def _factor(attrs: Any, key: str, what: str) -> Array | None:
    if key not in attrs:
        return None
    numbers = numbers_in(attrs[key])
    if numbers.size != 1:
        raise FormatError(f"{what}: {key} is {attrs[key]!r}, not a number; pass decode=False")
    return numbers.reshape(())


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
