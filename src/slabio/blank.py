"""`empty`: a variable without values, which later saves fill region by region."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from slabio.cf import missing
from slabio.cf.casts import parse_dtype
from slabio.engine.source import Source
from slabio.geometry.index import Array, Indices
from slabio.geometry.selection import parse_shape
from slabio.labels import Labels, make_labels
from slabio.schema import Schema
from slabio.structs import dataclass


@dataclass(eq=False, repr=False)
class Blank(Source):
    """A variable all of whose cells are missing, or zero if its type cannot say that."""

    schema: Schema
    labels: Labels

    def __repr__(self) -> str:
        dims = ", ".join(map("{}: {}".format, self.schema.dims, self.schema.shape))
        return f"<empty variable ({dims}) {self.schema.dtype}>"

    def read(self, indices: Indices, out: Array) -> None:
        markers, kind = missing.markers_of(self.schema), out.dtype.kind
        zero = "" if kind == "O" else np.zeros((), out.dtype)
        marker = {"f": np.nan, "c": np.nan, "M": "NaT", "m": "NaT"}.get(kind)
        out[...] = marker or (markers[0] if markers else zero)


def empty(
    shape: int | Sequence[int],
    dtype: Any = "float64",
    *,
    dims: Sequence[str] | None = None,
    coords: Mapping[str, Any] | None = None,
    attrs: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> Blank:
    """Describe a variable without values, for `save`. Not collective.

    Its cells are missing until ``save(..., region=...)`` fills them. Bytes, booleans and text are
    zero or empty instead, unless the save has a ``fill_value``. In HDF5, netCDF-4 and Zarr it is
    stored in chunks of which none exists yet, so saving it costs the same at any size. Other
    formats write every cell.

    Jobs that each fill whole chunks of a Zarr folder wait for each other only while they commit.

    Parameters
    ----------
    shape, dtype
        Those of the variable.
    dims, coords, attrs, name
        Its labels, as for `from_local`. The coordinates are those of the whole.

    Examples
    --------
    >>> runs = slabio.empty((3, 2), "f4", dims=("member", "x"), coords={"member": [1, 2, 3]})
    >>> slabio.save(runs, "ensemble.zarr", "T", chunks={"member": 1})
    >>> result = slabio.distribute(np.ones(2, "f4"), dims="x", coords={"member": 2})
    >>> slabio.save(result, "ensemble.zarr", "T", region="auto")
    >>> slabio.open("ensemble.zarr")["T"][:, 0]
    array([nan,  1., nan], dtype=float32)
    """
    lengths = parse_shape(shape)
    kind = np.dtype(object) if dtype in (str, object) else parse_dtype(dtype)
    labels = make_labels(lengths, None, name, dims, attrs, coords)
    marker = missing.default_fill(kind) if kind.kind in "iu" else None
    schema = Schema(lengths, kind, labels.dims, labels.attrs, implied_fill=marker, is_decoded=True)
    return Blank(schema, labels)
