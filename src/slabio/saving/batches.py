"""An append of many steps as several commits, so that a run which is killed can be resumed.

With ``duplicates=``, a second run passes over the steps that the first has committed. Batches end
where the target's chunks do, and do not depend on the clock, so both runs lead to the same store.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from slabio.cf.times import Recount, is_time
from slabio.engine.collective.stepper import cut_slabs
from slabio.engine.collective.write import Progress
from slabio.engine.source import MemorySource, Source, read
from slabio.file_formats.base import Catalog
from slabio.geometry.index import Array
from slabio.geometry.selection import parse_selection
from slabio.join.inputs import index_coordinate
from slabio.loading.catalogs import open_catalog
from slabio.loading.request import Request
from slabio.parallel.comm import Team
from slabio.saving import ragged
from slabio.saving.driver import store
from slabio.saving.inputs import Item, Payload
from slabio.saving.options import Settings
from slabio.saving.survey import surveyed
from slabio.structs import replace
from slabio.views.labelled import selected

BATCH_BYTES = 256 * 2**20
"""The new values that each rank writes between two commits, unless ``memory=`` is smaller."""


def store_in_batches(
    team: Team, payload: Payload, settings: Settings, progress: Progress | None
) -> None:
    """Save `payload`: as one commit, or as several if a second run would resume. Collective."""
    is_resumable = settings.duplicates is not None and not settings.fits_a_packing
    edges = team.from_root(partial(_edges, payload, settings, team.size)) if is_resumable else []
    if len(edges) <= 2:
        return store(team, payload, settings, progress)
    if team.from_root(lambda: not target_of(settings).variables.keys() >= set(payload.data)):
        # The first batch creates the variables, and gives them the markers that its own cells need.
        # Where later cells need others, only one commit of all steps can store them.
        payload = surveyed(team, payload, settings)
        first = some_steps(payload, str(settings.append), slice(0, edges[1]), team.rank)
        if _markers(surveyed(team, first, settings)) != _markers(payload):
            return store(team, payload, settings, progress)
    total = sum(item.schema.nbytes for item in payload.items.values())
    for start, stop in itertools.pairwise(edges):
        batch = some_steps(payload, str(settings.append), slice(start, stop), team.rank)
        # Only the first batch may demand that the target is new.
        own = replace(settings, mode=None) if start and settings.mode == "x" else settings
        report = progress and partial(_report, progress, start / edges[-1], stop / edges[-1], total)
        store(team, batch, own, report)


def _markers(payload: Payload) -> list[tuple[Any, ...]]:
    """Return the survey's findings that decide each new variable's ``_FillValue``."""
    return [(i.holds_default, i.spare, i.schema.implied_fill) for i in payload.items.values()]


def _report(progress: Progress, begin: float, end: float, total: int, done: int, of: int) -> None:
    """Report the progress of the batch that covers the fraction `begin` to `end` of the whole."""
    progress(round(total * (end if done >= of else begin + (end - begin) * done / of)), total)


def _edges(payload: Payload, settings: Settings, ranks: int) -> list[int]:
    """Return the steps at which batches begin, and the number of all steps."""
    dim = str(settings.append)
    items = {name: item for name, item in payload.items.items() if dim in item.schema.dims}
    lengths = {item.schema.shape[item.schema.dims.index(dim)] for item in items.values()}
    budget = ranks * min(BATCH_BYTES, 3 * settings.round_bytes)
    if len(lengths) != 1 or (total := sum(i.schema.nbytes for i in items.values())) <= budget:
        return []
    (length,), target = lengths, target_of(settings)
    is_new, stored = _new_steps(items, target, dim, length)
    depth = max(_chunk_depth(name, item, settings, target) for name, item in items.items())
    size = math.ceil(max(budget * length // total, 1) / depth) * depth
    is_written = is_new | (settings.duplicates == "last")
    # A batch ends when the target's length reaches a multiple of `size`.
    reach = np.cumsum(is_written) + (stored if settings.duplicates == "first" else 0)
    ends = np.flatnonzero(is_written & (reach % size == 0)) + 1
    return sorted({0, *ends.tolist(), length})


def target_of(settings: Settings) -> Catalog:
    """Return what the target holds. Whatever is wrong with it, the save itself will report."""
    options = {key: value for key, value in settings.options.items() if key == "storage_options"}
    with suppress(OSError, ValueError):
        request = Request.of(
            [settings.path], None, None, False, None, None, settings.format, options
        )
        return open_catalog(Team(), request)
    return Catalog({})


def _new_steps(
    items: Mapping[str, Item], target: Catalog, dim: str, length: int
) -> tuple[Array, int]:
    """Tell which steps the target lacks, and how many it has. This only sizes the batches."""
    sources = {name: item.data for name, item in items.items() if isinstance(item.data, Source)}
    if (name := index_coordinate(sources, dim)) is None or name not in target.variables:
        return np.ones(length, bool), 0
    given, stored = sources[name], target.variables[name]
    times = read(given)
    if is_time(given.schema.attrs):
        with suppress(ValueError):
            times = Recount.between(given.schema.attrs, stored.schema.attrs, name)(times)
    return ~np.isin(times, known := read(stored)), known.size


def _chunk_depth(name: str, item: Item, settings: Settings, target: Catalog) -> int:
    """Return how many steps a chunk of a data variable holds in the target, or will hold."""
    dim, schema, encoding = settings.append, item.schema, item.schema.encoding
    chunks, dims = settings.of(name, item).chunks, schema.dims
    if name in target.variables:
        chunks, dims = (stored := target.variables[name].schema).chunks, stored.dims
    elif chunks is None and encoding is not None:
        chunks, dims = encoding.chunks, encoding.dims
    if isinstance(chunks, tuple | list):
        chunks = dict(zip(dims, chunks, strict=False))
    depth = chunks.get(dim) if isinstance(chunks, Mapping) and not item.is_label else 1
    return depth if isinstance(depth, int) and depth > 0 else 1


def some_steps(payload: Payload, dim: str, steps: slice, rank: int) -> Payload:
    """Return a run of the steps in `payload`, with their share of any ragged variable."""
    cuts = {dim: steps}
    for name, sample in ragged.counts_in(payload.items, dim).items():
        counts = ragged.counts_of(payload.items[name], name)
        cuts[sample] = slice(int(counts[: steps.start].sum()), int(counts[: steps.stop].sum()))
    items = dict(payload.items)
    for name, item in items.items():
        if (own := ragged.dim_of(item, dim, cuts)) in item.schema.dims:
            items[name] = _cut(item, item.schema.dims.index(own), cuts[own], rank)
    return replace(payload, items=items)


def _cut(item: Item, axis: int, cells: slice, rank: int) -> Item:
    def of_source(source: Source) -> Source:
        key = (*[slice(None)] * axis, cells)
        return selected(source, parse_selection(key, source.schema.shape, source.schema.dims))

    data, shape = item.data, list(item.schema.shape)
    shape[axis] = cells.stop - cells.start
    item = replace(item, schema=replace(item.schema, shape=tuple(shape)))
    if isinstance(data, Source):
        characters = item.characters and of_source(item.characters)
        assert characters is None or isinstance(characters, MemorySource)
        return replace(item, data=of_source(data), characters=characters)
    run = range(cells.start, cells.stop)
    return replace(item, data=cut_slabs(data.partition, data.local, rank, axis, run))
