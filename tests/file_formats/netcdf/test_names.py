"""A name is stored as it was given, or refused with the rule that it breaks."""

import h5py
import netCDF4
import numpy as np
import pytest

import slabio

PLACES = {
    "global attribute": lambda name: {"data": np.ones(2), "attrs": {name: 1}},
    "attribute": lambda name: {"data": slabio.distribute(np.ones(2), attrs={name: 1})},
    "dimension": lambda name: {"data": slabio.distribute(np.ones(2), dims=[name])},
    "variable": lambda name: {"data": np.ones(2), "name": name},
    "group": lambda name: {"data": {"v": np.ones(2)}, "name": name},
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("unite\u0301", "NFC"),
        (" x", "starts with"),
        ("x ", "end with a space"),
        ("a\tb", "control character"),
        pytest.param("a" * 3000, "3000 bytes", id="long"),
        pytest.param("\udc80", "Unicode text", id="surrogate"),
    ],
)
def test_names_that_netcdf_does_not_allow(folder, place, name, rule):
    with pytest.raises(ValueError, match=rf"(?s)a\.nc.*does not allow the name.*{rule}"):
        slabio.save(path=folder / "a.nc", **PLACES[place](name))
    assert not list(folder.iterdir())


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", ["a\0b", "\udc80", "a" * 70000], ids=["nul", "surrogate", "long"])
def test_names_that_hdf5_cannot_hold(folder, place, name):
    with pytest.raises(ValueError, match="cannot be the name of"):
        slabio.save(path=folder / "a.h5", **PLACES[place](name))
    assert not list(folder.iterdir())


def test_unusual_names_that_are_allowed(folder):
    attrs = dict.fromkeys(["unit\u00e9", "2 m: (max)", "a" * 255, "_x"], 1)
    slabio.save(np.ones(2), folder / "a.nc", attrs=attrs)
    with netCDF4.Dataset(folder / "a.nc") as file:
        assert vars(file) == attrs
    attrs |= dict.fromkeys([" a/b ", "a" * 65534], 1)
    slabio.save(np.ones(2), folder / "a.h5", attrs=attrs)
    with h5py.File(folder / "a.h5") as file:
        assert dict(file.attrs) == attrs


@pytest.mark.parametrize("place", ["global attribute", "attribute"])
@pytest.mark.parametrize("name", ["CLASS", "NAME", "_Format"])
def test_attributes_that_netcdf_would_hide_are_refused(folder, place, name):
    with pytest.raises(ValueError, match=f"keeps the attribute name '{name}' for itself"):
        slabio.save(path=folder / "a.nc", **PLACES[place](name))


def test_class_is_kept_in_hdf5_and_left_out_of_a_conversion_to_netcdf(folder):
    attrs = {"CLASS": "ARRAY", "units": "m"}
    array = slabio.distribute(np.ones(2), dims=["x"], coords={"x": [1, 2]}, attrs=attrs)
    slabio.save(array, folder / "a.h5", "v")
    with h5py.File(folder / "a.h5") as file:
        assert (file["v"].attrs["CLASS"], file["v"].dims[0].keys()) == ("ARRAY", ["x"])
    with pytest.warns(UserWarning, match=r"'CLASS'.* left out"):
        slabio.convert(folder / "a.h5", folder / "a.nc", unsupported="skip")
    with netCDF4.Dataset(folder / "a.nc") as file:
        assert set(vars(file["v"])) - {"_FillValue"} == {"units"}
        assert file["v"].dimensions == ("x",)


def test_a_scale_cannot_give_up_its_own_attributes(folder):
    array = slabio.distribute(np.ones(2), dims=["x"], coords={"x": ([1, 2], {"NAME": "mine"})})
    with pytest.raises(ValueError, match=r"'x' is a dimension scale.*'NAME'"):
        slabio.save(array, folder / "a.h5", "v")
