"""Saving what dask computes: one graph for all variables, on any scheduler."""

import os
import signal
import threading
import tracemalloc
from collections import Counter

import dask
import dask.array as da
import netCDF4
import numpy as np
import pytest
import xarray as xr
from dask.callbacks import Callback

import slabio
from slabio.engine.chunked.chunks import ChunkCodec
from tests.support import assert_same, from_all, on_root, snapshot

VALUES = np.random.default_rng(0).random((24, 20, 30), "f4")
TARGETS = [
    ("a.nc", {}),
    ("a.nc", {"compression": "gzip", "chunks": (5, 8, 30)}),
    ("a.nc", {"netcdf_format": "cdf2", "unlimited": "time"}),
    ("a.h5", {"chunks": (2, 20, 7), "dtype": "f8"}),
    ("a.zarr", {"chunks": (4, 10, 10)}),
    ("a.zarr", {"chunks": (2, 10, 10), "shards": (6, 20, 30)}),
    ("a.nc", {"chunks": (24, 2, 2), "compression": "zstd", "memory": 12000}),
]


calls = []
"""The blocks that this process has computed. A graph that is sent to a rank refers to its list."""


def note(block, block_id=None):
    calls.append(block_id)
    return block


def counted():
    calls.clear()
    array = da.from_array(VALUES, (3, 20, 15)).map_blocks(note, meta=VALUES[:0, :0, :0])
    return xr.DataArray(array, dims=("time", "y", "x"), name="v")


def anomalies(field):
    mean = field.max("time")
    return xr.Dataset({"anomaly": field - mean, "mean": mean, "peak": field.max()})


def assert_anomalies(path):
    for name, expected in anomalies(xr.DataArray(VALUES, dims=("time", "y", "x"))).items():
        np.testing.assert_array_equal(slabio.load(path, name, split=None).local, expected)


@pytest.mark.collective
@pytest.mark.parametrize(("name", "options"), TARGETS)
@pytest.mark.parametrize("scheduler", ["threads", "synchronous"])
def test_a_rank_computes_each_block_once_for_all_variables(folder, name, options, scheduler):
    threads = threading.active_count()
    with dask.config.set(scheduler=scheduler):
        slabio.save(anomalies(counted()), folder / name, **options)
    assert set(Counter(calls).values()) <= {1} and max(from_all(len(calls))) == 16
    assert_anomalies(folder / name)
    assert not [t for t in threading.enumerate()[threads:] if t.name == "slabio dask"]


@pytest.mark.collective
def test_ranks_share_the_blocks_that_are_independent(folder):
    slabio.save(2 * counted(), folder / "a.zarr", "v", chunks=(3, 20, 15))
    assert sum(from_all(len(calls))) == 16
    assert_same(on_root(lambda: xr.open_zarr(folder / "a.zarr").v.values), 2 * VALUES)


@pytest.mark.collective
def test_packing_takes_one_more_pass_and_a_table_none(folder):
    slabio.save(anomalies(counted())[["anomaly"]], folder / "a.nc", pack="int16")
    assert max(Counter(calls).values()) == 2
    with netCDF4.Dataset(folder / "a.nc") as file:
        np.testing.assert_allclose(file["anomaly"][:], VALUES - VALUES.max(0), atol=1e-4)
    slabio.save(anomalies(counted()).anomaly.data[:, 0], folder / "a.csv")
    assert set(Counter(calls).values()) <= {1}
    assert_same(np.loadtxt(folder / "a.csv", "f4", delimiter=","), (VALUES - VALUES.max(0))[:, 0])


@pytest.mark.collective
@pytest.mark.parametrize("name", ["a.nc", "a.zarr"])
def test_appends_and_regions(folder, name):
    path, field, expected = folder / name, counted(), VALUES.copy()
    slabio.save(field[:7], path, append="time", chunks={"time": 4}, compression="gzip")
    slabio.save(field[7], path, append="time")
    slabio.save(field[8:], path, append="time")
    slabio.save(-field[:3, ::-1], path, region={"time": [9, 2, 20], "y": slice(None, None, -1)})
    slabio.save(field[0, 0], path, region={"time": slice(4, 6), "y": 3})
    expected[[9, 2, 20]], expected[4:6, 3] = -VALUES[:3], VALUES[0, 0]
    assert_same(slabio.load(path, "v", split=None).local, expected)


