"""netCDF-4 on a slow web server and Zarr on as slow an S3, beside h5py, xarray and zarr-python."""

import itertools
import warnings
from functools import partial

import fsspec
import h5py
import numpy as np
import tensorstore
import xarray
import zarr
from obstore.store import S3Store

import slabio
from benchmarks.harness import MIB, equal_to, field, precise_field, race
from benchmarks.hdf5 import write_netcdf4
from benchmarks.references import TRUSTING, write
from benchmarks.server import Traffic, serving

SHAPE, CHUNKS = (128, 512, 512), (4, 256, 256)
"""128 MiB of float32, in chunks of 1 MiB."""
BLOCKS = {"64 KiB": 2**16, "1 MiB": MIB, "16 MiB": 16 * MIB}
FILES = 200


def with_h5py(url, key, block_size):
    opened = fsspec.open(url, block_size=block_size, cache_type="blockcache")
    with opened as raw, h5py.File(raw) as file:
        return file["v"][key]


def with_h5netcdf(urls):
    """Each file fits in one block."""
    files = [fsspec.open(url, block_size=MIB, cache_type="blockcache").open() for url in urls]
    with xarray.open_mfdataset(files, engine="h5netcdf", parallel=True, **TRUSTING) as dataset:
        return dataset["v"].values


def counted_race(name, server, ours, peers, check, turns):
    traffic = Traffic(server)
    row = race(
        name,
        traffic.counted("slabio", ours),
        {label: traffic.counted(label, work) for label, work in peers.items()},
        check=check,
        turns=turns,
    )
    return traffic.noted(row)


def zarr_rows(server):
    """Eight variables of four chunks, so round trips take the time. The peers use obstore."""
    options = {"endpoint": server.url, "skip_signature": True, "region": "us-east-1"}
    values, numbers = precise_field((4, 256, 256)).astype("f4"), itertools.count()
    fields = {f"v{n}": (("time", "y", "x"), values) for n in range(8)}
    dataset, chunks = xarray.Dataset(fields, {"time": np.arange(4)}), (1, 256, 256)

    def store(name):
        client = S3Store("box", prefix=name, client_options={"allow_http": True}, **options)
        return zarr.storage.ObjectStore(client)

    def save(name):
        slabio.save(dataset, f"s3://box/{name}", chunks={"time": 1}, storage_options=options)
        return name

    def to_zarr(name):
        dataset.to_zarr(store(name), encoding={key: {"chunks": chunks} for key in fields})
        return name

    def region(steps):
        slabio.save(values[steps], url, "v0", region=steps, storage_options=options)
        return "a.zarr"

    def assign(steps):
        zarr.open_array(store("a.zarr"), path="v0", mode="r+", zarr_format=3)[steps] = values[steps]
        return "a.zarr"

    def is_saved(name):
        return equal_to(values)(zarr.open_array(store(name), path="v0", mode="r")[...])

    url = f"s3://box/{save('a.zarr')}"
    with zarr.config.set({"async.concurrency": 32}):
        yield counted_race(
            "Zarr on S3: save 8 variables",
            server,
            lambda: save(f"{next(numbers)}.zarr"),
            {"xarray": lambda: to_zarr(f"{next(numbers)}.zarr")},
            is_saved,
            3,
        )
        yield counted_race(
            "Zarr on S3: open them, and read the times",
            server,
            lambda: slabio.open(url, storage_options=options)["time"][...],
            {"xarray": lambda: xarray.open_zarr(store("a.zarr"), chunks=None)["time"].values},
            equal_to(np.arange(4)),
            3,
        )
        for name, steps in {"one chunk": slice(1, 2), "three chunks": slice(1, 4)}.items():
            ours, peers = partial(region, steps), {"zarr-python": partial(assign, steps)}
            yield counted_race(f"Zarr on S3: a region of {name}", server, ours, peers, is_saved, 3)


def local_rows(folder):
    """Parts of files that hold many objects: a shard, and a zip file."""
    values, key = field((32, 512, 512), "f4"), np.s_[3:5, 100:200, 100:200]
    slabio.save(values, path := folder / "shard.zarr", chunks=(1, 64, 64), shards=-1)
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}
    variable, opened = slabio.open(path, cache=0)["data"], tensorstore.open(spec).result()
    yield race(
        "Load a region of a shard",
        lambda: slabio.load(path, select=key).local,
        {"TensorStore": lambda: tensorstore.open(spec).result()[key].read().result()},
        check=equal_to(values[key]),
    )
    yield race(
        "Read a region of an open shard",
        lambda: variable[key],
        {"TensorStore": lambda: opened[key].read().result()},
        check=equal_to(values[key]),
    )
    np.savez_compressed(archive := folder / "a.npz", v=values)
    yield race(
        "Load a deflated NPZ of 32 MiB",
        lambda: slabio.load(archive).local,
        {"NumPy": lambda: np.load(archive)["v"]},
        check=equal_to(values),
        before=archive.touch,  # A new version of the file is inflated again.
    )


def rows(folder):
    values, hours = precise_field(SHAPE).astype("f4"), field((FILES, 90, 180), "f4")
    write_netcdf4(folder / "a.nc", values, CHUNKS)
    for number, step in enumerate(hours):
        write(folder / f"hour{number}.nc", number, step)
    with serving(folder) as server, warnings.catch_warnings(action="ignore"):
        url = f"{server.url}/a.nc"
        for name, key, blocks in [
            ("Remote gzip variable of 128 MiB", ..., ["1 MiB", "16 MiB"]),
            ("Remote: one point's series from it", np.s_[:, 300, 100], ["64 KiB", "1 MiB"]),
        ]:
            peers = {f"h5py, {b} blocks": partial(with_h5py, url, key, BLOCKS[b]) for b in blocks}

            def ours(key=key):
                return slabio.load(url, "v", select=key).local

            yield counted_race(name, server, ours, peers, equal_to(values[key]), 2)
        urls = [f"{server.url}/hour{number}.nc" for number in range(FILES)]
        yield counted_race(
            f"Remote: one step from each of {FILES} files",
            server,
            lambda: slabio.load(urls, "v", concat="time").local,
            {"open_mfdataset": partial(with_h5netcdf, urls)},
            equal_to(hours),
            1,
        )
        yield from zarr_rows(server)
    yield from local_rows(folder)
