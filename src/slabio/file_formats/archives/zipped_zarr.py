"""A Zarr store in a zip file: at its top, or in the one folder that was zipped."""

from __future__ import annotations

from slabio.engine.storage.ranges import File
from slabio.engine.storage.zips import Archive
from slabio.errors import FormatError
from slabio.file_formats.base import Catalog
from slabio.file_formats.zarr import MARKS
from slabio.file_formats.zarr.catalog import inspect_store
from slabio.file_formats.zarr.nodes import parents
from slabio.schema import group_of, leaf_of


def inspect(file: File, name: str | None, limit: int) -> Catalog:
    archive = Archive.of(file, limit)
    nodes = {group_of(key) for key in archive.members if leaf_of(key) in MARKS}
    roots = sorted(node for node in nodes if nodes.isdisjoint(parents(node)))
    if not roots:
        raise FormatError(f"{file.path} holds no Zarr store: no zarr.json, .zarray or .zgroup")
    # Several stores side by side are read as the members of one group, if they share a folder.
    if len(set(map(group_of, roots))) > 1:
        raise FormatError(f"{file.path} holds several Zarr stores, such as {roots[0]}; unpack it")
    top = roots[0] if len(roots) == 1 else group_of(roots[0])
    return inspect_store(archive.within(top), name)
