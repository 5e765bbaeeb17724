"""xarray's objects as input: what its decoding took away is put back, and what is lazy stays so."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabio.engine.source import Source
from slabio.geometry.grid import Grid, edges_of
from slabio.geometry.index import Array, Index, Indices, as_key, simplify
from slabio.geometry.selection import Selection
from slabio.schema import Attrs, Schema
from slabio.views.labelled import grid_attrs

# With decode_coords="all", xarray moves these from the attributes to the encoding.
_REFERENCES = ("bounds", "climatology", "grid_mapping", "cell_measures", "formula_terms")
_WORTH_STREAMING = 2**20


def encoded(variable: Any) -> Any:
    """An `xarray.Variable` with decoded dates in the units that they came in."""
    result = variable.copy(deep=False)
    result.attrs |= {key: variable.encoding[key] for key in _REFERENCES if key in variable.encoding}
    has_calendar = (
        variable.dtype.kind == "O"
        and variable.size
        and hasattr(variable[(0,) * variable.ndim].values.item(), "calendar")
    )
    if has_calendar:
        # xarray would count from the first date, which differs between ranks and between steps.
        result.encoding.setdefault("units", "seconds since 1970-01-01")
    if has_calendar or (variable.dtype.kind == "M" and "units" in variable.encoding):
        return sys.modules["xarray"].coders.CFDatetimeCoder().encode(result.compute())
    return result


def with_true_grid(attrs: Attrs, coords: dict[str, Array]) -> Attrs:
    """A PFB's ``origin`` and ``spacing``, moved to the cells that xarray's indexing has left."""
    try:
        origin, spacing = (np.array(attrs[key], float).reshape(3) for key in ("origin", "spacing"))
    except (KeyError, TypeError, ValueError):
        return attrs
    picked: dict[str, Index] = {}
    for dim, values in coords.items():
        if dim.removesuffix("_face") in ("x", "y", "z") and values.dtype.kind == "f":
            axis, within = "xyz".index(dim[0]), 0 if dim.endswith("_face") else 0.5
            with np.errstate(all="ignore"):
                cells = (values - origin[axis]) / spacing[axis] - within
                # Layers of unequal thickness lie off the nominal grid, and tell nothing of it.
                if values.ndim < 2 and (np.abs(cells - np.rint(cells)) < 1e-6).all():
                    picked[dim] = simplify(np.rint(cells).astype(np.int64).ravel())
    selection = Selection(tuple(picked.values()), (True,) * len(picked))
    return grid_attrs(Schema(selection.shape, np.dtype(float), tuple(picked), attrs), selection)


def is_worth_streaming(variable: Any) -> bool:
    """Whether it is large, and its values are still in a file or a dask graph."""
    is_large = variable.dtype.kind in "biufc" and variable.nbytes > _WORTH_STREAMING
    return bool(is_large and not variable._in_memory)


@dataclass(eq=False)
class LazyVariable(Source):
    """Each rank reads or computes only the tiles that it writes."""

    schema: Schema
    variable: Any

    def read(self, indices: Indices, out: Array) -> None:
        out[...] = self.variable[tuple(map(as_key, indices))].to_numpy()

    def grain(self) -> Grid:
        if self.variable.chunks is None:
            return super().grain()
        edges = (np.unique(edges_of(lengths)) for lengths in self.variable.chunks)
        return Grid(self.schema.shape, tuple(edges))

    def __getstate__(self) -> bytes:
        import cloudpickle  # A dask graph may hold lambdas.

        return bytes(cloudpickle.dumps(vars(self)))

    def __setstate__(self, state: bytes) -> None:
        import cloudpickle

        vars(self).update(cloudpickle.loads(state))
