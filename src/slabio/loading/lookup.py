"""Finding cells by the values of one coordinate: ranges, nearest values, dates and text."""

from __future__ import annotations

import math
from collections.abc import Sequence
from datetime import timedelta
from fractions import Fraction
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from slabio.cf.dates import Period, format_values, period_of, span_of
from slabio.cf.missing import masked
from slabio.cf.times import NOT_A_TIME, Recount, as_cf_times, is_time
from slabio.engine.source import Source, read
from slabio.geometry.index import Array
from slabio.schema import Schema, leaf_of
from slabio.views.closeness import tolerance
from slabio.views.decoded import decoded

_GEOGRAPHIC = {
    "latitude": ("degreesnorth", "degreenorth", "degreen", "degreesn", "lat", "latitude"),
    "longitude": ("degreeseast", "degreeeast", "degreee", "degreese", "lon", "longitude"),
}
_LISTED = 12


def geographic_kind(name: str, schema: Schema) -> str | None:
    """Return ``"latitude"`` or ``"longitude"`` if a variable is one, by its attributes or name."""
    units = str(schema.attrs.get("units", "degrees")).lower().replace("_", "").replace(" ", "")
    signs = [units, str(schema.attrs.get("standard_name"))]
    signs += [leaf_of(name).lower()] if units.startswith("deg") else []
    return next((kind for kind, words in _GEOGRAPHIC.items() if set(signs) & set(words)), None)


class Found(NamedTuple):
    """The cells that a choice by value leaves of a coordinate."""

    cells: Array
    """Flat indices, in the order of the result."""
    is_kept: bool = True
    """False for a single value, which drops the dimension."""
    turns: Array | None = None
    """If longitudes wrap: for each cell, how often 360 is to be added to its value."""


