"""Reading several variables in one pass where they alternate in a file, record by record.

Classic netCDF stores the first step of every variable, then the second, and so on. If steps are
short, reading one variable takes a call for each step, or passes over all the other variables.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from slabio.engine.native import kernels
from slabio.engine.source import Source, View, allocate
from slabio.engine.storage.ranges import File
from slabio.engine.strided.source import RawSource
from slabio.engine.threads import run
from slabio.errors import FileChangedError
from slabio.geometry.index import Array, Indices, Shape, are_runs, as_key, lengths, shift, view
from slabio.parallel.scratch import Scratch
from slabio.schema import Schema
from slabio.structs import dataclass

_TILE = 2**20


class _Member(NamedTuple):
    """A box of a variable whose first axis counts the records."""

    source: RawSource
    box: tuple[range, ...]
    strides: Shape
    start: int
    stop: int
    """The extent of the box's first record."""


@dataclass(eq=False)
class _Fetched(View):
    """A source of which one box has been read already."""

    schema: Schema
    base: Source
    box: tuple[range, ...]
    values: Array

    def read(self, indices: Indices, out: Array) -> None:
        if out is self.values:  # See `fetched_array`.
            return
        pairs = list(zip(indices, self.box, strict=True))
        if are_runs(indices) and all(i[0] in held and i[-1] in held for i, held in pairs):
            out[...] = self.values[tuple(as_key(shift(i, -held.start)) for i, held in pairs)]
        else:
            self.base.read(indices, out)


def fetched_together(reads: Sequence[tuple[Source, Indices]]) -> list[Source]:
    """Return the sources, having read the given cells of those that are best read in one pass."""
    sources = [source for source, _ in reads]
    groups: dict[tuple[File, range, int], dict[int, _Member]] = defaultdict(dict)
    for number, (source, indices) in enumerate(reads):
        if (member := _member(source, indices)) is not None:
            groups[member.source.file, member.box[0], member.strides[0]][number] = member
    for group in groups.values():
        with suppress(FileChangedError):  # The sources' own reads follow a growing file, or raise.
            for number, fetched in zip(group, _fetch(list(group.values())), strict=False):
                sources[number] = _over(sources[number], fetched)
    return sources


def fetched_array(source: Source) -> Array | None:
    """Return the fetched cells of a source, if its read of them may have that array as `out`.

    That saves a copy. It is so unless a view moves the cells or changes their type.
    """
    dtype = source.schema.dtype
    while isinstance(source, View) and type(source).base_indices is View.base_indices:
        if isinstance(source, _Fetched):
            return source.values if source.values.dtype == dtype else None
        source = source.base
    return None


def _member(source: Source, indices: Indices) -> _Member | None:
    while isinstance(source, View) and all(map(len, indices)):
        indices, source = source.base_indices(indices), source.base
    if type(source) is not RawSource or source.layout.offsets.size != 1:
        return None
    if not (indices and are_runs(indices) and all(map(len, indices))):
        return None
    strides = source.layout.largest_strides
    start = source.layout.offsets.item() + sum(map(int.__mul__, [i[0] for i in indices], strides))
    last = sum(map(int.__mul__, [len(index) - 1 for index in indices[1:]], strides[1:]))
    return _Member(source, indices, strides, start, start + last + source.layout.dtype.itemsize)


def _over(source: Source, fetched: Source) -> Source:
    """Return the same views, with `fetched` in place of the innermost source."""
    return source.with_base(_over(source.base, fetched)) if isinstance(source, View) else fetched


def _fetch(members: list[_Member]) -> list[Source]:
    """Read the members in one pass. Return none if separate reads would cost about as much."""
    file, count, stride = members[0].source.file, len(members[0].box[0]), members[0].strides[0]
    first = min(member.start for member in members)
    width = max(member.stop for member in members) - first
    wanted = [member.stop - member.start for member in members]
    separately = sum(min(size + file.access.gap, stride) for size in wanted)
    if count < 2 or width > stride or separately < 2 * (stride + 2 * sum(wanted)):
        return []
    results = [allocate(lengths(member.box), member.source.schema.dtype) for member in members]
    step = math.ceil(_TILE / stride)

    def read_tile(record: int, scratch: Scratch) -> None:
        rows = min(step, count - record)
        data = scratch.bytes("records", (rows - 1) * stride + width)
        reader.read_into(data, first + record * stride)
        copies: list[kernels.Copy] = []
        for member, result in zip(members, results, strict=True):
            place, dtype = view(result, [slice(record, record + rows)]), member.source.layout.dtype
            cells = np.ndarray(place.shape, dtype, data, member.start - first, member.strides)
            copies.append((place, None, cells, None))
        kernels.copy_all(copies)

    with file.open() as reader:
        run(read_tile, range(0, count, step), nbytes=count * stride, workers=file.access.requests)
    return [
        _Fetched(member.source.schema, member.source, member.box, result)
        for member, result in zip(members, results, strict=True)
    ]
