"""Telling users where the time of a call went, and in which call a rank is stuck.

A `Ledger` adds up bytes and seconds, and reports them as one line of the logger ``slabio``. The
code that does the work marks it with `phase`, and need not know for whom: the ledger travels in a
context variable, which the threads of a call inherit. While the logger is off nothing is measured.

A phase is charged the time during which at least one thread is in it, so none exceeds the call's
time, but phases that overlap on several threads may add up to more. Of nested phases on one
thread, the innermost counts.
"""

from __future__ import annotations

import functools
import os
import re
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, get_args

from slabio.structs import dataclass

if TYPE_CHECKING:
    import logging

Phase: TypeAlias = Literal["waiting", "exchanging", "reading", "codec", "writing", "syncing"]

PATIENCE = 60.0
"""The seconds that a rank waits for the others before it says so."""

_DEBUG, _INFO = 10, 20


@functools.cache
def _logger() -> logging.Logger:
    import logging

    return logging.getLogger("slabio")


def _is_logged(level: int) -> bool:
    """A program that has not imported `logging` has enabled nothing, and is spared the import."""
    return "logging" in sys.modules and _logger().isEnabledFor(level)


def log_error(message: str) -> None:
    _logger().error("%s", message)


class _Ranks(Protocol):
    rank: int
    size: int


class Ledger:
    """The bytes and seconds of the work on `path` since the last report. Threads may share it."""

    def __init__(self, path: Any, ranks: _Ranks) -> None:
        self.path, self.ranks = path, ranks
        self._level = _DEBUG if ranks.rank else _INFO
        self._lock = threading.Lock()
        self._threads: dict[str, int] = {}
        self._since: dict[str, float] = {}
        self._seconds: dict[str, float] = {}
        self._bytes: dict[str, int] = {}

    @contextmanager
    def during(self, name: str) -> Iterator[None]:
        """Charge the block's work to this ledger. `name` is the call, as its user knows it."""
        is_measured = _is_logged(self._level)
        token = _call.set(_Call(name, self, is_measured))
        if is_measured:
            self._change("total", 1)
        try:
            yield
        finally:
            if is_measured:
                self._change("total", -1)
            _call.reset(token)

    def report(self, what: str, remark: str = "") -> None:
        """Log one line and start again from nothing: rank 0 as info, the others as debug."""
        if not _is_logged(self._level):
            return
        with self._lock:
            now = time.perf_counter()
            seconds, nbytes, self._seconds, self._bytes = self._seconds, self._bytes, {}, {}
            for key, since in self._since.items():
                seconds[key] = seconds.get(key, 0.0) + now - since
            self._since = dict.fromkeys(self._since, now)
        figures = {
            "call": what,
            "path": _name_of(self.path),
            "rank": self.ranks.rank,
            "ranks": self.ranks.size,
            "bytes": {key: nbytes.get(key, 0) for key in ("data", *get_args(Phase))},
            "seconds": {key: seconds.get(key, 0.0) for key in ("total", *get_args(Phase))},
        }
        _logger().log(self._level, "%s", _line(figures, remark), extra={"slabio": figures})

    def _add(self, key: str, nbytes: int) -> None:
        with self._lock:
            self._bytes[key] = self._bytes.get(key, 0) + nbytes

    def _change(self, key: str, threads: int) -> None:
        """A thread enters (1) or leaves (-1) a phase."""
        with self._lock:
            now = time.perf_counter()
            self._threads[key] = self._threads.get(key, 0) + threads
            if self._threads[key]:
                self._since.setdefault(key, now)
            else:
                self._seconds[key] = self._seconds.get(key, 0.0) + now - self._since.pop(key)


@dataclass(slots=True)
class _Call:
    name: str
    ledger: Ledger
    is_measured: bool
    has_warned: bool = False


class _Thread(threading.local):
    innermost: _Span | None = None


_call: ContextVar[_Call | None] = ContextVar("slabio call", default=None)
_thread = _Thread()
_UNMEASURED = nullcontext()


@dataclass(slots=True)
class _Span:
    """One thread's stay in a phase. The phase around it pauses meanwhile."""

    ledger: Ledger
    key: str
    outer: _Span | None = None

    def __enter__(self) -> None:
        self.outer, _thread.innermost = _thread.innermost, self
        self.ledger._change(self.key, 1)
        if self.outer is not None:
            self.outer.ledger._change(self.outer.key, -1)

    def __exit__(self, *_: object) -> None:
        if self.outer is not None:
            self.outer.ledger._change(self.outer.key, 1)
        self.ledger._change(self.key, -1)
        _thread.innermost = self.outer


