"""One solver's output, written with each library as a user who knows it would.

Every writer holds its file open, and stores each field with one chunk a step unless `Run.chunks`
says otherwise. This module also runs in the environment of parallel HDF5, so each library is
imported where it is used.
"""

import ctypes
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.harness import precise_field

FIELDS = 12


@dataclass
class Run:
    path: Path
    size: int
    steps: int
    comm: object = None
    """An mpi4py communicator, among whose ranks the rows are divided."""
    sync: str = "never"
    """When the output is synced to disk: "never", "at the end" or "every step"."""

    def __post_init__(self):
        rank, ranks = (self.comm.rank, self.comm.size) if self.comm else (0, 1)
        self.rows = slice(self.size * rank // ranks, self.size * (rank + 1) // ranks)
        self.whole = precise_field((FIELDS, self.size, self.size)).astype("f4")
        self.fields = {f"v{n}": values[self.rows].copy() for n, values in enumerate(self.whole)}
        self.chunks = (1, self.size // ranks, self.size)
        self.nbytes = self.whole.nbytes * self.steps

    def advance(self):
        """Yield each step's number, which it leaves in one cell of each rank's fields."""
        for step in range(self.steps):
            for values in self.fields.values():
                values[0, 0] = step
            yield step

    def fsync(self, when):
        if self.sync != when:
            return
        descriptor = os.open(self.path, os.O_RDONLY)
        if self.path.is_dir():  # One call for all files is the fastest way.
            ctypes.CDLL(None).syncfs(descriptor)
        else:
            os.fsync(descriptor)
        os.close(descriptor)

    def check(self, _=None):
        name = f"v{FIELDS - 1}"
        found = READERS[self.path.suffix](self.path, name)[:, self.rows]
        expected = np.stack([self.fields[name].copy() for _ in self.advance()])
        if not np.array_equal(found, expected):
            raise AssertionError("a contender wrote wrong values")


@dataclass
class Swarm(Run):
    """Seven fields of about `size` particles, whose number changes by a tenth from step to step."""

    def __post_init__(self):
        self.counts = (self.size * np.random.default_rng(0).uniform(0.9, 1.1, self.steps)).astype(
            int
        )
        self.whole = precise_field((7, 1, self.counts.max()))[:, 0].astype("f8")

    def advance(self):
        """Yield each step's number and fields."""
        for step, count in enumerate(self.counts):
            yield step, {f"v{n}": values[:count] for n, values in enumerate(self.whole)}

    def check(self, _=None):
        expected = np.concatenate([fields["v6"] for _, fields in self.advance()])
        if not np.array_equal(READERS[self.path.suffix](self.path, "v6"), expected):
            raise AssertionError("a contender wrote wrong values")


def swarm_with_slabio(run, ragged=True):
    import slabio

    labels = {"dims": ("particle",), "comm": slabio.SELF}
    options = {"ragged": "particle"} if ragged else {"append": "particle"}
    with slabio.Writer(run.path, mode="w", durable=False, compression="none", **options) as out:
        for step, fields in run.advance():
            data = {name: slabio.from_local(values, **labels) for name, values in fields.items()}
            out.write(data, at=float(step) if ragged else None)


def swarm_with_h5py(run):
    import h5py

    settings, stop = {"maxshape": (None,), "chunks": (2**16,), "fill_time": "never"}, 0
    with h5py.File(run.path, "w") as file:
        stored = [file.create_dataset(f"v{n}", (0,), "f8", **settings) for n in range(7)]
        for _, fields in run.advance():
            start, stop = stop, stop + len(fields["v0"])
            for dataset, values in zip(stored, fields.values(), strict=True):
                dataset.resize(stop, 0)
                dataset[start:stop] = values


def swarm_with_adios2(run):
    import adios2

    with adios2.Stream(str(run.path), "w") as stream:
        for _, fields in run.advance():
            stream.begin_step()
            for name, values in fields.items():
                stream.write(name, values, values.shape, [0], values.shape)
            stream.end_step()


def bare_swarm(run):
    with open(run.path, "wb", 0) as file:
        for _, fields in run.advance():
            file.writelines(fields.values())


def _layout(run):
    import slabio

    part = run.rows, slice(0, run.size)
    return slabio.Layout((run.size,) * 2, part, dims=("y", "x"), comm=run.comm or slabio.SELF)


def with_slabio(run, **options):
    import slabio

    layout, every = _layout(run), 1 if run.sync == "every step" else None
    options |= {"durable": run.sync != "never", "flush_every": every}
    with slabio.Writer(run.path, "time", mode="w", **options) as out:
        for step in run.advance():
            out.write({name: layout.wrap(v) for name, v in run.fields.items()}, at=float(step))


def with_appends(run):
    """As a program without a `Writer` does. Every append is synced."""
    import slabio

    for step in run.advance():
        labels = {"dims": ("y", "x"), "coords": {"time": float(step)}, "comm": slabio.SELF}
        data = {name: slabio.from_local(values, **labels) for name, values in run.fields.items()}
        slabio.save(data, run.path, append="time")


def with_netcdf4(run):
    import netCDF4

    parallel = {"parallel": True, "comm": run.comm} if run.comm else {}
    with netCDF4.Dataset(run.path, "w", **parallel) as file:
        file.set_fill_off()
        for dim, length in (("time", None), ("y", run.size), ("x", run.size)):
            file.createDimension(dim, length)
        time = file.createVariable("time", "f8", ("time",))
        dims = "time", "y", "x"
        stored = [file.createVariable(n, "f4", dims, chunksizes=run.chunks) for n in run.fields]
        file.set_auto_maskandscale(False)
        for variable in [time, *stored] if run.comm else ():
            variable.set_collective(True)  # A variable can grow in no other way.
        for step in run.advance():
            time[step] = step
            for variable, values in zip(stored, run.fields.values(), strict=True):
                variable[step, run.rows] = values
            if run.sync == "every step":
                file.sync()
                run.fsync("every step")
    run.fsync("at the end")


def with_h5py(run):
    import h5py

    parallel = {"driver": "mpio", "comm": run.comm} if run.comm else {}
    step_shape = (run.size, run.size)
    settings = {"maxshape": (None, *step_shape), "chunks": run.chunks, "fill_time": "never"}
    with h5py.File(run.path, "w", **parallel) as file:
        time = file.create_dataset("time", (0,), "f8", maxshape=(None,), chunks=(512,))
        stored = [file.create_dataset(n, (0, *step_shape), "f4", **settings) for n in run.fields]
        for step in run.advance():
            time.resize(step + 1, 0)
            time[step] = step
            for dataset, values in zip(stored, run.fields.values(), strict=True):
                dataset.resize(step + 1, 0)
                dataset[step, run.rows] = values
    run.fsync("at the end")


def with_zarr(run):
    """The arrays get their final length at once, which spares zarr-python a resize a step."""
    import zarr

    barrier = run.comm.Barrier if run.comm else lambda: None
    if not run.rows.start:
        group = zarr.open_group(run.path, mode="w")
        group.create_array("time", shape=(run.steps,), dtype="f8", compressors=None)
        for name in run.fields:
            shape = (run.steps, run.size, run.size)
            group.create_array(name, shape=shape, dtype="f4", chunks=run.chunks, compressors=None)
    barrier()
    time, *stored = (zarr.open_array(run.path / name) for name in ("time", *run.fields))
    for step in run.advance():
        if not run.rows.start:
            time[step] = step
        for array, values in zip(stored, run.fields.values(), strict=True):
            array[step, run.rows] = values
    run.fsync("at the end")


def with_adios2(run):
    import adios2

    shape, start = [run.size] * 2, [run.rows.start, 0]
    with adios2.Stream(str(run.path), "w", *filter(None, [run.comm])) as stream:
        for step in run.advance():
            stream.begin_step()
            stream.write("time", float(step))
            for name, values in run.fields.items():
                stream.write(name, values, shape, start, values.shape)
            stream.end_step()
    run.fsync("at the end")


def bare(run):
    """Only the system calls that write the values."""
    descriptor = os.open(run.path, os.O_WRONLY | os.O_CREAT)
    field = run.whole[0].nbytes
    for step in run.advance():
        for number, values in enumerate(run.fields.values()):
            offset = (step * FIELDS + number) * field + field * run.rows.start // run.size
            os.pwrite(descriptor, values, offset)
    os.close(descriptor)
    run.fsync("at the end")


def _read_hdf5(path, name):
    import h5py

    with h5py.File(path) as file:
        return file[name][...]


def _read_zarr(path, name):
    import zarr

    return zarr.open_array(path / name)[...]


def _read_adios2(path, name):
    import adios2

    with adios2.Stream(str(path), "r") as stream:
        steps = [stream.read(name) for _ in stream.steps()]
    return np.concatenate(steps) if steps[0].ndim == 1 else np.stack(steps)


READERS = {".nc": _read_hdf5, ".h5": _read_hdf5, ".zarr": _read_zarr, ".bp": _read_adios2}
