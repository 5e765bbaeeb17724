"""Classic files made by netCDF4, and comparisons with what it reads."""

import shutil
import subprocess

import netCDF4
import numpy as np
import pytest

import slabio
from tests.support import assert_same, sample

VERSIONS = {1: "NETCDF3_CLASSIC", 2: "NETCDF3_64BIT_OFFSET", 5: "NETCDF3_64BIT_DATA"}
RECORDS = {"t": ("f8", ()), "flag": ("i1", ("x",)), "u": ("i2", ("y", "x")), "v": ("f4", ("x",))}
LENGTHS = {"y": 3, "x": 5}


def ncdump(path, *flags):
    """The output of the netCDF library's own tool, which must read the whole file."""
    if not shutil.which("ncdump"):
        pytest.skip("ncdump is not installed")
    run = subprocess.run(["ncdump", *flags, path], capture_output=True)
    assert (run.returncode, run.stderr) == (0, b""), path
    return run.stdout.decode(errors="replace")


def steps_of(name, count):
    dtype, dims = RECORDS[name]
    return sample((9, *(LENGTHS[dim] for dim in dims)), dtype, len(name))[:count]


def write(path, version=1, records=4, names=tuple(RECORDS)):
    """Fixed and record variables, most of which need padding."""
    with netCDF4.Dataset(path, "w", format=VERSIONS[version]) as file:
        file.title = "tëst"
        for dim, length in {"t": None, **LENGTHS}.items():
            file.createDimension(dim, length)
        file.createVariable("level", "i2", ("y",))[:] = [7, 8, 9]
        file.createVariable("scalar", "f8")[...] = 2.5
        file.createVariable("word", "S1", ("x",))[:] = np.frombuffer(b"hello", "S1")
        file["level"].setncatts({"units": "m", "steps": np.int16([1, 2, 3]), "one": np.float32(1)})
        for name in names:
            dtype, dims = RECORDS[name]
            file.createVariable(name, dtype, ("t", *dims), fill_value=77 if name == "u" else None)
        file.set_auto_maskandscale(False)
        for name in names:
            file[name][:records] = steps_of(name, records)
    return path


def assert_same_attrs(ours, theirs):
    assert list(ours) == theirs.ncattrs()
    for name, value in ours.items():
        expected = theirs.getncattr(name)
        assert type(value) is type(expected) or isinstance(value, bytes), name
        assert_same(value, expected)


def assert_reads_as_netcdf4(path):
    ours = slabio.open(path, decode=False, comm=slabio.SELF)
    with netCDF4.Dataset(path) as theirs:
        theirs.set_auto_maskandscale(False)
        theirs.set_auto_chartostring(False)
        assert set(ours) == set(theirs.variables)
        assert_same_attrs(ours.attrs, theirs)
        for name, variable in theirs.variables.items():
            assert (ours[name].dims, ours[name].shape) == (variable.dimensions, variable.shape)
            assert_same(ours[name][...], np.asarray(variable[...], variable.dtype))
            assert_same_attrs(ours[name].attrs, variable)
