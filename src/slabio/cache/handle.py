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
import os
import sqlite3
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import TypeVar

import h5py

from slabio.cache import groups
from slabio.cache.files import PROCESS_LOCK, CacheFiles, LazyFile
from slabio.cache.journal import CacheJournal, NodeState, explain, generation
from slabio.cache.node import CacheNode, unpack_row
from slabio.cache.records import Record

# A larger entry bypasses the journal: SQLite limits a row's size, and this saves a second write.
_JOURNAL_BYTES = 32 << 20
# Flushing now and then keeps a long run from needing twice its size on disk.
_UNFLUSHED_BYTES = 256 << 20
_BATCH_ENTRIES, _BATCH_BYTES = 64, 4 << 20
_ATTEMPTS = 10
_T = TypeVar("_T")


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
        self.readonly = readonly or not self._files.is_writable()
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
                    self._check(file)
        with self.reading(name):
            pass

    @contextmanager
    def reading(self, name: str, *, with_points: bool = False) -> Iterator[CacheNode]:
        """Open a transaction for lookups. A lookup with a tolerance needs `with_points`."""
        with self._locked(exclusive=False), ExitStack() as stack:
            journal, state = self._begin_reading(name, stack)
            if journal and state and (not with_points or state.last_point == state.last):
                with closing(LazyFile(self._files)) as file:
                    yield CacheNode(self.path, name, journal, state, file)
                return
        with self._updating(name) as node:
            if with_points:
                node.add_points()
            yield node

    def records(
        self, name: str, indices: Sequence[int], parts: tuple[str, ...] = Record._fields
    ) -> Iterator[tuple[int, Record]]:
        """Yield entries, read in short transactions so that the caller never holds the lock."""
        done = 0
        while done < len(indices):
            batch, nbytes = [], 0
            with self.reading(name) as node:
                for index in indices[done : done + _BATCH_ENTRIES]:
                    try:
                        batch.append((index, record := node.read(index, parts)))
                    except KeyError:
                        raise RuntimeError(
                            f"{self.path}: node {name!r} was cleared while it was being read"
                        ) from None
                    if (nbytes := nbytes + record.nbytes()) > _BATCH_BYTES:
                        break
            done += len(batch)
            yield from batch

    def counts(self) -> dict[str, int]:
        """Return the number of entries of every node, those in the journal included."""
        with self._locked(exclusive=False):
            journal = self._private_journal()
            journal.prepare()
            names = {name for _, name in journal.pending_nodes()}
            with self._files.read() as file, groups.damage_reported(self.path):
                counts = {name: len(indices) for name, indices in groups.find_nodes(file).items()}
        for name in names:
            with self.reading(name) as node:
                counts[name] = len(node)
        return dict(sorted(counts.items()))

    def store(self, name: str, record: Record) -> int:
        self._require_writable()

        def add(node: CacheNode) -> int:
            digest = node.hash_of(record.inputs)
            index, whole = node.plan(record, digest)
            if whole is None:
                return index
            if (nbytes := whole.nbytes()) <= _JOURNAL_BYTES:
                node.add_pending(index, digest, whole)
                self._unflushed += nbytes
            else:
                with self._flushing(node) as file:
                    groups.write_entry(groups.require_node(file, name), index, digest, whole)
                    node.journal.put(node.id, index, digest, None)
            return index

        index = self._change(name, add)
        if self._unflushed > _UNFLUSHED_BYTES:
            self._unflushed = 0
            # The entry is safe, so a viewer that holds the file is no reason to fail.
            with suppress(BlockingIOError):
                self.flush(name)
        return index

    def flush(self, name: str) -> None:
        def write_pending(node: CacheNode) -> None:
            if node.journal.pending_nodes():
                with self._flushing(node):
                    self._unflushed = 0

        self._require_open()
        if not self.readonly:
            self._change(name, write_pending)

    def clear(self, name: str) -> None:
        def delete(node: CacheNode) -> None:
            if len(node):
                node.journal.drop_node(node.id)
                with self._flushing(node) as file:
                    groups.delete_entries(file, name)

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
            with suppress(groups.StaleError), self._updating(name) as node:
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
        version = self._check(file())
        if not journal.describes(stamp, version):
            for pending_id, other in journal.reset_to_pending():
                state = self._scan(journal, other, file(), version)
                node = CacheNode(self.path, other, journal, state, file)
                for _, _, packed in journal.pending(pending_id):
                    # The recorded hash may be for a version that the file has since left behind.
                    record = unpack_row(packed)
                    digest = node.hash_of(record.inputs)
                    index, whole = node.plan(record, digest)
                    if whole is not None:
                        node.add_pending(index, digest, whole)
                journal.drop_node(pending_id)
            journal.commit_stamp(stamp, version)
        return journal.state(name, stamp) or self._scan(journal, name, file(), version)

    def _scan(self, journal: CacheJournal, name: str, file: h5py.File, version: int) -> NodeState:
        return journal.add_node(name, groups.read_hashes(self.path, file, name), version)

    def _check(self, file: h5py.File) -> int:
        """Return the version of the file, or refuse it."""
        with groups.damage_reported(self.path):
            return groups.checked_version(self.path, file)

    @contextmanager
    def _flushing(self, node: CacheNode) -> Iterator[h5py.File]:
        """Write the pending entries of all nodes, and whatever the block adds, in one edit."""
        journal = node.journal
        node.file.close()
        with self._files.edit() as file, groups.damage_reported(self.path):
            if not journal.describes(self._files.stamp(), node.version):
                raise groups.StaleError
            journal.commit_stamp("", node.version)
            groups.set_version(file)
            for number, name in journal.pending_nodes():
                group = groups.require_node(file, name)
                for index, digest, packed in journal.pending(number):
                    groups.write_entry(group, index, digest, unpack_row(packed))
            yield file
        journal.mark_flushed()
        journal.commit_stamp(self._files.stamp(), node.version)
        journal.shrink()

    def _begin_reading(
        self, name: str, stack: ExitStack
    ) -> tuple[CacheJournal | None, NodeState | None]:
        """Begin a transaction on the shared journal, unless that would need a write."""
        try:
            journal = self._shared_journal(create=False)
            if journal.is_ready():
                return stack.enter_context(journal), journal.state(name, self._files.stamp())
        except FileNotFoundError:
            pass
        except sqlite3.OperationalError:
            # A killed transaction has to be undone first, which a reader does in its own copy.
            if not self.readonly:
                raise
        return None, None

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
            locking = self._files.locking
            journal = CacheJournal.open(
                path, readonly=self.readonly, locking=locking, durable=self.durable
            )
            self._shared = identity, journal
        return self._shared[1]

    def _private_journal(self) -> CacheJournal:
        """Return an up-to-date private copy of the journal, which a read-only user may change."""
        identity = os.getpid(), generation(self._files.journal_path)
        if not self._private or self._private[0] != identity:
            self._private = identity, CacheJournal.private_copy(self._files.journal_path)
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
