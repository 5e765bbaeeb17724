"""Putting finished files and folders in place: all of them, or none."""

from __future__ import annotations

import ctypes
import errno
import functools
import json
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from slabio.engine.undo import sync_path

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
MANIFEST = "moves.json"


class Move(NamedTuple):
    source: str | None
    """None removes the target."""
    target: str
    companion: bool = False
    """Whether the target describes another one, and must never lie beside a stranger."""


def apply(moves: Sequence[Move], work: str, *, sync: bool) -> None:
    """Make the moves in order. An error undoes them; after a kill, `resume` completes them.

    What they replace ends up in the folder `work`.
    """
    manifest = os.path.join(work, MANIFEST)
    with ExitStack() as undo:
        if len(moves) > 1 or any(os.path.isdir(move.target) for move in moves):
            _write_manifest(manifest, moves, work, sync)
            undo.callback(os.unlink, manifest)
        _make(moves, work, undo)
        if sync:
            for folder in {os.path.dirname(move.target) for move in moves}:
                sync_path(folder)
        undo.pop_all()


def resume(work: str, home: str) -> None:
    """Complete the moves of a killed writer, except onto targets that have changed since."""
    try:
        with open(os.path.join(work, MANIFEST), encoding="utf-8") as file:
            entries = json.load(file)["moves"]
    except (FileNotFoundError, NotADirectoryError):
        return
    moves = []
    for source, target, companion, identity in entries:
        move = Move(source and _inside(work, source), _inside(home, target), companion)
        if (move.source is None or os.path.lexists(move.source)) and _identity(move.target) in (
            identity,
            None,
        ):
            moves.append(move)
    with ExitStack() as undo:
        _make(moves, work, undo)
        undo.pop_all()


def _inside(folder: str, name: str) -> str:
    path = os.path.normpath(os.path.join(folder, name))
    if not path.startswith(os.path.join(folder, "")):
        raise PermissionError(f"the unfinished save in {folder} names a path outside it: {name}")
    return path


def _identity(path: str) -> list[int] | None:
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        return None
    return [status.st_ino, status.st_mtime_ns]


def _write_manifest(path: str, moves: Sequence[Move], work: str, sync: bool) -> None:
    home = os.path.dirname(os.path.dirname(work))
    entries = [
        [
            move.source and os.path.relpath(move.source, work),
            os.path.relpath(move.target, home),
            move.companion,
            _identity(move.target),
        ]
        for move in moves
    ]
    with open(path + ".part", "w", encoding="utf-8") as file:
        json.dump({"version": 1, "moves": entries}, file)
        if sync:
            file.flush()
            os.fsync(file.fileno())
    os.rename(path + ".part", path)


def _make(moves: Sequence[Move], work: str, undo: ExitStack) -> None:
    def rename(source: str, target: str) -> None:
        os.rename(source, target)
        undo.callback(os.rename, target, source)

    prefix = os.path.join(work, f"old-{os.urandom(4).hex()}-")
    for number, move in enumerate(moves):
        if move.companion and os.path.lexists(move.target):
            rename(move.target, f"{prefix}{number}")
    for number, (source, target, _) in enumerate(moves):
        old = f"{prefix}{number}"
        if os.path.lexists(target):
            if source is not None and _replace(source, target, old, undo):
                continue
            rename(target, old)
        if source is not None:
            rename(source, target)


def _replace(source: str, target: str, old: str, undo: ExitStack) -> bool:
    """Replace `target` with no moment at which it is missing, if the file system can."""
    if os.path.isdir(target):
        if not _exchange(source, target):
            return False
        undo.callback(_exchange, source, target)
        return True
    # Without hard links the old file cannot be kept for an undo, but the rename is still atomic.
    with suppress(OSError):
        os.link(target, old)
    os.rename(source, target)
    if os.path.lexists(old):
        undo.callback(os.rename, old, target)
    return True


@functools.cache
def _renameat2() -> Callable[..., Any] | None:
    return getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)


def _exchange(first: str, second: str) -> bool:
    call = _renameat2()
    if call is None:
        return False
    if call(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0:
        return True
    code = ctypes.get_errno()
    if code in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
        return False
    raise OSError(code, os.strerror(code), second)
