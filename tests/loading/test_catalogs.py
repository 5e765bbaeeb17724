"""Catalogs that inspect on demand: what is not asked for is not visited."""

import gzip
import os
import pickle
import shutil

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr

import slabio
from slabio.file_formats.base import FEW_OBJECTS
from tests.counting import io_counters
from tests.support import assert_holds, assert_same, on_root

MANY = 1000
VALUES = np.arange(4.0)


def write_hdf5(path, count, values=VALUES):
    with h5py.File(path, "w") as file:
        file.attrs["title"] = "groups"
        for n in range(count):
            file[f"g{n}/v"] = values + n


def write_zarr(path, count):
    root = zarr.open_group(path, mode="w", attributes={"title": "groups"})
    root.create_group("g0").create_array("v", data=VALUES, dimension_names=["x"])
    documents = {name: (path / "g0" / name / "zarr.json").read_bytes() for name in ("", "v")}
    for n in range(1, count):
        os.makedirs(path / f"g{n}/v")
        for name, document in documents.items():
            (path / f"g{n}" / name / "zarr.json").write_bytes(document)
    zarr.open_array(path / "g7/v")[:] = VALUES + 7


@pytest.fixture(scope="module", params=["h5", "zarr"])
def many_groups(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("groups") / f"many.{request.param}"
    {"h5": write_hdf5, "zarr": write_zarr}[request.param](path, MANY)
    return path


def by_dataset(path):
    with slabio.open(path) as dataset:
        assert dataset.attrs == {"title": "groups"}
        assert "g7/v" in dataset and "g7/w" not in dataset and dataset.get("absent") is None
        dataset.refresh()
        return pickle.loads(pickle.dumps(dataset))["g7/v"][:]


def by_update(path):
    slabio.save(VALUES[:2] + 7, path, "g7/v", region=slice(0, 2))
    return slabio.load(path, "g7/v").local


@pytest.mark.parametrize(
    "read",
    [
        by_dataset,
        by_update,
        lambda path: slabio.load(path, "g7/v").local,
        lambda path: slabio.open(path).load(["g7/v"])["g7/v"].local,
        lambda path: xr.open_dataset(path, engine="slabio", group="g7")["v"].values,
    ],
    ids=["dataset", "update", "load", "Dataset.load", "xarray"],
)
def test_one_variable_costs_nothing_for_the_others(many_groups, read):
    read(many_groups)  # Imports read files too.
    with io_counters() as counted:
        assert_same(read(many_groups), VALUES + 7)
    assert counted["syscr"] < MANY / 2


def test_listing_gives_everything_and_keeps_what_was_read(many_groups):
    dataset = slabio.open(many_groups)
    variable = dataset["g7/v"]
    assert_same(variable[:], VALUES + 7)
    with pytest.raises(KeyError, match=r"no variable 'v'; it has g0/v"):
        dataset["v"]
    with io_counters() as counted:
        list(slabio.open(many_groups))
    assert counted["syscr"] > MANY  # So the count does tell whether all groups are visited.
    assert list(dataset) == sorted(f"g{n}/v" for n in range(MANY)) == dataset.data_variables
    assert len(dataset.groups) == MANY + 1 and dataset.groups[""] is dataset.attrs
    assert_same(variable[:], VALUES + 7)


@pytest.mark.collective
def test_a_file_that_was_replaced_before_the_inspection_fails_on_all_ranks(folder, comm):
    path = folder / "a.h5"
    on_root(lambda: write_hdf5(path, FEW_OBJECTS))
    dataset = slabio.open(path)
    if comm.rank == 1:
        assert dataset["g3/v"].shape == (4,)  # The ranks may have looked up different variables.
    assert_holds(dataset["g2/v"].load(), VALUES + 2)
    on_root(lambda: write_hdf5(path, FEW_OBJECTS + 1, VALUES * 10))
    variable = dataset["g3/v"]
    with pytest.raises(OSError, match="has changed"):
        variable.load()
    with pytest.raises(OSError, match="has changed"):
        list(dataset)
    dataset.refresh()
    assert_holds(variable.load(), VALUES * 10 + 3)


def test_a_store_that_was_removed_before_the_inspection_is_noticed(tmp_path):
    write_zarr(path := tmp_path / "a.zarr", FEW_OBJECTS)
    dataset = slabio.open(path)
    shutil.rmtree(path)
    with pytest.raises(OSError, match=r"a\.zarr"):
        dataset["g7/v"][:]


@pytest.mark.parametrize("how", ["a.nc", "a.zarr", "netCDF4"])
def test_variables_that_are_looked_up_after_an_append_fit_the_known_ones(tmp_path, how):
    path = tmp_path / ("a.nc" if how == "netCDF4" else how)
    names = [f"v{n}" for n in range(FEW_OBJECTS + 1)]

    def append(time):
        if how == "netCDF4" and time:
            with netCDF4.Dataset(path, "a") as file:
                for name in ("time", *names):
                    file[name][time] = time
            return
        field = slabio.distribute(np.full(2000, float(time)), dims=["x"], coords={"time": time})
        slabio.save(dict.fromkeys(names, field), path, append="time", chunks=(1, 2000))

    append(0)
    dataset = slabio.open(path)
    assert dataset["v0"].shape == (1, 2000)
    append(1)
    late = dataset["v1"].load()
    assert (late.shape, late.coords["time"].values.tolist()) == ((1, 2000), [0])
    assert not late.local.any() and not dataset["v0"][:].any()
    dataset.refresh()
    assert dataset["v1"][:, 0].tolist() == dataset["v2"][:, 0].tolist() == [0, 1]


@pytest.mark.parametrize("kind", ["nc", "json", "zarr", "nc.gz"])
def test_a_variable_is_the_same_whether_it_is_looked_up_or_listed(tmp_path, kind):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("time", None)
        file.createVariable("time", "f8", ["time"])[:] = [0, 1]
        for n in range(FEW_OBJECTS + 1):
            variable = file.createVariable(f"v{n}", "f4", ["time"])
            variable[0], variable.weight = n, np.float32(0.1)
    other = tmp_path / f"a.{kind}"
    if kind == "nc.gz":
        other.write_bytes(gzip.compress(path.read_bytes()))
    elif kind != "nc":
        (slabio.index if kind == "json" else slabio.convert)(path, other)
    looked_up, listed = slabio.open(other)["v7"], dict(slabio.open(other))["v7"]
    for variable in looked_up, listed:
        assert_same(variable[:], np.array([7, np.nan], "f4"))
        assert variable.coords["time"].values.tolist() == [0, 1]
        assert repr(variable.attrs) == repr(slabio.load(other, "v7").attrs)
