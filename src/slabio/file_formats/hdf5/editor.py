"""Letting HDF5 change a file without ever leaving it half-changed.

HDF5 has no journal, but h5py can work on a Python file object, which shows us every write.
"""

from __future__ import annotations

import io
import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import h5py
import numpy as np

from slabio.engine.commit.transaction import Stage
from slabio.engine.storage.output import Output, OutputFile
from slabio.file_formats.hdf5.access import refuse_other_writers

_IN_MEMORY = 4 * 2**20
_PIECE = 2**20


class _HeldExtent(NamedTuple):
    start: int
    stop: int
    position: int
    """The offset of its new bytes in the spool file."""


class HeldWrites:
    """Pending writes, as disjoint extents. Beyond 4 MiB their bytes spill to a temporary file."""

    def __init__(self, folder: str | None) -> None:
        self._extents: list[_HeldExtent] = []
        self._folder, self._end = folder, 0

    @cached_property
    def _spool(self) -> Any:
        import tempfile  # A new file holds nothing back.

        return tempfile.SpooledTemporaryFile(_IN_MEMORY, dir=self._folder)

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
                self._touching(offset, stop).start, _HeldExtent(offset, stop, position)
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
                _HeldExtent(stop, last.stop, last.position + stop - last.start),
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
        if "_spool" in vars(self):
            self._spool.close()

    def _touching(self, start: int, stop: int) -> slice:
        return slice(
            bisect_right(self._extents, start, key=attrgetter("stop")),
            bisect_left(self._extents, stop, key=attrgetter("start")),
        )


# Files stay readable by HDF5 1.8, unless they use newer features already.
_VERSIONS = ("v108", "latest")


