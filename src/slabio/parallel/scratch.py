"""Buffers for the rounds of a transfer and the tasks of a thread."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from slabio.geometry.index import Array

_NOTHING = np.empty(0, np.uint8)
_PAGE = 4096
_PLACE_IN_PAGE = 1024
"""AMD's cores copy up to five times slower to 1 to 31 bytes past the source's place in its page.

That is how large arrays, 16 bytes into a page, lie to a read from the start of a file's page.
"""


def _placed(size: int) -> Array:
    if size < _PAGE:
        return np.empty(size, np.uint8)
    room = np.empty(size + _PAGE, np.uint8)
    return room[(_PLACE_IN_PAGE - room.ctypes.data) % _PAGE :][:size]


class Scratch:
    """Named buffers for one thread to reuse, since fresh ones cost page faults."""

    def __init__(self) -> None:
        self._buffers: dict[object, Array] = {}
        self.nbytes = 0

    def bytes(self, name: object, size: int) -> Array:
        """Uninitialised bytes, valid until `name` is asked for again."""
        buffer = self._buffers.get(name)
        if buffer is None or len(buffer) < size:
            buffer = self._buffers[name] = _NOTHING  # The old one is freed first.
            buffer = self._buffers[name] = _placed(size + size // 16)
            self.nbytes = sum(map(len, self._buffers.values()))
        return buffer[:size]

    def holds(self, array: Array) -> bool:
        return any(np.may_share_memory(array, buffer) for buffer in self._buffers.values())

    def array(self, name: object, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        if dtype.hasobject:
            return np.empty(shape, dtype)
        return np.ndarray(shape, dtype, self.bytes(name, math.prod(shape) * dtype.itemsize))

    def arrays(
        self, name: object, shapes: Sequence[Sequence[int]], dtype: np.dtype[Any]
    ) -> list[Array]:
        """Arrays that lie back to back."""
        return cut(self.array(name, [sum(map(math.prod, shapes))], dtype), shapes)


def cut(cells: Array, shapes: Sequence[Sequence[int]]) -> list[Array]:
    """Views of these shapes, one after the other in a 1-D array."""
    start = 0
    return [cells[start : (start := start + math.prod(shape))].reshape(shape) for shape in shapes]
