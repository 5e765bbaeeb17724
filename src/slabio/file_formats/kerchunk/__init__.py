"""kerchunk references: Zarr metadata, and for each chunk the extent of another file that holds it.

The Zarr reader reads them as one more kind of store. `slabio.index` writes them.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from slabio.engine.storage.files import is_file
from slabio.file_formats.base import Catalog, Format

_JSON_HEAD = re.compile(
    rb'\s*\{\s*"(version"\s*:\s*1\s*,\s*"(refs|templates|slabio)|\.zgroup|refs)"'
)


def is_parquet_index(folder: str) -> bool:
    """Unlike a consolidated Zarr store, it has ``.zmetadata`` but no ``.zgroup``."""
    return is_file(os.path.join(folder, ".zmetadata")) and not any(
        is_file(os.path.join(folder, mark)) for mark in (".zgroup", ".zarray", "zarr.json")
    )


class Kerchunk(Format):
    name = "kerchunk"
    suffixes = (".json", ".parq", ".parquet")
    libraries = ("zarr", "imagecodecs")
    read_options = frozenset({"storage_options", "remote_options"})
    remote = True
    is_incidental = True

    def recognises(self, path: str, head: bytes) -> bool:
        return (
            bool(_JSON_HEAD.match(head))
            if head
            else is_parquet_index(path) and not path.endswith(".zarr")
        )

    def inspect(self, path: str, name: str | None, options: Mapping[str, Any]) -> Catalog:
        from slabio.file_formats.kerchunk.store import inspect

        return inspect(path, name, options.get("storage_options"), options.get("remote_options"))


FORMAT = Kerchunk()
