"""How the cost grows with the data and with the ranks. The tests hold these figures to bounds."""

import json
import shutil
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

import slabio
from benchmarks.harness import MIB, ROOT, SHAPE, Row, field, measure, remove
from slabio.geometry.grid import Grid, outer_of
from slabio.geometry.index import cells_of, whole
from slabio.geometry.owners import owned_units
from slabio.geometry.partition import Partition

STORAGE = {
    "HDF5 gzip": (".h5", {"compression": "gzip", "level": 1, "chunks": (4, 64, 128)}),
    "NPY": (".npy", {}),
    "Zarr": (".zarr", {"chunks": (4, 64, 128)}),
    "PFB": (".pfb", {"topology": (2, 2, 1)}),
}
PLANS = [
    ((10**7 * 100,), (100,), (0,)),
    ((13760, 13760, 13824), (64, 64, 64), (0,)),
    ((13760, 13760, 13824), (64, 64, 64), (0, 1, 2)),
]


def plan(shape, chunks, axes, ranks=4096, rank=1234):
    """What one rank works out for a load and a save. Gives the number of chunks that it owns."""
    partition, grid = Partition.balanced(shape, axes, ranks), Grid.regular(shape, chunks)
    if partition.grid.amplification(grid) > 1.5:
        grid.coarsened(2**20).nth_box(rank)
    else:
        list(grid.overlaps(cells_of(partition.box(rank))))
    units = owned_units(grid, whole(shape), whole(shape), partition, rank).share(0, 1)
    for unit in units:
        list(partition.holders(cells_of(outer_of(unit))))
    return len(units)


@contextmanager
def counting():
    """Counts this rank's bytes read and sent, its opens, and its collective calls."""
    from slabio.parallel import mpi

    counts, wait, swap = Counter(), mpi._wait, mpi.MpiTeam.swap

    def counted_wait(*arguments, **options):
        counts["calls"] += 1
        wait(*arguments, **options)

    def counted_swap(steps, sent, received):
        counts["sent"] += int(sent.sizes.sum())
        swap(steps, sent, received)

    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    before = bytes_read()
    _opens.clear()
    with (
        mock.patch.object(mpi, "_wait", counted_wait),
        mock.patch.object(mpi.MpiTeam, "swap", counted_swap),
    ):
        yield counts
    counts["opens"] = len(_opens)
    counts["read"] = bytes_read() - before


_opens = []


def count_on_ranks(folder, layers, storages):
    """Under mpiexec: print, for each operation, the largest counts of any rank."""
    sys.addaudithook(
        lambda event, args: event == "open" and folder in str(args[0]) and _opens.append(1)
    )
    world, results = slabio.world(), {}
    for storage in storages:
        suffix, options = STORAGE[storage]
        slabio.save(
            slabio.from_local(np.zeros((1, 128, 128))), f"{folder}/warm{suffix}", "v", **options
        )
        slabio.load(f"{folder}/warm{suffix}")
        for axis in (0, 2):
            path = f"{folder}/{world.size}-{layers}-{axis}{suffix}"
            shape = [layers, 256, 256]
            shape[axis] //= world.size
            array = slabio.from_local(np.random.default_rng(world.rank).random(shape), axis)
            verbs = {
                "save": partial(slabio.save, array, path, "v", **options),
                "load": partial(slabio.load, path, split=axis),
            }
            for verb, call in verbs.items():
                with counting() as counts:
                    call()
                everyone = world.mpi.allgather(counts)
                most = {
                    key: max(c[key] for c in everyone) for key in ("read", "sent", "opens", "calls")
                }
                results[f"{storage} {verb} split={axis}"] = most | {"slab": array.local.nbytes}
    if world.rank == 0:
        print(json.dumps(results))


def counts_command(folder, layers, storages):
    return [
        "-c",
        f"from benchmarks.scale import *; count_on_ranks({str(folder)!r}, {layers}, {storages})",
    ]


def _counts(folder, ranks):
    launcher = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    command = [
        launcher,
        "-n",
        str(ranks),
        sys.executable,
        *counts_command(folder, 256, ["HDF5 gzip", "NPY"]),
    ]
    done = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, timeout=900, check=True
    )
    return json.loads(done.stdout)


def rows(folder):
    for shape, chunks, axes in PLANS:
        timing, _ = measure(partial(plan, shape, chunks, axes))
        name = f"Plan 10 million chunks, 4,096 ranks, {len(shape)}-D, split={axes}"
        yield Row(name, timing.seconds, peak=timing.peak, note="bound: 1 s, 200 MiB")
    yield from _indexing(folder)
    yield from _growth(folder)
    counts = {ranks: _counts(folder, ranks) for ranks in (2, 4, 8, 16)}
    for operation in counts[2]:
        found = [result[operation] for result in counts.values()]
        columns = {key: [f"{c[key] / c['slab']:.2f}" for c in found] for key in ("read", "sent")}
        columns |= {key: [str(c[key]) for c in found] for key in ("opens", "calls")}
        note = "; ".join(f"{key} {' / '.join(values)}" for key, values in columns.items())
        yield Row(f"{operation}, 128 MiB on 2 / 4 / 8 / 16 ranks", note=note, counted=True)


def _indexing(folder, count=200_000):
    """The work on HDF5's index of chunks, which rank 0 does alone."""
    from slabio.file_formats.hdf5.sources import ChunkedDataset
    from slabio.file_formats.hdf5.writer import Hdf5Writer

    path, values, spent = folder / "index.h5", np.ones((count // 100, 100)), []

    def clocked(method):
        def call(*arguments):
            start = time.perf_counter()
            result = method(*arguments)
            spent.append(time.perf_counter() - start)
            return result

        return call

    for name, owner, method, work in [
        ("Enter", Hdf5Writer, "reserve", partial(slabio.save, values, path, "v", chunks=1)),
        ("List", ChunkedDataset, "list_chunks", partial(slabio.load, path)),
    ]:
        spent.clear()
        with mock.patch.object(owner, method, clocked(getattr(owner, method))):
            work()
        note = f"{sum(spent) / count * 1e6:.1f} µs a chunk"
        yield Row(f"{name} {count:,} chunks of HDF5's index", sum(spent), note=note)


def _growth(folder):
    usual = field()
    large = np.tile(usual, (10, 1, 1))
    for storage, (suffix, options) in STORAGE.items():
        path, timings = folder / f"growth{suffix}", {}
        options = {key: value for key, value in options.items() if key != "chunks"}
        for values in (usual, large) * 3:
            remove(path)
            verbs = {
                "save": partial(slabio.save, values, path, "v", **options),
                "load": partial(slabio.load, path),
            }
            for verb, work in verbs.items():
                timing = measure(work, warmed=2 * values.nbytes)[0]
                timings.setdefault((verb, len(values)), []).append(timing)
        timings = {key: sorted(runs, key=lambda t: t.seconds)[1] for key, runs in timings.items()}
        remove(path)
        for verb in ("save", "load"):
            small, big = timings[verb, SHAPE[0]], timings[verb, len(large)]
            factor, peak = big.seconds / small.seconds, small.peak / MIB
            note = f"{factor:.1f} times the time of 256 MiB, whose peak is {peak:.0f} MiB"
            yield Row(
                f"{storage}: {verb} ten times the data",
                big.seconds,
                nbytes=large.nbytes,
                peak=big.peak,
                note=note,
            )
