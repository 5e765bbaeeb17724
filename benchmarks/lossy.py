"""``keepbits`` with gzip, beside netCDF4-python's BitRound with zlib.

SLABIO_TEST_DATA names the folder with the real fields; without it their rows are skipped.
"""

import os
from functools import partial
from pathlib import Path

import netCDF4
import numpy as np

import slabio
from benchmarks.compression import forcing, from_netcdf, synthetic
from benchmarks.harness import MIB, Row, race, remove

KEEPBITS = 10


def write_netcdf4(path, values, chunks):
    with netCDF4.Dataset(path, "w") as file:
        dims = [file.createDimension(dim, n) for dim, n in zip("zyx", values.shape, strict=True)]
        rounding = {"significant_digits": KEEPBITS, "quantize_mode": "BitRound"}
        variable = file.createVariable(
            "v", values.dtype, dims, "zlib", complevel=4, chunksizes=chunks, **rounding
        )
        variable[...] = values


def row(name, path, values, chunks):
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
            slabio.save, values, path, "v", chunks=chunks, compression="gzip", keepbits=KEEPBITS
        ),
        {"netCDF4 BitRound": partial(write_netcdf4, path, values, chunks)},
        check=check,
        before=partial(remove, path),
        nbytes=values.nbytes,
        turns=3,
        note=lambda: f"file {sizes[0] / sizes[1] - 1:+.1%}, ratio {values.nbytes / sizes[0]:.1f}",
    )


def rows(folder):
    data = os.environ.get("SLABIO_TEST_DATA")
    kinds = {
        "noisy float32": lambda: synthetic("f4"),
        "noisy float64": lambda: synthetic("f8"),
        "real theta": data and (lambda: from_netcdf("theta", Path(data))),
        "real CO2": data and (lambda: from_netcdf("co2", Path(data))),
        "real forcing": data and (lambda: forcing(Path(data))),
    }
    for label, make in kinds.items():
        name = f"netCDF keepbits={KEEPBITS} with gzip, {label}: write"
        if make:
            values, chunks = make()
            yield row(name, folder / "a.nc", values, tuple(map(min, chunks(MIB), values.shape)))
        else:
            yield Row(name, note="SLABIO_TEST_DATA is not set")
