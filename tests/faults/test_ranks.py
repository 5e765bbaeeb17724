"""Real faults and hazards under mpiexec; the checks are in ranks.py."""

import sys

import pytest

from tests.support import SOAK

SETTINGS = [("mpiio", "funneled"), ("posix", "multiple")]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.timeout(7200)
@pytest.mark.parametrize(("transport", "level"), SETTINGS if SOAK else SETTINGS[:1])
def test_real_faults_on_three_ranks(mpi, scratch, transport, level):
    # A round is four collective calls, on a communicator of its own.
    rounds = 1250 if SOAK else 10
    env = {"SLABIO_IO": transport, "THREAD_LEVEL": level, "ROUNDS": str(rounds)}
    result = mpi(3, "-m", "mpi4py", "-m", "tests.faults.ranks", scratch, env=env, timeout=7000)
    assert result.stdout.count("passed:") == 9
