"""Asking what lies at a path.

`os.path.exists` and its kin say no on any error. A save that took a stale handle or an I/O error
for "there is no such file" would replace what it was to extend, so here such errors are raised.
"""

from __future__ import annotations

import os
import stat


def status(path: str, *, follow: bool = False) -> os.stat_result | None:
    """Return the result of ``stat``, or None if nothing lies at the path."""
    try:
        return os.stat(path, follow_symlinks=follow)
    except (FileNotFoundError, NotADirectoryError):
        return None


def exists(path: str) -> bool:
    """Tell whether anything lies at the path. A dangling link counts."""
    return status(path) is not None


def is_folder(path: str) -> bool:
    found = status(path, follow=True)
    return found is not None and stat.S_ISDIR(found.st_mode)


def is_file(path: str) -> bool:
    found = status(path, follow=True)
    return found is not None and stat.S_ISREG(found.st_mode)


def followed(path: str) -> str:
    """Return the absolute path with a final symbolic link resolved; its target need not exist."""
    path = os.path.abspath(path)
    for _ in range(40):
        found = status(path)
        if found is None or not stat.S_ISLNK(found.st_mode):
            return path
        folder, name = os.path.split(os.path.join(os.path.dirname(path), os.readlink(path)))
        path = os.path.normpath(os.path.join(os.path.realpath(folder), name))
    raise ValueError(f"{path} is a symbolic link that leads in a circle")


def privacy(path: str) -> int:
    """Return the mode for a folder with contents of `path`, closed to those who cannot read it."""
    found = status(path, follow=True)
    mode = 0o777 if found is None else found.st_mode
    return 0o700 | (0o070 if mode & stat.S_IRGRP else 0) | (0o007 if mode & stat.S_IROTH else 0)
