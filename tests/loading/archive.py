"""A small archive as climate models write them: one variable a file, and a file for each year."""

import numpy as np
import xarray as xr

from tests.support import sample

LAT, LON, LEV = np.linspace(87.5, -87.5, 36), np.arange(0, 360, 7.5), [1000.0, 850.0, 500.0]
DATES = xr.coders.CFDatetimeCoder(use_cftime=True)


def year_of(name, year, calendar="360_day"):
    """Twelve months of a variable, with bounds, and with times counted from the year's start."""
    units = {"units": f"days since {year}-01-01", "calendar": calendar}
    starts = 30.0 * np.arange(12)
    values = sample((12, 3, 36, 48), "f4", seed=year + len(name))
    attrs = {"units": "K", "cell_methods": "time: mean", "coordinates": "height"}
    return xr.Dataset(
        {
            name: (("time", "lev", "lat", "lon"), values, attrs),
            "time_bnds": (("time", "nb"), np.stack([starts, starts + 30], 1)),
            "lon_bnds": (("lon", "nb"), np.stack([LON - 3.75, LON + 3.75], 1)),
            "height": ((), 2.0),
        },
        {
            "time": ("time", starts + 15, {**units, "bounds": "time_bnds"}),
            "lev": ("lev", LEV, {"units": "hPa", "axis": "Z"}),
            "lat": ("lat", LAT, {"units": "degrees_north"}),
            "lon": ("lon", LON, {"units": "degrees_east", "bounds": "lon_bnds"}),
        },
    )


def write_archive(folder, names=("tas", "pr"), years=(2000, 2001), chunks=(1, 1, 12, 12)):
    for name in names:
        for year in years:
            data = year_of(name, year)
            encoding = {key: {"_FillValue": None} for key in data.variables}
            encoding[name] |= {"zlib": True, "complevel": 1, "chunksizes": chunks}
            data.to_netcdf(folder / f"{name}_{year}.nc", encoding=encoding, unlimited_dims=["time"])


def by_xarray(folder, name="tas"):
    paths = sorted(folder.glob(f"{name}_*.nc"))
    return xr.concat([xr.load_dataset(path, decode_times=DATES)[name] for path in paths], "time")
