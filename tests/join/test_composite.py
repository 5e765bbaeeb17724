"""Users' keys on a composite of files, against NumPy, and what a loop of them reads."""

import time

import h5py
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import slabio
from tests.counting import io_counters
from tests.support import assert_same

VALUES = np.random.default_rng(0).random((6, 40, 50))
BOXES = [np.s_[:2, :15], np.s_[:2, 15:], np.s_[2:, :15], np.s_[2:, 15:]]


@pytest.fixture(scope="module")
def joins(tmp_path_factory):
    """`VALUES` as compressed files, put together in each way."""
    folder = tmp_path_factory.mktemp("joins")

    def write(name, box):
        with h5py.File(path := folder / f"{name}.h5", "w") as file:
            file.create_dataset("v", data=VALUES[box], chunks=VALUES[box].shape, compression="gzip")
        return path

    steps = [write(f"step{n}", n) for n in range(6)]
    tiles = [write(f"tile{n}", box) for n, box in enumerate(BOXES)]
    layout = h5py.VirtualLayout(VALUES.shape, "f8")
    layout[:2, :15] = h5py.VirtualSource(tiles[0], "v", (2, 15, 50))
    for n in range(6):
        box = np.s_[15 * (n < 2) :]
        layout[n, box] = h5py.VirtualSource(steps[n], "v", (40, 50))[box]
    with h5py.File(folder / "virtual.h5", "w") as file:
        file.create_virtual_dataset("v", layout)
    rows = [write("top", np.s_[:, :15]), write("bottom", np.s_[:, 15:])]
    time.sleep(2.1)  # The chunks of a file that has only just changed are not kept.
    return {
        "stack": slabio.open(steps, stack="time")["v"],
        "concat": slabio.open(rows, concat=1)["v"],
        "tiles": slabio.open([tiles[:2], tiles[2:]], concat=(0, 1))["v"],
        "virtual": slabio.open(folder / "virtual.h5")["v"],
    }


def items(length):
    return st.integers(-length, length - 1) | st.slices(length)


KINDS = pytest.mark.parametrize("kind", ["stack", "concat", "tiles", "virtual"])


@KINDS
@given(key=st.tuples(*map(items, VALUES.shape)), count=st.integers(1, 3))
def test_any_key(joins, kind, key, count):
    assert_same(joins[kind][key[:count]], VALUES[key[:count]])
    assert_same(joins[kind].read_many([key, key]), np.stack([VALUES[key]] * 2))


@KINDS
def test_a_key_beyond_the_whole_is_refused(joins, kind):
    for key in [6, (0, 40), (0, 0, 50), (0, 0, 0, 0), (-7, 0)]:
        with pytest.raises(IndexError):
            joins[kind][key]


@KINDS
def test_patches_and_series_decode_each_chunk_once(joins, kind):
    patches = [np.s_[t, y : y + 4, 7:11] for t in (5, 0, 3, 1) for y in range(0, 36, 3)]
    series = [np.s_[:, y, y + 3] for y in range(40)]
    with io_counters() as counted:
        for keys in (patches, series):
            expected = np.stack([VALUES[key] for key in keys])
            assert_same(np.stack([joins[kind][key] for key in keys]), expected)
            assert_same(joins[kind].read_many(keys), expected)
        inside = [key for key in patches if key[1].start != 12]
        assert_same(joins[kind].read_many(inside), np.stack([VALUES[key] for key in inside]))
    assert counted["rchar"] < 1.5 * VALUES.nbytes


def test_dask_chunks_follow_the_files_when_duplicates_are_dropped(tmp_path):
    for n in range(3):
        xr.DataArray(np.ones(3), {"time": range(2 * n, 2 * n + 3)}, name="v").to_netcdf(
            tmp_path / f"{n}.nc"
        )
    options = {"engine": "slabio", "concat": "time", "chunks": {}}
    assert xr.open_dataset(tmp_path, duplicates="first", **options).v.chunks == ((3, 2, 2),)
    assert xr.open_dataset(tmp_path, duplicates="last", **options).v.chunks == ((2, 2, 3),)
