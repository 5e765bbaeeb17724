"""What `load`, `open` and `convert` are asked to open, and the opening of a single file."""

from __future__ import annotations

import enum
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import field
from functools import partial
from typing import Any, TypeAlias

from slabio.cf.casts import parse_dtype
from slabio.cf.packing import PACKING
from slabio.cf.references import companions_of, data_variables, named_in, places_of, references_in
from slabio.engine.commit.recovery import recover, settled
from slabio.engine.source import Source
from slabio.engine.storage.files import FileRef
from slabio.engine.storage.ranges import File
from slabio.errors import FormatError
from slabio.file_formats import registry
from slabio.file_formats.base import OUTLINE, Catalog, Format, Survey
from slabio.file_formats.single import FileFormat
from slabio.loading.choice import Choice, listed, matches
from slabio.loading.paths import (
    Nesting,
    Order,
    StorageOptions,
    as_paths,
    expand,
    is_local,
    is_pattern,
    locate,
    nesting_of,
)
from slabio.schema import group_of, leaf_of
from slabio.structs import dataclass, replace
from slabio.views.decoded import decoded, with_invalid_marked

Concat: TypeAlias = int | str | tuple[int | str, ...] | None
"""The axis or dimension to join along, or several of them for tiles."""
Names: TypeAlias = str | Sequence[str] | None
"""One variable, or several."""
Parts: TypeAlias = Sequence[str] | None
"""Names of variables and groups as `Catalog.more` takes them; None for the whole file."""


class Decoding(enum.Enum):
    """Which variables are decoded by the CF conventions."""

    ALL = enum.auto()
    NONE = enum.auto()
    PACKED = enum.auto()
    """Only variables that are packed; the others keep their markers for missing cells."""
    WHERE_NEEDED = enum.auto()
    """Only variables whose files are packed differently."""


@dataclass(frozen=True)
class Request:
    """The validated arguments that say what to open, and how to join and decode it."""

    source: str | list[str]
    name: str | None
    dtype: Any
    decoding: Decoding
    concat: Concat
    stack: str | None
    format: str | None
    order: Order
    options: Mapping[str, Any]
    """The read options of the format."""
    duplicates: str | None = None
    join: str | None = None
    nesting: Nesting | None = None
    """If `source` was a nested list, the position of each of its files there."""
    masks: bool = False
    """Whether decoding also masks the cells outside the valid range."""
    companions: bool = False
    """Whether the variable `name` comes with all that its CF attributes refer to."""
    target: str | None = None
    """The path that the call writes, which a glob or folder never takes in."""
    choice: Choice = field(default_factory=Choice)

    @classmethod
    def of(
        cls,
        source: Any,
        name: Names,
        dtype: Any,
        decode: bool | str | Decoding,
        concat: Concat,
        stack: str | None,
        format: str | None,
        options: Mapping[str, Any],
    ) -> Request:
        """Validate the arguments of a public function, and make the request."""
        if concat is not None and stack is not None:
            raise ValueError("pass concat= or stack=, not both")
        if stack is not None and not (isinstance(stack, str) and stack):
            raise TypeError(f"stack takes the name of the new dimension, not {stack!r}")
        if (masks := isinstance(decode, str)) and decode != "mask":
            raise ValueError(f'decode takes True, False or "mask", not {decode!r}')
        if not isinstance(decode, Decoding):
            decode = Decoding.ALL if decode else Decoding.NONE
        options = dict(options)
        choice = Choice.of(None if isinstance(name, str) else name, options)
        order = options.pop("order", None)
        if order is not None and not is_file_order(order):
            raise TypeError(
                f'order takes "coords", or a function that gives a path\'s sort key, not {order!r}'
            )
        duplicates = _one_of(options, "duplicates", "first", "last")
        join = _one_of(options, "join", "exact", "override")
        concat = tuple(concat) if isinstance(concat, list) else concat
        if concat == ():
            raise ValueError("concat=() names no dimension")
        if concat is None and stack is None and (duplicates or order == "coords"):
            raise ValueError('duplicates= and order="coords" need concat= or stack=')
        source, nesting = nesting_of(source, len(concat) if isinstance(concat, tuple) else 1)
        if nesting is not None and order is not None:
            raise ValueError("a nested list places its files itself, so it takes no order=")
        dtype = None if dtype is None else parse_dtype(dtype)
        one = name.strip("/") if isinstance(name, str) else None
        rest = format, order, options, duplicates, join, nesting, masks
        return cls(as_paths(source), one, dtype, decode, concat, stack, *rest, choice=choice)

    @property
    def joins(self) -> bool:
        return self.concat is not None or self.stack is not None

    @property
    def joins_tiles(self) -> bool:
        return isinstance(self.concat, tuple)

    @property
    def may_decode(self) -> bool:
        """Whether a join decodes variables whose files are packed differently, or refuses them."""
        return self.decoding in (Decoding.WHERE_NEEDED, Decoding.PACKED)

    @property
    def axes(self) -> tuple[int | str, ...]:
        """The axes or dimensions that `concat` names."""
        if self.concat is None:
            return ()
        return self.concat if isinstance(self.concat, tuple) else (self.concat,)

    @property
    def label(self) -> str:
        """The source's name in messages."""
        return self.source if isinstance(self.source, str) else f"{self.source[0]}, ..."

    @property
    def storage_options(self) -> StorageOptions:
        return self.options.get("storage_options")

    def paths(self) -> str | list[str]:
        """Return the path of the single file or store, or the paths that the source stands for."""
        return expand(self.source, self.format, self.order, self.storage_options, self.target)

    def format_of(self, path: str) -> Format:
        """Return the format of an existing file, after recovering it from an interrupted save."""
        if is_local(path):
            recover(path)
        return self._locate(path)[0]

    def _locate(self, path: str) -> tuple[Format, File | None]:
        """Return the format, and the file if it is a single one that has no local path."""
        if not is_local(path):
            return locate(path, self.format, self.storage_options)
        if self.format is not None:
            os.stat(path)  # Without a format, reading the signature reports a missing file.
        return registry.choose(path, self.format, existing=True), None

    def inspect(self, path: str, *, in_series: bool = False) -> Catalog | Survey:
        """Inspect one file, again if a save changes it meanwhile."""
        look = partial(self.inspect_once, path, in_series)
        return settled(path, look) if is_local(path) else look()

    def inspect_once(
        self, path: str, in_series: bool = False, parts: Parts = None
    ) -> Catalog | Survey:
        """Inspect one file, or at least its `parts`, whatever a save is doing to it."""
        format, file = self._locate(path)
        registry.check_options(path, format, self.options, format.read_options, "storage_options")

        def inspect(name: str | None) -> Catalog | Survey:
            if not isinstance(format, FileFormat):
                return format.inspect(path, name, self.options)
            own = file or FileRef.of(path)
            return format.inspect_file(own, name, self.options, in_series=in_series)

        if parts is not None:
            found = inspect(OUTLINE)
            return found.including(parts) if isinstance(found, Catalog) else found
        if (names := self.choice.names) and not in_series:
            if not isinstance(found := inspect(OUTLINE), Catalog):
                return found
            # A wildcard or a wrong name needs the list of all variables, and so does ``drop=``.
            found = found.including(names)
            if self.choice.drop or not found.variables.keys() >= set(names):
                return found.including(None)
            for name in names if found.more else ():
                schema = found.variables[name].schema
                if schema.unlimited or "featureType" in found.groups.get("", {}):
                    # It may be ragged, and then a neighbour has its counts.
                    found = found.including([f"{group_of(name)}/"])
                found = _with_companions(found, name)
            return found
        found = inspect(None if self.choice.drop else self.name)
        if self.companions and isinstance(found, Catalog) and self.name in found.variables:
            return _with_companions(found, str(self.name))
        return found

    def decoded(self, source: Source, what: str, *, is_data: bool) -> Source:
        """Mask and decode a variable as far as the request asks. `what` names it in messages."""
        attrs = source.schema.attrs
        # Integer coordinates cannot be NaN, and would only gain a fill value.
        if self.masks and (is_data or source.schema.dtype.kind == "f"):
            source = with_invalid_marked(source)
        if self.decoding is Decoding.ALL or (
            self.decoding is Decoding.PACKED and any(key in attrs for key in PACKING)
        ):
            return decoded(source, what, self.dtype if is_data else None)
        return source

    def wildcard_matches(self, catalog: Catalog) -> list[str] | None:
        """Return the variables that the name matches as a pattern; None if it is no pattern."""
        if self.name is None or self.name in catalog.variables or not is_pattern(self.name):
            return None
        return matches(self.name, catalog.variables)


