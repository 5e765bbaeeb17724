"""A viewer never makes a writer or an append fail, and never gets a wrong value."""

import os
import select
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, nullcontext

import numpy as np
import pytest

import slabio
from slabio.engine.commit import transaction
from tests.support import on_root
from tests.verbs import viewer

POLLERS = ["h5py", "netcdf4", "slabio", "ncdump"]


@contextmanager
def viewing(path, library):
    """Yield a function that tells how many versions of the file the viewer has seen."""
    if library == "ncdump" and not shutil.which("ncdump"):
        pytest.skip("ncdump is not installed")
    command, seen = [sys.executable, viewer.__file__, path, library], []

    def versions():
        assert process.poll() is None
        while select.select([process.stdout], [], [], 0)[0] and process.poll() is None:
            seen.append(process.stdout.readline())
        return len(seen)

    with subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            seen.append(process.stdout.readline())
            yield versions
        finally:
            process.communicate(timeout=60)
        assert process.returncode == 0


@contextmanager
def appender(path, how, **options):
    """Yield a function that commits one more step, and returns the number of steps."""
    length = 0

    def append():
        nonlocal length
        labels = {"dims": ["x"], "coords": {"time": float(length)}}
        data = dict.fromkeys("ab", slabio.from_local(np.full(4, float(length)), **labels))
        out.write(data) if out else slabio.save(data, path, append="time", **options)
        length += 1
        return length

    with slabio.Writer(path, flush_every=1, **options) if how == "Writer" else nullcontext() as out:
        yield append
    assert viewer.check(viewer.with_netcdf4(path)) == length
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("how", ["Writer", "save"])
def test_an_idle_viewer_keeps_what_it_opened_and_costs_one_copy(tmp_path, monkeypatch, how):
    monkeypatch.setattr(transaction, "_LEAST_WAIT_FOR_READERS", 0.05)
    with appender(path := tmp_path / "a.nc", how, chunks={"time": 4}) as append:
        inodes = [append() and path.stat().st_ino for _ in range(3)]
        with viewing(path, "idle xarray"):
            inodes += [append() and path.stat().st_ino for _ in range(3)]
            assert viewer.check(viewer.with_h5py(path)) == 6
    assert len(set(inodes[:3])) == len(set(inodes[3:])) == 1 and inodes[0] != inodes[-1]


@pytest.mark.collective
@pytest.mark.parametrize("how", ["Writer", "save"])
@pytest.mark.parametrize("library", ["idle xarray", "h5py", "netcdf4"])
def test_a_viewer_of_what_several_ranks_write(folder, monkeypatch, library, how):
    def start_viewer():
        viewers.enter_context(viewing(path, library))

    monkeypatch.setattr(transaction, "_LEAST_WAIT_FOR_READERS", 0.05)
    path = folder / "a.nc"
    with ExitStack() as viewers, ExitStack() as writers:
        out = writers.enter_context(slabio.Writer(path, flush_every=1)) if how == "Writer" else None
        for step in range(12):
            labels = {"dims": ["x"], "coords": {"time": float(step)}}
            data = dict.fromkeys("ab", slabio.distribute(np.full(4, float(step)), **labels))
            out.write(data) if out else slabio.save(data, path, append="time")
            if step == 2:
                on_root(start_viewer)
    assert on_root(lambda: viewer.check(viewer.with_netcdf4(path))) == 12


def poll(path, library, how, versions, **options):
    with appender(path, how, **options) as append:
        append()
        with viewing(path, library) as seen:
            deadline = time.monotonic() + 120
            while seen() < versions and time.monotonic() < deadline:
                append()
                time.sleep(0.005)
            assert seen() >= versions


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{}, {"compression": "gzip", "chunks": {"time": 4}}])
@pytest.mark.parametrize("how", ["Writer", "save"])
@pytest.mark.parametrize("library", POLLERS)
def test_a_poller(tmp_path, library, how, options):
    poll(tmp_path / "a.nc", library, how, 40, **options)


@pytest.mark.sweep
@pytest.mark.parametrize("how", ["Writer", "save"])
@pytest.mark.parametrize("library", POLLERS[1:])
def test_a_poller_of_a_classic_file(tmp_path, library, how):
    poll(tmp_path / "a.nc", library, how, 40, netcdf_format="cdf2")
