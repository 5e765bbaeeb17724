"""What an index holds, and its two stored forms. It is written whole or not at all.

One is a JSON document, in version 0 or 1 of kerchunk's specification. The other is a folder of
Parquet files, in the layout of fsspec: ``.zmetadata`` holds all Zarr documents and the
``record_size``, and ``name/refs.N.parq`` has a row for each chunk of the N-th record of an array,
in C order. A reader fetches only the records that it needs.

Beyond the references, an index of slabio's has *notes*: the size and version of each source, so
that a change is noticed, and what Zarr's JSON loses. That is the order of the variables, their
unlimited dimensions, the marker that their format implies, and the types of attributes. The type of
``scale_factor``, for one, decides that of the unpacked values.

References name local files by absolute paths, as other readers need. The notes also have the
folder that the index was written to and a fingerprint of each file, by which slabio finds the files
again when they have been moved, copied or uploaded together with the index.
"""

from __future__ import annotations

import base64
import errno
import hashlib
import io
import json
import math
import os
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import field
from functools import cached_property, partial
from typing import Any, TextIO, TypeAlias

import numpy as np

from slabio.cf.missing import implied_marker
from slabio.engine.commit.transaction import Stage
from slabio.engine.storage.files import FileRef, exists, is_folder, sync_files
from slabio.engine.storage.ranges import File
from slabio.engine.storage.stores import Store
from slabio.engine.threads import borrowed_scratch
from slabio.errors import FileChangedError, FormatError
from slabio.file_formats import registry
from slabio.file_formats.base import Catalog
from slabio.file_formats.csv.lazy_polars import import_polars
from slabio.file_formats.kerchunk import FORMAT, is_parquet_index
from slabio.file_formats.zarr.nodes import DOCUMENTS, Json, Node, is_inside, read_document
from slabio.geometry.index import Array
from slabio.lru import LRU
from slabio.schema import Attrs, Schema
from slabio.structs import dataclass, replace

NOTES = "slabio"
"""The top-level key of what only slabio records. Other readers pass over it."""
COPIED = -1
"""The number of the file of a chunk that lies in the index itself."""

_BASE64 = "base64:"
_TEMPLATE = re.compile(r"\{\{\s*(\w+)\s*\}\}")
_ROWS_AT_ONCE = 2**16
_METADATA = ".zmetadata"
_MARKED_BYTES = 2**14
_RECORD_SIZE = 10_000
_KEPT_RECORDS = 16
_LARGEST_RECORD = 2**30
_MOST_ROWS = 2**24
_COLUMNS = ("path", "offset", "size", "raw")
_KINDS = (("sources", dict), ("marks", dict), ("home", str))
_NULL_COUNT = {"null_count": True}
"""Without this statistic, fastparquet reads the columns of integers as floats."""

Reference: TypeAlias = bytes | tuple[str, int, int | None]
"""An object itself, or the file, offset and size of it. Without a size, it is the whole file."""


@dataclass(frozen=True, eq=False)
class IndexedArray:
    node: Node
    files: Sequence[File]
    rows: Array
    """For each chunk: its number in C order (ascending), its place in `files`, offset and size."""
    copy: bytes | None = None
    """The bytes of every chunk that is `COPIED`."""
    marks: Mapping[str, str] = field(default_factory=dict)
    """The fingerprints that earlier indexes have of its files, by path."""

    @property
    def counts(self) -> list[int]:
        return chunk_counts(self.node.document)


@dataclass(frozen=True, eq=False)
class IndexContents:
    groups: Mapping[str, Node]
    arrays: Mapping[str, IndexedArray]
    notes: Json

    def documents(self) -> dict[str, Json]:
        nodes = {**self.groups, **{name: array.node for name, array in self.arrays.items()}}
        return {key: d for name, node in nodes.items() for key, d in node.documents(name).items()}


