"""Turn whole rows of text into an array, or into an error that says where and why not."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabio.errors import FormatError
from slabio.formats.csv import lazy_polars as runtime
from slabio.formats.csv.dialect import Dialect
from slabio.formats.csv.fields import ALIGNED, QUOTE_MARK, SPACE, Cells, Offsets, split_cells
from slabio.formats.csv.notation import COMMA, POINT, Notation, is_number
from slabio.formats.csv.text import Piece
from slabio.geometry.index import as_array

# Fewer cells are parsed in less time than a call of polars takes, let alone its import.
_WORTH_POLARS = 128


@dataclass(frozen=True)
class Fault:
    """Something wrong in a piece, which does not know its place in the file."""

    line: int
    """Counted from the piece's first line, from 0."""
    column: int
    cause: str

    def error(self, name: str, dialect: Dialect, first_line: int) -> FormatError:
        """Make the error, given the line at which the piece starts."""
        line = first_line + self.line
        message = f"{name}, line {line}, {dialect.label(self.column)}: {self.cause}"
        if line < dialect.first_line + (1 if dialect.labels else 3):
            message += f". If the data starts below this line, pass header_lines={line}"
        return FormatError(message)


def tabulate(piece: Piece, dialect: Dialect) -> tuple[Cells, Offsets, Fault | None]:
    """Return the cells, those to be read by row and column, and the first ragged row.

    The table stops before that row.
    """
    cells = split_cells(piece, dialect.sep, single_column=dialect.width == 1)
    ragged = cells.widths < dialect.width
    if (cells.widths > dialect.width).any():
        filled = np.concatenate(([0], np.cumsum(~cells.empty)))
        wanted = np.minimum(cells.widths, dialect.width)
        ragged |= filled[cells.first + cells.widths] > filled[cells.first + wanted]
    good = int(ragged.argmax()) if ragged.any() else len(ragged)
    fault = _ragged(cells, good, dialect) if good < len(ragged) else None
    return cells, cells.first[:good, None] + as_array(dialect.columns), fault


def _ragged(cells: Cells, row: int, dialect: Dialect) -> Fault:
    width, first = int(cells.widths[row]), int(cells.first[row])
    shown = cells.piece.text(int(cells.starts[first]), int(cells.ends[first + width - 1]))
    name = "spaces" if dialect.sep == ALIGNED else repr(dialect.sep)
    return Fault(
        cells.line(first),
        min(width, dialect.width),
        f"the row {_shorten(shown)} has {width} cell{'s' * (width != 1)}, but the table has "
        f"{dialect.width}; mend the row or start it with #, or pass sep= if cells are not "
        f"separated by {name}",
    )


def _fill_odd(
    cells: Cells, chosen: Offsets, notation: Notation, values: NDArray[Any], odd: Offsets
) -> int | None:
    """Parse the cells at positions `odd` into `values`; return the first that is no number."""
    dtype = values.dtype
    if dtype.kind == "f":
        empty = cells.empty[chosen[odd]]
        values[odd[empty]] = np.nan
        odd = odd[~empty]
    known: dict[bytes, int | float | None] = {}
    raw, unit = cells.piece.raw, len(cells.piece.raw) // max(len(cells.piece.data), 1)
    odd_cells = chosen[odd]
    spans = (unit * cells.starts[odd_cells]).tolist(), (unit * cells.ends[odd_cells]).tolist()
    for place, cell, start, end in zip(odd.tolist(), odd_cells.tolist(), *spans, strict=True):
        if (key := raw[start:end]) not in known:
            known[key] = cell_value(cells.text(cell), notation, dtype)
        if known[key] is None:
            return int(place)
        values[place] = known[key]
    return None


def cell_value(text: str, notation: Notation, dtype: np.dtype[Any]) -> int | float | None:
    """Return the number in a stripped cell, if the type can hold it."""
    value = notation.value(text)
    if value is None or isinstance(value, float):
        return value if dtype.kind == "f" else None
    if dtype.kind == "f":
        # By way of text, -0 keeps its sign and a huge integer becomes infinite.
        return float(str(value) if value or text[0] != "-" else "-0")
    return value if np.iinfo(dtype).min <= value <= np.iinfo(dtype).max else None


def easy_values(
    cells: Cells, chosen: Offsets, decimal: str, dtype: np.dtype[Any]
) -> tuple[NDArray[Any], Offsets]:
    """Let polars parse some cells; return the values and the positions where it could not."""
    pl = runtime.polars() if len(chosen) > _WORTH_POLARS else None
    if pl is None:
        return np.zeros(len(chosen), dtype), np.arange(len(chosen))
    number = runtime.polars_type(dtype)
    # polars skips spaces before a number but not after it.
    padded = ((cells.flat[cells.ends[chosen] - 1] == SPACE) & ~cells.empty[chosen]).any()
    # The first line keeps polars from taking the text for an archive or a table of no columns.
    flat = cells.flat.tobytes()
    lines = b"0\n" + flat.translate(_spelling(decimal), bytes([QUOTE_MARK]))
    column = pl.read_csv(
        lines,
        has_header=False,
        schema={"cell": pl.String if padded or b" \1" in flat else number},
        separator="\2",
        quote_char=None,
        ignore_errors=True,
    ).to_series()[1:]
    if column.dtype == pl.String:
        column = column.str.strip_chars().cast(number, strict=False)
    odd = np.flatnonzero(column.is_null().to_numpy()[chosen])
    return column.fill_null(0).to_numpy()[chosen], odd


@cache
def _spelling(decimal: str) -> bytes:
    return bytes.maketrans(
        b"dD,." if decimal == "," else b"dD", b"ee.?" if decimal == "," else b"ee"
    )


def parse(
    piece: Piece, dialect: Dialect, notation: Notation, dtype: np.dtype[Any]
) -> NDArray[Any] | Fault:
    """Parse rows of any form."""
    cells, table, ragged = tabulate(piece, dialect)
    chosen = table.ravel()
    values, odd = easy_values(cells, chosen, notation.decimal, dtype)
    failed = _fill_odd(cells, chosen, notation, values, odd)
    if failed is not None:
        return cell_fault(cells, int(chosen[failed]), notation)
    return ragged or values.reshape(table.shape)


def cell_fault(cells: Cells, cell: int, notation: Notation) -> Fault:
    """Describe a cell that cannot be read as a number."""
    row = np.searchsorted(cells.first, cell, side="right") - 1
    return Fault(
        cells.line(cell), cell - int(cells.first[row]), _explain(cells.text(cell), notation)
    )


def _explain(cell: str, notation: Notation) -> str:
    """Say why a cell is no number, and which option would settle it."""
    shown = _shorten(cell)
    if not is_number(cell):
        return (
            f"{shown} is not a number; mend it, leave the column out with columns=[...], "
            f"or read it as NaN with missing=[{shown}]"
        )
    if POINT.value(cell) is not None and COMMA.value(cell) is not None:
        mark = "," if "," in cell else "."
        other = "." if mark == "," else ","
        return (
            f'{shown} may be a thousand or a fraction; pass decimal="{other}" if "{mark}" stands '
            f'between thousands, or decimal="{mark}" if it is the decimal mark'
        )
    fitting = "." if POINT.value(cell) is not None else ","
    if fitting == notation.decimal:
        return f'{shown} has marks between thousands; pass decimal="{fitting}" to confirm that'
    return (
        f'{shown} does not fit the decimal mark "{notation.decimal}" of the table; mend it, '
        f'or pass decimal="{fitting}" if that is the mark'
    )


def _shorten(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")
