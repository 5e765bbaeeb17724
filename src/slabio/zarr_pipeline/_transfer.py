"""One read or write of zarr-python's, as work for the engine's threads."""

from __future__ import annotations

import asyncio
import math
import os
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
from zarr.abc.codec import Codec

from slabio.engine.chunked.chunks import PointOverlap
from slabio.engine.storage.folders import Folder
from slabio.engine.threads import batch_size, batched, run
from slabio.errors import FormatError
from slabio.file_formats.zarr.bridge import adopt
from slabio.file_formats.zarr.codecs import PickleCodecError, StoredForm, form_of
from slabio.file_formats.zarr.internals import IncompatibleZarrError
from slabio.file_formats.zarr.shards import span, split
from slabio.file_formats.zarr.sink import ChunkUpdate, ObjectWriter
from slabio.file_formats.zarr.source import read_objects
from slabio.geometry.grid import Overlap, Span, is_box, outer_of
from slabio.geometry.index import (
    Array,
    Index,
    Shape,
    as_array,
    as_key,
    is_ascending,
    simplify,
    take,
)
from slabio.parallel.scratch import Scratch
from slabio.schema import native
from slabio.structs import replace


def _cells(key: Any, length: int) -> Index:
    if isinstance(key, slice):
        return range(*key.indices(length))
    if isinstance(key, int | np.integer):
        return range(int(key), int(key) + 1)
    array = np.asarray(key).reshape(-1)
    return np.flatnonzero(array) if array.dtype.kind == "b" else array.astype(np.int64, copy=False)


def _token(key: Any) -> Any:
    """Return a hashable stand-in for a slice or an index array."""
    if type(key) is slice:
        return key.start, key.stop, key.step
    return (key.dtype, key.tobytes()) if isinstance(key, np.ndarray) else key


_ONLY_PLACE = slice(0, 1)
_ANY_LENGTH = 2**62


class Translator:
    """Translates the selections of one call, and caches the spans that objects in a row share.

    zarr describes each object's share by `cells`, a subscript into the object, and `places`, the
    subscript of the same cells in the user's array.
    """

    def __init__(self, first: Any, places: Any, drop_axes: Sequence[int], *, writes: bool) -> None:
        self.points = not isinstance(places, tuple)
        self.dropped = tuple(
            axis
            for axis, key in enumerate(() if self.points else first)
            if axis in drop_axes or isinstance(key, int | np.integer)
        )
        """The axes that the user's array lacks. Overlaps treat them as axes of length one."""
        self.extent = [0] * (1 if self.points else len(first))
        """The shape of the user's array, as far as the selections so far have revealed it."""
        self._writes = writes
        self._known: dict[Any, Span] = {}

    def part(self, cells: Any, places: Any, shape: Shape) -> Overlap:
        """Return the overlap for one object of `shape`."""
        if self.points:
            return self._points(cells, places)
        if self.dropped:
            places = list(places)
            for axis in self.dropped:
                places.insert(axis, _ONLY_PLACE)
        spans = []
        for axis, length in enumerate(shape):
            token = (axis, length, _token(cells[axis]), _token(places[axis]))
            if token not in self._known:
                self._known[token] = self._axis(axis, cells[axis], places[axis], length)
            spans.append(self._known[token])
        return tuple(spans)

    def _axis(self, axis: int, cells: Any, places: Any, length: int) -> Span:
        """Return one axis's span, with ascending cells.

        A cell written twice gets its last value.
        """
        inner = _cells(cells, length)
        # For a slice that ends before it starts, zarr gives places with a negative end.
        outer = _cells(places, _ANY_LENGTH) if len(inner) else range(0)
        if len(outer):
            last = outer[-1] if isinstance(outer, range) else outer.max()
            self.extent[axis] = max(self.extent[axis], int(last) + 1)
        if not is_ascending(inner):
            inner, outer = as_array(inner), as_array(outer)
            order = np.lexsort((outer, inner))
            if self._writes:
                order = order[np.append(np.diff(inner[order]) != 0, True)]
            inner, outer = inner[order], outer[order]
        return span(0, as_key(simplify(inner)), as_key(simplify(outer)), len(inner))

    def _points(self, cells: Any, places: Any) -> PointOverlap:
        outer = _cells(places, _ANY_LENGTH)
        if self._writes:
            if not isinstance(outer, range):
                order = np.argsort(outer)  # As in NumPy, the last value wins.
                cells, outer = [key[order] for key in cells], outer[order]
            self.extent[0] = max(self.extent[0], int(outer[-1]) + 1)
        return PointOverlap([span(0, key, as_key(outer), len(outer)) for key in cells])


_BRIEF_BYTES = 128 * 1024
"""A local read of up to this size costs less than starting a thread for it."""
_locks: list[threading.Lock] = []
"""Locks, chosen by an object's key, that serialise partial writes to one object."""


def _renew_locks() -> None:
    _locks[:] = [threading.Lock() for _ in range(256)]


_renew_locks()
os.register_at_fork(after_in_child=_renew_locks)


class UnsupportedError(Exception):
    """The engine cannot handle this call. It is raised before anything is read or written."""


class _Request(NamedTuple):
    """The cells to transfer of one object, and whether they are all of its cells."""

    key: str
    part: Overlap
    covers: bool


