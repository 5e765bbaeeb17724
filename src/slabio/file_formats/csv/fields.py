"""The general parser: polars reads rows of any form, and the dates and text of all rows.

The fields of a piece are one flat series of strings, row after row, so a table of a thousand
columns takes no more calls than one of two. Call these functions through `with_polars`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from slabio.file_formats.csv import notation
from slabio.file_formats.csv.dialect import (
    COMMENT_OR_ROW,
    Dialect,
    Fault,
    IndexValues,
    Tally,
    Trait,
    shown,
)
from slabio.file_formats.csv.lazy_polars import sized_pool
from slabio.file_formats.csv.notation import OTHER_MARK, Marks, is_number, kind_of, number_pattern
from slabio.file_formats.csv.text import ALIGNED, QUOTED, not_text, unquoted, with_line_feeds
from slabio.geometry.index import Array

with sized_pool():
    import polars as pl

_PADDING = " \t\r\n"
_CONSULTED_FIELDS = 4096
_UNDECODED = "\N{REPLACEMENT CHARACTER}"
_ANY_NUMBER = f"^(?:{number_pattern('.', True)}|{number_pattern(',', True)})$"
_Placer = Callable[..., Fault]
"""Takes a row, a column, a cause and `is_about_row`, and finds the row's line."""
_EMPTY_ROW = (
    "all fields are empty, as in a row of NaN from pandas or a blank row of a spreadsheet; pass "
    "empty_rows=True to read such rows as missing, or empty_rows=False to skip them"
)
_CENTURY = np.timedelta64(36525, "D")


class Table:
    """The rows of a piece that are neither blank nor comments, cut into fields."""

    def __init__(self, data: bytes, dialect: Dialect) -> None:
        self.dialect = dialect
        self.faults: list[Fault] = []
        """What is wrong with the rows, in no order."""
        self.data = self._without_comments(with_line_feeds(data))
        text, sep, width = self.data.decode(dialect.encoding, "replace"), dialect.sep, dialect.width
        self._is_misdecoded = _UNDECODED in text and text.encode() != self.data
        if '"' in text or sep == ALIGNED:
            self._written = pl.Series([text]).str.extract_all(dialect.grammar.field)[0]
            self._fields: pl.Series = self._written.str.head(-1).str.strip_chars(_PADDING)
        else:
            self._written = _split(text.replace("\n", "\n" + sep), sep)
            self._fields = self._written.str.strip_chars(_PADDING)
        ends = self._written.str.ends_with("\n").arg_true().to_numpy().astype(np.intp) + 1
        starts = np.concatenate(([0], ends))[:-1]
        # pandas writes the missing value of a lone column as "", to tell it from no row.
        is_row = (self._fields == '""').to_numpy()[starts] & (ends - starts == 1) & (width == 1)
        if '"' in text:
            inner = self._fields.str.slice(1).str.head(-1).str.replace_all('""', '"', literal=True)
            is_quoted = self._fields.str.contains(f"^{QUOTED}$")
            self._fields = inner.str.strip_chars(_PADDING).zip_with(is_quoted, self._fields)
        filled = np.concatenate(([0], np.cumsum((self._fields != "").to_numpy())))
        is_row |= filled[ends] > filled[starts]
        is_empty, self.empty_row = ~is_row & (ends - starts >= max(width, 2)), None
        if dialect.options.empty_rows:
            is_row |= is_empty
        elif dialect.options.empty_rows is None and is_empty.any():
            self.empty_row = Fault(self._line(int(starts[is_empty][0])), 0, _EMPTY_ROW, False)
        starts, ends = starts[is_row], ends[is_row]
        self.rows = len(starts)
        ragged = (ends - starts < width) | (filled[ends] > filled[np.minimum(starts + width, ends)])
        self._starts = starts[~ragged]
        for start, end in zip(starts[ragged][:1].tolist(), ends[ragged].tolist(), strict=False):
            row, count = sep.join(self._fields[start:end]), end - start
            cause = f"the row {shown(row)} has {count} field{'s' * (count > 1)}, and not {width}"
            self.faults.append(Fault(self._line(start), min(count, width), cause + "; mend it"))

    def _without_comments(self, data: bytes) -> bytes:
        """Empty the comments, and note a fault if one may be a row whose label starts with `#`."""
        dialect, parts, position = self.dialect, [], 0
        may_be_label = 0 in dialect.words and dialect.options.comments is None
        for start, stop in dialect.grammar.comments(data):
            parts.append(data[position:start])
            position = stop
            if may_be_label and not self.faults and _is_full(data[start : stop + 1], dialect):
                self.faults.append(Fault(data.count(b"\n", 0, start), 0, COMMENT_OR_ROW, False))
        return b"".join([*parts, data[position:]])

    def _line(self, field: int) -> int:
        return int(self._written[:field].str.count_matches("\n", literal=True).sum())

    def columns(self, columns: Sequence[int]) -> pl.Series:
        """Return the fields of some columns, row after row."""
        return self._fields.gather((self._starts[:, None] + np.array(columns, np.intp)).ravel())

    def fault(self, row: int, column: int, cause: str, is_about_row: bool = True) -> Fault:
        """Place a cause at a field, unless the field shows that the encoding is wrong."""
        field = int(self._starts[row]) + column
        line = self._line(field)
        if self._is_misdecoded and _UNDECODED in self._fields[field]:
            written = self.data.split(b"\n", line + 1)[line]
            cause, is_about_row = not_text(written, self.dialect.encoding), False
        return Fault(line, column, cause, is_about_row)

    def texts(self, column: int) -> pl.Series:
        """Return a column's fields, and note the first that is not in the encoding as a fault."""
        fields = self.columns([column])
        if self._is_misdecoded:
            for row in fields.str.contains(_UNDECODED, literal=True).arg_true()[:1]:
                self.faults.append(self.fault(row, column, ""))
        return fields

    def numbers(self, columns: Sequence[int]) -> "Numbers":
        """Read columns as numbers, and note the first field that is none as a fault."""
        numbers = Numbers(self.columns(columns), self.dialect)
        for place in numbers.wrong[:1]:
            row, column = place // len(columns), columns[place % len(columns)]
            field = numbers.fields[place]
            cause = _explain(field, column, self.dialect)
            self.faults.append(self.fault(row, column, cause, not is_number(field)))
        return numbers


