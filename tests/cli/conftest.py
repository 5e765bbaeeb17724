import shlex
from typing import NamedTuple

import netCDF4
import numpy as np
import pytest

from slabio.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Run a command line in this process, in an empty folder; `status` is the one expected."""
    monkeypatch.chdir(tmp_path)

    def run(line, *more, status=0):
        capsys.readouterr()
        result = Result(main([*shlex.split(line), *map(str, more)]), *capsys.readouterr())
        assert status is None or result.status == status, result
        if result.status == 2:
            errors = [line for line in result.err.splitlines() if ": warning: " not in line]
            assert len(errors) == 1 and errors[0].startswith("slabio: error: ")
        assert not list(tmp_path.glob("**/.*.slabio/work-*"))
        return result

    return run


@pytest.fixture
def climate(tmp_path):
    """Write climate.nc with netCDF4, and give its temperature, of which one cell is missing."""
    values = np.arange(6 * 4 * 5, dtype="f4").reshape(6, 4, 5)
    values[5, 1, 2] = np.nan
    with netCDF4.Dataset(tmp_path / "climate.nc", "w") as file:
        file.title = "A small climate"
        for dim, n, units in (("time", 6, "days since 2020-01-01"), ("y", 4, "m"), ("x", 5, "m")):
            file.createDimension(dim, None if dim == "time" else n)
            file.createVariable(dim, "f8", dim).units = units
            file[dim][:] = np.arange(n) * 10
        dims = ("time", "y", "x")
        tas = file.createVariable("tas", "f4", dims, "zlib", 3, fill_value=-1, chunksizes=(2, 4, 5))
        tas.setncatts({"units": "K", "long_name": "air temperature"})
        tas[:] = np.ma.masked_invalid(values)
        height = file.createVariable("height", "i2", dims[1:], fill_value=-99)
        height.scale_factor = 0.5
        height[:] = np.ma.masked_equal(np.arange(20.0).reshape(4, 5), 0)
    return values
