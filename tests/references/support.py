"""Files for indexes, written by netCDF4, and indexes as fsspec and xarray read them."""

import netCDF4
import numpy as np
import xarray as xr

import slabio
from tests.support import assert_same

FORMS = (".json", ".parq")
GZIP = {"zlib": True, "shuffle": True, "chunksizes": (1, 3, 4)}


def write_month(path, start, steps=2, format="NETCDF4", scale=0.25, epoch=None, **storage):
    """A file with a packed variable, a plain one, a static one, bounds, a scalar and text."""
    epoch = start if epoch is None else epoch
    days = start - epoch + np.arange(steps)
    random = np.random.default_rng(start)
    with netCDF4.Dataset(path, "w", format=format) as file:
        file.setncatts({"title": "month", "levels": np.array([1, 2], "i2")})
        for dim, length in {"time": None, "y": 5, "x": 6, "nv": 2}.items():
            file.createDimension(dim, length)
        time = file.createVariable("time", "f8", ("time",))
        time.setncatts({"units": f"days since 2000-01-{epoch + 1:02}", "bounds": "time_bnds"})
        time[:] = days
        file.createVariable("time_bnds", "f8", ("time", "nv"))[:] = days[:, None] + [0, 1]
        file.createVariable("x", "f4", ("x",))[:] = np.arange(6)
        file.createVariable("lat", "f4", ("y", "x"))[:] = np.arange(30).reshape(5, 6)
        file.createVariable("crs", "i4", ())[...] = 4326
        dims = ("time", "y", "x")
        packed = file.createVariable("T", "i2", dims, fill_value=-99, **storage)
        packed.setncatts({"scale_factor": np.float32(scale), "coordinates": "lat"})
        packed[:] = np.ma.masked_less(random.uniform(0, 100, (steps, 5, 6)), 10)
        file.createVariable("U", "f8", dims)[:] = random.normal(size=(steps, 5, 6))
        if format == "NETCDF4":
            notes = np.array([f"día {start + step}" for step in range(steps)], object)
            file.createVariable("note", str, ("time",))[:] = notes
    return str(path)


def write_months(folder, lengths=(2, 2, 2), **options):
    starts = np.cumsum([0, *lengths]).tolist()
    return [
        write_month(folder / f"m{number}.nc", starts[number], length, **options)
        for number, length in enumerate(lengths)
    ]


def with_fsspec(index, **options):
    storage = {"fo": str(index), "remote_protocol": "file", **options.pop("storage", {})}
    settings = {"consolidated": False, "zarr_format": 2, "storage_options": storage}
    with xr.open_dataset("reference://", engine="zarr", **settings, **options) as dataset:
        return dataset.load()


def with_netcdf4(paths, dim="time"):
    parts = [xr.load_dataset(path, engine="netcdf4") for path in paths]
    return xr.concat(parts, dim, data_vars="minimal", coords="minimal", compat="override")


def assert_like_sources(index, sources, **options):
    """slabio finds the same in the index as in the files."""
    found, expected = slabio.open(index), slabio.open(sources, **options)
    assert list(found) == list(expected)
    np.testing.assert_equal(dict(found.attrs), dict(expected.attrs))
    for name in expected:
        a, b = found[name].load(split=None), expected[name].load(split=None)
        assert_same(a.local, b.local)
        assert (a.dims, set(a.coords)) == (b.dims, set(b.coords))
        for coord in b.coords:
            assert_same(a.coords[coord].values, b.coords[coord].values)