class Lookup:
    """A coordinate, read and decoded, in which values are looked up."""

    def __init__(self, name: str, source: Source) -> None:
        self.name, schema = name, (source := decoded(source, name)).schema
        values, self._attrs = masked(read(source), schema), schema.attrs
        self.dims, self.kind = schema.dims, geographic_kind(name, schema)
        self._is_known: Array = ~np.broadcast_to(
            getattr(values, "mask", False), values.shape
        ).ravel()
        values = np.asarray(values)
        if values.dtype == "S1" and values.ndim == 2:  # netCDF's array of characters
            self.dims, values = self.dims[:1], np.array([b"".join(row) for row in values], "S")
        self.shape = values.shape
        if values.dtype.kind in "Mm":
            values, self._attrs = as_cf_times(values)
            self._is_known = values.ravel() != NOT_A_TIME
        self._is_text = values.dtype.kind not in "iuf"
        if self._is_text:
            values = np.array([text.strip() for text in format_values(values, {})], str)
            self._is_known = np.ones(len(values), bool)
        self.values = values.ravel()
        self._is_known &= self.values == self.values
        if not self._is_known.any():
            raise ValueError(f"the coordinate {name!r} has no values to choose by")

    def error(self, problem: str) -> ValueError:
        """Return an error that says what the coordinate has."""
        values = self.values[self._is_known]
        if self._is_text:
            more = f" and {len(values) - _LISTED} more" if len(values) > _LISTED else ""
            has = f"has {', '.join(map(repr, values[:_LISTED].tolist()))}{more}"
        else:
            span = span_of(values if self.is_axis else values[None], self._attrs)
            has = f"runs from {span}" if len(values) > 1 else f"is {span}"
        return ValueError(f"{problem}; {self.name!r} {has}")

    def find(self, wanted: Any) -> Found:
        """Return the cells of one value of ``sel=``: a slice, a list or a single value."""
        if isinstance(wanted, slice):
            return self.between(wanted)
        if not is_single(wanted):
            if np.ndim(wanted) != 1 or not len(wanted):
                raise ValueError(f"{self.name!r} takes a value, a slice or a flat list of values")
            return Found(np.concatenate([self.find(item).cells for item in as_list(wanted)]))
        if not self._is_text and (period := self._period(wanted)).start < period.stop:
            return self.between(slice(wanted, wanted))
        if (cell := self.nearest([wanted]))[0] < 0:
            raise self.error(f"no cell is {'called' if self._is_text else 'near'} {wanted!r}")
        return Found(cell, False)

    def between(self, wanted: slice) -> Found:
        """Return the cells from one end to the other, both included, in the coordinate's order."""
        ends, is_inside, turns = (wanted.start, wanted.stop), self._is_known, None
        if not (wanted.step is None or (isinstance(wanted.step, int) and wanted.step > 0)):
            raise ValueError(f"the step of a slice of {self.name!r} counts cells, and is positive")
        if self._is_text:
            places = [None if end is None else self.find(end).cells[0] for end in ends]
            first, last = places if None in places else sorted(places)  # type: ignore[type-var]
            return Found(np.arange(len(self.values))[first : last if last is None else last + 1])
        is_open = [end is None or (isinstance(end, float) and math.isinf(end)) for end in ends]
        low, high = (None if o else self._period(e) for e, o in zip(ends, is_open, strict=True))
        if (is_open[0] and ends[0] == math.inf) or (is_open[1] and ends[1] == -math.inf):
            low, high = high, low
        if low and high and self._wraps(float(low.start), float(high.start)):
            cells, turns = self._eastwards(float(low.start), float(high.start))
        else:
            if low and high and low.start >= high.stop:
                low, high = high, low
            if low is not None:
                is_inside = is_inside & self._from(low.start)
            if high is not None and high.start < high.stop:
                is_inside = is_inside & ~self._from(high.stop)
            elif high is not None:
                is_inside = is_inside & self._until(high.stop)
            cells = np.flatnonzero(is_inside)
        if not len(cells):
            where = f"in {ends[0]!r}" if ends[0] == ends[1] else "from {!r} to {!r}".format(*ends)
            raise self.error(f"no cell lies {where}")
        every = slice(None, None, wanted.step)
        return Found(cells[every], True, None if turns is None else turns[every])

    def nearest(self, wanted: Sequence[Any]) -> Array:
        """Return the nearest cell to each value, or -1 where that is too far beyond the ends."""
        cells = np.flatnonzero(self._is_known)
        if self._is_text:
            places = dict(zip(self.values.tolist()[::-1], cells[::-1], strict=True))
            texts = format_values(np.array(wanted, object), {})
            return np.array([places.get(text.strip(), -1) for text in texts])
        values = self.values[cells]
        # Large integers, such as nanoseconds, stay distinct only if counted from one of them.
        origin = int(values.min()) if values.dtype.kind in "iu" else 0
        values = (values - origin).astype(np.float64)
        targets = self.numbers(wanted, origin)
        if self.kind == "longitude":
            values = np.unwrap(values, period=360) if self.is_axis else values
            centre = (values.min() + values.max()) / 2
            is_far = (targets < values.min()) | (targets > values.max())
            targets = np.where(is_far, _turn(targets - centre) + centre, targets)
        values, firsts = np.unique(values, return_index=True)
        found = np.searchsorted((values[1:] + values[:-1]) / 2, targets, "right")
        below, above = np.diff(values)[[0, -1]] if len(values) > 1 else (0, 0)
        margin = self._margin + 1e-7 * abs(values[0]) * (self.values.dtype == np.float32)
        is_near = (values[0] - below - margin <= targets) & (targets <= values[-1] + above + margin)
        return np.where(is_near, cells[firsts[found]], -1)

    def numbers(self, wanted: Sequence[Any], origin: int = 0) -> Array:
        """Return a user's values, which may be text or dates, as floats counted from `origin`."""
        if all(isinstance(item, float) and math.isfinite(item) for item in wanted):
            return np.array([item - origin for item in wanted])
        return np.array([float(self._period(item).start - origin) for item in wanted])

    @cached_property
    def is_axis(self) -> bool:
        """Whether it runs one way along one dimension, unlike the positions of stations."""
        if len(self.shape) != 1 or self._is_text:
            return False
        values = self.values[self._is_known].astype(np.float64)
        steps = np.diff(np.unwrap(values, period=360) if self.kind == "longitude" else values)
        return bool((steps > 0).all() or (steps < 0).all())

    def ring(self, axis: int) -> range | None:
        """If it is a longitude that circles the globe along an axis, return one turn's cells.

        Ocean models repeat a column or two at the ends of such an axis, which are left out.
        """
        if self.kind != "longitude":
            return None
        degrees = np.where(self._is_known & (np.abs(self.values) <= 720), self.values, np.nan)
        rows, length = np.moveaxis(degrees.reshape(self.shape), axis, 0), self.shape[axis]
        # Some leave the positions of land unset, so the row that goes furthest decides.
        reach = np.abs(np.nansum(_turn(np.diff(rows, axis=0)), 0)).max()
        if reach <= 360 * max(1 - 2 / length, 0.7):
            return None
        for twice in range(1, min(length // 2, 5)):
            if (np.abs(_turn(rows[-twice:] - rows[:twice])) < 1e-3).mean() > 0.5:
                return range(twice // 2, length - twice + twice // 2)
        return range(length)

    def _period(self, wanted: Any) -> Period:
        """Return a user's value in the coordinate's units. A number is an instant."""
        is_dated = is_time(self._attrs)
        if hasattr(wanted, "__array__") and not isinstance(wanted, np.generic):
            wanted = np.asarray(wanted)[()]
        if isinstance(wanted, np.number) and not isinstance(wanted, np.timedelta64):
            wanted = wanted.item()
        try:
            if isinstance(wanted, timedelta | np.timedelta64):
                count, attrs = as_cf_times(np.array(np.timedelta64(wanted)))
                recount = Recount.between(attrs, self._attrs, repr(wanted))
                return Period(*[Fraction(int(count) * recount.old_step, recount.new_step)] * 2)
            if is_dated and (period := period_of(wanted, self._attrs)):
                return period
        except ValueError as error:
            raise self.error(str(error)) from None
        try:
            if isinstance(wanted, bool) or not isinstance(wanted, str | Real):
                raise ValueError(wanted)
            exact = Fraction(wanted)  # type: ignore[arg-type]
        except (ValueError, ArithmeticError):
            kind = "a date such as '2000-06-15 12:00'" if is_dated else "a number"
            raise self.error(f"{wanted!r} is not {kind}") from None
        return Period(exact, exact)

    @cached_property
    def _margin(self) -> float:
        """How far rounding may have moved a value."""
        values = self.values[self._is_known]
        return tolerance([values], single=not is_time(self._attrs))

    def _from(self, bound: Fraction) -> Array:
        """Tell which values are at least `bound`. NumPy rounds a float to the values' type."""
        is_float = self.values.dtype.kind == "f"
        return self.values >= (float(bound) - self._margin if is_float else math.ceil(bound))

    def _until(self, bound: Fraction) -> Array:
        is_float = self.values.dtype.kind == "f"
        return self.values <= (float(bound) + self._margin if is_float else math.floor(bound))

    def _wraps(self, start: float, stop: float) -> bool:
        """Tell whether a range of longitudes means other cells than those between its numbers.

        From 170 to -170 is eastwards, unless the grid runs westwards or is regional and has both.
        """
        if self.kind != "longitude":
            return False
        values = self.values[self._is_known].astype(np.float64)
        west, east = values.min() - self._margin, values.max() + self._margin
        if start <= stop:
            return not start <= west + self._margin <= east - self._margin <= stop
        spacing = np.ptp(values) / max(len(values) - 1, 1)
        is_regional = east - west + 2 * spacing < 350
        has_both = west - spacing <= stop and start <= east + spacing
        return not (has_both and (is_regional or (self.is_axis and values[0] > values[-1])))

    def _eastwards(self, start: float, stop: float) -> tuple[Array, Array]:
        """Return the cells from `start` eastwards to `stop`, and the turns that each needs."""
        if start > stop:
            start, stop = (start - 360, stop) if start > 180 else (start, stop + 360)
        values, margin = self.values.astype(np.float64), self._margin
        turns = -np.floor((values - start + margin) / 360)
        cells = np.flatnonzero(self._is_known & (values + 360 * turns <= stop + margin))
        if self.is_axis and len(cells):
            # A global grid may have one meridian at both its ends.
            cells = cells[np.argsort(np.abs(turns[cells]), kind="stable")]
            moved = np.round(values[cells] + 360 * turns[cells], 4 if margin > 1e-6 else 9)
            cells = cells[np.unique(moved, return_index=True)[1]]
            is_westward = np.unwrap(values, period=360)[-1] < values[0]
            cells = cells[::-1] if is_westward else cells
        return cells, turns[cells].astype(np.int16)


def _turn(degrees: Array) -> Array:
    """Return differences of longitude the short way round, from -180 to 180."""
    return np.asarray((degrees + 180) % 360 - 180)


def is_single(value: Any) -> bool:
    return not isinstance(value, slice | list | tuple | range) and np.ndim(value) == 0


def as_list(values: Any) -> list[Any]:
    """Return the items of a list, or of a NumPy, pandas or xarray array, with dates as dates."""
    return list(values if isinstance(values, list | tuple) else np.asarray(values))
