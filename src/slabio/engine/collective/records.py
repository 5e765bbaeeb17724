"""Variables that take turns in a file, record by record, as in classic netCDF.

Written one by one, each would cost a system call for every record. So where the records are short,
the variables are put together in memory, and written as one array of whole records.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from slabio.engine.collective.schedule import ROUND_BYTES, Placement, Track
from slabio.engine.graphs import Computed
from slabio.engine.source import MemorySource, Source, read
from slabio.engine.strided.layout import RawLayout
from slabio.engine.strided.sink import RawSink
from slabio.geometry.grid import Grid
from slabio.geometry.index import Array, Indices, Shape, is_whole, lengths, whole
from slabio.geometry.partition import Partition
from slabio.schema import Schema, default_dims
from slabio.structs import dataclass, replace

_SHORT = 2**16
"""Variables are put together if their average part of a record has fewer bytes than this."""
_IN_CACHE = 2**19
"""The bytes of records that are filled at a time."""


class _Field(NamedTuple):
    source: Source
    convert: Callable[[Array], Array] | None
    offset: int
    """Of its first cell, within the record."""
    layout: RawLayout


@dataclass(eq=False)
class _Records(Source):
    """An array of whole records. `blank` is one with only its padding."""

    schema: Schema
    fields: Sequence[_Field]
    blank: bytes

    def read(self, indices: Indices, out: Array) -> None:
        rows, size = out if out.flags.c_contiguous else np.empty_like(out), len(self.blank)
        values = [
            read(f.source, (*indices, *whole(f.source.schema.shape[1:]))) for f in self.fields
        ]
        places = [
            np.ndarray(part.shape, f.layout.dtype, rows, f.offset, f.layout.largest_strides)
            for f, part in zip(self.fields, values, strict=True)
        ]
        is_padded = sum(place[0].nbytes for place in places) < size
        for start in range(0, len(rows), step := max(_IN_CACHE // size, 1)):
            some = slice(start, start + step)
            if is_padded:
                rows[some] = np.void(self.blank)
            for field, place, part in zip(self.fields, places, values, strict=True):
                place[some] = part[some] if field.convert is None else field.convert(part[some])
        if rows is not out:
            out[...] = rows

    def located(self, indices: Indices) -> Source:
        sources = [f.source.located(whole(f.source.schema.shape)) for f in self.fields]
        fields = [f._replace(source=s) for f, s in zip(self.fields, sources, strict=True)]
        return replace(self, fields=fields)


def as_records(
    tracks: Sequence[Track], blocks: Mapping[str, Array]
) -> tuple[Sequence[Track], Mapping[str, Array]]:
    """Return the tracks and their values, with one for all that share short records. Local."""
    sinks = {t: t.sink for t in tracks if isinstance(t.sink, RawSink) and t.sink.records}
    if len(sinks) < 2 or not _can_join(sinks):
        return tracks, blocks
    first, sink = next(iter(sinks.items()))
    assert sink.records is not None
    start, blank, _ = sink.records
    dtype, rows = np.dtype((np.void, len(blank))), first.placement.target[0]
    sources = [track.source or _held(track.values_in(blocks)) for track in sinks]
    fields = [
        _Field(source, track.convert, own.layout.offsets.item() - start, own.layout)
        for source, (track, own) in zip(sources, sinks.items(), strict=True)
    ]
    schema = Schema(fields[0].source.schema.shape[:1], dtype, ("record",), chunks=_depth(sinks))
    source = _Records(schema, fields, blank)
    joined = Track(
        first.name,
        RawSink(sink.output, RawLayout.single(sink.layout.grid.shape[:1], dtype, start)),
        Placement((rows,), whole([len(rows)])),
        dtype,
        stored_itemsize=dtype.itemsize,
    )
    if (slabs := first.partition) is not None:
        joined.partition = Partition(Grid(slabs.shape[:1], slabs.grid.edges[:1]), (0,), slabs.ranks)
    else:
        joined.source, joined.is_located = source, not any(track.source for track in sinks)
    values = {first.name: read(source)} if slabs is not None else {}
    return [*(track for track in tracks if track not in sinks), joined], {**blocks, **values}


def _can_join(sinks: Mapping[Track, RawSink]) -> bool:
    """Tell whether the tracks fill the same short records, and ranks hold the same ones of each."""
    first, sink = next(iter(sinks.items()))
    assert sink.records is not None
    size, rows = len(sink.records.blank), first.placement.target[0]
    splits = {t.partition and (t.partition.axes, *t.partition.key[2:]) for t in sinks}
    return (
        len(sinks) == sink.records.variables
        and size < _SHORT * len(sinks)
        and len(rows) > 1
        and size * _depth(sinks)[0] <= ROUND_BYTES
        and len(splits) == 1
        and (first.partition is None or first.partition.axes == (0,))
        and all(
            not isinstance(track.source, Computed)
            and isinstance(target := track.placement.target[0], range)
            and isinstance(rows, range)
            and target == rows
            and all(map(is_whole, track.placement.target[1:], sink.layout.grid.shape[1:]))
            and all(map(is_whole, track.placement.order, lengths(track.placement.target)))
            for track, sink in sinks.items()
        )
    )


def _depth(sinks: Mapping[Track, RawSink]) -> Shape:
    """Return the most records that one chunk of a source spans."""
    chunks = [track.source.schema.chunks for track in sinks if track.source is not None]
    return (max((shape[0] for shape in chunks if shape), default=1),)


def _held(values: Array) -> Source:
    return MemorySource(Schema(values.shape, values.dtype, default_dims(values.ndim)), values)
