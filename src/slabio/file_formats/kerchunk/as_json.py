"""References as one JSON document, in versions 0 and 1 of kerchunk's specification."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, TextIO

import numpy as np

from slabio.errors import FormatError
from slabio.file_formats.kerchunk.contents import (
    COPIED,
    NOTES,
    Contents,
    IndexedArray,
    Reference,
    Table,
    is_document,
)

_BASE64 = "base64:"
_TEMPLATE = re.compile(r"\{\{\s*(\w+)\s*\}\}")
_ROWS_AT_ONCE = 2**16


def write(contents: Contents, file: TextIO) -> None:
    documents = {key: json.dumps(document) for key, document in contents.documents().items()}
    head = {"version": 1, NOTES: contents.notes, "refs": documents}
    file.write(json.dumps(head, separators=(",", ":")).removesuffix("}}"))
    for name, array in contents.arrays.items():
        file.writelines(_entries(name, array))
    file.write("}}\n")


def _entries(name: str, array: IndexedArray) -> Iterator[str]:
    """The members of ``refs`` for an array's chunks, each behind a comma."""
    key = json.dumps(name + "/")[:-1].replace("%", "%%") + ".".join(["%d"] * len(array.counts))
    paths = list(map(json.dumps, array.paths))
    copy = json.dumps(_BASE64 + base64.b64encode(array.copy or b"").decode())
    for start in range(0, len(array.rows), _ROWS_AT_ONCE):
        rows = array.rows[start : start + _ROWS_AT_ONCE]
        cells = zip(*np.array(np.unravel_index(rows[:, 0], array.counts)).tolist(), strict=True)
        for cell, (_, file, offset, size) in zip(cells, rows.tolist(), strict=True):
            value = copy if file == COPIED else f"[{paths[file]},{offset},{size}]"
            yield f',\n{key % cell}":{value}'


class JsonTable(Table):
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
        """All of them."""
        lists = (value for value in self._refs.values() if isinstance(value, list) and value)
        paths = {value[0] for value in lists if isinstance(value[0], str)}
        try:
            return set(map(self._expanded, paths))
        except ValueError as error:
            raise FormatError(f"{self.where}: {error}") from None
