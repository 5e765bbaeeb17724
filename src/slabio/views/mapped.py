"""A source whose values are a function of another's, cell by cell."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabio.engine.overlap import overlap
from slabio.engine.source import TILE_BYTES, Source, View, tiles
from slabio.engine.threads import run
from slabio.geometry.grid import Grid, row_block
from slabio.geometry.index import Array, Box, Indices, cells_of, compose, lengths, view
from slabio.parallel.cores import threads
from slabio.parallel.scratch import Scratch
from slabio.schema import Schema

_CELLS_IN_CACHE = 2**18
"""The cells that one call of the function gets. With fewer, threads contend for the GIL."""
_SMALLEST_TILE = 2**20
"""The fewest bytes for which it pays to give each thread tiles of its own."""


@dataclass(eq=False)
class Mapped(View):
    """The values of `base`, passed through an elementwise function such as a cast."""

    schema: Schema
    base: Source
    function: Callable[[Array, Array], None]
    """Called as ``function(values, out)``, where both may be one array. It must be picklable."""

    def read(self, indices: Indices, out: Array) -> None:
        def read_box(box: Box, scratch: Scratch) -> None:
            target = view(out, box)
            stored = scratch.array("unmapped", target.shape, dtype)
            self.base.read(tuple(map(compose, indices, cells_of(box))), stored)
            self._apply(stored, target)

        dtype = self.base.schema.dtype
        if dtype == out.dtype:
            self.base.read(indices, out)
            self._apply(out, out)
        elif requests := self.access().requests:
            grid = tiles(self.base, indices, TILE_BYTES // 2)
            nbytes = math.prod(grid.largest_block) * dtype.itemsize
            overlap(read_box, grid.boxes(), requests, buffered=nbytes)
        elif (shared := self._tiles_for_threads(indices)) is not None:
            run(read_box, shared.boxes(), decodes=True)
        else:
            scratch = Scratch()
            for box in tiles(self.base, indices).boxes():
                read_box(box, scratch)

    def _tiles_for_threads(self, indices: Indices) -> Grid | None:
        """Return tiles for the threads to read and convert independently, if that is faster."""
        itemsize = self.base.schema.dtype.itemsize
        share = math.prod(lengths(indices)) * itemsize // (4 * threads())
        if share < _SMALLEST_TILE or not self.base.suits_tiles():
            return None
        grid = tiles(self.base, indices, nbytes := min(share, TILE_BYTES))
        return grid if math.prod(grid.largest_block) * itemsize <= nbytes else None

    def _apply(self, values: Array, out: Array) -> None:
        pieces = Grid.regular(out.shape, row_block(out.shape, _CELLS_IN_CACHE)).boxes()
        run(lambda box, _: self.function(view(values, box), view(out, box)), pieces)

    def pick(self, key: Any, stacked: bool, out: Array | None) -> Array | None:
        dtype = self.schema.dtype
        is_in_place = self.base.schema.dtype == dtype
        stored = self.base.pick(key, stacked, out if is_in_place else None)
        if stored is None or (out is not None and out.shape != stored.shape):
            return None
        if out is None:
            out = stored if is_in_place else np.empty(stored.shape, dtype)
        (self.function if out.size <= _CELLS_IN_CACHE else self._apply)(stored, out)
        return out
