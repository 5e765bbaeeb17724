"""Looking at the values of a save, on all ranks, where its plan depends on them.

``pack=`` needs their range. An inherited valid range may be contradicted by them. Masked integers
need a marker that no other cell holds. And where source and target imply different markers, a
variable must declare one if, and only if, some cell holds either. All variables share the messages.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import field
from functools import cache, partial, reduce
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from slabio.blank import Blank
from slabio.cf import missing
from slabio.cf.packing import is_scaled
from slabio.cf.references import placing_variables
from slabio.engine.collective.schedule import Slabs
from slabio.engine.graphs import Computed, TileWork, computed_tiles
from slabio.engine.source import MemorySource, Source, read, tiles
from slabio.geometry.grid import Grid, row_block
from slabio.geometry.index import Array, cells_of, view, whole
from slabio.parallel.comm import Team
from slabio.saving.inputs import Item, Payload
from slabio.saving.options import Settings
from slabio.schema import Schema
from slabio.structs import dataclass, replace

T = TypeVar("T")

_CELLS_IN_CACHE = 2**18
_MASKED_CELLS = 2**21
"""Slicing a masked array takes as long as looking at `_CELLS_IN_CACHE` cells."""
_CANDIDATES = 2**16
"""How many integers, from the extreme of their type, are tried as a marker."""


class _Question(NamedTuple):
    """What rank 0 wants to know of one variable."""

    schema: Schema
    source: Source | None
    """The values, with their chunks looked up, unless they are in memory."""
    sought: list[Any]
    """Values of which it must be known whether some cell holds them."""
    valid: missing.ValidRange | None
    packs: bool


@dataclass
class _Findings:
    """What one rank, or all, have found in a variable. Missing cells are left out of the spans."""

    is_masked: bool = False
    held: set[Any] = field(default_factory=set)
    span: list[float] = field(default_factory=list)
    valid_span: list[float] = field(default_factory=list)
    has_invalid: bool = False
    has_valid: bool = False
    is_new: bool = False
    """Whether the values are not those that a file had."""

    def __or__(self, other: _Findings) -> _Findings:
        return _Findings(
            self.is_masked or other.is_masked,
            self.held | other.held,
            _span(np.array(self.span + other.span)),
            _span(np.array(self.valid_span + other.valid_span)),
            self.has_invalid or other.has_invalid,
            self.has_valid or other.has_valid,
            self.is_new or other.is_new,
        )


def surveyed(team: Team, payload: Payload, settings: Settings) -> Payload:
    """Return `payload` without masked arrays, and with what the plan needs to know. Collective."""
    items = dict(payload.items)
    if not (questions := team.from_root(partial(_questions, payload, settings))):
        return payload

    def combined(looks: Mapping[str, Callable[[Iterable[Array]], T]]) -> dict[str, T]:
        sources = {name: questions[name].source for name in looks}
        shares = team.from_all(partial(_found_on_rank, team, items, sources, looks))
        return {name: reduce(operator.or_, [share[name] for share in shares]) for name in looks}

    grows = settings.append is not None
    found = combined(
        {
            n: partial(_look, q._replace(source=None), items[n].is_as_read)
            for n, q in questions.items()
        }
    )
    types = {n: q.schema.dtype for n, q in questions.items() if _needs_spare(q, found[n])}
    # The first candidate needs no second pass if the first has looked for it in vain.
    spares = {
        name: default
        for name, dtype in types.items()
        if (default := missing.default_fill(dtype)) in questions[name].sought
        and default not in found[name].held
    }
    if types := {name: dtype for name, dtype in types.items() if name not in spares}:
        for name, is_taken in combined({n: partial(_taken, t) for n, t in types.items()}).items():
            spares[name] = next(iter(_candidates(types[name])[~is_taken]), None)

    def conclude() -> Payload:
        for name, question in questions.items():
            what = f"{settings.path}: {name}"
            item = _with_markers(items[name], question, found[name], spares.get(name), what)
            items[name] = _with_ranges(item, question, found[name], grows, what)
        return replace(payload, items=items)

    return team.agree(conclude)


def _questions(payload: Payload, settings: Settings) -> dict[str, _Question]:
    placing = placing_variables({name: item.schema for name, item in payload.items.items()})
    is_netcdf = cache(lambda: settings.choose_format().has_netcdf_types)
    creates, questions = settings.region is None, {}
    may_pack = creates and settings.fits_a_packing
    for name, item in payload.items.items():
        schema, data = item.schema, item.data
        if schema.dtype.kind not in "iuf" or isinstance(data, Blank) or item.is_verbatim:
            continue
        is_exact = item.is_label or name in placing
        sought = _sought(item, is_exact, is_netcdf) if creates else []
        pack = settings.of(name, item).pack if may_pack else None
        packs = pack is not None and pack.factors is None and not is_exact
        valid = None
        if (packs or (creates and item.is_range_doubtful)) and schema.attrs:
            valid = missing.ValidRange.of(schema.attrs, schema.dtype, exact=False)
        # Masked cells may be on other ranks only.
        may_be_masked = isinstance(data, Slabs) or np.ma.isMaskedArray(item.local)
        if sought or valid or packs or (may_be_masked and schema.dtype.kind != "f"):
            cells = whole(schema.shape)
            source = None if isinstance(data, Slabs | MemorySource) else data.located(cells)
            questions[name] = _Question(schema, source, sought, valid, packs)
    return questions


def _sought(item: Item, is_exact: bool, is_netcdf: Callable[[], bool]) -> list[Any]:
    """Return the values that call for a ``_FillValue`` if, and only if, some cell holds them.

    One that is declared in vain makes xarray read integers as floats, and CF allows none on
    coordinates. On other variables it does no harm, and saves reading them twice.
    """
    schema, is_float = item.schema, item.schema.dtype.kind == "f"
    implied, default = missing.implied_marker(schema), missing.default_fill(schema.dtype)
    if "_FillValue" in schema.attrs or item.holds_default is False:
        return []
    if is_float and not is_exact:
        return [implied] if implied is not None and item.local is not None else []
    if implied is not None and implied == default and not item.is_array and is_netcdf():
        return []
    is_harmless = is_scaled(schema.attrs) and not is_exact
    sought = [] if implied is None or is_harmless else [implied]
    if is_float and (item.is_array or schema.is_masked) and not isinstance(item.data, MemorySource):
        sought.append(np.nan)
    elif not is_float and default is not None and is_netcdf():
        sought.append(default)
    return sought


def _found_on_rank(
    team: Team,
    items: Mapping[str, Item],
    sources: Mapping[str, Source | None],
    looks: Mapping[str, Callable[[Iterable[Array]], Any]],
) -> dict[str, Any]:
    """Apply each variable's look to this rank's blocks of it. All of dask's are one graph."""
    found, works = {}, {}
    for name, look in looks.items():
        if isinstance(source := sources[name], Computed):
            own = range(team.rank, math.prod((blocks := source.grain()).counts), team.size)
            found[name] = look([])
            works[name] = TileWork(source, blocks, own, partial(_look_at_tile, look))
        else:
            found[name] = look(_share(items[name], source, team.rank, team.size))
    names = list(works)
    for number, result in computed_tiles(list(works.values())):
        found[names[number]] |= result
    return found


