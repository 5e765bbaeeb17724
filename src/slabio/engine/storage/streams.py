"""A reader of ranges as a file object for `zipfile` and `gzip`."""

from __future__ import annotations

from typing import Any

import numpy as np

from slabio.engine.storage.fileobj import FileObject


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
