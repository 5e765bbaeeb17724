"""The registered formats, and the choice of one for a path."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import os
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from slabio.engine.storage.files import FileRef
from slabio.engine.storage.ranges import File
from slabio.engine.storage.urls import is_url as is_url
from slabio.errors import FormatError
from slabio.file_formats.base import Format
from slabio.file_formats.single import FileFormat

_HEAD_BYTES = 4096
_ALIASES = {"h5": "hdf5", "nc": "netcdf", "netcdf4": "netcdf"}


@functools.cache
def _registered() -> dict[str, Format | Exception]:
    """Load the entry points. A format that fails to import is kept as its exception."""
    found: dict[str, Format | Exception] = {}
    for entry in sorted(
        importlib.metadata.entry_points(group="slabio.formats"), key=lambda e: e.name
    ):
        try:
            found[entry.name] = entry.load()
        except Exception as error:  # One broken plug-in must not disable the other formats.
            found[entry.name] = error
    return found


@functools.cache
def _loaded() -> list[Format]:
    return [format for format in _registered().values() if isinstance(format, Format)]


def formats() -> dict[str, bool]:
    """Tell for each format whether it is usable here. Not collective.

    Examples
    --------
    >>> slabio.formats()["hdf5"]
    True
    """
    return {
        name: isinstance(format, Format) and all(map(importlib.util.find_spec, format.libraries))
        for name, format in _registered().items()
    }


def by_name(name: str) -> Format:
    """Return the format with this name or alias, in any case."""
    key = str(name).lower()
    format = _registered().get(_ALIASES.get(key, key))
    if format is None:
        raise ValueError(f"unknown format {name!r}; the formats are {', '.join(_registered())}")
    if isinstance(format, Exception):
        raise ImportError(f"the format {name!r} cannot be loaded: {format}") from format
    return format


def by_suffix(path: str, among: Iterable[Format] | None = None) -> Format | None:
    """Return the format that the path's extension stands for, if any."""
    name = path.rstrip("/").lower()
    for format in among or _loaded():
        if name.endswith(format.suffixes):
            return format
    return None


def signed_as(path: str) -> list[Format]:
    """The formats whose signature a local file or folder has."""
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        return [format for format in _loaded() if format.recognises(path, b"")]
    if not stat.S_ISREG(status.st_mode):
        raise FormatError(f"{path} is not a regular file")
    descriptor = os.open(path, os.O_RDONLY)
    try:
        head = os.read(descriptor, _HEAD_BYTES)
    finally:
        os.close(descriptor)
    return _signed_as(FileRef.of(path, status), head)


def _signed_as(file: File, head: bytes) -> list[Format]:
    return [format for format in _loaded() if format.recognises(file.path, head)] or [
        format
        for format in _loaded()
        if isinstance(format, FileFormat) and format.finds_signature(file)
    ]


def by_signature(path: str) -> Format | None:
    """Return the format whose signature a file has, if any.

    Where two formats share a signature, as HDF5 and netCDF-4 do, the suffix decides.
    """
    matches = signed_as(path)
    return (by_suffix(path, matches) or matches[0]) if matches else None


def archive_of(format: Format, path: str) -> Format | None:
    """Return the kind of archive that the path's extension stands for, if it can hold `format`."""
    outer = by_suffix(path)
    return outer if outer is not None and format.name in outer.wraps else None


def of_file(file: File, name: str | None) -> FileFormat:
    """The format of a file in any storage: the one named, or else by its signature or suffix."""
    format = None if name is None else by_name(name)
    if format is None or archive_of(format, file.path):
        with file.open() as reader:
            head = reader.read(0, min(_HEAD_BYTES, file.size))
        matches = _signed_as(file, head) if head else []
        format = by_suffix(file.path, matches) or next(iter(matches), format)
    if format is None:
        raise _unknown(file.path)
    if not isinstance(format, FileFormat):
        raise ValueError(f"{file.path} cannot be read as {format.name}, which is not a single file")
    return format


class UnknownFormatError(ValueError):
    """Neither a file's signature nor its name shows its format."""


def _unknown(path: str) -> ValueError:
    known = ", ".join(suffix for format in _loaded() for suffix in format.suffixes)
    return UnknownFormatError(
        f"cannot tell the format of {path}; pass format= ({', '.join(_registered())}) "
        f"or use one of the extensions {known}"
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
    above = next((folder for folder in Path(path).absolute().parents if folder.is_dir()), "/")
    return by_name("zarr").recognises(str(above), b"")


def check_options(
    path: str, format: Format, options: Mapping[str, Any], known: frozenset[str], *common: str
) -> None:
    """Raise `TypeError` if `options` has a key that is not `known` to the format, or `common`."""
    if unknown := sorted(set(options) - known - set(common)):
        offer = f"its options are {', '.join(sorted(known))}" if known else "it has no options"
        raise TypeError(f"{path}: {format.name} has no option {unknown[0]!r}; {offer}")
