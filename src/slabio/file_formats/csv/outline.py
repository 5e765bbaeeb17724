"""Find the table among the other lines of a file, and its dialect, from the first and last lines.

Each field has a *kind*, and rows whose kinds agree form a *run*. The table is the run with the most
numbers. The rows of words above it are its names and units, and all other lines are notes. A row
that touches the table and resembles its rows is left in it, so that parsing fails at its line,
where taking it for a note would drop it from the data in silence.
"""

import codecs
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate, compress, pairwise, takewhile
from typing import Any

from slabio.errors import FormatError
from slabio.file_formats.csv import notation
from slabio.file_formats.csv.dialect import (
    COMMENT_OR_ROW,
    Bounds,
    Dialect,
    Names,
    ReadOptions,
    Trait,
    check_separator,
    positions,
    shown,
)
from slabio.file_formats.csv.notation import SPREADSHEET_ERROR, date_format, is_number, unguard
from slabio.file_formats.csv.text import ALIGNED, Text, grammar_of, not_text, terminated, unquoted
from slabio.structs import dataclass, replace

SAMPLE = 16 * 2**10
MAX_NOTES = 2**20
"""How much text, comments aside, may precede or follow the table unless an option says so."""
MAX_PREAMBLE = 64 * 2**20
MAX_PREAMBLE_LINES = 10**6
_FEW_LINES = 6
"""So many of the first lines are enough, if they leave nothing open."""
# In order of precedence: a comma may be a decimal mark and a space may be padding.
_SEPARATORS = ("\t", ";", "|", ",", ALIGNED)
_EXCEL_LINE = re.compile(rb'"?sep=(.)"?[,;\t ]*(?:\r\n?|\n|\Z)', re.IGNORECASE)
_TEXT = b"\t\n\v\f\r\x1a\x1b" + bytes(range(32, 256))
_LABELLED = re.compile(rb"(?m)^#[^\s#].*[,;\t| ][-+.\d]*+(?<=\d)\r?$")
_LAST_COMMENTS = re.compile(rb"(?m)(?:^#\S.*\n(?=#\S))?^[ \t]*#.*\s*\Z")
_QUOTED = re.compile(rb'(?m)(?:^|(?<=[,;|\t ]))"(?:[^"\n]|"")*+"(?=[,;|\t ]|\r?$)')
_SAME_DIGITS = bytes.maketrans(b"023456789", b"111111111")
_AS_PATTERN = str.maketrans("iem", "n??")
_SUMMARY = r"(?i)(grand )?(totals?|totale|totaal|sum|summe|somme|gesamt|mean|average|mittelwert):?"
# What spreadsheets and laboratories put around numbers: 12%, $5, (7), <0.1.
_DECORATION = " \xa0%‰$€£¥()<>≤≥~*-"


@lru_cache(maxsize=8)
def _classifier(encoding: str, missing: frozenset[str]) -> Callable[[bytes], str]:
    """Return a function that gives the kind of a field whose digits have all become ones."""
    shapes = (re.sub("[0-9]", "1", word) for word in missing)
    words = frozenset(shape for shape in shapes if notation.kind_of(shape) != "d")
    return lru_cache(4096)(
        lambda f: notation.kind_of(unquoted(f).decode(encoding, "replace"), words)
    )


class Row:
    """A row of a sample. Its `number` is its position there, with blank rows but not comments."""

    def __init__(self, sample: "Sample", start: int, raw: bytes, number: int) -> None:
        self.start, self.stop, self.raw, self.number = start, start + len(raw), raw, number
        self._split, self._encoding = sample.grammar.split, sample.text.encoding
        self.kinds = "".join(map(sample.kind_of, self._split(raw.translate(_SAME_DIGITS))))
        self.pattern = self.kinds.translate(_AS_PATTERN)
        """The kinds with `n` for any number, and `?` for any field that is missing."""
        self.width, self.filled = len(self.kinds), len(self.kinds.rstrip("e"))
        self.values = self.pattern.count("n") + self.kinds.count("d")
        self.has_data = self.values > 0 or ("m" in self.kinds and "t" not in self.kinds)

    @property
    def fields(self) -> list[str]:
        fields = self._split(self.raw)
        bare = map(unquoted, fields) if b'"' in self.raw else fields
        return [field.decode(self._encoding, "replace").strip() for field in bare]


