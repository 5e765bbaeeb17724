"""``striping.py FOLDER``: write in several ways, and print what the ranks did to the files."""

import json
import os
import sys
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
from mpi4py import MPI

import slabio
from slabio.engine.collective import stripes as relay
from slabio.engine.storage.output import OutputFile
from slabio.parallel.comm import team_of

CALLS = "agreements", "exchanges", "broadcast"
seen = defaultdict(list)


class Counting(MPI.Intracomm):
    def Ibcast(self, data, root=0):
        seen["broadcast"].append(memoryview(data).nbytes)
        return super().Ibcast(data, root)

    def Iallreduce(self, *arguments):
        seen["agreements"].append(1)
        return super().Iallreduce(*arguments)

    def Ialltoall(self, *arguments):
        seen["exchanges"].append(1)
        return super().Ialltoall(*arguments)

    def Ialltoallv(self, *arguments):
        seen["exchanges"].append(1)
        return super().Ialltoallv(*arguments)

    def Idup(self, info=None):
        return Counting(self.Dup()), MPI.Request()


def watch(owner, name, key, note):
    function = getattr(owner, name)

    def watched(*arguments, **options):
        seen[key] += note(*arguments)
        return function(*arguments, **options)

    setattr(owner, name, watched)


def stripes(file, view, offset):
    return range(offset // STRIPE, -(-(offset + len(view)) // STRIPE)) if len(view) else ()


@contextmanager
def counting(name):
    seen.clear()
    yield
    ranks = MPI.COMM_WORLD.gather(dict(seen))
    if not MPI.COMM_WORLD.rank:
        writers = defaultdict(set)
        for rank, found in enumerate(ranks):
            for stripe in found.get("stripes", ()):
                writers[stripe].add(rank)
        report[name] = {
            key: [rank for rank, found in enumerate(ranks) if found.get(key)]
            for key in ("opens", "opens to write", "syncs")
        } | {
            "stripes": len(writers),
            "shared stripes": sum(len(some) > 1 for some in writers.values()),
            "broadcast": sum(ranks[0].get("broadcast", ())),
            "agreements": len(ranks[0]["agreements"]),
            "calls": sum(len(ranks[0].get(key, ())) for key in CALLS),
        }


folder, report = Path(sys.argv[1]), {}
STRIPE = 2**20
watch(OutputFile, "_write", "stripes", stripes)
watch(os, "open", "opens", lambda path, *_: [1] * str(path).startswith(str(folder)))
watch(os, "open", "opens to write", lambda path, flags, *_: [1] * bool(flags & os.O_RDWR))
watch(os, "fsync", "syncs", lambda _: [1])
whole = np.random.default_rng(0).random((1024, 4096))
grid = slabio.Layout(
    whole.shape, split=(0, 1), dims=("y", "x"), comm=Counting(MPI.COMM_WORLD.Dup())
)
field = slabio.distribute(whole, (0, 1), dims=("y", "x"), comm=grid.comm)
small = slabio.distribute(whole[:128, :256], (0, 1), dims=("y", "x"), comm=grid.comm)
report["hosts"] = team_of(grid.comm).hosts

with counting("gzip"):
    slabio.save(field, folder / "gzip.h5", "v", compression="gzip")
with counting("contiguous"):
    slabio.save(field, folder / "contiguous.h5", "v")
for count in (2, 20):
    with counting(f"{count} variables"):
        slabio.save(
            {f"v{n}": small for n in range(count)}, folder / f"{count}.nc", compression="gzip"
        )
with slabio.Writer(folder / "run.nc", compression="gzip", flush_every=1, comm=grid.comm) as out:
    for step in range(3):
        with counting("commit"):
            out.write({f"v{n}": small for n in range(20)}, at=step)
with slabio.Writer(folder / "long.nc", compression="gzip", flush_every=9, comm=grid.comm) as out:
    for step in range(3):
        with counting("step"):
            out.write({"v": field}, at=step)
relay.ROUND_BYTES = 2**20  # The writers take their stripes in several turns.
slabio.save(field, folder / "turns.h5", "v")
if not MPI.COMM_WORLD.rank:
    for name in ("turns.h5", "gzip.h5", "contiguous.h5", "run.nc"):
        with h5py.File(folder / name) as file:
            stored = file["v19"][2] if name == "run.nc" else file["v"][...]
        assert (stored == whole[: len(stored), : stored.shape[1]]).all()
    print(json.dumps(report))
