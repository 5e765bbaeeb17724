"""How variables refer to each other: as coordinates, bounds, and in other CF attributes."""

from __future__ import annotations

import functools
import posixpath
import re
from collections.abc import Callable, Container, Iterator, Mapping
from typing import TYPE_CHECKING

from slabio.engine.source import Source
from slabio.schema import Attrs, Schema, group_of, leaf_of
from slabio.structs import replace

if TYPE_CHECKING:
    from slabio.file_formats.base import Catalog

_WORDS_IN_A_NAME = 16
"""The most blank-separated words that are tried as one name in ``coordinates``."""

_LISTS = (
    "ancillary_variables",
    "bounds",
    "climatology",
    "coordinates",
    "geometry",
    "grid_mapping",
    "interior_ring",
    "node_coordinates",
    "node_count",
    "part_node_count",
    "quantization",
)
TERMS = ("cell_measures", "formula_terms")
"""The attributes that hold pairs such as ``area: cell_area``, whose second word is a variable."""
REFERRING_ATTRS = _LISTS + TERMS
_PLACING_UNITS = re.compile(r"^degrees?[_ ]?(north|east|n|e)$|\ssince\s", re.IGNORECASE)
"""Matches the units of latitudes, longitudes and times."""


def named_in(attrs: Attrs, *keys: str) -> list[str]:
    """Return the names that the attributes `keys`, such as ``coordinates``, list."""
    texts = map(attrs.get, keys)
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
    group, is_path = name, "/" in reference or not reference.strip(".")
    while group:
        group = group_of(group)
        if is_path:
            yield posixpath.normpath(posixpath.join("/", group, reference)).lstrip("/")
        else:
            yield f"{group}/{reference}" if group else reference


def resolve(reference: str, name: str, known: Container[str]) -> str | None:
    """Return which of the `known` full names a `reference` in the variable `name` means, if any."""
    return next((place for place in places_of(reference, name) if place in known), None)


def bounds_of(name: str, schema: Schema) -> list[str]:
    """Return the full names that the cell bounds of the coordinate `name` may have."""
    references = named_in(schema.attrs, "bounds", "climatology") if schema.attrs else ()
    return [place for reference in references for place in places_of(reference, name)]


def coordinates_of(name: str, schema: Schema, find: Callable[[str], Schema | None]) -> Schema:
    """Return `schema` with its coordinates. `find` gives the schema of a full name, or None."""
    lengths = dict(zip(schema.dims, schema.shape, strict=True))

    def fits(candidate: str) -> bool:
        other = None if candidate == name else find(candidate)
        return other is not None and all(
            lengths.get(dim) == n for dim, n in zip(other.dims, other.shape, strict=True)
        )

    found, references = [*filter(fits, schema.coords)], [*schema.dims]
    if attrs := schema.attrs:
        references += listed_coordinates(attrs, lambda word: any(map(fits, places_of(word, name))))
        references += named_in(attrs, "grid_mapping")
    for reference in references:
        found += [*filter(fits, places_of(reference, name))][:1]
    coords = tuple(dict.fromkeys(found))
    return schema if coords == schema.coords else replace(schema, coords=coords)


def with_listed_coordinates(name: str, schemas: Mapping[str, Schema]) -> Schema:
    """Return the schema of `name`, with its auxiliary coordinates added to ``coordinates``.

    Names that are listed already stay, since they may be those of variables in the file.
    """
    schema, meant_by = schemas[name], functools.partial(resolve, name=name, known=schemas)
    listed = listed_coordinates(schema.attrs, meant_by) + named_in(schema.attrs, "grid_mapping")
    known = set(map(meant_by, listed))
    added = [
        leaf_of(coord) if meant_by(leaf_of(coord)) == coord else f"/{coord}"
        for coord in schema.coords
        if coord not in known and schemas[coord].dims != (leaf_of(coord),)
    ]
    if not added:
        return schema
    own = [text] if isinstance(text := schema.attrs.get("coordinates"), str) and text else []
    return replace(schema, attrs={**schema.attrs, "coordinates": " ".join(own + added)})


def without_coordinates(attrs: Attrs, gone: Container[str]) -> Attrs:
    """Return `attrs` with the variables of the bare names `gone` removed from ``coordinates``."""
    listed = named_in(attrs, "coordinates")
    kept = [name for name in listed if leaf_of(name) not in gone]
    if kept == listed:
        return attrs
    others = {key: value for key, value in attrs.items() if key != "coordinates"}
    return others | ({"coordinates": " ".join(kept)} if kept else {})


def placing_variables(schemas: Mapping[str, Schema]) -> set[str]:
    """Return the variables that say where or when the data is, and so must never be rounded."""
    found = set()
    for name, schema in schemas.items():
        attrs = schema.attrs
        is_placed = "units" in attrs and _PLACING_UNITS.search(str(attrs["units"]))
        if is_placed or schema.dims == (leaf_of(name),):
            found.add(name)
        for reference in references_in(attrs, "ancillary_variables") if attrs else ():
            if (place := resolve(reference, name, schemas)) is not None:
                found.add(place)
    return found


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
    labels, characters = set[str](), {name for name, schema in schemas if schema.dtype == "S1"}
    for name, schema in schemas:
        labels.update(schema.coords)
        labels.update(bounds_of(name, schema) if schema.attrs else ())
        for reference in named_in(schema.attrs, "coordinates") if characters else ():
            # Classic netCDF holds text as characters, along a dimension that the data lacks.
            labels.update(characters.intersection(places_of(reference, name)))
        if schema.dims == (leaf_of(name),):
            labels.add(name)
    return [name for name, _ in schemas if name not in labels] or [name for name, _ in schemas]


def references_in(attrs: Attrs, *ignored: str) -> list[str]:
    """Return the names of the variables that CF attributes refer to, as they are written."""
    attrs = {key: attrs[key] for key in REFERRING_ATTRS if key in attrs and key not in ignored}
    texts = [text for key in TERMS if isinstance(text := attrs.get(key), str)]
    words = [word for text in texts for word in text.replace(":", ": ").split()]
    return named_in(attrs, *_LISTS) + [word for word in words if not word.endswith(":")]


def referred_to(name: str, variables: Mapping[str, Source]) -> Iterator[tuple[str, str]]:
    """Iterate over the references of `name` that are among `variables`, with their full names."""
    for reference in references_in(variables[name].schema.attrs):
        if place := resolve(reference, name, variables):
            yield reference, place


def companions_of(name: str, variables: Mapping[str, Source]) -> dict[str, str]:
    """Return all that `name` refers to, directly or indirectly, including its coordinates.

    The result maps each full name to the reference that led to it.
    """
    found, queue = {name: name}, [name]
    for current in queue:
        coords = [(leaf_of(coord), coord) for coord in variables[current].schema.coords]
        for reference, place in [*referred_to(current, variables), *coords]:
            if place in variables and place not in found:
                found[place] = reference
                queue.append(place)
    del found[name]
    return found
