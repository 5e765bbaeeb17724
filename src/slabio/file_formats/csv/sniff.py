"""Work out a file's dialect from a sample of its first lines."""

import re
from dataclasses import replace
from itertools import pairwise

import numpy as np

from slabio.errors import FormatError
from slabio.file_formats.csv.dialect import Dialect, ReadOptions, check_separator
from slabio.file_formats.csv.fields import ALIGNED, Fields, split_fields
from slabio.file_formats.csv.index_reading import find_index
from slabio.file_formats.csv.notation import is_number
from slabio.file_formats.csv.row_ends import whole_rows
from slabio.file_formats.csv.sniff_header import Row, Rows, find_data, find_header, may_be_data
from slabio.file_formats.csv.sniff_separator import excel_separator, guess_separator
from slabio.file_formats.csv.text import LINE_END, Piece, Text

SAMPLE = 16 * 2**10
MAX_TITLES = 2**20
"""How much text, comments aside, may precede the table unless `header_lines` says so."""
MAX_PREAMBLE = 64 * 2**20
MAX_PREAMBLE_LINES = 10**6
_ENOUGH_ROWS = 8
_BINARY = re.compile(rb"[\x00-\x08\x0e-\x19\x1c-\x1f]")


def guess_dialect(text: Text, options: ReadOptions) -> tuple[Dialect, Piece]:
    """Return the dialect, and the first rows of data."""
    size = SAMPLE
    while True:
        head = text.piece(text.start, text.line_border(text.start + size))
        _refuse_binary(text, head)
        whole = not text.piece(end := text.start + len(head.data), end + 1).data
        if found := _guess_from(text, head, options, whole):
            return found
        if size >= MAX_PREAMBLE or head.lines(len(head.data)) > MAX_PREAMBLE_LINES:
            raise FormatError(
                f"{text.name} has no data within its first {MAX_PREAMBLE // 2**20} MiB or "
                f"{MAX_PREAMBLE_LINES:,} lines, which is the limit for what precedes a table"
            )
        size = max(min(4 * size, MAX_PREAMBLE), len(head.data) + 1)


def _guess_from(
    text: Text, head: Piece, options: ReadOptions, whole: bool
) -> tuple[Dialect, Piece] | None:
    """Guess from the first lines, or return None if it takes more of them."""
    declared, skipped = excel_separator(head)
    body = skipped if options.header_lines is None else _skip_lines(head, options.header_lines)
    if body is None:
        if not whole:
            return None
        raise FormatError(
            f"{text.name}: header_lines={options.header_lines} reaches past the end of the file"
        )
    if declared and not options.sep:
        try:
            options = replace(options, sep=check_separator(declared))
        except ValueError as error:
            raise FormatError(f"{text.name}, line 1: {error}") from None
    sep = options.sep or guess_separator(head[body:] if head.data[body:].strip() else head, options)
    if body < len(head.data):
        rest = whole_rows(text, text.start + body, text.start + len(head.data), sep)
        head = text.piece(text.start, text.start + body + len(rest.data))
    skipped = min(skipped, body)

    rows = Rows(split_fields(head[body:], sep, single_column=True), options)
    if options.header_lines is None:
        names = {column for column in options.columns or () if isinstance(column, str)}
        first = find_data(rows, names) if len(rows) else 0
    else:
        first = 0
    if not whole and not _is_enough(rows, first):
        return None

    has_data = first < len(rows)
    start = body + int(rows.fields.starts[rows.fields.first[first]]) if has_data else len(head.data)
    above = split_fields(head[skipped:start], sep)
    width, labels = _find_columns(rows, first, above, sep, options)
    if not width:
        raise FormatError(f"{text.name}: the file is empty, or has only comments and blank lines")
    if fault := above.piece.decoding_fault(",".join(labels or ())):
        raise FormatError(f"{text.name}: the header {fault}")
    dialect = Dialect(sep, text.start + start, 1 + head.lines(start), width, labels)

    comma_is_a_guess = sep == "," and options.sep is None and options.decimal is None
    if comma_is_a_guess and _is_decimal_column(text, dialect, rows, first, above):
        return _guess_from(text, head, replace(options, sep=";"), whole)
    if options.columns is not None:
        dialect = replace(dialect, used=_resolve(text, dialect, options.columns))
    if options.index:
        named = None if options.index is True else _resolve(text, dialect, options.index)
        dialect = find_index(head[start:], dialect, options, named)
        if not len(dialect.columns):
            raise ValueError(f"{text.name}: index leaves no column for the array")
    if options.header_lines is None and has_data:
        _refuse_doubtful_header(text, dialect, rows, first)
    return dialect, head[start:]


