"""``sel=`` and ``points=``: cutting every variable of a catalog by the values of coordinates.

Values are looked up once. The result is a catalog of views, so nothing that reads it knows of them.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import field
from typing import Any

import numpy as np

from slabio.cf.missing import LIMITS
from slabio.cf.packing import PACKING
from slabio.cf.references import bounds_of, data_variables, places_of
from slabio.engine.source import MemorySource, Source, read
from slabio.file_formats.base import Catalog
from slabio.geometry.index import Array
from slabio.geometry.sphere import nearest_cells
from slabio.join.inputs import index_coordinate
from slabio.loading.lookup import Found, Lookup, as_list, geographic_kind, is_single
from slabio.schema import Schema, default_dims, group_of, leaf_of
from slabio.structs import dataclass, replace
from slabio.views.decoded import decoded
from slabio.views.labelled import Labelled, relabelled
from slabio.views.points import at_points
from slabio.views.ragged import counts_along, with_samples

POINT = "point"
_PLAIN = "/"
"""The name under which a catalog's `plain` is cut along with its variables."""
_SHORT_NAMES = {"lat": "latitude", "lon": "longitude"}
_COLUMN_NAMES = {**_SHORT_NAMES, "latitude": "latitude"}
_COLUMN_NAMES |= dict.fromkeys(["longitude", "long", "lng"], "longitude")
_NAMED_POINTS = 5


@dataclass
class _Cut:
    """The cells that are taken along some dimensions."""

    by_dim: dict[str, Any] = field(default_factory=dict)
    lengths: dict[str, int] = field(default_factory=dict)
    """The length of each of these dimensions before the cut."""
    turns: dict[str, Array] = field(default_factory=dict)
    """For longitudes that wrap, by full name: `Found.turns`."""


class _Coordinates:
    """The variables of a catalog, and which of them the keys of a choice mean for each."""

    def __init__(self, catalog: Catalog, name: str | None, aliases: Mapping[str, str]) -> None:
        self._catalog, self._aliases = catalog, aliases
        self.variables = {**catalog.variables, **({_PLAIN: catalog.plain} if catalog.plain else {})}
        data = data_variables(catalog)
        self.labels = catalog.variables.keys() - data
        self.data = (
            [str(name)] if name in catalog.variables else data + [_PLAIN] * bool(catalog.plain)
        )
        self._kinds = {
            n: k for n, s in catalog.variables.items() if (k := geographic_kind(n, s.schema))
        }
        self.lookup = functools.cache(lambda name: Lookup(name, self.variables[name]))

    def meant_by(self, key: str, owner: str) -> str | None:
        """Return the coordinate that `key` names as seen from the variable `owner`, if any."""
        variables, coords = self.variables, self.variables[owner].schema.coords
        named = [*(c for c in coords if leaf_of(c) == key), *places_of(key, owner)]
        if found := next((name for name in named if name in variables), None):
            return found
        near = {n: variables[n] for n in (*coords, owner)}
        if key in variables[owner].schema.dims and (found := index_coordinate(near, key)):
            return found
        if kind := self._aliases.get(key.lower()):
            # Bounds and staggered fields are cut like the data that they belong with.
            for among in (coords, self._main_coords, self._kinds):
                if len(kin := [name for name in among if self._kinds.get(name) == kind]) == 1:
                    return kin[0]
        return None

    @functools.cached_property
    def _main_coords(self) -> tuple[str, ...]:
        return self.variables[self.data[0]].schema.coords if self.data else ()

    def is_coordinate(self, name: str | None) -> bool:
        return name in self.labels or name in self._kinds

    def dims_cut(self, name: str, coords: tuple[str, ...], cut: _Cut) -> dict[str, Any]:
        """Return the part of a cut by `coords` that applies to the variable `name`.

        ``dim_0`` is no shared dimension, unless the variable lists the coordinates as its own.
        """
        schema = self.variables[name].schema
        is_linked = any(coord == name or coord in schema.coords for coord in coords)
        return {
            dim: cut.by_dim[dim]
            for dim, length in zip(schema.dims, schema.shape, strict=True)
            if cut.lengths.get(dim) == length and (is_linked or dim not in default_dims(32))
        }

    def unknown(self, keys: str) -> KeyError:
        names = [c for name in self.data for c in self.variables[name].schema.coords]
        has = ", ".join(dict.fromkeys(map(leaf_of, names))) or "none; select= goes by position"
        return KeyError(f"there is no coordinate {keys}; the coordinates are {has}")

    def as_catalog(self, variables: dict[str, Source]) -> Catalog:
        plain = variables.pop(_PLAIN, None)
        return replace(self._catalog, variables=variables, plain=plain, steps=None, more=None)


