"""The one protocol for reading bytes by range, wherever they lie.

A `File` names one version of some bytes. It holds nothing open, so it can be sent to other ranks.
Opening it gives a `RangeReader`. The storage says through `Access` how it is best asked, and the
planners of reads follow that.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np

from slabio.errors import FormatError
from slabio.geometry.index import Array
from slabio.parallel.scratch import Scratch


class Access(NamedTuple):
    """How a kind of storage is best read."""

    gap: int
    """Up to this many unwanted bytes between two extents cost less than a second read."""
    requests: int | None = None
    """How many reads to make at a time, if they wait more than they compute."""
    request_bytes: int = 2 * 2**20
    """Where reads wait, one that is longer than this is better made as several."""


DISK = Access(gap=4096)
"""For local files and memory. The kernel fetches whole pages anyway."""
NETWORK = Access(gap=64 * 1024, requests=32)


class File(Protocol):
    """One version of a run of bytes. It is hashable and can be pickled."""

    @property
    def path(self) -> str:
        """Names it in messages, and its suffix hints at the format. It need not be a local path."""

    @property
    def size(self) -> int: ...

    @property
    def version(self) -> Hashable:
        """Changes when the bytes do: a time of modification, or an ETag."""

    @property
    def access(self) -> Access: ...

    def check(self) -> None:
        """Raise `FileChangedError` if the bytes are no longer of this version.

        Storage that checks the version with every read need not do anything.
        """

    def open(self) -> RangeReader:
        """To be used in a ``with`` block."""


class RangeReader(ABC):
    """Positional reads of one version of a file, which threads may share.

    A read is whole or raises. A change of the file raises `FileChangedError`, at the latest when
    the ``with`` block ends.
    """

    __slots__ = ()

    path: str
    descriptor: int | None = None
    """A local file that the C routines may read these bytes from, if there is one."""
    base: int = 0
    """Where the first byte lies in the file of `descriptor`."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close()

    def close(self) -> None:  # noqa: B027
        """Release what is open."""

    @abstractmethod
    def read_into(self, buffer: Array, offset: int) -> None:
        """Fill a 1-D array of bytes."""

    def read(self, offset: int, size: int) -> bytes:
        """For headers and other metadata, which slow storage reads ahead of and keeps."""
        self.read_into(buffer := np.empty(size, np.uint8), offset)
        return buffer.tobytes()

    def peek(self, offset: int, size: int) -> bytes | None:
        """Like `read`, but None where that would wait for a request."""
        return self.read(offset, size)

    def prefetch(self, extents: Sequence[tuple[int, int]]) -> None:  # noqa: B027
        """Announce the offsets and sizes of coming calls of `read`. They may lie past the end."""

    def read_extents(
        self, offsets: Sequence[int], sizes: Sequence[int], scratch: Scratch
    ) -> list[Array | None]:
        """A batch of extents, valid until `scratch` reads again. A negative offset gives None."""
        return read_extents(self.read_into, offsets, sizes, scratch)

    def holds(self, offsets: Sequence[int], parts: Sequence[bytes]) -> bool:
        """Whether the file has these bytes at these offsets, which lie within it."""
        found = self.read_extents(offsets, list(map(len, parts)), Scratch())
        return all(a is not None and a.tobytes() == b for a, b in zip(found, parts, strict=True))


class Reply(NamedTuple):
    """A server's answer to a request for an object, or for a range of it."""

    size: int | None
    """Of the whole object, if the server tells it."""
    version: str
    """The object's ETag, or else its time of modification."""
    is_range: bool
    blocks: Iterable[bytes]
    """The body, which arrives as this is iterated."""


class RequestReader(RangeReader):
    """A reader for storage where a request costs more than the bytes between two near extents."""

    access: Access = NETWORK

    @abstractmethod
    def request(self, ranges: Sequence[tuple[int, int]]) -> Sequence[Array | None]:
        """The bytes from each start to its stop; fewer, or None, where the storage has no more."""

    def read_into(self, buffer: Array, offset: int) -> None:
        (buffer[:],) = self.read_extents([offset], [len(buffer)], Scratch())

    def read_extents(
        self, offsets: Sequence[int], sizes: Sequence[int], scratch: Scratch
    ) -> list[Array | None]:
        found: list[Array | None] = [None if at < 0 else np.empty(0, np.uint8) for at in offsets]
        groups = joined(offsets, sizes, self.access.gap, self.access.request_bytes)
        fetched = self.request([(start, stop) for start, stop, _ in groups]) if groups else []
        for (start, stop, members), data in zip(groups, fetched, strict=True):
            if data is None or len(data) != stop - start:
                raise FormatError(f"{self.path} is cut short: bytes {start} to {stop} are needed")
            for number in members:
                found[number] = data[offsets[number] - start :][: sizes[number]]
        return found


