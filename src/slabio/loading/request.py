"""What `load`, `open` and `convert` are asked to open, and the opening of a single file."""

from __future__ import annotations

import enum
import fnmatch
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from slabio.engine.journal import recover, settled
from slabio.engine.source import Source
from slabio.formats import registry
from slabio.formats.base import Catalog, Format, Survey
from slabio.formats.conventions import data_variables
from slabio.loading.paths import as_paths, is_pattern, natural
from slabio.schema import leaf_of
from slabio.views import cf
from slabio.views.cast import parse_dtype

_LISTED_NAMES = 30


class Decoding(enum.Enum):
    ALL = enum.auto()
    NONE = enum.auto()
    PACKED = enum.auto()
    """Only variables that are packed; the others keep their markers for missing cells."""
    WHERE_NEEDED = enum.auto()
    """Only variables whose files are packed differently."""


@dataclass(frozen=True)
class Request:
    source: str | list[str]
    name: str | None
    dtype: Any
    decoding: Decoding
    concat: int | str | None
    stack: str | None
    format: str | None
    order: Callable[[str], Any] | None
    options: Mapping[str, Any]

    @classmethod
    def of(
        cls,
        source: Any,
        name: str | None,
        dtype: Any,
        decode: bool | Decoding,
        concat: int | str | None,
        stack: str | None,
        format: str | None,
        options: Mapping[str, Any],
    ) -> Request:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a str, not {name!r}")
        if concat is not None and stack is not None:
            raise ValueError("pass concat= or stack=, not both")
        if stack is not None and not (isinstance(stack, str) and stack):
            raise TypeError(f"stack takes the name of the new dimension, not {stack!r}")
        if not isinstance(decode, Decoding):
            decode = Decoding.ALL if decode else Decoding.NONE
        options = dict(options)
        order = options.pop("order", None)
        if order is not None and not callable(order):
            raise TypeError(f"order takes a function that gives a path's sort key, not {order!r}")
        dtype = None if dtype is None else parse_dtype(dtype)
        name = name and name.strip("/")
        return cls(as_paths(source), name, dtype, decode, concat, stack, format, order, options)

    @property
    def joins(self) -> bool:
        return self.concat is not None or self.stack is not None

    @property
    def label(self) -> str:
        """Names the source in a message."""
        return self.source if isinstance(self.source, str) else f"{self.source[0]}, ..."

    def format_of(self, path: str) -> Format:
        if not registry.is_url(path):
            recover(path)
        return self._format_as_it_is(path)

    def _format_as_it_is(self, path: str) -> Format:
        if self.format is not None and not registry.is_url(path):
            os.stat(path)  # Else the look at its signature shows that it is missing.
        return registry.choose(path, self.format, existing=True)

    def inspect(self, path: str, *, in_series: bool = False) -> Catalog | Survey:
        look = partial(self._inspect, path, in_series)
        return look() if registry.is_url(path) else settled(path, look)

    def _inspect(self, path: str, in_series: bool) -> Catalog | Survey:
        format = self._format_as_it_is(path)
        registry.check_options(path, format, self.options, format.read_options)
        inspect = format.inspect_in_series if in_series else format.inspect
        return inspect(path, self.name, self.options)

    def decoded(self, source: Source, what: str, *, is_data: bool) -> Source:
        attrs = source.schema.attrs
        if self.decoding is Decoding.ALL or (
            self.decoding is Decoding.PACKED and any(key in attrs for key in cf.PACKING)
        ):
            return cf.decoded(source, what, self.dtype if is_data else None)
        return source

    def wildcard_matches(self, catalog: Catalog) -> list[str] | None:
        """The variables that the name matches, if it is a pattern and no variable's name."""
        if self.name is None or self.name in catalog.variables or not is_pattern(self.name):
            return None
        parts = self.name.split("/")
        matches = [
            name
            for name in catalog.variables
            if len(levels := name.split("/")) == len(parts)
            and all(map(fnmatch.fnmatchcase, levels, parts))
        ]
        return sorted(matches, key=natural)


def find_variable(catalog: Catalog, name: str | None, path: str) -> tuple[str | None, Source]:
    """The variable that `name` means, and what to call it."""
    if name is not None and name in catalog.variables:
        return name, catalog.variables[name]
    if name is None and catalog.plain is not None:
        return None, catalog.plain
    candidates = data_variables(catalog)
    if catalog.nameless and len(candidates) == 1:
        return name and leaf_of(name), catalog.variables[candidates[0]]
    if name is not None:
        raise no_such_variable(catalog, name, path)
    if not candidates:
        raise ValueError(f"{path} holds no variables")
    if len(candidates) > 1:
        raise ValueError(f"{path} holds several variables; name one of {_listed(candidates)}")
    return candidates[0], catalog.variables[candidates[0]]


def no_such_variable(catalog: Catalog, name: str, path: str) -> KeyError:
    present = _listed(list(catalog.variables)) or "none"
    return KeyError(f"{path} has no variable {name!r}; it has {present}")


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _LISTED_NAMES} more" if len(names) > _LISTED_NAMES else ""
    return ", ".join(names[:_LISTED_NAMES]) + more
