"""What the kernel counts of this process."""

import resource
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


@contextmanager
def memory_cap():
    """Makes asking for a further GiB a `MemoryError`, even if it is never touched. A decorator."""
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    if sys.platform == "linux" and limits[0] == resource.RLIM_INFINITY:
        in_use = int(_fields("status")["VmData"]) * 1024
        resource.setrlimit(resource.RLIMIT_DATA, (in_use + 2**30, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)
