"""A save of xarray's objects keeps what ``to_netcdf`` keeps."""

import netCDF4
import numpy as np
import pytest
import xarray as xr

import slabio
from tests.support import assert_same, on_root


def characters(words, width):
    return np.array(words, f"S{width}").view("S1").reshape(len(words), width)


def write_source(path):
    with netCDF4.Dataset(path, "w") as file:
        for dim, n in {"time": None, "x": 3, "DateStrLen": 19, "length": 8}.items():
            file.createDimension(dim, n)

        def add(name, dtype, dims, values, fill_value=None, **attrs):
            variable = file.createVariable(name, dtype, dims, fill_value=fill_value)
            variable[...] = values
            variable.setncatts(attrs)

        add("time", "f8", ["time"], [0, 1], units="days since 2020-01-01", calendar="standard")
        add("Times", "S1", ["time", "DateStrLen"], characters(["2020-01-01", "2020-01-02"], 19))
        add("station", "S1", ["x", "length"], characters(["é".encode(), b"bb", b""], 8))
        file["station"].setncattr("_Encoding", "utf-8")
        add("quality", "S1", ["x"], np.array([b" ", b"1", b"4"]), b" ")
        add("note", str, ["x"], np.array(["?", "a", "b"], object), "?")
        add("crs", "S1", [], b"")
        add("land", "i1", ["time", "x"], [[0, 1, 1], [1, 0, 0]])
        file["land"].setncattr("dtype", "bool")
        add("height", "f8", [], 2)
        add("depth", "f8", [], 5)
        holed = [[1, -9, 3], [4, 5, -9]]
        add("air", "f4", ["time", "x"], holed, -9, coordinates="height station")
        add("soil", "i2", ["time", "x"], holed, missing_value=np.int16(-9), coordinates="depth")
        add("wait", "i4", ["time"], [1, 2], units="hours")
        file["wait"].setncattr("dtype", "timedelta64[ns]")


@pytest.mark.collective
def test_a_file_comes_through_as_it_was(folder):
    on_root(lambda: write_source(folder / "a.nc"))
    dataset = xr.load_dataset(folder / "a.nc")
    slabio.save(dataset, folder / "b.nc")
    xr.testing.assert_identical(xr.load_dataset(folder / "b.nc"), dataset)
    with netCDF4.Dataset(folder / "a.nc") as old, netCDF4.Dataset(folder / "b.nc") as new:
        assert new.dimensions["time"].isunlimited()
        assert set(new["air"].coordinates.split()) == {"height", "station"}
        assert new["air"]._FillValue == new["soil"].missing_value == -9
        for name, variable in old.variables.items():
            assert new[name].dimensions == variable.dimensions
            assert np.ma.array(new[name][...]).tolist() == np.ma.array(variable[...]).tolist()


@pytest.mark.collective
@pytest.mark.parametrize("first", ["slabio", "xarray"])
def test_encoded_variables_take_appends(folder, first):
    on_root(lambda: write_source(folder / "a.nc"))
    dataset = xr.load_dataset(folder / "a.nc").drop_vars(["quality", "crs"])
    if first == "slabio":
        slabio.save(dataset.isel(time=[0]), folder / "b.nc")
    else:
        on_root(lambda: dataset.isel(time=[0]).to_netcdf(folder / "b.nc"))
    slabio.save(dataset.isel(time=[1]), folder / "b.nc", append="time")
    xr.testing.assert_identical(xr.load_dataset(folder / "b.nc"), dataset)


def test_bytes_of_any_length_follow_each_other(tmp_path):
    for word in (b"three", b"one"):
        slabio.save(xr.DataArray(word, name="v"), tmp_path / "a.nc", append="time")
    assert xr.load_dataarray(tmp_path / "a.nc").values.tolist() == [b"three", b"one"]
    slabio.save(xr.DataArray([b"one"], name="v"), tmp_path / "a.h5")
    assert_same(slabio.load(tmp_path / "a.h5").local, np.array([b"one"]))