@dataclass
class RowRun:
    """Rows whose kinds agree."""

    pattern: str
    rows: list[Row]
    is_headed: bool

    def take(self, row: Row) -> bool:
        """Add a row of the same width, if it agrees."""
        if row.pattern != self.pattern:
            pairs = list(zip(self.pattern, row.pattern, strict=True))
            if any(a != b and "?" not in (a, b) for a, b in pairs):
                return False
            self.pattern = "".join(b if a == "?" else a for a, b in pairs)
        self.rows.append(row)
        return True

    def is_as_wide(self, row: Row) -> bool:
        return row.filled <= len(self.pattern) <= row.width

    def fits(self, row: Row) -> bool:
        """Tell whether a row has values or nothing wherever the run has values."""
        pairs = zip(self.pattern, row.pattern, strict=False)
        return row.pattern == self.pattern or (
            self.is_as_wide(row) and all(a in "t?" or b in (a, "?") for a, b in pairs)
        )

    def agreeing(self, row: Row) -> int:
        """Count the numbers and dates of a row that stand where the run has such."""
        return sum(a == b and a in "nd" for a, b in zip(row.pattern, self.pattern, strict=False))

    def touch(self, above: Row, below: Row) -> bool:
        """Tell whether no blank line lies between two rows, or one where each row has one."""
        is_spaced = {b.number - a.number for a, b in pairwise(self.rows[:4])} == {2}
        return below.number - above.number <= 1 + is_spaced

    @property
    def values(self) -> int:
        return self.pattern.count("n") + self.pattern.count("d")

    @property
    def is_weak(self) -> bool:
        """Whether its rows may be details such as ``Elevation,250``."""
        return self.values <= 1 and "t" in self.pattern

    def score(self) -> float:
        weight = 0.25 if self.is_weak else min(max(self.values, 1), 8)
        return weight * (len(self.rows) + self.is_headed - 0.99)


def _best_run(rows: Sequence[Row]) -> RowRun | None:
    by_width: dict[int, list[RowRun]] = {}
    for above, row in zip([None, *rows], rows, strict=False):
        runs = by_width.setdefault(row.width, [])
        if row.has_data and not any(run.take(row) for run in runs[:-5:-1]):
            is_headed = above and not above.values and row.filled <= above.filled <= row.width
            runs.append(RowRun(row.pattern, [row], bool(is_headed)))
    return max((run for runs in by_width.values() for run in runs), key=RowRun.score, default=None)


