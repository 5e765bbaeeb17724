"""The HDF5 file and its journal, kept consistent for all processes that use them.

Every operation is one transaction: it takes the lock, checks that the journal describes the HDF5
file as it is now, and does its work in SQLite. Nothing is remembered between transactions, so
another process cannot make anything stale.

The journal records the *stamp* of the HDF5 file: its inode, size and times. A flush clears the
stamp, edits the HDF5 file atomically, and then marks the rows as flushed and records the new stamp
in one commit. A process that finds a wrong stamp scans the file again and adds the pending entries
that it lacks. That is right whether or not the edit was committed, and whichever program made it.
"""

import errno
import math
import os
import sqlite3
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import TypeVar

import h5py

from slabio.cache import layout, matching
from slabio.cache.files import PROCESS_LOCK, CacheFiles, LazyFile
from slabio.cache.functions import Function
from slabio.cache.journal import CacheJournal, NodeState, explain, generation
from slabio.cache.values import Record, Value, pack
from slabio.errors import FormatError

# A larger entry bypasses the journal: SQLite limits a row's size, and this saves a second write.
_JOURNAL_BYTES = 32 << 20
# Flushing now and then keeps a long run from needing twice its size on disk.
_UNFLUSHED_BYTES = 256 << 20
_BATCH_ENTRIES, _BATCH_BYTES = 64, 4 << 20
_ATTEMPTS = 10
_T = TypeVar("_T")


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

    def read(
        self, index: int, parts: tuple[str, ...] = Record._fields, only: str | None = None
    ) -> Record:
        """Return an entry with at least these parts, and of them at least the value `only`."""
        try:
            record = self.journal.record(self.id, index)
        except KeyError:
            raise RuntimeError(
                f"{self._path}: node {self.name!r} was cleared while it was being read"
            ) from None
        return record or layout.read_entry(self._path, self.file(), self.name, index, parts, only)

    def function_in_file(self) -> str | None:
        """Return the `Function.text` that the HDF5 file has for the node, if any."""
        with layout.damage_reported(self._path):
            return layout.read_function(self.file(), self.name)

    def admit(self, function: Function, stored: str | None = None) -> str:
        """Refuse a function whose results the node may not hold, or return the text to record."""
        stored = stored or self.journal.functions().get(self.name) or self.function_in_file()
        if stored is None or stored == function.text:
            return function.text
        try:
            return function.succeeding(stored, len(self) > 0)
        except ValueError as error:
            raise ValueError(f"{self._path}: node {self.name!r} {error}") from None

    def hash_of(self, inputs: Mapping[str, Value]) -> int:
        return layout.hash_of(inputs, self.version)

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
                    if layout.is_inside_entry(inner, outer):
                        raise layout.clash(self._path, inner, outer)
        return self.last + 1, record

    def add_pending(self, index: int, digest: int, record: Record) -> None:
        self.journal.put(self.id, index, digest, pack(record))
        self.last = max(self.last, index)

    def _comparable(self, inputs: Mapping[str, Value]) -> Mapping[str, Value]:
        """Return inputs in the form in which they are compared.

        In version 3 the width of a text type does not count, since GEMSEO 7 does not store it.
        """
        return inputs if self.version == 2 else {k: v.narrowed() for k, v in inputs.items()}


