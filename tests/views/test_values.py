"""CF decoding and casts."""

import h5py
import netCDF4
import numpy as np
import pytest

import slabio
from tests.support import assert_holds, assert_same, on_root

PACKED = {
    "scale_factor": np.float32(0.5),
    "add_offset": np.float32(100),
    "_FillValue": np.int16(-1),
}


def stored(folder, values, attrs, suffix=".nc"):
    slabio.save(slabio.distribute(values, attrs=attrs), path := folder / f"stored{suffix}", "v")
    return path


def by_netcdf4(path):
    with netCDF4.Dataset(path) as file:
        return np.ma.filled(file["v"][...].astype("f8"), np.nan)


@pytest.mark.collective
@pytest.mark.parametrize("suffix", [".nc", ".h5", ".zarr"])
def test_packed_values_in_any_format(folder, suffix):
    raw = np.array([0, -1, 4, -2, 9], "i2")
    attrs = {**PACKED, "missing_value": np.int16(-2), "valid_range": np.array([0, 10], "i2")}
    path = stored(folder, raw, attrs, suffix)
    expected = np.array([100, np.nan, 102, np.nan, 104.5])
    array = slabio.load(path)
    assert array.dtype.kind == "f"
    assert_same(array.gather().astype("f8"), expected)
    assert {key: list(value) for key, value in array.attrs.items()} == {"valid_range": [100, 105]}
    undecoded = slabio.load(path, decode=False)
    assert_holds(undecoded, raw)
    np.testing.assert_equal(undecoded.attrs, attrs)
    for number, loaded in enumerate((array, undecoded)):
        slabio.save(loaded, again := folder / f"{number}.nc")
        on_root(lambda again=again: assert_same(by_netcdf4(again), expected))


@pytest.mark.parametrize(
    ("raw", "attrs", "dtype", "expected", "left"),
    [
        (
            np.array([1, -9], "i4"),
            {"_FillValue": -9},
            None,
            np.array([1, -9], "i4"),
            {"_FillValue": -9},
        ),
        (np.array([1, -9], "i4"), {"_FillValue": -9}, "f4", np.array([1, np.nan], "f4"), {}),
        (
            np.array([-2, -1], "i1"),
            {"_Unsigned": "true", "_FillValue": -1},
            None,
            np.array([254, 255], "u1"),
            {"_FillValue": 255},
        ),
        (
            np.array([-2], "i1"),
            {"_Unsigned": "true", "scale_factor": 2.0},
            None,
            np.array([508.0]),
            {},
        ),
        (np.array([100], "i1"), {"scale_factor": np.int8(3)}, None, np.array([300]), {}),
        (
            np.array([2**24 + 1], "i4"),
            {"add_offset": np.float32(0)},
            None,
            np.array([2.0**24 + 1]),
            {},
        ),
        (
            np.array([-0.0, 1e20], "f4"),
            {"missing_value": 1e20},
            None,
            np.array([-0.0, np.nan], "f4"),
            {},
        ),
        (np.array([1.0, 2, 3]), {"missing_value": [1, 3]}, None, np.array([np.nan, 2, np.nan]), {}),
        (
            np.array([6]),
            {"units": "days since 2000-01-01"},
            None,
            np.array([6]),
            {"units": "days since 2000-01-01"},
        ),
    ],
)
def test_decoding(tmp_path, raw, attrs, dtype, expected, left):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", data=raw).attrs.update(attrs)
    array = slabio.load(tmp_path / "a.h5", dtype=dtype)
    assert_same(array.local, expected)
    assert array.attrs == left


def test_decoded_data_is_packed_again_when_it_updates_a_packed_variable(folder):
    path = stored(folder, np.zeros(3, "i2"), PACKED)
    slabio.save(np.array([np.nan, 101.4]), path, region=slice(1, None))
    assert_same(by_netcdf4(path), [100, np.nan, 101.5])
    for value, message in ((1e9, "out of its range"), (99.5, "means missing")):
        with pytest.raises(ValueError, match=message):
            slabio.save(value, path, region=0)
    with pytest.raises(ValueError, match="scale_factor"):
        slabio.save(
            slabio.distribute(np.zeros(3, "i2"), attrs={"scale_factor": 2.0}), path, region=...
        )


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([0.1, np.inf, np.nan], "f4", [0.1, np.inf, np.nan]),
        ([1.4, 1.6, -0.4, 255.4], "u1", [1, 2, 0, 255]),
        (np.array([2**63 - 1], "u8"), "i8", [2**63 - 1]),
        ([1 + 0j], "f8", [1.0]),
        ([0, 1], "?", [False, True]),
    ],
)
def test_casts_may_round(tmp_path, values, dtype, expected):
    np.save(tmp_path / "a.npy", values)
    assert_same(slabio.load(tmp_path / "a.npy", dtype=dtype).local, np.array(expected, dtype))


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([np.nan], "i8"),
        ([np.inf], "i8"),
        ([2.0**63], "i8"),
        ([255.6], "u1"),
        ([-1], "u8"),
        ([128], "i1"),
        ([1e39], "f4"),
        ([70000], "f2"),
        ([1j], "f8"),
        ([2], "?"),
        (["long"], "U2"),
    ],
)
def test_casts_never_wrap_or_overflow(tmp_path, values, dtype):
    np.save(tmp_path / "a.npy", values)
    with pytest.raises(ValueError, match=r"a\.npy.*cannot cast"):
        slabio.load(tmp_path / "a.npy", dtype=dtype)
    with pytest.raises(ValueError, match=r"b\.npy.*cannot cast"):
        slabio.save(np.array(values), tmp_path / "b.npy", dtype=dtype)
    assert not (tmp_path / "b.npy").exists()


