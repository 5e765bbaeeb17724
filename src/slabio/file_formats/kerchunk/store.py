"""References as a store of the Zarr reader."""

from __future__ import annotations

import errno
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabio.engine.source import check_fits
from slabio.engine.storage.packed import PackedStore, opened
from slabio.engine.storage.probing import is_folder
from slabio.engine.storage.ranges import DISK, NETWORK, Access, Window
from slabio.engine.storage.remote import file_at
from slabio.engine.storage.stores import Opened
from slabio.engine.storage.urls import is_url, shown
from slabio.errors import FileChangedError, FormatError
from slabio.file_formats.base import Catalog
from slabio.file_formats.kerchunk import notes
from slabio.file_formats.kerchunk.as_json import JsonTable
from slabio.file_formats.kerchunk.as_parquet import ParquetTable
from slabio.file_formats.kerchunk.contents import Table
from slabio.file_formats.kerchunk.targets import Targets
from slabio.file_formats.zarr.inspection import inspect_store
from slabio.file_formats.zarr.places import store_at
from slabio.geometry.index import Array
from slabio.parallel.scratch import Scratch


def inspect(path: str, name: str | None, own: Any, others: Any) -> Catalog:
    """`own` are the ``storage_options``, and `others` the ``remote_options``."""
    table = _table_at(path, own)
    catalog = inspect_store(References(table, Targets.of(table, path, own, others)), name)
    return notes.applied(table.notes, catalog, table.where)


def _table_at(path: str, options: Mapping[str, Any] | None) -> Table:
    is_parquet = path.rstrip("/").lower().endswith((".parq", ".parquet"))
    if is_parquet if is_url(path) else is_folder(path):
        return ParquetTable(store_at(path, options))
    file = file_at(path, options)
    check_fits((file.size,), np.dtype(np.uint8))
    with file.open() as reader:
        return JsonTable(reader.read(0, file.size), file.path)


@dataclass(frozen=True, eq=False)
class References(PackedStore):
    table: Table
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
                path, offset, size = self._extent(reference)
                wanted.setdefault(path, []).append((number, offset, size))
            if size > limit:
                raise self.too_large(key, size, limit)
        for path, rows in wanted.items():
            numbers, offsets, sizes = zip(*rows, strict=True)
            if max(offsets) > 2**62:
                raise FormatError(f"{self.name('')} is damaged: no file has {max(offsets)} bytes")
            with self._reading(path), self.targets.file(path).open() as reader:
                extents = reader.read_extents(offsets, sizes, scratch)
            for number, data in zip(numbers, extents, strict=True):
                # The next file's extents go into the same buffer.
                found[number] = data.copy() if data is not None and len(wanted) > 1 else data
        return found

    def _extent(self, reference: tuple[str, int, int | None]) -> tuple[str, int, int]:
        path, offset, size = reference
        if size is None:
            with self._reading(path):
                size = self.targets.size_of(path)
        return path, offset, size

    @contextmanager
    def _reading(self, path: str) -> Iterator[None]:
        try:
            yield
        except FileChangedError:
            if not self.targets.is_recorded(path):
                raise
            raise FileChangedError(
                f"{path} has changed since {self.table.where} was made; make the index again"
            ) from None
        except FileNotFoundError:
            raise FileNotFoundError(
                errno.ENOENT, f"{self.table.where} refers to {shown(path)}, which is not found"
            ) from None

    def open(self, key: str, edge: int) -> Opened | None:
        if (reference := self.table.get(key)) is None:
            return None
        if isinstance(reference, bytes):
            raise FormatError(f"{self.name(key)} is a shard inside the index, which is unsupported")
        path, offset, size = self._extent(reference)
        with self._reading(path):
            return opened(Window(self.name(key), self.targets.file(path), offset, size), edge)
