"""Protecting data that is a memory map of the very file that it is saved into.

A ``region=`` overwrites a file in place, round by round, so such data would change while it is
being saved. Each rank copies it before any rank writes.
"""

from __future__ import annotations

import mmap
import os
import sys
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from slabio.engine.collective.schedule import Slabs
from slabio.engine.source import MemorySource, allocate
from slabio.geometry.index import Array
from slabio.saving.items import Contents, Item


def detached_from(path: str, contents: Contents) -> Contents:
    """Return `contents` with a copy of each array that is a memory map of the file `path`."""

    def values(array: Array) -> Array:
        if not _maps_file(array, path):
            return array
        copy = allocate(array.shape, array.dtype)
        copy[...] = array
        return copy

    def detached(item: Item) -> Item:
        if isinstance(item.data, Slabs):
            return replace(item, data=replace(item.data, local=values(item.data.local)))
        if isinstance(item.data, MemorySource):
            return replace(item, data=replace(item.data, values=values(item.data.values)))
        return item

    return replace(contents, items={name: detached(item) for name, item in contents.items.items()})


def _maps_file(array: Array, path: str) -> bool:
    """Tell whether an array's memory is mapped from the file. Except on Linux, any map counts."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if owner is None or not os.path.isfile(path):
        return False
    if sys.platform != "linux":
        return isinstance(owner, mmap.mmap)
    # The kernel's table also finds a map that is wrapped in a tensor, or made through a link.
    (low, high), inode = byte_bounds(array), os.stat(path).st_ino
    with open("/proc/self/maps", "rb") as maps:
        spans = [fields[0] for fields in map(bytes.split, maps) if int(fields[4]) == inode]
    bounds = [[int(address, 16) for address in span.split(b"-")] for span in spans]
    return any(start < high and low < stop for start, stop in bounds)
