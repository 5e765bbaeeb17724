"""What counts as a number, a date or text in a field, and how text is kept from passing for one.

Nothing is converted here. The patterns for numbers are valid both in Python and in polars.
"""

import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from slabio.geometry.index import Array

MISSING = frozenset(
    {"", "NA", "N/A", "n/a", "na", "N.A.", "n.a.", "#N/A", "#NA", "<NA>"}
    | {"NULL", "null", "None", "none", "missing"}
)
SPREADSHEET_ERROR = r"#(?:NV\b|[A-Z][A-Z/0-9]+[!?])"
NOT_FINITE = r"[+-]?(?:(?i:nan|inf|infinity)|1\.#(?:INF|IND|QNAN|SNAN)[01]*|nan\((?:ind|snan)\))"
"""The forms with `#` or brackets are what the C library of Windows prints."""
PLAIN = {
    **dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}", "-"),
    **dict.fromkeys("\xa0\u2007\u2009\u202f\u3000", " "),
    "\N{RIGHT SINGLE QUOTATION MARK}": "'",
    **{chr(ord(letter) + 0xFEE0): letter for letter in "0123456789+-.,"},
}
"""Typographic and full-width characters of numbers, with their forms in ASCII."""
OTHER_MARK = {".": ",", ",": "."}
_TO_PLAIN = str.maketrans(PLAIN)


