"""The decompositions of real models on two ranks: many boxes a rank, meshes, halos and particles.

The peers need SLABIO_PHDF5_PYTHON, as those of steps.py do. This module also runs in that
environment, so each library is imported where it is used. Nobody syncs. What a program works out
once, such as a layout or a peer's lists of cells to send, is off the clock.

Starting MPI takes longer than most rows, so a turn is one launch for each environment, which times
all of its contenders.
"""

import json
import os
import shutil
import subprocess
import sys
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import harness, worker
from benchmarks.harness import ROOT, TURNS, Row, Timing, equal_to, race, remove
from benchmarks.step_writers import FIELDS, READERS

RANKS, BOXES_A_RANK = 2, 64
MESH_CELLS = 2**22
PARTICLES, PARTICLE_STEPS = 2**20, 6
precise_field = cache(harness.precise_field)


def world():
    from mpi4py import MPI

    return MPI.COMM_WORLD


def boxes_task(library, path, size, steps, gzip):
    """Boxes of a square grid are dealt at random, so half of the cells are far from their rank."""
    comm, path = world(), Path(path)
    height, width = size // 8, size // 16
    boxes = [
        (slice(y, y + height), slice(x, x + width))
        for y in range(0, size, height)
        for x in range(0, size, width)
    ]
    numbers = np.random.default_rng(0).permutation(RANKS * BOXES_A_RANK)[comm.rank :: comm.size]
    boxes, whole = [boxes[n] for n in sorted(numbers)], precise_field((FIELDS, size, size))
    fields = {f"v{n}": [v[box].astype("f4") for box in boxes] for n, v in enumerate(whole)}
    writer = {"slabio": slabio_boxes, "netCDF4": netcdf4_boxes, "ADIOS2": adios2_boxes}[library]

    def check(_):
        found = READERS[path.suffix](path, f"v{FIELDS - 1}")
        equal_to(np.stack([whole[-1].astype("f4")] * steps))(found)

    return writer(path, size, boxes, fields, steps, gzip), check, partial(remove, path)


def slabio_boxes(path, size, boxes, fields, steps, gzip):
    import slabio

    layout = slabio.Layout((size, size), boxes, dims=("y", "x"))

    def work():
        with slabio.Writer(path, compression="gzip" if gzip else "none", durable=False) as out:
            for step in range(steps):
                out.write(layout.wrap(fields), at=float(step))

    return work


def netcdf4_boxes(path, size, boxes, fields, steps, gzip):
    """A box is a chunk. The final length is given, so that only gzip needs collective writes."""
    import netCDF4

    options = {"chunksizes": (1, *fields["v0"][0].shape), "zlib": gzip, "complevel": 1}

    def work():
        with netCDF4.Dataset(path, "w", parallel=True, comm=world()) as file:
            file.set_fill_off()
            dims = [file.createDimension(*d) for d in (("time", steps), ("y", size), ("x", size))]
            time = file.createVariable("time", "f8", dims[:1])
            stored = [file.createVariable(name, "f4", dims, **options) for name in fields]
            file.set_auto_maskandscale(False)
            for variable in stored:
                variable.set_collective(gzip)
            for step in range(steps):
                time[step] = step
                for variable, blocks in zip(stored, fields.values(), strict=True):
                    for (y, x), block in zip(boxes, blocks, strict=True):
                        variable[step, y, x] = block

    return work


def adios2_boxes(path, size, boxes, fields, steps, gzip):
    """Variables are defined once and puts are deferred, which spares a lookup and a copy."""
    import adios2

    first = fields["v0"][0]
    selections = [([y.start, x.start], list(first.shape)) for y, x in boxes]

    def work():
        with adios2.Stream(str(path), "w", world()) as stream:
            define, put = stream.io.define_variable, stream.engine.put
            stored = [define(name, first, [size, size], *selections[0]) for name in fields]
            for step in range(steps):
                stream.begin_step()
                stream.write("time", float(step))
                for variable, blocks in zip(stored, fields.values(), strict=True):
                    for selection, block in zip(selections, blocks, strict=True):
                        variable.set_selection(selection)
                        put(variable, block)
                stream.end_step()

    return work


