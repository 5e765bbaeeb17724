"""Guess the separator from the last rows of a sample, which are the least likely to be titles."""

import re
from collections import Counter

from slabio.file_formats.csv.dialect import ReadOptions
from slabio.file_formats.csv.fields import ALIGNED, Fields, split_fields
from slabio.file_formats.csv.notation import is_number, is_text
from slabio.file_formats.csv.text import Piece

# In order of precedence: a comma may be a decimal mark and a space may be padding.
_CANDIDATES = ("\t", ";", "|", ",", ALIGNED)
_ROWS, _FIELDS = 16, 24
_EXCEL_LINE = re.compile(rb'"?sep=(.)"?[,;\t ]*(?:\r\n?|\n|\Z)', re.IGNORECASE)


def excel_separator(sample: Piece) -> tuple[str | None, int]:
    """Return the separator in Excel's `sep=` line, if there is one, and the line's length."""
    match = _EXCEL_LINE.match(sample.data)
    return (match[1].decode("latin-1"), match.end()) if match else (None, 0)


def guess_separator(sample: Piece, options: ReadOptions) -> str:
    """Choose the separator that makes the most regular table of numbers.

    A file of one column gets a separator that does not occur in it.
    """
    commas_split = options.decimal != "," or b'",' in sample.data
    lone = "," if commas_split else ";"
    present = [
        sep
        for sep in _CANDIDATES
        if sep == lone
        or (sep.encode() in sample.data and sep != ",")
        or (sep == ALIGNED and b"\t" in sample.data)
    ]
    if len(present) == 1:
        return lone
    return max(present, key=lambda sep: _score(split_fields(sample, sep), sep, lone, options))


def _score(fields: Fields, sep: str, lone: str, options: ReadOptions) -> tuple[int, ...]:
    """Rate a separator, above all by how many equally wide rows of numbers it yields."""
    numeric: Counter[int] = Counter()
    digits: Counter[int] = Counter()
    rows: Counter[int] = Counter()
    top = range(len(fields.first))[:_ROWS]
    headed = {int(fields.widths[i]) for i in top if not any(map(is_number, fields.row(i, 4)))}
    for index in range(len(fields.first))[-_ROWS:]:
        row = fields.row(index, _FIELDS)
        width = int(fields.widths[index])
        if width == 1 and sep != lone:
            continue
        # Spaces between thousands would make one number of two aligned columns,
        # so they count only under a header that fits.
        numeric[width] += not any(
            is_text(field, options.missing)
            or (" " in field and (width == 1 or width not in headed))
            for field in row
        )
        digits[width] += sum(sum(map(str.isdigit, field)) for field in row if is_number(field))
        rows[width] += 1
    if not rows:
        return (-1,)
    width = max(rows, key=lambda width: (numeric[width], digits[width], rows[width], width))
    mostly = 2 * rows[width] > min(len(fields.first), _ROWS)
    marked = width > 1 and sep != ALIGNED and (mostly or numeric[width] > 0)
    return numeric[width], marked, digits[width] > 0, digits[width], rows[width], width > 1
