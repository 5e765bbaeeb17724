"""Laying out HDF5 datasets so that every rank can write its own bytes."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import h5py
import numpy as np
from h5py import h5d, h5p, h5s, h5t

from slabio.engine.commit.transaction import Stage
from slabio.engine.sink import LibrarySink, Sink
from slabio.engine.storage.files import FileRef
from slabio.engine.storage.output import OutputFile
from slabio.engine.strided.layout import RawLayout
from slabio.engine.strided.sink import RawSink
from slabio.errors import naming, user_stacklevel
from slabio.file_formats.base import Change, FileWriter, Plan
from slabio.file_formats.capacity import Capacity
from slabio.file_formats.hdf5.access import flush_writers, has_link
from slabio.file_formats.hdf5.attributes import check_name, storable, write_attrs
from slabio.file_formats.hdf5.editor import Editor
from slabio.file_formats.hdf5.original import SMALL_BYTES, Original, link_properties
from slabio.file_formats.hdf5.pipeline import NO_FILTERS, FilterPipeline, pipeline_for, plugins
from slabio.file_formats.hdf5.scales import attach_scales
from slabio.file_formats.hdf5.sinks import (
    ChunkSink,
    clear_cut_cells,
    grid_of,
    keep_padding,
    put_unconverted,
    put_unit,
)
from slabio.file_formats.hdf5.storage import (
    ChunkIndex,
    ChunkList,
    all_chunks,
    can_list_chunks,
    has_bytes_of_numpy,
    storage_of,
)
from slabio.file_formats.hdf5.types import holds_references, stored_type
from slabio.geometry.grid import BlockIndex, Grid, Overlap, default_chunks
from slabio.geometry.index import Array, Shape
from slabio.parallel import interrupts
from slabio.schema import Attrs, Schema, group_of, leaf_of, native

_CHUNK_BYTES = 2**20
_LARGEST_CHUNK = 2**31 - 2**26
_ALLOCATED_BYTES = 2**20
"""From so many bytes on, writes are faster if their space on disk is allocated first."""
_PROBED_BYTES = 2**24
"""If the chunks to be found hold more than this, the whole index is listed instead."""
_Limits: TypeAlias = tuple[int | None, ...]


class Hdf5Writer(FileWriter):
    """Defines groups and datasets with h5py, and has HDF5 allocate space that the ranks fill."""

    netcdf = False
    _has_resumed = False

    def __init__(self, stage: Stage, plan: Plan) -> None:
        self.path, self.plan, self._hosts = stage.path, plan, stage.hosts
        self._output = stage.new_file() if plan.existing is None else stage.in_place()
        self.original: Original | None = None
        settings: dict[str, Any] = {"track_order": self.netcdf}
        if (origin := plan.origin) is not None and origin.file and origin.version is None:
            self.original = Original(plan, origin, self.path, netcdf=self.netcdf)
            settings = self.original.file_settings
        try:
            self._editor = Editor(self._output, rdcc_nbytes=0, **settings)
        except BaseException:
            self._close_original()
            raise
        self.h5 = self._editor.h5
        self._copied: set[str] = set()
        """The variables that HDF5 has copied with their values."""
        self._unconverted: set[str] = set()
        """The variables whose values go into their source's type as they are."""
        self.datasets: dict[str, h5py.Dataset] = {}
        self._groups: dict[str, h5py.Group] = {}
        self._layouts: dict[str, RawLayout] = {}
        self._step_sinks: dict[str, Sink] = {}
        self._extended: dict[str, Shape] = {}
        self._chunks: dict[str, Shape] = {}
        self._spacers: list[h5d.DatasetID] = []
        self._last_chunks: dict[str, tuple[list[list[int]], ChunkIndex | None]] = {}
        """The corners and the index of chunks that steps are filling. Unfiltered, they stay put."""

    def lay_out(self) -> Mapping[str, Sink]:
        self._groups[""] = h5py.Group(h5py.h5g.open(self.h5.id, b"/"))
        created, groups = self.plan.created, self.plan.groups
        if self.original is not None:
            self._editor.overlay.file.write(self.original.user_block, 0)
            created, groups = self.original.lay_out(self.h5, self._create, self._write_attrs)
        for name, attrs in groups.items():
            if self.original is not None and (model := self.original.merged_group(name)):
                self.original.copy_attrs(model.id, self.group(name).id, attrs, False)
            else:
                self._write_attrs(self.group(name), attrs)
        self.define(created)
        if self.original is not None:
            self.original.finish()
            self._close_original()
        self._allocate(list(self._layouts.values()))
        sinks = {
            name: RawSink(self._output, self._layouts[name])
            if name in self._layouts
            else self._sink(name)
            for name in self.plan.created
            if name in self._layouts or self._needs_values(name)
        }
        for name, change in self.plan.changed.items():
            self.datasets[name] = self.find(name)
            before = self.datasets[name].shape
            self.resize(name, change.shape)
            sinks[name] = self._sink(name, change, before)
        self.resize_dimensions({name: change.shape for name, change in self.plan.changed.items()})
        self._editor.overlay.check()
        if self._hosts > 1:
            self._spacers = [_spacer(self.h5) for name in self._chunks if name in self.plan.created]
        self._step_sinks = {name: sinks[name] for name in self.plan.stepping}
        return sinks

    def _needs_values(self, name: str) -> bool:
        """Tell whether a new variable has a dataset of its own, which the ranks are to fill."""
        if name not in self.datasets or name in self._copied:
            return False
        return name not in self.plan.blank or self.datasets[name].chunks is None

    @interrupts.uninterrupted
    def reserve(
        self, name: str, cells: Sequence[BlockIndex], sizes: Sequence[int]
    ) -> Sequence[int]:
        dataset, chunks = self.datasets[name].id, self._chunks[name]
        corners = [tuple(map(operator.mul, block, chunks)) for block in cells]
        offsets = self._editor.overlay.reserve_chunks(dataset, corners, sizes)
        self._spacers.clear()  # Before a chunk followed them, HDF5 would only shorten the file.
        return offsets

    def extend(self, name: str, shape: Shape) -> None:
        self.datasets[name].id.set_extent(shape)
        self._extended[name] = shape

    @interrupts.uninterrupted
    def put(self, name: str, unit: Overlap, block: Array) -> None:
        if name in self._unconverted:
            put_unconverted(self.datasets[name], unit, block)
        else:
            put_unit(self.datasets[name], unit, block, f"{self.path}: {name!r}")
        self._editor.overlay.check()

    def finish(self) -> None:
        self.resize_dimensions(self._extended)
        self._editor.finish()

    def flush(self) -> bool:
        # Resuming needs a chunk index that can be listed. That is checked at the first commit.
        unchecked = () if self._has_resumed else (self.datasets[n].id for n in self.plan.stepping)
        if self._editor.marks_itself or not all(map(can_list_chunks, unchecked)):
            return super().flush()
        self.resize_dimensions(self._extended)
        self._editor.flush()
        return True

    def can_resume(self, path: str) -> bool:
        return bool(self.h5.id.valid) and not flush_writers(path)

    def resume(self, stage: Stage) -> Mapping[str, Sink]:
        self._output, self._has_resumed = stage.in_place(), True
        self._editor.overlay.begin(OutputFile(self._output))
        return {name: self._resumed(name, sink) for name, sink in self._step_sinks.items()}

    def _resumed(self, name: str, sink: Sink) -> Sink:
        """Return a sink for the steps that follow those now in the file."""
        if not isinstance(sink, ChunkSink):
            return sink
        dataset, axis, old = self.datasets[name], self.plan.stepping[name], None
        shape = self._extended.get(name) or dataset.shape
        if incomplete := shape[axis] % sink.codec.shape[axis]:
            starts = [list(range(0, n, c)) for n, c in zip(shape, sink.codec.shape, strict=True)]
            starts[axis] = [shape[axis] - incomplete]
            known, old = self._last_chunks.get(name, (None, None))
            if known != starts:
                old = self._find_chunks(dataset, starts, sink.grid.shape)
                is_complete = old is not None and old.entries.shape[1] > math.prod(map(len, starts))
                if is_complete and not sink.codec.filters:
                    self._last_chunks[name] = starts, old
        return ChunkSink(sink.grid, self._output, name, sink.codec, old)

    def free_space(self) -> None:
        os.truncate(self.path, min(self._editor.overlay.size, os.path.getsize(self.path)))

    def close(self) -> None:
        self._editor.close()
        with suppress(OSError):
            self._close_original()

    def _close_original(self) -> None:
        original, self.original = self.original, None
        if original is not None:
            original.close()

    def group(self, name: str) -> h5py.Group:
        """Return the group of this full name, which is created if it is missing."""
        if name not in self._groups:
            parent, leaf = self.group(group_of(name)), leaf_of(name)
            check_name(leaf, f"a group in {self.path}")
            if not has_link(parent, leaf):
                self._groups[name] = parent.create_group(leaf, track_order=self.netcdf)
            elif isinstance(found := parent.get(leaf), h5py.Group):
                self._groups[name] = found
            else:
                raise ValueError(f"{self.path}: {name!r} is a variable, so it cannot be a group")
        return self._groups[name]

    def find(self, name: str) -> h5py.Dataset:
        """Return an existing dataset for an update; refuse one whose values lie in another file."""
        dataset = self.h5[name]
        if dataset.id.fileno != self.h5.id.fileno or dataset.is_virtual or dataset.external:
            raise ValueError(
                f"{self.path}: the values of {name!r} lie in another file; update that"
            )
        return dataset

    def define(self, created: Mapping[str, Schema]) -> None:
        """Create the datasets, with their dimensions as labels and scales."""
        for name, schema in created.items():
            dataset = self.create(name, schema)
            if schema.has_named_dims:
                for axis, dim in enumerate(schema.dims):
                    check_name(dim, f"a dimension in {self.path}")
                    dataset.dims[axis].label = dim
            if schema.dims == (leaf_of(name),):
                if taken := {"CLASS", "NAME"}.intersection(schema.attrs):
                    raise ValueError(
                        f"{self.path}: {name!r} is a dimension scale, and HDF5 needs its attribute "
                        f"{min(taken)!r} to say so; rename the attribute"
                    )
                dataset.make_scale(leaf_of(name))
            if not schema.coords:
                self.release(name)
        coords = {coord for schema in created.values() for coord in schema.coords}
        scales = {coord: found for coord in coords if (found := self.h5[coord]).is_scale}
        uses = []
        for name, schema in created.items() if scales else ():
            own = {leaf_of(coord): scales.get(coord) for coord in schema.coords}
            if own and schema.dims != (leaf_of(name),):
                uses.append((self.datasets[name], [own.get(dim) for dim in schema.dims]))
        attach_scales(uses)

    def release(self, name: str) -> h5py.Dataset:
        """Return a new dataset, and forget it if it is contiguous and so needs HDF5 no more.

        With many datasets open, HDF5 takes twice as long for each.
        """
        return self.datasets.pop(name) if name in self._layouts else self.datasets[name]

    def create(self, name: str, schema: Schema, leaf: str | None = None) -> h5py.Dataset:
        """Create the variable's dataset, under the name `leaf` in its group if that is given."""
        group, leaf = self.group(group_of(name)), leaf or leaf_of(name)
        check_name(leaf, f"a variable in {self.path}")
        if has_link(group, leaf):
            raise ValueError(f"{self.path} already has something named {name!r}")
        dataset, attrs = self._create(name, group, leaf, schema), dict(schema.attrs)
        if (
            self.original is not None
            and (model := self.original.model_of(name, schema)) is not None
        ):
            self.original.copy_attrs(model.id, dataset.id, attrs, False)
            return dataset
        if self.netcdf and (fill := attrs.get("_FillValue")) is not None:
            if dataset.dtype.hasobject and isinstance(fill, str | bytes):
                attrs["_FillValue"] = [fill]  # netCDF wants a string here, not characters.
            elif h5py.check_enum_dtype(dataset.dtype):
                attrs["_FillValue"] = np.array([fill], dataset.dtype)
        self._write_attrs(dataset, attrs)
        return dataset

    def _create(
        self, name: str, group: h5py.Group, leaf: str, schema: Schema | None = None
    ) -> h5py.Dataset:
        """Create a dataset without attributes. If it can be, it is made like its source."""
        schema, origin = schema or self.plan.created[name], self.plan.origin
        model = None
        if self.original is not None and origin is not None and name in origin.verbatim:
            model = self.original.model_of(name, schema)
        if model is not None and _has_cells_of(schema, model.dtype):
            dataset = self._create_like(model, name, schema, group, leaf.encode())
        else:
            dataset = self._create_anew(name, schema, group, leaf)
        self.datasets[name] = dataset
        return dataset

    def _create_anew(self, name: str, schema: Schema, group: h5py.Group, leaf: str) -> h5py.Dataset:
        try:
            dtype = self.stored_type(schema)
        except TypeError as error:
            raise naming(f"{self.path}: {name!r}", error) from None
        fill = None if dtype.hasobject else self.fill_value(schema)
        pipeline = NO_FILTERS
        if schema.ndim and not dtype.hasobject:
            pipeline = pipeline_for(schema, self.plan.options_of(name), is_exact=False)
        limits = _limits(schema, schema.shape, schema.shape)
        settings: dict[str, Any] = {"fillvalue": fill, "track_order": self.netcdf}
        if chunks := self._chunks_for(name, schema, limits, dtype.itemsize, pipeline):
            pipeline.set_in(properties := h5p.create(h5p.DATASET_CREATE))
            limits = tuple(limit or None for limit in limits)
            settings |= {"dcpl": properties, "chunks": chunks, "maxshape": limits}
        elif dtype.kind in "biufc" and not dtype.metadata and all(schema.shape):
            cell = None if fill is None else np.array(fill, dtype).tobytes()
            stored, properties = _contiguous(dtype, cell, self.netcdf)
            space, link = h5s.create_simple(schema.shape), leaf.encode()
            made = h5d.create(group.id, link, stored, space, properties, link_properties(link))
            self._layouts[name] = RawLayout.single(schema.shape, dtype, made.get_offset())
            return h5py.Dataset(made)
        elif not dtype.hasobject:
            settings |= {"dcpl": _allocated_at_once(), "fill_time": "never"}
        return group.create_dataset(leaf, schema.shape, dtype, **settings)

    def _create_like(
        self, model: h5py.Dataset, name: str, schema: Schema, group: h5py.Group, leaf: bytes
    ) -> h5py.Dataset:
        """Create a dataset with the type and the properties of `model`, where no option differs."""
        assert self.original is not None
        assert self.plan.origin is not None
        dtype, stored, options = model.dtype, model.id.get_type(), self.plan.options_of(name)
        properties, shape = model.id.get_create_plist(), schema.shape[: schema.ndim - dtype.ndim]
        old, layout = FilterPipeline.of(properties), properties.get_layout()
        limits = _limits(schema, shape, model.shape, model.maxshape)
        pipeline = pipeline_for(schema, options, is_exact=True) if shape else old
        if dtype.hasobject and pipeline != old:
            pipeline = NO_FILTERS  # Filters would see only the addresses of the cells.
        chunks = self._chunks_for(name, schema, limits, dtype.itemsize, pipeline)
        is_here = layout != h5d.VIRTUAL and not properties.get_external_count()
        is_untouched = is_here and self.plan.origin.untouched.get(name) == self.plan.origin.file
        is_same = (chunks, limits, pipeline) == (model.chunks, model.maxshape, old)
        if is_untouched and (
            holds_references(dtype) or (is_same and self._suits_library(model, stored))
        ):
            self._copied.add(name)
            return h5py.Dataset(self.original.copy_by_library(model.id, group.id, leaf))
        if holds_references(dtype):
            raise TypeError(f"{self.path}: {name!r} holds references, so it is copied only whole")
        if not pipeline.can_repeat(dtype, chunks or ()):
            pipeline = pipeline_for(schema, options, is_exact=False)
        if not is_here:
            kind = "is virtual" if layout == h5d.VIRTUAL else "has external storage"
            message = f"{self.path}: {name!r} {kind} in the source, and the copy holds its values"
            warnings.warn(message, stacklevel=user_stacklevel())
            properties = h5p.create(h5p.DATASET_CREATE)
            if not (dtype.hasobject or dtype.subdtype):
                properties.set_fill_value(np.array(model.fillvalue, dtype))
        if old.entries:
            properties.remove_filter(h5py.h5z.FILTER_ALL)
        if chunks:
            properties.set_chunk(chunks)
            properties.set_alloc_time(h5d.ALLOC_TIME_INCR)
            pipeline.set_in(properties)
        elif layout != h5d.COMPACT or shape != model.shape:
            properties.set_layout(h5d.CONTIGUOUS)
            if not dtype.hasobject:
                _allocated_at_once(properties)
        space = h5s.create_simple(shape, tuple(h5s.UNLIMITED if n is None else n for n in limits))
        stored_as, link = self.original.type_of(stored), link_properties(leaf)
        if has_bytes_of_numpy(stored) and not pipeline.lossy() and name not in self.plan.stepping:
            self._unconverted.add(name)
        return h5py.Dataset(h5d.create(group.id, leaf, stored_as, space, properties, link))

    def _suits_library(self, model: h5py.Dataset, stored: h5t.TypeID) -> bool:
        """Tell whether HDF5 copies a dataset on this rank faster than the engine on all."""
        if stored.committed():
            return False  # HDF5 would pick any named type that is equal.
        is_filled = model.id.get_create_plist().fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED
        if is_filled and model.dtype.hasobject:
            return False  # HDF5 would leave the fill value pointing into the source's heap.
        assert self.plan.origin is not None
        is_local = isinstance(self.plan.origin.file, FileRef)
        if is_local and model.nbytes <= SMALL_BYTES:
            return True
        storage = storage_of(model.id, model.shape)
        return storage.layout is None and not storage.is_encodable

    def _write_attrs(self, node: h5py.HLObject, attrs: Attrs) -> None:
        try:
            write_attrs(node, attrs, netcdf=self.netcdf)
        except (TypeError, ValueError) as error:
            raise naming(f"{self.path}: {node.name}", error) from None

    def stored_type(self, schema: Schema) -> np.dtype[Any]:
        return stored_type(schema.dtype)

    def fill_value(self, schema: Schema) -> Any:
        return schema.fill_value

    def resize(self, name: str, shape: Shape) -> None:
        dataset = self.datasets[name]
        shape = shape[: dataset.ndim]  # The axes of an array type are no axes of its dataset.
        if dataset.shape != shape:
            limits = zip(shape, dataset.maxshape, strict=True)
            if any(limit is not None and n > limit for n, limit in limits):
                raise ValueError(
                    f"{self.path}: {name!r} cannot grow beyond {dataset.maxshape}; write it with "
                    "append= from the first step, or with unlimited="
                )
            if any(map(operator.lt, shape, dataset.shape)):
                plugins()  # HDF5 rewrites a chunk that loses some of its cells.
                clear_cut_cells(dataset, shape, f"{self.path}: {name!r}")
            dataset.resize(shape)

    def resize_dimensions(self, shapes: Mapping[str, Shape]) -> None:
        """Update whatever else records the lengths of these variables. Plain HDF5 has nothing."""

    def _chunks_for(
        self, name: str, schema: Schema, limits: _Limits, itemsize: int, pipeline: FilterPipeline
    ) -> Shape | None:
        """Return the chunk shape of a dataset with these `limits`, or None if it needs none."""
        shape, growing = schema.shape[: len(limits)], [limit is None for limit in limits]
        is_needed = pipeline.entries or limits != shape or name in self.plan.blank
        if not (shape and (schema.chunks or is_needed)):
            return None
        chunks = schema.chunks or default_chunks(shape, itemsize, growing, _CHUNK_BYTES)
        chunks = tuple(min(c, limit or c) for c, limit in zip(chunks, limits, strict=False))
        if math.prod(chunks) * itemsize > _LARGEST_CHUNK:
            raise ValueError(f"{self.path}: the chunks {chunks} of {name!r} must stay below 2 GiB")
        return chunks

    def _allocate(self, layouts: Sequence[RawLayout]) -> None:
        """Take the extents of new contiguous datasets over from HDF5, and reserve them on disk."""
        extents = [
            (layout.offsets.item(), math.prod(layout.grid.shape) * layout.dtype.itemsize)
            for layout in layouts
        ]
        for extent in extents:
            self._editor.overlay.yield_extent(*extent)
        if extents:
            start, stop = max(min(extents)[0], self._output.kept), sum(max(extents))
            # A change of some cells reads those between them, which must then exist.
            if stop - start >= (0 if self.plan.changed else _ALLOCATED_BYTES):
                self._editor.overlay.file.allocate(start, stop - start)

    def _sink(self, name: str, change: Change | None = None, before: Shape = ()) -> Sink:
        """Return a dataset's sink. For a `change`, `before` is the shape that it had."""
        dataset = self.datasets[name]
        storage = storage_of(dataset.id, reach := dataset.shape)
        if name in self.plan.stepping:
            limits = zip(self.plan.reach(name, reach), dataset.maxshape, strict=True)
            reach = tuple(n if limit is None else min(n, limit) for n, limit in limits)
        if change is not None and self.plan.existing is not None and name not in self.plan.created:
            padded = self.plan.existing.variables[name].schema.shape[: dataset.ndim]
            if keep_padding(dataset, before, padded, f"{self.path}: {name!r}"):
                return _library_sink(dataset, reach)
        if storage.layout is not None:
            if change is None:
                self._allocate([storage.layout])
            return RawSink(self._output, storage.layout)
        if storage.codec is None or not storage.is_encodable:
            return _library_sink(dataset, reach)
        grid, old = Grid.regular(reach, storage.codec.shape), None
        self._chunks[name] = storage.codec.shape
        if change is not None and (starts := _starts_of_kept_chunks(grid, change, before)):
            if not can_list_chunks(dataset.id):
                return _library_sink(dataset, reach)
            old = self._find_chunks(dataset, starts, reach)
        return ChunkSink(grid, self._output, name, storage.codec, old, is_new=change is None)

    def _find_chunks(
        self, dataset: h5py.Dataset, starts: list[list[int]], reach: Shape
    ) -> ChunkIndex | None:
        """Return an index of the chunks at these `starts` on each axis, in the shape `reach`."""
        # Until a first chunk is stored, h5py takes uninitialised memory for a probed chunk's size.
        if not dataset.id.chunk_iter(lambda _: True):
            return None
        chunks = dataset.chunks
        if math.prod(map(len, starts)) * math.prod(chunks) * dataset.dtype.itemsize > _PROBED_BYTES:
            found = all_chunks(dataset.id)
        else:
            found = ChunkList(self._probe(dataset, corner) for corner in itertools.product(*starts))
        return ChunkIndex.of(reach, chunks, found, self._output.kept)

    def _probe(self, dataset: h5py.Dataset, corner: tuple[int, ...]) -> tuple[Any, ...]:
        """Find a chunk by watching HDF5 read it. Asking HDF5 takes longer with every append.

        Nothing promises that HDF5's last read is the chunk, so the bytes there are compared.
        """
        overlay = self._editor.overlay
        with suppress(OSError, RuntimeError, MemoryError):
            mask, data = dataset.id.read_direct_chunk(corner)
            offset, size = overlay.last_read
            there = bytearray(size)
            if size == len(data) and overlay.file.read_some(there, offset) and there == data:
                return corner, mask, offset, size
        return (corner, *dataset.id.get_chunk_info_by_coord(corner)[1:])