def _refuse_binary(text: Text, head: Piece) -> None:
    if match := _BINARY.search(head.data, 0, SAMPLE):
        raise FormatError(
            f"{text.name}, line {1 + head.lines(match.start())}: this is not text "
            f"(it has the control character {match[0][0]:#04x}); export the table as CSV, "
            "or pass encoding= or format="
        )


def _skip_lines(head: Piece, count: int) -> int | None:
    offset = 0
    for _ in range(count):
        if offset == len(head.data):
            return None
        match = LINE_END.search(head.data, offset)
        offset = match.end() if match else len(head.data)
    return offset


def _is_enough(rows: Rows, first: int) -> bool:
    """Tell whether the sample reaches far enough into the table."""
    if first == len(rows):
        return False
    fields = rows.fields
    size = len(fields.flat) - sum(stop - start for start, stop in fields.comments)
    if size >= MAX_TITLES:
        return len(rows) > 1 or size >= MAX_PREAMBLE
    typical = rows.typical(first)
    return len(rows) - first >= _ENOUGH_ROWS and len(typical.text) < max(typical.numbers, 1)


def _find_columns(
    rows: Rows, first: int, above: Fields, sep: str, options: ReadOptions
) -> tuple[int, tuple[str, ...] | None]:
    """Return the number of columns and their names."""
    if first < len(rows):
        # A header that fits any of these rows shows that it is the others that are ragged.
        written = [rows.typical(first).width, rows[first].width, rows[len(rows) - 1].width]
        choices = [
            _possible_widths(rows, first, width, options) for width in dict.fromkeys(written)
        ]
    elif len(above.first):
        width = Rows(above, options).filled_width(len(above.first) - 1)
        choices = [range(width, width + 1)]
    else:
        return 0, None
    for widths in choices:
        if (header := find_header(above, sep, widths)) and (
            len(header) > 1 or widths is choices[0]
        ):
            return len(header), tuple(header)
    return choices[0][0], None


def _possible_widths(rows: Rows, first: int, written: int, options: ReadOptions) -> range:
    """Return the table's possible widths: empty last columns may be mere trailing separators."""
    fields = rows.fields
    firsts = fields.first[first:][fields.widths[first:] == written]
    wanted = max((c + 1 for c in options.columns or () if isinstance(c, int)), default=1)
    filled = np.flatnonzero(~fields.empty[firsts[:, None] + np.arange(written)].all(axis=0))
    least = max(int(filled.max(initial=0)) + 1, min(wanted, written))
    return range(least, written + 1)


def _is_decimal_column(text: Text, dialect: Dialect, rows: Rows, first: int, above: Fields) -> bool:
    """Tell one column with decimal commas from two columns of integers, or refuse to."""
    fields = rows.fields
    if dialect.width > 2 or (dialect.labels and dialect.width == 2) or first == len(rows):
        return False
    lines = [",".join(fields.row(index, 3)) for index in range(first, len(rows))[:256]]
    split = [line for line, width in zip(lines, fields.widths[first:], strict=False) if width > 1]
    if (
        not split
        or not all(map(is_number, lines))
        or b", " in fields.piece.data[fields.starts[fields.first[first]] :]
    ):
        return False
    one_name = len(above.first) > 0 and above.widths[-1] == 1
    one_name = one_name and above.line(above.first[-1]) + 1 == above.piece.lines(len(above.flat))
    padded = any(re.search(r",0\d", line) for line in split)
    if one_name and (padded or len(split) < len(lines)):
        return True
    if len(split) == len(lines) and (one_name or padded):
        raise FormatError(
            f"{text.name}, line {dialect.first_line}, column 1: {lines[0]!r} may be one number or "
            'two; pass decimal="," for one column with decimal commas, or sep="," for two columns'
        )
    return False


