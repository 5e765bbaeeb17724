"""Reading a file that grows: never an error, a wrong value, or a value of another run."""

import os
import pickle
import subprocess
import sys
from contextlib import contextmanager

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr

import slabio
from slabio.engine.commit import lineage, transaction
from slabio.loading import following
from tests import support
from tests.loading import appender
from tests.loading.appender import fields, step
from tests.support import assert_holds, assert_same, on_root

KINDS = {
    "hdf5": ("a.h5", {}),
    # Each append rewrites the chunks that hold the steps before it.
    "netcdf4": ("a.nc", {"compression": "gzip", "chunks": {"time": 4}}),
    "classic": ("a.nc", {"netcdf_format": "cdf5"}),
    "zarr": ("a.zarr", {"chunks": {"time": 4}}),
}
FILES = ["hdf5", "netcdf4", "classic"]
changed = pytest.raises(OSError, match="has changed since it was opened")


def start(folder, kind, steps=2, shift=0):
    name, options = KINDS[kind]
    slabio.save(step(0, shift), folder / name, append="time", **options)
    append(folder / name, 1, steps, shift)
    return folder / name


def append(path, first, stop, shift=0):
    for number in range(first, stop):
        slabio.save(step(number, shift), path, append="time")


@pytest.fixture
def marks(tmp_path):
    (probe := tmp_path / "probe").touch()
    lineage.begin(str(probe))
    if lineage._read(str(probe)) is None:
        pytest.skip("this file system has no extended attributes")
    probe.unlink()


@pytest.mark.collective
@pytest.mark.parametrize("kind", KINDS)
def test_known_steps_stay_readable_and_refresh_takes_in_the_rest(folder, kind):
    path = on_root(lambda: start(folder, kind))
    dataset = slabio.open(path)
    u = dataset["u"]
    assert_same(u[-1], fields(1, 2)[0])
    on_root(lambda: append(path, 2, 5))
    for _ in range(2):  # The second read finds the new version in place.
        assert_same(u[-1], fields(1, 2)[0])
        assert_same(u[:], fields(0, 2))
    assert_holds(dataset["v"].load(split="x"), -fields(0, 2))
    assert len(u) == 2 and u.coords["time"].values.tolist() == [0, 1]
    dataset.refresh()
    assert len(u) == len(dataset["v"]) == 5 and u.coords["time"].values.tolist() == [*range(5)]
    assert_same(u[-1], fields(4, 5)[0])
    assert_holds(u.load(), fields(0, 5))


def test_a_copy_of_a_dataset_and_xarray_follow_too(tmp_path):
    path = start(tmp_path, "netcdf4")
    copy = pickle.loads(pickle.dumps(slabio.open(path, comm=slabio.SELF)))
    lazy = xr.open_dataset(path, engine="slabio")
    append(path, 2, 3)
    assert_same(copy["u"][:], fields(0, 2))
    assert_same(lazy.u.values, fields(0, 2))
    copy.refresh()
    assert_same(copy["u"][:], fields(0, 3))


def test_refresh_finds_new_files_variables_and_attributes(tmp_path):
    slabio.save(step(0), tmp_path / "0.nc", append="time")
    one = slabio.open(tmp_path / "0.nc")
    many = slabio.open(f"{tmp_path}/*.nc", concat="time", order=lambda path: path)
    slabio.save(step(1), tmp_path / "1.nc", append="time")
    many.refresh()
    assert_same(many["u"][:], fields(0, 2))
    copy = pickle.loads(pickle.dumps(many))
    assert_same(copy["u"][:], fields(0, 2))
    with pytest.raises(ValueError, match="order"):
        copy.refresh()

    gone = one["v"]
    slabio.save({"w": np.ones(2)}, tmp_path / "0.nc", attrs={"title": "new"}, mode="w")
    one.refresh()
    assert list(one) == ["w"] and one.attrs == {"title": "new"}
    with pytest.raises(KeyError, match="no variable 'v'"):
        gone[0]
    os.remove(tmp_path / "0.nc")
    with pytest.raises(FileNotFoundError):
        one.refresh()
    assert list(one) == ["w"]
    one.close()
    with pytest.raises(ValueError, match="closed"):
        one.refresh()


def test_an_append_that_commits_into_a_copy_is_followed(tmp_path, monkeypatch, marks):
    monkeypatch.setattr(transaction, "_LEAST_WAIT_FOR_READERS", 0)
    path = start(tmp_path, "netcdf4")
    dataset, inode = slabio.open(path), path.stat().st_ino
    with h5py.File(path):
        append(path, 2, 3)
    assert path.stat().st_ino != inode
    assert_same(dataset["u"][:], fields(0, 2))


@pytest.mark.parametrize("kind", FILES)
def test_a_longer_file_of_another_run_is_not_followed(tmp_path, kind, marks):
    path = start(tmp_path, kind)
    dataset = slabio.open(path)
    path.unlink()  # The new file may well get the same inode.
    start(tmp_path, kind, 3, shift=0.5)
    with changed:
        dataset["u"][0]


