"""Adding variables and attributes to a classic netCDF header, and encoding it."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from slabio.file_formats.base import Plan
from slabio.file_formats.netcdf.classic_model import ClassicModel
from slabio.file_formats.netcdf.header import (
    ATTRIBUTES,
    DIMENSIONS,
    MOST_AXES,
    TYPES,
    VARIABLES,
    Header,
    HeaderVariable,
    padded,
    types_of,
    widths_of,
)
from slabio.file_formats.netcdf.names import check_names
from slabio.geometry.index import Array
from slabio.schema import Schema

_REMEDY = 'save or convert with netcdf_format="netcdf4", which has no such limit'
_LARGER = 'save or convert with netcdf_format="cdf5" or "netcdf4", which have no such limit'


def extended(header: Header, plan: Plan, path: str) -> Header:
    """Return `header` with the plan's new variables and attributes.

    Without any, the same object.
    """
    model = ClassicModel(f"CDF-{header.version}", types_of(header.version), _REMEDY)
    model.check(plan, path)
    check_names(plan, path)
    attrs = model.stored_attrs(plan.groups.get("", {}), path)
    attrs = {name: new for name, new in attrs.items() if not _same(header.attrs.get(name), new)}
    if not attrs and not plan.created:
        return header
    dims, variables = dict(header.dims), dict(header.variables)
    records = header.records if header.record_variables else None
    unlimited = _unlimited_dims(header, plan, path)
    for name, schema in plan.created.items():
        what = f"{path}: {name}"
        _check_storage(schema, plan.options_of(name), what)
        for axis, (dim, length) in enumerate(zip(schema.dims, schema.shape, strict=True)):
            if not dims.setdefault(dim, 0 if dim in unlimited else length):
                if axis or list(dims.values()).count(0) > 1:
                    raise model.not_unlimited(dim, what)
                records = length if records is None else records
            if length != (known := dims[dim] or records):
                raise ValueError(f"{what}: the dimension {dim!r} has length {known}, not {length}")
        lengths = tuple(dims[dim] for dim in schema.dims)
        stored = model.stored_attrs(schema.attrs, what)
        variables[name] = HeaderVariable(
            schema.dims, lengths, stored, schema.dtype.newbyteorder(">"), 0
        )
    records = header.records if records is None else records
    attrs = {**header.attrs, **attrs}
    return replace(header, records=records, dims=dims, attrs=attrs, variables=variables)


def _same(old: Array | None, new: Array) -> bool:
    if old is None or old.dtype != new.dtype:
        return False
    ending = b"\0" if new.dtype.kind == "S" else b""
    return old.tobytes().rstrip(ending) == new.tobytes().rstrip(ending)


def _unlimited_dims(header: Header, plan: Plan, path: str) -> set[str]:
    """Return the new dimensions to make unlimited.

    Those that the call asks for must be unlimited. One that is merely unlimited in the data's
    source gets a fixed length, with a warning, if the format does not allow it.
    """
    schemas = plan.created.values()
    new = {
        dim: length
        for schema in schemas
        for dim, length in zip(schema.dims, schema.shape, strict=True)
        if dim not in header.dims
    }
    unlimited = {dim for dim, length in new.items() if dim in plan.growing or not length}
    inherited = {dim for schema in schemas for dim in schema.unlimited} - unlimited
    inner = {dim for schema in schemas for dim in schema.dims[1:]}
    for dim in (dim for dim in new if dim in inherited):
        if unlimited or header.record_dim or dim in inner:
            warnings.warn(
                f"{path}: {dim!r} gets a fixed length, because CDF-{header.version} has only one "
                "unlimited dimension, which must be the first of its variables",
                stacklevel=2,
            )
        else:
            unlimited.add(dim)
    return unlimited


def _check_storage(schema: Schema, options: Mapping[str, Any], what: str) -> None:
    if schema.chunks is not None or schema.compression not in (None, "none"):
        raise ValueError(f"{what}: classic netCDF has neither chunks nor compression; {_REMEDY}")
    for option in ("shuffle", "fletcher32"):
        if options.get(option):
            raise ValueError(f"{what}: classic netCDF has no filter such as {option}; {_REMEDY}")
    if schema.ndim > MOST_AXES:
        raise ValueError(f"{what} has {schema.ndim} axes, and the limit is {MOST_AXES}")


def packed(header: Header, path: str) -> Header:
    """Return `header` with offsets that place its variables back to back after it.

    Raise `ValueError` if the offsets or sizes exceed what the version can store.
    """
    count, offset = widths_of(header.version)
    # Only the last variable may be too large for the field that holds its size.
    largest = 2**31 - 4 if header.version == 1 else 2 ** (8 * count) - 4
    if (longest := max(header.dims.values(), default=0)) > largest:
        raise ValueError(f"{path}: CDF-{header.version} has no length of {longest}; {_LARGER}")
    at, variables = len(encoded(header)), dict(header.variables)
    in_order = sorted(variables, key=lambda name: variables[name].has_records)
    for name in in_order:
        variable = variables[name] = replace(variables[name], begin=at)
        if at >= 2 ** (8 * offset - 1) or (variable.size > largest and name != in_order[-1]):
            raise ValueError(f"{path}: with {name!r} it outgrows CDF-{header.version}; {_LARGER}")
        at += padded(variable.size)
    return replace(header, variables=variables, is_streaming=False)


def encoded_records(header: Header, path: str) -> bytes:
    """Return the bytes of the record count, which follows the signature."""
    width = widths_of(header.version)[0]
    if header.records >= 256**width - 1:
        raise ValueError(f"{path}: CDF-{header.version} cannot count {header.records} records")
    return header.records.to_bytes(width)


def encoded(header: Header) -> bytes:
    """Return the bytes of the header, with a record count of zero."""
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

    def described(variable: HeaderVariable) -> bytes:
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