def _refuse_doubtful_header(text: Text, dialect: Dialect, rows: Rows, first: int) -> None:
    """Raise `FormatError` if it is unclear which row is the header and which the first data."""
    line, row = dialect.first_line, rows[first]
    below = [rows[index] for index in range(first + 1, len(rows))[:4]]
    if (
        first == 0
        and len(row.fields) > 1
        and row.fields == list(map(str, range(len(row.fields))))
        and len(below) > 1
        and all(re.search(r"[.,]", field) for other in below for field in other.fields)
    ):
        raise FormatError(
            f"{text.name}, line {line}, column 1: this row counts the columns, so it may be a "
            f"header or data; pass header_lines={line} or header_lines={line - 1}"
        )
    if dialect.index and not dialect.labels and _has_numbers_for_names(row, below):
        raise FormatError(
            f"{text.name}, line {line}, column 1: this row may be data, or a header whose names "
            f"are numbers; pass header_lines={line - 1} or header_lines={line}"
        )
    if first == 0 or dialect.sep == ALIGNED:
        return
    names = rows[first - 1]
    header = line - rows.fields.line(rows.fields.first[first])
    header += rows.fields.line(rows.fields.first[first - 1])
    if dialect.labels:
        if may_be_data(rows, first - 1):
            raise FormatError(
                f"{text.name}, line {header}, column 1: {names.fields[0][:60]!r} is not a number, "
                f"and the line above is a header too; pass header_lines={line - 1} to skip both"
            )
        return
    count = rows.filled_width(first - 1)
    is_prose = names.numbers or dialect.sep.encode() + b" " in _raw_row(rows, first - 1)
    if count > 1 and not is_prose:
        raise FormatError(
            f"{text.name}, line {line}, column {min(count, dialect.width) + 1}: the row has "
            f"{dialect.width} fields, but the header in line {header} has {count}; mend the file, "
            f"or pass header_lines={line - 1} to read it without names"
        )


def _has_numbers_for_names(row: Row, below: list[Row]) -> bool:
    """Recognise rising integers, such as years, above rows of fractions or of other lengths."""
    places = [place for place, field in enumerate(row.fields) if is_number(field)]
    names = [row.fields[place] for place in places]
    if not (names and below and all(name.isdecimal() and 3 <= len(name) <= 4 for name in names)):
        return False
    values = [other.fields[p] for other in below for p in places if p < len(other.fields)]
    are_years = all("1800" <= name <= "2200" and len(name) == 4 for name in names)
    alike = [len(value) == len(names[0]) and value.isdecimal() for value in values]
    rising = all(int(a) < int(b) for a, b in pairwise(names))
    if len(names) == 1:
        return are_years and not any(alike)
    return rising and (are_years or not any(alike))


def _raw_row(rows: Rows, index: int) -> bytes:
    start, stop = rows.fields.starts[rows.fields.first[index : index + 2]]
    return rows.fields.piece.data[start:stop]


def _resolve(text: Text, dialect: Dialect, columns: tuple[int | str, ...]) -> tuple[int, ...]:
    """Turn names and positions of columns into positions from 0."""
    labels, used = dialect.labels or (), []
    positions: dict[str, list[int]] = {}
    for position, label in enumerate(labels):
        positions.setdefault(label, []).append(position)
    for column in columns:
        if isinstance(column, int):
            if not -dialect.width <= column < dialect.width:
                raise IndexError(
                    f"{text.name} has {dialect.width} columns, so none at position {column}"
                )
            used.append(column % dialect.width)
        elif len(positions.get(column, ())) == 1:
            used += positions[column]
        elif column in positions:
            raise KeyError(f"{text.name} has several columns named {column!r}; give a position")
        else:
            present = ", ".join(map(repr, labels[:30])) + ", ..." * (len(labels) > 30)
            raise KeyError(
                f"{text.name} has no column {column!r}; "
                + (f"it has {present}" if labels else "it has no header, so give positions")
            )
    return tuple(used)
