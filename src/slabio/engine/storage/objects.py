"""An object in a bucket or on a web server, as a `File`.

Every answer tells the object's size and ETag, and is refused unless they are those of the first
answer. So a read never mixes two versions, and costs no request to make sure of that.
"""

from __future__ import annotations

import errno
import os
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from slabio import activity
from slabio.engine.overlap import claim, overlap_requests, overlapped_map, share_of
from slabio.engine.storage import blocks
from slabio.engine.storage.files import Reader
from slabio.engine.storage.ranges import NETWORK, Access, RequestReader, cut_short, joined
from slabio.errors import FileChangedError
from slabio.geometry.index import Array
from slabio.parallel.scratch import Scratch

if TYPE_CHECKING:
    from slabio.engine.storage.remote import Remote

UNKNOWN_SIZE = 2**62
LARGEST_WITHOUT_RANGES = 2**30
"""From a server that ignores ranges, an object of up to this size is copied to a temporary file."""
_HEAD = 128 * 1024
_LEAST_AHEAD = 32 * 1024
_MOST_AHEAD = 4 * 2**20
_UNCACHED = 256 * 1024
"""A read of this size is one of values. Keeping it would only push metadata out of the cache."""
_KEPT_COPIES = 64
_REQUESTS = NETWORK.requests or 1


class NoRangesError(OSError):
    """The server answered a request for a range with the whole object."""


class BeyondEndError(OSError):
    """A range starts past the end of the object."""


def version_of(meta: Mapping[str, Any]) -> str:
    """Return an object's ETag, or its time of modification if the server gives none."""
    return str(meta["e_tag"] or meta["last_modified"].isoformat())


@dataclass(frozen=True)
class RemoteFile:
    """One version of an object. Without a size and a version, it is that of the first answer."""

    store: Remote
    key: str
    size: int = UNKNOWN_SIZE
    version: str | None = None
    token: str = field(default_factory=lambda: os.urandom(12).hex(), compare=False, repr=False)
    """Names its blocks in the cache. Each opening has its own, since some servers give no ETag."""
    _first: list[tuple[int, str]] = field(default_factory=list, compare=False, repr=False)

    @classmethod
    def of(cls, store: Remote, key: str) -> RemoteFile:
        """Return the object as it is now. The same request brings its first bytes to the cache."""
        file, head = cls.with_edge(store, key, _HEAD)
        blocks.keep(file.token, 0, head)
        return file

    @classmethod
    def with_edge(cls, store: Remote, key: str, edge: int) -> tuple[RemoteFile, Array]:
        """Return the object with its first `edge` bytes, or its last if `edge` is negative."""
        file = cls(store, key)
        if edge < 0 and not store.has_suffix_ranges:
            file._ask_for_version()
            size = file._first[0][0]
            data = file.get(max(size + edge, 0), size) if size else np.empty(0, np.uint8)
        else:
            data = file.get(min(edge, 0), max(edge, 0))
        return cls(store, key, *file._first[0], file.token), data

    @property
    def path(self) -> str:
        return self.store.name(self.key)

    @property
    def access(self) -> Access:
        return NETWORK

    def check(self) -> None:
        """Every answer is checked as it arrives."""

    def open(self) -> RemoteReader:
        return RemoteReader(self)

    def get(self, start: int, stop: int) -> Array:
        """Request a range, cut short by the end. A negative `start` asks for the last bytes."""
        try:
            if self.token not in _copies:
                with suppress(NoRangesError):
                    return self._get_range(start, stop)
            return _copy_of(self).get(start, stop)
        except FileNotFoundError:
            if self.version is None and not self._first:
                raise
            raise FileChangedError(f"{self.path} has been removed since it was opened") from None

    def _get_range(self, start: int, stop: int) -> Array:
        wanted = {"suffix": -start} if start < 0 else (start, stop)
        try:
            with activity.phase("reading"), self.store.asking(self.key) as (client, path):
                answer = client.get(path, options={"range": wanted})
                self.accept(answer.meta)
                data, (first, last) = np.frombuffer(answer.bytes(), np.uint8), answer.range
        except BeyondEndError:
            self._ask_for_version()
            if max(start, 0) < self._first[0][0]:
                raise
            return np.empty(0, np.uint8)
        activity.count("reading", len(data))
        if len(data) != last - first:
            raise OSError(
                errno.EIO, f"{self.path}: the server sent {len(data)} of {last - first} bytes"
            )
        return data

    def _ask_for_version(self) -> None:
        with self.store.asking(self.key) as (client, path):
            self.accept(client.head(path))

    def accept(self, meta: Mapping[str, Any]) -> None:
        """Raise `FileChangedError` unless an answer is about this version."""
        found = size, version = meta["size"], version_of(meta)
        if not self._first:
            self._first.append(found)
        is_expected = self.size in (size, UNKNOWN_SIZE) and self.version in (version, None)
        if not is_expected or found != self._first[0]:
            raise FileChangedError(f"{self.path} changed while it was read; open it again")


