"""Virtual datasets: their mappings, the files that those name, and the source that reads them.

Where a source is missing, HDF5 silently gives the fill value. Here those cells are an error.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import h5py
import numpy as np
from h5py import h5s

from slabio.engine.composite import Component, Composite, Ranges
from slabio.engine.source import Source, View
from slabio.engine.storage.files import FileRef
from slabio.engine.storage.ranges import File
from slabio.errors import FormatError
from slabio.file_formats.hdf5.access import ELSEWHERE, is_live, opened
from slabio.file_formats.hdf5.storage import unwritten_value
from slabio.file_formats.hdf5.types import cell_type
from slabio.geometry.index import Array, Index, Indices, Shape, as_array, lengths
from slabio.schema import Schema
from slabio.structs import dataclass, replace

if TYPE_CHECKING:
    from slabio.file_formats.hdf5.sources import LibraryDataset

Resolve: TypeAlias = Callable[[h5py.Dataset, h5py.File, File, str], Source]


class _Stripes(NamedTuple):
    """One axis of a hyperslab: some `runs` of `block` cells, which start `stride` apart."""

    start: int
    stride: int
    runs: int
    block: int

    @property
    def cells(self) -> range:
        """From the first cell to the last."""
        return range(self.start, self.start + (self.runs - 1) * self.stride + self.block)

    def meets(self, index: Index) -> bool:
        if isinstance(index, range) and not (
            index[0] < self.cells.stop and index[-1] >= self.start
        ):
            return False
        offsets = as_array(index) - self.start
        run = np.minimum(offsets // self.stride, min(self.runs - 1, 2**62))
        return bool(((offsets >= 0) & (offsets - run * self.stride < min(self.block, 2**62))).any())


Hyperslab: TypeAlias = tuple[_Stripes, ...]


class _Mapping(NamedTuple):
    """One mapping: the dataspace `origin` of a source appears at the hyperslabs `place`."""

    file_name: str
    """``.`` is the virtual dataset's own file."""
    dataset_name: str
    origin: Any
    place: list[Hyperslab]


@dataclass(eq=False)
class _Incomplete(View):
    """A virtual dataset that lacks some of its sources. `lost` gives their cells and the reason."""

    schema: Schema
    base: Source
    lost: Sequence[tuple[Hyperslab, str]]

    def read(self, indices: Indices, out: Array) -> None:
        for slab, reason in self.lost:
            if all(map(_Stripes.meets, slab, indices)):
                raise FileNotFoundError(
                    errno.ENOENT, f"{reason}; restore it, or select other cells"
                )
        self.base.read(indices, out)


def virtual_source(
    dataset: h5py.Dataset, library: LibraryDataset, resolve: Resolve, entered: list[Any]
) -> Source:
    """Return the source of a virtual dataset.

    The engine reads it if its mappings are boxes that do not overlap, and otherwise `library` does.
    `resolve` gives the source of any dataset. `entered` holds the virtual datasets that led here.
    """
    schema, name, master = library.schema, library.name, library.file.path
    if dataset.id in entered:
        raise FormatError(f"{master}: the virtual dataset {name} is its own source")
    links = list(_mappings(dataset))
    if not isinstance(library.file, FileRef) and any(link.file_name != "." for link in links):
        raise FormatError(ELSEWHERE)
    entered.append(dataset.id)
    try:
        sources = _sources(links, dataset.file, library.file, resolve)
    finally:
        entered.pop()
    pairs = [(link, sources[link[:2]]) for link in links]
    found = [_part(link, s, library) for link, s in pairs if not isinstance(s, str)]
    parts = [part for part in found if part]
    is_plain = schema.ndim and cell_type(dataset.id).is_plain and not is_live(dataset.file)
    result: Source = library
    if is_plain and len(parts) == len(found) and not _overlap([part.place for part in parts]):
        fill = unwritten_value(dataset.id.get_create_plist(), dataset.dtype)
        result = Composite.of(replace(schema, fill_value=fill[()]), parts, fill)
    else:
        # HDF5 would not report what a virtual source lacks, so all of such a source counts as lost.
        pairs = [(link, s.lost[0][1] if isinstance(s, _Incomplete) else s) for link, s in pairs]
    lost = [
        (slab, f"{master}: the virtual dataset {name} lacks a source: {reason}")
        for link, reason in pairs
        if isinstance(reason, str)
        for slab in link.place
    ]
    return _Incomplete(result.schema, result, lost) if lost else result


def _mappings(dataset: h5py.Dataset) -> Iterator[_Mapping]:
    """Iterate over the mappings. One with ``%b`` in a name stands for one a block, numbered."""
    properties, shape = dataset.id.get_create_plist(), dataset.shape
    for n in range(properties.get_virtual_count()):
        if not (place := _hyperslabs(properties.get_virtual_vspace(n), shape)):
            continue
        names = properties.get_virtual_filename(n), properties.get_virtual_dsetname(n)
        places = [place]
        if any("%b" in name.replace("%%", "") for name in names):
            slab = place[0]
            axis = [stripes.runs for stripes in slab].index(h5s.UNLIMITED)
            places = [
                [(*slab[:axis], slab[axis]._replace(start=start, runs=1), *slab[axis + 1 :])]
                for start in range(slab[axis].start, shape[axis], slab[axis].stride)
            ]
        for number, place in enumerate(places):
            file_name, dataset_name = (
                "%".join(text.replace("%b", str(number)) for text in name.split("%%"))
                for name in names
            )
            yield _Mapping(file_name, dataset_name, properties.get_virtual_srcspace(n), place)


