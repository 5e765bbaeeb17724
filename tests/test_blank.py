"""Variables without values, which independent jobs fill."""

import threading

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr

import slabio
from slabio.file_formats.zarr.sink import ObjectSink
from tests.counting import io_counters
from tests.support import on_root

LABELS = {"dims": ("member", "x"), "coords": {"member": [10, 20, 30]}, "attrs": {"units": "K"}}
KINDS = [("a.nc", {}), ("a.h5", {}), ("a.zarr", {}), ("a.zarr", {"zarr_format": 2})]


def member(number, value, dtype="f4"):
    return slabio.distribute(np.full(4, value, dtype), dims="x", coords={"member": number})


@pytest.mark.collective
@pytest.mark.parametrize(("name", "options"), [*KINDS, ("a.nc", {"netcdf_format": "cdf5"})])
@pytest.mark.parametrize(
    ("dtype", "how"),
    [
        ("f4", {}),
        ("f8", {"dtype": "f4"}),
        ("f4", {"fill_value": -999}),
        ("f4", {"pack": ("int16", 0.5, 0.0)}),
        ("i2", {}),
        ("u1", {"fill_value": 255}),
    ],
)
def test_cells_are_missing_until_a_region_fills_them(folder, name, options, dtype, how):
    path, kind = folder / name, how.get("dtype", dtype)
    slabio.save(slabio.empty((3, 4), dtype, **LABELS), path, "T", **options, **how)
    slabio.save(member(20, 7, kind), path, "T", region="auto")
    found = slabio.load(path, "T", split=None)
    assert np.ma.masked_invalid(found.local)[:, 0].tolist() == [None, 7, None]
    assert found.attrs["units"] == "K"

    def by_its_library():
        if name == "a.zarr":
            return np.ma.masked_invalid(xr.open_zarr(path)["T"].values)[:, 0].tolist()
        if name == "a.h5":
            with h5py.File(path) as file:
                stored, attrs = file["T"][:, 0], file["T"].attrs
                marked = np.ma.masked_equal(stored, attrs.get("_FillValue", np.nan))
                return np.ma.masked_invalid(marked * attrs.get("scale_factor", 1.0)).tolist()
        with netCDF4.Dataset(path) as file:
            return np.ma.masked_invalid(file["T"][:, 0].astype("f8")).tolist()

    assert on_root(by_its_library) == [None, 7, None]


@pytest.mark.parametrize(("name", "options"), KINDS)
@pytest.mark.parametrize("dtype", ["f4", "i4", str])
def test_terabytes_cost_as_little_as_megabytes(tmp_path, name, options, dtype):
    with io_counters() as counted:
        slabio.save(slabio.empty((10**4,) * 3, dtype), tmp_path / name, "v", **options)
    assert counted["wchar"] < 100_000
    assert slabio.open(tmp_path / name)["v"].shape == (10**4,) * 3


def test_formats_without_chunks_and_wrong_arguments(tmp_path):
    assert slabio.empty(np.array([2, 3])).schema.shape == (2, 3)
    slabio.save(slabio.empty(3), tmp_path / "a.npy")
    assert np.isnan(np.load(tmp_path / "a.npy")).tolist() == [True] * 3
    slabio.save(slabio.empty((), "f4"), tmp_path / "a.h5", "v")
    with h5py.File(tmp_path / "a.h5") as file:
        assert np.isnan(file["v"][()])
    with pytest.raises(ValueError, match=r"no values; pass pack=\("):
        slabio.save(slabio.empty(3), tmp_path / "a.nc", pack="int16")
    with pytest.raises(ValueError, match="give its type to empty"):
        slabio.save(slabio.empty(3), tmp_path / "a.zarr", "v", dtype="i2")
    slabio.save(slabio.empty(2, "M8[s]"), tmp_path / "dates.npy")
    assert np.isnat(np.load(tmp_path / "dates.npy")).tolist() == [True] * 2
    with pytest.raises(ValueError, match="negative"):
        slabio.empty((2, -1))


def while_a_job_writes(monkeypatch, path, other):
    """Run `other` in a thread, in the middle of a save of member 10."""
    write, job = ObjectSink.write, threading.Thread(target=other)

    def write_and_wait(*arguments):
        monkeypatch.setattr(ObjectSink, "write", write)
        job.start()
        job.join(20)
        assert not job.is_alive(), "the other job had to wait"
        write(*arguments)

    monkeypatch.setattr(ObjectSink, "write", write_and_wait)
    slabio.save(member(10, 1), path, "T", region="auto")


def test_jobs_that_write_different_chunks_do_not_wait_for_each_other(tmp_path, monkeypatch):
    path = tmp_path / "a.zarr"
    slabio.save(slabio.empty((3, 4), "f4", **LABELS), path, "T", chunks={"member": 1})
    while_a_job_writes(
        monkeypatch, path, lambda: slabio.save(member(30, 3), path, "T", region="auto")
    )
    np.testing.assert_array_equal(xr.open_zarr(path)["T"][:, 0], [1, np.nan, 3])


def test_an_array_that_another_job_has_changed_meanwhile_is_left_alone(tmp_path, monkeypatch):
    path = tmp_path / "a.zarr"
    slabio.save(slabio.empty((3, 4), "f4", **LABELS), path, "T", chunks={"member": 1})
    with pytest.raises(OSError, match="another job has changed the array"):
        while_a_job_writes(monkeypatch, path, lambda: slabio.save(np.arange(5), path, "T"))
    assert slabio.load(path, "T").local.tolist() == [0, 1, 2, 3, 4]
