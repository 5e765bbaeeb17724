"""The two engines that parse and spell numbers: the optional compiled kernel, and polars."""

import importlib
import os
import sys
import threading
from types import ModuleType
from typing import Any

import numpy as np

from slabio.parallel import cores

kernel: ModuleType | None
try:
    kernel = importlib.import_module("slabio.formats.csv._kernel")
except ImportError:
    kernel = None

_THREADS = "POLARS_MAX_THREADS"
_lock = threading.Lock()
_inherited = False


def _note_fork() -> None:
    global _inherited, _lock
    _inherited, _lock = "polars" in sys.modules, threading.Lock()


os.register_at_fork(after_in_child=_note_fork)


def polars() -> ModuleType | None:
    """Return polars, or None in a forked child, where its threads are gone and it would hang."""
    if _inherited:
        return None
    with _lock:
        # polars sizes its thread pool once, and by default for the whole host.
        sized = "polars" in sys.modules or _THREADS in os.environ
        if not sized:
            os.environ[_THREADS] = str(cores.threads())
        try:
            import polars

            polars.thread_pool_size()
        finally:
            if not sized:
                del os.environ[_THREADS]
    return polars


def polars_type(dtype: np.dtype[Any]) -> Any:
    """Return the polars type of float64, int64 or uint64."""
    return getattr(polars(), {"f": "Float64", "i": "Int64", "u": "UInt64"}[dtype.kind])