def _has_cells_of(schema: Schema, dtype: np.dtype[Any]) -> bool:
    """Tell whether a variable has cells of `dtype`, whose last axes an array type takes."""
    has_axes = schema.shape[schema.ndim - dtype.ndim :] == dtype.shape
    return has_axes and schema.dtype == native(dtype.base)


def _limits(schema: Schema, shape: Shape, old: Shape, old_limits: _Limits = ()) -> _Limits:
    """Return how far each axis may grow. Room that the source had beyond its `old` shape stays."""
    limits = list(shape)
    if len(old_limits) == len(shape):
        for axis, limit in enumerate(old_limits):
            if limit is not None and limit > old[axis]:
                limits[axis] = max(limit, shape[axis])
    dims = zip(schema.dims, limits, strict=False)
    return tuple(None if dim in schema.unlimited else n for dim, n in dims)


@functools.lru_cache(maxsize=64)
def _contiguous(
    dtype: np.dtype[Any], fill: bytes | None, netcdf: bool
) -> tuple[h5t.TypeID, h5p.PropDCID]:
    """Return the type and the creation properties of a contiguous dataset of plain numbers.

    h5py's ``create_dataset`` builds them anew, which takes longer than writing a small dataset.
    """
    properties = _allocated_at_once()
    if netcdf:
        properties.set_attr_creation_order(h5p.CRT_ORDER_TRACKED | h5p.CRT_ORDER_INDEXED)
    if fill is not None:
        properties.set_fill_value(np.frombuffer(fill, dtype))
    return h5t.py_create(dtype, logical=True), properties


