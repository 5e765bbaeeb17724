"""What an index holds, whether as JSON or as Parquet."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from slabio.errors import FormatError
from slabio.file_formats.zarr.nodes import DOCUMENTS, Json, Node
from slabio.geometry.index import Array

NOTES = "slabio"
"""The top-level key of what only slabio records. Other readers pass over it."""
COPIED = -1
"""The number of the file of a chunk that lies in the index itself."""

Reference: TypeAlias = bytes | tuple[str, int, int | None]
"""An object itself, or the file, offset and size of it. Without a size, it is the whole file."""


@dataclass(frozen=True, eq=False)
class IndexedArray:
    node: Node
    paths: Sequence[str]
    rows: Array
    """For each chunk: its number in C order (ascending), its place in `paths`, offset and size."""
    copy: bytes | None = None
    """The bytes of every chunk that is `COPIED`."""

    @property
    def counts(self) -> list[int]:
        return chunk_counts(self.node.document)


@dataclass(frozen=True, eq=False)
class Contents:
    groups: Mapping[str, Node]
    arrays: Mapping[str, IndexedArray]
    notes: Json

    def documents(self) -> dict[str, Json]:
        nodes = {**self.groups, **{name: array.node for name, array in self.arrays.items()}}
        return {key: d for name, node in nodes.items() for key, d in node.documents(name).items()}

    @property
    def most_chunks(self) -> int:
        return max((math.prod(array.counts) for array in self.arrays.values()), default=0)


class Table(ABC):
    """The references of a stored index, by Zarr key. It can be pickled."""

    def __init__(self, where: str, documents: Iterable[str], notes: Any) -> None:
        notes = notes or {}
        if not (isinstance(notes, dict) and isinstance(notes.get("sources", {}), dict)):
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
