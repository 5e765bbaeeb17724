"""Tell titles, header and data apart at the top of a file.

When in doubt a row is data: reading it then fails with its line number, where taking it for
a title would drop it in silence.
"""

import re
from collections import Counter
from dataclasses import dataclass

from slabio.file_formats.csv.column_names import unguard
from slabio.file_formats.csv.dates import is_date
from slabio.file_formats.csv.dialect import ReadOptions
from slabio.file_formats.csv.fields import ALIGNED, Fields, split_fields
from slabio.file_formats.csv.notation import is_error, is_number, is_text
from slabio.file_formats.csv.text import Piece

_CLASSIFIED_FIELDS = 64
_VOTING_ROWS = 16
_LIKE_A_NUMBER = re.compile(r"[^\w\s]?\s*[-+]?[.,]?\d")
_UNIT = re.compile(
    r"[(\[{].*[)\]}]|.{0,8}[/%°^²³].{0,8}|-|1|units?|[kcdmnµu]?(?:m|g|s|l|L|Pa|W|J|V|Hz|mol)"
    r"|K|hPa|deg\w*|h|hr|min|sec|days?|ft|pp[mb]"
)


@dataclass(frozen=True)
class Row:
    """A row of the sample, classified by its first fields."""

    index: int
    width: int
    fields: list[str]
    numbers: int
    text: frozenset[int]
    """The columns that hold neither a number nor a missing value."""


class Rows:
    """The rows of a sample, each classified on first use."""

    def __init__(self, fields: Fields, options: ReadOptions) -> None:
        self.fields = fields
        self._missing = options.missing
        self._classified: dict[int, Row] = {}

    def __len__(self) -> int:
        return len(self.fields.first)

    def __getitem__(self, index: int) -> Row:
        if index not in self._classified:
            fields = self.fields.row(index, _CLASSIFIED_FIELDS)
            text = frozenset(i for i, field in enumerate(fields) if is_text(field, self._missing))
            numbers = sum(map(is_number, fields))
            self._classified[index] = Row(
                index, int(self.fields.widths[index]), fields, numbers, text
            )
        return self._classified[index]

    def filled_width(self, index: int) -> int:
        """Count a row's fields up to the last that is not empty."""
        first = self.fields.first[index]
        filled = (~self.fields.empty[first : first + self.fields.widths[index]]).nonzero()[0]
        return int(filled[-1]) + 1 if len(filled) else 1

    def typical(self, start: int = 0) -> Row:
        """Return a row with the width and the text columns that most rows with numbers have."""
        voters = [self[index] for index in range(start, len(self))[-_VOTING_ROWS:]]
        votes = Counter((row.width, row.text) for row in voters)
        # A header that fits breaks a tie between rows of different lengths.
        widths = Counter(row.width for row in voters)
        return max(
            voters,
            key=lambda row: (
                not row.text and (row.width > 1 or widths[1] * 2 >= len(voters)),
                row.numbers > 0,
                votes[row.width, row.text],
                widths[row.width],
            ),
        )


def find_data(rows: Rows, names: set[str]) -> int:
    """Return the first row of data. `names` are columns that the header is known to have."""
    if names:
        for index in range(len(rows)):
            if not rows[index].text and names.isdisjoint(rows[index].fields):
                break
            if names <= set(map(unguard, rows.fields.row(index))):
                return _skip_text(rows, index + 1)
    typical = rows.typical()
    if typical.text and not typical.numbers:
        return next(index for index in range(len(rows)) if rows[index].width == typical.width) + 1
    start = next((i for i in range(len(rows)) if _fits(rows[i], typical)), typical.index)
    if _is_pandas_header(rows, start):
        return start + 1
    below_header = True
    for index in reversed(range(start)):
        row = rows[index]
        if _is_damaged_data(rows, row, typical, below_header):
            start = index
        elif not row.numbers and rows.filled_width(index) >= min(typical.width, 2):
            below_header = False
    return start


def _fits(row: Row, typical: Row) -> bool:
    """Tell whether a row looks like data: it has no text, or only where the `typical` row has."""
    return (not row.text and any(row.fields)) or (
        row.width == typical.width and row.numbers > 0 and row.text <= typical.text
    )


def _skip_text(rows: Rows, start: int) -> int:
    """Return `start`, or the next row if this one holds units."""
    return start + 1 if start < len(rows) and _is_units(rows[start].fields) else start


