"""What a Zarr store can hold."""

from __future__ import annotations

from typing import Any

from slabio.file_formats.capacity import Capacity
from slabio.file_formats.zarr.attributes import FILL, to_json
from slabio.file_formats.zarr.defining import check_name, data_type
from slabio.schema import Schema


class ZarrCapacity(Capacity):
    has_enums = False

    def __init__(self, version: int) -> None:
        self._version = version

    def check_variable(self, name: str, schema: Schema, is_label: bool) -> None:
        self.check_group(name)
        data_type(schema.dtype, name)

    def check_group(self, name: str) -> None:
        check_name(name, self._version, name)

    def check_attribute(self, name: str, value: Any) -> None:
        to_json({name: value}, "Zarr")

    def loss_of(self, schema: Schema) -> str | None:
        marker = schema.attrs.get(FILL)
        if self._version == 3 and schema.dtype.kind == "S" and isinstance(marker, bytes) and marker:
            return (
                f"keeps its {FILL} {marker!r} as the array's fill value, by which xarray masks "
                "bytes only with zarr_format=2"
            )
        return None
