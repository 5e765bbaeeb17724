"""Deferring Ctrl-C to the points where it can be cleaned up after.

Python raises `KeyboardInterrupt` between any two instructions: in the middle of a message that
other ranks wait for, or between taking a lock and noting that it must be released.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")


class _State(threading.local):
    catching = False
    holding = False
    postponing = False
    pending: Callable[[], object] | None = None


_state = _State()


@contextmanager
def held() -> Iterator[None]:
    """Defer an interrupt until `allowing` or the end of the block. A second one acts at once."""
    holding, previous = _state.holding, None
    if not _state.catching and threading.current_thread() is threading.main_thread():
        previous = signal.getsignal(signal.SIGINT)
    try:
        _state.holding = True
        if callable(previous):
            signal.signal(signal.SIGINT, partial(_catch, previous))
            _state.catching = True
        yield
    finally:
        if callable(previous):
            _state.catching = False
            signal.signal(signal.SIGINT, previous)
        _state.holding = holding
        if not holding:
            deliver()


@contextmanager
def postponed() -> Iterator[None]:
    """Like `held`, but the interrupt waits for the end of the block even within `allowing`."""
    with held():
        before, _state.postponing = _state.postponing, True
        try:
            yield
        finally:
            _state.postponing = before


def allowing(work: Callable[[], T]) -> T:
    """Run `work`, which may be interrupted at any point."""
    if _state.postponing:
        return work()
    holding = _state.holding
    try:
        _state.holding = False
        deliver()
        return work()
    finally:
        _state.holding = holding


def deliver() -> None:
    """Let a deferred interrupt take effect now."""
    if (pending := _state.pending) is not None and not _state.postponing:
        _state.pending = None
        pending()


def _catch(handler: Callable[..., Any], number: int, frame: FrameType | None) -> None:
    if _state.holding and _state.pending is None:
        _state.pending = partial(handler, number, None)
    else:
        _state.pending = None
        handler(number, frame)
