"""Read by offset from a file that can only be decoded from its start, such as a gzipped one."""

import codecs
import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from slabio.engine.storage.ranges import File, RangeReader
from slabio.errors import FormatError

_STEP = 2**18


class Seekable:
    """A file whose stored bytes are its content."""

    def __init__(self, file: File, reader: RangeReader) -> None:
        self.file, self.reader = file, reader

    def read(self, start: int, stop: int) -> bytes:
        """Return a range, cut short by the end of the content."""
        size = min(stop, self.file.size) - start
        return self.reader.read(start, size) if size > 0 else b""

    def keep_from(self, start: int) -> None:
        """Promise that the next reads lie at or after an offset."""


class _FileObject:
    """The sequential `read` that the standard library's decoders expect."""

    def __init__(self, stored: Seekable) -> None:
        self.stored, self.position = stored, 0

    def read(self, size: int) -> bytes:
        data = self.stored.read(self.position, self.position + size)
        self.position += len(data)
        return data


class Stream:
    """A moving window on a file that is inflated, recoded to UTF-8, or both. Not thread-safe."""

    def __init__(self, stored: Seekable, gzipped: bool, recoded_from: str | None) -> None:
        self.stored, self.form = stored, (stored.file, gzipped, recoded_from)
        self._rewind()

    def _rewind(self) -> None:
        _, gzipped, encoding = self.form
        file: Any = _FileObject(self.stored)
        file = gzip.GzipFile(fileobj=file, mode="rb") if gzipped else file
        chunks = iter(lambda: file.read(_STEP), b"")
        self._chunks = map(str.encode, codecs.iterdecode(chunks, encoding)) if encoding else chunks
        self._window, self._start = bytearray(), 0

    def read(self, start: int, stop: int) -> bytes:
        """Return a range, cut short by the end of the content."""
        if start < self._start:
            self.keep_from(start)
        while self._start + len(self._window) < stop and self._extend():
            pass
        return bytes(memoryview(self._window)[start - self._start : stop - self._start])

    def keep_from(self, start: int) -> None:
        """Move the window's start to an offset. Going back decodes the file again."""
        if start < self._start:
            self._rewind()
        while True:
            dropped = min(start - self._start, len(self._window))
            del self._window[:dropped]
            self._start += dropped
            if self._start == start or not self._extend():
                return

    def _extend(self) -> bool:
        """Add the next decoded bytes to the window; return False at the end of the file."""
        file, _, encoding = self.form
        try:
            chunk = next(self._chunks, b"")
        except EOFError:
            raise FormatError(f"{file.path} is a gzip file that is cut short") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise FormatError(f"{file.path} is a damaged gzip file: {error}") from None
        except UnicodeError as error:
            raise FormatError(
                f"{file.path} is cut off or is not {encoding} ({getattr(error, 'reason', error)}); "
                "if it has another encoding, name that with encoding="
            ) from None
        self._window += chunk
        return bool(chunk)


_last_stream: list[Stream] = []
"""The stream of the latest read, kept so that reading a file in blocks decodes it only once."""


@contextmanager
def open_content(
    file: File, gzipped: bool = False, recoded_from: str | None = None
) -> Iterator[Seekable | Stream]:
    """Open a file for reading its content by offset."""
    with file.open() as reader:
        stored = Seekable(file, reader)
        if not (gzipped or recoded_from):
            yield stored
            return
        try:
            stream = _last_stream.pop()
        except IndexError:
            stream = None
        if stream is None or stream.form != (file, gzipped, recoded_from):
            stream = Stream(stored, gzipped, recoded_from)
        stream.stored.reader = reader
        yield stream
        _last_stream[:] = [stream]
