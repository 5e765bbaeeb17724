"""Calls whose cost lies in their overhead: short scripts, small files, and scattered or odd reads.

Each timed call gets a file that slabio has not seen, or one whose time has changed, so that nothing
that slabio keeps of a file's metadata or chunks can help it.
"""

import itertools
import os
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import scipy.io
import xarray

import slabio
from benchmarks.harness import Row, equal_to, field, race, remove
from benchmarks.hdf5 import read_h5py, read_netcdf4, write_h5py
from benchmarks.limits import bare_commit, bare_write

TINY_FILES = 100


def read_part(path, key):
    with h5py.File(path) as file:
        return file["v"][key]


def load(path, name="v", **options):
    return slabio.load(path, name, **options).local


def read_race(name, path, ours, peers, expected):
    """A race of reads from one file. Another file is loaded in between, to replace kept headers."""
    other = path.with_name(f"other{path.suffix}")
    slabio.save(np.zeros((1, 1, 1)), other, "v", mode="w")

    def forget():
        path.touch()
        slabio.load(other, "v")

    return race(name, ours, peers, check=equal_to(expected), before=forget)


def start_up(folder):
    write_h5py(path := folder / "start.h5", np.arange(1000.0))

    def script(text):
        command = [sys.executable, "-c", text, str(path)]
        return partial(subprocess.check_output, command, text=True)

    yield race(
        "A script that imports slabio and loads one array",
        script("import sys, slabio; print(slabio.load(sys.argv[1], 'v').local.sum())"),
        {"h5py": script("import sys, h5py; print(h5py.File(sys.argv[1])['v'][...].sum())")},
        check=equal_to("499500.0\n"),
    )


def tiny_files(folder):
    """Neighbours differ in length, so that no file's metadata is that of the one before."""
    arrays = [np.arange(100.0 + n) for n in range(TINY_FILES)]
    paths = [folder / f"tiny{n}.h5" for n in range(TINY_FILES)]
    is_all = equal_to(np.concatenate(arrays))
    yield race(
        f"Save {TINY_FILES} tiny HDF5 files",
        lambda: list(map(slabio.save, arrays, paths, itertools.repeat("v"))),
        {"h5py": lambda: list(map(write_h5py, paths, arrays))},
        check=lambda _: is_all(np.concatenate(list(map(read_h5py, paths)))),
        before=partial(remove, *paths),
        limit=lambda: list(map(partial(bare_commit, write_h5py), paths, arrays)),
    )
    list(map(write_h5py, paths, arrays))
    yield race(
        f"Load {TINY_FILES} tiny HDF5 files",
        lambda: list(map(load, paths)),
        {"h5py": lambda: list(map(read_h5py, paths))},
        check=lambda result: is_all(np.concatenate(result)),
    )


def parts(folder):
    values, random = field((128, 256, 256), "f4"), np.random.default_rng(0)
    with h5py.File(path := folder / "chunk.h5", "w") as file:
        file.create_dataset("v", data=values, chunks=values.shape)
    ours, peers = partial(load, path, select=5), {"h5py": partial(read_part, path, 5)}
    yield read_race("A plane of an unfiltered chunk of 32 MiB", path, ours, peers, values[5])
    values = field((200_000, 32), "f4")
    write_h5py(path := folder / "rows.h5", values)
    for name, key in {
        "A mask of half the rows": random.random(len(values)) < 0.5,
        "A mask of a tenth of the rows": random.random(len(values)) < 0.1,
        "2,000 scattered rows": np.sort(random.choice(len(values), 2000, replace=False)),
    }.items():
        peers = {"h5py and NumPy": lambda key=key: read_h5py(path)[key]}
        if key.dtype != bool:  # h5py takes seconds for a mask.
            peers["h5py"] = partial(read_part, path, key)
        ours = partial(load, path, select=(key,))
        yield read_race(f"{name} of a contiguous array", path, ours, peers, values[key])


