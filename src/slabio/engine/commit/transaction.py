"""Atomic commit: whatever a save writes becomes visible at once, or not at all.

New files are renamed into place, an existing file is updated under an undo log, and on an object
store the metadata is written last. A save sees all three as a `Transaction`; a `Stage` does the
first two.
"""

from __future__ import annotations

import errno
import os
import stat
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from slabio.engine.commit import lineage, renames
from slabio.engine.commit.locks import FileLock, patience
from slabio.engine.commit.recovery import WAIT_FOR_WRITER, HiddenFolder, Work
from slabio.engine.storage import undo
from slabio.engine.storage.files import FileVersion, exists, is_folder, privacy, status, sync_path
from slabio.engine.storage.output import (
    Output,
    OutputFile,
    deferred_here,
    mpiio_hints,
    stripe_of,
    take_deferred,
)
from slabio.parallel import interrupts
from slabio.structs import replace


class Transaction(ABC):
    """The changes of one save to one path, on rank 0. They become visible together, or never.

    Entering the ``with`` block keeps other writers out. Leaving it without a commit undoes all.
    """

    path: str
    shared_folder: str | None = None
    """A folder that every rank must be able to see, if the ranks write through a file system."""

    @abstractmethod
    def __enter__(self) -> Self: ...

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def exists(self) -> bool:
        """Whether something is stored at the path already."""

    @abstractmethod
    def commit(self) -> None:
        """Make the changes visible. Every rank has closed its files by now."""

    @abstractmethod
    def close(self) -> None:
        """Undo what is not committed, and let other writers in."""

    def would_wait(self) -> bool:
        """Whether a commit would have to wait for a program that is reading the path."""
        return False

    def renew(self) -> None:
        """After a commit, begin a further append to the file, without letting a writer in."""
        raise NotImplementedError

    def seal(self) -> FileVersion | None:
        """After a commit, a stamp that any later change of the file breaks. None if it has none."""
        return None

    def take_if_unchanged(self, seal: FileVersion | None) -> bool:
        """Begin an append, if the file still has its `seal`."""
        return False

    def scratch_file(self) -> Output:
        """An empty file in `shared_folder` that is removed at the end."""
        raise NotImplementedError


_LEAST_WAIT_FOR_READERS = 0.5
_COPIED_A_SECOND = 2**29
"""Bytes. A commit waits for readers about as long as a copy of the file would take."""
_SYNCED_WITHOUT_READERS = 2**23
"""So many new bytes go to disk with the commit's own sync, during which readers are kept out."""
_ACL, _DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"


