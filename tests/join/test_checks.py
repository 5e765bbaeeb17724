"""What a join checks, warns of and puts in order."""

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr

import slabio
from tests.support import assert_holds, assert_same, on_root

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def write(path, times, offset=0, *, units="days since 2000-01-01", x=(0.1, 1.1), **others):
    """A file whose variable ``v`` holds its times plus `offset`, written by xarray."""
    values = np.repeat(np.float64(times)[:, None] + offset, len(x), axis=1)
    coords = {"time": ("time", np.float64(times), {"units": units}), "x": np.asarray(x)}
    on_root(lambda: xr.Dataset({"v": (("time", "x"), values), **others}, coords).to_netcdf(path))
    return path


def times_of(array):
    return array.coords["time"].values.tolist()


@pytest.mark.collective
@pytest.mark.parametrize(
    ("second", "message"), [([1, 2], "time 1.0 is repeated"), ([-2, -1], "backwards, from 1.0")]
)
def test_repeated_or_backward_times_warn_on_every_rank(folder, second, message):
    paths = [write(folder / "a.nc", [0, 1]), write(folder / "b.nc", second)]
    with pytest.warns(UserWarning, match=message):
        assert times_of(slabio.load(paths, concat="time")) == [0, 1, *second]


def test_a_coordinate_that_is_no_time_may_fall(tmp_path):
    paths = [write(tmp_path / f"{n}.nc", [0], x=x) for n, x in enumerate([(5, 4), (9, 8), (1,)])]
    assert slabio.load(paths, concat="x").coords["x"].values.tolist() == [5, 4, 9, 8, 1]
    ordered = slabio.load(paths, concat="x", order="coords")
    assert ordered.coords["x"].values.tolist() == [9, 8, 5, 4, 1]


@pytest.mark.collective
def test_files_are_ordered_by_their_dates_and_not_their_numbers(folder):
    for month, name in enumerate(["Jan", "Feb", "Mar"], 1):
        write(folder / f"{name}.nc", [0, 1], 10 * month, units=f"days since 2001-0{month}-01")
    array = slabio.load(folder, concat="time")
    assert times_of(array) == [0, 1, 31, 32, 59, 60]
    assert_holds(array, np.repeat([[10.0], [11], [20], [21], [30], [31]], 2, axis=1))


@pytest.mark.collective
@pytest.mark.parametrize(
    ("keep", "expected"), [("first", [0, 1, 2, 3, 204]), ("last", [0, 101, 102, 203, 204])]
)
def test_duplicates_keeps_one_step_of_each_time(folder, keep, expected):
    runs = folder / "c.nc", folder / "b.nc", folder / "a.nc"
    for path, times, offset in zip(
        runs, ([0, 1, 2, 3], [1, 2], [3, 4]), (0, 100, 200), strict=True
    ):
        write(path, times, offset)
    slabio.convert(folder, folder / "all.h5", concat="time", order="coords", duplicates=keep)
    array = slabio.load(folder / "all.h5")
    assert times_of(array) == [0, 1, 2, 3, 4]
    assert_holds(array, np.repeat(np.float64(expected)[:, None], 2, axis=1))


def test_a_stack_is_ordered_and_thinned_by_its_scalar_coordinate(tmp_path):
    for number, hour in enumerate([6, 0, 6]):
        xr.DataArray([number], {"time": hour}, ["x"], "v").to_netcdf(tmp_path / f"{number}.nc")
    with pytest.warns(UserWarning, match="6 is repeated"):
        slabio.open(tmp_path, stack="time")
    array = slabio.load(tmp_path, stack="time", order="coords", duplicates="last")
    assert (times_of(array), array.local.tolist()) == ([0, 6], [[1], [2]])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"concat": 0, "order": "coords"}, ValueError, "needs a coordinate along 'dim_0'"),
        ({"stack": "n", "duplicates": "last"}, ValueError, "needs a coordinate along 'n'"),
        ({"concat": 0, "duplicates": "both"}, ValueError, "'first' or 'last'"),
        ({"concat": 0, "join": "outer"}, ValueError, "'exact' or 'override'"),
        ({"concat": 0, "order": "names"}, TypeError, "order takes"),
        ({"duplicates": "last"}, ValueError, "need concat="),
    ],
)
def test_options_that_cannot_apply_are_refused(tmp_path, options, error, message):
    np.save(tmp_path / "a.npy", [1])
    with pytest.raises(error, match=message):
        slabio.load(tmp_path, **options)


