"""Variables ten times the memory budget, measured as each rank's resident memory under mpiexec."""

import sys

import netCDF4
import numpy as np
import pytest

import slabio
from tests.support import assert_same

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="this needs Linux's counters")

PLANE = np.random.default_rng(0).random((256, 512), "f4")

STREAM = """
import sys, slabio
from tests.counting import memory_growth
source, target, memory, options = sys.argv[1], sys.argv[2], int(sys.argv[3]), eval(sys.argv[4])

options["mode"] = "w"

def process(select):
    with slabio.open(source) as dataset, slabio.Writer(target, "time", **options) as out:
        for block in dataset["v"].stream("time", memory=f"{memory}MiB", select=select):
            out.write(block.with_local(2 * block.local + 1))

process((slice(2), slice(8), slice(8)))  # Imports take memory too.
with memory_growth() as grown:
    process(None)
sys.stdout.write(f"{grown['peak']} ")
"""

LAZY = """
import sys, slabio, xarray as xr
from tests.counting import memory_growth
source, target, memory, options = sys.argv[1], sys.argv[2], int(sys.argv[3]), eval(sys.argv[4])
lazy = xr.open_dataset(source, chunks=options.pop("dask")).v
lazy = lazy if lazy.chunks is None else 2 * lazy + 1
slabio.save(lazy[:4], target.replace("/b.", "/warm."), **options)  # Imports take memory too.
with memory_growth() as grown:
    slabio.save(lazy, target, memory=f"{memory}MiB", **options)
sys.stdout.write(f"{grown['peak']} ")
"""


def peak_of(script, mpi, folder, ranks, memory, target, options, **storage):
    """Run a script on ten times the budget of all ranks, and return the most that one took."""
    steps = 10 * ranks * memory * 2**20 // PLANE.nbytes
    with netCDF4.Dataset(folder / "a.nc", "w") as file:
        for dim, length in zip(("time", "y", "x"), (steps, *PLANE.shape), strict=True):
            file.createDimension(dim, length)
        v = file.createVariable("v", "f4", ("time", "y", "x"), **storage)
        for step in range(steps):
            v[step] = PLANE + step
    out = mpi(ranks, "-c", script, folder / "a.nc", folder / target, memory, options).stdout
    result = slabio.open(folder / target)["v"]
    assert len(result) == steps
    for step in (0, steps // 2, steps - 1):
        is_copy = options.get("dask", True) is None
        assert_same(result[step], PLANE + step if is_copy else 2 * (PLANE + step) + 1)
    peaks = [float(line) for line in out.split()]
    assert len(peaks) == ranks
    print(peaks)
    return max(peaks)


@pytest.mark.sweep
def test_a_stream_and_a_writer(mpi, tmp_path):
    peak = peak_of(STREAM, mpi, tmp_path, 2, 16, "b.nc", {}, chunksizes=(1, 256, 512))
    assert peak <= 1.5 * 16 + 32


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("target", "options", "storage"),
    [
        ("b.h5", {"compression": "zstd"}, {"chunksizes": (4, 256, 128)}),
        ("b.zarr", {}, {}),
        ("b.nc", {"background": True}, {"chunksizes": (1, 256, 512)}),
        ("b.nc", {"netcdf_format": "cdf5"}, {}),
    ],
)
@pytest.mark.parametrize(("ranks", "memory"), [(2, 16), (1, 128)])
def test_a_stream_and_other_writers(mpi, tmp_path, ranks, memory, target, options, storage):
    peak = peak_of(STREAM, mpi, tmp_path, ranks, memory, target, options, **storage)
    assert peak <= 1.5 * memory + 32


@pytest.mark.sweep
@pytest.mark.parametrize("dask", [None, {"time": 2}])
@pytest.mark.parametrize(("target", "options"), [("b.zarr", {}), ("b.nc", {"append": "time"})])
def test_saving_a_lazy_variable(mpi, tmp_path, monkeypatch, target, options, dask):
    if dask:  # Or glibc would keep some 15 MiB that each of dask's threads has freed.
        monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(2**18))
    peak = peak_of(LAZY, mpi, tmp_path, 2, 8, target, options | {"dask": dask})
    assert peak <= 1.5 * 8 + 32
