"""The attributes ``origin`` and ``spacing``, which place a regular grid in the order (x, y, z).

They come from the header of a PFB file and travel with the field into any format that has
attributes. So, like the CF conventions, their rules go by the attributes and not by the format.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from slabio.geometry.index import Array, Index, simplify
from slabio.schema import Attrs

_KEYS = ("origin", "spacing")


def attrs_of_selection(attrs: Attrs, selected: Iterable[tuple[str, Index]]) -> Attrs:
    """Adjust the grid so that the cells selected along each dimension keep their positions.

    After an index list or a reversed slice the grid is not regular, and the attributes are dropped.
    """
    if (grid := _grid(attrs)) is None:
        return attrs
    origin, spacing = grid
    for dim, index in selected:
        if (place := _place(dim)) is None or not len(index):
            continue
        if not isinstance(index, range) or index.step < 0:
            return {key: value for key, value in attrs.items() if key not in _KEYS}
        axis, within = place
        origin[axis] += (index.start + (1 - index.step) * within) * spacing[axis]
        spacing[axis] *= index.step
    return {**attrs, "origin": tuple(origin), "spacing": tuple(spacing)}


def attrs_for_coords(attrs: Attrs, coords: Mapping[str, Array]) -> Attrs:
    """Adjust the grid to a selection that only the coordinates show, such as one made by xarray."""
    if (grid := _grid(attrs)) is None:
        return attrs
    origin, spacing = grid
    selected = []
    for dim, values in coords.items():
        if (place := _place(dim)) is not None and values.dtype.kind == "f":
            axis, within = place
            with np.errstate(all="ignore"):
                cells = (values - origin[axis]) / spacing[axis] - within
                # Layers of unequal thickness lie off the nominal grid, and tell nothing of it.
                if values.ndim < 2 and (np.abs(cells - np.rint(cells)) < 1e-6).all():
                    selected.append((dim, simplify(np.rint(cells).astype(np.int64).ravel())))
    return attrs_of_selection(attrs, selected)


def _grid(attrs: Attrs) -> tuple[list[float], list[float]] | None:
    """Return the origin and the spacing, if each is three numbers."""
    if not all(np.shape(attrs.get(key, ())) == (3,) for key in _KEYS):
        return None
    try:
        return list(map(float, attrs["origin"])), list(map(float, attrs["spacing"]))
    except (TypeError, ValueError):
        return None


def _place(dim: str) -> tuple[int, float] | None:
    """Return a dimension's axis in (x, y, z), and how far into a cell its positions lie."""
    if dim.removesuffix("_face") not in ("x", "y", "z"):
        return None
    return "xyz".index(dim[0]), 0 if dim.endswith("_face") else 0.5
