"""Finding the ranks that a launcher started, and detecting a launcher of the wrong MPI.

A subprocess of a rank inherits the launcher's variables, and so does a worker that torchrun starts
within a task of ``srun``, but MPI aborts or hangs if such a process tries to join the job. A
wrapper such as ``sh -c`` or ``time`` passes on the same variables to what is the rank. The
difference is whether a process between the launcher and this one has loaded MPI, or is torchrun.
"""

from __future__ import annotations

import atexit
import functools
import os
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from slabio.parallel.comm import SELF, Comm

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

_world: Comm | None = None
_PRESUMED_ALONE = Comm()
"""What ``comm=None`` gives a process whose siblings MPI cannot reach, as under torchrun."""


def launcher() -> tuple[str, int | None] | None:
    """Return the variable that reveals an MPI launcher, and the fewest ranks that it implies.

    The result is None without a launcher, and in a subprocess of a rank.
    """
    found = _launcher_in_environment()
    return None if found is None or _is_subprocess() or _is_cut_off() else found


def _numbers_in(names: tuple[str, ...]) -> list[tuple[str, int]]:
    return [(name, int(os.environ[name])) for name in names if os.environ.get(name, "").isdigit()]


def _launcher_in_environment() -> tuple[str, int | None] | None:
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
    is_outsider = _launcher_in_environment() is not None and launcher() is None
    names = [name for name in os.environ if is_outsider and name.startswith(_PREFIXES)]
    hidden = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _unreachable_siblings() -> str | None:
    """Return a message if other processes seem to run this program outside MPI, and else None."""
    size = os.environ.get("WORLD_SIZE", "")
    if size.isdigit() and int(size) > 1 and "RANK" in os.environ:
        return (
            f"torchrun or a similar launcher started {size} processes. To work together, pass "
            "the process group, as in comm=torch.distributed.group.WORLD"
        )
    found = _launcher_in_environment() if "PMI_FD" in os.environ else None
    if found and found[1] != 1 and _is_cut_off() and not _is_subprocess():
        return (
            "a parent process has closed the connection to the MPI launcher. To work together, "
            "have the launcher start this program directly"
        )
    return None


def is_only_process(comm: Any) -> bool:
    """Tell, without starting MPI, whether a call with this ``comm=`` is sure to be made alone."""
    return comm is SELF or not (comm is not None or launcher() or _unreachable_siblings())


def comm_of_parts(comm: Any) -> Comm:
    """`as_comm` for a call in which each rank gives its own part of an array."""
    if (found := as_comm(comm)) is _PRESUMED_ALONE and comm is None:
        raise RuntimeError(
            f"each process would take its part for the whole array: {_unreachable_siblings()}. To "
            "work alone, pass comm=slabio.SELF"
        )
    return found


def check_sole_writer(comm: Comm) -> None:
    """Refuse a save without ``comm=`` that this process's siblings may be making too.

    They cannot compare their paths, so only the first may go on, as in ``if rank == 0: save(...)``.
    """
    if comm is _PRESUMED_ALONE and os.environ.get("RANK", os.environ.get("PMI_RANK")) != "0":
        raise RuntimeError(
            f"saves to one path would overwrite each other: {_unreachable_siblings()}. To write "
            "a file of this process's own, pass comm=slabio.SELF"
        )


warn_if_presumed_alone = check_sole_writer


def world() -> Comm:
    """Return the communicator of all launched ranks, or of this process if there is no launcher.

    Not collective, but the first call under a launcher starts MPI on every rank. In a process
    that a rank has forked, spawned or run as a subprocess, the world is that process alone.

    Raises
    ------
    ImportError
        Under a launcher, if mpi4py or its MPI library is missing.
    RuntimeError
        If mpi4py uses another MPI than the launcher, so that each process believes it is alone.

    Examples
    --------
    >>> slabio.world().size
    1
    """
    global _world
    if _world is None:
        comm = _find_world()
        if comm is SELF:
            return comm
        _world = comm
    return _world


def as_comm(comm: Any) -> Comm:
    """Return the communicator that a ``comm=`` argument stands for."""
    if comm is None:
        found = world()
        return _PRESUMED_ALONE if found.size == 1 and _unreachable_siblings() else found
    if isinstance(comm, Comm):
        return comm
    dist = sys.modules.get("torch.distributed")
    if isinstance(comm, getattr(dist, "ProcessGroup", ())):
        from slabio.parallel.gloo import TorchComm

        return TorchComm.of(comm)
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not isinstance(comm, mpi.Intracomm) or comm == mpi.COMM_NULL:
        raise TypeError(
            "comm takes an mpi4py intracommunicator, a process group of torch.distributed, "
            f"slabio.SELF or None: {comm!r}"
        )
    if comm == mpi.COMM_WORLD:
        return world()
    from slabio.parallel.mpi import MpiComm

    return MpiComm(comm)


def _find_world() -> Comm:
    name, size = launcher() or (None, 1)
    workers = sys.modules.get("multiprocessing")
    if name and workers and workers.parent_process():
        return SELF  # A spawned worker inherits its rank's environment, but is no rank.
    if size == 1 and "mpi4py.MPI" not in sys.modules:
        return SELF
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            f"this process was started by an MPI launcher ({name} is set), but mpi4py cannot be "
            f'loaded: {error}. Run pip install "slabio[mpi]" for the cluster\'s MPI or '
            '"slabio[mpich]" for a bundled one, or pass comm=slabio.SELF to work alone'
        ) from error
    if size == 1 and (not MPI.Is_initialized() or MPI.Is_finalized()):
        return SELF
    if not MPI.Is_initialized():
        raise RuntimeError("mpi4py was told not to start MPI; call MPI.Init_thread() first")
    if size is not None and size > 1 and MPI.COMM_WORLD.Get_size() == 1:
        library = MPI.Get_library_version().strip("\0 \n").splitlines()[0]
        raise RuntimeError(
            f"the launcher started several processes ({name}={os.environ[str(name)]}), but MPI "
            f"sees only this one: mpi4py uses {' '.join(library.split())}, and the launcher "
            "belongs to another MPI. Use that library's mpiexec, install mpi4py for the "
            "launcher's MPI, or pass comm=slabio.SELF to work alone"
        )
    from slabio.parallel.mpi import MpiComm

    return MpiComm(MPI.COMM_WORLD)


def _leave_world() -> None:
    """Make a forked child work alone, since it must not use its parent's MPI connections."""
    global _world
    if _world is not None or _launcher_in_environment():
        _world = SELF
    if "mpi4py.MPI" in sys.modules:
        atexit.register(_prevent_finalize)


def _prevent_finalize() -> None:
    """Keep a forked child that exits from finalising MPI, which would end its parent's job.

    mpi4py calls ``MPI_Finalize`` after the interpreter has shut down, and has no switch for that
    once it is imported. The call begins by deleting the attributes of ``COMM_SELF``, and stops if a
    delete function fails. That must be a C function, and ``getpid`` never returns ``MPI_SUCCESS``.
    """
    import ctypes

    mpi = sys.modules["mpi4py.MPI"]
    if mpi.Is_initialized() and not mpi.Is_finalized():
        library, fail, key = ctypes.CDLL(mpi.__file__), ctypes.CDLL(None).getpid, ctypes.c_int()
        library.MPI_Comm_create_keyval(fail, fail, ctypes.byref(key), None)
        library.MPI_Comm_set_attr(ctypes.c_void_p(mpi.COMM_SELF.handle), key, None)


os.register_at_fork(after_in_child=_leave_world)