class Stage(Transaction):
    """One save of one path, on the rank that lays it out.

    Write through `new_file`, `new_path` and `in_place`, then `commit`. Leaving the ``with``
    block without a commit puts everything back. A symbolic link is followed, and stays.

    Parameters
    ----------
    update
        The save reads what is there, so other writers are kept out from start to end.
    exclusive
        Refuse an existing target.
    appends
        An update in place leaves the old bytes alone until the commit, so that other programs
        can read the file meanwhile.
    brief
        The save takes a moment. If it makes a new file, it keeps the lock until its commit.
    hosts
        How many hosts write. Where it is one, rank 0's sync of an append serves all ranks.
    wait
        Seconds to wait for a lock.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        update: bool = False,
        exclusive: bool = False,
        durable: bool = False,
        mpiio: bool = False,
        appends: bool = False,
        brief: bool = False,
        hosts: int = 1,
        wait: float | None = None,
    ) -> None:
        self._appends, self._is_brief, self.hosts = appends, brief, hosts
        self._journal = HiddenFolder(os.fspath(path))
        self.path = self._journal.path
        self.update, self.exclusive, self.durable = update, exclusive, durable
        self.mpiio, self._wait = mpiio, wait
        self._work = os.path.join(self._journal.folder, f"work-{os.urandom(6).hex()}")
        self.shared_folder = self._work
        self._own = Work(self._work)
        self._is_half_made = False
        self._moves: list[renames.Move] = []
        self._names = 0
        self._in_place: Output | None = None
        self._file_lock: FileLock | None = None
        self._witness: lineage.Witness | None = None
        self._log: undo.AppendLog | None = None

    @interrupts.uninterrupted
    def __enter__(self) -> Self:
        if not is_folder(self._journal.home):
            raise FileNotFoundError(
                errno.ENOENT, f"cannot write {self.path}: there is no folder {self._journal.home}"
            )
        try:
            self._journal.lock(self._wait)
            if is_taken := exists(self._journal.path):
                self.check_target(self.path)
            os.mkdir(self._work, privacy(self._journal.path) if is_taken else 0o777)
            if is_taken and is_folder(self._journal.path):
                # Drafts inherit what the store's own files would.
                _copy_xattrs(self._journal.path, self._work, _DEFAULT_ACL.__eq__)
            if is_taken or self.update or not self._is_brief:
                self._own.try_own()  # Whoever has the lock next must not clear this work away.
                if not self.update:
                    self._journal.unlock()
            interrupts.deliver()
        except BaseException as error:
            self.close()
            if isinstance(error, OSError) and error.filename:
                raise OSError(error.errno, self._cause(error), self.path) from error
            raise
        return self

    def _cause(self, error: OSError) -> str | None:
        """The system's message, and the folder if that is what refused the hidden files."""
        if error.errno not in (errno.EACCES, errno.EROFS) or error.filename != self._journal.folder:
            return error.strerror
        return (
            f"{error.strerror}; the folder {self._journal.home} is read-only, and a save needs "
            "to create files beside its target"
        )

    def exists(self) -> bool:
        return exists(self.path)

    def needs_sync(self, target: str | None = None) -> bool:
        """Tell whether to sync: always if the save replaces data, which a power cut could lose."""
        return self.durable or exists(target or self.path)

    def check_target(self, target: str) -> None:
        """Raise unless `target` is absent, or may be replaced by this save."""
        if not exists(target):
            return
        # A new group of a store changes the metadata of the groups above it.
        is_own = self.exists() if target == self.path else self.path == self._journal.path
        if self.exclusive and is_own:
            more = ', and mode="a" continue it' if self._appends and target == self.path else ""
            raise FileExistsError(errno.EEXIST, f'{target} exists; mode="w" would replace it{more}')
        found = status(target, follow=True)
        if found is None or not (stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode)):
            raise ValueError(f"{target} is not a regular file")
        if not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, f"{target} is read-only")

    def new_path(self) -> str:
        """Return an unused path on the target's file system, removed at the end unless moved."""
        self._names += 1
        return os.path.join(self._work, str(self._names))

    def move(self, source: str | None, target: str, *, companion: bool = False) -> None:
        """Have the commit rename `source` to `target`, after the moves asked for before."""
        self._moves.append(renames.Move(source, target, companion))

    def new_file(self, target: str | None = None, *, companion: bool = False) -> Output:
        """Create an empty file that the commit renames to `target`, by default the stage's path."""
        target = target or self.path
        if (is_taken := exists(target)) and is_folder(target):
            raise IsADirectoryError(errno.EISDIR, f"{target} is a folder; a file cannot replace it")
        if is_taken and not companion:
            self.check_target(target)
        output = self.scratch_file()
        self.move(output.path, target, companion=companion)
        return replace(output, target=target, sync=self.needs_sync(target))

    def scratch_file(self) -> Output:
        """Create an empty file that all ranks can use, and that is removed at the end."""
        path = self.new_path()
        if self.hosts > 1 and (hints := mpiio_hints()):
            from slabio.parallel.mpi import create_file

            create_file(path, hints)
        else:
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
        return self._striped(Output(path, self.path, mpiio=self.mpiio))

    def _striped(self, output: Output) -> Output:
        return replace(output, stripe=stripe_of(output.path)) if self.hosts > 1 else output

    @interrupts.uninterrupted
    def in_place(self) -> Output:
        """Return the existing file, to be changed under an undo log. Needs ``update=True``."""
        if self._in_place is None:
            lock = self._file_lock = self._file_lock or FileLock(self.path, self._wait)
            lock.acquire(shared=self._appends)
            if self.mpiio:
                lock.release()  # On NFS this lock would block the byte-range locks of MPI-IO.
            output = Output(self.path, self.path, True, self.mpiio, os.path.getsize(self.path))
            output = self._striped(output)
            self._release_witness()
            self._witness = lineage.Witness(self.path, output.kept)
            if self._appends:
                lineage.begin(self.path)
                deferred_here[self._work] = []
                self._in_place = replace(output, sync=self.hosts > 1, deferred=self._work)
            else:
                lineage.cut(self.path)
                self._in_place = replace(output, journal=self._journal.undo)
                undo.begin(self._journal.undo, self.path)
        return self._in_place

    def would_wait(self) -> bool:
        return self._file_lock is not None and self._appends and self._file_lock.has_readers()

    @interrupts.uninterrupted
    def commit(self) -> None:
        self._journal.lock(self._wait)
        interrupts.deliver()
        if self._in_place is not None and self._appends:
            self._make_deferred_writes(self._in_place)
        elif self._in_place is not None:
            done = self.new_path()
            os.rename(self._journal.undo, done)
            try:
                if self.durable:
                    sync_path(self._journal.folder)
            except BaseException:
                os.rename(done, self._journal.undo)
                raise
        self._in_place = None
        for move in self._moves:
            if move.source is not None and exists(move.target):
                if not move.companion:
                    self.check_target(move.target)
                copy_permissions(move.target, move.source)
        if self._moves:
            sync = self.needs_sync(self._moves[0].target)
            try:
                renames.apply(self._moves, self._work, sync=sync)
            except renames.HalfMadeError:
                self._is_half_made = True
                raise

    @interrupts.uninterrupted
    def renew(self) -> None:
        if self._moves:
            self._release_file()  # The path leads to another file now.
        lineage.end(self.path)
        self.update, self.exclusive, self._moves = True, False, []
        self.in_place()
        self._own.clear()

    def seal(self) -> FileVersion | None:
        return lineage.seal(self.path)

    def take_if_unchanged(self, seal: FileVersion | None) -> bool:
        def is_unchanged() -> bool:
            return self.exists() and FileVersion.of(self.path) == seal

        # Another program may have had the file until the lock was taken.
        return is_unchanged() and bool(self.in_place()) and is_unchanged()

    @interrupts.uninterrupted
    def close(self) -> None:
        try:
            if self._log is not None and self._log.is_retired:
                self._journal.remove_log()
            if self._in_place is not None and self._witness is not None:
                if is_folder(self._journal.undo):
                    self._journal.roll_back(own=True)
                kept = self._in_place.kept
                if not self._witness.holds():
                    lineage.cut(self.path)
                elif os.path.getsize(self.path) > kept:
                    os.truncate(self.path, kept)
        finally:
            self._in_place = self._log = None
            deferred_here.pop(self._work, None)
            self._release_witness()
            if self._appends and self._file_lock is not None:
                lineage.end(self.path)
            self._release_file()
            if self._is_half_made:
                self._own.release()
            else:
                self._own.remove()
            self._journal.unlock()

    def _release_witness(self) -> None:
        witness, self._witness = self._witness, None
        if witness is not None:
            witness.close()

    def _release_file(self) -> None:
        if self._file_lock is not None:
            self._file_lock.close()
            self._file_lock = None

    def _make_deferred_writes(self, appended: Output) -> None:
        """Make an append's writes over old bytes: in the file, or in a copy if a reader stays."""
        lock, hidden = self._file_lock, self._journal.folder
        assert lock is not None and self._witness is not None
        self._witness.check()
        if (size := os.path.getsize(self.path)) - appended.kept > _SYNCED_WITHOUT_READERS:
            sync_path(self.path)  # The bulk goes to disk while readers are still welcome.
        seconds = max(size / _COPIED_A_SECOND, _LEAST_WAIT_FOR_READERS)
        if not lock.exclude_readers(hidden, seconds) and (copy := self._copy()):
            with OutputFile(copy) as file:
                for offset, data in take_deferred(self._work):
                    file.write(data, offset)
            return
        if not lock.exclude_readers(hidden, patience(WAIT_FOR_WRITER)):
            raise OSError(
                errno.ENOSPC,
                f"another program keeps {self.path} open, and there is no space to go on in a "
                "copy; close it there",
            )
        self._log = self._log or undo.AppendLog(self._journal.undo, self.path)
        self._log.overwrite(take_deferred(self._work))
        self._log.retire(sync=self.durable)

    def _copy(self) -> Output | None:
        """Copy the file, for the commit to rename over it. Return None if the disk is too full."""
        import shutil

        copy = replace(self.new_file(), mpiio=False)
        try:
            shutil.copyfile(self.path, copy.path)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            os.unlink(copy.path)
            self._moves.pop()
            return None
        lineage.hand_on(self.path, copy.path)
        return copy


