"""Writing a classic netCDF file: a new one, in place, or as a copy where its header grows."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from slabio.engine.commit.staging import Stage
from slabio.engine.sink import Sink
from slabio.engine.storage.files import FileRef, Reader
from slabio.engine.storage.output import OutputFile
from slabio.engine.strided.sink import RawSink
from slabio.file_formats.base import MOST_STEPS, FileWriter, Plan
from slabio.file_formats.conventions import DEFAULT_FILLS
from slabio.file_formats.netcdf import defining
from slabio.file_formats.netcdf.header import Header, HeaderVariable, padded, read_header
from slabio.geometry.index import Shape, as_array, lengths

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
        new = defining.extended(old, plan, self._path)
        records = self._records(new)
        self._is_rewritten = (
            self._file is None or new is not old or (records > old.records and not _can_grow(old))
        )
        new = replace(new, records=records)
        self._new = defining.packed(new, self._path) if self._is_rewritten else new
        defining.encoded_records(self._new, self._path)  # It refuses too many records.
        self._padded = 0
        self._output = stage.new_file() if self._is_rewritten else stage.in_place()

    def lay_out(self) -> Mapping[str, Sink]:
        old, new = self._old, self._new
        if self._is_rewritten or new.records > old.records:
            with OutputFile(self._output) as file:
                start = min(file.size(), _end(new))
                file.allocate(start, _end(new) - start)
                if self._is_rewritten:
                    file.write(defining.encoded(new), 0)
                if self._is_rewritten and self._file is not None:
                    with self._file.open() as reader:
                        _copy_values(reader, old, file, new)
                _pad(file, new, None if self._is_rewritten else old.records)
                for name, variable in new.variables.items():
                    for offset in self._unwritten(name, variable):
                        _fill(file, variable, offset)
        self._padded = new.records
        reach = replace(new, records=MOST_STEPS) if self._plan.stepping else new
        return {
            name: RawSink(self._output, reach.layout(new.variables[name]))
            for name in (*self._plan.created, *self._plan.changed)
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
                    _pad(file, new, self._padded)
                file.write(defining.encoded_records(new, self._path), _COUNT_AT)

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
    at = max([len(defining.encoded(header)), *(v.begin + v.size for v in fixed)])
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


def _copy_values(reader: Reader, old: Header, file: OutputFile, new: Header) -> None:
    """Copy every variable's values from the layout of the header `old` to that of `new`."""

    def copy(source: int, target: int, size: int) -> None:
        for at in range(0, size, _PIECE):
            file.write(reader.read(source + at, min(_PIECE, size - at)), target + at)

    slabs = []
    for name, variable in old.variables.items():
        if variable.has_records:
            slabs.append((variable.begin, new.variables[name].begin, variable.size))
        else:
            copy(variable.begin, new.variables[name].begin, variable.size)
    if not slabs:
        return
    together = _PIECE // new.record_size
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


def _pad(file: OutputFile, header: Header, first_record: int | None) -> None:
    """Write the fill value into the padding of each variable: all, or from `first_record` on."""
    for variable in header.variables.values():
        if header.stored_size(variable) == variable.size:
            continue
        padding, end = _padding(variable), variable.begin + variable.size
        if variable.has_records:
            for record in range(first_record or 0, header.records):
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
