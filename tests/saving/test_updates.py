"""Appends and regions: what is refused, and what a step costs."""

import cProfile
import datetime
import pstats

import h5py
import netCDF4
import numpy as np
import pytest
import xarray

import slabio
from slabio.saving.aliasing import detached
from slabio.saving.inputs import collect
from slabio.saving.options import Settings
from tests.counting import io_counters
from tests.support import assert_holds, assert_same, on_root, sample, snapshot

each_format = pytest.mark.parametrize("suffix", [".nc", ".h5", ".zarr"])


def step(values=None, time=1.0, since="s", x=(1, 2, 3), dims=("x",), **attrs):
    values = np.zeros(len(x), "f4") if values is None else values
    coords = {dims[0]: list(x)} | ({} if time is None else {"time": (time, {"units": since})})
    return slabio.distribute(values, dims=dims, coords=coords, attrs={"units": "m", **attrs})


@pytest.mark.collective
@each_format
def test_refused_updates_leave_the_file_as_it_was(folder, suffix):
    path = folder / f"a{suffix}"
    slabio.save({"u": step(), "v": step()}, path, append="time", compression="gzip")
    before = on_root(lambda: snapshot(path))
    for odd, message in [
        (step(units="cm"), "units 'm' in the file"),
        (step(since="h"), "units 's' in the file"),
        (step(x=(1, 2, 4)), "coordinate 'x' differs"),
        (step(np.zeros((3, 2), "f4"), dims=("x", "n")), "does not fit"),
        (step(time=None), "'time' runs along 'time' too"),
        (step(np.array([0, 0, 0.1]), time=2.0), "0.1 would change"),
    ]:
        with pytest.raises(ValueError, match=message):
            slabio.save({"u": odd, "v": odd}, path, append="time")
    with pytest.raises(ValueError, match="'v' runs along 'time' too"):
        slabio.save(step(), path, "u", append="time")
    with pytest.raises(ValueError, match="does not fit a region"):
        slabio.save(np.zeros(2), path, "u", region={"time": 0})
    with pytest.raises(IndexError, match="index 1"):
        slabio.save(step(), path, "u", region={"time": 1})
    with pytest.raises(KeyError, match="no variable 'w'"):
        slabio.save(step(), path, "w", region=0)
    with pytest.raises(FileNotFoundError):
        slabio.save(step(), folder / f"absent{suffix}", "u", region=0)
    assert on_root(lambda: snapshot(path)) == before
    tenth = step(np.array([0, 0, 0.1]), time=2.0)
    slabio.save({"u": tenth, "v": tenth}, path, append="time", dtype="f4")
    assert_holds(slabio.load(path, "v"), np.array([[0, 0, 0], [0, 0, 0.1]], "f4"))


@each_format
def test_steps_taken_from_a_file_append_with_their_coordinates(tmp_path, suffix):
    coords = {"time": np.arange(3) * 0.5, "number": ("time", [7, 8, 9])}
    slabio.save(
        slabio.distribute(sample((2, 3)), dims=("x", "time"), coords=coords), tmp_path / "a.nc", "v"
    )
    for number in range(3):
        one = slabio.load(tmp_path / "a.nc", select={"time": number})
        slabio.save(one, tmp_path / f"first{suffix}", append="time")
        slabio.convert(
            tmp_path / "a.nc", tmp_path / f"last{suffix}", select={"time": [number]}, append="time"
        )
    for name, expected in (("first", sample((2, 3)).T), ("last", sample((2, 3)))):
        array = slabio.load(tmp_path / f"{name}{suffix}")
        assert_same(array.local, expected)
        assert array.coords["number"].values.tolist() == [7, 8, 9]


