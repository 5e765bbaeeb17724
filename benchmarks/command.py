"""The command's start-up, and edits of metadata in a small file and in a large one."""

import subprocess
import sys
from functools import partial

import netCDF4
import numpy as np
import zarr

import slabio
from benchmarks.harness import MIB, equal_to, race, remove

INFO = """
import sys, netCDF4
with netCDF4.Dataset(sys.argv[1]) as file:
    for name, variable in file.variables.items():
        print(variable, variable.chunking(), variable.filters())
        if name in file.dimensions:
            values = variable[:]
            ends = values[[0, -1]]
            if "since" in variable.units:
                ends = netCDF4.num2date(ends, variable.units, variable.calendar)
            print(*ends, values[1] - values[0])
"""
COPY = """
import sys, netCDF4
with netCDF4.Dataset(sys.argv[1]) as old, netCDF4.Dataset(sys.argv[2], "w") as new:
    for name, dim in old.dimensions.items():
        new.createDimension(name, len(dim))
    for name, variable in old.variables.items():
        new.createVariable(name, variable.dtype, variable.dimensions).setncatts(variable.__dict__)
        new[name][:] = variable[:]
"""


def python(*arguments):
    return partial(subprocess.check_output, [sys.executable, *map(str, arguments)], text=True)


def start_up(folder):
    path, copy = folder / "small.nc", folder / "small copy.nc"
    values = np.arange(12 * 18 * 36, dtype="f4").reshape(12, 18, 36)
    units = {"time": "days since 2000-01-01", "lat": "degrees_north", "lon": "degrees_east"}
    with netCDF4.Dataset(path, "w") as file:
        for dim, n in zip(units, values.shape, strict=True):
            file.createDimension(dim, n)
            file.createVariable(dim, "f8", dim).units = units[dim]
            file[dim][:] = np.arange(n)
        file["time"].calendar = "noleap"
        file.createVariable("tas", "f4", tuple(units))[:] = values

    def check_copy(_):
        with netCDF4.Dataset(copy) as file:
            equal_to(values)(file["tas"][:])

    yield race(
        "`slabio info` of a small netCDF file, start-up included",
        python("-m", "slabio", "info", path),
        {"a netCDF4 script": python("-c", INFO, path)},
        check=lambda text: equal_to(True)("2000-01-12" in text),
    )
    yield race(
        "`slabio convert` of a small netCDF file, start-up included",
        python("-m", "slabio", "convert", path, copy),
        {"a netCDF4 script": python("-c", COPY, path, copy)},
        before=partial(remove, copy),
        check=check_copy,
    )


def sparse(path, nbytes):
    """Write a variable of which only the last MiB takes up space, and give the path."""
    shape, last = (nbytes // MIB, MIB // 4), np.ones(MIB // 4, "f4")
    if path.suffix == ".zarr":
        group = zarr.create_group(path)
        group.create_array("v", shape=shape, chunks=(1, shape[1]), dtype="f4")[-1] = last
        return path
    variant = "NETCDF3_64BIT_DATA" if path.suffix == ".cdf" else "NETCDF4"
    with netCDF4.Dataset(path, "w", format=variant) as file:
        file.set_fill_off()
        for dim, n in zip("yx", shape, strict=True):
            file.createDimension(dim, n)
        file.createVariable("v", "f4", ("y", "x")).units = "mm"
        file["v"][-1] = last
    return path


def edits(folder):
    def set_units(path):
        slabio.edit(path, "v", attrs={"units": "km"})
        return path

    def check(path):
        equal_to("km")(slabio.load(path, "v", select=-1).attrs["units"])

    for name, suffix in {"netCDF-4": "nc", "classic netCDF": "cdf", "Zarr": "zarr"}.items():
        small, large = (sparse(folder / f"edit{n}.{suffix}", n * MIB) for n in (1, 4096))
        yield race(
            f"Edit one attribute of {name} at 4 GiB",
            partial(set_units, large),
            {"the same at 1 MiB": partial(set_units, small)},
            check=check,
        )
        remove(small, large)


def rows(folder):
    yield from start_up(folder)
    yield from edits(folder)
