import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cache.support import SOAK


@pytest.fixture
def path(tmp_path):
    return tmp_path / "study.h5"


@pytest.fixture(scope="session")
def program():
    """Run a module of this folder as a program, and return what it printed."""

    def run(module, *args, python=sys.executable, status=0):
        with subprocess.Popen(
            [python, "-m", f"tests.cache.{module}", *map(str, args)],
            cwd=Path(__file__).parents[2],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                output, errors = process.communicate(timeout=200 if SOAK else 90)
            except BaseException:
                os.killpg(process.pid, signal.SIGKILL)
                raise
        assert process.returncode == status, output + errors
        return output

    return run
