"""Several names, ``drop=`` and ``rename=``; and one field of a table of records."""

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr

import slabio
from tests.counting import memory_growth
from tests.loading.archive import by_xarray, write_archive, year_of
from tests.support import assert_same

LABELS = {"time", "time_bnds", "lev", "lat", "lon", "lon_bnds", "height"}


@pytest.fixture(scope="module", params=["one file", "a join"])
def source(request, tmp_path_factory):
    """The arguments that open ``tas``, ``pr`` and ``snow`` as one dataset."""
    folder, names = tmp_path_factory.mktemp("archive"), ["tas", "pr", "snow"]
    if request.param == "a join":
        write_archive(folder, names)
        return folder, {"concat": "time"}
    xr.merge([year_of(n, 2000) for n in names], compat="equals").to_netcdf(folder / "all.nc")
    return folder / "all.nc", {}


@pytest.mark.parametrize(
    "choice",
    [{"name": ["tas", "pr"]}, {"drop": "snow"}, {"name": ["*s", "pr"]}, {"drop": ["sn*"]}, {}],
    ids=str,
)
def test_every_interface_takes_the_same_variables(source, tmp_path, choice):
    path, options = source[0], source[1] | choice
    expected = {"tas", "pr"} | LABELS | (set() if choice else {"snow"})
    slabio.convert(path, tmp_path / "a.nc", **options)
    slabio.index(path, tmp_path / "a.json", **options)
    assert set(slabio.open(path, **options)) == expected
    assert set(slabio.open(tmp_path / "a.json")) == expected
    assert set(xr.open_dataset(path, engine="slabio", **options).variables) == expected
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        assert set(file.variables) == expected
        assert_same(file["pr"][:12].data, year_of("pr", 2000)["pr"].values)


def test_variables_that_are_left_out_need_not_fit(tmp_path):
    write_archive(tmp_path)
    write_archive(tmp_path, ["snow"], [2000])
    with pytest.raises(ValueError, match="lacks 12"):
        slabio.open(tmp_path, concat="time")
    for choice in ({"drop": "snow"}, {"name": ["pr", "tas"]}):
        dataset = slabio.open(tmp_path, concat="time", **choice)
        assert_same(dataset["tas"][...], by_xarray(tmp_path).values)


def test_attributes_forget_what_is_dropped(source, tmp_path):
    slabio.convert(source[0], tmp_path / "a.nc", "tas", drop=["height", "*_bnds"], **source[1])
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        assert set(file.variables) == {"tas", "time", "lev", "lat", "lon"}
        assert "coordinates" not in file["tas"].ncattrs()
        assert "bounds" not in file["time"].ncattrs()


@pytest.mark.parametrize("name", [None, "tas", ["tas"]])
def test_attributes_and_dimensions_follow_new_names(source, tmp_path, name):
    rename = {"tas": "t2m", "time": "t", "height": "z", "time_bnds": "tb", "nb": "bnds"}
    slabio.convert(
        source[0], tmp_path / "a.nc", name, rename=rename, select={"time": [0, 1]}, **source[1]
    )
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        assert file["t2m"].dimensions == ("t", "lev", "lat", "lon")
        assert (file["t2m"].coordinates, file["t2m"].cell_methods) == ("z", "t: mean")
        assert (file["t"].bounds, file["tb"].dimensions) == ("tb", ("t", "bnds"))
        assert_same(file["t2m"][:].data, year_of("tas", 2000)["tas"].values[:2])


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"name": ["tas", "rain"]}, "no variable 'rain'; it has .*snow"),
        ({"drop": ["rain"]}, "no variable 'rain'; it has .*snow"),
        ({"rename": {"rain": "r"}}, "no variable 'rain'; it has .*snow"),
        ({"rename": {"tas": "pr"}}, "the name 'pr' twice"),
        ({"drop": ["tas", "pr", "snow"]}, "leaves no data variable"),
        ({"name": []}, "empty"),
        ({"drop": 3}, "drop must be a str or a list"),
    ],
    ids=str,
)
def test_wrong_names(source, tmp_path, choice, message):
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        slabio.convert(source[0], tmp_path / "a.nc", **source[1], **choice)
    assert not list(tmp_path.iterdir())


def test_a_target_with_the_extension_of_the_source_gets_its_format(tmp_path):
    with h5py.File(tmp_path / "a.h5ad", "w") as file:
        file["X"] = [1, 2]
    slabio.convert(tmp_path / "a.h5ad", tmp_path / "b.h5ad")
    with h5py.File(tmp_path / "b.h5ad") as file:
        assert file["X"][:].tolist() == [1, 2]
    with pytest.raises(ValueError, match="format"):
        slabio.convert(tmp_path / "a.h5ad", tmp_path / "b.other")


@pytest.mark.parametrize("storage", [{}, {"chunks": (1000,), "compression": "gzip"}], ids=str)
def test_one_field_is_read_without_holding_the_others(tmp_path, storage):
    events = np.zeros(50_000, [("time", ">u8"), ("wave", "f4", 400)])
    events["time"], events["wave"][:, 7] = np.arange(len(events)), 1
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("events", data=events, **storage)
    variable = slabio.open(tmp_path / "a.h5", cache=0)["events"]
    with memory_growth() as growth:
        times = variable["time"]
    assert_same(times, np.arange(len(events), dtype="u8"))
    assert growth["peak"] < events.nbytes / 2**21
    assert variable["wave", [9, 2], 6:8].tolist() == [[0, 1], [0, 1]]
    with pytest.raises(KeyError, match="the fields are time, wave"):
        variable["energy"]
