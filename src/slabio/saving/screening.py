"""Checking before a conversion starts that its target can hold all that is to be copied."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from slabio.file_formats.base import Format
from slabio.file_formats.capacity import Capacity
from slabio.file_formats.conventions import named_in
from slabio.loading.catalogs import warn
from slabio.saving.items import Contents, Item
from slabio.saving.settings import Settings
from slabio.schema import Attrs, leaf_of

_NAMED = 50
"""The most variables and attributes that one message names."""


def screened(contents: Contents, settings: Settings, format: Format, skip: bool) -> Contents:
    """Return `contents` as `format` can hold them.

    All variables and attributes that it cannot hold are named in one error. With `skip` they are
    named in a warning, and left out.
    """
    if (capacity := format.capacity(settings.path, settings.options)) is None:
        return contents
    items = {name: _with_user_type(name, i, capacity) for name, i in contents.items.items()}
    contents = _without_hidden_attrs(replace(contents, items=items), format, settings.path)
    warn(
        f"{settings.path}: {name!r} {loss}"
        for name, item in items.items()
        if not contents.is_verbatim and (loss := capacity.loss_of(item.schema))
    )
    if settings.updates and not skip:
        return contents  # The variables in the file decide what fits, and the plan checks that.
    screen = _Screen(settings, capacity)
    kept = screen.contents(contents)
    if not screen.refusals:
        return kept
    listed = [f"{what} ({error})" for what, error in screen.refusals.items()]
    more = f"; and {len(listed) - _NAMED} more" if len(listed) > _NAMED else ""
    problem = f"{settings.path}: {format.name} cannot hold {'; '.join(listed[:_NAMED])}{more}"
    is_type = any(isinstance(error, TypeError) for error in screen.refusals.values())
    if contents.data and not kept.data:
        raise (TypeError if is_type else ValueError)(problem)
    if not skip:
        remedy = 'pass unsupported="skip" to leave these out'
        raise (TypeError if is_type else ValueError)(f"{problem}; {remedy}")
    warn([f"{problem}; these are left out"])
    return kept


class _Screen:
    """Drops what the format refuses, and collects the reasons."""

    def __init__(self, settings: Settings, capacity: Capacity) -> None:
        self._settings, self._capacity = settings, capacity
        self.refusals: dict[str, Exception] = {}

    def contents(self, contents: Contents) -> Contents:
        held = {name: item for name, item in contents.items.items() if self._holds(name, item)}
        gone = {leaf_of(name) for name in contents.items} - set(map(leaf_of, held))
        items = {}
        for name, item in held.items():
            attrs = _without_coordinates(self._attrs(repr(name), item.schema.attrs), gone)
            coords = tuple(coord for coord in item.schema.coords if coord in held)
            items[name] = replace(item, schema=replace(item.schema, attrs=attrs, coords=coords))
        check = self._capacity.check_group
        groups = {
            name: self._attrs(f"the group {f'/{name}'!r}", attrs)
            for name, attrs in contents.groups.items()
            if not name or self._passes(f"the group {name!r}", partial(check, name))
        }
        return replace(contents, items=items, groups=groups)

    def _holds(self, name: str, item: Item) -> bool:
        own = self._settings.of(name, item)
        dtype = own.pack.dtype if own.pack else own.dtype
        schema = item.schema if dtype is None else replace(item.schema, dtype=dtype)
        return self._passes(
            repr(name), lambda: self._capacity.check_variable(name, schema, item.is_label)
        )

    def _attrs(self, owner: str, attrs: Attrs) -> Attrs:
        check = self._capacity.check_attribute
        return {
            key: value
            for key, value in attrs.items()
            if key == "_FillValue"  # It has its variable's type, and is stored in its own way.
            or self._passes(f"the attribute {key!r} of {owner}", partial(check, key, value))
        }

    def _passes(self, what: str, check: Callable[[], None]) -> bool:
        try:
            check()
        except (TypeError, ValueError) as error:
            self.refusals[what] = error
        return what not in self.refusals


def _without_coordinates(attrs: Attrs, gone: set[str]) -> Attrs:
    """Return `attrs` with the variables `gone` removed from ``coordinates``."""
    listed = named_in(attrs, "coordinates")
    kept = [name for name in listed if leaf_of(name) not in gone]
    if kept == listed:
        return attrs
    others = {key: value for key, value in attrs.items() if key != "coordinates"}
    return others | ({"coordinates": " ".join(kept)} if kept else {})


def _with_user_type(name: str, item: Item, capacity: Capacity) -> Item:
    """Give an enum, compound or variable-length type a name.

    In a format without enums, CF's flag attributes describe the members instead.
    """
    schema = item.schema
    metadata = dict(schema.dtype.metadata or {})
    members = metadata.get("enum")
    if members and not capacity.has_enums:
        flags = {
            "flag_values": np.array(list(members.values()), schema.dtype.str),
            "flag_meanings": " ".join("_".join(label.split()) for label in members),
        }
        has_flags = not flags.keys().isdisjoint(schema.attrs)
        return item if has_flags else item.with_attrs({**schema.attrs, **flags})
    if members or schema.dtype.names or isinstance(metadata.get("vlen"), np.dtype):
        schema = replace(schema, type_name=schema.type_name or f"{leaf_of(name)}_t")
    return replace(item, schema=schema)


def _without_hidden_attrs(contents: Contents, target: Format, path: str) -> Contents:
    """Leave out, with a warning, the attributes whose names the target's format reserves."""
    lost: set[str] = set()

    def visible(attrs: Attrs) -> Attrs:
        lost.update(target.hidden_attrs.intersection(attrs))
        return {key: value for key, value in attrs.items() if key not in target.hidden_attrs}

    groups = {name: visible(attrs) for name, attrs in contents.groups.items()}
    items = {name: i.with_attrs(visible(i.schema.attrs)) for name, i in contents.items.items()}
    warn(
        f"{path}: the attribute {key!r} is left out, because {target.name} reserves that name"
        for key in sorted(lost)
    )
    return replace(contents, items=items, groups=groups)
