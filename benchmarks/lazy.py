"""Saving what is not in memory: dask graphs and variables without values; and short records."""

import os
import subprocess
import warnings
from functools import partial
from pathlib import Path

import netCDF4
import numpy as np
import xarray as xr

import slabio
from benchmarks.harness import Row, equal_to, field, race, remove

STEP = (256, 512)


def rows(folder):
    warnings.simplefilter("ignore")
    times = [int(n) for n in os.environ.get("SLABIO_BENCH_DASK", "1 10").split()]
    for factor in times:
        yield anomaly(folder, 720 * factor, None, turns=None if factor == 1 else 1)
    yield anomaly(folder, 720, "gzip", turns=2)
    yield from records(folder)
    yield empty(folder)


def anomaly(folder, steps, compression, turns):
    source, target, month = folder / "source.nc", folder / "anomaly.nc", field((30, *STEP), "f4")
    with slabio.Writer(source, mode="w", compression=compression, durable=False) as out:
        for first in range(0, steps, 30):
            out.write({"T": xr.DataArray(month + first / steps, dims=("time", "y", "x"))})

    def lazily(engine):
        values = xr.open_dataset(source, engine=engine, chunks={"time": 30})["T"]
        return (values - values.mean("time")).rename("T")

    def with_xarray():
        packed = {"zlib": True, "complevel": 4, "shuffle": True, "chunksizes": (1, *STEP)}
        lazily("netcdf4").to_netcdf(target, encoding={"T": packed if compression else {}})

    def check(_):
        with netCDF4.Dataset(target) as file, netCDF4.Dataset(source) as given:
            series = given["T"][:, 3, 5]
            np.testing.assert_allclose(
                file["T"][:, 3, 5], series - series.mean(dtype="f8"), atol=0.05
            )

    storage = {"compression": "gzip", "chunks": (1, *STEP)} if compression else {}
    return race(
        f"Save a dask anomaly of {steps // 2:,} MiB"
        + (", from gzip to gzip" if compression else ""),
        lambda: slabio.save(lazily("slabio"), target, **storage),
        {"`to_netcdf`": with_xarray},
        check=check,
        before=partial(remove, target),
        nbytes=steps * month[0].nbytes,
        turns=turns,
    )


def records(folder):
    path, values = folder / "station.nc", field((50, 20_000), "f4")
    data = xr.Dataset({f"v{n}": ("time", series) for n, series in enumerate(values)})

    def check(_):
        with netCDF4.Dataset(path) as file:
            equal_to(values[49])(file["v49"][:])

    yield race(
        "Classic netCDF: write 50 record variables",
        partial(slabio.save, data, path, unlimited="time", netcdf_format="cdf2"),
        {
            "`to_netcdf`": partial(
                data.to_netcdf, path, format="NETCDF3_64BIT", unlimited_dims="time"
            )
        },
        check=check,
        before=partial(remove, path),
        nbytes=values.nbytes,
    )
    name = "Classic netCDF: convert a real file of records"
    real = Path(os.environ.get("SLABIO_TEST_DATA", "absent")).parent / "samples" / "fields"
    found = [p for p in sorted(real.glob("*.*")) if p.is_file() and p.read_bytes()[:3] == b"CDF"]
    if not found:
        yield Row(name, note="SLABIO_TEST_DATA does not name the folder of real files")
        return
    source = max(found, key=record_parts)
    yield race(
        name,
        partial(slabio.convert, source, path),
        {"nccopy": partial(subprocess.run, ["nccopy", source, path], check=True)},
        check=lambda _: equal_to(record_parts(source))(record_parts(path)),
        before=partial(remove, path),
        note=f"{source.name}, with {record_parts(source):,} parts of records",
    )


def record_parts(path):
    """The number of records times the number of variables in each."""
    with netCDF4.Dataset(path) as file:
        growing = [v for v in file.variables.values() if v.ndim and v.get_dims()[0].isunlimited()]
        return sum(len(variable) for variable in growing)


def empty(folder):
    def save(length):
        variable = slabio.empty((length,) * 3, "f4", dims=("z", "y", "x"))
        for name in ("empty.nc", "empty.zarr"):
            slabio.save(variable, folder / name, "v")

    return race(
        "Save `empty` of 4 TB, in netCDF and Zarr",
        partial(save, 10_000),
        {"the same of 4 MB": partial(save, 100)},
        check=lambda _: equal_to(True)(np.isnan(slabio.open(folder / "empty.nc")["v"][0, 0, 0])),
        before=partial(remove, folder / "empty.nc", folder / "empty.zarr"),
        turns=15,
    )
