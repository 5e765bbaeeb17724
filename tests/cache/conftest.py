import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def path(tmp_path):
    return tmp_path / "study.h5"


@pytest.fixture(scope="session")
def program():
    """Run a module of this folder as a program, and return what it printed."""

    def run(module, *args, python=sys.executable, timeout=200):
        result = subprocess.run(
            [python, "-m", f"tests.cache.{module}", *map(str, args)],
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run
