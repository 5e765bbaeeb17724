"""Letting HDF5 change a file without ever leaving it half-changed.

HDF5 has no journal, but h5py can work on a Python file object, which shows us every write.
"""

from __future__ import annotations

import io
import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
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
_PIECE, _SMALL_WRITE = 2**20, 2**14
_START, _STOP = attrgetter("start"), attrgetter("stop")


class _HeldExtent(NamedTuple):
    start: int
    stop: int
    data: bytes | range
    """Its new bytes, or their positions in the spill file."""


class HeldWrites:
    """Pending writes, as disjoint extents. Beyond 4 MiB their bytes spill to a temporary file."""

    def __init__(self, folder: str | None) -> None:
        self._extents: list[_HeldExtent] = []
        self._folder, self._nbytes = folder, 0

    @cached_property
    def _spill(self) -> Any:
        import tempfile  # Few updates need it.

        return tempfile.TemporaryFile(dir=self._folder)

    def write(self, data: memoryview, offset: int) -> None:
        """Hold a write back. It replaces any earlier one to the same bytes."""
        span = self._touching(offset, stop := offset + len(data))
        if span.start < span.stop:
            start, end, place = self._extents[span.start]
            if isinstance(place, range) and start <= offset and stop <= end:
                self._spill.seek(place[offset - start])
                self._spill.write(data)
                return
            span = self._cut(span, offset, stop)
        self._nbytes += len(data)
        if self._nbytes <= _IN_MEMORY:
            kept: bytes | range = bytes(data)
        else:
            kept = range(end := self._spill.seek(0, os.SEEK_END), end + self._spill.write(data))
        self._extents.insert(span.start, _HeldExtent(offset, stop, kept))

    def patch(self, buffer: memoryview, offset: int) -> None:
        """Apply the pending writes to `buffer`, which was read from the file at `offset`."""
        for start, _, data in self._extents[self._touching(offset, offset + len(buffer))]:
            part = self._bytes(data[max(offset - start, 0) : offset + len(buffer) - start])
            buffer[max(start - offset, 0) :][: len(part)] = part

    def forget(self, start: int, stop: int) -> None:
        """Drop the pending writes to a byte range."""
        if (span := self._touching(start, stop)).start < span.stop:
            self._cut(span, start, stop)

    def drain(self) -> Iterator[tuple[bytes, int]]:
        """Remove and yield the pending bytes with their offsets, last in the file first."""
        while self._extents:
            start, _, data = self._extents.pop()
            for at in reversed(range(0, len(data), _PIECE)):
                yield self._bytes(data[at : at + _PIECE]), start + at

    def close(self) -> None:
        if "_spill" in vars(self):
            self._spill.close()

    def _bytes(self, data: bytes | range) -> bytes:
        if isinstance(data, bytes):
            return data
        self._spill.seek(data.start)
        return bytes(self._spill.read(len(data)))

    def _touching(self, start: int, stop: int) -> slice:
        extents = self._extents
        return slice(
            bisect_right(extents, start, key=_STOP), bisect_left(extents, stop, key=_START)
        )

    def _cut(self, span: slice, start: int, stop: int) -> slice:
        """Take a byte range out of the extents in `span`, and return the empty span it leaves."""
        first, last = self._extents[span.start], self._extents[span.stop - 1]
        before = _HeldExtent(first.start, start, first.data[: max(start - first.start, 0)])
        after = _HeldExtent(stop, last.stop, last.data[stop - last.start :])
        self._extents[span] = [extent for extent in (before, after) if extent.data]
        return self._touching(start, stop)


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
        self._placeholder = memoryview(self._token)
        self._awaited = -1
        self._reserved = -1
        self.last_read = (-1, 0)
        """The offset and size of what HDF5 read last."""

    def begin(self, file: OutputFile) -> None:
        """Start a transaction. All that `file` holds now counts as old."""
        self.file, self._kept = file, file.output.kept
        self.error: BaseException | None = None
        self._held = HeldWrites(file.output.journal or file.output.deferred or None)
        self._run: bytearray | None = None
        self._run_start = 0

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
            if self.error is None:
                self._write_run()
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
        if self._position > self.size:
            self.size = self._position
        if size == self._awaited and view[:16] == self._token[:size]:
            self._reserved = offset
        elif self.error is None and size:
            # HDF5 cannot close a file after a failed write, so it is not told; `check` raises.
            try:
                if (old := self._kept - offset) > 0:
                    self._held.write(view[:old], offset)
                    view, offset = view[old:], self._kept
                if self._run is not None and size <= _SMALL_WRITE:
                    if offset != self._run_start + len(self._run) or len(self._run) > _PIECE:
                        self._write_run(offset)
                    self._run += view
                elif view:
                    self._write_run()
                    self.file.write(view, offset)
            except BaseException as error:
                self.error = error
        return size

    def combine_writes(self) -> None:
        """Until `finish`, make one write of small ones that follow each other in the file.

        That is for a flush of HDF5's metadata. No rank may write values any more, since a write
        that comes late could land on space that HDF5 has freed and given to them.
        """
        self._run = bytearray()

    def _write_run(self, following: int = 0) -> None:
        """Write the bytes that have been combined, and begin a run at the offset `following`."""
        if self._run:
            self.file.write(self._run, self._run_start)
            self._run = bytearray()
        self._run_start = following

    def reserve_chunks(
        self, dataset: Any, corners: Sequence[Sequence[int]], sizes: Sequence[int]
    ) -> list[int]:
        """Have HDF5 allocate and index chunks of these sizes in bytes, and return their offsets.

        HDF5 is given a placeholder, whose write is recognised and dropped. The rank that owns a
        chunk writes the real bytes.
        """
        if len(self._placeholder) <= (largest := max(sizes, default=0)):
            self._placeholder = np.zeros(2 * largest + 16, np.uint8).data
            self._placeholder[:16] = self._token
        offsets = []
        for corner, size in zip(corners, sizes, strict=True):
            if (offset := self._place(dataset, corner, size)) < self._kept:
                if dataset.get_create_plist().get_nfilters():
                    # Over a chunk of the same size HDF5 leaves the index alone, and with it a mask
                    # that may say that the old bytes skipped a filter. Another size renews both.
                    self._place(dataset, corner, size + 1)
                    offset = self._place(dataset, corner, size)
                self.yield_extent(offset, size)
            offsets.append(offset)
        return offsets

    def _place(self, dataset: Any, corner: Sequence[int], size: int) -> int:
        self._awaited, self._reserved = size, -1
        try:
            dataset.write_direct_chunk(corner, self._placeholder[:size])
        finally:
            self._awaited = -1
        if self._reserved < 0 or self.error is not None:
            raise self.error or OSError(f"HDF5 did not place a chunk in {self.file.output.target}")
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
        self._write_run()
        if self.size > self._kept and self.size != self.file.size():
            self.file.truncate(self.size)
        for data, offset in self._held.drain():
            self.file.overwrite([offset], data)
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
        self.overlay.combine_writes()
        self.h5.close()
        self.overlay.finish()

    def flush(self) -> None:
        """Like `finish`, but HDF5 keeps the file open, for the overlay to begin again."""
        self.overlay.combine_writes()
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
