"""What the tests of copies share: their source files, and the formats' own tools."""

import netCDF4
import numpy as np

from tests.support import sample

VARIANTS = [
    "NETCDF4",
    "NETCDF4_CLASSIC",
    "NETCDF3_CLASSIC",
    "NETCDF3_64BIT_OFFSET",
    "NETCDF3_64BIT_DATA",
]


def write_netcdf(path, variant="NETCDF4", start=0, **storage):
    with netCDF4.Dataset(path, "w", format=variant) as file:
        for dim, length in (("unused", 7), ("x", 40), ("time", None), ("letters", 3), ("y", 30)):
            file.createDimension(dim, length)
        file.z_first, file.count = "text", np.int16(3)
        is_hdf5 = variant.startswith("NETCDF4")
        packed = {"zlib": True, "complevel": 6, "chunksizes": (2, 10, 40), "fletcher32": True}
        storage = {**packed, **storage} if is_hdf5 else {}
        field = file.createVariable("field", "f4", ("time", "y", "x"), **storage)
        field[:] = sample((4, 30, 40), "f4", start)
        field.setncatts({"valid_max": 1e30, "long_name": "", "units": "K"})
        file.createVariable("names", "S1", ("x", "letters"))[:] = np.full((40, 3), b"a")
        order = {"endian": "big"} if is_hdf5 else {}
        file.createVariable("x", ">i4" if order else "i4", "x", **order)[:] = np.arange(40)
        file.createVariable("counts", "i2", ("time", "x"))[:] = np.arange(160).reshape(4, 40)
        file.createVariable("time", "f8", "time")[:] = np.arange(start, start + 4)
        if variant == "NETCDF4":
            file.setncattr_string("as_string", "text")
            below = file.createGroup("below")
            kind = below.createEnumType("u1", "sky_t", {"clear": 0, "cloudy": 1})
            below.createVariable("sky", kind, "y", fill_value=0)[:] = np.ones(30, "u1")
            below.createVariable("notes", str, "y")[3] = "é"


def add_many(file):
    for number in range(70):
        file[f"many/v{number}"] = np.arange(number, dtype=">i2")
    file["many/v3"].attrs["label"] = np.array(b"Zone", "S33")
