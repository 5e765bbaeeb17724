"""Laying out HDF5 datasets so that every rank can write its own bytes."""

from __future__ import annotations

import itertools
import math
import operator
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5p, h5s, h5t

from slabio.engine.commit.transaction import Stage
from slabio.engine.sink import LibrarySink, Sink
from slabio.engine.storage.output import OutputFile
from slabio.engine.strided.layout import RawLayout
from slabio.engine.strided.sink import RawSink
from slabio.errors import naming
from slabio.file_formats.base import Change, FileWriter, Plan
from slabio.file_formats.capacity import Capacity
from slabio.file_formats.hdf5.access import flush_writers
from slabio.file_formats.hdf5.attributes import check_name, storable, write_attrs
from slabio.file_formats.hdf5.editor import Editor
from slabio.file_formats.hdf5.pipeline import plugins
from slabio.file_formats.hdf5.scales import attach_scales
from slabio.file_formats.hdf5.sinks import (
    ChunkSink,
    clear_cut_cells,
    grid_of,
    keep_padding,
    put_unit,
)
from slabio.file_formats.hdf5.storage import (
    ChunkIndex,
    ChunkList,
    all_chunks,
    can_list_chunks,
    storage_of,
)
from slabio.file_formats.hdf5.types import stored_type
from slabio.geometry.grid import BlockIndex, Grid, Overlap, default_chunks
from slabio.geometry.index import Array, Shape
from slabio.parallel import interrupts
from slabio.schema import Attrs, Schema, group_of, leaf_of

_CHUNK_BYTES = 2**20
_LARGEST_CHUNK = 2**31 - 2**26
_PROBED_BYTES = 2**24
"""If the chunks to be found hold more than this, the whole index is listed instead."""


