"""A damaged store gives right data or a FormatError that says where."""

import json
import os
import pickle
import tracemalloc

import google_crc32c
import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from zarr.codecs import BytesCodec, Crc32cCodec, ShardingCodec, ZstdCodec

import slabio
from slabio import FormatError
from tests.counting import memory_cap
from tests.support import SOAK, assert_same, on_root, sample, snapshot

VALUES = sample((4, 6))
ABSENT = 2**64 - 1


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.collective
@pytest.mark.parametrize(
    "options",
    [{"compression": name} for name in ("none", "zstd", "gzip", "blosc")] + [{"shards": (2, 6)}],
    ids=str,
)
def test_cut_off_object_is_named_on_every_rank(folder, options):
    slabio.save(VALUES, path := folder / "a.zarr", "v", chunks=(2, 3), **options)
    whole = (chunk := path / "v/c/1/0").read_bytes()
    for size in (len(whole) - 1, len(whole) // 2, 3, 0):
        on_root(lambda size=size: chunk.write_bytes(whole[:size]))
        with pytest.raises(FormatError, match=r"a\.zarr/v/c/1/0 is damaged"):
            slabio.load(path)
    before = on_root(lambda: snapshot(path))
    with pytest.raises(FormatError, match=r"a\.zarr/v/c/1/0 is damaged"):
        slabio.save(1.0, path, "v", region=(slice(None), 0))
    assert on_root(lambda: snapshot(path)) == before


@pytest.mark.parametrize(
    ("options", "where"),
    [
        ({"compressors": Crc32cCodec()}, "the chunk"),
        ({"compressors": ZstdCodec(checksum=True)}, "the chunk"),
        ({"compressors": Crc32cCodec(), "shards": (4, 6)}, r"chunk \(0, 0\) of the shard"),
    ],
)
def test_wrong_checksum(tmp_path, options, where):
    zarr.create_array(path := tmp_path / "a.zarr", data=VALUES, chunks=(2, 3), **options)
    data = bytearray((chunk := path / "c/0/0").read_bytes())
    data[40] ^= 1
    chunk.write_bytes(data)
    with pytest.raises(FormatError, match=rf"{where} \S*a\.zarr/c/0/0 is damaged"):
        slabio.load(path)


@pytest.mark.parametrize("name", ["zstd", "gzip", "zlib", "blosc", "lz4", "bz2", "lzma"])
@pytest.mark.parametrize("filters", [None, [numcodecs.Delta("u1")]], ids=["direct", "library"])
def test_chunk_never_inflates_past_its_size(tmp_path, name, filters):
    compressor = numcodecs.get_codec({"id": name} | ({"preset": 0} if name == "lzma" else {}))
    options = {"compressors": compressor, "filters": filters, "zarr_format": 2}
    zarr.create_array(path := tmp_path / "a.zarr", data=np.ones(100, "u1"), **options)
    variable = slabio.open(path)["data"]
    assert variable[0] == 1
    (path / "0").write_bytes(compressor.encode(np.zeros(2**23, "u1")))
    tracemalloc.start()
    try:
        with pytest.raises(FormatError, match=r"a\.zarr/0 is damaged"):
            variable[...]
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


def test_text_chunk_that_claims_billions_of_cells(tmp_path):
    slabio.save(np.array(["a" * 10**5], object), path := tmp_path / "a.zarr")
    assert slabio.load(path).local[0] == "a" * 10**5
    (path / "c/0").write_bytes(numcodecs.Zstd().encode(b"\xff\xff\xff\x7f" + bytes(20)))
    with pytest.raises(FormatError, match="2147483647 cells"):
        slabio.load(path)


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda p: p.write_bytes(bytes(10**5))])
def test_something_else_in_place_of_a_chunk(tmp_path, make):
    slabio.save(VALUES, path := tmp_path / "a.zarr")
    (path / "c/0/0").unlink()
    make(path / "c/0/0")
    with pytest.raises(FormatError, match=r"a\.zarr/c/0/0 is damaged"):
        slabio.load(path)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    "fields",
    [{"compressor": {"id": "pickle"}}, {"filters": [{"id": "vlen-utf8"}, {"id": "pickle"}]}],
)
def test_nothing_is_unpickled(tmp_path, fields):
    text = np.array(["a"], object)
    slabio.save(text, path := tmp_path / "a.zarr", zarr_format=2, compression="none")
    edit(path / ".zarray", **fields)
    (path / "0").write_bytes(pickle.dumps(Trap(tmp_path / "ran")))
    with pytest.raises(FormatError, match="pickled"):
        slabio.load(path)
    config = {"codec_pipeline.path": "slabio.zarr_pipeline.Pipeline"}
    with zarr.config.set(config), pytest.raises(FormatError, match="pickled"):
        zarr.open_array(path)[...]
    assert not (tmp_path / "ran").exists()


