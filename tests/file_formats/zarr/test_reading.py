"""Stores that zarr-python, xarray and others wrote."""

import gzip
import json
import os

import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr
from zarr.codecs import (
    BloscCodec,
    BytesCodec,
    Crc32cCodec,
    GzipCodec,
    ShardingCodec,
    TransposeCodec,
    ZstdCodec,
)

import slabio
from slabio.engine.readcache import plans
from slabio.file_formats.base import FEW_OBJECTS, OUTLINE
from slabio.file_formats.zarr import FORMAT, nodes
from tests.support import assert_holds, assert_same, on_root, orthogonal, sample

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")

BIG, TURN = BytesCodec(endian="big"), TransposeCodec(order=(2, 0, 1))
HALVES = ShardingCodec(chunk_shape=(2, 3, 2), codecs=[BIG, GzipCodec()])


def v2(compressors, **options):
    return {"zarr_format": 2, "compressors": compressors, **options}


def sharded(**options):
    return {"serializer": ShardingCodec(chunk_shape=(2, 3, 2), **options), "compressors": None}


DIRECT = {
    "none": {"compressors": None},
    "zstd-checksum": {"compressors": ZstdCodec(level=-3, checksum=True)},
    "gzip-crc32c": {"compressors": [GzipCodec(), Crc32cCodec()]},
    "crc32c-blosc": {"compressors": [Crc32cCodec(), BloscCodec(shuffle="bitshuffle")]},
    "big-transposed": {"serializer": BIG, "filters": [TURN]},
    "transposed-twice": {"filters": [TURN, TransposeCodec(order=(1, 0, 2))]},
    "dotted-keys": {"chunk_key_encoding": {"name": "default", "separator": "."}},
    "old-keys": {"chunk_key_encoding": {"name": "v2", "separator": "."}},
    "shards": sharded(codecs=[TURN, BIG, ZstdCodec(), Crc32cCodec()]),
    "index-first": sharded(index_location="start", index_codecs=[BIG]),
    "v2-fortran": v2(numcodecs.Zlib(), order="F"),
    "v2-nested": v2(None, chunk_key_encoding={"name": "v2", "separator": "/"}),
    "v2-null-fill": v2(numcodecs.GZip(), fill_value=None),
    "v2-blosc": v2(numcodecs.Blosc("zstd", shuffle=-1)),
    "v2-shuffle-lz4": v2(numcodecs.LZ4(), filters=[numcodecs.Shuffle(4)]),
    "v2-bz2": v2(numcodecs.BZ2()),
    "v2-lzma": v2(numcodecs.LZMA(preset=1)),
}
THROUGH_ZARR = {
    "v2-delta": v2(numcodecs.Zstd(), filters=[numcodecs.Delta("<i4")], order="F"),
    "v2-widened": v2(numcodecs.Zlib(), filters=[numcodecs.AsType("<i8", "<i4")]),
    "adler32": {"compressors": [{"name": "numcodecs.adler32", "configuration": {}}, ZstdCodec()]},
    "compressed-shards": {"serializer": HALVES},
    "transposed-shards": {"filters": [TransposeCodec(order=(2, 1, 0))], "serializer": HALVES},
    "nested-shards": sharded(codecs=[ShardingCodec(chunk_shape=(1, 3, 2))]),
}


@pytest.mark.parametrize("name", DIRECT | THROUGH_ZARR)
def test_every_codec_is_read_and_updated(tmp_path, name):
    path, options = tmp_path / "a.zarr", {"fill_value": 9} | (DIRECT | THROUGH_ZARR)[name]
    array = zarr.create_array(path, shape=(5, 7, 9), chunks=(4, 3, 4), dtype="i4", **options)
    expected = np.full(array.shape, options["fill_value"] or 0, "i4")
    array[:, :5, 2:] = expected[:, :5, 2:] = sample((5, 5, 7), "i2")
    assert FORMAT.inspect(str(path), None, {}).variables["data"].form.is_direct == (name in DIRECT)
    assert_same(slabio.load(path).local, expected)
    select = ([4, 0, 1], slice(None, None, -2), [8, 3, 3])
    assert_same(slabio.load(path, select=select).local, orthogonal(expected, select))
    expected[1::2, 2:, [0, 1, 7]] = new = sample((2, 5, 3), "i2", 1).astype("i4")
    slabio.save(new, path, region=(slice(1, None, 2), slice(2, None), [0, 1, 7]))
    slabio.save(expected[0], path, append="step")
    assert_same(zarr.open_array(path)[...], np.concatenate([expected, expected[:1]]))


def test_gzip_chunk_of_several_members(tmp_path):
    values = np.arange(100.0)
    zarr.create_array(tmp_path / "a.zarr", data=values, compressors=GzipCodec())
    members = [gzip.compress(part.tobytes()) for part in np.split(values, 2)]
    (tmp_path / "a.zarr/c/0").write_bytes(b"".join(members))
    assert_same(slabio.load(tmp_path / "a.zarr").local, values)


