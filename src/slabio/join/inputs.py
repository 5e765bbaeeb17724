"""The inputs of a join: files, or the variables that a wildcard matches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from slabio.engine.source import Source, read
from slabio.file_formats.base import Catalog
from slabio.geometry.index import Array
from slabio.schema import leaf_of
from slabio.views.joined import in_common_time_units
from slabio.views.time_order import is_time, is_time_name


@dataclass(frozen=True, eq=False)
class JoinInput:
    """One inspected file, or one variable that a wildcard matches, as an input of a join."""

    label: str
    """The input's name in messages."""
    path: str
    catalog: Catalog
    data: Sequence[str]
    """The data variables; the others are coordinates and cell bounds."""
    dims: tuple[str, ...]
    """The dimensions to join along: several for tiles, and otherwise one."""

    def counterpart(self, name: str, first: JoinInput) -> Source:
        """Return this input's version of the variable that the `first` input calls `name`."""
        variables = self.catalog.variables
        if name in variables:
            return variables[name]
        if (
            name in first.data
            and len(self.data) == len(first.data) == 1
            and (self.catalog.nameless or first.catalog.nameless)
        ):
            return variables[self.data[0]]
        raise ValueError(f"{self.label} does not fit: it lacks {name!r}, which {first.label} has")


def index_coordinate(variables: Mapping[str, Source], dim: str) -> str | None:
    """Return the name of the variable that labels the steps along `dim`, if there is one.

    It is the variable with the dimension's name or, for a time dimension, its only time coordinate,
    such as WRF's ``XTIME``. It may be a scalar, if a stack has yet to add `dim`.
    """
    along = [name for name, s in variables.items() if s.schema.dims in ((dim,), ())]
    if named := [name for name in along if leaf_of(name) == dim]:
        return named[0]
    coords = {coord for source in variables.values() for coord in source.schema.coords}
    times = [n for n in along if n in coords and is_time(n, variables[n].schema)]
    times = [n for n in times if variables[n].schema.ndim] or times
    return times[0] if is_time_name(dim) and len(times) == 1 else None


def coordinate_values(inputs: Sequence[JoinInput], name: str) -> list[Array]:
    """Read a coordinate from each input as a 1-D array, with times converted to common units."""
    sources = [one.counterpart(name, inputs[0]) for one in inputs]
    sources = list(in_common_time_units(sources, [one.label for one in inputs]))
    return [read(source).ravel() for source in sources]
