"""The variables of a catalog as the contents of a save."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from slabio.errors import naming
from slabio.formats.base import UNNAMED, Ability, Catalog, Format
from slabio.formats.conventions import data_variables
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
            contents = _one(catalog, request, select, rename)
        else:
            contents = Contents(_all(catalog, select), catalog.groups)
    except (IndexError, KeyError, ValueError) as error:
        raise naming(request.label, error) from None
    groups = dict(contents.groups) if has_labels else {}
    return replace(contents, groups={**groups, "": {**groups.get("", {}), **(attrs or {})}})


def _one(catalog: Catalog, request: Request, select: Any, rename: str | None) -> Contents:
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
    schema = with_coordinates(
        variable.source.schema, {full: c.schema.dims for full, c in coords.items()}
    )
    items[name] = Item(schema, variable.source)
    groups = {g: a for g, a in catalog.groups.items() if not g or name.startswith(f"{g}/")}
    return Contents(items, groups, nameless=not (rename or found))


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
        schema = with_coordinates(
            source.schema, {c: chosen[c].schema.dims for c in source.schema.coords}
        )
        dropped = frozenset(catalog.variables[name].schema.dims) - set(schema.dims)
        items[name] = Item(schema, source, name not in data, dropped)
    return items
