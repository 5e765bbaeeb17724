"""Loops of reads from an open dataset, and what it keeps between them."""

import os
import pickle
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import slabio
from slabio.engine.readcache import plans
from slabio.engine.strided.extents import pieces_of
from slabio.engine.strided.layout import RawLayout
from tests.counting import io_counters, memory_growth
from tests.faults.children import in_child
from tests.strategies import selections
from tests.support import assert_same, orthogonal, sample

VALUES = sample((6, 10, 12), "i4")
GZIP = {"chunks": (2, 4, 5), "compression": "gzip"}
KINDS = {
    "plain.h5": {},
    "gzip.h5": GZIP,
    "lzf.h5": GZIP | {"compression": "lzf"},
    "gzip.nc": GZIP,
    "classic.nc": {"netcdf_format": "cdf2"},
    "zstd.zarr": {"chunks": (2, 4, 5)},
    "plain.zarr": {"chunks": (2, 4, 5), "compression": "none"},
    "shards.zarr": {"chunks": (2, 4, 5), "shards": (4, 8, 5)},
    "plain.npy": {},
}
kinds = pytest.mark.parametrize("kind", KINDS)


def saved(folder, kind, values=VALUES, **options):
    slabio.save(values, folder / kind, "v", **KINDS[kind] | options)
    time.sleep(0.05)  # Nothing is kept of a file that has changed within a tick of the clock.
    return folder / kind


def warmed(path, **options):
    """A variable that has been read often enough to hold all that it can."""
    variable = slabio.open(path, "v", **options)["v"]
    for _ in range(3):
        assert_same(variable[...], VALUES)
    return variable


@kinds
@pytest.mark.parametrize("compiled", [True, False])
def test_any_selection_alone_into_a_buffer_or_in_a_batch(tmp_path, monkeypatch, kind, compiled):
    monkeypatch.setattr(plans, "compiled", plans.compiled and compiled)
    path = saved(tmp_path, kind)
    variables = warmed(path), warmed(path, cache=0)

    @settings(max_examples=30)
    @given(selections(VALUES.shape[1:]), st.lists(st.integers(-6, 5), min_size=1, max_size=5))
    def check(rest, steps):
        keys = [(step, *rest) for step in steps]
        expected = np.stack([orthogonal(VALUES, key) for key in keys])
        for variable in variables:
            assert_same(variable[keys[0]], expected[0])
            assert_same(variable.read_many(keys), expected)
            spaced = np.zeros((*expected.shape, 2), VALUES.dtype)
            one, batch = spaced[0, ..., 0], spaced[..., 0]
            assert variable.read(keys[0], out=one) is one
            assert_same(one, expected[0])
            assert variable.read_many(iter(keys), out=batch) is batch
            assert_same(batch, expected)
            assert not spaced[..., 1].any()

    check()


@kinds
def test_wrong_buffers_and_batches_are_refused(tmp_path, kind):
    variable = warmed(saved(tmp_path, kind))
    assert len(variable) == 6
    with pytest.raises(TypeError, match="out has the type float32"):
        variable.read(0, out=np.zeros((10, 12), "f4"))
    with pytest.raises(ValueError, match="out has the shape"):
        variable.read(0, out=np.zeros((12, 10), "i4"))
    with pytest.raises(ValueError, match="out has the shape"):
        variable.read_many([0, 1], out=np.zeros((1, 10, 12), "i4"))
    with pytest.raises(ValueError, match="read-only"):
        variable.read(0, out=np.broadcast_to(np.int32(0), (10, 12)))
    with pytest.raises(ValueError, match="one shape"):
        variable.read_many([np.s_[:2], np.s_[:3]])
    with pytest.raises(ValueError, match="at least one"):
        variable.read_many([])
    with pytest.raises(IndexError):
        variable.read_many([0, 6])


@kinds
def test_a_result_is_the_callers_own(tmp_path, kind):
    variable = warmed(saved(tmp_path, kind))
    variable[:2, :4, :5][...] = 0
    assert_same(variable[...], VALUES)


@kinds
def test_a_used_dataset_pickles_forks_and_serves_threads(tmp_path, kind):
    def read_all(variable):
        return [variable[n % 6, n % 10 :].tolist() for n in range(100)]

    path, expected = saved(tmp_path, kind), read_all(VALUES)
    variables = warmed(path), warmed(path, cache=2000)
    for variable in variables:
        assert read_all(pickle.loads(pickle.dumps(variable))) == expected
        assert in_child(read_all, variable) == expected
    # Threads come last: a joined one may still hold AddressSanitizer's heap lock during a fork.
    for variable in variables:
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(read_all, [variable] * 16)) == [expected] * 16


