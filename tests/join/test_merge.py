"""Files with different variables, and with different ways to mark missing cells."""

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr

import slabio
from tests.support import assert_holds, assert_same, on_root

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FIELD = ("time", "x")
ARCHIVE = xr.Dataset(
    {name: (FIELD, np.arange(12.0).reshape(4, 3) + 100 * n) for n, name in enumerate("uvp")}
    | {"height": ("x", [5.0, 6, 7], {"units": "m"})},
    {"time": ("time", np.arange(4.0), {"units": "days since 2000-01-01"}), "x": [1, 2, 3]},
)
EARLY, LATE, ALL = slice(2), slice(2, 4), slice(4)


def write(folder, *files):
    """Write a file of `ARCHIVE` for each pair of names and times."""
    for number, (names, times) in enumerate(files):
        part = ARCHIVE[names.split()].isel(time=times, missing_dims="ignore")
        on_root(lambda part=part, number=number: part.to_netcdf(folder / f"{number}.nc"))
    return folder / "*.nc"


def assert_is_archive(dataset):
    assert set(dataset) == set(ARCHIVE.variables)
    for name, variable in ARCHIVE.variables.items():
        assert_same(dataset[name][...], variable.values)
    assert dataset["height"].attrs["units"] == "m"


@pytest.mark.collective
@pytest.mark.parametrize(
    ("files", "concat"),
    [
        ([("u", ALL), ("v p", ALL), ("height", ALL)], None),
        ([("height", ALL), ("u p", LATE), ("u p", EARLY), ("v p", EARLY), ("v p", LATE)], "time"),
        ([("u v p", EARLY), ("u", LATE), ("v p height", LATE)], "time"),
        ([("u v", EARLY), ("u v", LATE), ("p", ALL), ("height", ALL)], ("time", "x")),
    ],
    ids=["no join", "one variable in both families", "split later", "tiles"],
)
def test_each_variable_comes_from_the_files_that_hold_it(folder, files, concat):
    source = write(folder, *files)
    assert_is_archive(slabio.open(source, concat=concat))
    assert_holds(slabio.load(source, "v", concat=concat), ARCHIVE.v.values)
    slabio.index(source, folder / "all.json", concat=concat)
    assert_is_archive(slabio.open(folder / "all.json"))
    slabio.convert(source, folder / "all.nc", concat=concat)
    with xr.open_dataset(folder / "all.nc", decode_times=False) as copy:
        xr.testing.assert_equal(copy, ARCHIVE)


def test_a_stack_of_one_variable_a_file(tmp_path):
    source = write(tmp_path, ("u", ALL), ("v", ALL), ("u", ALL), ("v", ALL))
    dataset = slabio.open(source, stack="member")
    assert_same(dataset["v"][...], np.stack([ARCHIVE.v] * 2))
    assert_same(slabio.load(source, "u", stack="member").local, np.stack([ARCHIVE.u] * 2))
    (tmp_path / "3.nc").unlink()
    with pytest.raises(ValueError, match=r"'u' .* and 'v' .* 'member': the first has 2 steps"):
        slabio.open(source, stack="member")


@pytest.mark.collective
@pytest.mark.parametrize("join", [None, "override"])
@pytest.mark.parametrize(
    ("files", "stretch"),
    [
        ([("u", EARLY), ("u v", LATE)], "2000-01-01 to 2000-01-02"),
        ([("u v", EARLY), ("u", LATE)], "2000-01-03 to 2000-01-04"),
        ([("u", EARLY), ("v", LATE)], "2000-01-01 to 2000-01-02"),
    ],
)
def test_a_missing_stretch_is_named(folder, files, stretch, join):
    message = rf"'u' .* and 'v' .* 'time': 'v' .* lacks 2 .* from {stretch};"
    with pytest.raises(ValueError, match=message):
        slabio.convert(write(folder, *files), folder / "all.h5", concat="time", join=join)
    assert not (folder / "all.h5").exists()


def test_files_that_cannot_merge_ask_for_a_join(tmp_path):
    with pytest.raises(ValueError, match=r"'time' of .*1\.nc differs.*concat="):
        slabio.open(write(tmp_path, ("u", EARLY), ("v", LATE)))
    with pytest.raises(ValueError, match=r"3 files; pass concat="):
        slabio.open(write(tmp_path, ("u", EARLY), ("v", EARLY), ("u", LATE)))
    with pytest.raises(ValueError, match=r"0\.nc: concat='day' is not among"):
        slabio.open(tmp_path, concat="day")
    with pytest.raises(KeyError, match=r"0\.nc has no variable 'w'"):
        slabio.load(tmp_path, "w", concat="time")


