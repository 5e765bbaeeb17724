"""The cache of decoded chunks."""

from __future__ import annotations

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Container, Iterable
from contextlib import suppress
from typing import TypeAlias

from slabio.engine.readcache.stamps import is_settled

Key: TypeAlias = tuple[int, int]
"""The token of an array, and the number of one of its chunks."""
Entry: TypeAlias = tuple[bytes, bytes]
"""The stamp of the file that a chunk came from, and the chunk."""

OVERHEAD = 384
"""The bytes that Python's objects take for an entry, besides the chunk."""

_turn = threading.Lock()
_shared: weakref.WeakValueDictionary[int, ChunkCache] = weakref.WeakValueDictionary()


def _renew_lock() -> None:
    global _turn
    _turn = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


class ChunkCache:
    """Up to `capacity` bytes of chunks. The one that was used longest ago goes first.

    Looking into `entries` and moving one to the end need no lock, and the kernel does so too.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.nbytes = capacity, 0
        self.entries: OrderedDict[Key, Entry] = OrderedDict()

    @staticmethod
    def shared(capacity: int) -> ChunkCache:
        """The process's cache of this size, so that a thousand datasets take no more than one."""
        return _shared.setdefault(capacity, ChunkCache(capacity))

    def find(self, key: Key, stamp: bytes) -> bytes | None:
        entry = self.entries.get(key)
        if entry is None or entry[0] != stamp:
            return None
        with suppress(KeyError):  # Another thread has just evicted it.
            self.entries.move_to_end(key)
        return entry[1]

    def make_room(self, count: int, size: int) -> None:
        """Evict ahead of `count` chunks of `size` bytes, so that they can reuse the memory."""
        with _turn:
            self._evict(self.capacity - count * (size + OVERHEAD))

    def keep(self, items: Iterable[tuple[Key, Entry]], began: int) -> None:
        """Take the chunks of a read that `began` at this time, in nanoseconds."""
        entries, settled = self.entries, None
        with _turn:
            for key, entry in items:
                if entry[0] is settled or is_settled(entry[0], began):
                    settled = entry[0]
                    if key in entries:
                        self._remove(key)
                    self.nbytes += len(entry[1]) + OVERHEAD
                    entries[key] = entry
            self._evict(self.capacity)

    def discard(self, tokens: Container[int]) -> None:
        """Drop the chunks of some arrays."""
        with _turn:
            for key in list(dict.keys(self.entries)):
                if key[0] in tokens:
                    self._remove(key)

    def _remove(self, key: Key) -> None:
        self.nbytes -= len(self.entries.pop(key)[1]) + OVERHEAD

    def _evict(self, most: int) -> None:
        entries = self.entries
        while entries and self.nbytes > most:
            self.nbytes -= len(entries.popitem(last=False)[1][1]) + OVERHEAD
