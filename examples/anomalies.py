"""Subtract the mean seasonal cycle from a variable that is larger than memory.

    mpiexec -n 2 python examples/anomalies.py         # on a file that it makes
    mpiexec -n 8 python examples/anomalies.py tas.nc tas --period 12 --memory 1GiB

The variable's first dimension is time, with `period` steps a year. One pass over it adds up the
climatology, and a second writes the anomalies. Every block is split over the ranks in the same
way, so each rank keeps the climatology of its own cells, and needs no message for it.
"""

import argparse
from pathlib import Path

import numpy as np

import slabio


def seasons(blocks, period):
    """Yield each block with the place of each of its steps in the year."""
    first = 0
    for block in blocks:
        yield block, np.arange(first, first + block.shape[0]) % period
        first += block.shape[0]


def climatology(variable, period, memory):
    """The mean of this rank's cells for each step of the year. Missing cells do not count."""
    total = count = None
    for block, places in seasons(variable.stream(0, memory=memory), period):
        if total is None:
            total = np.zeros((period, *block.local.shape[1:]))
            count = np.zeros(total.shape, np.int32)
        for step, place in zip(block.local, places, strict=True):
            is_present = ~np.isnan(step)
            total[place] += np.where(is_present, step, 0)
            count[place] += is_present
    return np.divide(total, count, out=np.full_like(total, np.nan), where=count > 0)


def make_sample(path, years=20):
    """Monthly temperatures with a seasonal cycle and a trend, written a step at a time."""
    lat = np.linspace(-89, 89, 90)[:, None] + np.zeros(180)
    with slabio.Writer(path, "time", mode="w", dtype="f4") as out:
        for month in range(12 * years):
            field = 300 - 0.5 * abs(lat) - lat / 6 * np.cos(month * np.pi / 6) + month / 600
            tas = slabio.distribute(field, dims=("lat", "lon"), attrs={"units": "K"})
            out.write({"tas": tas}, at=(30 * month, {"units": "days since 2000-01-01"}))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", nargs="?", type=Path)
    parser.add_argument("name", nargs="?", default="tas")
    parser.add_argument("--output", type=Path, default="out/anomalies.nc")
    parser.add_argument("--period", type=int, default=12, help="steps in a year")
    parser.add_argument("--memory", default="8MiB", help="the budget of each rank for blocks")
    arguments = parser.parse_args()
    arguments.output.parent.mkdir(exist_ok=True)
    if arguments.path is None:
        make_sample(path := arguments.output.with_name("monthly.nc"))

    variable = slabio.open(arguments.path or path, arguments.name, dtype="f4")[arguments.name]
    mean = climatology(variable, arguments.period, arguments.memory)
    with slabio.Writer(arguments.output, variable.dims[0], mode="w", compression="gzip") as out:
        for block, places in seasons(variable.stream(0, memory=arguments.memory), arguments.period):
            for step, place in zip(block.local, places, strict=True):
                step -= mean[place]
            for key in ("standard_name", "valid_range", "valid_min", "valid_max", "actual_range"):
                block.attrs.pop(key, None)  # They describe the values, and not their anomalies.
            out.write({f"{block.name}_anomaly": block})
    if slabio.world().rank == 0:
        print(f"{arguments.output} has the anomalies of {len(variable)} steps")


if __name__ == "__main__":
    main()
