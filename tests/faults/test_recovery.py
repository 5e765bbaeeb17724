"""What a killed save left, when more has happened before slabio comes to it."""

import errno
import fcntl
import itertools
import os
import shutil
import signal
import threading
import time

import h5py
import numpy as np
import pytest

import slabio
from slabio.engine.commit import renames
from slabio.engine.commit.transaction import Stage
from slabio.engine.native import kernels
from slabio.engine.readcache import plans
from slabio.engine.storage import files, output, undo
from tests.faults.children import Child
from tests.faults.scenes import Scene
from tests.support import assert_same


def killed(work, owner, name, when=lambda *_: True):
    """Run `work` in a child, which dies instead of making a certain call."""

    def victim():
        real = getattr(owner, name)

        def fatal(*arguments, **options):
            if when(*arguments):
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*arguments, **options)

        setattr(owner, name, fatal)
        work()

    assert Child(victim).wait() == signal.SIGKILL


def moves_onto(name):
    return lambda source, target: target.endswith(name)


def test_steps_that_another_program_has_appended_since_are_not_undone(tmp_path):
    scene = Scene("hdf5", "append", tmp_path).build()
    killed(scene.run, undo.AppendLog, "retire")
    with h5py.File(scene.path, "r+") as file:
        file["v"].resize(500, axis=0)
        file["v"][5:] = 7
    before = scene.path.read_bytes()
    with pytest.raises(slabio.FormatError, match=r"another program.*delete .*undo"):
        slabio.load(scene.path)
    assert scene.path.read_bytes() == before
    shutil.rmtree(scene.home / ".v.h5.slabio/undo")
    assert (slabio.load(scene.path).local[5:] == 7).all()


def test_a_new_file_of_the_same_shape_gets_no_old_bytes(tmp_path):
    np.save(path := tmp_path / "a.npy", values := np.zeros(5000))
    killed(lambda: slabio.save(1.0, path, region=slice(4000, None)), Stage, "commit")
    values[4000:] = 2.5
    np.save(path, values)
    with pytest.raises(slabio.FormatError, match="another program"):
        slabio.load(path)
    assert_same(np.load(path), values)


@pytest.mark.parametrize(
    ("kind", "call"), [("hdf5", "append"), ("zarr", "append"), ("zarr", "replace")]
)
def test_what_the_user_has_deleted_stays_deleted(tmp_path, kind, call):
    scene = Scene(kind, call, tmp_path).build()
    if kind == "hdf5":
        killed(scene.run, Stage, "commit")
        scene.path.unlink()
    else:
        when = moves_onto("v/zarr.json")
        killed(scene.run, *((renames, "_exchange", when) if call == "append" else (Stage, "close")))
        shutil.rmtree(scene.path)
    with pytest.raises(FileNotFoundError):
        slabio.load(scene.path)
    slabio.save(np.ones(2), scene.path, "v", append="t")
    assert_same(slabio.load(scene.path).local, np.ones((1, 2)))
    assert not scene.hidden()


def test_a_dist_is_not_put_beside_another_programs_file(tmp_path):
    scene = Scene("pfb", "replace", tmp_path).build()
    theirs = scene.path.read_bytes()
    killed(scene.run, os, "rename", moves_onto(".dist"))
    scene.path.write_bytes(theirs)
    assert (scene.version(), scene.visible(), scene.hidden()) == ("old", ["v.pfb"], [])


def test_a_series_that_is_half_replaced_and_then_changed_is_reported(tmp_path):
    scene = Scene("series", "replace", tmp_path).build()
    killed(scene.run, renames, "_exchange", moves_onto("v.1.pfb"))
    shutil.copy(scene.home / "v.0.pfb", scene.home / "v.1.pfb")
    with pytest.raises(slabio.FormatError, match=r"another program has changed .*v\.1\.pfb"):
        scene.version()


def refuse(*_, **__):
    raise OSError(errno.EPERM, "not on this file system")


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize(
    ("kind", "call"), [("zarr", "replace"), ("zarr", "region"), ("pfb", "replace")]
)
@pytest.mark.sweep
def test_renames_that_go_on_failing(tmp_path, monkeypatch, kind, call, links):
    """On a file system that cannot exchange two names, as NFS cannot."""
    scene, rename = Scene(kind, call, tmp_path).build(), os.rename
    monkeypatch.setattr(renames, "libc", lambda name: None)
    if not links:
        monkeypatch.setattr(os, "link", refuse)
    versions = []
    for allowed in range(100):
        for failures in (1, 100):
            fate = iter([rename] * allowed + [refuse] * failures + [rename] * 100)
            with monkeypatch.context() as patch:
                patch.setattr(os, "rename", lambda *names, fate=fate: next(fate)(*names))
                try:
                    scene.run()
                except OSError as error:
                    expected = "new" if "completes it" in str(error) else "old"
                else:
                    assert set(versions) == {"old", "new"}
                    return
            versions.append(scene.version())
            assert versions[-1] == expected and (failures > 1 or expected == "old")
            assert not scene.hidden()
            scene.reset()
    raise AssertionError("the save never ends")


def test_a_kill_during_recovery(tmp_path):
    scene = Scene("netcdf", "region", tmp_path).build()
    killed(scene.run, Stage, "commit")
    killed(scene.version, os, "fsync")
    killed(scene.version, os, "unlink", lambda path: path.endswith("head"))
    assert scene.version() == "old"


