"""Many files as one array, and conversion."""

from functools import partial

import netCDF4
import numpy as np
import xarray
from parflow.tools import io as pftools

import slabio
from benchmarks.harness import MIB, Row, elsewhere, equal_to, field, race, remove
from benchmarks.hdf5 import read_netcdf4


def rows(folder):
    yield small_files(folder, alike=True)
    yield small_files(folder, alike=False)
    yield series_to_netcdf(folder)
    yield rows_to_columns(folder)


def small_files(folder, alike, count=2000):
    """slabio parses a header only if it is not, byte for byte, that of the file before."""
    values = field((count, 18, 36), "f4")
    paths = [folder / f"day{number}.nc" for number in range(count)]
    for number, path in enumerate(paths):
        coords = {"time": [float(number)], "lat": np.arange(18.0), "lon": np.arange(36.0)}
        array = xarray.DataArray(
            values[number : number + 1], coords, name="v", attrs={"units": "K"}
        )
        array.attrs["history"] = f"run {0 if alike else number}"
        array.to_netcdf(path, engine="netcdf4")
    # xarray's quickest settings, which take the files' order and coordinates on trust.
    trusting = {
        "data_vars": "minimal",
        "coords": "minimal",
        "compat": "override",
        "join": "override",
    }
    return race(
        f"Open {count:,} small netCDF files, {'equal' if alike else 'differing'} headers",
        partial(slabio.open, paths, concat="time"),
        {
            "xarray": partial(
                xarray.open_mfdataset, paths, combine="nested", concat_dim="time", **trusting
            )
        },
        check=lambda dataset: equal_to(values[::97])(np.asarray(dataset["v"][::97])),
        target=5,
        turns=2,
    )


def series_to_netcdf(folder):
    values = field((64, 10, 210, 250))
    paths = [str(folder / f"run.out.press.{number:05d}.pfb") for number in range(len(values))]
    for path, step in zip(paths, values, strict=True):
        slabio.save(step, path, topology=(2, 2, 1))
    target, chunks = folder / "run.nc", (1, 5, 105, 250)

    def by_hand():
        with netCDF4.Dataset(target, "w") as file:
            for dim, n in zip(("time", "z", "y", "x"), values.shape, strict=True):
                file.createDimension(dim, n)
            variable = file.createVariable(
                "v", "f8", tuple(file.dimensions), "zlib", complevel=4, chunksizes=chunks
            )
            for number, path in enumerate(paths):
                variable[number] = pftools.read_pfb(path)

    return race(
        "PFB series to gzip netCDF",
        partial(
            slabio.convert, paths, target, "v", stack="time", compression="gzip", chunks=chunks
        ),
        {"pftools and netCDF4": by_hand},
        check=lambda _: equal_to(values)(read_netcdf4(target)),
        before=partial(remove, target),
        nbytes=values.nbytes,
        target=3,
        turns=3,
    )


SIDE = 23200  # Its square in float64 is just above 4 GiB.


def rechunk(source, target):
    def check(_):
        for select in (np.s_[:, -50:], np.s_[SIDE // 2, :300]):
            equal_to(slabio.open(source)["v"][select])(slabio.open(target)["v"][select])

    work = partial(slabio.convert, source, target, memory="256MiB", chunks=(SIDE, 8))
    return work, check, partial(remove, target)


def rows_to_columns(folder):
    source, block = folder / "rows.h5", field((SIDE // 16, SIDE))
    for number in range(16):
        rows = slabio.distribute(block + number, dims=("y", "x"))
        slabio.save(rows, source, "v", append="y", chunks=(10, SIDE))
    timing = elsewhere("benchmarks.many:rechunk", source, folder / "columns.h5")()
    bound = 1.5 * 256 + 32
    verdict = "within" if timing.peak <= bound * MIB else "**beyond**"
    name = 'Convert 4 GiB from row to column chunks, memory="256MiB"'
    return Row(
        name,
        timing.seconds,
        nbytes=8 * SIDE**2,
        peak=timing.peak,
        note=f"{verdict} {bound:.0f} MiB",
    )
