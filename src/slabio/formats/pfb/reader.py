"""The catalog of one PFB or PFSB file."""

from __future__ import annotations

import functools
import os
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabio.engine.files import FileRef
from slabio.engine.raw import RawSource
from slabio.engine.source import Source
from slabio.errors import FormatError
from slabio.formats.base import UNNAMED, Catalog
from slabio.formats.pfb.headers import SPARSE_RECORD, Headers, Subgrid, layout_of, read_headers
from slabio.geometry.index import Array, Indices, as_array
from slabio.schema import Schema

DIMS = ("z", "y", "x")
_FLOAT = np.dtype(np.float64)
_STEP = re.compile(r"\.(\d{5,})(\.C)?\.pfs?b$", re.IGNORECASE)
_RECORDS_AT_ONCE = 2**18


def open_field(path: str) -> tuple[Source, Headers]:
    """The stored block, with dimensions (z, y, x)."""
    file, sparse = FileRef.of(path), path.lower().endswith(".pfsb")
    with file.open() as reader:
        headers = read_headers(reader, file.size, sparse=sparse)
    attrs = {"origin": headers.origin, "spacing": headers.spacing}
    schema = Schema(headers.shape, _FLOAT, DIMS, attrs, coords=DIMS)
    if sparse:
        return _Sparse(schema, file, headers.subgrids), headers
    return RawSource(schema, file, layout_of(headers, path)), headers


def inspect(path: str) -> Catalog:
    source, headers = open_field(path)
    axes = zip(DIMS, headers.shape, headers.origin[::-1], headers.spacing[::-1], strict=True)
    variables = {UNNAMED: source} | {dim: centres(dim, *axis) for dim, *axis in axes}
    details: dict[str, Any] = {"subgrids": len(headers.subgrids), "topology": headers.topology}
    if step := _STEP.search(os.path.basename(path)):
        details["step"] = int(step[1])
    return Catalog(variables, nameless=True, details=details)


@functools.lru_cache(maxsize=16)
def centres(dim: str, count: int, origin: float, spacing: float) -> Source:
    return _Centres(Schema((count,), _FLOAT, (dim,)), origin, spacing)


@dataclass(eq=False)
class _Centres(Source):
    schema: Schema
    origin: float
    spacing: float

    def read(self, indices: Indices, out: Array) -> None:
        with np.errstate(all="ignore"):
            out[...] = self.origin + (as_array(indices[0]) + 0.5) * self.spacing


@dataclass(eq=False)
class _Sparse(Source):
    """Each subgrid lists its cells that are not zero."""

    schema: Schema
    file: FileRef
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
                    self._place(np.frombuffer(data, SPARSE_RECORD), wanted, out)

    def _place(self, records: Array, wanted: list[Array], out: Array) -> None:
        keep, positions = np.ones(len(records), bool), []
        for field, cells, n in zip("kji", wanted, self.schema.shape, strict=True):
            if records[field].min() < 0 or records[field].max() >= n:
                raise FormatError(
                    f"{self.file.path} is inconsistent: a record's {field} is outside 0 to {n - 1}"
                )
            positions.append(np.searchsorted(cells, records[field]).clip(max=len(cells) - 1))
            keep &= cells[positions[-1]] == records[field]
        out[tuple(position[keep] for position in positions)] = records["value"][keep]
