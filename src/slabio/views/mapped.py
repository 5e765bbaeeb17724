"""A source whose values are a function of another's, cell by cell."""

from __future__ import annotations

import math
from collections.abc import Callable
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
from slabio.structs import dataclass

_CELLS_IN_CACHE = 2**18
"""The cells that one call of the function gets. With fewer, threads contend for the GIL."""
_SMALLEST_TILE = 2**20
"""The fewest bytes for which it pays to give each thread tiles of its own."""


def for_each_tile(source: Source, indices: Indices, use: Callable[[Box, Array], None]) -> None:
    """Read the ascending `indices` a tile at a time, on the threads where that is faster.

    `use` gets each tile's box among the selected cells, and its values in a borrowed buffer.
    """

    def read_box(box: Box, scratch: Scratch) -> None:
        cells = tuple(map(compose, indices, cells_of(box)))
        source.read(cells, tile := scratch.array("unmapped", lengths(cells), dtype))
        use(box, tile)

    dtype = source.schema.dtype
    if requests := source.access().requests:
        grid = tiles(source, indices, TILE_BYTES // 2)
        nbytes = math.prod(grid.largest_block) * dtype.itemsize
        overlap(read_box, grid.boxes(), requests, buffered=nbytes)
    elif (shared := _tiles_for_threads(source, indices)) is not None:
        run(read_box, shared.boxes(), decodes=True)
    else:
        scratch = Scratch()
        for box in tiles(source, indices).boxes():
            read_box(box, scratch)


def _tiles_for_threads(source: Source, indices: Indices) -> Grid | None:
    """Return tiles for the threads to read and use independently, if that is faster."""
    itemsize = source.schema.dtype.itemsize
    share = math.prod(lengths(indices)) * itemsize // (4 * threads())
    if share < _SMALLEST_TILE or not source.suits_tiles():
        return None
    grid = tiles(source, indices, nbytes := min(share, TILE_BYTES))
    return grid if math.prod(grid.largest_block) * itemsize <= nbytes else None


@dataclass(eq=False)
class Mapped(View):
    """The values of `base`, passed through an elementwise function such as a cast."""

    schema: Schema
    base: Source
    function: Callable[[Array, Array], None]
    """Called as ``function(values, out)``, where both may be one array. It must be picklable."""

    def read(self, indices: Indices, out: Array) -> None:
        if self.base.schema.dtype == out.dtype:
            self.base.read(indices, out)
            self._apply(out, out)
        else:
            for_each_tile(self.base, indices, lambda box, tile: self._apply(tile, view(out, box)))

    def _apply(self, values: Array, out: Array) -> None:
        if out.size <= _CELLS_IN_CACHE:
            return self.function(values, out)
        pieces = Grid.regular(out.shape, row_block(out.shape, _CELLS_IN_CACHE)).boxes()
        return run(lambda box, _: self.function(view(values, box), view(out, box)), pieces)

    def pick(self, key: Any, stacked: bool, out: Array | None) -> Array | None:
        dtype = self.schema.dtype
        is_in_place = self.base.schema.dtype == dtype
        stored = self.base.pick(key, stacked, out if is_in_place else None)
        if stored is None or (out is not None and out.shape != stored.shape):
            return None
        if out is None:
            out = stored if is_in_place else np.empty(stored.shape, dtype)
        self._apply(stored, out)
        return out