def test_a_file_without_the_encodings_takes_appends(tmp_path):
    """Version 0.1 stored bytes as strings, durations in nanoseconds, and no fill values."""
    write_source(tmp_path / "a.nc")
    dataset = xr.load_dataset(tmp_path / "a.nc")[["Times", "air", "wait"]].reset_coords(drop=True)
    with netCDF4.Dataset(tmp_path / "b.nc", "w") as file:
        dims = file.createDimension("time", None), file.createDimension("x", 3)
        file.createVariable("time", "i8", dims[:1]).units = "hours since 2020-01-01"
        file.createVariable("wait", "i8", dims[:1]).units = "nanoseconds"
        file.createVariable("Times", str, dims[:1]), file.createVariable("air", "f4", dims)
    slabio.save(dataset, tmp_path / "b.nc", append="time")
    with netCDF4.Dataset(tmp_path / "b.nc") as file:
        assert file["Times"][:].tolist() == ["2020-01-01", "2020-01-02"]
        assert file["time"][:].tolist() == [0, 24] and file["wait"][1] == 7200 * 10**9
        assert_same(file["air"][:].data, dataset.air.values)


@pytest.mark.parametrize("scale", [np.float32(0.02), 0.02, -0.02])
@pytest.mark.parametrize("route", [lambda array: array, slabio.distribute])
def test_a_packed_valid_range_is_unpacked_with_the_values(tmp_path, scale, route):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        variable = file.createVariable("v", "u2", [file.createDimension("x", 5)], fill_value=0)
        variable[:] = [0, 7499, 7500, 65533, 65534]
        variable.setncatts({"scale_factor": scale, "valid_range": np.uint16([7500, 65533])})
        expected = variable[:]
    slabio.save(route(xr.load_dataarray(tmp_path / "a.nc")), tmp_path / "b.nc")
    with netCDF4.Dataset(tmp_path / "b.nc") as file:
        assert file["v"].dtype.kind == "f" and file["v"][:].tolist() == expected.tolist()


def test_the_encoding_can_ask_for_no_fill_value(tmp_path):
    array = xr.DataArray([1.0], name="v")
    array.encoding["_FillValue"] = None
    slabio.save(array, tmp_path / "a.nc")
    assert slabio.open(tmp_path / "a.nc", decode=False)["v"].attrs == {}


@pytest.mark.parametrize(("length", "first"), [(4, 1), (4, np.nan), (2**19, 1), (2**19, np.nan)])
def test_cells_that_were_never_written_stay_masked(tmp_path, length, first):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        dim = file.createDimension("x", length)
        file.createVariable("v", "f4", [dim])[:2] = [first, 2]
        file.createVariable("full", "f4", [file.createDimension("y", 2)])[:] = 1
    with xr.open_dataset(tmp_path / "a.nc") as dataset:
        slabio.save(dataset, tmp_path / "b.nc")
        xr.testing.assert_identical(xr.load_dataset(tmp_path / "b.nc"), dataset)
    with netCDF4.Dataset(tmp_path / "b.nc") as file:
        assert file["v"][:].compressed().tolist() == ([1, 2] if first == 1 else [2])
        assert np.isnan(file["full"]._FillValue)


@pytest.mark.parametrize("dtype", ["f8", "i4"])
def test_times_that_are_all_missing(tmp_path, dtype):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        when = file.createVariable("when", dtype, [file.createDimension("x", 2)], fill_value=-1)
        when.setncatts({"units": "days since 1981-01-01", "calendar": "gregorian"})
    dataset = xr.load_dataset(tmp_path / "a.nc")
    slabio.save(dataset, tmp_path / "b.nc")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "b.nc"), dataset)
    with netCDF4.Dataset(tmp_path / "b.nc") as file:
        assert file["when"][:].mask.all() and file["when"].units == "days since 1981-01-01"


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")
def test_every_real_file_comes_through(data, tmp_path):
    paths = sorted(data.rglob("*.nc"))
    assert len(paths) >= 12
    for path in paths:
        with xr.open_dataset(path) as dataset:
            slabio.save(dataset, tmp_path / "copy.nc", mode="w")
            copy = xr.load_dataset(tmp_path / "copy.nc")
            xr.testing.assert_identical(copy, dataset)
            assert copy.encoding["unlimited_dims"] >= dataset.encoding["unlimited_dims"] & {
                *dataset.dims
            }
