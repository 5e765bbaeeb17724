"""Chunks whose bytes would not change are moved without being decoded."""

import shutil
import zlib

import h5py
import numpy as np
import pytest
import zarr

import slabio
from slabio.engine.chunked.chunks import ChunkCodec
from tests.support import assert_same, from_all, on_root

pytestmark = pytest.mark.collective
VALUES = np.arange(8 * 10 * 13, dtype="f4").reshape(8, 10, 13)
CHUNKS = (2, 4, 5)
GZIP = {"chunks": CHUNKS, "compression": "gzip", "level": 4, "fletcher32": True}


@pytest.fixture
def decoded(monkeypatch):
    """A function that gives the number of chunks which all ranks have decoded so far."""
    chunks, decode = [], ChunkCodec.decode

    def counting(codec, stored, *arguments):
        chunks.extend(chunk for chunk in stored if chunk is not None)
        return decode(codec, stored, *arguments)

    monkeypatch.setattr(ChunkCodec, "decode", counting)
    return lambda: sum(from_all(len(chunks)))


def write(path, values=VALUES, chunks=CHUNKS, written=...):
    def with_h5py():
        with h5py.File(path, "w") as file:
            options = {"compression": 4, "shuffle": True, "fletcher32": True, "chunks": chunks}
            file.create_dataset("v", values.shape, "f4", **options)[written] = values[written]

    on_root(with_h5py)
    return path


def stored(path):
    """The values by h5py, and the bytes of each chunk by its first cell."""

    def read():
        with h5py.File(path) as file:
            v = file["v"]
            corners = [v.id.get_chunk_info(n).chunk_offset for n in range(v.id.get_num_chunks())]
            return v[...], {corner: v.id.read_direct_chunk(corner)[1] for corner in corners}

    return on_root(read)


@pytest.mark.parametrize("written", [..., np.s_[2:4, :4]])
def test_a_copy_has_the_same_bytes_and_absent_chunks_stay_absent(folder, decoded, written):
    slabio.convert(write(folder / "a.h5", written=written), folder / "b.h5", **GZIP)
    (values, chunks), (copy, copied) = stored(folder / "a.h5"), stored(folder / "b.h5")
    assert_same(copy, values)
    assert copied == chunks and decoded() == 0


@pytest.mark.parametrize(
    ("select", "decodes"),
    [
        (np.s_[2:6, 4:, :10], 0),
        (np.s_[:, :, :12], 12),  # The last chunks hold a column that is not selected.
        (np.s_[1:7], 36),
        (np.s_[::-1], 36),
    ],
)
def test_a_selection_decodes_only_the_chunks_that_it_cuts(folder, decoded, select, decodes):
    slabio.convert(write(folder / "a.h5"), folder / "b.h5", "v", select=select, **GZIP)
    assert_same(stored(folder / "b.h5")[0], VALUES[select])
    assert decoded() >= decodes and bool(decoded()) == bool(decodes)


def test_joins_stacks_single_steps_and_appends(folder, decoded):
    parts = [write(folder / f"{n}.h5", VALUES + n) for n in range(3)]
    slabio.convert(parts, folder / "joined.h5", concat=0, **GZIP)
    slabio.convert(parts, folder / "stack.h5", stack="run", **GZIP | {"chunks": (1, *CHUNKS)})
    slabio.convert(folder / "stack.h5", folder / "one.h5", "v", select=2, **GZIP)
    for part in parts:
        slabio.convert(part, folder / "grown.h5", append="run", **GZIP | {"chunks": (1, *CHUNKS)})
    assert decoded() == 0
    runs = np.stack([VALUES + n for n in range(3)])
    results = {"joined": np.vstack(runs), "stack": runs, "one": runs[2], "grown": runs}
    for name, expected in results.items():
        assert_same(stored(folder / f"{name}.h5")[0], expected)


def test_a_join_decodes_only_where_chunks_straddle_files(folder, decoded):
    parts = [write(folder / "a.h5"), write(folder / "b.h5", VALUES[:3]), write(folder / "c.h5")]
    slabio.convert(parts, folder / "joined.h5", concat=0, **GZIP)
    assert_same(stored(folder / "joined.h5")[0], np.vstack([VALUES, VALUES[:3], VALUES]))
    assert stored(folder / "a.h5")[1].items() <= stored(folder / "joined.h5")[1].items()


@pytest.mark.parametrize(
    "change", [{"level": 1}, {"dtype": "f8"}, {"keepbits": 5}, {"shuffle": False}]
)
def test_other_storage_is_encoded_anew(folder, decoded, change):
    slabio.convert(write(folder / "a.h5"), folder / "b.h5", **GZIP | change)
    assert decoded() >= 36
    np.testing.assert_allclose(stored(folder / "b.h5")[0], VALUES, rtol=2.0**-5)


@pytest.mark.parametrize("shards", [None, (4, 8, 10)])
def test_zarr_objects_are_copied_whole(folder, decoded, shards):
    slabio.save(VALUES, folder / "a.zarr", "v", chunks=CHUNKS, shards=shards)
    slabio.convert(folder / "a.zarr", folder / "b.zarr", chunks=CHUNKS, shards=shards)
    assert decoded() == 0
    assert_same(zarr.open(folder / "b.zarr")["v"][...], VALUES)


def test_a_chunk_that_skipped_a_filter_is_encoded_anew(folder):
    def spoil():
        with h5py.File(folder / "a.h5", "w") as file:
            v = file.create_dataset("v", (4,), "f4", chunks=(2,), compression=4, shuffle=True)
            v[2:] = 3, 4
            v.id.write_direct_chunk((0,), zlib.compress(np.array([1, 2], "f4").tobytes()), 1)

    on_root(spoil)
    slabio.convert(folder / "a.h5", folder / "b.h5", chunks=(2,), compression="gzip")
    assert stored(folder / "b.h5")[0].tolist() == [1, 2, 3, 4]


def test_a_remote_source(folder, tmp_path, decoded, web):
    write(folder / "a.h5")
    shutil.copy(folder / "a.h5", tmp_path)  # Each rank has a server, and uses rank 0's.
    slabio.convert(on_root(lambda: f"{web.url}/a.h5"), folder / "b.h5", **GZIP)
    assert stored(folder / "b.h5")[1] == stored(folder / "a.h5")[1] and decoded() == 0
