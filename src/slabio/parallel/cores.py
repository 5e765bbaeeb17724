"""How many threads a rank may use."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

_LOCAL_SIZE_VARIABLES = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE", "PALS_LOCAL_SIZE")

_fair_share: int | None = None


def usable() -> frozenset[int]:
    """Return the cores on which this process may run."""
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def share_with(ranks: Sequence[frozenset[int]]) -> None:
    """Set this rank's fair share of the cores, from the usable cores of each rank on this host."""
    global _fair_share
    users = Counter(core for rank in ranks for core in rank)
    share = int(sum(1 / users[core] for core in usable()) + 1e-6)
    _fair_share = share if _fair_share is None else min(share, _fair_share)


def threads_are_set() -> bool:
    return bool(os.environ.get("SLABIO_THREADS"))


def threads() -> int:
    """Return this rank's number of threads: ``SLABIO_THREADS``, or its fair share of the cores."""
    if setting := os.environ.get("SLABIO_THREADS"):
        if not setting.isdigit() or int(setting) < 1:
            raise ValueError(f"SLABIO_THREADS must be a positive integer, not {setting!r}")
        return int(setting)
    count = min(len(usable()), _cores_a_rank())
    return max(count if _fair_share is None else min(count, _fair_share), 1)


@functools.cache
def _cores_a_rank() -> int:
    # A sub-communicator shows only some of the neighbours; the launcher knows of all.
    return _host_cores() // max(int(os.environ.get(name) or 1) for name in _LOCAL_SIZE_VARIABLES)


def _host_cores() -> int:
    """Return the number of this host's cores, or the CPU quota of its container if that is less."""
    count = os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(count, -(-int(quota) // int(period)))
    except (OSError, ValueError):
        return count
