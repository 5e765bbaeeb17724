"""Collecting a writer's steps into items, at little cost if they are labelled like the last.

A solver passes a dict of arrays with the same names and labels at every step. Then the items of
the last step serve again, and only their values change.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from slabio.array import DistArray
from slabio.engine.collective.routing import Slabs
from slabio.engine.source import MemorySource
from slabio.geometry.index import Box
from slabio.labels import step_coordinate
from slabio.saving.items import (
    Contents,
    Item,
    at_step,
    collect,
    coordinate_item,
    name_in,
    without_values,
)
from slabio.saving.updates import with_static_variables
from slabio.schema import Attrs, leaf_of, own_copy
from slabio.views.joined import same_attrs

_NO_ATTRS: Attrs = {}


class _Known(NamedTuple):
    """One entry of the last dict."""

    name: str
    form: tuple[Any, ...]
    attrs: Attrs
    region: Box | None
    """This rank's slab, if the entry is split."""


class Collector:
    """`name` and `attrs` are those of `collect`, and `dim` is the dimension of the steps."""

    def __init__(self, name: str | None, attrs: Attrs | None, dim: str) -> None:
        self._name, self._attrs, self._dim = name, attrs, dim
        self._last: Contents | None = None
        """Without the values of the dict's entries, which belong to the caller."""
        self._known: dict[str, _Known] = {}
        self._times: list[str] = []
        """The items that ``at=`` has made."""

    def __call__(self, data: Any, at: Any) -> Contents:
        time = None if at is None else step_coordinate(self._dim, at)
        is_one_step = time is None or not time.dims
        if is_one_step and (items := self._like_last(data, has_time=time is not None)):
            assert self._last is not None
            if time is not None:
                items |= dict.fromkeys(self._times, coordinate_item(time))
            return Contents(items, self._last.groups)
        contents = with_static_variables(collect(data, self._name, self._attrs), self._dim)
        contents = contents if time is None else at_step(contents, self._dim, time)
        self._last = None
        if is_one_step and type(data) is dict:
            self._remember(data, contents, has_time=time is not None)
        return contents

    def _like_last(self, data: Any, *, has_time: bool) -> dict[str, Item] | None:
        if self._last is None or type(data) is not dict or data.keys() != self._known.keys():
            return None
        if has_time != bool(self._times):
            return None
        items = dict(self._last.items)
        for key, value in data.items():
            name, form, attrs, region = self._known[key]
            if _form_of(value) != form or not same_attrs(_attrs_of(value), attrs):
                return None
            items[name] = _with_values(items[name], value, region)
        return items

    def _remember(self, data: dict[str, Any], contents: Contents, *, has_time: bool) -> None:
        items, self._known = dict(contents.items), {}
        for key, value in data.items():
            name, form = name_in(self._name or "", key), _form_of(value)
            if form is None or items[name].is_label or _has_converted_coordinates(value):
                return
            region = value.region if isinstance(items[name].data, Slabs) else None
            self._known[key] = _Known(name, form, own_copy(_attrs_of(value)), region)
            items[name] = without_values(items[name])
        labels = [name for name, item in items.items() if item.is_label and has_time]
        self._times = [name for name in labels if leaf_of(name) == self._dim]
        self._last = replace(contents, items=items)


def _form_of(value: Any) -> tuple[Any, ...] | None:
    """All that decides a value's item, but for its attributes. None unless that is quickly told."""
    if type(value) is DistArray:
        labels, local = value._labels, value._local
        coords = tuple(labels.coords.items())  # They compare by identity.
        return value._partition, value._comm, local.dtype, labels.name, labels.dims, coords
    if type(value) in (int, float, np.ndarray) or isinstance(value, np.number):
        array = np.asarray(value)
        if array.dtype.kind in "biufc" and array.dtype.isnative:
            return type(value), array.dtype, array.shape
    return None


def _has_converted_coordinates(value: Any) -> bool:
    """The item of dates is a copy, which would miss a change that the caller makes in place."""
    coords = value._labels.coords.values() if type(value) is DistArray else ()
    return any(coord.values.dtype.kind in "Mm" for coord in coords)


def _attrs_of(value: Any) -> Attrs:
    return value._labels.attrs if type(value) is DistArray else _NO_ATTRS


def _with_values(item: Item, value: Any, region: Box | None) -> Item:
    values = value._local if type(value) is DistArray else np.asarray(value)
    data = Slabs(value._partition, values, region) if region else MemorySource(item.schema, values)
    # `dataclasses.replace` would take several times as long as all the rest.
    new = object.__new__(Item)
    vars(new).update(vars(item), data=data)
    return new
