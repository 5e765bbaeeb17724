"""Many small variables in one file, where the cost lies in the metadata."""

from functools import partial

import h5py
import netCDF4

import slabio
from benchmarks.harness import equal_to, field, race, remove


def rows(folder):
    arrays = {f"v{number}": values for number, values in enumerate(field((500, 32, 32)))}
    yield small_variables(folder / "a.h5", arrays, "HDF5", {"h5py": write_h5py})
    yield small_variables(folder / "a.nc", arrays, "netCDF", {"netCDF4": write_netcdf4})


def write_h5py(path, arrays):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file[name] = values


def write_netcdf4(path, arrays):
    """All variables are defined before any is written, so the library leaves define mode once."""
    with netCDF4.Dataset(path, "w") as file:
        file.set_fill_off()
        for dim, length in zip("yx", arrays["v0"].shape, strict=True):
            file.createDimension(dim, length)
        variables = [file.createVariable(name, "f8", ("y", "x")) for name in arrays]
        for variable, values in zip(variables, arrays.values(), strict=True):
            variable[...] = values


def small_variables(path, arrays, format, peers):
    def check(_):
        with h5py.File(path) as file:
            for name, values in arrays.items():
                equal_to(values)(file[name][...])

    return race(
        f"Save {len(arrays)} small variables in one call, {format}",
        partial(slabio.save, arrays, path),
        {label: partial(write, path, arrays) for label, write in peers.items()},
        check=check,
        before=partial(remove, path),
        nbytes=sum(values.nbytes for values in arrays.values()),
    )
