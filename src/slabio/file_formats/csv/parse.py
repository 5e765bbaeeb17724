"""The general parser: it turns rows of any form into an array, or says where and why it cannot.

The rows are split into fields, polars converts in bulk those that are ordinary numbers, and
`Notation` decides on the rest.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabio.errors import FormatError
from slabio.file_formats.csv.dialect import Dialect
from slabio.file_formats.csv.fields import ALIGNED, QUOTE_MARK, SPACE, Fields, Offsets, split_fields
from slabio.file_formats.csv.lazy_polars import import_polars
from slabio.file_formats.csv.notation import COMMA, POINT, Notation, is_number
from slabio.file_formats.csv.text import Piece
from slabio.geometry.index import as_array

# Fewer fields are parsed in less time than a call of polars takes, let alone its import.
_WORTH_POLARS = 128
# By decimal mark, the translation of a number into the form that polars reads.
_TO_STANDARD = {".": bytes.maketrans(b"dD", b"ee"), ",": bytes.maketrans(b"dD,.", b"ee.?")}


@dataclass(frozen=True)
class Fault:
    """An error within a piece. It becomes an exception once the piece's first line is known."""

    line: int
    """Counted from the piece's first line, from 0."""
    column: int
    cause: str

    @classmethod
    def at(cls, fields: Fields, field: int, cause: str) -> "Fault":
        """Place a cause at a field."""
        row = np.searchsorted(fields.first, field, side="right") - 1
        return cls(fields.line(field), int(field - fields.first[row]), cause)

    def below(self, first_line: int) -> "Fault":
        """Count the line from the file's start, given the line at which the piece starts."""
        return replace(self, line=first_line + self.line)

    def error(self, name: str, dialect: Dialect, first_line: int = 0) -> FormatError:
        """Make the exception, given the line at which the piece starts."""
        line = first_line + self.line
        message = f"{name}, line {line}, {dialect.label(self.column)}: {self.cause}"
        if line < dialect.first_line + (1 if dialect.labels else 3):
            message += f". If the data starts below this line, pass header_lines={line}"
        return FormatError(message)


def tabulate(piece: Piece, dialect: Dialect) -> tuple[Fields, Offsets, Fault | None]:
    """Split a piece into fields, and index those to be read by row and column.

    The index stops before the first ragged row, which is returned as a fault.
    """
    fields = split_fields(piece, dialect.sep, single_column=dialect.width == 1)
    ragged = fields.widths < dialect.width
    if (fields.widths > dialect.width).any():
        filled = np.concatenate(([0], np.cumsum(~fields.empty)))
        wanted = np.minimum(fields.widths, dialect.width)
        ragged |= filled[fields.first + fields.widths] > filled[fields.first + wanted]
    good = int(ragged.argmax()) if ragged.any() else len(ragged)
    fault = _ragged(fields, good, dialect) if good < len(ragged) else None
    return fields, fields.first[:good, None] + as_array(dialect.columns), fault


def _ragged(fields: Fields, row: int, dialect: Dialect) -> Fault:
    width, first = int(fields.widths[row]), int(fields.first[row])
    shown = fields.piece.text(int(fields.starts[first]), int(fields.ends[first + width - 1]))
    name = "spaces" if dialect.sep == ALIGNED else repr(dialect.sep)
    return Fault(
        fields.line(first),
        min(width, dialect.width),
        f"the row {shorten(shown)} has {width} field{'s' * (width != 1)}, but the table has "
        f"{dialect.width}; mend the row or start it with #, or pass sep= if fields are not "
        f"separated by {name}",
    )


def _fill_unusual(
    fields: Fields, chosen: Offsets, notation: Notation, values: NDArray[Any], unusual: Offsets
) -> int | None:
    """Parse the fields at positions `unusual` into `values`; return the first that is no number."""
    dtype = values.dtype
    if dtype.kind == "f":
        empty = fields.empty[chosen[unusual]]
        values[unusual[empty]] = np.nan
        unusual = unusual[~empty]
    known: dict[bytes, int | float | None] = {}
    data, unusual_fields = fields.piece.data, chosen[unusual]
    spans = fields.starts[unusual_fields].tolist(), fields.ends[unusual_fields].tolist()
    for place, field, start, end in zip(
        unusual.tolist(), unusual_fields.tolist(), *spans, strict=True
    ):
        if (key := data[start:end]) not in known:
            known[key] = field_value(fields.text(field), notation, dtype)
        if known[key] is None:
            return int(place)
        values[place] = known[key]
    return None


