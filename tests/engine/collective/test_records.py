"""The record variables of classic netCDF are written together, in whole records."""

import netCDF4
import numpy as np
import pytest

import slabio
from slabio.engine.collective import records
from tests.counting import io_counters
from tests.support import assert_same, from_all, on_root, snapshot

pytestmark = pytest.mark.collective
COUNT = 3000
VALUES = {
    f"v{n}": (np.arange(COUNT * np.prod(shape, dtype=int)) % 97 + n)
    .astype(kind)
    .reshape(-1, *shape)
    for n, (kind, shape) in enumerate([("f4", ()), ("i1", (3,)), ("f8", (2, 3)), ("i2", ())] * 3)
}


def data(split, rows=slice(None)):
    dims = {1: ("time",), 2: ("time", "x"), 3: ("time", "y", "x")}
    return {k: slabio.distribute(v[rows], split, dims=dims[v.ndim]) for k, v in VALUES.items()}


def assert_stored(path, expected=VALUES):
    def check():
        with netCDF4.Dataset(path) as file:
            for name, values in expected.items():
                assert_same(file[name][...].filled(), values)

    on_root(check)


@pytest.mark.parametrize("split", [0, None])
def test_few_writes_give_the_bytes_of_many(folder, monkeypatch, split):
    options = {"unlimited": "time", "netcdf_format": "cdf2"}
    given = data(split)
    with io_counters() as counted:
        slabio.save(given, folder / "a.nc", **options)
    assert sum(from_all(counted["syscw"])) < 100
    assert_stored(folder / "a.nc")
    monkeypatch.setattr(records, "_SHORT", 0)
    slabio.save(given, folder / "b.nc", **options)
    assert snapshot(folder / "a.nc") == snapshot(folder / "b.nc")


def test_conversions_appends_and_regions(folder):
    path, first = folder / "a.nc", slice(2000)
    slabio.save(data(0, first), folder / "first.h5", compression="gzip", chunks={"time": 300})
    slabio.save(data(0, slice(2000, None)), folder / "rest.zarr")
    with io_counters() as counted:
        slabio.convert(folder / "first.h5", path, unlimited="time", netcdf_format="cdf5")
        slabio.convert(folder / "rest.zarr", path, append="time")
    assert sum(from_all(counted["syscw"])) < 200
    assert_stored(path)
    slabio.save(data(0, slice(10)), path, region={"time": slice(50, 60)})
    slabio.save({"v0": np.zeros(5, "f4"), "v3": np.ones(5, "i2")}, path, region=slice(5))
    expected = {name: np.concatenate([v[:50], v[:10], v[60:]]) for name, v in VALUES.items()}
    expected["v0"][:5], expected["v3"][:5] = 0, 1
    assert_stored(path, expected)