class Sample:
    """Some first lines of a file, which start at `start`, cut into rows at one separator."""

    def __init__(self, text: Text, options: ReadOptions, sep: str, start: int, data: bytes) -> None:
        self.text, self.options, self.sep = text, options, sep
        self.grammar = grammar_of(sep, options.comments is not False, True)
        self.kind_of = _classifier(text.encoding, options.missing)
        data = text.whole_rows(start, data, self.grammar)
        self.is_whole = start + len(data) >= text.end
        self.rows = self.cut(start, data)
        # A table without numbers has the width of most rows, and the first of them is its header.
        widths = Counter(row.width for row in reversed(self.rows))
        width = max(widths, key=widths.__getitem__, default=0)
        self.run = _best_run(self.rows) or RowRun("t" * width, [], False)

    def cut(self, start: int, data: bytes) -> list[Row]:
        """Return the rows that are neither blank nor comments."""
        lines = self.grammar.rows(data)
        kept = (
            (offset, line)
            for offset, line in zip(accumulate(map(len, lines), initial=start), lines, strict=False)
            if not self.grammar.is_comment(line)
        )
        rows = (Row(self, offset, line, number) for number, (offset, line) in enumerate(kept))
        return [row for row in rows if row.filled or row.raw.strip() == b'""']

    def merit(self) -> tuple[int, tuple[Any, ...]]:
        """Rate the separator: count the digits in the table that it yields, and rank that table."""
        run, is_split = self.run, len(self.run.pattern) > 1
        is_headed, is_marked = run.is_headed and is_split, is_split and self.sep != ALIGNED
        pairs = (pair for row in run.rows[:64] for pair in zip(row.fields, row.kinds, strict=True))
        values = [(field, kind) for field, kind in pairs if kind in "ind"]
        # Spaces between thousands would make one number of two aligned columns.
        sure = [field for field, kind in values if is_headed or kind == "d" or " " not in field]
        digits, count = sum(map(str.isdigit, "".join(sure))), len(run.rows) + run.is_headed
        pure = count * ("t" not in run.pattern and len(sure) == len(values))
        signs = is_marked and is_headed, not run.is_weak, is_headed, is_marked
        return digits, (count > 1, pure, *signs, digits, is_split)

    def first_row(self) -> int:
        """Return the offset of the table's first row of data."""
        rows, run = self.rows, self.run
        if not run.rows:
            return next((row.stop for row in rows if run.is_as_wide(row)), self.text.end)
        widths = range(len(run.pattern.rstrip("?")), len(run.pattern) + 1)
        headers = [r for r in rows if r.filled in widths and not r.has_data and not run.fits(r)]
        fitting = self._below_details([r for r in rows if r.has_data and run.fits(r)], headers)
        first = fitting[0]
        upper = [row for row in headers if row.start < first.start]
        is_named = self._names_asked_for(first) and not any(map(self._names_asked_for, upper))
        if is_named or (not upper and _is_pandas_header(fitting)):
            return first.stop
        for place in reversed(range(rows.index(first))):
            row = rows[place]
            if run.fits(row) and not row.values:
                # A word above a column that has no other is its name, even beside the name NA.
                is_name = ("t", "?") in zip(row.pattern, run.pattern, strict=False)
                has_gap = not is_name and re.search(rb"(?i)\bn/?an?\b", row.raw)
                is_data = bool(upper or not row.filled or has_gap) and not self._has_units(row)
            elif upper and upper[0].raw != row.raw and row.raw in (first.raw, rows[place - 1].raw):
                is_data = True  # Words such as `n.d.` in row after row are neither names nor units.
            else:
                is_under = any(h.start < row.start and run.touch(h, row) for h in upper[-2:])
                is_data = run.touch(row, first) and self._is_damaged(row, is_under)
            if not is_data or self._names_asked_for(row):
                break
            first = row
        return first.start

    def _has_units(self, row: Row) -> bool:
        """Tell whether a row has only words and empty fields, and a word above a column of NaN."""
        columns = zip(row.kinds, *(below.kinds for below in self.run.rows[:8]), strict=False)
        return "m" not in row.kinds and any(c[0] == "t" and {*c[1:]} == {"m"} for c in columns)

    def _below_details(self, fitting: list[Row], headers: list[Row]) -> list[Row]:
        """Leave out the details above a header that happen to fit the table."""
        for header in headers[::-1] if self.run.is_weak else headers[:1]:
            later = [row for row in fitting if row.start > header.start]
            is_first, count = header is headers[0], len(fitting) - len(later)
            are_few = is_first and count < min(len(later), 3)
            is_apart = not self.run.touch(self.rows[self.rows.index(header) - 1], header)
            is_new = self.run.is_weak and is_apart and (is_first or header.raw != headers[0].raw)
            if later and (are_few or is_new):
                return later
        return fitting

    def _names_asked_for(self, row: Row) -> bool:
        """Tell whether a row has all the names that the caller has given, and so is the header."""
        asked = self.options.names
        return bool(asked) and asked <= set(map(unguard, row.fields))

    def _is_damaged(self, row: Row, is_under_header: bool) -> bool:
        """Tell whether the row above the first good one is faulty data, and no header or note."""
        run = self.run
        if b"#" in row.raw and re.search(SPREADSHEET_ERROR.encode(), row.raw):
            return True
        if len(run.pattern) == row.width == 1 and not row.values:
            if is_under_header and any(map(is_number, row.fields[0].split())):
                return True
            return bool(re.match(rb"\s*[^\w\s\"']?\s*[-+]?[.,]?\d", row.raw))
        if is_under_header or not row.values:
            return bool(row.values) and not (_may_be_units(row.fields) and row.kinds.count("t") > 1)
        leads, agreeing = row.pattern[0] == run.pattern[0] != "t", run.agreeing(row)
        if run.is_as_wide(row):
            return leads or 2 * agreeing >= run.values > 0
        return (
            leads
            and len(run.pattern) < 2 * row.filled
            and 2 * agreeing >= min(row.filled, run.values)
        )

    def last_row(self, tail: Sequence[Row]) -> Row | None:
        """Return the table's last row among the last rows of the file, if it is there."""
        below = list(takewhile(lambda row: not (row.has_data and self.run.fits(row)), tail[::-1]))
        if len(below) == len(tail):
            return None
        last = tail[-len(below) - 1]
        for row in reversed(below):
            if not self._continues(row, self.run.touch(last, row)):
                break
            last = row
        return last

    def _continues(self, row: Row, is_touching: bool) -> bool:
        """Tell whether a row below the last good one is data, even if damaged, and not a note."""
        run, label = self.run, row.fields[0]
        if run.pattern[0] not in "t?" and re.fullmatch(_SUMMARY + "|m(in|ax)(imum)?", label):
            return False
        agrees = run.agreeing(row) > 0
        leads = agrees and (run.pattern[0] in (row.pattern[0], "t") or row.pattern[0] == "?")
        if not is_touching:
            return (leads and run.is_as_wide(row)) or (
                "t" not in row.kinds and (agrees or run.fits(row))
            )
        if run.is_as_wide(row) and (agrees or row.filled == len(run.pattern) or run.fits(row)):
            return agrees or ": " not in label
        is_cut_off = run.pattern[0] != "t" and re.fullmatch(r"[-+.\d][-+.,:/ \dTeE]*", label)
        return bool(leads or is_cut_off or row.raw.translate(None, _TEXT))

    def header(self, above: Sequence[Row], widths: range) -> dict[Row, list[str]]:
        """Choose the names, and the units below them, among the last rows of a fitting width."""
        block: dict[Row, list[str]] = {}
        for row in above[:-9:-1]:
            fields = self._fitted(row, widths)
            if block and (not fields or row.values or not self.run.touch(row, next(iter(block)))):
                break
            if fields and (self.options.header_lines or row is above[-1] or not row.values):
                block = {row: fields} | block
        # A title that a spreadsheet has padded with separators fills its first field alone.
        named = [r for r, f in block.items() if len(f) == 1 or any(f[1:]) or b'""' in r.raw]
        if len(named) > 1:
            starts = {field[:2] for row in named for field in self.grammar.split(row.raw)}
            quotes_all = b"\"'" not in starts and all(start[:1] == b'"' for start in starts)
            named = [max(named, key=lambda row: self._rank_as_names(row, block[row], quotes_all))]
        header = {row: block[row] for row in named}
        for row in [row for row in block if named and row.start > named[0].start][:1]:
            is_rule = all(re.fullmatch("([-=_*:]{2,})?", field) for field in block[row])
            if _may_be_units(block[row]) and not is_rule:
                header[row] = (block[row] + [""] * widths[-1])[: len(block[named[0]])]
        return header

    def _fitted(self, row: Row, widths: range) -> list[str] | None:
        """Return a row's fields if their number can be made one of `widths`."""
        fields = row.fields
        if self.sep == ALIGNED and len(fields) not in widths:
            # Names with spaces in them stand further apart, or have their units after them.
            line = row.raw.decode(self.text.encoding, "replace").strip()
            choices = (re.split(gap, line) for gap in (r"\s{2,}|\t", r"\s+(?![(\[])"))
            fields = next((choice for choice in choices if len(choice) in widths), fields)
        while len(fields) > widths[0] and not fields[-1]:
            fields.pop()
        return fields if len(fields) in widths else None

    def _rank_as_names(self, row: Row, names: list[str], quotes_all: bool) -> tuple[Any, ...]:
        """Names beat a sentence, a rule, units in brackets and groups of columns.

        A field with an apostrophe is a name, and so is an empty one that was quoted on purpose.
        """
        words = {n for n in names if re.match(r"(?s)'|(?![(\[{].*[)\]}]$).*[^\W_]", n)}
        if words and not quotes_all and b'""' in self.grammar.split(row.raw):
            words.add("")
        return self._names_asked_for(row), bool(words), not self.is_prose(row), len(words)

    def is_prose(self, row: Row) -> bool:
        """Tell whether a row reads like a sentence, or like a detail such as ``Site:,Bern``."""
        if self.sep == ALIGNED:
            return re.fullmatch(rb"[A-Z][a-z]+( [a-z]{2,})+\W*", row.raw) is not None
        if row.width == 1 and row.raw.startswith(b'"') and self.sep.encode() not in row.raw:
            return False  # A spreadsheet would not have quoted it, but a writer of names does.
        gap = b" " if row.width == 1 else self.sep.encode() + b" "
        is_spaced = gap in row.raw.strip() and not any(gap in r.raw for r in self.run.rows[:1])
        return is_spaced or row.fields[0].endswith(":")


