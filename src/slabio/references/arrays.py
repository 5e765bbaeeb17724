"""The entry of one variable in an index: references to its chunks, or a copy of its values.

Values are copied where that spares a reader many requests, as for a dimension's coordinate, and
where they are few and have no usable addresses, as for text.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numcodecs
import numpy as np

from slabio.engine.source import MemorySource, Source, read
from slabio.engine.storage.ranges import File
from slabio.file_formats.kerchunk.contents import COPIED, IndexedArray
from slabio.file_formats.zarr.attributes import DIMENSIONS, FILL
from slabio.file_formats.zarr.defining import check_name, define
from slabio.file_formats.zarr.nodes import Json, Node
from slabio.geometry.index import Array
from slabio.references.addresses import Addresses, InexpressibleError, addresses_of, has_addresses
from slabio.references.pieces import Piece, stored_parts
from slabio.schema import Schema, leaf_of

MOST_COPIED = 16 * 2**20
"""The bytes of one variable that an index may hold itself."""
_COMPACT = 2**16
"""HDF5 may keep a dataset of up to this many bytes within its header."""
_WORTH_COMPRESSING = 1024


@dataclass(frozen=True, eq=False)
class Entry:
    array: IndexedArray
    files: Sequence[File] = ()
    warnings: tuple[str, ...] = ()


def entry_of(name: str, source: Source, is_data: bool, label: str) -> Entry:
    """Raises `InexpressibleError`. `label` names the source, for what is no one file's fault."""
    schema = source.schema
    try:
        check_name(name, 2, label)
        node = _node(schema, label)
    except (TypeError, ValueError) as error:
        raise InexpressibleError(str(error)) from None
    if not math.prod(schema.shape):
        return Entry(IndexedArray(node, [], np.empty((0, 4), np.int64)))
    is_small = schema.nbytes <= MOST_COPIED
    is_label = isinstance(source, MemorySource) or schema.dims in ((), (leaf_of(name),))
    if is_small and (is_label or schema.dtype.hasobject):
        return _copied(node, source, label)
    fills: list[Any] = []
    pieces = stored_parts(source, fills)
    lacking = [piece for piece in pieces if not has_addresses(piece)]
    try:
        if lacking or not pieces:
            raise _no_addresses(lacking, label)
        found = addresses_of(pieces, schema.shape)
        return _referenced(name, schema, found, [*found.fills, *fills], label)
    except InexpressibleError:
        is_compact = lacking and all(piece.source.schema.nbytes <= _COMPACT for piece in lacking)
        if not (is_small and (not is_data or schema.ndim <= 1 or is_compact or not pieces)):
            raise
    return _copied(node, source, label)


def _no_addresses(pieces: Sequence[Piece], label: str) -> InexpressibleError:
    source = pieces[0].source if pieces else None
    path = source.file.path if source and hasattr(source, "file") else label
    if source and source.schema.compression:
        return InexpressibleError(
            f"Zarr has no codec for its filter {source.schema.compression} in {path}"
        )
    return InexpressibleError(
        f"its values do not lie as plain chunks in {path}, and are too many to be copied"
    )


def _node(schema: Schema, label: str, fill: Any = None) -> Node:
    """With one uncompressed chunk. The fill value is `fill`, or else ``_FillValue``."""
    attrs = schema.attrs if fill is None else {**schema.attrs, FILL: fill}
    chunks = tuple(max(length, 1) for length in schema.shape)
    plain = replace(schema, attrs=attrs, chunks=None, compression="none", fill_value=None)
    node = define(plain, 2, None, None, label).with_fields(chunks=list(chunks))
    return replace(node, attrs={**node.attrs, DIMENSIONS: list(schema.dims)})


def _encoded(values: Any, codecs: Sequence[Json]) -> bytes:
    for config in codecs:
        values = numcodecs.get_codec(dict(config)).encode(values)
    return bytes(numcodecs.compat.ensure_bytes(values))


def _copied(node: Node, source: Source, label: str) -> Entry:
    values = read(source).reshape(-1)
    if values.dtype.hasobject:
        try:
            data = _encoded(values, node.document["filters"])
        except (TypeError, ValueError) as error:
            raise InexpressibleError(f"its text in {label} is not UTF-8: {error}") from None
    else:
        data = values.astype(values.dtype.newbyteorder("<")).tobytes()
    if len(data) > MOST_COPIED:
        raise InexpressibleError(f"its text in {label} is too much to be copied")
    if len(data) >= _WORTH_COMPRESSING:
        node = node.with_fields(compressor={"id": "zlib", "level": 4})
        data = _encoded(data, [node.document["compressor"]])
    return Entry(IndexedArray(node, [], np.array([[0, COPIED, 0, 0]]), data))


def _referenced(
    name: str, schema: Schema, found: Addresses, fills: Sequence[Any], label: str
) -> Entry:
    rows, copy, marker = found.rows, None, None
    warnings: tuple[str, ...] = ()
    if (fill := _foreign_fill(schema, fills, label)) is not None:
        # Zarr v2 has one value for both unwritten chunks and missing cells.
        count = math.prod(-(-n // c) for n, c in zip(schema.shape, found.chunks, strict=True))
        cells = np.full(math.prod(found.chunks), fill, found.dtype)
        copy = _encoded(cells, found.codecs)
        if len(copy) * (count - len(rows)) <= MOST_COPIED:
            absent = np.setdiff1d(np.arange(count), rows[:, 0], assume_unique=True)
            rows = np.vstack([rows, np.outer(absent, [1, 0, 0, 0]) + np.array([0, COPIED, 0, 0])])
        elif FILL in schema.attrs:
            raise InexpressibleError(
                f"its unwritten chunks in {label} read as {fill}, which is not its {FILL}"
            )
        else:
            copy, marker = None, fill[()]
            warnings = (f"{name} gets the {FILL} {fill}, which its unwritten chunks read as",)
    node = _node(schema, label, marker).with_fields(
        chunks=list(found.chunks),
        dtype=found.dtype.descr if found.dtype.names else found.dtype.str,
        order=found.order,
        filters=found.codecs[:-1] or None,
        compressor=found.codecs[-1] if found.codecs else None,
    )
    paths = [file.path for file in found.files]
    return Entry(
        IndexedArray(node, paths, rows[np.argsort(rows[:, 0])], copy), found.files, warnings
    )


def _foreign_fill(schema: Schema, fills: Sequence[Any], label: str) -> Array | None:
    """What unwritten chunks read as, unless a Zarr reader gives them that value by itself."""
    values = {(value := np.asarray(fill, schema.dtype)).tobytes(): value for fill in fills}
    if len(values) > 1:
        first, second, *_ = values.values()
        raise InexpressibleError(f"its unwritten cells in {label} read as {first} and as {second}")
    default = np.zeros((), schema.dtype)
    if FILL in schema.attrs:
        default[...] = np.ravel(schema.attrs[FILL])[0]
    values.pop(default.tobytes(), None)
    return next(iter(values.values()), None)