class RemoteReader(RequestReader):
    """Metadata comes through the block cache. Values do so only if they happen to be there."""

    def __init__(self, file: RemoteFile) -> None:
        self.file, self.path = file, file.path
        self._ahead, self._fetched_to = _HEAD, _HEAD

    def request(self, ranges: Sequence[tuple[int, int]]) -> list[Array]:
        claim(sum(stop - start for start, stop in ranges))
        return overlapped_map(lambda ends: self._range(*ends), ranges, _REQUESTS)

    def _range(self, start: int, stop: int) -> Array:
        if (kept := blocks.find(self.file.token, start, stop)) is not None:
            return np.frombuffer(kept, np.uint8)
        if stop - start <= 2 * NETWORK.request_bytes:
            return self.file.get(start, stop)
        self._read_in_parts(data := np.empty(stop - start, np.uint8), start)
        return data

    def _read_in_parts(self, buffer: Array, offset: int) -> None:
        def fetch(at: int) -> None:
            part = buffer[at : at + step]
            part[:] = self._exactly(offset + at, offset + at + len(part))

        step = NETWORK.request_bytes
        overlap_requests(fetch, list(range(0, len(buffer), step)), min(share_of(_REQUESTS), 8))

    def _exactly(self, start: int, stop: int) -> Array:
        if len(data := self.file.get(start, stop)) != stop - start:
            raise cut_short(self.path, start, stop - start, start + len(data))
        return data

    def peek(self, offset: int, size: int) -> bytes | None:
        return blocks.find(self.file.token, offset, offset + size)

    def read(self, offset: int, size: int) -> bytes:
        if offset + size > self.file.size:
            raise cut_short(self.path, offset, size, self.file.size)
        if (kept := self.peek(offset, size) if size else b"") is not None:
            return kept
        if size < _UNCACHED and self.file.size != UNKNOWN_SIZE:
            # A reader that goes on where the last request ended gets ever more at a time.
            goes_on = offset - _LEAST_AHEAD <= self._fetched_to <= offset + size
            self._ahead = min(2 * self._ahead, _MOST_AHEAD) if goes_on else _LEAST_AHEAD
            self._fetched_to = -(-(offset + size + self._ahead) // blocks.BLOCK) * blocks.BLOCK
            self.prefetch([(offset, size + self._ahead)])
        return self.peek(offset, size) or self._range_exactly(offset, size)

    def _range_exactly(self, offset: int, size: int) -> bytes:
        (data,) = self.read_extents([offset], [size], Scratch())
        assert data is not None
        return data.tobytes()

    def prefetch(self, extents: Sequence[tuple[int, int]]) -> None:
        def fetch(group: tuple[int, int, list[int]]) -> None:
            blocks.keep(token, group[0], self._exactly(group[0], min(group[1], size)))

        token, size = self.file.token, self.file.size
        starts = {
            at
            for offset, n in extents
            for at in blocks.missing(token, offset, min(offset + n, size))
        }
        wanted = sorted(starts)[: blocks.CAPACITY // blocks.BLOCK // 2]
        groups = joined(wanted, [blocks.BLOCK] * len(wanted), blocks.BLOCK, 2**20)
        overlap_requests(fetch, groups, _REQUESTS)


class _Copy:
    """An object from a server that ignores ranges, in a temporary file without a name."""

    def __init__(self) -> None:
        self.turn = threading.Lock()
        self.size = 0
        self._reader: Reader | None = None

    def fill(self, file: RemoteFile) -> None:
        if self._reader is not None:
            return
        with file.store.asking(file.key) as (client, path), tempfile.TemporaryFile() as spool:
            answer = client.get(path)
            file.accept(answer.meta)
            if (size := answer.meta["size"]) > LARGEST_WITHOUT_RANGES:
                raise OSError(
                    errno.EFBIG,
                    f"{file.path} has {size:,} bytes, and its server ignores requests for ranges; "
                    f"that works up to {LARGEST_WITHOUT_RANGES:,} bytes, so download the file",
                )
            self.size = size
            for piece in answer.stream(2**20):
                spool.write(piece)
            spool.flush()
            self._reader = Reader(file.path, os.dup(spool.fileno()))

    def get(self, start: int, stop: int) -> Array:
        assert self._reader is not None
        start, stop = (max(self.size + start, 0), self.size) if start < 0 else (start, stop)
        data = np.empty(max(min(stop, self.size) - start, 0), np.uint8)
        self._reader.read_into(data, start)
        return data

    def __del__(self) -> None:
        if self._reader is not None:
            self._reader.close()


_copies: dict[str, _Copy] = {}


def _copy_of(file: RemoteFile) -> _Copy:
    """Download an object once. The latest are kept, up to twice the size of the largest."""
    copy = _copies.setdefault(file.token, _Copy())
    with copy.turn:
        copy.fill(file)
    total = 0
    for age, (token, kept) in enumerate(reversed(list(_copies.copy().items()))):
        total += kept.size
        if age >= _KEPT_COPIES or total > 2 * LARGEST_WITHOUT_RANGES:
            _copies.pop(token, None)
    return copy
