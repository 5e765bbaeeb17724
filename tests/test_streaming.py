"""A variable block by block: its values, labels, chunks, threads, failures and memory."""

import gc
import itertools
import threading

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import slabio
from slabio.dataset.streaming import block_edges
from slabio.engine.chunked.chunks import ChunkCodec
from slabio.engine.collective.reading import SlabRead
from slabio.parallel.protocol import ParallelTeam
from tests.support import ROOT, assert_holds, assert_same, from_all, on_root, sample

VALUES = sample((23, 48, 64))
STEP = VALUES[0].nbytes


def write(folder, chunks=(3, 48, 64)):
    """With netCDF4, and with coordinates along time, across it, and of both."""

    def work():
        with netCDF4.Dataset(folder / "a.nc", "w") as file:
            for dim, length in zip(("time", "y", "x"), VALUES.shape, strict=True):
                file.createDimension(dim, None if dim == "time" else length)
                file.createVariable(dim, "f8", (dim,))[:] = np.arange(length) * 10
            file["time"].units = "days since 2000-01-01"
            file.createVariable("drift", "f8", ("time", "x"))[:] = VALUES[:, 0]
            v = file.createVariable("v", "f8", ("time", "y", "x"), zlib=True, chunksizes=chunks)
            v.setncatts({"units": "m", "coordinates": "drift"})
            v[:] = VALUES

    on_root(work)
    return folder / "a.nc"


@given(st.lists(st.integers(1, 9), max_size=8), st.integers(1, 12))
def test_blocks_fit_and_cut_only_chunks_that_do_not(lengths, most):
    chunks = np.cumsum([0, *lengths])
    edges = block_edges(chunks, int(chunks[-1]), most)
    assert (edges[0], edges[-1]) == (0, chunks[-1])
    assert all(0 < size <= most for size in np.diff(edges))
    for edge in set(edges) - set(chunks):
        assert lengths[np.searchsorted(chunks, edge) - 1] > most


