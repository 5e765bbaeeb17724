"""netCDF: version 4 is HDF5 with conventions, and the classic formats have their own header."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from slabio.engine.storage.ranges import File
from slabio.file_formats.base import Ability, Catalog, FileWriter, Plan
from slabio.file_formats.capacity import Capacity
from slabio.file_formats.hdf5 import has_late_signature, has_signature
from slabio.file_formats.single import FileFormat
from slabio.schema import Schema

if TYPE_CHECKING:
    from slabio.engine.commit.transaction import Stage

SIGNATURES = (b"CDF\x01", b"CDF\x02", b"CDF\x05")
"""How the classic formats begin."""
_VERSIONS = {"netcdf4": None, "cdf1": 1, "cdf2": 2, "cdf5": 5}
HIDDEN_ATTRS = frozenset(
    {
        "CLASS",
        "NAME",
        "_ARRAY_DIMENSIONS",
        "_Codecs",
        "_Format",
        "_IsNetcdf4",
        "_SuperblockVersion",
    }
)
"""The attribute names that the netCDF library reserves, and hides in a netCDF-4 file."""


def starts_as_classic(file: File) -> bool:
    with file.open() as reader:
        return reader.read(0, min(4, file.size)) in SIGNATURES


def _version(path: str, options: Mapping[str, Any], existing: Catalog | None) -> int | None:
    """Return the version to write: 1, 2 or 5 for a classic file, and None for netCDF-4."""
    asked = options.get("netcdf_format")
    if asked not in (None, *_VERSIONS):
        raise ValueError(
            f"{path}: netcdf_format must be one of {', '.join(_VERSIONS)}, not {asked!r}"
        )
    if existing is None:
        return _VERSIONS[asked or "netcdf4"]
    own = "netcdf4" if existing.version is None else f"cdf{existing.version}"
    if asked not in (None, own):
        raise ValueError(
            f"{path} is {own}, and an update keeps that format; leave out netcdf_format={asked!r}, "
            "or make a copy in that format with slabio.convert"
        )
    return _VERSIONS[own]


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
    hidden_attrs = HIDDEN_ATTRS

    def recognises(self, path: str, head: bytes) -> bool:
        return head.startswith(SIGNATURES) or has_signature(head)

    def finds_signature(self, file: File) -> bool:
        return has_late_signature(file)

    def inspect_file(
        self, file: File, name: str | None, options: Mapping[str, Any], *, in_series: bool = False
    ) -> Catalog:
        if starts_as_classic(file):
            from slabio.file_formats.netcdf import classic

            return classic.inspect(file, name)
        from slabio.file_formats.hdf5.inspection import inspect_file

        return inspect_file(file, name, netcdf=True, in_series=in_series)

    def label_type(
        self, schema: Schema, path: str, options: Mapping[str, Any], existing: Catalog | None
    ) -> np.dtype[Any]:
        from slabio.file_formats.netcdf.model import label_type

        return label_type(schema, _version(path, options, existing))

    def takes_chunks(self, path: str, options: Mapping[str, Any], existing: Catalog | None) -> bool:
        return _version(path, options, existing) is None

    def capacity(self, path: str, options: Mapping[str, Any]) -> Capacity:
        if version := _version(path, options, None):
            from slabio.file_formats.netcdf.model import ClassicModel

            return ClassicModel(f"CDF-{version}", version, "use netCDF-4")
        from slabio.file_formats.netcdf.netcdf4_writer import Netcdf4Capacity

        return Netcdf4Capacity()

    def writer(self, stage: Stage, plan: Plan) -> FileWriter:
        if version := _version(stage.path, plan.options, plan.existing):
            from slabio.file_formats.netcdf.classic_writer import ClassicWriter

            return ClassicWriter(stage, plan, version)
        from slabio.file_formats.netcdf.netcdf4_writer import NetcdfWriter

        return NetcdfWriter(stage, plan)


FORMAT = Netcdf()