def read_extents(
    read_into: Callable[[Array, int], None],
    offsets: Sequence[int],
    sizes: Sequence[int],
    scratch: Scratch,
) -> list[Array | None]:
    """Read extents, those that follow one another as one. A negative offset gives None."""
    runs: list[list[int]] = []
    starts, total, end = [0] * len(offsets), 0, -1
    for number in sorted(range(len(offsets)), key=offsets.__getitem__):
        offset = offsets[number]
        if offset < 0:
            continue
        if offset != end:
            runs.append([offset, total, total])
        starts[number] = total
        total, end = total + sizes[number], offset + sizes[number]
        runs[-1][2] = total
    buffer = scratch.bytes("stored", total)
    for offset, start, stop in runs:
        read_into(buffer[start:stop], offset)
    return [
        None if offset < 0 else buffer[start : start + size]
        for offset, start, size in zip(offsets, starts, sizes, strict=True)
    ]


def joined(
    offsets: Sequence[int], sizes: Sequence[int], gap: int, limit: int
) -> list[tuple[int, int, list[int]]]:
    """Join extents across gaps of up to `gap` bytes, into ranges of up to `limit` bytes.

    Each range is a start, a stop and the numbers of its extents. One extent is never cut, and those
    that are empty or have a negative offset are left out.
    """
    groups: list[tuple[int, int, list[int]]] = []
    present = (n for n, size in enumerate(sizes) if size and offsets[n] >= 0)
    for number in sorted(present, key=offsets.__getitem__):
        start, stop = offsets[number], offsets[number] + sizes[number]
        if groups and start <= groups[-1][1] + gap and stop - groups[-1][0] <= limit:
            first, last, members = groups[-1]
            members.append(number)
            groups[-1] = first, max(last, stop), members
        else:
            groups.append((start, stop, [number]))
    return groups


def cut_short(path: str, offset: int, count: int, size: int) -> FormatError:
    return FormatError(
        f"{path} is cut short: bytes {offset} to {offset + count} are needed, but it has {size}"
    )


class Window(NamedTuple):
    """A part of another file as a file of its own, such as an archive's uncompressed member."""

    path: str
    outer: File
    start: int
    size: int

    @property
    def version(self) -> Hashable:
        return self.outer.version

    @property
    def access(self) -> Access:
        return self.outer.access

    def check(self) -> None:
        self.outer.check()

    def open(self) -> RangeReader:
        return _WindowReader(self, self.outer.open())


class _WindowReader(RangeReader):
    def __init__(self, window: Window, outer: RangeReader) -> None:
        self._window, self._outer, self.path = window, outer, window.path
        self.descriptor, self.base = outer.descriptor, outer.base + window.start

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        self._outer.__exit__(kind, *rest)

    def close(self) -> None:
        self._outer.close()

    def _shifted(self, offset: int, size: int) -> int:
        if offset < 0 or offset + size > self._window.size:
            raise cut_short(self.path, offset, size, self._window.size)
        return self._window.start + offset

    def read_into(self, buffer: Array, offset: int) -> None:
        self._outer.read_into(buffer, self._shifted(offset, len(buffer)))

    def read(self, offset: int, size: int) -> bytes:
        return self._outer.read(self._shifted(offset, size), size)

    def peek(self, offset: int, size: int) -> bytes | None:
        return self._outer.peek(self._shifted(offset, size), size)

    def prefetch(self, extents: Sequence[tuple[int, int]]) -> None:
        self._outer.prefetch([(self._window.start + offset, size) for offset, size in extents])

    def read_extents(
        self, offsets: Sequence[int], sizes: Sequence[int], scratch: Scratch
    ) -> list[Array | None]:
        pairs = zip(offsets, sizes, strict=True)
        shifted = [at if at < 0 else self._shifted(at, size) for at, size in pairs]
        return self._outer.read_extents(shifted, sizes, scratch)
