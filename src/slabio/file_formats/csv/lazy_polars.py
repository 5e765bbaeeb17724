"""Use polars with no more threads than this rank has cores, and never in a forked child.

A child inherits polars' thread pool without its threads, so its first task would wait for ever.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, TypeVar

from slabio.parallel import cores

T = TypeVar("T")

_THREADS = "POLARS_MAX_THREADS"
_lock = threading.Lock()
_forked_after_import = False
_idle: list["subprocess.Popen[bytes]"] = []
"""The new interpreters that work for a forked child. Each ends when its input is closed."""


def _note_fork() -> None:
    global _forked_after_import, _lock
    _forked_after_import, _lock = "polars" in sys.modules, threading.Lock()
    _idle.clear()


os.register_at_fork(after_in_child=_note_fork)


@contextmanager
def sized_pool() -> Iterator[None]:
    """Surround the import of polars, which would size its pool for the whole host, and for good."""
    with _lock:
        if "polars" in sys.modules or _THREADS in os.environ:
            yield
            return
        os.environ[_THREADS] = str(cores.threads())
        try:
            yield
            sys.modules["polars"].thread_pool_size()
        finally:
            del os.environ[_THREADS]


def import_polars() -> ModuleType | None:
    """Return polars, or None in a forked child."""
    with sized_pool():
        import polars
    return None if _forked_after_import else polars


def with_polars(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function that uses polars. For a forked child, a new interpreter does that."""
    if not _forked_after_import:
        return function(*arguments)
    request = pickle.dumps((function, arguments))
    try:
        worker = _idle.pop()
    except IndexError:
        script = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as m; m._serve()"
        command = [sys.executable, "-c", script, *sys.path]
        worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert worker.stdin and worker.stdout
    worker.stdin.write(request)
    worker.stdin.flush()
    result: T
    result, error = pickle.load(worker.stdout)
    _idle.append(worker)
    if error:
        raise error
    return result


def _serve() -> None:
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            replies.write(pickle.dumps((function(*arguments), None)))
        except Exception as error:
            replies.write(pickle.dumps((None, error)))
        replies.flush()
