"""Threads, processes and other programs on one file."""

import fcntl
import itertools
import re
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import h5py
import pytest

from slabio.cache import Cache, layout
from slabio.cache.files import CacheFiles
from slabio.cache.handle import describe
from tests.cache.support import alone, assert_same, fill, xs
from tests.cache.workers import COUNT, WORKERS
from tests.support import ROOT


def check_workers(path):
    entries = {entry.inputs["x"]: entry for entry in Cache(alone(path))}
    assert sorted(e.index for e in entries.values()) == list(range(1, COUNT * (WORKERS + 1) + 1))
    for x, entry in entries.items():
        authors = range(WORKERS) if x < 1000 else [int(x) // 1000 - 1]
        assert set(entry.outputs) == {"y", *(f"by{worker}" for worker in authors)}
        assert entry.outputs["y"].tolist() == [x] * 3


@pytest.mark.parametrize("how", ["threads", "fork", "spawn"])
@pytest.mark.sweep
def test_workers_lose_and_double_nothing(program, path, how):
    program("workers", how, path)
    check_workers(path)


def test_unrelated_jobs_create_and_share_a_file(program, path):
    with ThreadPoolExecutor(WORKERS) as pool:
        list(pool.map(lambda worker: program("workers", worker, path), range(WORKERS)))
    check_workers(path)


@pytest.mark.sweep
def test_ranks_share_a_file_and_each_loads_its_own_entries(mpi, path):
    mpi(WORKERS, "-m", "mpi4py", "-m", "tests.cache.ranks", path)
    check_workers(path)


@pytest.mark.sweep
def test_the_sweep_resumes_after_a_kill(mpi, path):
    assert mpi(2, "examples/sweep.py", path, "--kill-after", 4, check=False).returncode != 0
    kept = describe(path)["pendulum"]
    assert 4 <= kept < 36
    assert f"computed {36 - kept} of 36" in mpi(3, "examples/sweep.py", path).stdout
    settle = runpy.run_path(str(ROOT / "examples/sweep.py"))["settle"]
    entries = list(Cache(alone(path), "pendulum"))
    assert len({tuple(entry.inputs.values()) for entry in entries}) == len(entries) == 36
    for entry in entries[0], entries[-1]:
        assert_same(entry.outputs, settle(**entry.inputs))


def test_a_viewer_delays_the_flush_but_not_the_work(path, monkeypatch):
    monkeypatch.setenv("SLABIO_LOCK_TIMEOUT", "0.05")
    cache = Cache(path)
    with h5py.File(path):
        fill(cache, [1, 2])
        with pytest.raises(BlockingIOError, match="holds it open"):
            cache.close()
    Cache(path).close()
    assert xs(Cache(alone(path))) == [1, 2]


def test_a_program_that_keeps_writing_is_named(path, monkeypatch):
    monkeypatch.setenv("SLABIO_LOCK_TIMEOUT", "0.05")
    Cache(path).close()
    copy = alone(path)
    with open(copy) as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with pytest.raises(BlockingIOError, match="open for writing"):
            Cache(copy)


@pytest.mark.parametrize("stamps", ["exact", "blind"])
def test_a_program_that_writes_just_before_a_flush_loses_nothing(path, monkeypatch, stamps):
    with Cache(path.with_name("other.h5")) as other:
        fill(other, [7])
    edit = CacheFiles.edit

    @contextmanager
    def overtaken(files):
        monkeypatch.setattr(CacheFiles, "edit", edit)
        with h5py.File(other.path) as source, h5py.File(path, "r+") as file:
            source.copy("node", file)
        with edit(files) as file:
            yield file

    monkeypatch.setattr(CacheFiles, "edit", overtaken)
    if stamps == "blind":
        monkeypatch.setattr(CacheFiles, "stamp", lambda files: "unchanged")
    with Cache(path) as cache:
        fill(cache, [1, 2])
    assert xs(Cache(alone(path))) == [7, 1, 2]


def test_a_file_that_never_rests_is_an_error_not_a_hang(path, monkeypatch):
    cache, ticks = Cache(path), itertools.count()
    fill(cache, [1])
    with monkeypatch.context() as patch:
        patch.setattr(CacheFiles, "stamp", lambda files: str(next(ticks)))
        with pytest.raises(BlockingIOError, match="keeps changing"):
            cache.flush()
    assert xs(cache) == [1]


def test_a_call_from_within_a_call_is_refused_and_undone(path, monkeypatch):
    cache = Cache(path)
    fill(cache, [1])
    with monkeypatch.context() as patch:
        patch.setattr(layout.NodeWriter, "write", lambda *args: len(cache))
        with pytest.raises(OSError, match="signal handler"):
            cache.flush()
    cache.close()
    assert xs(Cache(alone(path))) == [1]


# Preloaded, this refuses locks to Python, HDF5 and SQLite alike. 5 to 7 are the lock commands.
NO_LOCKS = """
#include <dlfcn.h>
#include <errno.h>
int flock(int fd, int how) { errno = ENOLCK; return -1; }
int fcntl(int fd, int command, void *argument) {
    if (command >= 5 && command <= 7) return flock(fd, 0);
    return ((int (*)(int, int, void *))dlsym(RTLD_NEXT, "fcntl"))(fd, command, argument);
}
int fcntl64(int fd, int command, void *argument) { return fcntl(fd, command, argument); }
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc")
def test_a_file_system_without_locks_is_named_and_the_remedy_works(program, path, monkeypatch):
    library = path.with_name("nolocks.so")
    command = ["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-xc", "-", "-ldl", "-o", library]
    subprocess.run(command, input=NO_LOCKS, text=True, check=True)
    monkeypatch.setenv("LD_PRELOAD", str(library))
    *errors, seen = program("workers", "unlocked", path).splitlines()
    assert len(errors) == 2
    assert all(re.search(r"study\.h5.*has no locks.*locking=False", error) for error in errors)
    assert seen == "[1.0, 2.0]"