def with_sel(
    catalog: Catalog, name: str | None, sel: Mapping[str, Any], kept: str | None
) -> Catalog:
    """Cut all variables to the cells that `sel` chooses. No value drops the dimension `kept`."""
    known, variables, used = _Coordinates(catalog, name, _SHORT_NAMES), {}, set[str]()
    cuts: dict[tuple[tuple[str, str], ...], _Cut] = {}
    ragged = counts_along(
        catalog.variables, {d for s in known.variables.values() for d in s.schema.dims}
    )
    for owner, source in known.variables.items():
        meant = {key: coord for key in sel if (coord := known.meant_by(key, owner))}
        # A coordinate of other dimensions, such as depth for a surface field, is not looked up.
        steps = {
            known.variables[n].schema.dims[0] for n, d in ragged.items() if d in source.schema.dims
        }
        dims = {*source.schema.dims, *steps}
        if all(
            dims.isdisjoint(d) and d
            for d in (known.variables[c].schema.dims for c in meant.values())
        ):
            variables[owner] = source
            continue
        if (pairs := tuple(meant.items())) not in cuts:
            cuts[pairs] = _cut_by_values([(known.lookup(c), sel[key]) for key, c in pairs])
        by_dim = known.dims_cut(owner, tuple(meant.values()), cuts[pairs])
        if chosen := {dim: cells for dim, cells in cuts[pairs].by_dim.items() if dim in steps}:
            by_dim = with_samples(by_dim | chosen, known.variables, owner)
        if kept in by_dim:
            by_dim[kept] = np.ravel(by_dim[kept])
        if owner in known.data:
            own = {key: known.lookup(coord).dims for key, coord in pairs if coord != owner}
            used |= {
                key for key, along in own.items() if not along or {*by_dim, *chosen} & {*along}
            }
        part = Labelled(owner, source, {}).select(by_dim).source
        left = tuple(dim for dim in source.schema.dims if not is_single(by_dim.get(dim, [])))
        variables[owner] = relabelled(part, dims=left, unlimited=part.schema.unlimited & {*left})
    if name in known.labels or not known.labels:
        used |= {key for pairs in cuts for key, coord in pairs if known.data == [coord]}
    if unused := [key for key in sel if key not in used]:
        raise known.unknown(repr(unused[0]))
    for coord, turns in {c: t for cut in cuts.values() for c, t in cut.turns.items()}.items():
        for moved in {coord, *bounds_of(coord, variables[coord].schema)} & variables.keys():
            variables[moved] = _turned(variables[moved], moved, turns)
    return known.as_catalog(variables)