def _with_companions(catalog: Catalog, name: str) -> Catalog:
    """Add to the catalog of the variable `name` all that its attributes refer to, recursively."""
    if catalog.more is None:
        return catalog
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
            more = catalog.more(wanted[:1])
            variables |= {n: s for n, s in more.variables.items() if n not in variables}
            groups = {**more.groups, **groups}
    return replace(catalog, variables=variables, groups=groups)


def is_file_order(order: Any) -> bool:
    """Tell whether ``order=`` sorts the files of a join, as opposed to NPY's C or Fortran order."""
    return callable(order) or (isinstance(order, str) and order == "coords")


def _one_of(options: dict[str, Any], key: str, *allowed: str) -> str | None:
    """Take the option `key` out of `options`, and check its value."""
    value = options.pop(key, None)
    if value is None or (isinstance(value, str) and value in allowed):
        return value
    raise ValueError(f"{key} takes {' or '.join(map(repr, allowed))}, not {value!r}")


def find_variable(catalog: Catalog, name: str | None, path: str) -> tuple[str | None, Source]:
    """Return the name and source of the variable `name`, or of the only one if it is None."""
    if name is not None and name in catalog.variables:
        return name, catalog.variables[name]
    if name is None and catalog.plain is not None:
        return None, catalog.plain
    candidates = [*data_variables(catalog), *catalog.unreadable]
    if catalog.nameless and len(candidates) == 1 and not catalog.unreadable:
        return name and leaf_of(name), catalog.variables[candidates[0]]
    if name is not None:
        raise no_such_variable(catalog, name, path)
    if not candidates:
        raise ValueError(f"{path} holds no variables")
    if len(candidates) > 1:
        raise ValueError(f"{path} holds several variables; name one of {listed(candidates)}")
    return find_variable(catalog, candidates[0], path)


def no_such_variable(catalog: Catalog, name: str, path: str) -> KeyError | FormatError:
    if name in catalog.unreadable:
        return FormatError(catalog.unreadable[name])
    present = f"; it has {listed(list(catalog.variables)) or 'none'}" if not catalog.more else ""
    return KeyError(f"{path} has no variable {name!r}{present}")
