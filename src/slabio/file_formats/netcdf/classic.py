"""The catalog of a classic netCDF file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from slabio.engine.source import Source
from slabio.engine.storage.files import FileRef
from slabio.engine.storage.ranges import File
from slabio.engine.strided.source import RawSource
from slabio.file_formats.base import Catalog
from slabio.file_formats.conventions import bounds_of, coordinates_of
from slabio.file_formats.netcdf.header import SIGNATURES, read_header
from slabio.geometry.index import Array
from slabio.schema import Schema, native


def has_signature(file: File) -> bool:
    with file.open() as reader:
        return reader.read(0, min(4, file.size)) in SIGNATURES


def is_classic(path: str) -> bool:
    return has_signature(FileRef.of(path))


def inspect(file: File, wanted: str | None) -> Catalog:
    header = read_header(file)
    found: dict[str, Source] = {}

    def describe(name: str) -> Schema | None:
        if name not in found and (variable := header.variables.get(name)) is not None:
            layout = header.layout(variable)
            schema = Schema(
                layout.grid.shape,
                native(variable.dtype),
                variable.dims,
                plain_attrs(variable.attrs),
                unlimited=frozenset(variable.dims[: variable.has_records]),
            )
            found[name] = RawSource(schema, file, layout)
        return found[name].schema if name in found else None

    variables: dict[str, Source] = {}
    names = [wanted] if wanted is not None and wanted in header.variables else [*header.variables]
    for name in names:
        if name not in variables and (schema := describe(name)) is not None:
            variables[name] = found[name]
            variables[name].schema = coordinates_of(name, schema, describe)
            names += [*variables[name].schema.coords, *bounds_of(name, schema)]
    details = {"version": f"CDF-{header.version}"}
    return Catalog(
        variables, {"": plain_attrs(header.attrs)}, details=details, version=header.version
    )


def plain_attrs(stored: Mapping[str, Array]) -> dict[str, Any]:
    """Convert stored attributes: text to `str`, one number to a scalar, several to an array."""
    return {name: _plain(name, values) for name, values in stored.items()}


def _plain(name: str, values: Array) -> Any:
    if values.dtype.kind != "S":
        return values[0] if len(values) == 1 else values.astype(native(values.dtype))
    data = values.tobytes()
    if name == "_FillValue":
        return data
    try:
        return data.decode().replace("\0", "")
    except UnicodeDecodeError:
        return data.rstrip(b"\0")
