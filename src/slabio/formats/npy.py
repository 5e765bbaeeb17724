"""NumPy's ``.npy``: a header, then the values in C or Fortran order."""

from __future__ import annotations

import ast
import math
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib import format as npy

from slabio.engine.files import FileRef
from slabio.engine.layout import RawLayout, c_strides
from slabio.engine.output import OutputFile
from slabio.engine.raw import RawSource, check_extent
from slabio.engine.raw_sink import RawSink
from slabio.engine.sink import Sink
from slabio.engine.staging import Stage
from slabio.errors import FormatError
from slabio.formats.base import UNNAMED, Ability, Catalog, Format, Plan, Writer
from slabio.geometry.index import Shape
from slabio.schema import Schema, default_dims, native

_MAGIC = b"\x93NUMPY"
_LONGEST_HEADER = 2**20
# By version: the field that holds the header's length, and the header's encoding.
_VERSIONS = {1: ("<H", "latin1"), 2: ("<I", "latin1"), 3: ("<I", "utf8")}


class Npy(Format):
    name = "npy"
    suffixes = (".npy",)
    abilities = Ability.WRITE | Ability.REGION
    write_options = frozenset({"order"})

    def recognises(self, path: str, head: bytes) -> bool:
        return head.startswith(_MAGIC)

    def inspect(self, path: str, name: str | None, options: Mapping[str, Any]) -> Catalog:
        file = FileRef.of(path)
        shape, dtype, fortran, offset = _read_header(file)
        if dtype.hasobject:
            raise FormatError(
                f"{path} holds pickled Python objects, which slabio never loads because they "
                "can run code; save it again with a numeric or fixed-width text type"
            )
        check_extent(file, offset + math.prod(shape) * dtype.itemsize, f"an array of shape {shape}")
        schema = Schema(shape, native(dtype), default_dims(len(shape)))
        source = RawSource(schema, file, _layout(shape, dtype, fortran, offset))
        return Catalog({UNNAMED: source}, nameless=True, details={"order": "CF"[fortran]})

    def writer(self, stage: Stage, plan: Plan) -> Writer:
        return _NpyWriter(stage, plan)


@dataclass
class _NpyWriter(Writer):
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


def _read_header(file: FileRef) -> tuple[Shape, np.dtype[Any], bool, int]:
    """NumPy's own header readers are public for versions 1 and 2 only."""
    with file.open() as reader:
        start = reader.read(0, min(12, file.size))
        if len(start) < 12 or not start.startswith(_MAGIC):
            raise FormatError(f"{file.path} does not start with an NPY header")
        if start[6] not in _VERSIONS or start[7]:
            raise FormatError(
                f"{file.path} has NPY version {start[6]}.{start[7]}; versions 1 to 3 are known"
            )
        field, encoding = _VERSIONS[start[6]]
        (length,), at = struct.unpack_from(field, start, 8), 8 + struct.calcsize(field)
        if length > _LONGEST_HEADER:
            raise FormatError(f"{file.path} claims a header of {length} bytes")
        text = reader.read(at, length)
    try:
        header = _evaluate(text.decode(encoding))
        shape, fortran = header["shape"], header["fortran_order"]
        dtype = npy.descr_to_dtype(header["descr"])
        if not isinstance(fortran, bool) or not isinstance(shape, tuple) or dtype.subdtype:
            raise ValueError("a field has the wrong type")
        if len(shape) > 64 or not all(type(n) is int and 0 <= n < 2**62 for n in shape):
            raise ValueError(f"the shape is {shape}")
        if math.prod(n or 1 for n in shape) * (dtype.itemsize or 1) >= 2**62:
            raise ValueError(f"the shape {shape} is too large")
    except (SyntaxError, ValueError, TypeError, LookupError, RecursionError, MemoryError) as error:
        raise FormatError(f"{file.path} has a damaged NPY header: {error}") from error
    return shape, dtype, fortran, at + length


def _evaluate(text: str) -> Any:
    try:
        return ast.literal_eval(text.strip())
    except SyntaxError:
        # Python 2 wrote long integers as 3L.
        return ast.literal_eval(re.sub(r"(?<=\d)L(?=[,)])", "", text.strip()))


def _header(shape: Shape, dtype: np.dtype[Any], fortran: bool) -> bytes:
    text = repr({"descr": npy.dtype_to_descr(dtype), "fortran_order": fortran, "shape": shape})
    version = 3 if not text.isascii() else 1 if len(text) < 65000 else 2
    field, encoding = _VERSIONS[version]
    body = text.encode(encoding)
    body += b" " * (-(9 + struct.calcsize(field) + len(body)) % 64) + b"\n"
    return _MAGIC + bytes([version, 0]) + struct.pack(field, len(body)) + body


FORMAT = Npy()
