"""The reader's options, and the dialect of a file, which follows from them and from guesses."""

import codecs
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from slabio.file_formats.csv.fields import ALIGNED
from slabio.file_formats.csv.notation import MISSING, is_number
from slabio.geometry.index import Index


@dataclass(frozen=True)
class ReadOptions:
    """The caller's options. Those that are None are guessed from the file."""

    sep: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header_lines: int | None = None
    columns: tuple[int | str, ...] | None = None
    missing: frozenset[str] = MISSING
    transform: Callable[[Any], Any] | None = None
    index: tuple[int | str, ...] | bool = True
    """The columns that become coordinates; True for all that hold only dates or text."""
    dayfirst: bool | None = None

    @classmethod
    def check(
        cls,
        sep: str | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
        header_lines: int | None = None,
        columns: Iterable[int | str] | int | str | None = None,
        missing: Iterable[str] | str = (),
        transform: Callable[[Any], Any] | None = None,
        index: Iterable[int | str] | int | str | bool | None = None,
        dayfirst: bool | None = None,
    ) -> "ReadOptions":
        """Validate the caller's options and bring them into one form."""
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function of a polars table, not {transform!r}")
        if (
            header_lines is not None
            and (header_lines := check_integer(header_lines, "header_lines")) < 0
        ):
            raise ValueError(f"header_lines must not be negative, but is {header_lines}")
        if not isinstance(dayfirst, bool | None):
            raise TypeError(f"dayfirst must be True or False, not {dayfirst!r}")
        index = transform is None if index is None else index
        if transform is not None and index is not False:
            raise ValueError("index does not go with transform, which is given all columns")
        return cls(
            None if sep is None else check_separator(sep),
            None if decimal is None else check_decimal(decimal),
            None if encoding is None else check_encoding(encoding),
            header_lines,
            None if columns is None else _check_columns(columns, "columns"),
            MISSING | _check_missing(missing),
            transform,
            index if isinstance(index, bool) else _check_columns(index, "index"),
            dayfirst,
        )


class IndexColumn(NamedTuple):
    """A column that becomes a coordinate along the rows."""

    position: int
    dates: bool


@dataclass(frozen=True)
class Dialect:
    """Where a file's table starts and how its rows are built."""

    sep: str
    start: int
    """The offset of the first row of data."""
    first_line: int
    """The line number of that row, from 1."""
    width: int
    """The fields in a row, not counting empty ones after a trailing separator."""
    labels: tuple[str, ...] | None
    used: tuple[int, ...] | None = None
    """The columns of the array, in order; None for all."""
    index: tuple[IndexColumn, ...] = ()

    @property
    def columns(self) -> Index:
        """The columns of the array."""
        return range(self.width) if self.used is None else np.array(self.used, np.intp)

    def name(self, column: int) -> str:
        """Return a column's name in the header, or else one made from its position."""
        return (self.labels and self.labels[column]) or f"column_{column}"

    def label(self, column: int) -> str:
        """Name a column in a message."""
        name = self.labels[column] if self.labels and column < self.width else ""
        return f"column {column + 1}" + (f" ({name[:40]!r})" if name else "")


def check_separator(sep: str) -> str:
    """Return the separator as one character."""
    if sep in (r"\s+", "whitespace"):
        return ALIGNED
    if sep == r"\t":
        return "\t"
    if isinstance(sep, str) and len(sep.strip(" ")) == 1:
        sep = sep.strip(" ")
    if not isinstance(sep, str) or len(sep) != 1 or sep not in "\t !$%&*,/:;<=>@\\^_`|~":
        raise ValueError(
            f'sep must be one punctuation mark that no number contains, such as "," or "\\t", '
            f'or " " for aligned columns, not {sep!r}'
        )
    return sep


def check_decimal(decimal: str) -> str:
    """Return the decimal mark, if it is a point or a comma."""
    if decimal not in (".", ","):
        raise ValueError(f'decimal must be "." or ",", not {decimal!r}')
    return decimal


def check_encoding(encoding: str) -> str:
    """Return Python's standard name for an encoding."""
    try:
        "".encode(encoding)
        return codecs.lookup(encoding).name
    except LookupError:
        raise ValueError(f"unknown text encoding {encoding!r}") from None


def check_integer(value: Any, option: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{option} takes whole numbers, not {value!r}")
    return operator.index(value)


def _check_columns(columns: Iterable[int | str] | int | str, option: str) -> tuple[int | str, ...]:
    if isinstance(columns, str) or not isinstance(columns, Iterable):
        columns = [columns]
    checked = tuple(str(c) if isinstance(c, str) else check_integer(c, option) for c in columns)
    if not checked:
        raise ValueError(f"{option} must name at least one column")
    return checked


def _check_missing(missing: Iterable[str] | str) -> frozenset[str]:
    words = [missing] if isinstance(missing, str) or not isinstance(missing, Iterable) else missing
    words = list(words)
    for word in words:
        if not isinstance(word, str) or is_number(word.strip()):
            raise ValueError(
                f"missing takes words that are not numbers, not {word!r}; "
                "replace a number in the loaded array instead"
            )
    return frozenset(word.strip() for word in words)
