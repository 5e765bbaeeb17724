"""`Source`, the contract for reading: one variable, of which any rank can read any part."""

from __future__ import annotations

import math
import os
import pickle
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from slabio.engine.storage.ranges import DISK, Access
from slabio.engine.stored import ChunkForm, Encoded
from slabio.geometry.grid import Grid, row_block
from slabio.geometry.index import (
    Array,
    Box,
    Indices,
    Key,
    Shape,
    are_runs,
    as_array,
    as_key,
    cells_of,
    compose,
    lengths,
    put,
    simplify,
    sort_for_reading,
    take,
    whole,
)
from slabio.parallel.scratch import Arena, Scratch
from slabio.schema import Schema
from slabio.structs import dataclass

if TYPE_CHECKING:
    from slabio.engine.readcache.holding import Holding

TILE_BYTES = 8 * 2**20
"""The size of a tile: the buffer for cells that cannot be read straight into their place."""


class BlockOrder(NamedTuple):
    """Scattered cells, sorted so that those of one stored block are adjacent along `axis`."""

    source: Source
    axis: int
    back: Array
    """For each cell along `axis` in the original order, its position in `source`."""


class Source(ABC):
    """A variable that can be read. One rank makes it and all use it, so it must be picklable.

    It holds no open files. Every method but `read` is an optional hook. A new hook is also added
    to `View` and to `Composite`, through which it reaches all sources that wrap others.
    """

    schema: Schema

    def __copy__(self) -> Self:
        """The default goes through the pickle protocol, which is several times slower."""
        result = object.__new__(type(self))
        result.__dict__ = self.__dict__.copy()
        return result

    @abstractmethod
    def read(self, indices: Indices, out: Array) -> None:
        """Fill `out` with the cells at `indices`.

        Callers go through `read_into`, so each index is strictly ascending and not empty.
        `out` has the schema's type and an axis for each index, and may have any strides.
        """

    def deal(
        self, box: Box, parts: Sequence[tuple[Box, Array | None]], scratch: Scratch
    ) -> list[Array]:
        """Read a box once, and return its `parts`, each of which is bound for one rank.

        A part is a box relative to the corner of `box`, and perhaps an array that it may be read
        into. The results are valid until the next call with the same `scratch`.
        """
        tile = read_tile(self, cells_of(box), scratch)
        return [tile[place] for place, _ in parts]

    def grain(self) -> Grid:
        """Return the grid of blocks, such as chunks, that cost as much in part as in whole."""
        schema = self.schema
        block = schema.chunks or row_block(schema.shape, 2**15 // max(schema.dtype.itemsize, 1))
        return Grid.regular(schema.shape, block)

    def access(self) -> Access:
        """Return how the storage of the values is best read."""
        return DISK

    def suits_tiles(self) -> bool:
        """Tell whether a read of one tile on each thread is as fast as one large read."""
        return False

    def file_lengths(self) -> dict[int, Shape]:
        """Return, for each axis along which files are joined, the length that each supplies."""
        return {}

    def by_block(self) -> BlockOrder | None:
        """If the source picks a few cells out of each stored block, return them sorted by block.

        Reading it costs far more than its size suggests. The grain of the sorted source tells how
        tiles and ranks can share the work without decoding a block twice.
        """
        return None

    def located(self, indices: Indices) -> Source:
        """Return this source with the chunks within `indices` looked up in the file's index.

        One rank calls this, so that the others need not open the file with its library.
        """
        return self

    def held(self, holding: Holding) -> Source:
        """This source for a loop of reads in one process. The result cannot be pickled.

        It keeps what it learns, and its descriptors and decoded chunks in `holding`.
        """
        return self

    def pick(self, key: Any, stacked: bool, out: Array | None) -> Array | None:
        """Read by a user's integers and slices in one step, or give None to decline.

        If `stacked`, the key is a tuple of keys, whose results follow one another along a first
        axis. `out` has the schema's type. A key or a shape that is wrong is declined.
        """
        return None

    def stored_chunks(
        self, boxes: Sequence[tuple[range, ...]], form: ChunkForm, arena: Arena
    ) -> list[Encoded | None]:
        """Return the stored bytes of each of `boxes` that is one chunk of `form`, and else None."""
        return [None] * len(boxes)


class View(Source):
    """A source that wraps another, `base`, and forwards every hook to it.

    A subclass defines `read`. If it moves cells, as a selection does, it also overrides
    `base_indices`, `grain`, `file_lengths` and `by_block`.
    """

    base: Source
    is_transparent: ClassVar[bool] = False
    """Whether each cell has the place and the value that it has in `base`.

    Only then are the hooks that return values forwarded. Otherwise the values pass through `read`.
    """

    def base_indices(self, indices: Indices) -> Indices:
        """Return the cells of `base` that a read of `indices` needs."""
        return indices

    def with_base(self, base: Source) -> Self:
        """Return the same view of another source."""
        if base is self.base:
            return self
        result = self.__copy__()
        result.base = base
        return result

    def deal(
        self, box: Box, parts: Sequence[tuple[Box, Array | None]], scratch: Scratch
    ) -> list[Array]:
        deal = self.base.deal if self.is_transparent else super().deal
        return deal(box, parts, scratch)

    def grain(self) -> Grid:
        return self.base.grain()

    def access(self) -> Access:
        return self.base.access()

    def suits_tiles(self) -> bool:
        return self.base.suits_tiles()

    def file_lengths(self) -> dict[int, Shape]:
        return self.base.file_lengths()

    def by_block(self) -> BlockOrder | None:
        found = self.base.by_block()
        return found and found._replace(source=self.with_base(found.source))

    def located(self, indices: Indices) -> Source:
        return self.with_base(self.base.located(self.base_indices(indices)))

    def held(self, holding: Holding) -> Source:
        return self.with_base(self.base.held(holding))

    def pick(self, key: Any, stacked: bool, out: Array | None) -> Array | None:
        return self.base.pick(key, stacked, out) if self.is_transparent else None

    def stored_chunks(
        self, boxes: Sequence[tuple[range, ...]], form: ChunkForm, arena: Arena
    ) -> list[Encoded | None]:
        forward = self.base.stored_chunks if self.is_transparent else super().stored_chunks
        return forward(boxes, form, arena)


class SentByValue(Source):
    """A source that may hold lambdas and closures, which only cloudpickle can send to a rank."""

    def __getstate__(self) -> bytes:
        import cloudpickle

        return bytes(cloudpickle.dumps(vars(self)))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))


