"""Appends of times that the file has already, or that do not follow its last."""

import warnings

import numpy as np
import pytest
import xarray as xr

import slabio
from tests.support import on_root, snapshot

pytestmark = pytest.mark.collective
KINDS = {
    "run.nc": {},
    "gzip.nc": {"compression": "gzip", "chunks": {"time": 2}},
    "classic.nc": {"netcdf_format": "cdf2"},
    "run.h5": {},
    "run.zarr": {"chunks": {"time": 2}},
}


def steps(times, values):
    field = np.repeat(np.array(values, "f4")[:, None], 5, axis=1)
    coords = {"time": np.array(times, float)}
    return slabio.distribute(field, "x", name="v", dims=["time", "x"], coords=coords)


def stored(path):
    def read():
        if path.suffix == ".h5":
            import h5py

            with h5py.File(path) as file:
                return file["time"][:].tolist(), file["v"][:].mean(axis=1).tolist()
        with xr.open_dataset(path, engine="zarr" if path.is_dir() else "netcdf4") as found:
            return found.time.values.tolist(), found.v.mean("x").values.tolist()

    return on_root(read)


@pytest.mark.parametrize("suffix", [".nc", ".h5", ".zarr"])
@pytest.mark.parametrize("start", [0.0, np.datetime64("2020-01-01T00", "h")])
def test_a_repeated_time_is_refused_and_an_earlier_one_warns(folder, suffix, start):
    path = folder / f"run{suffix}"

    def append(hour):
        step = slabio.distribute(np.ones(4), dims=["x"], coords={"time": start + hour})
        slabio.save(step, path, "v", append="time")

    with warnings.catch_warnings(action="error", category=UserWarning):
        append(0)
        append(3)
    with pytest.warns(UserWarning, match="time: the time runs backwards"):
        append(1)
    for hour in (0, 1, 3):
        with pytest.raises(ValueError, match=r"has the time .* already.*rewind=.*duplicates="):
            append(hour)
    assert slabio.open(path)["v"].shape == (3, 4)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(
    ("duplicates", "expected"), [("first", [1, 2, 3, 20, 40]), ("last", [10, 2, 30, 50, 40])]
)
def test_duplicates_chooses_the_step_that_stays(folder, name, duplicates, expected):
    slabio.save(steps([0, 1, 2], [1, 2, 3]), folder / name, append="time", **KINDS[name])
    again = steps([0, 3, 2, 4, 3], [10, 20, 30, 40, 50])
    slabio.save(again, folder / name, append="time", duplicates=duplicates)
    assert stored(folder / name) == ([0, 1, 2, 3, 4], expected)


@pytest.mark.parametrize("name", KINDS)
def test_one_step_that_the_file_has(folder, name):
    path = folder / name
    slabio.save(steps([0, 1], [1, 2]), path, append="time", **KINDS[name])
    before = on_root(lambda: snapshot(path))
    step = slabio.distribute(np.full(5, 7, "f4"), name="v", dims=["x"], coords={"time": 0.0})
    slabio.save(step, path, append="time", duplicates="first")
    assert on_root(lambda: snapshot(path)) == before
    slabio.save(step, path, append="time", duplicates="last")
    assert stored(path) == ([0, 1], [7, 2])


def test_a_conversion_that_is_run_again_adds_only_what_is_new(folder):
    for day in range(3):
        slabio.save(steps([day], [day + 5]), folder / f"day{day}.nc")
        for _ in range(2):
            options = {"concat": "time", "append": "time", "duplicates": "first"}
            slabio.convert(folder / "day*.nc", folder / "all.zarr", **options)
    assert stored(folder / "all.zarr") == ([0, 1, 2], [5, 6, 7])


def test_a_coordinate_that_is_no_time_may_repeat(folder):
    ids = slabio.distribute(np.ones(2), name="v", dims=["cell"], coords={"cell": [4, 5]})
    for _ in range(2):
        slabio.save(ids, folder / "cells.nc", append="cell")
    assert slabio.open(folder / "cells.nc")["cell"][...].tolist() == [4, 5, 4, 5]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"duplicates": "first"}, "needs append="), ({"append": "time", "duplicates": 1}, "takes")],
)
def test_a_wrong_use_of_duplicates(folder, options, message):
    with pytest.raises(ValueError, match=message):
        slabio.save(steps([0], [0]), folder / "run.nc", **options)
