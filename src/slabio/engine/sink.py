"""A sink: one variable of a file being written, cut into units with one writer each.

The engine gives each unit to one rank and thread, as an `Overlap` with the sink's grid and a
block of values. The block has the sink's type in native byte order, any strides, and must not
be changed; it may lie in the thread's scratch. In an append or a region it may cover only
part of the unit.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol, TypeAlias

from slabio.engine.storage.files import Buffer
from slabio.engine.storage.output import Output, Outputs
from slabio.engine.stored import ChunkForm, Encoded
from slabio.geometry.grid import BlockIndex, Grid, Overlap
from slabio.geometry.index import Array, Indices, Shape
from slabio.parallel.scratch import Scratch

Batch: TypeAlias = Sequence[tuple[Overlap, Array]]


class Sink:
    """Made by one rank and sent to all, so it holds no open files and can be pickled."""

    grid: Grid
    workers: int | None = None
    """The number of threads, where it should not follow the cores."""
    task_bytes: int = 2**19
    """How much a thread takes at a time, where units are smaller."""

    def cut_at(self, axis: int, cells: Array) -> None:
        """Let units also start at these cells, where slabs do, if the storage allows it."""

    def takes_as_it_is(self, unit: Overlap, block: Array) -> bool:
        """Whether nothing but a write to a shared file is left, which threads would queue for."""
        return False

    def chunk_form(self) -> ChunkForm | None:
        """Return the form of its units, if it takes a source's chunks of that form as they are."""
        return None

    def encodes_apart(self, units: Sequence[Overlap]) -> bool:
        """Tell whether `encoded` takes these units. It takes none that keep some old cells."""
        return False

    def encoded(self, batch: Batch, scratch: Scratch) -> list[Encoded]:
        """Encode units in any process, without touching the file. No result lies in `scratch`."""
        raise NotImplementedError

    def takes_whole(self, cells: Indices) -> bool:
        """Tell whether `cells` are all of the variable, and one extent for `write_whole`."""
        return False

    def write_whole(self, values: Array, files: Outputs) -> None:
        """Write all cells of a small variable with one call, without cutting it into units."""
        raise NotImplementedError


class DirectSink(Sink, ABC):
    """Each unit has its place before it is encoded: an extent, or a file of its own."""

    @abstractmethod
    def write(self, batch: Batch, files: Outputs, scratch: Scratch) -> None: ...

    def write_encoded(self, units: Sequence[tuple[Overlap, Encoded]], files: Outputs) -> None:
        """Write units that are in their stored form already."""
        raise NotImplementedError


class PackedSink(Sink, ABC):
    """Units are encoded first; `Allocator.reserve` then finds each a place in `output`."""

    output: Output
    ordered: bool = False
    """Whether places must be reserved in C order. Such a sink must take any rows of a unit."""
    growth: int = 1
    """How many times larger than its values a unit may be once encoded, as text is."""
    unit_bytes: int | None = None
    """The size of every encoded unit, if it is known beforehand, as it is without filters."""

    @abstractmethod
    def encode(self, batch: Batch, files: Outputs, scratch: Scratch) -> list[Buffer]:
        """Each unit's bytes. They are kept for a while, so they must not lie in `scratch`."""

    def encode_in_scratch(self, batch: Batch, files: Outputs, scratch: Scratch) -> Sequence[Buffer]:
        """`encode` for bytes that are written at once, so that they need not leave `scratch`."""
        return self.encode(batch, files, scratch)

    def as_stored(self, block: Array) -> Buffer | None:
        """The memory of `block`, if that is a whole encoded unit as it is."""
        return None


class LibrarySink(Sink):
    """Only the format's library can write it: rank 0 gets the units, for `Allocator.put`."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid


class Allocator(Protocol):
    """What sinks need from the rank that lays out the file."""

    def reserve(
        self, name: str, cells: Sequence[BlockIndex], sizes: Sequence[int]
    ) -> Sequence[int]: ...

    def put(self, name: str, unit: Overlap, block: Array) -> None: ...

    def extend(self, name: str, shape: Shape) -> None: ...