def _hyperslabs(space: Any, shape: Shape) -> list[Hyperslab]:
    """Return the selection of a dataspace, for a dataset of `shape`."""
    if (kind := space.get_select_type()) != h5s.SEL_HYPERSLABS:
        return [tuple(_Stripes(0, 1, 1, n) for n in shape)] if kind == h5s.SEL_ALL else []
    if space.is_regular_hyperslab():
        return [tuple(map(_Stripes, *space.get_regular_hyperslab()))]
    return [
        tuple(_Stripes(a, 1, 1, b - a + 1) for a, b in zip(*corners, strict=True))
        for corners in space.get_select_hyper_blocklist().tolist()
    ]


def _box(slabs: list[Hyperslab], shape: Shape) -> Ranges | None:
    """Return a selection as a box, if it is one of at least one cell inside `shape`."""
    if len(slabs) != 1 or len(slabs[0]) != len(shape) or not shape:
        return None
    is_box = all(
        s.start < s.cells.stop == s.start + s.runs * s.block <= n
        for s, n in zip(slabs[0], shape, strict=True)
    )
    return tuple(stripes.cells for stripes in slabs[0]) if is_box else None


def _part(link: _Mapping, source: Source, library: Source) -> Component | None:
    """Return a mapping as a part, or None if HDF5 must read, convert or reshape its cells."""
    schema, shape = library.schema, source.schema.shape
    origin, place = _box(_hyperslabs(link.origin, shape), shape), _box(link.place, schema.shape)
    is_alike = source.schema.dtype == schema.dtype and schema.dtype.kind in "biufc"
    if isinstance(source, type(library)) or not (is_alike and origin and place):
        return None
    if lengths(origin) == lengths(place):
        return Component(source, origin, place, tuple(range(len(place))))
    own, outer = ({a: len(r) for a, r in enumerate(box) if len(r) > 1} for box in (origin, place))
    axes = tuple(map(dict(zip(outer, own, strict=False)).get, range(len(place))))
    return Component(source, origin, place, axes) if [*own.values()] == [*outer.values()] else None


def _overlap(boxes: Sequence[Ranges]) -> bool:
    """Tell whether any two of the boxes share a cell."""
    if not boxes:
        return False
    starts, stops = np.array([[(r.start, r.stop) for r in box] for box in boxes]).transpose(2, 0, 1)
    # In the order of one axis, a box need only be compared with those that start before it stops.
    axis = max(range(len(boxes[0])), key=lambda axis: len(np.unique(starts[:, axis])))
    order = np.argsort(starts[:, axis])
    starts, stops = starts[order], stops[order]
    ends = np.searchsorted(starts[:, axis], stops[:, axis]).tolist()
    return any(
        ((starts[n + 1 : end] < stops[n]) & (stops[n + 1 : end] > starts[n])).all(axis=1).any()
        for n, end in enumerate(ends)
        if end > n + 1
    )


def _sources(
    links: list[_Mapping], own: h5py.File, master: File, resolve: Resolve
) -> dict[tuple[str, str], Source | str]:
    """Return for each named dataset its source, or the reason why it is missing."""
    wanted: dict[str, dict[str, None]] = {}
    for link in links:
        wanted.setdefault(link.file_name, {})[link.dataset_name] = None
    sources: dict[tuple[str, str], Source | str] = {}

    def look_in(h5: h5py.File, file: File, file_name: str) -> None:
        for name in wanted[file_name]:
            is_there = isinstance(d := h5.get(name), h5py.Dataset) and d.shape is not None
            found = resolve(d, h5, file, name) if is_there else _why_missing(h5, file, name)
            sources[file_name, name] = found

    for file_name, names in wanted.items():
        path = master.path if file_name == "." else _find_file(file_name, master.path)
        if path in (master.path, os.path.abspath(master.path)):
            look_in(own, master, file_name)
        elif path is None:
            sources |= {(file_name, name): f"{file_name} was not found" for name in names}
        else:
            try:
                with opened(path) as (h5, file):
                    look_in(h5, file, file_name)
            except (FormatError, OSError) as error:
                sources = {(file_name, name): str(error) for name in names} | sources
    return sources


def _why_missing(h5: h5py.File, file: File, name: str) -> str:
    if name in h5 and isinstance(link := h5.get(name, getlink=True), h5py.ExternalLink):
        return f"{link.path} in {link.filename} cannot be opened"
    return f"{file.path} has no dataset {name}"


def _find_file(name: str, master: str) -> str | None:
    """Return the path at which HDF5 finds the source file `name` of a dataset in `master`."""
    home = os.path.dirname(os.path.abspath(master))
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", home).split(os.pathsep)
    folders = [*filter(None, prefixes), home, os.curdir, os.path.dirname(os.path.realpath(master))]
    # Where an absolute path leads nowhere, HDF5 searches for its last component.
    paths, leaf = ([name], os.path.basename(name)) if os.path.isabs(name) else ([], name)
    paths += [os.path.join(folder, leaf) for folder in folders]
    return next((os.path.abspath(path) for path in paths if os.path.isfile(path)), None)
