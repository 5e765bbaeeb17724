"""Reading a classic netCDF file (CDF-1, 2 or 5): its header, checked against the file, and catalog.

After the header come the fixed variables, one after another, and then the records, each with
one step of every record variable. All is big-endian and padded to four bytes.
"""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from slabio.cf.missing import default_fill
from slabio.cf.references import bounds_of, coordinates_of
from slabio.engine.source import Source
from slabio.engine.storage.files import FileRef
from slabio.engine.storage.ranges import File, RangeReader
from slabio.engine.strided.layout import RawLayout
from slabio.engine.strided.source import RawSource, check_extent
from slabio.errors import FormatError
from slabio.file_formats.base import Catalog
from slabio.file_formats.netcdf import SIGNATURES, starts_as_classic
from slabio.geometry.index import Array, Shape, c_strides
from slabio.schema import Encoding, Schema, native
from slabio.structs import dataclass, replace

T = TypeVar("T")

DIMENSIONS, VARIABLES, ATTRIBUTES = 10, 11, 12
"""The tags of the header's lists."""
TYPES = tuple(
    np.dtype(f">{code}")
    for code in ("i1", "S1", "i2", "i4", "f4", "f8", "u1", "u2", "u4", "i8", "u8")
)
"""The types, indexed by their type number less one. Only CDF-5 has the last five."""
MOST_AXES = 32
LONGEST_NAME = 1024
MOST_ITEMS = 2**20
"""The most items accepted in one list of dimensions, variables or attributes."""
_READ_AHEAD = 2**13


def padded(size: int) -> int:
    return size + -size % 4


def types_of(version: int) -> tuple[np.dtype[Any], ...]:
    return TYPES if version == 5 else TYPES[:6]


def widths_of(version: int) -> tuple[int, int]:
    """Return the width in bytes of a count and of an offset."""
    return 8 if version == 5 else 4, 4 if version == 1 else 8


@dataclass(frozen=True, eq=False)
class HeaderVariable:
    """A variable as the header describes it."""

    dims: tuple[str, ...]
    lengths: Shape
    """The lengths of its dimensions, with 0 for the record dimension."""
    attrs: Mapping[str, Array]
    """The attributes as stored: 1-D arrays, with text as single bytes."""
    dtype: np.dtype[Any]
    begin: int
    """The offset of its values in the file, or of those in the first record."""

    @property
    def has_records(self) -> bool:
        return self.lengths[:1] == (0,)

    @property
    def size(self) -> int:
        """The bytes of its values, or of those in one record, without padding."""
        return math.prod(self.lengths[self.has_records :]) * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Header:
    """The header of a classic file. In `dims`, the record dimension has the length 0."""

    version: int
    records: int
    dims: Mapping[str, int]
    attrs: Mapping[str, Array]
    variables: Mapping[str, HeaderVariable]
    is_streaming: bool = False
    """Whether the file leaves the record count open, so that it follows from the size."""

    @property
    def record_dim(self) -> str | None:
        return next((dim for dim, length in self.dims.items() if not length), None)

    @cached_property
    def record_variables(self) -> list[HeaderVariable]:
        return [variable for variable in self.variables.values() if variable.has_records]

    @cached_property
    def record_size(self) -> int:
        return sum(map(self.stored_size, self.record_variables))

    @cached_property
    def first_record(self) -> int:
        return min((variable.begin for variable in self.record_variables), default=0)

    def stored_size(self, variable: HeaderVariable) -> int:
        """The size of `variable` with its padding. A lone record variable is not padded."""
        is_lone = variable.has_records and len(self.record_variables) == 1
        return variable.size if is_lone else padded(variable.size)

    def layout(self, variable: HeaderVariable) -> RawLayout:
        shape = variable.lengths
        strides = c_strides(shape, variable.dtype.itemsize)
        if variable.has_records:
            shape, strides = (self.records, *shape[1:]), (self.record_size, *strides[1:])
        return RawLayout.single(shape, variable.dtype, variable.begin, strides)


