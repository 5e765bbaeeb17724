"""Record what a release stores, and the examples of its manual, in a folder named for it.

Run ``python -m tests.compatibility.record FOLDER_OF_THE_RELEASE`` with that release on the path.
What is recorded already is never written again. The cache's files are in tests/cache/fixtures.
"""

import contextlib
import json
import os
import re
import signal
import sys
from pathlib import Path

import numpy as np

import slabio

HERE = Path(__file__).resolve().parent
VALUES = np.array([[1.5, -0.0, np.nan], [4.0, 1e-300, -6.25]])
FILES = {
    "contiguous.h5": {},
    "gzip.h5": {"compression": "gzip"},
    "blosc.h5": {"compression": "blosc"},
    "contiguous.nc": {},
    "zstd.nc": {"compression": "zstd", "unlimited": "y"},
    "cdf1.nc": {"netcdf_format": "cdf1"},
    "cdf2.nc": {"netcdf_format": "cdf2", "unlimited": "y"},
    "cdf5.nc": {"netcdf_format": "cdf5"},
    "v3.zarr": {},
    "v2.zarr": {"zarr_format": 2},
    "sharded.zarr": {"chunks": (1, 2), "shards": (2, 4)},
    "plain.npy": {},
    "plain.csv": {},
    "two.pfb": {"topology": (2, 1, 1)},
    "keepbits.nc": {"keepbits": 7, "compression": "gzip"},
    "max_error.h5": {"max_error": 0.01},
    "packed.nc": {"pack": "int16"},
    "packed.zarr": {"pack": ("int16", 0.25, 0.0)},
}
LOSSY = {"keepbits", "max_error", "packed"}
KINDS = {
    "a.h5": {"chunks": (1, 2, 3)},
    "a.nc": {},
    "classic.nc": {"netcdf_format": "cdf2"},
    "a.zarr": {},
}
SOURCES = [f"/proc/self/cwd/{day}.nc" for day in range(2)]
"""An index names its sources and its folder by absolute paths; these hold in any working folder."""
MODIFIED = 10**18
"""The time of the sources, which an index records and git does not."""


def steps(*numbers):
    """Return the steps with these numbers, each of which is its time and is added to its values."""
    values = np.array([VALUES + number for number in numbers])
    coords = {"time": np.array(numbers, float)}
    return slabio.distribute(values, dims=("time", "y", "x"), coords=coords)


def write_steps(name):
    with slabio.Writer(name, **KINDS[name]) as out:
        for number in range(2):
            out.write({"v": slabio.distribute(VALUES + number, dims=("y", "x"))}, at=float(number))
            out.flush()


def write_indexes():
    for day, source in enumerate(SOURCES):
        slabio.save(steps(day), source, "v", compression="gzip")
        os.utime(source, ns=(MODIFIED, MODIFIED))
    for name in ("all.json", "all.parq"):
        slabio.index(SOURCES, f"/proc/self/cwd/{name}", concat="time")


def visible():
    return {p: p.read_bytes() for p in Path().rglob("*") if p.is_file() and str(p)[0] != "."}


def killed(call, pattern):
    """Kill `call` once it has changed what is visible and has a hidden file that fits `pattern`."""

    def has_changed():
        now = visible()
        if pattern.startswith("undo/"):  # A file that has only grown needs no undo log.
            return any(not now[path].startswith(old) for path, old in before.items())
        return now != before

    def fatal(function):
        def checked(*arguments, **options):
            if any(Path().glob(f".*.slabio/{pattern}")) and has_changed():
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return checked

    before = visible()
    if not (child := os.fork()):
        for name in ("fsync", "fdatasync", "rename", "unlink"):
            setattr(os, name, fatal(getattr(os, name)))
        try:
            call()
        finally:
            os._exit(0)
    assert os.WIFSIGNALED(os.waitpid(child, 0)[1]), f"{Path.cwd().name} never had {pattern}"
    if any(Path().glob(".*.slabio/*/moves.json")):
        # A list of renames knows files by inode and time, which a test must translate.
        Path(".identities.json").write_text(json.dumps(identities()))


def identities():
    return {str(p): [p.stat().st_ino, p.stat().st_mtime_ns] for p in sorted(Path().rglob("*"))}


def kill_update(name, call, pattern):
    slabio.save(steps(0, 1), name, "v", append="time", **KINDS[name])
    if call == "append":
        killed(lambda: slabio.save(steps(2), name, "v", append="time"), pattern)
    else:
        killed(lambda: slabio.save(steps(7, 8).local, name, "v", region=...), pattern)


def kill_series():
    slabio.save(steps(0, 1).local, "%d.pfb")
    killed(lambda: slabio.save(steps(7, 8).local, "%d.pfb", topology=(2, 1, 1)), "*/moves.json")


def copy_examples(release):
    for page in [release / "README.md", *release.glob("docs/*.md")]:
        if code := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
            Path(f"{page.stem}.txt").write_text("\n".join(code))


def record(folder, release):
    coords = {"x": ([0.5, 1.5, 2.5], {"units": "km"})}
    array = slabio.distribute(VALUES, dims=("y", "x"), coords=coords, attrs={"units": "°C"})
    folder.mkdir(exist_ok=True)
    for name, options in FILES.items():
        if not (folder / name).exists():
            slabio.save(array, folder / name, "v", **options)
    parts = {
        "writer": lambda: [*map(write_steps, KINDS)],
        "indexes": write_indexes,
        "manual": lambda: copy_examples(release),
        "killed/undo-region-hdf5": lambda: kill_update("a.h5", "region", "undo/log-*"),
        "killed/undo-region-classic": lambda: kill_update("classic.nc", "region", "undo/log-*"),
        "killed/undo-append-netcdf": lambda: kill_update("a.nc", "append", "undo/log-*"),
        "killed/undo-append-hdf5": lambda: kill_update("a.h5", "append", "undo/log-*"),
        "killed/leftovers-append-hdf5": lambda: kill_update("a.h5", "append", "work-*"),
        "killed/leftovers-append-classic": lambda: kill_update("classic.nc", "append", "work-*"),
        "killed/renames-append-zarr": lambda: kill_update("a.zarr", "append", "*/moves.json"),
        "killed/renames-series-pfb": kill_series,
    }
    for name, write in parts.items():
        if not (folder / name).exists():
            (folder / name).mkdir(parents=True)
            with contextlib.chdir(folder / name):
                write()


if __name__ == "__main__":
    record(HERE / slabio.__version__, Path(sys.argv[1]).resolve())
