"""The inputs of a join: files, or the variables that a wildcard matches."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from slabio.cf.times import is_time_coordinate, is_time_name
from slabio.engine.source import Source, read
from slabio.file_formats.base import Catalog
from slabio.geometry.index import Array
from slabio.join.variables import in_common_time_units
from slabio.schema import leaf_of
from slabio.structs import dataclass, replace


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
    """The dimensions to join along: several for tiles, and none if it is only merged."""
    position: tuple[int, ...] | None = None
    """Its place in a nested list."""
    omitted: Sequence[str] = ()
    """The variables of its file that ``name=[...]`` or ``drop=`` have left out."""
    has_only_labels: bool = False
    """Whether they have left nothing but coordinates and bounds."""
    samples: tuple[str, ...] = ()
    """The dimensions of ragged variables, which are joined in place of their steps' dimension."""

    def only(self, names: Collection[str]) -> JoinInput:
        """Return this input without the variables that are not among `names`."""
        variables = {n: source for n, source in self.catalog.variables.items() if n in names}
        data = [name for name in self.data if name in names]
        return replace(self, catalog=replace(self.catalog, variables=variables), data=data)

    def is_joined(self, name: str, stack: str | None) -> bool:
        """Tell whether a variable is joined with those of other inputs, and not compared."""
        dims = self.catalog.variables[name].schema.dims
        return name in self.data if stack else not {*self.dims, *self.samples}.isdisjoint(dims)


def without(inputs: Sequence[JoinInput], names: Collection[str], **changes: Any) -> list[JoinInput]:
    """Remove the variables `names` from the inputs, and make these `changes` to their catalogs."""
    inputs = [one.only(one.catalog.variables.keys() - names) for one in inputs]
    inputs = [one for one in inputs if one.data] or inputs
    return [replace(one, catalog=replace(one.catalog, **changes)) for one in inputs]


def index_coordinate(variables: Mapping[str, Source], dim: str) -> str | None:
    """Return the name of the variable that labels the steps along `dim`, if there is one.

    It is the variable with the dimension's name or, for a time dimension, its only time coordinate,
    such as WRF's ``XTIME``. It may be a scalar, if a stack has yet to add `dim`.
    """
    along = [name for name, s in variables.items() if s.schema.dims in ((dim,), ())]
    if named := [name for name in along if leaf_of(name) == dim]:
        return named[0]
    coords = {coord for source in variables.values() for coord in source.schema.coords}
    times = [n for n in along if n in coords and is_time_coordinate(n, variables[n].schema)]
    times = [n for n in times if variables[n].schema.ndim] or times
    return times[0] if is_time_name(dim) and len(times) == 1 else None


def coordinate_values(inputs: Sequence[JoinInput], name: str) -> list[Array]:
    """Read a coordinate from each input as a 1-D array, with times converted to common units."""
    sources = [one.catalog.variables[name] for one in inputs]
    sources = list(in_common_time_units(sources, [one.label for one in inputs]))
    return [read(source).ravel() for source in sources]
