"""What is taken from a source: variables by name, and cells by the values of coordinates.

A choice turns a catalog into another, so every reader of catalogs has it.
"""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from slabio.cf.references import companions_of, data_variables
from slabio.cf.renaming import with_new_names
from slabio.engine.source import Source
from slabio.file_formats.base import Catalog
from slabio.geometry.index import Array
from slabio.loading.paths import natural
from slabio.schema import group_of, leaf_of
from slabio.structs import dataclass, replace
from slabio.views.labelled import relabelled
from slabio.views.ragged import counts_of

_LISTED_NAMES = 30


@dataclass(frozen=True, eq=False)
class Choice:
    """The arguments ``name=[...]``, ``drop``, ``sel`` and ``points``, which apply in that order."""

    names: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()
    sel: Mapping[str, Any] | None = None
    points: Mapping[str, Array] | None = None
    kept: str | None = None
    """A dimension that no single value of `sel` drops, because an append runs along it."""

    @classmethod
    def of(cls, names: Any, options: dict[str, Any]) -> Choice:
        """Validate the arguments, and take them out of `options`. `names` is a list, or None."""
        drop, sel, points = [options.pop(key, None) for key in ("drop", "sel", "points")]
        if names is drop is sel is points is None:
            return cls()
        if not (sel is None or (isinstance(sel, Mapping) and all(type(k) is str for k in sel))):
            raise TypeError(f"sel takes a dict by the names of coordinates, not {sel!r}")
        listed = _as_names(names, "name")
        if names is not None and not listed:
            raise ValueError("the list of names is empty")
        columns = None if points is None else _as_columns(points)
        return cls(listed, _as_names(drop, "drop"), dict(sel) if sel else None, columns)

    def __bool__(self) -> bool:
        return bool(self.names or self.drop or self.sel or self.points)

    def check_names(self, present: Collection[str], label: str) -> None:
        """Raise `KeyError` for a name that matches none of the variables that are `present`."""
        for name in (*self.names, *self.drop):
            if not matches(name, present):
                has = listed(list(present)) or "none"
                raise KeyError(f"{label} has no variable {name!r}; it has {has}")

    def variables_of(self, catalog: Catalog) -> Catalog:
        """Reduce a catalog to the named variables and what they refer to, less those dropped.

        It has no variables at all if none that is data, or was asked for, remains.
        """
        if not (self.names or self.drop):
            return catalog
        variables, present = catalog.variables, [*catalog.variables, *catalog.unreadable]
        named = [found for name in self.names for found in matches(name, present)]
        kept = dict.fromkeys(named if self.names else present)
        for name in variables.keys() & named:
            for needed in (name, *counts_of(name, variables)):
                kept |= dict.fromkeys([needed, *companions_of(needed, variables)])
        dropped = {found for name in self.drop for found in matches(name, present)}
        asked = named if self.names else [*data_variables(catalog), *catalog.unreadable]
        order = [*named, *present] if set(asked) - dropped else []
        names = [name for name in dict.fromkeys(order) if name in kept and name not in dropped]
        groups = {
            group: attrs
            for group, attrs in catalog.groups.items()
            if not (group and self.names) or any(n.startswith(f"{group}/") for n in names)
        }
        left = _with_names(catalog, dict.fromkeys(dropped)).variables if dropped else variables
        return replace(
            catalog,
            variables={name: left[name] for name in names if name in left},
            unreadable={name: why for name, why in catalog.unreadable.items() if name in names},
            groups=groups,
            plain=None,
            more=None,
        )

    def cells_of(self, catalog: Catalog, name: str | None) -> Catalog:
        """Apply `sel` and `points`. `name` is the one variable that is asked for, if any."""
        from slabio.loading.cells import with_points, with_sel  # Most calls need neither.

        catalog = with_sel(catalog, name, self.sel, self.kept) if self.sel else catalog
        return with_points(catalog, name, self.points) if self.points else catalog


def matches(pattern: str, names: Collection[str]) -> list[str]:
    """Return the name `pattern`, or else those that it matches as a wildcard, level by level."""
    if pattern in names:
        return [pattern]
    parts = pattern.split("/")
    found = [
        name
        for name in names
        if len(levels := name.split("/")) == len(parts)
        and all(map(fnmatch.fnmatchcase, levels, parts))
    ]
    return sorted(found, key=natural)


def nothing_left(label: str) -> ValueError:
    return ValueError(f"drop= leaves no data variable of {label}")


