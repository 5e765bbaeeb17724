"""Recognising a file whose metadata is, byte for byte, that of the file before it.

The files of a series often differ in their values alone. If every byte that is not a value is
the same, parsing them again would give the same result, so the last one is reused.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

from slabio.engine.storage.ranges import File

T = TypeVar("T")

_MOST_BYTES = 2**18


class LastInspection(Generic[T]):
    """The result of the latest inspection, for reuse. `key` is whatever else it depends on."""

    def __init__(self) -> None:
        self._last: tuple[Hashable, list[int], list[bytes], T] | None = None
        """The file's size with the key, the offsets and bytes of its metadata, and the result."""
        self._latest: Hashable = None

    def is_repeat(self, file: File, key: Hashable) -> bool:
        """Note a file, and tell whether the one before it, or the remembered one, had its size.

        Only then can `recall` succeed, and is `remember` worth its cost.
        """
        before, self._latest, last = self._latest, (file.size, key), self._last
        return (file.size, key) in (before, last and last[0])

    def recall(self, file: File, key: Hashable) -> T | None:
        """Return the remembered result if `file` has the same size and metadata, and else None."""
        if (last := self._last) is None or last[0] != (file.size, key):
            return None
        _, offsets, parts, found = last
        with file.open() as reader:
            return found if reader.holds(offsets, parts) else None

    def remember(
        self, file: File, key: Hashable, values: Iterable[tuple[int, int]], found: T
    ) -> None:
        """Keep a result. `values` are the offsets and sizes of all extents that are no metadata."""
        self._last = None
        gaps, at = [], 0
        for offset, size in [*sorted(values), (file.size, 0)]:
            if offset < at:
                return  # Values that overlap could hide metadata.
            if offset > at:
                gaps.append((at, offset - at))
            at = offset + size
        if sum(size for _, size in gaps) <= _MOST_BYTES:
            with file.open() as reader:
                parts = [reader.read(offset, size) for offset, size in gaps]
            self._last = (file.size, key), [offset for offset, _ in gaps], parts, found
