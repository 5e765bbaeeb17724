"""Joining the catalogs of many inputs into one, from which no variable is dropped.

Inputs that hold the same variables form a *family*, which is joined variable by variable. The
families are then merged. Whatever occurs more than once without being joined must be the same each
time, and comparing it is the join's last survey.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from slabio.cf.casts import applicable
from slabio.cf.dates import format_values
from slabio.cf.references import bounds_of
from slabio.engine.source import MemorySource, Source, read
from slabio.file_formats.base import Catalog, Survey
from slabio.join import series
from slabio.join.inputs import JoinInput, coordinate_values, index_coordinate
from slabio.join.tiles import place
from slabio.join.variables import all_flags, concatenated, packed_alike, same_as, stacked
from slabio.schema import group_of, leaf_of
from slabio.structs import dataclass, replace
from slabio.views.closeness import are_close, other_units, ranks_of, tolerance
from slabio.views.decoded import cast, decoded
from slabio.views.labelled import relabelled

if TYPE_CHECKING:
    from slabio.loading.request import Request

_PLAIN = ""
"""The name under which a catalog's `plain` is kept among its variables during the join."""


class _Counterparts(NamedTuple):
    """A variable, the input that it is taken from, and another input that should have the same."""

    name: str
    used: JoinInput
    other: JoinInput


def join(
    request: Request,
    inputs: Sequence[JoinInput],
    in_full: Callable[[JoinInput], JoinInput],
    warnings: list[str],
) -> Catalog | Survey:
    """Return the joined catalog, or a survey that compares the inputs and then gives it.

    A variable's attributes come from the first input that holds it in the result. If that input's
    catalog is abridged, `in_full` is called to inspect it again. The join adds to `warnings`.
    """
    pairs: list[_Counterparts] = []
    pieces, seen = [], set[str]()
    for family, is_joined in _families(inputs, request.stack):
        one = family[0]
        if is_joined:
            one = _Joiner(request, family, in_full, pairs, warnings).result()
        elif one.catalog.is_abridged and not seen.issuperset(one.catalog.variables):
            one = in_full(one)
        seen.update(one.catalog.variables)
        pieces.append(one)
    catalog = replace(
        _merged(request, pieces, pairs, inputs),
        details={"files": len(inputs)},
        step=None,
        steps=None,
        warnings=tuple(warnings),
    )
    return _Comparison(catalog, pairs) if pairs and request.join != "override" else catalog


def _families(
    inputs: Sequence[JoinInput], stack: str | None
) -> Iterator[tuple[Sequence[JoinInput], bool]]:
    """Give each family, reduced to what all its inputs hold, and then what is left of each input.

    The holders of a variable that is joined are a family, unless smaller families make them up. So
    the times that files of ``u`` and files of ``v`` both hold are joined once for each.
    """
    if inputs[0].dims and len({(*one.catalog.variables, one.dims) for one in inputs}) == 1:
        yield inputs, True
        return
    holders: dict[str, set[int]] = {}
    for number, one in enumerate(inputs):
        for name in one.catalog.variables:
            if one.is_joined(name, stack):
                holders.setdefault(name, set()).add(number)
    groups = dict.fromkeys(map(frozenset, holders.values()))
    left = [set(one.catalog.variables) for one in inputs]
    for group in groups:
        if group != set().union(*(other for other in groups if other < group)):
            members = [inputs[number] for number in sorted(group)]
            names = set.intersection(*(set(one.catalog.variables) for one in members))
            for number in group:
                left[number] -= names
            yield [one.only(names) for one in members], True
    yield from (
        ([one.only(names)], False) for one, names in zip(inputs, left, strict=True) if names
    )


