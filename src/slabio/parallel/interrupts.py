"""Holding back signal handlers until the points where they can be cleaned up after.

Python runs a handler between any two instructions: in the middle of a message that other ranks wait
for, or between taking a lock and noting that it must be released. There it may raise, as Ctrl-C
does, or call slabio. So a call stands in for every Python handler, and runs it later: when the call
ends, or earlier within `allowing`. Ctrl-C takes the first such chance. Other handlers take it only
once the call has lasted a second, since after the call they are free to flush or to save.
"""

from __future__ import annotations

import importlib
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from itertools import compress
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

SHORT_CALL_SECONDS = 1.0
_NUMBERS = sorted(map(int, signal.valid_signals()))
# The functions of `signal` convert to and from enums, which for all signals takes 50 µs a call.
_signal = importlib.import_module("_signal")


class _State(threading.local):
    def __init__(self) -> None:
        self.began: float | None = None
        """When the outermost `held` was entered; None outside it."""
        self.holding = self.postponing = self.is_in_handler = self.have_ranks_met = False
        self.pending: dict[int, tuple[Callable[..., Any], bool]] = {}
        """By signal: its handler, and whether that is the handler of Ctrl-C."""


_state = _State()


@contextmanager
def held(*, postponing: bool = False) -> Iterator[None]:
    """Defer handlers until `allowing` or the end of the block. A second Ctrl-C acts at once."""
    holding, is_outermost, stand_ins = _state.holding, _state.began is None, {}
    was_postponing = _state.postponing
    try:
        _state.holding, _state.postponing = True, was_postponing or postponing
        if is_outermost:
            _state.began, _state.have_ranks_met = time.monotonic(), False
        if is_outermost and threading.current_thread() is threading.main_thread():
            of_ctrl_c = _signal.getsignal(_signal.SIGINT)
            for number in compress(_NUMBERS, map(callable, map(_signal.getsignal, _NUMBERS))):
                handler = _signal.getsignal(number)
                stand_ins[number] = partial(_catch, handler, handler is of_ctrl_c)
                _signal.signal(number, stand_ins[number])
        yield
    finally:
        _state.holding, _state.postponing = holding, was_postponing
        if is_outermost:
            _state.began = None
        for number, stand_in in stand_ins.items():
            if _signal.getsignal(number) is stand_in:  # A handler may have installed another.
                _signal.signal(number, stand_in.args[0])
        if not holding:
            deliver()


def uninterrupted(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function whose whole body is `held`."""

    @wraps(function)
    def holding(*args: P.args, **kwargs: P.kwargs) -> T:
        if _state.holding:
            return function(*args, **kwargs)
        with held():
            return function(*args, **kwargs)

    return holding


def postponed() -> AbstractContextManager[None]:
    """Like `held`, but handlers wait for the end of the block even within `allowing`."""
    return held(postponing=True)


def allowing(work: Callable[[], T]) -> T:
    """Run `work`, which may be interrupted at any point."""
    if _state.postponing:
        return work()
    holding = _state.holding
    try:
        _state.holding = False
        if _state.pending:
            deliver()
        return work()
    finally:
        _state.holding = holding


def deliver() -> None:
    """Run the deferred handlers whose time has come."""
    if _state.pending and not _state.postponing:
        is_late = _state.began is None or time.monotonic() - _state.began > SHORT_CALL_SECONDS
        for number, (_, is_ctrl_c) in list(_state.pending.items()):
            if is_late or is_ctrl_c:
                try:
                    return _run(number)
                finally:
                    deliver()
    return None


def note_meeting() -> None:
    """Note that all ranks have entered the current call, so none may leave it alone any more."""
    _state.have_ranks_met = True


def deliver_if_alone() -> None:
    """For a long wait at the start of a call, which the same signal may keep other ranks from."""
    if not _state.have_ranks_met:
        deliver()


def refuse_within_call() -> None:
    if _state.is_in_handler:
        raise RuntimeError(
            "a signal handler has called slabio in the middle of another call of slabio; have the "
            "handler set a flag, and act on that in the program's loop"
        )


def is_called_by_handler() -> bool:
    """Tell whether a signal handler is on the stack. Call it outside `held`."""
    codes: set[Any] = {_run.__code__}
    for handler in filter(callable, map(_signal.getsignal, _NUMBERS)):
        function = handler.func if isinstance(handler, partial) else handler
        codes |= {getattr(f, "__code__", None) for f in (function, type(function).__call__)}
    return any(frame.f_code in codes for frame, _ in traceback.walk_stack(sys._getframe()))


def _catch(handler: Callable[..., Any], is_ctrl_c: bool, number: int, _: object) -> None:
    is_second_ctrl_c = number == signal.SIGINT and number in _state.pending
    _state.pending[number] = handler, is_ctrl_c
    if is_second_ctrl_c:
        _run(number)
    elif not _state.holding:
        deliver()


def _run(number: int) -> None:
    if (found := _state.pending.pop(number, None)) is not None:
        before, _state.is_in_handler = _state.is_in_handler, _state.began is not None
        try:
            found[0](number, sys._getframe())
        finally:
            _state.is_in_handler = before
