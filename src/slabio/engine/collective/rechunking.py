"""Making sources cheap to read by the units of their targets.

Where the chunks of source and target cross and memory is short, a source is first copied into a
temporary file.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from slabio.engine.collective.schedule import ROUND_BYTES, Placement, Track, tiles_of
from slabio.engine.graphs import Computed
from slabio.engine.source import Source, tiles
from slabio.engine.storage.files import FileRef
from slabio.engine.storage.output import Output, Outputs
from slabio.engine.strided.layout import RawLayout
from slabio.engine.strided.sink import RawSink
from slabio.engine.strided.source import RawSource
from slabio.geometry.grid import Grid
from slabio.geometry.index import as_array, compose, is_whole, lengths, whole
from slabio.parallel.comm import Team
from slabio.structs import replace

_TOLERATED_AMPLIFICATION = 3.0
"""If the source would be read more often than this, a temporary copy costs less."""


def prepare_sources(
    team: Team, tracks: Sequence[Track], nbytes: int, scratch_file: Callable[[], Output] | None
) -> dict[Track, Track]:
    """Look up the chunks of the tracks' sources, and choose their tiles. Collective.

    Return the tracks whose sources must be copied first, each with the track that writes the copy.
    """
    lazy = [
        track
        for track in tracks
        if track.source is not None and track.cells and not track.is_located
    ]

    def look_up() -> list[tuple[Source, Output | None]]:
        found = []
        for track in lazy:
            assert track.source is not None
            track.source = source = track.source.located(whole(track.source.schema.shape))
            needs_copy = scratch_file and _is_wasteful(_fitted(replace(track)), nbytes, team.size)
            found.append((source, scratch_file() if scratch_file and needs_copy else None))
        return found

    def choose() -> dict[Track, Track]:
        copies = {}
        for track, (source, output) in zip(lazy, found, strict=True):
            track.source = source
            _fitted(track)
            if output is not None:
                copies[track] = _copy_of(track, output, nbytes, team.size)
            elif isinstance(track.source, Computed):
                track.tiles = _tiles_for_graph(track, nbytes, team.size)
        return copies

    if not lazy:
        return {}
    found = team.from_root(look_up)
    return team.agree(choose)


def read_from_copies(team: Team, copies: dict[Track, Track], files: Outputs) -> None:
    """Once the copies are written, make them the sources of their tracks. Collective."""
    sinks = {t: copy.sink for t, copy in copies.items() if isinstance(copy.sink, RawSink)}

    def take() -> None:
        for track, sink in sinks.items():
            assert track.source is not None
            track.source = RawSource(track.source.schema, FileRef.of(sink.output.path), sink.layout)

    team.agree(partial(files.release, [sink.output for sink in sinks.values()]))
    team.agree(take)


def _fitted(track: Track) -> Track:
    """Let a track's graph pick the cells to write, and its units end at the graph's blocks."""
    if isinstance(track.source, Computed):
        target = track.placement.target
        track.source = track.source.part(track.placement.order)
        track.placement = Placement(target, whole(lengths(target)))
        for axis, edges in enumerate(track.source.grain().edges):
            track.sink.cut_at(axis, as_array(compose(target[axis], as_array(edges)[:-1])))
    return track


def _is_wasteful(track: Track, nbytes: int, ranks: int) -> bool:
    """Tell whether to copy a source first, as a graph is if its target must be written in order."""
    assert track.source is not None
    schema, grain = track.source.schema, track.source.grain()
    if isinstance(track.source, Computed):
        return track.is_ordered or _snapped(track, nbytes) is None
    if track.source.by_block() and not schema.dtype.hasobject:
        # Copying a few points costs nothing beside decoding their chunks.
        return ranks > 1 or tiles_of(track, nbytes, ranks).amplification(grain) > 1
    is_in_order = all(map(is_whole, track.placement.order, schema.shape))
    if schema.nbytes <= nbytes or schema.dtype.hasobject or not is_in_order:
        return False
    return tiles_of(track, nbytes, ranks).amplification(grain) > _TOLERATED_AMPLIFICATION


def _snapped(track: Track, nbytes: int) -> Grid | None:
    """Return the blocks of a graph with their edges moved to those of the units.

    None if that makes them larger than `nbytes`, and far larger than either blocks or units.
    """
    assert track.source is not None
    units, blocks, edges = track.grid.within(track.placement.target), track.source.grain(), []
    for n, fine, wanted in zip(units.shape, units.edges, blocks.edges, strict=True):
        allowed = np.minimum(as_array(fine), n)
        edges.append(np.unique(allowed[np.searchsorted(allowed, wanted)]))
    snapped = Grid(units.shape, tuple(edges))
    cells, *given = (math.prod(grid.largest_block) for grid in (snapped, units, blocks))
    return snapped if cells <= max(nbytes // track.itemsize, 4 * max(given)) else None


def _tiles_for_graph(track: Track, nbytes: int, ranks: int) -> Grid:
    """Return tiles of whole units, each from few blocks, and small enough to share out."""
    if (snapped := _snapped(track, nbytes)) is None:
        return tiles_of(track, nbytes, ranks)
    most = min(nbytes, ROUND_BYTES) // track.itemsize
    if math.prod(snapped.largest_block) <= most:
        return snapped
    return _cut_at_both(snapped, track.grid.within(track.placement.target).coarsened(most))


def _copy_of(track: Track, output: Output, nbytes: int, ranks: int) -> Track:
    """Return the track that copies a source into `output`.

    The copy is cut at the edges of the tiles in which it is written, and of those in which it is
    read, so each of its blocks is written as one extent and read as one.
    """
    source = track.source
    assert source is not None
    cells, dtype = whole(source.schema.shape), source.schema.dtype
    track.tiles = tiles_of(track, nbytes, ranks)
    if points := source.by_block():
        order = list(track.placement.order)
        order[points.axis] = compose(points.back, order[points.axis])
        track.placement = Placement(track.placement.target, tuple(order))
        source, nbytes = points.source, min(nbytes, -(-source.schema.nbytes // ranks))
    stored = source.grain() if isinstance(source, Computed) else tiles(source, cells, nbytes)
    sink = RawSink(output, RawLayout.packed(_cut_at_both(stored, track.tiles), dtype))
    return Track(track.name, sink, Placement(cells, cells), dtype, source=source, tiles=stored)


def _cut_at_both(first: Grid, second: Grid) -> Grid:
    edges = (
        np.unique(np.minimum(np.concatenate([as_array(a), as_array(b)]), n))
        for n, a, b in zip(first.shape, first.edges, second.edges, strict=True)
    )
    return Grid(first.shape, tuple(edges))