def call(name: str, path: Any, ranks: _Ranks) -> AbstractContextManager[None]:
    """A public call, which gets one line. One that is made within another is part of that."""
    # Without the log, a ledger serves only to name the call in which a rank waits for others.
    if _call.get() is not None or (ranks.size == 1 and not _is_logged(_INFO)):
        return _UNMEASURED
    return _reported(name, Ledger(path, ranks))


@contextmanager
def _reported(name: str, ledger: Ledger) -> Iterator[None]:
    try:
        with ledger.during(name):
            yield
    except BaseException as error:
        ledger.report(name, f"raised {type(error).__name__}")
        raise
    ledger.report(name)


def phase(key: Phase, nbytes: int = 0) -> AbstractContextManager[None]:
    """Charge the time of a ``with`` block, and the bytes that it moves, to the current call."""
    current = _call.get()
    if current is None or not current.is_measured:
        return _UNMEASURED
    if nbytes:
        current.ledger._add(key, nbytes)
    return _Span(current.ledger, key)


def count(key: Phase | Literal["data"], nbytes: int) -> None:
    """Charge bytes to the current call, for work that is timed elsewhere or not at all.

    The key ``"data"`` counts the size of the arrays themselves, on all ranks together.
    """
    current = _call.get()
    if current is not None and current.is_measured:
        current.ledger._add(key, nbytes)


def warn_of_waiting() -> None:
    """Say, once a call, that this rank has waited `PATIENCE` seconds for the others."""
    _warn(_call.get(), threading.get_ident())


@contextmanager
def watched() -> Iterator[None]:
    """Warn if a blocking wait for other ranks lasts long. Each use starts a timer thread."""
    timer = threading.Timer(PATIENCE, _warn, (_call.get(), threading.get_ident()))
    timer.start()
    try:
        with phase("waiting"):
            yield
    finally:
        timer.cancel()
        timer.join()


def thread(target: Callable[[], object], *, daemon: bool = False) -> threading.Thread:
    """A thread, not yet started, whose work is charged to the current call."""
    return threading.Thread(target=copy_context().run, args=(target,), name="slabio", daemon=daemon)


def _warn(current: _Call | None, thread_id: int) -> None:
    if current is None:
        who, where = f"process {os.getpid()}", _outermost_function(thread_id)
    elif current.has_warned:
        return
    else:
        current.has_warned, ranks = True, current.ledger.ranks
        who = f"rank {ranks.rank} of {ranks.size}"
        where = f"{current.name} of {_name_of(current.ledger.path)}"
    _logger().warning(
        "%s has waited %g s for the other ranks in slabio's %s, and goes on waiting. They may be "
        "slow; if they never make this call, pass comm=slabio.SELF to work alone",
        *(who, PATIENCE, where),
    )


def _outermost_function(thread_id: int) -> str:
    """The name under which a thread entered this package."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._current_frames()[thread_id])]
    own = [frame for frame in frames if frame.f_globals.get("__name__", "").startswith("slabio.")]
    return own[-1].f_code.co_qualname


def _name_of(path: Any) -> str:
    """Return a source's name for the log: its first path, without a URL's password or query."""
    if isinstance(path, list | tuple) and path:
        return _name_of(path[0]) + (f" and {len(path) - 1} more" if len(path) > 1 else "")
    if not isinstance(path, str | bytes | os.PathLike):
        return f"<{type(path).__name__}>"
    text = os.fsdecode(path)
    return re.sub(r"(?<=://)[^/]*@|\?[^/]*=.*", "", text) if "://" in text else text


def format_size(nbytes: float) -> str:
    """Format a number of bytes with a binary prefix."""
    power = min(max(int(nbytes).bit_length() - 1, 0) // 10, 5)
    return f"{nbytes / 1024**power:.1f} {' KMGTP'[power]}iB" if power else f"{nbytes:.0f} B"


def _line(figures: dict[str, Any], remark: str) -> str:
    nbytes, seconds = figures["bytes"], figures["seconds"]
    phases = ", ".join(
        f"{key} {seconds[key]:.3f} s" + (f" ({format_size(nbytes[key])})" if nbytes[key] else "")
        for key in get_args(Phase)
    )
    return (
        f"{figures['call']} {figures['path']}{f' ({remark})' if remark else ''}: "
        f"{format_size(nbytes['data'])} in {seconds['total']:.3f} s; "
        f"rank {figures['rank']} of {figures['ranks']}: {phases}"
    )


def _configure(setting: str) -> None:
    """Send the logger's lines to standard error, from the level that ``SLABIO_LOG`` names."""
    if setting.lower() not in ("debug", "info", "warning", "error"):
        warnings.warn(
            f"SLABIO_LOG must be debug, info, warning or error, not {setting!r}", stacklevel=2
        )
        return
    import logging

    logger, handler = _logger(), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s slabio: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(setting.upper())
    logger.propagate = False


if _setting := os.environ.get("SLABIO_LOG"):
    _configure(_setting)
