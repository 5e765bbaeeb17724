"""Copying aside the data of a save that comes from the very file that the save changes."""

from __future__ import annotations

import math
import mmap
import os
import sys
import tempfile
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from slabio.engine.graphs import Computed, TileWork, computed_tiles
from slabio.engine.source import Source, View, check_fits, read, tiles
from slabio.geometry.index import Array, cells_of, view, whole
from slabio.loading.following import Following, is_open_here
from slabio.saving.inputs import Item, Payload
from slabio.saving.options import Settings
from slabio.structs import replace
from slabio.views.xarrays import LazyVariable


def detached(payload: Payload, settings: Settings) -> Payload:
    """Return `payload` with a copy of each variable that may read the file being updated.

    A ``region=`` overwrites the file in place, round by round, so a memory map of it would change
    while it is being saved. A lazy variable would also wait for the lock that its own save holds.
    """
    path = settings.path

    def copied(item: Item) -> Item:
        if (local := item.local) is not None:
            if settings.region is None or not _maps_file(local, path):
                return item
            check_fits(local.shape, local.dtype)
            return item.with_local(local.copy())
        if isinstance(item.data, Source) and _may_read(item.data, path):
            return item.with_local(_values_aside(item.data, path, settings.round_bytes))
        return item

    return replace(payload, items={name: copied(item) for name, item in payload.items.items()})


def _may_read(source: Source, path: str) -> bool:
    """xarray and dask hide what they read, so for them any open variable of the file counts."""
    while isinstance(source, View) and not isinstance(source, Following):
        source = source.base
    if isinstance(source, Following):
        return is_open_here(path) and os.path.samefile(source.file.path, path)
    return isinstance(source, Computed | LazyVariable) and is_open_here(path)


def _values_aside(source: Source, path: str, nbytes: int) -> Array:
    """Return all values: in memory up to `nbytes`, else in a nameless file beside `path`."""
    schema = source.schema
    if schema.nbytes <= nbytes or schema.dtype.hasobject:
        return read(source)
    is_graph = isinstance(source, Computed)
    grid = source.grain() if is_graph else tiles(source, whole(schema.shape), nbytes)
    boxes = list(grid.boxes())
    with tempfile.TemporaryFile(dir=os.path.dirname(os.path.abspath(path))) as file:
        # A full disk must be an error here: under a memory map it would be a fatal signal.
        for start in range(0, schema.nbytes, nbytes):
            file.write(bytes(min(nbytes, schema.nbytes - start)))
        file.flush()
        values = np.asarray(np.memmap(file, schema.dtype, "r+", shape=schema.shape))
    if isinstance(source, Computed):
        work = TileWork(source, grid, range(math.prod(grid.counts)), _numbered)
        for _, (number, tile) in computed_tiles([work]):
            view(values, boxes[number])[...] = tile
    else:
        for box in boxes:
            source.read(cells_of(box), view(values, box))
    return values


def _numbered(number: int, tile: Array) -> tuple[int, Array]:
    return number, tile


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
