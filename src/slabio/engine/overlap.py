"""Running tasks that wait for a server side by side, within bounds on requests and memory.

Each request has a thread. Calls nest, as when several files are read and each has several chunks:
a call divides the requests that it may make among its threads. Two limits hold for the whole
process: on the bytes that are fetched and not yet used, and on the threads that decode.
"""

from __future__ import annotations

import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from slabio.engine.native import h5py_internals
from slabio.engine.threads import Crew, run
from slabio.parallel.cores import threads
from slabio.parallel.scratch import Scratch

T = TypeVar("T")
R = TypeVar("R")

_BYTES_IN_FLIGHT = 24 * 2**20
_TILE_BYTES = 16 * 2**20


class _Allowance(threading.local):
    share: int | None = None
    """How many requests this thread may make at a time, if it works beside others."""
    claims: list[int] | None = None
    """The bytes that this thread has claimed within `fetching`."""


_allowance = _Allowance()


class _ProcessLimits:
    def __init__(self) -> None:
        self.change = threading.Condition()
        self.claims: list[int] = []
        self.queue: deque[object] = deque()
        self.decoders = threading.Condition()
        self.decoding = 0


_limits = _ProcessLimits()
os.register_at_fork(after_in_child=lambda: _ProcessLimits.__init__(_limits))


def share_of(requests: int) -> int:
    """Return how many of a storage's `requests` the calling thread may make at a time."""
    return min(_allowance.share or requests, requests)


def overlap(
    work: Callable[[T, Scratch], object], tasks: Iterable[T], requests: int, *, buffered: int = 0
) -> None:
    """Call `work` on every task, with up to `requests` requests at a time among them.

    `buffered` is the size of the temporary array that a task may need beside what it fetches.
    Errors are handled as by `run`.
    """
    share, remaining = share_of(requests), iter(tasks)
    most = min(share, max(_TILE_BYTES // max(buffered, 1), 2))
    first = list(itertools.islice(remaining, most))
    if len(first) <= 1 or h5py_internals.holds_lock():
        return run(work, itertools.chain(first, remaining), nbytes=0)
    _side_by_side(work, itertools.chain(first, remaining), len(first), share // len(first))


def _side_by_side(
    work: Callable[[T, Scratch], object], tasks: Iterable[T], count: int, share: int
) -> None:
    def work_within_share(task: T, scratch: Scratch) -> None:
        before, _allowance.share = _allowance.share, share
        try:
            work(task, scratch)
        finally:
            _allowance.share = before

    Crew(work_within_share, tasks, count).finish(count)


def overlapped_map(function: Callable[[T], R], items: Iterable[T], requests: int) -> list[R]:
    """Return the result of `function` for each item, computed as by `overlap`."""
    results: dict[int, R] = {}

    def work(item: tuple[int, T], _: Scratch) -> None:
        results[item[0]] = function(item[1])

    overlap(work, enumerate(items), requests)
    return [results[number] for number in range(len(results))]


def overlap_requests(request: Callable[[T], object], items: list[T], requests: int) -> None:
    """Like `overlap`, for requests that never call h5py, so that h5py may be waiting for them."""
    if len(items) <= 1 or not h5py_internals.holds_lock():
        return overlap(lambda item, _: request(item), items, requests)
    with h5py_internals.collector_paused():
        _side_by_side(lambda item, _: request(item), items, min(len(items), requests), 1)


@contextmanager
def fetching() -> Iterator[None]:
    """What the calling thread claims within the block counts as in flight until the block ends."""
    before, claims = _allowance.claims, list[int]()
    _allowance.claims = claims
    try:
        yield
    finally:
        _allowance.claims = before
        with _limits.change:
            for nbytes in claims:
                _limits.claims.remove(nbytes)
            _limits.change.notify_all()


def claim(nbytes: int) -> None:
    """Within `fetching`, wait in turn until `nbytes` more bytes may be in flight.

    One claim for each core is granted at any size. A thread that has a claim never waits.
    """
    if (own := _allowance.claims) is None:
        return
    limits, ticket = _limits, object()

    def may_claim() -> bool:
        fits = sum(limits.claims) + nbytes <= _BYTES_IN_FLIGHT or len(limits.claims) < threads()
        return bool(own) or (fits and limits.queue[0] is ticket)

    with limits.change:
        limits.queue.append(ticket)
        try:
            limits.change.wait_for(may_claim)
            limits.claims.append(nbytes)
            own.append(nbytes)
        finally:
            limits.queue.remove(ticket)
            limits.change.notify_all()


@contextmanager
def decoding(buffers: list[Scratch]) -> Iterator[Scratch]:
    """Wait for a free core, and lend one of `buffers`, which the tasks of a read share."""
    limits = _limits
    with limits.decoders:
        limits.decoders.wait_for(lambda: limits.decoding < threads())
        limits.decoding += 1
        scratch = buffers.pop() if buffers else Scratch()
    try:
        yield scratch
    finally:
        with limits.decoders:
            buffers.append(scratch)
            limits.decoding -= 1
            limits.decoders.notify()
