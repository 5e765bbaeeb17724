"""Timing slabio beside its peers: in one run, in turns, on the same cores.

A benchmark module has a function ``rows(folder)`` that yields `Row` objects, mostly from `race`.
"""

import ctypes
import gc
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
TURNS = int(os.environ.get("SLABIO_BENCH_TURNS", "5"))
MIB = 2**20
SHAPE = (130, 500, 516)
"""256 MiB of float64, which no power of two divides."""


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak: int | None = None
    """The growth of the resident memory, in bytes; with several ranks, the largest."""


@dataclass(frozen=True)
class Row:
    name: str
    seconds: float | None = None
    """slabio's median. None marks a row that was skipped, and `note` says why."""
    peer: str = ""
    """The fastest of the peers."""
    ratio: float | None = None
    """The median over the turns of that peer's time divided by slabio's."""
    nbytes: int | None = None
    peak: int | None = None
    share: float | None = None
    """The time of the limit (the codec alone, or bare system calls) divided by slabio's."""
    note: str = ""
    counted: bool = False
    """The row has counts in its note, and no time."""


def field(shape=SHAPE, dtype="f8", seed=0):
    """Smooth, noisy data: waves, and noise at a thousandth of their height, kept to 24 bits."""
    random = np.random.default_rng(seed)
    values = random.standard_normal(shape, np.float32) * np.float32(0.01)
    for axis, n in enumerate(shape):
        wave = 10 * np.sin(np.linspace(0, 3 + axis, n, dtype=np.float32))
        values += wave.reshape([-1] + [1] * (len(shape) - axis - 1))
    return (values + np.float32(280)).astype(dtype)


def precise_field(shape=SHAPE, seed=0):
    """The waves and noise of `field` with every bit of float64, as a simulation writes them."""
    values = np.random.default_rng(seed).normal(280, 0.01, shape)
    for axis, n in enumerate(shape):
        wave = 10 * np.sin(np.linspace(0, 3 + axis, n))
        values += wave.reshape([-1] + [1] * (len(shape) - axis - 1))
    return values


def _memory(key):
    for line in Path("/proc/self/status").read_text().splitlines():
        if line.startswith(key):
            return int(line.split()[1]) * 1024


def measure(work, ready=lambda: None, warmed=512 * MIB):
    """The `Timing` of one call, and its result."""
    gc.collect()
    linux = sys.platform == "linux"
    if linux:
        # Memory that the C library has kept from an earlier row would cost no page faults.
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
        # A virtual machine hands idle pages back to its host, and their next use costs far more.
        np.empty(warmed, np.uint8)[::4096] = 1
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = _memory("VmRSS")
    ready()
    start = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - start
    return Timing(seconds, _memory("VmHWM") - before if linux else None), result


def race(
    name,
    ours,
    peers,
    *,
    check,
    before=None,
    nbytes=None,
    limit=None,
    note="",
    turns=None,
    lists_peers=False,
):
    """Run `ours` and each of the `peers` (by label) in turns, after one turn that is not counted.

    ``before()`` runs before every call, and ``check(result)`` after each contender's first; both
    are off the clock. A contender that times itself, as `elsewhere` does, returns a `Timing`.
    `limit` does only what no implementation can avoid. `note` may be a function. With
    `lists_peers`, the note gives the ratios to the slower peers too.
    """
    contenders = {"slabio": ours, **peers, **({"limit": limit} if limit else {})}
    timings = {label: [] for label in contenders}
    for turn in range((turns or TURNS) + 1):
        order = list(contenders.items())
        for label, work in order[::-1] if turn % 2 else order:
            if before:
                before()
            timing, result = measure(work)
            if turn:
                timings[label].append(result if isinstance(result, Timing) else timing)
            elif label != "limit":
                check(result)
            del result
    mine = timings["slabio"]

    def ratio(label):
        return statistics.median(
            t.seconds / m.seconds for t, m in zip(timings[label], mine, strict=True)
        )

    peer = min(peers, key=ratio)
    others = [f"{ratio(label):.3g}× {label}" for label in peers if lists_peers and label != peer]
    peaks = [timing.peak for timing in mine if timing.peak is not None]
    return Row(
        name,
        statistics.median(timing.seconds for timing in mine),
        peer,
        ratio(peer),
        nbytes,
        max(peaks, default=None),
        ratio("limit") if limit else None,
        "; ".join(filter(None, [*others, note() if callable(note) else note])),
    )


def elsewhere(task: str, *arguments, ranks=1, python=sys.executable) -> Callable[[], Timing]:
    """A contender that runs in processes of its own, under mpiexec or in another environment.

    `task` is ``"module:function"``. On every rank, ``function(*arguments)`` prepares and returns
    ``(work, check)`` or ``(work, check, before)``; see worker.py. Arguments travel as JSON.
    """

    def run():
        launcher = shutil.which("mpiexec", path=os.path.dirname(python)) or "mpiexec"
        command = [launcher, "-n", str(ranks)] if ranks > 1 else []
        command += [python, "-m", "benchmarks.worker", task, json.dumps(arguments, default=str)]
        done = subprocess.run(
            command, cwd=ROOT, capture_output=True, text=True, timeout=900, stdin=subprocess.DEVNULL
        )
        if done.returncode:
            raise RuntimeError(f"{task} failed:\n{done.stdout}\n{done.stderr}")
        return Timing(*json.loads(done.stdout.splitlines()[-1]))

    return run


def remove(*paths):
    """So that every write goes to a fresh path, and no contender pays for another's files."""
    for path in map(Path, paths):
        if path.is_dir():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)


def evict(path):
    """Drop a file, or every file of a folder, from the page cache."""
    path = Path(path)
    os.sync()
    for file in path.rglob("*") if path.is_dir() else [path]:
        if file.is_file():
            with open(file, "rb") as stream:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def equal_to(expected):
    def check(result):
        if not np.array_equal(result, expected):
            raise AssertionError("a contender gave wrong values")

    return check
