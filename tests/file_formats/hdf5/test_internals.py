"""An h5py that lacks a private name, or reads in another order, costs speed and nothing else."""

import gc
import subprocess
import sys
import threading
from types import ModuleType

import h5py
import numpy as np
import pytest

import slabio
from slabio.engine.native import h5py_internals
from slabio.engine.overlap import overlap_requests
from slabio.file_formats.hdf5 import sources, writer
from slabio.file_formats.hdf5.editor import Overlay
from tests.support import assert_same, sample


def lose(monkeypatch, name):
    if name == "lock":
        # h5py itself needs the name, so only slabio is shown a module without it.
        monkeypatch.setitem(sys.modules, "h5py._objects", ModuleType("h5py._objects"))
    elif name == "chunk_iter":
        monkeypatch.setattr(h5py_internals, "has_chunk_iter", lambda: False)
        monkeypatch.setattr(sources, "all_chunks", None)
        monkeypatch.setattr(writer.Hdf5Writer, "_find_chunks", None)
    else:
        find = h5py_internals._function
        monkeypatch.setattr(h5py_internals, "_function", lambda n: find(n.replace(name, "gone")))


def check_updates(path):
    values = sample((6, 8))
    with h5py.File(path, "w", libver="latest") as file:
        for name, limits in (("rows", (None, 8)), ("columns", (6, None))):
            file.create_dataset(name, data=values, chunks=(4, 3), maxshape=limits, compression=1)
    values[1:, ::2] = 5
    for name in ("rows", "columns"):
        slabio.save(5.0, path, name, region=np.s_[1:, ::2])
    slabio.save(values, path, "new", mode="a", compression="gzip")
    for name in ("rows", "columns", "new"):
        with h5py.File(path) as file:
            assert_same(file[name][...], values)
        assert_same(slabio.load(path, name).local, values)


def test_nothing_is_lost_with_this_h5py():
    assert h5py_internals.lost_fast_paths() == []
    assert not h5py_internals.holds_lock()


@pytest.mark.parametrize("name", ["chunk_iter", "H5Pget_chunk_opts", "H5Dget_chunk_index_type"])
def test_a_missing_function(tmp_path, monkeypatch, name):
    lose(monkeypatch, name)
    (loss,) = h5py_internals.lost_fast_paths()
    assert name in loss
    check_updates(tmp_path / "a.h5")


def test_a_missing_lock(tmp_path, monkeypatch):
    lose(monkeypatch, "lock")
    monkeypatch.setattr(threading, "Thread", None)
    (loss,) = h5py_internals.lost_fast_paths()
    assert "lock" in loss
    check_updates(tmp_path / "a.h5")
    slabio.save(np.ones((4, 2**16)), tmp_path / "b.h5", "v", chunks=(1, 2**16))
    assert slabio.load(tmp_path / "b.h5").local.all()


def test_a_last_read_that_is_not_the_chunk(tmp_path, monkeypatch):
    read = Overlay.readinto

    def read_and_look_elsewhere(overlay, buffer):
        size = read(overlay, buffer)
        overlay.last_read = (0, size)
        return size

    monkeypatch.setattr(Overlay, "readinto", read_and_look_elsewhere)
    check_updates(tmp_path / "a.h5")


def test_requests_under_the_lock_survive_garbage_of_h5py(tmp_path):
    """A helper that collected the cycle would wait for the lock that its caller holds."""
    helpers = []

    def request(_):
        barrier.wait()
        if threading.current_thread() is not threading.main_thread():
            helpers.append((gc.isenabled(), len([[] for _ in range(5000)])))

    def visit(name):
        cycle = [file[name]]
        cycle.append(cycle)
        del cycle
        overlap_requests(request, [1, 2], 2)

    barrier = threading.Barrier(2, timeout=20)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["v"] = [1]
        file.visit(visit)
    assert helpers == [(False, 5000)] and gc.isenabled()


def test_h5py_may_first_be_used_in_an_exit_handler(tmp_path):
    script = "import atexit, slabio, sys; atexit.register(slabio.save, [1, 2], sys.argv[1], 'v')"
    subprocess.run([sys.executable, "-c", script, tmp_path / "a.h5"], check=True, timeout=60)
    with h5py.File(tmp_path / "a.h5") as file:
        assert file["v"][:].tolist() == [1, 2]


def test_a_virtual_dataset_in_an_open_file_reports_a_missing_source(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["here"], layout = [1, 2], h5py.VirtualLayout((4,), "i8")
        layout[:2] = h5py.VirtualSource(".", "here", (2,))
        layout[2:] = h5py.VirtualSource(".", "gone", (2,))
        file.create_virtual_dataset("v", layout)
    with open(tmp_path / "a.h5", "rb") as stream:
        assert slabio.load(stream, "v", select=slice(2)).local.tolist() == [1, 2]
        with pytest.raises(FileNotFoundError, match="has no dataset gone"):
            slabio.load(stream, "v")
