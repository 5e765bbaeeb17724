"""What an open dataset keeps between reads: decoded chunks, and descriptors of its files.

Both carry the stamp of their file (see `FileVersion`), and serve only while it has that stamp.
A descriptor is open for reading and takes no lock, so it keeps no writer out. It closes when the
last reference to it goes, which lets a thread finish its read while the pool evicts it.
"""

from __future__ import annotations

import itertools
import os
import resource
import weakref
from collections.abc import Container, Iterable
from typing import TypeAlias

from slabio.engine.storage.files import FileRef, FileVersion, is_settled
from slabio.lru import LRU

Key: TypeAlias = tuple[int, int]
"""The token of an array, and the number of one of its chunks."""
Entry: TypeAlias = tuple[bytes, bytes]
"""The stamp of the file that a chunk came from, and the chunk."""

OVERHEAD = 384
"""The bytes that Python's objects take for an entry, besides the chunk."""
_MOST_DESCRIPTORS = 128
_SHARE_OF_LIMIT = 8
"""The pool takes at most an eighth of the descriptors that the process may have."""


def _size_of(entry: Entry) -> int:
    return len(entry[1]) + OVERHEAD


class ChunkCache(LRU[Key, Entry]):
    """Up to `capacity` bytes of decoded chunks."""

    def __init__(self, capacity: int) -> None:
        super().__init__(nbytes=capacity, size_of=_size_of)
        self.capacity = capacity

    def find(self, key: Key, stamp: bytes) -> bytes | None:
        entry = self.get(key)
        return entry[1] if entry is not None and entry[0] == stamp else None

    def make_room_for(self, count: int, size: int) -> None:
        """Evict ahead of `count` chunks of `size` bytes, so that they can reuse the memory."""
        self.make_room(nbytes=count * (size + OVERHEAD))

    def keep(self, items: Iterable[tuple[Key, Entry]], began: int) -> None:
        """Take the chunks of a read that `began` at this time, in nanoseconds.

        Those of a file that was written just then are not kept, since its next change may leave
        its stamp as it is.
        """
        items = list(items)
        settled = {stamp for stamp in {entry[0] for _, entry in items} if is_settled(stamp, began)}
        self.update([item for item in items if item[1][0] in settled])

    def discard(self, tokens: Container[int]) -> None:
        """Drop the chunks of some arrays."""
        self.clear(lambda key: key[0] in tokens)


class Handle:
    """An open local file, with the stamp that it had when it was found to be of its version."""

    __slots__ = ("descriptor", "path", "stamp")

    def __init__(self, file: FileRef) -> None:
        self.descriptor, self.path = -1, os.fsencode(file.path)
        self.descriptor = os.open(file.path, os.O_RDONLY)
        self.stamp = FileVersion.of(self.descriptor).stamp
        file.check(self.descriptor)

    def __del__(self, close: object = os.close) -> None:
        # The default argument outlives the module's names when the interpreter exits.
        if self.descriptor >= 0:
            close(self.descriptor)  # type: ignore[operator]


class Holding:
    """One dataset's descriptors and chunks. A pickled holding arrives empty.

    All holdings with the same `capacity`, in bytes, share one cache, so that a thousand datasets
    take no more memory than one.
    """

    def __init__(self, capacity: int) -> None:
        self.cache = _caches.setdefault(capacity, ChunkCache(capacity))
        self.handles: dict[FileRef, Handle] = {}
        self._tokens: set[int] = set()

    def __reduce__(self) -> tuple[type[Holding], tuple[int]]:
        return Holding, (self.cache.capacity,)

    def open(self, file: FileRef) -> Handle:
        """Return a new handle, which stays among `handles` until the pool needs its place."""
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if limit != resource.RLIM_INFINITY:
            _pool.max_count = min(limit // _SHARE_OF_LIMIT, _MOST_DESCRIPTORS)
        _pool.make_room(1)
        handle = self.handles[file] = Handle(file)
        _pool.put(next(_numbers), (weakref.ref(self), file))
        return handle

    def new_token(self) -> int:
        """Return a number that sets the chunks of one array apart from all others in the cache."""
        self._tokens.add(token := next(_numbers))
        return token

    def release(self) -> None:
        """Close the descriptors and drop the chunks. A later read gets them again."""
        self.handles.clear()
        if self._tokens:
            self.cache.discard(self._tokens)


def _close(place: tuple[weakref.ref[Holding], FileRef]) -> None:
    if (holding := place[0]()) is not None:
        holding.handles.pop(place[1], None)


_numbers = itertools.count()
_caches: weakref.WeakValueDictionary[int, ChunkCache] = weakref.WeakValueDictionary()
_pool: LRU[int, tuple[weakref.ref[Holding], FileRef]] = LRU(_MOST_DESCRIPTORS, on_evict=_close)
# A child that closes what it has inherited would get the same numbers for other files.
os.register_at_fork(after_in_child=_pool.clear)
