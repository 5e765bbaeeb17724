"""The communicator that ``comm=`` stands for, and the refusal of a launcher of the wrong MPI."""

from __future__ import annotations

import atexit
import os
import sys
from typing import Any

from slabio.parallel.comm import SELF, Comm
from slabio.parallel.environment import launcher, launcher_in_environment, unreachable_siblings

_world: Comm | None = None
_PRESUMED_ALONE = Comm()
"""What ``comm=None`` gives a process whose siblings MPI cannot reach, as under torchrun."""


def is_only_process(comm: Any) -> bool:
    """Tell, without starting MPI, whether a call with this ``comm=`` is sure to be made alone."""
    return comm is SELF or not (comm is not None or launcher() or unreachable_siblings())


def comm_of_parts(comm: Any) -> Comm:
    """`as_comm` for a call in which each rank gives its own part of an array."""
    if (found := as_comm(comm)) is _PRESUMED_ALONE and comm is None:
        raise RuntimeError(
            f"each process would take its part for the whole array: {unreachable_siblings()}. To "
            "work alone, pass comm=slabio.SELF"
        )
    return found


def check_sole_writer(comm: Comm) -> None:
    """Refuse a save without ``comm=`` that this process's siblings may be making too.

    They cannot compare their paths, so only the first may go on, as in ``if rank == 0: save(...)``.
    """
    if comm is _PRESUMED_ALONE and os.environ.get("RANK", os.environ.get("PMI_RANK")) != "0":
        raise RuntimeError(
            f"saves to one path would overwrite each other: {unreachable_siblings()}. To write "
            "a file of this process's own, pass comm=slabio.SELF"
        )


def comm_of_writers(comm: Any) -> Comm:
    """`as_comm` for a call that writes a file from other files."""
    found = as_comm(comm)
    if comm is None:
        check_sole_writer(found)
    return found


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
        return _PRESUMED_ALONE if found.size == 1 and unreachable_siblings() else found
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
    if _world is not None or launcher_in_environment():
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