def read_header(file: File) -> Header:
    with file.open() as reader:
        parser = _Parser(reader, file.size)
        header = parser.header()
    if header.record_size >= 2**62:
        raise parser.damaged(f"a record takes {header.record_size} bytes")
    if header.is_streaming and header.record_variables:
        last = max(variable.begin + variable.size for variable in header.record_variables)
        header = replace(header, records=max((file.size - last) // header.record_size + 1, 0))
    _check_extents(header, parser.at, file)
    return header


def _check_extents(header: Header, header_size: int, file: File) -> None:
    """Raise `FormatError` if variables overlap or are cut short. The last padding may be absent."""
    extents, slabs = [(0, header_size, "the header")], []
    for name, variable in header.variables.items():
        extent = (variable.begin, variable.begin + variable.size, repr(name))
        if not variable.has_records:
            check_extent(file, extent[1], f"the variable {name!r}")
            extents.append(extent)
        elif header.records:
            end = extent[1] + (header.records - 1) * header.record_size
            check_extent(file, end, f"record {header.records} of {name!r}")
            slabs.append(extent)
    if slabs:
        start, stop = header.first_record, max(stop for _, stop, _ in slabs)
        extents.append((start, stop + (header.records - 1) * header.record_size, "the records"))
        slabs.append((start + header.record_size, 2**63, "the next record"))
    for group in (extents, slabs):
        for (_, stop, first), (start, _, second) in itertools.pairwise(sorted(group)):
            if start < stop:
                raise FormatError(
                    f"{file.path} is inconsistent: {second} starts at byte {start}, but {first} "
                    f"goes on to byte {stop}"
                )


class _Parser:
    def __init__(self, reader: RangeReader, size: int) -> None:
        self._reader, self._size = reader, size
        self._buffer, self._start = b"", 0
        self.at = 0
        signature = self._take(4)
        if signature not in SIGNATURES:
            raise self.damaged(f"it starts with {signature!r}")
        self._version = signature[3]
        self._count_width, self._offset_width = widths_of(self._version)

    def damaged(self, problem: str) -> FormatError:
        return FormatError(
            f"{self._reader.path} has a damaged netCDF header before byte {self.at}: {problem}"
        )

    def header(self) -> Header:
        records = self._count()
        is_streaming = records == 256**self._count_width - 1
        dims = self._list(DIMENSIONS, self._count)
        if list(dims.values()).count(0) > 1:
            raise self.damaged("several dimensions are unlimited")
        attrs = self._list(ATTRIBUTES, self._attribute)
        numbered = list(dims.items())
        variables = self._list(VARIABLES, lambda: self._variable(numbered))
        for name in (*dims, *variables):
            # Elsewhere such a name would be a path.
            if "/" in name or name in ("", ".", ".."):
                raise self.damaged(f"netCDF does not allow the name {name!r}")
        records = 0 if is_streaming else records
        return Header(self._version, records, dims, attrs, variables, is_streaming)

    def _take(self, size: int) -> bytes:
        first = self.at - self._start
        if len(data := self._buffer[first : first + size]) < size:
            if self.at + size > self._size:
                raise FormatError(
                    f"{self._reader.path} is cut short: its header needs {self.at + size} bytes or "
                    f"more, but the file has {self._size}"
                )
            ahead = min(max(size, _READ_AHEAD), self._size - self.at)
            self._buffer, self._start = self._reader.read(self.at, ahead), self.at
            data = self._buffer[:size]
        self.at += size
        return data

    def _count(self) -> int:
        return int.from_bytes(self._take(self._count_width))

    def _list(self, tag: int, item: Callable[[], T]) -> dict[str, T]:
        found, count = int.from_bytes(self._take(4)), self._count()
        if found != tag and (found or count):
            raise self.damaged(f"a list has the tag {found} in place of {tag}")
        if count > MOST_ITEMS:
            raise self.damaged(f"a list claims {count} items, and the limit is {MOST_ITEMS}")
        items: dict[str, T] = {}
        for _ in range(count):
            name = self._name()
            if name in items and tag != ATTRIBUTES:
                raise self.damaged(f"the name {name!r} occurs twice")
            items[name] = item()
        return items

    def _name(self) -> str:
        size = self._count()
        if size > LONGEST_NAME:
            raise self.damaged(f"a name claims {size} bytes, and the limit is {LONGEST_NAME}")
        # Some writers count a C string's final null.
        name = self._take(padded(size))[:size].partition(b"\0")[0]
        try:
            return name.decode()
        except UnicodeDecodeError:
            raise self.damaged(f"the name {name!r} is not UTF-8") from None

    def _type(self) -> np.dtype[Any]:
        number, types = int.from_bytes(self._take(4)), types_of(self._version)
        if not 1 <= number <= len(types):
            raise self.damaged(f"CDF-{self._version} has no type number {number}")
        return types[number - 1]

    def _attribute(self) -> Array:
        dtype, count = self._type(), self._count()
        return np.frombuffer(self._take(padded(count * dtype.itemsize)), dtype, count)

    def _variable(self, dims: list[tuple[str, int]]) -> HeaderVariable:
        ndim = self._count()
        if ndim > MOST_AXES:
            raise self.damaged(f"a variable claims {ndim} axes, and the limit is {MOST_AXES}")
        code = "Q" if self._count_width == 8 else "I"
        numbers = struct.unpack(f">{ndim}{code}", self._take(ndim * self._count_width))
        if numbers and max(numbers) >= len(dims):
            raise self.damaged(f"a variable uses dimension {max(numbers)} of {len(dims)}")
        names, lengths = zip(*[dims[n] for n in numbers], strict=True) if ndim else ((), ())
        if 0 in lengths[1:]:
            raise self.damaged(f"the unlimited dimension is not the first of {names}")
        attrs, dtype = self._list(ATTRIBUTES, self._attribute), self._type()
        self._count()  # Its size, which follows from the rest and is capped for large variables.
        begin = int.from_bytes(self._take(self._offset_width))
        if begin >= 2**62:
            raise self.damaged(f"a variable starts at byte {begin}")
        return HeaderVariable(names, lengths, attrs, dtype, begin)


def is_classic(path: str) -> bool:
    return starts_as_classic(FileRef.of(path))


def inspect(file: File, wanted: str | None) -> Catalog:
    header = read_header(file)
    found: dict[str, Source] = {}

    def describe(name: str) -> Schema | None:
        if name not in found and (variable := header.variables.get(name)) is not None:
            layout, dtype, dims = header.layout(variable), native(variable.dtype), variable.dims
            schema = Schema(
                layout.grid.shape,
                dtype,
                dims,
                plain_attrs(variable.attrs),
                unlimited=frozenset(dims[: variable.has_records]),
                implied_fill=default_fill(dtype),
                encoding=Encoding(dtype, dims, name=name, stored_dims=dims),
            )
            found[name] = RawSource(schema, file, layout)
        return found[name].schema if name in found else None

    variables: dict[str, Source] = {}
    is_part = wanted in header.variables
    names = [str(wanted)] if is_part else [*header.variables]
    for name in names:
        if name not in variables and (schema := describe(name)) is not None:
            variables[name] = found[name]
            variables[name].schema = coordinates_of(name, schema, describe)
            names += [*variables[name].schema.coords, *bounds_of(name, schema)]
    used = {dim for variable in header.variables.values() for dim in variable.dims}
    unused = [dim for dim in header.dims if dim not in used]
    return Catalog(
        variables,
        {"": plain_attrs(header.attrs)},
        details={"version": f"CDF-{header.version}"},
        version=header.version,
        file=file,
        extras=tuple(f"the dimension {dim!r}, which no variable has" for dim in unused),
        more=partial(_inspect_whole, file) if is_part else None,
    )


def _inspect_whole(file: File, names: Sequence[str] | None) -> Catalog:
    """Serve as `Catalog.more`. The header is one piece, so a part would cost as much."""
    return inspect(file, None)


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
