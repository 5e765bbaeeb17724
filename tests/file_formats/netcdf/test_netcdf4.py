"""netCDF-4 output against netCDF4-python, ncdump and xarray."""

import itertools
import shutil
import subprocess

import netCDF4
import numpy as np
import pytest
import xarray

import slabio
from tests.support import assert_holds, assert_same, on_root, sample


@pytest.fixture
def path(folder):
    return folder / "a.nc"


def weather(split="lat"):
    coords = {
        "time": ([0.0, 6.0], {"units": "hours since 2020-01-01"}),
        "level": [850, 500, 200],
        "lat": np.linspace(-60, 60, 5),
        "lon": np.arange(4, dtype="f4"),
    }
    flat = {key: coords[key] for key in ("lat", "lon")} | {
        "area": (("lat", "lon"), np.ones((5, 4))),
        "height": 2.0,
    }
    return {
        "t": slabio.distribute(sample((2, 3, 5, 4), "f4"), split, dims=list(coords), coords=coords),
        "land": slabio.distribute(sample((5, 4), "i1"), split, dims=("lat", "lon"), coords=flat),
    }


@pytest.mark.collective
def test_one_call_writes_a_file_that_xarray_opens(path):
    slabio.save(weather(), path, compression="gzip", unlimited="time", attrs={"title": "Wetter ü"})

    def check():
        with xarray.open_dataset(path, engine="netcdf4") as dataset:
            assert dict(dataset.sizes) == {"time": 2, "level": 3, "lat": 5, "lon": 4}
            assert set(dataset.data_vars) == {"t", "land"}
            assert dataset.time[1] == np.datetime64("2020-01-01T06")
            assert (dataset.encoding["unlimited_dims"], dataset.title) == ({"time"}, "Wetter ü")
            assert (dataset.t.encoding["zlib"], dataset.t.encoding["shuffle"]) == (True, True)
            assert_same(dataset.t.values, sample((2, 3, 5, 4), "f4"))

    on_root(check)
    arrays = slabio.open(path).load(split="level")
    assert {name: array.split for name, array in arrays.items()} == {"t": 1, "land": None}
    assert_holds(arrays["land"], sample((5, 4), "i1"))
    assert set(arrays["land"].coords) == {"lat", "lon", "area", "height"}


@pytest.mark.skipif(not shutil.which("ncdump"), reason="ncdump is not installed")
def test_ncdump_reads_it(path):
    slabio.save(weather(), path, compression="gzip", unlimited="time", fill_value=-99)
    slabio.save(np.array(["a", "bc"]), path, "notes/words", mode="a")
    text = subprocess.run(["ncdump", path], capture_output=True, text=True, check=True).stdout
    for line in (
        "time = UNLIMITED",
        "float t(time, level, lat, lon)",
        "t:_FillValue = -99.f",
        "level = 850, 500, 200",
        'words = "a", "bc"',
    ):
        assert line in text
    assert "phony" not in text


def test_we_and_netcdf4_take_turns_on_one_file(path):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("time", None)
        file.createDimension("x", 3)
        file.createVariable("v", "f8", ("time", "x"), zlib=True, chunksizes=(4, 3))[0] = [1, 2, 3]
    slabio.save(np.array([4.0, 5, 6]), path, "v", append="time")
    wide = slabio.distribute([7, 8, 9], dims=["x"], coords={"x": [10, 20, 30]})
    slabio.save(wide, path, "w", mode="a")
    slabio.save(slabio.distribute([1, 1, 2], dims=["x"]), path, "g/inherits", mode="a")
    slabio.save(slabio.distribute(np.eye(2), dims=("time", "n")), path, "n", mode="a")
    with netCDF4.Dataset(path, "a") as file:
        assert {name: len(dim) for name, dim in file.dimensions.items()} == {
            "time": 2,
            "x": 3,
            "n": 2,
        }
        assert (file["x"][:].tolist(), file["v"].dimensions) == ([10, 20, 30], ("time", "x"))
        assert (file["g"].dimensions, file["g/inherits"].dimensions) == ({}, ("x",))
        file["v"][2] = [7, 8, 9]
        file.createVariable("theirs", "i4", ("x",))[:] = 5
        file.set_auto_mask(False)
        expected = {name: variable[...] for name, variable in file.variables.items()}
    dataset = slabio.open(path, decode=False)
    assert set(dataset) == {*expected, "g/inherits"}
    assert_same(expected["v"], np.arange(1.0, 10).reshape(3, 3))
    for name, values in expected.items():  # "n" is now shorter than its dimension.
        assert_same(dataset[name][...], values)
    assert_same(slabio.load(path, "n").local, expected["n"])
    assert list(slabio.load(path, "g/inherits").coords) == ["x"]


