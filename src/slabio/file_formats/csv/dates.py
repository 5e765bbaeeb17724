"""Parse dates and times as people write them, and format them in ISO 8601."""

import datetime
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from slabio.geometry.index import Array
from slabio.schema import Attrs

_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    name[:length]: number for number, name in enumerate(_MONTHS.split(), 1) for length in (3, 4, 9)
}
_YEAR = r"(?P<year>\d{4}|\d\d)"
# In the patterns whose order of day and month is ambiguous, the groups are named as if the day came
# first, and the group `swap` holds the separator.
_DAYS = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        r"(?P<year>\d{4})([-/.]?)(?P<month>\d\d?)\2(?P<day>\d\d?)",
        r"(?P<year>\d{4})[-/](?P<month>\d\d)",
        rf"(?P<day>\d\d?)(?P<swap>[-/])(?P<month>\d\d?)(?P=swap){_YEAR}",
        rf"(?=.{{8}})(?P<day>\d\d?)(?P<swap>\.) ?(?P<month>\d\d?)\. ?{_YEAR}",
        rf"(?:[a-z]+, )?(?P<day>\d\d?)\.?[- /]?(?P<month>[a-z]+)\.?[- /,]*{_YEAR}",
        r"(?:[a-z]+, )?(?P<month>[a-z]+)\.? (?:(?P<day>\d\d?),? )?(?P<year>\d{4})",
    )
]
_TIME = re.compile(
    r"(?:,?\s+|t)([01]?\d|2[0-4]):([0-5]\d)(?::([0-5]\d)(?:[.,](\d{1,9}))?)?\s*([ap]m)?"
    r"\s*(?:z|utc|gmt|([+-])(\d\d):?(\d\d)?)?$"
)
_EPOCH = datetime.date(1970, 1, 1).toordinal()
_NOT_A_TIME = np.iinfo(np.int64).min


class DateParser:
    """Parses the dates of one column, with one order of day and month.

    With `dayfirst=None`, a date such as 01.02.2024 has the day first, as it has wherever dots
    are used, and one such as 01/02/2024 has the month first.
    """

    def __init__(self, dayfirst: bool | None) -> None:
        self._month_first = {True: "", None: "-/", False: "-/."}[dayfirst]
        self._days: dict[str, int | None] = {}

    def parse(self, text: str) -> tuple[int, int] | None:
        """Return the seconds since 1970 and the nanoseconds, in UTC if a zone is given."""
        text = text.lower()
        time = _TIME.search(text)
        day = text[: time.start()] if time else text
        if day not in self._days:
            self._days[day] = self._parse_day(day)
        if (days := self._days[day]) is None or (not time and day.isdigit()):
            return None
        if not time:
            return days * 86400, 0
        hour, minute, second, fraction, half, sign, zone_hour, zone_minute = time.groups("")
        hours = int(hour) % 12 + 12 * (half == "pm") if half else int(hour)
        zone = int(sign + "1") * (60 * int(zone_hour or 0) + int(zone_minute or 0))
        minutes = days * 1440 + hours * 60 + int(minute) - zone
        return 60 * minutes + int(second or 0), int(fraction.ljust(9, "0"))

    def _parse_day(self, text: str) -> int | None:
        match = next(filter(None, (pattern.fullmatch(text) for pattern in _DAYS)), None)
        if match is None:
            return None
        found = match.groupdict()
        year, month, day = int(found["year"]), found["month"], found.get("day") or 1
        if found.get("swap", "?") in self._month_first:
            day, month = month, str(day)
        if len(found["year"]) == 2:
            year += 1900 if year >= 69 else 2000
        try:
            date = datetime.date(year, _MONTH_NUMBERS.get(month) or int(month), int(day))
        except ValueError:
            return None
        return date.toordinal() - _EPOCH


def is_date(text: str) -> bool:
    """Tell whether text is a date, with either order of day and month."""
    return any(DateParser(dayfirst).parse(text) for dayfirst in (True, False))


def as_datetimes(parsed: Sequence[tuple[int, int] | None]) -> Array:
    """Turn results of `DateParser.parse` into dates in seconds, or finer if they need it."""
    pairs = np.array([pair or (_NOT_A_TIME, 0) for pair in parsed], np.int64).reshape(-1, 2)
    return _with_nanoseconds(pairs[:, 0].astype("M8[s]"), pairs[:, 1])


def _with_nanoseconds(dates: Array, nanoseconds: Array) -> Array:
    sizes = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
    unit = next(unit for unit, size in sizes.items() if not (nanoseconds % size).any())
    return np.asarray(dates + (nanoseconds // sizes[unit]).astype(f"m8[{unit}]"))


def decode_times(numbers: Array, attrs: Attrs) -> Array:
    """Turn CF times into NumPy's dates, or into ISO text if their calendar is not NumPy's."""
    import cftime

    missing = np.isin(numbers, attrs.get("_FillValue", ())) | (numbers != numbers)
    numbers, units = np.where(missing, 0, numbers), str(attrs["units"])
    nanoseconds = np.zeros(len(numbers), np.int64)
    if units.startswith("nano"):  # cftime stops at microseconds.
        numbers, nanoseconds = np.divmod(numbers.astype(np.int64), 1000)
        units = units.replace("nano", "micro", 1)
    calendar = str(attrs.get("calendar", "standard"))
    dates: Any = cftime.num2date(numbers, units, calendar, only_use_cftime_datetimes=False)
    if not all(isinstance(date, datetime.datetime) for date in dates):
        return np.where(missing, "", np.array([date.isoformat() for date in dates], object))
    exact = _with_nanoseconds(np.array(dates, "M8[us]"), nanoseconds)
    return np.where(missing, np.datetime64("NaT"), exact)


def coarsest(dates: Array) -> Array:
    """Return dates in days, seconds or the coarsest fraction of a second that is exact."""
    for unit in ("D", "s", "ms", "us"):
        if np.array_equal(cast := dates.astype(f"M8[{unit}]"), dates, equal_nan=True):
            return cast
    return dates
