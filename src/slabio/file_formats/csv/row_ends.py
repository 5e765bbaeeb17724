"""Find where rows end, even if quotes hold line breaks."""

from slabio.errors import FormatError
from slabio.file_formats.csv import kernel
from slabio.file_formats.csv.fields import open_quote, quoted_length
from slabio.file_formats.csv.text import MAX_ROW, Piece, Text

MAX_QUOTED = 16 * 2**20
"""A quote that is not closed within this many characters is an ordinary character."""


def whole_rows(text: Text, start: int, offset: int, sep: str) -> Piece:
    """Read from the start of a row up to the first row that starts at or after `offset`."""
    stop = text.line_border(offset)
    piece = text.piece(start, stop)
    if b'"' not in piece.data or kernel.count_rows(piece.data, sep):
        return piece
    checked, rest = start, piece.data
    while (quote := open_quote(rest, sep)) is not None:
        length = _measure_quoted(text, checked + quote, sep)
        if not length:
            break
        checked += quote + length
        stop = text.line_border(checked + 1)
        if stop - offset > MAX_ROW:
            raise FormatError(
                f"{text.name}: the row at byte {offset} is longer than the limit of "
                f"{MAX_ROW // 2**20} MiB"
            )
        # A placeholder for the closing quote keeps the rest from being taken for a new line.
        checked, rest = checked - 1, b"?" + text.piece(checked, stop).data
    return piece if stop <= start + len(piece.data) else text.piece(start, stop)


def _measure_quoted(text: Text, quote: int, sep: str) -> int:
    """Return the length of the quoted field at the offset `quote`, or 0 if the quote is stray."""
    for size in (2**10, 2**17, MAX_QUOTED):
        data = text.piece(quote, quote + size).data
        ended = len(data) < size
        length = quoted_length(data + b"\n" * ended, sep)
        if length is not None or ended:
            return length or 0
    return 0
