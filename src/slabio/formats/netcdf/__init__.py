"""netCDF: version 4 is HDF5 with conventions, and the classic formats have their own header."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from slabio.engine.staging import Stage
from slabio.formats.base import Ability, Catalog, Format, Plan, Writer
from slabio.formats.hdf5 import has_signature
from slabio.formats.netcdf import classic
from slabio.formats.netcdf.header import SIGNATURES
from slabio.formats.netcdf.names import HIDDEN_ATTRS


class Netcdf(Format):
    name = "netcdf"
    suffixes = (".nc", ".nc4", ".cdf", ".netcdf")
    libraries = ("h5py", "hdf5plugin", "imagecodecs")
    abilities = Ability.ALL
    write_options = frozenset({"shuffle", "fletcher32", "unlimited", "least_significant_digit"})
    shares_dims = True
    has_netcdf_types = True
    hidden_attrs = HIDDEN_ATTRS

    def recognises(self, path: str, head: bytes) -> bool:
        return head.startswith(SIGNATURES) or has_signature(path, head)

    def inspect(self, path: str, name: str | None, options: Mapping[str, Any]) -> Catalog:
        if classic.is_classic(path):
            return classic.inspect(path, name)
        from slabio.formats.hdf5.inspection import inspect

        return inspect(path, name, netcdf=True)

    def writer(self, stage: Stage, plan: Plan) -> Writer:
        if plan.existing is not None and classic.is_classic(stage.path):
            from slabio.formats.netcdf.updating import ClassicWriter

            return ClassicWriter(stage, plan)
        from slabio.formats.netcdf.netcdf4 import NetcdfWriter

        return NetcdfWriter(stage, plan)


FORMAT = Netcdf()
