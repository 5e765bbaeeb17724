"""Missing cells stay missing for netCDF4-python, in saves and with ``decode="mask"``."""

import netCDF4
import numpy as np
import pytest
import xarray as xr

import slabio
from tests.support import assert_same, on_root

HOLED = np.array([[1, np.nan, 3], [4, 5, np.nan]], "f4")


def by_netcdf4(path, name="v"):
    """The stored values, the mask and the attributes."""

    def look():
        with netCDF4.Dataset(path) as file:
            mask = np.ma.getmaskarray(file[name][...])
            file.set_auto_maskandscale(False)
            return file[name][...], mask, file[name].__dict__

    return on_root(look)


def write(path, values, fill_value=None, **attrs):
    with netCDF4.Dataset(path, "w") as file:
        dims = [file.createDimension("x", len(values))]
        variable = file.createVariable("v", values.dtype, dims, fill_value=fill_value)
        variable[:] = values
        variable.setncatts(attrs)
    return path


@pytest.mark.collective
def test_floats_in_netcdf_declare_nan_and_coordinates_do_not(folder):
    array = slabio.distribute(HOLED, dims=("y", "x"), coords={"x": [1.0, 2, 3]}, attrs={"k": 1})
    slabio.save(array, folder / "a.nc", "v")
    _, mask, attrs = by_netcdf4(folder / "a.nc")
    assert np.isnan(attrs["_FillValue"]) and (mask == np.isnan(HOLED)).all()
    assert by_netcdf4(folder / "a.nc", "x")[2] == {}
    assert slabio.load(folder / "a.nc", "v").attrs == {"k": 1}
    slabio.save(array, folder / "b.nc", "v", fill_value=False)
    assert by_netcdf4(folder / "b.nc")[2] == {"k": 1}


@pytest.mark.collective
@pytest.mark.parametrize("suffix", [".nc", ".h5", ".zarr"])
@pytest.mark.parametrize("dtype", ["f4", "i2"])
def test_the_fill_value_is_stored_in_saves_appends_and_regions(folder, suffix, dtype):
    path, array = folder / f"a{suffix}", slabio.distribute(HOLED, 1, dims=("t", "x"))
    slabio.save(array, path, "v", append="t", fill_value=-99, dtype=dtype)
    slabio.save(array, path, "v", append="t")
    slabio.save(np.nan, path, "v", region=(0, 0))
    expected = np.tile(np.nan_to_num(HOLED, nan=-99).astype(dtype), (2, 1))
    expected[0, 0] = -99
    assert_same(slabio.load(path, "v", decode=False).gather(), expected)
    assert_same(array.gather(), HOLED)


def test_a_format_without_attributes_keeps_nan(tmp_path):
    slabio.save(slabio.distribute(HOLED, attrs={"_FillValue": -99}), tmp_path / "a.npy")
    assert_same(np.load(tmp_path / "a.npy"), HOLED)


def test_masked_integers(tmp_path):
    path, values = tmp_path / "a.nc", np.ma.array([255, 0, 7], "u1", mask=[0, 0, 1])
    slabio.save(values, path, "v")
    assert by_netcdf4(path)[1].tolist() == [False, False, True]
    path.unlink()
    slabio.save(values, path, "v", fill_value=9, append="t")
    slabio.save(values[::-1], path, "v", append="t")
    assert by_netcdf4(path)[0].tolist() == [[255, 0, 9], [9, 0, 255]]
    slabio.save(values.data, path, "v")
    for target, options in ((path, {"region": ...}), (tmp_path / "a.npy", {})):
        with pytest.raises(TypeError, match="no NaN for missing cells"):
            slabio.save(values, target, "v", **options)


def test_a_conversion_declares_nan_only_for_what_it_masked(tmp_path):
    values, target = np.array([1, -9, np.nan], "f4"), tmp_path / "b.nc"
    slabio.convert(source := write(tmp_path / "a.nc", values, -9), target)
    assert_same(by_netcdf4(target)[0], values)
    slabio.convert(source, target, decode=True, dtype="f8")
    assert by_netcdf4(target)[1].tolist() == [False, True, True]
    slabio.convert(write(source, np.ma.masked_equal(values, -9)), target)
    assert by_netcdf4(target)[1].tolist() == [False, True, False]


