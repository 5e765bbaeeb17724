"""Times as other programs read them: their units, origins and calendars."""

import datetime
import shutil
import subprocess

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import slabio
from tests.support import assert_same, on_root


def write(path, units, times=(0, 1), key=None, dtype="f8", **attrs):
    """A series. `key` is the attribute that names its bounds; a single number makes it one step."""
    dims = ("time",) * np.ndim(times)
    with netCDF4.Dataset(path, "w") as file:
        for dim, n in (*((dim, None) for dim in dims), ("ends", 2)):
            file.createDimension(dim, n)
        file.createVariable("time", dtype, dims)[...] = times
        file["time"].setncatts({"units": units, **attrs, **({key: "edges"} if key else {})})
        file.createVariable("v", "f4", dims)[...] = np.ones(np.shape(times))
        file["v"].coordinates = "time"
        if key:
            file.createVariable("edges", dtype, (*dims, "ends"))[...] = np.add.outer(times, [0, 1])
    return path


def stored(path, name="time"):
    with netCDF4.Dataset(path) as file:
        return file[name][...].tolist(), file["time"].units


def series(dates):
    return slabio.distribute(np.ones(len(dates)), dims=["time"], coords={"time": dates})


@pytest.mark.parametrize(
    ("last", "unit"),
    [
        ("2020-01-03", "days"),
        ("2020-01-01T06", "hours"),
        ("2020-01-01T06:30", "minutes"),
        ("1900-01-01T00:00:01", "seconds"),
        ("2020-01-01T00:00:00.5", "milliseconds"),
        ("2020-01-01T00:00:00.000000001", "nanoseconds"),
    ],
)
def test_dates_get_the_coarsest_exact_unit(tmp_path, last, unit):
    dates = np.array(["2020-01-01", "NaT", last], "M8[ns]")
    slabio.save({"v": series(dates[::2]), "when": dates}, tmp_path / "a.nc")
    assert stored(tmp_path / "a.nc")[1] == f"{unit} since 1970-01-01"
    with xr.open_dataset(tmp_path / "a.nc") as found:
        assert_same(found.time.values, dates[::2])
        assert_same(found.when.values, dates)


@pytest.mark.parametrize(("name", "options"), [("a.nc", {"unlimited": "time"}), ("a.zarr", {})])
def test_dates_that_can_grow_leave_room_for_finer_steps(tmp_path, name, options):
    dates = np.array(["2020-01-01", "2020-01-01T00:00:01", "2020-01-01T00:00:01.000123"], "M8[ns]")
    slabio.save(series(dates[:1]), tmp_path / name, "v", **options)
    slabio.save(series(dates[1:]), tmp_path / name, "v", append="time")
    time = slabio.load(tmp_path / name).coords["time"]
    found = netCDF4.num2date(time.values, time.attrs["units"], only_use_cftime_datetimes=False)
    assert_same(np.array(found, "M8[ns]"), dates)


def test_a_file_that_counts_nanoseconds_takes_dates(tmp_path):
    path = write(tmp_path / "a.nc", "nanoseconds since 1970-01-01", dtype="i8")
    slabio.save(series([datetime.datetime(2020, 1, 1)]), path, "v", append="time")
    assert stored(path)[0] == [0, 1, 1577836800 * 10**9]


def test_a_time_and_its_bounds_share_their_units(tmp_path):
    days = np.array(["2020-01-01", "2020-01-02"], "M8[ns]")
    noon = ("time", days[:1] + np.timedelta64(12, "h"), {"bounds": "edges"})
    dataset = xr.Dataset({"edges": (("time", "ends"), [days])}, {"time": noon})
    slabio.save(dataset, tmp_path / "a.nc")
    assert stored(tmp_path / "a.nc", "edges") == ([[438288, 438312]], "hours since 1970-01-01")
    dataset.time.encoding["units"] = "minutes since 2020-01-01"
    slabio.save(dataset, tmp_path / "a.nc")
    assert stored(tmp_path / "a.nc", "edges") == ([[0, 1440]], "minutes since 2020-01-01")


@pytest.mark.parametrize(
    ("origin", "hours"),
    [
        ("2020-01-01 06", 6),
        ("2020-01-01T06Z", 6),
        ("2020-1-1  6:0:0.0 UTC", 6),
        ("2020-01-01 00:00:00 -6:00", 6),
        ("2020-01-01T12:00+0530", 6.5),
        ("2020-01-01 06:00:00 0:00", 6),
        ("20200101T063000", 6.5),
        ("2020-01-01 00:00:56.25", 2**-6),
        ("2020-02", 744),
        ("2020", 0),
    ],
)
def test_an_origin_is_parsed_whole(tmp_path, origin, hours):
    first = write(tmp_path / "a.nc", "hours since 2020-01-01", [-1])
    second = write(tmp_path / "b.nc", f"hr since {origin}", [0])
    assert slabio.load([first, second], "v", concat="time").coords["time"].values[1] == hours


@pytest.mark.parametrize(
    "origin", ["2020-01-01 6pm", "2020-01-01 06:00 CET", "2020-01-01 25", "2020-02-30", "launch"]
)
def test_an_origin_is_refused_whole(tmp_path, origin):
    first = write(tmp_path / "a.nc", "hours since 2020-01-01")
    second = write(tmp_path / "b.nc", f"hours since {origin}")
    with pytest.raises(ValueError, match="cannot be counted in"):
        slabio.convert(second, first, append="time")


