"""Taking a joined variable apart into boxes of the stored variables that it is made of."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from slabio.engine.concatenated import Joined
from slabio.engine.source import Source
from slabio.engine.strided.source import RawSource
from slabio.file_formats.hdf5 import mosaic as virtual
from slabio.file_formats.hdf5.sources import ChunkedDataset, Flushed
from slabio.file_formats.pfb.planes import Planes
from slabio.geometry.cover import HOLE
from slabio.geometry.index import Index, as_array, whole
from slabio.views.mosaic import Mosaic
from slabio.views.reshaped import Expanded, Selected

Ranges: TypeAlias = tuple[range, ...]
Axes: TypeAlias = tuple[int | None, ...]


class Piece(NamedTuple):
    """The cells `origin` of a stored variable, which appear at `place` in the whole."""

    source: Source
    origin: Ranges
    place: Ranges
    axes: Axes
    """For each axis of the whole, that of the source; None for an axis that a stack added."""


@dataclass
class Disassembly:
    """Collects the values of the cells that no piece holds, while it finds the pieces."""

    fills: list[Any] = field(default_factory=list)

    def pieces(self, source: Source) -> list[Piece]:
        cells = _whole(source)
        same: Axes = tuple(range(len(cells)))
        match source:
            case _ if not all(cells):
                return []
            case Flushed():
                return self.pieces(source.inner)
            case Joined():
                return list(self._joined(source, same))
            case Expanded():
                axes = (*same[: source.axis], None, *same[source.axis : -1])
                return _moved(self.pieces(source.base), _whole(source.base), cells, axes)
            case Selected() if all(source.selection.kept):
                return list(self._selected(source, same))
            case Mosaic():
                return list(self._tiles(source, same))
            case virtual.Mosaic():
                return list(self._virtual(source))
            case Planes():
                own = (0, 1, 2) if len(source.planes) > 1 else (1, 2)
                axes = (None,) * (len(cells) - len(own)) + own
                origin = (source.planes, *cells[-2:])
                return _moved(self.pieces(source.block), origin, cells, axes)
        return [Piece(located(source), cells, cells, same)]

    def _joined(self, source: Joined, axes: Axes) -> Iterator[Piece]:
        for part, edges in zip(source.parts, itertools.pairwise(source.edges), strict=True):
            origin = _whole(part)
            place = (*origin[: source.axis], range(*edges), *origin[source.axis + 1 :])
            yield from _moved(self.pieces(part), origin, place, axes)

    def _selected(self, source: Selected, axes: Axes) -> Iterator[Piece]:
        pieces = self.pieces(source.base)
        starts, stops = virtual.corners_of([piece.place for piece in pieces], len(axes))
        for runs in itertools.product(*map(_runs, source.selection.indices)):
            origin, place = zip(*runs, strict=True)
            near = (starts < [r.stop for r in origin]) & (stops > [r.start for r in origin])
            touched = [pieces[number] for number in np.flatnonzero(near.all(axis=1))]
            yield from _moved(touched, origin, place, axes)

    def _tiles(self, source: Mosaic, axes: Axes) -> Iterator[Piece]:
        tiles = [self.pieces(tile) for tile in source.tiles]
        for block, supplier in np.ndenumerate(source.cover.suppliers):
            if supplier == HOLE:
                self.fills.append(source.fill)
                continue
            origin, place = list(_whole(source)), list(_whole(source))
            for number, axis in enumerate(source.axes):
                start, stop = source.cover.edges[number][block[number] :][:2].tolist()
                corner = source.starts[supplier][number]
                origin[axis], place[axis] = range(start - corner, stop - corner), range(start, stop)
            yield from _moved(tiles[supplier], origin, place, axes)

    def _virtual(self, source: virtual.Mosaic) -> Iterator[Piece]:
        covered = sum(np.prod([len(cells) for cells in part.place]) for part in source.parts)
        if covered < np.prod(source.schema.shape):
            self.fills.append(source.fill)
        for part in source.parts:
            is_aligned = list(map(len, part.origin)) == list(map(len, part.place))
            own = {axis: inner for inner, axis in part.axes.items()}
            axes = tuple(axis if is_aligned else own.get(axis) for axis in range(len(part.place)))
            yield from _moved(self.pieces(part.source), part.origin, part.place, axes)


def located(source: Source) -> Source:
    """The source with the addresses of all its values, where finding them needs its file."""
    if isinstance(source, RawSource) and type(source) is not RawSource:
        with source.file.open() as reader:
            return RawSource(source.schema, source.file, source.layout_for(reader, _whole(source)))
    return source.located(_whole(source)) if isinstance(source, ChunkedDataset) else source


def _whole(source: Source) -> Ranges:
    return whole(source.schema.shape)


def _runs(index: Index) -> list[tuple[range, range]]:
    """The runs of consecutive cells in an index, each with its positions there."""
    cells = as_array(index)
    cuts = [0, *(np.flatnonzero(np.diff(cells) != 1) + 1).tolist(), len(cells)]
    return [(range(cells[a], cells[b - 1] + 1), range(a, b)) for a, b in itertools.pairwise(cuts)]


def _moved(
    pieces: Iterable[Piece], origin: Sequence[range], place: Sequence[range], axes: Axes
) -> list[Piece]:
    """The pieces of an array whose cells `origin` appear at `place` in another, with `axes`."""
    moved = []
    for piece in pieces:
        kept = [
            range(max(a.start, b.start), min(a.stop, b.stop))
            for a, b in zip(piece.place, origin, strict=True)
        ]
        if not all(kept):
            continue
        cells = list(piece.origin)
        for inner, old, new in zip(piece.axes, piece.place, kept, strict=True):
            if inner is not None:
                cells[inner] = _shifted(new, cells[inner].start - old.start)
        target = tuple(
            to if axis is None else _shifted(kept[axis], to.start - origin[axis].start)
            for to, axis in zip(place, axes, strict=True)
        )
        inner_axes = tuple(None if axis is None else piece.axes[axis] for axis in axes)
        moved.append(Piece(piece.source, tuple(cells), target, inner_axes))
    return moved


def _shifted(cells: range, distance: int) -> range:
    return range(cells.start + distance, cells.stop + distance)
