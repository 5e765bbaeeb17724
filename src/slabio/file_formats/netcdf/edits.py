"""Editing the header of a classic netCDF file: in place if the values can stay where they are."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from slabio.engine.commit.transaction import Stage
from slabio.engine.storage.files import FileRef
from slabio.engine.storage.output import OutputFile
from slabio.file_formats.edits import Edit, check_deletions
from slabio.file_formats.netcdf.classic import Header, read_header
from slabio.file_formats.netcdf.classic_writer import (
    copy_values,
    encoded,
    encoded_records,
    packed,
    pad,
)
from slabio.file_formats.netcdf.model import ClassicModel, check_name
from slabio.geometry.index import Array
from slabio.structs import replace

_SPARE_BYTES = 4096
"""The space that a rewritten file gets after its header, so that later edits fit."""


def apply(stage: Stage, edit: Edit) -> None:
    path, source = stage.path, FileRef.of(stage.path)
    old = read_header(source)
    new = _edited(old, edit, path)
    space = min((variable.begin for variable in new.variables.values()), default=0)
    # Records hold a step of every record variable, so dropping one moves all the others.
    if len(encoded(new)) <= space and len(new.record_variables) == len(old.record_variables):
        with OutputFile(stage.in_place()) as file:
            file.write(_with_count(new, path).ljust(min(len(encoded(old)), space), b"\0"), 0)
        return
    spacious = replace(new, attrs={**new.attrs, "": np.zeros(_SPARE_BYTES, "S1")})
    new = replace(packed(spacious, path), attrs=new.attrs)
    # No variable can have a slash in its name, so the dropped ones match none of the new header.
    keys = [edit.names.get(name, name) or f"/{name}" for name in old.variables]
    old = replace(old, variables=dict(zip(keys, old.variables.values(), strict=True)))
    with OutputFile(stage.new_file()) as file, source.open() as reader:
        file.truncate(max((variable.begin for variable in new.variables.values()), default=0))
        file.write(_with_count(new, path), 0)
        copy_values(reader, old, file, new)
        pad(file, new, None)
    source.check()


def _with_count(header: Header, path: str) -> bytes:
    data, count = encoded(header), encoded_records(header, path)
    return (
        data[:4] + (b"\xff" * len(count) if header.is_streaming else count) + data[4 + len(count) :]
    )


def _edited(header: Header, edit: Edit, path: str) -> Header:
    """Return the header after the edit, with the offsets that it had."""
    model = ClassicModel(f"CDF-{header.version}", header.version, "give text or numbers")

    def attrs_of(name: str, old: Mapping[str, Array]) -> dict[str, Array]:
        changes, what = edit.attrs.get(name, {}), f"{path}: /{name}"
        check_deletions(changes, old, what)
        given = {key: value for key, value in changes.items() if value is not None}
        for key in given:
            check_name(key, what)
        kept = {key: value for key, value in old.items() if key in given or key not in changes}
        return kept | model.stored_attrs(given, what)

    for name in filter(None, edit.names.values()):
        check_name(name, path)
    renamed = {dim: edit.dims[dim][0] for dim in edit.dims if header.variables[dim].dims == (dim,)}
    dims = {renamed.get(dim, dim): length for dim, length in header.dims.items()}
    if len(dims) < len(header.dims):
        taken = min(set(renamed.values()) & (header.dims.keys() - renamed.keys()))
        raise ValueError(f"{path} already has a dimension named {taken!r}")
    variables = {
        new: replace(
            v, dims=tuple(renamed.get(d, d) for d in v.dims), attrs=attrs_of(name, v.attrs)
        )
        for name, v in header.variables.items()
        if (new := edit.names.get(name, name))
    }
    return replace(header, dims=dims, attrs=attrs_of("", header.attrs), variables=variables)
