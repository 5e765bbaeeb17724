"""Putting finished files and folders in place: all of them, or none.

Several moves are first listed in a manifest. From then on each of them can be made or taken back
without losing either version, so whoever finds the manifest can complete them.
"""

from __future__ import annotations

import ctypes
import errno
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from slabio import activity
from slabio.engine.storage.files import exists, is_folder, libc, status, sync_path, sync_paths
from slabio.errors import FormatError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
MANIFEST = "moves.json"

_Undo = list[Callable[[], object]]


class Move(NamedTuple):
    """One rename of a commit."""

    source: str | None
    """The path to rename, or None to remove the target."""
    target: str
    companion: bool = False
    """True for a sidecar, such as a PFB's ``.dist``, which must match its main file."""


class HalfMadeError(OSError):
    """Moves failed and could not be undone. Their work folder must stay, for `resume`."""


def apply(moves: Sequence[Move], work: str, *, sync: bool) -> None:
    """Make the moves in order. An error undoes them; after a kill, `resume` completes them.

    What they replace ends up in the folder `work`.
    """
    manifest = os.path.join(work, MANIFEST)
    listed = len(moves) > 1 or is_folder(moves[0].target)
    undo: _Undo = []
    try:
        if listed:
            _write_manifest(manifest, moves, work, sync)
        _make(dict(enumerate(moves)), work, undo, listed=listed)
        if sync:
            _sync_folders(moves)
    except BaseException as error:
        try:
            for take_back in reversed(undo):
                take_back()
            with suppress(FileNotFoundError):
                os.unlink(manifest)
        except OSError as second:
            if not listed:
                raise
            raise HalfMadeError(
                second.errno,
                f"the save of {moves[0].target} failed ({error}) and cannot be taken back; the "
                "next load or save there completes it",
            ) from second
        raise


def resume(work: str, home: str) -> None:
    """Complete the moves of a killed writer, unless their targets have been changed since."""
    import json

    try:
        with open(os.path.join(work, MANIFEST), encoding="utf-8") as file:
            manifest = json.load(file)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return  # A torn manifest was never synced, so no move has been made.
    if manifest["version"] != 1:
        raise FormatError(f"{work} was left by a newer slabio; upgrade to complete that save")
    waiting, changed, in_place = {}, [], False
    for number, (source, target, companion, old, new) in enumerate(manifest["moves"]):
        move = Move(source and _inside(work, source), _inside(home, target), companion)
        now = _identity(move.target)
        if now == new:
            in_place |= now is not None
        elif move.source is None or _identity(move.source) == new:
            waiting[number] = move
            is_aside = now is None and exists(_aside(work, number))
            if not (now == old or is_aside) or not is_folder(os.path.dirname(move.target)):
                changed.append(move.target)
        elif not is_folder(move.target):  # A folder's time may change when it is moved.
            changed.append(move.target)
    if not changed:
        _make(waiting, work, [], listed=True)
        _sync_folders(list(waiting.values()))
    elif waiting and in_place:
        raise FormatError(
            f"a save was interrupted, and another program has changed {changed[0]} since; check "
            f"the files, then delete {work} to use them as they are"
        )


def _sync_folders(moves: Sequence[Move]) -> None:
    if folders := {os.path.dirname(move.target) for move in moves}:
        sync_paths(min(folders), folders)


def _inside(folder: str, name: str) -> str:
    path = os.path.normpath(os.path.join(folder, name))
    if not path.startswith(os.path.join(folder, "")):
        raise PermissionError(f"the unfinished save in {folder} names a path outside it: {name}")
    return path


def _aside(work: str, number: int) -> str:
    return os.path.join(work, f"old-{number}")


def _identity(path: str | None) -> list[int] | None:
    found = None if path is None else status(path)
    return None if found is None else [found.st_ino, found.st_mtime_ns]


def _relative(path: str, folder: str) -> str:
    """`os.path.relpath`, which takes longer than a rename does."""
    inner = path.removeprefix(f"{folder}/")
    return os.path.relpath(path, folder) if inner == path or inner.startswith("/") else inner


def _write_manifest(path: str, moves: Sequence[Move], work: str, sync: bool) -> None:
    import json

    home = os.path.dirname(os.path.dirname(work))
    entries = [
        [
            move.source and _relative(move.source, work),
            _relative(move.target, home),
            move.companion,
            _identity(move.target),
            _identity(move.source),
        ]
        for move in moves
    ]
    with open(path + ".part", "w", encoding="utf-8") as file:
        file.write(json.dumps({"version": 1, "moves": entries}))
        if sync:
            file.flush()
            with activity.phase("syncing"):
                os.fsync(file.fileno())
    os.rename(path + ".part", path)
    if sync:
        sync_path(work)


def _make(moves: dict[int, Move], work: str, undo: _Undo, *, listed: bool) -> None:
    def rename(source: str, target: str) -> None:
        os.rename(source, target)
        undo.append(partial(os.rename, target, source))

    for number, move in moves.items():
        if move.companion and exists(move.target):
            rename(move.target, _aside(work, number))
    for number, (source, target, _) in moves.items():
        old = _aside(work, number)
        if exists(target):
            if source is not None and _replace(source, target, old, undo, listed):
                continue
            rename(target, old)
        if source is not None:
            rename(source, target)


def _replace(source: str, target: str, old: str, undo: _Undo, listed: bool) -> bool:
    """Replace `target` with no moment at which it is missing, if the file system can."""
    if listed and _exchange(source, target):
        undo.append(partial(_exchange, source, target))
        return True
    if is_folder(target):
        return False
    try:
        with suppress(FileExistsError):  # A killed writer got this far.
            os.link(target, old, follow_symlinks=False)
    except OSError:
        if listed:
            return False
        # The old file cannot be kept for an undo, but a single rename is still atomic.
        os.rename(source, target)
        return True
    os.rename(source, target)
    undo.append(partial(os.rename, old, target))
    undo.append(partial(os.link, target, source))
    return True


def _exchange(first: str, second: str) -> bool:
    """Swap two paths atomically; return False if the system cannot."""
    if (call := libc("renameat2")) is None:
        return False
    if call(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0:
        return True
    code = ctypes.get_errno()
    if code in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
        return False
    raise OSError(code, os.strerror(code), second)
