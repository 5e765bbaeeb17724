"""Checked casts, which raise instead of wrapping, overflowing or turning NaN into a number."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from slabio.geometry.index import Array
from slabio.schema import Attrs, native
from slabio.structs import dataclass

_NUMBERS = "biufc"
_TEXT = "OUT"
# The attributes that CF requires to have the type of their variable.
_TYPED_ATTRS = ("_FillValue", "missing_value", "valid_min", "valid_max", "valid_range")
ROUNDING_RECORDS = (
    *("_QuantizeBitRoundNumberOfSignificantBits", "_QuantizeBitGroomNumberOfSignificantDigits"),
    *("_QuantizeGranularBitRoundNumberOfSignificantDigits", "least_significant_digit"),
    *("quantization", "quantization_nsb", "quantization_nsd"),
    *("quantization_maximum_absolute_error", "quantization_maximum_relative_error"),
)
"""The attributes that say how values were rounded. netCDF's library rounds new values by them."""


@dataclass(frozen=True)
class Cast:
    """A checked cast. It rounds to the nearest value of the new type, unless it must be `exact`."""

    what: str
    """The name of the values in error messages."""
    exact: bool = False
    remedy: str = "cast it explicitly"
    """The advice in the error for a value that an exact cast would change."""

    def check_types(self, old: np.dtype[Any], new: np.dtype[Any]) -> None:
        """Raise `TypeError` if the types are unrelated, as numbers and text are."""
        if old == new:
            return
        kinds = old.kind + new.kind
        related = any(set(kinds) <= set(family) for family in (_NUMBERS, _TEXT, "S", "M", "m"))
        # netCDF stores byte strings as text.
        if not related and kinds != "SO":
            raise TypeError(f"{self.what}: {old} cannot be cast to {new}")

    def to(self, values: Array, dtype: np.dtype[Any]) -> Array:
        """Return `values` in the type `dtype`, without a copy if they have it already."""
        if values.dtype == dtype:
            return values
        out = np.empty(values.shape, dtype)
        self(values, out)
        return out

    def __call__(self, values: Array, out: Array) -> None:
        """Cast `values` into `out`, or raise `ValueError` naming the first that does not fit."""
        old, new = values.dtype, out.dtype
        self.check_types(old, new)
        if old.kind + new.kind == "SO":
            values = np.char.decode(values, errors="surrogateescape")
        if old.kind == "c" and new.kind != "c":
            self._refuse(values.imag != 0, values, new, "has an imaginary part")
            values, old = values.real, values.real.dtype
        rounded = values
        if new.kind in "biu" and not np.can_cast(old, new):
            rounded = np.rint(values) if old.kind == "f" else values
            self._check_range(rounded, values, new)
        with np.errstate(all="ignore"):
            np.copyto(out, rounded, casting="unsafe")
        if new.kind in "fc" and not np.can_cast(old, new) and np.isinf(out).any():
            self._refuse(np.isinf(out) & ~np.isinf(values), values, new, "is out of its range")
        if (self.exact or new.kind in "SU") and not is_lossless(old, new):
            self._refuse(_differ(values, out), values, new, f"would change; {self.remedy}")

    def _check_range(self, rounded: Array, values: Array, new: np.dtype[Any]) -> None:
        if not rounded.size:
            return
        low, high = (0, 1) if new.kind == "b" else (np.iinfo(new).min, np.iinfo(new).max)
        for extreme in (rounded.min(), rounded.max()):
            if np.isnan(extreme):
                self._refuse(np.isnan(values), values, new, "is not a number")
            # Python's integers compare exactly, whatever the two types.
            if np.isinf(extreme) or not low <= int(extreme) <= high:
                self._refuse(rounded == extreme, values, new, "is out of its range")

    def _refuse(self, wrong: Any, values: Array, new: np.dtype[Any], reason: str) -> None:
        if np.any(wrong):
            value = np.asarray(values)[np.asarray(wrong)].flat[0]
            raise ValueError(f"{self.what}: cannot cast to {new}: the value {value} {reason}")


