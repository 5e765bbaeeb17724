"""Finding the world, and refusing one in which every process believes it is alone."""

import os

import pytest

from slabio.parallel import cores

SAVE = "import numpy, slabio; slabio.save(numpy.arange(3), 'a.npy')"


def test_without_a_launcher_nothing_heavy_is_imported(mpi, tmp_path):
    heavy = "{'mpi4py', 'h5py', 'netCDF4', 'zarr', 'polars', 'imagecodecs'} & set(sys.modules)"
    result = mpi(0, "-c", f"{SAVE}; slabio.load('a.npy'); import sys; print({heavy})", cwd=tmp_path)
    assert result.stdout == "set()\n"


def test_a_launcher_without_mpi4py(mpi, tmp_path):
    result = mpi(
        2, "-c", f"import sys; sys.modules['mpi4py'] = None; {SAVE}", cwd=tmp_path, check=False
    )
    assert 'pip install "slabio[mpi]"' in result.stderr
    assert result.returncode and not os.listdir(tmp_path)


def test_a_launcher_of_another_mpi(mpi, tmp_path):
    result = mpi(0, "-c", SAVE, env={"SLURM_STEP_NUM_TASKS": "4"}, cwd=tmp_path, check=False)
    assert "sees only this one" in result.stderr
    assert result.returncode and not os.listdir(tmp_path)


def test_a_batch_script_is_one_process(mpi, tmp_path):
    mpi(
        0,
        "-c",
        f"import sys; sys.modules['mpi4py'] = None; {SAVE}",
        env={"SLURM_NTASKS": "64"},
        cwd=tmp_path,
    )
    assert os.listdir(tmp_path) == ["a.npy"]


def test_ranks_share_the_cores_and_hosts_choose_the_transport(mpi):
    script = """
import slabio
from mpi4py import MPI
from slabio.engine.output import uses_mpiio
from slabio.parallel import comm, cores
steps = comm.steps_of(slabio.world())
found = steps.from_all(lambda: (cores.threads(), uses_mpiio(steps.size, steps.hosts)))
if steps.rank == 0:
    print(sum(threads for threads, _ in found), found[0][1], MPI.get_vendor()[0])
"""
    clean = {"SLABIO_THREADS": "", "SLABIO_IO": ""}
    threads, mpiio, *vendor = mpi(2, "-c", script, env=clean).stdout.split()
    assert int(threads) <= max(os.cpu_count(), 2)
    assert mpiio == "False"
    if vendor == ["MPICH"]:
        assert (
            mpi(2, "-c", script, env={**clean, "MPIR_CVAR_NUM_CLIQUES": "2"}).stdout.split()[1]
            == "True"
        )


def test_thread_setting(monkeypatch):
    monkeypatch.setenv("SLABIO_THREADS", "5")
    assert cores.threads() == 5
    monkeypatch.setenv("SLABIO_THREADS", "many")
    with pytest.raises(ValueError, match="SLABIO_THREADS"):
        cores.threads()
