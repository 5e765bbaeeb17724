"""netCDF-4 files on a slow web server, beside h5py and h5netcdf on fsspec."""

import warnings
from functools import partial

import fsspec
import h5py
import numpy as np
import xarray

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


def counted_race(name, server, ours, peers, expected, turns):
    traffic = Traffic(server)
    row = race(
        name,
        traffic.counted("slabio", ours),
        {label: traffic.counted(label, work) for label, work in peers.items()},
        check=equal_to(expected),
        turns=turns,
    )
    return traffic.noted(row)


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

            yield counted_race(name, server, ours, peers, values[key], 2)
        urls = [f"{server.url}/hour{number}.nc" for number in range(FILES)]
        yield counted_race(
            f"Remote: one step from each of {FILES} files",
            server,
            lambda: slabio.load(urls, "v", concat="time").local,
            {"open_mfdataset": partial(with_h5netcdf, urls)},
            hours,
            1,
        )
