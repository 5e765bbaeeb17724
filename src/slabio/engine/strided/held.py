"""An uncompressed array that is held for a loop of reads."""

from __future__ import annotations

from slabio.engine.readcache.holding import Holding
from slabio.engine.readcache.plans import MOST_STRIDED, Kind, Plan, cell_fields, packed, suits
from slabio.engine.readcache.sources import Held
from slabio.engine.source import Source
from slabio.engine.storage.ranges import File
from slabio.engine.strided.layout import RawLayout
from slabio.geometry.index import as_array
from slabio.schema import Schema


class HeldStrided(Held):
    """Uncompressed cells. The system's page cache keeps them, so no other cache does."""

    def __init__(self, base: Source, holding: Holding, file: File, layout: RawLayout) -> None:
        super().__init__(base, holding, file)
        self._layout = layout

    def _make_plan(self, stacked: bool) -> None:
        self._plan = _plan_of(self.schema, self._layout, self._offset)
        self._is_planned = True


def _plan_of(schema: Schema, layout: RawLayout, base: int) -> Plan | None:
    """`base` is added to the layout's offsets."""
    grid = layout.grid
    if not suits(schema, layout.dtype) or grid.shape != schema.shape:
        return None
    axes = [(n, 0, count) for n, count in zip(grid.shape, grid.counts, strict=True)]
    edges = b"".join([packed(as_array(edges)[:-1]) for edges in grid.edges])
    tables = packed(axes), edges, packed(layout.strides), packed(layout.offsets + base)
    return Plan(Kind.STRIDED, *cell_fields(schema, layout.dtype), *tables, MOST_STRIDED)
