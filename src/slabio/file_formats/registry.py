"""The built-in formats and the plug-ins, and the choice of one for a path.

Built-in formats are imported one by one until one fits. Installed packages are searched for
plug-ins only when none does, so a plug-in can neither slow down nor break the other formats.
"""

from __future__ import annotations

import functools
import importlib
import itertools
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from slabio.engine.storage.files import FileRef
from slabio.engine.storage.ranges import File
from slabio.engine.storage.urls import is_url as is_url
from slabio.errors import FormatError
from slabio.file_formats.base import Format
from slabio.file_formats.single import FileFormat

HEAD_BYTES = 4096
_ALIASES = {"h5": "hdf5", "nc": "netcdf", "netcdf4": "netcdf"}
_BUILT_IN = {
    "hdf5": "hdf5:FORMAT",
    "netcdf": "netcdf:FORMAT",
    "npy": "npy:FORMAT",
    "zarr": "zarr:FORMAT",
    "csv": "csv:FORMAT",
    "pfb": "pfb:FORMAT",
    "parflow": "parflow:FORMAT",
    "kerchunk": "kerchunk:FORMAT",
    "gzip": "archives:GZIP",
    "npz": "archives:NPZ",
    "zip": "archives:ZIP",
}
"""Each format's module and object. Of two with one signature, the earlier is the default."""

_registered: dict[str, Format] = {}
"""The plug-ins that this process has passed to `slabio.plugins.register`."""


@functools.cache
def _import(name: str) -> Format:
    module, _, attribute = _BUILT_IN[name].partition(":")
    format: Format = getattr(importlib.import_module(f"slabio.file_formats.{module}"), attribute)
    return format


def built_in() -> Iterator[Format]:
    """Iterate over slabio's own formats, importing each when it is reached."""
    return map(_import, _BUILT_IN)


@functools.cache
def _installed() -> dict[str, Format | str]:
    """Load the plug-ins of the installed packages. A broken one is kept as a message."""
    from importlib.metadata import entry_points

    found: dict[str, Format | str] = {}
    for entry in sorted(entry_points(group="slabio.formats"), key=lambda entry: entry.name):
        if entry.name not in _BUILT_IN:
            try:
                found[entry.name] = _adapted(entry.load(), entry.name)
            except (Exception, SystemExit) as error:
                package = f" of the package {entry.dist.name}" if entry.dist else ""
                found[entry.name] = (
                    f"the plug-in {entry.name!r}{package} cannot be loaded "
                    f"({type(error).__name__}: {error})"
                )
    return found


def _adapted(plugin: Any, entry_name: str | None = None) -> Format:
    from slabio.file_formats.external import PluginFormat

    format = PluginFormat(plugin)
    if format.name in _BUILT_IN or format.name in _ALIASES:
        raise ValueError(f"{format.name!r} is the name of a built-in format")
    if entry_name not in (None, format.name):
        raise ValueError(f"its entry point must have the format's name, {format.name!r}")
    return format


def register(plugin: Any) -> None:
    """Add a plug-in to this process, in place of any other of its name."""
    format = _adapted(plugin)
    _registered[format.name] = format


def _plugins() -> dict[str, Format | str]:
    return {**_installed(), **_registered}


def _all() -> Iterator[Format]:
    yield from built_in()
    yield from (format for format in _plugins().values() if isinstance(format, Format))


def _names() -> list[str]:
    return sorted([*_BUILT_IN, *_plugins()])


def formats() -> dict[str, bool]:
    """Tell for each format, plug-ins included, whether it is usable here. Not collective.

    Returns
    -------
    dict
        The names that ``format=`` takes. A format is unusable if its library is not installed, or
        if it is a plug-in that fails to load; ``slabio doctor`` says why.

    Examples
    --------
    >>> slabio.formats()["hdf5"]
    True
    """
    from importlib.util import find_spec

    usable = {format.name for format in _all() if all(map(find_spec, format.libraries))}
    return {name: name in usable for name in _names()}


def by_name(name: str) -> Format:
    """Return the format with this name or alias, in any case."""
    key = _ALIASES.get(str(name).lower(), str(name).lower())
    format = _import(key) if key in _BUILT_IN else _plugins().get(key)
    if format is None:
        raise ValueError(f"unknown format {name!r}; the formats are {', '.join(_names())}")
    if isinstance(format, str):
        raise ImportError(format)
    return format


def by_suffix(path: str, among: Iterable[Format] | None = None) -> Format | None:
    """Return the format that the path's extension stands for, if any."""
    name = path.rstrip("/").rpartition("/")[2].lower()
    if "." not in name:
        return None
    if not among and (format := _with_extension(name[name.rindex(".") :])):
        return format
    return next((format for format in among or _all() if name.endswith(format.suffixes)), None)