def listed(names: list[str]) -> str:
    """Return names for a message, or the first of very many."""
    more = f" and {len(names) - _LISTED_NAMES} more" if len(names) > _LISTED_NAMES else ""
    return ", ".join(names[:_LISTED_NAMES]) + more


def _as_names(names: Any, option: str) -> tuple[str, ...]:
    if names is None:
        return ()
    items = [names] if isinstance(names, str) else names
    items = list(items) if isinstance(items, Iterable) else [items]
    if all(isinstance(name, str) for name in items):
        items = sorted(items) if isinstance(names, set | frozenset) else items
        return tuple(name.strip("/") for name in items)
    raise TypeError(f"{option} must be a str or a list of them, not {names!r}")


def _as_columns(points: Any) -> dict[str, Array]:
    """Return a dict of lists, or a data frame, as arrays of one length."""
    if not hasattr(points, "keys"):
        raise TypeError(
            f'points takes a dict such as {{"lat": [...], "lon": [...]}}, not {points!r}'
        )
    columns = {str(key): np.array(points[key], ndmin=1) for key in list(points.keys())}
    shapes = {column.shape for column in columns.values()}
    if len(shapes) != 1 or len(shape := shapes.pop()) != 1 or not shape[0]:
        found = ", ".join(f"{key} has the shape {c.shape}" for key, c in columns.items())
        raise ValueError(f"points takes lists of one length, at least 1; {found or 'it has none'}")
    return {
        key: column.astype(str).astype(object) if column.dtype.kind in "OUT" else column
        for key, column in columns.items()
    }


def renamed(
    catalog: Catalog, rename: Mapping[str, str], label: str
) -> tuple[Catalog, dict[str, str], dict[str, str]]:
    """Give variables and dimensions new names. A coordinate takes its dimension along.

    Return the catalog, the variables' new full names, and the dimensions' new names.
    """
    if not all(
        isinstance(name, str) and name.strip("/") for pair in rename.items() for name in pair
    ):
        raise TypeError(f"rename takes a dict of old and new names, not {rename!r}")
    rename = {old.strip("/"): new.strip("/") for old, new in rename.items()}
    variables = catalog.variables
    dims = {dim for source in variables.values() for dim in source.schema.dims}
    Choice(tuple(rename.keys() - dims)).check_names(variables, label)
    names = {old: new for old, new in rename.items() if old in variables}
    # A bare new name leaves the variable in its group.
    names = {
        old: new if "/" in new else f"{group_of(old)}/{new}".lstrip("/")
        for old, new in names.items()
    }
    new_dims = {leaf_of(old): leaf_of(new) for old, new in rename.items() if leaf_of(old) in dims}
    for old, new in ((variables, names), (dims, new_dims)):
        after = [new.get(name, name) for name in old]
        if twice := [name for name in new.values() if after.count(name) > 1]:
            raise ValueError(f"{label}: rename would give the name {twice[0]!r} twice")

    def in_new_dims(source: Source) -> Source:
        def new(old: Iterable[str]) -> tuple[str, ...]:
            return tuple(new_dims.get(dim, dim) for dim in old)

        schema, encoding = source.schema, source.schema.encoding
        encoding = encoding and encoding._replace(dims=new(encoding.dims))
        unlimited = frozenset(new(schema.unlimited))
        attrs = dict(schema.attrs)
        for key in ("sample_dimension", "instance_dimension", "compress"):
            if isinstance(text := attrs.get(key), str) and new_dims.keys() & text.split():
                attrs[key] = " ".join(new(text.split()))
        changes = {"unlimited": unlimited, "encoding": encoding, "attrs": attrs}
        return relabelled(source, dims=new(schema.dims), **changes)

    result = {name: in_new_dims(s) for name, s in _with_names(catalog, names).variables.items()}
    is_nameless = catalog.nameless and names.keys().isdisjoint(data_variables(catalog))
    catalog = replace(catalog, variables=result, plain=None, nameless=is_nameless, more=None)
    return catalog, names, new_dims


def _with_names(catalog: Catalog, names: Mapping[str, str | None]) -> Catalog:
    """Rename variables, or drop those whose new name is None, and all references to them."""
    variables = {}
    for name, source in catalog.variables.items():
        if (new := names.get(name, name)) is not None:
            coords = tuple(filter(None, (names.get(c, c) for c in source.schema.coords)))
            attrs = with_new_names(source.schema.attrs, name, names, catalog.variables)
            variables[new] = relabelled(source, coords=coords, attrs=attrs)
    return replace(catalog, variables=variables)
