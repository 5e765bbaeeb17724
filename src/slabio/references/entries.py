"""The entries of an index: for each variable, references to its chunks or a copy of its values.

Values are copied where that spares a reader many requests, as for a dimension's coordinate, and
where they are few and have no usable addresses, as for text.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numcodecs
import numpy as np

from slabio.cf.missing import default_fill, implied_marker, markers_of
from slabio.cf.references import data_variables, with_listed_coordinates
from slabio.engine.composite import Component
from slabio.engine.source import MemorySource, Source, read
from slabio.file_formats.base import Catalog
from slabio.file_formats.kerchunk.tables import (
    COPIED,
    IndexContents,
    IndexedArray,
    notes_on,
    write,
)
from slabio.file_formats.zarr.definition import check_name, define
from slabio.file_formats.zarr.metadata import DIMENSIONS, FILL, to_json
from slabio.file_formats.zarr.nodes import Json, Node, parents
from slabio.file_formats.zarr.source import ZarrArray
from slabio.geometry.index import Array
from slabio.loading.request import Request, find_variable
from slabio.references.addresses import (
    Addresses,
    Indexed,
    InexpressibleError,
    addresses_of,
    has_addresses,
    stored_parts,
)
from slabio.schema import Schema, group_of, leaf_of
from slabio.structs import dataclass, replace
from slabio.views.labelled import relabelled

_MOST_COPIED = 16 * 2**20
"""The bytes of one variable that an index may hold itself."""
_COMPACT = 2**16
"""HDF5 may keep a dataset of up to this many bytes within its header."""
_WORTH_COMPRESSING = 1024
_NAMED_IN_AN_ERROR = 10


def entry_of(name: str, source: Source, is_data: bool, label: str) -> IndexedArray:
    """Return a variable's entry, or raise `InexpressibleError`. `label` names the whole source."""
    schema = source.schema
    try:
        check_name(name, 2, label)
        node = _node(schema, label)
    except (TypeError, ValueError) as error:
        raise InexpressibleError(str(error)) from None
    if not math.prod(schema.shape):
        return IndexedArray(node, [], np.empty((0, 4), np.int64))
    is_small = schema.nbytes <= _MOST_COPIED
    is_label = isinstance(source, MemorySource) or schema.dims in ((), (leaf_of(name),))
    # A join reads such coordinates and bounds, and an index that grows must spare its old files.
    is_label |= not is_data and schema.shape[1:] in ((), (2,))
    if is_small and (is_label or schema.dtype.hasobject):
        return _copied(node, source, label)
    fills: list[Any] = []
    parts = stored_parts(source, fills)
    lacking = [part for part in parts if not has_addresses(part)]
    try:
        if lacking or not parts:
            raise _no_addresses(lacking, label)
        found = addresses_of(parts, schema.shape)
        earlier = [part.source for part in parts if isinstance(part.source, Indexed)]
        marks = {path: mark for one in earlier for path, mark in one.marks.items()}
        return replace(_referenced(schema, found, [*found.fills, *fills], label), marks=marks)
    except InexpressibleError:
        is_compact = lacking and all(part.source.schema.nbytes <= _COMPACT for part in lacking)
        if not (is_small and (not is_data or schema.ndim <= 1 or is_compact or not parts)):
            raise
    return _copied(node, source, label)


def _no_addresses(parts: Sequence[Component], label: str) -> InexpressibleError:
    source = parts[0].source if parts else None
    path = source.file.path if source and hasattr(source, "file") else label
    if source and source.schema.compression and not isinstance(source, ZarrArray):
        return InexpressibleError(
            f"Zarr has no codec for its filter {source.schema.compression} in {path}"
        )
    return InexpressibleError(
        f"its values do not lie as plain chunks in {path}, and are too many to be copied"
    )


def _node(schema: Schema, label: str, fill: Any = None) -> Node:
    """Define a Zarr array of one uncompressed chunk, with `fill` or else ``_FillValue`` as fill."""
    attrs = schema.attrs if fill is None else {**schema.attrs, FILL: fill}
    chunks = tuple(max(length, 1) for length in schema.shape)
    plain = replace(schema, attrs=attrs, chunks=None, compression="none", fill_value=None)
    node = define(plain, 2, None, None, label).with_fields(chunks=list(chunks))
    return replace(node, attrs={**node.attrs, DIMENSIONS: list(schema.dims)})


def _encoded(values: Any, codecs: Sequence[Json]) -> bytes:
    for config in codecs:
        values = numcodecs.get_codec(dict(config)).encode(values)
    return bytes(numcodecs.compat.ensure_bytes(values))


def _copied(node: Node, source: Source, label: str) -> IndexedArray:
    values = read(source).reshape(-1)
    if values.dtype.hasobject:
        try:
            data = _encoded(values, node.document["filters"])
        except (TypeError, ValueError) as error:
            raise InexpressibleError(f"its text in {label} is not UTF-8: {error}") from None
    else:
        data = values.astype(values.dtype.newbyteorder("<")).tobytes()
    if len(data) > _MOST_COPIED:
        raise InexpressibleError(f"its text in {label} is too much to be copied")
    if len(data) >= _WORTH_COMPRESSING:
        node = node.with_fields(compressor={"id": "zlib", "level": 4})
        data = _encoded(data, [node.document["compressor"]])
    return IndexedArray(node, [], np.array([[0, COPIED, 0, 0]]), data)


