"""References as a store of the Zarr reader, and the credentials that the files they name may get.

An index can name anything, and whoever reads it has seldom written it. So one that came from a URL
may name only URLs, and options go to one store alone: a bucket, or a web server.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import field
from functools import cached_property
from typing import Any
from urllib.parse import quote

import numpy as np

from slabio.engine.source import check_fits
from slabio.engine.storage.files import FileRef, file_changed, is_file, is_folder
from slabio.engine.storage.ranges import DISK, NETWORK, Access, File, Window
from slabio.engine.storage.remote import UNKNOWN_SIZE, Remote, RemoteFile, file_at
from slabio.engine.storage.stores import Opened, PackedStore, opened
from slabio.engine.storage.urls import Url, is_url, shown
from slabio.errors import FileChangedError, FormatError
from slabio.file_formats.base import Catalog
from slabio.file_formats.kerchunk.tables import (
    JsonTable,
    ParquetTable,
    ReferenceTable,
    fingerprint,
    with_notes,
)
from slabio.file_formats.zarr.catalog import inspect_store
from slabio.file_formats.zarr.nodes import store_at
from slabio.geometry.index import Array
from slabio.parallel.scratch import Scratch
from slabio.structs import dataclass, replace

_LOCAL = "file://"


def store_of(path: str) -> str | None:
    """Return the scheme with the bucket or host, or None for a local file."""
    is_remote = is_url(path) and not path.startswith(_LOCAL)
    return "/".join(Url.of(path).split("/")[:3]) if is_remote else None


@dataclass(eq=False)
class Targets:
    """The files that the references of an index name, found as they are first read."""

    table: ReferenceTable
    path: str
    """The index's own path or URL."""
    folder: str | None
    """Where relative paths start, as in fsspec: the working folder. None for a remote index."""
    options: dict[str, Mapping[str, Any]] = field(repr=False)
    """The ``storage_options`` for each bucket or web server."""
    users: dict[str, str] = field(default_factory=dict, repr=False)
    """The login in the URL of the index, under its store."""
    _files: dict[str, File] = field(default_factory=dict, repr=False)
    """The files found so far. Each is pinned to the version that was first read."""

    @classmethod
    def of(cls, table: ReferenceTable, path: str, own: Any, others: Any) -> Targets:
        """`own` are the ``storage_options``, and `others` the ``remote_options``."""
        home = store_of(path)
        targets = cls(table, path, None if home else os.getcwd(), _by_store(others, path))
        if not isinstance(own, Mapping | None):
            raise TypeError(f"{path}: storage_options must be a dict, not {type(own).__name__}")
        if home:
            targets.users[home] = Url.of(path).user
            targets.options.setdefault(home, own or {})
        elif own:
            if len(stores := targets._stores - targets.options.keys()) > 1:
                raise ValueError(
                    f"{path} refers to {len(stores)} stores, and storage_options are for one; "
                    "pass remote_options, a dict of options for each of their URLs"
                )
            targets.options |= dict.fromkeys(stores, own)
        return targets

    @cached_property
    def _stores(self) -> set[str]:
        notes = self.table.notes
        paths = notes["sources"] if "sources" in notes else self.table.some_paths()
        heads = {"/".join(path.split("/", 3)[:3]) for path in paths if "://" in path}
        return {store for head in heads if (store := store_of(head))}

    @property
    def are_remote(self) -> bool:
        return self.folder is None or bool(self._stores)

    @contextmanager
    def reading(self, path: str) -> Iterator[File]:
        """Yield the file that references mean by `path`. Its errors in the block name the index."""
        try:
            if (file := self._files.get(path)) is None:
                file = self._files.setdefault(path, self._find(path))
            yield file
        except FileChangedError:
            if path not in self.table.notes.get("sources", ()):
                raise
            raise FileChangedError(
                f"{path} has changed since {self.table.where} was made; make the index again"
            ) from None
        except FileNotFoundError:
            raise FileNotFoundError(
                errno.ENOENT, f"{self.table.where} refers to {shown(path)}, which is not found"
            ) from None

    def file(self, path: str) -> File:
        with self.reading(path) as file:
            return file

    def extent(self, path: str, offset: int, size: int | None) -> tuple[str, int, int]:
        """Return a reference with its size, which is left out for a whole file."""
        if size is not None:
            return path, offset, size
        with self.reading(path) as file:
            if isinstance(file, RemoteFile) and file.size == UNKNOWN_SIZE:
                file = self._files[path] = RemoteFile.of(file.store, file.key)
            return path, offset, file.size

    def _find(self, path: str) -> File:
        if store_of(path):
            return RemoteFile(self._object(path), "", *self._recorded(path) or (UNKNOWN_SIZE, None))
        return self._moved(path) or self._local(path)

    def _recorded(self, path: str) -> tuple[int, Any] | None:
        match self.table.notes.get("sources", {}).get(path):
            case None:
                return None
            case [int(size), int() | str() | None as version]:
                return size, version
        raise FormatError(f"{self.table.where} is damaged: its note on {path} is unusable")

    def _moved(self, path: str) -> File | None:
        """Return a file that was local at its new place, if it has come along with the index."""
        notes, here = self.table.notes, os.path.dirname(self.path.rstrip("/"))
        mark, recorded = notes.get("marks", {}).get(path), self._recorded(path)
        if not (mark and recorded) or notes.get("home", here) == here:
            return None
        relative = os.path.relpath(path, notes["home"])
        if self.folder is None:
            return self._uploaded(here, relative, recorded[0], mark)
        if not is_file(beside := os.path.normpath(os.path.join(here, relative))):
            return None
        if (file := FileRef.of(beside))[1:] == recorded:
            return file
        # The index may have been moved alone, to a folder that has another file of this name.
        if is_file(path) and FileRef.of(path)[1:] == recorded:
            return None
        return _checked(file, recorded[0], mark)

    def _uploaded(self, folder: str, relative: str, size: int, mark: str) -> File | None:
        """Return a file by its path from the `folder` of a remote index, within the same store."""
        store = str(store_of(self.path))
        if store.startswith("http"):
            relative = quote(relative)
        key = os.path.normpath(os.path.join(folder.removeprefix(store).lstrip("/"), relative))
        if key.partition("/")[0] == "..":
            return None
        with suppress(FileNotFoundError):
            return _checked(RemoteFile.of(self._object(f"{store}/{key}"), ""), size, mark)
        return None

    def _local(self, path: str) -> File:
        if self.folder is None:
            raise FormatError(
                f"{self.table.where} came from a URL, and may not refer to the local file {path}; "
                "upload the files to the same places beside it, or index their URLs"
            )
        local = os.path.join(self.folder, path.removeprefix(_LOCAL))
        if not stat.S_ISREG((status := os.stat(local)).st_mode):
            raise FormatError(f"{self.table.where} refers to {path}, which is not a regular file")
        recorded = self._recorded(path)
        return FileRef(local, *recorded) if recorded else FileRef.of(local, status)

    def _object(self, url: str) -> Remote:
        store = str(store_of(url))
        if (
            store not in self.options
            and not store.startswith("http")
            and any(self.options.values())
        ):
            # The default endpoint may well have another bucket of this name.
            raise ValueError(
                f"{self.table.where} also refers to {store}, for which no options were given; pass "
                f'remote_options={{"{store}": {{...}}}}, with an empty dict for the defaults'
            )
        named = Remote.at(url, self.options.get(store))
        return replace(named, user=named.user or self.users.get(store, ""))


