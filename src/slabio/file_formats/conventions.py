"""Which variables are coordinates of which, by the netCDF and CF conventions."""

from __future__ import annotations

import functools
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from slabio.engine.source import Source
from slabio.file_formats.base import Catalog
from slabio.schema import Attrs, Schema, group_of, leaf_of

_WORDS_IN_A_NAME = 16
"""The most blank-separated words that are tried as one name in ``coordinates``."""

DEFAULT_FILLS = {
    "i1": -127,
    "u1": 255,
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
    "S1": b"",
}
"""netCDF's default fill value for each of its types."""


def named_in(attrs: Attrs, *keys: str) -> list[str]:
    """Return the names that the attributes `keys`, such as ``coordinates``, list."""
    texts = [attrs.get(key) for key in keys]
    return [word.rstrip(":") for text in texts if isinstance(text, str) for word in text.split()]


def listed_coordinates(attrs: Attrs, exists: Callable[[str], object]) -> list[str]:
    """Return the existing variables that the attribute ``coordinates`` lists.

    Blanks separate the names, but a name may hold blanks too. So where a word names no variable,
    the longest runs of words that do name one are taken.
    """
    words = named_in(attrs, "coordinates")
    if all(map(exists, words)):
        return words
    text, names, first = attrs["coordinates"], [], 0
    spans = [word.span() for word in re.finditer(r"\S+", text)]
    while first < len(spans):
        runs = [text[spans[first][0] : end] for _, end in spans[first : first + _WORDS_IN_A_NAME]]
        name = next(filter(exists, [*reversed(runs), words[first]]), None)
        names += [name] if name else []
        first += len(name.split()) if name else 1
    return names


def places_of(reference: str, name: str) -> Iterator[str]:
    """Iterate over the full names that a `reference` in the variable `name` may stand for.

    By CF's rule, the search starts in the variable's group and goes up to the root.
    """
    group = name
    while group:
        group = group_of(group)
        yield posixpath.normpath(posixpath.join("/", group, reference)).lstrip("/")


def bounds_of(name: str, schema: Schema) -> list[str]:
    """Return the full names that the cell bounds of the coordinate `name` may have."""
    references = named_in(schema.attrs, "bounds", "climatology")
    return [place for reference in references for place in places_of(reference, name)]


def coordinates_of(name: str, schema: Schema, find: Callable[[str], Schema | None]) -> Schema:
    """Return `schema` with its coordinates. `find` gives the schema of a full name, or None."""
    lengths = dict(zip(schema.dims, schema.shape, strict=True))

    def fits(candidate: str) -> bool:
        other = None if candidate == name else find(candidate)
        return other is not None and all(
            lengths.get(dim) == n for dim, n in zip(other.dims, other.shape, strict=True)
        )

    found = [candidate for candidate in schema.coords if fits(candidate)]
    listed = listed_coordinates(schema.attrs, lambda word: any(map(fits, places_of(word, name))))
    for reference in (*schema.dims, *listed, *named_in(schema.attrs, "grid_mapping")):
        found += [place for place in places_of(reference, name) if fits(place)][:1]
    return replace(schema, coords=tuple(dict.fromkeys(found)))


def with_listed_coordinates(name: str, schemas: Mapping[str, Schema]) -> Schema:
    """Return the schema of `name`, with its auxiliary coordinates named in ``coordinates``."""

    def meant_by(reference: str) -> str | None:
        return next((place for place in places_of(reference, name) if place in schemas), None)

    schema = schemas[name]
    listed = listed_coordinates(schema.attrs, meant_by)
    known = set(map(meant_by, listed + named_in(schema.attrs, "grid_mapping")))
    listed += [
        leaf_of(coord) if meant_by(leaf_of(coord)) == coord else f"/{coord}"
        for coord in schema.coords
        if coord not in known and schemas[coord].dims != (leaf_of(coord),)
    ]
    text = " ".join(listed)
    if not listed or text.split() == named_in(schema.attrs, "coordinates"):
        return schema
    return replace(schema, attrs={**schema.attrs, "coordinates": text})


def link_coordinates(variables: Mapping[str, Source]) -> None:
    """Give each source's schema its coordinates among `variables`."""

    def find(name: str) -> Schema | None:
        return variables[name].schema if name in variables else None

    for name, source in variables.items():
        source.schema = coordinates_of(name, source.schema, find)


def data_variables(catalog: Catalog) -> list[str]:
    """Return the variables that are not coordinates or bounds; if there are none, return all."""
    return list(_data_among(tuple([(name, s.schema) for name, s in catalog.variables.items()])))


@functools.lru_cache(maxsize=1)
def _data_among(schemas: tuple[tuple[str, Schema], ...]) -> list[str]:
    """Pick the data variables. It is cached, because the files of a series share their schemas."""
    labels: set[str] = set()
    for name, schema in schemas:
        labels.update(schema.coords)
        labels.update(bounds_of(name, schema))
        if schema.dims == (posixpath.basename(name),):
            labels.add(name)
    return [name for name, _ in schemas if name not in labels] or [name for name, _ in schemas]
