"""The catalog of one PFB or PFSB file, and the sources of its values."""

from __future__ import annotations

import functools
import math
import os
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from slabio.engine.readcache.holding import Holding
from slabio.engine.source import Source
from slabio.engine.storage.files import FileRef
from slabio.engine.storage.header_cache import LastInspection
from slabio.engine.storage.ranges import File, RangeReader
from slabio.engine.strided.layout import RawLayout
from slabio.engine.strided.source import RawSource
from slabio.errors import FormatError
from slabio.file_formats.base import UNNAMED, Catalog
from slabio.file_formats.pfb.headers import (
    SPARSE_RECORD,
    SUBGRID_HEADER,
    VALUE,
    Headers,
    Subgrid,
    check_coverage,
    layout_of,
    read_headers,
)
from slabio.file_formats.pfb.planes import (
    CLM_PLANES,
    clm_variables,
    forcing_variable,
    marker_of,
    step_numbers,
)
from slabio.geometry.index import Array, Indices, are_ranges, as_array
from slabio.schema import Schema
from slabio.structs import dataclass, replace

DIMS = ("z", "y", "x")
_FLOAT = np.dtype(np.float64)
_STEP = re.compile(r"\.(\d{5,18})(\.C)?\.pfs?b$", re.IGNORECASE)
_FORCING = re.compile(r"(?:^|\.)(\w+)\.(\d{1,12})_to_(\d{1,12})\.pfb$", re.IGNORECASE)
_RECORDS_AT_ONCE = 2**18
_PLACE_BYTES = 24
"""A subgrid's header starts with its corner and shape. The rest has no effect."""

_last: LastInspection[tuple[Schema, RawLayout, Headers]] = LastInspection()


def open_field(path: str, *, in_series: bool = False) -> tuple[Source, Headers]:
    """The stored block of a local file, with dimensions (z, y, x)."""
    return _field(FileRef.of(path), in_series)


def _field(file: File, in_series: bool) -> tuple[Source, Headers]:
    path, sparse = file.path, file.path.lower().endswith(".pfsb")
    marker = marker_of(path)
    if in_series and not sparse and (previous := _last.recall(file, marker)) is not None:
        return Presumed(previous[0], file, previous[1], previous[2]), previous[2]
    with file.open() as reader:
        headers = read_headers(reader, file.size, sparse=sparse)
    attrs = {"origin": headers.origin, "spacing": headers.spacing}
    schema = Schema(headers.shape, _FLOAT, DIMS, attrs, coords=DIMS, implied_fill=marker)
    if sparse:
        check_coverage(headers, path)
        return _Sparse(schema, file, headers.subgrids), headers
    layout = layout_of(headers, path)
    if in_series:
        _last.remember(file, marker, unchecked_extents(headers), (schema, layout, headers))
    return RawSource(schema, file, layout), headers


def inspect(file: File, *, in_series: bool = False) -> Catalog:
    """Return a file's catalog.

    Its name tells whether the z-planes are layers, variables or steps.
    """
    path, (source, headers) = file.path, _field(file, in_series)
    variables = {UNNAMED: source, **_coordinates(headers)}
    details: dict[str, Any] = {"subgrids": len(headers.subgrids), "topology": headers.topology}
    name, planes, step = os.path.basename(path), headers.shape[0], None
    if numbered := _STEP.search(name):
        step = details["step"] = int(numbered[1])
    # Tools that write ParFlow files often leave origin and spacing unset.
    catalog = Catalog(variables, nameless=True, details=details, step=step, has_nominal_coords=True)
    if numbered:
        if numbered[2] and planes > len(CLM_PLANES):
            return _with_named_planes(catalog, clm_variables(source))
    elif forcing := _FORCING.search(name):
        steps = range(int(forcing[2]), int(forcing[3]) + 1)
        if len(steps) != planes:
            problem = f"{path} is named for {len(steps)} steps but holds {planes}, so z is not time"
            return replace(catalog, warnings=(problem,))
        field = UNNAMED if forcing[1] in ("time", *DIMS) else forcing[1]
        named = {field: forcing_variable(source, field), "time": step_numbers("time", steps)}
        catalog = replace(catalog, steps=steps, details=details | {"steps": [steps[0], steps[-1]]})
        return _with_named_planes(catalog, named)
    return catalog


@functools.lru_cache(maxsize=1)
def _coordinates(headers: Headers) -> dict[str, Source]:
    """Return the cells' centres. It is cached, because the files of a series share their grid."""
    axes = zip(DIMS, headers.shape, headers.origin[::-1], headers.spacing[::-1], strict=True)
    return {dim: centres(dim, *axis) for dim, *axis in axes}


def _with_named_planes(catalog: Catalog, named: dict[str, Source]) -> Catalog:
    """Return the catalog of a file whose z-planes are variables or steps, and not layers."""
    block, coords = catalog.variables[UNNAMED], {dim: catalog.variables[dim] for dim in DIMS[1:]}
    block.schema = replace(block.schema, coords=DIMS[1:])
    return replace(catalog, variables=named | coords, plain=block, nameless=False)


