"""The store behind a path or URL, and the hierarchy that it is part of."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from slabio.engine.storage.files import is_file
from slabio.engine.storage.folders import Folder
from slabio.engine.storage.stores import Store
from slabio.errors import FormatError
from slabio.file_formats.registry import is_url
from slabio.file_formats.zarr.nodes import join, read_node


def store_at(path: str, options: Mapping[str, Any] | None) -> Store:
    if is_url(path):
        from slabio.engine.storage.remote import Remote

        return Remote.at(path, options)
    if is_file(path):
        raise FormatError(f"{path} is a file, and a Zarr store is a folder")
    return Folder(path)


def enclosing(store: Store) -> tuple[Store, str]:
    """Return the root of the hierarchy that `store` is part of, and its name from there."""
    prefix = ""
    while (above := store.parent()) is not None:
        try:
            if read_node(above[0], "") is None:
                break
        except (PermissionError, FormatError):
            break  # The folder above may be unreadable, or hold anything.
        store, prefix = above[0], join(above[1], prefix)
    return store, prefix
