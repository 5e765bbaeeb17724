"""References as a folder of Parquet files, in the layout of fsspec.

``.zmetadata`` holds all Zarr documents and the ``record_size``. The chunks of an array are numbered
in C order, and ``name/refs.N.parq`` has a row for each chunk of the N-th record. A reader fetches
only the records that it needs.
"""

from __future__ import annotations

import functools
import io
import json
import math
import os
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from slabio.engine.storage.stores import Store
from slabio.engine.threads import borrowed_scratch
from slabio.errors import FileChangedError, FormatError
from slabio.file_formats.csv.lazy_polars import import_polars
from slabio.file_formats.kerchunk.contents import (
    COPIED,
    NOTES,
    Contents,
    IndexedArray,
    Reference,
    Table,
    chunk_counts,
    is_document,
)
from slabio.file_formats.zarr.nodes import is_inside, read_document

METADATA = ".zmetadata"
_RECORD_SIZE = 10_000
_KEPT_RECORDS = 16
_LARGEST_RECORD = 2**30
_MOST_ROWS = 2**24
_COLUMNS = ("path", "offset", "size", "raw")
_NULL_COUNT = {"null_count": True}
"""Without this statistic, fastparquet reads the columns of integers as floats."""


def _polars(where: str) -> Any:
    if (polars := import_polars()) is None:
        raise RuntimeError(
            f"{where}: polars cannot be used in a process that was forked after its first use; "
            'start workers with "spawn" or "forkserver", or use an index in JSON'
        )
    return polars


def write(contents: Contents, folder: str, where: str) -> Iterator[str]:
    """Fill a new folder, and give the key of each file once it is written."""
    polars, size = _polars(where), max(min(contents.most_chunks, _RECORD_SIZE), 1)
    # Each record carries this too, so that one of an index that replaced this one is noticed.
    identity = os.urandom(8).hex()
    for name, array in contents.arrays.items():
        os.makedirs(os.path.join(folder, name), exist_ok=True)
        for number, record in enumerate(_records(polars, array, size)):
            key = f"{name}/refs.{number}.parq"
            with open(os.path.join(folder, key), "xb") as file:
                record.write_parquet(file, statistics=_NULL_COUNT, metadata={NOTES: identity})
            yield key
    notes = {**contents.notes, "identity": identity}
    with open(os.path.join(folder, METADATA), "x") as text:
        json.dump({"record_size": size, "metadata": contents.documents(), NOTES: notes}, text)
    yield METADATA


def _records(polars: Any, array: IndexedArray, size: int) -> Iterator[Any]:
    none = len(array.paths)
    paths = polars.Series("path", [*array.paths, None], polars.String)
    copies = polars.Series("raw", [None, array.copy], polars.Binary)
    for start in range(0, math.prod(array.counts), size):
        rows = array.rows[slice(*np.searchsorted(array.rows[:, 0], [start, start + size]))]
        files, offsets, sizes = table = np.zeros((3, size), np.int64)
        files[:] = none
        table[:, rows[:, 0] - start] = rows[:, 1:].T
        is_copied = files == COPIED
        yield polars.DataFrame(
            {
                "path": paths.gather(np.where(is_copied, none, files)),
                "offset": offsets,
                "size": sizes,
                "raw": copies.gather(is_copied.astype(np.int64)),
            }
        )


class ParquetTable(Table):
    def __init__(self, store: Store) -> None:
        where, top = store.name(""), read_document(store, METADATA)
        if top is None:
            raise FormatError(f"{where} is not a folder of kerchunk references: no {METADATA}")
        documents, size = top.get("metadata"), top.get("record_size")
        if not (isinstance(documents, dict) and type(size) is int and 0 < size <= _MOST_ROWS):
            raise FormatError(f"{store.name(METADATA)} lacks metadata or a usable record_size")
        super().__init__(where, filter(is_document, documents), top.get(NOTES))
        self._store, self._documents, self._size = store, documents, size
        self._start_cache()

    def _start_cache(self) -> None:
        self._turn = threading.Lock()
        self._record = functools.lru_cache(_KEPT_RECORDS)(self._read_record)
        self._counts = functools.cache(self._count_chunks)

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_turn", "_record", "_counts")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_cache()

    def get(self, key: str) -> Reference | None:
        if is_document(key):
            return None if (document := self._document(key)) is None else document.encode()
        name, _, leaf = key.rpartition("/")
        number = 0
        for position, count in zip(leaf.split("."), self._counts(name), strict=True):
            number = number * count + int(position)
        record, row = divmod(number, self._size)
        with self._turn:
            columns = self._record(name, record)
        if columns is None:
            return None
        match [column[row] if row < len(column) else ... for column in columns]:
            case [_, _, _, bytes(data)]:
                return data
            case [None, _, _, None]:
                return None
            case [str(path), 0, 0, None]:
                return path, 0, None
            case [str(path), int(offset), int(size), None] if offset >= 0 and size >= 0:
                return path, offset, size
        raise FormatError(f"{self.where}: the reference {key!r} is missing or unusable")

    def _document(self, key: str) -> str | None:
        value = self._documents.get(key)
        return value if value is None or isinstance(value, str) else json.dumps(value)

    def _count_chunks(self, name: str) -> list[int]:
        if (document := self._document(f"{name}/.zarray")) is None:
            raise FormatError(f"{self.where}: {name!r} is not an array of Zarr version 2")
        return chunk_counts(json.loads(document))

    def _read_record(self, name: str, number: int) -> list[list[Any]] | None:
        """The `_COLUMNS` of a record. kerchunk writes no record whose chunks are all missing."""
        key, identity = f"{name}/refs.{number}.parq", self.notes.get("identity")
        with borrowed_scratch() as scratch:
            (stored,) = self._store.fetch([key], _LARGEST_RECORD, scratch)
            data = None if stored is None else stored.tobytes()
        if data is None:
            if identity is None:
                return None
            raise FormatError(f"{self._store.name(key)} is missing; make the index again")
        polars = _polars(self.where)
        try:
            frame = polars.read_parquet(io.BytesIO(data), n_rows=self._size)
            found = identity and polars.read_parquet_metadata(io.BytesIO(data)).get(NOTES)
        except (polars.exceptions.PolarsError, polars.exceptions.PanicException) as error:
            raise FormatError(f"{self._store.name(key)} is damaged: {error}") from None
        if found != identity:
            raise FileChangedError(f"{self.where} has changed since it was opened; open it again")
        return [frame[c].to_list() if c in frame else [None] * len(frame) for c in _COLUMNS]

    def some_paths(self) -> set[str]:
        """Those in the first record of the array with the most chunks, or failing that the next."""
        names = [key.removesuffix("/.zarray") for key in self.documents if "/.zarray" in key]
        try:
            names = sorted(filter(is_inside, names), key=lambda n: -math.prod(self._counts(n)))
        except (ValueError, LookupError, TypeError) as error:
            raise FormatError(f"{self.where}: an array's metadata is damaged: {error}") from None
        for name in names:
            columns = self._record(name, 0) or [[]]
            if paths := {path for path in columns[0] if isinstance(path, str)}:
                return paths
        return set()
