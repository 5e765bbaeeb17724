"""Small calls of every kind in every format, and what a path may hold after each."""

import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import slabio
from tests.conformance import cases


@dataclass(frozen=True)
class Kind:
    name: str
    read: object
    """``read(path)`` gives the variable "v" through the format's own library."""
    calls: tuple = ("load", "create", "replace", "convert")
    options: dict = field(default_factory=dict)
    shape: tuple = (3, 4, 6)


def read_series(path):
    names = sorted(path.parent.glob("v.*.pfb"))
    return np.stack([read_pfb(name) for name in names])


def read_pfb(path):
    """A ``.dist`` may be missing for a moment, but never belongs to another version."""
    data, dist = path.read_bytes(), Path(f"{path}.dist")
    if dist.exists():
        subgrids = int.from_bytes(data[60:64], "big")
        assert len(dist.read_text().split()) == subgrids, "the .dist is another version's"
    return cases.read_pfb(path)


def read_csv(path):
    return np.loadtxt(path, delimiter=",")


ALL = ("load", "create", "replace", "convert", "append", "region", "add")
KINDS = {
    "hdf5": Kind("v.h5", cases.read_hdf5, ALL),
    "netcdf": Kind("v.nc", cases.read_netcdf, ALL, {"compression": "gzip", "chunks": (2, 4, 4)}),
    "classic": Kind("v.nc", cases.read_netcdf, ALL, {"netcdf_format": "cdf2"}),
    "zarr": Kind("v.zarr", cases.read_zarr, ALL, {"chunks": (2, 4, 2)}),
    "shards": Kind("v.zarr", cases.read_zarr, ALL, {"chunks": 2, "shards": (4, 4, 2)}),
    "npy": Kind("v.npy", np.load, ("load", "create", "replace", "convert", "region")),
    "pfb": Kind("v.pfb", read_pfb),
    "series": Kind("v.%d.pfb", read_series, ("load", "replace"), shape=(2, 2, 2, 6)),
    "csv": Kind("v.csv", read_csv, shape=(6, 6)),
}
SCENES = [(kind, call) for kind in KINDS for call in KINDS[kind].calls]


def labelled(values, comm):
    dims = ("time", "z", "y", "x")
    dims = dims if values.ndim == 4 else ("time", "y", "x")[-values.ndim :]
    return slabio.distribute(values, split=values.ndim - 1, dims=dims, comm=comm)


class Scene:
    """One call on a path in an otherwise empty `folder`. `old` is None if there is no file."""

    def __init__(self, kind, call, folder, comm=slabio.SELF, scale=1):
        self.id, self.kind, self.call, self.comm = kind, KINDS[kind], call, comm
        self.home, self._pristine = Path(folder, "home"), Path(folder, "pristine")
        self.path, self._input = self.home / self.kind.name, Path(folder, "input.npy")
        shape = (*self.kind.shape[:-1], self.kind.shape[-1] * scale)
        self._values = np.arange(np.prod(shape)).reshape(shape) + 0.5
        self.old = None if call == "create" else {"v": self._values}
        self._given = -self._values
        self.new = {"v": self._given}
        if call == "load":
            self.new = self.old
        elif call == "add":
            self.new = {"v": self._values, "w": self._given}
        elif call == "append":
            self._given = self._given[:2]
            self.new = {"v": np.concatenate([self._values, self._given])}
        elif call == "region":
            self._given = self._given[1:, 1:3]
            self.new = {"v": self._values.copy()}
            self.new["v"][1:, 1:3] = self._given
        self._data = labelled(self._given, comm)

    def __str__(self):
        return f"{self.id} {self.call}"

    def build(self):
        """On one process: write the old version, and keep a copy of it."""
        self.home.mkdir(parents=True)
        np.save(self._input, self._given)
        if self.id == "classic" and self.old is not None:
            self._write_classic()
        elif self.old is not None:
            grows = {"append": "time"} if self.call == "append" else {}
            data = labelled(self._values, slabio.SELF)
            if self.id == "pfb":
                data = slabio.distribute(self._values, comm=slabio.SELF)
            slabio.save(data, self.path, "v", **self.kind.options, **grows)
        shutil.copytree(self.home, self._pristine)
        return self

    def _write_classic(self):
        import netCDF4

        with netCDF4.Dataset(self.path, "w", format="NETCDF3_64BIT_OFFSET") as file:
            for dim, n in zip(("time", "y", "x"), (None, *self._values.shape[1:]), strict=True):
                file.createDimension(dim, n)
            file.createVariable("v", "f8", ("time", "y", "x"))[:] = self._values

    def reset(self):
        for entry in self.home.iterdir():
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        shutil.copytree(self._pristine, self.home, dirs_exist_ok=True)

    def run(self, path=None):
        path, data, options = path or self.path, self._data, dict(self.kind.options)
        if self.path.suffix == ".pfb":
            options["topology"] = (2, 1, 1)
        if self.call == "load":
            array = self._load(path, self.comm)
            assert np.array_equal(array.local, self._values[array.region])
        elif self.call == "convert":
            slabio.convert(self._input, path, rename="v", comm=self.comm, **options)
        elif self.call == "append":
            slabio.save(data, path, "v", append="time")
        elif self.call == "region":
            slabio.save(data, path, "v", region=(slice(1, None), slice(1, 3)))
        elif self.call == "add":
            slabio.save(data, path, "w", mode="a", **options)
        else:
            slabio.save(data, path, "v", **options)

    def _load(self, path, comm, name="v"):
        if self.id == "series":
            return slabio.load(Path(path).with_name("v.*.pfb"), stack="time", split=-1, comm=comm)
        return slabio.load(path, name, split=-1, comm=comm)

    def version(self):
        """Which whole version slabio finds, "old" or "new". Anything else is a failure."""
        try:
            names = ["v"]
            if self.call == "add":
                names = slabio.open(self.path, comm=slabio.SELF).data_variables
            found = {name: self._load(self.path, slabio.SELF, name).local for name in names}
        except FileNotFoundError:
            found = None
        for version, expected in (("old", self.old), ("new", self.new)):
            if found is None or expected is None:
                if found is expected:
                    return version
            elif set(found) == set(expected) and all(
                np.array_equal(found[name], expected[name]) for name in found
            ):
                return version
        raise AssertionError(f"{self}: neither version, but {found}")

    def library_view(self):
        """What the format's own library finds: "old", "new", "mixed" or "error"."""
        if not self.visible():
            return "old" if self.old is None else "error"
        try:
            found = self.kind.read(self.path)
        except AssertionError:
            raise
        except Exception:
            return "error"
        for version, expected in (("old", self.old), ("new", self.new)):
            if expected is not None and np.array_equal(found, expected["v"]):
                return version
        return "mixed"

    def visible(self):
        return sorted(name for name in os.listdir(self.home) if not name.startswith("."))

    def hidden(self):
        return sorted(name for name in os.listdir(self.home) if name.startswith("."))

    def files(self):
        return _files(self.home)

    def pristine_files(self):
        return _files(self._pristine)


def _files(folder):
    return {
        os.path.join(os.path.relpath(place, folder), name): Path(place, name).read_bytes()
        for place, _, names in os.walk(folder)
        for name in names
    }
