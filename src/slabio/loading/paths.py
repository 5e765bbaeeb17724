"""Which files a source stands for."""

from __future__ import annotations

import errno
import glob
import os
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from slabio.engine.journal import recover, recover_series
from slabio.engine.probing import exists, is_folder
from slabio.formats import registry

PathLike: TypeAlias = str | os.PathLike[str]
Sources: TypeAlias = PathLike | Iterable[PathLike]


def as_path(path: Any) -> str:
    """An absolute path, or a URL."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"a path must be a str or os.PathLike, not {type(path).__name__}")
    text = os.fsdecode(path)
    if not text:
        raise ValueError("the path is empty")
    if registry.is_url(text):
        return text
    text = os.path.expanduser(text)
    # Dropping "link/.." by the letter would lead elsewhere than the system goes.
    return os.path.realpath(text) if ".." in text.split(os.sep) else os.path.abspath(text)


def as_paths(source: Any) -> str | list[str]:
    if isinstance(source, str | os.PathLike | bytes) or not isinstance(source, Iterable):
        return as_path(source)
    return [as_path(path) for path in source]


def is_pattern(text: str) -> bool:
    return any(character in text for character in "*?[")


def natural(name: str) -> tuple[Any, ...]:
    """The sort key that puts ``f2`` before ``f10``."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if odd % 2 else part for odd, part in enumerate(parts)], name


def expand(
    source: str | list[str], format: str | None, order: Callable[[str], Any] | None
) -> str | list[str]:
    """One file or store, or a list of them. `order` is a sort key, given each file's path."""
    if isinstance(source, list):
        if not source:
            raise ValueError("the list of sources is empty")
        return sorted(source, key=order) if order else source
    if registry.is_url(source):
        return source
    if not exists(source):
        recover(source)
    if (
        is_folder(source)
        and registry.by_signature(source) is None
        and not _is_store(source, format)
    ):
        paths = _files_in(source, format)
    elif exists(source) or not is_pattern(source):
        return source
    else:
        paths = _matches(source)
    return sorted(sorted(paths, key=natural), key=order) if order else sorted(paths, key=natural)


def _is_store(folder: str, format: str | None) -> bool:
    """Whether a folder is meant as one store, although it is not a valid one."""
    named = registry.by_name(format) if format else registry.by_suffix(folder)
    return named is not None and named.remote and registry.by_suffix(folder) is named


def _matches(pattern: str) -> list[str]:
    # The folders that exist are meant by the letter, brackets and all.
    root = os.path.dirname(pattern)
    while not is_folder(root):
        root = os.path.dirname(root)
    recover_series(root)
    found = glob.glob(os.path.relpath(pattern, root), root_dir=root, recursive=True)
    present = set(found)
    names = [name for name in found if not (name.endswith(".dist") and name[:-5] in present)]
    if not names:
        raise FileNotFoundError(errno.ENOENT, f"no file is named {pattern}, or matches it")
    return [os.path.join(root, name) for name in names]


def _files_in(folder: str, format: str | None) -> list[str]:
    recover_series(folder)
    by_format: dict[str, list[str]] = {}
    for name in os.listdir(folder):
        if not name.startswith(".") and (found := registry.by_suffix(name)):
            by_format.setdefault(found.name, []).append(os.path.join(folder, name))
    if format is not None:
        wanted = registry.by_name(format).name
        by_format = {name: paths for name, paths in by_format.items() if name == wanted}
    if not by_format:
        raise FileNotFoundError(
            errno.ENOENT, f"the folder {folder} holds no {format or 'array'} files"
        )
    if len(by_format) > 1:
        raise ValueError(
            f"the folder {folder} holds files of several formats ({', '.join(sorted(by_format))}); "
            "pass format=, or use a glob"
        )
    return next(iter(by_format.values()))
