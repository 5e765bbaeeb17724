"""What a process's environment tells of the launcher that started it.

A subprocess of a rank inherits the launcher's variables, and so does a worker that torchrun starts
within a task of ``srun``, but MPI aborts or hangs if such a process tries to join the job. A
wrapper such as ``sh -c`` or ``time`` passes on the same variables to what is the rank. The
difference is whether a process between the launcher and this one has loaded MPI, or is torchrun.
"""

import functools
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# The variables in which launchers give the number of ranks. SLURM_NTASKS is not among them:
# it is also set for the single process that runs a batch script.
_SIZE_VARIABLES = (
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "SLURM_STEP_NUM_TASKS",
)
# Other launchers give only the rank, and perhaps the number of ranks on this host.
_RANK_VARIABLES = ("PMIX_RANK", "PMI_RANK", "PMI_ID", "PALS_RANKID", "ALPS_APP_PE")
_LOCAL_SIZE_VARIABLES = ("MPI_LOCALNRANKS", "PALS_LOCAL_SIZE")
_JOB_VARIABLES = ("PMIX_NAMESPACE", "PMI_PORT", "PMI_FD", "PALS_APID", "SLURM_STEP_ID")
_SLURM_INTERACTIVE_STEP = "4294967290"
_PREFIXES = ("PMI", "OMPI_", "MV2_COMM", "MPI_LOCAL", "HYDRA_", "SLURM_", "PALS_", "ALPS_")
"""Of all variables by which an MPI library finds its launcher."""
# A launcher that a rank has started carries that rank's variables, and may set the same values.
_LAUNCHERS = (b"hydra", b"mpiexec", b"mpirun", b"orte", b"prte")


def launcher() -> tuple[str, int | None] | None:
    """Return the variable that reveals an MPI launcher, and the fewest ranks that it implies.

    The result is None without a launcher, and in a subprocess of a rank.
    """
    found = launcher_in_environment()
    return None if found is None or _is_subprocess() or _is_cut_off() else found


def _numbers_in(names: tuple[str, ...]) -> list[tuple[str, int]]:
    return [(name, int(os.environ[name])) for name in names if os.environ.get(name, "").isdigit()]


@functools.cache
def launcher_in_environment() -> tuple[str, int | None] | None:
    """Like `launcher`, in a subprocess too. A launcher sets its variables before Python starts."""
    is_shell = os.environ.get("SLURM_STEP_ID") == _SLURM_INTERACTIVE_STEP
    if sizes := _numbers_in(_SIZE_VARIABLES[:-1] if is_shell else _SIZE_VARIABLES):
        return sizes[0]
    if not (ranks := _numbers_in(_RANK_VARIABLES)):
        return None
    bounds = [(name, rank + 1) for name, rank in ranks[:1]] + _numbers_in(_LOCAL_SIZE_VARIABLES)
    name, size = max(bounds, key=lambda bound: bound[1])
    return name, size if size > 1 else None


@functools.cache
def _is_subprocess() -> bool:
    """Tell whether this is torchrun's worker, or a rank's descendant, which takes ``/proc``."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return True
    names = os.environ.keys() & {*_SIZE_VARIABLES, *_RANK_VARIABLES, *_JOB_VARIABLES}
    settings = {os.fsencode(f"{name}={os.environ[name]}") for name in names}
    # A preloaded profiler draws the MPI library into every process, wrappers included.
    libraries = rb"/mpi4py/MPI\." + (b"" if os.environ.get("LD_PRELOAD") else rb"|/libmpi[._c]")
    process = b"%d" % os.getppid()

    def about(subject: bytes) -> bytes:
        with open(b"/proc/%b/%b" % (process, subject), "rb") as file:
            return file.read()

    with suppress(OSError):  # The chain ends at process 0, or at one of another user.
        while settings <= set(about(b"environ").split(b"\0")):
            name, _, fields = about(b"stat").partition(b"(")[2].rpartition(b")")
            if name.startswith(_LAUNCHERS):
                break
            if re.search(libraries, about(b"maps")):
                return True
            process = fields.split()[1]
    return False


def _is_cut_off() -> bool:
    """Tell whether a parent process closed the socket to the launcher, as `subprocess` does."""
    if not (descriptor := os.environ.get("PMI_FD", "")).isdigit():
        return False
    try:
        return not stat.S_ISSOCK(os.fstat(int(descriptor)).st_mode)
    except OSError:
        return True


@contextmanager
def starting_mpi() -> Iterator[None]:
    """Around an import of mpi4py. In a process that is no rank, MPI then starts as a job of one."""
    is_outsider = launcher_in_environment() is not None and launcher() is None
    names = [name for name in os.environ if is_outsider and name.startswith(_PREFIXES)]
    hidden = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(hidden)


def unreachable_siblings() -> str | None:
    """Return a message if other processes seem to run this program outside MPI, and else None."""
    size = os.environ.get("WORLD_SIZE", "")
    if size.isdigit() and int(size) > 1 and "RANK" in os.environ:
        return (
            f"torchrun or a similar launcher started {size} processes. To work together, pass "
            "the process group, as in comm=torch.distributed.group.WORLD"
        )
    found = launcher_in_environment() if "PMI_FD" in os.environ else None
    if found and found[1] != 1 and _is_cut_off() and not _is_subprocess():
        return (
            "a parent process has closed the connection to the MPI launcher. To work together, "
            "have the launcher start this program directly"
        )
    return None
