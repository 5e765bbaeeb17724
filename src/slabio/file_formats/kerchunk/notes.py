"""What an index of slabio's records beyond the references.

That is the size and version of each source, so that a change is noticed, and what Zarr's JSON
loses: the order of the variables, their unlimited dimensions, and the types of attributes. The type
of ``scale_factor``, for one, decides that of the unpacked values.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from slabio.engine.storage.ranges import File
from slabio.errors import FormatError
from slabio.file_formats.base import Catalog
from slabio.file_formats.zarr.nodes import Json
from slabio.schema import Attrs, Schema


def taken(
    files: Iterable[File], schemas: Mapping[str, Schema], groups: Mapping[str, Attrs]
) -> Json:
    return {
        "sources": {file.path: [file.size, file.version] for file in files},
        "variables": {
            name: {"types": _types(schema.attrs), "unlimited": sorted(schema.unlimited)}
            for name, schema in schemas.items()
        },
        "groups": {name: {"types": _types(attrs)} for name, attrs in groups.items()},
    }


def _types(attrs: Attrs) -> dict[str, str]:
    return {
        key: value.dtype.name
        for key, value in attrs.items()
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    }


def applied(notes: Json, catalog: Catalog, where: str) -> Catalog:
    """The catalog of an index, with what its notes add. Its sources are changed in place."""
    variables, groups = {}, dict(catalog.groups)
    try:
        for name, noted in notes.get("variables", {}).items():
            if (source := catalog.variables.get(name)) is not None:
                attrs = _typed(source.schema.attrs, noted["types"])
                unlimited = frozenset(noted["unlimited"])
                source.schema = replace(source.schema, attrs=attrs, unlimited=unlimited)
                variables[name] = source
        for name, noted in notes.get("groups", {}).items():
            if name in groups:
                groups[name] = _typed(groups[name], noted["types"])
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError) as error:
        raise FormatError(f"{where} is damaged: its notes do not fit it: {error!r}") from None
    return replace(catalog, variables=variables | dict(catalog.variables), groups=groups)


def _typed(attrs: Attrs, types: Mapping[str, str]) -> Attrs:
    return {
        key: np.array(value, types[key])[()] if key in types else value
        for key, value in attrs.items()
    }