def _is_full(line: bytes, dialect: Dialect) -> bool:
    """Tell whether a line has the table's width, and numbers where the table has."""
    fields = [unquoted(f).decode(dialect.encoding, "replace") for f in dialect.grammar.split(line)]
    if len(fields) < dialect.width or any(fields[dialect.width :]):
        return False
    kinds = {
        kind_of(fields[c], dialect.options.missing) for c in {*dialect.used} - {*dialect.words}
    }
    return "t" not in kinds and kinds != {"e"}


def _split(text: str, end: str) -> pl.Series:
    """Cut text into the parts that each stand before an `end`."""
    parts: pl.Series = pl.Series([text]).str.split(end)[0]
    return parts.head(-1)


class Numbers:
    """Fields as numbers, with nulls for those that are missing or wrong."""

    def __init__(self, fields: pl.Series, dialect: Dialect) -> None:
        self.fields = self._standard = fields
        if dialect.decimal == ",":
            self._standard = fields.str.replace_many([",", "."], [".", "?"])
        self.reals = self._standard.cast(pl.Float64, strict=False)
        self.wrong: pl.Series = pl.Series(dtype=pl.UInt32)
        """The positions of the fields that are neither numbers nor missing."""
        if self.reals.has_nulls():
            is_filled = ~fields.is_in(list(dialect.options.missing))
            if len(unusual := (self.reals.is_null() & is_filled).arg_true()):
                standard = _in_standard_form(fields.gather(unusual), dialect)
                places = pl.int_range(len(fields), eager=True)
                places = places.scatter(unusual, np.arange(len(unusual)) + len(fields))
                self._standard = pl.concat([self._standard, standard]).gather(places)
                self.reals = self._standard.cast(pl.Float64, strict=False)
                self.wrong = (self.reals.is_null() & is_filled).arg_true()

    def cast(self, kind: Any) -> pl.Series:
        """Return the fields that are integers of a type, and nulls for all others."""
        return self._standard.cast(kind, strict=False)

    def traits(self) -> Array:
        """Return the traits of each field."""
        exact, fields = self.cast(pl.Int128), self.fields
        found = {
            Trait.REAL: exact.is_null() & self.reals.is_not_null(),
            Trait.EMPTY: self.reals.is_null(),
            Trait.NEGATIVE: (exact < 0) | (exact >= 2**64),
            Trait.PADDED: exact.is_not_null() & fields.str.contains("^0[0-9][0-9]"),
            Trait.ROUNDED: exact != self.reals.cast(pl.Int128, strict=False),
            Trait.UNSIGNED: (exact >= 2**63) | (exact < -(2**63)),
            Trait.LOWEST: exact == -(2**63),
        }
        traits = np.zeros(len(fields), np.uint8)
        for bit, has in found.items():
            traits |= has.fill_null(False).to_numpy() * np.uint8(bit)
        traits[self.wrong.to_numpy()] = Trait.REAL
        return traits

    def to_numpy(self, dtype: np.dtype[Any]) -> Array:
        """Return the values, with NaN or the type's lowest for those that are missing."""
        if dtype.kind == "f":
            return self.reals.to_numpy()
        integers = self.cast(pl.Int64 if dtype.kind == "i" else pl.UInt64)
        return integers.fill_null(np.iinfo(dtype).min).to_numpy()


