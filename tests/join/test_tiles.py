"""The tiles of a model's ranks, joined into the fields that they were cut from."""

import itertools

import netCDF4
import numpy as np
import pytest
import xarray as xr

import slabio
from slabio.cli import main
from slabio.engine.source import read
from slabio.engine.strided.source import RawSource
from tests.join.support import catalog_of
from tests.support import assert_holds, assert_same, on_root, orthogonal

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

OCEAN = xr.Dataset(
    {
        "sst": (("time", "y", "x"), np.arange(3 * 7 * 9.0).reshape(3, 7, 9)),
        "depth": (("y", "x"), np.arange(63, dtype="i2").reshape(7, 9)),
        "dz": ("z", [1.0, 2.0]),
    },
    {
        "time": ("time", [0.0, 1, 2], {"units": "days since 2000-01-01"}),
        "y": np.linspace(0.3, -0.3, 7),
        "x": np.arange(9) * 0.1,
        "lat": (("y", "x"), np.arange(63.0).reshape(7, 9) / 7),
    },
)
ROWS, COLUMNS = [(0, 3), (3, 7)], [(0, 2), (2, 6), (6, 9)]


def cut(folder, *, halo=0, land=(), times=((0, 3),), whole=OCEAN):
    """Write tiles whose ghost cells hold -1, under names in no useful order; list them by place."""

    def write(path, time, y, x):
        tile = whole.copy(deep=True)
        ghosts = np.ones((7, 9), bool)
        ghosts[slice(*y), slice(*x)] = False
        tile["sst"].values[:, ghosts] = -1
        y, x = (slice(max(start - halo, 0), stop + halo) for start, stop in (y, x))
        tile.isel(time=slice(*time), y=y, x=x).to_netcdf(path)

    paths = np.full((len(times), 2, 3), None)
    for number, (t, row, column) in enumerate(np.ndindex(paths.shape)):
        if (row, column) not in land:
            path = paths[t, row, column] = folder / f"ocean.nc.{number * 5 % 13:04}"
            on_root(lambda a=(path, times[t], ROWS[row], COLUMNS[column]): write(*a))
    return paths


@pytest.mark.collective
@pytest.mark.parametrize("halo", [0, 1, 2])
def test_tiles_are_placed_by_their_coordinates_and_lose_their_ghost_cells(folder, halo):
    cut(folder, halo=halo)
    dataset = slabio.open(folder, concat=("y", "x"), format="netcdf")
    for name, variable in OCEAN.variables.items():
        assert_same(dataset[name][...], variable.values)
    for split in ("time", ("y", "x")):
        assert_holds(dataset["sst"].load(split), OCEAN.sst.values)
    select = (1, [6, 0, 3], slice(None, None, -4))
    assert_same(dataset["sst"][select], orthogonal(OCEAN.sst.values, select))


@pytest.mark.collective
def test_tiles_over_time_and_without_those_over_land_are_converted(folder):
    cut(folder, land=[(0, 0), (1, 1)], times=[(0, 2), (2, 3)])
    slabio.convert(folder / "ocean.nc.*", folder / "all.nc", concat=("time", "y", "x"))
    land = np.zeros((7, 9), bool)
    land[:3, :2] = land[3:, 2:6] = True
    sea = xr.DataArray(~land, dims=("y", "x"))
    expected = OCEAN.assign(sst=OCEAN.sst.where(sea), depth=OCEAN.depth.where(sea))
    with xr.open_dataset(folder / "all.nc", decode_times=False) as joined:
        xr.testing.assert_equal(
            joined, expected.assign_coords(lat=(sea.dims, OCEAN.lat.where(sea).data))
        )
    with netCDF4.Dataset(folder / "all.nc") as file:
        assert_same(file["depth"][:].mask, land)


def test_each_tile_is_read_once_and_fills_what_it_holds_of_a_missing_one(tmp_path, monkeypatch):
    cut(tmp_path, halo=1, land=[(0, 1)])
    catalog = catalog_of(tmp_path / "*", "sst", concat=("y", "x"))
    files, real = [], RawSource.read
    monkeypatch.setattr(RawSource, "read", lambda s, *a: files.append(s.file.path) or real(s, *a))
    expected = OCEAN.sst.values.copy()
    expected[:, :3, 2:6] = -1
    expected[:, :2, 3:5] = np.nan
    assert_same(read(catalog.variables["sst"]), expected)
    assert len(files) == len(set(files)) == 5


def test_rows_may_be_cut_at_different_columns_with_coordinates_rounded_differently(tmp_path):
    boxes = [np.s_[:4, :5], np.s_[:4, 3:], np.s_[2:, :7], np.s_[2:, 5:]]
    for number, (y, x) in enumerate(boxes):
        tile = OCEAN.sst.isel(y=y, x=x)
        tile.assign_coords(x=tile.x.astype("f4" if number % 2 else "f8")).to_netcdf(
            tmp_path / f"{number}.nc"
        )
    array = slabio.load(tmp_path, concat=("x", "y"))
    assert_same(array.local, OCEAN.sst.values)
    np.testing.assert_allclose(array.coords["x"].values, OCEAN.x, rtol=1e-6)


