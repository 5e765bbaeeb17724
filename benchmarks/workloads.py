"""Short jobs of slabio alone, in the shape of the other modules' rows, for shortcuts.py.

`workloads` makes their files, and returns each job under its name.
"""

import itertools
import shutil
from functools import partial

import netCDF4
import numpy as np

import slabio
from benchmarks.harness import field, remove
from slabio.cache import Cache

FILES = 150


def workloads(folder, url):
    """`url` serves the files of `folder`."""
    kinds = series, whole_arrays, small_calls, tables, evaluations, partial(remote, url=url)
    return {name: job for kind in kinds for name, job in kind(folder)}


def repeat(count, call, *arguments, **options):
    def job():
        for _ in range(count):
            call(*arguments, **options)

    return job


def write_day(path, number, differs, is_packed=False):
    with netCDF4.Dataset(path, "w") as file:
        file.history = f"run {number * differs}"
        for dim, cells in {"time": [number], "lat": range(18), "lon": range(36)}.items():
            file.createDimension(dim, len(cells))
            file.createVariable(dim, "f8", (dim,))[:] = list(cells)
        file["time"].units = f"days since {2000 + number // 30 * is_packed}-01-01"
        variable = file.createVariable("v", "i2" if is_packed else "f4", tuple(file.dimensions))
        variable.setncatts({"scale_factor": 0.1} if is_packed else {})
        variable[0] = field((18, 36), seed=number)
    return path


def series(folder):
    kinds = {"equal": (False, False), "differing": (True, False), "packed": (True, True)}
    for label, kind in kinds.items():
        paths = [write_day(folder / f"{label}{n}.nc", n, *kind) for n in range(FILES)]
        yield f"opening files with {label} headers", partial(slabio.open, paths, concat="time")
    for label, shape, topology in ("", (4, 40, 48), (4, 4, 1)), (" wide", (2, 64, 64), (16, 16, 1)):
        paths = [folder / f"run{len(label)}.out.press.{n:05d}.pfb" for n in range(FILES)]
        slabio.save(field(shape), paths[0], topology=topology)
        for path in paths[1:]:
            shutil.copyfile(paths[0], path)
        point = {"stack": "time", "select": {"z": 1, "y": 20, "x": 30}}
        yield f"a point's series in{label} PFB files", partial(slabio.load, paths, **point)
    yield "a loop of PFB loads", repeat(20, slabio.load, paths[0])


def whole_arrays(folder):
    values = field((32, 512, 512), "f4")
    storages = {
        "HDF5": ("a.h5", {}),
        "gzip HDF5": ("gzip.h5", {"compression": "gzip", "chunks": (1, 512, 512)}),
        "blosc Zarr": ("blosc.zarr", {"compression": "blosc", "chunks": (1, 512, 512)}),
        "plain Zarr": ("plain.zarr", {"compression": "none", "chunks": (1, 512, 512)}),
        "small Zarr chunks": ("small.zarr", {"compression": "none", "chunks": (4, 32, 32)}),
        "PFB": ("a.pfb", {"topology": (8, 8, 8)}),
    }
    for label, (name, options) in storages.items():
        slabio.save(values, folder / name, **options)
        yield f"loading {label}", partial(slabio.load, folder / name)
        yield f"saving {label}", partial(save_anew, values, folder / f"new-{name}", **options)
    yield "replacing HDF5", partial(slabio.save, values, folder / "again.h5", mode="w")
    yield "loading as float64", partial(slabio.load, folder / "gzip.h5", dtype="f8")
    for label, name in {"gzip HDF5": "gzip.h5", "blosc Zarr": "blosc.zarr"}.items():
        part = {"select": np.s_[:2, :400]}
        yield f"a loop of partial loads of {label}", repeat(20, slabio.load, folder / name, **part)
    slabio.save(values.astype("f8"), folder / "f8.h5")
    yield "loading as float32", partial(slabio.load, folder / "f8.h5", dtype="f4")
    slabio.save(values, folder / "shards.zarr", chunks=(1, 32, 32), shards=(32, 256, 256))
    for label, name in {"HDF5": "a.h5", "shards": "shards.zarr"}.items():
        yield f"windows of {label}", partial(windows, folder / name)


