"""One field of a table of records, as a source of its own."""

from __future__ import annotations

from slabio.engine.source import Source, View
from slabio.geometry.grid import Grid, regular_edges
from slabio.geometry.index import Array, Box, Indices, as_key, take, view
from slabio.schema import Schema, native
from slabio.structs import dataclass
from slabio.views.mapped import for_each_tile


def field_of(source: Source, name: str) -> Source:
    """Return a field of the records of `source`. One that is an array adds its axes at the end."""
    schema = source.schema
    if name not in (names := schema.dtype.names or ()):
        has = f"the fields are {', '.join(names)}" if names else f"{schema.dtype} has no fields"
        raise KeyError(f"there is no field {name!r}; {has}")
    dtype = schema.dtype[name]
    dims = (*schema.dims, *(f"dim_{schema.ndim + axis}" for axis in range(dtype.ndim)))
    return RecordField(Schema(schema.shape + dtype.shape, native(dtype.base), dims), source, name)


@dataclass(eq=False)
class RecordField(View):
    """Whole records are read a tile at a time, so the other fields are never all in memory."""

    schema: Schema
    base: Source
    name: str

    def base_indices(self, indices: Indices) -> Indices:
        return indices[: self.base.schema.ndim]

    def read(self, indices: Indices, out: Array) -> None:
        def copy(box: Box, records: Array) -> None:
            view(out, box)[...] = take(records[self.name], keys)

        ndim = self.base.schema.ndim
        keys = [slice(None)] * ndim + [as_key(index) for index in indices[ndim:]]
        for_each_tile(self.base, indices[:ndim], copy)

    def grain(self) -> Grid:
        inner = [regular_edges(n, max(n, 1)) for n in self.schema.shape[self.base.schema.ndim :]]
        return Grid(self.schema.shape, (*self.base.grain().edges, *inner))
