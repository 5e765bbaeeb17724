"""A solver's output in each format, and what must be true of it after any fault.

Step ``n`` has the time ``n``, and ``n`` in all its cells. A run that is to be rewound has stale
steps at its end, whose cells are negative.

A run with several streams also has a static variable, ``n % 4`` particles in step ``n``, a step
along ``day`` after each of its own, and a variable ``w`` that is new after the first `KEPT` steps.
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
    "streams": ("v.nc", {"ragged": "particle", "chunks": {"particle": 4}}),
    "zarr-streams": ("v.zarr", {"ragged": "particle", "chunks": {"particle": 4}}),
    "numbered": ("v.%02d.nc", {"ragged": "particle", "steps_per_file": 2}),
}
LENGTHS = {"streams": 5, "zarr-streams": 7, "numbered": 23}
"""These runs are so long that a sample of their steps takes so many times the stride."""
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
        self._has_streams = "ragged" in self._options
        if self._has_streams:
            self._options = {
                **self._options,
                "static": {"depth": self._layout.wrap(self._cells + 7)},
            }

    def __str__(self):
        return f"{self.kind} {self.call}"

    def build(self):
        """On one process."""
        self.home.mkdir(parents=True)
        alone = Run(self.kind, self.call, self.home.parent)
        with slabio.Writer(self.path, **alone._options) as out:
            for number in range(KEPT + STALE * (self.call == "rewind")):
                alone._write(out, number, 1 if number < KEPT else -1, is_restart=False)
        shutil.copytree(self.home, self._pristine)

    def reset(self):
        shutil.rmtree(self.home)
        shutil.copytree(self._pristine, self.home)

    def _step(self, number, sign=1):
        self._cells[...] = sign * number
        field = self._layout.wrap(self._cells, coords={"time": number})
        return field if self.kind == "series" else {"u": field, "v": field}

    def _write(self, out, number, sign=1, *, is_restart=True):
        data = self._step(number, sign)
        if not self._has_streams:
            return out.write(data)
        own = np.array_split(np.full(number % 4, 1.0 * sign * number), self.comm.size)
        data["p"] = slabio.from_local(own[self.comm.rank], dims=("particle",), comm=self.comm)
        out.write(data | {"w": data["u"]} if is_restart else data)
        return out.write({"mean": 1.0 * sign * number}, at=number, along="day")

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
        if self._has_streams:
            options |= self._options
        if self.call == "rewind":
            options["rewind"] = dict.fromkeys(["time", *["day"] * self._has_streams], start - 1)
        with slabio.Writer(self.path, mode="a", **options) as out:
            for number in range(start, stop):
                self._write(out, number)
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
            for path in self._files():
                slabio.open(path, comm=slabio.SELF)
            times, *fields = map(self._read, ("time", "u", "v"))
        expected = np.arange(len(times))
        assert np.array_equal(times, expected), f"{self}: the times are {times}"
        if is_stale := fields[0][-1].max() < 0:
            is_whole = len(times) == KEPT + STALE or self.kind == "numbered"
            assert is_whole, f"{self}: the rewind is half made"
            expected[KEPT:] *= -1
        for values in fields:
            assert len(values) == len(times), f"{self}: the variables differ in length"
            assert (expected == values.T).all(), f"{self}: wrong values"
        if self._has_streams:
            self._check_streams(expected)
        return KEPT if is_stale else len(times)

    def _check_streams(self, expected):
        counts, days = np.abs(expected) % 4, self._read("day").astype(int)
        assert np.array_equal(self._read("particle_count"), counts), f"{self}: wrong counts"
        assert np.array_equal(self._read("p"), np.repeat(expected, counts)), f"{self}: particles"
        # A kill between the two writes of a step leaves it without its day, and so may a restart.
        lacking = set(range(len(expected))) - set(days)
        assert len(lacking) <= 1 and min(lacking, default=KEPT) >= KEPT, f"{self}: days {days}"
        assert np.array_equal(self._read("mean"), expected[days]), f"{self}: wrong means"
        assert np.unique(self._read("depth")) == 7, f"{self}: wrong static values"
        late = np.nan_to_num(self._read("w", SHAPE), nan=-99)[:, 0, 0, 0]
        assert np.array_equal(late[late != -99], expected[expected >= KEPT]), f"{self}: w is {late}"

    def _files(self):
        return sorted(self.home.glob("v.*.nc")) if self.kind == "numbered" else [self.path]

    def _read(self, name, step=()):
        """Read a variable of all files. Where a file lacks it, it has no steps."""

        def read(path):
            if path.suffix == ".zarr":
                group = zarr.open_group(path, mode="r")
                return group[name][...] if name in group else None
            if path.suffix == ".h5":
                with h5py.File(path) as file:
                    return file[name][...]
            with netCDF4.Dataset(path) as file:
                return file[name][...].filled(-99) if name in file.variables else None

        parts = [values for values in map(read, self._files()) if values is not None]
        return np.concatenate(parts or [np.empty((0, *step))])

    def hidden(self):
        return [name for name in os.listdir(self.home) if name.startswith(".")]


def calls_of(kind):
    """``save_async`` has no streams, and cannot number files."""
    return CALLS[: -1 if kind == "series" or "ragged" in KINDS[kind][1] else None]


def stride_in(run, stride):
    return int(stride) * LENGTHS.get(run.kind, 1)


def runs(folder, kinds=(), comm=slabio.SELF):
    for kind in kinds or KINDS:
        for call in calls_of(kind):
            yield Run(kind, call, Path(folder, f"{kind}-{call}"), comm)