def save_anew(data, path, **options):
    slabio.save(data, path, **options)
    remove(path)


def windows(path):
    with slabio.open(path) as dataset:
        (variable,) = dataset.values()
        for z, y, x in np.random.default_rng(0).integers(0, (32, 480, 480), (300, 3)).tolist():
            variable[z, y : y + 20, x : x + 20]


def small_calls(folder):
    fields = {f"v{n}": values for n, values in enumerate(field((200, 32, 32)))}
    step = dict(itertools.islice(fields.items(), 12))
    yield "saving small variables", partial(save_anew, fields, folder / "fields.h5")
    yield "a writer's steps", partial(write_steps, step, folder / "steps.nc")
    large = {f"v{n}": values for n, values in enumerate(field((4, 256, 512), "f4"))}
    yield "a writer's gzip steps", partial(write_steps, large, folder / "steps.nc", 20, "gzip")
    yield "a loop of appends", partial(append_steps, step, folder / "appends.nc")
    for suffix in ".npy", ".h5", ".zarr":
        slabio.save(fields["v0"], path := folder / f"tiny{suffix}")
        yield f"a loop of loads from {suffix}", repeat(100, slabio.load, path)
    slabio.save(fields["v0"], path := folder / "tiny-gzip.h5", compression="gzip")
    yield "a loop of loads with gzip", repeat(100, slabio.load, path)


def write_steps(step, path, count=100, compression="none"):
    with slabio.Writer(path, "time", mode="w", compression=compression, durable=False) as out:
        for number in range(count):
            out.write(step, at=number)
    remove(path)


def append_steps(step, path):
    arrays = {name: slabio.distribute(values, dims=("y", "x")) for name, values in step.items()}
    for _ in range(10):
        slabio.save(arrays, path, append="time")
    remove(path)


def tables(folder):
    values = field((100_000, 10))
    for name, rows in {"a.csv": values, "a.csv.gz": values[:40_000], "b.csv": values[:20]}.items():
        slabio.save(rows, folder / name)
    yield "loading CSV", partial(slabio.load, folder / "a.csv")
    yield "saving CSV", partial(save_anew, values, folder / "new.csv")
    yield "a loop of CSV loads", repeat(30, slabio.load, folder / "b.csv")
    yield "a loop of CSV saves", repeat(30, save_anew, values[:20], folder / "new.csv")
    yield "streaming gzipped CSV", partial(stream, folder / "a.csv.gz")


def stream(path):
    with slabio.open(path) as dataset:
        (variable,) = dataset.values()
        for start in range(0, len(variable), 4000):
            variable[start : start + 4000]


def evaluations(folder):
    points = np.random.default_rng(0).random((100, 10, 1))
    entries = [[{f"{name}{n}": x[n] for n in range(10)} for name in "xy"] for x in points]

    def store(path):
        cache = Cache(path)
        for inputs, outputs in entries:
            cache.store(inputs, outputs)
        cache.close()

    def store_anew():
        (home := folder / "stores").mkdir()
        store(home / "a.h5")
        remove(home)

    def look_up(path, tolerance):
        with Cache(path, tolerance=tolerance) as cache:
            for inputs, _ in entries * 3:
                cache.lookup({name: x + tolerance / 2 for name, x in inputs.items()})

    def look_up_in_a_copy():
        (home := folder / "copies").mkdir()
        look_up(shutil.copyfile(folder / "cache.h5", home / "a.h5"), 0.0)
        remove(home)

    store(folder / "cache.h5")
    yield "storing in a cache", store_anew
    yield "exact hits", partial(look_up, folder / "cache.h5", 0.0)
    yield "hits with a tolerance", partial(look_up, folder / "cache.h5", 1e-6)
    yield "hits in a file copied alone", look_up_in_a_copy


def remote(folder, url):
    urls = [f"{url}/differing{n}.nc" for n in range(30)]
    yield "joining remote files", partial(slabio.load, urls, "v", concat="time")
