"""Casts by Heat's rules, except that one which would wrap or overflow is an error."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from slabio.geometry.index import Array
from slabio.views.cast import Cast, is_lossless

_WHOLE_IN_FLOAT32 = 2**23
"""A float32 of at least this magnitude has no fraction. From twice this, it skips integers."""


@dataclass(frozen=True)
class HeatCast(Cast):
    """A cast that truncates floats to integers, and turns every nonzero value into True."""

    def __call__(self, values: Array, out: Array) -> None:
        self.check_types(values.dtype, out.dtype)
        if out.dtype.kind == "b":
            values = np.asarray(values != 0)
        elif out.dtype.kind in "iu" and values.dtype.kind in "fc":
            whole = np.trunc(values.real)
            values = np.asarray(whole + 1j * values.imag if values.dtype.kind == "c" else whole)
        super().__call__(values, out)


@dataclass(frozen=True)
class WatchedCast(HeatCast):
    """A cast that records the first value to lose its fraction or integer digits, for a warning.

    Ordinary rounding, such as that of 0.1 to float32, does not count.
    """

    losses: list[str] = field(default_factory=list)

    def __call__(self, values: Array, out: Array) -> None:
        super().__call__(values, out)
        if self.losses or not out.size or is_lossless(values.dtype, out.dtype):
            return
        if out.dtype.kind != "f":
            lost = out != values
        elif out.min() > -_WHOLE_IN_FLOAT32 and out.max() < _WHOLE_IN_FLOAT32:
            return
        else:
            with np.errstate(invalid="ignore"):
                back = out.astype(values.dtype)
            lost = (np.abs(out) >= _WHOLE_IN_FLOAT32) & (back != values)
        if np.any(lost):
            self.losses.append(f"{values[lost].flat[0]} into {out[lost].flat[0]:.0f}")
