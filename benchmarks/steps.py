"""A solver's loop: 12 fields of float32 a step, beside peers that hold their file open.

Both sides of a row sync alike, unless its note says otherwise. The rows on two ranks need
SLABIO_PHDF5_PYTHON, as those of parallel.py do, with ADIOS2 on MPI in that environment.
"""

import os
import statistics
import time
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks import step_writers as writers
from benchmarks.harness import Row, elsewhere, measure, race, remove
from benchmarks.step_writers import FIELDS, Run, Swarm

PEERS = {
    "netCDF4": (".nc", writers.with_netcdf4),
    "h5py": (".h5", writers.with_h5py),
    "zarr-python": (".zarr", writers.with_zarr),
    "ADIOS2": (".bp", writers.with_adios2),
}
RIVALS = {
    "netCDF": (".nc", ["netCDF4", "ADIOS2"]),
    "HDF5": (".h5", ["h5py"]),
    "Zarr": (".zarr", ["zarr-python", "ADIOS2"]),
}
SIZES = {128: 100, 1024: 8}
"""The edge of a field, and the number of steps."""


def in_bulk(run, **options):
    """All steps in one `save`, from arrays that are ready."""
    import slabio

    blocks = [[values.copy() for values in run.fields.values()] for _ in run.advance()]
    labels = {"dims": ("time", "y", "x"), "comm": run.comm}
    data = {
        name: slabio.from_local(np.stack(steps), "y", **labels)
        for name, steps in zip(run.fields, zip(*blocks, strict=True), strict=True)
    }
    return partial(slabio.save, data, run.path, chunks={"time": 1, "y": 256}, **options)


def contender(library, path, size, steps, sync, comm=None):
    """The work, its check, and what goes before it. With `comm`, it is a task of `elsewhere`."""
    if comm:
        from mpi4py.MPI import COMM_WORLD as comm
    run = Run(Path(path), size, steps, comm or None, sync)
    gzip = {"compression": "gzip", "chunks": {"time": 1, "y": 256}}
    if library == "bulk":
        return in_bulk(run, compression="gzip"), run.check, partial(remove, path)
    work = {
        "slabio": partial(writers.with_slabio, compression="none"),
        "gzip": partial(writers.with_slabio, **gzip),
        "appends": writers.with_appends,
        "bare": writers.bare,
        **{label: write for label, (_, write) in PEERS.items()},
    }[library]
    return partial(work, run), bool if library == "bare" else run.check, partial(remove, path)


def swarm_contender(library, path, size, steps):
    """`contender` for particles, in one process. layouts.py has them on two ranks."""
    run = Swarm(Path(path), size, steps)
    work = {
        "ragged": writers.swarm_with_slabio,
        "appends": partial(writers.swarm_with_slabio, ragged=False),
        "h5py": writers.swarm_with_h5py,
        "ADIOS2": writers.swarm_with_adios2,
        "bare": writers.bare_swarm,
    }[library]
    return partial(work, run), bool if library == "bare" else run.check, partial(remove, path)


def alone(*arguments, make=contender):
    work, check, before = make(*arguments)

    def timed():
        before()
        timing, _ = measure(work)
        check(None)
        before()
        return timing

    return timed


def steps_row(folder, name, ours, suffix, peers, size, sync, ranks=1, steps=None, note=""):
    steps = steps or SIZES[size]

    def of(library, suffix):
        arguments = library, folder / f"run{suffix}", size, steps, sync
        if ranks == 1:
            return alone(*arguments)
        python = {"python": os.environ["SLABIO_PHDF5_PYTHON"]} if library in PEERS else {}
        return elsewhere("benchmarks.steps:contender", *arguments, True, ranks=ranks, **python)

    return race(
        name,
        of(ours, suffix),
        {label: of(label, PEERS[label][0] if label in PEERS else suffix) for label in peers},
        check=bool,  # Each contender checks its own file.
        limit=of("bare", ".bare") if ours == "slabio" and sync != "every step" else None,
        nbytes=FIELDS * size**2 * 4 * steps,
        note=note,
        lists_peers=True,
        turns=3 if ranks > 1 else None,
    )