def many_objects(folder):
    values = field((50_000, 16), "f4")
    for label, filters in {"": {}, " gzip": {"compression": "gzip", "shuffle": True}}.items():
        with h5py.File(path := folder / "chunks.h5", "w") as file:
            file.create_dataset("v", data=values, chunks=(1, 16), **filters)
        ours, peers = partial(load, path), {"h5py": partial(read_h5py, path)}
        yield read_race(f"Read 50,000 tiny{label} chunks", path, ours, peers, values)
    values = field((1000, 16, 16))
    with h5py.File(path := folder / "datasets.h5", "w") as file:
        for number, block in enumerate(values):
            file[f"v{number:04}"] = block

    def read_all(open_file):
        with open_file(path) as file:
            return [variable[...] for variable in file.values()]

    ours, peers = partial(read_all, slabio.open), {"h5py": partial(read_all, h5py.File)}
    yield read_race("Read 1,000 small datasets", path, ours, peers, values)


def records(folder):
    yield records_of(folder / "records.nc", 500, 8, 16)
    yield records_of(folder / "records.nc", 50_000, 1, 1)


def records_of(path, steps, rows, columns):
    values = field((50, steps, rows, columns), "f4")
    names = [f"v{number}" for number in range(len(values))]
    with netCDF4.Dataset(path, "w", format="NETCDF3_64BIT_OFFSET") as file:
        for dim, length in {"time": None, "y": rows, "x": columns}.items():
            file.createDimension(dim, length)
        variables = [file.createVariable(name, "f4", ("time", "y", "x")) for name in names]
        for variable, block in zip(variables, values, strict=True):
            variable[...] = block

    def with_scipy():
        with scipy.io.netcdf_file(path) as file:
            return [file.variables[name][...].astype("=f4") for name in names]

    return read_race(
        f"Classic netCDF: read 50 record variables, {steps:,} steps of {rows * columns}",
        path,
        lambda: [array.local for array in slabio.open(path).load().values()],
        {"SciPy": with_scipy},
        values,
    )


def default_fill(folder):
    """Without ``_FillValue``, slabio looks for netCDF's default, which the peer does not."""
    values, path = field((128, 512, 512), "f4"), folder / "plain.nc"
    with netCDF4.Dataset(path, "w") as file:
        for dim, length in zip("zyx", values.shape, strict=True):
            file.createDimension(dim, length)
        file.createVariable("v", "f4", tuple("zyx"))[...] = values
    ours, peers = partial(load, path), {"netCDF4, not masking": partial(read_netcdf4, path)}
    yield read_race("netCDF contiguous floats: read", path, ours, peers, values)


def unusual_types(folder):
    def read_text(path):
        with h5py.File(path) as file:
            return file["v"].asstr()[...]

    def read_masked(path):
        with netCDF4.Dataset(path) as file:
            return file["v"][...]

    numbers = field((2000, 2000), "f4")
    table = np.rec.fromarrays(numbers.reshape(4, -1), formats="f8,f4,i4,i2", names="a,b,c,d")
    words = np.array([f"station {n}" for n in range(100_000)], object)
    masked = np.ma.masked_less(numbers.astype("i2"), 280)
    npy = np.save, np.load
    transposing = (
        lambda path, values: np.save(path, np.ascontiguousarray(values)),
        lambda path: np.ascontiguousarray(np.load(path)),
    )
    for name, values, suffix, peer, write, read in [
        ("Text", words, ".h5", "h5py", write_h5py, read_text),
        ("Masked integers", masked, ".nc", "netCDF4", write_masked, read_masked),
        ("Dates", np.arange(2**22).astype("M8[s]"), ".npy", "NumPy", *npy),
        ("Records", np.asarray(table), ".h5", "h5py", write_h5py, read_h5py),
        ("Fortran order", np.asfortranarray(numbers), ".h5", "h5py", write_h5py, read_h5py),
        ("Fortran order", np.asfortranarray(numbers), ".npy", "NumPy", *npy),
        ("Fortran to C order", np.asfortranarray(numbers), ".npy", "NumPy", *transposing),
    ]:
        stored = np.ascontiguousarray(np.ma.filled(values, -1))
        path, is_right = folder / f"type{suffix}", equal_to(stored)
        yield race(
            f"{name}, {suffix}: write",
            partial(slabio.save, values, path, "v"),
            {peer: partial(write, path, values)},
            check=lambda _, p=path, read=read, ok=is_right: ok(np.ma.filled(read(p), -1)),
            before=partial(remove, path),
            limit=None
            if values.dtype.hasobject
            else partial(bare_commit, bare_write, path, stored),
        )
        (np.save if suffix == ".npy" else write)(path, values)
        if suffix == ".h5" and not values.flags.c_contiguous:
            continue  # HDF5 stores C order, so there is nothing special to read.
        yield race(
            f"{name}, {suffix}: read",
            partial(load, path),
            {peer: partial(read, path)},
            check=lambda result, ok=is_right: ok(np.ma.filled(result, -1)),
        )


