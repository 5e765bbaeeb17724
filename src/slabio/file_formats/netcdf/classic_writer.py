"""Writing a classic netCDF file: a new one, in place, or as a copy where its header grows."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from slabio.cf.missing import DEFAULT_FILLS
from slabio.engine.commit.transaction import Stage
from slabio.engine.sink import Sink
from slabio.engine.storage.files import FileRef, Reader
from slabio.engine.storage.output import OutputFile
from slabio.engine.strided.sink import RawSink, Records
from slabio.file_formats.base import MOST_STEPS, FileWriter, Plan
from slabio.file_formats.netcdf.classic import (
    ATTRIBUTES,
    DIMENSIONS,
    MOST_AXES,
    TYPES,
    VARIABLES,
    Header,
    HeaderVariable,
    padded,
    plain_attrs,
    read_header,
    widths_of,
)
from slabio.file_formats.netcdf.model import ClassicModel, check_names
from slabio.geometry.index import Array, Shape, as_array, lengths
from slabio.schema import Schema
from slabio.structs import replace

_PIECE = 2**22
"""The most bytes that are copied or filled with one call."""
_COUNT_AT = 4
"""The offset of the record count in the header."""


class ClassicWriter(FileWriter):
    def __init__(self, stage: Stage, plan: Plan, version: int) -> None:
        self._plan, self._path = plan, stage.path
        self._file = None if plan.existing is None else FileRef.of(stage.path)
        old = Header(version, 0, {}, {}, {}) if self._file is None else read_header(self._file)
        self._old = old
        new = extended(old, plan, self._path)
        if plan.origin is not None:
            new = _like_source(new, plan)
        records = self._records(new)
        self._is_rewritten = (
            self._file is None or new is not old or (records > old.records and not _can_grow(old))
        )
        new = replace(new, records=records)
        self._new = packed(new, self._path) if self._is_rewritten else new
        encoded_records(self._new, self._path)  # It refuses too many records.
        self._padded = 0
        self._output = stage.new_file() if self._is_rewritten else stage.in_place()

    def lay_out(self) -> Mapping[str, Sink]:
        old, new = self._old, self._new
        if self._is_rewritten or new.records > old.records:
            with OutputFile(self._output) as file:
                start = min(file.size(), _end(new))
                file.allocate(start, _end(new) - start)
                if self._is_rewritten:
                    file.write(encoded(new), 0)
                if self._is_rewritten and self._file is not None:
                    with self._file.open() as reader:
                        copy_values(reader, old, file, new)
                pad(file, new, None if self._is_rewritten else old.records, old.records)
                for name, variable in new.variables.items():
                    for offset in self._unwritten(name, variable):
                        _fill(file, variable, offset)
        self._padded = new.records
        reach = replace(new, records=MOST_STEPS) if self._plan.stepping else new
        records, written = _short_records(new), (*self._plan.created, *self._plan.changed)
        return {
            name: RawSink(self._output, reach.layout(v), records if v.has_records else None)
            for name, v in ((name, new.variables[name]) for name in written)
        }

    def extend(self, name: str, shape: Shape) -> None:
        if shape[0] > self._new.records:
            self._new = replace(self._new, records=shape[0])

    def finish(self) -> None:
        """Write the record count.

        It comes last, so that no reader sees a record before its data.
        """
        new = self._new
        if self._is_rewritten or new.records != self._old.records:
            with OutputFile(self._output) as file:
                if new.records > self._padded:
                    pad(file, new, self._padded)
                file.write(encoded_records(new, self._path), _COUNT_AT)

    def free_space(self) -> None:
        if _can_grow(self._new):
            os.truncate(self._path, _end(self._new))

    def _unwritten(self, name: str, variable: HeaderVariable) -> list[int]:
        """Return the offsets to fill: of the variable or its new records, if partly unwritten."""
        created, change = self._plan.created.get(name), self._plan.changed.get(name)
        if not variable.has_records:
            in_part = created and change and lengths(change.target) != change.shape
            return [variable.begin] if in_part else []
        written: Any = range(created.shape[0] if created and not change else 0)
        if change and lengths(change.target)[1:] == change.shape[1:]:
            written = change.target[0]
        records = np.arange(0 if created else self._old.records, self._new.records)
        gaps = np.setdiff1d(records, as_array(written), assume_unique=True)
        return [variable.begin + int(record) * self._new.record_size for record in gaps]

    def _records(self, header: Header) -> int:
        """Return the number of records after the save; only the record dimension may grow."""
        counts = []
        for name, change in self._plan.changed.items():
            variable = header.variables[name]
            if variable.has_records:
                counts.append(change.shape[0])
            for dim, length, wanted in zip(
                variable.dims, variable.lengths, change.shape, strict=True
            ):
                if length not in (0, wanted):
                    offer = f"only {header.record_dim!r}" if header.record_dim else "no dimension"
                    raise ValueError(
                        f"{self._path}: {name!r} cannot grow along {dim!r}; in this classic "
                        f"netCDF file {offer} is unlimited"
                    )
        return max(counts, default=header.records)


def _can_grow(header: Header) -> bool:
    """Tell whether records can be appended in place, where readers ignore them until counted.

    SciPy stores scalars behind the records, and gives variables without records no space.
    """
    fixed = [variable for variable in header.variables.values() if not variable.has_records]
    at = max([len(encoded(header)), *(v.begin + v.size for v in fixed)])
    for variable in sorted(header.record_variables, key=lambda v: v.begin):
        if variable.begin < at or variable.begin - header.first_record >= header.record_size:
            return False
        at = variable.begin + header.stored_size(variable)
    return not header.is_streaming and at == header.first_record + header.record_size


def _end(header: Header) -> int:
    """Return the size of a file with this header."""
    if header.record_variables:
        return header.first_record + header.records * header.record_size
    return max((v.begin + header.stored_size(v) for v in header.variables.values()), default=0)


def copy_values(reader: Reader, old: Header, file: OutputFile, new: Header) -> None:
    """Copy every variable's values from the layout of the header `old` to that of `new`."""

    def copy(source: int, target: int, size: int) -> None:
        for at in range(0, size, _PIECE):
            file.write(reader.read(source + at, min(_PIECE, size - at)), target + at)

    slabs = []
    for name, variable in old.variables.items():
        if name not in new.variables:
            continue
        if variable.has_records:
            slabs.append((variable.begin, new.variables[name].begin, variable.size))
        else:
            copy(variable.begin, new.variables[name].begin, variable.size)
    if not slabs:
        return
    together = _PIECE // max(old.record_size, new.record_size)
    for first in range(0, old.records, together or 1):
        before, after = first * old.record_size, first * new.record_size
        if not together:
            for source, target, size in slabs:
                copy(source + before, target + after, size)
            continue
        # Small records are rearranged in memory, many at a time.
        count = min(together, old.records - first)
        theirs, ours = (np.zeros((count, header.record_size), np.uint8) for header in (old, new))
        unused = old.first_record + old.record_size - max(at + size for at, _, size in slabs)
        reader.read_into(theirs.reshape(-1)[: theirs.size - unused], old.first_record + before)
        for source, target, size in slabs:
            source, target = source - old.first_record, target - new.first_record
            ours[:, target : target + size] = theirs[:, source : source + size]
        file.write(ours.reshape(-1), new.first_record + after)