def find_table(text: Text, options: ReadOptions) -> tuple[Dialect, dict[str, str]]:
    """Return the dialect, and the lines above and below the table as attributes."""
    for code in text.head.translate(None, _TEXT)[:1]:
        cause = f"this is not text (it has the control character {code:#04x}); export it as CSV"
        raise text.error(text.head.index(code), f"{cause}, or pass encoding= or format=")
    top = len(codecs.BOM_UTF8) * text.head.startswith(codecs.BOM_UTF8)
    if match := _EXCEL_LINE.match(text.head, top):
        try:
            sep = options.sep or check_separator(match[1].decode("latin-1"))
        except ValueError as error:
            raise text.error(0, str(error)) from None
        top, options = match.end(), replace(options, sep=sep)
    # DOS ends a file with Ctrl-Z.
    if text.read(text.end - 1, text.end) == b"\x1a":
        text = text._replace(end=text.end - 1)
    return _Outline(text, options, top).describe()


class _Outline:
    """Where the table lies in a file whose lines start at `top`."""

    def __init__(self, text: Text, options: ReadOptions, top: int) -> None:
        self.text, self.options, self.top = text, options, top
        _check_limit(text, 0, options.header_lines or 0)
        self.start = max(text.after_lines(options.header_lines or 0), top)
        self.stop = text.before_lines(options.footer_lines or 0, self.start)
        self.sample, tail = self._search(text._replace(end=self.stop))
        self._last_rows = tail
        if options.footer_lines is None and (last := self.sample.last_row(tail)):
            self.stop = min(last.stop, self.stop)
        if options.header_lines is None:
            self.start = min(self.sample.first_row(), self.stop)
            self.above = [row for row in self.sample.rows if row.start < self.start]
        else:
            self.above = self.sample.cut(top, text.read(top, self.start))
        later = [] if self.sample.is_whole else list(filter(self.sample.run.fits, tail))
        self.rows = [row for row in self.sample.rows + later if self.start <= row.start < self.stop]

    def _search(self, text: Text) -> tuple[Sample, Sequence[Row]]:
        """Look at ever more of the first and last lines, until they show the table."""
        lines = text.read(self.start, self.start + SAMPLE // 8).splitlines(True)
        if len(lines) > 2 * _FEW_LINES:
            sample = self._cut(text, b"".join(lines[:_FEW_LINES]))
            run = sample.run
            # Where commas may be decimal marks, it can take many fields to explain 1.234.
            has_commas = sample.sep == ";" or (sample.sep != "," and b"," in lines[_FEW_LINES])
            is_open = run.is_weak or "?" in run.pattern or (has_commas and b"." in text.head)
            if len(run.rows) > 3 and run.rows[-1] is sample.rows[-1] and not is_open:
                tail = self._tail(sample, 2 * len(lines[_FEW_LINES]))
                if tail and tail[-1].pattern == run.pattern:
                    return sample, tail
        size = SAMPLE
        while True:
            data = text.read(self.start, text.line_border(self.start + size))
            _check_limit(text, 0, len(data.splitlines()))
            sample = self._cut(text, data)
            is_bare = not sample.run.rows and (sample.is_whole or size > MAX_NOTES)
            if is_bare and self.options.comments is None and (row := _LABELLED.search(data)):
                raise text.error(self.start + row.start(), COMMENT_OR_ROW)
            if sample.is_whole:
                return sample, sample.rows
            tail = self._tail(sample, len(data)) if len(sample.run.rows) > 1 else []
            is_long = sum(len(row.raw) for row in sample.rows[1:]) >= MAX_NOTES
            if sample.last_row(tail) or is_long or (sample.run.rows and size >= MAX_PREAMBLE):
                return sample, tail
            _check_limit(text, size, 0)
            size = max(min(4 * size, MAX_PREAMBLE), len(data) + 1)

    def _cut(self, text: Text, data: bytes) -> Sample:
        """Cut the first lines at the separator that makes the best table of them."""
        options, seen = self.options, data.strip() or text.read(self.top, self.start)
        # One column gets a separator that does not occur in it.
        lone = "," if options.decimal != "," or b'",' in seen else ";"
        # What is quoted separates nothing, unless a spreadsheet has quoted whole lines.
        bare = _QUOTED.sub(b"", seen)
        seen = bare if re.search(rb"[,;|\t ]", bare) else seen
        present = seen.replace(b",", b"") + lone.encode() + b" " * (b"\t" in seen)
        found = [options.sep] if options.sep else [s for s in _SEPARATORS if ord(s) in present]
        samples = [Sample(text, options, sep, self.start, data) for sep in found]
        if len(samples) == 1:
            return samples[0]
        merits = {sample: sample.merit() for sample in samples}
        samples = [s for s in samples if s.sep == lone or len(s.run.pattern) > 1]
        most = max(merits[sample][0] for sample in samples)
        return max((s for s in samples if 4 * merits[s][0] >= most), key=lambda s: merits[s][1])

    def _tail(self, sample: Sample, size: int) -> list[Row]:
        """Return the rows within the last `size` bytes."""
        start = max(self.stop - size, self.start)
        lines = self.text.read(start, self.stop).splitlines(True)[start > self.start :]
        # An odd number of quotes from a line to the end shows that it starts within a field.
        quotes = list(accumulate(line.count(b'"') for line in reversed(lines)))[::-1]
        first = next((n for n, count in enumerate(quotes) if count % 2 == 0), 0)
        data = b"".join(lines[first:] if 2 * first <= len(lines) else lines)
        return sample.cut(self.stop - len(data), data)

    def describe(self) -> tuple[Dialect, dict[str, str]]:
        text, options, sep = self.text, self.options, self.sample.sep
        width, header = self._find_header()
        if not width:
            raise FormatError(f"{text.path}: the file is empty, or has only comments")
        if sep == "," and not (options.sep or options.decimal) and self._is_one_column():
            return _Outline(text, replace(options, sep=";"), self.top).describe()
        names, units, *_ = (*map(self._checked, header, header.values()), None, None)
        dialect = self._dialect(width, names, units)
        if self.rows:
            self._refuse_doubts(dialect)
        edges = [self.top, *(edge for row in header for edge in (row.start, row.stop)), self.start]
        notes = {
            "preamble": self._note(b"".join(map(text.read, edges[::2], edges[1::2]))),
            "footer": self._note(text.read(self.stop, text.end)),
        }
        return dialect, {key: note for key, note in notes.items() if note}

    def _note(self, data: bytes) -> str:
        padding = b" \t" + self.sample.sep.encode()
        lines = [line.rstrip(padding) for line in data.splitlines() if line.strip(padding + b'"')]
        lines = [unquoted(line) if line.startswith(b'"') else line for line in lines]
        return b"\n".join(lines).decode(self.text.encoding, "backslashreplace")

    def _bounds(self, has_labels: bool, has_names: bool) -> Bounds:
        """Return where the rows lie. Beside labels, comments at both ends may be rows too."""
        text, options, start, stop = self.text, self.options, self.start, self.stop
        # Under a title and at the end, rows of only separators are a spreadsheet's padding.
        if options.header_lines is None and (has_names or not self.above or options.empty_rows):
            start -= self._empty_rows(text.read(self.top, start).splitlines(True)[::-1])
        if options.footer_lines is None and options.empty_rows:
            stop += self._empty_rows(text.read(stop, text.end).splitlines(True))
        if has_labels and options.comments is None:
            if self.above and options.header_lines is None:
                start = min(self.above[-1].stop, start)
            if options.footer_lines is None:
                notes = self.sample.cut(stop, text.read(stop, text.end))
                stop = notes[0].start if notes else text.end
        return Bounds(start, stop, text.line(start), len(text.read(stop, text.end).splitlines()))

    def _empty_rows(self, lines: list[bytes]) -> int:
        """Return the length of the blank lines that come first, if any of them has separators."""
        rows = (self.sample.grammar.split(terminated(line)) for line in lines)
        count = next((n for n, fields in enumerate(rows) if any(map(unquoted, fields))), None)
        blank = b"".join(lines[:count])
        return len(blank) * (self.sample.sep.encode() in blank)

    def _checked(self, row: Row, fields: list[str]) -> tuple[str, ...]:
        try:
            row.raw.decode(self.text.encoding)
        except UnicodeDecodeError:
            raise self.text.error(row.start, not_text(row.raw, self.text.encoding)) from None
        return tuple(map(unguard, fields))

    def _find_header(self) -> tuple[int, dict[Row, list[str]]]:
        """Return the table's width, and the rows of its names and units with their fields."""
        sample, rows = self.sample, self.rows or self.above[-1:]
        wanted = max((c + 1 for c in self.options.columns or () if isinstance(c, int)), default=1)
        choices = []
        # A header that fits any of these rows shows that it is the others that are ragged.
        for width in dict.fromkeys(row.width for row in sample.run.rows[:1] + rows[:1] + rows[-1:]):
            # Empty last columns may be mere trailing separators.
            filled = [row.filled for row in rows if row.width == width]
            choices.append(range(max(*filled, min(wanted, width), 1), width + 1))
            header = sample.header(self.above, choices[-1])
            if header and (len(names := next(iter(header.values()))) > 1 or len(choices) == 1):
                return len(names), header
        if not choices:
            return 0, {}
        # numpy.savetxt writes the names as a comment; NOAA's have no space, and units below them.
        head = self.text.read(self.top, self.start)
        if found := _LAST_COMMENTS.search(head, max(len(head) - MAX_NOTES, 0)):
            lines = re.sub(rb"(?m)^[ \t]*#+", lambda mark: b" " * len(mark[0]), found[0])
            comments = sample.cut(self.top + found.start(), lines)
            header = sample.header([row for row in comments if not row.values], choices[0])
            if header and any(map(str.isalnum, "".join(names := next(iter(header.values()))))):
                return len(names), header
        return choices[0][0], {}

    def _is_one_column(self) -> bool:
        """Tell one column with decimal commas from two columns of integers, or refuse to."""

        def fits(row: Row) -> bool:
            return row.kinds in ("ii", "i", "m")

        # At commas, the rows of NaN or of whole numbers look like another table than the others.
        is_open = self.rows and self.options.header_lines is None
        before = [*takewhile(fits, reversed(self.above))] if is_open else []
        after = [*takewhile(fits, (row for row in self._last_rows if row.start >= self.stop))]
        rows, header = [*before[::-1], *self.rows, *after], [None, *self.above][-1 - len(before)]
        if not all(map(fits, rows)) or (header and header.filled > 1):
            return False
        pairs = [row.raw.decode().strip() for row in rows if row.width == 2]
        if not pairs or not all(map(is_number, pairs)):
            return False
        has_one_name = header is not None and header.width == 1 and header.stop == rows[0].start
        is_padded = any(re.search(r",0\d", pair) for pair in pairs)
        if len(pairs) == len(rows) and has_one_name != is_padded:
            raise self.text.error(
                self.start,
                f'{shown(pairs[0])} may be one number or two; pass decimal="," for one column with '
                'decimal commas, or sep="," for two columns',
            )
        return has_one_name

    def _dialect(self, width: int, names: Names, units: Names) -> Dialect:
        """Tell the array's columns from those of dates or text, and find the decimal mark."""
        options, path, sep = self.options, self.text.path, self.sample.sep
        used = positions(options.columns, names, width, path) or tuple(range(width))
        named = (
            () if isinstance(options.index, bool) else positions(options.index, names, width, path)
        )
        rows = [row for row in self.rows if row.width >= width]
        kinds = list(zip(*(row.kinds for row in rows), strict=False))[:width]
        fields = list(zip(*(row.fields for row in rows), strict=False))[:width]
        words, found = {}, dict.fromkeys(named, "numbers")
        for column, seen in ((c, s) for c, s in enumerate(kinds) if "t" in s or "d" in s):
            texts = list(compress(fields[column], (kind in "td" for kind in seen)))
            if seen.count("d") >= seen.count("t") and any(date_format(t, None) for t in texts):
                found[column] = "dates"
            elif column in named or ({"i", "n"}.isdisjoint(seen) and _are_labels(texts)):
                found[column], words[column] = "text", list(dict.fromkeys(texts))[:8]
        index = {c: found[c] for c in (used if options.index is True else named) if c in found}
        if all(column in index for column in used):
            if named:
                raise ValueError(f"{path}: index leaves no column for the array")
            index = {}  # A table without numbers is no array, so parsing stops at its first word.
        numbers = [c for c in (*used, *named) if c not in words and c < len(fields)]
        marks = notation.Marks(options.decimal, True)
        if not options.decimal:
            marks = notation.find_marks([f for c in numbers for f in fields[c]], sep)
        traits = bytearray(width)
        for column in numbers:
            joined = "\n" + "\n".join(fields[column])
            is_real = marks.decimal is not None and marks.decimal in joined
            traits[column] = Trait.REAL * is_real | Trait.NEGATIVE * ("\n-" in joined)
        used, bounds = (
            tuple(c for c in used if c not in index),
            self._bounds(0 in words, bool(names)),
        )
        layout = self.text.encoding, sep, width, names, units
        return Dialect(options, *layout, used, index, words, marks, bytes(traits), bounds)

    def _refuse_doubts(self, dialect: Dialect) -> None:
        """Raise `FormatError` if it is unclear where the table starts or ends."""
        text, rows, line = self.text, self.rows, self.text.line(self.start)
        if self.options.footer_lines is None and 0 in dialect.words and len(rows) > 1:
            *others, last = (re.fullmatch(_SUMMARY, row.fields[0]) for row in rows[-8:])
            if last and not any(others):
                below = len(text.read(rows[-1].start, text.end).splitlines())
                raise text.error(
                    rows[-1].start,
                    f"the last row, {last[0]!r}, may sum up the others; pass footer_lines={below} "
                    f"to set it apart, or footer_lines={dialect.bounds.lines_below} to read it",
                )
        if self.options.header_lines is not None:
            return
        skip = f"header_lines={line - 1}"
        if not self.sample.run.values and any("m" in row.kinds for row in self.above[1:]):
            cause = "the table has no finite number, so it is unclear where its rows start"
            raise text.error(self.start, f"{cause}; pass header_lines=")
        if dialect.units and dialect.words:
            units = {dialect.units[column] for column in dialect.used}
            labels = [dialect.units[column] for column in dialect.words]
            if len(units) == 1 and all(re.search(r"\w", word) for word in (*units, *labels)):
                advice = f"pass {skip} for units, or {dialect.as_missing(units)} for data"
                raise text.error(self.above[-1].start, f"this row may hold units or data; {advice}")
        if not dialect.names and _has_numbers_for_names(rows):
            cause = "this row may be data, or a header whose names are numbers"
            raise text.error(self.start, f"{cause}; pass {skip} or header_lines={line}")
        for row in self.above[-1:] if not dialect.names and dialect.sep != ALIGNED else ():
            is_near = max(dialect.width, 3) <= 2 * row.filled <= 4 * dialect.width
            if is_near and not row.values and not self.sample.is_prose(row):
                self._checked(row, [])
                cause = (
                    f"the row has {dialect.width} fields, but the header above it has "
                    f"{row.filled}; mend the file, or pass {skip} to read it without names"
                )
                raise text.error(self.start, cause, min(row.filled, dialect.width))


def _check_limit(text: Text, size: int, lines: int) -> None:
    if size >= MAX_PREAMBLE or lines > MAX_PREAMBLE_LINES:
        raise FormatError(
            f"{text.path} has no data within its first {MAX_PREAMBLE // 2**20} MiB or "
            f"{MAX_PREAMBLE_LINES:,} lines, which is the limit for what precedes a table"
        )


def _is_pandas_header(rows: Sequence[Row]) -> bool:
    """Recognise `,0,1,2` above a column of row numbers or labels, as pandas saves an array."""
    if len(rows) < 2 or not rows[0].kinds.startswith("ei") or rows[1].kinds[0] == "e":
        return False
    names, label = rows[0].fields[1:], rows[1].fields[0]
    return names == list(map(str, range(len(names)))) and (label == "0" or not is_number(label))


def _may_be_units(fields: Sequence[str]) -> bool:
    """Tell whether fields are words, or some are words and the others 1, the unit of a ratio."""
    kinds = {notation.kind_of(field) for field in fields if field != "1"}
    return bool(kinds) and kinds <= set("tem")


def _are_labels(texts: list[str]) -> bool:
    """Tell labels from a spreadsheet's errors and from numbers with a mark, such as ``12%``."""
    has_quantity = any(t[:1] != "'" and is_number(t.strip(_DECORATION)) for t in set(texts))
    return not has_quantity and not all(re.fullmatch(SPREADSHEET_ERROR, text) for text in texts)


def _has_numbers_for_names(rows: Sequence[Row]) -> bool:
    """Recognise a first row of years, wavelengths or positions above rows of other numbers."""
    places = [place for place, kind in enumerate(rows[0].kinds) if kind == "i"]
    if not places or "n" in rows[0].kinds or len(rows) < 2:
        return False
    first, *below = (row.fields for row in rows[:5])
    names = [first[place] for place in places]
    values = [row[place] for row in below for place in places if place < len(row)]
    are_fractions = len(below) > 1 and all(re.search("[.,]", value) for value in values)
    if not all(name.isdecimal() and 3 <= len(name) <= 4 for name in names):
        return are_fractions and first == list(map(str, range(max(len(first), 2))))
    is_unlike = not any(len(value) == len(names[0]) and value.isdecimal() for value in values)
    are_years = all(1800 <= int(name) <= 2200 for name in names)
    if len(names) == 1:
        return are_years and is_unlike
    is_monotonic = sorted(set(names), key=int) in (names, names[::-1])
    return is_monotonic and (are_fractions or is_unlike + are_years + ("t" in rows[0].kinds) > 1)
