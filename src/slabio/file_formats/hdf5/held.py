"""Buffering writes to a file until they may be applied, in bounded memory."""

from __future__ import annotations

import tempfile
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

_IN_MEMORY = 4 * 2**20
_PIECE = 2**20


class _Extent(NamedTuple):
    start: int
    stop: int
    position: int
    """The offset of its new bytes in the spool file."""


class HeldWrites:
    """Pending writes, as disjoint extents. Beyond 4 MiB their bytes spill to a temporary file."""

    def __init__(self, folder: str | None) -> None:
        self._extents: list[_Extent] = []
        self._spool = tempfile.SpooledTemporaryFile(_IN_MEMORY, dir=folder)  # noqa: SIM115
        self._end = 0

    def write(self, data: memoryview, offset: int) -> None:
        """Hold a write back. It replaces any earlier one to the same bytes."""
        stop = offset + len(data)
        found = self._extents[self._touching(offset, stop)]
        if len(found) == 1 and found[0].start <= offset and stop <= found[0].stop:
            position = found[0].position + offset - found[0].start
        else:
            position, self._end = self._end, self._end + len(data)
            self.forget(offset, stop)
            self._extents.insert(
                self._touching(offset, stop).start, _Extent(offset, stop, position)
            )
        self._spool.seek(position)
        self._spool.write(data)

    def patch(self, buffer: memoryview, offset: int) -> None:
        """Apply the pending writes to `buffer`, which was read from the file at `offset`."""
        for extent in self._extents[self._touching(offset, offset + len(buffer))]:
            start, stop = max(extent.start, offset), min(extent.stop, offset + len(buffer))
            self._spool.seek(extent.position + start - extent.start)
            self._spool.readinto(buffer[start - offset : stop - offset])

    def forget(self, start: int, stop: int) -> None:
        """Drop the pending writes to a byte range."""
        span = self._touching(start, stop)
        if found := self._extents[span]:
            first, last = found[0], found[-1]
            ends = (
                first._replace(stop=start),
                _Extent(stop, last.stop, last.position + stop - last.start),
            )
            self._extents[span] = [extent for extent in ends if extent.start < extent.stop]

    def drain(self) -> Iterator[tuple[bytes, int]]:
        """Remove and yield the pending bytes with their offsets, last in the file first."""
        while self._extents:
            start, stop, position = self._extents.pop()
            for offset in reversed(range(start, stop, _PIECE)):
                self._spool.seek(position + offset - start)
                yield self._spool.read(min(_PIECE, stop - offset)), offset
        self._end = 0

    def close(self) -> None:
        self._spool.close()

    def _touching(self, start: int, stop: int) -> slice:
        return slice(
            bisect_right(self._extents, start, key=attrgetter("stop")),
            bisect_left(self._extents, stop, key=attrgetter("start")),
        )
