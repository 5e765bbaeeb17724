"""The engine's threads, and what they hold in memory."""

import gc
import itertools
import sys
import threading
import tracemalloc
import weakref

import numpy as np
import pytest

import slabio
from slabio.engine import threads

WITHIN_A_CALLBACK = """
import sys, h5py, numpy as np, slabio
values = np.random.default_rng(0).random((512, 512))
def copy(name, dataset):
    slabio.save(dataset[...], "out.h5", name, compression="gzip", chunks=(32, 32))
    assert np.array_equal(slabio.load(["out.h5"] * 8, stack="copy").local[7], values)
with h5py.File("in.h5", "w") as file:
    file["v"] = values
    file.visititems(copy)
with h5py.File("out.h5") as file:
    assert np.array_equal(file["v"], values)
"""


def test_no_thread_waits_for_the_lock_that_a_callback_of_h5py_holds(mpi, tmp_path):
    mpi(0, "-c", WITHIN_A_CALLBACK, cwd=tmp_path, env={"SLABIO_THREADS": "2"}, timeout=60)


@pytest.mark.parametrize(
    ("cores", "blocks_a_task", "setting", "expected"),
    [(1, 0, "", 1), (1, 8, "", 2), (3, 0, "", 3), (3, 8, "", 6), (3, 8, "3", 3)],
)
def test_threads_double_when_reads_wait(monkeypatch, cores, blocks_a_task, setting, expected):
    monkeypatch.setenv("SLABIO_THREADS", setting)
    monkeypatch.setattr(threads, "threads", lambda: cores)
    monkeypatch.setattr(threads, "_blocks_read", itertools.count(0, blocks_a_task).__next__)
    caller, all_there = threading.current_thread(), threading.Barrier(expected, timeout=30)
    visits, done = [], []

    def work(task, _):
        visits.append(me := threading.current_thread())
        # The caller looks at the disk only after its first task.
        if visits.count(me) == (2 if me is caller else 1):
            all_there.wait()
        done.append(task)

    threads.run(work, range(50), decodes=True)
    assert sorted(done) == list(range(50))
    assert len(set(visits)) == expected


@pytest.mark.parametrize("name", ["a.npy", "a.h5", "a.zarr"])
def test_arrays_are_freed_without_the_garbage_collector(tmp_path, monkeypatch, name):
    monkeypatch.setenv("SLABIO_THREADS", "2")
    values = np.ones((1024, 1024))
    gc.disable()
    try:
        slabio.save(values, tmp_path / name, "v", compression="gzip" if name == "a.h5" else None)
        arrays = weakref.ref(values), weakref.ref(slabio.load(tmp_path / name).local)
        del values
        assert [array() is None for array in arrays] == [True, True]
    finally:
        gc.enable()


def peak_mib(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


def test_a_widening_cast_is_made_in_small_tasks(tmp_path, monkeypatch):
    monkeypatch.setenv("SLABIO_THREADS", "1")
    values, path = np.ones(2**22, "i1"), tmp_path / "a.npy"
    slabio.save(values[:1], path)
    path.unlink()
    assert peak_mib(lambda: slabio.save(values, path, dtype="f8")) < 6
    assert np.array_equal(np.load(path), values)


@pytest.mark.skipif(sys.platform != "linux", reason="this needs a sparse file")
def test_one_column_of_many_rows_takes_little_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("SLABIO_THREADS", "1")
    np.lib.format.open_memmap(path := tmp_path / "a.npy", "w+", "f4", (100_000, 1100))
    slabio.load(path, select=0)
    assert peak_mib(lambda: slabio.load(path, select=(..., 3))) < 4
