"""Many files, or many variables of one store, as one catalog."""

from __future__ import annotations

import itertools
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slabio.engine.source import MemorySource, Source, read
from slabio.formats.base import UNNAMED, Catalog, Survey, finish_alone
from slabio.formats.conventions import data_variables
from slabio.geometry.selection import find_axis
from slabio.loading.digest import digest
from slabio.loading.request import Decoding, Request, find_variable, no_such_variable
from slabio.schema import Schema, group_of, leaf_of
from slabio.views import cf
from slabio.views.joined import concatenated, same_value, stacked
from slabio.views.labelled import relabelled


@dataclass(frozen=True, eq=False)
class Part:
    """One of the things to be joined."""

    label: str
    catalog: Catalog
    data: Sequence[str]
    """The data variables; the others are labels."""
    dim: str
    """The dimension to join along."""
    digests: dict[str, int]
    """Stands in for the values of the labels that all parts must share."""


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
        return [
            parts_of(self.request, finish_alone(self.request.inspect(path)), path, known)
            for path in parts
        ]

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
    variables, digests = {}, {}
    for name, stored in catalog.variables.items():
        source = variables[name] = request.decoded(stored, f"{label}: {name}", is_data=name in data)
        if name in data:
            continue
        if dim in source.schema.dims or not source.schema.ndim:
            variables[name] = MemorySource(source.schema, read(source))
        else:
            if id(stored) not in known:
                known[id(stored)] = stored, digest(read(source), by_value=True)
            digests[name] = known[id(stored)][1]
    return Part(label, replace(catalog, variables=variables), data, dim, digests)


def join(request: Request, parts: Sequence[Part]) -> Catalog:
    first, labels = parts[0], [part.label for part in parts]
    warnings = [warning for part in parts for warning in part.catalog.warnings]
    variables: dict[str, Source] = {}
    for name in sorted(first.catalog.variables, key=lambda name: name not in first.data):
        sources = [_counterpart(part, name, first) for part in parts]
        if name in first.digests:
            warnings += _check_shared(name, parts)
            variables[name] = sources[0]
        elif name in first.data:
            variables[name] = _join_data(request, sources, labels, first.dim)
        elif joined := _join_labels(request, name, sources, labels, first.dim):
            variables[name] = joined
        else:
            warnings.append(f"{name!r} is left out: it differs among {labels[0]} and the others")
    for name, source in variables.items():
        coords = tuple(coord for coord in source.schema.coords if coord in variables)
        variables[name] = relabelled(source, coords=coords)
    plains = [part.catalog.plain for part in parts if part.catalog.plain]
    plain = _join_data(request, plains, labels, first.dim) if len(plains) == len(parts) else None
    steps = [part.catalog.details.get("step") for part in parts]
    if request.stack is not None and None not in steps and first.dim not in variables:
        numbers = np.array(steps, np.int64)
        warnings += _gaps(numbers, labels)
        variables[first.dim] = MemorySource(
            Schema(numbers.shape, numbers.dtype, (first.dim,), {"long_name": "step number"}),
            numbers,
        )
        for source in [*(variables[name] for name in first.data), *([plain] if plain else [])]:
            source.schema = replace(source.schema, coords=(first.dim, *source.schema.coords))
    for before, after in itertools.pairwise(parts):
        ranges = before.catalog.details.get("steps"), after.catalog.details.get("steps")
        if ranges[0] and ranges[1] and ranges[1][0] > ranges[0][1] + 1:
            warnings.append(
                f"the series has a gap: step {ranges[1][0]} ({after.label}) follows step "
                f"{ranges[0][1]}"
            )
            break
    details = {"files": len(parts)}
    return replace(
        first.catalog, variables=variables, plain=plain, details=details, warnings=tuple(warnings)
    )


def _counterpart(part: Part, name: str, first: Part) -> Source:
    variables = part.catalog.variables
    if name in variables:
        return variables[name]
    if (
        name in first.data
        and len(part.data) == len(first.data) == 1
        and (part.catalog.nameless or first.catalog.nameless)
    ):
        return variables[part.data[0]]
    raise ValueError(f"{part.label} does not fit: it lacks {name!r}, which {first.label} has")


def _join_data(
    request: Request, sources: Sequence[Source], labels: Sequence[str], dim: str
) -> Source:
    if request.decoding in (Decoding.WHERE_NEEDED, Decoding.PACKED) and not _packed_alike(sources):
        sources = [
            cf.decoded(s, label, np.float64) for s, label in zip(sources, labels, strict=True)
        ]
    if request.stack is not None:
        return stacked(sources, labels, dim, request.dtype)
    if dim not in sources[0].schema.dims:
        return sources[0]
    return concatenated(sources, labels, sources[0].schema.dims.index(dim), request.dtype)


def _packed_alike(sources: Sequence[Source]) -> bool:
    first = sources[0].schema.attrs
    return all(
        first.get(key) is source.schema.attrs.get(key)
        or same_value(first.get(key), source.schema.attrs.get(key))
        for source in sources
        for key in cf.PACKING + cf.MISSING
    )


def _join_labels(
    request: Request, name: str, sources: Sequence[Source], labels: Sequence[str], dim: str
) -> Source | None:
    """In a stack, scalars that differ come to run along the new dimension. Else they go."""
    first = sources[0]
    if first.schema.ndim:
        return _join_data(replace(request, dtype=None), sources, labels, dim)
    values = [read(source) for source in sources]
    differ = not all(same_value(values[0], value) for value in values)
    if request.stack is not None and (differ or leaf_of(name) == dim):
        return stacked(sources, labels, dim)
    return None if differ else first


def _check_shared(name: str, parts: Sequence[Part]) -> list[str]:
    first = parts[0]
    for part in parts:
        if part.digests.get(name) != first.digests[name]:
            problem = f"the coordinate {name!r} of {part.label} differs from that of {first.label}"
            if "spacing" not in first.catalog.variables[first.data[0]].schema.attrs:
                raise ValueError(f"{problem}, so they cannot be joined along {first.dim!r}")
            # Tools that write ParFlow files often leave origin and spacing unset.
            return [f"{problem}, which is used"]
    return []


def _gaps(steps: Any, labels: Sequence[str]) -> list[str]:
    """Evenly thinned series are no accident, and neither are those put in another order."""
    jumps = np.diff(steps)
    if not len(jumps) or jumps.min() < 1:
        return []
    gaps = np.flatnonzero(jumps > (jumps.min() if len(jumps) > 1 else 1))
    return [
        f"the series has a gap: step {steps[at + 1]} ({labels[at + 1]}) follows step {steps[at]}"
        + (f", and there are {len(gaps) - 1} more gaps" if len(gaps) > 1 else "")
        for at in gaps[:1]
    ]
