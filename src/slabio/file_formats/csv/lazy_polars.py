"""Import polars on first use, with a thread pool no larger than this rank's share of the cores."""

import os
import sys
import threading
from types import ModuleType

from slabio.parallel import cores

_THREADS = "POLARS_MAX_THREADS"
_lock = threading.Lock()
_forked_after_import = False


def _note_fork() -> None:
    global _forked_after_import, _lock
    _forked_after_import, _lock = "polars" in sys.modules, threading.Lock()


os.register_at_fork(after_in_child=_note_fork)


def import_polars() -> ModuleType | None:
    """Return polars, or None in a forked child, where its threads are gone and it would hang."""
    if _forked_after_import:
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
