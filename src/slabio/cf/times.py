"""CF times: numbers that count a unit since an origin, in some calendar."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np

from slabio.cf.references import bounds_of
from slabio.geometry.index import Array
from slabio.schema import Attrs, Schema, leaf_of
from slabio.structs import dataclass

NOT_A_TIME = np.int64(np.iinfo(np.int64).min)
"""The integer that NumPy's NaT is stored as."""

_SECOND = 10**9
_NANOSECONDS = {"days": 86400 * _SECOND, "hours": 3600 * _SECOND, "minutes": 60 * _SECOND}
_NANOSECONDS |= {"seconds": _SECOND, "milliseconds": 10**6, "microseconds": 10**3, "nanoseconds": 1}
_NUMPY_UNITS = dict(zip(("D", "h", "m", "s", "ms", "us", "ns"), _NANOSECONDS, strict=True))
_SYNONYMS = {"gregorian": "standard", "proleptic_gregorian": "standard"}
_SYNONYMS |= {"365_day": "noleap", "366_day": "all_leap"}
_SINCE = re.compile(r"\s+since\s+", re.IGNORECASE)
_TIME_NAME = re.compile(r"t|step|date|year|month|day|hour|.*time.*", re.IGNORECASE)
_ORIGIN = r"""(?ix)
    (?P<year>[+-]?\d{4}(?=\d{4}(?!\d))|[+-]?\d{1,4}(?!\d)|[+-]?\d{5,6}(?=-))
    (?:-?(?P<month>\d\d?)(?:-?(?P<day>\d\d?))?)?
    (?:
        (?:T|\s+)(?P<hour>\d\d?)
        (?:(?::|(?=\d\d))(?P<minute>\d\d?)
            (?:(?::|(?=\d\d))(?P<second>\d\d?)(?:\.(?P<fraction>\d*))?)?
        )?
        (?:\s*(?:UTC|GMT)?(?P<sign>[+-]|\s)(?P<zone_hour>\d\d?)(?::?(?P<zone_minute>\d\d))?)?
    )?
    \s*(?:Z|UTC|GMT)?
    """