def test_dtype_applies_to_merged_variables(tmp_path):
    dataset = slabio.open(write(tmp_path, ("u", ALL), ("height", ALL)), dtype="f4")
    assert [dataset[name].dtype for name in ("u", "height", "time")] == ["f4", "f4", "f8"]


def half_written(path, dtype):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("n", 2)
        file.createVariable("v", dtype, ("n",))[0] = 1
    return path


@pytest.mark.parametrize("types", [("i2", "i4"), ("i2", "u2"), ("i2", "f4"), ("f4", "f8")])
def test_unwritten_cells_stay_missing_whatever_the_types(tmp_path, types):
    paths = [half_written(tmp_path / f"{dtype}.nc", dtype) for dtype in types]
    expected = [1, None, 1, None]
    assert np.ma.masked_invalid(slabio.load(paths, concat="n").local).tolist() == expected
    slabio.convert(paths, tmp_path / "all.nc", concat="n")
    with netCDF4.Dataset(tmp_path / "all.nc") as file:
        assert file["v"][:].tolist() == expected


def test_a_value_of_one_file_is_not_taken_for_the_marker_of_another(tmp_path):
    paths = [tmp_path / "a.npy", half_written(tmp_path / "b.nc", "u2")]
    np.save(paths[0], np.uint16([7]))
    assert slabio.load(paths, concat=0).local.tolist() == [7, 1, None]
    np.save(paths[0], np.uint16([65535]))
    with pytest.raises(ValueError, match=r"a\.npy holds the value 65535.*float dtype"):
        slabio.load(paths, concat=0)
    assert_same(slabio.load(paths, concat=0, dtype="f4").local, np.float32([65535, 1, np.nan]))


def test_tables_in_other_units_are_not_joined(tmp_path):
    for name, units in (("a", "m,degC"), ("b", "m,degC"), ("c", "ft,degC")):
        (tmp_path / f"{name}.csv").write_text(f"depth,temp\n{units}\n5,18.5\n10,17.5\n")
    assert slabio.load(tmp_path / "[ab].csv", concat="row").shape == (4, 2)
    with pytest.raises(ValueError, match=r"'units' of .*c\.csv differs"):
        slabio.load(tmp_path, concat="row")


def test_a_coordinate_of_one_file_only_stays_a_coordinate(tmp_path):
    ARCHIVE.u[EARLY].to_netcdf(tmp_path / "a.nc")
    ARCHIVE.u[LATE].assign_coords(height=ARCHIVE.height).to_netcdf(tmp_path / "b.nc")
    assert slabio.load(tmp_path, concat="time").coords["height"].values.tolist() == [5, 6, 7]


def test_pfb_grids_may_differ_only_where_one_is_unset(tmp_path):
    for name, x in (("a", 100), ("b", 200)):
        options = {"origin": (x, 0, 0), "spacing": (10, 1, 1)}
        slabio.save(np.ones((1, 2, 2)), tmp_path / f"{name}.pfb", **options)
    slabio.save(np.ones((1, 2, 2)), tmp_path / "unset.pfb")
    with pytest.warns(UserWarning, match=r"'x' of .*unset\.pfb differs"):
        array = slabio.load([tmp_path / "a.pfb", tmp_path / "unset.pfb"], stack="time")
    assert array.coords["x"].values.tolist() == [105, 115]
    with pytest.raises(ValueError, match=r"'x' of .*b\.pfb differs.*override"):
        slabio.load(tmp_path, stack="time")


@pytest.mark.parametrize("name", ["fields/co2.nc", "corpus/euro_air_temp.nc"])
def test_a_real_file_is_put_together_from_its_halves(tmp_path, data, name):
    with xr.open_dataset(data / name, decode_cf=False) as whole:
        dim = max(whole.indexes, key=whole.sizes.get)
        half = whole.sizes[dim] // 2
        whole.isel({dim: slice(half)}).to_netcdf(tmp_path / "z.nc")
        whole.isel({dim: slice(half, None)}).to_netcdf(tmp_path / "a.nc")
        joined = slabio.open(tmp_path, concat=dim, decode=False)
        for key, variable in whole.variables.items():
            assert_same(joined[key][...], variable.values)


def test_enums_with_other_members_are_not_joined(tmp_path):
    for n in range(2):
        with h5py.File(tmp_path / f"{n}.h5", "w") as file:
            file.create_dataset("v", data=[0, 1], dtype=h5py.enum_dtype({"a": n, "b": 1 - n}))
    with pytest.raises(ValueError, match="its enum has the members"):
        slabio.load(tmp_path, concat=0)