@pytest.mark.collective
def test_a_failing_task_leaves_the_old_file(folder):
    def fail(block, block_id=None):
        if block_id == (5, 0, 1):
            raise ZeroDivisionError("in a task")
        return block

    slabio.save(np.ones(3), path := folder / "a.nc", "v")
    before = on_root(lambda: snapshot(path))
    broken = counted().data.map_blocks(fail, meta=VALUES[:0, :0, :0])
    with pytest.raises(ZeroDivisionError, match="in a task"):
        slabio.save(broken, path, "v", compression="gzip", chunks=(3, 20, 15))
    with pytest.raises(ValueError, match="has the shape"):
        slabio.save(counted().data.map_blocks(lambda b: b[:1], dtype="f4"), path, "v")
    assert on_root(lambda: snapshot(path)) == before


def test_masked_blocks_stay_missing(tmp_path):
    masked = da.ma.masked_greater(da.arange(6, chunks=2), 3)
    slabio.save(masked.astype("f4"), tmp_path / "a.nc", "v")
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        assert file["v"][:].tolist() == [0, 1, 2, 3, None, None]
    with pytest.raises(TypeError, match="masked cells"):
        slabio.save(masked, tmp_path / "b.nc", "v")


@pytest.mark.parametrize("name", ["a.nc", "a.zarr"])
def test_the_tasks_encode_and_callbacks_see_them(tmp_path, monkeypatch, name):
    encoders, finished, encode = set(), [], ChunkCodec.encode

    def noting(*arguments):
        encoders.add(threading.current_thread().name.split("-")[0])
        return encode(*arguments)

    monkeypatch.setattr(ChunkCodec, "encode", noting)
    with Callback(posttask=lambda key, *_: finished.append(key)):
        slabio.save(counted(), tmp_path / name, compression="gzip", chunks=(3, 20, 15))
    assert encoders == {"ThreadPoolExecutor"} and len(finished) >= 16


@pytest.mark.parametrize("name", ["a.nc", "a.zarr"])
def test_independent_blocks_stay_within_the_memory(tmp_path, name):
    def block_of_noise(block, block_id=None):
        return np.random.default_rng(block_id).random(block.shape)

    array = da.zeros((64, 256, 256), chunks=(1, -1, -1)).map_blocks(block_of_noise, dtype="f8")
    data = xr.DataArray(array, dims=("time", "y", "x"), name="v")
    slabio.save(data[:2], tmp_path / name)  # Imports allocate too.
    with dask.config.set(scheduler="threads", num_workers=2):
        tracemalloc.start()
        slabio.save(data, tmp_path / name, memory="12MiB")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 12 * 2**20 < array.nbytes / 2
    np.testing.assert_array_equal(slabio.load(tmp_path / name, select=63).local, array[63])


def test_a_scheduler_without_callbacks(tmp_path):
    with dask.config.set(scheduler=lambda graph, keys, **_: dask.get(graph, keys)):
        slabio.save(anomalies(counted()), tmp_path / "a.nc", compression="gzip")
    assert_anomalies(tmp_path / "a.nc")


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["a.nc", "a.zarr"])
def test_a_cluster_loses_a_worker_in_mid_save(tmp_path, name):
    from distributed import Client, LocalCluster

    def die_once(block, block_id=None, mark=tmp_path / "died"):
        if block_id == (6, 0, 0) and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    data = anomalies(xr.DataArray(da.from_array(VALUES, (3, 20, 15)), dims=("time", "y", "x")))
    data["anomaly"].data = data["anomaly"].data.map_blocks(die_once, meta=VALUES[:0, :0, :0])
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path / "dask"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster):
        slabio.save(data, tmp_path / name, compression="gzip", chunks=(3, 20, 15))
    assert (tmp_path / "died").exists()
    assert_anomalies(tmp_path / name)