def test_text_stays_text(tmp_path):
    np.save(tmp_path / "a.npy", ["007"])
    with pytest.raises(TypeError, match="cannot be cast"):
        slabio.load(tmp_path / "a.npy", dtype=int)


def test_a_format_that_widens_may_not_drop_digits(tmp_path):
    with pytest.raises(ValueError, match="would change"):
        slabio.save(np.full((1, 1), 2**53 + 1), tmp_path / "a.pfb")


@pytest.mark.parametrize(
    ("dtype", "attrs"),
    [
        ("i2", {**PACKED, "valid_range": np.float32([0, 200])}),
        ("i2", {**PACKED, "valid_range": np.float32([85.5, 322.25])}),
        ("i1", {"_Unsigned": "true", "missing_value": np.int16(255), "valid_max": np.int16(254)}),
        ("f4", {"valid_range": np.float64([0, 0.1])}),
    ],
)
def test_limits_and_markers_are_saved_as_they_were(tmp_path, dtype, attrs):
    with netCDF4.Dataset(stored(tmp_path, np.ones(2, dtype), attrs)) as file:
        for key, value in attrs.items():
            assert_same(np.asarray(file["v"].getncattr(key)), np.asarray(value))


def test_unsigned_meaning_is_not_lost_on_the_way(tmp_path):
    path = stored(tmp_path, np.int8([-1, -2]), {"_Unsigned": "true", "_FillValue": 255})
    assert_same(slabio.load(path, dtype="f8").local, np.array([np.nan, 254]))
    with pytest.raises(ValueError, match="undo _Unsigned"):
        slabio.save(slabio.load(path, decode=False), tmp_path / "wide.nc", dtype="i4")


def test_limits_wider_than_the_stored_type_do_not_wrap(tmp_path):
    path = stored(tmp_path, np.int16([1]), {**PACKED, "valid_max": np.int32(40000)})
    assert slabio.load(path).attrs["valid_max"] == 20100


@pytest.mark.parametrize(
    "options",
    [{"least_significant_digit": 1}, {"dtype": "i2"}, {"dtype": "f8"}],
    ids=lambda options: str(*options.values()),
)
def test_missing_cells_stay_missing_when_values_are_rounded(tmp_path, options):
    path = stored(tmp_path, np.float32([1, -999.9]), {"missing_value": np.float64(-999.9)})
    slabio.convert(path, tmp_path / "b.nc", **options)
    assert_same(slabio.load(tmp_path / "b.nc", dtype="f8").local, np.array([1, np.nan]))


def test_an_update_does_not_round_the_marker(tmp_path):
    options = {"append": "time", "fill_value": -999.9, "least_significant_digit": 1}
    for _ in range(2):
        slabio.save(np.float32([1.01, -999.9]), tmp_path / "a.nc", "v", **options)
    assert_same(by_netcdf4(tmp_path / "a.nc"), np.array([[1, np.nan]] * 2))


def written_by_netcdf4(path, raw, attrs):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("x", len(raw))
        variable = file.createVariable("v", raw.dtype, ("x",), fill_value=-1)
        variable[:] = raw
        variable.setncatts(attrs)
    return path


@pytest.mark.parametrize("factor", [np.float32, np.float64])
@pytest.mark.parametrize("dtype", ["i1", "i2"])
def test_markers_are_packed_values_and_the_factors_give_the_type(tmp_path, dtype, factor):
    """The second cell unpacks to the marker's number, and is not missing."""
    attrs = {"scale_factor": factor(0.5), "add_offset": factor(-3)}
    path = written_by_netcdf4(tmp_path / "a.nc", np.array([-1, 4, 7], dtype), attrs)
    assert_same(slabio.load(path).local, np.array([np.nan, -1, 0.5], factor))
    assert_same(slabio.load(path).local, by_netcdf4(path).astype(factor))


@pytest.mark.parametrize(
    "limits", [{"valid_min": np.int16(2)}, {"valid_range": np.int16([2, 6])}], ids=str
)
def test_a_negative_scale_turns_the_limits_round(tmp_path, limits):
    path = written_by_netcdf4(
        tmp_path / "a.nc", np.int16([1, 2, 6]), {"scale_factor": -0.5} | limits
    )
    slabio.save(slabio.load(path), tmp_path / "b.nc")
    for each in (path, tmp_path / "b.nc"):
        assert_same(by_netcdf4(each), [np.nan, -1, -3])


def test_an_integer_limit_of_packed_floats_is_unpacked_too(tmp_path):
    attrs = {"scale_factor": 10.0, "valid_max": np.int32(5)}
    path = written_by_netcdf4(tmp_path / "a.nc", np.float32([1, 2]), attrs)
    slabio.save(slabio.load(path), tmp_path / "b.nc")
    assert_same(by_netcdf4(tmp_path / "b.nc"), by_netcdf4(path))


def test_integer_factors_keep_every_digit_or_raise(tmp_path):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("x", 2)
        file.createVariable("v", "i8", "x")[:] = [2**53 + 1, 2**62]
        file["v"].setncatts({"scale_factor": np.int64(3), "add_offset": np.int64(-1)})
    assert slabio.load(path, select=slice(1)).local.tolist() == [3 * 2**53 + 2]
    with pytest.raises(ValueError, match="int64 cannot hold; pass a float dtype"):
        slabio.load(path)
    assert slabio.load(path, dtype="f8").local[1] == 3.0 * 2**62
    slabio.save(np.int64(3 * 2**53 + 8), path, "v", region=1)
    with netCDF4.Dataset(path) as file:
        assert file["v"][:].tolist() == [3 * 2**53 + 2, 3 * 2**53 + 8]
