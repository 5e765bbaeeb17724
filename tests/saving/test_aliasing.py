"""Saving data that is read, lazily, from the file that the save changes."""

import numpy as np
import pytest
import xarray as xr

import slabio

pytestmark = pytest.mark.timeout(60)

VALUES = np.arange(6 * 5000.0).reshape(6, 5000)


@pytest.fixture(params=["a.nc", "classic.nc", "a.h5"])
def path(request, tmp_path):
    options = {"netcdf_format": "cdf2"} if "classic" in request.param else {}
    path = tmp_path / request.param
    slabio.save(xr.Dataset({"a": (("t", "x"), VALUES)}), path, append="t", **options)
    return path


@pytest.fixture(params=["dask", "xarray", "slabio"])
def lazy(request, path):
    if request.param == "slabio":
        return slabio.open(path)["a"]
    chunks = {"t": 2, "x": 2000} if request.param == "dask" else None
    return xr.open_dataset(path, engine="slabio", chunks=chunks).a


@pytest.mark.parametrize("memory", [None, "96kB"])
def test_a_variable_is_added_to_its_own_file(path, lazy, memory):
    slabio.save(lazy, path, "b", mode="a", memory=memory)
    for name in "ab":
        np.testing.assert_array_equal(slabio.load(path, name).local, VALUES)


def test_a_variable_is_appended_to_itself(path, lazy):
    slabio.save(lazy, path, "a", append="t", memory="96kB")
    np.testing.assert_array_equal(slabio.load(path, "a").local, np.tile(VALUES, (2, 1)))


@pytest.mark.parametrize("chunks", [None, {"t": 1}])
def test_a_variable_is_reversed_in_place(path, chunks):
    old = xr.open_dataset(path, engine="slabio", chunks=chunks).a
    slabio.save(old[::-1], path, region=..., memory="96kB")
    np.testing.assert_array_equal(slabio.load(path, "a").local, VALUES[::-1])
