"""Deflate by byte plane, against zlib: the stream is valid, and about as small as zlib's own."""

import functools
import gzip
import itertools
import zlib

import h5py
import netCDF4
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import slabio
from benchmarks.fields import archived
from slabio.engine.chunked import filters
from slabio.engine.native import symbols
from tests.support import assert_same, on_root

needs_kernel = pytest.mark.skipif(
    not symbols.addresses("zlib encoding"), reason="no C routines, or an untested imagecodecs"
)
SHAPE = (8, 64, 64)
RANDOM = np.random.default_rng(0)
SMOOTH = 280 + sum(10 * np.sin(axis / 90) for axis in np.indices(SHAPE))
NOISY = SMOOTH + RANDOM.normal(0, 0.01, SHAPE)
FIELDS = {
    "float64": NOISY,
    "float32": NOISY.astype("f4"),
    "big-endian": NOISY.astype(">f8"),
    "widened": NOISY.astype("f4").astype("f8"),
    "white noise": RANDOM.normal(size=SHAPE).astype("f4"),
    "without noise": SMOOTH,
    "rounded": NOISY.round(2).astype("f4"),
    "unpacked": (NOISY * 500).round() / 500,
    "masked": np.where(np.sin(SMOOTH * 2) > 0, NOISY, np.nan).astype("f4"),
    "padded": np.where(np.arange(64)[:, None] < 52, NOISY, 0),
    "saturated at the top": np.where(np.arange(8640) < 7200, NOISY.ravel()[:8640], 1),
    "repeated rows": np.broadcast_to(NOISY[:1], SHAPE),
    "integers": (NOISY * 100).astype("i4"),
    "counts": RANDOM.poisson(3, SHAPE).astype("i2"),
    "ramp": np.arange(2**15),
    "zeros": np.zeros(SHAPE),
}


def shuffled(values):
    return np.ascontiguousarray(values).view("u1").reshape(-1, values.itemsize).T.ravel()


def encoded(values, level=4, kind=filters.Zlib):
    codec, data = (
        kind(level).tuned(values.dtype, filters.Shuffle(values.itemsize)),
        shuffled(values),
    )
    return codec.encode([data], np.empty((1, filters.bound(len(data))), np.uint8))[0].tobytes()


@functools.cache
def size_by_zlib(name):
    return len(zlib.compress(shuffled(FIELDS[name]), 4))


@pytest.fixture(params=["isal", "libdeflate alone"])
def encoders(request, monkeypatch):
    if request.param != "isal":
        monkeypatch.setattr(
            filters, "addresses", lambda job: None if "floats" in job else symbols.addresses(job)
        )


@needs_kernel
@pytest.mark.usefixtures("encoders")
@pytest.mark.parametrize("name", FIELDS)
def test_sizes_stay_near_zlibs_and_fall_with_the_level(name):
    values = FIELDS[name]
    streams = {level: encoded(values, level) for level in (0, 1, 2, 3, 4, 5, 7)}
    assert {zlib.decompress(stream) for stream in streams.values()} == {shuffled(values).tobytes()}
    assert len(streams[4]) <= 1.03 * size_by_zlib(name) + 32
    assert len(streams[1]) <= 1.2 * size_by_zlib(name) + 32
    for lower, higher in itertools.combinations(streams.values(), 2):
        assert len(higher) <= 1.01 * len(lower) + 32


@needs_kernel
@pytest.mark.parametrize(
    ("file", "name"), [("theta", "air_potential_temperature"), ("co2", "tcco2")]
)
@pytest.mark.parametrize("chunks", [(4, 48, 80), (1, 32, 80)])
def test_real_fields_stay_near_zlibs_size(data, file, name, chunks):
    with netCDF4.Dataset(data / f"fields/{file}.nc") as dataset:
        values = np.array(dataset[name][:2])
        dataset.set_auto_scale(False)
        stored = np.array(dataset[name][:2])
    for field in (values, values.astype("f4"), stored):
        chunk = field.reshape(-1, *field.shape[-2:])[tuple(map(slice, chunks))]
        assert len(encoded(chunk)) <= 1.03 * len(zlib.compress(shuffled(chunk), 4))