class _Joiner:
    """Joins the variables of a family, and adds to the warnings and the pairs to compare."""

    def __init__(
        self,
        request: Request,
        inputs: Sequence[JoinInput],
        in_full: Callable[[JoinInput], JoinInput],
        pairs: list[_Counterparts],
        warnings: list[str],
    ) -> None:
        self._request, self._pairs, self._warnings = request, pairs, warnings
        self._tiles = place(inputs, request.duplicates) if request.joins_tiles else None
        inputs, self._direction = (
            (self._tiles.tiles, 0) if self._tiles else series.in_order(request, inputs)
        )
        self._first = in_full(inputs[0]) if inputs[0].catalog.is_abridged else inputs[0]
        self._inputs = [self._first, *inputs[1:]]
        self._labels = [one.label for one in inputs]
        self._stacked_bounds: set[str] = set()

    def result(self) -> JoinInput:
        """Return the family as one input."""
        first = self._first
        self._warnings += self._tiles.check_times() if self._tiles else ()
        names = sorted(first.catalog.variables, key=lambda name: name not in first.data)
        # Whether bounds are stacked depends on their scalar coordinate, so scalars go first.
        in_turn = sorted(names, key=lambda name: first.catalog.variables[name].schema.ndim > 0)
        found = {name: self._variable(name) for name in in_turn}
        variables = {name: found[name] for name in names}
        plains = [one.catalog.plain for one in self._inputs if one.catalog.plain]
        if len(plains) == len(self._inputs):
            variables[_PLAIN] = self._joined(plains, self._request.dtype)
        if not self._tiles:
            variables = self._as_series(variables)
        catalog = replace(first.catalog, plain=variables.pop(_PLAIN, None), variables=variables)
        label = first.label + ", ..." * (len(self._inputs) > 1)
        return replace(first, label=label, catalog=catalog)

    def _variable(self, name: str) -> Source:
        first, tiles, stack = self._first, self._tiles, self._request.stack
        sources = [one.catalog.variables[name] for one in self._inputs]
        schema, is_data = sources[0].schema, name in first.data
        if stack and not is_data and not schema.ndim:
            return self._stacked_if_it_varies(name, sources, stack)
        if not (first.is_joined(name, stack) or name in self._stacked_bounds):
            self._pairs += [_Counterparts(name, first, other) for other in self._inputs[1:]]
            return sources[0]
        if tiles and name not in tiles.coordinates and not tiles.drops_duplicates(schema.dims):
            # For example, a depth field without a time axis is repeated in the tile of each time.
            for used, *others in tiles.peers(schema.dims):
                self._pairs += [
                    _Counterparts(name, self._inputs[used], self._inputs[n]) for n in others
                ]
        joined = self._joined(sources, _dtype(self._request, first, name))
        labels = [f"{label}: {name}" for label in self._labels]
        if self._request.join != "override" and (
            flags := all_flags(sources, labels, joined.schema.dtype)
        ):
            joined = relabelled(joined, attrs={**joined.schema.attrs, **flags})
        is_index = not is_data and schema.ndim == 1
        return MemorySource(joined.schema, read(joined)) if is_index else joined

    def _joined(self, sources: Sequence[Source], dtype: Any) -> Source:
        """Stack, tile or concatenate the sources, decoding them first if their packing differs."""
        request, labels, dims = self._request, self._labels, sources[0].schema.dims
        if request.may_decode and not packed_alike(sources):
            sources = [decoded(*pair, np.float64) for pair in zip(sources, labels, strict=True)]
        if request.stack is not None:
            return stacked(sources, labels, request.stack, dtype)
        if self._tiles:
            return self._tiles.join(sources, dtype)
        dim = next(dim for dim in (*self._first.dims, *self._first.samples) if dim in dims)
        return concatenated(sources, labels, dims.index(dim), dtype)

    def _stacked_if_it_varies(self, name: str, sources: Sequence[Source], dim: str) -> Source:
        """Return a scalar coordinate as it is, or along `dim` if it differs or has that name."""
        first, value = sources[0].schema, read(sources[0])
        if leaf_of(name) != dim and all(
            not other_units(first.attrs, source.schema.attrs) and are_close(value, read(source))
            for source in sources
        ):
            return sources[0]
        self._stacked_bounds.update(bounds_of(name, first))
        return stacked(sources, self._labels, dim)

    def _as_series(self, variables: dict[str, Source]) -> dict[str, Source]:
        """Finish a join along one dimension: number the steps, drop duplicates, check the order."""
        request, (dim,) = self._request, self._first.dims
        is_unlabelled = request.stack is not None and dim not in variables
        if steps := series.step_numbers(self._inputs, dim) if is_unlabelled else None:
            for name in {*self._first.data, _PLAIN}.intersection(variables):
                coords = (dim, *variables[name].schema.coords)
                variables[name] = relabelled(variables[name], coords=coords)
            variables[dim] = steps
        self._warnings += series.gap_warnings(self._inputs, steps.values if steps else None)
        variables = series.arranged(request, variables, dim, self._direction)
        # Steps that are numbered by the files' names are in the order that the caller chose.
        if steps is None:
            self._warnings += series.order_warnings(variables, dim, request.label)
        return variables


def _dtype(request: Request, one: JoinInput, name: str) -> Any:
    """Return the requested type if it applies to the variable `name`, and else None."""
    asked = [request.name] if request.name in one.data else one.data
    stored = one.catalog.variables[name].schema.dtype
    return applicable(request.dtype, stored, len(asked)) if name in asked else None


