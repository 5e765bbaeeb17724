"""Joining the catalogs of many parts into one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from slabio.engine.source import Source, read
from slabio.formats.base import Catalog
from slabio.loading import series
from slabio.loading.request import Decoding, Request
from slabio.schema import leaf_of
from slabio.views import cf
from slabio.views.cast import applicable, cast
from slabio.views.joined import concatenated, other_units, same_value, stacked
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


def join(request: Request, parts: Sequence[Part]) -> Catalog:
    first, labels = parts[0], [part.label for part in parts]
    warnings = [warning for part in parts for warning in part.catalog.warnings]
    warnings += _left_out(parts)
    variables: dict[str, Source] = {}
    for name in sorted(first.catalog.variables, key=lambda name: name not in first.data):
        sources = [_counterpart(part, name, first) for part in parts]
        if name in first.digests:
            warnings += _check_shared(name, parts)
            variables[name] = sources[0]
        elif name in first.data:
            dtype = applicable(request.dtype, sources[0].schema.dtype, len(first.data))
            variables[name] = _join_data(replace(request, dtype=dtype), sources, labels, first.dim)
        elif joined := _join_labels(request, name, sources, labels, first.dim):
            variables[name] = joined
        else:
            warnings.append(f"{name!r} is left out: it differs among {labels[0]} and the others")
    for name, source in variables.items():
        coords = tuple(coord for coord in source.schema.coords if coord in variables)
        variables[name] = relabelled(source, coords=coords)
    plains = [part.catalog.plain for part in parts if part.catalog.plain]
    plain = _join_data(request, plains, labels, first.dim) if len(plains) == len(parts) else None
    facts = [part.catalog.details for part in parts]
    warnings += series.gaps_between_ranges(facts, labels)
    steps = series.step_numbers(facts, first.dim) if request.stack is not None else None
    if steps is not None and first.dim not in variables:
        warnings += series.gaps(steps.values, labels)
        variables[first.dim] = steps
        for source in [*(variables[name] for name in first.data), *([plain] if plain else [])]:
            source.schema = replace(source.schema, coords=(first.dim, *source.schema.coords))
    details = {"files": len(parts)}
    return replace(
        first.catalog, variables=variables, plain=plain, details=details, warnings=tuple(warnings)
    )


def _left_out(parts: Sequence[Part]) -> list[str]:
    first = parts[0]
    for part in parts:
        if len(part.data) > len(first.data):
            extra = ", ".join(name for name in part.data if name not in first.data)
            return [f"{extra} of {part.label} is left out, because {first.label} lacks it"]
    return []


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
    # Decoded integers keep their markers, which beside floats must become NaN too.
    mixed = (
        request.decoding is Decoding.ALL and len({s.schema.dtype.kind == "f" for s in sources}) > 1
    )
    partly = request.decoding in (Decoding.WHERE_NEEDED, Decoding.PACKED)
    if (mixed or partly) and not _packed_alike(sources):
        sources = [
            cf.decoded(s, label, np.float64) for s, label in zip(sources, labels, strict=True)
        ]
    if request.stack is not None:
        return stacked(sources, labels, dim, request.dtype)
    if dim not in sources[0].schema.dims:
        return cast(sources[0], request.dtype, labels[0])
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
    differ = not all(same_value(values[0], value) for value in values) or any(
        other_units(first.schema.attrs, source.schema.attrs) for source in sources
    )
    if request.stack is not None and (differ or leaf_of(name) == dim):
        return stacked(sources, labels, dim)
    return None if differ else first


def _check_shared(name: str, parts: Sequence[Part]) -> list[str]:
    first = parts[0]
    for part in parts:
        if part.catalog.variables[name] is first.catalog.variables[name]:
            continue
        attrs = (one.catalog.variables[name].schema.attrs for one in (first, part))
        if part.digests.get(name) != first.digests[name] or other_units(*attrs):
            problem = f"the coordinate {name!r} of {part.label} differs from that of {first.label}"
            if "spacing" not in first.catalog.variables[first.data[0]].schema.attrs:
                raise ValueError(f"{problem}, so they cannot be joined along {first.dim!r}")
            # Tools that write ParFlow files often leave origin and spacing unset.
            return [f"{problem}, which is used"]
    return []
