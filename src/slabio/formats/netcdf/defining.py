"""A classic header with further variables and attributes, and its bytes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from slabio.formats.base import Plan
from slabio.formats.netcdf.classic_model import ClassicModel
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
from slabio.formats.netcdf.names import check_names
from slabio.geometry.index import Array
from slabio.schema import Schema

REMEDY = "slabio.convert makes a netCDF-4 copy, which has no such limit"


def extended(header: Header, plan: Plan, path: str) -> Header:
    """`header` with the plan's new variables and attributes, or itself if there are none."""
    model = ClassicModel(f"CDF-{header.version}", types_of(header.version), REMEDY)
    model.check(plan, path)
    check_names(plan, path)
    attrs = model.stored_attrs(plan.groups.get("", {}), path)
    attrs = {name: new for name, new in attrs.items() if not _same(header.attrs.get(name), new)}
    if not attrs and not plan.created:
        return header
    header = replace(header, attrs={**header.attrs, **attrs})
    for name, schema in plan.created.items():
        header = _with_variable(header, name, schema, model, f"{path}: {name}")
    return header


def _same(old: Array | None, new: Array) -> bool:
    if old is None or old.dtype != new.dtype:
        return False
    ending = b"\0" if new.dtype.kind == "S" else b""
    return old.tobytes().rstrip(ending) == new.tobytes().rstrip(ending)


def _with_variable(
    header: Header, name: str, schema: Schema, model: ClassicModel, what: str
) -> Header:
    if schema.chunks is not None or schema.compression not in (None, "none"):
        raise ValueError(f"{what}: classic netCDF has neither chunks nor compression; {REMEDY}")
    if schema.ndim > MOST_AXES:
        raise ValueError(f"{what} has {schema.ndim} axes, and the limit is {MOST_AXES}")
    dims, records = dict(header.dims), header.records
    for axis, (dim, length) in enumerate(zip(schema.dims, schema.shape, strict=True)):
        if dim not in dims:
            dims[dim] = 0 if dim in schema.unlimited else length
        if not dims[dim] and (axis or list(dims.values()).count(0) > 1):
            raise model.not_unlimited(dim, what)
        if not dims[dim] and not header.record_variables:
            records = length
        if length != (known := dims[dim] or records):
            raise ValueError(f"{what}: the dimension {dim!r} has length {known}, not {length}")
    attrs, dtype = model.stored_attrs(schema.attrs, what), schema.dtype.newbyteorder(">")
    variable = Variable(schema.dims, tuple(dims[dim] for dim in schema.dims), attrs, dtype, 0)
    variables = {**header.variables, name: variable}
    return replace(header, records=records, dims=dims, variables=variables)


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