def _cut_by_values(wanted: list[tuple[Lookup, Any]]) -> _Cut:
    cut, by_dims = _Cut(), dict[tuple[str, ...], list[tuple[Lookup, Any]]]()
    for lookup, value in wanted:
        by_dims.setdefault(lookup.dims, []).append((lookup, value))
    for dims, pairs in by_dims.items():
        shape, lookups = pairs[0][0].shape, [lookup for lookup, _ in pairs]
        if not dims:
            for lookup, value in pairs:
                lookup.find(value)  # A scalar coordinate either matches or is an error.
            continue
        if not cut.by_dim.keys().isdisjoint(dims):
            raise ValueError(f"sel chooses twice along the dimensions of {lookups[0].name!r}")
        cut.lengths |= zip(dims, shape, strict=True)
        if _is_position(lookups) and all(is_single(value) for _, value in pairs):
            cells = _nearest(lookups, [[value] for _, value in pairs])
            _check_inside(cells < 0, {c.name: [value] for c, value in pairs}, lookups)
            cut.by_dim |= zip(dims, np.unravel_index(cells[0], shape), strict=True)
            continue
        if len(dims) > 1 and not all(isinstance(value, slice) for _, value in pairs):
            raise ValueError(
                f"{lookups[0].name!r} has the dimensions {dims}, so it takes a slice; or give one "
                "latitude and one longitude, or points="
            )
        found = [lookup.find(value) for lookup, value in pairs]
        cells = functools.reduce(lambda a, b: a[np.isin(a, b)], [one.cells for one in found])
        if not len(cells):
            names = " and ".join(repr(lookup.name) for lookup in lookups)
            raise lookups[0].error(f"no cell has both the chosen {names}")
        if len(dims) > 1:
            for axis, places in enumerate(np.unravel_index(cells, shape)):
                ring = next(filter(None, (lookup.ring(axis) for lookup in lookups)), None)
                cut.by_dim[dims[axis]] = _shortest_run(places, shape[axis], ring)
            continue
        is_kept = len(cells) > 1 or all(one.is_kept for one in found)
        cut.by_dim[dims[0]] = cells if is_kept else cells[0]
        for lookup, one in zip(lookups, found, strict=True):
            if one.turns is not None and one.turns.any():
                turns = _turns_of(one, cells)
                cut.turns[lookup.name] = turns if is_kept else turns[0]
    return cut


def _shortest_run(cells: Array, length: int, ring: range | None) -> Array:
    """Return the fewest consecutive cells that hold `cells`, going round the `Lookup.ring` if any.

    >>> _shortest_run(np.array([0, 1, 6]), 8, range(8))
    array([6, 7, 0, 1])
    """
    used = np.flatnonzero(np.bincount(cells))
    widest = np.diff(used, prepend=used[-1] - length).argmax()
    if ring is None or not widest:
        return np.arange(used[0], used[-1] + 1)
    first, last = used[widest], used[widest - 1]
    return np.append(np.arange(first, ring.stop), np.arange(ring.start, last + 1))


def _turns_of(found: Found, cells: Array) -> Array:
    assert found.turns is not None
    order = np.argsort(found.cells)
    return found.turns[order[np.searchsorted(found.cells, cells, sorter=order)]]


def _turned(source: Source, name: str, turns: Array) -> Source:
    """Return longitudes or their bounds with whole turns added along the first axis."""
    if any(key in source.schema.attrs for key in PACKING):
        source = decoded(source, name)
    values = np.asarray((read(source).T + 360 * turns).T, order="C")
    attrs = {key: value for key, value in source.schema.attrs.items() if key not in LIMITS}
    return MemorySource(replace(source.schema, dtype=values.dtype, attrs=attrs), values)


def _is_position(lookups: list[Lookup]) -> bool:
    return len(lookups) == 2 and {one.kind for one in lookups} == {"latitude", "longitude"}


def _nearest(lookups: list[Lookup], columns: list[list[Any]]) -> Array:
    """Return each point's flat index by coordinates of the same dimensions, or -1 if outside."""
    if _is_position(lookups):
        pairs = sorted(zip(lookups, columns, strict=True), key=lambda pair: str(pair[0].kind))
        lat, lon = (lookup.values.reshape(lookup.shape) for lookup, _ in pairs)
        return nearest_cells(lat, lon, *(lookup.numbers(column) for lookup, column in pairs))
    if len(lookups[0].dims) > 1 or len(lookups) > 1:
        raise ValueError(
            f"the nearest cell along {lookups[0].dims} is found by one latitude and one longitude, "
            f"not by {', '.join(repr(lookup.name) for lookup in lookups)}"
        )
    return lookups[0].nearest(columns[0])


def _point(points: Mapping[str, Any], number: Any) -> str:
    return f"point {number} ({', '.join(f'{k}={column[number]}' for k, column in points.items())})"