class Hdf5Writer(FileWriter):
    """Defines groups and datasets with h5py, and has HDF5 allocate space that the ranks fill."""

    netcdf = False
    _has_resumed = False

    def __init__(self, stage: Stage, plan: Plan) -> None:
        self.path, self.plan = stage.path, plan
        self._output = stage.new_file() if plan.existing is None else stage.in_place()
        self._editor = Editor(self._output, track_order=self.netcdf, rdcc_nbytes=0)
        self.h5 = self._editor.h5
        self.datasets: dict[str, h5py.Dataset] = {}
        self._groups: dict[str, h5py.Group] = {}
        self._kinds: dict[tuple[str, bytes | None], tuple[h5t.TypeID, h5p.PropDCID]] = {}
        self._layouts: dict[str, RawLayout] = {}
        self._step_sinks: dict[str, Sink] = {}
        self._extended: dict[str, Shape] = {}
        self._chunks: dict[str, Shape] = {}

    def lay_out(self) -> Mapping[str, Sink]:
        self._groups[""] = self.h5["/"]
        for name, attrs in self.plan.groups.items():
            self._write_attrs(self.group(name), attrs)
        self.define(self.plan.created)
        self._allocate(list(self._layouts.values()))
        sinks = {
            name: RawSink(self._output, self._layouts[name])
            if name in self._layouts
            else self._sink(name)
            for name in self.plan.created
            if name not in self.plan.blank or self.datasets[name].chunks is None
        }
        for name, change in self.plan.changed.items():
            self.datasets[name] = self.find(name)
            before = self.datasets[name].shape
            self.resize(name, change.shape)
            sinks[name] = self._sink(name, change, before)
        self.resize_dimensions({name: change.shape for name, change in self.plan.changed.items()})
        self._editor.overlay.check()
        self._step_sinks = {name: sinks[name] for name in self.plan.stepping}
        return sinks

    @interrupts.held()
    def reserve(
        self, name: str, cells: Sequence[BlockIndex], sizes: Sequence[int]
    ) -> Sequence[int]:
        dataset, chunks = self.datasets[name].id, self._chunks[name]
        reserve = self._editor.overlay.reserve_chunk
        return [
            reserve(dataset, tuple(map(operator.mul, block, chunks)), size)
            for block, size in zip(cells, sizes, strict=True)
        ]

    def extend(self, name: str, shape: Shape) -> None:
        self.datasets[name].id.set_extent(shape)
        self._extended[name] = shape

    @interrupts.held()
    def put(self, name: str, unit: Overlap, block: Array) -> None:
        put_unit(self.datasets[name], unit, block, f"{self.path}: {name!r}")
        self._editor.overlay.check()

    def finish(self) -> None:
        self.resize_dimensions(self._extended)
        self._editor.finish()

    def flush(self) -> bool:
        # Resuming needs a chunk index that can be listed. That is checked at the first commit.
        unchecked = () if self._has_resumed else map(self.datasets.get, self.plan.stepping)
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
            old = self._find_chunks(dataset, starts, sink.grid.shape)
        return ChunkSink(sink.grid, self._output, name, sink.codec, old)

    def free_space(self) -> None:
        os.truncate(self.path, min(self._editor.overlay.size, os.path.getsize(self.path)))

    def close(self) -> None:
        self._editor.close()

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
            dataset = self.datasets[name] = self.create(name, schema)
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
        coords = {coord for schema in created.values() for coord in schema.coords}
        scales = {coord: found for coord in coords if (found := self.h5[coord]).is_scale}
        uses = []
        for name, schema in created.items() if scales else ():
            own = {leaf_of(coord): scales.get(coord) for coord in schema.coords}
            if schema.dims != (leaf_of(name),):
                uses.append((self.datasets[name], [own.get(dim) for dim in schema.dims]))
        attach_scales(uses)

    def create(self, name: str, schema: Schema, leaf: str | None = None) -> h5py.Dataset:
        """Create the variable's dataset, under the name `leaf` in its group if that is given."""
        try:
            dtype = self.stored_type(schema)
        except TypeError as error:
            raise naming(f"{self.path}: {name!r}", error) from None
        group, leaf = self.group(group_of(name)), leaf or leaf_of(name)
        check_name(leaf, f"a variable in {self.path}")
        if has_link(group, leaf):
            raise ValueError(f"{self.path} already has something named {name!r}")
        settings = self._chunk_settings(name, schema, dtype)
        fill = None if dtype.hasobject else self.fill_value(schema)
        if not settings and dtype.kind in "biufc" and not dtype.metadata and all(schema.shape):
            dataset = self._create_contiguous(group, leaf, schema.shape, dtype, fill)
            self._layouts[name] = RawLayout.single(schema.shape, dtype, dataset.id.get_offset())
        else:
            if not settings and not dtype.hasobject:
                settings = {"dcpl": _allocated_at_once(), "fill_time": "never"}
            settings |= {"fillvalue": fill, "track_order": self.netcdf}
            dataset = group.create_dataset(leaf, schema.shape, dtype, **settings)
        attrs = dict(schema.attrs)
        fill = attrs.get("_FillValue")
        if self.netcdf and dtype.hasobject and isinstance(fill, str | bytes):
            attrs["_FillValue"] = [fill]  # netCDF wants a string here, not characters.
        elif self.netcdf and fill is not None and h5py.check_enum_dtype(dtype):
            attrs["_FillValue"] = np.array([fill], dtype)
        self._write_attrs(dataset, attrs)
        return dataset

    def _create_contiguous(
        self, group: h5py.Group, leaf: str, shape: Shape, dtype: np.dtype[Any], fill: Any
    ) -> h5py.Dataset:
        """Create a dataset of plain numbers, sharing its type and properties with others like it.

        h5py's ``create_dataset`` builds them anew, which takes longer than writing a small dataset.
        """
        kind = dtype.str, None if fill is None else np.array(fill, dtype).tobytes()
        if kind not in self._kinds:
            properties = _allocated_at_once()
            if self.netcdf:
                properties.set_attr_creation_order(h5p.CRT_ORDER_TRACKED | h5p.CRT_ORDER_INDEXED)
            if fill is not None:
                properties.set_fill_value(np.array(fill, dtype))
            self._kinds[kind] = h5t.py_create(dtype, logical=True), properties
        (stored, properties), link = self._kinds[kind], None
        if not leaf.isascii():
            link = h5p.create(h5p.LINK_CREATE)
            link.set_char_encoding(h5t.CSET_UTF8)
        space = h5s.create_simple(shape)
        return h5py.Dataset(h5d.create(group.id, leaf.encode(), stored, space, properties, link))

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

    def _chunk_settings(self, name: str, schema: Schema, dtype: np.dtype[Any]) -> dict[str, Any]:
        """Return the arguments of ``create_dataset`` for chunks and filters; none if contiguous."""
        options = self.plan.options_of(name)
        growing = [dim in schema.unlimited for dim in schema.dims]
        settings: dict[str, Any] = {}
        if schema.ndim and not dtype.hasobject:
            settings = _compression_settings(schema)
            for option, default in (
                ("shuffle", schema.compression == "gzip"),
                ("fletcher32", False),
            ):
                if options.get(option, default):
                    settings[option] = True
        is_blank = schema.ndim and name in self.plan.blank
        if not (settings or schema.chunks or any(growing) or is_blank):
            return {}
        limits = [
            None if grows or not n else n for n, grows in zip(schema.shape, growing, strict=True)
        ]
        chunks = schema.chunks or default_chunks(
            schema.shape, dtype.itemsize, growing, _CHUNK_BYTES
        )
        chunks = tuple(min(c, limit or c) for c, limit in zip(chunks, limits, strict=True))
        if math.prod(chunks) * dtype.itemsize > _LARGEST_CHUNK:
            raise ValueError(f"{self.path}: the chunks {chunks} of {name!r} must stay below 2 GiB")
        return {**settings, "chunks": chunks, "maxshape": tuple(limits)}

    def _allocate(self, layouts: Sequence[RawLayout]) -> None:
        """Take the extents of new contiguous datasets over from HDF5, and reserve them on disk."""
        extents = [
            (layout.offsets.item(), math.prod(layout.grid.shape) * layout.dtype.itemsize)
            for layout in layouts
        ]
        for extent in extents:
            self._editor.overlay.yield_extent(*extent)
        if extents:
            start = max(min(extents)[0], self._output.kept)
            self._editor.overlay.file.allocate(start, max(sum(max(extents)) - start, 0))

    def _sink(self, name: str, change: Change | None = None, before: Shape = ()) -> Sink:
        """Return a dataset's sink. For a `change`, `before` is the shape that it had."""
        dataset = self.datasets[name]
        storage, reach = storage_of(dataset), dataset.shape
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
        if storage.codec is None or not storage.can_encode:
            return _library_sink(dataset, reach)
        grid, old = Grid.regular(reach, storage.codec.shape), None
        self._chunks[name] = storage.codec.shape
        if change is not None and (starts := _starts_of_kept_chunks(grid, change, before)):
            if not can_list_chunks(dataset):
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
            found = all_chunks(dataset)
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


