"""``slabio edit``, and ``slabio diff`` as the proof of a copy."""

import shutil

import h5py
import netCDF4
import numpy as np
import pytest


def test_text_stays_text_and_numbers_get_their_type(cli, climate):
    cli(
        "edit climate.nc -v tas --set units=1 --set dc:a=b=c --set run:int16=3,4 --delete long_name"
    )
    cli("edit climate.nc -v height --set scale_factor=2 --set valid_range=0,50")
    assert (
        cli("edit climate.nc --rename tas=t,x=lon -x y --set title=").out == "edited climate.nc\n"
    )
    with netCDF4.Dataset("climate.nc") as file:
        assert list(file.variables) == ["time", "lon", "t", "height"] and file.title == ""
        t, height = file["t"], file["height"]
        assert (t.units, t.getncattr("dc:a"), t.dimensions) == ("1", "b=c", ("time", "y", "lon"))
        assert t.run.tolist() == [3, 4] and t.run.dtype == height.valid_range.dtype == "i2"
        assert height.scale_factor.dtype == "f8" and "long_name" not in t.ncattrs()


def test_a_range_that_only_uint64_holds_stays_numbers(cli):
    with h5py.File("a.h5", "w") as file:
        file["v"] = np.uint64([1, 2])
    cli(f"edit a.h5 -v v --set valid_range=1,{2**64 - 1}")
    with h5py.File("a.h5") as file:
        assert file["v"].attrs["valid_range"].tolist() == [1, 2**64 - 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "nothing to change"),
        ("-v tas --rename tas=t", "--variable says"),
        ("--set title", "KEY=VALUE"),
        ("--set a=1 --delete a", "twice"),
        ("--set a:int8=300", "takes int8"),
        ("--set a:int8=1.5", "takes int8"),
        ("-v tas --set _FillValue=none", "takes numbers"),
        ("--rename t", "OLD=NEW"),
        ("--delete titel", "it has title"),
    ],
)
def test_errors(cli, climate, options, message):
    assert message in cli(f"edit climate.nc {options}", status=2).err


def test_diff_compares_attributes_on_request(cli, climate):
    cli("convert climate.nc a.zarr")
    assert "nor in attributes" in cli("diff climate.nc a.zarr -v tas --attrs").out
    shutil.copy("climate.nc", "b.nc")
    cli("edit b.nc --set title=Other -x y")
    cli("edit b.nc -v height --set scale_factor:float32=0.5")
    cli("edit b.nc -v tas --delete long_name")
    cli("diff climate.nc b.nc")
    assert cli("diff climate.nc b.nc --attrs", status=1).out.splitlines() == [
        "y: only in climate.nc",
        "tas: the attribute long_name is only in climate.nc",
        "height: the attribute scale_factor differs: float64 against float32",
        "/: the attribute title differs: 'A small climate' against 'Other'",
    ]


def test_a_passing_diff_gives_the_largest_error(cli, monkeypatch):
    monkeypatch.setattr("slabio.cli.cells.TILE_BYTES", 16)
    np.save("a.npy", [1, 2, 3, 1000.0])
    np.save("b.npy", [1.25, 2, 3, 1002])
    assert cli("diff a.npy b.npy --atol 3").out.endswith("largest error is 2, in data at dim_0=3\n")
    assert cli("diff a.npy a.npy --atol 3").out.endswith("the largest error is 0\n")
    assert "at dim_0=0" in cli("diff a.npy b.npy --rtol 0.01", status=1).out


def test_references_are_compared_by_what_they_point_to(cli):
    for name, order, other, stop in (("a", "xy", "y", 1), ("b", "yx", "y", 1), ("c", "xy", "x", 2)):
        with h5py.File(f"{name}.h5", "w") as file:
            for key in order:
                file[key] = [1, 2]
            references = [file["x"].ref, file[other].ref, h5py.Reference()]
            file["objects"] = np.array(references, h5py.ref_dtype)
            file["regions"] = np.array([file["x"].regionref[:stop]], h5py.regionref_dtype)
    cli("diff a.h5 b.h5")
    objects, regions = cli("diff a.h5 c.h5", status=1).out.splitlines()
    assert objects.endswith("dim_0=1: '/y' against '/x'") and regions.startswith("regions: 1 of 1")
