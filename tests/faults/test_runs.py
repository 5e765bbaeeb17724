"""The writer, ``rewind`` and ``save_async`` under injected faults and kills."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from io import BytesIO

import pytest

from tests.faults.run_killer import check_and_restart
from tests.faults.runs import CALLS, KINDS, Run
from tests.faults.scenes import Scene
from tests.support import ROOT, SOAK

pytestmark = pytest.mark.timeout(7200)
sweep = pytest.mark.sweep
RELEASED = "484abca"


@pytest.mark.parametrize(
    ("ranks", "transport", "fault", "stride", "kinds"),
    [
        (0, "posix", "fail", 35, "classic"),
        pytest.param(0, "posix", "fail", 9, "", marks=sweep),
        pytest.param(0, "posix", "interrupt", 19, "", marks=sweep),
        pytest.param(3, "posix", "fail", 59, "", marks=sweep),
        pytest.param(3, "mpiio", "fail", 29, "netcdf classic", marks=sweep),
        pytest.param(3, "posix", "interrupt", 39, "hdf5", marks=sweep),
    ],
)
def test_every_rank_raises_and_no_flushed_step_is_lost(
    mpi, scratch, ranks, transport, fault, stride, kinds
):
    arguments = [scratch, fault, *([3 if ranks else 1] if SOAK else [stride, *kinds.split()])]
    env, seconds = {"SLABIO_IO": transport}, 7000 if SOAK else 600
    program = ["-m", "mpi4py"] * bool(ranks) + ["-m", "tests.faults.run_sweep"]
    result = mpi(ranks, *program, *arguments, env=env, timeout=seconds)
    counts = json.loads(result.stdout)
    print(f"\n{fault} on {ranks or 1} ranks, {transport}: {counts}")
    assert "wrong" not in counts, result.stderr
    assert counts["raised"] > 10


@sweep
def test_a_kill_leaves_whole_steps_and_all_that_were_flushed(mpi, scratch):
    """Each format has three or four calls, so ``make soak`` kills it over 200 times."""
    kills = 70 if SOAK else 6
    result = mpi(0, "-m", "tests.faults.run_killer", scratch, kills, timeout=7000)
    assert list(json.loads(result.stdout).values()) == [kills] * (len(KINDS) * len(CALLS) - 1)


RANKED = [
    (kind, call, transport)
    for transport in ("posix", "mpiio")
    for kind in KINDS
    for call in CALLS
    if (kind, call) != ("series", "save_async")
]


@sweep
@pytest.mark.parametrize(("kind", "call", "transport"), RANKED if SOAK else RANKED[::5])
def test_one_of_three_ranks_is_killed(mpi, scratch, kind, call, transport):
    (run := Run(kind, call, scratch)).build()
    for seed in range(3 if SOAK else 1):
        arguments = (
            "-m",
            "mpi4py",
            "-m",
            "tests.faults.run_killer",
            scratch,
            kind,
            call,
            f"{run} {seed}",
        )
        result = mpi(3, *arguments, env={"SLABIO_IO": transport}, check=False)
        assert result.returncode and "Traceback" not in result.stderr, result.stderr
        check_and_restart(run)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A folder from which the released version can be imported, without its kernels."""
    command = ["git", "archive", RELEASED, "src", "tests"]
    if (
        not shutil.which("git")
        or (got := subprocess.run(command, cwd=ROOT, capture_output=True)).returncode
    ):
        pytest.skip("the released version is not in this copy's history")
    with tarfile.open(fileobj=BytesIO(got.stdout)) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("released"), filter="data")
    (info := folder / "src/slabio-0.1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: slabio\nVersion: 0.1.0\n")
    names = "csv", "hdf5", "netcdf", "npy", "parflow", "pfb", "zarr"
    points = "".join(f"{name} = slabio.formats.{name}:FORMAT\n" for name in names)
    (info / "entry_points.txt").write_text(f"[slabio.formats]\n{points}")
    return folder


KILLS_OF_THE_RELEASED = """if True:
    import sys, slabio
    from pathlib import Path
    from tests.faults import injection, killer
    from tests.faults.children import Child
    from tests.faults.scenes import Scene

    assert slabio.__version__ == "0.1.0"
    folder, kind, call = sys.argv[1:]
    steps = killer.timed(Scene(kind, call, Path(folder, "trial")).build())
    for at in [at for at, name in enumerate(steps) if name in injection.CHANGING][-30::2]:
        scene = Scene(kind, call, Path(folder, f"killed-{at}")).build()

        def victim():
            with killer.injector.armed(injection.kill, at):
                scene.run()

        Child(victim).wait()
"""


@sweep
@pytest.mark.parametrize("call", ["append", "region"])
@pytest.mark.parametrize("kind", ["netcdf", "classic", "zarr"])
def test_what_a_kill_of_the_released_version_has_left_is_recovered(released, scratch, kind, call):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [released / "src", released]))}
    command = [sys.executable, "-c", KILLS_OF_THE_RELEASED, scratch, kind, call]
    subprocess.run(command, env=env, cwd=released, check=True, timeout=200)
    assert [*scratch.glob("*/home/.*/undo/log-*"), *scratch.glob("*/home/.*/*/moves.json")]
    for folder in scratch.glob("killed-*"):
        scene = Scene(kind, call, folder)
        if (version := scene.version()) == "old":
            scene.run()
        assert (scene.library_view(), version == "new" or not scene.hidden()) == ("new", True)
