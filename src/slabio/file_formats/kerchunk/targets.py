"""The files that references name, and the credentials that each may get.

An index can name anything, and whoever reads it has seldom written it. So one that came from a URL
may name only URLs, and options go to one store alone: a bucket, or a web server.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from slabio.engine.storage.files import FileRef
from slabio.engine.storage.objects import UNKNOWN_SIZE, RemoteFile
from slabio.engine.storage.ranges import File
from slabio.engine.storage.remote import Remote
from slabio.engine.storage.urls import Url, is_url
from slabio.errors import FormatError
from slabio.file_formats.kerchunk.contents import Table

_LOCAL = "file://"


def store_of(path: str) -> str | None:
    """Return the scheme with the bucket or host, or None for a local file."""
    is_remote = is_url(path) and not path.startswith(_LOCAL)
    return "/".join(Url.of(path).split("/")[:3]) if is_remote else None


@dataclass(eq=False)
class Targets:
    table: Table
    folder: str | None
    """Where relative paths start, as in fsspec: the working folder. None for a remote index."""
    options: dict[str, Mapping[str, Any]] = field(repr=False)
    """By store."""
    users: dict[str, str] = field(default_factory=dict, repr=False)
    """The login in the URL of the index, under its store."""
    _roots: dict[tuple[str, str, str], Remote] = field(default_factory=dict, repr=False)
    _files: dict[str, File] = field(default_factory=dict, repr=False)
    """Each stays the version that was first read."""

    @classmethod
    def of(cls, table: Table, path: str, own: Any, others: Any) -> Targets:
        """`own` are the options of the index's store, or for a local one of the store it names."""
        home = store_of(path)
        targets = cls(table, None if home else os.getcwd(), _by_store(others, path))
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

    def is_recorded(self, path: str) -> bool:
        return path in self.table.notes.get("sources", ())

    def file(self, path: str) -> File:
        if (file := self._files.get(path)) is None:
            found = self._remote(path) if store_of(path) else self._local(path)
            file = self._files.setdefault(path, found)
        return file

    def size_of(self, path: str) -> int:
        if isinstance(file := self.file(path), RemoteFile) and file.size == UNKNOWN_SIZE:
            file = self._files[path] = RemoteFile.of(file.store, file.key)
        return file.size

    def _recorded(self, path: str) -> tuple[int, Any] | None:
        match self.table.notes.get("sources", {}).get(path):
            case None:
                return None
            case [int(size), int() | str() | None as version]:
                return size, version
        raise FormatError(f"{self.table.where} is damaged: its note on {path} is unusable")

    def _local(self, path: str) -> File:
        if self.folder is None:
            raise FormatError(
                f"{self.table.where} came from a URL, and may not refer to the local file {path}"
            )
        local = os.path.join(self.folder, path.removeprefix(_LOCAL))
        if not stat.S_ISREG((status := os.stat(local)).st_mode):
            raise FormatError(f"{self.table.where} refers to {path}, which is not a regular file")
        return FileRef(local, *self._recorded(path) or (status.st_size, status.st_mtime_ns))

    def _remote(self, url: str) -> File:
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
        # The files of a store share one client.
        root = replace(named, prefix="", user=named.user or self.users.get(store, ""))
        root = self._roots.setdefault((store, root.user, root.query), root)
        return RemoteFile(root, named.prefix, *self._recorded(url) or (UNKNOWN_SIZE, None))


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
