"""The zarr-python pipeline, against NumPy and against zarr's own."""

import os
import pickle
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, TransposeCodec
from zarr.storage import LocalStore, MemoryStore, WrapperStore, ZipStore

import slabio
from slabio.zarr_pipeline import Pipeline
from tests.support import SOAK, assert_same, sample, snapshot

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")
STRICT = {"codec_pipeline.path": "slabio.zarr_pipeline.Pipeline", "codec_pipeline.strict": True}
LENIENT = STRICT | {"codec_pipeline.strict": False}
THEIRS = {"codec_pipeline.path": "zarr.core.codec_pipeline.BatchedCodecPipeline"}


@pytest.fixture(autouse=True, scope="module")
def strict():
    with zarr.config.set(STRICT):
        yield


def read_by_zarr(store):
    with zarr.config.set(THEIRS):
        return np.asarray(zarr.open_array(store, mode="r")[...])


@st.composite
def layouts(draw):
    shape = draw(arrays.array_shapes(min_dims=0, max_dims=3, max_side=7))
    chunks = tuple(draw(st.integers(1, 4)) + (n > 4) for n in shape)
    options = {"shape": shape, "chunks": chunks, "fill_value": draw(st.sampled_from([0, 3]))}
    options["dtype"] = draw(st.sampled_from(["u1", "<i4", ">f8", "c8"]))
    options["config"] = {"write_empty_chunks": draw(st.booleans())}
    if draw(st.integers(0, 3)) == 0:
        compressor = draw(st.sampled_from([None, numcodecs.Blosc()]))
        order = draw(st.sampled_from("CF"))
        return options | {"zarr_format": 2, "compressors": compressor, "order": order}
    options["compressors"] = draw(
        st.sampled_from(["auto", None, BloscCodec(), [GzipCodec(), Crc32cCodec()]])
    )
    options["serializer"] = BytesCodec(endian=draw(st.sampled_from(["little", "big"])))
    if shape and draw(st.booleans()):
        options["shards"] = tuple(n * draw(st.integers(1, 3)) for n in chunks)
    if shape and draw(st.booleans()):
        options["filters"] = [TransposeCodec(order=draw(st.permutations(range(len(shape)))))]
    return options


@st.composite
def selections(draw, shape):
    """zarr's accessor, a key for it, and the numbers of the cells that NumPy says it picks."""
    cells = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    kind = draw(st.sampled_from(["basic", "orthogonal", "orthogonal", "points", "mask"]))
    if not shape:
        return "", ..., cells
    if kind == "mask":
        mask = draw(arrays.arrays(bool, shape, fill=st.nothing()))
        return "vindex", mask, cells[mask]
    if kind == "points":
        counts = draw(st.sampled_from([(1,), (9,), (30,), (2, 3)]))
        key = tuple(
            draw(arrays.arrays(int, counts, elements=st.integers(-n, n - 1))) for n in shape
        )
        return "vindex", key, cells[key]
    key = []
    for n in shape:
        ends, step = st.none() | st.integers(-n, n), st.none() | st.integers(1, 4)
        choices = [st.integers(-n, n - 1), st.just(slice(None)), st.builds(slice, ends, ends, step)]
        if kind == "orthogonal":
            listed = st.lists(st.integers(-n, n - 1), min_size=1, max_size=9)
            choices += [
                listed.map(np.array),
                listed.map(sorted).map(np.array),
                arrays.arrays(bool, n),
            ]
        key.append(draw(st.one_of(choices)))
    for axis in reversed(range(len(shape))):
        cells = np.asarray(cells[(slice(None),) * axis + (key[axis],)])
    return "oindex" if kind == "orthogonal" else "", tuple(key), cells


@settings(max_examples=3000 if SOAK else 60)
@given(options=layouts(), in_memory=st.booleans(), data=st.data())
@pytest.mark.sweep
def test_any_selection_is_read_and_written_as_numpy_does(options, in_memory, data):
    with tempfile.TemporaryDirectory() as folder:
        store = MemoryStore() if in_memory else LocalStore(folder)
        array = zarr.create_array(store, **options)
        assert type(array._async_array.codec_pipeline) is Pipeline
        dtype = np.dtype(options["dtype"]).newbyteorder("=")
        expected = np.full(array.shape, options["fill_value"], dtype)
        for seed in range(3):
            accessor, key, cells = data.draw(selections(array.shape))
            scalar = st.sampled_from([options["fill_value"], 5])
            values = data.draw(st.just(sample(cells.shape, dtype, seed)) | scalar)
            getattr(array, accessor, array)[key] = values
            expected.flat[cells.ravel()] = np.broadcast_to(values, cells.shape).ravel()
            accessor, key, cells = data.draw(selections(array.shape))
            found = np.asarray(getattr(array, accessor, array)[key], dtype)
            assert_same(found, np.asarray(expected.ravel()[cells]))
        assert_same(read_by_zarr(store).astype(dtype), expected)


