"""The mappings of a virtual dataset, and the files that they name."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from typing import Any, TypeAlias

import h5py
from h5py import h5s

from slabio.geometry.index import Shape, lengths, whole

Cells: TypeAlias = tuple[range, ...]


@dataclass(frozen=True, eq=False)
class Mapping:
    """One mapping of a virtual dataset: the cells `origin` of a source appear at `place`.

    Both selections are HDF5 dataspaces.
    """

    file_name: str
    dataset_name: str
    origin: Any
    place: Any

    @property
    def is_pattern(self) -> bool:
        """Whether the names stand for a numbered series, which ends where one is missing."""
        return any("%b" in name.replace("%%", "") for name in (self.file_name, self.dataset_name))

    @property
    def source(self) -> tuple[str, str]:
        """The names of the file and the dataset. The file ``.`` is the virtual dataset's own."""
        return self.file_name.replace("%%", "%"), self.dataset_name.replace("%%", "%")


def mappings_of(dataset: h5py.Dataset) -> list[Mapping]:
    """Return the mappings of a virtual dataset that select any cell."""
    properties = dataset.id.get_create_plist()
    return [
        Mapping(
            properties.get_virtual_filename(n),
            properties.get_virtual_dsetname(n),
            properties.get_virtual_srcspace(n),
            place,
        )
        for n in range(properties.get_virtual_count())
        if (place := properties.get_virtual_vspace(n)).get_select_type() != h5s.SEL_NONE
    ]


def box_of(space: Any, shape: Shape) -> Cells | None:
    """Return a dataspace's selection if it is one box of at least one cell inside `shape`."""
    kind = space.get_select_type()
    if kind == h5s.SEL_ALL:
        return whole(shape) if shape and all(shape) else None
    if kind != h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return None
    starts, strides, counts, blocks = space.get_regular_hyperslab()
    if len(starts) != len(shape) or h5s.UNLIMITED in (*counts, *blocks):
        return None
    box = tuple(
        range(start, start + (count - 1) * stride + block)
        for start, stride, count, block in zip(starts, strides, counts, blocks, strict=True)
    )
    is_inside = all(cells.stop <= n for cells, n in zip(box, shape, strict=True))
    return box if is_inside and math.prod(lengths(box)) == math.prod(counts + blocks) else None


def find_source(name: str, master: str) -> str | None:
    """Return the path at which HDF5 finds the source file `name` of a dataset in `master`."""
    if name == ".":
        return master
    home = os.path.dirname(os.path.abspath(master))
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", home).split(os.pathsep)
    folders = [*filter(None, prefixes), home, os.curdir, os.path.dirname(os.path.realpath(master))]
    # Where an absolute path leads nowhere, HDF5 searches for its last component.
    paths, leaf = ([name], os.path.basename(name)) if os.path.isabs(name) else ([], name)
    paths += [os.path.join(folder, leaf) for folder in folders]
    return next((os.path.abspath(path) for path in paths if os.path.isfile(path)), None)
