"""``keepbits``, ``max_error``, ``pack`` and ``variables``, as other libraries read the results."""

import math
from fractions import Fraction
from unittest import mock

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numcodecs import BitRound

import slabio
from slabio.engine.native import kernels
from slabio.file_formats.registry import by_name
from slabio.parallel.comm import team_of
from slabio.saving.inputs import collect
from slabio.saving.options import Settings
from slabio.saving.plan import make_plan
from slabio.saving.survey import surveyed
from tests.support import assert_same, on_root

pytestmark = pytest.mark.filterwarnings("ignore:.*[Cc]onsolidated metadata")
each_format = pytest.mark.parametrize(
    "suffix", [".nc", *(pytest.param(s, marks=pytest.mark.sweep) for s in (".h5", ".zarr"))]
)
floats = hnp.arrays(st.sampled_from(["f2", "f4", "f8"]), st.integers(1, 6))
BITS = "_QuantizeBitRoundNumberOfSignificantBits"


def field(shape=(4, 9), dtype="f4"):
    values = np.random.default_rng(0).normal(280, 10, shape).astype(dtype)
    values.flat[1] = np.nan
    return values


def planned(values, **options):
    """The values and the attributes that a save would store, without the file."""
    settings = Settings("a.h5", **options).normalised()
    contents = surveyed(team_of(slabio.SELF), collect(values, "v", None), settings)
    plan, jobs = make_plan(contents, settings, by_name("hdf5"), None)
    before = values.tobytes()
    stored = jobs["v"].conversion(values)
    assert values.tobytes() == before
    return stored, plan.created["v"].attrs


def finite_pairs(values, stored):
    """Cell by cell, as exact fractions. The other cells must be unchanged."""
    finite = np.isfinite(values)
    np.testing.assert_array_equal(stored[~finite], values[~finite])
    return zip(*(map(Fraction, a[finite].tolist()) for a in (values, stored)), strict=True)


def by_library(path, name="v"):
    def look():
        if path.suffix == ".h5":
            with h5py.File(path) as file:
                attrs = {k: v for k, v in file[name].attrs.items() if not k.startswith("DIMENSION")}
                raw = xr.Variable(("t", "x"), file[name][...], attrs)
            return xr.decode_cf(xr.Dataset({name: raw}))[name].load()
        return xr.load_dataset(path, engine="zarr" if path.suffix == ".zarr" else "netcdf4")[name]

    return on_root(look)


@given(floats, st.integers(0, 54))
def test_the_bound_of_keepbits(values, bits):
    stored, _ = planned(values, keepbits=bits)
    with mock.patch.object(kernels, "compiled", False):
        assert_same(planned(values, keepbits=bits)[0], stored)
    for exact, kept in finite_pairs(values, stored):
        assert abs(kept - exact) <= abs(exact) / 2 ** (bits + 1)


@given(floats, st.floats(0, exclude_min=True, allow_infinity=False), st.sampled_from([None, "f4"]))
def test_the_bound_of_max_error(values, error, dtype):
    try:
        stored, _ = planned(values, max_error=error, dtype=dtype)
    except ValueError:
        with np.errstate(over="ignore"):
            assert dtype and (np.abs(values - values.astype(dtype)) > 0).any()
        return
    assert all(abs(kept - exact) <= error for exact, kept in finite_pairs(values, stored))


@given(floats, st.sampled_from(["i1", "u1", "i2", "u2", "i4"]), st.sampled_from([None, 0]))
def test_the_bound_of_pack(values, dtype, fill):
    assume(not (np.abs(values.astype("f8")) > 1e300).any())
    stored, attrs = planned(values, pack=dtype, fill_value=fill)
    assert stored.dtype == dtype
    assert_same(stored == attrs["_FillValue"], np.isnan(values))
    scale, offset = (Fraction(float(attrs[key])) for key in ("scale_factor", "add_offset"))
    good = values[~np.isnan(values)].tolist()
    for exact, count in zip(good, stored[~np.isnan(values)].tolist(), strict=True):
        slack = 4 * Fraction(math.ulp(max(abs(exact), abs(float(offset)))))
        assert abs(count * scale + offset - Fraction(exact)) <= scale / 2 + slack
    if len(set(good)) > 1:
        steps = 2 ** (8 * stored.itemsize - 1) - 2
        largest = np.finfo(attrs["scale_factor"].dtype).eps * max(map(abs, good))
        assert scale <= max(4 * (max(good) - min(good)) / steps, 4 * float(largest), 1e-300)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_keepbits_rounds_ties_to_even_as_numcodecs_does(dtype):
    values = np.r_[field((500,), dtype)[2:], np.arange(-64, 64, dtype=dtype)]
    expected = BitRound(3).encode(values).view(dtype)
    assert_same(planned(values, keepbits=3)[0], expected)
    assert_same(planned(np.r_[values, np.inf].astype(dtype), keepbits=3)[0][:-1], expected)


