"""Letting HDF5 change a file without ever leaving it half-changed.

HDF5 has no journal, but h5py can work on a Python file object, which shows us every write.
"""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import h5py
import numpy as np

from slabio.engine.output import Output, OutputFile
from slabio.engine.staging import Stage
from slabio.geometry.index import Array

_PAGE = 4096
# Files stay readable by HDF5 1.8, unless they use newer features already.
_VERSIONS = ("v108", "latest")


class Overlay(io.RawIOBase):
    """The file as HDF5 sees it. Writes over old bytes stay in memory until `finish`.

    So a file is inconsistent only during the last moment of an update, under the undo journal.
    """

    def __init__(self, file: OutputFile) -> None:
        self.file = file
        self._kept = file.output.kept
        self._size, self._position = self._kept, 0
        self._pages: dict[int, tuple[Array, Array]] = {}
        self._token = os.urandom(16)
        self._placeholder = np.frombuffer(self._token, np.uint8)
        self._awaited = -1
        self._reserved = -1
        self.last_read = (-1, 0)
        self.error: BaseException | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self._size = self._position if size is None else size
        return self._size

    def readinto(self, buffer: Any) -> int:
        out = np.frombuffer(buffer, np.uint8)
        self.last_read = (self._position, len(out))
        out[self.file.read_some(out, self._position) :] = 0
        for number, on_page, on_buffer in self._on_pages(self._position, len(out)):
            if number in self._pages:
                data, written = self._pages[number]
                np.copyto(out[on_buffer], data[on_page], where=written[on_page])
        self._position += len(out)
        return len(out)

    def write(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        offset, size = self._position, len(view)
        self._position += size
        self._size = max(self._size, self._position)
        if size == self._awaited and view[:16] == self._token[:size]:
            self._reserved = offset
        elif self.error is None:
            # HDF5 cannot close a file after a failed write, so it is not told; `check` raises.
            try:
                if offset < self._kept:
                    self._store(np.frombuffer(view, np.uint8), offset)
                else:
                    self.file.write(view, offset)
            except BaseException as error:
                self.error = error
        return size

    def reserve_chunk(self, dataset: Any, corner: tuple[int, ...], size: int) -> int:
        """Have HDF5 allocate and index a chunk whose bytes another rank will write."""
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
        """Forget what HDF5 wrote to space that it has since freed and given to values."""
        if self._pages:
            for number, on_page, _ in self._on_pages(offset, size):
                if number in self._pages:
                    self._pages[number][1][on_page] = False

    def check(self) -> None:
        if self.error is not None:
            raise self.error

    def finish(self) -> None:
        """Write what was held back, once HDF5 has closed the file."""
        self.check()
        if self._size > self._kept:
            self.file.truncate(self._size)
        for number, (data, written) in sorted(self._pages.items(), reverse=True):
            borders = np.flatnonzero(np.diff(written, prepend=False, append=False)).tolist()
            for start, stop in zip(borders[::2], borders[1::2], strict=True):
                self.file.write(data[start:stop], number * _PAGE + start)
        self.file.close()

    def _store(self, data: Array, offset: int) -> None:
        for number, on_page, on_buffer in self._on_pages(offset, len(data)):
            if number not in self._pages:
                self._pages[number] = np.empty(_PAGE, np.uint8), np.zeros(_PAGE, bool)
            self._pages[number][0][on_page] = data[on_buffer]
            self._pages[number][1][on_page] = True
        old = min(max(self._kept - offset, 0), len(data))
        self.file.write(data[old:], offset + old)

    def _on_pages(self, offset: int, size: int) -> Iterator[tuple[int, slice, slice]]:
        """The part of an extent that lies over old bytes, page by page."""
        at, end = offset, min(offset + size, self._kept)
        while at < end:
            number, start = divmod(at, _PAGE)
            count = min(_PAGE - start, end - at)
            yield number, slice(start, start + count), slice(at - offset, at - offset + count)
            at += count


class Editor:
    """An `h5py.File` on a stage's output: a new file, or an existing one under its journal."""

    def __init__(self, output: Output, *, track_order: bool = False) -> None:
        self.overlay = Overlay(OutputFile(output))
        try:
            if output.journal:
                self.h5 = h5py.File(self.overlay, "r+", libver=_VERSIONS)
            else:
                self.h5 = h5py.File(self.overlay, "w", libver=_VERSIONS, track_order=track_order)
        except BaseException:
            self.overlay.file.abandon()
            raise

    def finish(self) -> None:
        self.h5.close()
        self.overlay.finish()

    def close(self) -> None:
        """Drop whatever is not finished."""
        self.overlay.error = self.overlay.error or OSError("the update was abandoned")
        with suppress(Exception):
            self.h5.close()
        self.overlay.file.abandon()


@contextmanager
def edit(path: str | os.PathLike[str], wait: float | None = None) -> Iterator[h5py.File]:
    """Change an existing file all-or-nothing, on this process alone, and sync it."""
    with Stage(path, update=True, durable=True, wait=wait) as stage:
        editor = Editor(stage.in_place())
        try:
            yield editor.h5
            editor.finish()
        finally:
            editor.close()
        stage.commit()
