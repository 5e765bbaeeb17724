"""Sources that are not local paths: URLs, patterns of URLs, and open files."""

from __future__ import annotations

import errno
import fnmatch
import glob
import posixpath
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from slabio.engine.overlap import overlapped_map
from slabio.engine.storage.fileobj import OpenFileName
from slabio.engine.storage.ranges import File
from slabio.engine.storage.urls import Url, is_url
from slabio.file_formats import registry
from slabio.file_formats.base import Format
from slabio.file_formats.single import FileFormat

if TYPE_CHECKING:
    from slabio.engine.storage.remote import Remote

StorageOptions = Mapping[str, Any] | None


def is_local(path: str) -> bool:
    return not (isinstance(path, OpenFileName) or is_url(path))


def locate(path: str, name: str | None, options: StorageOptions) -> tuple[Format, File | None]:
    """Return the format of a URL or an open file, and the file unless the format is a store's.

    `name` is the format that the caller has named, if any.
    """
    from slabio.engine.storage.remote import file_at

    if isinstance(path, OpenFileName):
        return registry.of_file(path.file, name), path.file
    format = registry.by_name(name) if name is not None else registry.by_suffix(path)
    if isinstance(format, FileFormat) or (format and registry.archive_of(format, path)):
        file = file_at(path, options)
        return registry.of_file(file, name), file
    if format is None and not _may_be_store(path):
        # Without the right to list a bucket, a missing key is refused, and not reported missing.
        with suppress(FileNotFoundError, PermissionError):
            file = file_at(path, options)
            with suppress(registry.UnknownFormatError):
                return registry.of_file(file, None), file
    return registry.choose(path, name, existing=True), None


def _may_be_store(url: str) -> bool:
    """Tell whether a URL can only be that of a folder, or leads into a store."""
    parts = url.split("/")[2:]
    formats = map(registry.by_suffix, parts[:-1])
    return len(parts) == 1 or not parts[-1] or any(f is not None and f.remote for f in formats)


def urls_of(url: str, format: str | None, options: StorageOptions) -> str | list[str]:
    """Return the matches of a pattern, the files of a folder, or else `url` itself.

    A folder's URL ends with a slash. A web server cannot be listed.
    """
    from slabio.engine.storage.remote import Remote

    if not (url.endswith("/") or glob.has_magic(url.split("/", 3)[-1])):
        return url
    store = Remote.at(url, options)
    if not store.can_list:
        if "*" in url:
            raise ValueError(f"{url}: a web server cannot be listed; pass a list of URLs")
        return url
    root = Remote.at(store.origin, options)
    if not glob.has_magic(store.prefix):
        return _files_in(root, store.prefix, format) or url
    found = _matches(root, store.prefix.split("/"))
    if store.prefix in found:
        return url
    if not found:
        raise FileNotFoundError(errno.ENOENT, f"no object is named {url}, or matches it")
    return [Url.of(root.name(key)) for key in found]


def _files_in(root: Remote, key: str, format: str | None) -> list[str]:
    """Return the URLs of a folder's array files, or none if it may be a store."""
    wanted = registry.by_name(format) if format else registry.by_suffix(key)
    if _may_be_store(root.name(key)) and key and not format:
        return []
    if wanted is not None and not isinstance(wanted, FileFormat):
        return []
    names = root.entries(key)
    if not {"zarr.json", ".zarray", ".zgroup"}.isdisjoint(names):
        return []
    urls = [Url.of(root.within(key).name(name)) for name in names if not name.startswith(".")]
    return array_files(urls, format, root.name(key))


def array_files(paths: Sequence[str], format: str | None, folder: str) -> list[str]:
    """Pick a folder's array files by their extensions: those of `format`, or of its only format."""
    by_format: dict[Format, list[str]] = {}
    for path in paths:
        if found := registry.by_suffix(path):
            by_format.setdefault(found, []).append(path)
    if format is not None:
        return by_format.get(registry.by_name(format), [])
    main = [found for found in by_format if not found.is_incidental] or list(by_format)
    if len(main) > 1:
        names = ", ".join(sorted(found.name for found in main))
        rarest = min(min((by_format[found] for found in main), key=len))
        raise ValueError(
            f"the folder {folder} holds files of several formats ({names}); name one file, such as "
            f"{posixpath.basename(rarest)}, use a glob, or pass format="
        )
    return by_format[main[0]] if main else []


def _matches(root: Remote, parts: list[str]) -> list[str]:
    """Return the keys of the objects and folders that match, listing one level at a time."""
    first = next(n for n, part in enumerate(parts) if glob.has_magic(part))
    keys = ["/".join(parts[:first])]
    for number, part in enumerate(parts[first:], first):
        is_last = number == len(parts) - 1
        if part == "**":
            look = partial(_below, root, parts[number:])
        elif is_last or glob.has_magic(part):
            look = partial(_within, root, part, is_last)
        else:
            keys = [posixpath.join(key, part) for key in keys]
            continue
        keys = [key for found in overlapped_map(look, keys, root.requests or 1) for key in found]
        if part == "**":
            break
    return keys


def _within(root: Remote, part: str, is_last: bool, key: str) -> list[str]:
    names = root.entries(key) if is_last else root.children(key)
    return [posixpath.join(key, name) for name in names if _fits([name], [part])]


def _below(root: Remote, parts: list[str], key: str) -> list[str]:
    """Match at any depth with one listing of all the objects under `key`."""
    found = set()
    for name, _ in root.objects(key):
        levels = name.removeprefix(key).strip("/").split("/")
        starts = range(len(levels) if parts[-1] == "**" else 1, len(levels) + 1)
        found |= {posixpath.join(key, *levels[:n]) for n in starts if _fits(levels[:n], parts)}
    return sorted(found)


def _fits(levels: list[str], parts: list[str]) -> bool:
    """Match as the shell does: a wildcard leaves out names that start with a dot."""
    if not parts or not levels:
        return not levels and all(part == "**" for part in parts)
    name, part = levels[0], parts[0]
    is_visible = part.startswith(".") or not name.startswith(".")
    if part == "**":
        return _fits(levels, parts[1:]) or (is_visible and _fits(levels[1:], parts))
    is_match = name == part or (is_visible and fnmatch.fnmatchcase(name, part))
    return is_match and _fits(levels[1:], parts[1:])
