"""The formats of the conformance suite, each with its own library as writer and reader.

A format joins the suite with one entry in `CASES`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import h5py
import netCDF4
import numpy as np

from slabio.file_formats.hdf5.pipeline import plugins

hdf5plugin = plugins()
REAL = ("i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8")
NUMERIC = ("?", *REAL, "f2", "c8", "c16")


@dataclass(frozen=True)
class Case:
    id: str
    suffix: str
    write: Callable
    """``write(path, array)`` stores the variable "v" with the format's library."""
    read: Callable
    options: dict = field(default_factory=dict)
    """For `slabio.save`; ``chunks`` is one length for all axes."""
    dtypes: tuple = NUMERIC
    ndims: tuple = (0, 1, 2, 3, 4)
    empty: bool = True
    """Whether an axis may have length zero."""
    labels: bool = False
    append: bool = False
    region: bool = False


def small_chunks(array):
    return tuple(min(3, n) for n in array.shape) if array.ndim and array.size else None


def write_hdf5(path, array, byteorder="=", userblock=0, **filters):
    with h5py.File(path, "w", userblock_size=userblock) as file:
        chunks = small_chunks(array) if filters else None
        values = array.astype(array.dtype.newbyteorder(byteorder))
        file.create_dataset("v", data=values, chunks=chunks, **(filters if chunks else {}))


def read_hdf5(path):
    with h5py.File(path) as file:
        return file["v"][...]


def write_netcdf(path, array, format="NETCDF4", unlimited=False, **filters):
    with netCDF4.Dataset(path, "w", format=format) as file:
        for axis, n in enumerate(array.shape):
            file.createDimension(f"d{axis}", None if unlimited and not axis else n)
        if filters and (chunks := small_chunks(array)):
            filters["chunksizes"] = chunks
        variable = file.createVariable("v", array.dtype, tuple(file.dimensions), **filters)
        if array.size:
            variable[...] = array


def read_netcdf(path):
    with netCDF4.Dataset(path) as file:
        file.set_auto_maskandscale(False)
        return np.asarray(file["v"][...])


def write_npy(path, array, order="C", byteorder="="):
    np.save(path, np.asarray(array, array.dtype.newbyteorder(byteorder), order=order))


def write_pfb(path, array, topology=(1, 1, 1)):
    from parflow.tools.io import write_pfb

    p, q, r = (min(parts, n) for parts, n in zip(topology, array.shape[::-1], strict=True))
    write_pfb(str(path), array, p=p, q=q, r=r, dist=False)


def read_pfb(path):
    from parflow.tools.io import read_pfb

    values = read_pfb(str(path))
    return np.where(values == np.finfo("f4").min, np.nan, values)  # ParFlow's inactive cells.


def write_csv(path, array, **options):
    np.savetxt(path, array, "%d" if array.dtype.kind == "i" else "%.17g", **options)


def read_csv(path):
    try:
        return np.loadtxt(path, np.int64, delimiter=",", ndmin=2)
    except ValueError:
        return np.loadtxt(path, delimiter=",", ndmin=2)


def write_zarr(path, array, byteorder="=", sharded=False, **options):
    import zarr

    chunks = tuple(max(min(3, n), 1) for n in array.shape)
    shards = tuple(2 * n for n in chunks) if sharded and array.ndim else None
    group = zarr.open_group(path, mode="w", zarr_format=options.pop("zarr_format", 3))
    dtype = array.dtype.newbyteorder(byteorder)
    stored = group.create_array(
        "v", shape=array.shape, dtype=dtype, chunks=chunks, shards=shards, **options
    )
    stored[...] = array


def read_zarr(path):
    import zarr

    return np.asarray(zarr.open_group(path, mode="r")["v"][...])


_FULL = {"labels": True, "append": True, "region": True}
_hdf5 = partial(Case, suffix=".h5", read=read_hdf5, **_FULL)
_netcdf = partial(Case, suffix=".nc", read=read_netcdf, dtypes=REAL, **_FULL)
_zarr = partial(Case, suffix=".zarr", read=read_zarr, **_FULL)
_classic = partial(_netcdf, dtypes=("i1", "i2", "i4", "f4", "f8"), empty=False, labels=False)
_pfb = partial(Case, suffix=".pfb", read=read_pfb, dtypes=("f8",), ndims=(3,), empty=False)

CASES = [
    _hdf5("hdf5", write=partial(write_hdf5, byteorder=">", userblock=512)),
    _hdf5(
        "hdf5-gzip",
        write=partial(
            write_hdf5, userblock=1024, compression="gzip", shuffle=True, fletcher32=True
        ),
        options={"compression": "gzip", "chunks": 3, "fletcher32": True},
    ),
    _hdf5(
        "hdf5-zstd",
        write=partial(write_hdf5, byteorder=">", **hdf5plugin.Zstd()),
        options={"compression": "zstd", "chunks": 4},
    ),
    _hdf5(
        "hdf5-blosc",
        write=partial(write_hdf5, **hdf5plugin.Blosc()),
        options={"compression": "blosc"},
    ),
    _hdf5("hdf5-lzf", write=partial(write_hdf5, compression="lzf"), options={"chunks": 2}),
    _netcdf("netcdf", write=write_netcdf),
    _netcdf(
        "netcdf-gzip",
        write=partial(write_netcdf, unlimited=True, zlib=True, fletcher32=True),
        options={"compression": "gzip", "chunks": 3},
    ),
    Case(
        "csv",
        ".csv",
        partial(write_csv, delimiter=","),
        read_csv,
        dtypes=("i8", "f8"),
        ndims=(2,),
        empty=False,
    ),
    _zarr("zarr", write=write_zarr, options={"chunks": 4}),
    _zarr(
        "zarr-shards",
        write=partial(write_zarr, sharded=True),
        options={"compression": "gzip", "chunks": 3, "shards": -1},
    ),
    _zarr(
        "zarr-v2",
        write=partial(write_zarr, zarr_format=2, byteorder=">", order="F"),
        options={"zarr_format": 2, "compression": "blosc"},
    ),
    _classic(
        "cdf-1",
        write=partial(write_netcdf, format="NETCDF3_CLASSIC", unlimited=True),
        options={"netcdf_format": "cdf1"},
    ),
    _classic(
        "cdf-2",
        write=partial(write_netcdf, format="NETCDF3_64BIT_OFFSET"),
        options={"netcdf_format": "cdf2"},
    ),
    _classic(
        "cdf-5",
        write=partial(write_netcdf, format="NETCDF3_64BIT_DATA", unlimited=True),
        options={"netcdf_format": "cdf5"},
        dtypes=REAL,
    ),
    Case("npy", ".npy", write_npy, np.load, region=True),
    Case(
        "npy-fortran",
        ".npy",
        partial(write_npy, order="F", byteorder=">"),
        np.load,
        {"order": "F"},
        region=True,
    ),
    _pfb("pfb", write=partial(write_pfb, topology=(3, 2, 2)), options={"topology": (2, 1, 1)}),
]