@pytest.mark.parametrize("kind", FILES)
def test_appends_do_not_hide_that_cells_were_overwritten(tmp_path, kind, marks):
    path = start(tmp_path, kind)
    dataset = slabio.open(path)
    append(path, 2, 3)
    assert dataset["u"][0, 0, 0] == 0
    slabio.save(7.0, path, "u", region=0)
    with changed:
        dataset["u"][0]
    append(path, 3, 4)
    with changed:
        dataset["u"][0]
    dataset.refresh()
    assert dataset["u"][0, 0, 0] == 7


@pytest.mark.parametrize("kind", FILES)
def test_steps_that_were_rewound_and_written_again_are_not_followed(tmp_path, kind, marks):
    path = start(tmp_path, kind, 3)
    dataset = slabio.open(path)
    with slabio.Writer(path, "time", mode="a", rewind=0) as out:
        for number in range(1, 5):
            out.write(step(number, 0.5))
    with changed:
        dataset["u"][2]


@pytest.mark.parametrize("kind", ["netcdf4", "classic"])
def test_another_programs_appends_are_followed_but_not_its_edits(tmp_path, kind):
    path = start(tmp_path, kind)
    dataset = slabio.open(path)
    with netCDF4.Dataset(path, "a") as file:
        file["u"][2] = fields(2, 3)[0]
    assert_same(dataset["u"][:], fields(0, 2))
    dataset.refresh()
    with netCDF4.Dataset(path, "a") as file:
        file["u"][0] = 7
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 1))
    with changed:
        dataset["u"][0]


@pytest.mark.parametrize("kind", FILES)
def test_appends_are_followed_where_no_mark_can_be_stored(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(lineage, "_write", lambda *_: None)
    path = start(tmp_path, kind)
    dataset = slabio.open(path)
    with slabio.Writer(path, "time", mode="a", flush_every=100) as out:
        out.write(step(2))
        assert_same(dataset["u"][:], fields(0, 2))
    assert_same(dataset["v"][:], -fields(0, 2))


@pytest.mark.parametrize("kind", FILES)
def test_a_read_gets_through_a_file_that_never_stands_still(tmp_path, monkeypatch, kind):
    """The file grows during every inspection and every read, and has a commit between tiles."""
    path = start(tmp_path, kind, 8)
    monkeypatch.setattr(following, "_TILE_BYTES", fields(0, 4).nbytes)
    check, settled, written = slabio.engine.storage.files.FileRef.check, following.settled, []

    def grow_and_check(*arguments):
        os.utime(path, ns=(0, path.stat().st_mtime_ns + 1))
        check(*arguments)

    def commit_first(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(slabio.engine.storage.files.FileRef, "check", check)
            out.flush()
            written.append(out.write(step(out.steps)))
        return settled(*arguments)

    monkeypatch.setattr("slabio.saving.append._MOST_GATHERED", 1)
    with slabio.Writer(path, "time", mode="a", flush_every=100) as out:
        out.write(step(8))
        out.flush()
        out.write(step(9))
        with monkeypatch.context() as patch:
            patch.setattr(slabio.engine.storage.files.FileRef, "check", grow_and_check)
            patch.setattr(following, "settled", commit_first)
            assert_holds(slabio.load(path, "u"), fields(0, 9))
    assert len(written) >= 3


@contextmanager
def appending(path, how):
    """Another process appends until the block ends, and must not fail."""
    command, process = [sys.executable, appender.__file__, path, how], None
    if slabio.world().rank == 0:
        own = {k: v for k, v in os.environ.items() if not k.startswith(("PMI", "OMPI", "PRTE"))}
        process = subprocess.Popen(command, stdin=subprocess.PIPE, env=own, cwd=support.ROOT)
    try:
        yield lambda: on_root(lambda: process.poll()) is None
    finally:
        if process is not None:
            process.communicate(timeout=60)
            assert process.returncode == 0


def poll(folder, kind, how, versions):
    """Read in every way until `versions` different numbers of steps have been seen."""
    path, seen = on_root(lambda: start(folder, kind)), set()
    kept = slabio.open(path)
    with appending(path, how) as is_running:
        while len(seen) < versions and is_running():
            with slabio.open(path) as dataset:
                steps = len(dataset["u"])
                assert len(dataset["v"]) == steps >= max(seen, default=0)
                assert dataset["v"].coords["time"].values.tolist() == [*range(steps)]
                assert_same(dataset["v"][-1], -fields(steps - 1, steps)[0])
            seen.add(steps)
            loaded = slabio.load(path, "u", split="x")
            assert_holds(loaded, fields(0, loaded.shape[0]))
            assert loaded.coords["time"].values.tolist() == [*range(loaded.shape[0])]
            assert_same(kept["u"][-2:], fields(len(kept["u"]) - 2, len(kept["u"])))
            if len(seen) % 3 == 0:
                kept.refresh()
    assert len(seen) == versions


@pytest.mark.parametrize(("kind", "how"), [("netcdf4", "save"), ("zarr", "1")])
@pytest.mark.sweep
def test_polling_a_running_job(folder, kind, how):
    poll(folder, kind, how, 8)


@pytest.mark.sweep
@pytest.mark.parametrize("how", ["save", "1", "20"])
@pytest.mark.parametrize("kind", KINDS)
def test_polling_a_running_job_for_long(folder, kind, how):
    poll(folder, kind, how, 100 if support.SOAK else 25)


@pytest.mark.sweep
@pytest.mark.collective
def test_polling_on_several_ranks(folder):
    poll(folder, "netcdf4", "1", 10)
