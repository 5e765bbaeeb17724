"""An edit that fails, or is killed, at each step leaves the old file or the new one.

The sweeps run in a program of their own. Arguments: a folder, the fault, one step in how many.
"""

import json
import random
import shutil
import signal
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import slabio
from slabio import edit
from tests.faults import injection, sweep
from tests.faults.children import Child
from tests.faults.scenes import Scene
from tests.support import SOAK

CASES = {
    "hdf5": ("hdf5", {}),
    "netcdf": ("netcdf", {}),
    "classic in place": ("classic", {"netcdf_format": "cdf2"}),
    "classic rewritten": ("classic", {"netcdf_format": "cdf2", "unlimited": "time"}),
    "zarr 2": ("zarr", {"zarr_format": 2}),
    "zarr 3": ("zarr", {}),
}


class EditScene(Scene):
    """Sets an attribute, gives "w" the name of the dropped "v", and renames a coordinate."""

    def __init__(self, case, folder, comm=slabio.SELF):
        super().__init__(CASES[case][0], "edit", folder, comm)
        self._options = self.kind.options | CASES[case][1]

    def build(self):
        self.home.mkdir(parents=True)
        labels = {"dims": ("time", "y", "x"), "coords": {"x": np.arange(6.0)}, "comm": slabio.SELF}
        data = {"v": self.old["v"], "w": self.new["v"]}
        data = {name: slabio.distribute(values, **labels) for name, values in data.items()}
        slabio.save(data, self.path, attrs={"state": "old"}, **self._options)
        shutil.copytree(self.home, self._pristine)
        return self

    def run(self):
        names = {"w": "v", "x": "lon"}
        edit(self.path, attrs={"state": "new"}, rename=names, drop="v", comm=self.comm)

    def version(self):
        with slabio.open(self.path, comm=slabio.SELF) as found:
            state = found.attrs["state"]
            names, dim = {"old": ({"v", "w", "x"}, "x"), "new": ({"v", "lon"}, "lon")}[state]
            assert (set(found), found["v"].dims[-1]) == (names, dim)
        assert super().version() == self.library_view() == state
        return state


def kill_at_each_step(scene, injector, stride, choose, counts):
    def victim(at):
        with injector.armed(injection.kill, at):
            scene.run()

    for _ in range(2):  # Imports take steps too.
        with injector.armed():
            scene.run()
        scene.reset()
    changing = [at for at, name in enumerate(injector.steps) if name in injection.CHANGING]
    for at in changing[choose.randrange(stride) :: stride]:
        if Child(victim, at).wait() is not None:
            counts[version := scene.version()] += 1
            if version == "old":
                scene.run()
            else:
                edit(scene.path, attrs={"state": "new"})
            assert (scene.version(), scene.hidden()) == ("new", []), (scene, at)
        scene.reset()


def main(folder, fault, stride):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sweep.connect(folder)
    injector, counts, choose = injection.Injector(), Counter(), random.Random(8)
    for case in CASES:
        scene = EditScene(case, Path(folder, case), sweep.world)
        if sweep.world.rank == 0:
            scene.build()
        sweep.gathered(None)
        if fault == "kill":
            kill_at_each_step(scene, injector, int(stride), choose, counts)
        else:
            sweep.sweep(scene, injector, fault, int(stride), choose, counts)
    if sweep.world.rank == 0:
        print(json.dumps(counts))


@pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors in /proc")
@pytest.mark.sweep
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("ranks", "fault", "stride"),
    [(0, "kill", 3), (0, "fail", 7), (0, "interrupt", 19), (2, "fail", 31)],
)
def test_the_path_holds_one_whole_version(mpi, scratch, ranks, fault, stride):
    result = mpi(ranks, "-m", __name__, scratch, fault, 1 if SOAK else stride, timeout=1100)
    counts = json.loads(result.stdout)
    print(f"\n{fault} on {ranks or 1} ranks: {counts}")
    assert "wrong" not in counts, result.stderr
    assert counts["old"] and counts["new"] if fault == "kill" else counts["raised, old bytes"] > 5


if __name__ == "__main__":
    main(*sys.argv[1:])
