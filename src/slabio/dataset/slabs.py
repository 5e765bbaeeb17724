"""The collective load of variables: rank 0 looks them up, and every rank reads its slabs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from slabio.array import DistArray, Split
from slabio.cf.missing import masked
from slabio.engine.collective.reading import read_slab
from slabio.engine.source import Source, check_fits
from slabio.geometry.index import Array, cells_of
from slabio.geometry.partition import Partition, parse_split
from slabio.labels import Labels
from slabio.loading.catalogs import naming_errors
from slabio.parallel.comm import Comm, Team, team_of
from slabio.schema import Coordinate, own_copy
from slabio.structs import replace
from slabio.views.labelled import Labelled
from slabio.views.points import Points


def load_variables(
    comm: Comm, choose: Callable[[], list[tuple[Labelled, Split]]], path: str
) -> list[DistArray]:
    """Rank 0 finds the labels and the bytes, and every rank reads its slabs. Collective."""
    team = team_of(comm)

    def prepare() -> list[tuple[Source, Labels, tuple[int, ...]]]:
        with naming_errors(path):
            chosen = [(v, parse_split(split, v.source.schema.dims)) for v, split in choose()]
        prepared, known = [], dict[int, Coordinate]()
        for variable, axes in chosen:
            schema = variable.source.schema
            check_fits(team.balanced(schema.shape, axes).local_shape(0), schema.dtype)
            new = {name: c for name, c in variable.coords.items() if id(c) not in known}
            known |= {id(new[n]): c for n, c in replace(variable, coords=new).read_coords().items()}
            coords = {name: known[id(coord)] for name, coord in variable.coords.items()}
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
        local = masked(_read_slab(team, source, partition), source.schema)
        if len(prepared) > 1:
            labels = replace(labels, coords={n: _shared(c) for n, c in labels.coords.items()})
        arrays.append(DistArray(local, partition, labels, comm))
    return arrays


def _read_slab(team: Team, source: Source, partition: Partition) -> Array:
    """Read this rank's slab. Points are read in the order of their chunks, for ranks to share."""
    if team.size == 1 or not isinstance(source, Points) or source.axis in partition.axes:
        return read_slab(team, source, partition)
    in_order, back = source.by_block()
    return read_slab(team, in_order, partition).take(back, source.axis)


def _shared(coord: Coordinate) -> Coordinate:
    """Return a coordinate for one of several arrays, through which it cannot change the others'.

    One of several dimensions is as large as the data, so it is made read-only and not copied.
    """
    if coord.values.ndim > 1:
        coord.values.flags.writeable = False
    values = coord.values if coord.values.ndim > 1 else coord.values.copy()
    return replace(coord, values=values, attrs=own_copy(coord.attrs))