@pytest.mark.parametrize("frames", [1, 2])
@pytest.mark.parametrize("sized", [True, False])
def test_zstd_chunk_of_several_frames_or_unknown_size(tmp_path, frames, sized):
    def frame(data):
        if sized:
            return numcodecs.Zstd().encode(data)
        # A header with a window of 1 MiB and no size, and one last block of raw bytes.
        return b"\x28\xb5\x2f\xfd\x00\x50" + (len(data) << 3 | 1).to_bytes(3, "little") + data

    values = np.arange(100.0)
    zarr.create_array(tmp_path / "a.zarr", data=values)
    parts = [frame(part.tobytes()) for part in np.split(values, frames)]
    (tmp_path / "a.zarr/c/0").write_bytes(b"".join(parts))
    assert_same(slabio.load(tmp_path / "a.zarr").local, values)


def test_fill_value_in_hexadecimal_keeps_its_bits(tmp_path):
    zarr.create_array(path := tmp_path / "a.zarr", shape=(3,), dtype="f4")
    document = json.loads((path / "zarr.json").read_text())
    (path / "zarr.json").write_text(json.dumps(document | {"fill_value": "0x7fc00001"}))
    assert_same(slabio.load(path).local.view("u4"), np.full(3, 0x7FC00001, "u4"))


def test_every_store_of_the_corpus(data):
    marks = [p for name in ("zarr.json", ".zarray") for p in (data / "corpus").rglob(name)]
    checked = set()
    for folder in (mark.parent for mark in marks):
        if isinstance(theirs := zarr.open(folder, mode="r"), zarr.Array):
            store = next(p for p in (folder, *folder.parents) if p.suffix == ".zarr")
            name = "data" if store == folder else folder.relative_to(store).as_posix()
            variable, rows = slabio.open(store)[name], slice(None, 1500)
            assert (variable.shape, dict(variable.attrs)) == (theirs.shape, dict(theirs.attrs))
            assert_same(variable[rows], theirs[rows])
            checked.add(store)
    assert checked == set((data / "corpus").glob("*.zarr"))


@pytest.mark.parametrize("version", [2, 3])
def test_what_xarray_wrote_means_the_same(tmp_path, version):
    values = np.array([[0.0, 1.5, np.nan], [2.5, 0.0, -3.0]])
    variables = dict.fromkeys(("plain", "marked", "packed"), (("y", "x"), values))
    coords = {"x": [0, 1, 2], "station": ("y", np.array(["Å", "bc"], object)), "height": 2.0}
    encoding = {
        "marked": {"_FillValue": -999.0, "dtype": "f4"},
        "packed": {"_FillValue": -1, "dtype": "i2", "scale_factor": 0.5, "add_offset": 10.0},
    }
    path = tmp_path / "a.zarr"
    xr.Dataset(variables, coords).to_zarr(path, group="g", zarr_format=version, encoding=encoding)
    for name in variables:
        array = slabio.load(path, f"g/{name}")
        np.testing.assert_array_equal(array.local, values)
        assert (array.dims, set(array.coords)) == (("y", "x"), set(coords))
        assert array.coords["station"].values.tolist() == ["Å", "bc"]
    marker = slabio.load(path, "g/marked", decode=False).attrs["_FillValue"]
    assert_same(marker, np.float32(-999))


def test_plain_fill_value_is_not_a_missing_value(tmp_path):
    for version in (2, 3):
        zarr.create_array(path := tmp_path / f"{version}.zarr", data=np.eye(2), zarr_format=version)
        assert_same(slabio.load(path).local, np.eye(2))


def test_stale_consolidated_metadata_is_not_believed(tmp_path):
    slabio.save(np.arange(3), path := tmp_path / "a.zarr", "v")
    zarr.open_array(path / "v").append(np.array([3]))
    zarr.create_array(path / "w", data=np.ones(2))
    assert {name: v.shape for name, v in slabio.open(path).items()} == {"v": (4,), "w": (2,)}


def test_shard_is_opened_once_and_read_in_part(tmp_path, monkeypatch):
    values, path = sample((64, 4096)), tmp_path / "a.zarr"
    slabio.save(values, path, chunks=(1, -1), shards=(32, -1), compression="none")
    monkeypatch.setattr(plans, "compiled", False)  # The kernel's calls cannot be seen from here.
    variable, opened, sizes = slabio.open(path, cache=0)["data"], [], []
    real_open, real_read = os.open, os.preadv
    monkeypatch.setenv("SLABIO_THREADS", "3")
    monkeypatch.setattr(os, "open", lambda name, *a: opened.append(name) or real_open(name, *a))
    monkeypatch.setattr(os, "preadv", lambda *a: sizes.append(n := real_read(*a)) or n)
    descriptors = len(os.listdir("/dev/fd"))
    assert_same(variable[::2], values[::2])
    assert sorted(opened) == [f"{path}/c/0/0", f"{path}/c/1/0"]
    assert sum(sizes) == values[::2].nbytes + 2 * (32 * 16 + 4)
    assert len(os.listdir("/dev/fd")) == descriptors


