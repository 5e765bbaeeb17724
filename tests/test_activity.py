"""The log of what calls did, and the warning of a rank that waits."""

import fcntl
import logging
import re
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import slabio
from slabio import activity
from slabio.engine.threads import run
from tests.support import sample

VALUES = sample((64, 128, 128)).round(1)


@pytest.fixture
def lines(caplog):
    """A function that returns the figures of the lines since it was last called."""
    caplog.set_level(logging.DEBUG, "slabio")

    def take():
        found = [SimpleNamespace(**r.slabio) for r in caplog.records if hasattr(r, "slabio")]
        caplog.clear()
        return found

    return take


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(activity, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


def test_the_line(caplog, clock):
    caplog.set_level(logging.INFO, "slabio")
    with activity.call("save", "a.nc", SimpleNamespace(rank=0, size=4)):
        activity.count("data", 3 * 2**20)
        with activity.phase("writing", 1536):
            clock.now += 1
            with activity.call("load", "within", slabio.SELF), activity.phase("codec"):
                clock.now += 2
            clock.now += 0.5
        clock.now += 0.25
    assert caplog.messages == [
        "save a.nc: 3.0 MiB in 3.750 s; rank 0 of 4: waiting 0.000 s, exchanging 0.000 s, "
        "reading 0.000 s, codec 2.000 s, writing 1.500 s (1.5 KiB), syncing 0.000 s"
    ]


def test_threads_are_charged_to_their_call_and_their_time_counts_once(lines, clock):
    inside = threading.Barrier(3, lambda: setattr(clock, "now", clock.now + 1), timeout=60)

    def work(*_):
        with activity.phase("codec", 10):
            inside.wait()

    with activity.call("load", "a", slabio.SELF):
        run(work, range(3), workers=3)
        unrelated = threading.Thread(target=activity.count, args=("codec", 5))
        unrelated.start()
        unrelated.join()
    (line,) = lines()
    assert (line.bytes["codec"], line.seconds["codec"]) == (30, 1)


def test_nothing_is_measured_while_the_logger_is_off(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.WARNING, "slabio")
    monkeypatch.setattr(activity, "time", None)
    monkeypatch.setattr(activity, "_Span", None)
    slabio.save(VALUES[:2], tmp_path / "a.h5", compression="gzip")
    assert slabio.load(tmp_path / "a.h5").shape == (2, 128, 128) and not caplog.records


@pytest.mark.collective
@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_each_call_gets_one_line_with_its_bytes_and_phases(folder, comm, lines, suffix):
    path, array = folder / f"a{suffix}", slabio.distribute(VALUES, 2)
    slabio.save(array, path, "v", compression="gzip", level=1, chunks=(1, 128, 128), durable=True)
    (save,) = lines()
    slabio.load(path, split=1)
    (load,) = lines()
    files = [path] if suffix == ".nc" else [f for f in path.rglob("*") if f.is_file()]
    stored = sum(file.stat().st_size for file in files)
    for line, call, moved in ((save, "save", "writing"), (load, "load", "reading")):
        assert (line.call, line.path, line.rank) == (call, str(path), comm.rank)
        assert line.bytes["data"] == VALUES.nbytes
        total = sum(slabio.from_local([line.bytes[moved]]).gather())
        assert 0.95 * stored < total < 1.05 * stored
        # On several hosts, a rank writes only if it owns one of the file's few stripes.
        phases = ["codec", moved] if line.bytes[moved] else ["codec"]
        assert all(0 < line.seconds[phase] < line.seconds["total"] for phase in phases)
        assert (line.seconds["waiting"] > 0) == (comm.size > 1)
    # The slabs of the save cut across its chunks, so values travel.
    assert (save.bytes["exchanging"] > 0) == (comm.size > 1)
    assert (save.seconds["syncing"] > 0 or comm.rank) and load.seconds["syncing"] == 0

    dataset = slabio.open(path)
    dataset["v"][0]
    dataset["v"].load(select=0)
    dataset.load(select=0)
    dataset.refresh()
    assert len(list(dataset["v"].stream(0, memory="1MiB", select=slice(32)))) > 1
    slabio.convert(path, folder / "b.npy", select=slice(2))
    step = VALUES[0].nbytes
    assert [(line.call, line.bytes["data"]) for line in lines()] == [
        ("open", 0),
        ("Variable.load", step),
        ("Dataset.load", step),
        ("Dataset.refresh", 0),
        ("Variable.stream", 32 * step),
        ("convert", 2 * step),
    ]


@pytest.mark.parametrize("background", [False, True])
def test_a_writer_gets_a_line_for_each_commit(tmp_path, lines, background):
    options = {"flush_every": 2, "background": background, "compression": "gzip"}
    with slabio.Writer(tmp_path / "a.h5", "time", **options) as out:
        for step in VALUES[:5]:
            out.write({"v": step})
    commits = [line for line in lines() if line.call == "commit"]
    assert [line.bytes["data"] / VALUES[0].nbytes for line in commits] == [2, 2, 1]
    for line in commits:
        assert line.seconds["codec"] > 0 and 0 < line.bytes["writing"] < line.bytes["data"]
    assert commits[-1].seconds["syncing"] > 0


def test_the_wait_for_a_lock_is_counted_and_a_failure_is_named(tmp_path, caplog, monkeypatch):
    slabio.save(np.zeros(2), path := tmp_path / "a.h5", "v")
    caplog.set_level(logging.INFO, "slabio")
    monkeypatch.setenv("SLABIO_LOCK_TIMEOUT", "0.05")
    with open(path) as file, pytest.raises(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX)
        slabio.load(path)
    (record,) = caplog.records
    assert f"load {path} (raised BlockingIOError)" in record.message
    assert record.slabio["seconds"]["waiting"] > 0


@pytest.mark.parametrize(
    ("path", "shown"),
    [
        ("https://me:secret@host/a.nc?X-Amz-Signature=secret", "https://host/a.nc"),
        ("s3://bucket/day?.nc", "s3://bucket/day?.nc"),
        (["a.nc", "b.nc", "c.nc"], "a.nc and 2 more"),
        (iter(["a.nc"]), "<list_iterator>"),
    ],
)
def test_how_a_source_is_named(lines, path, shown):
    with activity.call("load", path, slabio.SELF):
        pass
    assert lines()[0].path == shown


SAVE = "import slabio; slabio.save(slabio.from_local([1.0]), 'a.npy')"


@pytest.mark.sweep
def test_the_environment_turns_it_on_for_rank_0_or_for_all(mpi, tmp_path):
    def ranks_heard(level):
        err = mpi(2, "-c", SAVE, env={"SLABIO_LOG": level}, cwd=tmp_path).stderr
        return sorted(re.findall(r"slabio: save a\.npy: 16 B in .* s; rank (\d) of 2: ", err))

    assert ranks_heard("info") == ["0"] and ranks_heard("DEBUG") == ["0", "1"]
    with pytest.warns(UserWarning, match="SLABIO_LOG must be debug, info, warning or error"):
        activity._configure("yes")


LATE = """
import logging, os, time, slabio
from slabio import activity
activity.PATIENCE, rank = 0.05, slabio.world().rank

def come_late(flag):
    '''Rank 1 goes on well after rank 0 has said that it waits.'''
    if rank == 0:
        def note(record):
            open(flag, "w").close()
            return True
        logging.getLogger("slabio").filters = [note]
        return
    activity.PATIENCE = 600
    while not os.path.exists(flag):
        time.sleep(0.01)
    time.sleep(0.2)

come_late("first")
array = slabio.load("a.npy")
come_late("second")
slabio.save(array, "b.npy")
come_late("third")
array.gather()
"""


@pytest.mark.sweep
def test_a_rank_that_waits_says_so_once_a_call(mpi, tmp_path):
    np.save(tmp_path / "a.npy", np.ones(4))
    err = mpi(2, "-c", LATE, cwd=tmp_path).stderr
    assert re.findall(r"^(\w+) .*has waited 0.05 s .* in slabio's (.*), and goes", err, re.M) == [
        ("rank", "load of a.npy"),
        ("rank", "save of b.npy"),
        ("process", "DistArray.gather"),
    ]
