"""Write a table: ranks format blocks of rows side by side, and one rank assigns their offsets."""

import codecs
import csv
import gzip
import itertools
import math
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from slabio.cf import missing, times
from slabio.engine.commit.transaction import Stage
from slabio.engine.sink import Batch, PackedSink, Sink
from slabio.engine.source import Source, read
from slabio.engine.storage.files import Buffer
from slabio.engine.storage.output import Output, OutputFile, Outputs
from slabio.file_formats.base import FileWriter, Plan
from slabio.file_formats.csv import dialect, routines
from slabio.file_formats.csv.notation import coarsest, is_misleading, kind_of, unguard
from slabio.file_formats.csv.survey import ROW, UNITS
from slabio.file_formats.csv.text import grammar_of
from slabio.geometry.grid import BlockIndex, Grid, Overlap, row_block
from slabio.geometry.index import Array
from slabio.parallel.scratch import Scratch
from slabio.schema import Schema, leaf_of
from slabio.structs import dataclass

UNIT_CELLS = 2**15
"""The most cells that are formatted as one unit."""
# The smallest double has this many digits after the point.
_MOST_DECIMALS = 1074
_GZIP_LEVEL = 4
_DATE_LENGTH = 32
_GREGORIAN_START = np.datetime64("1582-10-15", "us").astype(int)
# By a float's size in bytes, the magnitudes that are written without an exponent.
_POSITIONAL = {8: np.array([1e-5, 1e16]), 4: np.array([1e-6, 1e13], np.float32)}
_BARE = re.compile(r"[^\W\d][^\x00-\x1f\",;|#=]*(?<!\s)")


@dataclass(frozen=True)
class RowFormat:
    """The separator and number format of the rows to be written."""

    sep: str = ","
    decimal: str = "."
    decimals: int | None = None
    """Digits after the decimal mark; None for the fewest that give the same value back."""

    def usual_length(self, dtype: np.dtype[Any]) -> int:
        """Return a bound on a field's length, which only a huge float with `decimals` exceeds."""
        if dtype.kind == "f":
            return routines.LONGEST_FIELD + (self.decimals or 0)
        return 2 + 3 * dtype.itemsize

    def format(self, block: Array) -> Buffer:
        """Return the rows of a 2-D block as ASCII, each with its line end."""
        wide = {"f": "f8" if block.itemsize == 8 else "f4", "u": "u8"}.get(block.dtype.kind, "i8")
        block = np.require(block, wide, ["C_CONTIGUOUS", "ALIGNED"])
        if (done := routines.format_rows(block, self.sep, self.decimal, self.decimals)) is not None:
            return done
        number = self._format_float if block.dtype.kind == "f" else str
        text = "".join(self.sep.join(map(number, row)) + "\n" for row in block)
        return text.replace("nan", "NaN").replace(".", self.decimal).encode()

    def _format_float(self, value: np.floating[Any]) -> str:
        if self.decimals is not None:
            return f"{float(value):.{self.decimals}f}"
        low, high = _POSITIONAL[value.itemsize]
        if value == 0 or low <= abs(value) < high:
            return np.format_float_positional(value, trim="0")
        return np.format_float_scientific(value, trim="-", exp_digits=1)

    def with_gaps(self, block: Array, mask: Array, is_labelled: bool) -> bytes:
        """Format integers, with an empty field for each that is missing.

        `NA` takes its place where a reader would pass over it: among aligned columns, in a row of
        nothing else and, in a table without names or labels, all down the last column.
        """
        fields = np.array(bytes(self.format(block.reshape(-1, 1))).split(), object).reshape(
            mask.shape
        )
        is_lost = np.zeros_like(mask) | (self.sep == " ")
        if not is_labelled:
            is_lost[:, -1] |= mask[:, -1].all()
        fields[mask] = b""
        fields[mask & is_lost] = b"NA"
        is_plain = mask.shape[1] == 1 and not mask.all()  # Or the first would pass for a header.
        fields[mask.all(axis=1), 0] = b'""' if is_plain else b"NA"
        return b"".join(self.sep.encode().join(row) + b"\n" for row in fields.tolist())

    def labels(self, values: Array) -> Array:
        """Return a field in UTF-8 for each value of an index column."""
        if values.dtype.kind == "O":
            return values
        if values.dtype.kind != "M":
            return np.array(
                bytes(RowFormat(self.sep, self.decimal).format(values[:, None])).split()
            )
        # NumPy is slow to format dates, so it gets each day once, and the times from a table.
        days = values.astype("M8[D]")
        distinct, codes = np.unique(days, return_inverse=True)
        fields = np.array(distinct.astype("S").tolist())[codes]
        if values.dtype == "M8[s]":
            fields = np.char.add(fields, _clock().take((values - days).view(np.int64), mode="clip"))
        elif values.dtype != days.dtype:
            fields = np.char.replace(values.astype("S"), b"T", b" ")
        fields[np.isnat(values)] = b""
        return np.char.add(np.char.add(b'"', fields), b'"') if self.sep in " :" else fields

    def field(self, text: str, is_guarded: bool = False) -> str:
        """Quote text where needed, with an apostrophe before what looks like a formula or a number.

        Quotes alone do not stop a spreadsheet from evaluating a field; its apostrophe does.
        """
        if not is_guarded and self.sep not in text and _BARE.fullmatch(text):
            return text
        is_guarded = is_guarded or is_misleading(text) or text != unguard(text)
        return '"' + "'" * is_guarded + text.replace('"', '""') + '"'

    def header_line(self, names: Sequence[str], labels: int, are_units: bool) -> str:
        """Join names or units into a line that no reader mistakes for a row of data.

        The first `labels` of them are those of the index columns, where a row has text too.
        """
        kinds = [kind_of(name.strip()) for name in names]
        is_like_data = are_units or "t" not in kinds[labels:]
        guards = [k == "d" or "t" not in kinds or (k == "m" and is_like_data) for k in kinds]
        line = self.sep.join(map(self.field, names, guards))
        is_like_title = len(names) == 1 and " " in line and not line.startswith('"')
        return f'"{line}"\n' if is_like_title else line + "\n"


