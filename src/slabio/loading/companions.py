"""Finding the variables that one variable's CF attributes name, for a conversion to bring along."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from slabio.file_formats.base import Catalog, Survey, finish_alone
from slabio.file_formats.conventions import named_in, places_of
from slabio.file_formats.references import companions_of, references_in


def with_companions(
    catalog: Catalog, name: str, inspect: Callable[[str], Catalog | Survey]
) -> Catalog:
    """Add to the catalog of the variable `name` all that its attributes refer to, recursively.

    `inspect` returns the same file's catalog for another variable.
    """
    variables, groups = dict(catalog.variables), dict(catalog.groups)
    tried = set(named_in(groups.get("", {}), "external_variables"))
    while wanted := [
        place
        for owner in (name, *companions_of(name, variables))
        for reference in references_in(variables[owner].schema.attrs)
        if variables.keys().isdisjoint(places := list(places_of(reference, owner)))
        for place in places
        if place and place not in tried
    ]:
        tried.add(wanted[0])
        with suppress(KeyError):  # The variable is absent from a store that cannot be listed.
            more = finish_alone(inspect(wanted[0]))
            variables |= {n: s for n, s in more.variables.items() if n not in variables}
            groups = {**more.groups, **groups}
    return replace(catalog, variables=variables, groups=groups)