def test_a_join_declares_nan_for_what_a_later_file_masked(tmp_path):
    values = np.array([1, -9], "f4")
    paths = [write(tmp_path / "a.nc", values), write(tmp_path / "b.nc", values, -9)]
    slabio.convert(paths, tmp_path / "c.nc", concat="x")
    assert by_netcdf4(tmp_path / "c.nc")[1].tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    "dtype",
    ["u1", "f4", *(pytest.param(t, marks=pytest.mark.sweep) for t in ("i1", "i2", "u4", "f8"))],
)
@pytest.mark.parametrize("fill_value", [None, 5])
@pytest.mark.parametrize(
    "attrs",
    [
        {},
        {"valid_range": [2, 100], "valid_min": 50},
        {"valid_min": 2, "missing_value": 100},
        {"valid_max": 99, "scale_factor": -0.5},
        {"valid_range": [2.1, 99.1]},
    ],
)
@pytest.mark.filterwarnings("ignore:WARNING. .* not used")
def test_mask_masks_what_netcdf4_masks(tmp_path, dtype, fill_value, attrs):
    values = np.array([1, 2, 5, 99, 100, 101, netCDF4.default_fillvals[dtype]], dtype)
    path = write(tmp_path / "a.nc", values, fill_value, **attrs)
    with netCDF4.Dataset(path) as file:
        expected = file["v"][...]
    found = slabio.load(path, decode="mask", dtype="f8").local
    assert_same(found, expected.astype("f8").filled(np.nan))
    assert_same(slabio.open(path, decode="mask")["v"].load(dtype="f8").local, found)
    slabio.convert(path, tmp_path / "b.nc", decode="mask")
    assert_same(xr.load_dataarray(tmp_path / "b.nc").isnull().values, np.isnan(found))


def test_mask_leaves_integers_integers_and_heeds_unsigned(tmp_path):
    values, limits = np.array([1, 129, 201], "u1").view("i1"), np.array([0, 200], "u1").view("i1")
    path = write(tmp_path / "a.nc", values, _Unsigned="true", valid_range=limits)
    found = slabio.load(path, decode="mask")
    assert_same(found.local, np.array([1, 129, 255], "u1"))
    assert found.attrs["_FillValue"] == 255
    with pytest.raises(ValueError, match='True, False or "mask"'):
        slabio.load(path, decode="masked")


@pytest.mark.collective
@pytest.mark.parametrize("suffix", [".nc", ".h5"])
def test_cells_that_are_masked_on_one_rank_get_a_marker_that_no_rank_holds(folder, suffix):
    values = np.ma.masked_equal(np.array([65535, 65534, 1, 2, 3, 4], "u2"), 4)
    slabio.save(slabio.distribute(values), path := folder / f"a{suffix}", "v")
    assert by_netcdf4(path)[1].tolist() == values.mask.tolist()
    assert slabio.load(path).gather().tolist() == values.tolist()


@pytest.mark.parametrize("dtype", ["u1", "i1", "i2", "u2", "u4", "i8", "f4"])
@pytest.mark.parametrize("route", ["save", "convert", "append"])
def test_data_that_equals_the_default_fill_value_stays_data(tmp_path, dtype, route):
    values, path = np.array([1, netCDF4.default_fillvals[dtype]], dtype), tmp_path / "a.nc"
    if route == "convert":
        np.save(tmp_path / "a.npy", values)
        slabio.convert(tmp_path / "a.npy", path, rename="v")
    else:
        slabio.save(values, path, "v", append="time" if route == "append" else None)
    assert not by_netcdf4(path)[1].any()
    assert slabio.load(path).local.ravel().tolist() == values.tolist()


def test_16_bits_that_hold_every_value_are_widened(tmp_path):
    slabio.save(values := np.arange(2**16, dtype="u2"), path := tmp_path / "a.nc", "v")
    stored, mask, _ = by_netcdf4(path)
    assert stored.dtype == "i4" and (stored == values).all() and not mask.any()


def test_a_later_step_that_would_come_back_missing_is_refused(tmp_path):
    with slabio.Writer(path := tmp_path / "a.nc") as out:
        out.write({"v": np.array([1], "u2")})
        with pytest.raises(ValueError, match="65535 would be read back as missing"):
            out.write({"v": np.array([65535], "u2")})
    assert by_netcdf4(path)[0].tolist() == [[1]]


