"""An archive of gzip netCDF files with one variable each, beside CDO, NCO and xarray.

The rows of the archive time whole processes, start-up included. SLABIO_BENCH_ARCHIVE gives its size
in MiB, and the numbers of files to cut it into; the default is ``1024,48,480``. zlib compresses it,
as it does real archives. xarray takes so long that it runs only once in each of these rows.
"""

import functools
import itertools
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import xarray

import slabio
from benchmarks.harness import MIB, TURNS, Timing, equal_to, field, measure, race, remove
from benchmarks.server import serving

SIZE, *FILE_COUNTS = map(int, os.environ.get("SLABIO_BENCH_ARCHIVE", "1024,48,480").split(","))
NAMES = ("tas", "pr", "psl", "huss")
LAT, LON = np.arange(-89.5, 90), np.arange(0.5, 360)
EUROPE = (slice(120, 150), np.r_[350:360, 0:40])
"""The cells from 30 to 60 degrees north, and from 10 west to 40 east."""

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


@dataclass(frozen=True)
class Archive:
    """For each of `NAMES`, `periods` files that all hold `values`."""

    folder: Path
    periods: int
    values: np.ndarray

    @classmethod
    def write(cls, folder, files):
        """The values are compressed once, and the other files are edited copies."""
        periods = max(files // len(NAMES), 2)
        days = max(round(SIZE * MIB / (len(NAMES) * periods * LAT.size * LON.size * 4)), 1)
        folder.mkdir()
        write(model := folder / "model", "v", 0, values := field((days, len(LAT), len(LON)), "f4"))
        for name, period in itertools.product(NAMES, range(periods)):
            with netCDF4.Dataset(shutil.copy(model, folder / f"{name}_{period:04}.nc"), "a") as f:
                f["time"][:], f.history = f["time"][:] + period * days, f"period {period}"
                f.renameVariable("v", name)
        return cls(folder, periods, values)

    @property
    def days(self):
        return self.periods * len(self.values)

    def race(self, job, ours, peers, target, name, steps, last, **options):
        """Race processes that write `steps` of the variable `name`, which end with `last`."""

        def check(_):
            engine = "zarr" if target.endswith(".zarr") else "netcdf4"
            with xarray.open_dataset(self.folder / target, engine=engine) as found:
                equal_to(steps)(found.sizes["time"])
                equal_to(last)(found[name][-1].values)

        return race(
            f"archive of {len(NAMES) * self.periods} files: {job}",
            python(self.folder, f"import slabio; slabio.convert({ours}, concat='time')"),
            peers,
            check=check,
            before=lambda: remove(self.folder / target, *self.folder.glob("*.part")),
            turns=min(TURNS, 3),
            lists_peers=True,
            **options,
        )


def process(folder, *command):
    return partial(subprocess.run, command, cwd=folder, check=True, capture_output=True)


def python(folder, code):
    return process(folder, sys.executable, "-c", code)


def once(work):
    """A slow contender that is run and checked once. Its time then stands for every turn."""
    return functools.cache(lambda: measure(work)[0])


def box_row(archive, names):
    """Half of the days, over Europe. CDO and NCO get a process for each variable, side by side."""
    folder, days = archive.folder, np.arange(archive.days // 4, archive.days * 3 // 4)
    first, last = map(str, np.datetime64("2000-01-01") + days[[0, -1]])
    sel = f"time=slice({first!r}, {last!r}), lat=slice(30, 60)"
    script = f"""{XARRAY}
parts = [opened(name + "_*").sel({sel}).isel(lon={EUROPE[1].tolist()}) for name in {names}]
xr.merge(parts, compat="override", join="override").to_netcdf("o.nc")"""
    peers, parts = {"xarray": once(python(folder, script))}, [f"{name}.part" for name in names]

    def shell(cut, merge):
        cuts = "".join(f"{cut} {name}_*.nc {name}.part & " for name in names)
        return process(folder, "sh", "-ec", f"{cuts}wait; {merge}")

    rename = f"mv {parts[0]} o.nc"
    if shutil.which("cdo"):
        dates = f"-select,startdate={first}T00:00:00,enddate={last}T23:59:59"
        cdo = "cdo" if len(names) > 1 else "cdo -z zip_1"
        merge = f"cdo -z zip_1 merge {' '.join(parts)} o.nc" if len(names) > 1 else rename
        peers["CDO"] = shell(f"{cdo} -sellonlatbox,-10,40,30,60 {dates}", merge)
    if shutil.which("ncrcat"):
        cut = f"ncrcat -h -d 'time,{first},{last} 23:59:59' -d lat,30.,60. -d lon,350.,40."
        merge = "; ".join([rename, *(f"ncks -h -A {part} o.nc" for part in parts[1:])])
        peers["ncrcat"] = shell(cut, merge)
    pattern, which = ("*_*.nc", "all variables") if len(names) > 1 else ("tas_*", "one variable")
    return archive.race(
        f"a date range and a box of {which} into one netCDF",
        f"{pattern!r}, 'o.nc', sel=dict({sel}, lon=slice(-10, 40))",
        peers,
        *("o.nc", names[-1], len(days), archive.values[days[-1] % len(archive.values)][EUROPE]),
    )


def stations_row(archive):
    rows, columns = np.random.default_rng(0).integers(0, (len(LAT), len(LON)), (500, 2)).T
    points = {"lat": (LAT[rows] + 0.2).tolist(), "lon": (LON[columns] - 0.2).tolist()}
    theirs = f"""{XARRAY}
points = {{key: xr.DataArray(at, dims="point") for key, at in {points}.items()}}
opened("tas_*").sel(points, method="nearest").compute().to_netcdf("o.nc")"""
    return archive.race(
        "500 stations' series",
        f"'tas_*', 'o.nc', points={points}",
        {"xarray on dask": once(python(archive.folder, theirs))},
        *("o.nc", "tas", archive.days, archive.values[-1, rows, columns]),
    )


def store_row(archive):
    theirs = f"""{XARRAY}
merged = xr.merge([opened(name + "_*") for name in {NAMES}], compat="override", join="override")
merged.to_zarr("o.zarr", encoding={{name: {{"chunks": (1, 180, 360)}} for name in {NAMES}}})"""
    return archive.race(
        "all into one Zarr store",
        "'*_*.nc', 'o.zarr'",
        {"xarray on dask": once(python(archive.folder, theirs))},
        *("o.zarr", "pr", archive.days, archive.values[-1]),
        nbytes=len(NAMES) * archive.periods * archive.values.nbytes,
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


def join_rows(archive):
    """Patches and stations' series, each from newly opened files."""
    folder, values, days = archive.folder, archive.values, len(archive.values)
    paths, random = sorted(folder.glob("tas_*.nc")), np.random.default_rng(1)
    corners = random.integers(0, (archive.days, 148, 328), (200, 3)).tolist()
    patches = [np.s_[t, y : y + 32, x : x + 32] for t, y, x in corners]
    rows, columns = random.integers(0, (len(LAT), len(LON)), (36, 2)).T
    few = paths[: max(250 // days, 2)]

    def by_slabio(paths, keys):
        with slabio.open(paths, "tas", concat="time", cache=0) as dataset:
            return dataset["tas"].read_many(keys)

    def patches_by_h5py():
        opened = [h5py.File(path)["tas"] for path in paths]
        return np.stack([opened[t // days][t % days, y, x] for t, y, x in patches])

    def series_by_h5py():
        return np.concatenate([h5py.File(path)["tas"][...][:, rows, columns] for path in few]).T

    yield race(
        "join: 200 patches",
        partial(by_slabio, paths, patches),
        {"h5py": patches_by_h5py},
        check=equal_to(np.stack([values[t % days, y, x] for t, y, x in patches])),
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
    python(folder, "import dask.array, xarray, zarr")()  # No peer starts from a cold disk.
    for files in FILE_COUNTS:
        archive = Archive.write(folder / f"{files} files", files)
        yield box_row(archive, NAMES)
        yield box_row(archive, NAMES[:1])
        yield stations_row(archive)
        yield store_row(archive)
        if files == FILE_COUNTS[0]:
            yield from join_rows(archive)
        remove(archive.folder)
    yield update_row(folder, field((1, len(LAT), len(LON)), "f4"))
    yield from dataset_rows(folder)
    yield refresh_row(folder)