class PipelineCall:
    """One read or write of many objects.

    It is created on zarr's event loop, but must be run on another thread unless it `is_brief`.
    """

    def __init__(
        self,
        codecs: Sequence[Codec],
        batch: Sequence[Any],
        values: Any,
        drop_axes: tuple[int, ...],
        *,
        writes: bool,
    ) -> None:
        if len(batch[0]) != 5:
            raise UnsupportedError("the form in which this version of zarr describes a chunk")
        path, spec, cells, places, _ = batch[0]
        if not isinstance(values, np.ndarray):
            raise UnsupportedError("arrays that are not NumPy's")
        self._store = adopt(path.store, asyncio.get_running_loop())
        self._translator = translator = Translator(cells, places, drop_axes, writes=writes)
        self.keys = [entry[0].path for entry in batch]
        # Chunks differ in shape only on a rectilinear grid.
        groups: dict[Shape, list[_Request]] = {}
        for key, (_, own, cells, places, covers) in zip(self.keys, batch, strict=True):
            part = translator.part(cells, places, own.shape)
            groups.setdefault(own.shape, []).append(_Request(key, part, covers))
        self._groups = [
            (self._form(codecs, spec, shape), requests) for shape, requests in groups.items()
        ]
        codec = self._groups[0][0].codec
        if native(values.dtype) != native(codec.dtype):
            raise UnsupportedError(f"values of {values.dtype} with chunks of {codec.dtype}")
        values = np.asarray(values)
        if writes:
            values = self._broadcast(values)
        self._values = np.expand_dims(values, translator.dropped)
        self.is_brief = (
            isinstance(self._store, Folder)
            and sum(
                len(requests) * math.prod(form.object_shape) * codec.dtype.itemsize
                for form, requests in self._groups
            )
            <= _BRIEF_BYTES
        )

    def _form(self, codecs: Sequence[Codec], spec: Any, shape: Shape) -> StoredForm:
        own = type(spec)(shape, spec.dtype, spec.fill_value, spec.config, spec.prototype)
        try:
            form = form_of(codecs, own)
        except PickleCodecError as error:
            raise FormatError(f"{self._store.name(self.keys[0])} is not used: {error}") from None
        except (ValueError, IncompatibleZarrError) as error:
            raise UnsupportedError(f"this array ({error})") from None
        if not form.is_direct:
            raise UnsupportedError(f"{form.codec.dtype} with the codecs {list(codecs)}")
        return replace(form, omits_fill=False) if spec.config.write_empty_chunks else form

    def _broadcast(self, values: Array) -> Array:
        extent, dropped = self._translator.extent, self._translator.dropped
        shape = tuple(n for axis, n in enumerate(extent) if axis not in dropped)
        while values.ndim > len(shape) and len(values) == 1:
            values = values[0, ...]
        try:
            return np.broadcast_to(values, shape)
        except ValueError:
            raise ValueError(
                f"{self._store.name(self.keys[0])}: values of shape {values.shape} do not fit a "
                f"selection of shape {shape}"
            ) from None

    def read(self) -> set[str]:
        """Read into the user's array, and return the keys of the objects that are missing."""
        missing: set[str] = set()
        for form, requests in self._groups:
            parts = (request[:2] for request in requests)
            missing |= read_objects(self._store, form, parts, len(requests), self._values)
        return missing

    def write(self) -> None:
        for form, requests in self._groups:
            self._write(ObjectWriter(form, self._store, self._store), requests)

    def _write(self, writer: ObjectWriter, requests: list[_Request]) -> None:
        codec, sharding = writer.form.codec, writer.form.sharding

        def write_chunks(batch: list[_Request], scratch: Scratch) -> None:
            for some in [batch] if all(r.covers for r in batch) else batched(batch, 1):
                updates = [self._update(r.part, r.covers, codec.shape) for r in some]
                with self._turn(some[0].key, some[0].covers):
                    writer.write_chunks([request.key for request in some], updates, scratch)

        def write_shards(batch: list[_Request], scratch: Scratch) -> None:
            assert sharding is not None
            for key, part, covers in batch:
                # zarr keeps the cells of a shard beyond the array's end, for a later resize.
                covers = covers and tuple(span.size for span in part) == sharding.shape
                parts = split(part, codec.shape, sharding.counts)
                updates = {n: self._update(p, covers, codec.shape) for n, p in parts.items()}
                with self._turn(key, covers):
                    writer.write_shard(key, updates, covers, scratch)

        nbytes = math.prod(writer.form.object_shape) * codec.dtype.itemsize
        workers = self._store.workers(nbytes)
        batches = batched(requests, 1 if workers else batch_size(len(requests), nbytes))
        work = write_chunks if sharding is None else write_shards
        run(work, batches, nbytes=len(requests) * nbytes, workers=workers)

    def _turn(self, key: str, covers: bool) -> AbstractContextManager[Any]:
        """Return the lock for a read-modify-write of an object. A complete overwrite needs none."""
        return nullcontext() if covers else _locks[hash(key) % len(_locks)]

    def _update(self, part: Overlap, covers: bool, shape: Shape) -> ChunkUpdate:
        if isinstance(part, PointOverlap):
            return ChunkUpdate(part, self._values[part[0].outer], False)
        outer = outer_of(part)
        key: Any = (*outer, ...)
        block = self._values[key] if is_box(part) else take(self._values, outer)
        return ChunkUpdate(part, block, covers or block.shape == shape)
