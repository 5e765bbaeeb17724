"""Chunks in their stored form, which move between files without being decoded."""

from __future__ import annotations

from typing import NamedTuple

from slabio.engine.storage.files import Buffer
from slabio.geometry.grid import BlockIndex
from slabio.geometry.index import Shape


class Encoded(NamedTuple):
    """The stored bytes of a unit, which need only be written."""

    data: Buffer | None
    """None if the unit is not stored, and so reads as the fill value."""

    @property
    def nbytes(self) -> int:
        return 0 if self.data is None else len(self.data)


class ChunkForm(NamedTuple):
    """All that decides how the values of a chunk, or of a shard, are stored."""

    shape: Shape
    encoding: object
    """Equal for equal types, orders of axes and filters."""
    fill: bytes
    """The value of an absent chunk, and of a chunk's cells beyond the end of the array."""
    may_be_absent: bool = True
    """Of a target: whether a chunk that it is not given reads as `fill`."""

    def chunk_at(
        self, box: tuple[range, ...], shape: Shape, target: ChunkForm
    ) -> BlockIndex | None:
        """Return the position of the chunk that is exactly `box`, in an array of `shape`.

        None if there is none, or if its bytes would mean something else in `target`.
        """
        for cells, step, length in zip(box, self.shape, shape, strict=True):
            if cells.start % step or cells.stop != min(cells.start + step, length):
                return None
            if len(cells) < step and self.fill != target.fill:
                return None
        return tuple([cells.start // step for cells, step in zip(box, self.shape, strict=True)])

    def for_target(self, data: Buffer | None, target: ChunkForm) -> Encoded | None:
        """Return a fetched chunk for `target`, or None if it is absent and cannot stay so."""
        stays_absent = target.may_be_absent and self.fill == target.fill
        return Encoded(data) if data is not None or stays_absent else None