@functools.lru_cache(maxsize=32)
def _with_extension(extension: str) -> Format | None:
    return next((format for format in built_in() if extension in format.suffixes), None)


def signed_as(path: str) -> list[Format]:
    """Return the formats whose signature a local file or folder has; see `_signed_as`."""
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        return [*itertools.islice((f for f in built_in() if f.recognises(path, b"")), 1)]
    if not stat.S_ISREG(status.st_mode):
        raise FormatError(f"{path} is not a regular file")
    descriptor = os.open(path, os.O_RDONLY)
    try:
        head = os.read(descriptor, HEAD_BYTES)
    finally:
        os.close(descriptor)
    return _signed_as(FileRef.of(path, status), head)


def _signed_as(file: File, head: bytes) -> list[Format]:
    """Return the formats whose signature a file has: only that of its extension, if that is one.

    No plug-in is asked about a file with the extension of a built-in format.
    """
    suggested = by_suffix(file.path)
    if suggested is not None and suggested.recognises(file.path, head):
        return [suggested]
    formats = list(built_in() if suggested and suggested.name in _BUILT_IN else _all())
    found = [format for format in formats if format.recognises(file.path, head)]
    found = found or [format for format in formats if format.finds_signature(file)]
    return sorted(found, key=lambda format: not file.path.lower().endswith(format.suffixes))


def by_signature(path: str) -> Format | None:
    """Return the format whose signature a file has. Between HDF5 and netCDF, its suffix decides."""
    return next(iter(signed_as(path)), None)


def archive_of(format: Format, path: str) -> Format | None:
    """Return the kind of archive that the path's extension stands for, if it can hold `format`."""
    outer = by_suffix(path)
    return outer if outer is not None and format.name in outer.wraps else None


def of_file(file: File, name: str | None) -> FileFormat:
    """The format of a file in any storage: the one named, or else by its signature or suffix."""
    format = None if name is None else by_name(name)
    if format is None or archive_of(format, file.path):
        with file.open() as reader:
            head = reader.read(0, min(HEAD_BYTES, file.size))
        matches = _signed_as(file, head) if head else []
        format = matches[0] if matches else by_suffix(file.path) or format
    if format is None:
        raise _unknown(file.path)
    if not isinstance(format, FileFormat):
        raise ValueError(f"{file.path} cannot be read as {format.name}, which is not a single file")
    return format


class UnknownFormatError(ValueError):
    """Neither a file's signature nor its name shows its format."""


def _unknown(path: str) -> ValueError:
    known = ", ".join(suffix for format in _all() for suffix in format.suffixes)
    broken = "".join(f"; {why}" for why in _plugins().values() if isinstance(why, str))
    return UnknownFormatError(
        f"cannot tell the format of {path}; pass format= ({', '.join(_names())}) "
        f"or use one of the extensions {known}{broken}"
    )


def choose(path: str, name: str | None, *, existing: bool) -> Format:
    """Return the format `name`, or else the one shown by an existing file's signature or suffix."""
    if name is not None:
        format: Format | None = (named := by_name(name))
        if existing and not is_url(path) and (outer := archive_of(named, path)):
            format = outer if outer in signed_as(path) else named
    elif is_url(path):
        format = by_suffix(path) or by_name("zarr")
    else:
        format = (by_signature(path) if existing else None) or by_suffix(path)
        if format is None and _lies_in_store(path):
            format = by_name("zarr")
    if format is None:
        raise _unknown(path)
    if is_url(path) and not format.remote:
        if not isinstance(format, FileFormat):
            raise ValueError(f"{path} is a URL, but {format.name} works on local files only")
        raise ValueError(
            f"{path} is a URL, and {format.name} can be saved only to a local file; save it there "
            "and upload it, or save to the URL as Zarr, whose chunks the ranks upload side by side"
        )
    return format


def _lies_in_store(path: str) -> bool:
    """Tell whether the nearest existing folder above a path is a Zarr group."""
    while not os.path.isdir(path := os.path.dirname(os.path.abspath(path))):
        pass
    return by_name("zarr").recognises(path, b"")


def check_options(
    path: str, format: Format, options: Mapping[str, Any], known: frozenset[str], *common: str
) -> None:
    """Raise `TypeError` if `options` has a key that is not `known` to the format, or `common`."""
    if options and (unknown := sorted(set(options) - known - set(common))):
        offer = f"its options are {', '.join(sorted(known))}" if known else "it has no options"
        raise TypeError(f"{path}: {format.name} has no option {unknown[0]!r}; {offer}")