def _checked(file: File, size: int, mark: str) -> File:
    """Return a file if it is a copy of the one that was indexed with this size and fingerprint."""
    if file.size != size or fingerprint(file) != mark:
        raise file_changed(file.path)
    return file


def _by_store(given: Any, where: str) -> dict[str, Mapping[str, Any]]:
    if given is None:
        return {}
    if isinstance(given, Mapping) and all(
        isinstance(url, str) and store_of(url) == url.rstrip("/") and isinstance(options, Mapping)
        for url, options in given.items()
    ):
        return {url.rstrip("/"): options for url, options in given.items()}
    raise TypeError(
        f"{where}: remote_options takes a dict of options for each bucket or host, such as "
        '{"s3://bucket": {"region": "eu-west-1"}}'
    )


def inspect(path: str, name: str | None, own: Any, others: Any) -> Catalog:
    """Return the catalog of an index. The options are those of `Targets.of`."""
    table = _table_at(path, own)
    catalog = inspect_store(References(table, Targets.of(table, path, own, others)), name)
    return with_notes(table.notes, catalog, table.where)


def _table_at(path: str, options: Mapping[str, Any] | None) -> ReferenceTable:
    is_parquet = path.rstrip("/").lower().endswith((".parq", ".parquet"))
    if is_parquet if is_url(path) else is_folder(path):
        return ParquetTable(store_at(path, options))
    file = file_at(path, options)
    check_fits((file.size,), np.dtype(np.uint8))
    with file.open() as reader:
        return JsonTable(reader.read(0, file.size), file.path)


@dataclass(frozen=True, eq=False)
class References(PackedStore):
    table: ReferenceTable
    targets: Targets

    @property
    def access(self) -> Access:  # type: ignore[override]
        return NETWORK if self.targets.are_remote else DISK

    def name(self, key: str) -> str:
        return f"{self.table.where}: {key}" if key else self.table.where

    def listed_keys(self) -> Iterable[str]:
        return self.table.documents

    def are_near(self, first: str, second: str) -> bool:
        match self.table.get(first), self.table.get(second):
            case (path, start, int(size)), (other, offset, int()):
                return path == other and 0 <= offset - start - size <= NETWORK.gap
        return False

    def fetch(self, keys: Sequence[str], limit: int, scratch: Scratch) -> list[Array | None]:
        found: list[Array | None] = [None] * len(keys)
        wanted: dict[str, list[tuple[int, int, int]]] = {}
        for number, key in enumerate(keys):
            if isinstance(reference := self.table.get(key), bytes):
                found[number], size = np.frombuffer(reference, np.uint8), len(reference)
            elif reference is None:
                continue
            else:
                path, offset, size = self.targets.extent(*reference)
                wanted.setdefault(path, []).append((number, offset, size))
            if size > limit:
                raise self.too_large(key, size, limit)
        for path, rows in wanted.items():
            numbers, offsets, sizes = zip(*rows, strict=True)
            if max(offsets) > 2**62:
                raise FormatError(f"{self.name('')} is damaged: no file has {max(offsets)} bytes")
            with self.targets.reading(path) as file, file.open() as reader:
                extents = reader.read_extents(offsets, sizes, scratch)
            for number, data in zip(numbers, extents, strict=True):
                # The next file's extents go into the same buffer.
                found[number] = data.copy() if data is not None and len(wanted) > 1 else data
        return found

    def open(self, key: str, edge: int) -> Opened | None:
        if (reference := self.table.get(key)) is None:
            return None
        if isinstance(reference, bytes):
            raise FormatError(f"{self.name(key)} is a shard inside the index, which is unsupported")
        path, offset, size = self.targets.extent(*reference)
        with self.targets.reading(path) as file:
            return opened(Window(self.name(key), file, offset, size), edge)