def _look_at_tile(look: Callable[[Iterable[Array]], T], _: int, tile: Array) -> T:
    return look([tile])


def _share(item: Item, source: Source | None, rank: int, ranks: int) -> Iterator[Array]:
    """Iterate over this rank's part of the values, tile by tile."""
    if isinstance(item.data, Slabs):
        rank, ranks = 0, 1
    if source is not None and source.schema.nbytes:
        boxes = tiles(source, whole(source.schema.shape)).boxes()
        yield from (read(source, cells_of(box)) for box in islice(boxes, rank, None, ranks))
    elif (local := item.local) is not None and local.size:
        cells = _MASKED_CELLS if np.ma.isMaskedArray(local) else _CELLS_IN_CACHE
        boxes = Grid.regular(local.shape, row_block(local.shape, cells)).boxes()
        yield from (view(local, box) for box in islice(boxes, rank, None, ranks))


def _look(question: _Question, is_as_read: bool, blocks: Iterable[Array]) -> _Findings:
    found = _Findings(is_new=not is_as_read)
    markers, valid = missing.markers_of(question.schema), question.valid
    for block in blocks:
        if isinstance(block, np.ma.MaskedArray):
            found.is_masked = found.is_masked or bool(block.mask.any())
            # Leaving out the masked cells is slow, and needless if no cell at all is of interest.
            is_plain = valid is None and not question.packs
            if is_plain and missing.marked(block.data, question.sought) is None:
                continue
            block = block.compressed()
        found.held |= {v for v in question.sought if missing.marked(block, [v]) is not None}
        if valid is None and not question.packs:
            continue
        if (mask := missing.marked(block, markers)) is not None:
            block = block[~mask]
        invalid = False if valid is None else valid.excludes(block)
        has_valid = np.count_nonzero(block == block) > np.count_nonzero(invalid)
        part = _Findings(has_invalid=bool(np.any(invalid)), has_valid=bool(has_valid))
        if question.packs:
            part.span = _span(block)
            part.valid_span = _span(block[~invalid]) if part.has_invalid else part.span
        found |= part
    return found


