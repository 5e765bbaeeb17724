"""Reading extents of a file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat
from operator import eq
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from slabio.errors import FileChangedError, FormatError
from slabio.geometry.index import Array

Buffer: TypeAlias = Array | bytes | bytearray | memoryview
"""Bytes in one run of memory. An array is 1-D uint8."""


def bytes_of(array: Array) -> Array:
    """The memory of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8)


class FileRef(NamedTuple):
    """A file as it was when its metadata was read. Offsets are good for that version only."""

    path: str
    size: int
    modified: int

    @classmethod
    def of(cls, path: str) -> FileRef:
        status = os.stat(path)
        return cls(path, status.st_size, status.st_mtime_ns)

    def check(self, descriptor: int | None = None) -> None:
        status = os.stat(self.path if descriptor is None else descriptor)
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
            raise FileChangedError(f"{self.path} has changed since it was opened; open it again")

    def open(self) -> Reader:
        """To be used in a ``with`` block."""
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            self.check(descriptor)
        except BaseException:
            os.close(descriptor)
            raise
        return Reader(self.path, descriptor, self)


@dataclass(slots=True)
class Reader:
    """Positional reads, which threads may share. A read is whole or raises."""

    path: str
    descriptor: int
    version: FileRef | None = None
    """Checked at the end of the ``with`` block: a file changed meanwhile gives mixed values."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if self.version is not None and (kind is None or issubclass(kind, FormatError)):
                self.version.check(self.descriptor)
        finally:
            os.close(self.descriptor)

    def read_into(self, buffer: Array, offset: int) -> None:
        done, size = 0, len(buffer)
        while done < size:
            count = os.preadv(
                self.descriptor, [(buffer[done:] if done else buffer).data], offset + done
            )
            if not count:
                raise FormatError(
                    f"{self.path} is cut short: bytes {offset} to {offset + size} are needed, "
                    f"but it has {os.fstat(self.descriptor).st_size}"
                )
            done += count

    def holds(self, offsets: Sequence[int], parts: Sequence[bytes]) -> bool:
        """Whether the file has these bytes at these offsets."""
        return all(map(eq, map(os.pread, repeat(self.descriptor), map(len, parts), offsets), parts))

    def read(self, offset: int, size: int) -> bytes:
        data = os.pread(self.descriptor, size, offset)
        if len(data) == size:
            return data
        buffer = np.empty(size, np.uint8)
        self.read_into(buffer, offset)
        return buffer.tobytes()
