"""Real faults on one of three ranks, and long use. A program; its argument is a folder."""

import faulthandler
import os
import resource
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path

import mpi4py

mpi4py.rc.thread_level = os.environ.get("THREAD_LEVEL", "multiple")

import numpy as np  # noqa: E402
import pytest  # noqa: E402
from mpi4py import MPI  # noqa: E402

import slabio  # noqa: E402
from slabio.parallel import exchange, mpi  # noqa: E402
from slabio.parallel.comm import team_of  # noqa: E402
from tests.faults.scenes import SCENES, Scene  # noqa: E402
from tests.support import SOAK, assert_holds, from_all, on_root  # noqa: E402

mpi._SPIN_SECONDS = 0  # There may be more ranks than cores.
world = slabio.world()
rank, last = world.rank, world.size - 1


def scenes(folder, calls, scale=1):
    for kind, call in SCENES:
        if call in calls and (SOAK or kind in ("netcdf", "zarr", "npy")):
            scene = Scene(kind, call, folder / f"{kind}-{call}", world, scale)
            on_root(lambda scene=scene: bool(scene.build()))
            yield scene


def assert_fails_everywhere(scene, run, kind=OSError, match=None):
    with pytest.raises(kind, match=match) as caught:
        run()
    assert len(set(from_all((type(caught.value), str(caught.value))))) == 1
    assert on_root(lambda: scene.files() == scene.pristine_files() and not scene.hidden()), scene


def assert_next_call_works(scene):
    scene.run()
    assert on_root(scene.version) == ("old" if scene.call == "load" else "new")


def file_size_limit(folder):
    def limited(scene):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        try:
            if rank == 0 or scene.id != "zarr":
                resource.setrlimit(resource.RLIMIT_FSIZE, (40, limits[1]))
            scene.run()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    for scene in scenes(folder, ("replace", "append", "region")):
        assert_fails_everywhere(scene, partial(limited, scene), match="too large|MPI-IO")
        assert_next_call_works(scene)


def folder_that_one_rank_cannot_see(folder):
    """The same path leads elsewhere on that rank, as one on a node's own disk does."""
    (elsewhere := folder / f"elsewhere-{rank}").mkdir(parents=True)
    for scene in scenes(folder, ("load", "replace", "append")):
        os.chdir(elsewhere if rank == last else scene.home)
        run = partial(scene.run, f"/proc/self/cwd/{scene.path.name}")
        assert_fails_everywhere(scene, run, match=rf"v\..*\(on rank {last}\)")
        assert not os.listdir(elsewhere)
        assert_next_call_works(scene)


def late_rank(folder):
    scene = next(scenes(folder, ("append",)))
    for late in (0, last):
        time.sleep((3 if SOAK else 0.3) * (rank == late))
        assert_next_call_works(scene)
        on_root(scene.reset)


def disagreement(folder):
    scene, odd = next(scenes(folder, ("replace",))), rank == 1
    save = partial(slabio.save, data=np.zeros(3), path=scene.path, name="v")
    load = partial(slabio.load, source=scene.path)
    for call, difference in [
        (save, {"path": scene.home / "other.nc"}),
        (save, {"data": np.zeros(4)}),
        (save, {"data": np.zeros(3, "f4")}),
        (save, {"data": np.ones(3)}),
        (save, {"name": "w"}),
        (save, {"compression": "gzip"}),
        (save, {"append": "time"}),
        (save, {"shuffle": True}),
        (load, {"source": scene.home / "other.nc"}),
        (load, {"select": 0}),
        (load, {"dtype": "f4"}),
        (load, {"split": 1}),
    ]:
        run = partial(call, **(difference if odd else {}))
        assert_fails_everywhere(scene, run, ValueError, "the ranks disagree")
    assert_fails_everywhere(scene, load if odd else save, ValueError, "the ranks disagree")
    assert_next_call_works(scene)


def failure_between_steps(folder):
    """Cutting up what is to be sent belongs to no step."""

    def fails(*_):
        raise MemoryError("between steps")

    scene = next(scenes(folder, ("replace",)))
    array = slabio.distribute(np.ones((6, 6)))
    for victim in range(world.size):
        with pytest.MonkeyPatch.context() as patch:
            if rank == victim:
                patch.setattr(exchange, "_share", fails)
            for run in (scene.run, array.gather, partial(array.resplit, 1)):
                assert_fails_everywhere(scene, run, MemoryError, f"steps .on rank {victim}")
    assert_next_call_works(scene)


