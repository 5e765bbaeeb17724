"""Compressed writing of several kinds of data, with the size of the file beside the speed.

SLABIO_TEST_DATA names the folder with the real fields; without it their rows are skipped.
"""

import math
import os
from functools import partial
from pathlib import Path

import netCDF4
import numpy as np
import zarr

import slabio
from benchmarks.harness import MIB, Row, equal_to, precise_field, race, remove
from benchmarks.hdf5 import read_h5py, write_h5py
from benchmarks.zarr_rows import ZARRS, read_tensorstore, write_tensorstore

NBYTES = 120 * MIB
SIZES = {"1 MiB": MIB, "64 KiB": MIB // 16}


def synthetic(dtype, change=lambda values: values):
    """The values, and a function from a size in bytes to a chunk shape."""
    itemsize = np.dtype(dtype).itemsize
    values = change(precise_field((NBYTES // itemsize // (500 * 516) + 1, 500, 516))).astype(dtype)
    shapes = {MIB: (32, 64, 512 // itemsize), MIB // 16: (8, 32, 256 // itemsize)}
    return values, shapes.get


def repeated(block):
    """A real field, repeated along its first axis. No chunk is longer than one repeat."""
    block = np.asarray(block).reshape(-1, *block.shape[-2:])
    _, rows, columns = block.shape

    def chunks(size):
        lines = size // (columns * block.itemsize)
        return min(max(lines // rows, 1), len(block)), min(lines, rows), columns

    return np.tile(block, (math.ceil(NBYTES / block.nbytes), 1, 1)), chunks


def from_netcdf(name, data):
    with netCDF4.Dataset(data / f"fields/{name}.nc") as file:
        return repeated(max(file.variables.values(), key=lambda variable: variable.size)[...])


def forcing(data):
    files = sorted((data / "parflow/forcing").glob("*.pfb"))
    return repeated(np.concatenate([slabio.load(file).local for file in files]))


def size_of(path):
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())


def write_row(name, path, values, ours, peers, read):
    """A race of writers, whose note compares slabio's file with the smallest of the peers'."""
    sizes = []

    def check(_):
        equal_to(values)(read(path))
        sizes.append(size_of(path))

    def note():
        return f"file {sizes[0] / min(sizes[1:]) - 1:+.1%}, {sizes[0] / values.nbytes:.0%} of raw"

    return race(
        name,
        ours,
        peers,
        check=check,
        before=partial(remove, path),
        nbytes=values.nbytes,
        note=note,
        turns=3,
    )


def gzip_rows(folder, label, values, chunks):
    path = folder / "a.h5"
    for size, level in [("1 MiB", None), ("64 KiB", None), ("1 MiB", 1)]:
        shape = chunks(SIZES[size])
        yield write_row(
            f"HDF5 gzip{' level 1' * bool(level)}, {label}, {size} chunks: write",
            path,
            values,
            partial(slabio.save, values, path, "v", compression="gzip", level=level, chunks=shape),
            {"h5py at level 4": partial(write_h5py, path, values, shape)},
            read_h5py,
        )


def zarr_rows(folder, label, values, chunks, is_precise):
    path, shape = folder / "a.zarr", chunks(MIB)
    ours = partial(slabio.save, values, path, chunks=shape, shuffle=True)
    ours()
    same = zarr.open_array(path).compressors

    def with_zarrs(compressors):
        with zarr.config.set(ZARRS):
            zarr.create_array(path, data=values, chunks=shape, compressors=compressors)

    codecs = [("their default", "auto"), ("the same codec", same)]
    for which, compressors in codecs if is_precise else codecs[:1]:
        like = zarr.create_array(
            {}, shape=values.shape, dtype=values.dtype, chunks=shape, compressors=compressors
        )
        peers = {
            "zarrs": partial(with_zarrs, compressors),
            "TensorStore": partial(write_tensorstore, path, values, like.metadata.to_dict()),
        }
        name = f"Zarr zstd with shuffle, {label}: write, beside {which}"
        yield write_row(name, path, values, ours, peers, read_tensorstore)


def rows(folder):
    # For each kind of data: what makes it, and whether it is floats at full precision.
    kinds = {
        "noisy float32": (partial(synthetic, "f4"), True),
        "noisy float64": (partial(synthetic, "f8"), True),
        "rounded float32": (partial(synthetic, "f4", lambda values: values.round(2)), False),
        "int32": (partial(synthetic, "i4", lambda values: values * 100), False),
    }
    if data := os.environ.get("SLABIO_TEST_DATA"):
        kinds["real float32 temperature"] = partial(from_netcdf, "theta", Path(data)), True
        kinds["real float64 forcing"] = partial(forcing, Path(data)), True
        kinds["real CO2 unpacked from int16"] = partial(from_netcdf, "co2", Path(data)), False
    else:
        yield Row("Compression of real fields", note="SLABIO_TEST_DATA does not name their folder")
    for label, (make, is_precise) in kinds.items():
        values, chunks = make()
        yield from gzip_rows(folder, label, values, chunks)
        yield from zarr_rows(folder, label, values, chunks, is_precise)
