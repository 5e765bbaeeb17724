"""From a source to its files: paths, URLs and open files, and folders, globs and lists of them."""

from __future__ import annotations

import errno
import fnmatch
import glob
import itertools
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import IO, TYPE_CHECKING, Any, Literal, TypeAlias

from slabio.engine.commit.recovery import recover, recover_series
from slabio.engine.overlap import overlapped_map
from slabio.engine.storage.fileobj import OpenFileName
from slabio.engine.storage.files import exists, is_file, is_folder
from slabio.engine.storage.ranges import File
from slabio.engine.storage.urls import StoreUrl, Url, is_url
from slabio.file_formats import registry
from slabio.file_formats.base import Format
from slabio.file_formats.single import FileFormat

if TYPE_CHECKING:
    from slabio.engine.storage.remote import Remote

StorageOptions = Mapping[str, Any] | None
PathLike: TypeAlias = str | os.PathLike[str]
Sources: TypeAlias = "PathLike | IO[bytes] | Iterable[Sources | None]"
Order: TypeAlias = Callable[[str], Any] | Literal["coords"] | None
Nesting: TypeAlias = tuple[tuple[int, ...], ...]


def as_path(path: Any) -> str:
    """Validate a path and make it absolute. A URL, store or open file gives a name for it."""
    if isinstance(path, OpenFileName):
        return path
    if (store := StoreUrl.of_object(path)) is not None:
        return store
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"a path must be a str or os.PathLike, not {type(path).__name__}")
    text = os.fsdecode(path)
    if not text:
        raise ValueError("the path is empty")
    if is_url(text):
        return Url.of(text)
    text = os.path.expanduser(text)
    # `abspath` cancels "link/..", whereas the system follows the link first.
    return os.path.realpath(text) if ".." in text.split(os.sep) else os.path.abspath(text)


def as_paths(source: Any) -> str | list[str]:
    """Return the path of each source, or the name that stands for it if it is an open file."""
    return list(map(_as_source, source)) if _is_list(source) else _as_source(source)


def _is_open_file(source: Any) -> bool:
    return hasattr(source, "read") and hasattr(source, "seek")


def _as_source(source: Any) -> str:
    return OpenFileName.of(source) if _is_open_file(source) else as_path(source)


def _is_list(source: Any) -> bool:
    is_one = isinstance(source, (str, bytes, os.PathLike)) or _is_open_file(source)
    return not is_one and isinstance(source, Iterable)


def nesting_of(source: Any, depth: int) -> tuple[Any, Nesting | None]:
    """Flatten a nested list of tiles, and return it with the position of each file.

    The lists must be `depth` deep and of equal lengths; None stands for a missing tile. Any other
    source is returned as it is, with None for the positions.
    """
    if not _is_list(source):
        return source, None
    source = list(source)
    if not any(map(_is_list, source)):
        return source, None
    level: dict[tuple[int, ...], Any] = {(): source}
    for _ in range(depth):
        rows = {at: list(row) for at, row in level.items() if _is_list(row)}
        if len(rows) < len(level) or len(set(map(len, rows.values()))) > 1:
            break
        level = {(*at, n): item for at, row in rows.items() for n, item in enumerate(row)}
    else:
        if not any(map(_is_list, level.values())):
            files = {at: path for at, path in level.items() if path is not None}
            return list(files.values()), tuple(files)
    raise ValueError(
        "a nested list needs one level for each dimension in concat=, as [[a, b], [c, d]] has "
        'for concat=("y", "x"), and rows of equal length; None stands for a missing tile'
    )


def is_pattern(text: str) -> bool:
    return "*" in text or "?" in text or "[" in text


