"""The one cache policy: a bounded mapping that evicts its least recently used entry.

What a cache holds belongs to the process that filled it. So a cache is pickled, and thus broadcast,
with its limits and without its entries.
"""

from __future__ import annotations

import math
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

# One lock serves all caches, so that a forked child has only one to renew. Nothing waits while it
# is held. It is reentrant because a finalizer that uses a cache may run at any allocation.
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


class LRU(Generic[K, V]):
    """A cache that threads may share. Its values are never None.

    Parameters
    ----------
    count, nbytes
        The most entries, and the most bytes by `size_of`. A value that is larger than `nbytes`
        is evicted at once.
    size_of
        Gives the bytes that a value takes.
    on_evict
        Called with each value that is evicted, replaced or cleared, after the lock is released.

    Examples
    --------
    >>> cache = LRU(nbytes=5, size_of=len, on_evict=print)
    >>> cache.update([("a", "one"), ("b", "22")])
    >>> cache.get("a")
    'one'
    >>> cache.put("c", "3")
    22
    """

    def __init__(
        self,
        count: float = math.inf,
        *,
        nbytes: float = math.inf,
        size_of: Callable[[V], int] | None = None,
        on_evict: Callable[[V], object] | None = None,
    ) -> None:
        self.max_count, self.max_bytes, self.nbytes = count, nbytes, 0
        self._size_of, self._on_evict = size_of, on_evict
        self.entries: OrderedDict[K, V] = OrderedDict()
        """From the least to the most recently used. Looking up and `move_to_end` need no lock."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"entries": OrderedDict(), "nbytes": 0}

    def __len__(self) -> int:
        return len(self.entries)

    def __contains__(self, key: K) -> bool:
        return key in self.entries

    def get(self, key: K) -> V | None:
        """Return the value, which becomes the most recently used, or None."""
        try:
            self.entries.move_to_end(key)
            return self.entries[key]
        except KeyError:
            return None

    def get_or_make(self, key: K, make: Callable[[], V]) -> V:
        """Return the value, making and keeping it if it is absent. Two threads may both make it."""
        if (value := self.get(key)) is None:
            self.put(key, value := make())
        return value

    def put(self, key: K, value: V) -> None:
        self.update([(key, value)])

    def update(self, items: Iterable[tuple[K, V]]) -> None:
        """Keep several values, and then evict what exceeds the limits."""
        items, dropped = list(items), []
        with _lock:
            for key, value in items:
                if (old := self.pop(key)) is not None and old is not value:
                    dropped.append(old)
                self.entries[key] = value
                self.nbytes += self._size_of(value) if self._size_of else 0
            dropped += self._pop_beyond(self.max_count, self.max_bytes)
        self._notify(dropped)

    def pop(self, key: K) -> V | None:
        """Take a value out, without calling `on_evict`."""
        with _lock:
            value = self.entries.pop(key, None)
            if value is not None and self._size_of:
                self.nbytes -= self._size_of(value)
            return value

    def make_room(self, count: int = 0, nbytes: int = 0) -> None:
        """Evict ahead of so many entries and bytes, so that these can reuse what is freed."""
        self._notify(self._pop_beyond(self.max_count - count, self.max_bytes - nbytes))

    def clear(self, which: Callable[[K], bool] | None = None) -> None:
        """Evict all entries, or those for whose keys `which` is true."""
        # Unlike OrderedDict's own iterator, this one is not disturbed by another thread's `get`.
        keys = filter(which, list(dict.keys(self.entries))) if which else dict.keys(self.entries)
        self._notify([value for key in list(keys) if (value := self.pop(key)) is not None])

    def _pop_beyond(self, count: float, nbytes: float) -> list[V]:
        dropped = []
        with _lock:
            while self.entries and (len(self.entries) > count or self.nbytes > nbytes):
                dropped.append(value := self.entries.popitem(last=False)[1])
                self.nbytes -= self._size_of(value) if self._size_of else 0
        return dropped

    def _notify(self, dropped: list[V]) -> None:
        if self._on_evict is not None:
            for value in dropped:
                self._on_evict(value)
