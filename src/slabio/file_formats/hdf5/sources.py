"""The sources that read datasets, and the choice among them.

The engine takes only what it is known to read as h5py does, and h5py reads the rest. External
links and virtual datasets are followed to the files that hold their values.
"""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np

from slabio.engine.overlap import share_of
from slabio.engine.readcache.holding import Holding
from slabio.engine.readcache.plans import read_chunks_once
from slabio.engine.source import TILE_BYTES, Source, View
from slabio.engine.storage.files import FileRef, FileVersion, file_changed
from slabio.engine.storage.ranges import Access, File
from slabio.engine.stored import ChunkForm, Encoded
from slabio.engine.strided.source import RawSource, check_extent
from slabio.engine.threads import batched
from slabio.errors import FormatError
from slabio.file_formats.hdf5.access import (
    ELSEWHERE,
    flush_writers,
    is_live,
    opened,
    opened_file,
    without_waiting,
)
from slabio.file_formats.hdf5.storage import (
    ChunkIndex,
    ChunkList,
    Storage,
    all_chunks,
    can_list_chunks,
    is_filled,
    netcdf_padding,
    storage_of,
    unwritten_value,
)
from slabio.file_formats.hdf5.types import with_true_byte_order
from slabio.geometry.grid import BlockIndex, Grid, block_of, common_part, outer_of
from slabio.geometry.index import (
    Array,
    Indices,
    Key,
    as_index,
    as_key,
    compose,
    sort_for_reading,
    take,
    view,
)
from slabio.parallel.scratch import Arena
from slabio.schema import Encoding, Schema, default_dims, native
from slabio.structs import dataclass, replace

if TYPE_CHECKING:  # A contiguous dataset is read without importing any codec.
    from slabio.engine.chunked.chunks import ChunkCodec, Stored

_FEW_CHUNKS = 16
"""Up to so many chunks are looked up singly. Each takes a twentieth of the time to list all."""
_LISTED_AT_ONCE = 64
"""A chunk index of up to this many chunks is read during the inspection."""
_SHORT_INDEX, _BYTES_PER_ENTRY = 256, 50
"""Beyond so many chunks, walking an entry of the index costs as much as decoding so many bytes."""


