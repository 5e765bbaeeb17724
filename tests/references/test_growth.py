"""An index that takes in an earlier one, and one that moves with its files."""

import json
import os
import shutil
from pathlib import Path

import fsspec
import h5py
import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr

import slabio
from tests.loading.archive import by_xarray, write_archive
from tests.support import assert_same, on_root, sample


def by_fsspec(index, name):
    mapper = fsspec.filesystem("reference", fo=str(index)).get_mapper("")
    return xr.open_dataset(mapper, engine="zarr", consolidated=False, zarr_format=2)[name].values


@pytest.mark.collective
@pytest.mark.parametrize("suffix", [".json", ".parq"])
def test_an_index_grows_in_place(folder, suffix):
    on_root(lambda: write_archive(folder, years=(2000, 2001, 2002), chunks=(1, 3, 36, 24)))
    index = folder / f"all{suffix}"
    slabio.index(f"{folder}/*_2000.nc", index, concat="time")
    for year in (2001, 2002):
        slabio.index([index, *sorted(folder.glob(f"*_{year}.nc"))], index, concat="time")
    for name in ("tas", "pr"):
        assert_same(slabio.load(index, name).gather(), by_xarray(folder, name).values)
    assert_same(slabio.load(index, "time").gather(), 15 + 30.0 * np.arange(36))
    if suffix == ".json":
        assert_same(by_fsspec(index, "pr"), by_xarray(folder, "pr").values)


