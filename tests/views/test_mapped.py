"""Casts and unpacking of arrays so large that each thread reads tiles of its own."""

import threading
import tracemalloc

import netCDF4
import numpy as np
import pytest

import slabio
from slabio.engine.source import MemorySource, read
from slabio.schema import Schema
from slabio.views import mapped
from tests.support import assert_same, orthogonal, sample

SHAPE = (23, 30, 17)


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setenv("SLABIO_THREADS", "3")
    monkeypatch.setattr(mapped, "_SMALLEST_TILE", 64)
    monkeypatch.setattr(mapped, "_CELLS_IN_CACHE", 50)


@pytest.mark.parametrize("select", [..., (slice(1, None, 2), [29, 3, 4, 5, 11], slice(None))])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.npy", {}),
        ("a.pfb", {}),
        ("a.h5", {"compression": "gzip", "chunks": (2, 4, 5)}),
        ("a.h5", {"compression": "gzip", "chunks": SHAPE}),
        ("a.zarr", {"chunks": (2, 4, 5), "shards": (8, 8, 10)}),
    ],
)
def test_tiles_make_up_the_whole_cast(tmp_path, small_tiles, name, options, select):
    values = np.random.default_rng(0).random(SHAPE)
    slabio.save(values, tmp_path / name, "v", **options)
    wanted = values if select is ... else orthogonal(values, select)
    assert_same(slabio.load(tmp_path / name, select=select, dtype="f4").local, wanted.astype("f4"))


def test_packed_files_of_a_series_unpack_as_in_netcdf4(tmp_path, small_tiles):
    expected = []
    for number in range(3):
        with netCDF4.Dataset(tmp_path / f"{number}.nc", "w") as file:
            for dim, n in zip(("time", "y", "x"), (None, *SHAPE[1:]), strict=True):
                file.createDimension(dim, n)
            packed = file.createVariable("v", "i2", ("time", "y", "x"), "zlib", fill_value=-1)
            packed.scale_factor, packed.add_offset = 0.25, float(number)
            packed[:] = np.ma.masked_equal(sample(SHAPE, "u1", number), 7) + 10.0
            expected.append(packed[:].filled(np.nan))
    loaded = slabio.load(sorted(tmp_path.glob("*.nc")), "v", concat="time", dtype="f4")
    assert np.isnan(loaded.local).any()
    assert_same(loaded.local, np.concatenate(expected).astype("f4"))


def test_the_first_value_that_does_not_fit_is_named(tmp_path, small_tiles):
    values = np.zeros(SHAPE)
    values[9, 0, 0], values[12:] = 300, 400
    np.save(tmp_path / "a.npy", values)
    with pytest.raises(ValueError, match=r"the value 300\.0 is out of its range"):
        slabio.load(tmp_path / "a.npy", dtype="u1")


def test_a_source_that_does_not_suit_tiles_is_read_by_the_calling_thread(small_tiles):
    calls = []

    class Watched(MemorySource):
        def read(self, indices, out):
            calls.append(threading.current_thread())
            super().read(indices, out)

    values, dims = sample(SHAPE), ("z", "y", "x")
    base = Watched(Schema(SHAPE, values.dtype, dims), values)
    wider = mapped.Mapped(Schema(SHAPE, np.dtype("c16"), dims), base, np.negative)
    assert_same(read(wider), (-values).astype("c16"))
    assert calls == [threading.current_thread()]


def test_many_threads_hold_a_small_part_of_the_stored_values(tmp_path, monkeypatch):
    monkeypatch.setenv("SLABIO_THREADS", "8")
    np.save(tmp_path / "a.npy", values := np.ones((64, 2**17)))
    tracemalloc.start()
    try:
        result = slabio.load(tmp_path / "a.npy", dtype="f4").local
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak - result.nbytes < values.nbytes / 3
