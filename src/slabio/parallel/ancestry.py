"""Telling a rank from a subprocess of one.

A subprocess inherits the launcher's variables, but MPI aborts or hangs if it tries to join the job
a second time. A wrapper such as ``sh -c`` or ``time`` passes on the same variables to what is the
rank. The difference is whether a process between the launcher and this one has loaded MPI.
"""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

# A launcher that a rank has started carries that rank's variables, and may set the same values.
_LAUNCHERS = ("hydra", "mpiexec", "mpirun", "orte", "prte")


def descends_from_rank(variables: Iterable[str]) -> bool:
    """Tell whether an ancestor with the same values of `variables` has loaded MPI.

    It needs ``/proc``, and says no without it.
    """
    settings = {os.fsencode(f"{name}={os.environ[name]}") for name in variables}
    # A preloaded profiler draws the MPI library into every process, wrappers included.
    libraries = rb"/mpi4py/MPI\." + (b"" if os.environ.get("LD_PRELOAD") else rb"|/libmpi[._c]")
    process = Path("/proc", str(os.getppid()))
    with suppress(OSError):  # The chain ends at process 0, or at one of another user.
        while settings <= set((process / "environ").read_bytes().split(b"\0")):
            status = (process / "stat").read_text(errors="replace")
            name, _, fields = status.partition("(")[2].rpartition(")")
            if name.startswith(_LAUNCHERS):
                break
            if re.search(libraries, (process / "maps").read_bytes()):
                return True
            process = Path("/proc", fields.split()[1])
    return False


def is_cut_off() -> bool:
    """Tell whether a parent process closed the socket to the launcher, as `subprocess` does."""
    if not (descriptor := os.environ.get("PMI_FD", "")).isdigit():
        return False
    try:
        return not stat.S_ISSOCK(os.fstat(int(descriptor)).st_mode)
    except OSError:
        return True
