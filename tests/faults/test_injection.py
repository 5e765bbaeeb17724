"""One rank fails, or is interrupted, at each I/O and allocation step in turn."""

import json
import sys

import pytest

from tests.support import SOAK

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors in /proc")

# Ranks, transport, fault, one step in how many, and the formats.
FULL = [
    (0, "posix", "fail", 1, ""),
    (0, "posix", "interrupt", 1, ""),
    (3, "posix", "fail", 1, ""),
    (3, "mpiio", "fail", 1, ""),
    (3, "posix", "interrupt", 10, ""),
]
QUICK = [
    (0, "posix", "fail", 12, ""),
    pytest.param(3, "mpiio", "fail", 40, "hdf5 netcdf zarr pfb csv", marks=pytest.mark.sweep),
    pytest.param(3, "posix", "interrupt", 40, "netcdf", marks=pytest.mark.sweep),
]


@pytest.mark.timeout(7200)
@pytest.mark.parametrize(
    ("ranks", "transport", "fault", "stride", "kinds"), FULL if SOAK else QUICK
)
def test_every_rank_raises_and_nothing_is_lost(
    mpi, scratch, ranks, transport, fault, stride, kinds
):
    arguments = ["-m", "tests.faults.sweep", scratch, fault, stride, *kinds.split()]
    result = mpi(ranks, *arguments, env={"SLABIO_IO": transport}, timeout=7000 if SOAK else 600)
    counts = json.loads(result.stdout)
    print(f"\n{fault} on {ranks or 1} ranks, {transport}: {counts}")
    assert "wrong" not in counts, result.stderr
    assert counts["raised, old bytes"] > 10
