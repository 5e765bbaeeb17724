"""The writer, ``rewind`` and ``save_async`` under injected faults and kills."""

import json

import pytest

from tests.faults.run_killer import check_and_restart
from tests.faults.runs import KINDS, Run, calls_of
from tests.support import SOAK

pytestmark = pytest.mark.timeout(7200)
sweep = pytest.mark.sweep


@pytest.mark.parametrize(
    ("ranks", "transport", "fault", "stride", "kinds"),
    [
        (0, "posix", "fail", 35, "classic"),
        pytest.param(0, "posix", "fail", 9, "", marks=sweep),
        pytest.param(0, "posix", "interrupt", 19, "", marks=sweep),
        pytest.param(3, "posix", "fail", 59, "", marks=sweep),
        pytest.param(3, "mpiio", "fail", 29, "netcdf classic streams", marks=sweep),
        pytest.param(3, "posix", "interrupt", 39, "hdf5", marks=sweep),
    ],
)
def test_every_rank_raises_and_no_flushed_step_is_lost(
    mpi, scratch, ranks, transport, fault, stride, kinds
):
    arguments = [scratch, fault, *([3 if ranks else 1] if SOAK else [stride, *kinds.split()])]
    env, seconds = {"SLABIO_IO": transport}, 7000 if SOAK else 600
    program = ["-m", "mpi4py"] * bool(ranks) + ["-m", "tests.faults.run_sweep"]
    result = mpi(ranks, *program, *arguments, env=env, timeout=seconds)
    counts = json.loads(result.stdout)
    print(f"\n{fault} on {ranks or 1} ranks, {transport}: {counts}")
    assert "wrong" not in counts, result.stderr
    assert counts["raised"] > 10


@pytest.mark.parametrize(
    ("ranks", "stride", "kinds"),
    [
        (0, 401, "hdf5"),
        pytest.param(0, 151, "", marks=sweep),
        pytest.param(3, 701, "netcdf zarr", marks=sweep),
    ],
)
def test_handlers_that_exit_flush_close_or_fork_lose_no_step(mpi, scratch, ranks, stride, kinds):
    arguments = [37 if ranks else 3] if SOAK else [stride, *kinds.split()]
    program = ["-m", "mpi4py"] * bool(ranks) + ["-m", "tests.faults.run_signals", scratch]
    counts = json.loads(mpi(ranks, *program, *arguments, timeout=7000 if SOAK else 600).stdout)
    print(f"\nsignals on {ranks or 1} ranks: {counts}")
    assert len(counts) == 4 and min(counts.values()) > 3


@sweep
def test_a_kill_leaves_whole_steps_and_all_that_were_flushed(mpi, scratch):
    """Each format has three or four calls, so ``make soak`` kills it over 200 times."""
    kills = 70 if SOAK else 6
    result = mpi(0, "-m", "tests.faults.run_killer", scratch, kills, timeout=7000)
    assert list(json.loads(result.stdout).values()) == [kills] * sum(map(len, map(calls_of, KINDS)))


RANKED = [
    (kind, call, transport)
    for transport in ("posix", "mpiio")
    for kind in KINDS
    for call in calls_of(kind)
]


@sweep
@pytest.mark.parametrize(("kind", "call", "transport"), RANKED if SOAK else RANKED[::5])
def test_one_of_three_ranks_is_killed(mpi, scratch, kind, call, transport):
    (run := Run(kind, call, scratch)).build()
    for seed in range(3 if SOAK else 1):
        arguments = (
            "-m",
            "mpi4py",
            "-m",
            "tests.faults.run_killer",
            scratch,
            kind,
            call,
            f"{run} {seed}",
        )
        result = mpi(3, *arguments, env={"SLABIO_IO": transport}, check=False)
        assert result.returncode and "Traceback" not in result.stderr, result.stderr
        check_and_restart(run)
