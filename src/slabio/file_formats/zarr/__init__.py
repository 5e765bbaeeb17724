"""Zarr v2 and v3: zarr-python interprets the metadata, and the engine handles the values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from slabio.engine.commit.transaction import Transaction
from slabio.engine.storage.files import is_file
from slabio.file_formats.base import Ability, Catalog, FileWriter, Format, Plan, Survey
from slabio.file_formats.capacity import Capacity

MARKS = ("zarr.json", ".zarray", ".zgroup")
"""The metadata files that make a folder an array or a group."""


def is_node(folder: str) -> bool:
    return any(is_file(f"{folder}/{name}") for name in MARKS)


class Zarr(Format):
    name = "zarr"
    suffixes = (".zarr",)
    libraries = ("zarr", "imagecodecs")
    abilities = Ability.ALL
    grows_anywhere = True
    read_options = frozenset({"storage_options"})
    write_options = frozenset(
        {"shards", "zarr_format", "consolidated", "shuffle", "storage_options"}
    )
    default_compression = "zstd"
    shuffles_in_blosc = True
    shares_dims = True
    remote = True

    def recognises(self, path: str, head: bytes) -> bool:
        return not head and is_node(path)

    def inspect(self, path: str, name: str | None, options: Mapping[str, Any]) -> Catalog:
        from slabio.file_formats.zarr.catalog import inspect_store
        from slabio.file_formats.zarr.nodes import store_at

        return inspect_store(store_at(path, options.get("storage_options")), name)

    def outline_in(self, stage: Transaction, options: Mapping[str, Any]) -> Catalog | Survey:
        from slabio.file_formats.zarr.catalog import outline_of
        from slabio.file_formats.zarr.stages import StoreStage

        assert isinstance(stage, StoreStage)
        tree, stage.begun_tree = stage.begun_tree, None
        return outline_of(tree) if tree else super().outline_in(stage, options)

    def capacity(self, path: str, options: Mapping[str, Any]) -> Capacity:
        from slabio.file_formats.zarr.definition import ZarrCapacity

        return ZarrCapacity(options.get("zarr_format") or 3)

    def stored_type(self, dtype: np.dtype[Any], path: str) -> np.dtype[Any]:
        from slabio.file_formats.zarr.definition import data_type

        data_type(dtype, path)
        return dtype

    def stage(self, path: str, options: Mapping[str, Any], **settings: Any) -> Transaction:
        from slabio.file_formats.zarr.stages import stage_for

        return stage_for(path, options.get("storage_options"), settings)

    def writer(self, stage: Transaction, plan: Plan) -> FileWriter:
        from slabio.file_formats.zarr.stages import StoreStage
        from slabio.file_formats.zarr.writer import ZarrWriter

        assert isinstance(stage, StoreStage)
        return ZarrWriter(stage, plan)


FORMAT = Zarr()