def test_a_nested_list_places_tiles_without_coordinates(tmp_path):
    whole = OCEAN.sst.values[0].copy()
    nested = [[tmp_path / f"{y}{x}.npy" for x in COLUMNS] for y in ROWS]
    for y, x in itertools.product(ROWS, COLUMNS):
        np.save(tmp_path / f"{y}{x}.npy", whole[slice(*y), slice(*x)])
    assert_same(slabio.load(nested, concat=(0, 1)).local, whole)
    nested[1][2], whole[3:, 6:] = None, np.nan
    assert_same(slabio.load(nested, concat=(0, 1)).local, whole)
    for source, concat, message in [
        (tmp_path, (0, 1), "no coordinate along 'dim_0'.*nested"),
        (nested, 0, "one level for each dimension"),
        ([nested[0], nested[1][:2]], (0, 1), "rows of equal length"),
        ([nested[0], nested[1][::-1]], (0, 1), "does not fit: it has 2 cells along 'dim_1'"),
        ([nested[0], [None] * 3, nested[1]], (0, 1), "no file at position 1"),
        (nested, (0, -2), "twice"),
    ]:
        with pytest.raises(ValueError, match=message):
            slabio.load(source, concat=concat)


def test_a_nested_list_drops_overlaps_that_coordinates_show_and_takes_local_ones(tmp_path):
    nested = cut(tmp_path, halo=1)[0].tolist()
    assert_same(slabio.load(nested, "sst", concat=("y", "x")).local, OCEAN.sst.values)
    corner = OCEAN.sst.values[:, :4, :3]
    twice = slabio.load([nested[0][:1] * 2], "sst", concat=("y", "x"))
    assert (twice.shape, twice.local[0, 0].tolist()) == ((3, 4, 6), [*corner[0, 0, :2], -1] * 2)


def test_times_that_tiles_repeat_or_lack_are_reported(tmp_path):
    paths = cut(tmp_path, times=[(0, 2), (1, 3)])
    for path in paths[1].flat:
        with netCDF4.Dataset(path, "a") as file:
            file["sst"][:] += 1000

    def first_cells(**options):
        array = slabio.load(tmp_path / "*", "sst", concat=("time", "y", "x"), **options)
        return array.local[:, 0, 0].tolist()

    with pytest.raises(ValueError, match=r"repeats times along 'time'.*duplicates="):
        first_cells()
    assert first_cells(duplicates="first") == [0, 63, 1126]
    assert first_cells(duplicates="last") == [0, 1063, 1126]
    paths[1, 0, 0].unlink()
    with pytest.warns(UserWarning, match="at some times .* but not at others"):
        assert_same(first_cells(duplicates="last"), [0, 63, np.nan])
    with pytest.raises(ValueError, match=r"'sst' of .* differs.*name all their dimensions"):
        slabio.load(tmp_path / "*", "sst", concat=("y", "x"))


def test_places_may_be_cut_at_different_times_but_a_rerun_is_refused(tmp_path):
    boxes = [np.s_[:, :, :5], np.s_[:2, :, 4:], np.s_[2:, :, 4:], np.s_[2:, :, 4:]]
    paths = [tmp_path / f"{number}.nc" for number in range(4)]
    for path, box in zip(paths, boxes, strict=True):
        OCEAN.sst[box].to_netcdf(path)
    assert_same(slabio.load(paths[:3], concat=("time", "y", "x")).local, OCEAN.sst.values)
    with pytest.raises(ValueError, match=r"3\.nc repeats times"):
        slabio.load(paths, concat=("time", "y", "x"))


def test_interleaved_tiles_are_refused(tmp_path):
    for start in (0, 1):
        OCEAN.sst[..., start::2].to_netcdf(tmp_path / f"{start}.nc")
    with pytest.raises(ValueError, match="cannot be placed by its coordinate 'x'"):
        slabio.load(tmp_path, concat=("y", "x"))


def test_a_staggered_grid_shares_its_faces(tmp_path):
    whole = xr.Dataset(
        {"h": ("xh", np.arange(4.0)), "u": ("xq", np.arange(5.0))},
        {"xh": np.arange(4) + 0.5, "xq": np.arange(5)},
    )
    for start in (0, 2):
        tile = whole.isel(xh=slice(start, start + 2), xq=slice(start, start + 3))
        tile.to_netcdf(tmp_path / f"{start}.nc")
    xr.testing.assert_equal(xr.open_dataset(tmp_path, engine="slabio", concat=("xh", "xq")), whole)


def test_xarray_gets_a_chunk_for_each_tile(tmp_path):
    cut(tmp_path, halo=1)
    options = {"engine": "slabio", "concat": ("y", "x"), "chunks": {}, "decode_times": False}
    joined = xr.open_dataset(tmp_path / "ocean.nc.*", **options)
    assert joined.sst.chunks == ((3,), (3, 4), (2, 4, 3))
    xr.testing.assert_identical(joined, OCEAN)


def test_the_command_joins_tiles(tmp_path):
    paths = cut(tmp_path, times=[(0, 2), (1, 3)])
    options = ["--concat", "time,y,x", "--duplicates", "last", "--join", "override"]
    assert main(["convert", *map(str, paths.flat), str(tmp_path / "all.nc"), *options]) == 0
    with xr.open_dataset(tmp_path / "all.nc", decode_times=False) as joined:
        xr.testing.assert_identical(joined, OCEAN)


def test_variables_at_two_rates_are_joined_without_a_warning(tmp_path, recwarn):
    with slabio.Writer(f"{tmp_path}/h.%02d.nc", steps_per_file=2) as out:
        for hour in range(6):
            out.write({"x": 1.0 * hour}, at=hour)
            if hour % 2:
                out.write({"d": 1.0 * hour}, at=hour // 2, along="day")
    with pytest.raises(ValueError, match=r"pass concat=\('time', 'day'\)"):
        slabio.open(tmp_path, concat="time")
    found = slabio.open(tmp_path, concat=("time", "day"))
    assert (found["x"][:].tolist(), found["d"][:].tolist()) == ([0, 1, 2, 3, 4, 5], [1, 3, 5])
    assert not recwarn.list
