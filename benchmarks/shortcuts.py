"""What each special fast path and process-wide cache gains, found by switching it off.

A shortcut is screened on every workload that reaches it, and then raced where it gained most. One
that gains under a tenth even there should be deleted. SLABIO_BENCH_SHORTCUTS may hold a regular
expression that picks some by name.
"""

import importlib
import os
import pkgutil
import re
import sys
import time
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial, wraps
from unittest import mock

import slabio
from benchmarks.harness import Row, race
from benchmarks.server import serving
from benchmarks.workloads import workloads
from slabio.lru import LRU


class Forgetful(dict):
    """It denies having any key, but still serves a caller that has just stored one."""

    def __contains__(self, key):
        return False

    def get(self, key, default=None):
        return default


class Emptied(list):
    def pop(self):
        raise IndexError


def nothing(*_):
    return None


SWITCHES = {
    "small variables in one write": {"engine.collective.schedule:_SMALL": 0},
    "the paused session of an append": {"saving.driver:_MOST_VARIABLES": -1},
    "a writer's last items": {"saving.signature:_traits_of": nothing},
    "equal headers": {"engine.storage.header_cache:LastInspection.recall": nothing},
    "the template of a series": {
        "file_formats.hdf5.inspection:_Hdf5Inspection.template": nothing,
        "file_formats.hdf5.template:Template.catalog_of": nothing,
    },
    "spare buffers": {"engine.threads:_spare": Emptied()},
    "chunks coded in place": {"engine.chunked.chunks:ChunkCodec._is_stored_form": nothing},
    "writing from the caller's array": {"engine.strided.sink:RawSink._stored_bytes": nothing},
    "converting on threads": {"views.mapped:_tiles_for_threads": nothing},
    "the C routine of copies": {"engine.native.kernels:_copy_compiled": nothing},
    "the C routine of filters": {"engine.native.kernels:run_filter": lambda *_: []},
    "the C routine of small files": {"engine.storage.folders:compiled": False},
    "the C routine of small reads": {"engine.readcache.plans:compiled": False},
    "writeback before a commit": {"engine.storage.output:start_writeback": nothing},
    "combined writes of metadata": {"file_formats.hdf5.editor:Overlay.combine_writes": nothing},
    "the C routine of CSV": {"file_formats.csv.routines:compiled": None},
    "indexes of shards": {"file_formats.zarr.source:HeldObjects._read_index": nothing},
    "clients of stores": {"engine.storage.remote:_clients": LRU(0)},
    "blocks of remote metadata": {"engine.storage.remote:find": nothing},
    "types of a cache's datasets": {"cache.layout:_memory_types": Forgetful()},
}
"""By name, what is replaced with what."""
ONCE_ONLY = {"_borrow", "plugins", "_is_subprocess"}
"""Memoised functions that must not run twice, whatever that would cost."""
TOGETHER = dict.fromkeys(
    ["_coordinates", "_decoding", "_data_among"],
    "what the files of a series share",
)
"""Memoised functions that make one shortcut: together they spare each file the same work."""


def memoised():
    """A switch for each function behind `functools.cache`, in every module that has imported it."""
    skipped = "heat", "gemseo_plugin", "__main__", "parallel.", "dtensors"
    for module in pkgutil.walk_packages(slabio.__path__, "slabio."):
        if not module.name.removeprefix("slabio.").startswith(skipped):
            importlib.import_module(module.name)
    found = {}
    for path, module in list(sys.modules.items()):
        for name, value in vars(module).items() if path.startswith("slabio.") else ():
            if hasattr(value, "cache_clear") and name not in ONCE_ONLY:
                found.setdefault(value, {})[f"{path[7:]}:{name}"] = lru_cache(0)(value.__wrapped__)
    return found


@contextmanager
def switched_off(switch):
    with ExitStack() as stack:
        for target, value in switch.items():
            owner, _, name = f"slabio.{target}".replace(":", ".").rpartition(".")
            stack.enter_context(mock.patch.object(pkgutil.resolve_name(owner), name, value))
        yield


def without(switch, job):
    with switched_off(switch):
        job()


def reaches(switch, job):
    """Whether the job calls one of the switch's functions. Other switches always count."""
    calls = []

    def noting(function):
        return wraps(function)(lambda *args, **kw: calls.append(1) or function(*args, **kw))

    if not all(map(callable, switch.values())):
        return True
    without({target: noting(value) for target, value in switch.items()}, job)
    return bool(calls)


def gain(switch, job, before):
    def seconds(work):
        before()
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    turns = [(seconds(partial(without, switch, job)), seconds(job)) for _ in range(3)]
    slow, fast = map(min, zip(*turns, strict=True))
    return slow / fast


def rows(folder):
    functions = memoised()
    switches = dict(SWITCHES)
    for function, switch in functions.items():
        name = TOGETHER.get(function.__name__, f"`{function.__module__[7:]}.{function.__name__}`")
        switches.setdefault(name, {}).update(switch)

    def forget():
        for function in functions:
            function.cache_clear()

    with serving(folder) as server:
        jobs = workloads(folder, server.url)
        for name, switch in switches.items():
            if re.search(os.environ.get("SLABIO_BENCH_SHORTCUTS", ""), name):
                yield best_row(name, switch, jobs, forget)


def best_row(name, switch, jobs, forget):
    gains = {job: gain(switch, work, forget) for job, work in jobs.items() if reaches(switch, work)}
    finals = [
        race(
            f"Shortcut: {name}",
            jobs[job],
            {"without it": partial(without, switch, jobs[job])},
            check=bool,
            before=forget,
            note=f"in {job}, the best of {len(gains)} workloads",
            turns=7,
        )
        for job in sorted(gains, key=gains.get)[-4:]
    ]
    unreached = Row(f"Shortcut: {name}", note="no workload reaches it")
    return max(finals, key=lambda row: row.ratio, default=unreached)
