"""The steps that all loaders share: find sources, join them, and read them into a Heat array."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from slabio.array import DistArray
from slabio.construct import from_local
from slabio.engine.collective.reading import read_slab
from slabio.engine.source import Source
from slabio.errors import user_stacklevel
from slabio.file_formats.base import finish_alone
from slabio.geometry.grid import even_edges
from slabio.geometry.index import Array
from slabio.geometry.partition import Partition, parse_split
from slabio.geometry.selection import find_axis
from slabio.heat.arguments import Default, as_slices, check
from slabio.heat.arrays import DNDarray, comm_for, numpy_type
from slabio.heat.casts import HeatCast, WatchedCast
from slabio.labels import make_labels
from slabio.loading.catalogs import open_catalog
from slabio.loading.paths import PathLike, as_path
from slabio.loading.request import Request, find_variable
from slabio.parallel.comm import steps_of
from slabio.schema import default_dims
from slabio.tensors import as_dndarray, holding_type, import_heat
from slabio.views import cf
from slabio.views.joined import concatenated
from slabio.views.labelled import Labelled, relabelled
from slabio.views.mapped import Mapped


class Reading:
    """The state of one call of a loader. Creating it is collective, and so are its methods."""

    def __init__(
        self,
        path: PathLike,
        dtype: Any,
        split: int | None,
        device: Any,
        comm: Any,
        splits: Sequence[int | None] = (),
        **others: Any,
    ) -> None:
        heat = import_heat()
        self._heat_comm = heat.sanitize_comm(comm)
        self._comm = comm_for(self._heat_comm)
        self.steps = steps_of(self._comm)

        def normalise() -> tuple[str, np.dtype[Any] | None, Any]:
            if splits and split not in splits:
                raise ValueError(f"{path}: split must be one of {splits}, not {split!r}")
            if not isinstance(split, Integral | None):
                raise TypeError(f"split must be an int or None, not {type(split).__name__}")
            named = dtype.heat_type if isinstance(dtype, Default) else dtype
            kind = None if named is None else numpy_type(named)
            return as_path(path), kind, heat.sanitize_device(device)

        self.path, self._dtype, self._device = self.steps.agree(normalise)
        check(self.steps, path=self.path, dtype=self._dtype, split=split, **others)
        self._split = split
        self._cast = (WatchedCast if isinstance(dtype, Default) else HeatCast)(self.path)

    def select(self, slices: Any) -> tuple[slice, ...]:
        select = self.steps.agree(lambda: as_slices(slices))
        check(self.steps, slices=select)
        return select

    def one(self, format: str, name: str | None = None, **options: Any) -> Source:
        """Return the source of a variable in the file at `path`, without decoding."""
        request = Request.of(self.path, name, None, False, None, None, format, options)
        catalog = open_catalog(self.steps, request)
        return self.steps.agree(lambda: find_variable(catalog, request.name, self.path)[1])

    def many(
        self, paths: Sequence[str], format: str, name: str | None = None, **options: Any
    ) -> Source:
        """Return a variable of several files, joined along the split axis whatever its labels."""
        request = Request.of(self.path, name, None, False, None, None, format, options)

        def inspect(path: str) -> Source:
            source = find_variable(finish_alone(request.inspect(path)), request.name, path)[1]
            return relabelled(source, dims=default_dims(source.schema.ndim), attrs={}, coords=())

        shares = self.steps.from_all(lambda: list(map(inspect, self.share(paths))))
        parts = [part for share in shares for part in share]
        if len(parts) == 1:
            return parts[0]
        return self.steps.agree(
            lambda: concatenated(parts, paths, self._joined_axis(parts[0].schema.ndim))
        )

    def share(self, items: Sequence[Any]) -> Sequence[Any]:
        """Return the consecutive part of `items` that falls to this rank. Not collective."""
        start, stop = even_edges(len(items), self.steps.size)[self.steps.rank :][:2]
        return items[start:stop]

    def read(self, source: Source, select: tuple[slice, ...] = ()) -> DNDarray:
        """Read the selected cells of a source into a Heat array."""

        def locate() -> tuple[Source, tuple[int, ...]]:
            variable = Labelled(None, source, {}).select(select)
            return variable.located(), parse_split(self._split, variable.source.schema.dims)

        def convert() -> Source:
            schema, dtype = located.schema, self._type_for(located.schema.dtype)
            if dtype == schema.dtype:
                return located
            return Mapped(replace(schema, dtype=dtype), located, self._cast)

        located, axes = self.steps.from_root(locate)
        partition = Partition.balanced(located.schema.shape, axes, self.steps.size)
        local = read_slab(self.steps, self.steps.agree(convert), partition)
        labels = make_labels(partition.shape, None)
        return self._finish(DistArray(local, partition, labels, self._comm))

    def from_blocks(self, make: Callable[[], list[Array]], axis: int | None = None) -> DNDarray:
        """Join the blocks that `make` gives on the ranks, by default along the split axis."""
        blocks = self.steps.agree(make)
        shares = self.steps.from_all(lambda: [(block.shape, block.dtype) for block in blocks])

        def join() -> tuple[Array, int]:
            shapes, types = zip(*(fact for share in shares for fact in share), strict=True)
            along = self._joined_axis(len(shapes[0])) if axis is None else axis
            dtype = self._type_for(np.result_type(*set(types)))
            nothing = np.empty((*shapes[0][:along], 0, *shapes[0][along + 1 :]), dtype)
            cast = [self._cast.to(block, dtype) for block in blocks]
            try:
                return np.concatenate([nothing, *cast], along), along
            except ValueError:
                raise ValueError(
                    f"{self.path}: the shapes {sorted(set(shapes))} do not join along axis {along}"
                ) from None

        array = from_local(*self.steps.agree(join), comm=self._comm)
        blocks.clear()
        return self._finish(array.resplit(self._split))

    def _joined_axis(self, ndim: int) -> int:
        return find_axis(self._split or 0, default_dims(ndim), f"{self.path}: split")

    def _type_for(self, stored: np.dtype[Any]) -> np.dtype[Any]:
        dtype = holding_type(stored, self.path) if self._dtype is None else self._dtype
        self._cast.check_types(stored, dtype)
        return dtype

    def _finish(self, array: DistArray) -> DNDarray:
        """Warn if the default type lost digits, and wrap the slabs in a Heat array."""
        if isinstance(cast := self._cast, WatchedCast):
            losses = [loss for found in self.steps.from_all(lambda: cast.losses) for loss in found]
            if losses:
                # A filter may turn warnings into errors on some ranks only.
                self.steps.agree(partial(self._warn, losses[0]))
        assert not isinstance(array.split, tuple)
        slabs = array.local, array.shape, array.split, array.is_balanced
        return self.steps.agree(
            lambda: as_dndarray(*slabs, self._comm, self._device, self.path, self._heat_comm)
        )

    def _warn(self, loss: str) -> None:
        warnings.warn(
            f"{self.path}: the default type, {self._dtype}, turns {loss}; pass dtype=None to keep "
            f"the stored type, or dtype=ht.{self._dtype} to accept this",
            UserWarning,
            stacklevel=user_stacklevel(),
        )


def unpacked(source: Source, what: str) -> Source:
    """Apply CF's scale and offset to a source. As in Heat, missing cells keep their value."""
    packing = cf.Packing.of(source.schema, what)
    if packing is None or not (packing.is_scaled or packing.signed != packing.stored):
        return source
    schema = replace(source.schema, dtype=packing.result_type(wants_float=False))
    return Mapped(schema, source, partial(_unpack, packing))


def _unpack(packing: cf.Packing, values: Array, out: Array) -> None:
    signed = values.view(packing.signed)
    missing = np.isin(signed, packing.missing)
    markers = signed[missing]
    replace(packing, missing=())(values, out)
    out[missing] = markers
