"""Counting a call's I/O and allocation steps, and making one of them go wrong."""

import builtins
import errno
import fcntl
import os
import signal
import sys
from contextlib import contextmanager

import h5py
import numpy as np

from slabio.engine.commit import renames
from slabio.engine.native import kernels

_CALLS = (
    "open close stat lstat fstat pread preadv pwrite pwritev fsync fdatasync ftruncate truncate "
    "posix_fallocate rename link unlink mkdir rmdir listdir scandir chmod fchmod"
)
CHANGING = {"open", "pwrite", "fsync", "ftruncate", "truncate", "posix_fallocate", "rename"}
CHANGING |= {"pwritev", "link", "unlink", "mkdir", "rmdir", "_exchange", "write", "sync"}
CHANGING |= {"fdatasync"}


class Injector:
    """Wraps the calls for good; they behave as ever outside of `armed`.

    A sync only counts as a step: it makes no difference short of a power cut. The C kernel
    declines to read, as it does after an error, so that each read is a step.
    """

    def __init__(self):
        self.steps, self.hit = [], None
        self._fault = self._at = None
        kernels._read_compiled = lambda *_: False
        targets = [(os, name) for name in _CALLS.split() if hasattr(os, name)]
        targets += [(builtins, "open"), (fcntl, "flock"), (renames, "_exchange")]
        targets += [(np, "empty"), (np, "zeros"), (h5py.File, "__init__")]
        if "mpi4py.MPI" in sys.modules:
            from slabio.parallel.mpi import MpiFile

            targets += [(MpiFile, name) for name in ("__init__", "read", "write", "sync", "close")]
        for owner, name in targets:
            setattr(owner, name, self._wrap(name, getattr(owner, name)))

    @contextmanager
    def armed(self, fault=None, at=None):
        """Have ``fault(name, call, arguments)`` stand in for step `at`."""
        self.steps, self.hit, self._fault, self._at = [], None, fault or fail, at
        try:
            yield
        finally:
            self._fault = None

    def _wrap(self, name, function):
        def step(*arguments, **options):
            def call(*others):
                is_sync = name in ("fsync", "fdatasync")
                return None if is_sync else function(*(others or arguments), **options)

            if self._fault is None:
                return call()
            self.steps.append(name)
            if len(self.steps) - 1 != self._at:
                return call()
            caller = sys._getframe(1)
            self.hit = f"{name} in {os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
            return self._fault(name, call, arguments)

        return step


def fail(name, call, arguments):
    if name in ("empty", "zeros"):
        raise MemoryError("injected")
    if name in ("close", "flock") and arguments[1:] != (fcntl.LOCK_EX | fcntl.LOCK_NB,):
        call()  # These let go even when they report an error.
    raise OSError(errno.EIO, "injected")


def interrupt(name, call, arguments):
    """Ctrl-C, just as the step is done."""
    try:
        return call()
    finally:
        signal.raise_signal(signal.SIGINT)


def kill(name, call, arguments):
    """A write gets half way."""
    if name == "pwrite":
        descriptor, data, offset = arguments
        call(descriptor, data[: len(data) // 2], offset)
    elif name == "pwritev":
        descriptor, parts, offset = arguments
        call(descriptor, parts[: len(parts) // 2], offset)
    os.kill(os.getpid(), signal.SIGKILL)


FAULTS = {"fail": fail, "interrupt": interrupt}
