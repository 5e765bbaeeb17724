"""Converting the values of a save to their stored form: cast, rounded, packed and filled."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from slabio.cf.missing import fill_of
from slabio.geometry.index import Array
from slabio.saving.items import Item
from slabio.saving.rounding import Rounding
from slabio.schema import Schema
from slabio.views import cf
from slabio.views.cast import Cast
from slabio.views.times import Recount


@dataclass(frozen=True, eq=False)
class Filling:
    """Which cells of the data are missing, and what is stored for them."""

    what: str
    markers: tuple[Any, ...]
    """The values that mark a missing cell in the data, besides NaN and NaT."""
    fill: Any
    """The value to store for a missing cell, or None if the variable has no way to mark one."""

    @classmethod
    def of(cls, item: Item, stored: Schema, what: str, *, is_recoded: bool) -> Filling | None:
        """Return the filling for an item, or None if its missing cells can be stored as they are.

        `is_recoded` says that values are packed or converted to other time units, which would
        change the data's own missing values too.
        """
        given = item.schema
        if stored.dtype.kind not in "iuf":
            return None if item.masked is None else cls(what, (item.masked,), None)
        own = cf.markers_in(given.attrs, given.dtype) if given.dtype.kind in "iuf" else ()
        markers = (*(own if is_recoded else ()), *(() if item.masked is None else [item.masked]))
        fill = fill_of(stored)
        if markers or given.dtype.kind in "Mm":
            is_nan = fill is None and stored.dtype.kind == "f"
            return cls(what, markers, np.nan if is_nan else fill)
        # A copy of stored values that has missing values of its own keeps any NaN as NaN.
        means_missing = given.dtype.kind == "f" and (item.is_decoded or not len(own))
        is_replaced = means_missing and fill is not None and not np.isnan(fill)
        return cls(what, (), fill) if is_replaced else None

    def cells(self, block: Array) -> Array | None:
        """Return the mask of the missing cells, or None if there are none."""
        missing = np.asarray(block != block)
        for marker in self.markers:
            missing |= block == marker
        if not missing.any():
            return None
        if self.fill is None:
            raise TypeError(
                f"{self.what} has no fill value, and its type has no NaN for masked cells; pass "
                "block.filled(value)"
            )
        return missing


@dataclass(frozen=True, eq=False)
class ErrorMeter:
    """Measures the largest difference between a given value and what a reader gets for it."""

    decoding: cf.Packing | None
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


@dataclass(frozen=True, eq=False)
class Conversion:
    """Converts a block of data to its stored values, of type `dtype`, without changing the block.

    The steps are: time units, rounding, casts, packing. Missing cells bypass them and get the fill
    value.
    """

    dtype: np.dtype[Any]
    casts: tuple[tuple[Cast, np.dtype[Any]], ...] = ()
    packing: cf.Packing | None = None
    rounding: Rounding | None = None
    recount: Recount | None = None
    filling: Filling | None = None
    meter: ErrorMeter | None = None

    def leaves_alone(self, given: np.dtype[Any]) -> bool:
        """Whether a block of the type `given` is stored as it is."""
        changes = self.packing, self.rounding, self.recount, self.filling
        types = [self.dtype, *(dtype for _, dtype in self.casts)]
        return all(change is None for change in changes) and all(t == given for t in types)

    def __call__(self, block: Array) -> Array:
        if self.filling is None or (missing := self.filling.cells(block)) is None:
            return self._stored(block)
        stored = np.full(block.shape, self.filling.fill, self.dtype)
        present = ~missing
        stored[present] = self._stored(block[present])
        return stored

    def _stored(self, given: Array) -> Array:
        block = given if self.recount is None else self.recount(given)
        if self.rounding is not None:
            block = self.rounding(block)
        for cast, dtype in self.casts:
            block = cast.to(block, dtype)
        if self.packing is not None:
            block = self.packing.pack(block)
        if self.meter is not None:
            self.meter.add(given, block)
        return block


def requested_cast(given: Schema, dtype: np.dtype[Any], what: str) -> Cast:
    """Return the cast that ``dtype=`` asks for.

    Values that come with ``scale_factor`` or ``add_offset`` are packed already. A fraction among
    them shows that the caller expects them to be packed here, so it is refused and not rounded.
    """
    remedy = (
        "with scale_factor or add_offset among its attributes, the data counts as packed already. "
        "To have it packed, drop them and pass pack=(dtype, scale, offset)"
    )
    is_packed = dtype.kind in "iu" and cf.is_scaled(given.attrs)
    return Cast(what, exact=True, remedy=remedy) if is_packed else Cast(what)


def rounding_for(
    asked: tuple[str, Any] | None, given: Schema, dtype: np.dtype[Any], stored: Schema, what: str
) -> Rounding | None:
    """Return the rounding for `asked`, an option and its value, or None if it changes nothing.

    The data has the schema `given`, is cast to `dtype`, and goes into a variable like `stored`.
    """
    if asked is None:
        return None
    option, amount = asked
    floats = [kind for kind in (dtype, stored.dtype) if kind.kind == "f"]
    if option == "least_significant_digit" and given.dtype.kind != "f":
        return None
    if option != "least_significant_digit" and stored.dtype.kind != "f":
        return None
    if option == "keepbits" and amount >= min(np.finfo(stored.dtype).nmant, 52):
        return None
    narrowest = min(floats, key=lambda kind: kind.itemsize, default=given.dtype)
    return Rounding.of(what, option, amount, narrowest, stored.attrs)
