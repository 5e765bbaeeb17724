"""Write the coordinates along a table's rows as its first columns, for ``index=``."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from slabio.engine.source import Source, read
from slabio.file_formats.csv.column_names import as_text, text_field
from slabio.file_formats.csv.dates import coarsest, decode_times
from slabio.file_formats.csv.formatting import RowFormat
from slabio.geometry.index import Array
from slabio.schema import leaf_of


def choose_index(option: Any, coordinates: Mapping[str, Source], dim: str) -> dict[str, Array]:
    """Return the coordinates along `dim` that the option asks for, as numbers, dates or text."""
    along = {leaf_of(name): c for name, c in coordinates.items() if c.schema.dims == (dim,)}
    if option is None or isinstance(option, bool):
        option = along if option else ()
    if not isinstance(option, Iterable):
        raise TypeError(f"index must be True, False or a list of coordinates, not {option!r}")
    names = [option] if isinstance(option, str) else list(option)
    for name in names:
        if name not in along:
            raise ValueError(f"index: {name!r} is not a coordinate along {dim!r}: {list(along)}")
    return {name: _values(along[name]) for name in names}


def _values(coordinate: Source) -> Array:
    values, attrs = read(coordinate), coordinate.schema.attrs
    if values.dtype.kind in "iuf" and " since " in str(attrs.get("units")) and len(values):
        values = decode_times(values, attrs)
    if values.dtype.kind == "M":
        return coarsest(values)
    if values.dtype.kind in "biuf":
        return values
    return np.array([as_text(value) for value in values], object)


def format_index(values: Array, rows: RowFormat) -> list[str]:
    """Return a field for each value of a column from `choose_index`."""
    if values.dtype.kind == "O":
        fields = {text: text_field(text, rows.sep) for text in set(values)}
        return [fields[text] for text in values]
    if values.dtype.kind == "M":
        texts = np.where(np.isnat(values), "", np.datetime_as_string(values)).tolist()
        if rows.sep in " :":
            return [f'"{text}"' for text in texts]
        return [text.replace("T", " ") for text in texts]
    exact = RowFormat(rows.sep, rows.decimal)
    return bytes(exact.format(values[:, None])).decode().split()
