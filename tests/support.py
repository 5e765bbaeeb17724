"""Helpers that tests of all layers share."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import slabio
from slabio.parallel.comm import team_of

ROOT = Path(__file__).resolve().parent.parent
SOAK = bool(os.environ.get("SLABIO_SOAK"))
# Open MPI wants leave to run as root and to put more ranks than cores on a machine.
_LAUNCHER_ENV = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_mpi_yield_when_idle": "1",
}


def launcher(python=sys.executable):
    """The mpiexec that belongs to a Python environment."""
    found = shutil.which("mpiexec", path=os.path.dirname(python)) or shutil.which("mpiexec")
    assert found, 'the tests need mpiexec: pip install "slabio[mpich]"'
    return found


def mpiexec(ranks, *arguments, env=None, timeout=120, check=True, cwd=ROOT, python=sys.executable):
    """Run Python on `ranks` ranks, or without a launcher for 0. A hang fails the test."""
    command = [launcher(python), "-n", str(ranks)] if ranks else []
    environment = {**os.environ, **_LAUNCHER_ENV, "PYTHONPATH": str(ROOT), **(env or {})}
    with subprocess.Popen(
        [*command, python, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=environment,
        cwd=cwd,
    ) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGTERM)  # mpiexec passes it on to the ranks.
            out, err = process.communicate(timeout=30)
            raise AssertionError(
                f"still running after {timeout} s\n{out[-3000:]}\n{err[-6000:]}"
            ) from None
    assert not check or process.returncode == 0, f"{out[-3000:]}\n{err[-9000:]}"
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def abort_after_output():
    time.sleep(0.5)
    slabio.world().mpi.Abort(1)


def on_root(work):
    """Run `work` on rank 0 while the others wait, and give all of them its result."""
    team = team_of(slabio.world())
    team.agree(lambda: None)
    return team.from_root(work)


def from_all(value):
    return team_of(slabio.world()).from_all(lambda: value)


def sample(shape, dtype="f8", seed=0):
    """Random values that use the type's whole range, with -0.0, NaN and inf among floats."""
    dtype, random = np.dtype(dtype), np.random.default_rng(seed)
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return random.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    values = np.asarray(random.normal(size=shape) * 100).astype(dtype)
    if dtype.kind == "c":
        values.imag = random.normal(size=shape)
    special = [-0.0, np.nan, np.inf, -np.inf][: values.size // 2]
    values.flat[: len(special)] = special
    return values


def assert_same(actual, expected):
    """Equal in shape, type and every bit."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    expected = (
        expected.astype(expected.dtype.newbyteorder("="))
        if not expected.dtype.isnative
        else expected
    )
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.dtype.hasobject or actual.dtype.char in "gGV":
        assert repr(actual.tolist()) == repr(expected.tolist())
    elif actual.tobytes() != expected.tobytes():
        np.testing.assert_array_equal(actual, expected)
        raise AssertionError("the values are equal, but not their bits")


def assert_holds(array, expected):
    """The slab of a DistArray is its part of `expected`, in C order."""
    assert array.shape == expected.shape
    assert array.local.flags.c_contiguous
    assert_same(array.local, expected[(*array.region, ...)])


def orthogonal(array, select):
    """``array[select]`` with each item applied to its own axis, by NumPy alone."""
    items = list(select) if isinstance(select, tuple) else [select]
    at = next((n for n, item in enumerate(items) if item is Ellipsis), None)
    if at is not None:
        items[at : at + 1] = [slice(None)] * (array.ndim - len(items) + 1)
    for axis in reversed(range(len(items))):
        array = np.asarray(array[(slice(None),) * axis + (items[axis],)])
    return array


def snapshot(path):
    """The bytes of a file, or of every file in a folder."""
    path = Path(path)
    if path.is_dir():
        return {str(p.relative_to(path)): p.read_bytes() for p in path.rglob("*") if p.is_file()}
    return path.read_bytes()