def test_a_dead_writers_claim_where_there_are_no_locks(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "no locks here")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    scene = Scene("hdf5", "append", tmp_path).build()
    for _ in range(2):
        killed(scene.run, undo.AppendLog, "retire")
    assert (scene.version(), scene.hidden()) == ("old", [])


@pytest.mark.parametrize("kind", ["hdf5", "zarr", "pfb"])
def test_clearing_up_spares_a_live_writer(tmp_path, kind):
    scene = Scene(kind, "replace", tmp_path).build()

    def meanwhile(done, _):
        if not done:
            killed(scene.run, Stage, "commit")
            assert len(list(scene.home.glob(".*/work-*"))) == 2
            slabio.save(scene.old["v"], scene.path, "v")
            assert len(list(scene.home.glob(".*/work-*"))) == 1

    slabio.convert(tmp_path / "input.npy", scene.path, rename="v", progress=meanwhile)
    assert (scene.version(), scene.hidden()) == ("new", [])


def test_an_update_during_a_read_makes_the_reader_start_again(tmp_path, monkeypatch):
    np.save(path := tmp_path / "a.npy", np.zeros((2, 2**16)))
    os.utime(path, (0, 0))
    read_into, updates = files.Reader.read_into, [1.0]

    def then_update(self, buffer, offset):
        read_into(self, buffer, offset)
        if offset and updates:
            slabio.save(updates.pop(), path, region=...)

    monkeypatch.setattr(files.Reader, "read_into", then_update)
    monkeypatch.setattr(kernels, "compiled", False)  # The kernel makes both reads in one call.
    assert slabio.load(path, select=(..., 0)).local.tolist() == [1, 1]


@pytest.mark.parametrize("saves", [10, 11])
def test_a_load_outlasts_a_burst_of_saves_but_not_an_endless_one(tmp_path, monkeypatch, saves):
    path, read_once, pauses = tmp_path / "a.npy", plans.read_once, []
    slabio.save(np.zeros(1), path)
    lengths = list(range(saves + 1, 1, -1))

    def then_rewrite(*arguments):
        assert read_once(*arguments)
        if lengths:
            np.save(path, np.ones(lengths.pop()))
        return True

    monkeypatch.setattr(plans, "read_once", then_rewrite)
    monkeypatch.setattr(time, "sleep", pauses.append)
    if saves == 10:
        assert slabio.load(path).local.tolist() == [1] * 11
    else:
        with pytest.raises(OSError, match="has changed"):
            slabio.load(path)
    assert 2 < sum(pauses) < 2.1


def test_a_reader_waits_for_an_update_that_began_as_it_looked(tmp_path, monkeypatch):
    np.save(path := tmp_path / "a.npy", np.zeros((2, 2**17)))
    half_way, go_on, write = threading.Event(), threading.Event(), output.OutputFile._write

    def pause(self, view, offset):
        write(self, view, offset)
        if view:
            half_way.set()
            assert go_on.wait(60)

    writer = threading.Thread(target=lambda: slabio.save(1.0, path, region=...))
    of, flock = files.FileRef.of, fcntl.flock

    def look(*arguments):
        if writer.ident is None:
            writer.start()
            assert half_way.wait(60)
        return of(*arguments)

    def wait_for_lock(*arguments):
        if threading.current_thread() is threading.main_thread():
            go_on.set()
        return flock(*arguments)

    monkeypatch.setattr(output.OutputFile, "_write", pause)
    monkeypatch.setattr(files.FileRef, "of", look)
    monkeypatch.setattr(fcntl, "flock", wait_for_lock)
    try:
        assert (slabio.load(path).local == 1).all()
    finally:
        go_on.set()
        writer.join()


def test_new_data_is_on_disk_before_the_old_is_given_up(tmp_path, monkeypatch):
    events = []

    def note(name, describe):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *a: (events.append(describe(*a)), real(*a))[1])

    def name_of(descriptor):
        name = os.path.basename(os.readlink(f"/proc/self/fd/{descriptor}"))
        return {"1": "draft"}.get(name, name.split("-")[0])

    if not os.path.isdir("/proc/self/fd"):
        pytest.skip("needs /proc")
    for call in ("fsync", "fdatasync"):
        note(call, lambda descriptor: f"sync {name_of(descriptor)}")
    for call in ("pwrite", "pwritev"):
        note(call, lambda descriptor, *_: f"write {name_of(descriptor)}")
    note("rename", lambda *_: "commit")
    path, home = tmp_path / "a.npy", f"sync {tmp_path.name}"
    slabio.save(np.zeros(2), path)
    assert events[-2:] == ["write draft", "commit"]
    slabio.save(np.zeros(2), path)
    assert events[-4:] == ["write draft", "sync draft", "commit", home]
    events.clear()
    slabio.save(1.0, path, region=0, durable=True)
    journal = ["sync log", "sync head", "sync undo", "sync .a.npy.slabio", home]
    assert events == [*journal, "write a.npy", "sync a.npy", "commit", "sync .a.npy.slabio"]
    with slabio.Writer(tmp_path / "a.nc", flush_every=1) as out:
        for _ in range(3):
            events.clear()
            out.write({"a": 1.0})
        events = [event for event, _ in itertools.groupby(events)]
        commit = ["write log", "sync log", "write a.nc", "sync a.nc", "write log", "sync log"]
        assert events == commit
