"""Real netCDF files mean to xarray after a conversion what they meant before."""

import warnings

import netCDF4
import pytest
import xarray as xr

import slabio

MASKED_BYTES = ("example_3_maskedvals", ".zarr", {})


def with_unwritten_cells_masked(dataset, path):
    """Zarr implies no marker, so a copy declares netCDF's, and only then does xarray mask it."""
    with netCDF4.Dataset(path) as file:
        for name, variable in dict(dataset.variables).items():
            default = netCDF4.default_fillvals.get(variable.dtype.str[1:])
            is_implied = "_FillValue" not in file[name].ncattrs() and variable.dtype.itemsize > 1
            if is_implied and default and (variable == default).any():
                dataset[name] = variable.where(variable != default)
    return dataset


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore::xarray.SerializationWarning")
@pytest.mark.parametrize(
    ("suffix", "options"), [(".nc", {}), (".zarr", {}), (".zarr", {"zarr_format": 2})]
)
def test_every_netcdf_file_converts_unchanged(data, tmp_path, suffix, options):
    sources, failures = sorted(data.rglob("*.nc")), {}
    assert sources
    for source in sources:
        target = tmp_path / f"{source.stem}{suffix}"
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as said:
            slabio.convert(source, target, **options)
        # xarray cannot mask bytes in Zarr 3, and the conversion must name the variable.
        lost = ["var6_char"] if (source.stem, suffix, options) == MASKED_BYTES else []
        assert [str(w.message).split("'")[1] for w in said if w.category is UserWarning] == lost
        with xr.open_dataset(source) as expected, xr.open_dataset(target) as actual:
            if suffix == ".zarr":
                expected = with_unwritten_cells_masked(expected, source)
            try:
                xr.testing.assert_identical(actual.drop_vars(lost), expected.drop_vars(lost))
            except AssertionError as error:
                failures[source.name] = str(error)
    assert not failures, "\n\n".join(f"{name}: {error}" for name, error in failures.items())