def test_reads_text_and_two_dimensional_coordinate_variables(path):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("station", 2)
        file.createDimension("letter", 3)
        file.createVariable("station", "S1", ("station", "letter"))[...] = [
            list("abc"),
            list("def"),
        ]
        file.createVariable("names", str, ("station",))[...] = np.array(["Zürich", ""], object)
        file.tags = ["one", "two"]
    dataset = slabio.open(path)
    assert dataset["station"].dims == ("station", "letter")
    assert dataset["station"][1].tolist() == [b"d", b"e", b"f"]
    assert (dataset["names"][:].tolist(), dataset.attrs) == (
        ["Zürich", ""],
        {"tags": ["one", "two"]},
    )
    slabio.convert(path, copy := path.with_name("copy.nc"))
    with netCDF4.Dataset(copy) as file:
        assert (file["station"][1].tobytes(), file["names"][0], file.tags) == (
            b"def",
            "Zürich",
            ["one", "two"],
        )


def test_digits_are_dropped_only_when_asked(path):
    values = np.random.default_rng(0).normal(size=50)
    slabio.save(values, path, "v", least_significant_digit=2)
    with netCDF4.Dataset(path, "a") as file:
        theirs = file.createVariable("w", "f8", file["v"].dimensions, least_significant_digit=2)
        theirs[:] = values
        assert file["v"].least_significant_digit == 2
        assert_same(file["v"][:].data, theirs[:].data)
        assert 0 < abs(file["v"][:] - values).max() < 0.005


def test_unnamed_dimensions_of_other_lengths_get_names_of_their_own(path):
    slabio.save({"a": np.zeros(2), "b": np.zeros(3)}, path)
    with netCDF4.Dataset(path) as file:
        assert (file["a"].dimensions, file["b"].dimensions) == (("dim_0",), ("b_dim_0",))
    with pytest.raises(ValueError, match="'x' has length 2 in 'a', but 3 in 'b'"):
        slabio.save(
            {name: slabio.distribute(np.zeros(n), dims=["x"]) for name, n in (("a", 2), ("b", 3))},
            path,
        )


@pytest.mark.parametrize("dtype", ["f2", "c8"])
def test_types_that_netcdf_lacks(path, dtype):
    with pytest.raises(TypeError, match="netCDF has no type"):
        slabio.save(np.zeros(2, dtype), path)
    assert not path.exists()


@pytest.mark.parametrize(
    "order", list(itertools.permutations(["h5py", "netCDF4", "slabio"])), ids="-".join
)
@pytest.mark.sweep
def test_any_import_order(mpi, tmp_path, order):
    script = f"""import {", ".join(order)}, numpy
for codec in ("gzip", "zstd", "blosc"):
    slabio.save(numpy.arange(99.0), "a.nc", "v", compression=codec)
    with netCDF4.Dataset("a.nc") as file:
        assert file["v"][:].sum() == slabio.load("a.nc").local.sum() == 4851
"""
    mpi(0, "-c", script, cwd=tmp_path)


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
def test_netcdf4_masks_no_byte_that_was_saved_as_data(folder, options):
    values = {"u": np.uint8([0, 255]), "i": np.int8([0, -127])}
    slabio.save(values, path := folder / "a.nc", **options)
    with netCDF4.Dataset(path) as file:
        assert {name: file[name][:].tolist() for name in values} == {"u": [0, 255], "i": [0, -127]}
