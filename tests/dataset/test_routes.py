"""What holds on every route by which values are read: missing cells, and each byte read once."""

import os
import threading
import time

import netCDF4
import numpy as np
import pytest
import xarray as xr

import slabio
from tests.counting import io_counters
from tests.servers import WebServer
from tests.support import assert_same, from_all, on_root, orthogonal, sample

ALL = slice(None)


def write_with_gaps(path, dtype, attrs):
    """A variable whose last row and one further cell are never written."""
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("y", 4)
        file.createDimension("x", 6)
        variable = file.createVariable("v", dtype, ("y", "x"), fill_value=attrs.get("fill"))
        if "scale" in attrs:
            variable.scale_factor = attrs["scale"]
        variable[:2], variable[2, 1:] = np.arange(12).reshape(2, 6), 5


def expected_of(path):
    with netCDF4.Dataset(path) as file:
        return file["v"][:]


def assert_same_cells(actual, expected):
    if actual.dtype.kind == "f":
        assert type(actual) is np.ndarray
        actual = np.ma.masked_invalid(actual)
    else:
        assert np.ma.isMaskedArray(actual) == np.ma.is_masked(expected)
    assert np.ma.asarray(actual).tolist() == np.ma.asarray(expected).tolist()


KINDS = [("i2", {"fill": -9}), ("i4", {}), ("f4", {}), ("i2", {"scale": 0.5})]


@pytest.mark.collective
@pytest.mark.parametrize(("dtype", "attrs"), KINDS)
def test_missing_cells_are_those_of_netcdf4(folder, dtype, attrs):
    path = folder / "a.nc"
    on_root(lambda: write_with_gaps(path, dtype, attrs))
    expected, dataset = on_root(lambda: expected_of(path)), slabio.open(path)
    variable = dataset["v"]
    assert expected.mask.sum() == 7
    for array in slabio.load(path), dataset.load(split=1)["v"], variable.load(dtype="f8"):
        assert_same_cells(array.local, expected[array.region])
    (block,) = variable.stream("y")
    assert_same_cells(block.local, expected[block.region])
    layout = slabio.Layout((4, 6))
    assert_same_cells(layout.load(path), expected[layout.part])
    for key in np.s_[:], np.s_[0], np.s_[2, :3], np.s_[[3, 0]]:
        assert_same_cells(variable[key], expected[key])
    assert_same_cells(variable.read_many([2, 0]), expected[[2, 0]])
    assert_same_cells(variable.read_many([[2], [0]]), expected[[2, 0], None])
    assert_same_cells(variable.read(2, out=np.empty(6, variable.dtype)), expected[2])
    assert_same_cells(np.asanyarray(variable), expected)


def test_a_masked_buffer_gets_the_mask_of_each_read(tmp_path):
    write_with_gaps(path := tmp_path / "a.nc", "i2", {"fill": -9})
    variable, row = slabio.open(path)["v"], np.ma.zeros(6, "i2")
    assert variable.read(3, out=row) is row and row.count() == 0
    assert variable.read(0, out=row).tolist() == list(range(6))
    assert type(slabio.open(path, decode=False)["v"][3]) is np.ndarray


@pytest.mark.parametrize(("dtype", "attrs"), [KINDS[0], *KINDS[2:]])
def test_missing_cells_are_nan_in_xarray(tmp_path, dtype, attrs):
    write_with_gaps(path := tmp_path / "a.nc", dtype, attrs)
    assert_same_cells(xr.open_dataarray(path, engine="slabio").values, expected_of(path))
    with xr.open_dataset(path, mask_and_scale=False) as stock:
        assert xr.open_dataset(path, engine="slabio", mask_and_scale=False).identical(stock)


@pytest.mark.collective
def test_a_mask_follows_scattered_cells_into_the_file(folder, comm):
    ids = np.arange(12)[::-1][comm.rank :: comm.size]
    block = np.ma.masked_equal(ids.astype("i4"), 11)
    slabio.save(slabio.Layout((12,), (ids,)).wrap(block), folder / "a.nc", "v")
    assert on_root(lambda: expected_of(folder / "a.nc").tolist()) == [*range(11), None]


def settle(*paths):
    """Chunks of a file that was written within the last tick of the clock are not cached."""
    time.sleep(0.03)
    return sum(map(os.path.getsize, paths))


def test_shared_coordinates_are_read_once(tmp_path):
    cells, dims = sample((100, 120)), ("y", "x")
    fields = {f"v{n}": (dims, cells.astype("f4")) for n in range(6)}
    coords = {"lat": (dims, cells), "lon": (dims, cells + 1), "x": np.arange(120)}
    xr.Dataset(fields, coords).to_netcdf(path := tmp_path / "a.nc")
    dataset = slabio.open(path)
    for select in None, {"x": slice(1, None)}, (ALL, slice(1, None)):
        dataset.load(select=select)
        with io_counters() as counted:
            arrays = dataset.load(select=select)
        assert counted["rchar"] < 1.1 * path.stat().st_size
        assert_same(arrays["v5"].coords["lat"].values, cells[:, 1:] if select else cells)
    arrays["v0"].coords["x"].values[:] = 0
    assert arrays["v1"].coords["x"].values[0] == 1
    with pytest.raises(ValueError, match="read-only"):
        arrays["v0"].coords["lon"].values[:] = 0


def test_series_across_files_decode_each_chunk_once(tmp_path):
    values = sample((24, 40, 40), "f4")
    for n in range(3):
        field = slabio.distribute(values[8 * n : 8 * n + 8], dims=("time", "y", "x"))
        slabio.save(field, tmp_path / f"{n}.h5", "t", chunks=(1, 20, 40), compression="gzip")
    variable = slabio.open(tmp_path, concat="time", cache=0)["t"]
    stations = [(slice(None, None, -1), y, [x, 3, x]) for y, x in enumerate(range(39, -1, -1))]
    variable.read_many(stations)
    with io_counters() as counted:
        series = variable.read_many(stations)
    assert_same(series, np.stack([orthogonal(values, key) for key in stations]))
    assert counted["rchar"] < 1.2 * settle(*tmp_path.glob("*.h5"))


def test_the_xarray_engine_keeps_chunks_until_it_is_closed(tmp_path):
    values = sample((20, 30, 30), "f4")
    slabio.save(values, path := tmp_path / "a.nc", "t", chunks=(20, 15, 15), compression="gzip")
    size = settle(path)

    def bytes_for(lazy, steps):
        with io_counters() as counted:
            assert_same(np.stack([lazy["t"][n].values for n in steps]), values[steps])
        return counted["rchar"]

    with xr.open_dataset(path, engine="slabio") as lazy:
        bytes_for(lazy, [0, 1])
        assert bytes_for(lazy, range(20)) < size / 10
    assert bytes_for(lazy, [0]) > size / 2
    assert bytes_for(xr.open_dataset(path, engine="slabio", chunk_cache=0), range(4)) > 2 * size


@pytest.mark.collective
def test_small_remote_variables_are_fetched_side_by_side(folder, comm, loopback):
    arrays = {f"v{n}": sample((300, 40), "f8", seed=n) for n in range(4)}
    slabio.save(arrays, folder / "a.zarr", chunks=(300, 40))
    with WebServer(folder) as web:
        loopback(url := from_all(web.url)[0])
        dataset, all_four = slabio.open(f"{url}/a.zarr"), threading.Barrier(4, timeout=20)
        # No chunk is served until all four are asked for.
        web.fault = lambda key, _: None if "/c/" not in key or all_four.wait() >= 0 else 500
        for name, array in dataset.load().items():
            assert_same(array.gather(), arrays[name])
