"""Everything that slabio takes from h5py beyond the interface that every h5py has.

That is h5py's global lock and exit handler, two functions of HDF5 that h5py does not wrap, and
`chunk_iter`, which is missing if h5py was built on an old HDF5. Where one is missing, the answer
here is the cautious one: the work goes through h5py or stays on one thread, which is slower and
gives the same result.

Only `lost_fast_paths` imports h5py, so that programs which use no HDF5 do not pay for it.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_EXTENSIBLE_ARRAY = 4
"""``H5D_CHUNK_IDX_EARRAY``."""


def holds_lock() -> bool:
    """Whether this thread may hold h5py's lock, as it does in a callback of `visititems`.

    Other threads that call h5py would then wait for ever.
    """
    if "h5py" not in sys.modules:
        return False
    lock = _lock()
    return lock is None or bool(lock._is_owned())


@contextmanager
def collector_paused() -> Iterator[None]:
    """Keep the garbage collector off while this thread holds h5py's lock and waits for others.

    That happens only inside one read of a remote file by HDF5, whose requests are made side by
    side. The collector runs on whichever thread allocates. If a helper freed an object of h5py's,
    it would wait for the lock, and the lock's holder for the helper, for ever. Python has no switch
    for one thread, HDF5 is not safe to enter if the lock is let go, and obstore's asynchronous
    calls run Python code on its own threads too. Making the requests one after another would cost
    a round trip for each node of a chunk index.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class ExitHandler:
    """Runs h5py's exit handler when Python frees this object, as it shuts down.

    h5py registers the handler when it is imported, and Python ignores that if it is running the
    exit handlers already. HDF5's own clean-up would then call into a Python that is gone, and
    crash. A second run of the handler does nothing.
    """

    def __init__(self) -> None:
        self._run = getattr(sys.modules["h5py"], "_unregister_converters", bool)

    def __del__(self) -> None:
        self._run()


def has_chunk_iter() -> bool:
    return hasattr(sys.modules["h5py"].h5d.DatasetID, "chunk_iter")


def may_skip_filters_at_edges(properties: Any) -> bool:
    """Whether a dataset with these creation properties may store partial chunks unfiltered.

    No filter mask shows that option.
    """
    return _get("H5Pget_chunk_opts", properties) != 0


def may_have_extensible_array(dataset: Any) -> bool:
    """Whether the chunk index of the dataset with this `DatasetID` may be an extensible array."""
    return _get("H5Dget_chunk_index_type", dataset) in (_EXTENSIBLE_ARRAY, None)


def lost_fast_paths() -> list[str]:
    """Return a sentence for each thing that the installed h5py lacks, and what that costs."""
    importlib.import_module("h5py")
    checks = [
        (_lock(), "h5py's lock was not found: one thread works, and h5py runs all filters"),
        (has_chunk_iter(), "h5py has no chunk_iter: it reads all chunked datasets itself"),
        (_function("H5Pget_chunk_opts"), "H5Pget_chunk_opts was not found: h5py runs all filters"),
        (
            _function("H5Dget_chunk_index_type"),
            "H5Dget_chunk_index_type was not found: h5py reads the datasets whose only unlimited "
            "axis is not the first",
        ),
    ]
    return [loss for found, loss in checks if not found]


def _lock() -> Any:
    lock = getattr(sys.modules.get("h5py._objects"), "phil", None)
    return lock if hasattr(lock, "_is_owned") and hasattr(lock, "__enter__") else None


@functools.cache
def _function(name: str) -> Any:
    """Return a function of the HDF5 library that h5py is linked to, or None."""
    try:
        return getattr(ctypes.CDLL(sys.modules["h5py"].h5p.__file__), name)
    except (AttributeError, OSError):
        return None


def _get(name: str, identifier: Any) -> int | None:
    """Return the integer that an HDF5 getter reports for an object, or None if it fails."""
    lock, function, value = _lock(), _function(name), ctypes.c_int()
    if lock is None or function is None:
        return None
    with lock:
        status = function(ctypes.c_int64(identifier.id), ctypes.byref(value))
    return None if status < 0 else value.value
