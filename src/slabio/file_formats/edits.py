"""What an edit does to a file's metadata, worked out and checked the same way for every format."""

from __future__ import annotations

import posixpath
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from slabio.cf.missing import MISSING, VALID, marked, markers_of
from slabio.cf.renaming import with_new_names
from slabio.engine.source import Source, read_tile, tiles
from slabio.file_formats.base import Catalog
from slabio.geometry.index import cells_of, whole
from slabio.parallel.scratch import Scratch
from slabio.schema import Attrs, Schema, group_of, leaf_of
from slabio.structs import dataclass, replace

_LIKE_THE_VALUES = (*VALID, "flag_values", "flag_masks")


@dataclass(frozen=True)
class Edit:
    """Changes to variables and groups, each under the full name that it has before the edit."""

    attrs: Mapping[str, Attrs]
    """The attributes to set, with None for those to delete. The root group is ``""``."""
    names: Mapping[str, str | None]
    """The new full names of variables, with None for those to drop. Each stays in its group."""
    dims: Mapping[str, tuple[str, ...]]
    """The new dimensions of each variable along a coordinate that is renamed."""

    @classmethod
    def of(
        cls, catalog: Catalog, name: str, attrs: Attrs, names: Mapping[str, str | None], path: str
    ) -> Edit:
        """Check a request, and add what follows from it. With `names`, the catalog is whole."""
        schemas = {key: source.schema for key, source in catalog.variables.items()}
        dims = _new_dims(schemas, names)
        _check_new_names(catalog, names, dims, path)
        changes = _following(catalog, names) if names else {}
        if attrs and names.get(name, name) is None:
            raise ValueError(f"{path}: {name!r} is dropped, so it takes no attributes")
        for key, value in attrs.items():
            if name in schemas and value is not None:
                value = _typed(key, value, schemas[name].dtype, f"{path}: {name}")
            changes.setdefault(name, {})[key] = value
        if name in schemas and attrs.get("_FillValue") is not None and "missing_value" not in attrs:
            _check_stays_missing(catalog.variables[name], changes[name], f"{path}: {name}")
        return cls(changes, names, dims)


def check_deletions(changes: Attrs, present: Collection[str], what: str) -> None:
    """Raise `KeyError` if an attribute that is to be deleted is not `present`."""
    for key, value in changes.items():
        if value is None and key not in present:
            offer = ", ".join(present) or "none"
            raise KeyError(f"{what} has no attribute {key!r} to delete; it has {offer}")


def _new_dims(
    schemas: Mapping[str, Schema], names: Mapping[str, str | None]
) -> dict[str, tuple[str, ...]]:
    """Return `Edit.dims`: a dimension takes the new name of its coordinate variable."""
    coords = {
        old: leaf_of(new)
        for old, new in names.items()
        if new and old in schemas and schemas[old].dims == (leaf_of(old),)
    }
    found = {}
    for name, schema in schemas.items() if coords else ():
        own = {leaf_of(old): coords[old] for old in (name, *schema.coords) if old in coords}
        if (dims := tuple(own.get(dim, dim) for dim in schema.dims)) != schema.dims:
            found[name] = dims
    return found


def _check_new_names(
    catalog: Catalog,
    names: Mapping[str, str | None],
    dims: Mapping[str, tuple[str, ...]],
    path: str,
) -> None:
    schemas = {name: source.schema for name, source in catalog.variables.items()}
    taken = Counter(names.get(n, n) for n in {*schemas, *catalog.unreadable, *catalog.groups})
    for old, new in names.items():
        if new is None:
            continue
        group, leaf = group_of(old), leaf_of(new)
        if group_of(new) != group:
            raise ValueError(f"{path}: {old!r} cannot leave its group; slabio.convert can move it")
        if taken[new] > 1:
            raise ValueError(f"{path}: {old!r} cannot be named {new!r}, which is taken")
        if old in schemas and old not in dims and schemas[old].dims == (leaf,):
            continue  # It becomes the coordinate of its dimension.
        if any(
            before == after == leaf
            for name, schema in schemas.items()
            if name.startswith(posixpath.join(group, ""))
            for before, after in zip(schema.dims, dims.get(name, schema.dims), strict=True)
        ):
            raise ValueError(
                f"{path}: {old!r} cannot be named {new!r}: there is a dimension of that name, and "
                "this is not its coordinate"
            )


def _following(catalog: Catalog, names: Mapping[str, str | None]) -> dict[str, dict[str, Any]]:
    """Return the changes of the CF attributes that name a renamed or dropped variable."""
    owners = {name: (name, source.schema.attrs) for name, source in catalog.variables.items()}
    for group, attrs in catalog.groups.items():
        # xarray lists in a group's attribute the coordinates that no variable uses.
        if "coordinates" in attrs:
            owners[group] = posixpath.join(group, "."), {"coordinates": attrs["coordinates"]}
    changes = {}
    for name, (place, old) in owners.items():
        new = with_new_names(old, place, names, catalog.variables)
        found = {k: new.get(k) for k, v in old.items() if isinstance(v, str) and new.get(k) != v}
        if found and names.get(name, name) is not None:
            changes[name] = found
    return changes


def _check_stays_missing(source: Source, changes: Attrs, what: str) -> None:
    """Refuse a new ``_FillValue`` if cells hold the former one, and would turn into data."""
    schema = source.schema
    kept = markers_of(replace(schema, attrs={**schema.attrs, **changes}))
    lost = [marker for marker in markers_of(schema) if marker not in kept]
    if not (lost and schema.nbytes):
        return
    source, scratch = source.located(whole(schema.shape)), Scratch()
    for box in tiles(source, whole(schema.shape)).boxes():
        if marked(read_tile(source, cells_of(box), scratch), lost) is not None:
            raise ValueError(
                f"{what} has cells that {lost[0]} marks as missing, and a new _FillValue would "
                "unmask them; give the new marker as missing_value, or set both attributes"
            )


def _typed(key: str, value: Any, dtype: np.dtype[Any], what: str) -> Any:
    """Give the variable's own type to the attributes that CF wants to have it.

    Otherwise a marker such as 1e20, which is a double, would equal no cell of float32.
    """
    is_untyped = not isinstance(value, np.ndarray | np.generic)
    if dtype.kind not in "iuf" or not (key in MISSING or (key in _LIKE_THE_VALUES and is_untyped)):
        return value
    given = np.asarray(value)
    if given.dtype.kind in "iuf" and (key != "_FillValue" or given.size == 1):
        with np.errstate(all="ignore"):
            cast = given.astype(dtype.str)
        if np.all(np.isinf(cast) == np.isinf(given) if dtype.kind == "f" else cast == given):
            return cast.ravel()[0] if key == "_FillValue" else cast[()]
    if key in MISSING:
        raise ValueError(f"{what}: {key} must be a value of {dtype}, and {value!r:.60} is not")
    return value
