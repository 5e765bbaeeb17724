"""Dates as people write them, in any CF calendar: reading them, and showing a coordinate."""

from __future__ import annotations

import re
import warnings
from contextlib import suppress
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from slabio.cf.times import NOT_A_TIME, Recount, as_cf_times, is_time
from slabio.geometry.index import Array
from slabio.schema import Attrs

_DATE = re.compile(
    r"""
    (?P<year>\d{4}|-?\d{1,6}(?=-))
    (?:-(?P<month>\d\d?)(?:-(?P<day>\d\d?)
        (?:[T\ ](?P<hour>\d\d?)(?::(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?)?
            \s*(?P<zone>Z|UTC|[+-]\d\d:\d\d)?
        )?
    )?)?
    """,
    re.VERBOSE,
)
_FURTHEST = 2**63 / 10**6
"""The seconds from 1970 beyond which cftime has no dates."""
_SECONDS = {"day": 86400, "hour": 3600, "minute": 60, "second": 1}


class Period(NamedTuple):
    """The times from `start` until just before `stop`. For an instant the two are equal."""

    start: Fraction
    stop: Fraction


def period_of(date: Any, attrs: Attrs) -> Period | None:
    """Return what a date stands for, counted in the units of `attrs`; None if it is no date.

    Text that stops before the seconds, such as ``"2000-06"``, is its whole year, month, day, hour
    or minute. NumPy's, pandas', cftime's and Python's dates count as their ISO text.
    """
    text = date.isoformat() if hasattr(date, "isoformat") else date
    match = _DATE.fullmatch(str(text).strip()) if isinstance(text, str | np.datetime64) else None
    if match is None:
        return None
    year, month, day = (int(match[key] or 1) for key in ("year", "month", "day"))
    clock = ":".join(match[key] or "00" for key in ("hour", "minute", "second"))
    calendar = attrs.get("calendar", "standard")

    def counted(year: int, month: int, day: int, later: int = 0) -> Fraction:
        origin = f"{year:04}-{month:02}-{day:02} {clock} {match['zone'] or ''}".strip()
        own = {"units": f"seconds since {origin}", "calendar": calendar}
        try:
            Recount.between(own, own, "")
        except ValueError:
            raise ValueError(f"{match[0]!r} is no date of the {calendar} calendar") from None
        recount = Recount.between(own, attrs, f"the date {match[0]!r}")
        return Fraction(recount.shift + later * recount.old_step, recount.new_step)

    start = counted(year, month, day)
    if match["day"] is None:
        years, months = divmod(month if match["month"] else 12, 12)
        return Period(start, counted(year + years, months + 1, 1))
    finest = [unit for unit in _SECONDS if match[unit]][-1]
    return Period(start, counted(year, month, day, 0 if finest == "second" else _SECONDS[finest]))


class Ends(NamedTuple):
    """A coordinate's first value, last value and step, as text. Uneven values have no step."""

    first: str
    last: str
    step: str | None

    def __str__(self) -> str:
        ends = self.first if self.first == self.last else f"{self.first} to {self.last}"
        return f"{ends} by {self.step}" if self.step else ends


def format_values(values: Array, attrs: Attrs) -> list[str]:
    """Return decoded values as text: times as dates, all cut as short as is exact.

    >>> format_values(np.array([0, 29.5]), {"units": "days since 2000-2-1", "calendar": "360_day"})
    ['2000-02-01 00:00', '2000-02-30 12:00']
    """
    values = np.ravel(np.asarray(values))
    if (dates := _dates(values, attrs)) is None:
        return list(map(_format_cell, values))
    known = [date for date in dates if date is not None]
    unused = 7 * (not any(date.microsecond for date in known))
    unused += 3 * (unused == 7 and not any(date.second for date in known))
    unused += 6 * (unused == 10 and not any(date.hour or date.minute for date in known))
    texts = [date and date.isoformat(" ", "microseconds") for date in dates]
    return [text[: len(text) - unused] if text else "NaT" for text in texts]


def span_of(values: Array, attrs: Attrs) -> Ends:
    """Describe a coordinate that is not empty. With several dimensions its extremes are the ends.

    >>> print(span_of(np.array([15.5, 45, 74.5]), {"units": "days since 2001-01-01"}))
    2001-01-16 12:00 to 2001-03-16 12:00 by 1 month
    """
    values = np.asarray(values)
    if values.ndim > 1 and values.dtype.kind in "iufMm" and (known := values == values).any():
        first, last = format_values(np.array([values[known].min(), values[known].max()]), attrs)
        return Ends(first, last, None)
    values = values.ravel()
    first, last = format_values(values[[0, -1]], attrs)
    has_steps = len(values) > 1 and values.dtype.kind in "iufM"
    return Ends(first, last, _step(values, attrs) if has_steps else None)


def _format_cell(value: Any) -> str:
    if isinstance(value, np.floating):
        return f"{value:.{6 if value.itemsize <= 4 else 10}g}"
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _seconds(values: Array, attrs: Attrs) -> tuple[Array, Attrs] | None:
    """Return times as seconds since 1970 with their attributes, or None for anything else."""
    if values.dtype.kind == "M":
        values, attrs = as_cf_times(values)
    if values.dtype.kind not in "iuf" or not is_time(attrs):
        return None
    wanted = {"units": "seconds since 1970-01-01", "calendar": attrs.get("calendar", "standard")}
    with suppress(ValueError):
        counts = np.where(values == NOT_A_TIME, np.nan, values.astype(np.float64))
        seconds = Recount.between(attrs, wanted, "")(counts)
        return None if (np.abs(seconds) > _FURTHEST).any() else (seconds, wanted)
    return None


def _dates(values: Array, attrs: Attrs) -> list[Any] | None:
    """Return cftime's date for each time, with None for NaN. Return None if they are no times."""
    if (found := _seconds(values, attrs)) is None:
        return None
    import cftime

    seconds, units = found
    # Fractions of days or hours are inexact, and would show noon as 11:59:59.999.
    seconds = np.where(np.abs(seconds - np.rint(seconds)) < 5e-4, np.rint(seconds), seconds)
    with suppress(ValueError, OverflowError), warnings.catch_warnings(action="ignore"):
        dates = cftime.num2date(np.nan_to_num(seconds), units["units"], str(units["calendar"]))
        return [date if s == s else None for date, s in zip(dates, seconds, strict=True)]
    return None


def _step(values: Array, attrs: Attrs) -> str | None:
    found = _seconds(values, attrs)
    steps = np.diff(values.astype(np.float64) if found is None else found[0])
    step = float(steps.mean())
    is_even = step != 0 and bool((np.abs(steps - step) <= abs(step) / 1000).all())
    if found is None:
        return f"{step:.6g}" if is_even else None
    if abs(step) >= 28 * _SECONDS["day"] and all(dates := _dates(values, attrs) or [None]):
        months, *others = set(np.diff([12 * date.year + date.month for date in dates]).tolist())
        if not others and (not is_even or len({date.day for date in dates}) == 1 or len(dates) < 4):
            return _count(months, "month") if months % 12 else _count(months // 12, "year")
    if not is_even:
        return None
    whole = (u for u, n in _SECONDS.items() if abs(step) >= n and round(step) % n == 0)
    unit = next(whole, "second")
    return _count(round(step / _SECONDS[unit], 6), unit)


def _count(number: float, unit: str) -> str:
    return f"{number:g} {unit}{'s' * (abs(number) != 1)}"
