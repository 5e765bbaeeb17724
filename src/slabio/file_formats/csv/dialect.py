"""The reader's options, and the dialect of a file, which follows from them and from guesses."""

import codecs
import operator
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from slabio.engine.sizes import parse_size
from slabio.engine.storage.inflated import MAX_INFLATED
from slabio.file_formats.csv.notation import MISSING, Marks, is_number
from slabio.file_formats.csv.text import ALIGNED, Grammar, grammar_of
from slabio.geometry.index import Array
from slabio.structs import dataclass

Names = tuple[str, ...] | None
COMMENT_OR_ROW = (
    "this line may be a comment, or a row whose label starts with #; pass comments=True to skip "
    "it, or comments=False to read it"
)


class Trait:
    """The bits that the fields of a column set in its byte. _parse.c knows the first six."""

    REAL = 1  # A field is neither an integer nor missing.
    MARKED = 2  # A number has a decimal mark.
    EMPTY = 4  # A field is empty, or is a word that means missing.
    NEGATIVE = 8  # An integer is below zero, or too large for any type of 64 bits.
    PADDED = 16  # An integer of three digits or more starts with 0, as ids do and months do not.
    ROUNDED = 32  # float64 does not hold an integer exactly.
    UNSIGNED = 64  # int64 does not hold an integer.
    LOWEST = 128  # An integer is the lowest of int64, which therefore cannot mark missing cells.


@dataclass(frozen=True)
class ReadOptions:
    """The caller's options. Those that are None are guessed from the file."""

    sep: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header_lines: int | None = None
    footer_lines: int | None = None
    comments: bool | None = None
    empty_rows: bool | None = None
    columns: tuple[int | str, ...] | None = None
    index: tuple[int | str, ...] | bool = True
    """The columns that become coordinates; True for all that hold only dates, text or ids."""
    dayfirst: bool | None = None
    missing: frozenset[str] = MISSING
    max_inflated: int = MAX_INFLATED

    @property
    def names(self) -> set[str]:
        """The names that the header is known to have."""
        given = (*(self.columns or ()), *(() if isinstance(self.index, bool) else self.index))
        return {column for column in given if isinstance(column, str)}

    @classmethod
    def check(cls, options: Mapping[str, Any]) -> "ReadOptions":
        """Validate the caller's options and bring them into one form."""
        given = {name: value for name, value in options.items() if value is not None}
        if (transform := given.pop("transform", None)) is not None:
            if not callable(transform):
                raise TypeError(f"transform must be a function of a table, not {transform!r}")
            if given.setdefault("index", False) is not False:
                raise ValueError("index does not go with transform, which is given all columns")
        return cls(**{name: _CHECKS[name](value, name) for name, value in given.items()})


class Bounds(NamedTuple):
    """The offsets between which the rows of data lie, and the lines before and after them."""

    start: int
    stop: int
    first_line: int
    lines_below: int


@dataclass(frozen=True)
class Dialect:
    """Where a file's table lies, how its rows are built, and what is done with each column."""

    options: ReadOptions
    encoding: str
    sep: str
    width: int
    """The fields in a row, not counting empty ones after a trailing separator."""
    names: Names
    units: Names
    used: tuple[int, ...]
    """The columns of the array, in order."""
    index: Mapping[int, str]
    """The columns that become coordinates, each with its "dates", "text" or "numbers"."""
    words: Mapping[int, list[str]]
    """For each column that holds text, some of its first fields."""
    marks: Marks
    traits: bytes
    """For each column, whether its first rows are `REAL` or `NEGATIVE`."""
    bounds: Bounds

    @property
    def decimal(self) -> str:
        """The decimal mark; a point while no field has shown it."""
        return self.marks.decimal or "."

    @property
    def grammar(self) -> Grammar:
        return grammar_of(self.sep, self.options.comments is not False, not self.words)

    @cached_property
    def roles(self) -> bytes:
        """For each column, what the C routines do: 0 to skip it, 1 for numbers, 2 for labels."""
        roles = bytearray(self.width)
        for role, columns in enumerate((self.used, self.index), 1):
            for column in columns:
                roles[column] = role
        return bytes(roles)

    def name(self, column: int) -> str:
        """Return a column's name in the header, or else one made from its position."""
        return (self.names and self.names[column]) or f"column_{column}"

    def place(self, column: int) -> str:
        """Name a column in a message."""
        name = self.names[column] if self.names and column < self.width else ""
        return f"column {column + 1}" + (f" ({name[:40]!r})" if name else "")

    def as_labels(self, column: int) -> str:
        """Return the option that makes one more column a coordinate."""
        return f"index={sorted({*self.index, column})}"

    def as_missing(self, words: Iterable[str]) -> str:
        """Return the option that makes more words mean missing."""
        return f"missing={sorted({*self.options.missing - MISSING, *(w[:60] for w in words)})}"


