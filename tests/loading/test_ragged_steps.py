"""Choosing the steps of CF's contiguous ragged arrays, in one file and in a join."""

from functools import partial

import netCDF4
import numpy as np
import pytest

import slabio


def write(path, times, counts, first):
    with netCDF4.Dataset(path, "w") as file:
        file.featureType = "profile"
        file.createDimension("time", len(times))
        file.createDimension("particle", sum(counts))
        file.createVariable("time", "f8", "time")[:] = times
        file.createVariable("count", "i8", "time").sample_dimension = "particle"
        file.createVariable("x", "i4", "particle")[:] = first + np.arange(sum(counts))
        file["count"][:] = counts


@pytest.mark.parametrize("join", [{}, {"concat": "time", "duplicates": "last"}], ids=str)
@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({}, list(range(9))),
        ({"select": {"time": 2}}, [2, 3, 4]),
        ({"select": {"time": 1}}, []),
        ({"select": {"time": [-1, 0], "particle": slice(3, None)}}, [8, 0, 1]),
        ({"sel": {"time": slice(10, 30)}, "select": {"time": -1}}, [5, 6, 7, 8]),
        ({"sel": {"time": 19}}, [2, 3, 4]),
    ],
    ids=str,
)
def test_a_step_has_its_own_samples(tmp_path, join, choice, expected):
    if join:
        write(tmp_path / "his.0.nc", [0, 10, 20], [2, 0, 1], 0)
        write(tmp_path / "his.1.nc", [20, 30], [3, 4], 2)
    else:
        write(tmp_path / "his.0.nc", [0, 10, 20, 30], [2, 0, 3, 4], 0)
    dataset = slabio.open(source := f"{tmp_path}/his.*.nc", **join)
    assert slabio.load(source, "x", **choice, **join).local.tolist() == expected
    assert dataset["x"].read(**choice).tolist() == expected
    assert dataset.load(["x"], **choice)["x"].local.tolist() == expected
    copy = partial(slabio.convert, source, tmp_path / "part.nc", "x", **choice, **join)
    if "particle" in choice.get("select", ()):
        with pytest.raises(ValueError, match="would be wrong"):
            copy()
        return
    copy(rename={"particle": "drop"})
    with netCDF4.Dataset(tmp_path / "part.nc") as file:
        assert file["x"][:].tolist() == expected
        assert (file["count"][:].sum(), file["count"].sample_dimension) == (len(expected), "drop")