def edit_with_its_library(path, values):
    if path.suffix == ".zarr":
        zarr.open_group(path)["v"][...] = values
    elif path.suffix == ".npy":
        np.save(path, values)
    else:
        with h5py.File(path, "r+") as file:
            file["v"][...] = values


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        (kind, change)
        for kind in KINDS
        for change in ("replace", "region", "library")
        if (kind, change) != ("classic.nc", "library")
    ],
)
def test_a_writer_gets_in_and_no_stale_value_gets_out(tmp_path, monkeypatch, kind, change):
    def write():
        if change == "library":
            edit_with_its_library(path, new)
        else:
            slabio.save(new, path, "v", **({"region": ...} if change == "region" else KINDS[kind]))

    monkeypatch.setenv("SLABIO_LOCK_TIMEOUT", "1")
    variable, new = warmed(path := saved(tmp_path, kind)), ~VALUES
    in_child(write)
    assert_same(slabio.load(path, "v").local, new)
    for read in (lambda: variable[:2], lambda: variable.read_many([0, 1])):
        try:
            found = read()
        except OSError as error:
            assert "open it again" in str(error)
        else:
            assert_same(found, new[:2])  # Another program's edit of Zarr's chunks is followed.


@pytest.mark.parametrize("kind", ["gzip.h5", "gzip.nc", "zstd.zarr"])
def test_a_chunk_is_read_once_and_the_cache_keeps_to_its_size(tmp_path, kind):
    values = sample((128, 256, 256), "i4")
    path, chunk = saved(tmp_path, kind, values, chunks=(1, 256, 256)), values[0].nbytes
    with slabio.open(path, cache="4MiB") as dataset:
        variable = dataset["v"]
        for step in (0, 1, 2):
            variable[step, :9]
        with io_counters() as batch:
            variable.read_many([np.s_[5, n : n + 9] for n in range(20)])
        with io_counters() as again:
            assert_same(variable[5, 100:109], values[5, 100:109])
        with memory_growth() as memory:
            for step in range(128):
                variable[step, :9]
    assert chunk / 2 < batch["rchar"] < 2 * chunk
    assert again["rchar"] < 4096
    assert memory["peak"] < 16  # The variable has 32 MiB.


FEW_DESCRIPTORS = """
import glob, resource, sys, slabio
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
paths = sorted(glob.glob(sys.argv[1] + "/f*"))
joined = slabio.open(paths, "v", stack="n")["v"]
apart = [slabio.open(path, "v")["v"] for path in paths[:600]]
for _ in range(3):
    assert all(variable[1] == 7 for variable in apart)
    assert all(joined[n, 1] == 7 for n in range(len(paths)))
print(len(joined))
"""


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["plain.npy", "plain.h5"])
def test_ten_thousand_files_with_256_descriptors(mpi, tmp_path, kind):
    path = saved(tmp_path, kind, np.array([3, 7]))
    for number in range(10_000):
        shutil.copyfile(path, tmp_path / f"f{number:05d}{path.suffix}")
    assert mpi(0, "-c", FEW_DESCRIPTORS, tmp_path).stdout.strip() == "10000"


@kinds
def test_closing_gives_back_every_descriptor(tmp_path, kind):
    path, before = saved(tmp_path, kind), len(os.listdir("/dev/fd"))
    with slabio.open(path, "v") as dataset:
        for step in range(6):
            assert_same(dataset["v"][step], VALUES[step])
    assert len(os.listdir("/dev/fd")) == before


@pytest.mark.skipif(not plans.compiled, reason="slabio has no C routines")
@pytest.mark.parametrize("name", ["a.h5", "a.zarr"])
def test_a_plane_of_an_unfiltered_chunk_is_read_without_the_rest(tmp_path, name):
    values = np.arange(2**21, dtype=">f4").reshape(128, 128, 128)
    slabio.save(values, path := tmp_path / name, "v", chunks=(100, 128, 128), compression="none")
    slabio.load(path, "v", select=0)
    with io_counters() as counted:
        planes = slabio.load(path, "v", select=slice(99, 101)).local
    assert np.array_equal(planes, values[99:101])
    assert counted["rchar"] < 4 * values[0].nbytes


@pytest.mark.parametrize("filters", [{}, {"compression": "gzip", "shuffle": True}])
@pytest.mark.parametrize("key", [np.s_[...], np.s_[5:990:3, 1:], np.s_[::-1, 4], [7, 3, 800]])
def test_tiny_chunks_in_any_order_with_gaps(tmp_path, filters, key):
    values = np.full((1000, 7), -1, "i4")
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("v", (1000, 7), "i4", chunks=(2, 3), fillvalue=-1, **filters)
        for row in [*range(400), *np.random.default_rng(0).integers(600, 1000, 200)]:
            dataset[row] = values[row] = np.arange(7) + 7 * row
    assert np.array_equal(slabio.load(path, "v", select=key).local, values[key])


@pytest.mark.parametrize("share", [0.002, 0.02, 0.5])
def test_scattered_rows_take_few_pieces(tmp_path, share):
    values = np.arange(100_000 * 32, dtype="f4").reshape(-1, 32)
    rows = np.flatnonzero(np.random.default_rng(0).random(len(values)) < share)
    np.save(path := tmp_path / "a.npy", values)
    assert np.array_equal(slabio.load(path, select=(rows,)).local, values[rows])
    layout = RawLayout.single(values.shape, values.dtype, 0)
    assert len(list(pieces_of(layout, (rows, range(32)), 0))) < 40