def write_masked(path, values):
    with netCDF4.Dataset(path, "w") as file:
        for dim, length in zip("yx", values.shape, strict=True):
            file.createDimension(dim, length)
        file.createVariable("v", values.dtype, tuple("yx"), fill_value=-99)[...] = values


def engine_race(name, work, paths):
    """``work(engine)`` with both engines, which must give the same values."""
    return race(
        f"xarray engine: {name}",
        partial(work, "slabio"),
        {"engine netcdf4": partial(work, "netcdf4")},
        check=partial(np.testing.assert_equal, desired=work("netcdf4")),
        before=lambda: [os.utime(path, (n, n)) for n, path in enumerate(paths)],
    )


def xarray_engine(folder):
    values, random = field((96, 360, 360), "f4"), np.random.default_rng(0)
    dataset = xarray.Dataset({"v": (("time", "y", "x"), values)}, {"time": np.arange(96)})
    encoding = {"v": {"zlib": True, "complevel": 1, "chunksizes": (24, 90, 90)}}
    dataset.to_netcdf(path := folder / "steps.nc", encoding=encoding)
    stations = {dim: xarray.DataArray(random.integers(0, 360, 200), dims="id") for dim in "yx"}
    files = [folder / f"step{n}.nc" for n in range(48)]
    for number, file in enumerate(files):
        dataset.isel(time=[number], y=slice(90)).to_netcdf(file)

    def steps(engine):
        with xarray.open_dataset(path, engine=engine) as opened:
            return [opened["v"][step].values for step in range(len(values))]

    def series(engine):
        with xarray.open_dataset(path, engine=engine) as opened:
            return opened["v"].isel(stations).values

    def joined(engine):
        with xarray.open_mfdataset(files, engine=engine) as opened:
            return opened["v"].values

    yield engine_race("each step, of chunks that span time", steps, [path])
    yield engine_race("200 stations by isel", series, [path])
    yield engine_race(f"open_mfdataset of {len(files)} files", joined, files)
    if not (data := os.environ.get("SLABIO_TEST_DATA")):
        yield Row("xarray engine: real files", note="SLABIO_TEST_DATA does not name their folder")
        return
    real = sorted(Path(data).parent.glob("samples/fields/*.nc"))

    def load_all(engine):
        loaded = [xarray.load_dataset(file, engine=engine, decode_times=False) for file in real]
        return [{name: v.values for name, v in each.variables.items()} for each in loaded]

    with warnings.catch_warnings(action="ignore"):
        yield engine_race(f"load {len(real)} small real files", load_all, [])


def small_pfb(folder):
    from parflow.tools.io import read_pfb, write_pfb

    arrays = [field((5, 40 + n, 40)) for n in range(TINY_FILES)]
    paths = [str(folder / f"small{n}.pfb") for n in range(TINY_FILES)]
    for path, values in zip(paths, arrays, strict=True):
        write_pfb(path, values, dist=False)
    yield race(
        f"Load {TINY_FILES} small PFB files",
        lambda: list(map(load, paths)),
        {"pftools": lambda: list(map(read_pfb, paths))},
        check=lambda result: equal_to(np.hstack(arrays))(np.hstack(result)),
    )


GROUPS = [
    *(start_up, tiny_files, parts, many_objects, records, default_fill),
    *(unusual_types, xarray_engine, small_pfb),
]


def rows(folder):
    for group in GROUPS:
        yield from group(folder)