@needs_kernel
@pytest.mark.parametrize("cells", [2880, 5480, 7500])
def test_small_chunks_of_rounded_doubles_and_of_resampled_floats_stay_near_zlibs_size(cells):
    random = np.random.default_rng(cells)
    for _ in range(30):
        rounded = random.uniform(256, 512, cells).round(1)
        resampled = random.normal(280, 5, cells // 4).astype("f4").repeat(4)
        resampled[: cells // 5] = 0
        for values in rounded, resampled:
            assert len(encoded(values)) <= 1.03 * len(zlib.compress(shuffled(values), 4))


@needs_kernel
def test_no_real_field_is_3_percent_larger_than_zlib_makes_it(data, tmp_path):
    growths = []
    for values in archived(data):
        slabio.save(values, tmp_path / "a.h5", "v", compression="gzip")
        with h5py.File(tmp_path / "a.h5") as file:
            stored, streams = file["v"].id, []
            for number in range(stored.get_num_chunks()):
                streams += stored.read_direct_chunk(stored.get_chunk_info(number).chunk_offset)[1:]
        by_zlib = sum(len(zlib.compress(zlib.decompress(stream), 4)) for stream in streams)
        growths.append(sum(map(len, streams)) / by_zlib - 1)
    assert len(growths) > 12 and max(growths) <= 0.03


@needs_kernel
@pytest.mark.parametrize(
    ("file", "name"), [("fice", "fice"), ("vinth2p", "T"), ("foam.ocean", "V"), ("v1", "v1")]
)
def test_a_trial_gives_isal_planes_that_the_estimate_forbids(data, file, name):
    with netCDF4.Dataset(data.parent / f"samples/fields/{file}.nc") as dataset:
        values = np.array(dataset[name][...]).ravel()[: 2**18]
    stream, plain = encoded(values), shuffled(values).tobytes()
    assert zlib.decompress(stream) == plain
    assert len(stream) <= 1.03 * len(zlib.compress(plain, 4))
    if symbols.addresses("deflating floats"):
        assert b"\0\0\xff\xff" in stream  # ISA-L ends each of its planes so.


@needs_kernel
@pytest.mark.parametrize(
    ("file", "name", "period"),
    [("fice", "fice", 12000), ("foam.ocean", "V", 25000), ("vinth2p", "T", 1000)],
)
def test_a_field_that_is_constant_in_time_does_not_mislead_the_trial(data, file, name, period):
    with netCDF4.Dataset(data.parent / f"samples/fields/{file}.nc") as dataset:
        values = np.array(dataset[name][...]).ravel()
    values = np.resize(values[len(values) // 3 :][:period], 2**18)
    assert len(encoded(values)) <= 1.03 * len(zlib.compress(shuffled(values), 4))


@needs_kernel
@pytest.mark.usefixtures("encoders")
def test_short_runs_after_a_start_of_fill_are_found():
    values = np.repeat(np.random.default_rng(0).integers(0, 256, 60000, "u1"), 4)
    values[:4500] = 0
    assert len(encoded(values)) <= 1.1 * len(zlib.compress(values, 4))


@needs_kernel
def test_noise_is_stored_and_isal_takes_the_rest():
    stream, plane = encoded(NOISY), NOISY.size
    assert stream[2:7] == b"\0\0\x80\xff\x7f"  # A stored block of one plane.
    assert shuffled(NOISY)[3 * plane : 4 * plane].tobytes() in stream
    if symbols.addresses("deflating floats"):
        # The end of ISA-L's last block, and a final block for which nothing was left.
        assert stream[-10:-4] == b"\0\0\xff\xff\3\0"


@given(
    st.lists(st.sampled_from([1, 2, 6, 40, 256]), min_size=1, max_size=8),
    st.sampled_from([1, 2047, 2048, 5001, 65535, 65536]),
    st.integers(0, 5),
    st.sampled_from([(filters.Zlib, zlib), (filters.Gzip, gzip)]),
)
def test_any_mix_of_planes_is_one_valid_stream(alphabets, length, level, wrapper):
    random = np.random.default_rng(length)
    planes = np.stack([random.integers(0, n, length).astype("u1") for n in alphabets])
    values = planes.T.copy().view(f"V{len(planes)}")
    assert wrapper[1].decompress(encoded(values, level, wrapper[0])) == planes.tobytes()


@pytest.mark.parametrize("first", [0, 300])
def test_runs_of_every_length_amid_noise(first):
    noise = np.random.default_rng(0).integers(0, 256, (800, 1500), "u1")
    rows = [np.append(noise[n, : first + n % 2 * 1200], np.full(n, 7, "u1")) for n in range(800)]
    for start in range(0, 800, 50):
        plane = np.concatenate(rows[start : start + 50])
        assert zlib.decompress(encoded(plane, 1)) == plane.tobytes()
    assert len(encoded(plane)) <= 1.03 * len(zlib.compress(plane, 4))


def test_a_chunk_is_encoded_alike_in_any_batch():
    chunks = [shuffled(values) for values in FIELDS.values() if values.itemsize == 8]
    codec = filters.Zlib().tuned(np.dtype("f8"), filters.Shuffle(8))
    buffers = np.empty((len(chunks), filters.bound(NOISY.nbytes)), np.uint8)
    alone = [codec.encode([data], buffers[:1])[0].tobytes() for data in chunks]
    assert list(map(bytes, codec.encode(chunks[::-1], buffers))) == alone[::-1]


@pytest.mark.collective
def test_stored_chunks_depend_on_neither_ranks_nor_threads(folder, monkeypatch):
    def chunks():
        with h5py.File(folder / "a.h5") as file:
            assert_same(file["v"][...], NOISY)
            return [file["v"].id.read_direct_chunk((z, 0, 0))[1] for z in range(0, 8, 2)]

    monkeypatch.setenv("SLABIO_THREADS", "3")
    array = slabio.distribute(NOISY, 1)
    slabio.save(array, folder / "a.h5", "v", compression="gzip", chunks=(2, 64, 64))
    assert on_root(chunks) == [encoded(NOISY[z : z + 2]) for z in range(0, 8, 2)]
