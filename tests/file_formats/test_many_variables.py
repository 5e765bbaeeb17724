"""What a variable costs depends neither on the rest of its file nor on the rest of its save."""

import h5py
import netCDF4
import numpy as np
import pytest

import slabio
from slabio.engine.strided.sink import RawSink
from tests.counting import io_counters
from tests.support import assert_same, on_root, sample


def reads_to_add(path, groups):
    """The read calls that it takes to add a group, and a variable at the root."""
    slabio.save({f"step{number}/x": np.ones(4) for number in range(groups)}, path)
    labelled = slabio.distribute(np.ones(3), dims=["n"], coords={"n": [1, 2, 3]})
    with io_counters() as counted:
        slabio.save({"x": np.ones(5)}, path, "new", mode="a")
        slabio.save(labelled, path, "v", mode="a")
        slabio.save(labelled, path, "w", mode="a")
    return counted["syscr"]


@pytest.mark.parametrize("suffix", [".h5", ".nc"])
@pytest.mark.sweep
def test_adding_costs_the_same_in_a_file_of_many_groups(folder, suffix):
    reads_to_add(folder / f"imports{suffix}", 1)
    few, many = (reads_to_add(folder / f"{n}{suffix}", n) for n in (10, 1000))
    # Only the B-trees that index the root's links get deeper.
    assert many < 2 * few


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
