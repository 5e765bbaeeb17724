"""Finding the world, and refusing one in which every process believes it is alone."""

import os
import subprocess
import sys

import numpy as np
import pytest

import slabio
from slabio.parallel import cores
from tests.support import assert_holds, launcher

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


@pytest.mark.parametrize(
    "env",
    [{"SLURM_STEP_NUM_TASKS": "4"}, {"PALS_RANKID": "0", "PALS_LOCAL_SIZE": "2"}],
    ids=["Slurm", "PALS"],
)
def test_a_launcher_of_another_mpi(mpi, tmp_path, env):
    result = mpi(0, "-c", SAVE, env=env, cwd=tmp_path, check=False)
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
from slabio.engine.storage.output import uses_mpiio
from slabio.parallel import comm, cores
steps = comm.team_of(slabio.world())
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


SIZE = "import slabio; print(slabio.world().size, end='')"


def needs_hydra():
    if (
        "HYDRA"
        not in subprocess.run([launcher(), "--version"], capture_output=True, text=True).stdout
    ):
        pytest.skip("this needs MPICH's mpiexec")


def test_ranks_that_reach_the_launcher_by_a_port_are_one_world(mpi):
    needs_hydra()
    command = [launcher(), "-pmi-port", "-n", "2", sys.executable, "-c", SIZE]
    assert subprocess.check_output(command, stdin=subprocess.DEVNULL, timeout=60) == b"22"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_subprocess_of_a_rank_is_alone_but_a_wrapped_rank_is_not(mpi, tmp_path):
    (tmp_path / "child.py").write_text(f"{SAVE}; {SIZE}")
    (tmp_path / "rank.py").write_text(f"""
import os, sys
from mpi4py import MPI
if MPI.COMM_WORLD.rank == 1:
    assert os.system(sys.executable + " -W error child.py; exit $?") == 0
MPI.COMM_WORLD.Barrier()
{SIZE}
""")
    wrapper = "import os, sys; sys.exit(bool(os.system(sys.executable + ' rank.py')))"
    assert sorted(mpi(2, "-c", wrapper, cwd=tmp_path).stdout) == ["1", "2", "2"]


@pytest.mark.sweep
def test_a_job_that_a_rank_launches_is_a_world_of_its_own(mpi):
    needs_hydra()
    inner = [launcher(), "-n", "2", sys.executable, "-c", SIZE]
    script = f"import slabio, subprocess; slabio.world().rank or subprocess.run({inner})"
    assert mpi(2, "-c", script).stdout == "22"


@pytest.mark.sweep
def test_a_wrapper_that_closes_the_launchers_socket_is_refused(mpi, tmp_path):
    needs_hydra()
    script = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {SAVE!r}], check=True)"
    assert "closed the connection" in mpi(2, "-c", script, cwd=tmp_path, check=False).stderr


TORCHRUN = {"RANK": "1", "WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "x"}


@pytest.mark.parametrize("above", [{}, {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_ID": "0"}])
def test_under_torchrun_parts_and_saves_need_a_comm(mpi, tmp_path, above):
    script = """
import os, pytest, slabio
slabio.save(slabio.from_local([1], comm=slabio.SELF), "a.npy")
slabio.save(slabio.load("a.npy"), "b.npy", comm=slabio.SELF)
for call in (
    lambda: slabio.from_local([1]),
    lambda: slabio.Layout((1,)),
    lambda: slabio.save([2], "b.npy"),
    lambda: slabio.save(slabio.load("a.npy"), "c.npy"),
    lambda: slabio.save_async([2], "c.npy"),
    lambda: slabio.Writer("c.h5").write({"a": 1}),
    lambda: slabio.convert("a.npy", "c.npy"),
    lambda: slabio.index("a.npy", "c.json"),
    lambda: slabio.edit("own.h5", attrs={"title": "mine"}),
):
    with pytest.raises(RuntimeError, match=r"group.WORLD.*slabio.SELF"):
        call()
os.environ["RANK"] = "0"
slabio.save([3], "first.npy")
"""
    mpi(0, "-W", "error", "-c", script, env=TORCHRUN | above, cwd=tmp_path)
    saved = {path.stem: np.load(path).tolist() for path in tmp_path.iterdir()}
    assert saved == {"a": [1], "b": [1], "first": [3]}


def test_a_forked_child_may_exit_as_any_program_does(mpi):
    needs_hydra()
    script = """
import os, sys, slabio
world = slabio.world()
if not (child := os.fork()):
    sys.exit(3)
status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
print(world.mpi.allreduce(status), end="")
"""
    assert mpi(2, "-c", script).stdout == "66"


@pytest.mark.parametrize("env", [{}, TORCHRUN])
def test_a_worker_that_a_launchers_task_has_started_can_use_mpi_io(mpi, tmp_path, env):
    worker = """if True:
        import os
        from slabio.parallel.mpi import MpiFile
        file = MpiFile("a", os.open("a", os.O_RDWR | os.O_CREAT))
        file.write(memoryview(b"written"), 0)
        file.close()
        assert {"PMI_RANK", "PMIX_RANK"} & os.environ.keys()
    """
    if not env:
        needs_hydra()
    agent = (
        f"import subprocess, sys; subprocess.run([sys.executable, '-c', {worker!r}], check=True)"
    )
    mpi(2, "-c", agent, env=env, cwd=tmp_path)
    assert (tmp_path / "a").read_bytes() == b"written"


@pytest.mark.collective
def test_a_cartesian_communicator_gives_the_process_grid(folder, comm):
    if comm.size == 1:
        pytest.skip("needs several ranks")
    whole = np.arange(24.0).reshape(2, 12)
    block = np.split(whole, comm.size, axis=1)[comm.rank]
    cart = comm.mpi.Create_cart([1, comm.size])
    joined = slabio.from_local(block, (0, 1), comm=cart)
    slabio.save(joined, folder / "a.npy")
    for array in (
        joined,
        joined.resplit(0).resplit((0, 1)),
        slabio.distribute(whole, (0, 1), comm=cart),
        slabio.load(folder / "a.npy", split=(0, 1), comm=cart),
    ):
        assert array.local.shape == block.shape
        assert_holds(array, whole)
    cart.Free()
