"""Copies and joins of files, beside the tools that people use for them.

The tools run as programs and slabio in this process, so their times include starting up.
"""

import shutil
import subprocess
from functools import partial

import h5py
import netCDF4
import xarray as xr

import slabio
from benchmarks.harness import Row, equal_to, field, race, remove

SHAPE = (520, 256, 256)
"""130 MiB of float32."""
FILES = 4
TURNS = 1
"""A peer that compresses anew takes seconds."""


def rows(folder):
    values, whole, copy = field(SHAPE, "f4"), folder / "whole.nc", folder / "copy.nc"
    steps, parts = len(values) // FILES, [folder / f"part{n}.nc" for n in range(FILES)]
    write(whole, values, 0)
    for number, part in enumerate(parts):
        write(part, values[number * steps : (number + 1) * steps], number * steps)

    def check(path, _):
        engine = (
            {"engine": "zarr", "consolidated": False} if path.is_dir() else {"engine": "netcdf4"}
        )
        with xr.open_dataset(path, **engine) as dataset:
            equal_to(values)(dataset["t"].values)

    options = {"check": partial(check, copy), "before": partial(remove, copy)}
    options["nbytes"] = values.nbytes
    name, ours = "Copy 130 MiB of gzip netCDF, as gzip", partial(slabio.convert, whole, copy)
    yield against_tool(name, ours, ["nccopy", whole, copy], turns=TURNS, **options)
    yield against_tool(name, ours, ["h5repack", whole, copy], **options)
    name = f"Join {FILES} gzip netCDF files along time"
    ours = partial(slabio.convert, parts, copy, concat="time")
    yield against_tool(name, ours, ["ncrcat", "-h", *parts, copy], turns=TURNS, **options)
    store = folder / "copy.zarr"
    options |= {"check": partial(check, store), "before": partial(remove, store)}
    for label, asked in (("as shuffled gzip", {}), ("as zstd", {"compression": "zstd"})):
        yield race(
            f"Join {FILES} gzip netCDF files into Zarr, {label}",
            partial(slabio.convert, parts, store, concat="time", **asked),
            {"xarray": partial(join_with_xarray, parts, store)},
            turns=TURNS,
            note="xarray writes its default, zstd",
            **options,
        )
    yield small_datasets(folder / "small.h5", folder / "small-copy.h5")


def write(path, values, start):
    times = {"time": list(map(float, range(start, start + len(values))))}
    data = xr.DataArray(values, dims=("time", "y", "x"), coords=times)
    slabio.save(data, path, "t", compression="gzip", chunks=(2, 256, 256), unlimited="time")
    with netCDF4.Dataset(path) as file:
        assert file["t"].filters()["shuffle"]


def join_with_xarray(parts, store):
    with xr.open_mfdataset(parts, engine="netcdf4", combine="nested", concat_dim="time") as dataset:
        dataset.to_zarr(store, consolidated=False)


def against_tool(name, ours, command, **options):
    if shutil.which(tool := command[0]) is None:
        return Row(name, note=f"{tool} is not installed")
    return race(name, ours, {tool: partial(subprocess.run, command, check=True)}, **options)


def small_datasets(source, copy):
    arrays = {f"v{number}": values for number, values in enumerate(field((500, 32, 32)))}
    slabio.save(arrays, source)

    def check(_):
        with h5py.File(copy) as file:
            for name, values in arrays.items():
                equal_to(values)(file[name][...])

    return against_tool(
        f"Copy {len(arrays)} small datasets",
        partial(slabio.convert, source, copy),
        ["h5repack", source, copy],
        check=check,
        before=partial(remove, copy),
        nbytes=sum(values.nbytes for values in arrays.values()),
    )