class ReferenceTable(ABC):
    """The references of a stored index, by Zarr key. It can be pickled."""

    def __init__(self, where: str, documents: Iterable[str], notes: Any) -> None:
        notes = notes or {}
        if not (
            isinstance(notes, dict)
            and all(isinstance(notes.get(key, kind()), kind) for key, kind in _KINDS)
        ):
            raise FormatError(f"{where} is damaged: it has {notes!r:.40} under {NOTES!r}")
        self.where, self.documents = where, list(documents)
        self.notes: Json = notes

    @abstractmethod
    def get(self, key: str) -> Reference | None: ...

    @abstractmethod
    def some_paths(self) -> set[str]:
        """Files that references name: enough of them to tell which storage they lie in."""


def is_document(key: str) -> bool:
    """Whether a key is that of Zarr metadata, and not of a chunk."""
    return not key[-1:].isdigit() and key.rpartition("/")[2] in DOCUMENTS


def chunk_counts(document: Json) -> list[int]:
    """The number of chunks along each axis of a Zarr v2 array. A scalar has one chunk."""
    pairs = zip(document["shape"], document["chunks"], strict=True)
    return [-(-length // max(step, 1)) for length, step in pairs] or [1]


def notes_on(
    path: str,
    arrays: Collection[IndexedArray],
    schemas: Mapping[str, Schema],
    groups: Mapping[str, Attrs],
) -> Json:
    """Return the notes for an index at `path`. Files whose fingerprint is known are not read."""
    files = {file.path: file for array in arrays for file in array.files}
    known = {name: mark for array in arrays for name, mark in array.marks.items()}
    local = [name for name, file in files.items() if isinstance(file, FileRef)]
    return {
        "sources": {name: [file.size, file.version] for name, file in files.items()},
        "home": os.path.dirname(path),
        "marks": {name: known.get(name) or fingerprint(files[name]) for name in local},
        "variables": {
            name: {
                "types": _types(schema.attrs),
                "unlimited": sorted(schema.unlimited),
                "implied": np.asarray(implied_marker(schema)).item(),
            }
            for name, schema in schemas.items()
        },
        "groups": {name: {"types": _types(attrs)} for name, attrs in groups.items()},
    }


def fingerprint(file: File) -> str:
    """Hash the two ends of a file. A copy has another modification time, but the same hash."""
    size = min(file.size, _MARKED_BYTES)
    with file.open() as reader:
        ends = bytes(reader.read(0, size)) + bytes(reader.read(file.size - size, size))
    return hashlib.blake2b(ends, digest_size=8).hexdigest()


def _types(attrs: Attrs) -> dict[str, str]:
    return {
        key: value.dtype.name
        for key, value in attrs.items()
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    }


def with_notes(notes: Json, catalog: Catalog, where: str) -> Catalog:
    """The catalog of an index, with what its notes add. Its sources are changed in place."""
    variables, groups = {}, dict(catalog.groups)
    try:
        for name, noted in notes.get("variables", {}).items():
            if (source := catalog.variables.get(name)) is not None:
                attrs = _typed(source.schema.attrs, noted["types"])
                schema = replace(
                    source.schema, attrs=attrs, unlimited=frozenset(noted["unlimited"])
                )
                if (implied := noted.get("implied")) is not None:
                    schema = replace(schema, implied_fill=schema.dtype.type(implied))
                source.schema = schema
                variables[name] = source
        for name, noted in notes.get("groups", {}).items():
            if name in groups:
                groups[name] = _typed(groups[name], noted["types"])
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError) as error:
        raise FormatError(f"{where} is damaged: its notes do not fit it: {error!r}") from None
    more = catalog.more and partial(_more_with_notes, notes, catalog.more, where)
    return replace(catalog, variables=variables | dict(catalog.variables), groups=groups, more=more)


def _more_with_notes(
    notes: Json, more: Callable[[Any], Catalog], where: str, names: Any
) -> Catalog:
    return with_notes(notes, more(names), where)


def _typed(attrs: Attrs, types: Mapping[str, str]) -> Attrs:
    return {
        key: np.array(value, types[key])[()] if key in types else value
        for key, value in attrs.items()
    }


def _write_json(contents: IndexContents, file: TextIO) -> None:
    documents = {key: json.dumps(document) for key, document in contents.documents().items()}
    head = {"version": 1, NOTES: contents.notes, "refs": documents}
    file.write(json.dumps(head, separators=(",", ":")).removesuffix("}}"))
    for name, array in contents.arrays.items():
        file.writelines(_json_members(name, array))
    file.write("}}\n")


def _json_members(name: str, array: IndexedArray) -> Iterator[str]:
    """The members of ``refs`` for an array's chunks, each behind a comma."""
    key = json.dumps(name + "/")[:-1].replace("%", "%%") + ".".join(["%d"] * len(array.counts))
    paths = [json.dumps(file.path) for file in array.files]
    copy = json.dumps(_BASE64 + base64.b64encode(array.copy or b"").decode())
    for start in range(0, len(array.rows), _ROWS_AT_ONCE):
        rows = array.rows[start : start + _ROWS_AT_ONCE]
        cells = zip(*np.array(np.unravel_index(rows[:, 0], array.counts)).tolist(), strict=True)
        for cell, (_, file, offset, size) in zip(cells, rows.tolist(), strict=True):
            value = copy if file == COPIED else f"[{paths[file]},{offset},{size}]"
            yield f',\n{key % cell}":{value}'


class JsonTable(ReferenceTable):
    def __init__(self, data: bytes, where: str) -> None:
        try:
            top = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{where} is not JSON, or is damaged: {error}") from None
        version = top.get("version") if isinstance(top, dict) else None
        refs = top if version is None else top.get("refs")
        if not isinstance(refs, dict) or not any(map(is_document, refs)):
            raise FormatError(f"{where} does not hold kerchunk references to Zarr arrays")
        if version not in (None, 1):
            raise FormatError(f"{where} has references of version {version!r}; 0 and 1 are known")
        extras = top if version else {}
        if extras.get("gen"):
            raise FormatError(
                f'{where} generates references with "gen", which would run its Jinja templates; '
                "have fsspec expand them, and save the result"
            )
        super().__init__(where, filter(is_document, refs), extras.get(NOTES))
        self._refs: dict[str, Any] = refs
        self._templates = extras.get("templates") or {}

    def get(self, key: str) -> Reference | None:
        value = self._refs.get(key)
        if value is None and key.endswith("/0"):
            value = self._refs.get(key[:-1])  # VirtualiZarr gives a scalar's chunk no number.
        try:
            match value:
                case None:
                    return None
                case [str(path), int(offset), int(size)] if offset >= 0 and size >= 0:
                    return self._expanded(path), offset, size
                case [str(path)]:
                    return self._expanded(path), 0, None
                case str() if value.startswith(_BASE64):
                    return base64.b64decode(value[len(_BASE64) :], validate=True)
                case str():
                    return value.encode()
                case dict():
                    return json.dumps(value).encode()
            raise ValueError("it is neither data nor a file with an offset and a size")
        except ValueError as error:
            raise FormatError(f"{self.where}: the reference {key!r} is unusable: {error}") from None

    def _expanded(self, path: str) -> str:
        if self._templates and "{{" in path:
            known = self._templates if isinstance(self._templates, Mapping) else {}
            path = _TEMPLATE.sub(lambda match: str(known.get(match[1], match[0])), path)
            if "{{" in path:
                raise ValueError("of templates, only plain names such as {{u}} are supported")
        return path

    def some_paths(self) -> set[str]:
        lists = (value for value in self._refs.values() if isinstance(value, list) and value)
        paths = {value[0] for value in lists if isinstance(value[0], str)}
        try:
            return set(map(self._expanded, paths))
        except ValueError as error:
            raise FormatError(f"{self.where}: {error}") from None


def _polars(where: str) -> Any:
    if (polars := import_polars()) is None:
        raise RuntimeError(
            f"{where}: polars cannot be used in a process that was forked after its first use; "
            'start workers with "spawn" or "forkserver", or use an index in JSON'
        )
    return polars


def _write_parquet(contents: IndexContents, folder: str, where: str) -> Iterator[str]:
    """Fill a new folder, and give the key of each file once it is written."""
    most = max(math.prod(array.counts) for array in contents.arrays.values())
    polars, size = _polars(where), max(min(most, _RECORD_SIZE), 1)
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
    with open(os.path.join(folder, _METADATA), "x") as text:
        json.dump({"record_size": size, "metadata": contents.documents(), NOTES: notes}, text)
    yield _METADATA


def _records(polars: Any, array: IndexedArray, size: int) -> Iterator[Any]:
    none = len(array.files)
    paths = polars.Series("path", [*(file.path for file in array.files), None], polars.String)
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


class ParquetTable(ReferenceTable):
    def __init__(self, store: Store) -> None:
        where, top = store.name(""), read_document(store, _METADATA)
        if top is None:
            raise FormatError(f"{where} is not a folder of kerchunk references: no {_METADATA}")
        documents, size = top.get("metadata"), top.get("record_size")
        if not (isinstance(documents, dict) and type(size) is int and 0 < size <= _MOST_ROWS):
            raise FormatError(f"{store.name(_METADATA)} lacks metadata or a usable record_size")
        super().__init__(where, filter(is_document, documents), top.get(NOTES))
        self._store, self._documents, self._size = store, documents, size
        self._records: LRU[tuple[str, int], list[list[Any]]] = LRU(_KEPT_RECORDS)
        self._counted: dict[str, list[int]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_turn"}

    @cached_property
    def _turn(self) -> threading.Lock:
        """Held while a record is fetched, since many threads want the same one at once."""
        return threading.Lock()

    def _record(self, name: str, number: int) -> list[list[Any]]:
        with self._turn:
            return self._records.get_or_make(
                (name, number), lambda: self._read_record(name, number)
            )

    def get(self, key: str) -> Reference | None:
        if is_document(key):
            return None if (document := self._document(key)) is None else document.encode()
        name, _, leaf = key.rpartition("/")
        number = 0
        for position, count in zip(leaf.split("."), self._counts(name), strict=True):
            number = number * count + int(position)
        record, row = divmod(number, self._size)
        if not (columns := self._record(name, record)):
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

    def _counts(self, name: str) -> list[int]:
        if name not in self._counted:
            if (document := self._document(f"{name}/.zarray")) is None:
                raise FormatError(f"{self.where}: {name!r} is not an array of Zarr version 2")
            self._counted[name] = chunk_counts(json.loads(document))
        return self._counted[name]

    def _read_record(self, name: str, number: int) -> list[list[Any]]:
        """The `_COLUMNS` of a record. kerchunk writes no record whose chunks are all missing."""
        key, identity = f"{name}/refs.{number}.parq", self.notes.get("identity")
        with borrowed_scratch() as scratch:
            (stored,) = self._store.fetch([key], _LARGEST_RECORD, scratch)
            data = None if stored is None else stored.tobytes()
        if data is None:
            if identity is None:
                return []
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
        """Return the files in the first record of the largest array that refers to any."""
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


def check_target(path: str, exclusive: bool) -> None:
    """Raise if no index can be written to `path`, before the files are scanned in vain."""
    if registry.is_url(path):
        raise ValueError("an index cannot be written to a URL; write it here, and then upload it")
    if not path.lower().endswith(FORMAT.suffixes):
        raise ValueError(f"{path}: the name of an index must end in {', '.join(FORMAT.suffixes)}")
    with Stage(path, exclusive=exclusive) as stage:
        _check_replaceable(stage.path, _is_json(path))


def _is_json(path: str) -> bool:
    return path.lower().endswith(".json")


def _check_replaceable(path: str, is_json: bool) -> None:
    if is_json and is_folder(path):
        raise IsADirectoryError(errno.EISDIR, f"{path} is a folder; a file cannot replace it")
    is_empty = not exists(path) or (is_folder(path) and not os.listdir(path))
    if not (is_json or is_empty or is_parquet_index(path)):
        raise FileExistsError(
            errno.EEXIST, f"{path} exists and is not an index; remove it, or choose another name"
        )


def write(contents: IndexContents, path: str, exclusive: bool) -> None:
    with Stage(path, exclusive=exclusive) as stage:
        os.mkdir(folder := stage.new_path())
        if _is_json(path):
            keys, draft = ["index"], os.path.join(folder, "index")
            with open(draft, "x", encoding="ascii") as file:
                _write_json(contents, file)
        else:
            keys, draft = list(_write_parquet(contents, folder, path)), folder
        if stage.needs_sync():
            sync_files(folder, keys)
        _check_replaceable(stage.path, _is_json(path))
        stage.move(draft, stage.path)
        stage.commit()
