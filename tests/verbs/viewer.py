"""A program that reads a growing file with one library until its input ends.

Arguments: the path and the library. Step ``n`` holds ``n`` in all cells of "a", "b" and "time". It
prints the number of steps whenever that is new, and fails on any wrong value.
"""

import re
import select
import subprocess
import sys

import numpy as np

NAMES = "a", "b", "time"


def with_h5py(path):
    import h5py

    with h5py.File(path) as file:
        return [file[name][...] for name in NAMES]


def with_netcdf4(path):
    import netCDF4

    with netCDF4.Dataset(path) as file:
        return [file[name][...].filled(-1) for name in NAMES]


def with_slabio(path):
    import slabio

    with slabio.open(path) as dataset:
        return [dataset[name][...] for name in NAMES]


def with_ncdump(path):
    done = subprocess.run(["ncdump", path], capture_output=True, text=True)
    if done.returncode:
        raise OSError(done.stderr)
    data = done.stdout.partition("data:")[2]
    lists = [re.search(rf"\b{name} =([^;]*);", data)[1].split(",") for name in NAMES]
    return [np.array(values, float).reshape(len(lists[-1]), -1) for values in lists]


def check(variables):
    for values in variables:
        assert (np.arange(len(variables[-1])) == values.T).all(), variables
    return len(variables[-1])


def has_input_ended():
    return bool(select.select([sys.stdin], [], [], 0.002)[0])


def main(path, library):
    if library == "idle xarray":
        import xarray

        dataset = xarray.open_dataset(path)
        print(dataset.sizes["time"], flush=True)
        sys.stdin.read()
        check([dataset[name].values for name in NAMES])
        return
    seen = 0
    while not has_input_ended():
        try:
            variables = globals()[f"with_{library}"](path)
        except OSError:
            # HDF5 refuses to open a file in the moment of a commit. slabio waits.
            assert library != "slabio"
            continue
        steps = check(variables)
        assert steps >= seen
        if steps > seen:
            print(seen := steps, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
