"""Reading uncompressed cells from storage where every read is a request."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from slabio.engine.native import kernels
from slabio.engine.overlap import fetching, overlap, share_of
from slabio.engine.storage.ranges import Access, RangeReader, joined
from slabio.engine.strided.extents import PIECE, Placed, pieces_of
from slabio.engine.strided.layout import RawLayout
from slabio.engine.threads import batched
from slabio.geometry.index import Array, Indices
from slabio.parallel.scratch import Scratch

_SORTED_AT_ONCE = 4096


def read_by_requests(
    reader: RangeReader, access: Access, layout: RawLayout, indices: Indices, out: Array
) -> None:
    """Fill `out` with the cells at `indices`. Pieces that lie near each other share a request."""
    requests = share_of(access.requests or 1)
    limit = min(max(out.nbytes // requests, PIECE), access.request_bytes // 2)

    def tasks() -> Iterator[list[Placed]]:
        for pieces in batched(pieces_of(layout, indices, 0, access), _SORTED_AT_ONCE):
            for _, _, members in joined(*_extents(pieces), access.gap, limit):
                yield [pieces[number] for number in members]

    def work(pieces: list[Placed], _: Scratch) -> None:
        with fetching():
            found = reader.read_extents(*_extents(pieces), Scratch())
            kernels.copy_all(
                [
                    (out, box, np.ndarray(p.shape, layout.dtype, data, 0, p.strides), p.picks)
                    for (_, p, box), data in zip(pieces, found, strict=True)
                ]
            )

    overlap(work, tasks(), requests)


def _extents(pieces: list[Placed]) -> tuple[list[int], list[int]]:
    return [offset for offset, _, _ in pieces], [piece.size for _, piece, _ in pieces]
