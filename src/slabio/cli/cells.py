"""Scanning a variable's cells tile by tile on all ranks, and telling which are missing."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from slabio.cf import missing
from slabio.cli.output import Progress
from slabio.engine.source import TILE_BYTES, Source, read
from slabio.geometry.grid import Grid
from slabio.geometry.index import Array, Box, cells_of, whole
from slabio.parallel.comm import Team
from slabio.schema import Schema

T = TypeVar("T")

# Tiles grow up to this where two sources are chunked differently, to spare reading chunks twice.
_LARGEST_TILE = 64 * 2**20


class TileScanner:
    """One pass over `sources`, which count towards the progress as they are scanned."""

    def __init__(self, team: Team, sources: Iterable[Source], progress: Progress) -> None:
        self._team, self._progress = team, progress
        self._done, self._total = 0, sum(source.schema.nbytes for source in sources)

    def scan(
        self, sources: Sequence[Source], measure: Callable[[Box, list[Array]], T]
    ) -> Iterator[T]:
        """Yield on every rank `measure` of each tile of equally shaped sources. Collective.

        The tiles do not depend on the number of ranks, so neither does the rounding of a sum.
        """
        team, shape = self._team, sources[0].schema.shape
        if not math.prod(shape):
            return
        located = team.from_root(lambda: [source.located(whole(shape)) for source in sources])
        tiles = team.agree(partial(_tiles, located))
        count, start = math.prod(tiles.counts), self._done
        nbytes = sum(source.schema.nbytes for source in sources)

        def work(number: int) -> list[T]:
            if number >= count:
                return []
            box = tiles.nth_box(number)
            return [measure(box, [read(source, cells_of(box)) for source in located])]

        for first in range(0, count, team.size):
            for results in team.from_all(partial(work, first + team.rank)):
                yield from results
            self._done = start + nbytes * min(first + team.size, count) // count
            self._progress(self._done, self._total)


def _tiles(sources: Sequence[Source]) -> Grid:
    itemsize = max(8, *(source.schema.dtype.itemsize for source in sources))
    tiles = sources[0].grain()
    for other in sources[1:]:
        tiles = tiles.covering(other.grain().largest_block, _LARGEST_TILE // itemsize)
    return tiles.coarsened(max(TILE_BYTES // itemsize, 1))


def is_missing(values: Array, schema: Schema, further: Sequence[float] = ()) -> Array:
    """Return the mask of the missing cells: NaN, the variable's markers, and `further` values."""
    if schema.dtype.kind == "f" and {"origin", "spacing"} <= schema.attrs.keys():
        from slabio.file_formats.pfb.planes import CLM_INACTIVE, INACTIVE

        # A ParFlow field that was renamed or copied may not say which of the markers it has.
        further = [*further, INACTIVE, CLM_INACTIVE]
    with np.errstate(over="ignore"):
        mask = missing.marked(values, [*missing.markers_of(schema), *further])
    return np.asarray((values != values) | (False if mask is None else mask))
