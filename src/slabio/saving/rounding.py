"""Rounding floats so that they compress well, in a form that needs no special reader.

A cell that rounding would harm stays as it is. That holds for NaN, infinities and fill values, and
for a number that would overflow, become a fill value or leave the valid range.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabio.engine.native.kernels import round_bits
from slabio.geometry.index import Array
from slabio.schema import Attrs
from slabio.views.cast import Cast
from slabio.views.cf import markers_in
from slabio.views.validity import ValidRange

RECORDS = {
    "keepbits": "_QuantizeBitRoundNumberOfSignificantBits",
    "max_error": "quantization_maximum_absolute_error",
}
"""The attribute that records each option. The first is netCDF's own."""


def recorded_in(attrs: Attrs) -> tuple[str, Any] | None:
    """Return the option and amount that a variable was rounded with, if its attributes say."""
    for option, key in RECORDS.items():
        if key not in attrs or (amount := np.ravel(attrs[key])).shape != (1,):
            continue
        if option == "keepbits" and amount.dtype.kind in "iu" and amount[0] >= 0:
            return option, int(amount[0])
        if option == "max_error" and amount.dtype.kind in "iuf" and 0 < amount[0] < math.inf:
            return option, float(amount[0])
    return None


@dataclass(frozen=True, eq=False)
class Rounding:
    """Rounds one variable by ``keepbits``, ``max_error`` or ``least_significant_digit``."""

    what: str
    option: str
    amount: Any
    dtype: np.dtype[Any]
    """The float type that the rounded values are cast to."""
    markers: Array
    valid: ValidRange | None

    @classmethod
    def of(
        cls, what: str, option: str, amount: Any, dtype: np.dtype[Any], attrs: Attrs
    ) -> Rounding:
        """Return the rounding for a stored variable with the attributes `attrs`."""
        markers, valid = markers_in(attrs, dtype), ValidRange.of(attrs, dtype)
        return cls(what, option, amount, dtype, markers, valid)

    def __call__(self, block: Array) -> Array:
        """Return the rounded values, in a new array of the block's own float type."""
        values = np.atleast_1d(block)
        if values.dtype.kind != "f" or (self.option == "keepbits" and values.itemsize > 8):
            values = Cast(self.what, exact=values.dtype.kind != "f").to(values, np.dtype(float))
        if not values.size:
            return block
        with np.errstate(all="ignore"):
            rounded = self._rounded(values)
            if len(self.markers) or self.valid or values.dtype != self.dtype:
                self._keep_meaning(values, rounded)
        return rounded.reshape(block.shape)

    def _rounded(self, values: Array) -> Array:
        if self.option == "keepbits":
            return round_bits(values, self.amount)
        if self.option == "max_error":
            # The step is the largest power of two that is at most twice the error.
            return _to_multiples(values, math.frexp(self.amount)[1])
        return _to_multiples(values, -math.ceil(self.amount * math.log2(10)))

    def _keep_meaning(self, values: Array, rounded: Array) -> None:
        """Undo the rounding of cells that are missing, or that would be after it."""
        before, after = (array.astype(self.dtype, copy=False) for array in (values, rounded))
        missing = np.isin(before, self.markers)
        kept = missing | np.isin(after, self.markers) | np.isinf(after)
        if self.valid is not None:
            kept |= self.valid.excludes(before) | self.valid.excludes(after)
        np.copyto(rounded, values, where=kept)
        if self.option == "max_error" and self.dtype.itemsize < values.itemsize:
            errors = np.abs(rounded.astype(self.dtype) - values)
            if (beyond := (errors > np.float64(self.amount)) & ~missing).any():
                raise ValueError(
                    f"{self.what}: {self.dtype} cannot hold the value {values[beyond][0]} within "
                    f"max_error={self.amount}"
                )


def _to_multiples(values: Array, exponent: int) -> Array:
    """Round to multiples of ``2**exponent``. Scaling by a power of two adds no error."""
    info = np.finfo(values.dtype)
    if exponent < info.minexp:
        return np.array(values)
    step = np.ldexp(values.dtype.type(1), min(exponent, info.maxexp - 1))
    rounded: Array = values / step
    np.rint(rounded, out=rounded)
    rounded *= step
    if not (finite := np.isfinite(rounded)).all():
        np.copyto(rounded, values, where=~finite)
    return rounded
