"""The headers of PFB and PFSB files, validated against the size of the file.

A file is a big-endian header, then subgrids, each with a header of its own. Shapes and corners
here are (z, y, x); origin and spacing are (x, y, z), as ParFlow gives them.
"""

from __future__ import annotations

import functools
import itertools
import math
import struct
from typing import NamedTuple

import numpy as np

from slabio.engine.storage.ranges import RangeReader
from slabio.engine.strided.layout import RawLayout
from slabio.errors import FormatError
from slabio.geometry.grid import Grid
from slabio.geometry.index import Array, Shape
from slabio.structs import dataclass

FILE_HEADER = struct.Struct(">3d3i3di")
SUBGRID_HEADER = struct.Struct(">9i")
VALUE = np.dtype(">f8")
SPARSE_RECORD = np.dtype([("i", ">i4"), ("j", ">i4"), ("k", ">i4"), ("value", VALUE)])
MOST_SUBGRIDS = 2**22
MOST_BLOCKS = 2**24
"""The most blocks into which the borders of the subgrids may cut the grid."""
_HEADERS_AHEAD = 512


class Subgrid(NamedTuple):
    """The box of the grid that one ParFlow rank wrote, and where its values lie."""

    corner: Shape
    shape: Shape
    offset: int
    """The offset of its values in the file."""
    records: int
    """The number of its values."""


@dataclass(frozen=True, eq=False)
class Headers:
    """What the file header and the subgrid headers of one file say."""

    shape: Shape
    origin: tuple[float, ...]
    spacing: tuple[float, ...]
    subgrids: tuple[Subgrid, ...]

    @functools.cached_property
    def offsets(self) -> Array:
        return np.array([s.offset for s in self.subgrids], np.int64)

    @functools.cached_property
    def topology(self) -> tuple[int, ...] | None:
        """ParFlow's process grid (P, Q, R), if the subgrids form one."""
        p, q, r = (len({s.corner[axis] for s in self.subgrids}) for axis in (2, 1, 0))
        if self.shape[0] == 1:
            r = len(self.subgrids) // (p * q)  # Each layer of ranks stores its own copy.
        return (p, q, r) if p * q * r == len(self.subgrids) else None

    @property
    def faces(self) -> str | None:
        """The axis along which subgrids overlap by one plane, as the faces of a velocity do."""
        for axis, dim in enumerate("zyx"):
            cuts = sorted({(s.corner[axis], s.shape[axis]) for s in self.subgrids})
            if {at + n - after for (at, n), (after, _) in itertools.pairwise(cuts)} == {1}:
                return dim
        return None


def read_headers(reader: RangeReader, size: int, *, sparse: bool = False) -> Headers:
    path = reader.path
    if size < FILE_HEADER.size:
        raise FormatError(f"{path} is cut short: it has {size} bytes, and the header takes 64")
    x, y, z, nx, ny, nz, dx, dy, dz, count = FILE_HEADER.unpack(reader.read(0, FILE_HEADER.size))
    if min(nx, ny, nz, count) < 1 or nx * ny * nz >= 2**59:
        raise FormatError(
            f"{path} is not a ParFlow file: its header gives {nx} x {ny} x {nz} cells in "
            f"{count} subgrids"
        )
    if count > MOST_SUBGRIDS:
        raise FormatError(f"{path} claims {count} subgrids, and the limit is {MOST_SUBGRIDS}")
    head = SUBGRID_HEADER.size + 4 * sparse
    subgrids, at = list[Subgrid](), FILE_HEADER.size
    for number in range(count):
        if at + head > size:
            raise FormatError(
                f"{path} is cut short: subgrid {number + 1} of {count} should start at byte {at}, "
                f"but the file has {size}"
            )
        if number and reader.descriptor is None and reader.peek(at, head) is None:
            coming = _expected_offsets((nz, ny, nx), subgrids[0].shape, count, number, at)
            reader.prefetch([(offset, head) for offset in ([] if sparse else coming)])
        data = reader.read(at, head)
        i, j, k, ni, nj, nk, _, _, _ = SUBGRID_HEADER.unpack_from(data)
        if min(i, j, k, ni, nj, nk) < 0 or i + ni > nx or j + nj > ny or k + nk > nz:
            raise FormatError(
                f"{path} is inconsistent: subgrid {number + 1} has {ni} x {nj} x {nk} cells from "
                f"({i}, {j}, {k}), outside the header's grid of {nx} x {ny} x {nz}"
            )
        records = int.from_bytes(data[-4:]) if sparse else ni * nj * nk
        if records > ni * nj * nk:
            raise FormatError(
                f"{path} is inconsistent: subgrid {number + 1} has {ni * nj * nk} cells, but "
                f"{records} records"
            )
        subgrids.append(Subgrid((k, j, i), (nk, nj, ni), at + head, records))
        at += head + records * (SPARSE_RECORD if sparse else VALUE).itemsize
    if at > size:
        raise FormatError(f"{path} is cut short: its subgrids need {at} bytes, but it has {size}")
    if at < size:
        raise FormatError(
            f"{path} is inconsistent: {size - at} bytes are left after its {count} subgrids"
        )
    return Headers((nz, ny, nx), (x, y, z), (dx, dy, dz), tuple(subgrids))


