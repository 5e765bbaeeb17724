"""Joining the catalogs of many inputs into one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slabio.engine.source import MemorySource, Source, read
from slabio.file_formats.base import Catalog, Survey
from slabio.file_formats.conventions import bounds_of
from slabio.loading import ordering, series
from slabio.loading.comparing import Comparison, Pair
from slabio.loading.inputs import JoinInput
from slabio.loading.placement import TilePlacement, place
from slabio.loading.request import Decoding, Request
from slabio.schema import leaf_of
from slabio.views import cf
from slabio.views.cast import applicable, cast
from slabio.views.closeness import are_close
from slabio.views.joined import concatenated, other_units, packed_alike, stacked
from slabio.views.labelled import relabelled

_PLAIN = ""
"""The name under which a catalog's `plain` is kept among its variables during the join."""


def join(
    request: Request, inputs: Sequence[JoinInput], in_full: Callable[[JoinInput], JoinInput]
) -> Catalog | Survey:
    """Return the joined catalog, or a survey that compares the inputs and then gives it.

    The attributes come from the input that is first in the result. If that input's catalog is
    abridged, `in_full` is called to inspect it again.
    """
    placement = place(request, inputs) if request.joins_tiles else None
    if placement:
        inputs = placement.tiles
    elif request.order == "coords":
        inputs = ordering.in_coordinate_order(inputs)
    if inputs[0].catalog.is_abridged:
        inputs = [in_full(inputs[0]), *inputs[1:]]
    joiner = _Joiner(request, inputs, placement)
    catalog = joiner.catalog()
    return Comparison(catalog, joiner.pairs) if joiner.pairs else catalog


