"""The collective load of variables: rank 0 looks them up, and every rank reads its slabs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial

from slabio import activity
from slabio.array import DistArray, Split
from slabio.cf.missing import masked
from slabio.engine.collective.reading import SlabRead, read_slab
from slabio.engine.overlap import overlapped_map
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
from slabio.parallel.scratch import Scratch
from slabio.schema import Coordinate, own_copy
from slabio.structs import replace
from slabio.views.labelled import Labelled

_FEW_BLOCKS = 64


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
    begun: dict[int, SlabRead] = {}
    if len(prepared) > 1:
        from slabio.engine.strided.records import fetched_array, fetched_together

        slabs = [cells_of(partition.box(team.rank)) for partition in partitions]
        sources = team.agree(partial(fetched_together, list(zip(sources, slabs, strict=True))))
        begun = team.agree(partial(_begin_remote_reads, team, sources, partitions))
    for number, ((_, labels, _), partition) in enumerate(zip(prepared, partitions, strict=True)):
        source = sources.pop(0)  # What it has fetched is freed after its turn.
        if number in begun:
            local = begun.pop(number).finish(Scratch())
        elif points := team.size > 1 and source.schema.nbytes and source.by_block():
            local = _read_points(team, points, partition)
        else:
            out = fetched_array(source) if len(prepared) > 1 else None
            local = read_slab(team, source, partition, out)
        if len(prepared) > 1:
            labels = replace(labels, coords={n: _shared(c) for n, c in labels.coords.items()})
        arrays.append(DistArray(masked(local, source.schema), partition, labels, comm))
    return arrays


def _begin_remote_reads(
    team: Team, sources: list[Source], partitions: list[Partition]
) -> dict[int, SlabRead]:
    """Read side by side the remote variables that are too small to keep the connections busy."""
    reads, requests = {}, 1
    for number, source in enumerate(sources):
        is_small = source.access().requests and source.schema.nbytes <= TILE_BYTES
        if is_small and not source.by_block() and math.prod(source.grain().counts) <= _FEW_BLOCKS:
            reads[number] = SlabRead(team, source, partitions[number], ahead=True)
            requests = source.access().requests or 1
    overlapped_map(SlabRead.read, reads.values(), requests)
    return reads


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
