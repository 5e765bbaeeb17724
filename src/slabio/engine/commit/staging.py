"""Atomic commit: whatever a save writes becomes visible at once, or not at all."""

from __future__ import annotations

import errno
import os
import stat
from contextlib import suppress
from types import TracebackType
from typing import Self

from slabio.engine.commit import renames
from slabio.engine.commit.locks import patience, retry, try_flock, unlock_and_close
from slabio.engine.commit.recovery import HiddenFolder, Work
from slabio.engine.storage import undo
from slabio.engine.storage.output import Output
from slabio.engine.storage.probing import exists, is_folder, privacy, status
from slabio.parallel import interrupts

_WAIT_FOR_READER = 3.0


class Stage:
    """One save of one path, on the rank that lays it out.

    Write through `new_file`, `new_path` and `in_place`, then `commit`. Leaving the ``with``
    block without a commit puts everything back. A symbolic link is followed, and stays.

    Parameters
    ----------
    update
        The save reads what is there, so other writers are kept out from start to end.
    exclusive
        Refuse an existing target.
    wait
        Seconds to wait for a lock.
    """

    shared_folder: str | None = None
    """What every rank must be able to see, if it writes through the file system."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        update: bool = False,
        exclusive: bool = False,
        durable: bool = False,
        mpiio: bool = False,
        wait: float | None = None,
    ) -> None:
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
        self._held: int | None = None

    @interrupts.held()
    def __enter__(self) -> Self:
        if not is_folder(self._journal.home):
            raise FileNotFoundError(
                errno.ENOENT, f"cannot write {self.path}: there is no folder {self._journal.home}"
            )
        try:
            self._journal.lock(self._wait)
            self.check_target(self.path)
            os.mkdir(self._work, privacy(self._journal.path))
            self._own.try_own()
            if not self.update:
                self._journal.unlock()
            interrupts.deliver()
        except BaseException as error:
            self.close()
            if isinstance(error, OSError) and error.filename:
                raise OSError(error.errno, self._cause(error), self.path) from error
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.close()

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
        """Old data is given up only for new data that is on disk."""
        return self.durable or exists(target or self.path)

    def check_target(self, target: str) -> None:
        if not exists(target):
            return
        if self.exclusive:
            raise FileExistsError(errno.EEXIST, f'{target} exists; mode="w" would replace it')
        found = status(target, follow=True)
        if found is None or not (stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode)):
            raise ValueError(f"{target} is not a regular file")
        if not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, f"{target} is read-only")

    def new_path(self) -> str:
        """An unused path on the target's file system, removed at the end unless it is moved."""
        self._names += 1
        return os.path.join(self._work, str(self._names))

    def move(self, source: str | None, target: str, *, companion: bool = False) -> None:
        """Have the commit rename `source` to `target`, after the moves asked for before."""
        self._moves.append(renames.Move(source, target, companion))

    def new_file(self, target: str | None = None, *, companion: bool = False) -> Output:
        """An empty file that becomes `target`, by default the stage's path."""
        target = target or self.path
        if is_folder(target):
            raise IsADirectoryError(errno.EISDIR, f"{target} is a folder; a file cannot replace it")
        if not companion:
            self.check_target(target)
        path = self.scratch_file().path
        self.move(path, target, companion=companion)
        return Output(path, target, self.needs_sync(target), self.mpiio)

    def scratch_file(self) -> Output:
        """An empty file that all ranks can use, and that is removed at the end."""
        path = self.new_path()
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
        return Output(path, self.path, mpiio=self.mpiio)

    @interrupts.held()
    def in_place(self) -> Output:
        """The existing file, under an undo journal. Needs ``update=True``."""
        if self._in_place is None:
            self._keep_libraries_out()
            size = os.path.getsize(self.path)
            self._in_place = Output(
                self.path, self.path, True, self.mpiio, size, self._journal.undo
            )
            undo.begin(self._journal.undo, self.path)
        return self._in_place

    @interrupts.held()
    def commit(self) -> None:
        """Call when every rank has closed its files."""
        self._journal.lock(self._wait)
        interrupts.deliver()
        if self._in_place is not None:
            done = self.new_path()
            os.rename(self._journal.undo, done)
            try:
                if self.durable:
                    undo.sync_path(self._journal.folder)
            except BaseException:
                os.rename(done, self._journal.undo)
                raise
            self._in_place = None
        for move in self._moves:
            if move.source is not None and exists(move.target):
                if not move.companion:
                    self.check_target(move.target)
                _copy_permissions(move.target, move.source)
        if self._moves:
            sync = self.needs_sync(self._moves[0].target)
            try:
                renames.apply(self._moves, self._work, sync=sync)
            except renames.HalfMadeError:
                self._is_half_made = True
                raise

    @interrupts.held()
    def close(self) -> None:
        try:
            if self._in_place is not None and is_folder(self._journal.undo):
                self._journal.roll_back(own=True)
                if os.path.getsize(self.path) > self._in_place.kept:
                    os.truncate(self.path, self._in_place.kept)
        finally:
            self._in_place = None
            if self._held is not None:
                unlock_and_close(self._held)
                self._held = None
            if self._is_half_made:
                self._own.release()
            else:
                self._own.remove()
            self._journal.unlock()

    def _keep_libraries_out(self) -> None:
        """HDF5 holds a ``flock`` on each file that it has open, and respects ours."""
        descriptor = self._held = os.open(self.path, os.O_RDWR)
        seconds = patience(_WAIT_FOR_READER) if self._wait is None else self._wait
        if not retry(lambda: try_flock(descriptor) is not False, seconds):
            raise BlockingIOError(
                errno.EWOULDBLOCK,
                f"cannot update {self.path}: this or another program holds it open; close it there",
            )
        if self.mpiio:
            # On NFS this lock would block the byte-range locks of MPI-IO.
            self._held = None
            unlock_and_close(descriptor)


def _copy_permissions(old: str, new: str) -> None:
    before = os.stat(old)
    for owner, group in ((-1, before.st_gid), (before.st_uid, -1)):
        with suppress(OSError):
            os.chown(new, owner, group)
    with suppress(PermissionError):
        os.chmod(new, stat.S_IMODE(before.st_mode))
