"""The optional C kernel, which counts, parses and formats the commonest rows.

Each function gives up at anything unusual, or if the kernel was not compiled, and none reports
an error. The general code in `parse` and `formatting` then does the work, with the same result.
"""

import importlib
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from slabio.file_formats.csv.dialect import Dialect
from slabio.geometry.index import Array, as_array, is_ascending

compiled: ModuleType | None
try:
    compiled = importlib.import_module("slabio.file_formats.csv._kernel")
except ImportError:
    compiled = None

LONGEST_FIELD = 25
"""The most bytes that the kernel writes for a number and its separator."""
_OVERRUN = 64


class Count(NamedTuple):
    rows: int
    lines: int


def count_rows(data: bytes, sep: str) -> Count | None:
    """Count rows and lines, if the text is *plain*: no comment, lone CR or quoted line break."""
    found = compiled.count(_terminated(data), sep) if compiled else None
    return found and Count(*found)


def are_integers(data: bytes, dialect: Dialect, rows: int) -> bool:
    """Return True only if plain rows hold nothing but integers that fit int64."""
    return _parse(data, dialect, ".", rows, True, bytearray())


def are_numbers(data: bytes, dialect: Dialect) -> bool:
    """Return True only if the rows hold nothing but numbers and missing values."""
    count = count_rows(data, dialect.sep)
    return count is not None and any(
        _parse(data, dialect, decimal, count.rows, False, bytearray()) for decimal in ".,"
    )


def may_have_long_integers(data: bytes, decimal: str) -> bool:
    """Return False only if no integer has the 16 digits at which float64 starts to round."""
    return compiled is None or compiled.has_long_integer(_terminated(data), decimal)


def parse_rows(data: bytes, dialect: Dialect, decimal: str, out: Array) -> bool:
    """Parse plain rows into the C-ordered `out`, and tell whether that worked."""
    integers = out.dtype.kind == "i"
    if out.dtype.kind == "u":
        return False
    if is_ascending(dialect.columns):
        return _parse(data, dialect, decimal, len(out), integers, out.data)
    distinct, order = np.unique(as_array(dialect.columns), return_inverse=True)
    in_file_order = np.empty((len(out), len(distinct)), out.dtype)
    done = _parse(data, dialect, decimal, len(out), integers, in_file_order.data)
    out[...] = in_file_order[:, order]
    return done


def format_rows(block: Array, sep: str, decimal: str, decimals: int | None) -> Array | None:
    """Format a C-ordered 2-D block of float32, float64, int64 or uint64 as ASCII."""
    if compiled is None:
        return None
    code = block.dtype.char if block.dtype.kind == "f" else block.dtype.kind
    out = np.empty(LONGEST_FIELD * block.size + _OVERRUN, np.uint8)
    places = -1 if decimals is None else decimals
    size = compiled.format(block, code, block.shape[1], sep, decimal, places, _powers_128(), out)
    if size is None:
        return None
    out.resize(size, refcheck=False)
    return out


def _terminated(data: bytes) -> bytes:
    return data if data.endswith(b"\n") else data + b"\n"


def _parse(
    data: bytes, dialect: Dialect, decimal: str, rows: int, integers: bool, out: Any
) -> bool:
    wanted = np.zeros(dialect.width, bool)
    wanted[as_array(dialect.columns)] = True
    return compiled is not None and compiled.parse(
        _terminated(data), dialect.sep, decimal, wanted, rows, integers, _powers_64(), out
    )


@cache
def _powers_64() -> Array:
    """Return the leading 64 bits, rounded down, of each power of ten that parsing can need."""
    powers = [10**p << 64 if p >= 0 else (1 << 1300) // 10**-p for p in range(-342, 309)]
    return np.array([power >> (power.bit_length() - 64) for power in powers], np.uint64)


@cache
def _powers_128() -> Array:
    """Return the leading 128 bits, rounded up, of each power of ten that formatting can need."""
    powers = [10**p << 128 if p >= 0 else (1 << 1200) // 10**-p for p in range(-292, 325)]
    leading = [-(-power >> (power.bit_length() - 128)) for power in powers]
    return np.array([divmod(power, 2**64) for power in leading], np.uint64)
