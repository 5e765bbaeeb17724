"""The SQLite file beside a cache: its journal of new entries, and an index of all of them.

An entry is *pending* until a flush has written it to the HDF5 file. All other rows can be rebuilt
from that file, and are rebuilt whenever its stamp (inode, size and times) is not the recorded one.

SQLite cuts a large row into pages, which costs several times a plain write. So large entries are
appended to the *overflow* file, and their rows hold the text ``OFFSET SIZE`` in place of the bytes.
The journal has version 2 for as long as it has such rows.

SQLite runs in rollback mode rather than WAL, which needs memory shared by all processes and so
fails between hosts. Also, no lock outlives a transaction, which makes a fork harmless.
"""

import errno
import os
import shutil
import sqlite3
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple
from urllib.parse import quote

from slabio.cache.files import CacheFiles
from slabio.cache.matching import Point
from slabio.cache.values import Data, Record, unpack
from slabio.errors import FormatError

_VERSION = 2
_SCHEMA = (
    "CREATE TABLE file (stamp TEXT NOT NULL)",
    "INSERT INTO file VALUES ('')",
    "CREATE TABLE nodes (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE,"
    " gaps INTEGER NOT NULL DEFAULT 0, placed INTEGER NOT NULL DEFAULT 0)",
    "CREATE TABLE entries (node INTEGER NOT NULL, idx INTEGER NOT NULL, hash INTEGER NOT NULL,"
    " pending INTEGER NOT NULL, packed BLOB)",
    "CREATE UNIQUE INDEX by_index ON entries (node, idx)",
    "CREATE INDEX by_hash ON entries (node, hash)",
    "CREATE INDEX unfolded ON entries (node, idx) WHERE pending",
    "CREATE TABLE points (node INTEGER, family BLOB, position REAL, idx INTEGER, floats BLOB,"
    " PRIMARY KEY (node, family, position, idx)) WITHOUT ROWID",
    "PRAGMA user_version = 1",
)
# A journal may lack this table, and a slabio that does not know it is not disturbed by it.
_FUNCTIONS = "CREATE TABLE functions (node TEXT PRIMARY KEY, function TEXT NOT NULL)"
# The stamp of a file of version 3 is recorded with a suffix. A slabio that knows only version 2
# then takes the journal for out of date, looks at the file, and refuses it.
_STAMP_SUFFIXES = {2: "", 3: " v3"}
# SQLite's integers are signed, so this is subtracted from each hash.
_BIAS = 1 << 63
# An entry of up to this size keeps its copy in the journal after a flush, because opening its HDF5
# datasets would cost more than all the rest of a lookup.
_KEPT_BYTES = 4000
_OVERFLOW_BYTES = 32 << 10
# Under the cache's own lock, SQLite only ever waits for another reader to finish a rollback.
_BUSY_SECONDS = 60.0
_ROWS_AT_ONCE = 1024


class NodeState(NamedTuple):
    """What the journal knows of a node."""

    id: int
    last: int
    """The highest index of an entry."""
    gaps: int
    """How many indices below `last` have no entry."""
    last_point: int
    """The highest index whose inputs are in the table of points, for lookups with a tolerance."""
    version: int
    """The version of the HDF5 file, which decides how inputs are hashed."""