class Fault(NamedTuple):
    """An error within a piece. It becomes an exception once the piece's first line is known."""

    line: int
    """Counted from the piece's first line, from 0."""
    column: int
    cause: str
    is_about_row: bool = True
    """Whether the cause may be that the line is no part of the table."""


class IndexValues(NamedTuple):
    """The values of one index column in one piece."""

    values: Array | None
    fault: Fault | None = None
    retry: str | None = None
    """What the column may hold instead, if it has a fault: "text", or "dates, day first"."""
    doubt: Fault | None = None
    """The first date that would be another with the day first."""
    is_month_first: bool = False
    """Whether a date before any fault can only have the month first."""


class Tally(NamedTuple):
    """What the first pass finds in a piece."""

    rows: int = 0
    lines: int = 0
    traits: bytes = b""
    labels: Mapping[int, IndexValues] = {}
    fault: Fault | None = None
    marks: Marks = Marks()
    doubt: Fault | None = None
    """A field such as `1,234`, which is an error unless another piece shows the decimal mark."""
    empty_row: Fault | None = None
    """The first row of only separators, which may be a blank line or a row of missing values."""
    start: int = 0
    stop: int = 0


def positions(
    columns: Iterable[int | str] | None, names: Names, width: int, path: str
) -> tuple[int, ...]:
    """Turn names and positions of columns into positions from 0."""
    names, used = names or (), []
    known: dict[int | str, list[int]] = {}
    for position, name in enumerate(names):
        known.setdefault(name, []).append(position)
    for column in columns or ():
        if isinstance(column, int):
            if not -width <= column < width:
                raise IndexError(f"{path} has {width} columns, so none at {column}")
            used.append(column % width)
        elif len(known.get(column, ())) == 1:
            used += known[column]
        elif column in known:
            raise KeyError(f"{path} has several columns named {column!r}; give a position")
        else:
            present = ", ".join(map(repr, names[:30])) + ", ..." * (len(names) > 30)
            there = f"it has {present}" if names else "it has no header, so give positions"
            raise KeyError(f"{path} has no column {column!r}; {there}")
    return tuple(used)


def shown(text: str) -> str:
    """Quote text for a message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def check_separator(sep: Any, option: str = "sep") -> str:
    """Return the separator as one character."""
    if sep in (r"\s+", "whitespace"):
        return ALIGNED
    if sep == r"\t":
        return "\t"
    if isinstance(sep, str) and len(sep.strip(" ")) == 1:
        sep = sep.strip(" ")
    if not isinstance(sep, str) or len(sep) != 1 or sep not in "\t !$%&*,/:;<=>@\\^_`|~":
        raise ValueError(
            f'{option} must be one punctuation mark that no number contains, such as "," or "\\t", '
            f'or " " for aligned columns, not {sep!r}'
        )
    return sep


def check_decimal(decimal: Any, option: str = "decimal") -> str:
    if decimal not in (".", ","):
        raise ValueError(f'{option} must be "." or ",", not {decimal!r}')
    return str(decimal)


def check_encoding(encoding: Any, option: str = "encoding") -> str:
    """Return Python's standard name for an encoding."""
    try:
        "".encode(encoding)
        return codecs.lookup(encoding).name
    except LookupError:
        raise ValueError(f"unknown text {option} {encoding!r}") from None


def check_count(value: Any, option: str) -> int:
    if (count := _check_integer(value, option)) < 0:
        raise ValueError(f"{option} must not be negative, but is {count}")
    return count


def _check_integer(value: Any, option: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{option} takes whole numbers, not {value!r}")
    return operator.index(value)


def _check_flag(value: Any, option: str) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{option} must be True or False, not {value!r}")
    return value


def as_list(value: Any) -> list[Any]:
    """Return the items of an option that takes one or several."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _check_columns(columns: Any, option: str) -> tuple[int | str, ...] | bool:
    if option == "index" and isinstance(columns, bool):
        return columns
    if not (columns := as_list(columns)):
        raise ValueError(f"{option} must name at least one column")
    return tuple(str(c) if isinstance(c, str) else _check_integer(c, option) for c in columns)


def _check_missing(missing: Any, option: str) -> frozenset[str]:
    for word in (words := as_list(missing)):
        if not isinstance(word, str) or is_number(word.strip()):
            raise ValueError(
                f"{option} takes words that are not numbers, not {word!r}; "
                "replace a number in the loaded array instead"
            )
    return MISSING | {word.strip() for word in words}


_CHECKS: dict[str, Any] = {
    "sep": check_separator,
    "decimal": check_decimal,
    "encoding": check_encoding,
    "header_lines": check_count,
    "footer_lines": check_count,
    "comments": _check_flag,
    "empty_rows": _check_flag,
    "columns": _check_columns,
    "index": _check_columns,
    "dayfirst": _check_flag,
    "missing": _check_missing,
    "max_inflated": parse_size,
}