def _allocated_at_once() -> h5p.PropDCID:
    """Return properties under which HDF5 gives a dataset its offset at once, and writes no cell."""
    properties = h5p.create(h5p.DATASET_CREATE)
    properties.set_alloc_time(h5d.ALLOC_TIME_EARLY)
    properties.set_fill_time(h5d.FILL_TIME_NEVER)
    properties.set_obj_track_times(False)
    return properties


def _library_sink(dataset: h5py.Dataset, reach: Shape) -> Sink:
    plugins()
    chunks = dataset.chunks
    return LibrarySink(Grid.regular(reach, chunks) if chunks else grid_of(dataset))


def has_link(group: h5py.Group, leaf: str) -> bool:
    """Tell whether the name is taken in `group`, even by a link that leads nowhere."""
    return bool(group.id.links.exists(leaf.encode()))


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


def _compression_settings(schema: Schema) -> dict[str, Any]:
    level = schema.level
    if schema.compression in (None, "none"):
        return {}
    if schema.compression == "gzip":
        return {"compression": "gzip", "compression_opts": 4 if level is None else level}
    if schema.compression == "lzf":
        return {"compression": "lzf"}
    if schema.compression == "zstd":
        return dict(plugins().Zstd(3 if level is None else level))
    return dict(plugins().Blosc("lz4", 5 if level is None else level))


class Hdf5Capacity(Capacity):
    def check_variable(self, name: str, schema: Schema, is_label: bool) -> None:
        check_name(name, "a variable")
        stored_type(schema.dtype)

    def check_group(self, name: str) -> None:
        check_name(name, "a group")

    def check_attribute(self, name: str, value: Any) -> None:
        check_name(name, "an attribute")
        stored_type(np.asarray(storable(value, netcdf=False)).dtype)
