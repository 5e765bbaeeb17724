"""Opening a file with h5py for reading, with errors that say what is wrong."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

import h5py

from slabio.engine.files import FileRef
from slabio.engine.journal import WAIT_FOR_WRITER, Journal, recover
from slabio.engine.locks import NO_LOCKS, patience, retry
from slabio.errors import FormatError

_WAIT_FOR_STRANGER = 3.0


@contextmanager
def opened(path: str) -> Iterator[tuple[h5py.File, FileRef]]:
    """The file and its version. HDF5's complaints inside the block become `FormatError`."""
    patience(0)  # A bad setting is no damage to the file.
    try:
        h5, file = _open_when_free(path)
        with h5:
            yield h5, file
        file.check()
    except FormatError:
        raise
    except (OSError, LookupError, RuntimeError, ValueError, TypeError, OverflowError) as error:
        # h5py sorts HDF5's errors into these types by what was being done, not by their cause.
        if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
            raise
        raise FormatError(f"{path} is damaged or not HDF5: {error}") from error


def _open_when_free(path: str) -> tuple[h5py.File, FileRef]:
    results: list[tuple[h5py.File, FileRef]] = []

    def attempt() -> bool:
        file = FileRef.of(path)
        try:
            h5 = h5py.File(path, "r")
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno not in NO_LOCKS:
                raise
            h5 = h5py.File(path, "r", locking=False)
        results.append((h5, file))
        return True

    def attempt_again() -> bool:
        recover(path)
        return attempt()

    if not attempt():
        ours = os.path.isdir(Journal(path).folder)
        if not retry(attempt_again, patience(WAIT_FOR_WRITER if ours else _WAIT_FOR_STRANGER)):
            raise BlockingIOError(
                errno.EWOULDBLOCK, f"another process holds {path} open for writing; close it there"
            )
    return results[0]