def test_a_later_step_may_have_masked_cells(tmp_path):
    with slabio.Writer(path := tmp_path / "a.nc") as out:
        for step in range(4):
            out.write({"v": slabio.distribute(np.ma.masked_equal([step, 5], 2))})
    assert by_netcdf4(path)[1][:, 0].tolist() == [False, False, True, False]


def test_integers_without_missing_cells_declare_nothing_in_another_format(tmp_path):
    slabio.convert(write(tmp_path / "a.nc", np.array([1, 2], "i4")), tmp_path / "b.zarr")
    assert xr.open_zarr(tmp_path / "b.zarr")["v"].dtype == "i4"


def test_stored_values_reach_npy_when_they_are_asked_for(tmp_path):
    source = write(tmp_path / "a.nc", np.array([1, -9], "i2"), -9)
    slabio.convert(source, tmp_path / "a.npy", decode=False)
    counts = slabio.load(source)
    slabio.save(counts.with_local(counts.local.filled(-9)), tmp_path / "b.npy")
    assert np.load(tmp_path / "a.npy").tolist() == np.load(tmp_path / "b.npy").tolist() == [1, -9]


@pytest.mark.collective
def test_a_valid_range_goes_only_if_new_values_contradict_it(folder):
    limits = {"valid_range": np.array([200.0, 350])}
    source = on_root(lambda: write(folder / "a.nc", np.array([210.0, 290, 999]), **limits))

    def keeps(array):
        slabio.save(array, folder / "b.nc", "v")
        return "valid_range" in by_netcdf4(folder / "b.nc")[2]

    kelvin = slabio.load(source)
    assert keeps(kelvin) and keeps(kelvin.resplit(None))
    assert keeps(kelvin.with_local(kelvin.local.clip(250, 300)))
    assert not keeps(kelvin.with_local(kelvin.local - 20))
    assert keeps(kelvin.with_local(kelvin.local - 20, attrs=limits))
    kelvin.local[...] -= 20
    assert not keeps(kelvin) and not keeps(kelvin.resplit(None))
    labelled = on_root(lambda: xr.load_dataarray(source))
    assert keeps(labelled)
    labelled.values -= 1000
    assert not keeps(labelled)


def test_later_steps_cannot_contradict_an_inherited_range(tmp_path):
    rain = slabio.load(write(tmp_path / "a.nc", np.ones(2), valid_range=np.array([0.0, 10])))
    with slabio.Writer(tmp_path / "b.nc") as out:
        for factor in (1, 40):
            out.write(rain.with_local(rain.local * factor))
    assert not by_netcdf4(tmp_path / "b.nc")[1].any()


def test_new_values_outside_the_range_of_the_files_variable_are_refused(tmp_path):
    path = write(tmp_path / "a.nc", np.ones(2), valid_max=2.0)
    with pytest.raises(ValueError, match="outside the variable's valid range"):
        slabio.save(np.full(2, 9.0), path, "v", region=...)
    assert by_netcdf4(path)[0].tolist() == [1, 1]
    slabio.save(slabio.distribute([1.0, 9], attrs={"valid_max": 2.0}), path, "v", region=...)
    assert by_netcdf4(path)[1].tolist() == [False, True]


def test_pack_refuses_a_range_that_invalid_cells_would_stretch(tmp_path):
    values = np.array([270, 290, 1e20], "f4")
    source = write(tmp_path / "a.nc", values, valid_range=np.float32([200, 350]))
    with pytest.raises(ValueError, match='decode="mask"'):
        slabio.convert(source, tmp_path / "b.nc", pack="int16")
    slabio.convert(source, tmp_path / "b.nc", pack="int16", decode="mask")
    np.testing.assert_allclose(slabio.load(tmp_path / "b.nc").local, [270, 290, np.nan], atol=1e-3)


@pytest.mark.parametrize("read", [slabio.load, lambda path, name: xr.load_dataset(path)])
def test_a_grid_mapping_without_a_value_stays_as_it_is(tmp_path, read):
    source = write(tmp_path / "a.nc", np.array([1.0]), grid_mapping="crs")
    with netCDF4.Dataset(source, "a") as file:
        file.createVariable("crs", "i4")
    slabio.save(read(source, "v"), tmp_path / "b.nc")
    _, mask, attrs = by_netcdf4(tmp_path / "b.nc", "crs")
    assert mask and attrs == {}