@dataclass(frozen=True)
class Recount:
    """A conversion of CF times to another unit and origin. Its fields are in nanoseconds."""

    old_step: int
    shift: int
    new_step: int

    @classmethod
    def between(cls, given: Attrs, wanted: Attrs, what: str) -> Recount:
        """Return the conversion from the units of the attributes `given` to those of `wanted`."""
        reason = ""
        if calendar_of(given) == calendar_of(wanted) and is_time(given) == is_time(wanted):
            try:
                (old_step, old_origin), (new_step, new_origin) = _scale(given), _scale(wanted)
                return cls(old_step, old_origin - new_origin, new_step)
            except ValueError as error:
                reason = f": {error}"
        old, new = (f"{a.get('units')!r} ({calendar_of(a)} calendar)" for a in (given, wanted))
        raise ValueError(f"{what}: times in {old} cannot be counted in {new}{reason}")

    def __call__(self, values: Array) -> Array:
        """Convert the values.

        Integers stay integers if all results are whole, and NaT stays NaT.
        """
        common = math.gcd(self.old_step, self.shift, self.new_step)
        factor, shift, divisor = (n // common for n in (self.old_step, self.shift, self.new_step))
        if values.dtype.kind == "f":
            return np.asarray((values.astype(np.float64) * float(factor) + float(shift)) / divisor)
        counts = (_counts(values) if values.dtype.kind in "Mm" else values).ravel()
        known = counts != NOT_A_TIME
        counts = np.where(known, counts, 0)
        largest = max(int(counts.max(initial=1)), -int(counts.min(initial=0)))
        # Nanoseconds overflow 64 bits within three centuries, and Python's integers do not.
        fits = largest * factor + abs(shift) < 2**63
        scaled = (counts.astype(np.int64 if fits else object) * factor + shift) * known
        whole, rest = scaled // divisor, scaled % divisor
        is_exact = not rest.any() and (fits or np.abs(whole).max(initial=0) < 2**63)
        result = whole.astype(np.int64) if is_exact else (whole + rest / divisor).astype(np.float64)
        return np.where(known, result, NOT_A_TIME).reshape(values.shape)


def is_time(attrs: Attrs) -> bool:
    """Tell whether the units count from an origin, as ``days since 2000-01-01`` does."""
    return isinstance(units := attrs.get("units"), str) and _SINCE.search(units) is not None


def is_duration(attrs: Attrs) -> bool:
    """Tell whether the numbers encode ``timedelta64``, by the attribute that xarray sets."""
    return str(attrs.get("dtype")).startswith("timedelta64")


def calendar_of(attrs: Attrs) -> str:
    """Return the calendar's name, with one name for those that agree on modern dates."""
    calendar = _calendar_name(attrs)
    return _SYNONYMS.get(calendar, calendar)


def same_times(a: Attrs, b: Attrs) -> bool:
    """Tell whether two sets of attributes have equivalent units and calendars."""
    if a.get("units") == b.get("units") and _calendar_name(a) == _calendar_name(b):
        return True
    with suppress(ValueError):
        return calendar_of(a) == calendar_of(b) and _scale(a) == _scale(b)
    return a.get("units") == b.get("units") and calendar_of(a) == calendar_of(b)


def _calendar_name(attrs: Attrs) -> str:
    return str(attrs.get("calendar", "standard")).strip().lower()


def _scale(attrs: Attrs) -> tuple[int, int]:
    """Return the unit's length and the origin after 1970, in nanoseconds.

    The origin of a duration is 0.
    """
    return _parse_units(str(attrs.get("units")).strip(), _calendar_name(attrs))


@functools.lru_cache(maxsize=256)
def _parse_units(units: str, calendar: str) -> tuple[int, int]:
    unit, *origin = _SINCE.split(units, maxsplit=1)
    step = _NANOSECONDS.get(unit.lower().removesuffix("s") + "s")
    if step is None:
        import cftime

        first, second = cftime.num2date([0, 1], f"{unit} since 1970-01-01", calendar)
        step = (second - first) // timedelta(microseconds=1) * 1000
    return step, _parse_origin(origin[0], calendar) if origin else 0


def _parse_origin(text: str, calendar: str) -> int:
    """Return the origin of a time unit, in nanoseconds after 1970.

    The time of day is parsed here, because cftime silently ignores what it cannot parse.
    """
    import cftime

    match = re.fullmatch(_ORIGIN, text)
    if match is None:
        raise ValueError(f"the origin {text!r} is not a date such as '2020-01-31 06:00:00 +01:00'")
    hour, minute, second, zone_hour, zone_minute = (
        int(match[key] or 0) for key in ("hour", "minute", "second", "zone_hour", "zone_minute")
    )
    if max(hour, zone_hour) > 24 or max(minute, zone_minute) > 59 or second > 60:
        raise ValueError(f"the origin {text!r} has no valid time of day")
    day = f"{int(match['year']):04}-{match['month'] or 1}-{match['day'] or 1}"
    start, epoch = (cftime.num2date(0, f"days since {d}", calendar) for d in (day, "1970-01-01"))
    zone = (zone_hour * 60 + zone_minute) * (-1 if match["sign"] == "-" else 1)
    seconds = (((start - epoch).days * 24 + hour) * 60 + minute - zone) * 60 + second
    return int(seconds * _SECOND + int((match["fraction"] or "").ljust(9, "0")[:9]))


def _resolution(dtype: np.dtype[Any]) -> str:
    unit = np.datetime_data(dtype)[0]
    return unit if unit in _NUMPY_UNITS else "D" if unit in ("Y", "M", "W") else "ns"


def _counts(values: Array) -> Array:
    return values.astype(f"{values.dtype.kind}8[{_resolution(values.dtype)}]").view(np.int64)


def time_attrs(dtype: np.dtype[Any]) -> dict[str, Any]:
    """Return the CF attributes for NumPy's dates or durations, counted in their resolution."""
    resolution = _resolution(dtype)
    unit = _NUMPY_UNITS[resolution]
    if dtype.kind == "M":
        return {"units": f"{unit} since 1970-01-01", "calendar": "proleptic_gregorian"}
    # xarray decodes only durations that name their type, and has none coarser than seconds.
    is_coarse = _NANOSECONDS[unit] > _SECOND
    return {"units": unit, "dtype": f"timedelta64[{'s' if is_coarse else resolution}]"}


def as_cf_times(values: Array) -> tuple[Array, dict[str, Any]]:
    """Encode NumPy's dates or durations as integers and CF attributes, which any format holds."""
    attrs = time_attrs(values.dtype)
    if np.isnat(values).any():
        attrs["_FillValue"] = NOT_A_TIME
    return _counts(values), attrs


def units_to_store(
    dates: Sequence[tuple[Attrs, Array | None]], can_grow: bool
) -> tuple[str, np.dtype[Any]]:
    """Choose common units and a type in which to store several arrays of dates.

    Each array is given by the attributes of `time_attrs`, and its values if they are in memory.
    Dates of fixed length become integers of the coarsest exact unit. Dates that can be appended to
    become seconds in float64: CDO reads no finer unit, and later microseconds still fit.
    """
    spacing = latest = 0
    for attrs, values in dates:
        step = _scale(attrs)[0]
        counts = np.ones(1, np.int64) if values is None else values.ravel()
        counts = _counts(counts) if counts.dtype.kind == "M" else counts
        counts = np.abs(counts[counts != NOT_A_TIME])
        spacing = math.gcd(spacing, int(np.gcd.reduce(counts)) * step)
        latest = max(latest, int(counts.max(initial=0)) * step)
    if can_grow and spacing % (1000 if latest < 2**33 * _SECOND else _SECOND) == 0:
        return "seconds since 1970-01-01", np.dtype(np.float64)
    unit = next(unit for unit, step in _NANOSECONDS.items() if spacing % step == 0)
    return f"{unit} since 1970-01-01", np.dtype(np.int64)


def units_of_bounds(variables: Mapping[str, Any]) -> dict[str, Attrs]:
    """Return by name the ``units`` and ``calendar`` that cell bounds inherit from their time.

    `variables` maps names to any objects with a ``schema``.
    """
    found: dict[str, Attrs] = {}
    for owner, variable in variables.items():
        schema = variable.schema
        if not is_time(schema.attrs):
            continue
        inherited = {key: schema.attrs[key] for key in ("units", "calendar") if key in schema.attrs}
        for name in bounds_of(owner, schema):
            if name in variables and variables[name].schema.ndim > schema.ndim:
                found.setdefault(name, inherited)
    return found


def is_time_name(name: str) -> bool:
    return _TIME_NAME.fullmatch(leaf_of(name)) is not None


def is_time_coordinate(name: str, schema: Schema) -> bool:
    """Tell whether a coordinate holds times, going by its type, its CF attributes or its name."""
    attrs = schema.attrs
    return schema.dtype.kind in "Mm" or (
        schema.dtype.kind in "iuf"
        and (
            " since " in str(attrs.get("units"))
            or str(attrs.get("axis")) == "T"
            or str(attrs.get("standard_name")) == "time"
            or is_time_name(name)
        )
    )


def time_order_warning(last: Any, times: Array, what: str) -> str | None:
    """Return a warning if `times` do not rise strictly from `last`, and else None.

    `last` is the time before them, in the same units, or None. `what` names the coordinate. NaN and
    NaT are ignored.
    """
    times = np.ravel(times) if last is None else np.append(last, times)
    times = times[times == times]
    wrong = np.flatnonzero(times[1:] <= times[:-1])
    if not len(wrong):
        return None
    before, after = times[wrong[0] : wrong[0] + 2]
    problem = (
        f"the time {after} is repeated"
        if before == after
        else f"the time runs backwards, from {before} to {after}"
    )
    more = f" ({len(wrong)} times in all are out of order)" if len(wrong) > 1 else ""
    return f"{what}: {problem}{more}"
