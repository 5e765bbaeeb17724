"""Fixtures for all tests.

A test marked ``collective`` is written for any number of ranks. It runs here in one process, and
again under mpiexec from test_under_mpi.py. Every rank must take the same path through it.
"""

import os
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import slabio
from tests import support
from tests.server_fixtures import bucket, loopback, moto_endpoint, web  # noqa: F401

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=2000 if support.SOAK else 100,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "collective: also runs on several ranks under mpiexec")
    config.addinivalue_line("markers", "sweep: too long for `make test`; `make sweeps` runs it")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and (world := slabio.world()).size > 1:
        # The other ranks would wait for this one until the time-out.
        print(
            f"\nFAILED {item.nodeid} on rank {world.rank}\n{report.longreprtext}", file=sys.stderr
        )
        sys.stderr.flush()
        support.abort_after_output()
    return report


def pytest_terminal_summary(terminalreporter):
    """One line for each reason to skip."""
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", ()))
    for reason, count in sorted(reasons.items()):
        terminalreporter.write_line(f"{count} skipped: {reason.removeprefix('Skipped: ')}")


@pytest.fixture(scope="session")
def data():
    """The folder of real files."""
    if not os.environ.get("SLABIO_TEST_DATA"):
        pytest.skip("SLABIO_TEST_DATA does not name the folder of real files")
    return Path(os.environ["SLABIO_TEST_DATA"]).resolve()


@pytest.fixture
def comm():
    return slabio.world()


@pytest.fixture
def folder():
    """An empty folder, the same on every rank. No save may leave anything hidden in it."""
    path = Path(support.on_root(lambda: tempfile.mkdtemp(prefix="slabio-test-")))
    yield path
    leftovers = support.on_root(lambda: [str(p) for p in path.glob("**/.*.slabio")])
    support.on_root(lambda: shutil.rmtree(path))
    assert not leftovers


@pytest.fixture
def mpi():
    """``mpi(ranks, *python_arguments, env=, timeout=, check=, cwd=)``; see `support.mpiexec`."""
    return support.mpiexec
