"""A source whose values are a function of another's, cell by cell."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from slabio.engine.source import TILE_BYTES, Source, tiles
from slabio.engine.threads import run
from slabio.geometry.grid import Grid, row_block
from slabio.geometry.index import Array, Indices, cells_of, compose, view
from slabio.schema import Schema

_CELLS_IN_CACHE = 2**16


@dataclass(eq=False)
class Mapped(Source):
    schema: Schema
    base: Source
    function: Callable[[Array, Array], None]
    """Fills its second argument from its first, which may be the same array. Can be pickled."""

    def read(self, indices: Indices, out: Array) -> None:
        dtype = self.base.schema.dtype
        if dtype == out.dtype:
            self.base.read(indices, out)
            self._apply(out, out)
            return
        buffer = np.empty(0, dtype)
        for box in tiles(self.base, indices, TILE_BYTES).boxes():
            target = view(out, box)
            if buffer.size < target.size:
                buffer = np.empty(target.size, dtype)
            stored = buffer[: target.size].reshape(target.shape)
            self.base.read(tuple(map(compose, indices, cells_of(box))), stored)
            self._apply(stored, target)

    def _apply(self, values: Array, out: Array) -> None:
        pieces = Grid.regular(out.shape, row_block(out.shape, _CELLS_IN_CACHE)).boxes()
        run(lambda box, _: self.function(view(values, box), view(out, box)), pieces)

    def grain(self) -> Grid:
        return self.base.grain()

    def located(self, indices: Indices) -> Source:
        return replace(self, base=self.base.located(indices))
