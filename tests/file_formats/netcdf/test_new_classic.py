"""New CDF-1, 2 and 5 files, against netCDF4, SciPy and ncdump."""

import netCDF4
import numpy as np
import pytest
import scipy.io
import xarray

import slabio
from tests.file_formats.netcdf.support import RECORDS, VERSIONS, ncdump, steps_of
from tests.support import assert_same, on_root, sample

KINDS = {1: "classic", 2: "64-bit offset", 5: "cdf5"}


def along(*dims, dtype="f4", **labels):
    return slabio.distribute(np.ones((2,) * len(dims), dtype), dims=dims, **labels)


@pytest.mark.collective
@pytest.mark.parametrize("version", VERSIONS)
def test_appends_from_the_first_step(folder, version):
    path = folder / "a.nc"
    for start, stop in [(0, 1), (1, 4), (4, 6)]:
        team = {
            name: slabio.distribute(
                steps_of(name, stop)[start:], -1, dims=("t", *dims), attrs={"units": "°C", "n": 3}
            )
            for name, (_, dims) in RECORDS.items()
            if dims
        }
        slabio.save(team, path, append="t", netcdf_format=f"cdf{version}", attrs={"title": "run"})
    slabio.save(slabio.distribute(sample((3,), "i2"), dims=["y"]), path, "level", mode="a")
    expected = {name: steps_of(name, 6) for name in team} | {"level": sample((3,), "i2")}

    def check():
        with netCDF4.Dataset(path) as file:
            file.set_auto_mask(False)
            assert (file.data_model, file.title) == (VERSIONS[version], "run")
            assert (file["u"].units, file["u"].n) == ("°C", 3)
            assert file.dimensions["t"].isunlimited()
            for name, values in expected.items():
                assert_same(file[name][:], values)
        if version != 5:
            with scipy.io.netcdf_file(path, mmap=False) as file:
                for name, values in expected.items():
                    np.testing.assert_array_equal(file.variables[name][:], values)

    on_root(check)
    assert ncdump(path, "-k").strip() == KINDS[version]
    assert "t = UNLIMITED ; // (6 currently)" in ncdump(path)


@pytest.mark.parametrize("version", VERSIONS)
def test_the_bytes_are_those_of_the_netcdf_library(folder, version):
    values = {"a": sample((4, 3), "i1"), "b": sample((3,), "i2"), "c": sample((4,), "i4")}
    dims = {"a": ("t", "x"), "b": ("x",), "c": ("t",)}
    with netCDF4.Dataset(theirs := folder / "theirs.nc", "w", format=VERSIONS[version]) as file:
        file.createDimension("t", None)
        file.createDimension("x", 3)
        for name, array in values.items():
            file.createVariable(name, array.dtype, dims[name])
        for name, array in values.items():
            file[name][:] = array
    arrays = {name: slabio.distribute(array, dims=dims[name]) for name, array in values.items()}
    slabio.save(arrays, ours := folder / "ours.nc", unlimited="t", netcdf_format=f"cdf{version}")
    assert ours.read_bytes() == theirs.read_bytes()


def test_integer_and_date_coordinates_take_types_that_cdf_2_has(folder):
    dates = np.array(["2020-01-01", "2120-01-01T00:00:01"], "M8[s]")
    for date in dates:
        step = along("level", coords={"level": [850, 500], "time": date})
        slabio.save(step, path := folder / "a.nc", "v", append="time", netcdf_format="cdf2")
    with netCDF4.Dataset(path) as file:
        time = file["time"]
        found = netCDF4.num2date(
            time[:], time.units, time.calendar, only_use_cftime_datetimes=False
        )
        assert (time.dtype, found.tolist()) == ("f8", dates.tolist())
        assert_same(file["level"][:].data, np.int32([850, 500]))
    with pytest.raises(ValueError, match=r"int32.*out of its range"):
        slabio.save(along("id", coords={"id": [1, 2**40]}), path, mode="w", netcdf_format="cdf2")


def test_xarray_reads_its_dataset_back_through_scipy(folder):
    variables = {
        "v": (("time", "x"), np.float32([[1, np.nan], [2, 3]])),
        "flag": ("x", [True, False]),
        "word": ("x", np.array([b"ab", b"c"])),
        "span": ("x", np.array([1, 2], "m8[h]").astype("m8[ns]")),
    }
    coords = {"time": np.array(["2020-01-01", "2020-01-02"], "M8[ns]"), "x": [1, 2]}
    dataset = xarray.Dataset(variables, coords, {"n": 3})
    slabio.save(dataset, folder / "a.nc", unlimited="time", netcdf_format="cdf1")
    found = xarray.load_dataset(folder / "a.nc", engine="scipy", decode_timedelta=True)
    xarray.testing.assert_identical(found, dataset)


