"""`SlabioCache`, which GEMSEO 6 and 7 find through their entry point ``gemseo_plugins``.

GEMSEO imports this module whenever it starts, so the cache itself is imported only on use.
"""

from __future__ import annotations

import atexit
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import slabio

if TYPE_CHECKING:
    from slabio.cache import Entry

try:
    from gemseo.core.cache.base import BaseCache
    from gemseo.core.cache.cache_entry import CacheEntry
    from gemseo.core.cache.cache_item import CacheItem
except ModuleNotFoundError:
    from gemseo.caches.base_cache import BaseCache
    from gemseo.caches.cache_entry import CacheEntry

    CacheItem = CacheEntry

_IS_GEMSEO_6 = CacheItem is CacheEntry
"""In GEMSEO 6 an entry holds its inputs, and iteration gives entries. In 7 it gives inputs."""


class SlabioCache(BaseCache):  # type: ignore[misc]
    """A discipline's cache in an HDF5 file that processes can share and a kill cannot damage."""

    def __init__(
        self,
        hdf_file_path: str | os.PathLike[str],
        hdf_node_path: str,
        tolerance: float = 0.0,
        name: str = "",
        **options: bool,
    ) -> None:
        """Open the cache. GEMSEO withholds the discipline's name, so the node has no default.

        Args:
            hdf_file_path: The HDF5 file.
            hdf_node_path: The group that holds the entries. Each discipline needs its own.
            tolerance: How far each input may lie from a stored one, as in `slabio.Cache`.
            name: The name of the cache; by default that of the node.
            **options: ``readonly``, ``durable`` and ``locking`` of `slabio.Cache`.
        """
        super().__init__(tolerance, name or hdf_node_path)
        self.entries = slabio.Cache(hdf_file_path, hdf_node_path, tolerance, **options)
        """The `slabio.Cache` behind this one, for its `flush` and `load`."""
        self._last_index = 0
        # GEMSEO never closes a cache, and other programs see only what has been flushed.
        atexit.register(_close, self.entries, os.getpid())

    def cache_outputs(self, input_data: Mapping[str, Any], output_data: Mapping[str, Any]) -> None:
        self._last_index = self.entries.store(input_data, output_data)

    def cache_jacobian(
        self, input_data: Mapping[str, Any], jacobian_data: Mapping[str, Mapping[str, Any]]
    ) -> None:
        self._last_index = self.entries.store(input_data, jacobian=jacobian_data)

    def update(self, other_cache: Any) -> None:
        """Add the entries of another of GEMSEO's caches."""
        items = other_cache if _IS_GEMSEO_6 else ((x, *found) for x, found in other_cache.items())
        for inputs, outputs, jacobian in items:
            self.entries.store(inputs, outputs, jacobian)

    def clear(self) -> None:
        super().clear()
        self.entries.clear()
        self._last_index = 0

    @property
    def last_item(self) -> Any:
        """The entry that this process has stored last, or else the last in the file."""
        index = self._last_index or len(self)
        return _item(self.entries.entry(index)) if index else CacheItem({}, {}, {})

    last_entry = last_item

    def get_all_entries(self) -> Iterator[Any]:
        return map(_item, self.entries)

    def __iter__(self) -> Iterator[Any]:
        return self.get_all_entries() if _IS_GEMSEO_6 else (one.inputs for one in self.entries)

    def __getitem__(self, input_data: Mapping[str, Any]) -> Any:
        # GEMSEO changes the tolerance as it goes, as to 0 for finite differences.
        self.entries.tolerance = self.tolerance
        entry = self.entries.lookup(input_data)
        found = (entry.outputs, entry.jacobian) if entry else ({}, {})
        return CacheEntry(input_data, *found) if _IS_GEMSEO_6 else CacheEntry(*found)

    def __len__(self) -> int:
        return len(self.entries)


def _item(entry: Entry) -> Any:
    return CacheItem(entry.inputs, entry.outputs, entry.jacobian)


def _close(cache: slabio.Cache, process: int) -> None:
    if process == os.getpid():
        cache.close()