def test_the_files_of_the_earlier_index_are_not_read(tmp_path):
    write_archive(tmp_path, ["tas"])
    old, expected = tmp_path / "tas_2000.nc", by_xarray(tmp_path).values
    slabio.index(old, tmp_path / "old.json")
    saved, status = old.read_bytes(), old.stat()
    old.write_bytes(bytes(len(saved)))
    slabio.index(
        [tmp_path / "old.json", tmp_path / "tas_2001.nc"], tmp_path / "a.json", concat="time"
    )
    old.write_bytes(saved)
    os.utime(old, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_same(slabio.load(tmp_path / "a.json").local, expected)


@pytest.mark.parametrize("suffix", [".npy", ".h5"])
def test_uncompressed_files_of_any_lengths(tmp_path, suffix):
    values = sample((15, 40, 50), "f4")
    parts = [tmp_path / f"{n}{suffix}" for n in range(3)]
    for path, part in zip(parts, np.split(values, [6, 10]), strict=True):
        slabio.save(part, path, "data")
    slabio.index(parts[0], tmp_path / "a.json")
    slabio.index([tmp_path / "a.json", parts[1]], tmp_path / "a.json", concat=0)
    slabio.index(parts[2], tmp_path / "b.json")
    slabio.index([tmp_path / "a.json", tmp_path / "b.json"], tmp_path / "c.json", concat=0)
    assert_same(by_fsspec(tmp_path / "c.json", "data"), values)
    assert (tmp_path / "c.json").stat().st_size < values.nbytes / 10


def test_unwritten_chunks_keep_their_value(tmp_path):
    for n in range(2):
        with h5py.File(tmp_path / f"{n}.h5", "w") as file:
            file.create_dataset("v", (4, 3), "i4", chunks=(1, 3), fillvalue=7)[n] = n
    slabio.index(tmp_path / "0.h5", index := tmp_path / "a.json")
    slabio.index([index, tmp_path / "1.h5"], index, concat=0)
    assert by_fsspec(index, "v")[:, 0].tolist() == [0, 7, 7, 7, 7, 1, 7, 7]


def test_a_file_with_other_chunks_is_named(tmp_path):
    write_archive(tmp_path, ["tas"], [2000])
    write_archive(tmp_path, ["tas"], [2001], (1, 1, 6, 6))
    slabio.index(tmp_path / "tas_2000.nc", index := tmp_path / "a.json")
    before = index.read_bytes()
    with pytest.raises(ValueError, match=r"chunk shape is \(1, 1, 6, 6\) in .*tas_2001.nc"):
        slabio.index([index, tmp_path / "tas_2001.nc"], index, concat="time")
    assert index.read_bytes() == before


def refer_to_a_store(folder, values, zarr_format, **codecs):
    """Write `values` with zarr, and return references to the store's objects."""
    store, refs = folder / "store.zarr", {}
    chunks = (2, *values.shape[1:])
    zarr.create_array(
        store, name="v", data=values, chunks=chunks, zarr_format=zarr_format, **codecs
    )
    for path in filter(Path.is_file, store.rglob("*")):
        is_chunk = path.name[0].isdigit()
        refs[str(path.relative_to(store))] = [str(path)] if is_chunk else path.read_text()
    (index := folder / "foreign.json").write_text(json.dumps({"version": 1, "refs": refs}))
    return index


@pytest.mark.parametrize(
    "codecs",
    [
        {"zarr_format": 2, "filters": [numcodecs.Delta("<i4")], "compressors": None},
        {"zarr_format": 2, "filters": [numcodecs.Delta("<i4")], "compressors": numcodecs.Zlib()},
        {
            "zarr_format": 3,
            "filters": [zarr.codecs.TransposeCodec(order=(0, 2, 1))],
            "compressors": None,
        },
    ],
    ids=["delta", "delta and zlib", "transpose"],
)
def test_no_codec_of_an_earlier_index_is_dropped(tmp_path, codecs):
    small, large = sample((4, 3, 5), "i4"), sample((4, 90, 70), "i4")
    slabio.index(refer_to_a_store(tmp_path / "small", small, **codecs), tmp_path / "a.json")
    assert_same(by_fsspec(tmp_path / "a.json", "v"), small)
    with pytest.raises(ValueError, match=r"do not lie as plain chunks in .*foreign.json"):
        slabio.index(refer_to_a_store(tmp_path / "large", large, **codecs), tmp_path / "b.json")


@pytest.mark.parametrize("step", [1, -1])
def test_chunks_in_fortran_order_do_not_join_those_in_c_order(tmp_path, step):
    values = sample((200, 300), "f4")
    np.save(tmp_path / "f.npy", np.asfortranarray(values))
    slabio.index(tmp_path / "f.npy", tmp_path / "f.json")
    with h5py.File(tmp_path / "c.h5", "w") as file:
        file.create_dataset("data", data=values, chunks=values.shape)
    with pytest.raises(ValueError, match=r"its order is (.* )?F in \S*f.npy"):
        slabio.index(
            [tmp_path / "f.json", tmp_path / "c.h5"][::step], tmp_path / "a.json", concat=0
        )


@pytest.fixture
def archive(tmp_path):
    """A folder with indexes, whose files lie in a folder below."""
    (files := tmp_path / "old" / "the files").mkdir(parents=True)
    write_archive(files, ["tas"], chunks=(1, 3, 36, 48))
    for name in ("all.json", "all.parq"):
        slabio.index(files, tmp_path / "old" / name, concat="time")
    return tmp_path / "old", by_xarray(files).values


@pytest.mark.parametrize("name", ["all.json", "all.parq"])
@pytest.mark.parametrize("copy", [shutil.copy2, shutil.copyfile])
def test_an_index_moves_with_its_files_and_grows_there(archive, tmp_path, copy, name):
    old, expected = archive
    shutil.copytree(old, new := tmp_path / "new", copy_function=copy)
    shutil.rmtree(old)
    assert_same(slabio.load(new / name).local, expected)
    write_archive(new, ["tas"], [2002], (1, 3, 36, 48))
    slabio.index([new / name, new / "tas_2002.nc"], new / name, concat="time")
    assert_same(slabio.load(new.rename(tmp_path / "third") / name).local[:24], expected)


def test_an_index_moves_alone_and_takes_no_other_file_for_its_own(archive, tmp_path):
    old, expected = archive
    (others := tmp_path / "the files").mkdir()
    write_archive(others, ["tas"], [1990], (1, 3, 36, 48))
    (others / "tas_1990.nc").rename(others / "tas_2000.nc")
    shutil.move(old / "all.json", tmp_path)
    assert_same(slabio.load(tmp_path / "all.json").local, expected)
    shutil.rmtree(old)
    with pytest.raises(OSError, match="has changed since"):
        slabio.open(tmp_path / "all.json")["tas"][0]


@pytest.mark.parametrize("name", ["all.json", "all.parq"])
def test_an_index_is_uploaded_with_its_files(archive, bucket, name):
    old, expected = archive
    for path in filter(Path.is_file, old.rglob("*")):
        bucket.client().put(f"copy/{path.relative_to(old)}", path.read_bytes())
    assert_same(slabio.load(url := bucket.url(f"copy/{name}")).local, expected)
    # The local files are still there, and must not stand in for one that is changed or lost.
    key = "copy/the files/tas_2001.nc"
    bucket.client().put(key, bytes((old / "the files/tas_2001.nc").stat().st_size))
    with pytest.raises(OSError, match="has changed since"):
        slabio.open(url)["tas"][-1]
    bucket.client().delete(key)
    with pytest.raises(slabio.FormatError, match="upload the files"):
        slabio.open(url)["tas"][-1]
    assert_same(slabio.open(url)["tas"][0], expected[0])


def test_an_index_on_a_web_server_finds_its_files_and_grows(archive, tmp_path, web):
    expected = archive[1]
    archive[0].rename(tmp_path / "new")
    assert_same(slabio.load(url := f"{web.url}/new/all.json").local, expected)
    write_archive(tmp_path, ["tas"], [2002], (1, 3, 36, 48))
    slabio.index([url, f"{web.url}/tas_2002.nc"], tmp_path / "more.json", concat="time")
    assert_same(slabio.load(tmp_path / "more.json").local[:24], expected)


def test_an_uploaded_index_does_not_lead_out_of_its_bucket(archive, tmp_path, bucket):
    (deep := tmp_path / "a/b").mkdir(parents=True)
    slabio.index(archive[0] / "the files", deep / "all.json", concat="time")
    bucket.client().put("all.json", (deep / "all.json").read_bytes())
    with pytest.raises(slabio.FormatError, match="may not refer to the local file"):
        slabio.open(bucket.url("all.json"))["tas"][0]


def test_indexing_an_index_brings_its_paths_up_to_date(archive, tmp_path):
    index = archive[0].rename(tmp_path / "new") / "all.json"
    slabio.index(index, index)
    assert_same(by_fsspec(index, "tas"), archive[1])