def test_an_unlimited_dimension_of_the_source_that_does_not_fit_is_fixed(folder):
    with netCDF4.Dataset(source := folder / "source.nc", "w") as file:
        for dim in ("t", "x"):
            file.createDimension(dim, None)
        file.createVariable("v", "f4", ("t", "x"), zlib=True)[:2, :3] = sample((2, 3), "f4")
    with pytest.warns(UserWarning, match="'x' gets a fixed length"):
        slabio.convert(source, folder / "a.nc", netcdf_format="cdf1")
    with netCDF4.Dataset(folder / "a.nc") as file:
        assert [dim.isunlimited() for dim in file["v"].get_dims()] == [True, False]
        assert_same(file["v"][:].data, sample((2, 3), "f4"))


def huge(*shape):
    return np.broadcast_to(np.float64(0), shape)


@pytest.mark.collective
@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (lambda: {"a": along("x", dtype="i8"), "b": along("x", dtype="u1")}, {}, "'a'.*'b'"),
        (lambda: along("x", dtype="U3"), {"netcdf_format": "cdf5"}, "no type for text"),
        (lambda: {"g/v": along("x")}, {}, "no groups"),
        (lambda: along("x"), {"compression": "gzip"}, "nor compression"),
        (lambda: along("x"), {"chunks": 1}, "neither chunks"),
        (lambda: along("x"), {"fletcher32": True}, "no filter"),
        (lambda: along("x", "t"), {"append": "t"}, "which comes first"),
        (lambda: {"a": along("x"), "b": along("y")}, {"unlimited": ["x", "y"]}, "one unlimited"),
        (lambda: along("x"), {"netcdf_format": "cdf3"}, "must be one of netcdf4, cdf1"),
    ],
)
def test_what_a_format_cannot_hold(folder, data, options, message):
    with pytest.raises((TypeError, ValueError), match=rf"a\.nc.*{message}"):
        slabio.save(data(), folder / "a.nc", **{"netcdf_format": "cdf2", **options})
    assert not (folder / "a.nc").exists()


@pytest.mark.parametrize(
    ("format", "shapes", "message"),
    [
        ("cdf1", [(2**14, 2**14), ()], "outgrows CDF-1"),
        ("cdf2", [(2**15, 2**14), ()], "outgrows CDF-2"),
        ("cdf2", [(2**32,)], "no length of 4294967296"),
    ],
)
def test_sizes_beyond_a_format_are_refused_before_any_work(folder, format, shapes, message):
    data = {f"v{number}": huge(*shape) for number, shape in enumerate(shapes)}
    with pytest.raises(ValueError, match=f'{message}.*netcdf_format="cdf5"'):
        slabio.save(data, folder / "a.nc", netcdf_format=format)


@pytest.mark.parametrize(
    ("own", "asked"), [("cdf1", "cdf5"), ("netcdf4", "cdf2"), ("cdf2", "netcdf4")]
)
def test_an_update_cannot_change_the_format(folder, own, asked):
    slabio.save(along("x"), path := folder / "a.nc", "v", netcdf_format=own)
    with pytest.raises(ValueError, match=f"is {own}, and an update keeps"):
        slabio.save(along("x"), path, "w", mode="a", netcdf_format=asked)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:.*gets a fixed length")
def test_real_files_convert_to_cdf_5(data, folder):
    paths = sorted(data.rglob("*.nc"))
    assert len(paths) >= 12
    for path in paths:
        slabio.convert(path, copy := folder / path.name, netcdf_format="cdf5")
        ncdump(copy)
        with netCDF4.Dataset(path) as old, netCDF4.Dataset(copy) as new:
            assert (new.data_model, set(new.variables)) == (VERSIONS[5], set(old.variables))
            for file in (old, new):
                file.set_auto_maskandscale(False)
            np.testing.assert_equal(vars(new), vars(old))
            for name, variable in old.variables.items():
                assert new[name].dimensions == variable.dimensions
                assert_same(new[name][...], variable[...])
                for key in set(variable.ncattrs()) - {"coordinates"}:
                    np.testing.assert_equal(new[name].getncattr(key), variable.getncattr(key))
