"""NumPy's ``.npy``: a header, then the values in C or Fortran order."""

from __future__ import annotations

import io
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib import format as npy

from slabio.engine.commit.transaction import Stage
from slabio.engine.sink import Sink
from slabio.engine.storage.output import OutputFile
from slabio.engine.storage.ranges import File
from slabio.engine.strided.layout import RawLayout
from slabio.engine.strided.sink import RawSink
from slabio.engine.strided.source import RawSource, check_extent
from slabio.errors import FormatError
from slabio.file_formats.base import UNNAMED, Ability, Catalog, FileWriter, Plan
from slabio.file_formats.single import FileFormat
from slabio.geometry.index import Shape, c_strides
from slabio.schema import Schema, default_dims, native
from slabio.structs import dataclass

_LONGEST_HEADER = 2**20


class PickledError(FormatError):
    """An array holds Python objects."""


class Npy(FileFormat):
    name = "npy"
    suffixes = (".npy",)
    abilities = Ability.WRITE | Ability.REGION
    write_options = frozenset({"order"})

    def recognises(self, path: str, head: bytes) -> bool:
        return head.startswith(npy.MAGIC_PREFIX)

    def inspect_file(
        self, file: File, name: str | None, options: Mapping[str, Any], *, in_series: bool = False
    ) -> Catalog:
        shape, dtype, fortran, offset = _read_header(file)
        if dtype.hasobject:
            raise PickledError(
                f"{file.path} holds pickled Python objects, which slabio never loads because they "
                "can run code; save it again with a numeric or fixed-width text type"
            )
        check_extent(file, offset + math.prod(shape) * dtype.itemsize, f"an array of shape {shape}")
        schema = Schema(shape, native(dtype), default_dims(len(shape)))
        source = RawSource(schema, file, _layout(shape, dtype, fortran, offset))
        return Catalog({UNNAMED: source}, nameless=True, details={"order": "CF"[fortran]})

    def writer(self, stage: Stage, plan: Plan) -> FileWriter:
        return _NpyWriter(stage, plan)


@dataclass
class _NpyWriter(FileWriter):
    stage: Stage
    plan: Plan

    def lay_out(self) -> Mapping[str, Sink]:
        if self.plan.existing is not None:
            source = self.plan.existing.variables[UNNAMED]
            assert isinstance(source, RawSource)
            return {UNNAMED: RawSink(self.stage.in_place(), source.layout)}
        name, schema = self.plan.only
        order = self.plan.options.get("order", "C")
        if order not in ("C", "F"):
            raise ValueError(f'{self.stage.path}: order must be "C" or "F", not {order!r}')
        if schema.dtype.hasobject:
            raise TypeError(
                f"{self.stage.path}: NPY holds {schema.dtype} only as a pickle; convert text to a "
                "fixed width with astype(str), or use HDF5, netCDF or Zarr"
            )
        header = _header(schema.shape, schema.dtype, order == "F")
        output = self.stage.new_file()
        with OutputFile(output) as file:
            file.allocate(0, len(header) + schema.nbytes)
            file.write(header, 0)
        return {
            name: RawSink(output, _layout(schema.shape, schema.dtype, order == "F", len(header)))
        }


def _layout(shape: Shape, dtype: np.dtype[Any], fortran: bool, offset: int) -> RawLayout:
    strides = c_strides(shape[::-1], dtype.itemsize)[::-1] if fortran else None
    return RawLayout.single(shape, dtype, offset, strides)


def _read_header(file: File) -> tuple[Shape, np.dtype[Any], bool, int]:
    """Return the shape, the type, whether the order is Fortran's, and the offset of the values."""
    with file.open() as reader:
        start = reader.read(0, min(12, file.size))
        if len(start) < 12 or not start.startswith(npy.MAGIC_PREFIX):
            raise FormatError(f"{file.path} does not start with an NPY header")
        major, minor = npy.read_magic(io.BytesIO(start))
        if major not in (1, 2, 3) or minor:
            raise FormatError(
                f"{file.path} has NPY version {major}.{minor}; versions 1 to 3 are known"
            )
        at = 10 if major == 1 else 12
        length = int.from_bytes(start[npy.MAGIC_LEN : at], "little")
        if length > _LONGEST_HEADER:
            raise FormatError(f"{file.path} claims a header of {length} bytes")
        text = reader.read(at, length)
    try:
        # NumPy has no public reader for version 3, which is version 2 in UTF-8.
        text = text.decode().encode("latin1", "backslashreplace") if major == 3 else text
        stream = io.BytesIO(len(text).to_bytes(4, "little") + text)
        shape, fortran, dtype = npy.read_array_header_2_0(stream, max_header_size=len(text))
        if len(shape) > 64 or not all(type(n) is int and 0 <= n < 2**62 for n in shape):
            raise ValueError(f"the shape is {shape}")
        if dtype.subdtype or math.prod(n or 1 for n in shape) * (dtype.itemsize or 1) >= 2**62:
            raise ValueError(f"no array has the shape {shape} and the type {dtype}")
    except Exception as error:  # NumPy evaluates the text, which can raise all kinds.
        raise FormatError(f"{file.path} has a damaged NPY header: {error}") from error
    return shape, dtype, fortran, at + length


class _Verbatim(str):
    """A string whose `repr` is its own text, so that NumPy writes it into a header unquoted."""

    __repr__ = str.__str__


def _header(shape: Shape, dtype: np.dtype[Any], fortran: bool) -> bytes:
    # NumPy has no public writer for version 3, so it gets the UTF-8 as Latin-1 for version 2.
    descr = _Verbatim(repr(npy.dtype_to_descr(dtype)).encode().decode("latin1"))
    major = 3 if not descr.isascii() else 1 if len(descr) < 64000 else 2
    write = npy.write_array_header_1_0 if major == 1 else npy.write_array_header_2_0
    write(stream := io.BytesIO(), {"descr": descr, "fortran_order": fortran, "shape": shape})
    return npy.magic(major, 0) + stream.getvalue()[npy.MAGIC_LEN :]


FORMAT = Npy()
