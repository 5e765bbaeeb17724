"""Buffers for the rounds of a transfer and the tasks of a thread."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from slabio.geometry.index import Array


class Scratch:
    """Named buffers for one thread to reuse, since fresh ones cost page faults."""

    def __init__(self) -> None:
        self._buffers: dict[object, Array] = {}
        self.nbytes = 0

    def bytes(self, name: object, size: int) -> Array:
        """Uninitialised bytes, valid until `name` is asked for again."""
        buffer = self._buffers.get(name)
        if buffer is None or len(buffer) < size:
            buffer = self._buffers[name] = np.empty(size + size // 16, np.uint8)
            self.nbytes = sum(map(len, self._buffers.values()))
        return buffer[:size]

    def array(self, name: object, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        if dtype.hasobject:
            return np.empty(shape, dtype)
        return np.ndarray(shape, dtype, self.bytes(name, math.prod(shape) * dtype.itemsize))