def test_names_never_lead_outside(tmp_path):
    slabio.save(np.ones(2), tmp_path / "secret", format="zarr")
    slabio.save(np.zeros(2), path := tmp_path / "a.zarr", "v")
    edit(path / "v/zarr.json", attributes={"coordinates": f"../secret {tmp_path}/secret a\0"})
    assert not slabio.load(path, "v").coords
    for name in ("../secret", "v/../../secret", str(tmp_path / "secret")):
        with pytest.raises(KeyError):
            slabio.load(path, name)
    with pytest.raises(ValueError, match="cannot be the name"):
        slabio.save(np.ones(2), path, "../w", mode="a")


def grid(*lengths):
    return {"chunk_grid": {"name": "regular", "configuration": {"chunk_shape": lengths}}}


@pytest.mark.parametrize(
    "spoilt",
    [
        "",
        "[]",
        "[" * 10**5,
        {"zarr_format": 4},
        {"node_type": "tree"},
        {"attributes": [1]},
        {"shape": [4]},
        {"shape": [-4, 6]},
        {"shape": [2**40, 2**40]},
        {"data_type": "float63"},
        {"fill_value": "none"},
        {"codecs": []},
        {"codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "magic"}]},
        {"chunk_key_encoding": {"name": "default", "configuration": {"separator": "/../"}}},
        {"storage_transformers": [{"name": "offset"}]},
        {"extension": {"must_understand": True}},
        grid(0, 6),
        grid(2**30, 2**30),
    ],
    ids=lambda spoilt: str(spoilt)[:40],
)
def test_broken_metadata_is_named(tmp_path, spoilt):
    slabio.save(VALUES, path := tmp_path / "a.zarr", "v")
    document = path / "v/zarr.json"
    document.write_text(spoilt) if isinstance(spoilt, str) else edit(document, **spoilt)
    with pytest.raises(FormatError, match=r"a\.zarr/v/zarr\.json"):
        slabio.load(path)


def test_extension_that_may_be_ignored_is_kept(tmp_path):
    slabio.save(VALUES, path := tmp_path / "a.zarr", "v")
    documents, extension = [path / "zarr.json", path / "v/zarr.json"], {"must_understand": False}
    for document in documents:
        edit(document, mine=extension)
    slabio.save(VALUES[0], path, "v", append="dim_0")
    assert [json.loads(document.read_text())["mine"] for document in documents] == [extension] * 2
    edit(documents[0], mine={})
    with pytest.raises(FormatError, match="extension 'mine'"):
        slabio.load(path)


@pytest.fixture(scope="module", params=["start", "end"])
def shard(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("shard") / "a.zarr"
    codec = ShardingCodec(chunk_shape=(4,), codecs=[BytesCodec()], index_location=request.param)
    zarr.create_array(
        path, shape=(12,), dtype="u1", serializer=codec, compressors=None, fill_value=255
    )
    (path / "c").mkdir()
    return path, request.param == "start"


numbers = st.one_of(st.integers(0, 80), st.sampled_from([2**63 - 1, 2**63, ABSENT - 3, ABSENT]))
entries = st.one_of(st.just((ABSENT, ABSENT)), st.tuples(numbers, st.just(4) | numbers))


@settings(max_examples=3000 if SOAK else 60)
@given(data=st.data(), size=st.integers(0, 20), cut=st.sampled_from([0, 0, 0, 1, 60]))
@memory_cap()
def test_any_shard_index(shard, data, size, cut):
    path, index_first = shard
    start = 52 * index_first
    sound = st.tuples(st.integers(start, start + size), st.just(4))
    index = data.draw(st.lists(sound | sound | entries, min_size=3, max_size=3))
    table = np.array(index, "<u8").tobytes()
    table += google_crc32c.value(table).to_bytes(4, "little")
    body = bytes(range(size))
    content = table + body if index_first else body + table
    (path / "c/0").write_bytes(content := content[: max(len(content) - cut, 0)])
    stop = len(content) if index_first else size
    is_valid = (len(content) >= 52 if index_first else not cut) and all(
        (at, n) == (ABSENT, ABSENT) or (n == 4 and start <= at <= stop - 4) for at, n in index
    )
    if is_valid:
        chunks = [b"\xff" * 4 if at == ABSENT else content[at : at + 4] for at, _ in index]
        assert_same(slabio.load(path).local, np.frombuffer(b"".join(chunks), "u1"))
    else:
        with pytest.raises(FormatError, match=r"shard \S*a\.zarr/c/0 is damaged"):
            slabio.load(path)


@pytest.mark.collective
def test_wrong_checksum_and_broken_metadata_are_named_on_every_rank(folder):
    path = folder / "a.zarr"

    def write():
        zarr.create_array(path, data=VALUES, chunks=(1, 6), compressors=Crc32cCodec())
        (path / "c/3/0").write_bytes(bytes(8) + (path / "c/3/0").read_bytes()[8:])

    on_root(write)
    with pytest.raises(FormatError, match=r"a\.zarr/c/3/0 is damaged"):
        slabio.load(path)
    on_root(lambda: edit(path / "zarr.json", data_type="float63"))
    with pytest.raises(FormatError, match=r"a\.zarr/zarr\.json"):
        slabio.load(path)
