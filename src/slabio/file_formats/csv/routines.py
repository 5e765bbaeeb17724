"""The optional C routines, which count, examine, parse and format plain numbers and dates.

Each function gives up at anything unusual, or if the routines were not compiled, and none reports
an error. polars then parses the rows, or Python formats them, with the same result.
"""

import importlib
import re
from collections.abc import Sequence
from functools import cache
from types import ModuleType

import numpy as np

from slabio.engine.storage.files import Buffer
from slabio.file_formats.csv.dialect import Dialect, IndexValues, Tally, Trait
from slabio.file_formats.csv.notation import date_format
from slabio.file_formats.csv.text import terminated
from slabio.geometry.index import Array
from slabio.parallel.scratch import Scratch

compiled: ModuleType | None
try:
    compiled = importlib.import_module("slabio.file_formats.csv._kernel")
except ImportError:
    compiled = None

LONGEST_FIELD = 25
"""The most bytes that `format_rows` writes for a number and its separator."""
_OVERRUN = 64
_DATE_DIGITS = {"%Y": "\1" * 4} | {"%" + code: chr(n) * 2 for n, code in enumerate("mdHMS", 2)}


def examine(data: bytes, dialect: Dialect, scratch: Scratch) -> tuple[Tally, bytes] | None:
    """Tally a piece, and return the fields of its index columns, one a line and without quotes."""
    if compiled is None:
        return None
    syntax = terminated(data), dialect.sep, dialect.decimal
    # Nothing in a column of floats can change the type, once the decimal mark is known.
    floats = {c for c in dialect.used if dialect.traits[c] & Trait.REAL and dialect.marks.decimal}
    integers = len(floats) < len(dialect.used), not floats
    if not dialect.index and (counted := compiled.count(*syntax, *integers)):
        # A sign matters only for the type of the whole array, so any of its columns may note it.
        signs = bytes(dialect.used[0]) + bytes([Trait.NEGATIVE * (not floats and b"-" in data)])
        return Tally(counted[0], counted[1], signs), b""
    traits = bytearray(dialect.width)
    labels = scratch.bytes("labels", len(data) + 1 if dialect.index else 0)
    examined = 1 + max({*range(dialect.width)} - floats, default=0)
    found = compiled.examine(*syntax, dialect.roles, examined, traits, labels)
    return found and (Tally(found[0], found[1], bytes(traits)), labels[: found[2]].tobytes())


def parse_rows(data: bytes, dialect: Dialect, out: Array) -> bool:
    """Parse the array's columns into the C-ordered `out`, and tell whether that worked."""
    if compiled is None or out.dtype.kind == "u":
        return False
    distinct = sorted(set(dialect.used))
    in_order = distinct == list(dialect.used)
    values = out if in_order else np.empty((len(out), len(distinct)), out.dtype)
    syntax = dialect.sep, dialect.decimal, dialect.roles, out.dtype.kind == "i"
    done: bool = compiled.parse(terminated(data), *syntax, _powers_64(), values)
    if not in_order:
        out[...] = values[:, np.searchsorted(distinct, dialect.used)]
    return done


def parse_dates(lines: bytes, rows: int, dialect: Dialect) -> dict[int, IndexValues] | None:
    """Parse the only index column, if it holds dates that are all written alike, in digits."""
    (column, kind), *others = dialect.index.items()
    if compiled is None or others or not kind.startswith("dates"):
        return None
    first = lines[: lines.find(b"\n")].decode("latin-1")
    form = date_format(first, kind.endswith("day first") or dialect.options.dayfirst)
    if not form or form.may_swap:
        return None
    model = re.sub("%.", lambda code: _DATE_DIGITS.get(code[0], "%"), form.pattern)
    dates = np.empty(rows, "M8[s]")
    if not compiled.dates(lines, f"{model}\n".encode(), dates.view(np.int64)):
        return None
    return {column: IndexValues(dates + np.timedelta64(form.shift, "m"))}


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


def label_rows(text: Buffer, columns: Sequence[Array], sep: str) -> Buffer | None:
    """Put fields before the lines of a text, unless a column holds Python objects."""
    if compiled is None or any(column.dtype.kind != "S" for column in columns):
        return None
    for column in reversed(columns):
        out = np.empty(len(text) + column.nbytes + len(column), np.uint8)
        text = out[: compiled.label(text, column, column.itemsize, sep, out)]
    return text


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
