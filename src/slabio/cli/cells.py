"""Scanning a variable's cells tile by tile on all ranks, and telling which are missing."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from slabio.cli.output import Progress
from slabio.engine.source import TILE_BYTES, Source, read
from slabio.file_formats.conventions import DEFAULT_FILLS
from slabio.file_formats.grid_attributes import undeclared_markers
from slabio.geometry.grid import Grid
from slabio.geometry.index import Array, Box, cells_of, whole
from slabio.parallel.comm import Steps
from slabio.schema import Schema
from slabio.views.cf import Packing

T = TypeVar("T")

# Tiles grow up to this where two sources are chunked differently, to spare reading chunks twice.
_LARGEST_TILE = 64 * 2**20


class TileScanner:
    """One pass over `sources`, which count towards the progress as they are scanned."""

    def __init__(self, steps: Steps, sources: Iterable[Source], progress: Progress) -> None:
        self._steps, self._progress = steps, progress
        self._done, self._total = 0, sum(source.schema.nbytes for source in sources)

    def scan(
        self, sources: Sequence[Source], measure: Callable[[Box, list[Array]], T]
    ) -> Iterator[T]:
        """Yield on every rank `measure` of each tile of equally shaped sources. Collective.

        The tiles do not depend on the number of ranks, so neither does the rounding of a sum.
        """
        steps, shape = self._steps, sources[0].schema.shape
        if not math.prod(shape):
            return
        located = steps.from_root(lambda: [source.located(whole(shape)) for source in sources])
        tiles = steps.agree(partial(_tiles, located))
        count, start = math.prod(tiles.counts), self._done
        nbytes = sum(source.schema.nbytes for source in sources)

        def work(number: int) -> list[T]:
            if number >= count:
                return []
            box = tiles.nth_box(number)
            return [measure(box, [read(source, cells_of(box)) for source in located])]

        for first in range(0, count, steps.size):
            for results in steps.from_all(partial(work, first + steps.rank)):
                yield from results
            self._done = start + nbytes * min(first + steps.size, count) // count
            self._progress(self._done, self._total)


def _tiles(sources: Sequence[Source]) -> Grid:
    itemsize = max(8, *(source.schema.dtype.itemsize for source in sources))
    tiles = sources[0].grain()
    for other in sources[1:]:
        tiles = tiles.covering(other.grain().largest_block, _LARGEST_TILE // itemsize)
    return tiles.coarsened(max(TILE_BYTES // itemsize, 1))


def markers_of(schema: Schema, further: Sequence[float]) -> tuple[Any, ...]:
    """Return the values, besides NaN, that mark a missing cell in a decoded variable."""
    packing = Packing.of(schema, "")
    is_netcdf_float = schema.dtype in (np.float32, np.float64)
    return (
        *(packing.missing if packing else ()),
        *([DEFAULT_FILLS["f4"]] if is_netcdf_float else ()),
        *undeclared_markers(schema),
        *further,
    )


def is_missing(values: Array, markers: Sequence[Any]) -> Array:
    missing = np.asarray(values != values)
    with np.errstate(over="ignore"):
        for marker in markers:
            missing |= values == marker
    return missing
