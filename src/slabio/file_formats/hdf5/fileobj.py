"""Opening a file with h5py for reading, in whichever storage it lies.

HDF5 opens a local file itself. It reads any other through a Python file object, and cannot always
tell a failure of that object from damage or from a missing link. So the object keeps its first
error, and that is what the caller gets.
"""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py
from h5py import h5f

from slabio.engine.storage.files import FileRef
from slabio.engine.storage.ranges import File, RangeReader
from slabio.errors import FormatError
from slabio.file_formats.hdf5.opening import opened


class _FileObject(io.RawIOBase):
    """A `RangeReader` as a Python file object, which remembers its first error."""

    def __init__(self, reader: RangeReader, size: int) -> None:
        self._reader, self._size, self._position = reader, size, 0
        self.error: BaseException | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self.error is not None:
            raise self.error
        count = max(min(len(buffer), self._size - self._position), 0)
        try:
            data = self._reader.read(self._position, count) if count else b""
        except BaseException as error:
            self.error = error
            raise
        # HDF5 expects zeros past the end of a file.
        memoryview(buffer).cast("B")[:] = data.ljust(len(buffer), b"\0")
        self._position += count
        return count


@contextmanager
def opened_file(file: File) -> Iterator[tuple[h5py.File, File]]:
    """Yield the open file and its version, which for a local file is the latest.

    HDF5's errors inside the block become `FormatError`.
    """
    if isinstance(file, FileRef):
        with opened(file.path) as found:
            yield found
        return
    with file.open() as reader:
        stream = _FileObject(reader, file.size)
        try:
            with h5py.File(stream, "r") as h5:
                yield h5, file
        except Exception as error:
            if stream.error is None:
                if not _is_complaint(error):
                    raise
                raise FormatError(f"{file.path} is damaged or not HDF5: {error}") from error
        if stream.error is not None:
            raise stream.error


def _is_complaint(error: Exception) -> bool:
    """Tell whether an error has one of the types in which h5py reports HDF5's errors."""
    if isinstance(error, OSError):
        return type(error) is OSError and not error.errno
    kinds = LookupError, RuntimeError, ValueError, TypeError, OverflowError
    return isinstance(error, kinds) and not isinstance(error, FormatError)


@contextmanager
def opened_root(file: File) -> Iterator[h5f.FileID]:
    """Like `opened_file`, but yield the low-level handle, and do not wait for a writer."""
    if not isinstance(file, FileRef):
        with opened_file(file) as (h5, _):
            yield h5.id
        return
    root = h5f.open(os.fsencode(file.path), h5f.ACC_RDONLY)
    try:
        yield root
    finally:
        root.close()