class _Joiner:
    """Joins the variables one by one, and collects the warnings and the pairs to compare."""

    def __init__(
        self, request: Request, inputs: Sequence[JoinInput], placement: TilePlacement | None
    ) -> None:
        self._request, self._placement = request, placement
        self._inputs, self._first = inputs, inputs[0]
        self._labels = [one.label for one in inputs]
        self._warnings = [warning for one in inputs for warning in one.catalog.warnings]
        self._warnings += _left_out(inputs)
        self._stacked_bounds: set[str] = set()
        self.pairs: list[Pair] = []

    def catalog(self) -> Catalog:
        first = self._first
        names = sorted(first.catalog.variables, key=lambda name: name not in first.data)
        # Whether bounds are stacked depends on their scalar coordinate, so scalars go first.
        in_turn = sorted(names, key=lambda name: first.catalog.variables[name].schema.ndim > 0)
        found = {name: self._variable(name) for name in in_turn}
        variables = {name: source for name in names if (source := found[name])}
        for name, source in variables.items():
            coords = tuple(coord for coord in source.schema.coords if coord in variables)
            variables[name] = relabelled(source, coords=coords)
        plains = [one.catalog.plain for one in self._inputs if one.catalog.plain]
        if len(plains) == len(self._inputs):
            variables[_PLAIN] = self._joined(plains, self._request.dtype)
        if self._placement:
            self._warnings += self._placement.warnings()
        else:
            variables = self._as_series(variables)
        return replace(
            first.catalog,
            plain=variables.pop(_PLAIN, None),
            variables=variables,
            details={"files": len(self._inputs)},
            step=None,
            steps=None,
            warnings=tuple(self._warnings),
        )

    def _variable(self, name: str) -> Source | None:
        """Return the joined variable `name`, or None if it is left out."""
        first = self._first
        sources = [one.counterpart(name, first) for one in self._inputs]
        schema, is_data = sources[0].schema, name in first.data
        if not is_data and not schema.ndim:
            return self._scalar(name, sources)
        dtype = self._dtype(name, schema.dtype)
        is_stacked = (is_data or name in self._stacked_bounds) and self._request.stack is not None
        if is_stacked or not set(first.dims).isdisjoint(schema.dims):
            if self._placement and name not in self._placement.coordinates:
                self._compare_peers(name, schema.dims)
            joined = self._joined(sources, dtype)
            is_index = not is_data and schema.ndim == 1
            return MemorySource(joined.schema, read(joined)) if is_index else joined
        self._compare(name, self._inputs)
        return cast(sources[0], dtype, first.label)

    def _dtype(self, name: str, stored: np.dtype[Any]) -> Any:
        """Return the requested type if it applies to the variable `name`, and else None."""
        request, data = self._request, self._first.data
        asked = [request.name] if request.name in data else data
        return applicable(request.dtype, stored, len(asked)) if name in asked else None

    def _compare(self, name: str, inputs: Sequence[JoinInput]) -> None:
        """Note that the variable `name` must be compared between the first input and the others."""
        if self._request.join != "override":
            self.pairs += [Pair(name, inputs[0], other) for other in inputs[1:]]

    def _compare_peers(self, name: str, dims: Sequence[str]) -> None:
        """Note for comparison the tiles that hold the same cells of a variable.

        For example, a depth field without a time axis is repeated in the tile of each time.
        """
        assert self._placement is not None
        if not self._placement.drops_duplicates(dims):
            for numbers in self._placement.peers(dims):
                self._compare(name, [self._inputs[number] for number in numbers])

    def _joined(self, sources: Sequence[Source], dtype: Any) -> Source:
        """Stack, tile or concatenate the sources, decoding them first if their packing differs."""
        request, labels, dims = self._request, self._labels, sources[0].schema.dims
        # Decoded integers keep their missing values, which must become NaN when joined with floats.
        mixed = (
            request.decoding is Decoding.ALL
            and len({source.schema.dtype.kind == "f" for source in sources}) > 1
        )
        partly = request.decoding in (Decoding.WHERE_NEEDED, Decoding.PACKED)
        if (mixed or partly) and not packed_alike(sources):
            pairs = zip(sources, labels, strict=True)
            sources = [cf.decoded(source, label, np.float64) for source, label in pairs]
        if request.stack is not None:
            return stacked(sources, labels, request.stack, dtype)
        if self._placement:
            return self._placement.join(sources, dtype)
        return concatenated(sources, labels, dims.index(self._first.dims[0]), dtype)

    def _scalar(self, name: str, sources: Sequence[Source]) -> Source | None:
        """Join a scalar coordinate.

        If it differs, a stack makes it 1-D and a concat leaves it out.
        """
        first, stack = sources[0], self._request.stack
        if stack is None and self._request.join == "override":
            return first
        value = read(first)
        differs = any(
            other_units(first.schema.attrs, source.schema.attrs)
            or not are_close(value, read(source))
            for source in sources
        )
        if stack is not None and (differs or leaf_of(name) == stack):
            self._stacked_bounds.update(bounds_of(name, first.schema))
            return stacked(sources, self._labels, stack)
        if differs:
            self._warnings.append(
                f"{name!r} is left out: it differs among {self._first.label} and the others"
            )
        return None if differs else first

    def _as_series(self, variables: dict[str, Source]) -> dict[str, Source]:
        """Finish a join along one dimension: number the steps, drop duplicates, check the order."""
        request, (dim,) = self._request, self._first.dims
        catalogs = [one.catalog for one in self._inputs]
        self._warnings += series.gaps_between_ranges(catalogs, self._labels)
        is_unlabelled = request.stack is not None and dim not in variables
        steps = series.step_numbers(catalogs, dim) if is_unlabelled else None
        if steps is not None:
            self._warnings += series.gaps(steps.values, self._labels)
            for name in {*self._first.data, _PLAIN}.intersection(variables):
                coords = (dim, *variables[name].schema.coords)
                variables[name] = relabelled(variables[name], coords=coords)
            variables[dim] = steps
        if request.duplicates is not None:
            variables = ordering.without_duplicates(
                variables, dim, request.duplicates, self._first.label
            )
        # Steps that are numbered by the files' names are in the order that the caller chose.
        if steps is None:
            self._warnings += ordering.order_warnings(variables, dim, request.label)
        return variables


def _left_out(inputs: Sequence[JoinInput]) -> list[str]:
    """Return a warning if a later input has data variables that the first lacks."""
    first = inputs[0]
    for one in inputs:
        if len(one.data) > len(first.data):
            extra = ", ".join(name for name in one.data if name not in first.data)
            return [f"{extra} of {one.label} is left out, because {first.label} lacks it"]
    return []