@pytest.mark.parametrize("shards", [None, (2, 6)])
def test_a_slice_that_ends_before_it_starts_picks_nothing(tmp_path, shards):
    array = zarr.create_array(
        tmp_path, data=(values := sample((2, 3))), chunks=(1, 3), shards=shards
    )
    array[0, -1:1] = 0
    assert array[:, 2:1].shape == (2, 0)
    assert_same(read_by_zarr(tmp_path), values)


@pytest.mark.parametrize("shards", [None, (64, 512)])
@pytest.mark.parametrize("wrapped", [False, True])
def test_large_enough_for_threads(tmp_path, monkeypatch, shards, wrapped):
    monkeypatch.setenv("SLABIO_THREADS", "3")
    values, random = sample((100, 900)), np.random.default_rng(0)
    store = WrapperStore(LocalStore(tmp_path)) if wrapped else tmp_path
    array = zarr.create_array(store, data=values, chunks=(16, 256), shards=shards)
    rows, columns = random.integers(0, 100, 700), random.integers(0, 900, 700)
    array.vindex[rows, columns] = values[rows, columns] = random.random(700)
    array[::3, 5] = values[::3, 5] = 1
    array[4:9] = values[4:9] = np.arange(900.0)
    assert_same(read_by_zarr(tmp_path), values)
    assert_same(array[...], values)
    assert_same(array.oindex[rows, columns], values[np.ix_(rows, columns)])
    assert_same(
        array.blocks[1, 0], read_by_zarr(tmp_path)[64:, :512] if shards else values[16:32, :256]
    )


@pytest.mark.parametrize("shards", [None, (2,)])
@pytest.mark.parametrize("empty", [False, True])
def test_write_empty_chunks(tmp_path, shards, empty):
    options = {"chunks": (2,), "shards": shards, "config": {"write_empty_chunks": empty}}
    array = zarr.create_array(tmp_path, shape=(6,), dtype="f8", **options)
    array[...] = [0, 0, 0, -0.0, 0, 1]
    array[5] = 0
    assert sorted(os.listdir(tmp_path / "c")) == (["0", "1", "2"] if empty else ["1"])


@pytest.mark.parametrize(
    "options",
    [
        {"data": np.array(["a", "bc", ""], np.dtypes.StringDType())},
        {"data": np.array(["a", "bc", ""], np.dtypes.StringDType()), "shards": (4,)},
        {"data": np.arange(3), "zarr_format": 2, "filters": [numcodecs.Delta("<i8")]},
    ],
)
def test_other_codecs_fall_back_unless_strict(tmp_path, options):
    with zarr.config.set(LENIENT):
        array = zarr.create_array(tmp_path, chunks=(2,), **options)
        assert array[...].tolist() == options["data"].tolist()
    with pytest.raises(NotImplementedError, match=r"cannot handle.*codec_pipeline\.strict"):
        array[...]


@pytest.mark.parametrize("chunks", [(1,), (4,)])
def test_cells_of_a_shard_beyond_a_shrunk_shape_are_kept(tmp_path, chunks):
    array = zarr.create_array(tmp_path, data=np.arange(1, 5), chunks=chunks, shards=(4,))
    array.resize((2,))
    array[:] = 9
    array.resize((4,))
    assert read_by_zarr(tmp_path).tolist() == [9, 9, 3, 4]


def test_bad_input_changes_nothing(tmp_path):
    array = zarr.create_array(tmp_path, data=np.ones((4, 4)), chunks=(2, 2))
    (tmp_path / "c/1/1").write_bytes(b"spoilt")
    before = snapshot(tmp_path)
    with pytest.raises(slabio.FormatError, match="c/1/1 is damaged"):
        array[...]
    with pytest.raises(slabio.FormatError, match="c/1/1 is damaged"):
        array[3, 3] = 2
    with pytest.raises(ValueError, match=r"shape \(3, 4\) do not fit"):
        array[...] = np.zeros((3, 4))
    with pytest.raises(ValueError, match="read-only"):
        zarr.open_array(tmp_path, mode="r")[0] = 2
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("shards", [None, (2**14,)])
def test_reader_sees_only_whole_chunks(tmp_path, shards):
    options = {"chunks": (2**12 if shards else 2**14,), "shards": shards, "compressors": None}
    array = zarr.create_array(tmp_path, data=np.ones(2**14), **options)
    done = threading.Event()

    def overwrite():
        try:
            for number in range(2, 60):
                array[...] = number
        finally:
            done.set()

    threading.Thread(target=overwrite).start()
    while not done.is_set():
        assert len(np.unique(slabio.load(tmp_path).local)) == 1
    assert (array[0], sorted(snapshot(tmp_path))) == (59, ["c/0", "zarr.json"])