@pytest.mark.parametrize("lossy", [{"keepbits": 4}, {"max_error": 16}])
def test_rounding_neither_makes_nor_unmakes_missing_cells(tmp_path, lossy):
    values = np.array([-999, -1020, 1e20, 300.5, 301.5, 100.1, np.nan])
    attrs = {"missing_value": [-999, -1024], "valid_max": 301}
    array = slabio.distribute(values, attrs=attrs)
    slabio.save(array, tmp_path / "a.nc", "v", dtype="f4", fill_value=1e20, **lossy)
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        found = file["v"][:]
    assert found.mask.tolist() == [True, False, True, False, True, False, True]
    assert found[5] in (96, 100) and found.data[0] == -999


@pytest.mark.collective
@each_format
@pytest.mark.parametrize(
    ("lossy", "error", "record"),
    [
        ({"keepbits": 7}, 1, {BITS: 7}),
        ({"max_error": 0.3}, 0.25, {"quantization_maximum_absolute_error": 0.3}),
        ({"pack": "int8"}, 0.1, {}),
        ({"pack": ("int16", 0.5, 280)}, 0.25, {}),
    ],
)
def test_appends_and_regions_are_stored_as_the_first_steps(folder, suffix, lossy, error, record):
    path, values, x = folder / f"a{suffix}", field(), np.linspace(0, 1, 9)
    array = slabio.distribute(values, "x", dims=("t", "x"), coords={"x": x})
    slabio.save(array, path, "v", append="t", chunks=(2, 4), **lossy)
    slabio.save(array, path, "v", append="t")
    slabio.save(array, path, "v", append="t", **lossy)
    slabio.save(values[3].astype("f8"), path, "v", region=0)
    found = by_library(path)
    assert_same(found.values[4:8], found.values[8:])
    assert_same(found.values[:4], found.values[[7, 5, 6, 7]])
    assert_same(np.isnan(found.values[4:8]), np.isnan(values))
    assert error / 2 < np.nanmax(np.abs(found.values[4:8] - values)) <= error
    assert record.items() <= found.attrs.items()
    assert_same(slabio.load(path, "x").gather(), x)
    assert_same(array.gather(), values)


def test_netcdf4_knows_what_was_done(tmp_path):
    values, path = field(), tmp_path / "a.nc"
    limited = slabio.distribute(values, attrs={"valid_range": [0, 290]})
    own = {"packed": {"pack": "int16"}}
    slabio.save({"v": values, "packed": limited}, path, keepbits=9, variables=own)
    with netCDF4.Dataset(path) as file:
        assert file["v"].quantization() == (9, "BitRound")
        packed = file["packed"][...]
    assert_same(packed.mask, ~(values <= 290))
    assert packed.dtype == "f4" and np.abs(packed - values).max() < 5e-4


@pytest.mark.collective
def test_what_does_not_fit_is_refused_and_changes_nothing(folder):
    path, values = folder / "a.nc", field()
    slabio.save({"v": values, "w": values}, path, keepbits=9, variables={"v": {"pack": "int16"}})
    before = on_root(path.read_bytes)
    for name, value, options, message in [
        ("v", 400.0, {}, "out of its range once packed; this packing holds 256"),
        ("v", np.inf, {}, "out of its range"),
        ("v", 280.0, {"pack": ("int16", 1, 0)}, "pack= cannot change"),
        ("w", 280.0, {"pack": "int16"}, "pack= cannot change"),
        ("w", 280.0, {"keepbits": 5}, "is rounded with keepbits=9 in the file"),
    ]:
        with pytest.raises(ValueError, match=message):
            slabio.save(value, path, name, region=(0, 0), **options)
    assert on_root(path.read_bytes) == before


def test_coordinates_bounds_times_and_integers_are_never_rounded(tmp_path):
    x = np.linspace(1, 2, 9)
    dataset = xr.Dataset(
        {
            "v": ("x", x),
            "edges": (("x", "ends"), np.c_[x, x + 0.1]),
            "when": ("x", x, {"units": "days since 2000-01-01"}),
            "count": ("x", np.arange(1001, 1010)),
        },
        {"x": ("x", x, {"bounds": "edges"}), "lat": ("x", x / 3)},
    )
    for lossy in ({"keepbits": 1}, {"pack": ("i1", 1, 0)}):
        slabio.save(dataset, tmp_path / "a.nc", **lossy)
        found = xr.load_dataset(tmp_path / "a.nc", decode_times=False)
        xr.testing.assert_equal(found.drop_vars("v"), dataset.drop_vars("v"))
        assert len(np.unique(found.v)) <= 3


def test_a_record_of_rounding_does_not_outlive_the_values(tmp_path):
    slabio.save(field(), tmp_path / "a.nc", "v", keepbits=3)
    rounded = slabio.load(tmp_path / "a.nc")
    slabio.save(rounded.with_local(rounded.local / 3), tmp_path / "b.nc")
    assert BITS not in slabio.open(tmp_path / "b.nc")["v"].attrs
    slabio.convert(tmp_path / "a.nc", tmp_path / "b.nc")
    assert slabio.open(tmp_path / "b.nc")["v"].attrs[BITS] == 3
    slabio.save(xr.load_dataset(tmp_path / "a.nc"), tmp_path / "b.nc")
    assert slabio.open(tmp_path / "b.nc")["v"].attrs[BITS] == 3


