"""HDF5 on two ranks, beside h5py built on parallel HDF5.

SLABIO_PHDF5_PYTHON names the Python of an environment with that build; ``make bench`` makes one
from conda-forge where micromamba is installed.
"""

import os
from contextlib import nullcontext
from functools import partial

import h5py
import numpy as np

from benchmarks.harness import Row, elsewhere, equal_to, field, race, remove

RANKS = 2
CHUNKS = (32, 64, 64)


def _slab(shape, axis):
    from mpi4py.MPI import COMM_WORLD as world

    cells = np.array_split(np.arange(shape[axis]), world.size)[world.rank]
    return (slice(None),) * axis + (slice(cells[0], cells[-1] + 1),)


def _transfer(dataset, collective):
    return dataset.collective if collective else nullcontext()


def read(library, path, axis, collective=False):
    from mpi4py.MPI import COMM_WORLD as world

    values = np.load(f"{path}.npy", mmap_mode="r")
    box = _slab(values.shape, axis)

    def with_slabio():
        import slabio

        return slabio.load(path, "v", split=axis).local

    def with_h5py():
        with h5py.File(path, "r", driver="mpio", comm=world) as file:
            dataset = file["v"]
            with _transfer(dataset, collective):
                return dataset[box]

    return with_slabio if library == "slabio" else with_h5py, equal_to(values[box])


def write(library, path, axis, compressed, collective=True):
    from mpi4py.MPI import COMM_WORLD as world

    values = np.load(f"{path}.npy", mmap_mode="r")
    box = _slab(values.shape, axis)
    local, path = np.array(values[box]), f"{path}.written.h5"

    def with_slabio():
        import slabio

        options = {"compression": "gzip", "level": 4, "chunks": CHUNKS} if compressed else {}
        slabio.save(slabio.from_local(local, axis), path, "v", **options)

    def with_h5py():
        options = {"compression": 4, "shuffle": True, "chunks": CHUNKS} if compressed else {}
        with h5py.File(path, "w", driver="mpio", comm=world) as file:
            dataset = file.create_dataset("v", values.shape, values.dtype, **options)
            with _transfer(dataset, collective):
                dataset[box] = local

    def check(_):
        with h5py.File(path) as file:
            equal_to(local)(file["v"][box])

    return with_slabio if library == "slabio" else with_h5py, check, partial(remove, path)


def rows(folder):
    python = os.environ.get("SLABIO_PHDF5_PYTHON", "")
    if not os.path.exists(python):
        yield Row(
            "HDF5 on 2 ranks", note="SLABIO_PHDF5_PYTHON does not name a Python with parallel h5py"
        )
        return
    values = field()
    plain, packed = folder / "plain.h5", folder / "packed.h5"
    for path, options in (
        (plain, {}),
        (packed, {"compression": 4, "shuffle": True, "chunks": CHUNKS}),
    ):
        np.save(f"{path}.npy", values)
        with h5py.File(path, "w") as file:
            file.create_dataset("v", data=values, **options)

    def row(name, target, task, *arguments, modes=(True, False)):
        task = f"benchmarks.parallel:{task}"
        peers = {
            f"parallel HDF5, {'collective' if mode else 'independent'}": elsewhere(
                task, "h5py", *arguments, mode, ranks=RANKS, python=python
            )
            for mode in modes
        }
        ours = elsewhere(task, "slabio", *arguments, ranks=RANKS)
        # Each worker checks its own values.
        return race(
            name,
            ours,
            peers,
            check=bool,
            nbytes=values.nbytes,
            target=target,
            turns=3 if packed in arguments else None,
        )

    yield row("HDF5 gzip, 2 ranks: read", 1.7, "read", packed, 0)
    yield row("HDF5 gzip, 2 ranks: write", 2.2, "write", packed, 0, True, modes=[True])
    for axis, which, target in ((0, "first", 0.95), (2, "last", 1.3)):
        name = f"HDF5 contiguous, 2 ranks, {which} axis"
        yield row(f"{name}: read", target, "read", plain, axis)
        yield row(f"{name}: write", 1.5, "write", plain, axis, False)
