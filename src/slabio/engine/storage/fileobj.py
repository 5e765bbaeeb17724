"""Python's binary file objects: one as a `File`, and a `RangeReader` as one."""

from __future__ import annotations

import io
import os
import threading
from typing import IO, Any

import numpy as np

from slabio.engine.storage.ranges import DISK, RangeReader, cut_short
from slabio.geometry.index import Array

_PIECE = 4 * 2**20
_turn = threading.RLock()
"""A seek and its read belong together, also where one file object was opened twice."""


class FileObject(io.RawIOBase):
    """A seekable file object for libraries, such as h5py and zipfile. It is not thread-safe."""

    def __init__(self, reader: RangeReader, size: int) -> None:
        self.reader, self.size, self.position = reader, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self.position, self.size)[whence]) < 0:
            raise OSError(f"{self.reader.path} has no byte {position}")
        self.position = position
        return position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        if count := max(min(len(view), self.size - self.position), 0):
            view[:count] = self.reader.read(self.position, count)
        self.position += count
        return count


class OpenFile(RangeReader):
    """A caller's open binary file. It is its own reader, and is never closed here."""

    access, version = DISK, None

    def __init__(self, stream: IO[bytes]) -> None:
        name = getattr(stream, "name", None) or getattr(stream, "path", None)
        leaf = os.path.basename(name.partition("?")[0]) if isinstance(name, str) else ""
        self.path, self._stream = f"<{type(stream).__name__}>{leaf}", stream
        if isinstance(stream, io.TextIOBase):
            raise TypeError(f'{self.path} is open as text; open it with mode "rb"')
        if not stream.seekable():
            raise ValueError(f"{self.path} cannot seek; read it into an io.BytesIO first")
        with _turn:
            stream.seek(0, os.SEEK_END)
            self.size = stream.tell()

    def check(self) -> None:
        """A file object has no version."""

    def open(self) -> RangeReader:
        return self

    def read_into(self, buffer: Array, offset: int) -> None:
        done = 0
        while done < len(buffer):
            with _turn:
                self._stream.seek(offset + done)
                data = self._stream.read(min(len(buffer) - done, _PIECE))
            if not data:
                raise cut_short(self.path, offset, len(buffer), offset + done)
            buffer[done : done + len(data)] = np.frombuffer(data, np.uint8)
            done += len(data)


class OpenFileName(str):
    """Stands for an open file where a path is expected. Its text is for messages."""

    file: OpenFile

    @classmethod
    def of(cls, stream: IO[bytes]) -> OpenFileName:
        file = OpenFile(stream)
        name = cls(file.path)
        name.file = file
        return name


class BulkStream(FileObject):
    """Its reads bypass the cache that slow storage keeps of metadata."""

    def readinto(self, buffer: Any) -> int:
        if count := max(min(len(buffer), self.size - self.position), 0):
            self.reader.read_into(np.frombuffer(buffer, np.uint8, count), self.position)
        self.position += count
        return count


class WatchedStream(FileObject):
    """It keeps the storage's own error, which `zipfile` would report as a damaged file."""

    failure: OSError | None = None

    def readinto(self, buffer: Any) -> int:
        try:
            return super().readinto(buffer)
        except OSError as error:
            self.failure = error
            raise
