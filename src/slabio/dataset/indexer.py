"""Reading a source by users' selections, in one process and many times over."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from slabio.cf.missing import markers_of, masked
from slabio.engine.readcache.holding import Holding
from slabio.engine.source import Source, allocate, read_into, read_scattered
from slabio.engine.threads import run
from slabio.geometry.grid import Edges, block_at
from slabio.geometry.index import (
    Array,
    Index,
    Indices,
    Shape,
    as_array,
    simplify,
)
from slabio.geometry.selection import Selection, parse_selection
from slabio.loading.catalogs import naming_errors
from slabio.parallel.scratch import Scratch

_ALL = slice(None)


class Indexer:
    """Reads of one source, which threads may share. A pickled copy has no cached chunks."""

    def __init__(self, source: Source, holding: Holding, path: str) -> None:
        self.source, self._holding, self._path = source, holding, path
        self._held: Source | None = None
        self._may_be_masked = source.schema.dtype.kind in "iu" and bool(markers_of(source.schema))

    def __reduce__(self) -> tuple[type[Indexer], tuple[Source, Holding, str]]:
        return Indexer, (self.source, self._holding, self._path)

    def _hold(self) -> Source:
        self._held = self._held or self.source.held(self._holding)
        return self._held

    def read(self, select: Any, out: Array | None = None) -> Array:
        """Return the cells of any ``select=`` form, in `out` if that is given."""
        if out is not None:
            self._check_type(out)
        key = self._as_key(select) if type(select) is dict else select
        if (result := (self._held or self._hold()).pick(key, False, out)) is None:
            selection = self._parse(select)
            result = self._buffer(selection.shape, out)
            read_into(self._hold(), selection.indices, _with_all_axes(result, selection))
        return masked(result, self.source.schema) if self._may_be_masked else result

    def read_many(self, selections: Iterable[Any], out: Array | None = None) -> Array:
        """Return the results of selections of one shape, stacked along a new first axis."""
        if isinstance(selections, Mapping | str) or not isinstance(selections, Iterable):
            raise TypeError(f"read_many takes a list of selections, not {selections!r}")
        if out is not None:
            self._check_type(out)
        keys = tuple([self._as_key(key) if type(key) is dict else key for key in selections])
        if (result := self._hold().pick(keys, True, out)) is None:
            result = self._read_batch(keys, out)
        return masked(result, self.source.schema) if self._may_be_masked else result

    def _read_batch(self, keys: tuple[Any, ...], out: Array | None) -> Array:
        """Read on the threads. Selections within the same chunks are read together."""
        if not keys:
            if out is None or out.shape[:1] != (0,):
                raise ValueError("read_many needs at least one selection, to know the shape")
            return out
        parsed, held = list(map(self._parse, keys)), self._hold()
        shape, edges, groups = parsed[0].shape, held.grain().edges, defaultdict(list)
        for number, selection in enumerate(parsed):
            if selection.shape != shape:
                raise ValueError(
                    f"{self._path}: read_many takes selections of one shape, but the first has "
                    f"{shape} and number {number} has {selection.shape}"
                )
            if 0 not in shape:
                groups[tuple(map(_first_and_last_block, selection.indices, edges))].append(number)
        batch = self._buffer((len(keys), *shape), out)

        def read_group(numbers: list[int], _: Scratch) -> None:
            first = numbers[0]
            if len(numbers) > 1 or held.pick(keys[first], False, batch[first, ...]) is None:
                wanted = [parsed[number].indices for number in numbers]
                places = [_with_all_axes(batch[number, ...], parsed[number]) for number in numbers]
                _read_together(held, wanted, places)

        run(read_group, groups.values(), nbytes=batch.nbytes, workers=held.access().requests)
        return batch

    def _buffer(self, shape: Shape, out: Array | None) -> Array:
        if out is not None and out.shape != shape:
            raise ValueError(f"out has the shape {out.shape}, but what is selected has {shape}")
        return allocate(shape, self.source.schema.dtype) if out is None else out

    def _as_key(self, select: dict[Any, Any]) -> Any:
        """Turn a selection by names into one by position, unless a name is wrong."""
        dims = self.source.schema.dims
        if all(map(dims.__contains__, select)):
            return tuple([_ALL if (item := select.get(d, _ALL)) is ... else item for d in dims])
        return select

    def _parse(self, select: Any) -> Selection:
        schema = self.source.schema
        with naming_errors(self._path):
            return parse_selection(select, schema.shape, schema.dims)

    def _check_type(self, out: Any) -> None:
        if not isinstance(out, np.ndarray):
            raise TypeError(f"out must be a NumPy array, not {type(out).__name__}")
        if out.dtype != (dtype := self.source.schema.dtype):
            raise TypeError(
                f"out has the type {out.dtype}, but the variable has {dtype}; "
                "slabio.open takes dtype= to change it"
            )
        if not out.flags.writeable:
            raise ValueError("out is read-only")


def _with_all_axes(values: Array, selection: Selection) -> Array:
    """Return a view in which the axes that integers have dropped have length one."""
    return np.asarray(values)[(*[_ALL if kept else None for kept in selection.kept], ...)]


def _first_and_last_block(index: Index, edges: Edges) -> tuple[int, int]:
    return block_at(edges, int(index[0])), block_at(edges, int(index[-1]))


def _read_together(source: Source, wanted: list[Indices], places: list[Array]) -> None:
    """Fill each place with its `wanted` cells, in one pass over the cells that any needs."""
    if len(wanted) == 1:
        return read_into(source, wanted[0], places[0])
    by_axis = zip(*wanted, strict=True)
    union = tuple(simplify(np.unique(np.concatenate(list(map(as_array, i))))) for i in by_axis)
    positions = [
        tuple(map(np.searchsorted, map(as_array, union), map(as_array, i))) for i in wanted
    ]
    read_scattered(source, union, list(zip(positions, places, strict=True)))
