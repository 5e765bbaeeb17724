"""What one open dataset holds: descriptors from the process's pool, and a share of a cache.

A descriptor is open for reading and takes no lock, so it keeps no writer out. It closes when the
last reference to it goes, which lets a thread finish its read while the pool evicts it.
"""

from __future__ import annotations

import itertools
import os
import resource
import weakref
from collections import deque
from contextlib import suppress

from slabio.engine.readcache.cache import ChunkCache
from slabio.engine.readcache.stamps import stamp_of
from slabio.engine.storage.files import FileRef

_MOST_DESCRIPTORS = 128
_SHARE_OF_LIMIT = 8
"""The pool takes at most an eighth of the descriptors that the process may have."""

_pool: deque[tuple[weakref.ref[Holding], FileRef]] = deque()
_tokens = itertools.count()


class Handle:
    """An open local file, with the stamp that it had when it was found to be of its version."""

    __slots__ = ("descriptor", "path", "stamp")

    def __init__(self, file: FileRef) -> None:
        self.descriptor, self.path = -1, os.fsencode(file.path)
        self.descriptor = os.open(file.path, os.O_RDONLY)
        self.stamp = stamp_of(self.descriptor)
        file.check(self.descriptor)

    def __del__(self, close: object = os.close) -> None:
        # The default argument outlives the module's names when the interpreter exits.
        if self.descriptor >= 0:
            close(self.descriptor)  # type: ignore[operator]


class Holding:
    """`capacity` is the size of the cache in bytes. A pickled holding arrives empty."""

    def __init__(self, capacity: int) -> None:
        self.cache = ChunkCache.shared(capacity)
        self.handles: dict[FileRef, Handle] = {}
        self._tokens: set[int] = set()

    def __reduce__(self) -> tuple[type[Holding], tuple[int]]:
        return Holding, (self.cache.capacity,)

    def open(self, file: FileRef) -> Handle:
        """A new handle, which stays among `handles` until the pool needs its place."""
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        is_large = limit == resource.RLIM_INFINITY or limit > _MOST_DESCRIPTORS * _SHARE_OF_LIMIT
        _shrink_pool(_MOST_DESCRIPTORS - 1 if is_large else limit // _SHARE_OF_LIMIT - 1)
        handle = self.handles[file] = Handle(file)
        _pool.append((weakref.ref(self), file))
        return handle

    def new_token(self) -> int:
        """A number that sets the chunks of one array apart from all others in the cache."""
        self._tokens.add(token := next(_tokens))
        return token

    def release(self) -> None:
        """Close the descriptors and drop the chunks. A later read gets them again."""
        self.handles.clear()
        if self._tokens:
            self.cache.discard(self._tokens)


def _shrink_pool(size: int = 0) -> None:
    """Close the descriptors that were opened first."""
    with suppress(IndexError):  # Another thread has emptied it.
        while len(_pool) > size:
            owner, file = _pool.popleft()
            if (holding := owner()) is not None:
                holding.handles.pop(file, None)


# A child that closes what it has inherited would get the same numbers for other files.
os.register_at_fork(after_in_child=_shrink_pool)
