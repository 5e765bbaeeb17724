"""The filters, against the libraries that other programs use."""

import zlib

import numcodecs
import numpy as np
import pytest
import zstandard

from benchmarks.harness import field
from slabio.engine import filters
from tests.support import sample


@pytest.mark.parametrize(
    ("codec", "compress"),
    [
        (filters.Zlib(), zlib.compress),
        (filters.Gzip(), numcodecs.GZip().encode),
        (filters.Zstd(), numcodecs.Zstd().encode),
        (filters.Blosc(), numcodecs.Blosc().encode),
    ],
)
def test_a_chunk_never_inflates_past_its_room(codec, compress):
    data, memory = np.frombuffer(compress(bytes(10**6)), np.uint8), np.ones(2000, np.uint8)
    with pytest.raises((ValueError, RuntimeError)):
        codec.decode(data, memory[:1000])
    assert memory[1000:].all()


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2", "u1"])
@pytest.mark.parametrize("level", [3, 4])
def test_the_quick_gzip_levels_compress_as_well_as_zlibs(dtype, level):
    values = (field((16, 64, 64)) - 250).astype(dtype)
    data = numcodecs.Shuffle(values.itemsize).encode(values)
    codec = filters.Zlib(level).for_values(values.dtype)
    encoded = codec.encode(data, np.empty(filters.bound(len(data)), np.uint8))
    assert zlib.decompress(encoded) == data.tobytes()
    assert len(encoded) <= 1.02 * len(zlib.compress(data, level))


@pytest.mark.parametrize("checksum", [False, True])
@pytest.mark.parametrize("at_once", [False, True])
def test_many_zstd_frames(monkeypatch, checksum, at_once):
    monkeypatch.setattr(filters, "_TAKES_MANY", filters._TAKES_MANY and at_once)
    plain = [sample(1000, "u1"), np.zeros(300_000, np.uint8), sample(200_000, "u1") // 64]
    codec, rooms = filters.Zstd(checksum=checksum), np.empty((3, 310_000), np.uint8)
    frames = [frame.tobytes() for frame in codec.encode_all(plain, rooms)]
    assert list(map(numcodecs.Zstd().decode, frames)) == list(map(bytes, plain))
    assert {zstandard.get_frame_parameters(frame).has_checksum for frame in frames} == {checksum}

    def decoded(first):
        chunks = [np.frombuffer(frame, np.uint8) for frame in (first, *frames[1:])]
        return list(map(bytes, codec.decode_all(chunks, rooms)))

    assert decoded(frames[0]) == list(map(bytes, plain))
    assert decoded(frames[0] * 2)[0] == bytes(plain[0]) * 2
    flipped = frames[0][:500] + bytes([frames[0][500] ^ 1]) + frames[0][501:]
    bomb = numcodecs.Zstd().encode(bytes(10**6))
    for wrong in [frames[0][:-1], frames[0] + b"more", bomb, *[flipped] * checksum]:
        with pytest.raises((ValueError, RuntimeError)):
            decoded(wrong)