class CacheHandle:
    """One process's handle on a cache file, for all its nodes."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        readonly: bool = False,
        durable: bool = False,
        locking: bool = True,
    ) -> None:
        self._files = CacheFiles(path, locking=locking)
        self.path = self._files.path
        self._files.follow_permissions()
        self.readonly = readonly or not self._files.is_writable()
        if not self.readonly:
            self._files.require_privacy()
        self.durable, self.locking = durable, locking
        self._closed = False
        self._unflushed = 0
        self._shared: tuple[object, CacheJournal] | None = None
        self._private: tuple[object, CacheJournal] | None = None

    def attach(self, name: str) -> None:
        """Check the file, and create it if there is none."""
        if self._files.is_blank() and not self.readonly:
            with self._locked(exclusive=True):
                if self._files.is_gone():
                    self._discard_journal()
                if self._files.is_blank():
                    self._files.create()
        elif not os.path.exists(self._files.journal_path):
            # The file may be no cache, so check it before creating a hidden folder beside it.
            with self._locked(exclusive=False):
                self._files.recover(writer=not self.readonly)
                with self._files.read() as file:
                    layout.checked_version(self.path, file)
        with self.reading(name):
            pass

    @contextmanager
    def reading(self, name: str, *, with_points: bool = False) -> Iterator[CacheNode]:
        """Open a transaction for lookups. A lookup with a tolerance needs `with_points`."""
        with self._locked(exclusive=False):
            if journal := self._journal_to_read():
                with journal:
                    state = journal.state(name, self._files.stamp())
                    if state and (not with_points or state.last_point == state.last):
                        with closing(LazyFile(self._files)) as file:
                            yield CacheNode(self.path, name, journal, state, file)
                        return
        with self._updating(name) as node:
            if with_points:
                node.add_points()
            yield node

    def visit(
        self, name: str, indices: Sequence[int], take: Callable[[CacheNode, int], object]
    ) -> Iterator[None]:
        """Call `take` for each index, in short transactions, and yield after each of them.

        One ends early if `take` returns true. The lock is held, so `take` must not be a user's.
        """
        done = 0
        while done < len(indices):
            with self.reading(name) as node:
                for index in indices[done : done + _BATCH_ENTRIES]:
                    done += 1
                    if take(node, index):
                        break
            yield

    def records(self, name: str, indices: Sequence[int]) -> Iterator[tuple[int, Record]]:
        """Yield entries, which are read in batches so that the caller never holds the lock."""
        batch: dict[int, Record] = {}

        def take(node: CacheNode, index: int) -> bool:
            batch[index] = node.read(index)
            return batch[index].nbytes() * len(batch) > _BATCH_BYTES

        for _ in self.visit(name, indices, take):
            yield from batch.items()
            batch.clear()

    def counts(self) -> dict[str, int]:
        """Return the number of entries of every node, those in the journal included."""
        with self._locked(exclusive=False):
            journal = self._private_journal()
            journal.prepare()
            names = {name for _, name in journal.pending_nodes()}
            with self._files.read() as file, layout.damage_reported(self.path):
                counts = {name: len(indices) for name, indices in layout.find_nodes(file).items()}
        for name in names:
            with self.reading(name) as node:
                counts[name] = len(node)
        return dict(sorted(counts.items()))

    def store(self, name: str, record: Record, function: Function | None = None) -> int:
        """Add a record, and return its index. If `function` made it, the node must be its own."""
        self._require_writable()

        def add(node: CacheNode) -> int:
            if function:
                self._reserve(node, function)
            digest = node.hash_of(record.inputs)
            index, whole = node.plan(record, digest)
            if whole is None:
                return index
            if (nbytes := whole.nbytes()) <= _JOURNAL_BYTES:
                node.add_pending(index, digest, whole)
                self._unflushed += nbytes
            else:
                with self._flushing(node) as file:
                    layout.NodeWriter(file, name).write(index, digest, whole)
                    node.journal.put(node.id, index, digest, None)
            return index

        index = self._change(name, add)
        if self._unflushed > _UNFLUSHED_BYTES:
            self._unflushed = 0
            # The entry is safe, so a viewer that holds the file is no reason to fail.
            with suppress(BlockingIOError):
                self.flush(name)
        return index

    def claim(self, name: str, function: Function) -> None:
        """Reserve a node for a function, or raise `ValueError`."""
        self._change(name, lambda node: self._reserve(node, function, node.function_in_file()))

    def _reserve(self, node: CacheNode, function: Function, in_file: str | None = None) -> None:
        node.journal.set_function(node.name, owner := node.admit(function, in_file))
        if in_file not in (owner, None) and not self.readonly:
            with self._flushing(node) as file:
                layout.delete_function(file, node.name)

    def flush(self, name: str) -> None:
        def write_pending(node: CacheNode) -> None:
            if node.journal.pending_nodes():
                with self._flushing(node):
                    self._unflushed = 0
            self._files.delete_overflow()  # Also what a killed store or flush has left.

        self._require_open()
        if not self.readonly:
            self._change(name, write_pending)

    def clear(self, name: str) -> None:
        def delete(node: CacheNode) -> None:
            node.journal.set_function(name, None)
            if len(node) or node.function_in_file():
                node.journal.drop_node(node.id)
                with self._flushing(node) as file:
                    layout.delete_entries(file, name)

        self._require_writable()
        self._change(name, delete)

    def close(self, name: str) -> None:
        with PROCESS_LOCK:
            try:
                if not self._closed and not self._files.is_gone():
                    self.flush(name)
            except OSError as error:
                error.add_note("No entry is lost: open and close the cache again to flush them.")
                raise
            finally:
                self._closed = True
                self._shared = self._private = None

    @contextmanager
    def _locked(self, *, exclusive: bool) -> Iterator[None]:
        with self._files.lock(exclusive=exclusive, writer=not self.readonly):
            self._require_open()
            try:
                yield
            except sqlite3.Error as error:
                raise explain(error, self.path, self._files.journal_path) from error

    @contextmanager
    def _updating(self, name: str) -> Iterator[CacheNode]:
        """Open a transaction that may write to the journal."""
        with self._locked(exclusive=not self.readonly), closing(LazyFile(self._files)) as file:
            journal = self._private_journal() if self.readonly else self._shared_journal()
            journal.prepare()
            with journal:
                state = journal.state(name, self._files.stamp()) or self._catch_up(
                    journal, name, file
                )
                yield CacheNode(self.path, name, journal, state, file)

    def _change(self, name: str, action: Callable[[CacheNode], _T]) -> _T:
        """Run an action in a transaction, and repeat it if another program changed the file."""
        for _ in range(_ATTEMPTS):
            with suppress(layout.StaleError), self._updating(name) as node:
                return action(node)
        raise BlockingIOError(
            errno.EWOULDBLOCK,
            f"cannot update {self.path}: another program keeps changing it; let that one finish",
        )

    def _catch_up(self, journal: CacheJournal, name: str, file: LazyFile) -> NodeState:
        """Bring the journal up to date with the HDF5 file, and return the state of one node."""
        self._files.recover(writer=not self.readonly)
        if self._files.is_blank() and not self.readonly:
            self._files.create()
        stamp = self._files.stamp()
        version = layout.checked_version(self.path, file())

        def scan(node: str) -> NodeState:
            return journal.add_node(node, layout.read_hashes(self.path, file(), node), version)

        if not journal.describes(stamp, version):
            for pending_id, other in journal.reset_to_pending():
                state = scan(other)
                node = CacheNode(self.path, other, journal, state, file)
                for _, _, record in journal.pending(pending_id):
                    # The recorded hash may be for a version that the file has since left behind.
                    digest = node.hash_of(record.inputs)
                    index, whole = node.plan(record, digest)
                    if whole is not None:
                        node.add_pending(index, digest, whole)
                journal.drop_node(pending_id)
            journal.commit_stamp(stamp, version)
        return journal.state(name, stamp) or scan(name)

    @contextmanager
    def _flushing(self, node: CacheNode) -> Iterator[h5py.File]:
        """Write the pending entries of all nodes, and whatever the block adds, in one edit."""
        journal = node.journal
        node.file.close()
        with self._files.edit() as file, layout.damage_reported(self.path):
            if not journal.describes(self._files.stamp(), node.version):
                raise layout.StaleError
            journal.commit_stamp("", node.version)
            layout.set_version(file)
            for number, name in journal.pending_nodes():
                writer = layout.NodeWriter(file, name)
                for entry in journal.pending(number):
                    writer.write(*entry)
            yield file
            for name, function in journal.functions().items():
                layout.write_function(file, name, function)
        journal.mark_flushed()
        journal.commit_stamp(self._files.stamp(), node.version)
        journal.shrink()
        self._files.delete_overflow()

    def _journal_to_read(self) -> CacheJournal | None:
        """Return the shared journal, unless it would take a write to read it."""
        try:
            journal = self._shared_journal(create=False)
            if journal.is_ready():
                return journal
        except FileNotFoundError:
            pass
        except sqlite3.OperationalError:
            # A killed transaction has to be undone first, which a reader does in its own copy.
            if not self.readonly:
                raise
        return None

    def _shared_journal(self, *, create: bool = True) -> CacheJournal:
        """Return this process's connection to the journal that all processes use."""
        path = self._files.journal_path
        try:
            inode = os.stat(path).st_ino
        except FileNotFoundError:
            if not create:
                raise
            inode = self._files.create_journal()
        # A connection is not to be used across a fork, nor on a file that has been deleted.
        identity = os.getpid(), inode
        if not self._shared or self._shared[0] != identity:
            self._shared = None
            journal = CacheJournal(self._files, path, readonly=self.readonly, durable=self.durable)
            self._shared = identity, journal
        return self._shared[1]

    def _private_journal(self) -> CacheJournal:
        """Return an up-to-date private copy of the journal, which a read-only user may change."""
        identity = os.getpid(), generation(self._files.journal_path)
        if not self._private or self._private[0] != identity:
            self._private = identity, CacheJournal.private_copy(self._files)
        return self._private[1]

    def _discard_journal(self) -> None:
        """Delete the journal of a deleted HDF5 file, since the user wants to start afresh."""
        with suppress(sqlite3.Error, FileNotFoundError):
            if self._shared_journal(create=False).pending_nodes():
                warnings.warn(
                    f"{self.path} is gone, so the entries in its journal are dropped too",
                    RuntimeWarning,
                    stacklevel=4,
                )
        self._shared = None
        self._files.delete_journal()

    def _require_open(self) -> None:
        if self._closed:
            raise ValueError(f"{self.path}: the cache is closed")

    def _require_writable(self) -> None:
        if self.readonly:
            raise PermissionError(
                f"{self.path}: the cache is read-only, as was asked or because the file, its "
                "folder or its journal cannot be written; store into another and use update"
            )


