"""The sources that read datasets, and the choice among them.

The engine takes only what it is known to read as h5py does, and h5py reads the rest. External
links and virtual datasets are followed to the files that hold their values.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import h5py
import numpy as np

from slabio.engine.chunked.chunks import ChunkCodec, ChunkedSource, Fetch
from slabio.engine.chunked.decoders import ForeignChunkError
from slabio.engine.readcache.holding import Holding
from slabio.engine.readcache.sources import HeldChunks, HeldIndexed
from slabio.engine.source import TILE_BYTES, Source
from slabio.engine.storage.files import FileRef
from slabio.engine.storage.ranges import Access, File
from slabio.engine.strided.source import RawSource, check_extent
from slabio.errors import FileChangedError, FormatError
from slabio.file_formats.hdf5.access import (
    flush_writers,
    is_live,
    is_written_here,
    opened,
    opened_file,
    without_waiting,
)
from slabio.file_formats.hdf5.mosaic import Mosaic, Part, overlap
from slabio.file_formats.hdf5.pipeline import Pipeline, plugins
from slabio.file_formats.hdf5.storage import (
    ChunkIndex,
    ChunkList,
    Storage,
    all_chunks,
    can_list_chunks,
    has_plain_type,
    is_filled,
    netcdf_padding,
    storage_of,
    unwritten_value,
)
from slabio.file_formats.hdf5.virtual import Mapping, box_of, find_source, mappings_of
from slabio.geometry.grid import BlockIndex, Grid, block_of, common_part, outer_of
from slabio.geometry.index import (
    Array,
    Indices,
    Key,
    as_index,
    as_key,
    compose,
    lengths,
    sort_for_reading,
    take,
    view,
)
from slabio.schema import Schema, default_dims, native

# Looking up one chunk walks the index too, but about twenty times as fast as listing it.
_FEW_CHUNKS = 16


@dataclass(eq=False)
class ChunkedDataset(ChunkedSource):
    schema: Schema
    file: File
    name: str
    codec: ChunkCodec
    index: ChunkIndex | None = None

    def access(self) -> Access:
        return self.file.access

    def describe(self, cell: BlockIndex) -> str:
        return f"{self.file.path}: chunk {cell} of {self.name}"

    def read(self, indices: Indices, out: Array) -> None:
        try:
            super().read(indices, out)
        except FormatError as error:
            if not isinstance(error.__cause__, ForeignChunkError):
                raise
            LibraryDataset(self.schema, self.file, self.name).read(indices, out)

    def located(self, indices: Indices) -> ChunkedDataset:
        if self.index is not None:
            return self
        if self.file.access.requests:
            # A look-up walks the index too, so it would save few requests.
            self._table()
            return self
        with opened_file(self.file) as (h5, _):
            self.file.check()
            dataset, chunks = h5[self.name], self.codec.shape
            corners = _few_corners(self.grain(), indices)
            if corners is None:
                self.list_chunks(dataset)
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
        return HeldIndexed(self, holding, self.file, self.codec, self._table, bool(self.index))

    def _table(self) -> Array:
        def look() -> None:
            with opened_file(self.file) as (h5, _):
                self.file.check()
                self.list_chunks(h5[self.name])

        if self.index is None:
            without_waiting(self.file, look)
        assert self.index is not None
        return self.index.entries

    def list_chunks(self, dataset: h5py.Dataset) -> None:
        """Keep the whole index for all later reads."""
        found = all_chunks(dataset)
        self.index = ChunkIndex.of(self.schema.shape, self.codec.shape, found, self.file.size)

    @contextmanager
    def open(self, indices: Indices) -> Iterator[Fetch]:
        index = self.located(indices).index
        assert index is not None
        with self.file.open() as reader:
            yield partial(index.read, reader)


def _few_corners(grid: Grid, indices: Indices) -> list[tuple[int, ...]] | None:
    """The first cell of each touched chunk, unless there are many."""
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
        plugins()
        with opened_file(self.file) as (h5, _):
            dataset = self._dataset(h5)
            try:
                self._read(dataset, indices, out)
            except OSError as error:
                if missing := Pipeline.of(dataset.id.get_create_plist()).unavailable():
                    raise FormatError(
                        f"{self.file.path}: {self.name} needs the HDF5 filter {missing}, which is "
                        "not installed; name the folder of its plug-in in HDF5_PLUGIN_PATH"
                    ) from error
                raise

    def held(self, holding: Holding) -> Source:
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
    if dataset.is_virtual or not is_filled(dataset):
        out[...] = unwritten_value(dataset)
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
        if isinstance(dataset, h5py.Dataset) and os.stat(self.file.path).st_ino == self.inode:
            if is_live(h5):
                dataset.refresh()
            shape, known = dataset.shape + dataset.dtype.shape, self.schema.shape
            if len(shape) == len(known) and all(map(int.__ge__, shape, known)):
                return dataset
        raise FileChangedError(f"{self.file.path} has changed since it was opened; open it again")


@dataclass(eq=False)
class Flushed(Source):
    """A source in a file that this process has open for writing in h5py.

    h5py's buffers are flushed before each read, so that a later write shows as a changed file.
    """

    schema: Schema
    path: str
    inner: Source

    def read(self, indices: Indices, out: Array) -> None:
        flush_writers(self.path)
        self.inner.read(indices, out)

    def grain(self) -> Grid:
        return self.inner.grain()

    def located(self, indices: Indices) -> Flushed:
        return replace(self, inner=self.inner.located(indices))


_LISTED_AT_ONCE = 64
"""A chunk index of up to this many chunks is read during the inspection."""
_NAMED_IN_A_WARNING = 5
ELSEWHERE = "its values lie in other files, which only a file on a local disk can lead to"


class Resolver:
    """Makes the sources for one inspection, as yet without dimension names or attributes."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self._entered: list[h5py.h5d.DatasetID] = []

    def source(self, dataset: h5py.Dataset, h5: h5py.File, file: File, name: str) -> Source:
        """Return the source of `dataset`, which is ``h5[name]``."""
        storage, dtype = storage_of(dataset), dataset.dtype
        shape = dataset.shape + dtype.shape
        is_text = dtype.base.kind == "O" and h5py.check_string_dtype(dtype.base)
        schema = Schema(
            shape,
            np.dtype(object) if is_text else native(dtype.base),
            default_dims(len(shape)),
            chunks=storage.chunks and storage.chunks + dtype.shape,
            compression=storage.compression,
            fill_value=storage.codec and storage.codec.fill[()],
        )
        is_linked, source = dataset.id.fileno != h5.id.fileno, None
        if not isinstance(file, FileRef):
            if lies_elsewhere(dataset, h5):
                raise FormatError(f"{file.path}: {name} cannot be read: {ELSEWHERE}")
        elif is_linked:
            source = self._linked(dataset)
        elif dataset.is_virtual:
            source = self._virtual(dataset, schema, file.path, name)
        if is_live(h5):
            return LiveDataset(schema, file, name, os.stat(file.path).st_ino)
        if source is None and not is_linked:
            source = addressed(lambda: dataset, storage, schema, file, name)
        source = source or LibraryDataset(schema, file, name)
        return Flushed(source.schema, file.path, source) if is_written_here(h5) else source

    def warn_if_dangling(self, group: h5py.Group, leaf: str, what: str) -> None:
        """Add a warning if the broken link `leaf` of `group` is an external one."""
        if isinstance(link := group.get(leaf, getlink=True), h5py.ExternalLink):
            self.warnings.append(
                f"{what} is left out: it links to {link.path} in {link.filename}, which cannot be "
                "opened"
            )

    def _linked(self, dataset: h5py.Dataset) -> Source | None:
        """Return the source of a dataset that was reached through an external link."""
        with opened(os.path.abspath(dataset.file.filename)) as (h5, file):
            same = h5.get(dataset.name)
            if isinstance(same, h5py.Dataset) and same.id == dataset.id:
                return self.source(same, h5, file, dataset.name.lstrip("/"))
        return None

    def _virtual(
        self, dataset: h5py.Dataset, schema: Schema, path: str, name: str
    ) -> Source | None:
        """Return a virtual dataset's source, if all mappings are boxes that the engine can read."""
        if dataset.id in self._entered:
            raise FormatError(f"{path}: the virtual dataset {name} is its own source")
        mappings = mappings_of(dataset)
        self._entered.append(dataset.id)
        try:
            sources = self._sources([m for m in mappings if not m.is_pattern], path, name)
        finally:
            self._entered.pop()
        if not (schema.ndim and has_plain_type(dataset)):
            return None
        parts = []
        for mapping in mappings:
            if (part := _part(mapping, sources.get(mapping.source), schema)) is None:
                return None
            parts.append(part)
        if overlap([part.place for part in parts], schema.ndim):
            return None
        fill = unwritten_value(dataset)
        return Mosaic(replace(schema, fill_value=fill[()]), parts, fill)

    def _sources(
        self, mappings: list[Mapping], master: str, name: str
    ) -> dict[tuple[str, str], Source]:
        """Open the sources of the virtual dataset `name`, and warn of those that are missing."""
        wanted: dict[str, dict[str, None]] = {}
        for file_name, dataset_name in (mapping.source for mapping in mappings):
            wanted.setdefault(file_name, {})[dataset_name] = None
        sources, lost = {}, []
        for file_name, names in wanted.items():
            if (path := find_source(file_name, master)) is None:
                lost.append(f"{file_name} was not found")
                continue
            try:
                with opened(path) as (h5, file):
                    for inner in names:
                        if (
                            isinstance(found := h5.get(inner), h5py.Dataset)
                            and found.shape is not None
                        ):
                            sources[file_name, inner] = self.source(found, h5, file, inner)
                        else:
                            lost.append(_why_missing(h5, inner))
            except (FormatError, OSError) as error:
                if path == master:
                    raise
                lost.append(str(error))
        if lost:
            more = len(lost) - _NAMED_IN_A_WARNING
            self.warnings.append(
                f"{master}: the virtual dataset {name} reads as its fill value where a source is "
                f"missing: {'; '.join(lost[:_NAMED_IN_A_WARNING])}"
                + (f"; and {more} more" if more > 0 else "")
            )
        return sources


