"""What the kernel counts of this process."""

import sys
from contextlib import contextmanager
from pathlib import Path

import pytest


def _fields(name):
    if sys.platform != "linux":
        pytest.skip("this needs Linux's counters")
    lines = Path("/proc/self", name).read_text().splitlines()
    return {
        key: value.split()[0]
        for key, _, value in (line.partition(":") for line in lines)
        if value.strip()
    }


@contextmanager
def io_counters():
    """A dict that afterwards holds the growth of ``rchar``, ``wchar``, ``syscr`` and the rest."""
    before, counted = _fields("io"), {}
    yield counted
    counted.update({key: int(value) - int(before[key]) for key, value in _fields("io").items()})


@contextmanager
def memory_growth():
    """A dict whose ``peak`` afterwards is the most that the resident memory grew, in MiB."""
    before, counted = int(_fields("status")["VmRSS"]), {}
    Path("/proc/self/clear_refs").write_text("5")
    yield counted
    counted["peak"] = (int(_fields("status")["VmHWM"]) - before) / 1024
