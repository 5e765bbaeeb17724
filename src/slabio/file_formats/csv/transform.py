"""The `transform` option: a file as a polars table, and the user's table as an array."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from slabio.engine.source import SentByValue
from slabio.file_formats.base import Catalog
from slabio.file_formats.csv.dialect import Dialect, ReadOptions
from slabio.file_formats.csv.fields import Numbers, Table
from slabio.file_formats.csv.lazy_polars import sized_pool, with_polars
from slabio.file_formats.csv.notation import is_number
from slabio.file_formats.csv.outline import find_table
from slabio.file_formats.csv.survey import DIMS, CsvSurvey, error
from slabio.file_formats.csv.text import Text, TextFile
from slabio.geometry.grid import Grid
from slabio.geometry.index import Array, Indices, as_key, take
from slabio.schema import Schema
from slabio.structs import dataclass

with sized_pool():
    import polars as pl


@dataclass(eq=False)
class _Transformed(SentByValue):
    """A transformed table. It is computed for each read, or every rank would hold every file."""

    schema: Schema
    file: TextFile
    dialect: Dialect
    lines: Sequence[int]
    function: Callable[[Any], Any]

    def __getstate__(self) -> bytes:
        try:
            return super().__getstate__()
        except Exception as error:
            raise TypeError(
                f"transform cannot be sent to the other ranks ({error}); "
                "let it refer to no open files, locks or communicators"
            ) from error

    def grain(self) -> Grid:
        return Grid.regular(self.schema.shape, self.schema.shape)

    def read(self, indices: Indices, out: Array) -> None:
        values, _ = self.evaluate()
        if (values.shape, values.dtype) != (self.schema.shape, self.schema.dtype):
            raise ValueError(
                f"{self.file.file.path}: transform gave {self.schema.dtype} of shape "
                f"{self.schema.shape}, and then {values.dtype} of shape {values.shape}; "
                "it must give the same table each time"
            )
        out[...] = take(values, [as_key(index) for index in indices])

    def evaluate(self) -> tuple[Array, list[str]]:
        """Return the values of the transformed table, and the names of its columns."""
        with self.file.open(self.dialect.bounds.stop) as text:
            return with_polars(self._apply, text.read(self.dialect.bounds.start, text.end))

    def _apply(self, data: bytes) -> tuple[Array, list[str]]:
        path, rows = self.file.file.path, Table(data, self.dialect)
        columns = zip(_names(self.dialect), self.dialect.used, strict=True)
        table: Any = pl.DataFrame({name: _typed(rows, column) for name, column in columns})
        if rows.faults:
            raise error(self.file, self.dialect, min(rows.faults), self.lines)
        try:
            table = self.function(table)
            table = table.collect() if isinstance(table, pl.LazyFrame) else table
        except Exception as failure:
            failure.add_note(f"while transforming {path}")
            raise
        table = table.to_frame() if isinstance(table, pl.Series) else table
        if not isinstance(table, pl.DataFrame) or not table.width:
            kind = "no columns" if isinstance(table, pl.DataFrame) else type(table).__name__
            raise TypeError(f"{path}: transform must return a polars table, but gave {kind}")
        return _values(path, table), table.columns


def _typed(table: Table, column: int) -> pl.Series:
    """Return a column as integers, floats or text, with nulls for missing fields."""
    numbers = Numbers(texts := table.texts(column), table.dialect)
    if not len(numbers.wrong):
        choices = (numbers.cast(kind) for kind in (pl.Int64, pl.UInt64))
        missing = numbers.reals.null_count()
        return next((cast for cast in choices if cast.null_count() == missing), numbers.reals)
    if all(map(is_number, texts.gather(numbers.wrong))):
        table.numbers([column])  # Notes that a number does not fit the decimal mark.
    return texts.replace("", None)


def _names(dialect: Dialect) -> list[str]:
    """Name the columns; polars needs the names to differ."""
    names: dict[str, None] = {}
    for column in dialect.used:
        name = dialect.name(column)
        while name in names:
            name += f"_{column}"
        names[name] = None
    return list(names)


def _values(path: str, table: pl.DataFrame) -> Array:
    for name, kind in table.schema.items():
        if not (kind.is_numeric() or kind in (pl.Boolean, pl.Null)):
            raise TypeError(
                f"{path}: transform left column {name!r} as {kind}; drop it or cast it to a number"
            )
    if all(kind.is_integer() or kind == pl.Boolean for kind in table.dtypes):
        for integers in (table.cast(kind, strict=False) for kind in (pl.Int64, pl.UInt64)):
            if not any(integers.null_count().row(0)):
                return integers.to_numpy()
    reals = table.cast(pl.Float64)
    for given, real in zip(table, reals, strict=True):
        if (
            given.dtype.is_integer()
            and given.ne_missing(real.cast(given.dtype, strict=False)).any()
        ):
            raise ValueError(
                f"{path}: transform left integers in column {given.name!r} that float64 would "
                "round; drop the column, or cast it to floats there"
            )
    return reals.to_numpy()


def inspect(file: TextFile, text: Text, options: ReadOptions, function: Any) -> Catalog:
    """Settle the dialect, and run the function once to learn the shape, type and names."""
    survey = CsvSurvey.of(file, *find_table(text, options))
    while isinstance(settled := survey.settle(survey.scan_all(survey.parts)), CsvSurvey):
        survey = settled
    dialect, lines = survey.dialect, survey.lines(settled)
    unknown = Schema((0, 0), np.dtype(float), DIMS)
    source = _Transformed(unknown, survey.file, dialect, [lines[0], lines[-1]], function)
    values, names = source.evaluate()
    source.schema = Schema(values.shape, np.dtype(values.dtype), DIMS, survey.attrs)
    is_named = dialect.names is not None or not set(names) <= set(_names(dialect))
    return survey.catalog(source, names if is_named else None)