@cache
def _clock() -> Array:
    """Return `` HH:MM:SS`` for each second of a day."""
    pairs = np.array([b":%02d" % n for n in range(60)])
    hours = np.array([b" %02d" % n for n in range(24)])
    return np.char.add(np.char.add(hours[:, None], pairs).reshape(-1, 1), pairs).ravel()


@dataclass(frozen=True)
class _Encoder:
    """Turns text into the bytes of the file: it encodes, and compresses for ``.gz``."""

    encoding: str
    gzipped: bool

    @property
    def digit_size(self) -> int:
        """The number of bytes in an encoded digit."""
        return len("00".encode(self.encoding)) - len("0".encode(self.encoding))

    def header(self, line: str) -> Buffer:
        """Encode the start of the file, with the byte order mark if the encoding has one."""
        return self._compressed(line.encode(self.encoding))

    def rows(self, text: Buffer) -> Buffer:
        """Recode rows from UTF-8 to follow the header."""
        if not self.encoding.startswith("utf-8"):
            encoder = codecs.getincrementalencoder(self.encoding)()
            encoder.encode("")  # Takes the byte order mark away.
            text = encoder.encode(bytes(text).decode(), final=True)
        return self._compressed(text)

    def _compressed(self, data: Buffer) -> Buffer:
        # Gzip members may follow one another, so each block is compressed where it is made.
        return gzip.compress(bytes(data), _GZIP_LEVEL, mtime=0) if self.gzipped else data


@dataclass(eq=False)
class _RowSink(PackedSink):
    """A unit is some whole rows, or a part of one very long row."""

    grid: Grid
    output: Output
    rows: RowFormat
    encoder: _Encoder
    growth: int
    index: Sequence[Array] = ()
    """The index columns as numbers, dates, or fields in UTF-8."""
    markers: Sequence[Any] = ()
    has_header: bool = False
    ordered = True

    def encode(self, batch: Batch, files: Outputs, scratch: Scratch) -> list[Buffer]:
        return [self._encode(unit, block.reshape(len(block), -1)) for unit, block in batch]

    def _encode(self, unit: Overlap, block: Array) -> Buffer:
        sep = self.rows.sep.encode()
        if (mask := missing.marked(block, self.markers)) is None:
            text = self.rows.format(block)
        else:
            text = self.rows.with_gaps(block, mask, self.has_header)
        if len(unit) == 2 and unit[1].block < self.grid.counts[1] - 1:
            text = bytes(text[:-1]) + sep
        if self.index and not (len(unit) == 2 and unit[1].block):
            start, stop = self.grid.edges[0][unit[0].block : unit[0].block + 2]
            labels = [self.rows.labels(values[start:stop][unit[0].inner]) for values in self.index]
            done = routines.label_rows(text, labels, self.rows.sep)
            text = _label_rows(bytes(text), labels, sep) if done is None else done
        return self.encoder.rows(text)


