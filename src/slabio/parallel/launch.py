"""Finding the world that the launcher made, and refusing one that MPI does not see."""

from __future__ import annotations

import os
import sys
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
_RANK_VARIABLES = ("PMIX_RANK", "PMI_RANK", "PALS_RANKID", "ALPS_APP_PE")
_SLURM_INTERACTIVE_STEP = "4294967290"

_world: Comm | None = None


def launcher() -> tuple[str, int | None] | None:
    """The variable that shows a launcher and the fewest ranks it implies, if it tells."""
    if os.environ.get("SLURM_STEP_ID") == _SLURM_INTERACTIVE_STEP and "PMI_SIZE" not in os.environ:
        names: tuple[str, ...] = _SIZE_VARIABLES[:-1]
    else:
        names = _SIZE_VARIABLES
    for name in names:
        if os.environ.get(name, "").isdigit():
            return name, int(os.environ[name])
    for name in _RANK_VARIABLES:
        if os.environ.get(name, "").isdigit():
            return name, int(os.environ[name]) + 1 if int(os.environ[name]) else None
    return None


def world() -> Comm:
    """All launched ranks, or this process alone when there is no launcher.

    Not collective, but the first call under a launcher starts MPI on every rank. In a process
    forked or spawned from a rank, the world is that process alone.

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
    """The communicator that a ``comm=`` argument stands for."""
    if comm is None:
        return world()
    if isinstance(comm, Comm):
        return comm
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not isinstance(comm, mpi.Intracomm) or comm == mpi.COMM_NULL:
        raise TypeError(f"comm takes an mpi4py intracommunicator, slabio.SELF or None: {comm!r}")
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
    """A forked child shares its parent's MPI connections and must not use them."""
    global _world
    if _world is not None or launcher():
        _world = SELF


os.register_at_fork(after_in_child=_leave_world)
