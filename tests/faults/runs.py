"""A solver's output in each format, and what must be true of it after any fault.

Step ``n`` has the time ``n``, and ``n`` in all its cells. A run that is to be rewound has stale
steps at its end, whose cells are negative.
"""

import os
import shutil
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import zarr

import slabio
from tests.faults.scenes import read_pfb

SHAPE = (2, 4, 6)
KINDS = {
    "hdf5": ("v.h5", {}),
    "netcdf": ("v.nc", {"compression": "gzip", "chunks": {"time": 2, "y": 3}}),
    "classic": ("v.nc", {"netcdf_format": "cdf2"}),
    "zarr": ("v.zarr", {"chunks": {"time": 2, "x": 4}}),
    "series": ("v.%05d.pfb", {}),
}
CALLS = ("foreground", "background", "rewind", "save_async")
KEPT, STALE = 3, 2


class Run:
    """It starts with `KEPT` steps, and `STALE` more if its call is "rewind"."""

    def __init__(self, kind, call, folder, comm=slabio.SELF):
        self.kind, self.call, self.comm = kind, call, comm
        self.home, self._pristine = Path(folder, "home"), Path(folder, "pristine")
        self.path, self._options = self.home / KINDS[kind][0], KINDS[kind][1]
        self._layout = slabio.Layout(SHAPE, split="x", dims=("z", "y", "x"), comm=comm)
        self._cells = np.zeros(self._layout.local_shape)

    def __str__(self):
        return f"{self.kind} {self.call}"

    def build(self):
        """On one process."""
        self.home.mkdir(parents=True)
        alone = Run(self.kind, self.call, self.home.parent)
        with slabio.Writer(self.path, **self._options) as out:
            for number in range(KEPT + STALE * (self.call == "rewind")):
                out.write(alone._step(number, 1 if number < KEPT else -1))
        shutil.copytree(self.home, self._pristine)

    def reset(self):
        shutil.rmtree(self.home)
        shutil.copytree(self._pristine, self.home)

    def _step(self, number, sign=1):
        self._cells[...] = sign * number
        field = self._layout.wrap(self._cells, coords={"time": number})
        return field if self.kind == "series" else {"u": field, "v": field}

    def solve(self, start, stop, flushed=lambda steps: None, wrote=lambda out: None):
        """Write steps, and call `flushed` with their number once they are said to be safe.

        `wrote` is called with the writer after each step.
        """
        if self.call == "save_async":
            for number in range(start, stop):
                options = {"append": "time", "durable": True}
                slabio.save_async(self._step(number), self.path, **options).wait()
                flushed(number + 1)
            return
        options = {"background": self.call == "background", "comm": self.comm}
        options |= {"rewind": start - 1} if self.call == "rewind" else {}
        with slabio.Writer(self.path, mode="a", **options) as out:
            for number in range(start, stop):
                out.write(self._step(number))
                wrote(out)
                if number % 3 == 1:
                    out.flush()
                    flushed(number + 1)
        flushed(stop)

    def steps(self):
        """The number of good steps, once slabio has recovered the path. Any flaw is a failure."""
        if self.kind == "series":
            slabio.open(self.home / "v.*.pfb", stack="time", comm=slabio.SELF)
            files = sorted(self.home.glob("v.*.pfb"))
            times = [int(file.name.split(".")[1]) for file in files]
            fields = [np.stack([read_pfb(file) for file in files])]
        else:
            slabio.open(self.path, comm=slabio.SELF)
            times, *fields = map(self._read, ("time", "u", "v"))
        expected = np.arange(len(times))
        assert np.array_equal(times, expected), f"{self}: the times are {times}"
        if is_stale := fields[0][-1].max() < 0:
            assert len(times) == KEPT + STALE, f"{self}: the rewind is half made"
            expected[KEPT:] *= -1
        for values in fields:
            assert len(values) == len(times), f"{self}: the variables differ in length"
            assert (expected == values.T).all(), f"{self}: wrong values"
        return KEPT if is_stale else len(times)

    def _read(self, name):
        if self.kind == "zarr":
            return zarr.open_group(self.path, mode="r")[name][...]
        if self.kind == "hdf5":
            with h5py.File(self.path) as file:
                return file[name][...]
        with netCDF4.Dataset(self.path) as file:
            return file[name][...].filled(-99)

    def hidden(self):
        return [name for name in os.listdir(self.home) if name.startswith(".")]


def runs(folder, kinds=(), comm=slabio.SELF):
    for kind in kinds or KINDS:
        for call in CALLS[: -1 if kind == "series" else None]:
            yield Run(kind, call, Path(folder, f"{kind}-{call}"), comm)
