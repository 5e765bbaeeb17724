"""Tell titles, header and data apart at the top of a file.

When in doubt a row is data: reading it then fails with its line number, where taking it for
a title would drop it in silence.
"""

import re
from collections import Counter
from dataclasses import dataclass

from slabio.formats.csv.column_names import unguard
from slabio.formats.csv.dialect import ReadOptions
from slabio.formats.csv.fields import ALIGNED, Cells, split_cells
from slabio.formats.csv.notation import is_error, is_number, is_text
from slabio.formats.csv.text import Piece

_JUDGED_CELLS = 64
_VOTING_ROWS = 16
_LIKE_A_NUMBER = re.compile(r"[^\w\s]?\s*[-+]?[.,]?\d")
_UNIT = re.compile(
    r"[(\[{].*[)\]}]|.{0,8}[/%°^²³].{0,8}|-|1|units?|[kcdmnµu]?(?:m|g|s|l|L|Pa|W|J|V|Hz|mol)"
    r"|K|hPa|deg\w*|h|hr|min|sec|days?|ft|pp[mb]"
)


@dataclass(frozen=True)
class Row:
    """A row of the sample, judged by its first cells."""

    index: int
    width: int
    cells: list[str]
    numbers: int
    text: frozenset[int]
    """The columns that hold neither a number nor a missing value."""


class Rows:
    """The rows of a sample, judged when they are asked for."""

    def __init__(self, cells: Cells, options: ReadOptions) -> None:
        self.cells = cells
        self._missing = options.missing
        self._judged: dict[int, Row] = {}

    def __len__(self) -> int:
        return len(self.cells.first)

    def __getitem__(self, index: int) -> Row:
        if index not in self._judged:
            cells = self.cells.row(index, _JUDGED_CELLS)
            text = frozenset(i for i, cell in enumerate(cells) if is_text(cell, self._missing))
            numbers = sum(map(is_number, cells))
            self._judged[index] = Row(index, int(self.cells.widths[index]), cells, numbers, text)
        return self._judged[index]

    def filled_width(self, index: int) -> int:
        """Count a row's cells up to the last that is not empty."""
        first = self.cells.first[index]
        filled = (~self.cells.empty[first : first + self.cells.widths[index]]).nonzero()[0]
        return int(filled[-1]) + 1 if len(filled) else 1

    def typical(self, start: int = 0) -> Row:
        """Return a row of the kind that the table is made of: the commonest with numbers."""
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


def find_data(rows: Rows, names: list[str]) -> int:
    """Return the first row of data. `names` are columns that the header is known to have."""
    if names:
        for index in range(len(rows)):
            if not rows[index].text and not set(names) & set(rows[index].cells):
                break
            if set(names) <= set(map(unguard, rows.cells.row(index))):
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
    return (not row.text and any(row.cells)) or (
        row.width == typical.width and row.numbers > 0 and row.text <= typical.text
    )


def _skip_text(rows: Rows, start: int) -> int:
    """Pass over a row of units."""
    return start + 1 if start < len(rows) and _is_units(rows[start].cells) else start


def _is_damaged_data(rows: Rows, row: Row, typical: Row, below_header: bool) -> bool:
    if below_header and any(map(is_error, row.cells)):
        return True
    if typical.width == 1 and row.width == 1:
        cell, first = row.cells[0], int(rows.cells.first[row.index])
        quoted = rows.cells.piece.data[rows.cells.starts[first]] == ord('"')
        under_text = row.index > 0 and _adjacent(rows, row.index - 1)
        return below_header and (
            not cell
            or (not quoted and _LIKE_A_NUMBER.match(cell) is not None and not cell.startswith("'"))
            or (under_text and any(map(is_number, cell.split())))
        )
    if not row.numbers:
        return below_header and _lacks_only_its_numbers(rows, row, typical)
    if is_number(row.cells[0]) and row.numbers >= max(len(row.text), 2):
        return True
    if not below_header or (row.index > 0 and _is_units(row.cells)):
        return False
    return row.width == typical.width or any(
        not rows[above].numbers and rows[above].width == typical.width and _adjacent(rows, above)
        for above in range(row.index)[-1:]
    )