def test_a_rounded_variable_that_is_no_step_still_counts_as_equal(tmp_path):
    for _ in range(2):
        dataset = xr.Dataset({"v": ("t", [1.0]), "depth": ("x", [0.1, 0.2])})
        slabio.save(dataset, tmp_path / "a.nc", append="t", keepbits=3)
    assert slabio.open(tmp_path / "a.nc")["v"].shape == (2,)


@pytest.mark.collective
def test_a_conversion_packs_over_the_range_of_what_is_not_missing(folder):
    values = field((40, 50))
    slabio.save(values, folder / "a.nc", "v", fill_value=1e20, chunks=10)
    slabio.convert(folder / "a.nc", folder / "b.nc", variables={"v": {"pack": "uint16"}})
    found = by_library(folder / "b.nc")
    assert found.encoding["dtype"] == "u2"
    np.testing.assert_allclose(found, values, atol=(np.nanmax(values) - np.nanmin(values)) / 1.2e5)


@pytest.mark.collective
def test_each_variable_gets_its_own_storage(folder):
    values, small = field(), np.full((4, 9), 0.00123)
    own = {
        "small": {"least_significant_digit": None, "compression": "none", "chunks": None},
        "other": {"dtype": "f8", "chunks": (1, 9), "level": 9, "shuffle": False, "fill_value": -1},
    }
    call = {"compression": "gzip", "level": 2, "chunks": 2, "least_significant_digit": 1}
    data = {"v": values, "small": small, "other": values}
    slabio.save(data, folder / "a.nc", "group", variables=own, **call)

    def check():
        with netCDF4.Dataset(folder / "a.nc") as file:
            v, tiny, other = (file["group"][name] for name in data)
            assert_same(tiny[...].data, small)
            assert [x.chunking() for x in (v, tiny, other)] == [[2, 2], "contiguous", [1, 9]]
            assert [x.filters()["complevel"] for x in (v, tiny, other)] == [2, 0, 9]
            assert v.filters()["shuffle"] and not other.filters()["shuffle"]
            assert (v.dtype, other.dtype, other._FillValue) == ("f4", "f8", -1)
            assert 0 < np.abs(v[...] - values).max() < 0.05

    on_root(check)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variables": {"T": {}}}, "names 'T', but the variables are n, v, x"),
        ({"variables": {"v": {"bits": 3}}}, "no option 'bits'; a variable's options are dtype, ch"),
        ({"variables": ["v"]}, "variables takes options by name"),
        ({"variables": {"v": {"compression": "rar"}}}, "v: compression must be one of"),
        ({"variables": {"v": {"chunks": (1, 1)}}}, "does not fit"),
        ({"variables": {"x": {"keepbits": 3}}}, "never rounded"),
        ({"variables": {"n": {"max_error": 3}}}, "holds int64, not floats"),
        ({"keepbits": -1}, "number of bits"),
        ({"keepbits": 2.5}, "number of bits"),
        ({"max_error": 0}, "positive number"),
        ({"max_error": math.nan}, "positive number"),
        ({"pack": "float32"}, "pack takes one of int8"),
        ({"pack": ("int16", 0, 0)}, "positive scale"),
        ({"pack": ("int16", 1)}, "pack takes"),
        ({"pack": "int16", "dtype": "i4"}, "dtype= asks for int32"),
        ({"pack": "int16", "keepbits": 3}, "only one of keepbits= and pack="),
    ],
)
def test_wrong_options(folder, options, message):
    array = slabio.distribute(np.ones(3), dims=["x"], coords={"x": [1.0, 2, 3]})
    with pytest.raises((TypeError, ValueError), match=message):
        slabio.save({"v": array, "n": np.arange(3)}, folder / "a.nc", **options)


def test_a_format_without_attributes_refuses_to_lose_digits(tmp_path):
    with pytest.raises(ValueError, match="npy cannot record keepbits="):
        slabio.save(field(), tmp_path / "a.npy", keepbits=3)


def test_a_conversion_casts_each_variable_once(tmp_path):
    values, source, target = field(dtype="f8"), tmp_path / "a.nc", tmp_path / "b.nc"
    slabio.save({"v": values, "w": values, "name": np.array(["a"])}, source)
    slabio.convert(source, target, dtype="f4", variables={"w": {"dtype": "f8"}})
    assert_same(by_library(target).values, values.astype("f4"))
    assert_same(by_library(target, "w").values, values)
    with pytest.raises(ValueError, match=r"float32 cannot hold the value .* within max_error"):
        slabio.convert(source, target, dtype="f4", max_error=1e-6)
