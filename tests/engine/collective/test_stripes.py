"""On several hosts, a few writers own the stripes of a file. One machine poses as those hosts."""

import json
from pathlib import Path

import pytest

import slabio
from tests.support import SOAK

SCRIPT = Path(__file__).with_name("striping.py")
HINTED = """
import sys, slabio, numpy as np
from slabio.parallel import mpi
create = mpi.create_file
mpi.create_file = lambda path, hints: print(hints) or create(path, hints)
slabio.save(slabio.distribute(np.arange(50_000)), sys.argv[1])
"""


def counts(mpi, folder, ranks, hosts, **env):
    env |= {"MPIR_CVAR_NUM_CLIQUES": str(hosts), "MPIR_CVAR_CLIQUES_BY_BLOCK": "1"}
    folder.mkdir()
    report = json.loads(mpi(ranks, SCRIPT, folder, env=env, timeout=900).stdout)
    if report.pop("hosts") != hosts:
        pytest.skip("only MPICH can take one machine for several hosts")
    print(ranks, hosts, report)
    return report


def assert_few_writers(report, writers):
    for found in report.values():
        assert set(found["opens to write"]) | set(found["syncs"]) <= set(writers)
    for name in ("gzip", "contiguous"):
        assert report[name]["opens to write"] == writers
        assert report[name]["stripes"] > 25
    for name in ("gzip", "contiguous", "2 variables", "20 variables", "commit"):
        assert report[name]["shared stripes"] <= report[name]["stripes"] / 10, name
    assert report["step"]["calls"] <= 13
    assert set(report["commit"]["opens"]) <= set(writers)
    assert 0 < report["commit"]["broadcast"] < 100_000
    assert report["2 variables"]["agreements"] == report["20 variables"]["agreements"]


@pytest.mark.sweep
@pytest.mark.timeout(1800)
def test_writers_own_whole_stripes_and_calls_do_not_grow_with_the_ranks(mpi, tmp_path):
    few = counts(mpi, tmp_path / "few", 4, 2, SLABIO_WRITERS="1")
    assert_few_writers(few, [0, 2])
    for ranks, hosts in [(12, 3), (16, 4), (64, 8)][: 3 if SOAK else 1]:
        many = counts(mpi, tmp_path / str(ranks), ranks, hosts)
        assert_few_writers(many, [r for r in range(ranks) if r % (ranks // hosts) < 2])
        # One more packs the cells of chunks that straddle slabs, which on 4 ranks none does.
        assert all(many[name]["agreements"] <= few[name]["agreements"] + 1 for name in few)


@pytest.mark.sweep
def test_without_writers_every_rank_writes(mpi, tmp_path):
    report = counts(mpi, tmp_path / "all", 4, 2, SLABIO_WRITERS="0")["contiguous"]
    assert report["opens to write"] == [0, 1, 2, 3]


@pytest.mark.parametrize("name", ["a.npy", "ufs:é.npy"])
def test_hints_reach_the_creation_of_the_file(mpi, tmp_path, name):
    env = {"MPIR_CVAR_NUM_CLIQUES": "2", "SLABIO_HINTS": "striping_factor=4, striping_unit=65536"}
    if not (out := mpi(2, "-c", HINTED, tmp_path / name, env=env).stdout):
        pytest.skip("only MPICH can take one machine for several hosts")
    assert out == "{'striping_factor': '4', 'striping_unit': '65536'}\n"
    assert slabio.load(tmp_path / name).local.tolist() == list(range(50_000))


@pytest.mark.parametrize("setting", ["striping_unit", "striping_unit=1M", "=3"])
def test_wrong_hints(monkeypatch, setting):
    from slabio.engine.storage.output import mpiio_hints

    monkeypatch.setenv("SLABIO_HINTS", setting)
    with pytest.raises(ValueError, match="SLABIO_HINTS takes hints such as"):
        mpiio_hints()
