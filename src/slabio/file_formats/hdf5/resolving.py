"""Choosing the source that reads a dataset.

The engine takes only what it is known to read as h5py does, and h5py reads the rest. External
links and virtual datasets are followed to the files that hold their values. HDF5 silently reads
the fill value where such a file is missing, so that becomes a warning here.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import replace

import h5py
import numpy as np

from slabio.engine.source import Source
from slabio.engine.storage.files import FileRef
from slabio.engine.storage.ranges import File
from slabio.engine.strided.source import RawSource, check_extent
from slabio.errors import FormatError
from slabio.file_formats.hdf5.mosaic import Mosaic, Part, overlap
from slabio.file_formats.hdf5.opening import is_live, is_written_here, opened
from slabio.file_formats.hdf5.sources import ChunkedDataset, Flushed, LibraryDataset, LiveDataset
from slabio.file_formats.hdf5.storage import (
    Storage,
    can_list_chunks,
    has_plain_type,
    storage_of,
    unwritten_value,
)
from slabio.file_formats.hdf5.virtual import Mapping, box_of, find_source, mappings_of
from slabio.geometry.index import lengths
from slabio.schema import Schema, default_dims, native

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
