"""Many files as one array, and conversion."""

from functools import partial

import netCDF4
import numpy as np
import xarray
from parflow.tools import io as pftools

import slabio
from benchmarks.harness import MIB, Row, elsewhere, equal_to, field, race, remove
from benchmarks.hdf5 import read_netcdf4

VARIABLES = "pqrstuvw"


def rows(folder):
    yield small_files(folder, alike=True)
    yield small_files(folder, alike=False)
    yield one_of_many_variables(folder)
    yield tiles(folder, compression=None)
    yield tiles(folder, compression="zlib")
    yield series_to_netcdf(folder)
    yield rows_to_columns(folder)


def small_files(folder, alike, count=2000):
    """Equal headers are parsed once. Of others, slabio reads what a join needs."""
    values = field((count, 18, 36), "f4")
    paths = [folder / f"day{number}.nc" for number in range(count)]
    for number, path in enumerate(paths):
        coords = {"time": [float(number)], "lat": np.arange(18.0), "lon": np.arange(36.0)}
        array = xarray.DataArray(
            values[number : number + 1], coords, name="v", attrs={"units": "K"}
        )
        array.attrs["history"] = f"run {0 if alike else number}"
        array.to_netcdf(path, engine="netcdf4")
    name = f"Open {count:,} small netCDF files, {'equal' if alike else 'differing'} headers"
    return opening(name, paths, None, values)


def one_of_many_variables(folder, count=300):
    """As in an archive: a record dimension, several compressed variables and a history."""
    values = field((count, 18, 36), "f4")
    paths = [folder / f"month{number}.nc" for number in range(count)]
    for number, path in enumerate(paths):
        with netCDF4.Dataset(path, "w") as file:
            file.history = f"run {number}"
            for dim, cells in (("time", [number]), ("lat", range(18)), ("lon", range(36))):
                file.createDimension(dim, None if dim == "time" else len(cells))
                file.createVariable(dim, "f8", (dim,))[:] = list(cells)
            for name in VARIABLES:
                file.createVariable(name, "f4", tuple(file.dimensions), "zlib")[0] = values[number]
    name = f"Open one of 8 variables in {count} netCDF files, differing headers"
    return opening(name, paths, "v", values)


def opening(name, paths, variable, values):
    # xarray's quickest settings, which take the files' order and coordinates on trust.
    trusting = {
        "data_vars": "minimal",
        "coords": "minimal",
        "compat": "override",
        "join": "override",
        "drop_variables": variable and [other for other in VARIABLES if other != variable],
    }
    return race(
        name,
        partial(slabio.open, paths, variable, concat="time"),
        {
            "xarray": partial(
                xarray.open_mfdataset, paths, combine="nested", concat_dim="time", **trusting
            )
        },
        check=lambda dataset: equal_to(values[::97])(np.asarray(dataset["v"][::97])),
        turns=2,
    )


def tiles(folder, compression, ranks=(12, 12)):
    """Each rank's file says where it lies, as those of FMS do, so no two headers are equal."""
    values = field((8, 1080, 1440), "f4")
    height, width = (n // count for n, count in zip(values.shape[1:], ranks, strict=True))
    paths = [folder / f"ocean.nc.{rank:04}" for rank in range(ranks[0] * ranks[1])]
    for path, (row, column) in zip(paths, np.ndindex(ranks), strict=True):
        y, x = np.arange(height) + row * height, np.arange(width) + column * width
        with netCDF4.Dataset(path, "w") as file:
            for dim, cells in (("time", np.arange(len(values))), ("y", y), ("x", x)):
                file.createDimension(dim, len(cells))
                file.createVariable(dim, "f8", (dim,))[:] = cells
                file[dim].domain_decomposition = cells[[0, -1]]
            variable = file.createVariable("v", "f4", tuple(file.dimensions), compression)
            variable[:] = values[:, y[0] : y[-1] + 1, x[0] : x[-1] + 1]

    def by_hand():
        """The loop is told the shape of the whole, and that the coordinates are indices."""
        whole = np.empty_like(values)
        for path in paths:
            with netCDF4.Dataset(path) as file:
                file.set_auto_mask(False)
                y, x = int(file["y"][0]), int(file["x"][0])
                whole[:, y : y + height, x : x + width] = file["v"][:]
        return whole

    return race(
        f"Join {len(paths)} netCDF tiles, {'gzip' if compression else 'uncompressed'}",
        lambda: slabio.load(paths, "v", concat=("y", "x")).local,
        {"netCDF4": by_hand},
        check=equal_to(values),
        nbytes=values.nbytes,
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