def is_lossless(old: np.dtype[Any], new: np.dtype[Any]) -> bool:
    """Tell whether `new` holds every value of `old`.

    This is stricter than NumPy, which calls int64 to float64 safe although it drops digits.
    """
    if old.kind in "iu" and new.kind in "fc":
        return bool(old.itemsize * 8 <= np.finfo(new).nmant + 1)
    return new.kind in "OT" or bool(np.can_cast(old, new))


def _differ(values: Array, result: Array) -> Any:
    """Return a mask of the cells that the cast from `values` to `result` has changed."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        back = result.astype(values.dtype)
        differ = (back != values) & (values == values)
        if values.dtype.kind in "iu" and result.dtype.kind in "fc":
            # A float just above the largest integer may come back as that integer.
            differ |= result.real >= float(np.iinfo(values.dtype).max + 1)
    return differ


def meant_type(attrs: Attrs, stored: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type that stored integers are read as, which ``_Unsigned`` may change."""
    kind = {"true": "u", "false": "i"}.get(str(attrs.get("_Unsigned")).lower())
    return np.dtype(f"{kind}{stored.itemsize}") if kind and stored.kind in "iu" else stored


def without_records(attrs: Attrs) -> dict[str, Any]:
    """Return the attributes without those that record a rounding."""
    return {key: value for key, value in attrs.items() if key not in ROUNDING_RECORDS}


def cast_attrs(attrs: Attrs, old: np.dtype[Any], new: np.dtype[Any], what: str) -> dict[str, Any]:
    """Cast the typed attributes, such as ``_FillValue``, of a variable from `old` to `new`.

    A missing value that the new type cannot hold is dropped, since no cast cell can equal it.
    So is a record of rounding: on a type that it does not fit, netCDF's library writes junk.
    """
    result = dict(attrs) if old == new else without_records(attrs)
    if new.kind not in _NUMBERS:
        return result
    flipped = meant_type(attrs, old).kind
    is_flipped = flipped != old.kind
    if is_flipped and new.kind in "iu" and new.itemsize != old.itemsize:
        raise ValueError(f"{what}: a cast to {new} would undo _Unsigned; load the data decoded")
    is_scaled = old.kind in "iu" and ("scale_factor" in attrs or "add_offset" in attrs)
    for key in (key for key in _TYPED_ATTRS if key in attrs):
        value, is_fill = np.asarray(attrs[key]), key == "_FillValue"
        has_a_type = isinstance(attrs[key], np.ndarray | np.generic)
        # For packed integers, a valid range of floats refers to the unpacked values.
        is_unpacked = is_scaled and key.startswith("valid_") and value.dtype.kind == "f"
        if value.dtype.kind not in _NUMBERS or is_unpacked:
            continue
        if is_fill and value.size == 1:
            value = value.reshape(())
        elif has_a_type and old == new:
            continue
        try:
            if is_flipped and old == new and is_fill and (value < 0).any() == (flipped == "i"):
                result[key] = (
                    Cast(what).to(value, np.dtype(f"{flipped}{new.itemsize}")).view(new)[()]
                )
            elif old.kind == "f" and not key.startswith("valid_"):
                # A missing value must be rounded just as the cells that hold it are.
                result[key] = Cast(what).to(Cast(what).to(value, old), new)[()]
            else:
                result[key] = Cast(what, new.kind in "biu").to(value, new)[()]
        except ValueError:
            if is_fill or old != new:
                del result[key]
    return result


def applicable(dtype: Any, stored: np.dtype[Any], variables: int) -> Any:
    """Return `dtype`, or None if it does not apply to a variable of the type `stored`.

    A numeric type that is requested for several variables at once skips those that hold text.
    """
    is_text = stored.kind in f"{_TEXT}S"
    passed = variables > 1 and is_text and dtype is not None and dtype.kind in _NUMBERS
    return None if passed else dtype


def parse_dtype(dtype: Any) -> np.dtype[Any]:
    """Validate ``dtype=``, and return it in native byte order."""
    result = native(dtype)
    if result.subdtype or not result.itemsize:
        raise TypeError(f"dtype={dtype!r} is not the type of a cell; give text a width, as in 'U8'")
    return result
