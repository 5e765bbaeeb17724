"""The variables that a variable's CF attributes name, and without which it loses its meaning."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from slabio.engine.source import Source
from slabio.file_formats.conventions import named_in, places_of
from slabio.schema import Attrs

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
_TERMS = ("cell_measures", "formula_terms")
"""The attributes that hold pairs such as ``area: cell_area``, whose second word is a variable."""
REFERRING_ATTRS = _LISTS + _TERMS


def references_in(attrs: Attrs) -> list[str]:
    """Return the names of the variables that CF attributes refer to, as they are written."""
    texts = [text for key in _TERMS if isinstance(text := attrs.get(key), str)]
    words = [word for text in texts for word in text.replace(":", ": ").split()]
    return named_in(attrs, *_LISTS) + [word for word in words if not word.endswith(":")]


def referred_to(name: str, variables: Mapping[str, Source]) -> Iterator[tuple[str, str]]:
    """Iterate over the references of `name` that are among `variables`, with their full names."""
    for reference in references_in(variables[name].schema.attrs):
        if place := next((p for p in places_of(reference, name) if p in variables), None):
            yield reference, place


def companions_of(name: str, variables: Mapping[str, Source]) -> dict[str, str]:
    """Return all that `name` refers to, directly or indirectly, including its coordinates.

    The result maps each full name to the reference that led to it.
    """
    found, queue = {name: name}, [name]
    for current in queue:
        coords = [(coord.rpartition("/")[2], coord) for coord in variables[current].schema.coords]
        for reference, place in [*referred_to(current, variables), *coords]:
            if place in variables and place not in found:
                found[place] = reference
                queue.append(place)
    del found[name]
    return found
