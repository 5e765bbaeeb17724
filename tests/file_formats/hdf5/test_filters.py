"""The filters that the engine only decodes, on chunks that their own plug-ins wrote."""

from contextlib import suppress

import h5py
import imagecodecs
import numpy as np
import pytest

import slabio
from slabio.engine.chunked import decoders
from slabio.engine.native import kernels, symbols
from slabio.file_formats.hdf5.pipeline import FilterPipeline, plugins
from slabio.file_formats.hdf5.sources import LibraryDataset
from tests.file_formats.hdf5.drawn import FILTERS
from tests.support import SOAK, assert_holds, assert_same, on_root

DECODED = [name for name in FILTERS if name.startswith(("lz", "szip", "blosc2", "bitshuffle"))]


@pytest.fixture(autouse=True)
def plug_ins():
    """Every rank checks values with h5py, which needs the filters registered."""
    plugins()


def counts(shape, dtype):
    """Compressible values, with a first chunk of zeros."""
    values = np.random.default_rng(0).poisson(0.3, shape).astype(dtype)
    values[:1] = 0
    return values


def write(path, values, chunks, options):
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("v", data=values, chunks=chunks, **options)
        assert dataset.id.get_chunk_info(1).filter_mask == 0


@pytest.fixture(params=[kernels.compiled, False], ids=["kernel", "no compiler"])
def compiled(request, monkeypatch):
    monkeypatch.setattr(kernels, "compiled", request.param)


@pytest.mark.parametrize("name", DECODED)
def test_the_engine_decodes(tmp_path, monkeypatch, compiled, name):
    monkeypatch.delattr(LibraryDataset, "read")
    # The chunks have several blocks, a shorter last one, and items that fill no byte of bits.
    for dtype, shape, chunks in [(">u2", (3, 99, 101), (1, 67, 101)), ("f8", (4000,), (1501,))]:
        write(path := tmp_path / "a.h5", values := counts(shape, dtype), chunks, FILTERS[name]())
        assert_same(slabio.load(path).local, values)


@pytest.mark.parametrize("chunks", [(1, 515, 301), (3, 170, 301), (2, 512, 256)])
def test_blosc2_chunks_of_several_blocks(tmp_path, monkeypatch, chunks):
    monkeypatch.delattr(LibraryDataset, "read")
    write(
        path := tmp_path / "a.h5", values := counts((3, 515, 301), "i8"), chunks, plugins().Blosc2()
    )
    assert_same(slabio.load(path).local, values)


@pytest.mark.parametrize("name", ["lzf", "lz4, blocks", "bitshuffle, lz4", "bitshuffle, zstd"])
def test_the_c_routine_takes_sound_chunks(tmp_path, monkeypatch, name):
    if not kernels.compiled or imagecodecs.__version__ not in symbols.TESTED["imagecodecs"]:
        pytest.skip("the C routines borrow no codecs here")
    for kind in (decoders.Lzf, decoders.Lz4Blocks, decoders.Bitshuffle):
        monkeypatch.setattr(kind, "_decode", None)
    write(path := tmp_path / "a.h5", values := counts((3, 1001), "i4"), (1, 1001), FILTERS[name]())
    assert_same(slabio.load(path).local, values)


def test_a_chunk_with_unknown_features_goes_through_h5py(tmp_path, monkeypatch):
    monkeypatch.setattr(decoders, "_LAST_BUILT_IN_FILTER", 0)
    reads, read = [], LibraryDataset.read
    monkeypatch.setattr(LibraryDataset, "read", lambda *a: reads.append(a) or read(*a))
    write(path := tmp_path / "a.h5", values := counts((3, 999), "i4"), (1, 999), plugins().Blosc2())
    assert_same(slabio.load(path).local, values)
    assert len(reads) == 1


