"""Concatenating sources along an axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from slabio.engine.overlap import overlap
from slabio.engine.source import TILE_BYTES, Source
from slabio.engine.storage.ranges import Access
from slabio.engine.threads import run
from slabio.geometry.grid import Edges, Grid, Span, project
from slabio.geometry.index import Array, Indices, Shape, as_array, as_index
from slabio.schema import Schema

T = TypeVar("T")


@dataclass(eq=False)
class Joined(Source):
    """The concatenation of `parts` along `axis`, where part ``i`` starts at ``edges[i]``."""

    schema: Schema
    parts: Sequence[Source]
    axis: int
    edges: Edges

    def read(self, indices: Indices, out: Array) -> None:
        axis = self.axis
        spans = project(indices[axis], self.edges)

        def read_part(span: Span) -> None:
            inner = (*indices[:axis], as_index(span.inner), *indices[axis + 1 :])
            self.parts[span.block].read(inner, out[(slice(None),) * axis + (span.outer,)])

        read_parts(read_part, spans, out.nbytes, self.parts[spans[0].block].access())

    def access(self) -> Access:
        return self.parts[0].access()

    def suits_tiles(self) -> bool:
        return all(part.suits_tiles() for part in self.parts)

    def file_lengths(self) -> dict[int, Shape]:
        lengths = tuple(n for part in self.parts if (n := part.schema.shape[self.axis]))
        return {self.axis: lengths} if lengths else {}

    def grain(self) -> Grid:
        first = self.parts[0].grain()
        along = np.concatenate(
            [
                block_starts(part, self.axis) + start
                for part, start in zip(self.parts, self.edges, strict=False)
            ]
        )
        edges = list(first.edges)
        edges[self.axis] = np.append(along, self.edges[-1])
        return Grid(self.schema.shape, tuple(edges))


def read_parts(
    read_part: Callable[[T], None], parts: Sequence[T], nbytes: int, access: Access
) -> None:
    """Call `read_part` on each of `parts`, which hold `nbytes` in all.

    Parts of medium size are read in parallel. A large part uses all threads by itself, and with
    tiny ones the threads would only contend for the GIL. Remote parts wait side by side.
    """
    if access.requests and parts:
        tile = min(nbytes // len(parts), TILE_BYTES)
        overlap(lambda part, _: read_part(part), parts, access.requests, buffered=tile)
    elif len(parts) >= 8 and 2**17 <= nbytes // len(parts) <= 2**23:
        run(lambda part, _: read_part(part), parts)
    else:
        for part in parts:
            read_part(part)


def block_starts(part: Source, axis: int) -> Array:
    """Return the cells along `axis` at which the blocks of a source's grain start."""
    length = part.schema.shape[axis]
    if length <= 1:
        return np.zeros(length, np.int64)
    starts = as_array(part.grain().edges[axis])
    return starts[starts < length]
