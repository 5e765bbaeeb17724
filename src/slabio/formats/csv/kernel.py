"""Shortcuts for plain rows: by the compiled kernel if it was built, else by NumPy and polars.

Each may give up, and none reports an error; both are left to the general code in `parse`.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from slabio.formats.csv import lazy_polars as runtime
from slabio.formats.csv.dialect import Dialect
from slabio.formats.csv.fields import ALIGNED, CR, LF
from slabio.geometry.index import Array, as_key, is_ascending

_BLOCK = 2**17
_INT64_DIGITS = 18
# polars pays for each column; wider tables are faster as one long column of cells.
_MAX_POLARS_WIDTH = 512


class Count(NamedTuple):
    rows: int
    lines: int


def count_rows(data: bytes, sep: str) -> Count | None:
    """Count rows and lines, if the text has no comment, lone CR or quoted line break."""
    if runtime.kernel is not None:
        found = runtime.kernel.count(_terminated(data), sep)
        return found and Count(*found)
    rows = _count_lines(data, sep)
    return None if rows is None else Count(rows, rows)


def are_integers(data: bytes, dialect: Dialect, rows: int) -> bool:
    """Tell whether counted rows surely hold nothing but integers that fit 64 bits."""
    if runtime.kernel is not None:
        return _run_kernel(data, dialect, ".", rows, True, bytearray())
    return _has_only_digits(data, dialect.sep)


def parse_rows(data: bytes, dialect: Dialect, decimal: str, out: Array) -> bool:
    """Parse counted rows into the C-ordered `out`, and tell whether that worked."""
    if runtime.kernel is not None and out.dtype.kind != "u" and is_ascending(dialect.columns):
        return _run_kernel(data, dialect, decimal, len(out), out.dtype.kind == "i", out.data)
    return _parse_with_polars(_terminated(data), dialect, decimal, out)


def _terminated(data: bytes) -> bytes:
    return data if data.endswith(b"\n") else data + b"\n"


def _run_kernel(
    data: bytes, dialect: Dialect, decimal: str, rows: int, integers: bool, out: Any
) -> bool:
    assert runtime.kernel is not None
    wanted = np.zeros(dialect.width, bool)
    wanted[as_key(dialect.columns)] = True
    done: bool = runtime.kernel.parse(
        _terminated(data), dialect.sep, decimal, wanted, rows, integers, _powers_of_ten(), out
    )
    return done


@cache
def _powers_of_ten() -> Array:
    """Return the leading 64 bits, rounded down, of each power that a double can need."""
    powers = [10**p << 64 if p >= 0 else (1 << 1300) // 10**-p for p in range(-342, 309)]
    return np.array([power >> (power.bit_length() - 64) for power in powers], np.uint64)


def _count_lines(data: bytes, sep: str) -> int | None:
    """Count the lines if each is surely one row; else return None.

    That is so without quotes, comments or a lone CR, if no line starts blank or with a separator.
    """
    if b'"' in data or b"#" in data:
        return None
    codes = np.frombuffer(data, np.uint8)
    if not len(codes) or codes[0] <= ord(" ") or codes[0] == ord(sep) or codes[-1] == CR:
        return None
    has_returns = b"\r" in data
    rows = 1
    for start in range(0, len(codes) - 1, _BLOCK):
        after = codes[start + 1 : start + 1 + _BLOCK]
        before = codes[start : start + len(after)]
        line_ends = before == LF
        rows += int(np.count_nonzero(line_ends))
        blank = after <= ord(" ")
        if sep > ALIGNED:
            blank |= after == ord(sep)
        blank &= line_ends
        if blank.any() or (has_returns and ((before == CR) & (after != LF)).any()):
            return None
    return rows


def _has_only_digits(data: bytes, sep: str) -> bool:
    # A misplaced minus sign passes, since its cell is an error whatever the type.
    if not data[-3:].rstrip(b"\r\n")[-1:].isdigit():
        return False
    codes = np.frombuffer(data, np.uint8)
    for start in range(0, len(codes), _BLOCK):
        block = codes[start : start + _BLOCK + _INT64_DIGITS + 1]
        digit = block - np.uint8(ord("0")) < 10
        separator = block == ord(sep)
        border = separator | (block == LF) | (block == CR)
        if not (digit | border | (block == ord("-"))).all() or (separator[:-1] & border[1:]).any():
            return False
        run = digit
        for shift in (1, 2, 4, 8, 3):  # Runs of 2, 4, 8, 16 and 19 digits.
            run = run[:-shift] & run[shift:]
            if not run.any():
                break
        else:
            return False
    return True


def _parse_with_polars(data: bytes, dialect: Dialect, decimal: str, out: Array) -> bool:
    pl = runtime.polars()
    if pl is None or dialect.width > _MAX_POLARS_WIDTH or b'"' in data:
        return False
    if decimal == "," and (dialect.sep == "," or b"." in data):
        return False
    used = dialect.columns
    number = runtime.polars_type(out.dtype)
    schema = {
        str(column): number if column in used else pl.String for column in range(dialect.width)
    }
    try:
        table = pl.read_csv(
            data,
            has_header=False,
            schema=schema,
            separator=dialect.sep,
            quote_char=None,
            decimal_comma=decimal == ",",
            null_values=["NA"] if b"A" in data else None,
        )
    except (pl.exceptions.PolarsError, OSError):
        return False
    if table.height != len(out):
        return False
    # polars fills a short row with nulls, as it does an empty cell.
    if any(table.null_count().row(0)):
        separators = np.count_nonzero(np.frombuffer(data, np.uint8) == ord(dialect.sep))
        regular = separators == len(out) * (dialect.width - 1)
        if not regular or dialect.sep == ALIGNED or out.dtype.kind != "f":
            return False
    columns = table.get_columns()
    for place, column in enumerate(used):
        row = 0
        for chunk in columns[column].get_chunks():
            out[row : row + len(chunk), place] = chunk.to_numpy()
            row += len(chunk)
    return True
