"""The filters, against the libraries that other programs use."""

import zlib
from unittest import mock

import numcodecs
import numpy as np
import pytest

from benchmarks.harness import field
from slabio.engine.chunked import filters
from slabio.engine.native import kernels, symbols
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
def test_a_chunk_never_inflates_past_its_buffer(codec, compress):
    data, memory = np.frombuffer(compress(bytes(10**6)), np.uint8), np.ones(2000, np.uint8)
    with pytest.raises((ValueError, RuntimeError)):
        codec.decode([data], memory[None, :1000])
    assert memory[1000:].all()


@pytest.mark.parametrize("way", ["kernel", "no compiler", "no symbols"])
@pytest.mark.parametrize(
    ("codec", "theirs"),
    [
        (filters.Shuffle(8), numcodecs.Shuffle(8)),
        (filters.Zlib(1), numcodecs.Zlib()),
        (filters.Gzip(9), numcodecs.GZip()),
        (filters.Zstd(), numcodecs.Zstd()),
        (filters.Blosc(8), numcodecs.Blosc()),
        (filters.Blosc(4, 2, "zstd", 2, 4096), numcodecs.Blosc()),
    ],
)
def test_a_batch_is_filtered_as_its_chunks_are(monkeypatch, codec, theirs, way, request):
    monkeypatch.setattr(kernels, "compiled", kernels.compiled and way != "no compiler")
    if way == "no symbols":
        moved = {job: (module, "moved") for job, (module, _) in symbols._JOBS.items()}
        monkeypatch.setattr(symbols, "_JOBS", moved)
        symbols.addresses.cache_clear()
        request.addfinalizer(symbols.addresses.cache_clear)
        assert len(symbols.lost_fast_paths()) == len(moved)
    compiled = kernels.compiled and (way == "kernel" or isinstance(codec, filters.Shuffle))
    plain = [sample(1000, "u1"), np.zeros(90_000, np.uint8), field((9, 999)).ravel().view("u1")]
    buffers, more = np.empty((2, 3, filters.bound(90_000)), np.uint8)
    alone = [bytes(codec.encode([data], buffers[:1])[0]) for data in plain]
    with mock.patch.object(type(codec), "_encode", wraps=codec._encode) as one_by_one:
        encoded = codec.encode(plain, buffers)
    assert one_by_one.called != compiled
    assert list(map(bytes, encoded)) == alone
    assert [bytes(theirs.decode(data)) for data in alone] == list(map(bytes, plain))
    with mock.patch.object(type(codec), "_decode", wraps=codec._decode) as one_by_one:
        assert list(map(bytes, codec.decode(encoded, more))) == list(map(bytes, plain))
    assert one_by_one.called != compiled

    with pytest.raises((ValueError, RuntimeError)):
        codec.decode(encoded, np.empty((3, 80_000), np.uint8))
    for end in [] if isinstance(codec, filters.Shuffle) else [1, 10, -5]:
        with pytest.raises((ValueError, RuntimeError)):
            codec.decode([encoded[0], encoded[2][:end], encoded[1]], more)


@pytest.mark.parametrize("checksum", [False, True])
@pytest.mark.parametrize("compiled", [kernels.compiled, False])
def test_many_zstd_frames(monkeypatch, checksum, compiled):
    monkeypatch.setattr(kernels, "compiled", compiled)
    plain = [sample(1000, "u1"), np.zeros(300_000, np.uint8), sample(200_000, "u1") // 64]
    codec, buffers = filters.Zstd(checksum=checksum), np.empty((3, 310_000), np.uint8)
    frames = [frame.tobytes() for frame in codec.encode(plain, buffers)]
    assert list(map(numcodecs.Zstd().decode, frames)) == list(map(bytes, plain))
    assert frames[0] == numcodecs.Zstd(3, checksum).encode(plain[0])

    def decoded(first):
        chunks = [np.frombuffer(frame, np.uint8) for frame in (first, *frames[1:])]
        return list(map(bytes, codec.decode(chunks, buffers)))

    assert decoded(frames[0]) == list(map(bytes, plain))
    assert decoded(frames[0] * 2)[0] == bytes(plain[0]) * 2
    flipped = frames[0][:500] + bytes([frames[0][500] ^ 1]) + frames[0][501:]
    bomb = numcodecs.Zstd().encode(bytes(10**6))
    for wrong in [frames[0][:-1], frames[0] + b"more", bomb, *[flipped] * checksum]:
        with pytest.raises((ValueError, RuntimeError)):
            decoded(wrong)