def test_failed_write_keeps_the_old_chunk(tmp_path, mpi):
    zarr.create_array(tmp_path, data=np.ones(10**4), compressors=None)
    before = snapshot(tmp_path)
    script = f"""if True:
        import resource, sys, zarr
        zarr.config.set({STRICT})
        array = zarr.open_array(sys.argv[1])
        array[...]
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        array[...] = 2
    """
    assert f"File too large: '{tmp_path}/c/0'" in mpi(0, "-c", script, tmp_path, check=False).stderr
    assert snapshot(tmp_path) == before


def test_threads_that_share_a_chunk_lose_nothing(tmp_path):
    array = zarr.create_array(tmp_path, shape=(64, 1000), chunks=(64, 1000), dtype="i8")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda row: array.__setitem__(row, row + 1), range(64)))
    assert_same(array[:, 0], np.arange(1, 65))


def test_pickle_fork_and_entry_point(tmp_path, mpi):
    array = zarr.create_array(tmp_path, data=np.ones((400, 400)), chunks=(100, 100))
    assert type(pickle.loads(pickle.dumps(array))._async_array.codec_pipeline) is Pipeline
    script = f"""if True:
        import os, pickle, signal, sys, zarr
        zarr.open_array(sys.argv[1])
        assert "imagecodecs" not in sys.modules
        zarr.config.set({STRICT})
        array = pickle.loads(pickle.dumps(zarr.open_array(sys.argv[1])))
        array[:150] = array[:150] + 1
        if not os.fork():
            signal.alarm(60)
            array[150:] = array[150:] + 1
            os._exit(0)
        assert os.wait()[1] == 0
    """
    mpi(0, "-c", script, tmp_path)
    assert_same(read_by_zarr(tmp_path), np.full((400, 400), 2.0))


def test_xarray_and_a_zip_store(tmp_path):
    times = np.arange("2026-01", "2026-06", dtype="M8[M]").astype("M8[ns]")
    dataset = xr.Dataset({"v": (("t", "x"), sample((5, 6)))}, {"t": times, "height": 2.0})
    dataset.to_zarr(tmp_path / "a.zarr", encoding={"v": {"chunks": (2, 4)}})
    found = xr.open_zarr(tmp_path / "a.zarr", chunks=None)
    xr.testing.assert_identical(found.isel(t=[4, 0], x=3), dataset.isel(t=[4, 0], x=3))
    with ZipStore(tmp_path / "a.zip", mode="w") as store:
        zarr.create_array(store, data=dataset["v"].values, chunks=(2, 2), shards=(4, 4))
    with ZipStore(tmp_path / "a.zip") as store:
        assert_same(zarr.open_array(store, mode="r")[1:], dataset["v"].values[1:])


newer = pytest.mark.skipif(
    "read_missing_chunks" not in zarr.config.get("array"),
    reason="needs a newer zarr than Python 3.11 gets",
)


@newer
@pytest.mark.parametrize("shards", [None, (2,)])
def test_missing_chunks_are_reported(tmp_path, shards):
    zarr.create_array(tmp_path, data=np.array([1, 1, 0, 0]), chunks=(2,), shards=shards)
    with zarr.config.set({"array.read_missing_chunks": False}):
        array = zarr.open_array(tmp_path)
        assert array[0] == 1
        with pytest.raises(zarr.errors.ChunkNotFoundError, match="c/1"):
            array[...]


@newer
def test_rectilinear_grid(tmp_path):
    values = sample((6, 5))
    with zarr.config.set({"array.rectilinear_chunks": True}):
        array = zarr.create_array(tmp_path, shape=(6, 5), dtype="f8", chunks=[[1, 3, 2], [4, 1]])
        array[...] = values
        assert_same(array.oindex[[5, 0], 1:], values[[5, 0], 1:])
        assert_same(read_by_zarr(tmp_path), values)
