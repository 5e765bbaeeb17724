"""HDF5 and netCDF on two ranks, beside h5py and netCDF4-python built on parallel HDF5.

SLABIO_PHDF5_PYTHON names the Python of an environment with those; ``make peers`` makes one.
"""

import os
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import h5py
import netCDF4
import numpy as np

from benchmarks.harness import Row, elsewhere, equal_to, precise_field, race, remove

RANKS = 2
CHUNKS = (32, 64, 64)
SMALL_CHUNKS = (8, 32, 32)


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

    def with_netcdf4():
        with netCDF4.Dataset(path, parallel=True, comm=world) as file:
            file.set_auto_mask(False)
            file["v"].set_collective(collective)
            return file["v"][box]

    work = {"slabio": with_slabio, "h5py": with_h5py, "netCDF4": with_netcdf4}[library]
    return work, equal_to(values[box])


def _written(path):
    return f"{path}.written{Path(path).suffix}"


def write(library, path, axis, chunks, collective=True):
    """With `chunks`, the variable is compressed."""
    from mpi4py.MPI import COMM_WORLD as world

    values = np.load(f"{path}.npy", mmap_mode="r")
    box = _slab(values.shape, axis)
    local, path, chunks = np.array(values[box]), _written(path), chunks and tuple(chunks)

    def with_slabio():
        import slabio

        options = {"compression": "gzip", "level": 4, "chunks": chunks} if chunks else {}
        slabio.save(slabio.from_local(local, axis), path, "v", **options)

    def with_h5py():
        options = {"compression": 4, "shuffle": True, "chunks": chunks} if chunks else {}
        with h5py.File(path, "w", driver="mpio", comm=world) as file:
            dataset = file.create_dataset("v", values.shape, values.dtype, **options)
            with _transfer(dataset, collective):
                dataset[box] = local

    def with_netcdf4():
        with netCDF4.Dataset(path, "w", parallel=True, comm=world) as file:
            for dim, n in zip("zyx", values.shape, strict=True):
                file.createDimension(dim, n)
            variable = file.createVariable(
                "v", values.dtype, tuple("zyx"), "zlib", complevel=4, chunksizes=chunks
            )
            variable.set_collective(collective)
            variable[box] = local

    def check(_):
        with h5py.File(path) as file:
            equal_to(local)(file["v"][box])

    work = {"slabio": with_slabio, "h5py": with_h5py, "netCDF4": with_netcdf4}[library]
    return work, check, partial(remove, path)


def rows(folder):
    python = os.environ.get("SLABIO_PHDF5_PYTHON", "")
    if not os.path.exists(python):
        yield Row(
            "HDF5 on 2 ranks", note="SLABIO_PHDF5_PYTHON does not name a Python with parallel h5py"
        )
        return
    # The peers' Python has no slabio.
    from benchmarks.hdf5 import write_h5py, write_netcdf4
    from benchmarks.limits import bare_read, bare_write, gzip_alone

    values = precise_field()
    plain, packed, netcdf = (folder / name for name in ("plain.h5", "packed.h5", "packed.nc"))
    write_h5py(plain, values)
    write_h5py(packed, values, CHUNKS)
    write_netcdf4(netcdf, values, CHUNKS)
    for path in plain, packed, netcdf:
        np.save(f"{path}.npy", values)

    def row(name, limit, task, *arguments, modes=(True, False), output=None):
        """The note compares the sizes of the file `output`, if there is one."""
        task = f"benchmarks.parallel:{task}"
        library = "netCDF4" if netcdf in arguments else "h5py"
        peers = {
            f"parallel {library}, {'collective' if mode else 'independent'}": elsewhere(
                task, library, *arguments, mode, ranks=RANKS, python=python
            )
            for mode in modes
        }
        ours = elsewhere(task, "slabio", *arguments, ranks=RANKS)
        sizes = []
        # Each worker checks its own values.
        return race(
            name,
            ours,
            peers,
            check=lambda _: output and sizes.append(os.path.getsize(output)),
            note=lambda: f"file {sizes[0] / sizes[1] - 1:+.1%}" if output else "",
            nbytes=values.nbytes,
            limit=limit,
            before=partial(remove, folder / "bare"),
            turns=11 if plain in arguments else 3,
        )

    inflate, deflate = gzip_alone(values, CHUNKS)
    pread, pwrite = partial(bare_read, plain), partial(bare_write, folder / "bare", values)
    for format, path in (("HDF5", packed), ("netCDF", netcdf)):
        # netCDF refuses independent access to a compressed variable.
        modes = [True] if path is netcdf else [True, False]
        yield row(f"{format} gzip, 2 ranks: read", inflate, "read", path, 0, modes=modes)
        name, options = f"{format} gzip, 2 ranks", {"modes": [True], "output": _written(path)}
        yield row(f"{name}: write", deflate, "write", path, 0, CHUNKS, **options)
        if path is packed:
            name += ", 64 KiB chunks"
            yield row(f"{name}: write", None, "write", path, 0, SMALL_CHUNKS, **options)
    for axis, which in ((0, "first"), (2, "last")):
        name = f"HDF5 contiguous, 2 ranks, {which} axis"
        yield row(f"{name}: read", pread, "read", plain, axis)
        yield row(f"{name}: write", pwrite, "write", plain, axis, None)