def lies_elsewhere(member: h5py.Dataset | h5py.Group, h5: h5py.File) -> bool:
    """Tell whether reading a member of `h5` would make HDF5 open a file that `h5` names."""
    if member.id.fileno != h5.id.fileno or not isinstance(member, h5py.Dataset):
        return bool(member.id.fileno != h5.id.fileno)
    if member.is_virtual:
        return any(mapping.file_name != "." for mapping in mappings_of(member))
    return bool(member.id.get_create_plist().get_external_count())


def _why_missing(h5: h5py.File, name: str) -> str:
    if name in h5 and isinstance(link := h5.get(name, getlink=True), h5py.ExternalLink):
        return f"{link.path} in {link.filename} cannot be opened"
    return f"{h5.filename} has no dataset {name}"


def _part(mapping: Mapping, source: Source | None, schema: Schema) -> Part | None:
    """Return a mapping as a part, or None if HDF5 would convert or reshape its cells."""
    if source is None or isinstance(source, LibraryDataset) or source.schema.dtype != schema.dtype:
        return None
    origin, place = box_of(mapping.origin, source.schema.shape), box_of(mapping.place, schema.shape)
    if origin is None or place is None or schema.dtype.kind not in "biufc":
        return None
    shapes = [[n for n in lengths(box) if n > 1] for box in (origin, place)]
    return Part(source, origin, place) if shapes[0] == shapes[1] else None


def addressed(
    find: Callable[[], h5py.Dataset], storage: Storage, schema: Schema, file: File, name: str
) -> Source | None:
    """Return the engine's source, if the dataset's bytes can be found and decoded without HDF5.

    `find` gives the dataset, which only chunked storage needs.
    """
    if storage.layout is not None:
        check_extent(file, int(storage.layout.offsets.max()) + schema.nbytes, name)
        return RawSource(schema, file, storage.layout)
    if storage.codec is None or not can_list_chunks(dataset := find()):
        return None
    source = ChunkedDataset(schema, file, name, storage.codec)
    # In a remote file, the index may cost a request, and the variable may never be read.
    if file.access.requests is None and math.prod(source.grain().counts) <= _LISTED_AT_ONCE:
        source.list_chunks(dataset)
    return source
