"""Work that goes on in a thread while the caller computes, and that may end with the program.

The thread runs its collectives on a communicator of its own, and all ranks give it the same
tasks in the same order.
"""

from __future__ import annotations

import ctypes
import os
import threading
import warnings
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from slabio import activity
from slabio.parallel.comm import Team

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

MOST_WAITING = 2
"""The number of tasks, each with its copy of the data, that may be unfinished at a time."""

_has_warned = threading.Event()


def is_possible(team: Team) -> bool:
    """Whether MPI's thread level allows it on every rank. If not, warn once. Collective."""
    if not team.most(lambda: not team.allows_threads()):
        return True

    def warn() -> None:
        if not _has_warned.is_set():
            _has_warned.set()
            warnings.warn(
                "MPI was initialised without MPI_THREAD_MULTIPLE, so slabio writes in the "
                'foreground; leave mpi4py.rc.thread_level at "multiple"',
                RuntimeWarning,
                stacklevel=2,
            )

    team.agree(warn)
    return False


def overlap(first: str, second: str) -> bool:
    """Tell whether one path lies in the other, or both in one Zarr store, which has one lock."""
    first, second = (
        "".join(f"{os.path.realpath(path)}/".partition(".zarr/")[:2]) for path in (first, second)
    )
    return first.startswith(second) or second.startswith(first)


def fail_at_exit(message: str) -> None:
    """Log the loss of data in an exit handler, and have the process end with status 1.

    Python ignores what such a handler raises, and `os._exit` would skip the other handlers and
    lose what files have buffered. So the C library is told to call ``exit(1)`` when it exits.
    """
    activity.log_error(message)
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc.exit, ctypes.c_void_p(1), None)


class Queue:
    """Tasks that one thread runs in order. The interpreter waits for them before it exits."""

    def __init__(self) -> None:
        self._executor: Executor | None = None
        self._process = os.getpid()
        self._tasks: deque[tuple[str, Future[None]]] = deque()

    def add(self, path: str, task: Callable[[], None]) -> Future[None]:
        self._forget_parent()
        # It cannot be imported in an exit handler, where a script may make its first save.
        from concurrent.futures import ThreadPoolExecutor

        self._executor = self._executor or ThreadPoolExecutor(1, "slabio background")
        self._tasks.append((path, future := self._executor.submit(task)))
        return future

    def shorten(self, length: int) -> list[Future[None]]:
        """Wait until only the last `length` tasks are left, and return the others."""
        self._forget_parent()
        finished = []
        while len(self._tasks) > length:
            self._tasks[0][1].exception()
            finished.append(self._tasks.popleft()[1])
        return finished

    def wait_for(self, path: str) -> None:
        """Wait for the tasks whose paths overlap `path`."""
        self._forget_parent()
        for other, future in list(self._tasks):
            if overlap(other, path):
                future.exception()

    def close(self) -> None:
        self._forget_parent()
        if self._executor is not None:
            self._executor.shutdown()
            self._executor = None

    def _forget_parent(self) -> None:
        """A forked child has the queue, but not its thread."""
        if self._process != os.getpid():
            self._executor, self._process, self._tasks = None, os.getpid(), deque()


SAVES = Queue()
"""The calls of ``save_async``."""
