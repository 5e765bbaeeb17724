"""What a variable costs depends neither on the rest of its file nor on the rest of its save."""

import shutil

import h5py
import netCDF4
import numpy as np
import pytest

import slabio
from slabio.engine.strided.sink import RawSink
from slabio.file_formats import registry
from slabio.file_formats.base import OUTLINE
from tests.counting import io_counters
from tests.support import assert_same, on_root, sample


def write_groups(path, count):
    """Groups of one variable each. Their dimensions lie in the root, and are found last by name."""
    if path.suffix == ".h5":
        with h5py.File(path, "w", track_order=path.stem == "ordered") as file:
            scale = file.create_dataset("z", data=[1, 2, 3])
            scale.make_scale("z")
            for number in range(count):
                file.create_dataset(f"g{number}/v", data=np.ones((2, 3)), maxshape=(None, 3))
            file["g7/v"].dims[0].label = "t"
            file["g7/v"].dims[1].attach_scale(scale)
        return path
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("z", 3)
        file.createVariable("z", "i8", "z")[:] = [1, 2, 3]
        for number in range(count):
            (group := file.createGroup(f"g{number}")).createDimension("t", None)
            group.createVariable("v", "f8", ("t", "z"))[:] = np.ones((2, 3))
    return path


@pytest.fixture(scope="module", params=["plain.h5", "ordered.h5", "a.nc"])
def small_and_large(request, tmp_path_factory):
    return [write_groups(tmp_path_factory.mktemp("groups") / request.param, n) for n in (80, 1000)]


def row():
    return slabio.from_local(np.full(3, 2.0), dims=["z"], coords={"z": [1, 2, 3]})


CALLS = {
    "open": slabio.open,
    "load": lambda path: slabio.load(path, "g7/v"),
    "index": lambda path: slabio.open(path)["g7/v"][0],
    "region": lambda path: slabio.save(5.0, path, "g7/v", region=(0, 1)),
    "append": lambda path: slabio.save(row(), path, "g7/v", append="t"),
    "add": lambda path: slabio.save(row(), path, "w", mode="a"),
    "add a group": lambda path: slabio.save(np.float64(1), path, "new/w", mode="a"),
}


@pytest.mark.parametrize("call", CALLS)
def test_one_variable_costs_the_same_among_many_groups(small_and_large, tmp_path, call):
    reads = []
    for number, path in enumerate([small_and_large[0], *small_and_large]):  # The first imports.
        copy = shutil.copy(path, tmp_path / f"{number}{path.suffix}")
        with io_counters() as counted:
            CALLS[call](copy)
        reads.append(counted["syscr"])
    # Only the B-trees that index the root's links get deeper.
    assert reads[2] <= reads[1] + 20, reads


def test_parts_of_a_catalog_equal_those_of_the_whole(small_and_large, tmp_path):
    path = shutil.copy(small_and_large[0], tmp_path)
    outline = (format := registry.by_suffix(path)).inspect(path, OUTLINE, {})
    assert not outline.variables and outline.is_netcdf4 == path.endswith(".nc")
    whole, part = format.inspect(path, None, {}), outline.more(["g7/", "g9/v", "z", "no/such"])
    assert whole.more is None and outline.more(None).variables.keys() == whole.variables.keys()
    assert (set(part.variables), set(part.groups)) == ({"g7/v", "g9/v", "z"}, {"", "g7", "g9"})
    assert part.dims == {"z": 3}
    assert repr(part.variables["g7/v"].schema) == repr(whole.variables["g7/v"].schema)
    slabio.save(np.float64(1), path, "new", mode="a")
    with pytest.raises(OSError, match="has changed"):
        outline.more(["g7/v"])


def test_old_netcdf4_is_recognised_without_a_walk(tmp_path):
    with h5py.File(path := write_groups(tmp_path / "a.nc", 80), "r+") as file:
        del file.attrs["_NCProperties"]
    slabio.save(slabio.from_local(np.ones(4), dims=["k"]), path, "w", mode="a", format="hdf5")
    with netCDF4.Dataset(path) as file:
        assert file["w"].dimensions == ("k",)


def test_a_series_of_saves_numbers_its_new_dimensions_without_a_walk(tmp_path):
    reads = []
    for count in (10, 10, 300):
        path = tmp_path / f"{len(reads)}.nc"
        slabio.save({f"step{number}/x": np.ones(4) for number in range(count)}, path)
        with io_counters() as counted:
            slabio.save({"x": np.ones(5)}, path, "new", mode="a")
        reads.append(counted["syscr"])
    assert reads[2] <= reads[1] + 20, reads


def test_dimension_ids_stay_unique_when_netcdf4_adds_one_in_between(folder):
    slabio.save({"a/v": np.ones(2)}, path := folder / "a.nc")
    with netCDF4.Dataset(path, "a") as file:
        file["a"].createDimension("k", 3)
        file["a"].createVariable("w", "f4", ("k",))
    slabio.save({"b/v": np.ones(4)}, path, mode="a")
    with h5py.File(path) as file:
        ids = [file[name].attrs["_Netcdf4Dimid"] for name in ("a/dim_0", "a/k", "b/dim_0")]
    assert ids == [0, 1, 2]


def test_an_added_variable_does_not_hide_a_dimension_that_its_group_uses(folder):
    slabio.save({"v": np.ones(2), "g/v": np.ones(2)}, path := folder / "a.nc")
    slabio.save({"w": np.ones(3), "g/u": np.ones(4)}, path, mode="a")
    with netCDF4.Dataset(path) as file:
        found = {name: (*file[name].dimensions, *file[name].shape) for name in ("w", "g/v", "g/u")}
    assert found == {"w": ("w_dim_0", 3), "g/v": ("dim_0", 2), "g/u": ("u_dim_0", 4)}


@pytest.mark.collective
@pytest.mark.parametrize("options", [{}, {"netcdf_format": "cdf2"}])
def test_small_variables_are_written_together(folder, monkeypatch, options):
    monkeypatch.setattr(RawSink, "write", None)
    values = {f"v{n}": sample((n % 4 + 1, 3), "f8", n).T for n in range(20)} | {"é": np.array(2.0)}
    slabio.save(values, path := folder / "a.nc", dtype="f4", **options)

    def check():
        with netCDF4.Dataset(path) as file:
            file.set_auto_mask(False)
            for name, array in values.items():
                assert_same(file[name][...], array.astype("f4"))

    on_root(check)