@functools.lru_cache(maxsize=16)
def centres(dim: str, count: int, origin: float, spacing: float) -> Source:
    """Return the coordinate of the cells' centres along one dimension."""
    return Positions(Schema((count,), _FLOAT, (dim,)), origin, spacing, 0.5)


@dataclass(eq=False)
class Positions(Source):
    """An evenly spaced coordinate."""

    schema: Schema
    origin: float
    spacing: float
    within: float
    """Where in its cell each position lies: 0 on the lower face, 0.5 in the centre."""

    def read(self, indices: Indices, out: Array) -> None:
        with np.errstate(all="ignore"):
            out[...] = self.origin + (as_array(indices[0]) + self.within) * self.spacing


@dataclass(eq=False)
class _Sparse(Source):
    """The values of a ``.pfsb`` file, in which each subgrid lists its cells that are not zero."""

    schema: Schema
    file: File
    subgrids: tuple[Subgrid, ...]

    def read(self, indices: Indices, out: Array) -> None:
        out[...] = 0
        wanted = [as_array(index) for index in indices]
        with self.file.open() as reader:
            for subgrid in self.subgrids:
                bounds = [(at, at + n) for at, n in zip(subgrid.corner, subgrid.shape, strict=True)]
                if any(
                    np.ptp(np.searchsorted(w, b)) == 0 for w, b in zip(wanted, bounds, strict=True)
                ):
                    continue
                for first in range(0, subgrid.records, _RECORDS_AT_ONCE):
                    size = min(subgrid.records - first, _RECORDS_AT_ONCE) * SPARSE_RECORD.itemsize
                    data = reader.read(subgrid.offset + first * SPARSE_RECORD.itemsize, size)
                    self._place(np.frombuffer(data, SPARSE_RECORD), bounds, wanted, out)

    def _place(
        self, records: Array, bounds: list[tuple[int, int]], wanted: list[Array], out: Array
    ) -> None:
        keep, positions = np.ones(len(records), bool), []
        for field, cells, (start, stop) in zip("kji", wanted, bounds, strict=True):
            if records[field].min() < start or records[field].max() >= stop:
                raise FormatError(
                    f"{self.file.path} is inconsistent: a record's {field} is outside its "
                    f"subgrid's {start} to {stop - 1}"
                )
            positions.append(np.searchsorted(cells, records[field]).clip(max=len(cells) - 1))
            keep &= cells[positions[-1]] == records[field]
        out[tuple(position[keep] for position in positions)] = records["value"][keep]


def unchecked_extents(headers: Headers) -> list[tuple[int, int]]:
    """Return the byte ranges that need not match when the next file is compared with this one."""
    extents = [(s.offset, s.records * VALUE.itemsize) for s in headers.subgrids]
    if sum(s.records for s in headers.subgrids) > math.prod(headers.shape):
        return extents
    return [(extents[0][0], sum(extents[-1]) - extents[0][0])]


@dataclass(eq=False)
class Presumed(RawSource):
    """A file of a series that is presumed to have the subgrids of the file before.

    A run on thousands of ranks scatters as many headers over each file, and one cell's series needs
    only one of them. So a read checks the headers of its own subgrids, and all if one differs.

    That is enough. If two files start alike and have the same size, their subgrids have as many
    cells in all. If those of one do not overlap, then in an intact file neither do the other's. So
    a header that lies where it is expected is the only one that describes its cells.
    """

    headers: Headers

    def held(self, holding: Holding) -> Source:
        return self  # The C routine for small reads would not check the headers.

    def layout_for(self, reader: RangeReader, indices: Indices) -> RawLayout:
        find = _touched_lately if are_ranges(indices) else _touched
        if reader.holds(*find(self.layout, self.headers, indices)):
            return self.layout
        return layout_of(read_headers(reader, self.file.size), reader.path)


def _touched(
    layout: RawLayout, headers: Headers, indices: Indices
) -> tuple[list[int], list[bytes]]:
    """Where the headers of the subgrids with these cells are expected, and how they start."""
    blocks = ([span.block for span in spans] for spans in layout.grid.project(indices))
    numbers = np.searchsorted(headers.offsets, layout.offsets[np.ix_(*blocks)], "right") - 1
    subgrids = [headers.subgrids[number] for number in np.unique(numbers).tolist()]
    return [s.offset - SUBGRID_HEADER.size for s in subgrids], [
        SUBGRID_HEADER.pack(*s.corner[::-1], *s.shape[::-1], 0, 0, 0)[:_PLACE_BYTES]
        for s in subgrids
    ]


_touched_lately: Callable[..., tuple[list[int], list[bytes]]] = functools.lru_cache(8)(_touched)
