"""Inspecting many files, or many variables of one store, as the inputs of a join."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence

from slabio.cf.references import companions_of, data_variables, named_in
from slabio.cf.times import units_of_bounds
from slabio.engine.overlap import overlapped_map
from slabio.engine.source import MemorySource, Source, read
from slabio.engine.storage.ranges import NETWORK
from slabio.engine.storage.urls import is_url
from slabio.file_formats.base import UNNAMED, Catalog, Survey, finish_alone
from slabio.geometry.selection import find_axis
from slabio.join.catalogs import join
from slabio.join.inputs import JoinInput, index_coordinate, without
from slabio.loading.choice import Choice, nothing_left
from slabio.loading.request import Request, find_variable, no_such_variable
from slabio.schema import group_of, leaf_of
from slabio.structs import dataclass, replace
from slabio.views.labelled import relabelled
from slabio.views.ragged import counts_along, counts_of


def needs_a_join(what: str) -> ValueError:
    return ValueError(
        f"{what}; pass concat= to join them along an existing dimension, or stack= to add a new one"
    )


@dataclass(eq=False)
class Files(Survey):
    """The survey of a join: the ranks divide the files among them, and inspect each once."""

    request: Request
    paths: Sequence[str]
    warnings: Sequence[str] = ()
    """The warnings about the join as a whole, and not about one file."""

    @property
    def parts(self) -> Sequence[str]:
        return self.paths

    def scan(self, part: str) -> list[JoinInput]:
        """A file that lacks the requested variable gives an input with an empty catalog."""
        catalog = self._inspect(part, in_series=True)
        if catalog.is_abridged and part == self.paths[0]:
            catalog = self._inspect(part)
        return _inputs_of(self.request, catalog, part)

    def _inspect(self, path: str, *, in_series: bool = False) -> Catalog:
        """A variable without the joined dimension may be ragged, and then needs its counts."""
        request = self.request
        catalog = finish_alone(request.inspect(path, in_series=in_series))
        source = catalog.variables.get(request.name or "")
        if source and isinstance(request.concat, str) and request.concat not in source.schema.dims:
            return finish_alone(self._whole.inspect(path, in_series=in_series))
        return catalog

    def scan_all(self, parts: Sequence[str]) -> list[list[JoinInput]]:
        """Remote files are inspected side by side."""
        if not self.request.joins:
            # A forgotten concat= shows in the first files, of perhaps thousands.
            self._check_merge([one for part in parts[:2] for one in self.scan(part)])
        if not any(map(is_url, parts)):
            return super().scan_all(parts)
        return overlapped_map(self.scan, parts, NETWORK.requests or 1)

    def finish(self, results: Sequence[list[JoinInput]]) -> Catalog | Survey:
        request, inputs = self.request, self.inputs(results)
        if not request.joins:
            self._check_merge(inputs)
        for axis in request.axes:
            if isinstance(axis, str) and not any(axis in one.dims for one in inputs):
                first = inputs[0]
                _dimension(axis, [first.catalog.variables[n] for n in first.data], first.label)
        # A file that was passed over may warn that its link to the variable is broken.
        warnings = [text for found in results for one in found for text in one.catalog.warnings]
        return join(request, inputs, self._in_full, [*dict.fromkeys(warnings), *self.warnings])

    def inputs(self, results: Sequence[list[JoinInput]]) -> list[JoinInput]:
        """Return the inputs to join: those that hold what was asked for, under the same names."""
        inputs = [one for found in results for one in found if one.catalog.variables]
        every = [one for found in results for one in found]
        if (choice := self.request.choice).names or choice.drop:
            present = (n for one in every for n in (*one.catalog.variables, *one.omitted))
            choice.check_names(dict.fromkeys(present), self.request.label)
            if not inputs and self.request.name is None:
                raise nothing_left(self.request.label)
            # The files of other variables also hold the coordinates that were asked for.
            held = {n for one in inputs if not one.has_only_labels for n in one.catalog.variables}
            inputs = [one for one in inputs if not (one.has_only_labels and held >= {*one.data})]
        if lacking := [one for one in every if not one.catalog.variables and one.data]:
            self._check_lacking(inputs, lacking)
        if (nesting := self.request.nesting) is not None:
            if len(nesting) != len(inputs):
                name = self.request.name
                raise ValueError(f"{name!r} must match one variable in each file of a nested list")
            inputs = [replace(one, position=at) for one, at in zip(inputs, nesting, strict=True)]
        inputs = [_named_like(one, inputs[0]) for one in inputs]
        # What cannot be read in one file cannot be joined from the others.
        unreadable = {n: why for one in inputs for n, why in one.catalog.unreadable.items()}
        return without(inputs, unreadable, unreadable=unreadable) if unreadable else inputs

    def _check_lacking(self, holders: Sequence[JoinInput], lacking: Sequence[JoinInput]) -> None:
        """Files without the requested variable are passed over, unless a gap would go unnoticed.

        It would if they are otherwise like its holders, and no coordinate labels the steps.
        """
        wanted = self.request.name
        if holders:
            first = holders[0]
            if all(index_coordinate(first.catalog.variables, dim) for dim in first.dims):
                return
            kin = data_variables(finish_alone(self._whole.inspect(first.path)))
            wanted = wanted or first.data[0]
            lacking = [one for one in lacking if not set(one.data).isdisjoint(kin)]
        if lacking:
            catalog = finish_alone(self._whole.inspect(path := lacking[0].path))
            raise no_such_variable(catalog, str(wanted), path)

    @property
    def _whole(self) -> Request:
        return replace(self.request, name=None, choice=Choice())

    def _check_merge(self, inputs: Sequence[JoinInput]) -> None:
        """Raise unless the inputs have different variables, so that they merge without a join."""
        data = [frozenset(one.data) for one in inputs if one.catalog.variables]
        if len(set(data)) < len(data) or any(one.catalog.nameless for one in inputs):
            raise needs_a_join(f"{self.request.label} stands for {len(self.paths)} files")

    def _in_full(self, abridged: JoinInput) -> JoinInput:
        catalog = self._inspect(abridged.path)
        inputs = _inputs_of(self.request, catalog, abridged.path)
        full = _named_like(next(one for one in inputs if one.label == abridged.label), abridged)
        catalog = replace(full.catalog, unreadable=abridged.catalog.unreadable)
        return replace(abridged, catalog=catalog).only(abridged.catalog.variables)


def _named_like(one: JoinInput, model: JoinInput) -> JoinInput:
    """Give an input's only data variable the name of the model's, if either format stores none."""
    is_nameless = one.catalog.nameless or model.catalog.nameless
    if one.data == model.data or not (is_nameless and len(one.data) == len(model.data) == 1):
        return one
    variables = {model.data[0] if n in one.data else n: s for n, s in one.catalog.variables.items()}
    return replace(one, catalog=replace(one.catalog, variables=variables), data=model.data)


def _inputs_of(request: Request, catalog: Catalog, path: str) -> list[JoinInput]:
    """Return a file's inputs to the join: one, or one for each variable that a wildcard matches."""
    if (chosen := request.choice.variables_of(catalog)) is catalog:
        return _named_inputs(request, catalog, path)
    omitted = [n for n in (*catalog.variables, *catalog.unreadable) if n not in chosen.variables]
    if chosen.variables:
        only_labels = chosen.variables.keys().isdisjoint(data_variables(catalog))
        inputs = _named_inputs(request, chosen, path)
        return [replace(one, omitted=omitted, has_only_labels=only_labels) for one in inputs]
    for name in chosen.unreadable:
        raise no_such_variable(chosen, name, path)
    data = data_variables(catalog) if request.choice.names else ()
    return [JoinInput(path, path, chosen, data, (), omitted=omitted)]


