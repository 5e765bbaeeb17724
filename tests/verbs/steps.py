"""The steps of a small run, the files to write them to, and outside readers of those."""

import h5py
import netCDF4
import numpy as np
import zarr

import slabio
from tests.support import assert_same, on_root, sample

SHAPE = (6, 10)
TARGETS = {
    "netcdf": ("a.nc", {}),
    "netcdf-gzip": ("a.nc", {"compression": "gzip", "chunks": {"time": 3, "y": 4, "x": 4}}),
    "classic": ("a.nc", {"netcdf_format": "cdf5"}),
    "hdf5": ("a.h5", {"chunks": {"time": 1, "y": 3, "x": 7}}),
    "hdf5-lzf": ("a.h5", {"compression": "lzf", "chunks": {"time": 2}}),
    "zarr": ("a.zarr", {}),
    "zarr-shards": ("a.zarr", {"chunks": {"time": 2, "y": 3}, "shards": {"time": 4, "y": 6}}),
    "zarr2": ("a.zarr", {"zarr_format": 2, "chunks": {"time": 1, "x": 4}}),
}
MAIN = ["netcdf", "classic", "hdf5", "zarr"]
RUN = sample((12, *SHAPE))


def field(values, split="y", **labels):
    dims = ("time", "y", "x")[-np.ndim(values) :]
    return slabio.distribute(values, split, dims=dims, **labels)


def step(number, run=RUN):
    return {"h": field(run[number]), "u": field(-run[number], "x"), "mass": number * 1.5}


def theirs(path, name):
    """A variable as the format's own library reads it."""

    def read():
        if path.suffix == ".zarr":
            return zarr.open_group(path, mode="r")[name][...]
        if path.suffix == ".h5":
            with h5py.File(path) as file:
                return file[name][...]
        with netCDF4.Dataset(path) as file:
            file.set_auto_maskandscale(False)
            return file[name][...]

    return on_root(read)


def assert_steps(path, numbers):
    numbers = list(numbers)
    assert_same(theirs(path, "h"), RUN[numbers])
    assert_same(theirs(path, "u"), -RUN[numbers])
    assert_same(theirs(path, "mass"), np.array(numbers) * 1.5)
    assert_same(theirs(path, "time"), np.array(numbers) / 2)


def write(out, numbers):
    for number in numbers:
        out.write(step(number), at=number / 2)