def test_appending_to_datasets_of_h5py(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("open", data=[[1, 2]], maxshape=(None, 2), compression="lzf")
        file["fixed"] = [[1, 2]]
    slabio.save(np.array([3, 4]), path, "open", append="time")
    with pytest.raises(ValueError, match="cannot grow"):
        slabio.save(np.array([3, 4]), path, "fixed", append="time")
    with h5py.File(path) as file:
        assert (file["open"][...].tolist(), len(file["fixed"])) == ([[1, 2], [3, 4]], 1)


@each_format
def test_a_step_does_not_read_more_after_many(tmp_path, suffix):
    def bytes_read_by_a_step_after(steps):
        path = tmp_path / f"{steps}{suffix}"
        history = slabio.distribute(
            np.ones((steps, 4)), dims=("t", "x"), coords={"t": np.arange(steps)}
        )
        slabio.save(history, path, "v", append="t", chunks=(2, 1), compression="gzip")
        with io_counters() as counted:
            slabio.save(
                slabio.distribute(np.ones(4), dims=["x"], coords={"t": steps}),
                path,
                "v",
                append="t",
            )
        return counted["rchar"]

    bytes_read_by_a_step_after(3)  # Imports count as reading too.
    assert bytes_read_by_a_step_after(1001) < 2 * bytes_read_by_a_step_after(101)


@each_format
def test_dates_of_any_resolution_follow_each_other(tmp_path, suffix):
    dates = [np.datetime64("2000-01-01"), np.datetime64("2000-01-01T06")]
    dates.append(datetime.datetime(2000, 1, 1, 6, 0, 1))
    for date in dates:
        field = slabio.distribute(np.ones(2), dims=["x"], coords={"time": date})
        slabio.save(field, tmp_path / f"a{suffix}", "v", append="time")
    time = slabio.load(tmp_path / f"a{suffix}").coords["time"]
    found = netCDF4.num2date(time.values, time.attrs["units"], only_use_cftime_datetimes=False)
    assert_same(np.array(found, "M8[s]"), np.array(dates, "M8[s]"))


@pytest.mark.collective
def test_dates_and_their_bounds_are_counted_as_the_file_counts(folder):
    def day(number):
        edges = np.datetime64("2000-01-01", "ns") + np.timedelta64(1, "D") * (number + np.r_[0:2])
        variables = {"v": ("time", [1.0]), "edges": (("time", "n"), [edges]), "depth": ("x", [4])}
        noon = edges[:1] + np.timedelta64(12, "h")
        return xarray.Dataset(variables, {"time": ("time", noon, {"bounds": "edges"})})

    path, encoding = folder / "a.nc", {"time": {"units": "days since 1999-12-01", "dtype": "f8"}}
    on_root(lambda: day(0).to_netcdf(path, unlimited_dims=["time"], encoding=encoding))
    slabio.save(day(1), path, append="time")
    both = xarray.concat([day(0), day(1)], "time", data_vars="minimal")
    on_root(lambda: xarray.testing.assert_equal(xarray.load_dataset(path), both))
    slabio.save(both.v, path, "w", mode="a")
    with pytest.raises(ValueError, match="variable 'depth' differs"):
        slabio.save(day(2).assign(depth=("x", [5])), path, append="time")
    slabio.save(step(), folder / "b.nc", "v", append="time")
    with pytest.raises(ValueError, match="cannot be counted in 's'"):
        slabio.save(step(time=np.datetime64("2000-01-01")), folder / "b.nc", "v", append="time")


def test_appending_in_a_group_whose_coordinates_are_above_it(tmp_path):
    slabio.save(step(), path := tmp_path / "a.nc", "u", append="time")
    with netCDF4.Dataset(path, "a") as file:
        file.createGroup("g").createVariable("v", "f4", ("time", "x"))[:] = [[1, 2, 3]]
    with pytest.raises(ValueError, match="coordinate 'x' differs"):
        slabio.save({"g/v": step(x=(1, 2, 4)), "u": step()}, path, append="time")
    with pytest.raises(ValueError, match="disagree on the coordinate 'time'"):
        slabio.save({"g/v": step(time=2.0), "u": step(time=3.0)}, path, append="time")
    slabio.save({"g/v": step(time=2.0), "u": step(time=2.0)}, path, append="time")
    with netCDF4.Dataset(path) as file:
        assert (file["time"][:].tolist(), file["g/v"][1].tolist()) == ([1, 2], [0, 0, 0])


def test_updates_that_would_change_the_meaning_are_refused(tmp_path):
    path, square = tmp_path / "a.nc", np.eye(2)
    for _ in range(2):
        slabio.save(square, path, "v", append="time", fill_value=-9)
    with pytest.raises(ValueError, match="not fill_value=-1"):
        slabio.save(square, path, "v", append="time", fill_value=-1)
    slabio.save(slabio.distribute(square, dims=("dim_y", "dim_x")), path, "v")
    with pytest.raises(ValueError, match="has the dimensions"):
        slabio.save(slabio.distribute(square, dims=("dim_x", "dim_y")), path, "v", region=...)


@pytest.mark.collective
def test_a_split_coordinate_is_compared_with_the_file_too(folder):
    slabio.save(step(), folder / "a.nc", "u")
    x, v = slabio.distribute([1, 2, 4], dims=["x"]), step(x=(1, 2, 4))
    for data in ({"x": x, "v": v}, {"v": v, "x": x}):
        with pytest.raises(ValueError, match="coordinate 'x' differs"):
            slabio.save(data, folder / "a.nc", mode="a")


@each_format
def test_an_integer_type_never_rounds_values_that_are_to_be_packed(tmp_path, suffix):
    path, kelvin = tmp_path / f"a{suffix}", np.array([271.37, 288.49, 301.26])
    packing, packed = {"scale_factor": 0.01, "add_offset": 280.0}, [-863, 849, 2126]
    with pytest.raises(ValueError, match=r"271\.37 would change.*packed already"):
        slabio.save(step(kelvin, **packing), path, "T", append="time", dtype="i2")
    assert not path.exists()
    slabio.save(step(np.array(packed, float), **packing), path, "T", append="time", dtype="i2")
    slabio.save(step(kelvin, time=2.0), path, "T", append="time", dtype="i2")
    slabio.save(kelvin, path, "T", region=0, dtype="i4")
    before = snapshot(path)
    with pytest.raises(ValueError, match="packed already"):
        slabio.save(step(kelvin, **packing), path, "T", region=0, dtype="i2")
    assert snapshot(path) == before
    assert_same(slabio.load(path, "T", decode=False).local, np.array([packed] * 2, "i2"))


@pytest.mark.collective
@pytest.mark.parametrize("is_split", [False, True])
def test_a_region_may_come_from_a_memory_map_of_its_own_file(folder, monkeypatch, comm, is_split):
    monkeypatch.setattr("slabio.engine.storage.output._PENDING_BYTES", 1)
    monkeypatch.setattr("slabio.saving.options.ROUND_BYTES", 2**12)
    path, values = folder / "a.npy", np.arange(2**20 + 1.0)
    on_root(lambda: (np.save(path, values), (folder / "link.npy").hardlink_to(path)))
    mapped = np.load(folder / "link.npy", mmap_mode="r")[:-1]
    data = slabio.from_local(np.array_split(mapped, comm.size)[comm.rank]) if is_split else mapped
    slabio.save(data, path, region=slice(None, 0, -1))
    assert_same(np.load(path)[1:], values[-2::-1])


def test_a_memory_map_of_another_file_is_not_copied(tmp_path):
    for name in ("a.npy", "b.npy"):
        np.save(tmp_path / name, np.zeros(9))
    mapped = np.load(tmp_path / "b.npy", mmap_mode="r")
    for name, is_shared in (("a.npy", True), ("b.npy", False)):
        contents = detached(collect(mapped, "v", None), Settings(str(tmp_path / name), region=...))
        assert np.shares_memory(contents.items["v"].data.values, mapped) == is_shared


def test_masks_within_lists_and_of_netcdf4_variables_become_nan(tmp_path):
    row, expected = np.ma.array([1.0, -999.0], mask=[0, 1]), [1, np.nan]
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createVariable("v", "f8", [file.createDimension("x", 2)])[:] = row
        slabio.save(file["v"], tmp_path / "v.npy")
    assert_same(np.load(tmp_path / "v.npy"), expected)
    slabio.save([(row, row), [[1, np.ma.masked], row]], tmp_path / "m.npy")
    assert_same(np.load(tmp_path / "m.npy"), [[expected] * 2] * 2)
    with pytest.raises(TypeError, match="no NaN for masked cells"):
        slabio.save([row.astype(int)], tmp_path / "m.npy")


@each_format
def test_the_name_of_a_coordinate_may_hold_blanks(tmp_path, suffix):
    def labelled(*names):
        coords = {name: ("station", [n, 9]) for n, name in enumerate(names)}
        return slabio.from_local(np.ones(2), dims=["station"], coords=coords)

    path, array = tmp_path / f"a{suffix}", labelled("station", "station id", "lat", "a  b c")
    for _ in range(2):
        slabio.save(array, path, "v")
        array = slabio.load(path)
    assert {name: c.values[0] for name, c in array.coords.items()} == {
        "station": 0,
        "station id": 1,
        "lat": 2,
        "a  b c": 3,
    }
    with pytest.raises(ValueError, match="cannot list the coordinate 'a b'"):
        slabio.save(labelled("a", "b", "a b"), path, "v")


def test_the_calls_of_an_append_are_linear_in_the_number_of_variables(tmp_path):
    def calls(count):
        path, data = tmp_path / f"{count}.nc", {f"v{n}": step() for n in range(count)}
        slabio.save(data, path, append="time")
        with cProfile.Profile() as profile:
            slabio.save({name: step(time=2.0) for name in data}, path, append="time")
        return pstats.Stats(profile).total_calls

    assert calls(150) < 10.5 * calls(15)


@pytest.mark.parametrize("update", [{"append": "time"}, {"region": 0}])
def test_flags_that_mean_something_else_in_the_file_are_refused(tmp_path, update):
    def flags(meanings):
        attrs = {"flag_values": np.int8([0, 1]), "flag_meanings": meanings}
        return slabio.from_local(np.int8([0, 1]), dims=["x"], attrs=attrs, comm=slabio.SELF)

    slabio.save(flags("sea land"), path := tmp_path / "a.nc", "mask", append="time")
    slabio.save(flags("sea land"), path, "mask", **update)
    with pytest.raises(
        ValueError, match=r"'sea land'.* in the file, but the data has .*'land sea'"
    ):
        slabio.save(flags("land sea"), path, "mask", **update)


def test_an_automatic_region_refuses_a_repeated_label(tmp_path):
    def along(values, x):
        return slabio.distribute(np.array(values), dims=("x",), coords={"x": x})

    slabio.save(along([1.0, 2.0], [0.1, 0.2]), path := tmp_path / "a.nc", "v")
    with pytest.raises(ValueError, match="a value twice in the data"):
        slabio.save(along([5.0, 6.0], [0.1, 0.1]), path, "v", region="auto")
    assert slabio.load(path, "v").local.tolist() == [1, 2]
