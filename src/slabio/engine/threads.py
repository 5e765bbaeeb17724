"""Running tasks on this rank's threads, each with buffers of its own."""

from __future__ import annotations

import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from slabio.parallel.cores import threads
from slabio.parallel.scratch import Scratch

T = TypeVar("T")

_WORTH_A_THREAD = 128 * 1024
_KEPT_BYTES = 6 * 2**20


class _State(threading.local):
    crowded = False
    """Whether this thread already works beside others."""


_state = _State()
_spare: list[Scratch] = []


def _borrow() -> Scratch:
    try:
        return _spare.pop()
    except IndexError:
        return Scratch()


def _give_back(scratch: Scratch) -> None:
    if scratch.nbytes <= _KEPT_BYTES and len(_spare) < 4:
        _spare.append(scratch)


@contextmanager
def borrowed_scratch() -> Iterator[Scratch]:
    scratch = _borrow()
    yield scratch
    _give_back(scratch)


@contextmanager
def unthreaded() -> Iterator[None]:
    """Within the block, `run` does all work on the calling thread."""
    crowded, _state.crowded = _state.crowded, True
    try:
        yield
    finally:
        _state.crowded = crowded


def run(
    work: Callable[[T, Scratch], object],
    tasks: Iterable[T],
    *,
    nbytes: int | None = None,
    workers: int | None = None,
) -> None:
    """Call `work` on every task. After an error no task starts, and the earliest is raised.

    Threads live for one call, so none leaks and a fork finds none. `nbytes` tells how much data
    the tasks handle; little is not worth a thread. `workers` overrides the rank's thread count,
    for tasks that wait more than they compute.
    """
    if _state.crowded or (workers is None and nbytes is not None and nbytes < _WORTH_A_THREAD):
        return _run_here(work, tasks)
    remaining = iter(tasks)
    first = list(itertools.islice(remaining, workers or threads()))
    if len(first) <= 1 or _holds_hdf5():
        return _run_here(work, itertools.chain(first, remaining))
    queue = enumerate(itertools.chain(first, remaining))
    turn = threading.Lock()
    errors: list[tuple[int, BaseException]] = []

    def serve() -> None:
        number, _state.crowded = -1, True
        try:
            with borrowed_scratch() as scratch:
                while not errors:
                    with turn:
                        item = next(queue, None)
                    if item is None:
                        return
                    number = item[0]
                    work(item[1], scratch)
        except BaseException as error:
            errors.append((number if isinstance(error, Exception) else -1, error))
        finally:
            _state.crowded = False

    helpers = []
    try:
        for _ in first[1:]:
            helper = threading.Thread(target=serve, name="slabio")
            try:
                helper.start()
            except RuntimeError:
                break  # No more threads are to be had; those we have do the work.
            helpers.append(helper)
        serve()
        for helper in helpers:
            helper.join()
    except BaseException as error:
        # An interrupt must not leave threads writing while the caller cleans up.
        errors.append((-1, error))
        for helper in helpers:
            helper.join()
    if errors:
        raise min(errors, key=lambda entry: entry[0])[1]


def _holds_hdf5() -> bool:
    """Within a callback of h5py's, such as `visititems`, other threads would wait for ever."""
    lock = getattr(sys.modules.get("h5py._objects"), "phil", None)
    return lock is not None and bool(lock._is_owned())


def _run_here(work: Callable[[T, Scratch], object], tasks: Iterable[T]) -> None:
    scratch = _borrow()
    for task in tasks:
        work(task, scratch)
    _give_back(scratch)


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, size)):
        yield batch


def batch_size(count: int, item_bytes: int, batch_bytes: int = 2**20) -> int:
    """How many items make a task: enough to hide its cost, few enough to share the work."""
    return max(min(batch_bytes // max(item_bytes, 1), count // (4 * threads()), 256), 1)
