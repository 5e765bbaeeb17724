"""Loops of small reads, beside h5py, netCDF4-python and TensorStore.

Every contender keeps its file open and has its default cache. Each turn reads other cells, so
that only the row that says so meets chunks again.
"""

import itertools
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import h5py
import netCDF4
import numpy as np
import tensorstore
import xarray
import zarr

import slabio
from benchmarks.harness import equal_to, field, race
from benchmarks.hdf5 import LEVEL, write_h5py

SHAPE, CHUNKS = (512, 250, 256), (1, 64, 64)
"""Of float32: steps of 250 KiB, and chunks of 16 KiB."""
READS, PATCHES, SAMPLES = 500, 64, (500, 50_000)


def write_netcdf4(path, values, chunks=None):
    dims = ("time", "y", "x")[: values.ndim]
    with netCDF4.Dataset(path, "w") as file:
        for dim, n in zip(dims, values.shape, strict=True):
            file.createDimension(dim, n)
        storage = {"compression": "zlib", "complevel": LEVEL, "chunksizes": chunks}
        file.createVariable("v", values.dtype, dims, **(storage if chunks else {}))[...] = values


def write_zarr(path, values, chunks=None):
    """Zarr has no contiguous form. The nearest has one uncompressed chunk for each step."""
    zarr.open_group(path, mode="w").create_array(
        "v",
        shape=values.shape,
        dtype=values.dtype,
        chunks=chunks or (1, *values.shape[1:]),
        compressors=chunks and zarr.codecs.GzipCodec(level=LEVEL),
        dimension_names=("time", "y", "x")[: values.ndim],
    )
    open_tensorstore(path).write(values).result()


def open_tensorstore(path):
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{path}/v"}}
    return tensorstore.open(spec, context=tensorstore.Context({"file_io_sync": False})).result()


@contextmanager
def h5py_reader(path):
    with h5py.File(path) as file:
        yield file["v"].__getitem__


@contextmanager
def netcdf4_reader(path):
    with netCDF4.Dataset(path) as file:
        file.set_auto_maskandscale(False)
        yield file["v"].__getitem__


@contextmanager
def tensorstore_reader(path):
    store = open_tensorstore(path)
    yield lambda key: store[key].read().result()


FORMATS = {
    "HDF5": (".h5", write_h5py, {"h5py": h5py_reader}),
    "netCDF": (".nc", write_netcdf4, {"netCDF4": netcdf4_reader, "h5py": h5py_reader}),
    "Zarr": (".zarr", write_zarr, {"TensorStore": tensorstore_reader}),
}


def steps(turn, shape):
    return np.random.default_rng(turn).integers(0, shape[0], READS).tolist()


def boxes(turn, times, shape, size):
    random = np.random.default_rng(turn)
    corners = [
        random.integers(0, n - m, len(times)).tolist() for n, m in zip(shape[1:], size, strict=True)
    ]
    return [
        (t, slice(y, y + size[0]), slice(x, x + size[1]))
        for t, y, x in zip(times, *corners, strict=True)
    ]


def windows(turn, shape):
    return boxes(turn, steps(turn, shape), shape, (30, 70))


def windows_again(turn, shape):
    """In three steps, whose chunks fit even the smallest default cache that HDF5 has had."""
    return boxes(turn, [(3 * turn + n % 3) % shape[0] for n in range(READS)], shape, (30, 70))


def series(turn, shape):
    y, x = divmod(turn % 16, 4)
    return [(slice(None), 5 + y * CHUNKS[1], 7 + x * CHUNKS[2])]


def patches(turn, shape):
    times = [(turn * PATCHES + n) % shape[0] for n in range(PATCHES)]
    return boxes(turn, np.random.default_rng(turn).permutation(times).tolist(), shape, (64, 64))


def looping(read, turns, batched=False):
    """A contender. Only the first turn, which is checked and not timed, keeps what it reads."""
    remaining = enumerate(itertools.cycle(turns))

    def work():
        number, keys = next(remaining)
        if batched:
            return read(keys)
        if not number:
            return [read(key) for key in keys]
        for key in keys:
            read(key)

    return work


def stacking(read):
    return lambda keys: np.stack([read(key) for key in keys])


def loop_row(name, path, values, readers, choose, batched=False):
    turns = [choose(turn, values.shape) for turn in range(16)]
    expected = np.stack([values[key] for key in turns[0]])
    with slabio.open(path) as dataset, ExitStack() as stack:
        peers = {label: stack.enter_context(reader(path)) for label, reader in readers.items()}
        variable = dataset["v"]
        variable[(0,) * values.ndim]  # The next read, which is not timed, lists the chunks.
        return race(
            name,
            looping(variable.read_many if batched else variable.__getitem__, turns, batched),
            {
                label: looping(stacking(read) if batched else read, turns, batched)
                for label, read in peers.items()
            },
            check=equal_to(expected),
            nbytes=expected.nbytes,
        )


def sample_row(format, folder):
    suffix, write, readers = FORMATS[format]
    rows = []
    for count in SAMPLES:
        values, path = field((count, 256), "f4"), folder / f"samples{count}{suffix}"
        write(path, values, (1, 256))
        name = f"{format} gzip: {READS} random samples of {count:,} chunks"
        rows.append(loop_row(name, path, values, readers, steps))
    few, many = rows
    return replace(many, note=f"{many.seconds / few.seconds:.2f} times the cost at {SAMPLES[0]}")


def mean_row(format, path, values, engine):
    def mean(engine, **options):
        with xarray.open_dataset(path, engine=engine, chunks={"time": 32}, **options) as dataset:
            return dataset["v"].mean("time").to_numpy()

    options = {"consolidated": False} if engine == "zarr" else {}
    return race(
        f"{format} gzip: a time mean in xarray on dask",
        lambda: mean("slabio"),
        {f'engine="{engine}"': lambda: mean(engine, **options)},
        check=lambda result: np.testing.assert_allclose(result, values.mean(0, "f8"), rtol=1e-5),
        nbytes=values.nbytes,
        turns=3,
    )


def rows(folder):
    values = field(SHAPE, "f4")
    for format, (suffix, write, readers) in FORMATS.items():
        plain, packed = folder / f"plain{suffix}", folder / f"gzip{suffix}"
        write(plain, values)
        write(packed, values, CHUNKS)
        storage = "uncompressed" if format == "Zarr" else "contiguous"
        for name, path, choose in [
            (f"{storage}: {READS} random steps of 250 KiB", plain, steps),
            (f"gzip, 16 KiB chunks: {READS} random steps", packed, steps),
            (f"{storage}: {READS} windows of 30 x 70 cells", plain, windows),
            (f"gzip: {READS} windows, with chunks read again", packed, windows_again),
            ("gzip: one point's series", packed, series),
        ]:
            yield loop_row(f"{format} {name}", path, values, readers, choose)
        name = f"{format} gzip: read_many of {PATCHES} patches"
        yield loop_row(name, packed, values, readers, patches, batched=True)
        yield sample_row(format, folder)
        if engine := {"netCDF": "netcdf4", "Zarr": "zarr"}.get(format):
            yield mean_row(format, packed, values, engine)
