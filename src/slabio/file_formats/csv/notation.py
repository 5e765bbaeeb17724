"""What counts as a number in a field. The kernel and polars must agree with this module."""

import math
import re
import unicodedata
from dataclasses import dataclass

MISSING = frozenset(
    {"", "NA", "N/A", "n/a", "na", "N.A.", "n.a.", "#N/A", "#NA", "<NA>"}
    | {"NULL", "null", "None", "none", "missing"}
)

SPREADSHEET_ERROR = r"#(?:NV\b|[A-Z][A-Z/0]++[!?])"

_NOT_FINITE = re.compile(r"[+-]?(?:nan|inf|infinity)", re.IGNORECASE | re.ASCII)
# What the C library of Windows prints.
_WINDOWS = re.compile(r"([+-]?)(?:1\.#(INF|IND|QNAN|SNAN)0*|nan\((?:ind|snan)\))")
_DIGIT = re.compile(r"\d")
_SPACE_MARKS = " '\N{RIGHT SINGLE QUOTATION MARK}"
_MINUS = str.maketrans("\N{MINUS SIGN}\N{EN DASH}", "--")
# int() refuses much longer input, and no such integer fits 64 bits.
_MAX_INTEGER_LENGTH = 400


def _grammar(decimal: str, group_marks: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?P<mark>[{group_marks}])\d{{3}}(?:(?P=mark)\d{{3}})*"
    # Fortran drops the letter when an exponent has three digits: 0.1234-105.
    exponent = r"[eEdD](?P<exponent>[+-]?\d+)|(?P<bare>[+-][1-3]\d\d)"
    return re.compile(
        rf"(?P<sign>[+-]?)(?=[{decimal}]?\d)(?P<whole>\d*+|{grouped})"
        rf"(?:[{decimal}](?P<fraction>\d*+))?(?:{exponent})?",
        re.ASCII,
    )


_OTHER_MARK = {".": ",", ",": "."}
_GRAMMARS = {
    (decimal, grouped): _grammar(decimal, _SPACE_MARKS + other * grouped)
    for decimal, other in _OTHER_MARK.items()
    for grouped in (False, True)
}


@dataclass(frozen=True)
class Notation:
    """The number format of a file."""

    decimal: str = "."
    grouped: bool = False
    """Whether the other of point and comma may stand between thousands."""
    missing: frozenset[str] = MISSING

    def value(self, field: str) -> int | float | None:
        """Return the number in a stripped field: NaN if it is missing, None if it is text."""
        if field in self.missing:
            return math.nan
        if not field.isascii():
            # No-break spaces and full-width digits, but not superscripts: 10² is not 102.
            if any(unicodedata.category(letter) == "No" for letter in field):
                return None
            field = unicodedata.normalize("NFKC", field).translate(_MINUS).strip()
        if match := _GRAMMARS[self.decimal, self.grouped].fullmatch(field):
            return _convert(match)
        if _NOT_FINITE.fullmatch(field):
            return float(field)
        if match := _WINDOWS.fullmatch(field):
            return float(match[1] + "inf") if match[2] == "INF" else math.nan
        return None if field else math.nan


def _convert(match: re.Match[str]) -> int | float | None:
    sign, whole, mark, fraction, exponent, bare = match.group(
        "sign", "whole", "mark", "fraction", "exponent", "bare"
    )
    if bare and (len(whole) > 1 or len(fraction or "") < 3):
        return None
    if mark:
        whole = whole.replace(mark, "")
    if fraction is None and exponent is None and len(whole) < _MAX_INTEGER_LENGTH:
        return int(sign + whole)
    return float(f"{sign}{whole}.{fraction or ''}e{exponent or bare or 0}")


POINT, COMMA = Notation(".", grouped=True), Notation(",", grouped=True)


def is_number(field: str) -> bool:
    """Tell whether a field is digits that make a number, with either decimal mark."""
    return _DIGIT.search(field) is not None and (
        POINT.value(field) is not None or COMMA.value(field) is not None
    )


def is_error(field: str) -> bool:
    """Tell whether a field is a spreadsheet's error, such as #DIV/0!."""
    return re.fullmatch(SPREADSHEET_ERROR, field) is not None


def is_text(field: str, missing: frozenset[str] = MISSING) -> bool:
    """Tell whether a field is neither a number nor missing, with either decimal mark."""
    return field not in missing and POINT.value(field) is None and COMMA.value(field) is None