def _allocated_at_once(properties: h5p.PropDCID | None = None) -> h5p.PropDCID:
    """Return properties under which HDF5 gives a dataset its offset at once, and writes no cell."""
    would_fill = True
    if properties is None:
        properties = h5p.create(h5p.DATASET_CREATE)
        properties.set_obj_track_times(False)
    elif properties.get_fill_time() == h5d.FILL_TIME_IFSET:
        would_fill = properties.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED
    properties.set_alloc_time(h5d.ALLOC_TIME_EARLY)
    if would_fill:
        properties.set_fill_time(h5d.FILL_TIME_NEVER)
    return properties


def _spacer(file: h5py.File) -> h5d.DatasetID:
    """Return a nameless dataset which, once closed, leaves room for the root of a chunk index.

    HDF5 would otherwise put each root before its dataset's first chunk, and so rank 0 would write
    into the stripes of other hosts. ``meta_block_size`` has no effect on a Python file object.
    """
    (properties := h5p.create(h5p.DATASET_CREATE)).set_layout(h5d.COMPACT)
    return h5d.create(file.id, None, h5t.NATIVE_UINT8, h5s.create_simple((3500,)), properties)


def _library_sink(dataset: h5py.Dataset, reach: Shape) -> Sink:
    plugins()
    grid = Grid.regular(reach, dataset.chunks) if dataset.chunks else grid_of(dataset)
    if cell := dataset.dtype.shape:
        grid = Grid(grid.shape + cell, grid.edges + Grid.regular(cell, cell).edges)
    return LibrarySink(grid)


def _starts_of_kept_chunks(grid: Grid, change: Change, before: Shape) -> list[list[int]]:
    """Return for each axis the first cells of the old chunks that `change` touches.

    The result is empty unless one of those chunks keeps some of its cells.
    """
    starts, is_partial = [], False
    for spans, edges, n, old in zip(
        grid.project(change.target), grid.edges, grid.shape, before, strict=True
    ):
        touched = [span for span in spans if edges[span.block] < old]
        starts.append([int(edges[span.block]) for span in touched])
        is_partial |= any(
            span.size < min(edges[span.block + 1], n) - edges[span.block] for span in touched
        )
    return starts if is_partial and all(starts) else []


class Hdf5Capacity(Capacity):
    def check_variable(self, name: str, schema: Schema, is_label: bool) -> None:
        check_name(name, "a variable")
        stored_type(schema.dtype)

    def check_group(self, name: str) -> None:
        check_name(name, "a group")

    def check_attribute(self, name: str, value: Any) -> None:
        check_name(name, "an attribute")
        stored_type(np.asarray(storable(value, netcdf=False)).dtype)
