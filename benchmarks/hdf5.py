"""HDF5, netCDF and NPY in one process, beside h5py, netCDF4-python and NumPy."""

from functools import partial

import h5py
import netCDF4
import numpy as np

import slabio
from benchmarks.harness import equal_to, evict, precise_field, race, remove
from benchmarks.limits import bare_read, bare_write, gzip_alone

CHUNKS = {"1 MiB": (32, 64, 64), "64 KiB": (8, 32, 32)}
LEVEL = 4


def write_h5py(path, values, chunks=None):
    filters = {"compression": "gzip", "compression_opts": LEVEL, "shuffle": True} if chunks else {}
    with h5py.File(path, "w") as file:
        file.create_dataset("v", data=values, chunks=chunks, **filters)


def read_h5py(path):
    with h5py.File(path) as file:
        return file["v"][...]


def write_netcdf4(path, values, chunks):
    with netCDF4.Dataset(path, "w") as file:
        for dim, n in zip("zyx", values.shape, strict=True):
            file.createDimension(dim, n)
        variable = file.createVariable(
            "v", values.dtype, tuple("zyx"), "zlib", complevel=LEVEL, chunksizes=chunks
        )
        variable[...] = values


def read_netcdf4(path):
    with netCDF4.Dataset(path) as file:
        file.set_auto_mask(False)
        return file["v"][...]


def read_hidefix(path):
    import hidefix

    dataset = hidefix.Index(path).dataset("v")
    return dataset[tuple(slice(0, int(n)) for n in dataset.shape())]


def reads(name, path, values, peers, limit, cold=True, turns=None):
    def ours():
        return slabio.load(path, "v").local

    peers = {label: partial(read, path) for label, read in peers.items()}
    common = {"check": equal_to(values), "nbytes": values.nbytes, "lists_peers": True}
    yield race(name, ours, peers, limit=limit, turns=turns, **common)
    if cold:
        before = partial(evict, path)
        yield race(f"{name}, cold", ours, peers, before=before, turns=turns or 3, **common)


def writes(name, path, values, peers, read, limit, **options):
    sizes = []

    def check(_):
        equal_to(values)(read(path))
        sizes.append(path.stat().st_size)

    def note():
        growth = sizes[0] / min(sizes[1:]) - 1
        return f"file {growth:+.1%}" if "compression" in options else ""

    return race(
        name,
        partial(slabio.save, values, path, "v", **options),
        {label: partial(write, path, values) for label, write in peers.items()},
        check=check,
        before=partial(remove, path),
        nbytes=values.nbytes,
        limit=limit,
        note=note,
        turns=3 if "compression" in options else 15,
    )


def changed_reads(folder, values):
    """Values that are cast, or unpacked, on their way into the slab."""
    plain, packed = folder / "doubles.h5", folder / "packed.nc"
    write_h5py(plain, values)
    with netCDF4.Dataset(packed, "w") as file:
        for dim, n in zip("zyx", values.shape, strict=True):
            file.createDimension(dim, n)
        variable = file.createVariable("v", "i2", tuple("zyx"), "zlib", chunksizes=CHUNKS["1 MiB"])
        variable.scale_factor, variable.add_offset = np.float32(0.001), np.float32(280)
        variable[...] = values

    def cast_by_h5py():
        with h5py.File(plain) as file:
            return file["v"].astype("f4")[...]

    casts = {"h5py": cast_by_h5py, "h5py and NumPy": lambda: read_h5py(plain).astype("f4")}
    unpacks = {"netCDF4": partial(read_netcdf4, packed)}
    for name, path, peers, expected in [
        ("HDF5 contiguous: read as float32", plain, casts, values.astype("f4")),
        ("netCDF gzip, packed in 16 bits: read", packed, unpacks, read_netcdf4(packed)),
    ]:
        yield race(
            name,
            lambda path=path: slabio.load(path, "v", dtype="f4").local,
            peers,
            check=equal_to(expected),
            nbytes=expected.nbytes,
        )


def rows(folder):
    values = precise_field()
    libraries = [
        ("HDF5", ".h5", "h5py", write_h5py, read_h5py),
        ("netCDF", ".nc", "netCDF4", write_netcdf4, read_netcdf4),
    ]
    for format, suffix, peer, write, read in libraries:
        for size, chunks in CHUNKS.items():
            source, target = folder / f"source{suffix}", folder / f"target{suffix}"
            write(source, values, chunks)
            inflate, deflate = gzip_alone(values, chunks, LEVEL)
            name, large = f"{format} gzip, {size} chunks", size == "1 MiB"
            readers = {peer: read, "hidefix": read_hidefix}
            yield from reads(f"{name}: read", source, values, readers, inflate, large)
            options = {"compression": "gzip", "level": LEVEL, "chunks": chunks}
            peers = {peer: partial(write, chunks=chunks)}
            yield writes(f"{name}: write", target, values, peers, read, deflate, **options)
    for format, suffix, peer, write, read in [
        ("HDF5 contiguous", ".h5", "h5py", write_h5py, read_h5py),
        ("NPY", ".npy", "NumPy", np.save, np.load),
    ]:
        source, target = folder / f"plain{suffix}", folder / f"target{suffix}"
        write(source, values)
        pread = partial(bare_read, source)
        yield from reads(f"{format}: read", source, values, {peer: read}, pread, turns=15)
        yield writes(
            f"{format}: write",
            target,
            values,
            {peer: write},
            read,
            partial(bare_write, target, values),
        )
    yield from changed_reads(folder, values)