def _label_rows(text: bytes, columns: Sequence[Array], sep: bytes) -> bytes:
    """Put fields before the lines of a text, by one call of ``%``."""
    slots = (b"%b" + sep.replace(b"%", b"%%")) * len(columns)
    rows = text.replace(b"%", b"%%").replace(b"\n", b"\n" + slots, len(columns[0]) - 1)
    return (slots + rows) % tuple(np.stack(columns, axis=1).ravel().tolist())


@dataclass
class CsvWriter(FileWriter):
    """Writes the header, and then gives out offsets."""

    stage: Stage
    plan: Plan
    _end: int = 0
    _footer: tuple[Output, Buffer] | None = None

    def lay_out(self) -> Mapping[str, Sink]:
        path, options = self.stage.path, self.plan.options
        name, schema = self.plan.only
        try:
            _check_array(schema)
            rows = _row_format(path, options)
            encoding = dialect.check_encoding(options.get("encoding") or "utf-8")
            encoder = _Encoder(encoding, path.lower().endswith(".gz"))
            chosen = self._index(schema.dims[0])
            index = [_index_values(source, rows, encoding) for source in chosen.values()]
            lines = self._header(name, schema, rows.sep, chosen)
            names = "".join(rows.header_line(f, len(index), n > 0) for n, f in enumerate(lines))
            width = len(index) + math.prod(schema.shape[1:])
            above = self._notes("preamble", rows.sep, [width] if names else range(2 * width + 1))
            footer = encoder.rows((below := self._notes("footer", rows.sep, [width])).encode())
            header = encoder.header(above + names if names else _sep_line(schema, rows) + above)
        except UnicodeEncodeError as error:
            text = error.object[error.start : error.end]
            is_surrogate = "\ud800" <= text[0] <= "\udfff"
            remedy = (
                "it is a lone surrogate, so mend it" if is_surrogate else 'pass encoding="utf-8"'
            )
            raise ValueError(
                f"{path}: {text!r} cannot be written in {encoding}; {remedy}"
            ) from None
        except (TypeError, ValueError) as error:
            raise type(error)(f"{path}: {error}") from None
        output = self.stage.new_file()
        with OutputFile(output) as file:
            file.write(header, 0)
        self._end, self._footer = len(header), (output, footer) if below else None
        grid = Grid.regular(schema.shape, row_block(schema.shape, UNIT_CELLS))
        # The bytes of text for each byte of the array, which size the rounds of the save.
        texts = sum(
            max(map(len, column), default=0) for column in index if column.dtype.kind == "O"
        )
        length = rows.usual_length(schema.dtype)
        length += -(-(_DATE_LENGTH * len(index) + texts) // max(math.prod(schema.shape[1:]), 1))
        growth = -(-length * encoder.digit_size // schema.dtype.itemsize)
        markers = missing.markers_of(schema) if schema.dtype.kind in "iu" else ()
        return {name: _RowSink(grid, output, rows, encoder, growth, index, markers, bool(names))}

    def reserve(
        self, name: str, cells: Sequence[BlockIndex], sizes: Sequence[int]
    ) -> Sequence[int]:
        *offsets, self._end = itertools.accumulate(sizes, initial=self._end)
        return offsets

    def finish(self) -> None:
        if self._footer:
            with OutputFile(self._footer[0]) as file:
                file.write(self._footer[1], self._end)

    def _notes(self, key: str, sep: str, widths: Container[int]) -> str:
        """Return the text above or below the table: as given, or else from its attribute.

        The attribute may come from a file with another separator. So a line is quoted if its number
        of fields is one of `widths`, with which it could pass for a row or a header.
        """
        if (option := self.plan.options.get(key) or ()) is not True:
            lines = dialect.as_list(option)
            if not all(isinstance(line, str) for line in lines):
                raise TypeError(f"{key} takes True or lines of text, not {lines!r}")
        elif lines := str(self.plan.only[1].attrs.get(key, "")).splitlines():
            for place, line in enumerate(lines):
                count = len(grammar_of(sep, True, False).split(line.encode() + b"\n"))
                if line[:1] == '"' or (line[:1] != "#" and count > 1 and count in widths):
                    lines[place] = '"' + line.replace('"', '""') + '"'
            lines.insert(0 if key == "footer" else len(lines), "")
        return "".join(line.removesuffix("\n") + "\n" for line in lines)

    def _along(self, *dims: str) -> dict[str, Source]:
        """Return the coordinates along some dimensions, with the dimension's own one first."""
        found = {leaf_of(n): c for n, c in self.plan.coordinates.items() if c.schema.dims == dims}
        return dict(sorted(found.items(), key=lambda item: item[0] not in dims))

    def _index(self, dim: str) -> dict[str, Source]:
        """Return the coordinates that become the first columns.

        Unasked, numbers do so only if they were a table's index, since a reader takes them as data.
        """
        option, along = self.plan.options.get("index"), self._along(dim)
        if option is None:
            return {name: one for name, one in along.items() if dim == ROW or _is_label(one.schema)}
        if isinstance(option, bool):
            return along if option else {}
        if not isinstance(option, Iterable):
            raise TypeError(f"index must be True, False or a list of coordinates, not {option!r}")
        for name in (names := dialect.as_list(option)):
            if name not in along:
                raise ValueError(
                    f"index: {name!r} is not a coordinate along {dim!r}: {list(along)}"
                )
        return {name: along[name] for name in names}

    def _header(
        self, name: str, schema: Schema, sep: str, index: Mapping[str, Source]
    ) -> list[list[str]]:
        """Return the rows above the data: none, or the names, or the names and the units."""
        header, width = self.plan.options.get("header"), math.prod(schema.shape[1:])
        along = self._along(*schema.dims[1:]) if schema.ndim == 2 else {}
        units = along.pop(UNITS, None)
        first = [_index_name(key, source.schema) for key, source in index.items()]
        if header is None or header is True:
            texts = [source for source in along.values() if _is_label(source.schema)]
            if not (header or texts or units or any(not n.startswith("column_") for n in first)):
                return []
            made_up = [leaf_of(name)] if schema.ndim == 1 else [f"column_{n}" for n in range(width)]
            header = next(map(_read_labels, texts or along.values()), made_up)
        elif isinstance(header, str):
            header = next(csv.reader([header], delimiter=sep)) if width > 1 or index else [header]
        elif header is False:
            return []
        if not isinstance(header, Iterable):
            raise TypeError(f"header must be True, False or a list of names, not {header!r}")
        names = list(map(_as_text, header))
        if len(names) not in (width, len(index) + width):
            raise ValueError(f"header has {len(names)} names, but the table has {width} columns")
        names = names if len(names) > width else first + names
        if units is None:
            return [names] if names else []
        stated = [_units_of(source.schema) for source in index.values()]
        stated += map(_as_text, read(units))
        return [names, stated] if any(stated) else [names]


def _index_name(name: str, schema: Schema) -> str:
    """Return the name that a column had before the reader made a variable's name of it."""
    header = str(schema.attrs.get("long_name", name))
    return header if " ".join(header.replace("/", "_").split()) == name.rstrip("_") else name


def _units_of(schema: Schema) -> str:
    is_time = schema.dtype.kind == "M" or times.is_time(schema.attrs)
    return str(schema.attrs.get("original_units" if is_time else UNITS, ""))


def _as_text(label: object) -> str:
    return label.decode(errors="replace") if isinstance(label, bytes) else str(label)


def _is_label(coordinate: Schema) -> bool:
    """Tell whether a coordinate holds dates or text, which no reader takes for data."""
    return coordinate.dtype.kind in "MOSUT" or times.is_time(coordinate.attrs)


def _read_labels(coordinate: Source) -> Array:
    """Read a coordinate, with CF times as dates, and dates in the coarsest unit that holds them."""
    values = read(coordinate)
    if values.dtype.kind in "iuf" and times.is_time(coordinate.schema.attrs) and len(values):
        values = _as_dates(values, coordinate.schema)
    return coarsest(values, ("D", "s", "ms", "us")) if values.dtype.kind == "M" else values


def _index_values(coordinate: Source, rows: RowFormat, encoding: str) -> Array:
    """Read a coordinate as numbers or dates, or else as its fields in UTF-8."""
    values = _read_labels(coordinate)
    if values.dtype.kind == "M" and np.isnat(values).all():
        values = np.full(len(values), "")  # Bare empty fields would pass for a column of numbers.
    if values.dtype.kind in "Mbiuf":
        return values
    labels = values.tolist()
    texts = {label: _as_text(label) for label in set(labels)}
    "".join(texts.values()).encode(encoding)
    # Ids such as 007 need no apostrophe, since the reader keeps a column of them as text.
    are_ids = all(text.isascii() and text.isdigit() for text in texts.values() if text)
    are_ids = are_ids and any(re.match("0..", text) for text in texts.values())
    are_gaps = all(kind_of(text.strip()) in "em" for text in texts.values())  # Such as NA alone.
    has_words = not are_ids and any(kind_of(text.strip()) == "t" for text in texts.values())

    def field(text: str) -> str:
        is_stray_date = has_words and text[:1].isdigit() and kind_of(text) == "d"
        return rows.field(text, are_gaps or is_stray_date)

    fields = {
        label: (text if are_ids and text else field(text)).encode() for label, text in texts.items()
    }
    return np.fromiter(map(fields.__getitem__, labels), object, len(labels))


def _as_dates(numbers: Array, schema: Schema) -> Array:
    """Turn CF times into NumPy's dates, or into ISO text if their calendar is not NumPy's."""
    is_missing = np.isin(numbers, missing.markers_of(schema)) | (numbers != numbers)
    numbers, calendar = np.where(is_missing, 0, numbers), schema.attrs.get("calendar", "standard")
    unit = np.dtype("M8[ns]" if schema.attrs["units"].startswith("nano") else "M8[us]")
    wanted = times.time_attrs(unit) | {"calendar": calendar}
    counts = (recount := times.Recount.between(schema.attrs, wanted, "index"))(numbers)
    if counts.dtype.kind == "f":
        # A third of a day is not exact as a float, but means 08:00:00.
        error = (
            1 + 2 * np.spacing(np.abs(numbers.astype(float))) * recount.old_step / recount.new_step
        )
        is_round = np.abs(counts.round(-3) - counts) <= error
        counts = np.where(is_round, counts.round(-3), counts.round()).astype(np.int64)
    is_gregorian = times.calendar_of(wanted) == times.calendar_of({})
    if is_gregorian and (calendar == "proleptic_gregorian" or counts.min() >= _GREGORIAN_START):
        return np.where(is_missing, np.datetime64("NaT"), counts.view(unit))
    import cftime

    dates: Any = cftime.num2date(counts, wanted["units"], calendar)
    return np.where(is_missing, "", np.array([date.isoformat() for date in dates], object))


def _sep_line(schema: Schema, rows: RowFormat) -> str:
    """Return Excel's ``sep=`` line for one column with decimal commas, which looks like two."""
    lone = schema.shape[1:] in ((), (1,)) and schema.dtype.kind == "f"
    return f"sep={rows.sep}\n" if lone and rows.decimal == "," else ""


def _check_array(schema: Schema) -> None:
    if schema.ndim not in (1, 2):
        raise ValueError(
            f"CSV holds 1 or 2 dimensions, but the array has shape {schema.shape}; "
            "select or reshape it, or use HDF5, netCDF, Zarr or NPY"
        )
    if schema.dtype.kind not in "biuf" or schema.dtype.itemsize > 8:
        raise TypeError(
            f"CSV holds integers and floats of up to 64 bits, not {schema.dtype}; "
            "convert the array, or use HDF5, Zarr or NPY"
        )
    if schema.ndim == 2 and schema.shape[0] and not schema.shape[1]:
        raise ValueError(f"CSV cannot hold rows without columns, as in shape {schema.shape}")


def _row_format(path: str, options: Mapping[str, Any]) -> RowFormat:
    decimal = dialect.check_decimal(options.get("decimal") or ".")
    sep, decimals = options.get("sep"), options.get("decimals")
    if sep is None:
        tabs = path.lower().removesuffix(".gz").endswith((".tsv", ".tab"))
        sep = "\t" if tabs else ";" if decimal == "," else ","
    if (sep := dialect.check_separator(sep)) == decimal:
        raise ValueError('a comma cannot be both sep and decimal; pass sep=";"')
    if decimals is not None and dialect.check_count(decimals, "decimals") > _MOST_DECIMALS:
        raise ValueError(f"decimals must be from 0 to {_MOST_DECIMALS}, not {decimals}")
    return RowFormat(sep, decimal, None if decimals is None else int(decimals))
