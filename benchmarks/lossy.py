"""``keepbits`` with gzip, beside netCDF4-python's BitRound with zlib, with sizes."""

from functools import partial

import netCDF4
import numpy as np

import slabio
from benchmarks.fields import rows_by_field, write_row
from benchmarks.harness import MIB
from benchmarks.hdf5 import read_netcdf4

KEEPBITS = 10


def write_netcdf4(path, values, chunks):
    with netCDF4.Dataset(path, "w") as file:
        dims = [file.createDimension(dim, n) for dim, n in zip("zyx", values.shape, strict=True)]
        rounding = {"significant_digits": KEEPBITS, "quantize_mode": "BitRound"}
        variable = file.createVariable(
            "v", values.dtype, dims, "zlib", complevel=4, chunksizes=chunks, **rounding
        )
        variable[...] = values


def keepbits_rows(path, field):
    values, chunks = field.values, field.chunks(MIB)

    def check(found):
        errors = np.abs(found - values)
        if not errors.any() or (errors > np.abs(values) / 2 ** (KEEPBITS + 1)).any():
            raise AssertionError("a contender did not round as it was asked to")

    if values.dtype.kind == "f":
        options = {"chunks": chunks, "compression": "gzip", "keepbits": KEEPBITS}
        yield write_row(
            f"netCDF keepbits={KEEPBITS} with gzip, {field.label}: write",
            path,
            values,
            partial(slabio.save, values, path, "v", **options),
            {"netCDF4 BitRound": partial(write_netcdf4, path, values, chunks)},
            read_netcdf4,
            check,
        )


def rows(folder):
    return rows_by_field(partial(keepbits_rows, folder / "a.nc"))