def _named_inputs(request: Request, catalog: Catalog, path: str) -> list[JoinInput]:
    name, matches = request.name, request.wildcard_matches(catalog)
    if matches is None:
        is_there = name is None or name in catalog.variables or name in catalog.unreadable
        if is_there or catalog.nameless:
            return [_input(request, _narrowed(request, catalog, path), path, path)]
        empty = Catalog({}, warnings=catalog.warnings)
        return [JoinInput(path, path, empty, data_variables(catalog), ())]
    if not matches:
        raise no_such_variable(catalog, str(name), path)
    return [
        _input(request, _alone(catalog, catalog.variables[m], str(name)), path, f"{path}: {m}")
        for m in matches
    ]


def _narrowed(request: Request, catalog: Catalog, path: str) -> Catalog:
    """Reduce a catalog to the requested variable and what comes with it."""
    if request.name is None or catalog.nameless:
        return _joinable(request, catalog)
    source = find_variable(catalog, request.name, path)[1]
    alone = _alone(catalog, source, request.name)
    companions = companions_of(request.name, catalog.variables) if request.companions else {}
    for count in counts_of(request.name, catalog.variables):
        companions |= {count: count, **companions_of(count, catalog.variables)}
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
        if catalog.steps is None:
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
    groups = {"": catalog.groups.get("", {})}
    return replace(
        catalog, variables=variables, plain=None, groups=groups, more=None, unreadable={}
    )


def _with_coords(source: Source, coords: tuple[str, ...]) -> Source:
    """The files of a series share their schemas, and so their decoding, if these stay unchanged."""
    return source if source.schema.coords == coords else relabelled(source, coords=coords)


def _input(request: Request, catalog: Catalog, path: str, label: str) -> JoinInput:
    """Make a `JoinInput`: decode the variables, and read the coordinates that the join needs."""
    if not catalog.variables:
        raise ValueError(f"{label} holds no variables")
    data = [str(request.name)] if request.name in catalog.variables else data_variables(catalog)
    sources = [catalog.plain] if catalog.plain else [catalog.variables[name] for name in data]
    asked = set(data)
    counts = (
        counts_along(catalog.variables, [request.concat]) if isinstance(request.concat, str) else {}
    )
    sources += [catalog.variables[count] for count in counts]
    if request.companions:
        listed = named_in(sources[0].schema.attrs, "coordinates")
        data = list(
            dict.fromkeys([*data, *(n for n in data_variables(catalog) if n not in listed)])
        )
    # A file without a named dimension, such as one of constant fields, is merged and not joined.
    may_lack = not (catalog.nameless or catalog.plain or request.nesting)
    axes = [
        axis
        for axis in request.axes
        if not (may_lack and isinstance(axis, str)) or any(axis in s.schema.dims for s in sources)
    ]
    dims = (request.stack,) if request.stack else tuple(_dimension(a, sources, label) for a in axes)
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
    return JoinInput(label, path, catalog, data, dims, samples=tuple(counts.values()))


def _dimension(axis: int | str, sources: Sequence[Source], label: str) -> str:
    """Return the name of the dimension that one item of ``concat=`` names or numbers."""
    having = [source for source in sources if axis in source.schema.dims]
    dims = (having or sources)[0].schema.dims if sources else ()
    try:
        return dims[find_axis(axis, dims, "concat")]
    except ValueError as error:
        raise ValueError(f"{label}: {error}") from None
