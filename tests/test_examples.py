"""The demo and the restarting solvers, under mpiexec."""

import h5py
import matplotlib.image
import netCDF4
import numpy as np
import pytest
import xarray as xr

from tests.support import ROOT, assert_same

DEMO, CHECKPOINTS = ROOT / "examples/demo.py", ROOT / "examples/checkpoints.py"
OCEAN, PARTICLES = ROOT / "examples/ocean.py", ROOT / "examples/particles.py"


@pytest.mark.sweep
def test_demo(mpi, tmp_path):
    out = mpi(2, DEMO, cwd=tmp_path).stdout
    assert "rank 1 holds z 0:16, y 450:900, x 0:1200" in out
    assert "rank 1 holds z 0:16, y 0:900, x 600:1200" in out
    assert out.count("MiB/s") == 3 and out.endswith("The picture is out/demo.png\n")
    with (
        netCDF4.Dataset(tmp_path / "out/demo-input.nc") as source,
        h5py.File(tmp_path / "out/demo.h5") as saved,
    ):
        assert saved["head"].compression == "gzip"
        assert_same(saved["head"][-1], source["head"][-1])
    pixels = matplotlib.image.imread(tmp_path / "out/demo.png")
    assert len(np.unique(pixels[..., 1])) > 100
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.sweep
def test_demo_on_a_file_of_the_user(mpi, tmp_path):
    np.save(tmp_path / "line.npy", np.arange(5))
    (tmp_path / "out").mkdir()
    with h5py.File(tmp_path / "out/demo.h5", "w") as earlier_run:
        earlier_run["head"] = [1.0]
    assert "all 5 cells are the same" in mpi(2, DEMO, "line.npy", cwd=tmp_path).stdout
    assert (tmp_path / "out/demo.png").exists()
    failed = mpi(2, DEMO, "absent.nc", cwd=tmp_path, check=False)
    assert failed.returncode and failed.stderr.count("absent.nc") == 1
    assert "Traceback" not in failed.stderr


KILLED = """if True:
    import itertools, os, signal
    from mpi4py.MPI import COMM_WORLD
    from examples import {example} as example
    from slabio.saving import append, background

    def advance(*arguments, steps=itertools.count(1), real={holder}.advance):
        if next(steps) == {step}:
            background.SAVES.shorten(0)
            COMM_WORLD.Barrier()
            if COMM_WORLD.rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments)

    {holder}.advance, append.COMMIT_SECONDS = advance, 0
    example.main()
"""


def run_until_killed(mpi, ranks, example, step, *arguments, holder="example"):
    """Kill one rank as it begins a step of the solver. Every write before that is committed."""
    code = KILLED.format(example=example, step=step, holder=holder)
    ended = mpi(ranks, "-c", code, *arguments, check=False)
    assert ended.returncode and "Traceback" not in ended.stderr


def assert_same_runs(path, other, suffixes=(".nc", ".checkpoint.nc")):
    for suffix in suffixes:
        with (
            netCDF4.Dataset(path.with_suffix(suffix)) as one,
            netCDF4.Dataset(other.with_suffix(suffix)) as two,
        ):
            assert one.variables.keys() == two.variables.keys()
            for name in one.variables:
                assert_same(one[name][:], two[name][:])


def test_a_run_that_is_killed_and_restarts_on_other_ranks_equals_an_unbroken_one(mpi, tmp_path):
    straight, resumed = tmp_path / "straight.nc", tmp_path / "resumed.nc"
    options = "--every=5", "--steps=100"
    mpi(0, CHECKPOINTS, straight, *options)
    run_until_killed(mpi, 4, "checkpoints", 71, resumed, *options)
    out = mpi(3, CHECKPOINTS, resumed, *options).stdout
    assert out.startswith("starting from step 60 on 3 x 1 ranks")
    assert_same_runs(resumed, straight)
    with netCDF4.Dataset(resumed) as file:
        assert file["step"][:].tolist() == [*range(5, 101, 5)]
        assert (np.diff(file["peak"][:]) <= 0).all() and file["temperature"][-1, 30, -5] > 1


@pytest.mark.sweep
def test_an_ocean_that_is_killed_and_restarts_on_other_ranks(mpi, tmp_path):
    straight, resumed = tmp_path / "straight.nc", tmp_path / "resumed.nc"
    mpi(0, OCEAN, straight, "--hours=75")
    run_until_killed(mpi, 2, "ocean", 73 * 12 + 5, resumed, "--hours=75", holder="example.Sea")
    with netCDF4.Dataset(resumed) as file:
        assert (len(file["time"]), len(file["day"])) == (73, 3)
    assert mpi(3, OCEAN, resumed, "--hours=75").stdout.startswith("starting from hour 48 on 3")
    assert_same_runs(resumed, straight)
    sea = xr.load_dataset(resumed)
    assert sea["day"].dt.day.values.tolist() == [2, 3, 4] and sea["time"].dt.hour[-1] == 3
    assert sea["u"].sizes == {"day": 3, "y": 48, "x_face": 73} and "lat" in sea["height"].coords
    is_land_block = sea["depth"].isnull()
    assert is_land_block[:, :12].all() and (sea["is_wet"].isnull() == is_land_block).all()
    assert (sea["height"].isnull() == is_land_block).all() and sea["v"].std() > 1e-3
    volumes = sea["height"].astype("f8").sum(("y", "x"))
    assert np.allclose(volumes, volumes[0], rtol=1e-5)


@pytest.mark.sweep
def test_particles_that_are_killed_and_restart_on_other_ranks(mpi, tmp_path):
    straight, resumed = tmp_path / "straight.nc", tmp_path / "resumed.nc"
    mpi(0, PARTICLES, straight, "--steps=45")
    run_until_killed(mpi, 3, "particles", 31, resumed, "--steps=45")
    assert mpi(2, PARTICLES, resumed, "--steps=45").stdout.startswith("starting from step 30 on 2")
    assert_same_runs(resumed, straight, [".nc"])
    with netCDF4.Dataset(resumed) as file:
        counts, ids = file["particle_count"][:], file["id"][:]
        assert len(counts) == 45 and len(set(counts)) > 40 and counts.sum() == len(ids)
        last = ids[-counts[-1] :]
        assert (np.diff(last) > 0).all() and last[0] > ids[0] and (file["z"][:] > 0).all()