class CacheJournal:
    """A connection to the journal. The caller holds the cache's lock around all use."""

    def __init__(
        self, files: CacheFiles, path: str | None, *, readonly: bool = False, durable: bool = False
    ) -> None:
        """Connect to the journal at `path`, or else to a temporary one."""
        self._files, self._durable, self._is_private = files, durable, path is None
        # With nolock=1 instead, SQLite would still ask whether another holds a lock.
        vfs = "unix" if files.locking and path == files.journal_path else "unix-none"
        mode = "ro" if readonly else "rwc"
        uri = f"file://{quote(os.fsencode(path))}?mode={mode}&vfs={vfs}" if path else ""
        self._db = sqlite3.connect(
            uri, timeout=_BUSY_SECONDS, uri=True, isolation_level=None, check_same_thread=False
        )
        self.close = weakref.finalize(self, self._db.close)
        # An exit handler of the user's may still want to flush.
        self.close.atexit = False
        self._db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'OFF'}")
        self._db.execute("PRAGMA journal_mode = PERSIST")
        self._db.execute("PRAGMA journal_size_limit = 1000000")
        self._db.execute("PRAGMA secure_delete = OFF")
        self._ready = False

    @classmethod
    def private_copy(cls, files: CacheFiles) -> "CacheJournal":
        """Return a temporary journal, filled from the cache's journal if there is one."""
        copy, path = cls(files, None), files.journal_path
        if os.path.exists(path):
            # Copied as files, because a killed transaction can only be undone by writing.
            with tempfile.TemporaryDirectory(prefix="slabio-") as folder:
                for suffix in ("", "-journal"):
                    if os.path.exists(path + suffix):
                        shutil.copyfile(path + suffix, f"{folder}/copy{suffix}")
                source = cls(files, f"{folder}/copy")
                source._db.backup(copy._db)
                source.close()
        return copy

    def is_ready(self) -> bool:
        """Tell whether the tables exist."""
        if not self._ready:
            query = "SELECT 1 FROM sqlite_master WHERE name = 'functions'"
            self._ready = self._version() > 0 and bool(self._db.execute(query).fetchall())
        return self._ready

    def prepare(self) -> None:
        """Create the tables, unless they exist."""
        if not self.is_ready():
            self._db.execute("PRAGMA auto_vacuum = INCREMENTAL")
            with self:
                for statement in (*(() if self._version() else _SCHEMA), _FUNCTIONS):
                    self._db.execute(statement)

    def _version(self) -> int:
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > _VERSION:
            raise FormatError(
                f"{self._files.path}: its journal {self._files.journal_path} has version "
                f"{version}, newer than {_VERSION}; upgrade slabio"
            )
        return int(version)

    def __enter__(self) -> "CacheJournal":
        self._db.execute("BEGIN")
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            if kind is None:
                self._db.commit()
        finally:
            self._db.rollback()

    def describes(self, stamp: str, version: int) -> bool:
        """Tell whether the rows were made for the HDF5 file with this stamp and version."""
        (recorded,) = self._db.execute("SELECT stamp FROM file").fetchone()
        return bool(recorded == stamp + _STAMP_SUFFIXES[version])

    def commit_stamp(self, stamp: str, version: int) -> None:
        """Record the HDF5 file's stamp and version, commit, and go on in a new transaction."""
        self._db.execute("UPDATE file SET stamp = ?", (stamp + _STAMP_SUFFIXES[version],))
        self._db.commit()
        self._db.execute("BEGIN")

    def state(self, name: str, stamp: str) -> NodeState | None:
        """Return the state of a node, if it is indexed for the file with this stamp."""
        row = self._db.execute(
            "SELECT id, ifnull((SELECT max(idx) FROM entries WHERE node = id), 0), gaps, placed,"
            " stamp FROM nodes, file WHERE name = ?",
            (name,),
        ).fetchone()
        for version, suffix in _STAMP_SUFFIXES.items():
            if row is not None and row[4] == stamp + suffix:
                return NodeState(row[0], row[1], row[2], row[3], version)
        return None

    def functions(self) -> dict[str, str]:
        """Return, by the name of a node, the function that was memoized on it."""
        return dict(self._db.execute("SELECT node, function FROM functions"))

    def set_function(self, node: str, function: str | None) -> None:
        if function is None:
            self._db.execute("DELETE FROM functions WHERE node = ?", (node,))
        elif self.functions().get(node) != function:
            self._db.execute("REPLACE INTO functions VALUES (?, ?)", (node, function))

    def occupied_nodes(self) -> list[str]:
        """Return the names of the nodes that have entries."""
        query = "SELECT name FROM nodes WHERE EXISTS (SELECT 1 FROM entries WHERE node = id)"
        return [name for (name,) in self._db.execute(query)]

    def pending_nodes(self) -> list[tuple[int, str]]:
        """Return the id and name of each node that has pending entries."""
        return self._db.execute(
            "SELECT id, name FROM nodes WHERE EXISTS"
            " (SELECT 1 FROM entries INDEXED BY unfolded WHERE node = id AND pending)"
        ).fetchall()

    def add_node(self, name: str, hashes: list[tuple[int, int]], version: int) -> NodeState:
        """Index a node from the sorted indices and hashes that the HDF5 file holds."""
        last = hashes[-1][0] if hashes else 0
        gaps = last - len(hashes)
        node = self._db.execute("INSERT INTO nodes (name, gaps) VALUES (?, ?)", (name, gaps))
        state = NodeState(node.lastrowid or 0, last, gaps, 0, version)
        rows = ((state.id, index, digest - _BIAS) for index, digest in hashes)
        self._db.executemany("INSERT INTO entries VALUES (?, ?, ?, 0, NULL)", rows)
        return state

    def drop_node(self, node: int) -> None:
        self._db.execute("DELETE FROM entries WHERE node = ?", (node,))
        self._db.execute("DELETE FROM points WHERE node = ?", (node,))
        self._db.execute("DELETE FROM nodes WHERE id = ?", (node,))

    def reset_to_pending(self) -> list[tuple[int, str]]:
        """Delete all rows but the pending entries; return their nodes' temporary ids and names."""
        nodes = [(-node, name) for node, name in self.pending_nodes()]
        self._db.execute("DELETE FROM entries WHERE NOT pending")
        self._db.execute("UPDATE entries SET node = -node")
        self._db.execute("DELETE FROM points")
        self._db.execute("DELETE FROM nodes")
        return nodes

    def put(self, node: int, index: int, digest: int, packed: Sequence[Data] | None) -> None:
        """Add or replace a pending entry, or, if `packed` is None, one that is in the HDF5 file."""
        held: bytes | str | None
        if (size := sum(map(len, packed or ()))) <= _OVERFLOW_BYTES or self._is_private:
            held = None if packed is None else b"".join(packed)
        else:
            held = f"{self._files.append_overflow(packed or (), sync=self._durable)} {size}"
            if self._version() < _VERSION:
                self._db.execute(f"PRAGMA user_version = {_VERSION}")
        row = (node, index, digest - _BIAS, packed is not None, held)
        self._db.execute("REPLACE INTO entries VALUES (?, ?, ?, ?, ?)", row)

    def with_hash(self, node: int, digest: int) -> list[int]:
        query = "SELECT idx FROM entries INDEXED BY by_hash WHERE node = ? AND hash = ?"
        return sorted([index for (index,) in self._db.execute(query, (node, digest - _BIAS))])

    def indices(self, node: int, first: int, last: int) -> list[int]:
        query = "SELECT idx FROM entries WHERE node = ? AND idx BETWEEN ? AND ? ORDER BY idx"
        return [index for (index,) in self._db.execute(query, (node, first, last))]

    def record(self, node: int, index: int) -> Record | None:
        """Return the copy of an entry, or None if it has none; `KeyError` if there is no entry."""
        query = "SELECT packed FROM entries WHERE node = ? AND idx = ?"
        row = self._db.execute(query, (node, index)).fetchone()
        if row is None:
            raise KeyError(index)
        return None if row[0] is None else self._unpack(row[0])

    def pending(self, node: int) -> Iterator[tuple[int, int, Record]]:
        """Yield the index, hash and copy of each entry that the HDF5 file lacks, in order."""
        for index, digest, packed in self._db.execute(
            "SELECT idx, hash, packed FROM entries INDEXED BY unfolded"
            " WHERE node = ? AND pending ORDER BY idx",
            (node,),
        ):
            yield index, digest + _BIAS, self._unpack(packed)

    def _unpack(self, held: bytes | str) -> Record:
        try:
            if isinstance(held, str):
                held = self._files.read_overflow(*map(int, held.split()))
            return unpack(held)
        except (FileNotFoundError, ValueError, TypeError, AttributeError) as error:
            raise sqlite3.DatabaseError(error) from error

    def mark_flushed(self) -> None:
        """Note that the HDF5 file now holds every entry."""
        self._db.execute(
            "UPDATE entries INDEXED BY unfolded SET pending = 0,"
            " packed = CASE WHEN typeof(packed) = 'blob' AND length(packed) <= ? THEN packed END"
            " WHERE pending",
            (_KEPT_BYTES,),
        )
        self._db.execute("PRAGMA user_version = 1")

    def shrink(self) -> None:
        """Commit, and give free pages back to the file system."""
        # With execute, this statement would stop after freeing one page.
        self._db.executescript("PRAGMA incremental_vacuum; BEGIN")

    def add_points(self, node: int, points: Iterable[tuple[int, Point]], last: int) -> None:
        rows = ((node, family, position, i, floats) for i, (family, position, floats) in points)
        self._db.executemany("INSERT INTO points VALUES (?, ?, ?, ?, ?)", rows)
        self._db.execute("UPDATE nodes SET placed = ? WHERE id = ?", (last, node))

    def around(self, node: int, point: Point, reach: float) -> Iterator[list[tuple[int, bytes]]]:
        """Yield, in batches, the entry index and the floats of each point near `point`."""
        cursor = self._db.execute(
            "SELECT idx, floats FROM points"
            " WHERE node = ? AND family = ? AND position BETWEEN ? AND ?",
            (node, point.family, point.position - reach, point.position + reach),
        )
        count = max(1, min(_ROWS_AT_ONCE, (1 << 22) // max(1, len(point.floats))))
        while rows := cursor.fetchmany(count):
            yield rows


def explain(error: sqlite3.Error, cache: str, journal: str) -> Exception:
    """Return the error that a user should see for one of SQLite's."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    number = {
        sqlite3.SQLITE_FULL: errno.ENOSPC,
        sqlite3.SQLITE_IOERR: errno.EIO,
        sqlite3.SQLITE_BUSY: errno.EAGAIN,
        sqlite3.SQLITE_READONLY: errno.EACCES,
        sqlite3.SQLITE_PERM: errno.EACCES,
        sqlite3.SQLITE_CANTOPEN: errno.EACCES,
        sqlite3.SQLITE_NOMEM: errno.ENOMEM,
    }.get(code)
    if number:
        return OSError(
            number,
            f"{cache}: cannot use its journal {journal} ({error}); check the free space, "
            "the quota and the permissions there",
        )
    return FormatError(
        f"{cache}: its journal {journal} is damaged ({error}); delete the journal to go on "
        "with all that was flushed"
    )


def generation(path: str) -> tuple[int, bytes] | None:
    """Return a value that changes with every commit to a journal."""
    try:
        with open(path, "rb", buffering=0) as file:
            # The header of a SQLite file counts its changes.
            return os.fstat(file.fileno()).st_ino, file.read(32)
    except FileNotFoundError:
        return None
