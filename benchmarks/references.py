"""Indexing an archive of netCDF files, and opening it through its index."""

import json
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import netCDF4
import numpy as np
import virtualizarr
import xarray
from kerchunk.combine import MultiZarrToZarr
from kerchunk.hdf import SingleHdf5ToZarr
from obspec_utils.registry import ObjectStoreRegistry
from obstore.store import HTTPStore, LocalStore
from virtualizarr.parsers import HDFParser

import slabio
from benchmarks.harness import equal_to, field, race, remove
from benchmarks.server import Traffic, serving

FILES = int(os.environ.get("SLABIO_BENCH_FILES", "1000"))
NAMES = ("t", "u", "v")
THREADS = 32
"""For the peers' remote files: as many as slabio has requests."""
TRUSTING = {
    "combine": "nested",
    "concat_dim": "time",
    "data_vars": "minimal",
    "coords": "minimal",
    "compat": "override",
    "join": "override",
}
"""xarray's quickest settings. Unlike slabio, the peers do not compare the files' coordinates."""


class Pool(ThreadPoolExecutor):
    """VirtualiZarr takes an executor's class, and no number of threads."""

    def __init__(self):
        super().__init__(THREADS)


def rows(folder):
    values = field((FILES, 90, 180), "f4")
    paths = [write(folder / f"hour{n}.nc", n, values[n]) for n in range(FILES)]
    with warnings.catch_warnings(action="ignore"):
        yield indexing(folder, paths, values)
        with serving(folder) as server:
            urls = [f"{server.url}/{os.path.basename(path)}" for path in paths]
            yield indexing(folder, urls, values, server)
        yield from opening(folder, paths, values)


def write(path, hour, values):
    """Three compressed variables of four chunks each. No two files have equal headers."""
    with netCDF4.Dataset(path, "w") as file:
        file.history = f"run {hour}"
        for dim, cells in {"time": [hour], "lat": np.arange(90), "lon": np.arange(180)}.items():
            file.createDimension(dim, None if dim == "time" else len(cells))
            file.createVariable(dim, "f8", (dim,))[:] = cells
        file["time"].units = "hours since 2000-01-01"
        for name in NAMES:
            storage = {"zlib": True, "complevel": 1, "chunksizes": (1, 45, 90)}
            variable = file.createVariable(name, "f4", ("time", "lat", "lon"), **storage)
            variable.setncatts({"units": "1", "long_name": name})
            variable[0] = values
    return str(path)


def with_kerchunk(paths, target, server):
    def translate(path):
        # Inlined coordinates are fetched in the threads, and not one by one in the join.
        return SingleHdf5ToZarr(path, inline_threshold=5000 if server else 0).translate()

    with ThreadPoolExecutor(THREADS if server else 1) as pool:
        singles = list(pool.map(translate, paths))
    joined = MultiZarrToZarr(singles, concat_dims=["time"], identical_dims=["lat", "lon"])
    target.write_text(json.dumps(joined.translate()))


def with_virtualizarr(paths, target, server):
    if server:
        store = HTTPStore(server.url, client_options={"allow_http": True})
        stores, parallel = {server.url: store}, Pool
    else:
        stores, parallel, paths = {"file://": LocalStore()}, False, [f"file://{p}" for p in paths]
    registry = ObjectStoreRegistry(stores)
    joined = virtualizarr.open_virtual_mfdataset(
        paths, registry, HDFParser(), parallel=parallel, **TRUSTING
    )
    joined.vz.to_kerchunk(target, format="json")


def indexing(folder, paths, values, server=None):
    target = folder / "index.json"
    contenders = {
        "slabio": partial(slabio.index, paths, target, concat="time"),
        "kerchunk": partial(with_kerchunk, paths, target, server),
        "VirtualiZarr": partial(with_virtualizarr, paths, target, server),
    }
    traffic = Traffic(server)
    if server:
        contenders = {label: traffic.counted(label, work) for label, work in contenders.items()}
    row = race(
        f"Index {FILES:,} {'remote' if server else 'local'} netCDF files",
        contenders.pop("slabio"),
        contenders,
        before=partial(remove, target),
        check=lambda _: equal_to(values[::97])(slabio.open(target)["v"][::97]),
        turns=1,
    )
    return traffic.noted(row) if server else row


def opening(folder, paths, values):
    for form, target in {"JSON": folder / "all.json", "Parquet": folder / "all.parq"}.items():
        slabio.index(paths, target, concat="time")
        yield race(
            f"Open {FILES:,} netCDF files in xarray, through an index in {form}",
            partial(xarray.open_dataset, target, engine="slabio"),
            {"open_mfdataset": partial(xarray.open_mfdataset, paths, **TRUSTING)},
            check=lambda dataset: equal_to(values[::97])(np.asarray(dataset["v"][::97])),
            turns=1,
        )
