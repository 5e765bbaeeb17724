"""The filters, against the libraries that other programs use."""

import importlib.metadata
import pickle
import zlib
from unittest import mock

import imagecodecs
import numcodecs
import numpy as np
import pytest

from benchmarks.harness import field
from slabio.engine.chunked import filters
from slabio.engine.chunked.chunks import ChunkCodec
from slabio.engine.native import kernels, symbols
from slabio.parallel.scratch import Scratch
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


@pytest.fixture
def borrowing_anew():
    symbols._borrow.cache_clear()
    yield
    symbols._borrow.cache_clear()


def is_tested(package):
    return importlib.metadata.version(package) in symbols.TESTED[package]


@pytest.mark.skipif(not kernels.compiled, reason="needs the C routines")
def test_tested_releases_lend_every_codec_and_others_none():
    pytest.importorskip("isal")
    for job in symbols._JOBS:
        is_lent = is_tested("imagecodecs") and (job != "deflating floats" or is_tested("isal"))
        assert (symbols.addresses(job) is not None) == is_lent, symbols.lost_fast_paths()


@pytest.mark.skipif(not (kernels.compiled and is_tested("imagecodecs")), reason="nothing is lent")
@pytest.mark.parametrize("job", symbols._JOBS)
def test_a_codec_that_gives_nothing_is_not_borrowed(monkeypatch, borrowing_anew, job):
    monkeypatch.setattr(kernels, "run_filter", lambda *_: [])
    assert "fail the self-test" in symbols._borrow(job)


@pytest.mark.skipif(not (kernels.compiled and is_tested("imagecodecs")), reason="nothing is lent")
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("version", "imagecodecs 2099.1.1 is untested"),
        ("moved", "does not export"),
        ("libdeflate_crc32", "fail the self-test"),
    ],
)
def test_a_codec_that_is_not_as_expected_is_not_borrowed(
    monkeypatch, borrowing_anew, change, reason
):
    module, functions, round_trip = symbols._JOBS["zlib encoding"]
    if change == "version":
        monkeypatch.setattr(imagecodecs, "__version__", "2099.1.1")
    else:
        functions = functions.replace("libdeflate_adler32", change)
        monkeypatch.setitem(symbols._JOBS, "zlib encoding", (module, functions, round_trip))
    data, buffers = sample(9000, "u1") // 64, np.empty((1, 20_000), np.uint8)
    assert zlib.decompress(filters.Zlib().encode([data], buffers)[0]) == bytes(data)
    (loss,) = (loss for loss in symbols.lost_fast_paths() if reason in loss)
    assert "zlib encoding" in loss and "deflating floats" in loss


@pytest.mark.parametrize("protocol", [4, 5])
@pytest.mark.parametrize("dtype", [">f4", "<f4", ">i2,<f8"])
def test_a_pickled_codec_keeps_its_fill_and_nothing_that_it_has_cached(dtype, protocol):
    fill = np.full((), -99, dtype)
    codec = ChunkCodec((300, 300), fill.dtype, (filters.Zlib(),), fill)
    fresh = pickle.dumps(codec, protocol)
    codec.decode([None], Scratch(), str)
    assert pickle.dumps(codec, protocol) == fresh
    again = pickle.loads(fresh)
    assert again.fill.tobytes() == fill.tobytes()
    assert again.decode([None], Scratch(), str)[0][7, 7, ...].tobytes() == fill.tobytes()


def test_a_batch_of_copies_may_mix_byte_orders():
    targets = np.zeros((2, 3), "f4")
    sources = np.arange(3, dtype=">f4"), np.arange(3, dtype="<f4")
    kernels.copy_all([(t, None, s, None) for t, s in zip(targets, sources, strict=True)])
    assert targets.tolist() == [[0, 1, 2]] * 2


@pytest.mark.parametrize("way", ["C routine", "no compiler", "untested release"])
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
def test_a_batch_is_filtered_as_its_chunks_are(monkeypatch, codec, theirs, way, borrowing_anew):
    monkeypatch.setattr(kernels, "compiled", kernels.compiled and way != "no compiler")
    if way == "untested release":
        monkeypatch.setattr(symbols, "TESTED", {"imagecodecs": ("1",), "isal": ("1",)})
    compiled = kernels.compiled and (
        (way == "C routine" and is_tested("imagecodecs")) or isinstance(codec, filters.Shuffle)
    )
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