def _short_records(header: Header) -> Records | None:
    """Describe the records, unless they are long or do not follow one another."""
    variables = header.record_variables
    if not variables or header.record_size > _PIECE or not _can_grow(header):
        return None
    blank = bytearray(header.record_size)
    for variable in variables:
        if header.stored_size(variable) > variable.size:
            end, padding = variable.begin - header.first_record + variable.size, _padding(variable)
            blank[end : end + len(padding)] = padding
    return Records(header.first_record, bytes(blank), len(variables))


def pad(
    file: OutputFile, header: Header, first_record: int | None, first_empty: int | None = None
) -> None:
    """Write the fill value into the padding of each variable: all, or from `first_record` on.

    The records from `first_empty` on hold no value yet, so short ones are written whole.
    """
    padded_ones = [v for v in header.variables.values() if header.stored_size(v) > v.size]
    stop, records = header.records, _short_records(header)
    if records and first_empty is not None and any(v.has_records for v in padded_ones):
        # Writes over old bytes, such as a killed append leaves, are made later and in any order.
        beyond = -((records.offset - file.output.kept) // header.record_size)
        stop, together = min(max(first_empty, beyond), stop), _PIECE // header.record_size
        for first in range(stop, header.records, together):
            count = min(together, header.records - first)
            file.write(records.blank * count, records.offset + first * header.record_size)
    for variable in padded_ones:
        padding, end = _padding(variable), variable.begin + variable.size
        if variable.has_records:
            for record in range(first_record or 0, stop):
                file.write(padding, end + record * header.record_size)
        elif first_record is None:
            file.write(padding, end)


def _fill(file: OutputFile, variable: HeaderVariable, offset: int) -> None:
    cell = _fill_value(variable)
    piece = cell * (min(_PIECE, variable.size) // len(cell))
    for at in range(0, variable.size, _PIECE):
        file.write(piece[: variable.size - at], offset + at)


def _padding(variable: HeaderVariable) -> bytes:
    return (_fill_value(variable) * 3)[: padded(variable.size) - variable.size]


def _fill_value(variable: HeaderVariable) -> bytes:
    fill = variable.attrs.get("_FillValue")
    if fill is None or fill.dtype != variable.dtype or len(fill) != 1:
        fill = np.array([DEFAULT_FILLS[variable.dtype.str[1:]]], variable.dtype)
    return bytes(fill.tobytes())


_REMEDY = 'save or convert with netcdf_format="netcdf4", which has no such limit'
_LARGER = 'save or convert with netcdf_format="cdf5" or "netcdf4", which have no such limit'


def extended(header: Header, plan: Plan, path: str) -> Header:
    """Return `header` with the plan's new variables and attributes.

    Without any, the same object.
    """
    model = ClassicModel(f"CDF-{header.version}", header.version, _REMEDY)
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


def _like_source(header: Header, plan: Plan) -> Header:
    """Return the header of a copy with its source's order, unused dimensions and exact text."""
    from slabio.file_formats.netcdf.dimensions import inherited_outline  # It imports h5py.

    inherited, order = inherited_outline(plan)
    dims: dict[str, int] = {}
    for dim, (length, grows) in inherited.items():
        is_free = 0 not in (*dims.values(), *header.dims.values())
        if dim in header.dims or length or is_free:
            dims[dim] = header.dims.get(dim, 0 if grows and is_free else length)
    variables = {name: header.variables[name] for name in order if name in header.variables}
    header = replace(
        header, dims=dims | dict(header.dims), variables=variables | dict(header.variables)
    )
    if plan.origin is None or plan.origin.file is None or plan.origin.version is None:
        return header
    source = read_header(plan.origin.file)

    def exact(attrs: Mapping[str, Array], old: Mapping[str, Array]) -> dict[str, Array]:
        """Give text back the null bytes that reading it has removed."""
        texts = {key: value for key, value in old.items() if value.dtype.kind == "S"}
        was, now = plain_attrs(texts), plain_attrs(attrs)
        same = [key for key in texts if isinstance(now.get(key), str | bytes)]
        return {**attrs, **{key: texts[key] for key in same if was[key] == now[key]}}

    variables = {
        name: replace(v, attrs=exact(v.attrs, source.variables[name].attrs))
        if name in source.variables
        else v
        for name, v in header.variables.items()
    }
    return replace(header, attrs=exact(header.attrs, source.attrs), variables=variables)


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