def _merged(
    request: Request,
    pieces: Sequence[JoinInput],
    pairs: list[_Counterparts],
    inputs: Sequence[JoinInput],
) -> Catalog:
    """Return the catalog of all variables of `pieces`, and add to `pairs` those that they share."""
    variables: dict[str, Source] = {}
    owners: dict[str, JoinInput] = {}
    lengths: dict[tuple[str, str], tuple[JoinInput, int]] = {}
    for one in pieces:
        own = {
            (group_of(name), dim): length
            for name, source in one.catalog.variables.items()
            for dim, length in zip(source.schema.dims, source.schema.shape, strict=True)
            if not dim.startswith("dim_")
        }
        for (group, dim), length in own.items():
            other, known = lengths.setdefault((group, dim), (one, length))
            if other is not one and (length != known or dim in one.dims):
                _check_same_steps(other, one, dim, known, length)
        for name, source in one.catalog.variables.items():
            if (owner := owners.setdefault(name, one)) is one:
                variables[name] = cast(source, _dtype(request, one, name), f"{one.label}: {name}")
            else:
                pairs.append(_Counterparts(name, owner, one))
    # A variable keeps the coordinates that it has in any input.
    listed = {name: dict.fromkeys(source.schema.coords) for name, source in variables.items()}
    for one in inputs if len(pieces) > 1 else ():
        for name, source in one.catalog.variables.items():
            listed[name] |= dict.fromkeys(source.schema.coords)
    for name, source in variables.items():
        dims = set(source.schema.dims)
        coords = [c for c in listed[name] if c in variables and dims >= {*variables[c].schema.dims}]
        variables[name] = relabelled(source, coords=tuple(coords))
    first = pieces[0].catalog
    if any(name not in first.variables for one in pieces for name in one.data):
        first = replace(first, plain=None, nameless=False)
    groups = {name: a for one in pieces[::-1] for name, a in one.catalog.groups.items()}
    return replace(first, variables=variables, groups={**first.groups, **groups})


def _check_same_steps(a: JoinInput, b: JoinInput, dim: str, *lengths: int) -> None:
    """Raise unless two pieces of a merge agree along `dim`, where they have these `lengths`."""

    def named(one: JoinInput, other: JoinInput) -> str:
        names = [n for n, source in one.catalog.variables.items() if dim in source.schema.dims]
        name = min(names, key=lambda n: (n in other.catalog.variables, n not in one.data))
        return f"{name!r} ({one.label})"

    names, problem = [named(a, b), named(b, a)], ""
    if lengths[0] != lengths[1]:
        problem = f"the first has {lengths[0]} steps, and the second {lengths[1]}"
    if (coord := index_coordinate(a.catalog.variables, dim)) in b.catalog.variables:
        values = coordinate_values([a, b], str(coord))
        ranks = np.split(ranks_of(np.concatenate(values), tolerance(values)), [len(values[0])])
        if not problem and not are_close(*values):
            problem = "their steps are in different orders"
        for has, lacks in ((1, 0), (0, 1)):
            if len(stretch := values[has][~np.isin(ranks[has], ranks[lacks])]):
                attrs = a.catalog.variables[str(coord)].schema.attrs
                first, last = format_values(stretch[[0, -1]], attrs)
                problem = (
                    f"{names[lacks]} lacks {len(stretch)} of the other's steps, from {first} "
                    f"to {last}"
                )
    if problem:
        remedy = "open them apart, by name" if a.dims else "pass concat= to join along it"
        raise ValueError(f"{names[0]} and {names[1]} differ along {dim!r}: {problem}; {remedy}")


@dataclass(eq=False)
class _Comparison(Survey):
    """The last survey of a join: the ranks divide the pairs among them, and compare the values."""

    joined: Catalog
    pairs: Sequence[_Counterparts]

    @property
    def parts(self) -> Sequence[_Counterparts]:
        return self.pairs

    def scan(self, part: _Counterparts) -> bool:
        return self.scan_all([part])[0]

    def scan_all(self, parts: Sequence[_Counterparts]) -> list[bool]:
        """Tell for each pair whether its values are equal."""
        results: list[bool] = []
        for (name, used), pairs in itertools.groupby(parts, lambda pair: pair[:2]):
            others = [pair.other.catalog.variables[name] for pair in pairs]
            results += same_as(used.catalog.variables[name], others, f"{used.label}: {name}")
        return results

    def finish(self, results: Sequence[bool]) -> Catalog:
        warnings: dict[str, str] = {}
        for name, used, other in itertools.compress(self.pairs, [not same for same in results]):
            kind = "variable" if name in used.data else "coordinate"
            problem = f"the {kind} {name!r} of {other.label} differs from that of {used.label}"
            if _is_unset(used, name) or _is_unset(other, name):
                warnings.setdefault(name, f"{problem}, which is used")
                continue
            remedy = "if they are tiles, name all their dimensions in concat="
            schema = used.catalog.variables[name].schema
            if growing := [dim for dim in schema.dims if dim in schema.unlimited]:
                remedy = f"to join it too, pass concat={(*used.dims, *growing)}"
            raise ValueError(
                f"{problem}, and is not joined; {remedy if used.dims else 'pass concat= or stack='}"
                ', or pass join="override" to use the first'
            )
        return replace(self.joined, warnings=(*self.joined.warnings, *warnings.values()))


def _is_unset(one: JoinInput, name: str) -> bool:
    """Tell whether a coordinate only counts cells, because its writer gave no origin or spacing."""
    if name in one.data or not one.catalog.has_nominal_coords:
        return False
    centres = read(one.catalog.variables[name])
    return not centres.any() or np.array_equal(centres, np.arange(centres.size) + 0.5)
