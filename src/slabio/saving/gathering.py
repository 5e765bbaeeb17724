"""Gathering a writer's small steps, so that several share the cost of one write.

Messages, system calls and the format's index cost as much for a small step as for a large one.
Beside them, one more copy of a small step is cheap.
"""

from __future__ import annotations

import numpy as np

from slabio.engine.collective.stepping import Blocks, Stepper
from slabio.geometry.index import Array

_GATHERED_BYTES = 8 * 2**20
"""On a rank. It is little enough to stay in the processor's cache."""
_FEWEST, _MOST = 4, 256


class Gathering:
    """This rank's slabs of up to `capacity` steps, of which it holds `count`."""

    def __init__(self, stepper: Stepper, capacity: int) -> None:
        self._tracks, self.capacity, self.count = stepper.tracks, capacity, 0
        self._buffers: dict[str, Array] = {}

    @classmethod
    def of(cls, stepper: Stepper) -> Gathering | None:
        """None if the steps are too large to gain. All ranks get the same answer."""
        capacity = min(_GATHERED_BYTES // max(stepper.slab_bytes, 1), stepper.most_at_once, _MOST)
        return cls(stepper, capacity) if capacity >= _FEWEST else None

    def offer(self, blocks: Blocks) -> None:
        """Copy one step to the first free place. It is kept only if `count` is then raised."""
        if not self._buffers:
            self._buffers = {
                t.name: np.empty(t.along(blocks[t.name].shape, self.capacity), t.dtype)
                for t in self._tracks
            }
        place = slice(self.count, self.count + 1)
        for track in self._tracks:
            self._buffers[track.name][(*track.before_steps, place)] = blocks[track.name]

    def take(self, *, for_good: bool) -> Blocks:
        """Remove and return the steps. Unless it is `for_good`, the next ones overwrite them."""
        some = slice(self.count)
        blocks = {t.name: self._buffers[t.name][(*t.before_steps, some)] for t in self._tracks}
        self._buffers, self.count = {} if for_good else self._buffers, 0
        return blocks
