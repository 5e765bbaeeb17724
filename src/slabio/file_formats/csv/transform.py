"""The `transform` option: a file as a polars table, and the user's table as an array."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabio.engine.source import Source
from slabio.file_formats.base import Catalog
from slabio.file_formats.csv.dialect import Dialect
from slabio.file_formats.csv.fields import Fields, Offsets
from slabio.file_formats.csv.lazy_polars import import_polars
from slabio.file_formats.csv.notation import Notation, is_number
from slabio.file_formats.csv.parse import Fault, bulk_values, field_fault, field_value, tabulate
from slabio.file_formats.csv.scan import Scanner
from slabio.file_formats.csv.source import table_catalog, table_schema
from slabio.file_formats.csv.survey import conclude, describe
from slabio.file_formats.csv.text import TextFile
from slabio.geometry.grid import Grid
from slabio.geometry.index import Array, Indices, as_key, take
from slabio.schema import Schema


@dataclass(frozen=True)
class _Function:
    """Sends a function to other ranks by value, so that it may be a lambda or a closure."""

    call: Callable[[Any], Any]

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        try:
            return _unpickle, (cloudpickle.dumps(self.call),)
        except Exception as error:
            raise TypeError(
                f"transform cannot be sent to the other ranks ({error}); "
                "let it refer to no open files, locks or communicators"
            ) from error


def _unpickle(data: bytes) -> _Function:
    import cloudpickle

    return _Function(cloudpickle.loads(data))


@dataclass(frozen=True)
class _Transformation:
    """The user's function, with what it takes to read the table that it is given."""

    file: TextFile
    dialect: Dialect
    notation: Notation
    end: int
    function: _Function

    def evaluate(self) -> tuple[Array, Any]:
        """Return the transformed table as an array, and as it came from the function."""
        path = self.file.file.path
        pl = import_polars()
        if pl is None:
            raise RuntimeError(
                f"{path}: transform needs polars, which hangs in a forked process; "
                'start workers with the "spawn" method'
            )
        table = self._table(pl)
        try:
            table = self.function.call(table)
            table = table.collect() if isinstance(table, pl.LazyFrame) else table
        except Exception as error:
            error.add_note(f"while transforming {path}")
            raise
        table = table.to_frame() if isinstance(table, pl.Series) else table
        if not isinstance(table, pl.DataFrame) or not table.width:
            kind = "no columns" if isinstance(table, pl.DataFrame) else type(table).__name__
            raise TypeError(f"{path}: transform must return a polars table, but gave {kind}")
        return _values(path, table, pl), table

    def _table(self, pl: Any) -> Any:
        dialect, notation = self.dialect, self.notation
        with self.file.open() as text:
            fields, table, ragged = tabulate(text.piece(dialect.start, self.end), dialect)
        by_column = np.ascontiguousarray(table.T)
        attempts = []
        for dtype in map(np.dtype, (np.int64, np.float64)):
            values, unusual = bulk_values(fields, by_column.ravel(), notation.decimal, dtype)
            is_unusual = np.zeros(by_column.shape, bool)
            is_unusual.flat[unusual] = True
            attempts.append((values.reshape(by_column.shape), is_unusual))
        columns = {}
        for place, name in enumerate(_names(dialect)):
            parsed = [(values[place], is_unusual[place]) for values, is_unusual in attempts]
            column = ragged or _column(pl, fields, by_column[place], notation, parsed)
            if isinstance(column, Fault):
                raise column.error(self.file.file.path, dialect, dialect.first_line)
            columns[name] = column
        return pl.DataFrame(columns)


def _column(
    pl: Any, fields: Fields, chosen: Offsets, notation: Notation, parsed: list[tuple[Array, Array]]
) -> Any:
    """Make a column of integers, floats or text, with nulls for missing fields."""
    for values, is_unusual in parsed:
        missing = []
        for place in np.flatnonzero(is_unusual):
            if (text := fields.text(chosen[place])) in notation.missing:
                missing.append(place)
            elif (value := field_value(text, notation, values.dtype)) is not None:
                values[place] = value
            else:
                break
        else:
            return pl.Series(values).scatter(missing, None) if missing else pl.Series(values)
    texts = [fields.text(field) for field in chosen.tolist()]
    if all(is_number(text) or text in notation.missing for text in texts):
        return field_fault(fields, int(chosen[place]), notation)
    for field, text in zip(chosen.tolist(), texts, strict=True):
        if fields.piece.decoding_fault(text):
            return field_fault(fields, field, notation)
    return pl.Series([text or None for text in texts], dtype=pl.String)


def _names(dialect: Dialect) -> list[str]:
    """Name the columns; polars needs the names to differ."""
    names: dict[str, None] = {}
    for column in dialect.columns:
        name = dialect.name(column)
        while name in names:
            name += f"_{column}"
        names[name] = None
    return list(names)


def _values(path: str, table: Any, pl: Any) -> Array:
    for name, kind in table.schema.items():
        if not (kind.is_numeric() or kind in (pl.Boolean, pl.Null)):
            raise TypeError(
                f"{path}: transform left column {name!r} as {kind}; drop it or cast it to a number"
            )
    whole = all(kind.is_integer() or kind == pl.Boolean for kind in table.dtypes)
    if whole and not any(table.null_count().row(0)):
        for kind in (pl.Int64, pl.UInt64):
            cast = table.cast(kind, strict=False)
            if not any(cast.null_count().row(0)):
                return np.asarray(cast.to_numpy())
    return np.asarray(table.cast(pl.Float64).to_numpy())


@dataclass(eq=False)
class _TransformedSource(Source):
    """A transformed table. It is computed for each read, or every rank would hold every file."""

    schema: Schema
    transformation: _Transformation

    def grain(self) -> Grid:
        return Grid.regular(self.schema.shape, self.schema.shape)

    def read(self, indices: Indices, out: Array) -> None:
        values, _ = self.transformation.evaluate()
        if (values.shape, values.dtype) != (self.schema.shape, self.schema.dtype):
            raise ValueError(
                f"{self.transformation.file.file.path}: transform gave {self.schema.dtype} of "
                f"shape {self.schema.shape}, and then {values.dtype} of shape {values.shape}; "
                "it must give the same table each time"
            )
        out[...] = take(values, [as_key(index) for index in indices])


def inspect_transformed(
    file: TextFile, scanner: Scanner, function: Callable[[Any], Any]
) -> Catalog:
    """Run the function once to learn the shape, type and names of its table."""
    dialect = scanner.dialect
    with file.open() as text:
        tallies = scanner.scan(text, *scanner.segments(None))
    notation, _ = conclude(file, scanner, tallies)
    end = tallies[-1].stop if tallies else dialect.start
    transformation = _Transformation(file, dialect, notation, end, _Function(function))
    values, table = transformation.evaluate()
    names = table.columns
    warnings = [
        f"{file.file.path}: column {column.name!r} has integers that float64 rounds"
        for column in table
        if values.dtype.kind == "f"
        and column.dtype.is_integer()
        and column.ne_missing(column.cast(float).cast(column.dtype, strict=False)).any()
    ]
    labelled = dialect.labels is not None or not set(names) <= set(_names(dialect))
    source = _TransformedSource(table_schema(values.shape, values.dtype), transformation)
    return table_catalog(
        source, names if labelled else None, describe(file, scanner, notation), warnings
    )
