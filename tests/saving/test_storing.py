"""A loop of appends resumes its plan, but only while nothing else has touched the file."""

import os
import shutil
import sys

import h5py
import netCDF4
import numpy as np
import pytest

import slabio
from slabio.saving import driver, target
from tests.support import assert_same, on_root
from tests.verbs.steps import RUN, field, theirs


@pytest.fixture
def plans(monkeypatch):
    """Gets an entry for each save that is planned from nothing."""
    made, real = [], target.make_plan
    monkeypatch.setattr(target, "make_plan", lambda *a, **k: made.append(1) or real(*a, **k))
    return made


def append(path, numbers, **options):
    for n in numbers:
        data = field(RUN[n], coords={"time": (n, {"units": "days since 2030-01-01"})})
        slabio.save(data, path, "h", append="time", **options)


@pytest.mark.collective
@pytest.mark.parametrize("name", ["a.nc", "a.h5"])
@pytest.mark.parametrize("options", [{}, {"compression": "gzip", "chunks": {"time": 4}}])
def test_a_loop_is_planned_twice_and_every_step_is_committed(folder, plans, name, options):
    for n in range(7):
        append(folder / name, [n], **options)
        assert_same(theirs(folder / name, "h"), RUN[: n + 1])
    assert on_root(lambda: len(plans)) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="this needs Linux's counters")
def test_between_appends_no_descriptor_is_held_and_few_sessions_are(tmp_path):
    for number in range(driver._MOST_PAUSED + 2):
        append(tmp_path / f"{number}.h5", range(3))
    held = [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
    assert not [path for path in held if path.startswith(str(tmp_path))]
    assert len(driver._paused) == driver._MOST_PAUSED


@pytest.mark.collective
def test_an_edit_within_the_same_tick_of_the_clock_is_noticed(folder):
    def recount():
        with h5py.File(path, "r+") as file:
            file["time"].attrs.modify("units", np.bytes_("days since 2029-12-31"))
            file["time"][:] += 1
        os.utime(path, ns=(0, tick))

    append(path := folder / "a.nc", range(3))
    tick = on_root(lambda: path.stat().st_mtime_ns // 1000 * 1000)
    on_root(recount)
    append(path, [3])
    assert theirs(path, "time").tolist() == [1, 2, 3, 4]


@pytest.mark.filterwarnings("error::UserWarning")
def test_other_programs_steps_and_a_new_file_under_the_name(tmp_path):
    append(path := tmp_path / "a.nc", range(3))
    shutil.copy2(path, tmp_path / "copy.nc")
    with netCDF4.Dataset(path, "a") as file:
        file["h"][3], file["time"][3] = RUN[3], 3
    append(path, range(4, 7))
    assert_same(theirs(path, "h"), RUN[:7])
    shutil.copy2(tmp_path / "copy.nc", path)
    append(path, range(3, 5))
    assert_same(theirs(path, "h"), RUN[:5])
    path.unlink()
    append(path, range(3))
    assert_same(theirs(path, "h"), RUN[:3])


def test_what_a_new_plan_refuses_a_resumed_one_does_too(tmp_path):
    append(path := tmp_path / "a.nc", range(3), dtype="f4")
    with pytest.raises(ValueError, match=r"has the time 2030-01-03 already"):
        append(path, [2], dtype="f4")
    with pytest.raises(ValueError, match="float32"):
        huge = field(np.full(RUN[0].shape, 1e300), coords={"time": 3})
        slabio.save(huge, path, "h", append="time", dtype="f4")
    append(path, range(3, 5), dtype="f4")
    with pytest.raises(FileExistsError):
        append(path, [5], dtype="f4", mode="x")
    append(path, range(5, 7), dtype="f4")
    with h5py.File(path, "r+", locking=False), pytest.raises(BlockingIOError):
        append(path, [7], dtype="f4")
    assert theirs(path, "time").tolist() == [0, 1, 2, 3, 4, 5, 6]


def test_a_program_that_closes_all_of_h5pys_files_does_no_harm(tmp_path):
    append(path := tmp_path / "a.h5", range(3))
    with open(tmp_path / "other", "w+b") as other:
        driver._paused.get(str(path)).session._target.writer.h5.close()
        assert other.read() == b""
    append(path, range(3, 6))
    assert_same(theirs(path, "h"), RUN[:6])
