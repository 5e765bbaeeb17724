"""The main job: load in parallel, save compressed, read back with another split, and check.

    mpiexec -n 2 python examples/demo.py           # on a landscape that it makes up
    mpiexec -n 2 python examples/demo.py FILE      # on the largest variable of your file

It writes to out/, and ends with a picture of who held what.
"""

import argparse
import math
import sys
import time
from pathlib import Path

import numpy as np

import slabio

OUT = Path("out")
comm = slabio.world()


def say(text=""):
    if comm.rank == 0:
        print(text, flush=True)


def make_up(path, shape=(16, 900, 1200)):
    """Groundwater under hills, of which each rank computes only its own rows."""
    rows = np.array_split(np.arange(shape[1]), comm.size)[comm.rank]
    y, x = rows[:, None] * 10.0, np.arange(shape[2]) * 10.0
    random, hills = np.random.default_rng(7), np.zeros((len(rows), shape[2]))
    for length in np.geomspace(2500, 60, 40):
        angle, phase = random.uniform(0, 2 * np.pi, 2)
        wave = (x * np.cos(angle) + y * np.sin(angle)) / length + phase
        hills += length / 100 * np.abs(np.sin(wave / 2))
    layers = np.linspace(0.7, 1, shape[0], dtype="f4")[:, None, None]
    head = slabio.from_local(
        np.round(layers * hills.astype("f4") * 64) / 64,
        "y",
        name="head",
        dims=("z", "y", "x"),
        attrs={"units": "m"},
    )
    slabio.save(head, path, mode="w")


def largest_variable(path):
    dataset = slabio.open(path)
    variables = [dataset[name] for name in dataset.data_variables]
    usable = [v for v in variables if v.ndim and math.prod(v.shape) and v.dtype.kind in "biuf"]
    if not usable:
        raise ValueError(f"{path} holds no array of real numbers")
    return max(usable, key=lambda variable: math.prod(variable.shape))


def report(what, array, start):
    mebibytes, seconds = array_bytes(array) / 2**20, time.perf_counter() - start
    say(f"{what}: {mebibytes:,.1f} MiB in {seconds:.3f} s, {mebibytes / seconds:,.1f} MiB/s")


def array_bytes(array):
    return math.prod(array.shape) * array.dtype.itemsize


def list_slabs(array):
    for rank, region in enumerate(array.regions):
        cells = (f"{dim} {s.start}:{s.stop}" for dim, s in zip(array.dims, region, strict=True))
        say(f"    rank {rank} holds {', '.join(cells)}")


def draw(saved, name, arrays, plane, path):
    """The last plane of the saved file, with the ranks' slabs drawn over it."""
    from matplotlib.figure import Figure

    variable = slabio.open(saved, comm=slabio.SELF)[name]
    select = [
        slice(None, None, -(-n // 1000)) if axis in plane else -1
        for axis, n in enumerate(variable.shape)
    ]
    values = np.ma.masked_invalid(variable[tuple(select)].astype(float))
    values = np.ma.masked_less(values, -1e38)  # ParFlow's inactive cells.
    values = np.atleast_2d(values)
    up, across = plane if len(plane) == 2 else (None, *plane)
    height = 1 if up is None else variable.shape[up]

    figure = Figure(figsize=(11, 4.4), layout="constrained")
    plots = figure.subplots(1, 2, sharey=True)
    for plot, (title, array) in zip(plots, arrays.items(), strict=True):
        extent = (0, variable.shape[across], 0, height)
        image = plot.imshow(values, origin="lower", extent=extent, aspect="auto")
        for rank, region in enumerate(array.regions):
            x, y = region[across], slice(0, 1) if up is None else region[up]
            if x.start < x.stop and y.start < y.stop and (array.split is not None or not rank):
                plot.fill_between([x.start, x.stop], y.start, y.stop, fc="none", ec="w", lw=3)
                holder = "every rank" if array.split is None else f"rank {rank}"
                middle = ((x.start + x.stop) / 2, (y.start + y.stop) / 2)
                plot.text(*middle, holder, ha="center", bbox={"fc": "w", "ec": "none"})
        plot.set_title(title)
        plot.set_xlabel(variable.dims[across], parse_math=False)
    plots[0].set_ylabel("" if up is None else variable.dims[up], parse_math=False)
    units = f" [{variable.attrs['units']}]" if "units" in variable.attrs else ""
    figure.colorbar(image, ax=plots).set_label(name + units, parse_math=False)
    figure.savefig(path, dpi=120)


def main(source):
    OUT.mkdir(exist_ok=True)
    saved, picture = OUT / "demo.h5", OUT / "demo.png"
    if source is None:
        source = OUT / "demo-input.nc"
        make_up(source)
    elif source.resolve() == saved.resolve():
        raise ValueError(f"the demo writes {saved}, so give it another file")
    variable = largest_variable(source)
    long_axes = [axis for axis, n in enumerate(variable.shape) if n > 1]
    plane = long_axes[-2:] or [0]
    first_split, second_split = plane if len(plane) == 2 else (*plane, None)
    say(f"{source}: {variable}, on {comm.size} rank{'s' * (comm.size > 1)}\n")

    start = time.perf_counter()
    loaded = variable.load(split=first_split)
    report("1. load", loaded, start)
    list_slabs(loaded)

    start = time.perf_counter()
    slabio.save(loaded, saved, variable.name, mode="w", compression="gzip")
    report("2. save with gzip", loaded, start)
    say(f"    {saved} takes {saved.stat().st_size / array_bytes(loaded):.0%} of that")

    start = time.perf_counter()
    again = slabio.load(saved, variable.name, split=second_split)
    report("3. read back with another split", again, start)
    list_slabs(again)

    is_same = again.resplit(first_split).local.tobytes() == loaded.local.tobytes()
    if not slabio.from_local([is_same]).gather().all():
        raise ValueError("what was read back differs from what was loaded")
    say(f"4. check: all {math.prod(loaded.shape):,} cells are the same, bit for bit")

    if comm.rank == 0:
        draw(saved, variable.name, {"as loaded": loaded, "as read back": again}, plane, picture)
    say(f"\nThe picture is {picture}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path, help="in any format that slabio reads")
    try:
        main(parser.parse_args().file)
    except (OSError, ValueError, TypeError, MemoryError) as error:
        # slabio raises on every rank, so one of them telling is enough.
        sys.exit(f"demo: {error}" if comm.rank == 0 else 1)
