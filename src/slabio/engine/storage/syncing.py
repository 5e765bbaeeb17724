"""Syncing written files to disk, with a bounded number of system calls however many they are."""

from __future__ import annotations

import ctypes
import errno
import os
from collections.abc import Collection, Iterable
from contextlib import suppress

from slabio import activity
from slabio.engine.threads import run
from slabio.parallel.scratch import Scratch

_SYNCED_ONE_BY_ONE = 12


def sync_path(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with activity.phase("syncing"):
            os.fsync(descriptor)
    except OSError as error:
        # Some file systems cannot sync a folder, and need not.
        if not (os.path.isdir(path) and error.errno in (errno.EINVAL, errno.EOPNOTSUPP)):
            raise
    finally:
        os.close(descriptor)


def sync_paths(folder: str, paths: Collection[str]) -> None:
    """Sync those of `paths` that exist. If they are many, sync the file system of `folder`."""
    if len(paths) > _SYNCED_ONE_BY_ONE and _sync_file_system(folder):
        return

    def sync(path: str, _: Scratch) -> None:
        with suppress(FileNotFoundError):
            sync_path(path)

    # A file system commits the syncs that wait side by side as one.
    run(sync, sorted(paths), workers=8)


def sync_files(folder: str, keys: Iterable[str]) -> None:
    """Sync files below `folder`, and the folders that lead to them."""
    names = set(keys)
    for key in list(names):
        while key and (key := os.path.dirname(key)) not in names:
            names.add(key)
    sync_paths(folder, [os.path.join(folder, name) for name in names])


def _sync_file_system(folder: str) -> bool:
    """Call Linux's ``syncfs``. False where there is none."""
    syncfs = getattr(ctypes.CDLL(None, use_errno=True), "syncfs", None)
    if syncfs is None:
        return False
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with activity.phase("syncing"):
            code = ctypes.get_errno() if syncfs(descriptor) else 0
    finally:
        os.close(descriptor)
    if code not in (0, errno.ENOSYS):
        raise OSError(code, os.strerror(code), folder)
    return not code
