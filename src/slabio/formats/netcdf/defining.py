"""A classic header with further variables and attributes, and its bytes."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from slabio.formats.base import Plan
from slabio.formats.netcdf.header import (
    ATTRIBUTES,
    DIMENSIONS,
    MOST_AXES,
    TYPES,
    VARIABLES,
    Header,
    Variable,
    padded,
    types_of,
    widths_of,
)
from slabio.geometry.index import Array
from slabio.schema import Attrs, Schema

REMEDY = "slabio.convert makes a netCDF-4 copy, which has no such limit"
_LEGAL_NAME = re.compile(r"[\w\x80-\U0010ffff]([^\x00-\x1f/\x7f]*[^\x00-\x20/\x7f])?")


def extended(header: Header, plan: Plan, path: str) -> Header:
    """With the plan's new variables and attributes; `header` itself if there are none."""
    if groups := [g for g, a in plan.groups.items() if g] + [n for n in plan.created if "/" in n]:
        raise ValueError(f"{path}: classic netCDF has no groups for {groups[0]!r}; {REMEDY}")
    attrs = _stored_attrs(plan.groups.get("", {}), header.version, path)
    attrs = {name: new for name, new in attrs.items() if not _same(header.attrs.get(name), new)}
    if not attrs and not plan.created:
        return header
    header = replace(header, attrs={**header.attrs, **attrs})
    for name, schema in plan.created.items():
        header = _with_variable(header, name, schema, f"{path}: {name}")
    return header


def _same(old: Array | None, new: Array) -> bool:
    if old is None or old.dtype != new.dtype:
        return False
    ending = b"\0" if new.dtype.kind == "S" else b""
    return old.tobytes().rstrip(ending) == new.tobytes().rstrip(ending)


def _with_variable(header: Header, name: str, schema: Schema, what: str) -> Header:
    dtype = schema.dtype.newbyteorder(">")
    if dtype not in types_of(header.version):
        raise TypeError(
            f"{what}: CDF-{header.version} has no type for {schema.dtype}; cast the values, or "
            f"use netCDF-4: {REMEDY}"
        )
    if schema.chunks is not None or schema.compression not in (None, "none"):
        raise ValueError(f"{what}: classic netCDF has neither chunks nor compression; {REMEDY}")
    if schema.ndim > MOST_AXES:
        raise ValueError(f"{what} has {schema.ndim} axes, and the limit is {MOST_AXES}")
    dims, records = dict(header.dims), header.records
    for axis, (dim, length) in enumerate(zip(schema.dims, schema.shape, strict=True)):
        if dim not in dims:
            dims[_legal(dim, what)] = 0 if dim in schema.unlimited else length
        if not dims[dim] and (axis or list(dims.values()).count(0) > 1):
            raise ValueError(
                f"{what}: classic netCDF has one unlimited dimension, which comes first, so "
                f"{dim!r} cannot be unlimited or empty here; {REMEDY}"
            )
        if not dims[dim] and not header.record_variables:
            records = length
        if length != (known := dims[dim] or records):
            raise ValueError(f"{what}: the dimension {dim!r} has length {known}, not {length}")
    attrs = _stored_attrs(schema.attrs, header.version, what)
    variable = Variable(schema.dims, tuple(dims[dim] for dim in schema.dims), attrs, dtype, 0)
    variables = {**header.variables, _legal(name, what): variable}
    return replace(header, records=records, dims=dims, variables=variables)


def _legal(name: Any, what: str) -> str:
    if (
        not isinstance(name, str)
        or not _LEGAL_NAME.fullmatch(name)
        or not unicodedata.is_normalized("NFC", name)
        or len(name.encode()) > 255
    ):
        raise ValueError(f"{what}: netCDF does not allow the name {name!r}")
    return name


def _stored_attrs(attrs: Attrs, version: int, what: str) -> dict[str, Array]:
    return {
        _legal(name, what): _stored(value, version, f"{what}: the attribute {name!r}")
        for name, value in attrs.items()
    }