@pytest.mark.collective
@pytest.mark.parametrize("name", ["lzf", "bitshuffle, lz4", "blosc2"])
def test_an_update_is_encoded_by_the_plug_in(folder, name):
    path, values = folder / "a.h5", counts((6, 500), "i4")
    on_root(lambda: write(path, values, (2, 300), FILTERS[name]()))
    values[1:4, 250:] = 9
    slabio.save(np.int32(9), path, "v", region=np.s_[1:4, 250:])
    assert_holds(slabio.load(path, split=1), values)
    with h5py.File(path) as file:
        assert_same(file["v"][...], values)


@pytest.mark.parametrize("name", DECODED)
def test_damaged_chunks_raise_or_stay_within_their_buffer(tmp_path, compiled, name):
    write(path := tmp_path / "a.h5", counts((2, 37, 9), "i4"), (1, 37, 9), FILTERS[name]())
    with h5py.File(path) as file:
        sound = np.frombuffer(file["v"].id.read_direct_chunk((1, 0, 0))[1], np.uint8)
        (step,) = FilterPipeline.of(file["v"].id.get_create_plist()).filters(4)
    random, size = np.random.default_rng(1), 37 * 9 * 4
    for turn in range(5000 if SOAK else 60):
        data, memory = sound.copy(), np.full(size + 64, 0xAB, np.uint8)
        if turn % 3:
            data[random.integers(min(len(data), 200))] = random.integers(256)
        else:
            data = data[: random.integers(1, len(data))].copy()
        with suppress(ValueError, RuntimeError):
            assert len(step.decode([data], memory[None, :size])[0]) <= size
        assert (memory[size:] == 0xAB).all()


@pytest.mark.parametrize("name", ["lzf", "lz4", "bitshuffle, lz4", "bitshuffle, zstd", "szip"])
def test_a_chunk_that_is_cut_short_is_named(tmp_path, compiled, name):
    write(path := tmp_path / "a.h5", counts((2, 999), "i4"), (1, 999), FILTERS[name]())
    with h5py.File(path, "r+") as file:
        data = file["v"].id.read_direct_chunk((1, 0))[1]
        file["v"].id.write_direct_chunk((1, 0), data[: len(data) // 2])
    with pytest.raises(slabio.FormatError, match=r"a\.h5: chunk \(1, 0\) of v is damaged"):
        slabio.load(path)


def tiny_chunks(path, values, name, **options):
    """Chunks so small that a filter often gives up on one, or leaves its size as it is."""
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("v", data=values, **options, **FILTERS[name]())
        dataset.dims[0].label = "time"


def runs_and_noise(seed, shape):
    draw = np.random.default_rng(seed)
    noise = draw.integers(0, 256, shape, "u1")
    return np.where(draw.random(shape) < draw.random(shape[-1]), noise, 1).astype("u1")


@pytest.mark.collective
@pytest.mark.parametrize("name", ["lzf", "szip", "szip, entropy"])
def test_a_rewritten_chunk_of_the_same_size_gets_its_new_filter_mask(folder, name):
    path, old, new = folder / "a.h5", runs_and_noise(0, (12, 300)), runs_and_noise(1, (12, 300))
    on_root(lambda: tiny_chunks(path, old, name, chunks=(12, 1)))
    slabio.save(slabio.distribute(new[2:], split=1), path, "v", region=slice(2, None))
    with h5py.File(path) as file:
        assert_same(file["v"][...], np.concatenate([old[:2], new[2:]]))


@pytest.mark.collective
@pytest.mark.parametrize("name", ["lzf", "szip", "szip, entropy", "blosc"])
@pytest.mark.parametrize("kept", [3, 6, 9])
def test_so_does_a_chunk_that_a_rewind_cuts(folder, name, kept):
    def prepare():
        tiny_chunks(path, values, name, chunks=(12, 1), maxshape=(None, 100))
        with h5py.File(path, "a") as file:
            file.create_dataset("time", data=np.arange(12), maxshape=(None,)).make_scale("time")
            file["v"].dims[0].attach_scale(file["time"])

    path, values = folder / "a.h5", runs_and_noise(2, (12, 100))
    on_root(prepare)
    slabio.Writer(path, mode="a", rewind=kept - 1).close()
    with h5py.File(path) as file:
        assert_same(file["v"][...], values[:kept])
