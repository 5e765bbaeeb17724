"""The HDF5 file and its journal, kept in step among all who use them.

Every operation is a *session*: it takes the lock, sees that the index describes the HDF5 file
as it is now, and runs in one transaction. Nothing is remembered between sessions, so there is
nothing for another process to make stale.

A *fold* blanks the stamp, edits the HDF5 file all-or-nothing, then settles the rows and sets the
stamp in one commit. Whoever finds a wrong stamp rescans the file and replays the pending
entries over it, which is right whether the edit landed or not, and whoever made it.
"""

import errno
import os
import sqlite3
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import TypeVar

import h5py

from slabio.cache import layout
from slabio.cache.files import TURN, Files, LazyFile
from slabio.cache.index import Index, NodeState, explain, generation
from slabio.cache.node import Node, unpack_row
from slabio.cache.records import Record

# A larger entry goes straight to the HDF5 file: SQLite limits a row, and it is written once.
_JOURNAL_BYTES = 32 << 20
# Flushing now and then keeps a long run from needing twice its size on disk.
_UNFLUSHED_BYTES = 256 << 20
_BATCH_ENTRIES, _BATCH_BYTES = 64, 4 << 20
_ATTEMPTS = 10
_T = TypeVar("_T")


class Storage:
    """One process's handle on a cache file, for all its nodes."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        readonly: bool = False,
        durable: bool = False,
        locking: bool = True,
    ) -> None:
        self._files = Files(path, locking=locking)
        self.path = self._files.path
        self.readonly = readonly or not self._files.is_writable()
        self.durable, self.locking = durable, locking
        self._closed = False
        self._unflushed = 0
        self._shared: tuple[object, Index] | None = None
        self._private: tuple[object, Index] | None = None

    def attach(self, name: str) -> None:
        """Check the file, and create it if there is none."""
        if self._files.is_blank() and not self.readonly:
            with self._locked(exclusive=True):
                if self._files.is_gone():
                    self._discard_journal()
                if self._files.is_blank():
                    self._files.create()
        elif not os.path.exists(self._files.journal):
            # Before anything is put beside a file that may be no cache.
            with self._locked(exclusive=False):
                self._files.recover(writer=not self.readonly)
                with self._files.read() as file:
                    self._check(file)
        with self.reading(name):
            pass

    @contextmanager
    def reading(self, name: str, *, placed: bool = False) -> Iterator[Node]:
        """Open a session for lookups; `placed` asks for the points that `nearest` needs."""
        with self._locked(exclusive=False), ExitStack() as stack:
            index, state = self._look(name, stack)
            if index and state and (not placed or state.placed == state.last):
                with closing(LazyFile(self._files)) as file:
                    yield Node(self.path, name, index, state, file)
                return
        with self._updating(name) as node:
            if placed:
                node.place()
            yield node

    def records(
        self, name: str, indices: Sequence[int], parts: tuple[str, ...] = Record._fields
    ) -> Iterator[tuple[int, Record]]:
        """Yield entries, read in short sessions so that the caller never holds the lock."""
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
            index = self._private_index()
            index.prepare()
            names = {name for _, name in index.pending_nodes()}
            with self._files.read() as file, layout.damage_reported(self.path):
                counts = {name: len(indices) for name, indices in layout.find_nodes(file).items()}
        for name in names:
            with self.reading(name) as node:
                counts[name] = len(node)
        return dict(sorted(counts.items()))

    def store(self, name: str, record: Record) -> int:
        self._require_writable()

        def add(node: Node) -> int:
            digest = node.hash_of(record.inputs)
            index, whole = node.plan(record, digest)
            if whole is None:
                return index
            if (nbytes := whole.nbytes()) <= _JOURNAL_BYTES:
                node.journal(index, digest, whole)
                self._unflushed += nbytes
            else:
                with self._folding(node) as file:
                    layout.write_entry(layout.require_node(file, name), index, digest, whole)
                    node.index.put(node.id, index, digest, None)
            return index

        index = self._change(name, add)
        if self._unflushed > _UNFLUSHED_BYTES:
            self._unflushed = 0
            # The entry is safe, so a viewer that holds the file is no reason to fail.
            with suppress(BlockingIOError):
                self.flush(name)
        return index

    def flush(self, name: str) -> None:
        def fold(node: Node) -> None:
            if node.index.pending_nodes():
                with self._folding(node):
                    self._unflushed = 0

        self._require_open()
        if not self.readonly:
            self._change(name, fold)

    def clear(self, name: str) -> None:
        def delete(node: Node) -> None:
            if len(node):
                node.index.drop_node(node.id)
                with self._folding(node) as file:
                    layout.delete_entries(file, name)

        self._require_writable()
        self._change(name, delete)

    def close(self, name: str) -> None:
        with TURN:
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
                raise explain(error, self.path, self._files.journal) from error

    @contextmanager
    def _updating(self, name: str) -> Iterator[Node]:
        """Open a session that may write to the index."""
        with self._locked(exclusive=not self.readonly), closing(LazyFile(self._files)) as file:
            index = self._private_index() if self.readonly else self._shared_index()
            index.prepare()
            with index:
                state = index.state(name, self._files.stamp()) or self._catch_up(index, name, file)
                yield Node(self.path, name, index, state, file)

    def _change(self, name: str, action: Callable[[Node], _T]) -> _T:
        """Run an action in a session, and again if another program got to the file first."""
        for _ in range(_ATTEMPTS):
            with suppress(layout.StaleError), self._updating(name) as node:
                return action(node)
        raise BlockingIOError(
            errno.EWOULDBLOCK,
            f"cannot update {self.path}: another program keeps changing it; let that one finish",
        )

    def _catch_up(self, index: Index, name: str, file: LazyFile) -> NodeState:
        self._files.recover(writer=not self.readonly)
        if self._files.is_blank() and not self.readonly:
            self._files.create()
        stamp = self._files.stamp()
        version = self._check(file())
        if not index.describes(stamp, version):
            for aside, other in index.set_aside():
                state = self._scan(index, other, file(), version)
                node = Node(self.path, other, index, state, file)
                for _, _, packed in index.pending(aside):
                    # The recorded hash may be for a version that the file has since left behind.
                    record = unpack_row(packed)
                    digest = node.hash_of(record.inputs)
                    position, whole = node.plan(record, digest)
                    if whole is not None:
                        node.journal(position, digest, whole)
                index.drop_node(aside)
            index.commit_stamp(stamp, version)
        return index.state(name, stamp) or self._scan(index, name, file(), version)

    def _scan(self, index: Index, name: str, file: h5py.File, version: int) -> NodeState:
        return index.add_node(name, layout.read_hashes(self.path, file, name), version)

    def _check(self, file: h5py.File) -> int:
        """Return the version of the file, or refuse it."""
        with layout.damage_reported(self.path):
            return layout.checked_version(self.path, file)

    @contextmanager
    def _folding(self, node: Node) -> Iterator[h5py.File]:
        """Write the pending entries of all nodes, and whatever the block adds, in one edit."""
        index = node.index
        node.file.close()
        with self._files.edit() as file, layout.damage_reported(self.path):
            if not index.describes(self._files.stamp(), node.version):
                raise layout.StaleError
            index.commit_stamp("", node.version)
            layout.set_version(file)
            for number, name in index.pending_nodes():
                group = layout.require_node(file, name)
                for position, digest, packed in index.pending(number):
                    layout.write_entry(group, position, digest, unpack_row(packed))
            yield file
        index.settle()
        index.commit_stamp(self._files.stamp(), node.version)
        index.shrink()

    def _look(self, name: str, stack: ExitStack) -> tuple[Index | None, NodeState | None]:
        """Begin a transaction on the shared index, if it can be read as it is."""
        try:
            index = self._shared_index(create=False)
            if index.is_ready():
                return stack.enter_context(index), index.state(name, self._files.stamp())
        except FileNotFoundError:
            pass
        except sqlite3.OperationalError:
            # A killed transaction has to be undone first, which a reader does in its own copy.
            if not self.readonly:
                raise
        return None, None

    def _shared_index(self, *, create: bool = True) -> Index:
        path = self._files.journal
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
            index = Index.open(path, readonly=self.readonly, locking=locking, durable=self.durable)
            self._shared = identity, index
        return self._shared[1]

    def _private_index(self) -> Index:
        identity = os.getpid(), generation(self._files.journal)
        if not self._private or self._private[0] != identity:
            self._private = identity, Index.private_copy(self._files.journal)
        return self._private[1]

    def _discard_journal(self) -> None:
        """Forget a deleted file: deleting it is how a user starts afresh."""
        with suppress(sqlite3.Error, FileNotFoundError):
            if self._shared_index(create=False).pending_nodes():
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
