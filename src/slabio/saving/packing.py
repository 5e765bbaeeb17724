"""``pack=``: choosing the ``scale_factor`` and ``add_offset`` of a new variable."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabio.schema import Attrs, Schema
from slabio.views import cf

_TYPES = ("int8", "uint8", "int16", "uint16", "int32", "uint32")
_WIDENINGS = (0.0, *(2.0**power for power in range(-50, 64, 2)))
"""The fractions by which the ideal scale is raised in turn, until the rounded factors fit."""


@dataclass(frozen=True)
class Pack:
    """The parsed argument ``pack=``. If it has no factors, they follow from the data's range."""

    dtype: np.dtype[Any]
    factors: tuple[Any, Any] | None = None
    """The scale and the offset, in one float type."""

    @classmethod
    def parse(cls, given: Any, what: str) -> Pack:
        if isinstance(given, Pack):
            return given
        with suppress(TypeError, ValueError):
            name, *factors = given if isinstance(given, tuple | list) else (given,)
            dtype = np.dtype(np.dtype(name).name)
            if dtype.name in _TYPES and not factors:
                return cls(dtype)
            is_single = np.result_type(*factors) == np.float32
            scale, offset = np.array(factors, np.float32 if is_single else np.float64)
            if dtype.name in _TYPES and 0 < scale < math.inf and np.isfinite(offset):
                return cls(dtype, (scale, offset))
        raise ValueError(
            f"{what}: pack takes one of {', '.join(_TYPES)}, or (type, scale, offset) with a "
            f"positive scale, not {given!r}"
        )

    @property
    def default_fill(self) -> Any:
        """The integer for missing cells: the least of a signed type, or the greatest."""
        info = np.iinfo(self.dtype)
        return self.dtype.type(info.min or info.max)

    def attrs_for(
        self, given: Schema, fill: Any, span: tuple[float, float] | None, what: str
    ) -> dict[str, Any]:
        """Return the attributes of `given` once it is packed. Its values lie within `span`."""
        codes = self._codes(int(fill))
        scale, offset = self.factors or self._factors_for(span, codes, given.dtype, what)
        attrs = {k: v for k, v in given.attrs.items() if k not in cf.PACKING + cf.MISSING}
        attrs |= {"scale_factor": scale, "add_offset": offset, "_FillValue": fill}
        return self._with_packed_limits(attrs)

    def check_stored(self, stored: Schema, what: str) -> None:
        """Refuse to write into a variable that is packed in another way, or not at all."""
        found = tuple(stored.attrs.get(key) for key in ("scale_factor", "add_offset"))
        is_packed = any(factor is not None for factor in found)
        factors = (1 if found[0] is None else found[0], 0 if found[1] is None else found[1])
        if not is_packed or stored.dtype != self.dtype or self.factors not in (None, factors):
            raise ValueError(
                f"{what} is {stored.dtype} with scale_factor={found[0]} and add_offset={found[1]} "
                "in the file, which pack= cannot change"
            )

    def _codes(self, fill: int) -> tuple[int, int]:
        """Return the first and last of the longest run of integers without the fill value."""
        info = np.iinfo(self.dtype)
        return (fill + 1, info.max) if info.max - fill > fill - info.min else (info.min, fill - 1)

    def _factors_for(
        self,
        span: tuple[float, float] | None,
        codes: tuple[int, int],
        unpacked: np.dtype[Any],
        what: str,
    ) -> tuple[Any, Any]:
        """Choose the scale and offset that map the values in `span` onto the integers `codes`."""
        low, high = span or (0.0, 0.0)
        first, last = codes
        ideal = high / (last - first) - low / (last - first)
        # Readers unpack into the type of the factors, so float32 is used only if it has the
        # precision and the range for that.
        is_single = unpacked.itemsize <= 4 and self.dtype.itemsize < 4
        is_single &= max(-low, high) < 1e37 and (low == high or ideal > 1e-37)
        kind = np.float32 if is_single else np.float64
        if low == high:
            ideal = abs(low) * 2.0**-24 if first > 0 or last < 0 else 1.0
        middle = min(max(0, first), last) if low == high else (first + last) / 2
        with np.errstate(all="ignore"):
            for widening in _WIDENINGS:
                scale = kind(max(ideal, float(np.finfo(kind).smallest_normal)) * (1 + widening))
                offset = kind(low / 2 + high / 2 - middle * float(scale))
                ends = np.rint((np.array([low, high]) - offset) / scale)
                if (
                    first <= ends[0]
                    and ends[1] <= last
                    and np.isfinite(ends * scale + offset).all()
                ):
                    return scale, offset
        raise ValueError(f"{what}: values from {low} to {high} are too large to be packed")

    def _with_packed_limits(self, attrs: Attrs) -> dict[str, Any]:
        """Return `attrs` with the valid range in the packed type, as CF requires."""
        info, packed = np.iinfo(self.dtype), dict(attrs)
        for key in (key for key in cf.VALID if key in attrs):
            with np.errstate(all="ignore"), suppress(TypeError, ValueError):
                limits = np.asarray(packed.pop(key), np.float64)
                counts = np.rint((limits - attrs["add_offset"]) / attrs["scale_factor"])
                if not np.isnan(counts).any():
                    packed[key] = np.clip(counts, info.min, info.max).astype(self.dtype)[()]
        return packed
