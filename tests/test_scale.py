"""Cost follows the slab: memory, bytes and calls. The sizes beyond 4 GiB run in the soak."""

import json
import sys

import h5py
import numpy as np
import pytest

import slabio
from benchmarks import scale
from tests.counting import io_counters, memory_growth
from tests.support import SOAK, assert_holds, assert_same, sample

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="this needs Linux's counters")

MEMORY = """
import sys, numpy as np, slabio
from tests.counting import memory_growth
folder, rank = sys.argv[1], slabio.world().rank
block = np.random.default_rng(rank).random((300, 256, 256))  # 150 MiB that do not compress
def saved(array, name, **options):
    with memory_growth() as grown:
        slabio.save(array, f"{folder}/{name}", "v", **options)
    assert grown["peak"] <= 128, (name, grown)
for name, axis, options in [
    ("a.h5", 2, {"compression": "zstd", "level": 1}),
    ("a.nc", 0, {"dtype": "f4"}),
    ("a.zarr", 0, {"compression": "blosc"}),
    ("a.pfb", 2, {"topology": (3, 2, 1)}),
]:
    small = slabio.from_local(block[:2, :4, :4], axis)  # Imports take memory too.
    slabio.save(small, f"{folder}/small-{name}", "v", **options)
    saved(slabio.from_local(block, axis), name, **options)
    with memory_growth() as grown:
        array = slabio.load(f"{folder}/{name}", split=2 - axis, dtype="f8")
    assert grown["peak"] <= array.local.nbytes / 2**20 + 64, (name, grown)
    del array
with memory_growth() as grown:
    slabio.convert(f"{folder}/a.h5", f"{folder}/columns.nc", chunks=(-1, 4, 8), memory="24MiB")
assert grown["peak"] <= 1.5 * 24 + 32, grown
"""

HUGE = """
import sys, numpy as np, slabio
path, rank, plane = sys.argv[1], slabio.world().rank, 1024 * 1024
def expected(layer):
    return np.arange(layer * plane, (layer + 1) * plane, dtype="f8").reshape(1024, 1024)
def check(array):
    assert array.shape == (540, 1024, 1024) and array.local.nbytes > 2**31
    for layer, values in zip(range(540)[array.region[0]], array.local):
        assert np.array_equal(values, expected(layer)[array.region[1:]])
block = np.arange(rank * 270 * plane, (rank + 1) * 270 * plane, dtype="f8").reshape(270, 1024, 1024)
slabio.save(slabio.from_local(block), path, "v", **eval(sys.argv[2]))
del block
array = slabio.load(path, split=2)
check(array)
if path.endswith(".npy"):
    assert np.array_equal(np.load(path, mmap_mode="r")[-1], expected(539))
    check(array.resplit(0))
    whole = array.gather(root=1)
    assert rank == 0 or np.array_equal(whole[-1], expected(539))
"""


@pytest.mark.sweep
def test_memory_follows_the_slab(mpi, tmp_path):
    mpi(2, "-c", MEMORY, tmp_path)


@pytest.mark.skipif(not SOAK, reason="4 GiB arrays run with SLABIO_SOAK=1")
@pytest.mark.parametrize("transport", ["posix", "mpiio"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.npy", {}),
        ("a.h5", {}),
        ("a.nc", {"chunks": (7, 100, 300)}),
        ("a.pfb", {}),
        ("a.zarr", {"compression": "none"}),
    ],
)
def test_beyond_four_gibibytes(mpi, folder, name, options, transport):
    mpi(2, "-c", HUGE, folder / name, options, env={"SLABIO_IO": transport}, timeout=900)


@pytest.mark.parametrize("ranks", [2, 4, 8, 16] if SOAK else [4])
@pytest.mark.sweep
def test_bytes_follow_the_slab_and_calls_come_in_rounds(mpi, folder, ranks):
    storages = list(scale.STORAGE) if SOAK else ["HDF5 gzip", "NPY"]
    small, large = (
        json.loads(mpi(ranks, *scale.counts_command(folder, layers, storages), timeout=900).stdout)
        for layers in (4 * ranks, 12 * ranks)
    )
    for operation, counts in large.items():
        assert counts["read"] <= 1.1 * counts["slab"] + 2**18, operation
        # Units straddle the slabs on the last axis only.
        travels = "split=2" in operation
        assert counts["sent"] <= 1.1 * counts["slab"] * travels + 2**16, operation
        assert counts["calls"] <= small[operation]["calls"] + 8, operation
        # A save of over 32 MiB gives up the lock meanwhile, which takes up to four more opens.
        assert "Zarr" in operation or counts["opens"] <= small[operation]["opens"] + 4, operation


@pytest.mark.parametrize("storage", scale.STORAGE)
def test_a_selection_reads_only_what_it_touches(tmp_path, storage):
    suffix, options = scale.STORAGE[storage]
    values, path = sample((32, 128, 128)), tmp_path / f"a{suffix}"
    slabio.save(values, path, "v", **options)
    slabio.load(path, select=0)
    with io_counters() as counted:
        array = slabio.load(path, select=([5, 29], slice(64)))
    assert_holds(array, values[[5, 29], :64])
    assert counted["rchar"] < values.nbytes / 6


@pytest.mark.parametrize(("shape", "chunks", "axes"), scale.PLANS)
def test_planning_for_thousands_of_ranks(shape, chunks, axes):
    with memory_growth() as grown:
        owned = scale.plan(shape, chunks, axes)
    share = np.prod(np.ceil(np.divide(shape, chunks))) / 4096
    assert 0.7 * share < owned < 1.3 * share
    assert grown["peak"] < 200


def test_files_that_differ_in_one_byte_of_metadata_are_not_confused(tmp_path):
    for number, units in enumerate(["m", "m", "K", "K"]):
        array = slabio.distribute(np.full(3, number), attrs={"units": units, "range": [0, 9]})
        slabio.save(array, tmp_path / f"{number}.nc", "v")
        slabio.save(np.full((2, 2), number), tmp_path / f"{number}.pfb", spacing=(1, 1, ord(units)))
    for number, units in enumerate(["m", "m", "K", "K"]):
        array, field = (slabio.load(tmp_path / f"{number}{suffix}") for suffix in (".nc", ".pfb"))
        assert (array.attrs["units"], array.attrs["range"][0], array.local[0]) == (units, 0, number)
        assert (field.attrs["spacing"][2], field.local[0, 0, 0]) == (ord(units), number)
        array.attrs["range"][0] = 5


@pytest.mark.parametrize("chunks", [None, (1, 64)])
def test_extents_that_lie_close_are_read_together(tmp_path, chunks):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", data=(values := sample((1000, 64))), chunks=chunks)
    variable = slabio.open(tmp_path / "a.h5")["v"]
    variable[...]  # Imports count as reading too.
    with io_counters() as counted:
        found = variable[:, 8:40]
    assert_same(found, values[:, 8:40])
    assert counted["syscr"] < 100  # There are 1,000 extents.