@pytest.mark.collective
@pytest.mark.parametrize("split", [..., "time", "x", ("y", "x"), None])
@pytest.mark.parametrize("along", ["time", -1])
def test_blocks_follow_each_other_with_their_labels(folder, comm, along, split):
    variable, axis = slabio.open(write(folder))["v"], 0 if along == "time" else 2
    first, blocks = 0, list(variable.stream(along, memory=28 * STEP // comm.size, split=split))
    assert len(blocks) > 2
    for block in blocks:
        key = (*[slice(None)] * axis, slice(first, first := first + block.shape[axis]))
        assert_holds(block, VALUES[key])
        loaded = variable.load(int(axis == 0) if split is ... else split, select=key)
        assert (block.name, block.dims, block.attrs) == ("v", loaded.dims, loaded.attrs)
        assert block.regions == loaded.regions and list(block.coords) == list(loaded.coords)
        assert block.local.flags.c_contiguous and block.local.flags.writeable
        for name, coord in block.coords.items():
            assert_same(coord.values, loaded.coords[name].values)
            assert coord.attrs == loaded.coords[name].attrs
    assert first == VALUES.shape[axis]


@pytest.mark.collective
def test_each_chunk_is_decoded_once_by_one_rank(folder, comm, monkeypatch):
    variable, decode, counts = slabio.open(write(folder))["v"], ChunkCodec._decode, []

    def counted(self, chunks, *others):
        counts.append(len(chunks) * (len(self.shape) == 3))
        return decode(self, chunks, *others)

    monkeypatch.setattr(ChunkCodec, "_decode", counted)
    blocks = variable.stream("time", memory=32 * STEP // comm.size)
    assert [block.shape[0] for block in blocks] == [6, 6, 6, 5]
    assert sum(from_all(sum(counts))) == 8


@pytest.mark.collective
def test_selections_and_odd_variables(folder):
    variable = slabio.open(write(folder))["v"]

    def joined(variable, along=0, **options):
        blocks = variable.stream(along, **{"memory": 1024} | options)
        return np.concatenate([block.gather() for block in blocks], along)

    picked = {"time": [20, 3, 3, 7], "y": 5, "x": slice(None, None, -2)}
    assert_same(joined(variable, select=picked), VALUES[[20, 3, 3, 7], 5, ::-2])
    assert_same(joined(variable, select=(..., 1, 2)), VALUES[:, 1, 2])
    assert_same(joined(variable), VALUES)  # A step is larger than the budget.
    assert list(variable.stream("time", select={"time": slice(0)})) == []
    words = np.array([f"word {n}" for n in range(400)], object)
    slabio.save(words, folder / "words.h5", "w")
    assert joined(slabio.open(folder / "words.h5")["w"]).tolist() == words.tolist()


@pytest.mark.collective
@pytest.mark.parametrize("suffix", [".nc", ".h5", ".zarr"])
def test_the_writer_takes_the_blocks(folder, comm, suffix):
    source = write(folder)
    with slabio.Writer(folder / f"b{suffix}", "time") as out:
        for block in slabio.open(source)["v"].stream("time", memory=32 * STEP // comm.size):
            out.write(block.with_local(2 * block.local))

    def compare():
        engine = {".nc": "netcdf4", ".h5": "slabio", ".zarr": "zarr"}[suffix]
        with (
            xr.open_dataset(source) as old,
            xr.open_dataset(folder / f"b{suffix}", engine=engine) as new,
        ):
            xr.testing.assert_equal(new.v, 2 * old.v)

    on_root(compare)


@pytest.mark.collective
def test_the_next_block_is_read_meanwhile_by_a_thread_that_sends_nothing(folder, comm, monkeypatch):
    variable, read, done = slabio.open(write(folder))["v"], SlabRead.read, threading.Semaphore(0)
    reduce, senders = ParallelTeam._reduce, set()
    monkeypatch.setattr(SlabRead, "read", lambda self: (read(self), done.release()))
    monkeypatch.setattr(
        ParallelTeam, "_reduce", lambda *a: (senders.add(threading.current_thread()), reduce(*a))[1]
    )
    blocks = variable.stream("time", memory=32 * STEP // comm.size)
    next(blocks)
    assert done.acquire(timeout=60) and done.acquire(timeout=60)
    assert not done.acquire(blocking=False)
    assert len(list(blocks)) == 3
    assert senders == ({threading.main_thread()} if comm.size > 1 else set())


@pytest.mark.collective
def test_leaving_early_leaves_no_thread_and_no_message(folder, comm):
    variable, threads = slabio.open(write(folder))["v"], threading.active_count()
    for _ in variable.stream("time", memory=16 * STEP):
        break
    gc.collect()
    assert threading.active_count() == threads
    assert_holds(variable.load(), VALUES)


@pytest.mark.collective
def test_a_damaged_chunk_is_raised_on_every_rank_when_its_turn_comes(folder, comm):
    path = write(folder)

    def damage():
        with h5py.File(path, "r+") as file:
            file["v"].id.write_direct_chunk((12, 0, 0), b"not deflate")

    on_root(damage)
    blocks = slabio.open(path)["v"].stream("time", memory=32 * STEP // comm.size)
    assert [block.shape[0] for block in itertools.islice(blocks, 2)] == [6, 6]
    with pytest.raises(slabio.FormatError, match="is damaged"):
        next(blocks)


@pytest.mark.collective
def test_bad_arguments_are_refused_by_the_call_itself(folder, comm):
    dataset = slabio.open(write(folder))
    for arguments, error, words in [
        ({"along": "depth"}, (KeyError, ValueError), r"a\.nc.*depth"),
        ({"along": "time", "select": 0}, (KeyError, ValueError), "time"),
        ({"along": 0, "memory": "much"}, ValueError, "memory takes a size"),
        ({"along": 0, "split": 7}, (IndexError, ValueError), "split"),
    ]:
        with pytest.raises(error, match=words):
            dataset["v"].stream(**arguments)
    if comm.size > 1:
        with pytest.raises(ValueError, match="the ranks disagree on memory"):
            dataset["v"].stream(0, memory=2**20 + comm.rank)
    blocks = dataset["v"].stream(0)
    dataset.close()
    with pytest.raises(ValueError, match="is closed"):
        next(blocks)


def test_a_stream_goes_on_while_its_file_grows(tmp_path):
    variable = slabio.open(path := write(tmp_path))["v"]
    parts = []
    for number, block in enumerate(variable.stream("time", memory=32 * STEP)):
        parts.append(block.local)
        step = variable.load(select={"time": 0})
        coords = {**step.coords, "time": 1000.0 + number}
        slabio.save(
            slabio.from_local(step.local, dims=step.dims, coords=coords), path, "v", append="time"
        )
    assert_same(np.concatenate(parts), VALUES)
    assert len(slabio.open(path)["v"]) == len(VALUES) + len(parts)


@pytest.mark.sweep
def test_the_example_of_anomalies(mpi, tmp_path):
    mpi(2, ROOT / "examples/anomalies.py", "--memory=2MiB", cwd=tmp_path)
    with (
        netCDF4.Dataset(tmp_path / "out/monthly.nc") as source,
        netCDF4.Dataset(tmp_path / "out/anomalies.nc") as result,
    ):
        years = source["tas"][:].astype("f8").reshape(20, 12, 90, 180)
        expected = (years - years.mean(0)).reshape(240, 90, 180)
        assert np.ptp(expected) > 0.3
        np.testing.assert_allclose(result["tas_anomaly"][:], expected, atol=1e-6)
        assert_same(result["time"][:], source["time"][:])
