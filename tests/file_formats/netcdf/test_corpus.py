"""Every real netCDF file reads as netCDF4 reads it."""

import netCDF4
import numpy as np
import pytest

import slabio
from tests.file_formats.netcdf.support import assert_reads_as_netcdf4
from tests.support import assert_same


@pytest.fixture
def paths(data):
    found = sorted((data / "corpus").glob("*.nc"))
    assert len(found) >= 10
    return found


def test_stored_values_dimensions_and_attributes(paths):
    for path in paths:
        assert_reads_as_netcdf4(path)


def decoded_by_netcdf4(variable):
    """Markers and the default fill value count, but not a valid range."""
    variable.set_auto_maskandscale(False)
    stored = np.asarray(variable[...])
    variable.set_auto_scale(True)
    values = np.array(variable[...])
    markers = (
        {"_FillValue": netCDF4.default_fillvals[stored.dtype.str[1:]]}
        if stored.itemsize > 1
        else {}
    )
    markers |= vars(variable)
    for key in {"_FillValue", "missing_value"} & set(markers):
        if values.dtype.kind == "f":
            values[np.isin(stored, np.asarray(markers[key], stored.dtype))] = np.nan
    return values


def test_decoded_values(paths):
    changed = 0
    for path in paths:
        with netCDF4.Dataset(path) as theirs:
            theirs.set_auto_chartostring(False)
            for name, variable in theirs.variables.items():
                expected = decoded_by_netcdf4(variable)
                array = slabio.load(path, name)
                assert array.dims == variable.dimensions
                assert_same(array.gather(), expected)
                stored = slabio.load(path, name, decode=False).gather()
                changed += stored.dtype != expected.dtype or stored.tobytes() != expected.tobytes()
    assert changed >= 3


def test_conversion_to_netcdf4_keeps_everything(paths, folder):
    for path in paths:
        slabio.convert(path, folder / path.name, netcdf_format="netcdf4")
        with netCDF4.Dataset(path) as old, netCDF4.Dataset(folder / path.name) as new:
            assert new.data_model == "NETCDF4"
            assert set(new.variables) == set(old.variables)
            for file in (old, new):
                file.set_auto_maskandscale(False)
            for name, variable in old.variables.items():
                assert new[name].dimensions == variable.dimensions
                assert_same(new[name][...], variable[...])
                for key in set(variable.ncattrs()) - {"coordinates"}:
                    np.testing.assert_equal(new[name].getncattr(key), variable.getncattr(key))
