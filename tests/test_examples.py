"""The demo and the restarting solver, under mpiexec."""

import h5py
import matplotlib.image
import netCDF4
import numpy as np
import pytest

from tests.support import ROOT, assert_same

DEMO, CHECKPOINTS = ROOT / "examples/demo.py", ROOT / "examples/checkpoints.py"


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
    assert "all 5 cells are the same" in mpi(2, DEMO, "line.npy", cwd=tmp_path).stdout
    assert (tmp_path / "out/demo.png").exists()
    failed = mpi(2, DEMO, "absent.nc", cwd=tmp_path, check=False)
    assert failed.returncode and failed.stderr.count("absent.nc") == 1
    assert "Traceback" not in failed.stderr


KILLED_IN_STEP_71 = """if True:
    import itertools, os, signal, sys
    from examples import checkpoints
    from slabio.saving import append, background

    def advance(state, cart, steps=itertools.count(1), real=checkpoints.advance):
        if next(steps) == 71:
            background.SAVES.shorten(0)
            cart.Barrier()
            if cart.rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
        real(state, cart)

    checkpoints.advance, append.COMMIT_SECONDS = advance, 0
    checkpoints.main()
"""


def assert_same_runs(path, other):
    for suffix in (".nc", ".checkpoint.nc"):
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
    assert mpi(4, "-c", KILLED_IN_STEP_71, resumed, *options, check=False).returncode
    out = mpi(3, CHECKPOINTS, resumed, *options).stdout
    assert out.startswith("starting from step 60 on 3 x 1 ranks")
    assert_same_runs(resumed, straight)
    with netCDF4.Dataset(resumed) as file:
        assert file["step"][:].tolist() == [*range(5, 101, 5)]
        assert (np.diff(file["peak"][:]) <= 0).all() and file["temperature"][-1, 30, -5] > 1
