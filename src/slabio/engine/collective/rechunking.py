"""Making sources cheap to read by the units of their targets.

Where the chunks of source and target cross and memory is short, a source is first copied into a
temporary file.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from slabio.engine.collective.schedule import Track, tiles_of
from slabio.engine.source import Source, read_tile, tiles
from slabio.engine.storage.files import FileRef
from slabio.engine.storage.output import Output, Outputs
from slabio.engine.strided.layout import RawLayout
from slabio.engine.strided.sink import RawSink
from slabio.engine.strided.source import RawSource
from slabio.engine.threads import run
from slabio.geometry.grid import Grid, outer_of
from slabio.geometry.index import Array, Box, as_array, cells_of, is_whole, whole
from slabio.parallel.comm import Team
from slabio.parallel.scratch import Scratch

_TOLERATED_AMPLIFICATION = 3.0
"""If the source would be read more often than this, a temporary copy costs less."""


def prepare_sources(
    team: Team, tracks: Sequence[Track], nbytes: int, scratch_file: Callable[[], Output] | None
) -> None:
    """Give each track a source whose chunks are looked up, and suit its tiles. Collective."""
    lazy = [(track, track.source) for track in tracks if track.source is not None and track.cells]

    def look_up(track: Track, source: Source) -> tuple[Source, Grid | None]:
        schema = source.schema
        source = source.located(whole(schema.shape))
        is_in_order = all(map(is_whole, track.placement.order, schema.shape))
        if schema.nbytes <= nbytes or schema.dtype.hasobject or not is_in_order:
            return source, None
        wanted = tiles_of(replace(track, source=source), nbytes, team.size)
        is_wasteful = wanted.amplification(source.grain()) > _TOLERATED_AMPLIFICATION
        return source, wanted if is_wasteful else None

    found = team.from_root(lambda: [look_up(*pair) for pair in lazy]) if lazy else []
    for (track, _), (source, wanted) in zip(lazy, found, strict=True):
        if wanted is not None and scratch_file is not None:
            source = restage(team, source, wanted, nbytes, scratch_file)
        track.source = source


def restage(
    team: Team, source: Source, wanted: Grid, nbytes: int, scratch_file: Callable[[], Output]
) -> Source:
    """Copy `source` to a temporary file laid out for reading the blocks of `wanted`. Collective.

    The copy is cut at the edges of both the source's tiles and `wanted`, so each of its blocks is
    written as one extent and read as one.
    """
    schema = source.schema

    def plan() -> tuple[Grid, RawLayout]:
        stored = tiles(source, whole(schema.shape), nbytes)
        edges = tuple(
            np.unique(np.minimum(np.concatenate([as_array(a), as_array(b)]), n))
            for n, a, b in zip(schema.shape, stored.edges, wanted.edges, strict=True)
        )
        return stored, RawLayout.packed(Grid(schema.shape, edges), schema.dtype)

    stored, layout = team.agree(plan)
    output = team.from_root(scratch_file)

    def copy() -> None:
        sink, scratch = RawSink(output, layout), Scratch()
        with Outputs() as files:
            for number in range(team.rank, math.prod(stored.counts), team.size):
                box = stored.nth_box(number)
                _write_tile(read_tile(source, cells_of(box), scratch), box, sink, files)

    team.agree(copy)
    return team.agree(lambda: RawSource(schema, FileRef.of(output.path), layout))


def _write_tile(tile: Array, box: Box, sink: RawSink, files: Outputs) -> None:
    run(
        lambda unit, scratch: sink.write([(unit, tile[outer_of(unit)])], files, scratch),
        sink.grid.overlaps(cells_of(box)),
    )
