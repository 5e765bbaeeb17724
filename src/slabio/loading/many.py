"""Inspecting many files, or many variables of one store, as the parts of one catalog."""

from __future__ import annotations

import itertools
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from slabio.engine.source import MemorySource, Source, read
from slabio.formats.base import UNNAMED, Catalog, Survey, finish_alone
from slabio.formats.conventions import data_variables
from slabio.geometry.selection import find_axis
from slabio.loading.digest import digest
from slabio.loading.joining import Part, join
from slabio.loading.request import Request, find_variable, no_such_variable
from slabio.schema import group_of, leaf_of
from slabio.views.labelled import relabelled
from slabio.views.times import units_of_bounds


@dataclass(eq=False)
class Files(Survey):
    request: Request
    paths: Sequence[str]

    @property
    def parts(self) -> Sequence[str]:
        return self.paths

    def scan(self, part: str) -> list[Part]:
        parts: list[Part] = self.scan_all([part])[0]
        return parts

    def scan_all(self, parts: Sequence[str]) -> list[Any]:
        # The files of a series may share the very object that gives a coordinate.
        known: dict[int, tuple[Source, int]] = {}
        inspect = partial(self.request.inspect, in_series=True)
        return [parts_of(self.request, finish_alone(inspect(path)), path, known) for path in parts]

    def finish(self, results: Sequence[list[Part]]) -> Catalog:
        return join(self.request, list(itertools.chain.from_iterable(results)))


def parts_of(
    request: Request, catalog: Catalog, path: str, known: dict[int, tuple[Source, int]]
) -> list[Part]:
    matches = request.wildcard_matches(catalog)
    if matches is None:
        return [_part(request, _narrowed(request, catalog, path), path, known)]
    if not matches:
        raise no_such_variable(catalog, str(request.name), path)
    name = str(request.name)
    return [
        _part(request, _alone(catalog, catalog.variables[match], name), f"{path}: {match}", known)
        for match in matches
    ]


def _narrowed(request: Request, catalog: Catalog, path: str) -> Catalog:
    if request.name is None or catalog.nameless:
        return _joinable(request, catalog)
    return _alone(catalog, find_variable(catalog, request.name, path)[1], request.name)


def _joinable(request: Request, catalog: Catalog) -> Catalog:
    """A stored block, the variables cut from it, or both: whichever the join applies to."""
    if catalog.plain is None:
        return catalog
    data = [catalog.variables[name].schema for name in data_variables(catalog)]
    in_block = request.concat in catalog.plain.schema.dims
    in_data = any(request.concat in schema.dims for schema in data)
    if request.stack is not None:
        if "steps" not in catalog.details:
            return catalog
    elif in_block and in_data:
        return catalog
    elif in_data or (not in_block and len(data) == 1):
        return replace(catalog, plain=None)
    return replace(_alone(catalog, catalog.plain, UNNAMED), nameless=True)


def _alone(catalog: Catalog, source: Source, name: str) -> Catalog:
    """One variable under `name`, with its coordinates beside it."""
    coords = {
        posixpath.join(group_of(name), leaf_of(coord)): relabelled(
            catalog.variables[coord], coords=()
        )
        for coord in source.schema.coords
    }
    variables = {name: relabelled(source, coords=tuple(coords))} | coords
    return replace(
        catalog, variables=variables, plain=None, groups={"": catalog.groups.get("", {})}
    )


def _part(
    request: Request, catalog: Catalog, label: str, known: dict[int, tuple[Source, int]]
) -> Part:
    data = [str(request.name)] if request.name in catalog.variables else data_variables(catalog)
    dim = request.stack
    if dim is None:
        sources = [catalog.plain] if catalog.plain else [catalog.variables[name] for name in data]
        having = [source for source in sources if request.concat in source.schema.dims]
        dims = (having or sources)[0].schema.dims if sources else ()
        try:
            dim = dims[find_axis(request.concat, dims, "concat")]
        except ValueError as error:
            raise ValueError(f"{label}: {error}") from None
    variables, digests, inherited = {}, {}, units_of_bounds(catalog.variables)
    for name, stored in catalog.variables.items():
        source = variables[name] = request.decoded(stored, f"{label}: {name}", is_data=name in data)
        if name in data:
            continue
        if dim in source.schema.dims or not source.schema.ndim:
            schema = source.schema
            if name in inherited:
                schema = replace(schema, attrs={**inherited[name], **schema.attrs})
            variables[name] = MemorySource(schema, read(source))
        else:
            if id(stored) not in known:
                known[id(stored)] = stored, digest(read(source), by_value=True)
            digests[name] = known[id(stored)][1]
    if variables != catalog.variables:
        catalog = replace(catalog, variables=variables)
    return Part(label, catalog, data, dim, digests)