def _lacks_only_its_numbers(rows: Rows, row: Row, typical: Row) -> bool:
    """Recognise words and missing values right under a fuller row, which no header is."""
    if row.index == 0 or _is_units(row.cells):
        return False
    above = rows[row.index - 1]
    return (
        row.width == above.width == typical.width
        and sum(map(bool, above.cells)) > len(row.text)
        and (above.numbers > 0 or _adjacent(rows, above.index))
    )


def _adjacent(rows: Rows, index: int) -> bool:
    """Tell whether the next row follows with no line between."""
    starts = rows.cells.starts[rows.cells.first[index : index + 2]]
    between = rows.cells.piece.data[starts[0] : starts[-1]]
    return len(between.splitlines()) == 1


def may_be_data(rows: Rows, index: int) -> bool:
    """Tell whether a row of words lies right under a row that is as good a header."""
    if index < 1 or not _adjacent(rows, index - 1):
        return False
    upper, lower = rows[index - 1], rows[index]
    return (
        upper.width == lower.width
        and not (upper.numbers or lower.numbers)
        and _merit(lower.cells)[:2] == (True, True)
        and len(set(upper.cells)) == len(upper.cells)
        and all(cell and " " not in cell for cell in upper.cells)
    )


def _is_pandas_header(rows: Rows, index: int) -> bool:
    """Recognise `,0,1,2` above a column of row numbers, as pandas saves a bare array."""
    cells = rows[index].cells
    return (
        len(cells) > 1
        and cells == ["", *map(str, range(len(cells) - 1))]
        and index + 1 < len(rows)
        and all(
            rows[below].cells[0] == str(count)
            for count, below in enumerate(range(index + 1, len(rows))[:4])
        )
    )


def _is_units(cells: list[str]) -> bool:
    filled = [cell for cell in cells if cell]
    return 2 * sum(_UNIT.fullmatch(cell) is not None for cell in filled) > len(filled)


def find_header(above: Cells, sep: str, widths: range) -> list[str] | None:
    """Choose names that fill one of `widths` among the rows above the data, or its last comment."""
    candidates = []
    for index in range(len(above.first))[-8:]:
        start = int(above.starts[above.first[index]])
        end = int(above.ends[above.first[index] + above.widths[index] - 1])
        cells = _fit(above.row(index), above.piece.text(start, end), sep, widths)
        # A title that a spreadsheet has padded with separators fills its first cell alone.
        if cells and (len(cells) == 1 or any(cells[1:])):
            candidates.append(cells)
    if candidates:
        return [unguard(cell) for cell in max(reversed(candidates), key=_merit)]
    for start, end in above.comments[-1:]:
        line = above.piece.text(start, end).lstrip("#")
        comment = split_cells(Piece.of(line), sep)
        cells = _fit(comment.row(0), line, sep, widths) if len(comment.first) else None
        if cells and not any(map(is_number, cells)) and _merit(cells)[0]:
            return cells
    return None


def _fit(cells: list[str], line: str, sep: str, widths: range) -> list[str] | None:
    if sep == ALIGNED and len(cells) not in widths:
        # Names with spaces in them stand further apart, or have their units after them.
        for pattern in (r"\s{2,}|\t", r"\s+(?![(\[])"):
            if len(cells := re.split(pattern, line.strip())) in widths:
                break
    while len(cells) > widths[0] and not cells[-1]:
        cells.pop()
    return cells if len(cells) in widths else None


def _merit(cells: list[str]) -> tuple[bool, bool, int]:
    """Rank names above rules, units and the sparse row of a header's groups."""
    words = {cell for cell in cells if any(map(str.isalnum, cell))}
    return bool(words), not _is_units(cells), len(words)
