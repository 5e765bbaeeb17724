"""What a run says of itself: ``RUN.out.pfmetadata``, and the table of times in ``RUN.out.log``."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

from slabio.errors import FormatError
from slabio.geometry.index import Shape
from slabio.structs import dataclass

T = TypeVar("T")

MOST_BYTES = 2**26
MOST_FIELDS = 1000
_PLACES = ("cell", "x-face", "y-face", "z-face")
_JSON_NAMES: dict[type, str] = {dict: "an object", list: "a list", str: "text"}
LONGEST_LINE = 2**16
_HEADING = re.compile(rb"Sequence # +Time +\\Delta t +Dumpfile #")
# Sequence, time, time step and a letter, the file's number if one was written, and a letter.
_ROW = re.compile(
    rb" *\d+ +([-+.\deE]{1,32}) +\S+ . +(?:(\d{6,10}) +)?[^\d\s]? *\r?\n", flags=re.DOTALL
)


@dataclass(frozen=True)
class ListedField:
    """What the metadata says of a field, or of one component of a vector field."""

    name: str
    title: str
    units: str | None
    place: str
    on_surface: bool
    is_output: bool
    file: str
    """The file's name. For a series, a pattern with placeholders for one number or two."""
    numbers: range | None
    """The step numbers of a series; None for a single file."""
    steps_per_file: int


@dataclass(frozen=True)
class Metadata:
    """What slabio needs of a run's metadata."""

    shape: Shape
    """The grid's cells along (z, y, x)."""
    origin: tuple[float, ...]
    spacing: tuple[float, ...]
    """The cell size along (x, y, z), the order that `origin` has too."""
    version: str
    entries: tuple[ListedField, ...]
    multipliers: tuple[float, ...] | None
    """Each layer's factor on DZ, from the bottom; empty if all are 1, None if no key gives them."""
    first_step: int
    """The number of the run's first output, which is above 0 after a restart."""


def read_metadata(path: str) -> Metadata:
    with open(path, "rb") as file:
        text = file.read(MOST_BYTES + 1)
    try:
        if len(text) > MOST_BYTES:
            raise ValueError(f"it is larger than {MOST_BYTES} bytes")
        return _parse(json.loads(text))
    except (ValueError, OverflowError, RecursionError) as error:
        raise FormatError(f"{path} is not the metadata of a ParFlow run: {error}") from None


def _parse(document: Any) -> Metadata:
    domain = _member(_member(document, "domains", dict), "subsurface", dict)
    extent = _numbers(domain, "cell-extent", 3)
    if not all(isinstance(n, int) and 0 < n < 2**31 for n in extent):
        raise ValueError(f"the cell-extent is {extent}")
    origin, spacing = (tuple(map(float, _numbers(domain, key, 3))) for key in ("origin", "spacing"))
    inputs, outputs = (_member(document, key, dict, {}) for key in ("inputs", "outputs"))
    entries: dict[str, ListedField] = {}
    for section in (outputs, inputs):
        for title, field in section.items():
            for entry in _entries(title, field, section is outputs):
                if entries.setdefault(entry.name, entry) is not entry:
                    raise ValueError(f"two fields are named {entry.name!r}")
                if len(entries) > MOST_FIELDS:
                    raise ValueError(f"it has more than {MOST_FIELDS} fields")
    keys = _member(_member(inputs, "configuration", dict, {}), "data", dict, {})
    build = _member(_member(document, "parflow", dict, {}), "build", dict, {})
    return Metadata(
        tuple(extent[::-1]),
        origin,
        spacing,
        _member(build, "version", str, ""),
        tuple(entries.values()),
        _multipliers(keys, extent[2]),
        max(int(float(_member(keys, "TimingInfo.StartCount", str, "0"))), 0),
    )


def _entries(title: str, field: Any, is_output: bool) -> Iterator[ListedField]:
    if not _member(field, "type", str).startswith("pfb"):
        return
    place = _member(field, "place", str, "cell")
    if place not in _PLACES:
        raise ValueError(f"{title!r} has the place {place!r}")
    for item in _member(field, "data", list):
        label = f"{title} {_member(item, 'component', str, '')}".strip()
        name = re.sub(r"\W+", "_", label).strip("_")
        if not name or not label.isprintable():
            raise ValueError(f"a field is named {label!r}")
        numbers, steps_per_file = None, 1
        if "file" not in item:
            key, count = ("times-between", 3) if "times-between" in item else ("time-range", 2)
            first, last, steps_per_file = [*_numbers(item, key, count), 1][:3]
            if not all(isinstance(n, int) and abs(n) < 2**31 for n in item[key]):
                raise ValueError(f"the {key} of {title!r} is {item[key]}")
            numbers = range(first, last + 1)
        yield ListedField(
            name,
            label,
            _member(field, "units", str, "") or None,
            place,
            field.get("domain") == "surface",
            is_output,
            _member(item, "file" if numbers is None else "file-series", str),
            numbers,
            steps_per_file,
        )


def _multipliers(keys: Mapping[str, Any], layers: int) -> tuple[float, ...] | None:
    if keys and keys.get("Solver.Nonlinear.VariableDz") != "True":
        return ()
    if keys.get("dzScale.Type") != "nzList" or layers > len(keys):
        return None
    names = [f"Cell.{layer}.dzScale.Value" for layer in range(layers)]
    if not all(name in keys for name in names):
        return None
    values = tuple(float(_member(keys, name, str)) for name in names)
    if not all(0 < value < math.inf for value in values):
        raise ValueError(f"the layers' dzScale values are {values}")
    return values


def _member(parent: Any, key: str, kind: type[T], default: T | None = None) -> T:
    """Return the member `key` of a JSON object, after checking its type."""
    if not isinstance(parent, dict):
        raise ValueError(f"an object with {key!r} is expected, not {parent!r:.40}")
    value = parent.get(key, default)
    if not isinstance(value, kind) or (isinstance(value, str) and not value.isprintable()):
        raise ValueError(f"{key!r} should be {_JSON_NAMES[kind]}, not {value!r:.40}")
    return value


def _numbers(parent: Any, key: str, count: int) -> list[Any]:
    values = _member(parent, key, list)
    if len(values) != count or not all(
        type(v) in (int, float) and math.isfinite(v) for v in values
    ):
        raise ValueError(f"{key!r} should be {count} numbers, not {values!r:.60}")
    return values


def read_times(path: str) -> dict[int, float]:
    """Return the times by file number. The table is written last, so it may be missing."""
    times: dict[int, float] = {}
    if not os.path.isfile(path):
        return times
    in_table, latest = False, -math.inf
    with open(path, "rb") as log:
        for count, line in enumerate(iter(partial(log.readline, LONGEST_LINE), b""), 1):
            if not in_table:
                in_table, latest = _HEADING.match(line) is not None, -math.inf
            elif not line.strip() or line.startswith((b"END", b"Overland")):
                in_table = False
            elif not line.endswith(b"\n") and len(line) < LONGEST_LINE:
                break  # The log was cut off within this row.
            elif not line.startswith(b"---"):
                row = _ROW.fullmatch(line)
                time = _number(row[1]) if row else math.nan
                if row is None or not math.isfinite(time) or time < latest:
                    raise FormatError(
                        f"{path}, line {count}: {line!r:.80} is not the next row of the table of "
                        "times; without this log, the run opens with step numbers for times"
                    )
                latest = time
                if row[2]:
                    times[int(row[2])] = time
    return times


def _number(text: bytes) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
