"""The collective load of variables: rank 0 looks them up, and every rank reads its slabs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

from slabio import activity
from slabio.array import DistArray, Split
from slabio.cf.missing import masked
from slabio.engine.collective.reading import read_slab
from slabio.engine.source import (
    TILE_BYTES,
    BlockOrder,
    Source,
    allocate,
    check_fits,
    read,
    share_of_tile,
    tiles,
)
from slabio.geometry.index import Array, Box, Key, cells_of, put, whole
from slabio.geometry.partition import Partition, parse_split
from slabio.labels import Labels
from slabio.loading.catalogs import naming_errors
from slabio.parallel.comm import Comm, Team, team_of
from slabio.schema import Coordinate, own_copy
from slabio.structs import replace
from slabio.views.labelled import Labelled


def load_variables(
    comm: Comm, choose: Callable[[], list[tuple[Labelled, Split]]], path: str
) -> list[DistArray]:
    """Rank 0 finds the labels and the bytes, and every rank reads its slabs. Collective."""
    team = team_of(comm)

    def prepare() -> list[tuple[Source, Labels, tuple[int, ...]]]:
        with naming_errors(path):
            chosen = [(v, parse_split(split, v.source.schema.dims)) for v, split in choose()]
        prepared, known = [], dict[Source, Coordinate]()
        for variable, axes in chosen:
            schema = variable.source.schema
            if schema.nbytes > TILE_BYTES:  # Before the chunks are looked up, which may take long.
                check_fits(team.balanced(schema.shape, axes).local_shape(0), schema.dtype)
            coords = variable.read_coords(known)
            prepared.append((variable.located(), Labels.of(variable.name, schema, coords), axes))
        return prepared

    arrays, prepared = [], team.from_root(prepare)
    sources = [source for source, _, _ in prepared]
    partitions = [team.balanced(source.schema.shape, axes) for source, _, axes in prepared]
    if len(prepared) > 1:
        from slabio.engine.strided.records import fetched_together

        slabs = [cells_of(partition.box(team.rank)) for partition in partitions]
        sources = team.agree(partial(fetched_together, list(zip(sources, slabs, strict=True))))
    for (_, labels, _), partition in zip(prepared, partitions, strict=True):
        source = sources.pop(0)  # What it has fetched is freed after its turn.
        if points := team.size > 1 and source.schema.nbytes and source.by_block():
            local = masked(_read_points(team, points, partition), source.schema)
        else:
            local = masked(read_slab(team, source, partition), source.schema)
        if len(prepared) > 1:
            labels = replace(labels, coords={n: _shared(c) for n, c in labels.coords.items()})
        arrays.append(DistArray(local, partition, labels, comm))
    return arrays


def _read_points(team: Team, points: BlockOrder, partition: Partition) -> Array:
    """Return this rank's slab. The ranks take the stored blocks in turn, and pass on the points."""
    source, axis, back = points
    schema = source.schema
    share = min(TILE_BYTES, -(-schema.nbytes // team.size))
    boxes = list(tiles(source, whole(schema.shape), share).boxes())
    slab = team.agree(partial(allocate, partition.local_shape(team.rank), schema.dtype))

    def send(mine: list[Box]) -> dict[int, tuple[list[Key], Array]]:
        shares = {}
        for box in mine:
            tile = read(source, cells_of(box))
            for rank in range(team.size):
                wanted = list(cells_of(cells := partition.box(rank)))
                wanted[axis] = back[cells[axis]]
                shares[rank] = share_of_tile(tile, box, tuple(wanted))
        return {rank: share for rank, share in shares.items() if share[1].size}

    def receive(shares: Mapping[int, tuple[list[Key], Array]]) -> None:
        for places, values in shares.values():
            put(slab, places, values)

    for first in range(0, len(boxes), team.size):
        team.route(partial(send, boxes[first + team.rank :][:1]), receive)
    activity.count("data", schema.nbytes)
    return slab


def _shared(coord: Coordinate) -> Coordinate:
    """Return a coordinate for one of several arrays, through which it cannot change the others'.

    One of several dimensions is as large as the data, so it is made read-only and not copied.
    """
    if coord.values.ndim > 1:
        coord.values.flags.writeable = False
    values = coord.values if coord.values.ndim > 1 else coord.values.copy()
    return replace(coord, values=values, attrs=own_copy(coord.attrs))