@cache
class Mesh:
    """Cells that are dealt to the ranks at random, and the lists by which a peer exchanges them."""

    def __init__(self, levels):
        self.comm = comm = world()
        cells = MESH_CELLS // levels
        self.whole = precise_field((cells, levels) if levels > 1 else (cells,))
        self.ids = np.random.default_rng(0).permutation(cells)[comm.rank :: comm.size].copy()
        self.block, each = self.whole[self.ids], cells // comm.size
        self.rows = slice(each * comm.rank, each * (comm.rank + 1))
        self.order = np.argsort(self.ids // each, kind="stable")
        self.back, counts = np.argsort(self.order), np.bincount(self.ids // each)
        asked = comm.alltoall(np.split(self.ids[self.order] % each, np.cumsum(counts)[:-1]))
        self.asked = np.concatenate(asked)
        self.counts, self.asked_counts = counts * levels, [len(a) * levels for a in asked]

    def layout(self):
        import slabio

        return slabio.Layout(self.whole.shape, {0: self.ids})


def mesh_load_task(library, path, levels):
    import h5py

    mesh = Mesh(levels)
    if mesh.comm.rank == 0:
        with h5py.File(path, "w") as file:
            file["v"] = mesh.whole

    def read_all():
        with h5py.File(path) as file:
            return file["v"][...].take(mesh.ids, 0)

    def exchange():
        with h5py.File(path) as file:
            sent, received = file["v"][mesh.rows].take(mesh.asked, 0), np.empty_like(mesh.block)
        mesh.comm.Alltoallv([sent, mesh.asked_counts], [received, mesh.counts])
        return received.take(mesh.back, 0)

    if library == "slabio":
        return partial(mesh.layout().load, path, "v"), equal_to(mesh.block)
    return read_all if "all" in library else exchange, equal_to(mesh.block)


def mesh_save_task(library, path, levels):
    import h5py

    mesh = Mesh(levels)

    def exchange():
        sent, (received, slab) = mesh.block.take(mesh.order, 0), np.empty((2, *mesh.block.shape))
        mesh.comm.Alltoallv([sent, mesh.counts], [received, mesh.asked_counts])
        slab[mesh.asked] = received
        with h5py.File(path, "w", driver="mpio", comm=mesh.comm) as file:
            file.create_dataset("v", mesh.whole.shape, "f8")[mesh.rows] = slab

    def check(_):
        equal_to(mesh.whole)(READERS[".h5"](path, "v"))

    if library != "slabio":
        return exchange, check, partial(remove, path)
    import slabio

    layout = mesh.layout()
    return lambda: slabio.save(layout.wrap(mesh.block), path, "v"), check, partial(remove, path)


def halo_task(library, path, axis):
    """Two ghost cells along a periodic axis, which the ranks divide."""
    import h5py

    comm, whole = world(), precise_field((32, 512, 512))
    if comm.rank == 0:
        with h5py.File(path, "w") as file:
            file["v"] = whole
    length, before = whole.shape[axis], (slice(None),) * axis
    start, stop = (length * rank // comm.size for rank in (comm.rank, comm.rank + 1))
    expected = whole.take(np.arange(start - 2, stop + 2), axis, mode="wrap")

    def read_and_exchange():
        block = np.empty_like(expected)
        with h5py.File(path) as file:
            file["v"].read_direct(block, (*before, slice(start, stop)), (*before, slice(2, -2)))
        sides = (1, slice(-4, -2), slice(2)), (-1, slice(2, 4), slice(-2, None))
        for shift, edge, ghosts in sides:
            cells = block[(*before, edge)].copy()
            target, source = (comm.rank + shift) % comm.size, (comm.rank - shift) % comm.size
            comm.Sendrecv_replace(cells, target, source=source)
            block[(*before, ghosts)] = cells
        return block

    if library != "slabio":
        return read_and_exchange, equal_to(expected)
    import slabio

    layout = slabio.Layout(whole.shape, split=axis, halo={axis: 2}, periodic=axis)
    return partial(layout.load, path, "v"), equal_to(expected)


def particles_task(library, path):
    """Six floats and a number for each particle. Every step has fewer than the one before."""
    comm, path = world(), Path(path)
    most = PARTICLES // comm.size
    fields = dict(zip("xyzuvw", precise_field((6, most)), strict=True), id=np.arange(most))
    counts = [most - 1000 * step - comm.rank for step in range(PARTICLE_STEPS)]
    steps = [{name: values[:count] for name, values in fields.items()} for count in counts]

    def share(step):
        each = comm.allgather(len(step["id"]))
        return sum(each[: comm.rank]), sum(each)

    def with_slabio():
        import slabio

        with slabio.Writer(path, ragged="particle", compression="none", durable=False) as out:
            for time, step in enumerate(steps):
                arrays = {n: slabio.from_local(v, dims=["particle"]) for n, v in step.items()}
                out.write(arrays, at=float(time))

    def with_h5py():
        import h5py

        options = {"maxshape": (None,), "chunks": (2**17,), "fill_time": "never"}
        with h5py.File(path, "w", driver="mpio", comm=comm) as file:
            stored = [file.create_dataset(n, (0,), v.dtype, **options) for n, v in fields.items()]
            totals, length = file.create_dataset("count", (len(steps),), "i8"), 0
            for time, step in enumerate(steps):
                start, total = share(step)
                totals[time] = total
                for dataset, values in zip(stored, step.values(), strict=True):
                    dataset.resize(length + total, 0)
                    dataset[length + start : length + start + len(values)] = values
                length += total

    def with_adios2():
        import adios2

        with adios2.Stream(str(path), "w", comm) as stream:
            stored = [stream.io.define_variable(n, v, [1], [0], [1]) for n, v in fields.items()]
            for step in steps:
                start, total = share(step)
                stream.begin_step()
                for variable, values in zip(stored, step.values(), strict=True):
                    variable.set_shape([total])
                    variable.set_selection(([start], [len(values)]))
                    stream.engine.put(variable, values)
                stream.end_step()

    def bare():
        descriptor, length = os.open(path, os.O_WRONLY | os.O_CREAT), 0
        for step in steps:
            start, total = share(step)
            for values in step.values():
                os.pwrite(descriptor, values, 8 * (length + start))
                length += total
        os.close(descriptor)

    def check(_):
        if library == "ADIOS2":
            import adios2

            with adios2.Stream(str(path), "r") as stream:
                found = np.concatenate([stream.read("w") for _ in stream.steps()])
        else:
            found = READERS[".h5"](path, "w")
        shares = (comm.allgather(step["w"]) for step in steps)
        equal_to(np.concatenate([values for share in shares for values in share]))(found)

    work = {"slabio": with_slabio, "h5py": with_h5py, "ADIOS2": with_adios2, "bare": bare}[library]
    return work, bool if library == "bare" else check, partial(remove, path)


class Race(NamedTuple):
    name: str
    task: object
    arguments: tuple
    peers: list
    nbytes: int
    suffix: str = ".h5"
    limit: str | None = None


def races():
    for size, steps, gzip in ((256, 24, False), (1024, 6, False), (512, 4, True)):
        name = f"netCDF{' gzip' * gzip}, steps of {size}² from {BOXES_A_RANK} boxes a rank"
        peers, nbytes = ["netCDF4", "ADIOS2"][: 2 - gzip], FIELDS * size**2 * 4 * steps
        yield Race(name, boxes_task, (size, steps, gzip), peers, nbytes, ".nc")
    name, nbytes = "Steps of a million particles, 7 fields", PARTICLES * PARTICLE_STEPS * 56
    yield Race(name, particles_task, (), ["h5py", "ADIOS2"], nbytes, ".nc", "bare")
    peers, nbytes = ["h5py with mpi4py", "h5py, reading all"], MESH_CELLS * 8
    yield Race("Load scattered cells of a mesh", mesh_load_task, (1,), peers, nbytes)
    yield Race("Save scattered cells of a mesh", mesh_save_task, (1,), peers[:1], nbytes)
    yield Race("Load scattered columns of 16 levels", mesh_load_task, (16,), peers, nbytes)
    for dim, axis in (("y", 1), ("x", 2)):
        yield Race(f"Load with halos along {dim}", halo_task, (axis,), peers[:1], 2**26)


def contenders(of_peers):
    for one in races():
        for library in one.peers if of_peers else filter(None, ["slabio", one.limit]):
            yield one, library


def launch(folder, python, of_peers):
    """Return a `Timing` for each row and library of one environment."""
    launcher = shutil.which("mpiexec", path=os.path.dirname(python)) or "mpiexec"
    command = [launcher, "-n", str(RANKS), python, "-m", __name__, folder, str(int(of_peers))]
    done = subprocess.run(
        command, cwd=ROOT, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL, timeout=900, check=True
    )
    lines = [line for line in done.stdout.splitlines() if line.startswith(b"[")]
    pairs = zip(contenders(of_peers), lines, strict=True)
    return {(one.name, library): Timing(*json.loads(line)) for (one, library), line in pairs}


def rows(folder):
    if not os.path.exists(python := os.environ.get("SLABIO_PHDF5_PYTHON", "")):
        yield Row("Boxes, meshes, halos and particles", note="needs SLABIO_PHDF5_PYTHON")
        return
    turns = [
        launch(folder, sys.executable, False) | launch(folder, python, True) for _ in range(TURNS)
    ]

    def replayed(name, library):
        """`race` does not count its first turn."""
        return iter([turn[name, library] for turn in (turns[0], *turns)]).__next__

    for one in races():
        yield race(
            f"{one.name}, {RANKS} ranks",
            replayed(one.name, "slabio"),
            {peer: replayed(one.name, peer) for peer in one.peers},
            check=bool,  # Each contender has checked its own result.
            limit=one.limit and replayed(one.name, one.limit),
            nbytes=one.nbytes,
            lists_peers=True,
        )


if __name__ == "__main__":
    for one, library in contenders(int(sys.argv[2])):
        path = Path(sys.argv[1], "layouts.bp" if library == "ADIOS2" else f"layouts{one.suffix}")
        arguments = json.dumps([library, str(path), *one.arguments])
        worker.main(f"__main__:{one.task.__name__}", arguments)