def _is_damaged_data(rows: Rows, row: Row, typical: Row, below_header: bool) -> bool:
    """Tell whether a row above the first good one is faulty data, and not a title or header."""
    dated = (place for place in row.text & typical.text if is_date(typical.fields[place]))
    if below_header and (
        any(map(is_error, row.fields))
        or (row.width == typical.width and any(is_date(row.fields[place]) for place in dated))
    ):
        return True
    if typical.width == 1 and row.width == 1:
        field, first = row.fields[0], int(rows.fields.first[row.index])
        quoted = rows.fields.piece.data[rows.fields.starts[first]] == ord('"')
        under_text = row.index > 0 and _adjacent(rows, row.index - 1)
        return below_header and (
            not field
            or (
                not quoted and _LIKE_A_NUMBER.match(field) is not None and not field.startswith("'")
            )
            or (under_text and any(map(is_number, field.split())))
        )
    if not row.numbers:
        return below_header and _lacks_only_its_numbers(rows, row, typical)
    if is_number(row.fields[0]) and row.numbers >= max(len(row.text), 2):
        return True
    if not below_header or (row.index > 0 and _is_units(row.fields)):
        return False
    return row.width == typical.width or any(
        not rows[above].numbers and rows[above].width == typical.width and _adjacent(rows, above)
        for above in range(row.index)[-1:]
    )


def _lacks_only_its_numbers(rows: Rows, row: Row, typical: Row) -> bool:
    """Recognise a data row of only words and missing values by the fuller row above it."""
    if row.index == 0 or _is_units(row.fields):
        return False
    above = rows[row.index - 1]
    return (
        row.width == above.width == typical.width
        and sum(map(bool, above.fields)) > len(row.text)
        and (above.numbers > 0 or _adjacent(rows, above.index))
    )


def _adjacent(rows: Rows, index: int) -> bool:
    """Tell whether the next row follows with no line between."""
    starts = rows.fields.starts[rows.fields.first[index : index + 2]]
    between = rows.fields.piece.data[starts[0] : starts[-1]]
    return len(between.splitlines()) == 1


def may_be_data(rows: Rows, index: int) -> bool:
    """Tell whether a row of words lies right under a row that is as good a header."""
    if index < 1 or not _adjacent(rows, index - 1):
        return False
    upper, lower = rows[index - 1], rows[index]
    return (
        upper.width == lower.width
        and not (upper.numbers or lower.numbers)
        and _merit(lower.fields)[:2] == (True, True)
        and len(set(upper.fields)) == len(upper.fields)
        and all(field and " " not in field for field in upper.fields)
    )


def _is_pandas_header(rows: Rows, index: int) -> bool:
    """Recognise `,0,1,2` above a column of row numbers, as pandas saves a bare array."""
    fields = rows[index].fields
    return (
        len(fields) > 1
        and fields == ["", *map(str, range(len(fields) - 1))]
        and index + 1 < len(rows)
        and all(
            rows[below].fields[0] == str(count)
            for count, below in enumerate(range(index + 1, len(rows))[:4])
        )
    )


def _is_units(fields: list[str]) -> bool:
    """Tell whether most fields of a row look like units, such as ``[m]`` or ``kg/s``."""
    filled = [field for field in fields if field]
    return 2 * sum(_UNIT.fullmatch(field) is not None for field in filled) > len(filled)


def find_header(above: Fields, sep: str, widths: range) -> list[str] | None:
    """Choose names that fill one of `widths` among the rows above the data, or its last comment."""
    candidates = []
    for index in range(len(above.first))[-8:]:
        start = int(above.starts[above.first[index]])
        end = int(above.ends[above.first[index] + above.widths[index] - 1])
        line = above.piece.text(start, end)
        fields = _fit(above.row(index), line, sep, widths)
        # A title that a spreadsheet has padded with separators fills its first field alone.
        if fields and (len(fields) == 1 or any(fields[1:]) or line.endswith('""')):
            candidates.append(fields)
    if candidates:
        return [unguard(field) for field in max(reversed(candidates), key=_merit)]
    for start, end in above.comments[-1:]:
        line = above.piece.text(start, end).lstrip("#")
        comment = split_fields(Piece(line.encode(errors="surrogateescape"), "utf-8"), sep)
        fields = _fit(comment.row(0), line, sep, widths) if len(comment.first) else None
        if fields and not any(map(is_number, fields)) and _merit(fields)[0]:
            return fields
    return None


def _fit(fields: list[str], line: str, sep: str, widths: range) -> list[str] | None:
    """Return a line's names if their number can be made one of `widths`, and else None."""
    if sep == ALIGNED and len(fields) not in widths:
        # Names with spaces in them stand further apart, or have their units after them.
        for pattern in (r"\s{2,}|\t", r"\s+(?![(\[])"):
            if len(fields := re.split(pattern, line.strip())) in widths:
                break
    while len(fields) > widths[0] and not fields[-1]:
        fields.pop()
    return fields if len(fields) in widths else None


def _merit(fields: list[str]) -> tuple[bool, bool, int]:
    """Score a candidate header: names beat a row of dashes, of units, or of column groups."""
    words = {field for field in fields if any(map(str.isalnum, field))}
    return bool(words), not _is_units(fields), len(words)