@pytest.mark.parametrize("how", ["concat", "append"])
@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("standard", "Gregorian", [0, 1, 2, 3]),
        (None, "gregorian", [0, 1, 2, 3]),
        ("noleap", "365_day", [0, 1, 2, 3]),
        ("proleptic_gregorian", None, [0, 1, 0, 1]),  # Their first days lie two days apart.
        (None, "360_day", None),
        ("noleap", None, None),
    ],
)
@pytest.mark.filterwarnings("ignore:.*time")
def test_calendars(tmp_path, how, first, second, expected):
    a, b = (
        write(tmp_path / f"{n}.nc", "days since 0001-01-01", [n, n + 1], **attrs)
        for n, calendar in ((0, first), (2, second))
        for attrs in [{"calendar": calendar} if calendar else {}]
    )
    source, target = ([a, b], tmp_path / "c.nc") if how == "concat" else (b, a)
    if expected is None:
        with pytest.raises(ValueError, match="calendar"):
            slabio.convert(source, target, **{how: "time"})
    elif how == "append" and len(set(expected)) < len(expected):
        with pytest.raises(ValueError, match="has the time 0001-01-0"):
            slabio.convert(source, target, append="time")
    else:
        slabio.convert(source, target, **{how: "time"})
        assert stored(target)[0] == expected


@pytest.mark.parametrize("key", ["bounds", "climatology"])
@pytest.mark.parametrize("how", ["concat", "append", "stack"])
@pytest.mark.collective
def test_every_join_recounts_times_and_their_bounds(folder, key, how):
    times = 0 if how == "stack" else [0]
    a = on_root(lambda: write(folder / "a.nc", "hours since 2000-01-01", times, key, "i4"))
    b = on_root(lambda: write(folder / "b.nc", "days since 2000-02-01", times, key))
    source, target = (b, a) if how == "append" else ([a, b], folder / "c.nc")
    slabio.convert(source, target, **{how: "time"})
    assert stored(target) == ([0, 744], "hours since 2000-01-01")
    assert stored(target, "edges")[0] == [[0, 1], [744, 768]]


def test_a_stack_takes_the_same_times_from_another_origin(tmp_path):
    a = write(tmp_path / "a.nc", "days since 2000-01-01", [1, 2], "bounds")
    b = write(tmp_path / "b.nc", "days since 2000-01-02", [0, 1], "bounds")
    slabio.convert([a, b], tmp_path / "c.nc", stack="member")
    assert stored(tmp_path / "c.nc", "edges") == ([[1, 2], [2, 3]], "days since 2000-01-01")
    write(b, "days since 2000-01-02", [1, 2], "bounds")
    with pytest.raises(ValueError, match="differs"):
        slabio.convert([a, b], tmp_path / "c.nc", stack="member")


def test_dates_and_durations_convert_from_zarr_to_netcdf(tmp_path):
    dates = np.array(["2020-01-01", "NaT", "2020-01-02T06"], "M8[s]")
    slabio.save({"when": dates, "age": dates - dates[0]}, tmp_path / "a.zarr")
    slabio.convert(tmp_path / "a.zarr", tmp_path / "a.nc")
    with xr.open_dataset(tmp_path / "a.nc") as found:
        np.testing.assert_array_equal(found.when, dates)
        np.testing.assert_array_equal(found.age, dates - dates[0])


@pytest.mark.skipif(not (shutil.which("cdo") and shutil.which("ncrcat")), reason="needs CDO, NCO")
@pytest.mark.parametrize(
    ("command", "appended"),
    [
        ("cdo -s fldmean 0.nc", False),
        ("cdo -s daymean 0.nc", False),
        ("cdo -s daymean 0.nc", True),
        ("ncrcat 0.nc 1.nc", True),
    ],
)
def test_cdo_and_nco_read_our_files_as_they_read_xarrays(tmp_path, command, appended):
    values = np.random.default_rng(0).normal(280, 5, (16, 3, 4)).astype("f4")
    values[:, 0, 0] = values[1, 1, 1] = np.nan
    coords = {
        "time": pd.date_range("2020-01-01T03", periods=16, freq="6h").as_unit("ns"),
        "lat": ("lat", [-30.0, 0, 30], {"units": "degrees_north"}),
        "lon": ("lon", [0.0, 90, 180, 270], {"units": "degrees_east"}),
    }
    whole = xr.Dataset({"v": (("time", "lat", "lon"), values)}, coords)
    ours, theirs = folders = tmp_path / "ours", tmp_path / "theirs"
    for folder in folders:
        folder.mkdir()
    for number in range(2):
        part, name = whole.isel(time=slice(8 * number, 8 * number + 8)), f"{number}.nc"
        encoding = {"time": {"units": "hours since 2020-01-01"}}
        part.to_netcdf(theirs / name, unlimited_dims=["time"], encoding=encoding)
        for steps in (slice(3), slice(3, 8)) if appended else (slice(8),):
            slabio.save(part.isel(time=steps), ours / name, append="time" if appended else None)
    for folder in folders:
        subprocess.run([*command.split(), "out.nc"], cwd=folder, check=True, timeout=60)
    found, expected = (xr.load_dataset(folder / "out.nc") for folder in folders)
    xr.testing.assert_equal(found, expected)
    assert found.time.dt.year[0] == 2020 and found.v[:, -1, -1].notnull().all()