@pytest.mark.collective
def test_a_variable_that_is_taken_from_the_first_file_is_compared(folder):
    for n, depth in enumerate([[1.0, np.nan], [1.0, np.nan], [2.0, np.nan]]):
        write(folder / f"{n}.nc", [n], depth=("x", depth), area=("x", [1.0, np.nan]))
    with pytest.raises(ValueError, match=r"'depth' of .*2\.nc differs.*override"):
        slabio.open(folder, concat="time")
    assert slabio.open(folder, concat="time", join="override")["depth"][0] == 1


def test_a_scalar_coordinate_that_differs_is_not_dropped(tmp_path):
    for n in range(2):
        xr.DataArray([n], {"height": 2 + 8 * n}, ["x"], "v").to_netcdf(tmp_path / f"{n}.nc")
    with pytest.raises(ValueError, match=r"'height' of .*1\.nc differs.*override"):
        slabio.load(tmp_path, concat="x")


def test_a_glob_follows_its_coordinate_and_a_list_its_own_order(tmp_path):
    paths = [write(tmp_path / f"{n}.nc", t) for n, t in enumerate([[0.5, 1.5], [0, 1], [-1]])]
    array = slabio.load(tmp_path / "*.nc", concat="time")
    assert times_of(array) == array.local[:, 0].tolist() == [-1, 0, 0.5, 1, 1.5]
    with pytest.warns(UserWarning, match="backwards"):
        assert times_of(slabio.load(paths, concat="time")) == [0.5, 1.5, 0, 1, -1]


def test_labels_without_an_order_leave_a_glob_in_that_of_its_names(tmp_path):
    for n, x in enumerate([(7, 9, 8), (1, 2)]):
        write(tmp_path / f"{n}.nc", [0], x=x)
    assert slabio.load(tmp_path, concat="x").coords["x"].values.tolist() == [7, 9, 8, 1, 2]


def test_the_last_run_of_a_glob_wins_although_it_starts_earlier(tmp_path):
    for run, times in enumerate([[1, 2], [3, 4], [0, 1, 2, 3]]):
        write(tmp_path / f"run{run}.nc", times, 100 * run)
    array = slabio.load(tmp_path, concat="time", duplicates="last")
    assert array.local[:, 0].tolist() == [200, 201, 202, 203, 104]


@pytest.mark.parametrize("source", ["", "*", "**/*.*"])
@pytest.mark.parametrize("target", ["all.nc", "all.zarr", "all.json", "all.parq"])
def test_a_second_run_does_not_read_the_result_of_the_first(tmp_path, source, target):
    write(tmp_path / "day1.nc", [0]), write(tmp_path / "day2.nc", [1])
    make = slabio.index if target.endswith(("json", "parq")) else slabio.convert
    for _ in range(2):
        make(tmp_path / source, tmp_path / target, concat="time")
        assert times_of(slabio.load(tmp_path / target)) == [0, 1]


GRID = np.linspace(-1.1, 0.3, 8)
METRES = 5e6 + np.arange(8.0)


@pytest.mark.parametrize(
    ("a", "b", "joins"),
    [
        (GRID, GRID + 1e-14, True),
        (GRID, GRID.astype("f4"), True),
        (GRID.astype("f4").astype("f8"), GRID, True),
        (GRID.astype("f4"), np.nextafter(GRID.astype("f4"), 9), True),
        ([0.1], np.float32([0.1]), True),
        (GRID, GRID + 1e-5, False),
        (METRES, METRES + 0.5, False),
        ([2.0**30], [2.0**30 + 60], False),
        ([2**60, 0], [2**60 + 1, 0], False),
    ],
)
def test_coordinates_may_differ_by_rounding_alone(tmp_path, a, b, joins):
    paths = [write(tmp_path / "a.nc", [0], x=a), write(tmp_path / "b.nc", [1], x=b)]
    if not joins:
        with pytest.raises(ValueError, match=r"'x' of .*b\.nc differs.*override"):
            slabio.load(paths, concat="time")
    array = slabio.load(paths, concat="time", join=None if joins else "override")
    assert array.coords["x"].values.tolist() == list(a)


