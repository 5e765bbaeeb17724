"""Times, counted anew in the units that a file has chosen."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import numpy as np

from slabio.engine.source import Source
from slabio.formats.conventions import bounds_of
from slabio.geometry.index import Array
from slabio.schema import Attrs

_NANOSECONDS = {"nanosecond": 1, "microsecond": 10**3, "millisecond": 10**6, "second": 10**9}
_NANOSECONDS |= {"minute": 60 * 10**9, "hour": 3600 * 10**9, "day": 86400 * 10**9}
_SYNONYMS = {"gregorian": "standard", "proleptic_gregorian": "standard"}
_SYNONYMS |= {"365_day": "noleap", "366_day": "all_leap"}
_NOT_A_TIME = np.iinfo(np.int64).min


@dataclass(frozen=True)
class Recount:
    """From steps since one origin to steps since another. All lengths are nanoseconds."""

    old_step: int
    shift: int
    new_step: int

    @classmethod
    def between(cls, given: Attrs, wanted: Attrs, what: str) -> Recount:
        with suppress(ValueError):
            if calendar_of(given) == calendar_of(wanted):
                (old_step, old_origin), (new_step, new_origin) = _scale(given), _scale(wanted)
                return cls(old_step, old_origin - new_origin, new_step)
        old, new = (f"{a.get('units')!r} ({calendar_of(a)} calendar)" for a in (given, wanted))
        raise ValueError(f"{what}: times in {old} cannot be counted in {new}")

    def __call__(self, values: Array) -> Array:
        """Integers stay integers if all of them come out whole."""
        if values.dtype.kind == "f":
            steps = values.astype(np.float64) * (self.old_step / self.new_step)
            return np.asarray(steps + self.shift / self.new_step)
        # Python's integers, because nanoseconds overflow 64 bits within three centuries.
        counts = [
            (n, 0) if n == _NOT_A_TIME else divmod(n * self.old_step + self.shift, self.new_step)
            for n in values.ravel().tolist()
        ]
        numbers = [whole + rest / self.new_step if rest else whole for whole, rest in counts]
        exact = all(isinstance(n, int) and -(2**63) <= n < 2**63 for n in numbers)
        return np.array(numbers, np.int64 if exact else np.float64).reshape(values.shape)


def calendar_of(attrs: Attrs) -> str:
    """One name for the calendars that agree on the dates of today."""
    calendar = str(attrs.get("calendar", "standard")).lower()
    return _SYNONYMS.get(calendar, calendar)


def at_least_seconds(attrs: Attrs) -> Attrs:
    """A first date may be a whole day, and the next one not."""
    unit, _, origin = attrs["units"].partition(" since ")
    is_coarse = _NANOSECONDS[unit.removesuffix("s")] > 10**9
    return {**attrs, "units": f"seconds since {origin}"} if is_coarse else attrs


def _scale(attrs: Attrs) -> tuple[int, int]:
    """The length of a step, and the origin after 1970, in nanoseconds."""
    import cftime

    unit, _, origin = str(attrs.get("units")).partition(" since ")
    if not origin:
        raise ValueError(f"{unit} are not the units of a time")
    calendar = str(attrs.get("calendar", "standard")).lower()
    step = _NANOSECONDS.get(unit.strip().lower().removesuffix("s"))
    if step is None:
        first, second = cftime.num2date([0, 1], f"{unit} since {origin}", calendar)
        step = (second - first) // timedelta(microseconds=1) * 1000
    start = cftime.num2date(0, f"seconds since {origin}", calendar)
    epoch = cftime.num2date(0, "seconds since 1970-01-01", calendar)
    return step, (start - epoch) // timedelta(microseconds=1) * 1000


def units_of_bounds(variables: Mapping[str, Source]) -> dict[str, Attrs]:
    """The ``units`` and ``calendar`` that cell bounds inherit from their time, by their name."""
    found: dict[str, Attrs] = {}
    for owner, source in variables.items():
        attrs = source.schema.attrs
        if " since " not in str(attrs.get("units")):
            continue
        inherited = {key: attrs[key] for key in ("units", "calendar") if key in attrs}
        for name in bounds_of(owner, source.schema):
            if name in variables and variables[name].schema.ndim > 1:
                found.setdefault(name, inherited)
    return found
