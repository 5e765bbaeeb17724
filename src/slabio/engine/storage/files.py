"""Local files, behind the protocol of `ranges`."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from itertools import repeat
from operator import eq
from typing import NamedTuple, TypeAlias

import numpy as np

from slabio import activity
from slabio.engine.storage.ranges import DISK, Access, RangeReader, cut_short
from slabio.errors import FileChangedError, FormatError
from slabio.geometry.index import Array

Buffer: TypeAlias = Array | bytes | bytearray | memoryview
"""Contiguous bytes. An array must be 1-D and of uint8."""


only_grows: ContextVar[Callable[[os.stat_result], bool]] = ContextVar(
    "only_grows", default=lambda _: False
)
"""Set by a reader that holds off commits: tells a file that can change only beyond its end."""


def bytes_of(array: Array) -> Array:
    """Return the memory of a C-contiguous array as a 1-D array of bytes."""
    return array.reshape(-1).view(np.uint8)


class FileRef(NamedTuple):
    """A local file as it was when its metadata was read. Offsets are good for that version only."""

    path: str
    size: int
    version: int
    """The file's modification time, in nanoseconds."""

    @property
    def access(self) -> Access:
        return DISK

    @classmethod
    def of(cls, path: str) -> FileRef:
        status = os.stat(path)
        return cls(path, status.st_size, status.st_mtime_ns)

    def check(self, descriptor: int | None = None) -> None:
        status = os.stat(self.path if descriptor is None else descriptor)
        if (status.st_size, status.st_mtime_ns) != (self.size, self.version) and not (
            only_grows.get()(status)
        ):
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


class Reader(RangeReader):
    """An open local file. Its `version` is checked at the end of the ``with`` block."""

    __slots__ = ("descriptor", "path", "version")
    descriptor: int

    def __init__(self, path: str, descriptor: int, version: FileRef | None = None) -> None:
        self.path, self.descriptor, self.version = path, descriptor, version

    def close(self) -> None:
        os.close(self.descriptor)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if self.version is not None and (kind is None or issubclass(kind, FormatError)):
                self.version.check(self.descriptor)
        finally:
            self.close()

    def read_into(self, buffer: Array, offset: int) -> None:
        done, size = 0, len(buffer)
        while done < size:
            with activity.phase("reading", size - done):
                rest = buffer[done:] if done else buffer
                count = os.preadv(self.descriptor, [rest.data], offset + done)
            if not count:
                raise cut_short(self.path, offset, size, os.fstat(self.descriptor).st_size)
            done += count

    def holds(self, offsets: Sequence[int], parts: Sequence[bytes]) -> bool:
        return all(map(eq, map(os.pread, repeat(self.descriptor), map(len, parts), offsets), parts))

    def read(self, offset: int, size: int) -> bytes:
        data = os.pread(self.descriptor, size, offset)
        return data if len(data) == size else super().read(offset, size)
