"""The variables of a catalog as the contents of a save."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from slabio.engine.source import Source
from slabio.errors import naming
from slabio.file_formats.base import UNNAMED, Ability, Catalog, Format
from slabio.file_formats.conventions import bounds_of, data_variables
from slabio.geometry.index import as_key
from slabio.geometry.selection import parse_selection
from slabio.loading.catalogs import warn
from slabio.loading.paths import is_pattern
from slabio.loading.request import Request, find_variable
from slabio.saving.items import Contents, Item, check_name, with_coordinates
from slabio.schema import Attrs, group_of, leaf_of
from slabio.views.labelled import Labelled


def contents_of(
    catalog: Catalog,
    request: Request,
    select: Any,
    rename: str | None,
    attrs: Attrs | None,
    target: Format,
) -> Contents:
    has_labels = Ability.LABELS in target.abilities
    single = (
        request.name is not None
        or rename is not None
        or not has_labels
        or (len(data_variables(catalog)) == 1 and not isinstance(select, Mapping | None))
    )
    try:
        if single or catalog.nameless:
            contents = _one(catalog, request, select, rename, has_labels)
        else:
            contents = Contents(_all(catalog, select), catalog.groups, is_dataset=True)
    except (IndexError, KeyError, ValueError) as error:
        raise naming(request.label, error) from None
    contents = _without_hidden_attrs(contents, target, request.label)
    groups = dict(contents.groups) if has_labels else {}
    return replace(contents, groups={**groups, "": {**groups.get("", {}), **(attrs or {})}})


def _without_hidden_attrs(contents: Contents, target: Format, label: str) -> Contents:
    """Leave out, with a warning, the attributes whose names the target keeps for itself."""
    lost: set[str] = set()

    def visible(attrs: Attrs) -> Attrs:
        lost.update(target.hidden_attrs.intersection(attrs))
        return {key: value for key, value in attrs.items() if key not in target.hidden_attrs}

    groups = {name: visible(attrs) for name, attrs in contents.groups.items()}
    items = {
        name: replace(item, schema=replace(item.schema, attrs=visible(item.schema.attrs)))
        for name, item in contents.items.items()
    }
    warn(
        f"{label}: the attribute {key!r} is left out, because {target.name} reserves that name"
        for key in sorted(lost)
    )
    return replace(contents, items=items, groups=groups)


def _one(
    catalog: Catalog, request: Request, select: Any, rename: str | None, has_labels: bool
) -> Contents:
    found, source = find_variable(catalog, request.name, request.label)
    if found is not None and request.joins and is_pattern(found):
        found = UNNAMED if is_pattern(leaf_of(found)) else leaf_of(found)
    name = check_name(rename or found or UNNAMED)
    variable = Labelled.of(catalog, name, source).select(select)
    coords = {
        posixpath.join(group_of(name), leaf): coord for leaf, coord in variable.coords.items()
    }
    if name in coords:
        raise ValueError(f"{name!r} is the name of one of the variable's coordinates")
    items = {
        full: Item(
            replace(coord.schema, coords=()),
            coord,
            True,
            variable.dropped.get(leaf_of(full), frozenset()),
        )
        for full, coord in coords.items()
    }
    if has_labels:
        items |= _bounds(catalog, source, group_of(name), select, items)
    items[name] = Item(replace(variable.source.schema, coords=tuple(coords)), variable.source)
    groups = {g: a for g, a in catalog.groups.items() if not g or name.startswith(f"{g}/")}
    return Contents(with_coordinates(items), groups, nameless=not (rename or found))


def _bounds(
    catalog: Catalog, source: Source, group: str, select: Any, coords: Mapping[str, Item]
) -> dict[str, Item]:
    """The cell bounds of a variable's coordinates, selected like them."""
    schema = source.schema
    selection = parse_selection(select, schema.shape, schema.dims)
    by_dim = {
        dim: as_key(index) if kept else index[0]
        for dim, index, kept in zip(schema.dims, selection.indices, selection.kept, strict=True)
    }
    items: dict[str, Item] = {}
    for coord in schema.coords:
        if posixpath.join(group, leaf_of(coord)) not in coords:
            continue
        for name in bounds_of(coord, catalog.variables[coord].schema):
            if (stored := catalog.variables.get(name)) is not None:
                part = Labelled(name, stored, {}).select(by_dim, lenient=True).source
                dropped = frozenset(stored.schema.dims) - set(part.schema.dims)
                item = Item(replace(part.schema, coords=()), part, True, dropped)
                items.setdefault(posixpath.join(group, leaf_of(name)), item)
    return items


def _all(catalog: Catalog, select: Any) -> dict[str, Item]:
    if select is not None and not isinstance(select, Mapping):
        raise ValueError("with several variables, select takes a dict by dimension name")
    dims = {dim for source in catalog.variables.values() for dim in source.schema.dims}
    for dim in select or ():
        if dim not in dims:
            raise KeyError(f"there is no dimension {dim!r}; the dimensions are {sorted(dims)}")
    data = set(data_variables(catalog))
    chosen = {
        name: Labelled(name, source, {}).select(select, lenient=True).source
        for name, source in catalog.variables.items()
    }
    items = {}
    for name, source in chosen.items():
        dropped = frozenset(catalog.variables[name].schema.dims) - set(source.schema.dims)
        items[name] = Item(source.schema, source, name not in data, dropped)
    return with_coordinates(items)