def interrupt_while_waiting(folder):
    """Ctrl-C reaches one rank in the middle of each of a call's messages in turn."""
    scene, wait = next(scenes(folder, ("append",))), mpi._wait
    signal.signal(signal.SIGINT, signal.default_int_handler)
    waits, at = 0, -1

    def counted(request, **options):
        nonlocal waits
        waits += 1
        if waits == at and rank == 1:
            signal.raise_signal(signal.SIGINT)
        wait(request, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mpi, "_wait", counted)
        scene.run()
        for moment in range(1, waits + 1, 1 if SOAK else 7):
            on_root(scene.reset)
            waits, at, raised = 0, moment, False
            try:
                scene.run()
            except KeyboardInterrupt:
                raised = True
            at = -1
            outcomes, version = from_all(raised), on_root(scene.version)
            assert outcomes == [True] * 3 or (outcomes, version) == ([False, True, False], "new")
            assert not on_root(scene.hidden)


def sub_communicators(folder):
    part = MPI.COMM_WORLD.Split(rank % 2)
    for scene in [Scene(k, "append", folder / f"{k}-{rank % 2}", part) for k in ("hdf5", "zarr")]:
        team_of(slabio.parallel.as_comm(part)).from_root(lambda scene=scene: bool(scene.build()))
        scene.run()
        assert_holds(slabio.load(scene.path, comm=part), scene.new["v"])
        # Both groups also extend one file.
        data = slabio.distribute(np.full(4, rank % 2), comm=part)
        for _ in range(3):
            slabio.save(data, shared := folder / f"shared{scene.path.suffix}", "v", append="t")
        from_all(None)
        assert (
            sorted(slabio.load(shared, split=None).local.tolist()) == [[0] * 4] * 3 + [[1] * 4] * 3
        )
    part.Free()


def no_leak_of_communicators(folder):
    """MPICH has room for about 2,000, and numbers them from the lowest that is free."""

    def in_use():
        probes = [MPI.COMM_WORLD.Dup(), MPI.COMM_SELF.Dup()]
        handles = [probe.py2f() for probe in probes]
        for probe in probes:
            probe.Free()
        return set(handles), len(os.listdir("/proc/self/fd")), threading.active_count()

    def use(rounds):
        for _ in range(rounds):
            comm = MPI.COMM_WORLD.Dup()
            slabio.save(slabio.distribute(np.arange(6), comm=comm), folder / "a.npy")
            assert slabio.load(folder / "a.npy", comm=comm).gather().sum() == 15
            comm.Free()

    on_root(folder.mkdir)
    use(2)
    before = in_use()
    use(int(os.environ["ROUNDS"]))
    after = in_use()
    assert after[1:] == before[1:] and len(after[0] | before[0]) <= 6, (before, after)
    assert max(after[0]) - max(before[0]) < 8, (before, after)


def mpi_is_called_as_its_thread_level_allows(folder):
    write, callers = mpi.MpiFile.write, set()

    def noted(self, *arguments):
        callers.add(threading.current_thread())
        time.sleep(0.002)
        return write(self, *arguments)

    values = np.arange(3 * 2**20.0).reshape(-1, 2**10)
    on_root(folder.mkdir)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLABIO_THREADS", "3")
        patch.setenv("SLABIO_IO", "mpiio")
        patch.setattr(mpi.MpiFile, "write", noted)
        # Threads share the work only where there is some, such as a cast.
        array = slabio.distribute(values.astype("f4"))
        # ROMIO would take the start of this name for a file system's driver.
        slabio.save(array, path := folder / "nfs:é.npy", dtype="f8")
    assert (len(callers) > 1) == (MPI.Query_thread() >= MPI.THREAD_SERIALIZED), callers
    assert_holds(slabio.load(path), values)


CHECKS = [
    file_size_limit,
    folder_that_one_rank_cannot_see,
    late_rank,
    disagreement,
    failure_between_steps,
    interrupt_while_waiting,
    sub_communicators,
    no_leak_of_communicators,
    mpi_is_called_as_its_thread_level_allows,
]

if __name__ == "__main__":
    for check in CHECKS:
        faulthandler.dump_traceback_later(3000 if SOAK else 200, exit=True)
        check(Path(sys.argv[1], check.__name__))
        on_root(partial(print, "passed:", check.__name__, flush=True))
