"""``keepbits`` with gzip, beside netCDF4-python's BitRound with zlib."""

from functools import partial

import netCDF4
import numpy as np

import slabio
from benchmarks.harness import field, race, remove

KEEPBITS = 10
CHUNKS = (64, 64, 64)
"""1 MiB of float32."""


def write_netcdf4(path, values):
    with netCDF4.Dataset(path, "w") as file:
        dims = [file.createDimension(dim, n) for dim, n in zip("zyx", values.shape, strict=True)]
        rounding = {"significant_digits": KEEPBITS, "quantize_mode": "BitRound"}
        variable = file.createVariable(
            "v", values.dtype, dims, "zlib", complevel=4, chunksizes=CHUNKS, **rounding
        )
        variable[...] = values


def row(name, path, values):
    sizes = []

    def check(_):
        with netCDF4.Dataset(path) as file:
            errors = np.abs(file["v"][...] - values)
        if not errors.any() or (errors > np.abs(values) / 2 ** (KEEPBITS + 1)).any():
            raise AssertionError("a contender did not round as it was asked to")
        sizes.append(path.stat().st_size)

    return race(
        name,
        partial(
            slabio.save, values, path, "v", chunks=CHUNKS, compression="gzip", keepbits=KEEPBITS
        ),
        {"netCDF4 BitRound": partial(write_netcdf4, path, values)},
        check=check,
        before=partial(remove, path),
        nbytes=values.nbytes,
        note=lambda: f"file {sizes[0] / sizes[1] - 1:+.1%}, ratio {values.nbytes / sizes[0]:.1f}",
    )


def rows(folder):
    # About zero, the kept bits include noise. About 280, they hold little but the waves.
    anomalies = field(dtype="f4") - np.float32(280)
    for kind, values in (("anomalies", anomalies), ("temperatures", field(dtype="f4"))):
        yield row(f"netCDF write, keepbits={KEEPBITS}, gzip, {kind}", folder / "a.nc", values)