def test_open_store_may_grow_but_not_change(tmp_path):
    slabio.save(np.ones((2, 3)), path := tmp_path / "a.zarr", "v", chunks=1)
    variable = slabio.open(path)["v"]
    slabio.save(np.full(3, 2.0), path, "v", append="dim_0")
    assert_same(variable[...], np.ones((2, 3)))
    for name, options in [("v", {"region": 0}), ("w", {"mode": "w"})]:
        variable = slabio.open(path)["v"]
        slabio.save(np.zeros(3), path, name, **options)
        with pytest.raises(OSError, match="changed since it was opened"):
            variable[...]


@pytest.mark.parametrize("version", [2, 3])
def test_one_array_of_many_is_read_and_updated_without_the_others(tmp_path, monkeypatch, version):
    path, read, visited = tmp_path / "a.zarr", nodes.read_document, set()
    array = slabio.distribute(np.ones(3), dims=("t",), coords={"t": [0, 1, 2]})
    slabio.save({f"g{n}/v": array for n in range(FEW_OBJECTS + 1)}, path, zarr_format=version)
    monkeypatch.setattr(
        nodes,
        "read_document",
        lambda store, key: visited.add(os.path.dirname(key)) or read(store, key),
    )
    outline = FORMAT.inspect(str(path), OUTLINE, {})
    assert not outline.variables and visited == {""}
    assert sorted(outline.including(["g7/v", "g7/none", "none/"]).variables) == ["g7/t", "g7/v"]
    assert sorted(outline.including(["g7/"]).variables) == ["g7/t", "g7/v"]
    slabio.save(5.0, path, "g7/v", region=1)
    slabio.save(
        slabio.distribute(np.ones(1), dims=("t",), coords={"t": [3]}), path, "g7/v", append="t"
    )
    assert slabio.load(path, "g7/v").local.tolist() == [1, 5, 1, 1]
    assert visited == {"", "g7", "g7/t", "g7/v"}
    assert len(outline.including(None).variables) == 2 * (FEW_OBJECTS + 1)
    listed = zarr.open_consolidated(path, mode="r")
    assert (listed["g7/v"].shape, listed["g8/v"].shape) == ((4,), (3,))
    slabio.save(array, path, "g7/v", mode="w")
    with pytest.raises(OSError, match="changed since it was opened"):
        outline.including(["g7/v"])


def test_links_that_lead_in_circles(tmp_path):
    slabio.save(np.ones(3), path := tmp_path / "a.zarr", "g/v")
    (path / "g/up").symlink_to("..")
    (path / "g/here").symlink_to(".")
    assert list(slabio.open(path)) == ["g/v"]


@pytest.mark.collective
@pytest.mark.parametrize("name", ["v2-delta", "compressed-shards"])
def test_codecs_of_zarr_python_and_missing_chunks_on_any_rank(folder, name):
    path, expected = folder / "a.zarr", sample((5, 3, 4), "i2").astype("i4")
    expected[4:] = 0
    options = {"data": expected, "chunks": (4, 3, 4), **THROUGH_ZARR[name]}
    on_root(lambda: bool(zarr.create_array(path, **options).shape))
    assert_holds(slabio.load(path), expected)
    slabio.save(slabio.distribute(-expected[1:], 2), path, region=slice(1, None))
    expected[1:] *= -1
    assert_same(zarr.open_array(path, mode="r")[...], expected)


@pytest.mark.parametrize(
    ("version", "dtype", "spelled", "value"),
    [
        (2, ">f4", "NaN", np.nan),
        (2, "<f8", "-Infinity", -np.inf),
        (2, "|S3", "YWIA", b"ab"),
        (3, "f2", "Infinity", np.inf),
        (3, "c8", ["NaN", -0.0], complex(np.nan, -0.0)),
        (3, "u8", 2**64 - 1, 2**64 - 1),
        (3, "?", True, True),
    ],
)
def test_fill_values_as_the_specifications_spell_them(tmp_path, version, dtype, spelled, value):
    zarr.create_array(path := tmp_path / "a.zarr", shape=(3,), dtype=dtype, zarr_format=version)
    mark = path / {2: ".zarray", 3: "zarr.json"}[version]
    mark.write_text(json.dumps(json.loads(mark.read_text()) | {"fill_value": spelled}))
    assert_same(slabio.load(path).local, np.full(3, value, dtype))
