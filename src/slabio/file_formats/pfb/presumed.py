"""Files of a series that are taken to have the subgrids of the file before.

A run on thousands of ranks scatters as many headers over each file, and one cell's series needs
only one of them. If two files start alike and have the same size, their subgrids have as many
cells in all. If those of one do not overlap, then in an intact file neither do the other's. So a
header that lies where it is expected is the only one that describes its cells.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from slabio.engine.readcache.holding import Holding
from slabio.engine.source import Source
from slabio.engine.storage.ranges import RangeReader
from slabio.engine.strided.layout import RawLayout
from slabio.engine.strided.source import RawSource
from slabio.file_formats.pfb.headers import SUBGRID_HEADER, VALUE, Headers, layout_of, read_headers
from slabio.geometry.index import Indices, are_ranges

_PLACE_BYTES = 24
"""A subgrid's header starts with its corner and shape. The rest has no effect."""


def unchecked_extents(headers: Headers) -> list[tuple[int, int]]:
    """Return the byte ranges that need not match when the next file is compared with this one."""
    extents = [(s.offset, s.records * VALUE.itemsize) for s in headers.subgrids]
    if sum(s.records for s in headers.subgrids) > math.prod(headers.shape):
        return extents
    return [(extents[0][0], sum(extents[-1]) - extents[0][0])]


@dataclass(eq=False)
class Presumed(RawSource):
    """A read checks the headers of its own subgrids. If one differs, all are read anew."""

    headers: Headers

    def held(self, holding: Holding) -> Source:
        return self  # The kernel would not check the headers.

    def layout_for(self, reader: RangeReader, indices: Indices) -> RawLayout:
        find = _touched_lately if are_ranges(indices) else _touched
        if reader.holds(*find(self.layout, self.headers, indices)):
            return self.layout
        return layout_of(read_headers(reader, self.file.size), reader.path)


def _touched(
    layout: RawLayout, headers: Headers, indices: Indices
) -> tuple[list[int], list[bytes]]:
    """Where the headers of the subgrids with these cells are expected, and how they start."""
    blocks = ([span.block for span in spans] for spans in layout.grid.project(indices))
    numbers = np.searchsorted(headers.offsets, layout.offsets[np.ix_(*blocks)], "right") - 1
    subgrids = [headers.subgrids[number] for number in np.unique(numbers).tolist()]
    return [s.offset - SUBGRID_HEADER.size for s in subgrids], [
        SUBGRID_HEADER.pack(*s.corner[::-1], *s.shape[::-1], 0, 0, 0)[:_PLACE_BYTES]
        for s in subgrids
    ]


_touched_lately: Callable[..., tuple[list[int], list[bytes]]] = functools.lru_cache(8)(_touched)
