"""The demo and the restarting solver, under mpiexec."""

import h5py
import matplotlib.image
import netCDF4
import numpy as np

from tests.support import ROOT, assert_same

DEMO, CHECKPOINTS = ROOT / "examples/demo.py", ROOT / "examples/checkpoints.py"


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


def test_demo_on_a_file_of_the_user(mpi, tmp_path):
    np.save(tmp_path / "line.npy", np.arange(5))
    assert "all 5 cells are the same" in mpi(2, DEMO, "line.npy", cwd=tmp_path).stdout
    assert (tmp_path / "out/demo.png").exists()
    failed = mpi(2, DEMO, "absent.nc", cwd=tmp_path, check=False)
    assert failed.returncode and failed.stderr.count("absent.nc") == 1
    assert "Traceback" not in failed.stderr


def test_a_restarted_run_equals_an_uninterrupted_one(mpi, tmp_path):
    mpi(0, CHECKPOINTS, tmp_path / "straight.nc", "--every=20", "--steps=60")
    mpi(2, CHECKPOINTS, tmp_path / "resumed.nc", "--every=20", "--steps=20")
    out = mpi(3, CHECKPOINTS, tmp_path / "resumed.nc", "--every=20", "--steps=60").stdout
    assert out.startswith("restarting from step 20 on 3 ranks")
    with (
        netCDF4.Dataset(tmp_path / "straight.nc") as straight,
        netCDF4.Dataset(tmp_path / "resumed.nc") as resumed,
    ):
        assert resumed["step"][:].tolist() == [0, 20, 40, 60]
        assert_same(resumed["temperature"][:], straight["temperature"][:])
        assert (resumed["temperature"][3] != resumed["temperature"][2]).any()