def number_pattern(decimal: str, grouped: bool) -> str:
    """Return the pattern of a finite number. If `grouped`, the other mark may group thousands."""
    marks = " '" + OTHER_MARK[decimal] * grouped
    groups = "|".join(f"(?:[{mark}][0-9]{{3}})+" for mark in marks)
    digits = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{groups}))(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+"
    # Fortran drops the letter when an exponent has three digits: 0.1234-105.
    fortran = f"[0-9]?[{decimal}][0-9]{{3,}}[+-][1-3][0-9][0-9]"
    return f"[+-]?(?:(?:{digits})(?:[eEdD][+-]?[0-9]+)?|{fortran})"


_WITH_POINT, _WITH_COMMA = (re.compile(number_pattern(mark, True)).fullmatch for mark in ".,")


def marks_of(field: str) -> str:
    """Return the decimal marks with which a stripped field is a number: none, one or both."""
    field = field if field.isascii() else field.translate(_TO_PLAIN).strip()
    return "." * bool(_WITH_POINT(field)) + "," * bool(_WITH_COMMA(field))


def is_number(field: str) -> bool:
    return bool(marks_of(field))


def kind_of(field: str, missing: frozenset[str] = MISSING) -> str:
    """Return the *kind* of a stripped field as a letter.

    It is `e` for empty, `m` for missing or not finite, `i` for a plain integer, `n` for another
    number, `d` for a date and `t` for text.
    """
    if field in missing or re.fullmatch(NOT_FINITE, field):
        return "m" if field else "e"
    if is_number(field):
        return "i" if field.lstrip("+-").isdigit() else "n"
    return "d" if date_format(field, None) else "t"


class Marks(NamedTuple):
    """What some numbers show about the decimal mark."""

    decimal: str | None = None
    grouped: bool = False
    """Whether the other of point and comma may stand between thousands."""
    doubt: str | None = None
    """A field such as `1,234`, if no other shows the mark."""


def find_marks(fields: Sequence[str], sep: str) -> Marks:
    """Find the decimal mark from the first field that is a number with only one of the two."""
    if "," not in "".join(fields) and sep != ";":
        has_point = any("." in field and is_number(field) for field in fields)
        return Marks(".", sep == ",") if has_point else Marks()
    numbers = {field: marks for field in fields if (marks := marks_of(field))}
    commas, points = ([field for field in numbers if mark in field] for mark in ",.")
    decimal = next((marks for marks in numbers.values() if len(marks) == 1), None)
    # Where semicolons separate, `1.200` beside bare integers may well be a thousand.
    if not decimal and points and not commas and (sep != ";" or len(points) == len(numbers)):
        decimal = "."
    if not decimal:
        return Marks(doubt=next(iter(commas + points), None))
    # Where commas separate, only a spreadsheet's thousands put them in quotes.
    others = commas if decimal == "." else points
    return Marks(decimal, (decimal, sep) == (".", ",") or decimal in map(numbers.get, others))


@cache
def _date_patterns() -> list[re.Pattern[str]]:
    """The groups are named by their codes in `strptime`; `swap` marks a day that may be a month."""
    names = "jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    name = f"(?P<B>{names}|sep(?:t|tember)?|oct(?:ober)?|(?:nov|dec)(?:ember)?)"
    part = "(?:[012]?[0-9]|3[01])"
    day, month, year = f"(?P<d>{part})", f"(?P<m>{part})", r"(?P<Y>\d{4})"
    any_year, weekday = rf"(?:{year}|(?P<y>\d\d))", "(?:(?P<A>[a-z]+), )?"
    time = (
        r"(?:,?\s+|[t:_])(?P<H>[01]?\d|2[0-4])(?P<colon>:?)(?P<M>[0-5]\d)"
        r"(?:(?P=colon)(?P<S>[0-5]\d|60)(?:[.,](?P<f>\d{1,9}))?)?\s*(?P<p>[ap]m)?"
        r"\s*(?:z|utc|gmt|(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?"
    )
    days = (
        rf"{year}([-/.]){month}\2{day}",
        rf"(?=\d{{8}}\D){year}(?P<m>0\d|1[012]){day}",
        rf"{year}[-/](?P<m>0\d|1[012])",
        rf"{day}(?P<swap>[-/]){month}(?P=swap){any_year}",
        rf"(?=.{{8}}){day}(?P<swap>\.) ?{month}\. ?{any_year}",
        rf"{weekday}{day}\.?[- /]?{name}\.?[- /,]*{any_year}",
        rf"{weekday}{name}\.? (?:{day},? )?{year}",
    )
    return [re.compile(f"{day}(?:{time})?", re.ASCII | re.IGNORECASE) for day in days]


class DateFormat(NamedTuple):
    """How to parse all dates that are written like a given one."""

    pattern: str
    """For polars. A zone and 24:00 stand in it as they are written, which is fastest."""
    shift: int
    """The minutes to add for those."""
    digits: int
    """The digits of the fraction of a second."""
    may_swap: bool
    """Whether the day may be the month, which is taken to come first."""


def date_format(field: str, dayfirst: bool | None) -> DateFormat | None:
    """Return the format of a date. Without `dayfirst`, the day is first only before a dot."""
    if not field[-2:].isalnum() or not any(map(str.isdigit, field)):
        return None
    match = next(filter(None, (pattern.fullmatch(field) for pattern in _date_patterns())), None)
    if match is None:
        return None
    found = {code: text for code, text in match.groupdict().items() if text}
    codes = {code: "%" + code for code in found if len(code) == 1}
    shift = 60 * int(found.get("hours", 0)) + int(found.get("minutes", 0))
    shift = -shift if found.get("sign") == "+" else shift
    if found.get("swap", "?") in {True: "", None: "-/", False: "-/."}[dayfirst]:
        codes |= {"d": "%m", "m": "%d"}
    if "p" in found:
        codes["H"] = "%I"
    elif (found.get("H"), found.get("M"), found.get("S", "00")) == ("24", "00", "00"):
        codes |= {"H": "24", "M": "00"} | ({"S": "00"} if "S" in found else {})
        shift += 24 * 60
    if (digits := len(found.get("f", ""))) in (3, 6, 9):
        codes["f"] = f"%{digits}f"
    elif digits:
        codes["f"] = "%.f"
    pattern = field
    for code in sorted(codes, key=match.start, reverse=True):
        start = match.start(code) - (codes[code] == "%.f")
        pattern = pattern[:start] + codes[code] + pattern[match.end(code) :]
    return DateFormat(pattern, shift, digits, dayfirst is None and found.get("swap", "?") in "-/")


def coarsest(dates: Array, units: Sequence[str]) -> Array:
    """Return dates in the first of some units that holds them exactly."""
    counts, is_missing = dates.view(np.int64), np.isnat(dates)
    for unit in units:
        step = np.array(1, f"M8[{unit}]").astype(dates.dtype).astype(np.int64)
        if step and (((coarse := counts // step) * step == counts) | is_missing).all():
            return np.where(is_missing, counts, coarse).view(f"M8[{unit}]")
    return dates


# The prefixes that a spreadsheet acts on: those of formulas, and Excel's ``sep=`` line.
_ACTIVE = ("=", "+", "-", "@", "sep=")


def is_misleading(text: str) -> bool:
    """Tell whether a name or label would be evaluated by a spreadsheet, or be taken for data."""
    text = text.strip()
    is_error = re.fullmatch(SPREADSHEET_ERROR, text) is not None
    return text.lower().startswith(_ACTIVE) or is_number(text) or is_error


def unguard(field: str) -> str:
    """Remove the apostrophe that the writer puts before text that would not pass for text."""
    bare = field.lstrip("'")
    guarded = field != bare and (is_misleading(bare) or kind_of(bare.strip()) != "t")
    return field[1:] if guarded else field