@pytest.mark.parametrize(
    ("second", "limits"),
    [
        ({"valid_range": [5.0, 20.0]}, {"valid_range": [0, 20]}),
        ({"valid_min": -5.0}, {"valid_min": -5}),
        ({}, {}),
    ],
)
def test_valid_ranges_are_widened(tmp_path, second, limits):
    for name, value, attrs in (("a", 1.0, {"valid_range": [0.0, 10.0]}), ("b", 15.0, second)):
        xr.DataArray([value], dims="n", name="v", attrs=attrs).to_netcdf(tmp_path / f"{name}.nc")
    slabio.convert(tmp_path, tmp_path / "all.nc", concat="n")
    with netCDF4.Dataset(tmp_path / "all.nc") as file:
        assert file["v"][:].tolist() == [1, 15]
        assert {k: v.tolist() for k, v in vars(file["v"]).items() if "valid" in k} == limits


def test_the_ranges_of_files_that_are_packed_differently_hide_no_value(tmp_path):
    for offset in (250.0, 300.0):
        with netCDF4.Dataset(tmp_path / f"{offset}.nc", "w") as file:
            file.createDimension("n", 1)
            v = file.createVariable("v", "i2", ("n",))
            v.scale_factor, v.add_offset, v.valid_range = 0.5, offset, np.int16([-4, 4])
            v[:] = offset
    slabio.convert(tmp_path, tmp_path / "all.nc", concat="n")
    with netCDF4.Dataset(tmp_path / "all.nc") as file:
        assert (file["v"][:].tolist(), file["v"].valid_range.tolist()) == ([250, 300], [248, 302])


def test_a_folder_of_files_without_extensions(tmp_path):
    for number in (10, 9):
        write(tmp_path / f"wrfout_{number}", [number])
    (tmp_path / "README").write_text("Two days.")
    with pytest.raises(FileNotFoundError, match="pass format="):
        slabio.load(tmp_path, concat="time")
    assert times_of(slabio.load(tmp_path, concat="time", format="netcdf")) == [9, 10]
    (tmp_path / "wrfout_11").touch()
    with pytest.raises(slabio.FormatError, match="wrfout_11"):
        slabio.load(tmp_path, concat="time", format="netcdf")


def test_a_folder_of_tables_without_extensions(tmp_path):
    for number in (1, 2):
        (tmp_path / f"gauge{number}").write_text(f"{number},5\n")
    assert slabio.load(tmp_path, concat=0, format="csv").local.tolist() == [[1, 5], [2, 5]]


def test_padded_records_are_joined(tmp_path):
    fields = {"names": ["a", "b"], "formats": [">i2", "<f8"], "offsets": [10, 0], "itemsize": 16}
    rows, paths = [(1, 2.5), (3, 4.0)], [tmp_path / f"{n}.h5" for n in range(2)]

    def make():
        for path in paths:
            with h5py.File(path, "w") as file:
                file["v"] = np.array(rows, np.dtype(fields))

    on_root(make)
    assert slabio.load(paths, "v", concat=0, split=None).local.tolist() == rows * 2


def flagged_files(folder, *tables):
    for step, table in enumerate(tables):
        with netCDF4.Dataset(folder / f"{step}.nc", "w") as file:
            file.createDimension("time", None)
            file.createVariable("time", "f8", "time")[:] = [step]
            file.createVariable("quality", "i1", "time")[:] = [1]
            if table:
                file["quality"].flag_values = np.array(list(table), "i1")
                file["quality"].flag_meanings = " ".join(table.values())


@pytest.mark.parametrize("name", [None, "quality"])
def test_a_join_has_the_flags_of_all_files(tmp_path, name):
    old, new = {0: "good", 1: "bad"}, {2: "iced", 0: "good", 1: "bad"}
    flagged_files(tmp_path, None, old, old, new)
    slabio.index(tmp_path, index := tmp_path / "a.json", name, concat="time")
    for found in (slabio.load(tmp_path, name, concat="time"), slabio.load(index)):
        assert_same(found.attrs["flag_values"], np.array([0, 1, 2], "i1"))
        assert found.attrs["flag_meanings"] == "good bad iced"


def test_flags_that_change_their_meaning_are_refused(tmp_path):
    old, new = {0: "good", 1: "bad"}, {0: "bad", 1: "good"}
    flagged_files(tmp_path, old, old, old, new)
    with pytest.raises(ValueError, match=r"3.nc: quality does not fit: its flags .*bad good"):
        slabio.load(tmp_path, concat="time")
    found = slabio.load(tmp_path, concat="time", join="override")
    assert found.attrs["flag_meanings"] == "good bad"