class Overlay(io.RawIOBase):
    """The file as HDF5 sees it. Writes over old bytes are held back until `finish`.

    So a file is inconsistent only during the last moment of an update, when the undo log covers it.
    """

    def __init__(self, file: OutputFile) -> None:
        self.begin(file)
        self.size, self._position = self._kept, 0
        """The size of the file as HDF5 sees it."""
        self._token = os.urandom(16)
        self._placeholder = np.frombuffer(self._token, np.uint8)
        self._awaited = -1
        self._reserved = -1
        self.last_read = (-1, 0)
        """The offset and size of what HDF5 read last."""

    def begin(self, file: OutputFile) -> None:
        """Start a transaction. All that `file` holds now counts as old."""
        self.file, self._kept = file, file.output.kept
        self.error: BaseException | None = None
        self._held = HeldWrites(file.output.journal or file.output.deferred or None)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size

    def readinto(self, buffer: Any) -> int:
        out = np.frombuffer(buffer, np.uint8)
        self.last_read = (self._position, len(out))
        try:
            out[self.file.read_some(out, self._position) :] = 0
        except BaseException as error:  # h5py may take it for a missing object; `check` raises.
            self.error = self.error or error
            raise
        self._held.patch(out.data, self._position)
        self._position += len(out)
        return len(out)

    def write(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        offset, size = self._position, len(view)
        self._position += size
        self.size = max(self.size, self._position)
        if size == self._awaited and view[:16] == self._token[:size]:
            self._reserved = offset
        elif self.error is None and size:
            # HDF5 cannot close a file after a failed write, so it is not told; `check` raises.
            try:
                if (old := self._kept - offset) > 0:
                    self._held.write(view[:old], offset)
                    view, offset = view[old:], self._kept
                if view:
                    self.file.write(view, offset)
            except BaseException as error:
                self.error = error
        return size

    def reserve_chunk(self, dataset: Any, corner: tuple[int, ...], size: int) -> int:
        """Have HDF5 allocate and index a chunk of `size` bytes, and return its offset.

        HDF5 is given a placeholder, whose write is recognised and dropped. The rank that owns the
        chunk writes the real bytes.
        """
        offset = self._place(dataset, corner, size)
        if offset < self._kept and dataset.get_create_plist().get_nfilters():
            # Over a chunk of the same size HDF5 leaves the index alone, and with it a filter mask
            # that may say that the old bytes skipped a filter. Another size makes it start afresh.
            self._place(dataset, corner, size + 1)
            offset = self._place(dataset, corner, size)
        self.yield_extent(offset, size)
        return offset

    def _place(self, dataset: Any, corner: tuple[int, ...], size: int) -> int:
        if len(self._placeholder) < size:
            self._placeholder = np.zeros(2 * size, np.uint8)
            self._placeholder[:16] = np.frombuffer(self._token, np.uint8)
        self._awaited, self._reserved = size, -1
        try:
            dataset.write_direct_chunk(corner, self._placeholder[:size])
        finally:
            self._awaited = -1
        self.check()
        if self._reserved < 0:
            raise OSError(f"HDF5 did not place a chunk in {self.file.output.target}")
        return self._reserved

    def yield_extent(self, offset: int, size: int) -> None:
        """Drop HDF5's pending writes to an extent that it has since freed and given to values."""
        if offset < self._kept:
            self._held.forget(offset, offset + size)

    def check(self) -> None:
        """Raise the error of a failed write, which HDF5 was not told of."""
        if self.error is not None:
            raise self.error

    def finish(self) -> None:
        """Write what was held back, once HDF5 has flushed or closed the file."""
        self.check()
        if self.size > self._kept and self.size != self.file.size():
            self.file.truncate(self.size)
        for data, offset in self._held.drain():
            self.file.write(data, offset)
        self.error = OSError("the file is not being updated")  # HDF5's writes are now dropped.
        self._held.close()
        self.file.close()

    def abandon(self) -> None:
        # An earlier error goes too: its traceback could keep HDF5 objects alive past the exit.
        self.error = OSError("the update was abandoned")
        with suppress(OSError):
            self._held.close()
        self.file.abandon()


class Editor:
    """An `h5py.File` on a stage's output: a new file, or an existing one under its undo log."""

    def __init__(self, output: Output, *, track_order: bool = False, **settings: Any) -> None:
        """`settings` are further arguments of `h5py.File`."""
        self.overlay = Overlay(OutputFile(output))
        try:
            self.marks_itself = bool(output.kept) and refuse_other_writers(output.path) >= 3
            """Whether the superblock says that the file is open, which keeps readers out."""
            if output.kept:
                self.h5 = h5py.File(self.overlay, "r+", libver=_VERSIONS, **settings)
            else:
                settings = {"libver": _VERSIONS, **settings}
                self.h5 = h5py.File(self.overlay, "w", track_order=track_order, **settings)
        except BaseException:
            self.overlay.abandon()
            raise

    def finish(self) -> None:
        """Close the file in HDF5, and apply the writes that were held back."""
        self.h5.close()
        self.overlay.finish()

    def flush(self) -> None:
        """Like `finish`, but HDF5 keeps the file open, for the overlay to begin again."""
        self.h5.flush()
        self.overlay.finish()

    def close(self) -> None:
        """Drop whatever is not finished."""
        self.overlay.error = OSError("the update was abandoned")  # HDF5's writes are now dropped.
        with suppress(Exception):
            self.h5.close()
        self.overlay.abandon()


@contextmanager
def editing(stage: Stage) -> Iterator[h5py.File]:
    """Yield the stage's existing file. It is ready for the commit unless the block raises."""
    with closing(Editor(stage.in_place())) as editor:
        try:
            yield editor.h5
        except Exception:
            editor.overlay.check()  # A failed write explains whatever came after it.
            raise
        editor.finish()


@contextmanager
def edit(path: str | os.PathLike[str], wait: float | None = None) -> Iterator[h5py.File]:
    """Change an existing file all-or-nothing, on this process alone, and sync it."""
    with Stage(path, update=True, durable=True, wait=wait) as stage:
        with editing(stage) as h5:
            yield h5
        stage.commit()
