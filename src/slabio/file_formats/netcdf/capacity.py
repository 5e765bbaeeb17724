"""What a netCDF file can hold."""

from __future__ import annotations

from typing import Any

from slabio.file_formats.capacity import Capacity
from slabio.file_formats.conventions import DEFAULT_FILLS
from slabio.file_formats.hdf5.attributes import storable
from slabio.file_formats.hdf5.capacity import ragged_type, stored_type
from slabio.file_formats.netcdf.classic_model import ClassicModel
from slabio.file_formats.netcdf.header import types_of
from slabio.file_formats.netcdf.names import check_name
from slabio.file_formats.netcdf.user_types import is_user_type
from slabio.schema import Schema

_RECODED = "bMm"
"""The dtype kinds that are stored as numbers: booleans, dates and durations."""


class Netcdf4Capacity(Capacity):
    def check_variable(self, name: str, schema: Schema, is_label: bool) -> None:
        dtype = schema.dtype
        for part in (*name.split("/"), *schema.dims):
            check_name(part)
        if dtype.kind in _RECODED or dtype.str[1:] in DEFAULT_FILLS or is_user_type(schema):
            return
        if ragged_type(stored_type(dtype)) is not None or dtype.kind not in "OUTS":
            raise TypeError(f"netCDF has no type for {dtype}")

    def check_group(self, name: str) -> None:
        for part in name.split("/"):
            check_name(part)

    def check_attribute(self, name: str, value: Any) -> None:
        check_name(name)
        storable(value, netcdf=True)


class ClassicCapacity(Capacity):
    has_enums = False

    def __init__(self, version: int) -> None:
        self._model = ClassicModel(f"CDF-{version}", types_of(version), "use netCDF-4")

    def check_variable(self, name: str, schema: Schema, is_label: bool) -> None:
        dtype = schema.dtype
        if "/" in name:
            self.check_group(name)
        for part in (name, *schema.dims):
            check_name(part)
        # Coordinates and times take another type of number, if that is exact.
        may_change = is_label or " since " in str(schema.attrs.get("units"))
        if not (dtype.kind in _RECODED + "iu" * may_change or self._model.has(dtype)):
            kind = "cells of any length" if dtype.kind in "OUT" else dtype
            raise TypeError(f"{self._model.label} has no type for {kind}")

    def check_group(self, name: str) -> None:
        raise ValueError(f"{self._model.label} has no groups")

    def check_attribute(self, name: str, value: Any) -> None:
        check_name(name)
        self._model.stored_attrs({name: value}, self._model.label)
