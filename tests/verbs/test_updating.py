"""``convert(append=, duplicates=)``, as a job that runs every night."""

import os

import netCDF4
import numpy as np
import pytest
import xarray as xr

import slabio
from tests.counting import io_counters
from tests.loading.archive import DATES, by_xarray, write_archive
from tests.support import assert_same, on_root, sample, snapshot

NIGHTLY = {"concat": "time", "append": "time", "duplicates": "first"}
STEP = (1, 3, 36, 48)
suffixes = pytest.mark.parametrize("suffix", [".zarr", ".nc"])


def stamps(path):
    return {p: p.stat().st_mtime_ns for p in [path, *path.rglob("*")]}


@suffixes
@pytest.mark.collective
@pytest.mark.parametrize("memory", ["1GiB", "128KiB"])
def test_it_adds_what_is_new(folder, suffix, memory):
    target = folder / f"all{suffix}"
    for years in ([2000], [2001, 2002], []):
        on_root(lambda years=years: write_archive(folder, years=years, chunks=STEP))
        slabio.convert(f"{folder}/*.nc", target, memory=memory, **NIGHTLY)
    found = xr.load_dataset(target, decode_times=DATES)
    for name in ("tas", "pr"):
        xr.testing.assert_equal(found[name], by_xarray(folder, name))
    assert found["time_bnds"].values[-1, 1].year == 2003


@suffixes
@pytest.mark.parametrize("memory", ["1GiB", "128KiB"])
def test_with_nothing_new_it_reads_no_values_and_writes_nothing(tmp_path, suffix, memory):
    write_archive(tmp_path, chunks=STEP)
    target, source = tmp_path / f"all{suffix}", f"{tmp_path}/*_*.nc"
    slabio.convert(source, target, memory=memory, **NIGHTLY)
    before = stamps(target), snapshot(target)
    with io_counters() as opening:
        slabio.open(source, concat="time")
    with io_counters() as counted:
        slabio.convert(source, target, memory=memory, **NIGHTLY)
    assert (stamps(target), snapshot(target)) == before
    assert counted["rchar"] - opening["rchar"] < by_xarray(tmp_path).nbytes / 2


@suffixes
def test_a_run_that_fails_keeps_its_batches_and_the_next_resumes(tmp_path, suffix):
    write_archive(tmp_path, chunks=STEP)
    target, reports = tmp_path / f"all{suffix}", []
    options = {"memory": "256KiB", "chunks": {"time": 4}, **NIGHTLY}

    def stop_half_way(done, total):
        reports.append(done / total)
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        slabio.convert(f"{tmp_path}/*_*.nc", target, progress=stop_half_way, **options)
    assert len(slabio.open(target)["time"]) == 8
    assert reports == sorted(reports)
    slabio.convert(f"{tmp_path}/*_*.nc", target, **options)
    assert_same(slabio.load(target, "pr").local, by_xarray(tmp_path, "pr").values)


@suffixes
def test_last_overwrites_and_the_default_refuses(tmp_path, suffix):
    write_archive(tmp_path, ["tas"], chunks=STEP)
    slabio.convert(tmp_path / "tas_2000.nc", target := tmp_path / f"all{suffix}", append="time")
    slabio.save(0.0, target, "tas", region={"time": 3})
    with pytest.raises(ValueError, match="duplicates="):
        slabio.convert(f"{tmp_path}/tas*", target, concat="time", append="time")
    slabio.convert(f"{tmp_path}/tas*", target, memory="128KiB", **NIGHTLY | {"duplicates": "last"})
    assert_same(slabio.load(target, "tas").local, by_xarray(tmp_path).values)


@suffixes
@pytest.mark.parametrize("first", ["0.nc", "[01].nc"])
def test_each_file_may_have_its_own_packing(tmp_path, suffix, first):
    for day, scale in enumerate([0.25, 0.5, 1.0]):
        data = xr.Dataset({"t": (("time", "x"), [[day + 1.0, np.nan]])}, {"time": [day]})
        packing = {"dtype": "i2", "scale_factor": scale, "_FillValue": -1 - day}
        data.to_netcdf(tmp_path / f"{day}.nc", encoding={"t": packing})
    for source in (first, "1.nc", "2.nc"):
        slabio.convert(f"{tmp_path}/{source}", target := tmp_path / f"all{suffix}", **NIGHTLY)
    assert_same(xr.load_dataset(target)["t"].values, np.array([[n, np.nan] for n in (1, 2, 3)]))


def test_a_choice_is_kept_up_to_date(tmp_path):
    target, points = tmp_path / "stations.zarr", {"lat": [2.5], "lon": [15], "name": ["a"]}
    for year in (2000, 2001):
        write_archive(tmp_path, years=[year])
        choice = {"sel": {"lev": 850}, "points": points, "rename": {"tas": "t"}, "drop": "pr"}
        slabio.convert(f"{tmp_path}/*.nc", target, **choice, **NIGHTLY)
    assert_same(slabio.load(target, "t").local, by_xarray(tmp_path).values[:, 1, 17, 2:3])


@suffixes
def test_one_more_file_costs_the_same_in_a_long_store(tmp_path, suffix):
    def days(start, stop):
        time = {"time": np.arange(start, stop, 1.0)}
        return slabio.distribute(
            sample((stop - start, 40, 40)), dims=("time", "y", "x"), coords=time
        )

    def cost(length):
        slabio.save(days(0, length), target := tmp_path / f"{length}{suffix}", "t", append="time")
        slabio.save(days(length, length + 1), tmp_path / "new.nc", "t", mode="w")
        os.utime(target)  # As if another process had written it.
        with io_counters() as counted:
            slabio.convert(tmp_path / "new.nc", target, append="time", duplicates="first")
        assert len(slabio.open(target)["t"]) == length + 1
        return counted

    _, short, long = cost(5), cost(10), cost(1000)
    print(short, long)
    assert all(long[key] < 2 * short[key] for key in ("rchar", "wchar", "syscr", "syscw"))


def write_counts(path, counts):
    time = np.arange(float(len(counts)))
    slabio.save(slabio.distribute(counts, dims=("time", "x"), coords={"time": time}), path, "n")


@pytest.mark.collective
@pytest.mark.parametrize("dtype", ["u2", "i4"])
@pytest.mark.parametrize("step", [0, -1])
def test_any_batch_may_hold_the_default_fill_value_of_netcdf_as_data(folder, dtype, step):
    counts = np.ones((40, 4096), dtype)
    counts[step, 7] = netCDF4.default_fillvals[dtype]
    write_counts(folder / "a.zarr", counts)
    options = {"append": "time", "duplicates": "first", "memory": "64KiB", "chunks": {"time": 1}}
    slabio.convert(folder / "a.zarr", folder / "b.nc", **options)
    with netCDF4.Dataset(folder / "b.nc") as file:
        found = file["n"][:]
    assert not np.ma.is_masked(found)
    np.testing.assert_array_equal(found, counts)


def test_a_late_batch_may_have_unwritten_cells(tmp_path):
    counts = np.ones((40, 4096), "i4")
    write_counts(tmp_path / "a.nc", counts)
    with netCDF4.Dataset(tmp_path / "a.nc", "a") as file:
        file["n"][-1, 7] = np.ma.masked
    options = {"append": "time", "duplicates": "first", "memory": "64KiB", "chunks": {"time": 1}}
    slabio.convert(tmp_path / "a.nc", tmp_path / "b.zarr", **options)
    assert np.argwhere(slabio.load(tmp_path / "b.zarr", "n").local.mask).tolist() == [[39, 7]]