def swarm_row(folder, name, ours, peers, size, steps):
    def of(library, suffix):
        return alone(library, folder / f"swarm{suffix}", size, steps, make=swarm_contender)

    return race(
        name,
        of(ours, ".h5"),
        {label: of(label, PEERS[label][0]) for label in peers},
        check=bool,
        limit=of("bare", ".bare"),
        nbytes=7 * 8 * size * steps,
        lists_peers=True,
    )


def blocking_row(folder, call):
    """The solver computes on one core between its calls, so the other is free to write."""
    import slabio

    run, blocked, copying = Run(folder / "background.nc", 1024, 12), [], []
    with slabio.Writer(run.path, mode="w", background=True, durable=False) as out:
        for step in run.advance():
            start = time.perf_counter()
            if call == "save_async":
                saving = slabio.save_async(run.fields, folder / f"checkpoint{step}.nc")
            else:
                out.write(run.fields, at=step)
            blocked.append(time.perf_counter() - start)
            saving.wait() if call == "save_async" else time.sleep(0.1)
            start = time.perf_counter()
            copies = [values.copy() for values in run.fields.values()]
            copying.append(time.perf_counter() - start)
            del copies
    seconds = statistics.median(blocked[2:])
    note = f"{seconds / statistics.median(copying[2:]):.2f} times a copy of the data"
    return Row(f"Time that {call} blocks, 12 fields of 1024²", seconds, note=note)


def growth_row(folder, suffix):
    """A long run and a new one take turns of 100 steps, each of which has one flush."""
    import slabio

    def turn(out, run, steps, count=100):
        start = time.perf_counter()
        for step in islice(steps, count):
            out.write(run.fields, at=step)
        return (time.perf_counter() - start) / count

    # With a chunk for each step, removing a Zarr store's files would take minutes.
    options = {"compression": "none", "chunks": {"time": 20} if suffix == ".zarr" else None}
    writer = partial(slabio.Writer, mode="w", durable=False, flush_every=100, **options)
    long, new = Run(folder / f"long{suffix}", 32, 10_510), Run(folder / f"new{suffix}", 32, 1010)
    with writer(long.path) as far, writer(new.path) as near:
        late = partial(turn, far, long, long.advance())
        early = partial(turn, near, new, new.advance())
        late(9510)
        early(10)
        turns = [(late(), early()) for _ in range(10)]
    remove(long.path)
    remove(new.path)
    name = f"A step of 12 fields of 32² in {suffix}, near step 10,000"
    note = f"{statistics.median(a / b for a, b in turns):.2f} times the cost from step 10 on"
    return Row(name, statistics.median(seconds for seconds, _ in turns), note=note)


def rows(folder):
    row = partial(steps_row, folder)
    has_mpi = os.path.exists(os.environ.get("SLABIO_PHDF5_PYTHON", ""))
    for size in SIZES:
        for format, (suffix, peers) in RIVALS.items():
            name = f"{format}, steps of {size}²"
            yield row(name, "slabio", suffix, peers, size, "never")
            if format == "netCDF":
                yield row(f"{name}, synced at the end", "slabio", suffix, peers, size, "at the end")
            if has_mpi:
                on_mpi = [peer for peer in peers if peer != "zarr-python"]
                yield row(f"{name}, 2 ranks", "slabio", suffix, on_mpi, size, "never", 2)
    for format, (suffix, _) in RIVALS.items():
        name = f"{format} gzip, steps of 1024², 2 ranks"
        yield replace(row(name, "gzip", suffix, ["bulk"], 1024, "never", 2), peer="one bulk save")
    for format, (suffix, _) in RIVALS.items():
        name = f"{format}, steps of 128², flush_every=1"
        yield row(name, "slabio", suffix, ["netCDF4"], 128, "every step", steps=50)
        name, note = f"{format}, save(append=) in a loop", "only slabio syncs"
        yield row(name, "appends", suffix, ["netCDF4"], 128, "never", steps=50, note=note)
    for size, steps in ((10_000, 200), (1_000_000, 6)):
        name = f"HDF5, appends of about {size:,} cells to 7 fields"
        yield swarm_row(folder, name, "appends", ["h5py"], size, steps)
    name = "HDF5, ragged steps of about a million particles"
    yield swarm_row(folder, name, "ragged", ["h5py", "ADIOS2"], 1_000_000, 6)
    for call in ("a background write", "save_async"):
        yield blocking_row(folder, call)
    for suffix in (".nc", ".zarr"):
        yield growth_row(folder, suffix)
