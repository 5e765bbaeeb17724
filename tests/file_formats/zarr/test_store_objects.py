"""zarr-python's ``Store`` objects as sources and targets, Icechunk's among them."""

import numpy as np
import pytest
import xarray as xr
import zarr
from zarr.storage import LocalStore, MemoryStore, ZipStore

import slabio
from tests.support import assert_holds, assert_same, on_root, sample

VALUES = sample((6, 8))


def labelled(values=VALUES, start=0):
    coords = {"t": np.arange(start, start + len(values))}
    return slabio.distribute(values, dims=("t", "x"), coords=coords, comm=slabio.SELF)


def repository(folder):
    icechunk = pytest.importorskip("icechunk")
    icechunk.set_logs_filter("error")
    return icechunk.Repository.open_or_create(
        icechunk.local_filesystem_storage(str(folder / "ice"))
    )


@pytest.fixture(params=["memory", "local", "s3", "icechunk"])
def store(request, tmp_path):
    match request.param:
        case "memory":
            return MemoryStore()
        case "local":
            return LocalStore(tmp_path / "store")
        case "s3":
            return request.getfixturevalue("bucket").store("a")
    return repository(tmp_path).writable_session("main").store


@pytest.mark.parametrize("shards", [None, (4, 8)])
def test_a_store_is_written_updated_and_read(store, shards):
    slabio.save({"old": VALUES, "v": VALUES + 1}, store, chunks=2)
    with pytest.raises(FileExistsError):
        slabio.save(VALUES, store, "v")
    slabio.save(labelled(), store, "v", mode="w", chunks=4, shards=shards)
    with slabio.Writer(store, mode="a", append="t", flush_every=2) as out:
        for t in range(6, 9):
            out.write({"v": labelled(VALUES[:1], t)})
    slabio.save(np.nan, store, "v", region=(slice(None), slice(3, None)))
    slabio.save([1, 2], store, "g/w", mode="a", attrs={"title": "run"})
    expected = VALUES[[*range(6), 0, 0, 0]]
    expected[:, 3:] = np.nan
    found = xr.open_zarr(store, consolidated=False, chunks=None)
    assert_same(found["v"].values, expected)
    assert (list(found["t"].values), found.attrs) == (list(range(9)), {"title": "run"})
    assert sorted(slabio.open(store)) == ["g/w", "t", "v"]
    assert_same(slabio.load(store, "v", select=([5, 0], slice(1, 7))).local, expected[[5, 0], 1:7])
    assert_same(xr.open_dataset(store, engine="slabio")["v"].values, expected)
    with slabio.Writer(store, mode="a", append="t", rewind=3) as out:
        out.write({"v": labelled(VALUES[:1], 4)})
    assert_same(zarr.open_array(store, path="v")[...], np.concatenate([expected[:4], VALUES[:1]]))


def test_a_save_that_fails_leaves_the_store_as_it_was(store):
    slabio.save(VALUES, store, "v", chunks=2)
    spoilt = np.ones((6, 8))
    spoilt[-1, -1] = np.nan
    with pytest.raises(ValueError, match="cannot cast"):
        slabio.save(spoilt, store, "v", dtype="i4", chunks=2)
    assert_same(zarr.open_array(store, path="v")[...], VALUES)


def test_stores_are_converted_joined_and_told_apart(tmp_path):
    first, second = MemoryStore(), MemoryStore()
    for t in range(3):
        for number, store in enumerate([first, second]):
            slabio.save(
                labelled(VALUES[t : t + 1] + number, t + 3 * number), store, "v", append="t"
            )
    expected = np.concatenate([VALUES[:3] + number for number in range(2)])
    with ZipStore(tmp_path / "a.zip", mode="w") as zipped:
        slabio.convert([first, second], zipped, concat="t")
    assert_same(slabio.load(ZipStore(tmp_path / "a.zip"), "v").local, expected)


def test_a_store_that_is_read_only_or_holds_something_else_is_refused():
    with pytest.raises(PermissionError, match="read-only"):
        slabio.save(VALUES, MemoryStore(read_only=True))
    notes = {"thesis": zarr.buffer.cpu.Buffer.from_bytes(b"years of work")}
    with pytest.raises(FileExistsError, match="not a Zarr store"):
        slabio.save(VALUES, MemoryStore(notes))
    assert list(notes) == ["thesis"]
    with pytest.raises(FileNotFoundError, match="no Zarr store"):
        slabio.load(MemoryStore())


def test_icechunk_makes_a_save_to_a_bucket_atomic(bucket):
    icechunk = pytest.importorskip("icechunk")
    keys = {"access_key_id": "dummy", "secret_access_key": "dummy", "region": "us-east-1"}
    where = {"endpoint_url": bucket.endpoint, "allow_http": True, "force_path_style": True}
    storage = icechunk.s3_storage(bucket=bucket.name, prefix="ice", **keys, **where)
    repo = icechunk.Repository.create(storage)
    for number in range(2):
        session = repo.writable_session("main")
        slabio.save({"u": VALUES + number, "v": VALUES - number}, session.store, chunks=3)
        if number:
            assert_same(slabio.load(repo.readonly_session("main").store, "v").local, VALUES)
        session.commit("Save the fields")
    assert_same(zarr.open_array(repo.readonly_session("main").store, path="v")[...], VALUES - 1)


@pytest.mark.collective
def test_icechunk_is_a_source_on_any_ranks_and_a_target_on_one(folder, comm):
    def write():
        session = repository(folder).writable_session("main")
        zarr.create_array(session.store, name="v", data=VALUES, chunks=(2, 3))
        session.commit("Write with zarr-python")

    pytest.importorskip("icechunk")
    on_root(write)
    repo = repository(folder)
    array = slabio.load(repo.readonly_session("main").store, "v", split=1)
    assert_holds(array, VALUES)
    slabio.convert(repo.readonly_session("main").store, folder / "a.nc")
    assert_holds(slabio.load(folder / "a.nc"), VALUES)
    if comm.size > 1:
        with pytest.raises(TypeError, match="ranks cannot write together"):
            slabio.save(array, repo.writable_session("main").store, "v")
        with pytest.raises(ValueError, match="writable sessions"):
            slabio.load(repo.writable_session("main").store, "v")
