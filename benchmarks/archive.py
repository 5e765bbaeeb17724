"""An archive of gzip netCDF files with one variable each, beside CDO, NCO and xarray.

The first rows time whole processes, start-up included. SLABIO_BENCH_ARCHIVE gives the archive's
size as ``MiB,files``; the default is ``1024,48``, and ``1024,480`` has ten times the files.
"""

import os
import shutil
import subprocess
import sys
import time
from functools import partial

import h5py
import netCDF4
import numpy as np
import xarray

import slabio
from benchmarks.harness import MIB, Timing, equal_to, field, race, remove
from benchmarks.server import serving

SIZE, FILES = map(int, os.environ.get("SLABIO_BENCH_ARCHIVE", "1024,48").split(","))
NAMES = ("tas", "pr", "psl", "huss")
LAT, LON = np.arange(-89.5, 90), np.arange(0.5, 360)
PERIODS = max(FILES // len(NAMES), 2)
DAYS = max(SIZE * MIB // (len(NAMES) * PERIODS * LAT.size * LON.size * 4), 1)
"""The steps of one file."""
SLOW = {"turns": 1 if SIZE > 512 else None, "lists_peers": True}
"""The peers take many seconds over a large archive."""

XARRAY = """
import glob, numpy as np, xarray as xr
def opened(pattern):
    return xr.open_mfdataset(
        sorted(glob.glob(pattern)), combine="nested", concat_dim="time", chunks={"time": -1},
        data_vars="minimal", coords="minimal", compat="override", join="override",
    )
"""
"""xarray's quickest settings, with a task for each file. It does not compare the coordinates."""


def write(path, name, first, values):
    with netCDF4.Dataset(path, "w") as file:
        file.history = f"from day {first}"
        axes = {"time": first + 0.5 + np.arange(len(values)), "lat": LAT, "lon": LON}
        units = ("days since 2000-01-01", "degrees_north", "degrees_east")
        for (dim, cells), unit in zip(axes.items(), units, strict=True):
            file.createDimension(dim, None if dim == "time" else len(cells))
            file.createVariable(dim, "f8", (dim,)).units = unit
            file[dim][:] = cells
        storage = {"zlib": True, "complevel": 1, "chunksizes": (1, *values.shape[1:])}
        file.createVariable(name, "f4", tuple(axes), **storage)[:] = values


def write_archive(folder, values):
    """Every file holds `values`. They are compressed once for each variable, to save time."""
    for name in NAMES:
        write(first := folder / f"{name}_0000.nc", name, 0, values)
        for period in range(1, PERIODS):
            with netCDF4.Dataset(shutil.copy(first, folder / f"{name}_{period:04}.nc"), "a") as f:
                f["time"][:], f.history = f["time"][:] + period * DAYS, f"period {period}"


def process(folder, *command):
    return partial(subprocess.run, command, cwd=folder, check=True, capture_output=True)


def python(folder, code):
    return process(folder, sys.executable, "-c", code)


def holding(path, name, expected):
    """Return a check of the file that a process has written."""

    def check(_):
        engine = "zarr" if path.suffix == ".zarr" else "netcdf4"
        with xarray.open_dataset(path, engine=engine) as found:
            if found.sizes["time"] != len(expected[0]):
                raise AssertionError("a contender wrote the wrong number of steps")
            equal_to(expected[1])(found[name][-1].values)

    return check


def box_row(folder, values):
    days = np.arange(PERIODS * DAYS // 4, PERIODS * DAYS * 3 // 4)
    first, last = map(str, np.datetime64("2000-01-01") + days[[0, -1]])
    sel = f"dict(time=slice({first!r}, {last!r}), lat=slice(30, 60), lon=slice(0, 40))"
    paths = sorted(path.name for path in folder.glob("tas_*.nc"))
    peers = {"xarray": python(folder, f"{XARRAY}\nopened('tas_*').sel({sel}).to_netcdf('o.nc')")}
    if shutil.which("cdo"):
        dates = f"-select,startdate={first}T00:00:00,enddate={last}T23:59:59"
        box = "-sellonlatbox,0,40,30,60"
        peers["CDO"] = process(folder, "cdo", "-z", "zip_1", box, dates, *paths, "o.nc")
    if shutil.which("ncrcat"):
        limits = [f"time,{first},{last} 23:59:59", "lat,30.,60.", "lon,0.,40."]
        flags = [word for limit in limits for word in ("-d", limit)]
        peers["ncrcat"] = process(folder, "ncrcat", "-h", *flags, *paths, "o.nc")
    return race(
        f"archive of {FILES} files: a date range and a box into one netCDF",
        python(folder, f"import slabio; slabio.convert('tas_*', 'o.nc', concat='time', sel={sel})"),
        peers,
        check=holding(folder / "o.nc", "tas", (days, values[days[-1] % DAYS, 120:150, :40])),
        before=partial(remove, folder / "o.nc"),
        **SLOW,
    )


def stations_row(folder, values):
    rows, columns = np.random.default_rng(0).integers(0, (len(LAT), len(LON)), (500, 2)).T
    points = {"lat": (LAT[rows] + 0.2).tolist(), "lon": (LON[columns] - 0.2).tolist()}
    ours = f"import slabio; slabio.convert('tas_*', 'o.nc', concat='time', points={points})"
    theirs = f"""{XARRAY}
points = {{key: xr.DataArray(at, dims="point") for key, at in {points}.items()}}
opened("tas_*").sel(points, method="nearest").compute().to_netcdf("o.nc")"""
    return race(
        f"archive of {FILES} files: 500 stations' series",
        python(folder, ours),
        {"xarray on dask": python(folder, theirs)},
        check=holding(folder / "o.nc", "tas", (range(PERIODS * DAYS), values[-1, rows, columns])),
        before=partial(remove, folder / "o.nc"),
        **SLOW,
    )


def store_row(folder, values):
    theirs = f"""{XARRAY}
merged = xr.merge([opened(name + "_*") for name in {NAMES}], compat="override", join="override")
merged.to_zarr("o.zarr", encoding={{name: {{"chunks": (1, 180, 360)}} for name in {NAMES}}})"""
    return race(
        f"archive of {FILES} files: all into one Zarr store",
        python(folder, "import slabio; slabio.convert('*_*.nc', 'o.zarr', concat='time')"),
        {"xarray on dask": python(folder, theirs)},
        check=holding(folder / "o.zarr", "pr", (range(PERIODS * DAYS), values[-1])),
        before=partial(remove, folder / "o.zarr"),
        nbytes=len(NAMES) * PERIODS * values.nbytes,
        **SLOW,
    )


def update_row(folder, step):
    """Both contenders are slabio. Each turn adds a day to stores that began with 1,000 and 10."""

    def updater(length):
        write(folder / "day.nc", "tas", 0, step)
        days = {"time": slabio.Coordinate(np.arange(length) + 0.5, ("time",), units)}
        old = np.broadcast_to(np.float32(280), (length, *step.shape[1:]))
        data = slabio.distribute(old, dims=("time", "lat", "lon"), coords={**days, **grid})
        slabio.save(data, store := folder / f"{length}.zarr", "tas", append="time")
        options = "append='time', duplicates='first'"
        run = python(folder, f"import slabio; slabio.convert('day.nc', '{store}', {options})")

        def add():
            write(folder / "day.nc", "tas", len(slabio.open(store)["time"]), step)
            start = time.perf_counter()
            run()
            return Timing(time.perf_counter() - start)

        return add

    units, grid = {"units": "days since 2000-01-01"}, {"lat": LAT, "lon": LON}
    row = race(
        "archive: add one file to a store of 1,000",
        updater(1000),
        {"the same at 10": updater(10)},
        check=lambda _: None,
    )
    for length in (10, 1000):
        equal_to(step[0])(slabio.open(folder / f"{length}.zarr")["tas"][length])
    return row


def join_rows(folder, values):
    """Patches and stations' series, each from newly opened files."""
    paths, random = sorted(folder.glob("tas_*.nc")), np.random.default_rng(1)
    corners = random.integers(0, (PERIODS * DAYS, 148, 328), (200, 3)).tolist()
    patches = [np.s_[t, y : y + 32, x : x + 32] for t, y, x in corners]
    rows, columns = random.integers(0, (len(LAT), len(LON)), (36, 2)).T
    few = paths[: max(250 // DAYS, 2)]

    def by_slabio(paths, keys):
        with slabio.open(paths, "tas", concat="time", cache=0) as dataset:
            return dataset["tas"].read_many(keys)

    def patches_by_h5py():
        opened = [h5py.File(path)["tas"] for path in paths]
        return np.stack([opened[t // DAYS][t % DAYS, y, x] for t, y, x in patches])

    def series_by_h5py():
        return np.concatenate([h5py.File(path)["tas"][...][:, rows, columns] for path in few]).T

    yield race(
        "join: 200 patches",
        partial(by_slabio, paths, patches),
        {"h5py": patches_by_h5py},
        check=equal_to(np.stack([values[t % DAYS, y, x] for t, y, x in patches])),
    )
    yield race(
        "join: 36 stations' series by read_many",
        partial(by_slabio, few, [np.s_[:, y, x] for y, x in zip(rows, columns, strict=True)]),
        {"h5py, one pass": series_by_h5py},
        check=equal_to(np.tile(values[:, rows, columns].T, len(few))),
    )


def dataset_rows(folder):
    """Twenty variables that share a curvilinear grid."""
    values, dims = field((300, 400), "f4"), ("y", "x")
    coords = {name: (dims, field(values.shape, seed=n)) for n, name in enumerate(("lat", "lon"))}
    dataset = xarray.Dataset({f"v{n}": (dims, values) for n in range(20)}, coords)
    dataset.to_netcdf(folder / "twenty.nc")
    dataset.to_zarr(folder / "box" / "twenty.zarr")

    def ours(source, **options):
        with slabio.open(source, **options) as opened:
            return opened.load()["v19"].local

    def theirs(source, **options):
        return xarray.load_dataset(source, **options)["v19"].values

    path, check = folder / "twenty.nc", equal_to(values)
    peers = {"xarray": partial(theirs, path, engine="netcdf4")}
    yield race("Dataset.load of 20 variables", partial(ours, path), peers, check=check)
    with serving(folder) as server:
        from obstore.store import S3Store
        from zarr.storage import ObjectStore

        options = {"endpoint": server.url, "region": "us-east-1", "skip_signature": True}
        client = S3Store(
            "box", prefix="twenty.zarr", client_options={"allow_http": True}, **options
        )
        yield race(
            "Dataset.load of 20 variables on S3",
            partial(ours, "s3://box/twenty.zarr", storage_options=options),
            {"xarray": partial(theirs, ObjectStore(client, read_only=True), engine="zarr")},
            check=check,
        )


def refresh_row(folder):
    def follower(length):
        steps = slabio.distribute(np.ones((length, 32, 32), "f4"), dims=("time", "y", "x"))
        slabio.save(steps, path := folder / f"{length}.nc", "h", append="time", chunks=(1, 32, 32))
        dataset = slabio.open(path)

        def follow():
            slabio.save(np.full((32, 32), 2, "f4"), path, "h", append="time")
            start = time.perf_counter()
            dataset.refresh()
            last = dataset["h"][-1]
            seconds = time.perf_counter() - start
            equal_to(np.full((32, 32), 2))(last)
            return Timing(seconds)

        return follow

    name = "refresh, and read the newest of 10,000 steps"
    return race(name, follower(10_000), {"the same at 10": follower(10)}, check=lambda _: None)


def rows(folder):
    values = field((DAYS, len(LAT), len(LON)), "f4")
    write_archive(folder, values)
    yield box_row(folder, values)
    yield stations_row(folder, values)
    yield store_row(folder, values)
    yield update_row(folder, values[:1])
    yield from join_rows(folder, values)
    yield from dataset_rows(folder)
    yield refresh_row(folder)
