"""netCDF: version 4 is HDF5 with conventions, and the classic formats have their own header."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from slabio.engine.storage.ranges import File
from slabio.file_formats.base import Ability, Catalog, FileWriter, Plan
from slabio.file_formats.capacity import Capacity
from slabio.file_formats.hdf5 import has_late_signature, has_signature
from slabio.file_formats.netcdf import classic, model
from slabio.file_formats.single import FileFormat
from slabio.schema import Schema

if TYPE_CHECKING:
    from slabio.engine.commit.transaction import Stage


class Netcdf(FileFormat):
    name = "netcdf"
    suffixes = (".nc", ".nc4", ".cdf", ".netcdf")
    libraries = ("h5py", "hdf5plugin", "imagecodecs")
    abilities = Ability.ALL
    write_options = frozenset(
        {"shuffle", "fletcher32", "unlimited", "least_significant_digit", "netcdf_format"}
    )
    shares_dims = True
    has_netcdf_types = True
    hidden_attrs = model.HIDDEN_ATTRS

    def recognises(self, path: str, head: bytes) -> bool:
        return head.startswith(classic.SIGNATURES) or has_signature(head)

    def finds_signature(self, file: File) -> bool:
        return has_late_signature(file)

    def inspect_file(
        self, file: File, name: str | None, options: Mapping[str, Any], *, in_series: bool = False
    ) -> Catalog:
        if classic.has_signature(file):
            return classic.inspect(file, name)
        from slabio.file_formats.hdf5.inspection import inspect_file

        return inspect_file(file, name, netcdf=True, in_series=in_series)

    def label_type(
        self, schema: Schema, path: str, options: Mapping[str, Any], existing: Catalog | None
    ) -> np.dtype[Any]:
        return model.label_type(schema, model.classic_version(path, options, existing))

    def takes_chunks(self, path: str, options: Mapping[str, Any], existing: Catalog | None) -> bool:
        return model.classic_version(path, options, existing) is None

    def capacity(self, path: str, options: Mapping[str, Any]) -> Capacity:
        if version := model.classic_version(path, options, None):
            return model.ClassicModel(f"CDF-{version}", version, "use netCDF-4")
        from slabio.file_formats.netcdf.netcdf4_writer import Netcdf4Capacity

        return Netcdf4Capacity()

    def writer(self, stage: Stage, plan: Plan) -> FileWriter:
        if version := model.classic_version(stage.path, plan.options, plan.existing):
            from slabio.file_formats.netcdf.classic_writer import ClassicWriter

            return ClassicWriter(stage, plan, version)
        from slabio.file_formats.netcdf.netcdf4_writer import NetcdfWriter

        return NetcdfWriter(stage, plan)


FORMAT = Netcdf()
