"""Every test that is marked ``collective``, again under a real mpiexec."""

import re

import pytest

from tests.support import ROOT, SOAK

TRANSPORTS = {
    "posix": {"SLABIO_IO": "posix"},
    "mpiio": {"SLABIO_IO": "mpiio"},
    # MPICH then takes this machine for two hosts, and slabio must choose MPI-IO itself.
    "two-hosts": {"SLABIO_IO": "", "MPIR_CVAR_NUM_CLIQUES": "2"},
}
QUICK = [(2, "mpiio"), (3, "posix"), (4, "two-hosts")]
FULL = [(ranks, transport) for ranks in (2, 3, 4) for transport in TRANSPORTS]


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("tier", ["not sweep", pytest.param("sweep", marks=pytest.mark.sweep)])
@pytest.mark.parametrize(("ranks", "transport"), FULL if SOAK else QUICK)
def test_collective(mpi, ranks, transport, tier):
    files = [
        path
        for path in sorted(ROOT.glob("tests/**/test_*.py"))
        if "mark.collective" in path.read_text()
    ]
    files = [path for path in files if path.name != "test_under_mpi.py"]
    arguments = [
        "-m",
        "pytest",
        "-m",
        f"collective and {tier}",
        "-q",
        "-s",
        "-p",
        "no:cacheprovider",
        "-p",
        "no:xdist",
    ]
    result = mpi(
        ranks, *arguments, *files, env=TRANSPORTS[transport], timeout=1700 if SOAK else 600
    )
    assert len(re.findall(r"\d+ passed", result.stdout)) == ranks
