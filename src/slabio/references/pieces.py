"""Taking a joined variable apart into boxes of the stored variables that it is made of."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from slabio.engine.composite import Axes, Composite, Part, Ranges
from slabio.engine.source import Source
from slabio.engine.strided.source import RawSource
from slabio.file_formats.hdf5.sources import ChunkedDataset, Flushed
from slabio.file_formats.pfb.planes import Planes
from slabio.geometry.index import Index, as_array, whole
from slabio.views.labelled import Selected

Piece = Part


def stored_parts(source: Source, fills: list[Any]) -> list[Part]:
    """Return a variable as boxes of stored variables. `fills` gains the values between them."""
    cells = whole(source.schema.shape)
    same: Axes = tuple(range(len(cells)))
    match source:
        case _ if not all(cells):
            return []
        case Flushed():
            return stored_parts(source.inner if hasattr(source, "inner") else source.base, fills)
        case Composite():
            fills += [source.fill] if source.holes else []
            return [
                found
                for part in source.parts
                for box in part.owned or [part.place]
                for found in _moved(stored_parts(part.source, fills), _within(part, box))
            ]
        case Selected() if all(source.selection.kept):
            return list(_selected(source, stored_parts(source.base, fills), same))
        case Planes():
            own = (0, 1, 2) if len(source.planes) > 1 else (1, 2)
            axes = (None,) * (len(cells) - len(own)) + own
            part = Part(
                source.base if hasattr(source, "base") else source.block,
                (source.planes, *cells[-2:]),
                cells,
                axes,
            )
            return _moved(stored_parts(part.source, fills), part)
    return [Part(located(source), cells, cells, same)]


def _selected(source: Selected, parts: Sequence[Part], axes: Axes) -> Iterator[Part]:
    corners = np.array([[(r.start, r.stop) for r in part.place] for part in parts])
    starts, stops = corners.reshape(-1, len(axes), 2).transpose(2, 0, 1)
    for runs in itertools.product(*map(_runs, source.selection.indices)):
        origin, place = zip(*runs, strict=True)
        near = (starts < [r.stop for r in origin]) & (stops > [r.start for r in origin])
        touched = [parts[number] for number in np.flatnonzero(near.all(axis=1))]
        yield from _moved(touched, Part(source.base, origin, place, axes))


def located(source: Source) -> Source:
    """The source with the addresses of all its values, where finding them needs its file."""
    cells = whole(source.schema.shape)
    if isinstance(source, RawSource) and type(source) is not RawSource:
        with source.file.open() as reader:
            return RawSource(source.schema, source.file, source.layout_for(reader, cells))
    return source.located(cells) if isinstance(source, ChunkedDataset) else source


def _runs(index: Index) -> list[tuple[range, range]]:
    """The runs of consecutive cells in an index, each with its positions there."""
    cells = as_array(index)
    cuts = [0, *(np.flatnonzero(np.diff(cells) != 1) + 1).tolist(), len(cells)]
    return [(range(cells[a], cells[b - 1] + 1), range(a, b)) for a, b in itertools.pairwise(cuts)]


def _within(part: Part, box: Ranges) -> Part:
    """Return what a part supplies of a box inside its place."""
    origin = list(part.origin)
    for own, old, new in zip(part.axes, part.place, box, strict=True):
        if own is not None:
            origin[own] = _shifted(new, origin[own].start - old.start)
    return Part(part.source, tuple(origin), box, part.axes)


def _moved(parts: Iterable[Part], outer: Part) -> list[Part]:
    """Return the `parts` of the source of `outer` as parts of the array that `outer` lies in."""
    moved = []
    for part in parts:
        pairs = zip(part.place, outer.origin, strict=True)
        if all(kept := tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)):
            place = tuple(
                to if axis is None else _shifted(kept[axis], to.start - outer.origin[axis].start)
                for to, axis in zip(outer.place, outer.axes, strict=True)
            )
            axes = tuple(None if axis is None else part.axes[axis] for axis in outer.axes)
            moved.append(Part(part.source, _within(part, kept).origin, place, axes))
    return moved


def _shifted(cells: range, distance: int) -> range:
    return range(cells.start + distance, cells.stop + distance)