def _stored(value: Any, version: int, what: str) -> Array:
    if value is None or isinstance(value, Mapping):
        value = json.dumps(value, ensure_ascii=False)
    if isinstance(value, str | bytes):
        return np.frombuffer(value.encode() if isinstance(value, str) else value, "S1")
    try:
        values = np.asarray(value)
    except ValueError as error:
        raise TypeError(f"{what} cannot be stored: {error}") from None
    if values.dtype.kind == "b":
        values = values.astype(np.int8)
    # Python's integers have no width of their own to lose.
    if values.dtype == np.int64 and version != 5 and np.all(values == values.astype(np.int32)):
        values = values.astype(np.int32)
    dtype = values.dtype.newbyteorder(">") if values.dtype.kind in "iuf" else None
    if dtype is None or dtype not in types_of(version) or values.ndim > 1:
        raise TypeError(f"{what} cannot be stored in CDF-{version}: it is {value!r:.60}; {REMEDY}")
    return values.astype(dtype).reshape(-1)


def packed(header: Header, path: str) -> Header:
    """With the variables one after another behind the header, as far as the version can."""
    count, offset = widths_of(header.version)
    # Only the last variable may be too large for the field that holds its size.
    largest = 2**31 - 4 if header.version == 1 else 2 ** (8 * count) - 4
    if (longest := max(header.dims.values(), default=0)) > largest:
        raise ValueError(f"{path}: CDF-{header.version} has no length of {longest}; {REMEDY}")
    at, variables = len(encoded(header)), dict(header.variables)
    in_order = sorted(variables, key=lambda name: variables[name].has_records)
    for name in in_order:
        variable = variables[name] = replace(variables[name], begin=at)
        if at >= 2 ** (8 * offset - 1) or (variable.size > largest and name != in_order[-1]):
            raise ValueError(f"{path}: with {name!r} it outgrows CDF-{header.version}; {REMEDY}")
        at += padded(variable.size)
    return replace(header, variables=variables, is_streaming=False)


def encoded_records(header: Header, path: str) -> bytes:
    """The field that follows the signature."""
    width = widths_of(header.version)[0]
    if header.records >= 256**width - 1:
        raise ValueError(f"{path}: CDF-{header.version} cannot count {header.records} records")
    return header.records.to_bytes(width)


def encoded(header: Header) -> bytes:
    """The header, with no records counted yet."""
    width, offset_width = widths_of(header.version)
    numbers = {dim: number for number, dim in enumerate(header.dims)}

    def count(value: int) -> bytes:
        return value.to_bytes(width)

    def counted(values: int, data: bytes) -> bytes:
        return count(values) + data.ljust(padded(len(data)), b"\0")

    def listed(tag: int, items: Mapping[str, bytes]) -> bytes:
        named = (counted(len(key := name.encode()), key) + item for name, item in items.items())
        return b"".join([(tag if items else 0).to_bytes(4), count(len(items)), *named])

    def typed(dtype: np.dtype[Any]) -> bytes:
        return (TYPES.index(dtype) + 1).to_bytes(4)

    def attributes(attrs: Mapping[str, Array]) -> bytes:
        items = {name: typed(v.dtype) + counted(len(v), v.tobytes()) for name, v in attrs.items()}
        return listed(ATTRIBUTES, items)

    def described(variable: Variable) -> bytes:
        return b"".join(
            [
                count(len(variable.dims)),
                *(count(numbers[dim]) for dim in variable.dims),
                attributes(variable.attrs),
                typed(variable.dtype),
                count(min(padded(variable.size), 256**width - 1)),
                variable.begin.to_bytes(offset_width),
            ]
        )

    return b"".join(
        [
            b"CDF" + bytes([header.version]) + count(0),
            listed(DIMENSIONS, {dim: count(length) for dim, length in header.dims.items()}),
            attributes(header.attrs),
            listed(VARIABLES, {name: described(v) for name, v in header.variables.items()}),
        ]
    )
