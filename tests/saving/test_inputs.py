"""A save honours the labels of what it is given."""

import netCDF4
import numpy as np
import pytest
import xarray as xr

import slabio
from tests.support import on_root


def model_output():
    random = np.random.default_rng(0)
    variables = {
        "ta": (("lev", "x"), random.random((5, 4)), {"cell_measures": "area: area", "units": "K"}),
        "ap": ("lev", random.random(5)),
        "area": ("x", random.random(4)),
        "gphi": ("x", random.random(4), {"units": "degrees_north"}),
    }
    coords = {"lev": ("lev", np.arange(5.0), {"formula_terms": "ap: ap"}), "height": 2.0}
    return xr.Dataset(variables, coords, {"title": "a run"})


@pytest.mark.collective
def test_an_opened_dataset_and_its_variables_are_saved_with_their_labels(folder):
    on_root(lambda: model_output().to_netcdf(folder / "a.nc"))
    with slabio.open(folder / "a.nc") as dataset:
        slabio.save(dataset, folder / "all.nc")
        slabio.save(dataset, folder / "group.nc", "run")
        slabio.save(dataset["ta"], folder / "one.nc")
        slabio.save({"air": dataset["ta"]}, folder / "dict.nc")

    def check():
        whole = model_output()
        xr.testing.assert_identical(xr.load_dataset(folder / "all.nc"), whole)
        xr.testing.assert_identical(xr.load_dataset(folder / "group.nc", group="run"), whole)
        xr.testing.assert_identical(xr.load_dataarray(folder / "one.nc"), whole.ta)
        xr.testing.assert_identical(xr.load_dataarray(folder / "dict.nc"), whole.ta.rename("air"))

    on_root(check)


def test_an_opened_variable_is_read_in_tiles(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", values := np.arange(2**20))
    monkeypatch.delattr(slabio.Variable, "__array__")
    monkeypatch.delattr(slabio.Variable, "read")
    slabio.save(slabio.open(tmp_path / "a.npy")["data"], tmp_path / "b.npy", memory="1MiB")
    assert (np.load(tmp_path / "b.npy") == values).all()


@pytest.mark.parametrize("option", [{"keepbits": 3}, {"max_error": 0.1}, {"pack": "int8"}])
def test_rounding_spares_what_places_the_data(tmp_path, option):
    slabio.save(whole := model_output(), tmp_path / "a.nc", **option)
    found = xr.load_dataset(tmp_path / "a.nc")
    assert [name for name in whole if not found[name].equals(whole[name])] == ["ta"]


@pytest.mark.parametrize(
    "options", [{"dtype": "i4"}, {"dtype": "f8"}, {"pack": "int16"}, {"max_error": 0.5}]
)
def test_a_record_of_rounding_goes_when_the_values_change(tmp_path, options):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        dims = [file.createDimension("x", 3)]
        file.createVariable("v", "f4", dims, significant_digits=4)[:] = [270.1, 280.2, 290.3]
    for own, is_kept in (({}, True), (options, False)):
        slabio.convert(tmp_path / "a.nc", tmp_path / "b.nc", **own)
        with netCDF4.Dataset(tmp_path / "b.nc") as file:
            assert (file["v"].quantization() is not None) == is_kept


def test_a_step_keeps_coordinates_that_name_variables_of_the_file(tmp_path):
    field = slabio.distribute(np.ones(2), dims=["x"])
    slabio.save({"lat": field}, path := tmp_path / "a.nc")
    with slabio.Writer(path, mode="a") as out:
        out.write({"v": field.with_local(field.local, attrs={"coordinates": "lat"})}, at=0.0)
    assert "lat" in xr.load_dataset(path)["v"].coords


@pytest.mark.parametrize("suffix", [".nc", ".h5", ".zarr"])
@pytest.mark.parametrize("times", [[0, 0.5], [2**60 + 1, 2**60 + 2]])
def test_a_coordinate_that_grows_takes_fractions_and_keeps_large_integers(tmp_path, suffix, times):
    with slabio.Writer(path := tmp_path / f"a{suffix}") as out:
        for time in times:
            out.write({"v": np.ones(2)}, at=time)
    assert slabio.load(path, "v").coords["time"].values.tolist() == times


def test_a_join_keeps_no_record_of_rounding_that_only_its_first_file_has(tmp_path):
    paths = [tmp_path / "a.nc", tmp_path / "b.nc"]
    for path, bits in zip(paths, (3, None), strict=True):
        slabio.save(slabio.distribute(np.array([0.1, 0.2]), dims=["x"]), path, "v", keepbits=bits)
    slabio.convert(paths, tmp_path / "c.nc", concat="x")
    with netCDF4.Dataset(tmp_path / "c.nc") as file:
        assert file["v"].quantization() is None


def write_with_bounds(path):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("time", 2)
        file.createDimension("ends", 2)
        file.createVariable("time", "f8", ["time"])[:] = [0.5, 1.5]
        file["time"].setncatts({"bounds": "time_bnds", "axis": "T"})
        file.createVariable("time_bnds", "f8", ["time", "ends"])[:] = [[0, 1], [1, 2]]
        file.createVariable("t", "f4", ["time"])[:] = [3, 4]


def attrs_of_time(path):
    with netCDF4.Dataset(path) as file:
        return vars(file["time"])


@pytest.mark.parametrize(
    "take",
    [
        lambda path: slabio.load(path, "t"),
        lambda path: slabio.load(path, "time"),
        lambda path: slabio.open(path)["t"],
        lambda path: xr.load_dataset(path)["t"],
    ],
)
def test_a_coordinate_does_not_name_bounds_that_the_file_lacks(tmp_path, take):
    write_with_bounds(tmp_path / "a.nc")
    slabio.save(take(tmp_path / "a.nc"), tmp_path / "b.nc")
    assert attrs_of_time(tmp_path / "b.nc") == {"axis": "T"}


def test_a_coordinate_names_bounds_that_the_file_has_or_gets(tmp_path):
    write_with_bounds(tmp_path / "a.nc")
    t, bounds = (slabio.load(tmp_path / "a.nc", name) for name in ("t", "time_bnds"))
    slabio.save({"t": t, "time_bnds": bounds}, tmp_path / "gets.nc")
    slabio.save(slabio.distribute(bounds.local, dims=bounds.dims), tmp_path / "has.nc", "time_bnds")
    slabio.save(t, tmp_path / "has.nc", mode="a")
    for name in ("gets.nc", "has.nc"):
        assert attrs_of_time(tmp_path / name)["bounds"] == "time_bnds"


def test_a_copy_keeps_a_reference_that_dangles_in_its_source(tmp_path):
    write_with_bounds(tmp_path / "a.nc")
    slabio.edit(tmp_path / "a.nc", "time", attrs={"bounds": "elsewhere"})
    slabio.convert(tmp_path / "a.nc", tmp_path / "b.zarr")
    slabio.convert(tmp_path / "b.zarr", tmp_path / "c.nc")
    assert attrs_of_time(tmp_path / "c.nc")["bounds"] == "elsewhere"
