"""Inspecting many files, or many variables of one store, as the inputs of a join."""

from __future__ import annotations

import itertools
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, replace

from slabio.engine.overlap import overlapped_map
from slabio.engine.source import MemorySource, Source, read
from slabio.engine.storage.ranges import NETWORK
from slabio.engine.storage.urls import is_url
from slabio.file_formats.base import UNNAMED, Catalog, Survey, finish_alone
from slabio.file_formats.conventions import data_variables, named_in
from slabio.file_formats.references import companions_of
from slabio.geometry.selection import find_axis
from slabio.loading.inputs import JoinInput
from slabio.loading.joining import join
from slabio.loading.request import Request, find_variable, no_such_variable
from slabio.schema import group_of, leaf_of
from slabio.views.labelled import relabelled
from slabio.views.times import units_of_bounds


@dataclass(eq=False)
class Files(Survey):
    """The survey of a join: the ranks divide the files among them, and inspect each once."""

    request: Request
    paths: Sequence[str]

    @property
    def parts(self) -> Sequence[str]:
        return self.paths

    def scan(self, part: str) -> list[JoinInput]:
        catalog = finish_alone(self.request.inspect(part, in_series=True))
        if catalog.is_abridged and part == self.paths[0]:
            catalog = finish_alone(self.request.inspect(part))
        return _inputs_of(self.request, catalog, part)

    def scan_all(self, parts: Sequence[str]) -> list[list[JoinInput]]:
        """Remote files are inspected side by side."""
        if not any(map(is_url, parts)):
            return super().scan_all(parts)
        return overlapped_map(self.scan, parts, NETWORK.requests or 1)

    def finish(self, results: Sequence[list[JoinInput]]) -> Catalog | Survey:
        return join(self.request, list(itertools.chain.from_iterable(results)), self._in_full)

    def _in_full(self, abridged: JoinInput) -> JoinInput:
        catalog = finish_alone(self.request.inspect(abridged.path))
        inputs = _inputs_of(self.request, catalog, abridged.path)
        return next(one for one in inputs if one.label == abridged.label)


def _inputs_of(request: Request, catalog: Catalog, path: str) -> list[JoinInput]:
    """Return a file's inputs to the join: one, or one for each variable that a wildcard matches."""
    matches = request.wildcard_matches(catalog)
    if matches is None:
        return [_input(request, _narrowed(request, catalog, path), path, path)]
    if not matches:
        raise no_such_variable(catalog, str(request.name), path)
    name = str(request.name)
    return [
        _input(request, _alone(catalog, catalog.variables[match], name), path, f"{path}: {match}")
        for match in matches
    ]


def _narrowed(request: Request, catalog: Catalog, path: str) -> Catalog:
    """Reduce a catalog to the requested variable and what comes with it."""
    if request.name is None or catalog.nameless:
        return _joinable(request, catalog)
    source = find_variable(catalog, request.name, path)[1]
    alone = _alone(catalog, source, request.name)
    companions = companions_of(request.name, catalog.variables) if request.companions else {}
    more = {n: catalog.variables[n] for n in companions if n not in source.schema.coords}
    return replace(alone, variables={**more, **alone.variables}) if more else alone


def _joinable(request: Request, catalog: Catalog) -> Catalog:
    """For a file with a `plain` block and variables cut from it, keep those that can be joined."""
    if catalog.plain is None:
        return catalog
    data = [catalog.variables[name].schema for name in data_variables(catalog)]
    in_block = all(axis in catalog.plain.schema.dims for axis in request.axes)
    in_data = any(set(request.axes) <= set(schema.dims) for schema in data)
    if request.stack is not None:
        if "steps" not in catalog.details:
            return catalog
    elif in_block and in_data:
        return catalog
    elif in_data or (not in_block and len(data) == 1):
        return replace(catalog, plain=None)
    return replace(_alone(catalog, catalog.plain, UNNAMED), nameless=True)


def _alone(catalog: Catalog, source: Source, name: str) -> Catalog:
    """Return a catalog of only `source`, under `name`, and its coordinates."""
    coords = {
        posixpath.join(group_of(name), leaf_of(coord)): _with_coords(catalog.variables[coord], ())
        for coord in source.schema.coords
    }
    variables = {name: _with_coords(source, tuple(coords))} | coords
    return replace(
        catalog, variables=variables, plain=None, groups={"": catalog.groups.get("", {})}
    )


def _with_coords(source: Source, coords: tuple[str, ...]) -> Source:
    """The files of a series share their schemas, and so their decoding, if these stay unchanged."""
    return source if source.schema.coords == coords else relabelled(source, coords=coords)


def _input(request: Request, catalog: Catalog, path: str, label: str) -> JoinInput:
    """Make a `JoinInput`: decode the variables, and read the coordinates that the join needs."""
    data = [str(request.name)] if request.name in catalog.variables else data_variables(catalog)
    sources = [catalog.plain] if catalog.plain else [catalog.variables[name] for name in data]
    asked = set(data)
    if request.companions:
        listed = named_in(sources[0].schema.attrs, "coordinates")
        data = list(
            dict.fromkeys([*data, *(n for n in data_variables(catalog) if n not in listed)])
        )
    try:
        dims = tuple(_dimension(axis, sources) for axis in request.axes) or (str(request.stack),)
    except ValueError as error:
        raise ValueError(f"{label}: {error}") from None
    if len(set(dims)) < len(dims):
        raise ValueError(f"concat={request.concat} names a dimension twice")
    variables, inherited = {}, units_of_bounds(catalog.variables)
    for name, stored in catalog.variables.items():
        source = request.decoded(stored, f"{label}: {name}", is_data=name in asked)
        if name in inherited:
            source = relabelled(source, attrs={**inherited[name], **source.schema.attrs})
        variables[name], schema = source, source.schema
        if name not in data and (not schema.ndim or sum(d in dims for d in schema.dims) == 1):
            variables[name] = MemorySource(schema, read(source))
    if variables != catalog.variables:
        catalog = replace(catalog, variables=variables)
    return JoinInput(label, path, catalog, data, dims)


def _dimension(axis: int | str, sources: Sequence[Source]) -> str:
    """Return the name of the dimension that one item of ``concat=`` names or numbers."""
    having = [source for source in sources if axis in source.schema.dims]
    dims = (having or sources)[0].schema.dims if sources else ()
    return dims[find_axis(axis, dims, "concat")]
