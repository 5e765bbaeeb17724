"""Read *index columns*: those of dates or text, which become coordinates along the rows.

The first rows decide which columns these are. Every rank needs all of a coordinate, so the values
are read in the first pass, where the ranks share the work and exchange what they find.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from slabio.file_formats.csv import kernel
from slabio.file_formats.csv.column_names import unguard
from slabio.file_formats.csv.dates import DateParser, as_datetimes, is_date
from slabio.file_formats.csv.dialect import Dialect, IndexColumn, ReadOptions
from slabio.file_formats.csv.fields import Fields, Offsets
from slabio.file_formats.csv.notation import Notation, is_error, is_number, is_text
from slabio.file_formats.csv.parse import Fault, shorten, tabulate
from slabio.file_formats.csv.text import Piece
from slabio.geometry.index import Array

_VOTING_FIELDS = 256
"""How many distinct texts of a column are examined to decide whether it holds dates."""
# What spreadsheets and laboratories put around numbers: 12%, $5, (7), <0.1.
_DECORATION = " \xa0%‰$€£¥()<>≤≥~*-"
_ISO_LINES = re.compile(rb"(?:\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d)?)?\n)*+")
_ZERO_PADDED = re.compile(r"0\d")


def find_index(
    sample: Piece, dialect: Dialect, options: ReadOptions, named: Sequence[int] | None
) -> Dialect:
    """Move the `named` columns, or else those without numbers, from the values to the index."""
    if named is None and kernel.are_numbers(sample.data, dialect):
        return dialect
    fields, table, _ = tabulate(sample, dialect)
    index = []
    for column in dict.fromkeys(map(int, dialect.columns) if named is None else named):
        chosen = fields.first[: len(table)] + column
        chosen = chosen[~fields.empty[chosen]]
        if named is None and any(is_number(fields.text(field)) for field in chosen[:1]):
            continue
        texts = _distinct(fields, chosen)[0]
        words = [text for text in texts if is_text(text, options.missing)]
        voters = words[:_VOTING_FIELDS]
        if 2 * sum(map(is_date, voters)) > len(voters):
            index.append(IndexColumn(column, dates=True))
        elif named is not None or (_are_labels(words) and not any(map(_is_quantity, texts))):
            index.append(IndexColumn(column, dates=False))
    taken = {column.position for column in index}
    used = tuple(int(column) for column in dialect.columns if column not in taken)
    # A table without numbers is no array, and the parser says so at its first word.
    if not index or (not used and named is None):
        return dialect
    return replace(dialect, used=used, index=tuple(index))


def _are_labels(words: list[str]) -> bool:
    return any(any(map(str.isalnum, word)) and not is_error(word) for word in words)


def _is_quantity(text: str) -> bool:
    """Tell whether text is a number with a unit or mark, such as ``12%``, and so no label."""
    return not text.startswith("'") and is_number(text.strip(_DECORATION))


def _raw(fields: Fields, chosen: Offsets) -> list[bytes]:
    spans = map(slice, fields.starts[chosen].tolist(), fields.ends[chosen].tolist())
    return list(map(fields.piece.data.__getitem__, spans))


def _distinct(fields: Fields, chosen: Offsets) -> tuple[list[str], Offsets, Offsets]:
    """Return the distinct texts, the first field with each, and each field's index among them."""
    numbers: dict[bytes, int] = {}
    codes = np.array([numbers.setdefault(raw, len(numbers)) for raw in _raw(fields, chosen)], int)
    firsts = chosen[np.unique(codes, return_index=True)[1]]
    return [fields.text(field) for field in firsts.tolist()], firsts, codes


@dataclass(frozen=True)
class IndexValues:
    """The values of one index column in one piece."""

    readings: tuple[Array | Fault, ...]
    """The values, or their first fault. Without ``dayfirst=``, dates are read in both orders."""
    doubt: Fault | None = None
    """The first date that the two orders read differently."""


def read_labels(
    fields: Fields, rows: int, column: IndexColumn, options: ReadOptions
) -> IndexValues:
    """Read an index column from the first `rows` rows of a piece."""
    chosen = fields.first[:rows] + column.position
    if column.dates:
        return _read_dates(fields, chosen, options)
    texts, firsts, codes = _distinct(fields, chosen)
    for text, field in zip(texts, firsts, strict=True):
        if cause := fields.piece.decoding_fault(text):
            return IndexValues((Fault.at(fields, field, cause),))
        if options.index is True and is_number(text):
            cause = (
                f"{shorten(text)} is a number, but the fields above it are words; if they are all "
                f"labels, pass index=[{column.position}], or else name the words in missing=[...]"
            )
            return IndexValues((Fault.at(fields, field, cause),))
    return IndexValues((np.array([unguard(text) for text in texts], object)[codes],))


def _read_dates(fields: Fields, chosen: Offsets, options: ReadOptions) -> IndexValues:
    orders = (True, None) if options.dayfirst is None else (options.dayfirst,)
    raw = _raw(fields, chosen)
    if _ISO_LINES.fullmatch(b"\n".join([*raw, b""])):
        with suppress(ValueError):
            return IndexValues((np.array(raw, "S19").astype("M8[s]"),) * len(orders))
    texts, firsts, codes = _distinct(fields, chosen)
    filled = np.array([text not in options.missing and text.lower() != "nat" for text in texts])
    readings: list[Array | Fault] = []
    for order in orders:
        dates = as_datetimes(list(map(DateParser(order).parse, texts)))
        if len(bad := np.flatnonzero(np.isnat(dates) & filled)):
            shown = shorten(texts[bad[0]])
            cause = (
                f"{shown} is not a date like the others in its column; mend it, start its row with "
                f"#, read it as missing with missing=[{shown}], or check dayfirst="
            )
            readings.append(Fault.at(fields, firsts[bad[0]], cause))
        else:
            readings.append(dates[codes])
    first, last = readings[0], readings[-1]
    if isinstance(first, Fault) or isinstance(last, Fault):
        return IndexValues(tuple(readings))
    if not len(differ := np.flatnonzero((first != last) & ~np.isnat(first))):
        return IndexValues((first,) * len(orders))
    cause = (
        f"{shorten(texts[codes[differ[0]]])} may have the day or the month first; "
        "pass dayfirst=True or dayfirst=False"
    )
    return IndexValues(tuple(readings), Fault.at(fields, chosen[differ[0]], cause))


def join_labels(pieces: Sequence[IndexValues], first_lines: Sequence[int]) -> Array | Fault:
    """Join a column's pieces, or return a fault with its line in the file."""
    joined, faults = [], []
    for reading in zip(*(piece.readings for piece in pieces), strict=True):
        lines = zip(reading, first_lines, strict=False)
        found = [part.below(line) for part, line in lines if isinstance(part, Fault)]
        faults += found[:1]
        joined += [] if found else [reading]
    if not joined:
        # The order of day and month that fits for longer is more likely to be the file's.
        return max(faults, key=lambda fault: fault.line)
    for piece, line in zip(pieces, first_lines, strict=False):
        if piece.doubt and len(joined) > 1:
            return piece.doubt.below(line)
    return np.concatenate(joined[0])


def as_numbers(texts: Array, notation: Notation) -> Array:
    """Return labels as numbers if that loses nothing, such as the zeros of `007`."""
    numbers = {text: notation.value(text) for text in set(texts)}
    if None in numbers.values() or any(map(_ZERO_PADDED.match, numbers)):
        return texts
    values = np.array([numbers[text] for text in texts])
    rounded = any(isinstance(n, int) and abs(n) > 2**53 for n in numbers.values())
    return values if values.dtype.kind in "iu" or not rounded else texts