@dataclass(eq=False)
class ChunkedDataset(Source):
    """A dataset whose chunks the engine fetches and decodes."""

    schema: Schema
    file: File
    name: str
    codec: ChunkCodec
    index: ChunkIndex | None = None

    def access(self) -> Access:
        return self.file.access

    def grain(self) -> Grid:
        return Grid.regular(self.schema.shape, self.codec.shape)

    def suits_tiles(self) -> bool:
        return True

    def describe(self, cell: BlockIndex) -> str:
        return f"{self.file.path}: chunk {cell} of {self.name}"

    def read(self, indices: Indices, out: Array) -> None:
        if self.index is None and self._is_cheaper_through_library(indices):
            LibraryDataset(self.schema, self.file, self.name).read(indices, out)
            return
        index, access = self.located(indices).index, self.file.access
        assert index is not None
        if not access.requests:
            with self.file.open() as reader:
                if read_chunks_once(self, self.codec, index.entries, reader, indices, out):
                    return
        from slabio.engine.chunked.chunks import chunks_a_batch, read_chunks

        spans = self.grain().project(indices)
        count = math.prod(map(len, spans))
        size = chunks_a_batch(count, self.codec)
        if access.requests:
            share = -(-count // share_of(access.requests))
            size = max(min(share, access.request_bytes // self.codec.nbytes), 1)
        chunks = ((block_of(part), part) for part in itertools.product(*spans))
        try:
            with self.file.open() as reader:
                read_chunks(
                    self.codec,
                    batched(chunks, size),
                    out,
                    fetch=partial(index.read, reader.read_extents),
                    describe=self.describe,
                    count=count,
                    requests=access.requests,
                )
        except FormatError as error:
            from slabio.engine.chunked.decoders import ForeignChunkError

            if not isinstance(error.__cause__, ForeignChunkError):
                raise
            LibraryDataset(self.schema, self.file, self.name).read(indices, out)

    def _is_cheaper_through_library(self, indices: Indices) -> bool:
        """Tell whether HDF5 reads a few chunks in less time than it takes to say where they are.

        To find a chunk's address it walks the whole index, but to read one it descends the index.
        """
        if self.file.access.requests or self.schema.compression not in (None, "gzip"):
            return False
        # HDF5 is asked for a box, and would decode the chunks in any gap.
        if not all(isinstance(index, range) and index.step == 1 for index in indices):
            return False
        allowance = _BYTES_PER_ENTRY * (math.prod((grid := self.grain()).counts) - _SHORT_INDEX)
        corners = _few_corners(grid, indices) if allowance > 0 else None
        return corners is not None and len(corners) * self.codec.nbytes < allowance

    def stored_chunks(
        self, boxes: Sequence[tuple[range, ...]], form: ChunkForm, arena: Arena
    ) -> list[Encoded | None]:
        from slabio.engine.chunked.chunks import copy_chunks
        from slabio.file_formats.hdf5.frames import fits_blosc_frame, in_blosc_frame

        def fetch(cells: Sequence[BlockIndex]) -> Sequence[Stored | None]:
            self._table()
            assert self.index is not None
            with self.file.open() as reader:
                found = self.index.read(reader.read_extents, cells, arena)
            if not is_framed:
                return found
            return [
                chunk and (in_blosc_frame(chunk[0], self.codec, arena), chunk[1]) for chunk in found
            ]

        own, shape, requests = self.codec.form, self.schema.shape, self.file.access.requests
        if is_framed := fits_blosc_frame(self.codec, form):
            own = own._replace(encoding=form.encoding)
        if requests and own.encoding == form.encoding:
            self._table()  # Once, and not in each request.
        return copy_chunks(own, shape, boxes, form, fetch=fetch, requests=requests)

    def located(self, indices: Indices) -> ChunkedDataset:
        if self.index is not None:
            return self
        if self.file.access.requests:
            # Looking up single chunks would fetch nearly as much of the index as listing it.
            self._table()
            return self
        with opened_file(self.file) as (h5, _):
            self.file.check()
            dataset, chunks = h5[self.name], self.codec.shape
            corners = _few_corners(self.grain(), indices)
            if corners is None:
                self.list_chunks(dataset.id)
                return self
            inside = [
                c for c in corners if all(a < n for a, n in zip(c, dataset.shape, strict=True))
            ]
            found = map(dataset.id.get_chunk_info_by_coord, inside)
            rows = ChunkList(
                (corner, *info[1:]) for corner, info in zip(inside, found, strict=True)
            )
            return replace(
                self, index=ChunkIndex.of(self.schema.shape, chunks, rows, self.file.size)
            )

    def held(self, holding: Holding) -> Source:
        from slabio.engine.readcache.sources import HeldIndexed

        return HeldIndexed(self, holding, self.file, self.codec, self._table, bool(self.index))

    def _table(self) -> Array:
        def look() -> None:
            with opened_file(self.file) as (h5, _):
                self.file.check()
                self.list_chunks(h5[self.name].id)

        if self.index is None:
            without_waiting(self.file, look)
        assert self.index is not None
        return self.index.entries

    def is_sparse(self) -> bool:
        """Tell whether most of the chunks are absent."""
        return bool(2 * (self._table().shape[1] - 1) < math.prod(self.grain().counts))

    def list_chunks(self, dataset: h5py.h5d.DatasetID) -> None:
        """Keep the whole index for all later reads."""
        found = all_chunks(dataset)
        self.index = ChunkIndex.of(self.schema.shape, self.codec.shape, found, self.file.size)


def _few_corners(grid: Grid, indices: Indices) -> list[tuple[int, ...]] | None:
    """Return the first cell of each chunk that `indices` touch, or None if there are many."""
    if not all(map(len, indices)):
        return []
    ascending = [sort_for_reading(index)[0] for index in indices]
    if math.prod(grid.within(ascending).counts) > _FEW_CHUNKS:
        return None
    boxes = (grid.box(block_of(overlap)) for overlap in grid.overlaps(ascending))
    return [tuple(part.start for part in box) for box in boxes]


@dataclass(eq=False)
class LibraryDataset(Source):
    """A dataset that h5py reads."""

    schema: Schema
    file: File
    name: str

    def read(self, indices: Indices, out: Array) -> None:
        from slabio.file_formats.hdf5.pipeline import FilterPipeline, plugins

        plugins()
        with opened_file(self.file) as (h5, _):
            dataset = self._dataset(h5)
            try:
                self._read(dataset, indices, out)
            except OSError as error:
                if missing := FilterPipeline.of(dataset.id.get_create_plist()).unavailable():
                    raise FormatError(
                        f"{self.file.path}: {self.name} needs the HDF5 filter {missing}, which is "
                        "not installed; name the folder of its plug-in in HDF5_PLUGIN_PATH"
                    ) from error
                raise

    def held(self, holding: Holding) -> Source:
        from slabio.engine.chunked.chunks import ChunkCodec
        from slabio.engine.readcache.sources import HeldChunks

        chunks, dtype = self.schema.chunks, self.schema.dtype
        if chunks is None or len(chunks) != self.schema.ndim:
            return self
        decoded = ChunkCodec(chunks, dtype, (), np.zeros((), dtype))
        return HeldChunks(self, holding, self.file, decoded)

    def _dataset(self, h5: h5py.File) -> h5py.Dataset:
        self.file.check()
        return h5[self.name]

    def _read(self, dataset: h5py.Dataset, indices: Indices, out: Array) -> None:
        is_box = all(isinstance(index, range) and index.step == 1 for index in indices)
        is_numeric = out.dtype.kind in "iufc" and out.dtype == dataset.dtype
        if is_box and is_numeric and out.ndim and out.flags.c_contiguous:
            _read_numbers(dataset, tuple(map(as_key, indices)), out)
            return
        tiles = self.grain().coarsened(max(TILE_BYTES // max(out.itemsize, 1), 1))
        for tile in tiles.overlaps(indices):
            box = outer_of(tile)
            cells = tuple(compose(i, as_index(part)) for i, part in zip(indices, box, strict=True))
            _read_tile(dataset, cells, view(out, box))


def _read_numbers(dataset: h5py.Dataset, box: tuple[Key, ...], out: Array) -> None:
    """Read a box into a C-contiguous array of the dataset's type."""
    # HDF5 fills a virtual dataset's gaps only if the cells of its mappings do not add up to those
    # of the box, which overlapping mappings can do by chance.
    properties = dataset.id.get_create_plist()
    if dataset.is_virtual or not is_filled(properties):
        out[...] = unwritten_value(properties, dataset.dtype)
    dataset.read_direct(out.view(dataset.dtype), box)


def _read_text(dataset: h5py.Dataset, box: tuple[slice, ...]) -> Array:
    """Read a box of variable-length strings.

    To read a chunk that was never written, HDF5 may try to store the fill value in the file, and
    fail. netCDF sets a fill value for all text. The box is then read a chunk at a time.
    """
    try:
        return np.asarray(dataset.asstr("utf-8", "surrogateescape")[(*box, ...)], object)
    except OSError as error:
        if "no write intent" not in str(error):
            raise
    values = np.full([part.stop - part.start for part in box], netcdf_padding(dataset))
    if dataset.chunks and len(pieces := list(dataset.iter_chunks(box))) > 1:
        for piece in pieces:
            values[common_part(piece, box)] = _read_text(dataset, piece)
    return values


def _read_tile(dataset: h5py.Dataset, cells: Indices, out: Array) -> None:
    box = [slice(int(index[0]), int(index[-1]) + 1) for index in cells]
    picks: list[Key] = [
        slice(None, None, index.step) if isinstance(index, range) else index - index[0]
        for index in cells
    ]
    string = h5py.check_string_dtype(dataset.dtype)
    if string is not None and string.length is None:
        values = _read_text(dataset, tuple(box))
    elif dataset.is_virtual and box and dataset.dtype.kind in "iufc":
        values = np.empty([part.stop - part.start for part in box], dataset.dtype)
        _read_numbers(dataset, tuple(box), values)
    else:
        values = np.asarray(dataset[(*box[: dataset.ndim], ...)], out.dtype)
        values = with_true_byte_order(values, dataset.dtype.base)
    # The axes of an array type come last, and h5py gives them whole.
    out[...] = take(view(values, [slice(None)] * dataset.ndim + box[dataset.ndim :]), picks)


@dataclass(eq=False)
class LiveDataset(LibraryDataset):
    """A dataset that a writer in SWMR mode may extend. The cells that it had stay readable."""

    inode: int

    def held(self, holding: Holding) -> Source:
        return self  # Its file has no lasting version that cached chunks could belong to.

    def _dataset(self, h5: h5py.File) -> h5py.Dataset:
        dataset = h5.get(self.name)
        if isinstance(dataset, h5py.Dataset) and FileVersion.of(self.file.path).inode == self.inode:
            if is_live(h5):
                dataset.refresh()
            shape, known = dataset.shape + dataset.dtype.shape, self.schema.shape
            if len(shape) == len(known) and all(map(int.__ge__, shape, known)):
                return dataset
        raise file_changed(self.file.path)


@dataclass(eq=False)
class Flushed(View):
    """A source in a file that this process has open for writing in h5py.

    h5py's buffers are flushed before each read, so that a later write shows as a changed file.
    """

    schema: Schema
    path: str
    base: Source

    def read(self, indices: Indices, out: Array) -> None:
        flush_writers(self.path)
        self.base.read(indices, out)


def schema_of(
    storage: Storage,
    name: str | None = None,
    dims: tuple[str, ...] | None = None,
    opaque_attrs: tuple[str, ...] = (),
    **fields: Any,
) -> Schema:
    """Return a dataset's schema: what follows from its storage, and any further `fields`."""
    dtype, pipeline = storage.dtype, storage.pipeline
    shape, chunks = storage.shape + dtype.shape, storage.chunks and storage.chunks + dtype.shape
    dims = dims or default_dims(len(shape))
    is_text = dtype.base.kind == "O" and h5py.check_string_dtype(dtype.base)
    codec = pipeline.encoding_fields(dtype.itemsize) if pipeline else {}
    return Schema(
        shape,
        np.dtype(object) if is_text else native(dtype.base),
        dims,
        chunks=chunks,
        compression=pipeline.compression if pipeline else None,
        fill_value=storage.codec and storage.codec.fill[()],
        encoding=Encoding(
            dtype, dims, chunks, name=name, stored_dims=dims, opaque_attrs=opaque_attrs, **codec
        ),
        **fields,
    )


def source_of(
    dataset: h5py.h5d.DatasetID,
    storage: Storage,
    library: LibraryDataset,
    h5: h5py.File,
    entered: list[Any],
    *,
    is_linked: bool,
) -> Source:
    """Return the best source of a dataset that `h5` leads to, and that `library` would read.

    `entered` holds the virtual datasets that have led to this one. It `is_linked` if it lies in
    another file than `h5`.
    """
    schema, file, name, intent = library.schema, library.file, library.name, h5.id.get_intent()
    if is_shared := intent & h5py.h5f.ACC_SWMR_READ:
        library = LiveDataset(schema, file, name, FileVersion.of(file.path).inode)
    source = None
    if (is_linked or storage.is_external) and not isinstance(file, FileRef):
        raise FormatError(ELSEWHERE)
    if is_linked:
        source = None if is_shared else _linked(h5py.Dataset(dataset), schema, entered)
    elif storage.is_virtual:
        from slabio.file_formats.hdf5.virtual import virtual_source

        resolve = partial(_bare_source, entered=entered)
        source = virtual_source(h5py.Dataset(dataset, readonly=True), library, resolve, entered)
    elif not is_shared:
        source = addressed(dataset, storage, schema, file, name)
    source = source or library
    return Flushed(source.schema, file.path, source) if intent & h5py.h5f.ACC_RDWR else source


def _bare_source(
    dataset: h5py.Dataset,
    h5: h5py.File,
    file: File,
    name: str,
    entered: list[Any],
    schema: Schema | None = None,
) -> Source:
    """Return the source of a dataset that holds another one's values."""
    storage = storage_of(dataset.id, dataset.shape)
    library = LibraryDataset(schema or schema_of(storage), file, name)
    is_linked = dataset.id.fileno != h5.id.fileno
    return source_of(dataset.id, storage, library, h5, entered, is_linked=is_linked)


def _linked(dataset: h5py.Dataset, schema: Schema, entered: list[Any]) -> Source | None:
    """Return the source of a dataset that was reached through an external link."""
    with opened(os.path.abspath(dataset.file.filename)) as (h5, file):
        same = h5.get(dataset.name)
        if isinstance(same, h5py.Dataset) and same.id == dataset.id:
            return _bare_source(same, h5, file, dataset.name.lstrip("/"), entered, schema)
    return None


def addressed(
    dataset: h5py.h5d.DatasetID, storage: Storage, schema: Schema, file: File, name: str
) -> Source | None:
    """Return the engine's source, if the dataset's bytes can be found and decoded without HDF5."""
    if storage.layout is not None:
        check_extent(file, storage.layout.offsets.item() + schema.nbytes, name)
        return RawSource(schema, file, storage.layout)
    if storage.codec is None or not can_list_chunks(dataset):
        return None
    source = ChunkedDataset(schema, file, name, storage.codec)
    # In a remote file, the index may cost a request, and the variable may never be read.
    if file.access.requests is None and math.prod(source.grain().counts) <= _LISTED_AT_ONCE:
        source.list_chunks(dataset)
    return source
