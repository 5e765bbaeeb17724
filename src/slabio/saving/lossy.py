"""Keeping fewer digits: packing floats into integers, rounding them, and measuring the error.

Neither needs a special reader. A cell that rounding would harm stays as it is. That holds for NaN,
infinities and markers of missing cells, and for a number that would overflow, become a marker or
cross the valid range.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import field
from typing import TYPE_CHECKING, Any

import numpy as np

from slabio.cf.casts import Cast, without_records
from slabio.cf.missing import MISSING, VALID, ValidRange, markers_of
from slabio.cf.packing import PACKING, Packing
from slabio.engine.native.kernels import round_bits
from slabio.geometry.index import Array
from slabio.parallel.comm import Team
from slabio.schema import Attrs, Schema
from slabio.structs import dataclass, replace

if TYPE_CHECKING:
    from slabio.saving.inputs import Payload
    from slabio.saving.jobs import Job

Asked = tuple[str, Any]
"""An option that rounds, with its value."""
RECORDS = {
    "keepbits": "_QuantizeBitRoundNumberOfSignificantBits",
    "max_error": "quantization_maximum_absolute_error",
}
"""The attribute that records each option. The first is netCDF's own."""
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
        attrs = {
            k: v for k, v in without_records(given.attrs).items() if k not in PACKING + MISSING
        }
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
        for key in (key for key in VALID if key in attrs):
            with np.errstate(all="ignore"), suppress(TypeError, ValueError):
                limits = np.asarray(packed.pop(key), np.float64)
                counts = np.rint((limits - attrs["add_offset"]) / attrs["scale_factor"])
                if not np.isnan(counts).any():
                    packed[key] = np.clip(counts, info.min, info.max).astype(self.dtype)[()]
        return packed


def recorded_in(attrs: Attrs) -> Asked | None:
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
        cls, asked: Asked | None, given: Schema, dtype: np.dtype[Any], stored: Schema, what: str
    ) -> Rounding | None:
        """Return the rounding that is `asked` for, or None if it changes nothing.

        The data has the schema `given`, is cast to `dtype`, and goes into a variable like `stored`.
        """
        if asked is None:
            return None
        option, amount = asked
        if (given if option == "least_significant_digit" else stored).dtype.kind != "f":
            return None
        if option == "keepbits" and amount >= min(np.finfo(stored.dtype).nmant, 52):
            return None
        floats = [kind for kind in (dtype, stored.dtype) if kind.kind == "f"]
        dtype = min(floats, key=lambda kind: kind.itemsize, default=given.dtype)
        markers = np.array(markers_of(replace(stored, dtype=dtype)), dtype)
        return cls(what, option, amount, dtype, markers, ValidRange.of(stored.attrs, dtype))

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


@dataclass(frozen=True, eq=False)
class ErrorMeter:
    """Measures the largest difference between a given value and what a reader gets for it."""

    decoding: Packing | None
    found: list[float] = field(default_factory=list)
    """The largest errors on this rank so far. Threads can append to a list without a lock."""

    def add(self, given: Array, stored: Array) -> None:
        if self.decoding is not None:
            decoded = np.empty(stored.shape, self.decoding.result_type(wants_float=True))
            self.decoding(stored, decoded)
            stored = decoded
        with np.errstate(all="ignore"):
            errors = np.abs(np.subtract(stored, given, dtype=np.float64, casting="same_kind"))
        if (error := float(np.fmax.reduce(errors, axis=None, initial=0))) > self.largest:
            self.found.append(error)

    @property
    def largest(self) -> float:
        return max(self.found, default=0.0)


@dataclass
class Losses:
    """A report that each save adds to, equally on every rank, if its settings hold one."""

    given_bytes: int = 0
    """The size of the values before they were cast or packed."""
    errors: dict[str, float] = field(default_factory=dict)
    """The largest absolute error in each variable that was rounded or packed."""

    def gather(self, team: Team, payload: Payload, jobs: Mapping[str, Job]) -> None:
        """Collect the errors of all ranks, once the jobs have been carried out. Collective."""
        meters = {name: job.conversion.meter for name, job in jobs.items()}
        found = team.from_all(lambda: {name: m.largest for name, m in meters.items() if m})
        for name in found[0]:
            self.errors[name] = max(self.errors.get(name, 0.0), *(share[name] for share in found))
        self.given_bytes += sum(payload.items[job.item].schema.nbytes for job in jobs.values())
        self.given_bytes += payload.bytes_copied_beside(jobs)
