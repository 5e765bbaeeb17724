"""Creating contiguous datasets, whose cells the ranks write themselves.

h5py's ``create_dataset`` builds a type, a dataspace and a property list for every dataset, which
takes longer than writing a small one. Here the datasets of one save share them.
"""

from __future__ import annotations

import math
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5p, h5s, h5t

from slabio.engine.strided.layout import RawLayout
from slabio.geometry.index import Shape


class ContiguousDatasets:
    """Creates numeric datasets whose space is allocated at once and not filled."""

    def __init__(self, track_order: bool) -> None:
        self._track_order = track_order
        self._kinds: dict[tuple[str, bytes | None], tuple[h5t.TypeID, h5p.PropDCID]] = {}
        self._spaces: dict[Shape, h5s.SpaceID] = {}

    @staticmethod
    def can_hold(shape: Shape, dtype: np.dtype[Any]) -> bool:
        """Tell whether `create` can make this dataset: it is not empty, and of plain numbers."""
        return dtype.kind in "biufc" and dtype.metadata is None and math.prod(shape) > 0

    def create(
        self, group: h5py.Group, name: str, shape: Shape, dtype: np.dtype[Any], fill_value: Any
    ) -> tuple[h5py.Dataset, RawLayout]:
        """Create a dataset; return it, and where its cells lie in the file."""
        fill = None if fill_value is None else np.array(fill_value, dtype)
        kind = dtype.str, None if fill is None else fill.tobytes()
        if kind not in self._kinds:
            self._kinds[kind] = h5t.py_create(dtype, logical=True), self._properties(fill)
        if shape not in self._spaces:
            self._spaces[shape] = h5s.create_simple(shape)
        stored_type, properties = self._kinds[kind]
        link = None
        if not name.isascii():
            link = h5p.create(h5p.LINK_CREATE)
            link.set_char_encoding(h5t.CSET_UTF8)
        space = self._spaces[shape]
        dataset = h5d.create(group.id, name.encode(), stored_type, space, properties, link)
        return h5py.Dataset(dataset), RawLayout.single(shape, dtype, dataset.get_offset())

    def _properties(self, fill: Any) -> h5p.PropDCID:
        properties = h5p.create(h5p.DATASET_CREATE)
        properties.set_alloc_time(h5d.ALLOC_TIME_EARLY)
        properties.set_fill_time(h5d.FILL_TIME_NEVER)
        properties.set_obj_track_times(False)
        if self._track_order:
            properties.set_attr_creation_order(h5p.CRT_ORDER_TRACKED | h5p.CRT_ORDER_INDEXED)
        if fill is not None:
            properties.set_fill_value(fill)
        return properties
