"""The file object through which HDF5 reads a file that is not local, and how it waits for a server.

This is the one place that ends a call of HDF5 by raising from its read, and then calls it again.
h5py holds one lock for all files, also while its file object waits for a server, so a join of 200
remote files would make their requests one after another. HDF5 can neither say beforehand which
bytes it needs nor suspend a call, and it is not safe to enter from a second thread. Short of a
process for each file, or a parser of our own, that leaves failing the read: the missing bytes are
fetched outside the lock, and the parse starts again.

That is done only among threads that read remote files side by side, and only on a file that is open
for reading, where a failed read is an error that HDF5 expects. After `_MOST_ATTEMPTS` it waits.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from slabio.engine.overlap import share_of
from slabio.engine.storage.fileobj import FileObject
from slabio.engine.storage.ranges import File, RangeReader

T = TypeVar("T")

_MOST_ATTEMPTS = 24
_LINKS_TO_A_NODE = 64
"""Twice HDF5's default ``K`` for the B-tree of a chunk index."""
_ARRAY_BLOCK = 16 * 1024


class _Attempt(threading.local):
    may_wait = True
    """False while this thread is within an attempt of `in_attempts`."""


_attempt = _Attempt()
_parsing = threading.Lock()
"""Attempts take turns whole, since handing h5py's lock over at every call is slower."""


class _NotFetchedError(Exception):
    """Ends an attempt that needs the `extents`, the first at once and the others soon."""

    def __init__(self, extents: list[tuple[int, int]]) -> None:
        self.extents = extents


def in_attempts(file: File, requests: int, look: Callable[[], T]) -> T:
    """Call `look`, which reads `file` with h5py, so that other files are fetched meanwhile."""
    if share_of(requests) == requests or not _attempt.may_wait:
        return look()
    with file.open() as reader:
        for _ in range(_MOST_ATTEMPTS):
            _attempt.may_wait = False
            try:
                with _parsing:
                    return look()
            except _NotFetchedError as error:
                (offset, size), *others = error.extents
            finally:
                _attempt.may_wait = True
            if others:
                reader.prefetch([(offset, size), *others])
            reader.read(offset, size)
            if reader.peek(offset, size) is None:
                break  # The cache does not keep it.
    return look()


class Hdf5Stream(FileObject):
    """The file object through which HDF5 reads. It fetches the nodes of an index together."""

    def __init__(self, reader: RangeReader, size: int) -> None:
        super().__init__(reader, size)
        self.error: BaseException | None = None
        self._siblings: dict[int, list[tuple[int, int]]] = {}
        """For the offset of a node of a chunk index, the nodes that are best fetched with it."""

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        count = max(min(len(view), self.size - self.position), 0)
        if self.error is not None:
            raise self.error
        try:
            data = self._read(self.position, count) if count else b""
        except BaseException as error:
            self.error = error
            raise
        view[:] = data.ljust(len(view), b"\0")  # HDF5 expects zeros past the end of a file.
        self.position += count
        return count

    def _read(self, offset: int, size: int) -> bytes:
        if (data := self.reader.peek(offset, size)) is None:
            siblings = self._siblings.get(offset, [])
            if not _attempt.may_wait:
                raise _NotFetchedError([(offset, size), *siblings])
            self.reader.prefetch(siblings)
            data = self.reader.read(offset, size)
        children = [(at, n) for at, n in _children(data) if 0 < at < self.size]
        self._siblings.update((at, children) for at, _ in children)
        return data


def _children(node: bytes) -> list[tuple[int, int]]:
    """Return the extents that a node of a chunk index points to, if `node` is an inner one.

    They lie scattered among the chunks, and HDF5 would ask for one after the other. The result is
    only a hint for fetching, so an unusual file costs time and never gives a wrong value.
    """
    if node.startswith(b"TREE\1") and len(node) > 24 and node[5]:
        # A B-tree of version 1: after 24 bytes, keys and addresses take turns.
        key = (len(node) - 24 - 8 * _LINKS_TO_A_NODE) // (_LINKS_TO_A_NODE + 1)
        used = min(int.from_bytes(node[6:8], "little"), _LINKS_TO_A_NODE)
        places, size = [24 + key + n * (key + 8) for n in range(used)], len(node)
    elif node.startswith((b"EAIB", b"EASB")):
        # A block of an extensible array ends with addresses and a checksum.
        places, size = list(range(len(node) - 12, 13, -8)), _ARRAY_BLOCK
    else:
        return []
    return [(int.from_bytes(node[at : at + 8], "little"), size) for at in places]
