"""Reading a source by users' selections, in one process and many times over."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from slabio.engine.readcache.holding import Holding
from slabio.engine.source import Source, allocate, read_into
from slabio.engine.storage.ranges import NETWORK
from slabio.engine.threads import run
from slabio.errors import naming
from slabio.file_formats.registry import is_url
from slabio.geometry.index import Array, Shape
from slabio.geometry.selection import Selection, parse_selection
from slabio.parallel.scratch import Scratch

_ALL = slice(None)


class Indexer:
    """Threads may share it. It is pickled without what it holds. `path` is for error messages."""

    def __init__(self, source: Source, holding: Holding, path: str) -> None:
        self.source, self._holding, self._path = source, holding, path
        self._held: Source | None = None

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
        if (result := (self._held or self._hold()).pick(key, False, out)) is not None:
            return result
        selection = self._parse(select)
        if out is None:
            out = allocate(selection.shape, self.source.schema.dtype)
        _check_shape(out, selection.shape)
        self._fill(selection, out)
        return out

    def read_many(self, selections: Iterable[Any], out: Array | None = None) -> Array:
        """Return the results of selections of one shape, stacked along a new first axis."""
        if isinstance(selections, Mapping | str) or not isinstance(selections, Iterable):
            raise TypeError(f"read_many takes a list of selections, not {selections!r}")
        if out is not None:
            self._check_type(out)
        keys = tuple([self._as_key(key) if type(key) is dict else key for key in selections])
        if (result := self._hold().pick(keys, True, out)) is not None:
            return result
        if not keys:
            if out is None or out.shape[:1] != (0,):
                raise ValueError("read_many needs at least one selection, to know the shape")
            return out
        parsed = list(map(self._parse, keys))
        shape = parsed[0].shape
        for number, selection in enumerate(parsed):
            if selection.shape != shape:
                raise ValueError(
                    f"{self._path}: read_many takes selections of one shape, but the first has "
                    f"{shape} and number {number} has {selection.shape}"
                )
        batch = allocate((len(keys), *shape), self.source.schema.dtype) if out is None else out
        _check_shape(batch, (len(keys), *shape))

        def read_one(number: int, _: Scratch) -> None:
            if self._hold().pick(keys[number], False, place := batch[number, ...]) is None:
                self._fill(parsed[number], place)

        workers = NETWORK.requests if is_url(self._path) else None
        run(read_one, range(len(keys)), nbytes=batch.nbytes, workers=workers)
        return batch

    def _as_key(self, select: dict[Any, Any]) -> Any:
        """Turn a selection by names into one by position, unless a name is wrong."""
        dims = self.source.schema.dims
        if all(map(dims.__contains__, select)):
            return tuple([_ALL if (item := select.get(d, _ALL)) is ... else item for d in dims])
        return select

    def _parse(self, select: Any) -> Selection:
        schema = self.source.schema
        try:
            return parse_selection(select, schema.shape, schema.dims)
        except (IndexError, KeyError, ValueError) as error:
            raise naming(self._path, error) from None

    def _fill(self, selection: Selection, out: Array) -> None:
        cells = np.asarray(out)[(*[_ALL if kept else None for kept in selection.kept], ...)]
        read_into(self._hold(), selection.indices, cells)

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


def _check_shape(out: Array, shape: Shape) -> None:
    if out.shape != shape:
        raise ValueError(f"out has the shape {out.shape}, but what is selected has {shape}")