def _expected_offsets(shape: Shape, first: Shape, count: int, number: int, at: int) -> list[int]:
    """Return where the next subgrids start if ParFlow cut the grid, given that `number` is `at`.

    In a remote file, their headers can then be fetched side by side. The shape of the `first`
    subgrid tells into how many parts each axis was cut.
    """
    divisors = {
        d for n in range(1, math.isqrt(count) + 1) if not count % n for d in (n, count // n)
    }
    parts = [
        [p for p in divisors if -(-n // p) == own] for n, own in zip(shape, first, strict=True)
    ]
    cuts = next((cuts for cuts in itertools.product(*parts) if math.prod(cuts) == count), None)
    if cuts is None:
        return []
    places = np.unravel_index(np.arange(number, min(number + _HEADERS_AHEAD, count)), cuts)
    cells = math.prod(n // p + (i < n % p) for n, p, i in zip(shape, cuts, places, strict=True))
    sizes = np.asarray(cells) * VALUE.itemsize + SUBGRID_HEADER.size
    return list(itertools.accumulate(sizes[:-1].tolist(), initial=at))


def check_coverage(headers: Headers, path: str) -> None:
    """Check that the subgrids of a sparse file cover its grid, which its size cannot show."""
    covered, cells = sum(math.prod(s.shape) for s in headers.subgrids), math.prod(headers.shape)
    if covered < cells:
        raise FormatError(
            f"{path} is inconsistent: its subgrids leave {cells - covered} of {cells} cells "
            "uncovered"
        )


def layout_of(headers: Headers, path: str) -> RawLayout:
    """Return where each cell lies in the file, or raise `FormatError` if some lie nowhere."""
    try:
        return _layout(headers.shape, headers.subgrids)
    except FormatError as error:
        raise FormatError(f"{path} is inconsistent: {error}") from None


@functools.lru_cache(maxsize=4)
def _layout(shape: Shape, subgrids: tuple[Subgrid, ...]) -> RawLayout:
    """Cut the grid at every border and give each block to the last subgrid that covers it.

    The files of a series mostly share their subgrids, and then share this result.
    """
    if len(subgrids) == 1 and subgrids[0].shape == shape:
        return RawLayout.single(shape, VALUE, subgrids[0].offset)
    starts = np.array([s.corner for s in subgrids], np.int64)
    sizes = np.array([s.shape for s in subgrids], np.int64)
    edges = [np.unique([0, n, *starts[:, a], *(starts + sizes)[:, a]]) for a, n in enumerate(shape)]
    blocks, stored = math.prod(len(e) - 1 for e in edges), sum(s.records for s in subgrids)
    if blocks > max(stored, 4096):
        # The table of owners below must not outgrow the file.
        raise FormatError(f"its subgrids hold only {stored} of {math.prod(shape)} cells")
    if blocks > MOST_BLOCKS:
        raise FormatError(f"its subgrids cut the grid into more than {MOST_BLOCKS} blocks")
    first, last = (
        np.column_stack([np.searchsorted(e, cells[:, a]) for a, e in enumerate(edges)])
        for cells in (starts, starts + sizes)
    )
    owner = np.full([len(e) - 1 for e in edges], -1, np.int64)
    for number, (k, j, i, k1, j1, i1) in enumerate(np.hstack([first, last]).tolist()):
        owner[k:k1, j:j1, i:i1] = number
    if (owner < 0).any():
        cells = np.einsum("k,j,i,kji", *map(np.diff, edges), owner < 0)
        raise FormatError(f"its subgrids leave {cells} of {math.prod(shape)} cells uncovered")
    for axis in range(3):
        # A border with the same owners on both sides, as overlaps leave it, only slows reads.
        others = tuple(a for a in range(3) if a != axis)
        needed = np.append(True, np.diff(owner, axis=axis).any(axis=others))
        owner, edges[axis] = owner.compress(needed, axis), edges[axis][np.append(needed, True)]
    steps = np.column_stack([sizes[:, 1] * sizes[:, 2], sizes[:, 2], np.ones_like(sizes[:, 2])])
    strides = (steps * VALUE.itemsize)[owner]
    corners = np.stack(np.meshgrid(*(e[:-1] for e in edges), indexing="ij"), axis=-1)
    offsets = np.array([s.offset for s in subgrids])[owner]
    offsets += ((corners - starts[owner]) * strides).sum(axis=-1)
    return RawLayout(Grid(shape, tuple(edges)), VALUE, offsets, strides)