def _in_standard_form(fields: pl.Series, dialect: Dialect) -> pl.Series:
    """Rewrite unusual numbers as polars reads them, and anything else as null."""
    decimal = dialect.decimal
    text = pl.first().str.replace_many(notation.PLAIN).str.strip_chars()
    number = (
        text.str.replace_all(f"[ '{OTHER_MARK[decimal]}]", "")
        .str.replace_many([",", "d", "D"], [".", "e", "e"])
        .str.replace("([0-9])([+-])", "${1}e${2}")
    )
    not_finite = text.str.replace(r"1\.#INF.*|(?i:inf.*)", "inf").str.replace(r"1\..*|nan.*", "nan")
    standard = (
        pl.when(text.str.contains(f"^(?:{number_pattern(decimal, dialect.marks.grouped)})$"))
        .then(number)
        .when(text.str.contains(f"^(?:{notation.NOT_FINITE})$"))
        .then(not_finite)
    )
    return fields.to_frame().select(standard).to_series()


def _explain(field: str, column: int, dialect: Dialect) -> str:
    """Say why a field is no number, and which option would settle it."""
    marks = notation.marks_of(field)
    if not marks:
        others = [other for other in dialect.used if other != column]
        advice = f"read it as missing with {dialect.as_missing([field])}"
        if others and dialect.options.index:
            advice += f", or make the column a coordinate with {dialect.as_labels(column)}"
        if others:
            kept = sorted({*others, *dialect.index})
            advice += f", or leave it out with columns={kept if len(kept) < 13 else '[...]'}"
        return f"{shown(field)} is not a number; mend it, {advice}"
    if len(marks) == 2:
        mark = "," if "," in field else "."
        return (
            f'{shown(field)} may be a thousand or a fraction; pass decimal="{OTHER_MARK[mark]}" if '
            f'"{mark}" stands between thousands'
            + f', or decimal="{mark}" if it is the decimal mark'
            * (not dialect.marks.decimal)
        )
    if marks == dialect.decimal:
        return f'{shown(field)} has marks between thousands; pass decimal="{marks}" to confirm that'
    return f'{shown(field)} does not fit the decimal mark "{dialect.decimal}"; mend it'


def parse(data: bytes, dialect: Dialect, dtype: np.dtype[Any]) -> Array | Fault:
    """Parse the array's columns of a piece, or return its first fault."""
    table = Table(data, dialect)
    numbers = table.numbers(dialect.used)
    if table.faults:
        return min(table.faults)
    return numbers.to_numpy(dtype).reshape(-1, len(dialect.used))


def examine(data: bytes, dialect: Dialect) -> Tally:
    """Count the rows of a piece, find their traits and read their labels."""
    table, used = Table(data, dialect), sorted(set(dialect.used))
    numbers, traits = table.numbers(used), np.zeros(dialect.width, np.uint8)
    traits[used] = np.bitwise_or.reduce(numbers.traits().reshape(-1, len(used)))
    marks, doubt = Marks(), None
    if not dialect.marks.decimal:
        fields = numbers.fields
        consulted = pl.concat(fields.filter(fields.str.contains(p)) for p in ("[.,]", r"^-?\d+$"))
        marks = notation.find_marks(consulted.head(_CONSULTED_FIELDS).to_list(), dialect.sep)
    if marks.doubt:
        row, place = divmod(numbers.fields.index_of(marks.doubt) or 0, len(used))
        doubt = table.fault(row, used[place], _explain(marks.doubt, 0, dialect), False)
    labels = {c: _read_labels(table.texts(c), c, dialect, table.fault) for c in dialect.index}
    lines, fault = table.data.count(b"\n"), min(table.faults, default=None)
    return Tally(table.rows, lines, traits.tobytes(), labels, fault, marks, doubt, table.empty_row)


def plain_labels(lines: bytes, dialect: Dialect) -> Mapping[int, IndexValues] | None:
    """Read the labels that the C routines have set apart, or give None if they cannot be decoded.

    Their faults are placed as if each row were one line.
    """
    try:
        fields, count = _split(lines.decode(dialect.encoding), "\n"), len(dialect.index)
    except UnicodeDecodeError:
        return None
    return {
        c: _read_labels(fields.gather_every(count, n) if count > 1 else fields, c, dialect, Fault)
        for n, c in enumerate(sorted(dialect.index))
    }