def _check_inside(outside: Array, points: Mapping[str, Any], lookups: list[Lookup]) -> None:
    if not len(numbers := np.flatnonzero(outside)):
        return
    named = [_point(points, n) for n in numbers[:_NAMED_POINTS]]
    named += [f"{len(numbers) - len(named)} more"] * (len(numbers) > len(named))
    problem = f"{', '.join(named)} {'lie' if len(numbers) > 1 else 'lies'} outside the grid"
    raise ValueError(functools.reduce(lambda text, one: str(one.error(text)), lookups, problem))


def with_points(catalog: Catalog, name: str | None, points: Mapping[str, Array]) -> Catalog:
    """Replace the dimensions that `points` choose along by one, with the nearest cell to each."""
    known = _Coordinates(catalog, name, _COLUMN_NAMES)
    coords = {
        key: coord
        for owner in known.data[::-1]
        for key in points
        if known.is_coordinate(coord := known.meant_by(key, owner)) and coord is not None
        if known.variables[coord].schema.ndim
    }
    further = {key: column for key, column in points.items() if key not in coords}
    if missing := [k for k in further if not coords or k.lower() in _COLUMN_NAMES]:
        raise known.unknown(" or ".join(map(repr, missing)))
    cuts: dict[tuple[str, ...], _Cut] = {}
    bounds = {b for n, source in catalog.variables.items() for b in bounds_of(n, source.schema)}
    variables, added = dict(known.variables), dict[str, Source]()
    for owner, source in known.variables.items():
        meant = tuple(known.meant_by(key, owner) or coord for key, coord in coords.items())
        if meant not in cuts:
            cuts[meant] = _cut_by_points(
                dict(zip(coords, map(known.lookup, meant), strict=True)), points
            )
        if not (cells := known.dims_cut(owner, meant, cuts[meant])):
            continue
        if POINT in set(source.schema.dims) - cells.keys():
            raise ValueError(f"{owner!r} has a dimension {POINT!r} already")
        # CF wants the corners of bounds, and the characters of text, along the last axis.
        has_tail = (owner in bounds or source.schema.dtype == "S1") and source.schema.dims[
            -1
        ] not in cells
        variables[owner] = part = at_points(source, cells, POINT, -2 if has_tail else -1)
        if owner not in known.labels:
            own = {f"{group_of(owner)}/{key}".lstrip("/"): c for key, c in further.items()}
            added |= {
                n: MemorySource(Schema(c.shape, c.dtype, (POINT,)), c) for n, c in own.items()
            }
            variables[owner] = relabelled(part, coords=(*part.schema.coords, *own))
    if all(variables[owner] is known.variables[owner] for owner in known.data):
        raise known.unknown(" or ".join(map(repr, coords)))
    if taken := sorted(added.keys() & variables.keys()):
        raise ValueError(f"points has a column {taken[0]!r}, which is the name of a variable")
    return known.as_catalog(variables | added)


def _cut_by_points(lookups: Mapping[str, Lookup], points: Mapping[str, Array]) -> _Cut:
    cut, by_dims = _Cut(), dict[tuple[str, ...], list[str]]()
    for key, lookup in lookups.items():
        by_dims.setdefault(lookup.dims, []).append(key)
    for key in lookups:
        for n in np.flatnonzero((points[key] != points[key]) | (points[key].astype(str) == "")):
            raise ValueError(f"{_point(points, n)} has no {key}")
    found = {
        dims: _nearest([lookups[key] for key in keys], [as_list(points[key]) for key in keys])
        for dims, keys in by_dims.items()
    }
    _check_inside(np.min(list(found.values()), axis=0) < 0, points, list(lookups.values()))
    for dims, cells in found.items():
        if not cut.by_dim.keys().isdisjoint(dims):
            raise ValueError(f"points chooses twice along the dimensions {dims}")
        shape = lookups[by_dims[dims][0]].shape
        cut.by_dim |= zip(dims, np.unravel_index(cells, shape), strict=True)
        cut.lengths |= zip(dims, shape, strict=True)
    return cut
