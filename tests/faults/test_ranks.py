"""Real faults and hazards under mpiexec; most of the checks are in ranks.py."""

import ctypes
import itertools
import os
import sys

import pytest

from slabio.engine.commit.transaction import Stage
from tests.faults.scenes import Scene
from tests.support import SOAK, from_all, on_root

SETTINGS = [("mpiio", "funneled"), ("posix", "multiple")]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.timeout(7200)
@pytest.mark.parametrize(("transport", "level"), SETTINGS if SOAK else SETTINGS[:1])
@pytest.mark.sweep
def test_real_faults_on_three_ranks(mpi, scratch, transport, level):
    # A round is four collective calls, on a communicator of its own.
    rounds = 2500 if SOAK else 10
    env = {"SLABIO_IO": transport, "THREAD_LEVEL": level, "ROUNDS": str(rounds)}
    result = mpi(3, "-m", "mpi4py", "-m", "tests.faults.ranks", scratch, env=env, timeout=7000)
    assert result.stdout.count("passed:") == 9


@pytest.mark.collective
@pytest.mark.parametrize(
    ("kind", "call"),
    [
        ("hdf5", "replace"),
        ("netcdf", "append"),
        ("netcdf", "region"),
        ("classic", "append"),
        ("npy", "region"),
        ("pfb", "convert"),
        ("csv", "replace"),
    ],
)
def test_handles_keep_to_the_consistency_rules_of_mpi_io(folder, comm, monkeypatch, kind, call):
    """What one handle wrote, another may touch only if it was opened after the first closed."""
    if comm.size == 1:
        pytest.skip("needs several ranks")
    from slabio.parallel.mpi import MpiFile

    scene, numbers = Scene(kind, call, folder, comm), itertools.count(comm.rank, comm.size)
    on_root(lambda: bool(scene.build()))

    def note(*words):
        with open(folder / "log", "a") as log:  # Appending puts all ranks' events in one order.
            log.write(" ".join(map(str, words)) + "\n")

    real = dict(vars(MpiFile))

    class Logged:
        def __init__(self, path, descriptor):
            self.names = os.fstat(descriptor).st_ino, next(numbers)
            note("open", *self.names, 0, 0)
            real["__init__"](self, path, descriptor)

        def read(self, buffer, offset):
            count = real["read"](self, buffer, offset)
            note("read", *self.names, offset, offset + count)
            return count

        def write(self, buffer, offset):
            count = real["write"](self, buffer, offset)
            note("write", *self.names, offset, offset + count)
            return count

        def close(self):
            real["close"](self)
            note("close", *self.names, 0, 0)

    commit = Stage.commit
    with monkeypatch.context() as patch:
        patch.setenv("SLABIO_IO", "mpiio")
        for method in ("__init__", "read", "write", "close"):
            patch.setattr(MpiFile, method, vars(Logged)[method])
        patch.setattr(Stage, "commit", lambda stage: note("commit", 0, 0, 0, 0) or commit(stage))
        scene.run()
    lines = on_root((folder / "log").read_text).splitlines()
    *events, last = [(verb, *map(int, rest)) for verb, *rest in map(str.split, lines)]
    when = {(verb, handle): n for n, (verb, _, handle, *_) in enumerate(events)}
    assert last[0] == "commit"
    assert all(("close", handle) in when for _, handle in when)
    for one, other in itertools.combinations(events, 2):
        verbs, files, handles, starts, stops = zip(one, other, strict=True)
        if verbs[0] == "write" and len(set(files)) < len(set(handles)) and max(starts) < min(stops):
            assert when["close", handles[0]] < when["open", handles[1]], (one, other)
    assert any(verb == "write" for verb, _ in when)
    assert on_root(scene.library_view) == "new"


@pytest.mark.collective
@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
@pytest.mark.parametrize(
    ("kind", "call"), [("hdf5", "replace"), ("netcdf", "append"), ("zarr", "region")]
)
def test_a_read_only_folder_is_every_ranks_error(folder, comm, kind, call):
    scene, user = Scene(kind, call, folder, comm), os.geteuid()
    on_root(lambda: bool(scene.build()))
    scene.run()  # A user with fewer rights may be unable to import.
    on_root(lambda: (scene.reset(), folder.chmod(0o755), scene.home.chmod(0o555)))
    try:
        os.seteuid(user or 65534)  # Root may write anywhere.
        with pytest.raises(PermissionError, match=r"home/v\.") as caught:
            scene.run()
    finally:
        os.seteuid(user)
        # A change of user clears PR_SET_DUMPABLE, which MPI needs to copy between ranks.
        ctypes.CDLL(None).prctl(4, ctypes.c_ulong(1))
        on_root(lambda: scene.home.chmod(0o755))
    assert len(set(from_all(str(caught.value)))) == 1
    assert on_root(lambda: scene.files() == scene.pristine_files() and not scene.hidden())
    scene.run()
    assert on_root(scene.library_view) == "new"
