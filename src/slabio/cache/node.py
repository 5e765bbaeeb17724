"""The entries of one node, from the journal and the HDF5 file together."""

import math
import sqlite3
from collections.abc import Mapping

from slabio.cache import groups, matching
from slabio.cache.files import LazyFile
from slabio.cache.hashing import hash_of
from slabio.cache.journal import CacheJournal, NodeState
from slabio.cache.records import Record, pack, unpack
from slabio.cache.values import Value


class CacheNode:
    """Reads and adds the entries of a node. It is valid for one transaction of the journal."""

    def __init__(
        self, path: str, name: str, journal: CacheJournal, state: NodeState, file: LazyFile
    ) -> None:
        self.name, self.journal = name, journal
        self.id, self.last, self._gaps, self._last_point, self.version = state
        self._path, self.file = path, file

    def __len__(self) -> int:
        return self.last - self._gaps

    def indices(self, first: int = 1, last: int | None = None) -> list[int]:
        return self.journal.indices(self.id, first, self.last if last is None else last)

    def read(self, index: int, parts: tuple[str, ...] = Record._fields) -> Record:
        """Return an entry with at least these parts, or raise `KeyError`."""
        packed = self.journal.packed(self.id, index)
        if packed is None:
            return groups.read_entry(self._path, self.file(), self.name, index, parts)
        return unpack_row(packed)

    def hash_of(self, inputs: Mapping[str, Value]) -> int:
        return hash_of(inputs, self.version)

    def find(
        self, inputs: Mapping[str, Value], digest: int, parts: tuple[str, ...] = Record._fields
    ) -> tuple[int, Record] | None:
        """Return the index and the record of the entry with these inputs, whose hash is given."""
        others = []
        for index in self.journal.with_hash(self.id, digest):
            record = self.read(index, parts)
            if matching.identical(record.inputs, inputs):
                return index, record
            others.append((index, record))
        for index, record in others:
            if matching.identical(self._comparable(record.inputs), self._comparable(inputs)):
                return index, record
        return None

    def nearest(self, inputs: Mapping[str, Value], tolerance: float) -> int | None:
        """Return the index of the best match within a tolerance. Call `add_points` first."""
        point = matching.point_of(self._comparable(inputs))
        batches = self.journal.around(self.id, point, matching.reach(tolerance))
        matches = (matching.nearest(point, rows, tolerance) for rows in batches)
        distance, index = min(matches, default=(math.inf, 0))
        return index if distance < math.inf else None

    def add_points(self) -> None:
        """Index the inputs of the entries that are not yet indexed for lookups by tolerance."""
        if self._last_point < self.last:
            points = (
                (index, matching.point_of(self._comparable(self.read(index, ("inputs",)).inputs)))
                for index in self.indices(self._last_point + 1)
            )
            self.journal.add_points(self.id, points, self.last)
            self._last_point = self.last

    def plan(self, record: Record, digest: int) -> tuple[int, Record | None]:
        """Return the index for a record, and the whole entry to put there if any of it is new."""
        if found := self.find(record.inputs, digest):
            return found[0], found[1].completed(record)
        if not self.last:
            for other in self.journal.occupied_nodes():
                for inner, outer in (self.name, other), (other, self.name):
                    if groups.is_inside_entry(inner, outer):
                        raise groups.clash(self._path, inner, outer)
        return self.last + 1, record

    def add_pending(self, index: int, digest: int, record: Record) -> None:
        self.journal.put(self.id, index, digest, pack(record))
        self.last = max(self.last, index)

    def _comparable(self, inputs: Mapping[str, Value]) -> Mapping[str, Value]:
        """Return inputs in the form in which they are compared.

        In version 3 the width of a text type does not count, since GEMSEO 7 does not store it.
        """
        return inputs if self.version == 2 else matching.narrowed(inputs)


def unpack_row(packed: bytes) -> Record:
    """Unpack a record from the journal, and report damage as an error of the database."""
    try:
        return unpack(packed)
    except (ValueError, TypeError, AttributeError) as error:
        raise sqlite3.DatabaseError(error) from error