def field_value(text: str, notation: Notation, dtype: np.dtype[Any]) -> int | float | None:
    """Return the number in a stripped field, if the type can hold it."""
    value = notation.value(text)
    if value is None or isinstance(value, float):
        return value if dtype.kind == "f" else None
    if dtype.kind == "f":
        # By way of text, -0 keeps its sign and a huge integer becomes infinite.
        return float(str(value) if value or text[0] != "-" else "-0")
    return value if np.iinfo(dtype).min <= value <= np.iinfo(dtype).max else None


def bulk_values(
    fields: Fields, chosen: Offsets, decimal: str, dtype: np.dtype[Any]
) -> tuple[NDArray[Any], Offsets]:
    """Convert the `chosen` fields with polars; return the values, and where it could not."""
    pl = import_polars() if len(chosen) > _WORTH_POLARS else None
    if pl is None:
        return np.zeros(len(chosen), dtype), np.arange(len(chosen))
    number = {"f": pl.Float64, "i": pl.Int64, "u": pl.UInt64}[dtype.kind]
    # polars skips spaces before a number but not after it.
    padded = ((fields.flat[fields.ends[chosen] - 1] == SPACE) & ~fields.empty[chosen]).any()
    # The first line keeps polars from taking the text for an archive or a table of no columns.
    flat = fields.flat.tobytes()
    lines = b"0\n" + flat.translate(_TO_STANDARD[decimal], bytes([QUOTE_MARK]))
    column = pl.read_csv(
        lines,
        has_header=False,
        schema={"field": pl.String if padded or b" \1" in flat else number},
        separator="\2",
        quote_char=None,
        ignore_errors=True,
    ).to_series()[1:]
    if column.dtype == pl.String:
        column = column.str.strip_chars().cast(number, strict=False)
    unusual = np.flatnonzero(column.is_null().to_numpy()[chosen])
    return column.fill_null(0).to_numpy()[chosen], unusual


def parse(
    piece: Piece, dialect: Dialect, notation: Notation, dtype: np.dtype[Any]
) -> NDArray[Any] | Fault:
    """Parse rows of any form."""
    fields, table, ragged = tabulate(piece, dialect)
    chosen = table.ravel()
    values, unusual = bulk_values(fields, chosen, notation.decimal, dtype)
    failed = _fill_unusual(fields, chosen, notation, values, unusual)
    if failed is not None:
        return field_fault(fields, int(chosen[failed]), notation)
    return ragged or values.reshape(table.shape)


def field_fault(fields: Fields, field: int, notation: Notation) -> Fault:
    """Describe a field that cannot be read as a number."""
    text = fields.text(field)
    return Fault.at(fields, field, fields.piece.decoding_fault(text) or _explain(text, notation))


def _explain(field: str, notation: Notation) -> str:
    """Say why a field is no number, and which option would settle it."""
    shown = shorten(field)
    if not is_number(field):
        return (
            f"{shown} is not a number; mend it, leave the column out with columns=[...], "
            f"make it a coordinate with index=[...], or read the word as NaN with missing=[{shown}]"
        )
    if POINT.value(field) is not None and COMMA.value(field) is not None:
        mark = "," if "," in field else "."
        other = "." if mark == "," else ","
        return (
            f'{shown} may be a thousand or a fraction; pass decimal="{other}" if "{mark}" stands '
            f'between thousands, or decimal="{mark}" if it is the decimal mark'
        )
    fitting = "." if POINT.value(field) is not None else ","
    if fitting == notation.decimal:
        return f'{shown} has marks between thousands; pass decimal="{fitting}" to confirm that'
    return (
        f'{shown} does not fit the decimal mark "{notation.decimal}" of the table; mend it, '
        f'or pass decimal="{fitting}" if that is the mark'
    )


def shorten(text: str) -> str:
    """Quote text for a message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")
