"""Running tasks on this rank's threads, each with buffers of its own."""

from __future__ import annotations

import itertools
import resource
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Generic, TypeVar

from slabio import activity
from slabio.engine.native import h5py_internals
from slabio.parallel.cores import threads, threads_are_set
from slabio.parallel.scratch import Scratch

T = TypeVar("T")

_WORTH_A_THREAD = 128 * 1024
"""Tasks that handle fewer bytes than this in all run on the calling thread."""
_KEPT_BYTES = 6 * 2**20
"""The largest `Scratch` that is kept for later calls."""


class _Role(threading.local):
    crowded = False
    """Whether this thread is already one of several workers, so that `run` must start no more."""


_role = _Role()
_spare: list[Scratch] = []


@contextmanager
def borrowed_scratch() -> Iterator[Scratch]:
    try:
        scratch = _spare.pop()
    except IndexError:
        scratch = Scratch()
    yield scratch
    if scratch.nbytes <= _KEPT_BYTES and len(_spare) < 4:
        _spare.append(scratch)


@contextmanager
def unthreaded() -> Iterator[None]:
    """Within the block, `run` does all work on the calling thread."""
    crowded, _role.crowded = _role.crowded, True
    try:
        yield
    finally:
        _role.crowded = crowded


def run(
    work: Callable[[T, Scratch], object],
    tasks: Iterable[T],
    *,
    nbytes: int | None = None,
    workers: int | None = None,
    decodes: bool = False,
) -> None:
    """Call ``work(task, scratch)`` for every task, on this rank's threads.

    After an error no further task starts, and the error of the earliest task is raised. Threads
    live for one call, so none leaks and a fork finds none.

    `nbytes` is the size of all tasks together; small work stays on the calling thread. `workers`
    overrides the number of threads, for tasks that mostly wait. `decodes` says that tasks both read
    and compute: if their reads turn out to wait for a disk, twice as many threads are used.
    """
    is_small = workers is None and nbytes is not None and nbytes < _WORTH_A_THREAD
    remaining = iter(tasks)
    first = [] if _role.crowded or is_small else list(itertools.islice(remaining, 2))
    count = (workers or threads()) if len(first) > 1 and not h5py_internals.holds_lock() else 0
    most = count * 2 if count and decodes and not workers and not threads_are_set() else count
    if most > 1:
        first += itertools.islice(remaining, most - 2)
        return Crew(work, itertools.chain(first, remaining), len(first)).finish(count)
    with borrowed_scratch() as scratch:
        for task in itertools.chain(first, remaining):
            work(task, scratch)


class Crew(Generic[T]):
    """The calling thread and its helpers, at most `most` in all, working through one queue."""

    def __init__(self, work: Callable[[T, Scratch], object], tasks: Iterable[T], most: int) -> None:
        self._work, self._queue, self._most = work, enumerate(tasks), most
        self._turn = threading.Lock()
        self._errors: list[tuple[int, BaseException]] = []
        self._helpers: list[threading.Thread] = []

    def finish(self, size: int) -> None:
        """Run all tasks, starting with `size` threads. More are added if reads wait for a disk."""
        try:
            self._grow(min(size, self._most))
            self._serve(_blocks_read() if size < self._most else None)
            for helper in self._helpers:
                helper.join()
        except BaseException as error:
            # An interrupt must not leave threads writing while the caller cleans up.
            self._errors.append((-1, error))
            for helper in self._helpers:
                helper.join()
        if self._errors:
            raise min(self._errors, key=lambda entry: entry[0])[1]

    def _grow(self, size: int) -> None:
        # If the system refuses another thread, the existing ones do the work.
        with suppress(RuntimeError):
            while len(self._helpers) + 1 < size:
                helper = activity.thread(self._serve)
                helper.start()
                self._helpers.append(helper)

    def _serve(self, blocks_read: int | None = None) -> None:
        number = -1
        try:
            with unthreaded(), borrowed_scratch() as scratch:
                while not self._errors:
                    with self._turn:
                        item = next(self._queue, None)
                    if item is None:
                        return
                    number = item[0]
                    self._work(item[1], scratch)
                    if blocks_read is not None and _blocks_read() > blocks_read:
                        blocks_read = None
                        self._grow(self._most)
        except BaseException as error:
            self._errors.append((number if isinstance(error, Exception) else -1, error))


def _blocks_read() -> int:
    """Return the blocks that this process has read from a disk, not counting the page cache."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, size)):
        yield batch


def grouped(items: Iterable[T], joins: Callable[[list[T], T], bool]) -> Iterator[list[T]]:
    """Cut items into groups of neighbours. ``joins(group, item)`` tells whether one is added."""
    group: list[T] = []
    for item in items:
        if group and not joins(group, item):
            yield group
            group = []
        group.append(item)
    if group:
        yield group


def batch_size(count: int, item_bytes: int, batch_bytes: int = 2**20) -> int:
    """Return how many items make a task: enough to hide its overhead, few enough to share out."""
    item_bytes = max(item_bytes, 1)
    share = max(count > 3 and count // (4 * threads()), _WORTH_A_THREAD // item_bytes)
    return max(min(batch_bytes // item_bytes, share, 256), 1)