def _referenced(schema: Schema, found: Addresses, fills: Sequence[Any], label: str) -> IndexedArray:
    rows, copy, marker = found.rows, None, None
    if (fill := _foreign_fill(schema, fills, label)) is not None:
        # Zarr v2 has one value for both unwritten chunks and missing cells.
        count = math.prod(-(-n // c) for n, c in zip(schema.shape, found.chunks, strict=True))
        cells = np.full(math.prod(found.chunks), fill, found.dtype)
        copy = _encoded(cells, found.codecs)
        if len(copy) * (count - len(rows)) <= _MOST_COPIED:
            absent = np.setdiff1d(np.arange(count), rows[:, 0], assume_unique=True)
            rows = np.vstack([rows, np.outer(absent, [1, 0, 0, 0]) + np.array([0, COPIED, 0, 0])])
        elif FILL not in schema.attrs and (fill != fill or fill in markers_of(schema)):
            copy, marker = None, fill[()]
        else:
            raise InexpressibleError(
                f"its unwritten chunks in {label} read as {fill}, which is not its {FILL}"
            )
    node = _node(schema, label, marker).with_fields(
        chunks=list(found.chunks),
        dtype=found.dtype.descr if found.dtype.names else found.dtype.str,
        order=found.order,
        filters=found.codecs[:-1] or None,
        compressor=found.codecs[-1] if found.codecs else None,
    )
    return IndexedArray(node, found.files, rows[np.argsort(rows[:, 0])], copy)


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


@dataclass(frozen=True, eq=False)
class IndexDraft:
    """The variables to index. The ranks share them, and rank 0 gathers the entries."""

    label: str
    groups: Mapping[str, Mapping[str, object]]
    variables: Mapping[str, Source]
    data: frozenset[str]

    @classmethod
    def of(cls, catalog: Catalog, request: Request) -> IndexDraft:
        variables = dict(catalog.variables)
        data = data_variables(catalog)
        if request.name is not None and request.name not in variables:
            variables[request.name] = find_variable(catalog, request.name, request.label)[1]
            del variables[data[0]]
            data = [request.name]
        return cls(request.label, catalog.groups, _as_in_zarr(variables), frozenset(data))

    def entries(self, rank: int, ranks: int) -> dict[str, IndexedArray | str]:
        """For this rank's share of the variables, the entry or the reason why there is none."""
        found: dict[str, IndexedArray | str] = {}
        for name in list(self.variables)[rank::ranks]:
            try:
                found[name] = entry_of(name, self.variables[name], name in self.data, self.label)
            except InexpressibleError as error:
                found[name] = str(error)
        return found

    def write(
        self, shares: Sequence[Mapping[str, IndexedArray | str]], path: str, mode: str, skip: bool
    ) -> list[Sequence[str]]:
        """Write the index from the `entries` of all ranks, and return the warnings for each."""
        found = {name: entry for share in shares for name, entry in share.items()}
        reasons = {name: r for name in self.variables if isinstance(r := found[name], str)}
        warnings = refusals(reasons, skip)
        arrays = {n: entry for n in self.variables if not isinstance(entry := found[n], str)}
        if not arrays:
            raise ValueError(f"{self.label} has no variable that references can express")
        names = [*self.groups, *(above for name in arrays for above in parents(name))]
        groups = {
            name: replace(Node.group(2), attrs=to_json(self.groups.get(name, {}), self.label))
            for name in dict.fromkeys(["", *names])
        }
        schemas = {name: self.variables[name].schema for name in arrays}
        notes = notes_on(path, arrays.values(), schemas, self.groups)
        write(IndexContents(groups, arrays, notes), path, mode == "x")
        return [warnings] * len(shares)


def _as_in_zarr(variables: Mapping[str, Source]) -> dict[str, Source]:
    """Put coordinates and markers in attributes, and give each dimension's name one length."""
    lengths: dict[tuple[str, str], int] = {}
    result, schemas = {}, {name: source.schema for name, source in variables.items()}
    for name, source in variables.items():
        schema = with_listed_coordinates(name, schemas)
        dims = tuple(
            dim if lengths.setdefault((group_of(name), dim), n) == n else f"{dim}_{n}"
            for dim, n in zip(schema.dims, schema.shape, strict=True)
        )
        attrs, marker = schema.attrs, implied_marker(schema)
        if marker is not None and marker != default_fill(schema.dtype):
            attrs = {**attrs, FILL: marker}  # No other reader knows a marker such as ParFlow's.
        result[name] = relabelled(source, dims=dims, attrs=attrs)
    return result


def refusals(reasons: Mapping[str, str], skip: bool) -> Sequence[str]:
    """Warnings about the variables that are left out, or an error unless that is asked for."""
    if skip or not reasons:
        return [f"{name!r} is left out of the index: {reason}" for name, reason in reasons.items()]
    lines = [f"{name!r}: {reason}" for name, reason in reasons.items()]
    if (more := len(lines) - _NAMED_IN_AN_ERROR) > 0:
        lines[_NAMED_IN_AN_ERROR:] = [f"and {more} more"]
    raise ValueError(
        f"references cannot express {'; '.join(lines)}. "
        'Pass unsupported="skip" to index the rest, or convert the files'
    )
