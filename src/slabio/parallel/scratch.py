"""Reusable buffers for the rounds of a transfer and the tasks of a thread."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from slabio.geometry.index import Array

_NOTHING = np.empty(0, np.uint8)
_PAGE = 4096
_PLACE_IN_PAGE = 1024
"""The offset within a page at which every large buffer starts.

On AMD cores a copy is up to five times slower if its target lies 1 to 31 bytes further into a page
than its source. NumPy's large arrays start 16 bytes into a page, so a read from the start of a
file's page into one would hit that case.
"""


def _placed(size: int) -> Array:
    """Allocate `size` bytes that start at `_PLACE_IN_PAGE`."""
    if size < _PAGE:
        return np.empty(size, np.uint8)
    padded = np.empty(size + _PAGE, np.uint8)
    return padded[(_PLACE_IN_PAGE - padded.ctypes.data) % _PAGE :][:size]


class Scratch:
    """Named buffers for one thread to reuse, since fresh ones cost page faults."""

    def __init__(self) -> None:
        self._buffers: dict[object, Array] = {}
        self.nbytes = 0

    def bytes(self, name: object, size: int) -> Array:
        """Return the buffer `name` with `size` uninitialised bytes. The next request reuses it."""
        buffer = self._buffers.get(name)
        if buffer is None or len(buffer) < size:
            buffer = self._buffers[name] = _NOTHING  # The old one is freed first.
            buffer = self._buffers[name] = _placed(size + size // 16)
            self.nbytes = sum(map(len, self._buffers.values()))
        return buffer[:size]

    def holds(self, array: Array) -> bool:
        """Tell whether `array` may lie in one of these buffers."""
        return any(np.may_share_memory(array, buffer) for buffer in self._buffers.values())

    def array(self, name: object, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        """Return the buffer `name` as an uninitialised array."""
        if dtype.hasobject:
            return np.empty(shape, dtype)
        return np.ndarray(shape, dtype, self.bytes(name, math.prod(shape) * dtype.itemsize))

    def arrays(
        self, name: object, shapes: Sequence[Sequence[int]], dtype: np.dtype[Any]
    ) -> list[Array]:
        """Return uninitialised arrays of these shapes, back to back in the buffer `name`."""
        return self.mixed(name, [(shape, dtype) for shape in shapes])

    def mixed(
        self, name: object, wanted: Sequence[tuple[Sequence[int], np.dtype[Any]]], align: int = 1
    ) -> list[Array]:
        """Like `arrays`, for pairs of a shape and a type. Each starts at a multiple of `align`."""
        sizes = [0 if t.hasobject else math.prod(shape) * t.itemsize for shape, t in wanted]
        *starts, end = itertools.accumulate((-(-n // align) * align for n in sizes), initial=0)
        buffer = self.bytes(name, end)
        return [
            np.empty(shape, dtype) if dtype.hasobject else np.ndarray(shape, dtype, buffer, start)
            for (shape, dtype), start in zip(wanted, starts, strict=True)
        ]


class Arena(Scratch):
    """Buffers that all last until `reset`, whatever their names. Threads may share it."""

    def __init__(self) -> None:
        super().__init__()
        self._free, self._asked, self._turn = _NOTHING, 0, threading.Lock()

    def bytes(self, name: object, size: int) -> Array:
        with self._turn:
            aligned = -(-size // 64) * 64
            self._asked += aligned
            buffer, self._free = self._free[:size], self._free[aligned:]
        return buffer if len(buffer) == size else np.empty(size, np.uint8)

    def reset(self) -> None:
        """Reuse the memory. There is now as much in one piece as was last asked for."""
        super().bytes("all", self._asked)
        self._free, self._asked = self._buffers["all"], 0