def copy_permissions(old: str, new: str) -> None:
    """Give `new` the owner, group, mode, ACL and extended attributes of `old`, as far as allowed.

    The same goes for the folders that both contain, and for the files of a folder with an ACL.
    """
    before = os.stat(old)
    mode, names = stat.S_IMODE(before.st_mode), _xattrs_of(old)
    if stat.S_ISDIR(before.st_mode) and is_folder(new):
        with os.scandir(new) as entries:
            inner = [e.name for e in entries if e.is_dir() or _ACL in names]
        for name in (name for name in inner if status(f"{old}/{name}", follow=True)):
            copy_permissions(f"{old}/{name}", f"{new}/{name}")
    _copy_xattrs(old, new, lineage.MARK.__ne__)
    try:
        os.chown(new, -1, before.st_gid)
    except OSError:
        if os.stat(new).st_gid != before.st_gid:  # Another group gets no more than all users.
            mode &= ~0o070 | (mode & 0o007) << 3
    with suppress(OSError):
        os.chown(new, before.st_uid, -1)
    with suppress(PermissionError):
        os.chmod(new, mode)


def _xattrs_of(path: str) -> list[str]:
    try:
        return os.listxattr(path) if sys.platform == "linux" else []
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.EOPNOTSUPP):
            return []
        raise


def _copy_xattrs(old: str, new: str, is_wanted: Callable[[str], bool]) -> None:
    names = list(filter(is_wanted, _xattrs_of(old)))
    for name in {_ACL, _DEFAULT_ACL}.intersection(_xattrs_of(new)).difference(names):
        if is_wanted(name):  # It comes from the folder's default.
            os.removexattr(new, name)
    for name in names:
        # Some, such as security labels, take privileges. Without its ACL, a file would leak.
        with suppress(*() if name in (_ACL, _DEFAULT_ACL) else (OSError,)):
            os.setxattr(new, name, os.getxattr(old, name))
