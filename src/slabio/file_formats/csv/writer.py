"""Write a table: ranks encode blocks of rows side by side, and one rank assigns their offsets."""

import codecs
import csv
import gzip
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from slabio.engine.commit.transaction import Stage
from slabio.engine.sink import Batch, PackedSink, Sink
from slabio.engine.source import read
from slabio.engine.storage.files import Buffer
from slabio.engine.storage.output import Output, OutputFile, Outputs
from slabio.file_formats.base import FileWriter, Plan
from slabio.file_formats.csv.column_names import as_text, header_line
from slabio.file_formats.csv.dialect import (
    check_decimal,
    check_encoding,
    check_integer,
    check_separator,
)
from slabio.file_formats.csv.formatting import RowFormat
from slabio.file_formats.csv.index_writing import choose_index, format_index
from slabio.geometry.grid import BlockIndex, Grid, Overlap, row_block
from slabio.geometry.index import Array
from slabio.parallel.scratch import Scratch
from slabio.schema import Schema, leaf_of

UNIT_CELLS = 2**15
"""The most cells that are formatted as one unit."""
# The smallest double has this many digits after the point.
_MOST_DECIMALS = 1074
_GZIP_LEVEL = 4
_DATE_LENGTH = 32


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
    ordered = True

    def encode(self, batch: Batch, files: Outputs, scratch: Scratch) -> list[Buffer]:
        return [self._encode(unit, block) for unit, block in batch]

    def _encode(self, unit: Overlap, block: Array) -> Buffer:
        text = self.rows.format(block.reshape(len(block), -1))
        if len(unit) == 2 and unit[1].block < self.grid.counts[1] - 1:
            text = bytes(text[:-1]) + self.rows.sep.encode()
        if self.index and not (len(unit) == 2 and unit[1].block):
            start, stop = self.grid.edges[0][unit[0].block : unit[0].block + 2]
            index = [format_index(c[start:stop][unit[0].inner], self.rows) for c in self.index]
            lines = bytes(text).decode().splitlines(keepends=True)
            text = "".join(map(self.rows.sep.join, zip(*index, lines, strict=True))).encode()
        return self.encoder.rows(text)


@dataclass
class CsvWriter(FileWriter):
    """Writes the header, and then gives out offsets."""

    stage: Stage
    plan: Plan
    _end: int = 0

    def lay_out(self) -> Mapping[str, Sink]:
        path, options = self.stage.path, self.plan.options
        name, schema = self.plan.only
        try:
            _check_array(schema)
            rows = _row_format(path, options)
            encoder = _Encoder(
                check_encoding(options.get("encoding") or "utf-8"), path.lower().endswith(".gz")
            )
            index = choose_index(options.get("index"), self.plan.coordinates, schema.dims[0])
            texts = [set(column) for column in index.values() if column.dtype.kind == "O"]
            "".join(itertools.chain(*texts)).encode(encoder.encoding)
            labels = self._labels(name, schema, rows.sep, list(index))
            above = _preamble(options.get("preamble") or ())
            names = header_line(labels, rows.sep) if labels else ""
            header = encoder.header(above + names if names else _sep_line(schema, rows) + above)
        except UnicodeEncodeError as error:
            raise ValueError(
                f"{path}: {error.object[error.start : error.end]!r} cannot be "
                f"written in {encoder.encoding}; {_remedy(error)}"
            ) from None
        except (TypeError, ValueError) as error:
            raise type(error)(f"{path}: {error}") from None
        output = self.stage.new_file()
        with OutputFile(output) as file:
            file.write(header, 0)
        self._end = len(header)
        grid = Grid.regular(schema.shape, row_block(schema.shape, UNIT_CELLS))
        # The bytes of text for each byte of the array, which size the rounds of the save.
        length = rows.usual_length(schema.dtype)
        index_length = _DATE_LENGTH * len(index) + sum(max(map(len, t), default=0) for t in texts)
        length += -(-index_length // max(math.prod(schema.shape[1:]), 1))
        growth = -(-length * encoder.digit_size // schema.dtype.itemsize)
        return {name: _RowSink(grid, output, rows, encoder, growth, list(index.values()))}

    def reserve(
        self, name: str, cells: Sequence[BlockIndex], sizes: Sequence[int]
    ) -> Sequence[int]:
        *offsets, self._end = itertools.accumulate(sizes, initial=self._end)
        return offsets

    def _labels(self, name: str, schema: Schema, sep: str, index: list[str]) -> list[str] | None:
        """Return the names for the header line, or None if there is to be none."""
        header = self.plan.options.get("header")
        width = schema.shape[1] if schema.ndim == 2 else 1
        if header is None or isinstance(header, bool):
            named = bool(header) or not all(key.startswith("column_") for key in index)
            own = None if header is False else self._own_labels(name, schema, width, named)
            return own and index + own
        if isinstance(header, str):
            header = (
                [header] if width == 1 and not index else next(csv.reader([header], delimiter=sep))
            )
        if not isinstance(header, Iterable):
            raise TypeError(f"header must be True, False or a list of names, not {header!r}")
        labels = [as_text(label) for label in header]
        if len(labels) not in (width, len(index) + width):
            raise ValueError(f"header has {len(labels)} names, but the table has {width} columns")
        return labels if len(labels) > width else index + labels

    def _own_labels(self, name: str, schema: Schema, width: int, wanted: bool) -> list[str] | None:
        """Take the names from the columns' coordinate; numbers become names only on request."""
        coordinates = self.plan.coordinates if schema.ndim == 2 else {}
        # The coordinate that is named after the dimension comes before any other along it.
        for key in sorted(coordinates, key=lambda key: leaf_of(key) != schema.dims[-1]):
            found = coordinates[key].schema
            if found.dims == schema.dims[1:] and (wanted or found.dtype.kind in "OSUT"):
                return [as_text(label) for label in read(coordinates[key])]
        if not wanted:
            return None
        return (
            [leaf_of(name)] if schema.ndim == 1 else [f"column_{index}" for index in range(width)]
        )


def _remedy(error: UnicodeEncodeError) -> str:
    is_surrogate = "\ud800" <= error.object[error.start] <= "\udfff"
    return "it is a lone surrogate, so mend the text" if is_surrogate else 'pass encoding="utf-8"'


def _preamble(lines: Any) -> str:
    lines = list(lines) if isinstance(lines, Iterable) and not isinstance(lines, str) else [lines]
    if not all(isinstance(line, str) for line in lines):
        raise TypeError(f"preamble takes lines of text, not {lines!r}")
    return "".join(line.removesuffix("\n") + "\n" for line in lines)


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
    decimal = check_decimal(options.get("decimal") or ".")
    sep = options.get("sep")
    if sep is None:
        tabs = path.lower().removesuffix(".gz").endswith((".tsv", ".tab"))
        sep = "\t" if tabs else ";" if decimal == "," else ","
    sep = check_separator(sep)
    if sep == decimal:
        raise ValueError('a comma cannot be both sep and decimal; pass sep=";"')
    decimals = options.get("decimals")
    if decimals is not None and not 0 <= check_integer(decimals, "decimals") <= _MOST_DECIMALS:
        raise ValueError(f"decimals must be from 0 to {_MOST_DECIMALS}, not {decimals}")
    return RowFormat(sep, decimal, None if decimals is None else int(decimals))
