"""Finding the range of values of each variable that ``pack=`` must fit, across all ranks."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from slabio.engine.collective.routing import Slabs
from slabio.engine.source import MemorySource, Source, read, tiles
from slabio.geometry.index import Array, cells_of, whole
from slabio.parallel.comm import Steps
from slabio.saving.items import Contents, Item
from slabio.saving.settings import Settings
from slabio.schema import Schema, default_dims
from slabio.views.cf import markers_in


def with_ranges(steps: Steps, contents: Contents, settings: Settings) -> Contents:
    """Return `contents` with `Item.span` set for each item that needs it. Collective."""
    if not settings.fits_a_packing or settings.region is not None:
        return contents
    items = dict(contents.items)
    for name, item in contents.items.items():
        pack = settings.of(name, item).pack
        if pack is None or pack.factors is not None or item.schema.dtype.kind != "f":
            continue
        data = item.data
        if not isinstance(data, Slabs | MemorySource):
            data = steps.from_root(partial(data.located, whole(item.schema.shape)))
        shares = steps.from_all(partial(_extremes, item, _share(data, steps.rank, steps.size)))
        found = list(itertools.chain.from_iterable(shares))
        items[name] = replace(item, span=(min(found, default=0.0), max(found, default=0.0)))
    return replace(contents, items=items)


def _share(data: Slabs | Source, rank: int, ranks: int) -> Iterator[Array]:
    """Iterate over this rank's part of the values, tile by tile."""
    if isinstance(data, Slabs):
        schema = Schema(data.local.shape, data.local.dtype, default_dims(data.local.ndim))
        data, rank, ranks = MemorySource(schema, data.local), 0, 1
    if data.schema.nbytes:
        boxes = tiles(data, whole(data.schema.shape)).boxes()
        for box in itertools.islice(boxes, rank, None, ranks):
            yield read(data, cells_of(box))


def _extremes(item: Item, blocks: Iterable[Array]) -> list[float]:
    """Return the least and greatest finite value that is not missing, or an empty list."""
    markers = markers_in(item.schema.attrs, item.schema.dtype)
    found: list[float] = []
    for block in blocks:
        good = np.isfinite(block) & ~np.isin(block, markers)
        if (values := block if good.all() else block[good]).size:
            found = [min([float(values.min()), *found]), max([float(values.max()), *found])]
    return found
