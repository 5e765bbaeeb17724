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
USUAL = [(2, "mpiio"), (3, "posix"), (4, "two-hosts")]
ALL = [(ranks, transport) for ranks in (2, 3, 4) for transport in TRANSPORTS]
FILES = [
    path
    for path in sorted(ROOT.glob("tests/**/test_*.py"))
    if "mark.collective" in path.read_text() and path.name != "test_under_mpi.py"
]
CORE = "test_array", "test_layout", "test_exchanges", "test_updates", "test_writer_commits"


def run(mpi, ranks, transport, tier, files):
    arguments = (
        "-m",
        f"collective and {tier}",
        "-q",
        "-s",
        "-p",
        "no:cacheprovider",
        "-p",
        "no:xdist",
    )
    env, seconds = TRANSPORTS[transport], 1700 if SOAK else 900
    result = mpi(ranks, "-m", "pytest", *arguments, *files, env=env, timeout=seconds)
    assert len(re.findall(r"\d+ passed", result.stdout)) == ranks


def test_the_core_on_three_ranks(mpi):
    files = [path for path in FILES if path.stem in CORE]
    assert len(files) == len(CORE)
    run(mpi, 3, "posix", "not sweep", files)


@pytest.mark.sweep
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("tier", ["not sweep", "sweep"])
@pytest.mark.parametrize(("ranks", "transport"), ALL if SOAK else USUAL)
def test_collective(mpi, ranks, transport, tier):
    run(mpi, ranks, transport, tier, FILES)
