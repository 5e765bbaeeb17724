"""Vectorised indexing through the xarray engine, against xarray's own in memory."""

import tracemalloc

import numpy as np
import pytest

import slabio

xr = pytest.importorskip("xarray")


def along(dims, cells):
    return xr.DataArray(np.array(cells, int), dims=dims)


@pytest.mark.parametrize(
    "key",
    [
        {"y": along("id", [5, 0, -1, 5]), "x": along("id", [1, 8, 2, 1])},
        {"t": along("id", [3, 0]), "x": along("id", [1, 8]), "y": slice(None, None, -2)},
        {"t": along("id", [3, 0]), "y": along("id", [1, 2]), "x": along("id", [1, 8])},
        {"y": along("id", [2, 2]), "x": along("id", [4, 4]), "t": 1},
        {"y": along("id", [2, 2]), "x": along("id", [4, 5]), "t": [4, 1, 1]},
        {"x": along("a", [1, 2]), "y": along(("a", "b"), [[0, 1, 2], [5, 4, 0]])},
        {"x": along(("a", "b"), [[0, 1, 2], [5, 4, 0]])},
        {"y": along("id", [3]), "x": along("id", [4])},
        {"y": along("id", []), "x": along("id", [])},
    ],
)
def test_values_are_those_of_an_array_in_memory(tmp_path, key):
    field = xr.DataArray(np.arange(315.0).reshape(5, 7, 9), dims=("t", "y", "x"), name="v")
    slabio.save(field, path := tmp_path / "a.nc", chunks=(2, 3, 4), compression="gzip")
    with xr.open_dataset(path, engine="slabio", cache=False) as dataset:
        xr.testing.assert_equal(dataset["v"].isel(key), field.isel(key))
        xr.testing.assert_equal(dataset["v"].isel(key).T, field.isel(key).T)


def test_stations_do_not_take_the_memory_of_their_outer_product(tmp_path):
    field = xr.DataArray(np.ones((64, 500, 500), "f4"), dims=("t", "y", "x"), name="v")
    slabio.save(field, path := tmp_path / "a.nc")
    cells = along("id", np.arange(500))
    with xr.open_dataset(path, engine="slabio") as dataset:
        tracemalloc.start()
        total, peak = (
            dataset["v"].isel(y=cells, x=cells).values.sum(),
            tracemalloc.get_traced_memory()[1],
        )
        tracemalloc.stop()
    assert total == 64 * 500
    assert peak < field.nbytes / 2