def describe(path: str | os.PathLike[str]) -> dict[str, int] | None:
    """Return the number of entries by node, or None if the HDF5 file is no usable cache.

    Entries that wait in the journal are counted. Nothing on disk is changed or created.
    """
    files = CacheFiles(path)
    if not h5py.is_hdf5(files.path):
        os.stat(files.path)
        return None
    with files.lock(exclusive=False, writer=False):
        files.recover(writer=False)
        with files.read() as file, layout.damage_reported(files.path):
            if layout.version_of(file) not in layout.VERSIONS:
                return None
            empty = not len(file)
    counts = CacheHandle(path, readonly=True).counts()
    # Other programs call an attribute "version" too.
    return counts if counts or empty else None


def upgrade(path: str | os.PathLike[str]) -> None:
    """Convert a cache older than version 2 in place, by computing its hashes anew."""
    files = CacheFiles(path)
    # The edit has a lock of its own, and no cache can be open on a file of an older version.
    with files.lock(exclusive=False, writer=False):
        files.recover(writer=True)
        with files.read() as file:
            if not _nodes_to_upgrade(files.path, file):
                return
        with files.edit() as file:
            for node, indices in _nodes_to_upgrade(files.path, file).items():
                for index in indices:
                    layout.rehash(files.path, file, node, index)
            layout.set_version(file)


def _nodes_to_upgrade(path: str, file: h5py.File) -> dict[str, list[int]]:
    with layout.damage_reported(path):
        layout.refuse_newer(path, file)
        if layout.version_of(file) in layout.VERSIONS or not len(file):
            return {}
        if nodes := layout.find_nodes(file):
            return nodes
    raise FormatError(f"{path} holds no cache entries, so there is nothing to upgrade")