def _read_labels(fields: pl.Series, column: int, dialect: Dialect, fault: _Placer) -> IndexValues:
    if dialect.index[column].startswith("dates"):
        return _read_dates(fields, column, dialect, fault)
    if dialect.index[column] == "numbers":
        numbers = Numbers(fields.str.strip_chars(), dialect)
        if len(numbers.wrong) or numbers.fields.str.contains("^0[0-9]").any():
            return IndexValues(None, retry="text")
        if not (integers := numbers.cast(pl.Int64)).has_nulls():
            return IndexValues(integers.to_numpy())
        is_rounded = (numbers.traits() & Trait.ROUNDED).any()
        return IndexValues(numbers.reals.to_numpy(), retry="text" if is_rounded else None)
    distinct = fields.unique(maintain_order=True)
    values, are_words = (
        distinct.to_numpy(),
        dialect.options.index is True and column in dialect.words,
    )
    unusual = distinct.str.contains(r"^[\s']|\s$" + f"|{_ANY_NUMBER}" * are_words)
    for place in np.flatnonzero(unusual.to_numpy()):
        if are_words and is_number(text := values[place].strip()):
            cause = (
                f"{shown(text)} is a number, but the column's first fields are words; "
                f"pass {dialect.as_labels(column)} if all are labels, or else "
                f"{dialect.as_missing(dialect.words[column])}"
            )
            return IndexValues(None, fault(fields.index_of(values[place]), column, cause, False))
        values[place] = notation.unguard(values[place].strip())
    if len(values) < len(fields):
        values = values[fields.cast(pl.Enum(distinct)).to_physical().to_numpy()]
    return IndexValues(values)


def _read_dates(fields: pl.Series, column: int, dialect: Dialect, fault: _Placer) -> IndexValues:
    """Parse all dates that are written like the first, and then the rest in the same way."""
    options = dialect.options
    dayfirst = dialect.index[column].endswith("day first") or options.dayfirst
    dates, rows = np.full(len(fields), "NaT", "M8[us]"), np.arange(len(fields))
    proof, doubt, is_stripped = len(rows), None, False  # The first row with a day above 12 second.
    while len(rows):
        form, failed = notation.date_format(field := fields[0], dayfirst), np.ones(len(rows), bool)
        if form:
            parsed = _in_one_format(fields, form)
            failed = np.isnat(parsed)
            if form.may_swap:
                months = parsed.astype("M8[M]")
                days = (parsed - months).astype("m8[D]").view(np.int64) * ~failed
                proof = rows[days >= 12].min(initial=proof)
                for place in np.flatnonzero((days != months.view(np.int64) % 12) & ~failed)[:1]:
                    cause = f"{shown(fields[int(place)])} may have the day or the month first"
                    cause += "; pass dayfirst=True or dayfirst=False"
                    doubt = doubt or fault(int(rows[place]), column, cause, False)
            dates = dates.astype(np.result_type(dates, parsed), copy=False)
            parsed = parsed + np.timedelta64(form.shift, "m") if form.shift else parsed
            dates[rows if len(rows) < len(dates) else ...] = parsed
        if failed[0] and is_stripped:
            cause = f"{shown(field)} is not a date like the others in its column; mend it, or "
            cause += f"read it as missing with {dialect.as_missing([field])}"
            retry = None
            if form and options.dayfirst is not None:
                cause += f", or pass dayfirst={not dayfirst}"
            elif form:
                cause += f", or the column as text with {dialect.as_labels(column)}"
                retry = "dates, day first" if form.may_swap else "text"
            return IndexValues(
                None, fault(int(rows[0]), column, cause), retry, None, proof < rows[0]
            )
        if not failed.any():
            break
        fields, rows = fields.filter(failed), rows[failed]
        if not is_stripped:
            fields, is_stripped = fields.str.strip_chars(), True
            is_filled = ~fields.is_in([*options.missing, "NaT", "nat", "NaN", "nan"])
            fields = fields.filter(is_filled).str.replace(r"(?i)(sep)t([^e])", "${1}${2}")
            rows = rows[is_filled.to_numpy()]
    dates = notation.coarsest(dates, ("s", "ms", "us"))
    return IndexValues(dates, None, None, doubt, proof < len(dates))


def _in_one_format(fields: pl.Series, form: notation.DateFormat) -> Array:
    """Parse dates, with NaT for those that have another format."""
    is_fine = form.digits > 6 or ("%.f" in form.pattern and fields.str.contains(r"\.\d{7}").any())
    unit: Any = "ns" if is_fine else "us"
    parsed = fields.str.to_datetime(form.pattern, time_unit=unit, strict=False, cache=False)
    dates = parsed.to_numpy(writable=True)
    if "%y" in form.pattern:
        dates[dates >= np.datetime64("2069")] -= _CENTURY
    elif not is_fine and (is_early := dates < np.datetime64("0100")).any():
        # polars takes a year of two digits for one of the first century.
        dates[is_early & ~fields.str.contains(r"(?:^|\D)00\d\d").to_numpy()] = "NaT"
    return dates
