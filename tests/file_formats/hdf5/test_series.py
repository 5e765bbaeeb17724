"""Files of a series are checked against the one before, with the result of a full inspection."""

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr

import slabio
from slabio.cf import missing, packing
from slabio.engine.storage.files import FileRef
from slabio.file_formats.base import MEANING_ATTRS
from slabio.file_formats.hdf5 import inspection
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::xarray.SerializationWarning")


def write(path, number, *, steps=2, change=None, kind="i2", dims=("time", "y", "x"), **storage):
    with netCDF4.Dataset(path, "w") as file:
        file.history = "run" + "!" * 7 * number
        for dim, n in (("time", None), ("y", 3), ("x", 3)):
            file.createDimension(dim, n)
        time = file.createVariable("time", "f8", ("time",))
        time.units, time[:] = f"days since 2000-01-{10 + 3 * number}", np.arange(steps)
        file.createVariable("x", "f4", ("x",))[:] = [1, 2, 3]
        v = file.createVariable("v", kind, dims, fill_value=-1, **storage)
        v.scale_factor, v.comment = 0.5, f"file {number}"
        if change is not None:
            change(file)
        v[:] = np.arange(steps * 9).reshape(steps, 3, 3) ** number % 100
        file.createVariable("other", "f4", ("time",), chunksizes=(4,))[:] = np.ones(steps)
    return path


@pytest.fixture
def inspected(monkeypatch):
    """The names of the files that are inspected in full."""
    names, real = [], inspection.opened_file
    inspection._templates.clear()
    monkeypatch.setattr(inspection, "opened_file", lambda f: names.append(f.path[-4:]) or real(f))
    return names


def by_netcdf4(paths):
    return np.concatenate([xr.load_dataset(path).v.values for path in paths])


@pytest.mark.parametrize("name", [None, "v"])
def test_other_lengths_places_and_meanings_need_no_full_inspection(tmp_path, inspected, name):
    def repack(file):
        file["v"].scale_factor = 0.25

    options = [{}, {"steps": 3}, {"change": repack}, {"steps": 1}]
    paths = [write(tmp_path / f"{n}.nc", n, zlib=True, **more) for n, more in enumerate(options)]
    dataset = slabio.open(paths, name, concat="time")
    assert inspected == ["0.nc"]
    assert_same(dataset["v"][...], by_netcdf4(paths))
    assert dataset["time"][...].tolist() == [0, 1, 3, 4, 5, 6, 7, 9]


@pytest.mark.parametrize(
    "odd",
    [
        {"kind": "i4"},
        {"kind": ">i2", "endian": "big"},
        {"zlib": True},
        {"chunksizes": (2, 1, 3)},
        {"chunksizes": (1, 3, 2)},
        {"change": lambda file: file["v"].setncattr("add_offset", 8.0)},
        {"change": lambda file: file["v"].setncattr("missing_value", np.int16(4))},
    ],
)
def test_any_other_difference_gets_a_full_inspection(tmp_path, inspected, odd):
    paths = [write(tmp_path / "0.nc", 0), write(tmp_path / "1.nc", 1, **odd)]
    assert_same(slabio.load(paths, "v", concat="time").local, by_netcdf4(paths))
    assert inspected == ["0.nc", "1.nc"]


def test_swapped_dimensions_and_further_variables_are_noticed(tmp_path):
    first = write(tmp_path / "0.nc", 0)
    with pytest.raises(ValueError, match=r"1\.nc does not fit: its dimensions"):
        slabio.open([first, write(tmp_path / "1.nc", 1, dims=("time", "x", "y"))], concat="time")
    more = write(tmp_path / "2.nc", 2, change=lambda file: file.createVariable("w", "f4"))
    assert "w" in slabio.open([first, more], concat="time")


@pytest.mark.parametrize("allocated", [False, True])
def test_a_mere_dimension_is_not_taken_for_the_coordinate_of_the_file_before(tmp_path, allocated):
    for number in range(2):
        with netCDF4.Dataset(tmp_path / f"{number}.nc", "w") as file:
            file.createDimension("x", 3)
            file.createVariable("v", "f4", ("x",))[:] = number
            if not number:  # With the type that netCDF gives a mere dimension.
                file.createVariable("x", ">f4", ("x",), endian="big")[:] = [1, 2, 3]
    if allocated:  # As in a file that was written in parallel.
        with h5py.File(tmp_path / "1.nc", "r+") as file:
            file["x"][:] = 0
    found = [
        inspection.inspect_file(FileRef.of(str(tmp_path / name)), "v", in_series=True).variables
        for name in ("0.nc", "1.nc")
    ]
    assert list(map(sorted, found)) == [["v", "x"], ["v"]]


def test_the_attributes_are_those_of_the_file_that_comes_first(tmp_path):
    paths = [write(tmp_path / f"{number}.nc", number) for number in (2, 1, 3)]
    for source, order, first in ((paths, "coords", 1), (paths[2:], None, 3), (paths, "coords", 1)):
        dataset = slabio.open(source, concat="time", order=order)
        assert dataset["v"].attrs["comment"] == f"file {first}"
        assert dataset.attrs["history"] == "run" + "!" * 7 * first


def test_with_a_name_no_other_variable_is_looked_at(tmp_path, monkeypatch):
    paths = [write(tmp_path / f"{number}.nc", number) for number in range(3)]
    seen = set()

    def noting(real):
        def call(*arguments, **options):
            found = real(*arguments, **options)
            seen.add((h5py.h5f.get_name(found)[-4:], h5py.h5i.get_name(found)))
            return found

        return call

    monkeypatch.setattr(h5py.h5o, "open", noting(h5py.h5o.open))
    monkeypatch.setattr(h5py.h5r, "dereference", noting(h5py.h5r.dereference))
    slabio.open(paths, "v", concat="time")
    assert {name for file, name in seen if file != b"0.nc"} == {b"/v", b"/time", b"/y", b"/x"}


def test_a_variable_is_padded_to_a_dimension_without_a_coordinate(tmp_path):
    for number, longest in enumerate((1, 2)):
        with netCDF4.Dataset(tmp_path / f"{number}.nc", "w") as file:
            file.createDimension("Time", None)
            file.createVariable("v", "f4", ("Time",), fill_value=-1)[:] = [number]
            file.createVariable("other", "f4", ("Time",))[:] = np.ones(longest)
    assert_same(slabio.load(tmp_path, "v", concat="Time").local, np.float32([0, 1, np.nan]))


def test_contiguous_datasets_are_found_where_they_have_moved(tmp_path, inspected):
    for number in range(3):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file.attrs["history"] = np.bytes_("x" * (1 + 3000 * number))
            file["deep/v"] = np.full(number + 1, number)
    assert slabio.load(tmp_path, concat=0).local.tolist() == [0, 1, 1, 2, 2, 2]
    assert inspected == ["0.h5"]
    h5py.File(tmp_path / "2.h5", "w").close()  # No file was left open.


def test_all_that_decoding_and_joining_use_is_read_in_every_file():
    assert {*packing.PACKING, *missing.MISSING, *missing.VALID, *missing.LIMITS} <= set(
        MEANING_ATTRS
    )
