import os
import sys

import numpy as np
import pytest

from slabio.cli import doctor
from tests import support

DOCTOR = ("-m", "slabio", "doctor")


def facts(result):
    return dict(line.split(None, 1) for line in result.stdout.splitlines() if line)


@pytest.mark.sweep
def test_a_sound_set_up(mpi):
    result = mpi(2, *DOCTOR, env={"SLABIO_THREADS": "1", "SLABIO_IO": "mpiio"})
    found = facts(result)
    assert (found["ranks"], found["transport"]) == ("2", "mpiio")
    assert (found["threads"], found["numpy"]) == ("1 on each rank", np.__version__)
    assert "MPI" in found["MPI"] and found["hosts"].startswith("1: ")
    assert result.stdout.count("no problems found") == 1


def test_a_launcher_that_mpi_does_not_see(mpi):
    env = {"SLURM_STEP_NUM_TASKS": "4", "SLABIO_THREADS": "many", "SLABIO_IO": "fast"}
    result = mpi(0, *DOCTOR, env=env, check=False)
    assert result.returncode == 1 and result.stdout.count("problem: ") == 3
    for problem in ("sees only this one", "SLABIO_THREADS must be", "SLABIO_IO must be"):
        assert problem in result.stdout


def test_the_mpiexec_of_another_library(mpi, tmp_path):
    is_open = "HYDRA" not in doctor._version_text(support.launcher())
    banner = "HYDRA build details" if is_open else "mpiexec (Open MPI) 5.0.8"
    (tmp_path / "mpiexec").write_text(f"#!{sys.executable}\nprint({banner!r})\n")
    (tmp_path / "mpiexec").chmod(0o755)
    result = mpi(0, *DOCTOR, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}, check=False)
    assert result.returncode == 1 and f"{tmp_path}/mpiexec belongs to" in result.stdout


@pytest.mark.parametrize(
    ("second", "hosts", "problem"),
    [
        ({}, 1, None),
        ({"versions": {"numpy": "2.2"}}, 1, "numpy is 2.1 on rank 0, but 2.2 on rank 1"),
        ({"transport": "mpiio"}, 1, "SLABIO_IO differs"),
        ({"threads": 4}, 1, "a would run 5 threads on 2 cores"),
        ({"host": "b"}, 2, "can lose data on NFS"),
    ],
)
def test_ranks_that_do_not_fit_together(monkeypatch, second, hosts, problem):
    monkeypatch.setenv("SLABIO_IO", "posix")
    first = {"host": "a", "cores": frozenset({0, 1}), "versions": {"numpy": "2.1"}, "threads": 1}
    first["transport"] = "posix"
    found = list(doctor._between([doctor._Rank(**first), doctor._Rank(**first | second)], hosts))
    assert [problem in line for line in found] == [True] * bool(problem)


def test_lost_fast_paths_and_moved_names_are_shown(mpi):
    script = """if True:
        import sys, zarr.codecs._v2
        del zarr.codecs._v2.V2Codec
        sys.modules["isal"] = sys.modules["slabio.file_formats.csv._kernel"] = None
        from slabio.cli import doctor
        sys.exit(doctor.run())
    """
    result = mpi(0, "-c", script, check=False)
    slow = [line for line in result.stdout.splitlines() if line.startswith("slow ")]
    assert any("isal" in line for line in slow) and any("CSV is slower" in line for line in slow)
    assert result.returncode == 1 and result.stdout.count("problem: ") == 1
    assert "has no zarr.codecs._v2.V2Codec" in result.stdout
