"""Writers are killed at random moments, and at each step that changes the disk."""

import json
import os
import signal

import pytest

from tests.faults.scenes import Scene
from tests.support import SOAK


@pytest.mark.timeout(7200)
@pytest.mark.parametrize(
    ("when", "number"),
    [("moments", 200), ("steps", 1)] if SOAK else [("moments", 2), ("steps", 30)],
)
@pytest.mark.sweep
def test_the_path_holds_one_whole_version(mpi, scratch, when, number):
    arguments = ["-m", "tests.faults.killer", scratch, when, number]
    counts = json.loads(mpi(0, *arguments, timeout=7000 if SOAK else 600).stdout)
    print("", *(f"{when}, {scene}: {tally}" for scene, tally in counts.items()), sep="\n")
    assert sum(tally["kills"] for tally in counts.values()) >= 26


def die_in_the_midst(folder, kind, victim):
    import slabio
    from slabio.engine.storage.output import OutputFile

    def close(self, real=OutputFile.close):
        real(self)
        if slabio.world().rank == victim:
            os.kill(os.getpid(), signal.SIGKILL)

    OutputFile.close = close
    Scene(kind, "region", folder, slabio.world()).run()


@pytest.mark.parametrize(("kind", "victim"), [("netcdf", 1), ("hdf5", 0)][: 2 if SOAK else 1])
def test_one_killed_rank_ends_the_job_and_its_update_is_undone(mpi, scratch, kind, victim):
    scene = Scene(kind, "region", scratch).build()
    code = f"from {__name__} import *; die_in_the_midst({str(scratch)!r}, {kind!r}, {victim})"
    assert mpi(2, "-c", code, check=False).returncode
    assert list(scene.home.glob(".*.slabio/undo/log-*"))
    assert (scene.version(), scene.hidden()) == ("old", [])