def natural(name: str) -> tuple[Any, ...]:
    """Return the sort key that puts ``f2`` before ``f10``."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if odd % 2 else part for odd, part in enumerate(parts)], name


def expand(
    source: str | list[str],
    format: str | None,
    order: Order,
    options: StorageOptions = None,
    target: str | None = None,
) -> str | list[str]:
    """Return the path of a single file or store, or the list of paths that `source` stands for.

    A list is sorted by `order` if that is a function of a path. A glob or a folder never takes in
    `target`, which the same call writes, so a second run does not read the result of the first.
    """
    order = order if callable(order) else None
    if isinstance(source, list):
        if not source:
            raise ValueError("the list of sources is empty")
        return sorted(source, key=order) if order else source
    if not is_local(source):
        found = urls_of(source, format, options) if is_url(source) else source
        if isinstance(found, str):
            return found
        paths = _without_sidecars(_apart_from(target, found))
    else:
        if is_file(source):
            return source
        if not exists(source):
            recover(source)
        is_plain_folder = is_folder(source) and registry.by_signature(source) is None
        if is_plain_folder and not _is_store(source, format):
            paths = _files_in(source, format, target)
        elif exists(source) or not is_pattern(source):
            return source
        else:
            paths = _apart_from(target, _without_sidecars(_matches(source)))
    if not paths:
        but = " but the target, which is never a source" if target else ""
        raise FileNotFoundError(errno.ENOENT, f"no file is named {source}, or matches it{but}")
    paths.sort(key=natural)
    return sorted(paths, key=order) if order else paths


def _apart_from(target: str | None, paths: list[str]) -> list[str]:
    """Remove from `paths` the target, whatever lies inside it, and the files of its series."""
    if target is None:
        return paths
    if not is_local(target):
        return [path for path in paths if not f"{path}/".startswith(f"{target.rstrip('/')}/")]
    format = registry.by_suffix(target)
    series = format.numbered_files(target) if format and is_folder(os.path.dirname(target)) else {}
    files = [target, *itertools.chain.from_iterable((series or {}).values())]
    if not (own := {os.path.realpath(file) for file in files if exists(file)}):
        return paths
    inside = os.path.realpath(target) + os.sep
    real = zip(paths, map(os.path.realpath, paths), strict=True)
    return [path for path, full in real if full not in own and not full.startswith(inside)]


def _is_store(folder: str, format: str | None) -> bool:
    """Tell whether a folder's name marks it as one store, even though it has no valid metadata."""
    named = registry.by_name(format) if format else registry.by_suffix(folder)
    return named is not None and named.remote and registry.by_suffix(folder) is named


def _matches(pattern: str) -> list[str]:
    # The folders that exist are taken literally, even if their names hold brackets.
    root = os.path.dirname(pattern)
    while not is_folder(root):
        root = os.path.dirname(root)
    recover_series(root)
    found = glob.glob(os.path.relpath(pattern, root), root_dir=root, recursive=True)
    return [os.path.join(root, name) for name in found]


def _without_sidecars(names: list[str]) -> list[str]:
    present = set(names)
    return [name for name in names if not (name.endswith(".dist") and name[:-5] in present)]


def _files_in(folder: str, format: str | None, target: str | None) -> list[str]:
    """List the array files of a folder, which must be of one format unless `format` picks one."""
    recover_series(folder)
    visible = [os.path.join(folder, n) for n in os.listdir(folder) if not n.startswith(".")]
    if paths := array_files(visible := _apart_from(target, visible), format, folder):
        return paths
    unknown = _without_sidecars([path for path in visible if not registry.by_suffix(path)])
    if format is not None and (paths := _of_format(unknown, format)):
        return paths
    hint = "; for files without a known extension, pass format=" if unknown and not format else ""
    raise FileNotFoundError(
        errno.ENOENT, f"the folder {folder} holds no {format or 'array'} files{hint}"
    )


def _of_format(paths: list[str], name: str) -> list[str]:
    """Pick the files of the format `name` among files without a known extension.

    A file counts if it has the format's signature, or if its name differs only in digits from one
    that has: a damaged file of a series must be an error, and not a gap. If no file has the
    signature, as for CSV, all count.
    """
    format = registry.by_name(name)
    series: dict[str, list[str]] = {}
    for path in paths:
        series.setdefault(re.sub(r"[0-9]+", "0", os.path.basename(path)), []).append(path)
    signed = [
        path
        for members in series.values()
        if any(format in registry.signed_as(member) for member in members)
        for path in members
    ]
    return signed or list(filter(is_file, paths))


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

    if not (url.endswith("/") or is_pattern(url.split("/", 3)[-1])):
        return url
    store = Remote.at(url, options)
    if not store.can_list:
        if "*" in url:
            raise ValueError(f"{url}: a web server cannot be listed; pass a list of URLs")
        return url
    root = Remote.at(store.origin, options)
    if not is_pattern(store.prefix):
        return _remote_files_in(root, store.prefix, format) or url
    found = _remote_matches(root, store.prefix.split("/"))
    if store.prefix in found:
        return url
    if not found:
        raise FileNotFoundError(errno.ENOENT, f"no object is named {url}, or matches it")
    return [Url.of(root.name(key)) for key in found]


def _remote_files_in(root: Remote, key: str, format: str | None) -> list[str]:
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
        rarest = min((len(by_format[found]), min(by_format[found])) for found in main)[1]
        raise ValueError(
            f"the folder {folder} holds files of several formats ({names}); name one file, such as "
            f"{posixpath.basename(rarest)}, use a glob, or pass format="
        )
    return by_format[main[0]] if main else []


def _remote_matches(root: Remote, parts: list[str]) -> list[str]:
    """Return the keys of the objects and folders that match, listing one level at a time."""
    first = next(n for n, part in enumerate(parts) if is_pattern(part))
    keys = ["/".join(parts[:first])]
    for number, part in enumerate(parts[first:], first):
        is_last = number == len(parts) - 1
        if part == "**":
            look = partial(_below, root, parts[number:])
        elif is_last or is_pattern(part):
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