def _span(values: Array) -> list[float]:
    """Return the least and the greatest finite value, or an empty list."""
    finite = np.isfinite(values)
    values = values if finite.all() else values[finite]
    return [float(values.min()), float(values.max())] if values.size else []


def _candidates(dtype: np.dtype[Any]) -> Array:
    """Return the integers that may become a marker: netCDF's default, then the most extreme."""
    info = np.iinfo(dtype)
    steps = np.arange(min(_CANDIDATES, 2**info.bits)).astype(dtype)
    extremes = dtype.type(info.min) + steps if info.min else dtype.type(info.max) - steps
    return np.append(dtype.type(missing.DEFAULT_FILLS[dtype.str[1:]]), extremes)


def _needs_spare(question: _Question, found: _Findings) -> bool:
    """Tell whether a marker must be found: for masked cells, or in place of netCDF's default."""
    schema = question.schema
    markers = missing.markers_of(schema)
    holds_default = bool(found.held - set(markers)) and schema.dtype.kind != "f"
    return holds_default or (found.is_masked and not markers)


def _taken(dtype: np.dtype[Any], blocks: Iterable[Array]) -> Array:
    """Return the mask of the candidates that some cell holds."""
    candidates = _candidates(dtype)
    taken, low, high = np.zeros(len(candidates), bool), candidates.min(), candidates.max()
    for values in map(np.ma.compressed, blocks):
        taken |= np.isin(candidates, values[(low <= values) & (values <= high)])
    return taken


def _with_markers(item: Item, question: _Question, found: _Findings, spare: Any, what: str) -> Item:
    """Put a marker into masked cells, and forget an implied marker that no cell holds."""
    schema, markers = item.schema, missing.markers_of(question.schema)
    if found.is_masked and not markers and spare is None:
        raise ValueError(
            f"{what} holds every {schema.dtype}, so none can mark masked cells; widen it"
        )
    implied = missing.implied_marker(question.schema)
    if found.is_masked:
        schema = replace(schema, is_decoded=True, implied_fill=implied if markers else spare)
    elif implied in question.sought and implied not in found.held:
        schema = replace(schema, implied_fill=None)
    if any(value != value for value in question.sought):
        schema = replace(schema, fill_value=np.nan if any(v != v for v in found.held) else None)
    item = replace(item, schema=schema, spare=spare)
    if schema.dtype.kind != "f" and missing.default_fill(schema.dtype) in question.sought:
        item = replace(item, holds_default=bool(found.held - set(markers)))
    if isinstance(local := item.local, np.ma.MaskedArray):
        item = item.with_local(local.filled(markers[0] if markers else spare or 0))
    return item


def _with_ranges(item: Item, question: _Question, found: _Findings, grows: bool, what: str) -> Item:
    """Note the span that ``pack=`` must fit, and drop a valid range that new values contradict."""
    if question.packs:
        low, high = found.span or (0.0, 0.0)
        least, greatest = found.valid_span or (low, high)
        if high / 2 - low / 2 > greatest - least:
            raise ValueError(
                f"{what} has cells outside its valid range, so pack= would span {low:.7g} to "
                f"{high:.7g} instead of {least:.7g} to {greatest:.7g}. If they are missing, read "
                'the source with decode="mask"; if they are data, pass pack=(type, scale, offset)'
            )
        item = replace(item, span=(low, high))
    # The steps that will follow new values may contradict the range when it is too late to drop it.
    is_at_stake = found.has_invalid or (grows and not item.is_label)
    is_wrong = is_at_stake if found.is_new else found.has_invalid and not found.has_valid
    if item.is_range_doubtful and question.valid and is_wrong:
        attrs = item.schema.attrs
        item = item.with_attrs({key: attrs[key] for key in attrs if key not in missing.VALID})
    return item