def with_schema(source: Source, schema: Schema) -> Source:
    """Return a source with the same values and another description."""
    result = source.__copy__()
    result.schema = schema
    return result


def read_into(source: Source, indices: Indices, out: Array) -> None:
    """Read any cells of `source`: in any order, and with repeats."""
    if not out.size:
        return
    if are_runs(indices):
        source.read(indices, out)
        return
    ascending, back = zip(*map(sort_for_reading, indices), strict=True)
    if all(isinstance(order, range) for order in back):
        source.read(ascending, take(out, [as_key(order) for order in back]))
        return
    read_scattered(source, ascending, [(back, out)])


def read_scattered(
    source: Source, ascending: Indices, targets: Sequence[tuple[Indices, Array]]
) -> None:
    """Read the cells at `ascending` once, a tile at a time, and give each target its share.

    A target is the positions in `ascending` of an array's cells along each axis, and that array.
    """
    for box in tiles(source, ascending).boxes():
        tile = np.empty(lengths(cells_of(box)), source.schema.dtype)
        source.read(tuple(map(compose, ascending, cells_of(box))), tile)
        for back, out in targets:
            put(out, *share_of_tile(tile, box, back))


def share_of_tile(tile: Array, box: Box, wanted: Indices) -> tuple[list[Key], Array]:
    """Return which of the `wanted` cells lie in a tile at `box`, as positions, and their values."""
    places: list[Key] = []
    picks: list[Key] = []
    for cells, part in zip(map(as_array, wanted), box, strict=True):
        place = np.flatnonzero((part.start <= cells) & (cells < part.stop))
        places.append(as_key(simplify(place)))
        picks.append(as_key(simplify(cells[place] - part.start)))
    return places, take(tile, picks)


def read(source: Source, indices: Indices | None = None) -> Array:
    """Read the cells at `indices`, or all, into a new array."""
    if indices is None:
        out = allocate(source.schema.shape, source.schema.dtype)
        if out.size:
            source.read(whole(out.shape), out)
        return out
    out = allocate(lengths(indices), source.schema.dtype)
    read_into(source, indices, out)
    return out


def read_tile(source: Source, indices: Indices, scratch: Scratch) -> Array:
    """Read the cells at `indices` into a buffer that the next call with `scratch` reuses."""
    check_fits(shape := lengths(indices), source.schema.dtype)
    read_into(source, indices, tile := scratch.array("tile", shape, source.schema.dtype))
    return tile


def tiles(source: Source, indices: Indices, nbytes: int = TILE_BYTES) -> Grid:
    """Cut the array that `indices` select into tiles of about `nbytes`, along the grain."""
    cells = max(nbytes // max(source.schema.dtype.itemsize, 1), 1)
    shape = lengths(indices)
    if math.prod(shape) <= cells:
        return Grid.regular(shape, shape)
    return source.grain().within(indices).coarsened(cells)


def _physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Return an uninitialised array, or raise `MemoryError` if this machine cannot hold it."""
    check_fits(shape, dtype)
    return np.empty(shape, dtype)


def check_fits(shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes > TILE_BYTES and nbytes > (memory := _physical_memory()):
        raise MemoryError(
            f"a slab of shape {shape} takes {nbytes / 2**30:,.1f} GiB, and this machine has "
            f"{memory / 2**30:,.1f} GiB; select a part, split it over more hosts, or stream it "
            "with slabio.convert"
        )


@dataclass(eq=False)
class MemorySource(Source):
    """A variable whose values are in memory, such as a computed coordinate."""

    schema: Schema
    values: Array

    def read(self, indices: Indices, out: Array) -> None:
        out[...] = take(self.values, [as_key(index) for index in indices])
