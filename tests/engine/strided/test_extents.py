"""The engine's reads and writes, with pieces and units so small that every border case occurs."""

import math
import tempfile
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import slabio
from slabio.engine import source
from slabio.engine.commit.transaction import Stage
from slabio.engine.native import kernels
from slabio.engine.storage.ranges import Access
from slabio.engine.strided import extents as pieces
from slabio.engine.strided import sink as raw_sink
from slabio.engine.strided import source as raw
from slabio.engine.strided.layout import RawLayout
from slabio.geometry.grid import Grid
from tests.counting import io_counters
from tests.strategies import selections, shapes
from tests.support import assert_same, orthogonal, sample


@given(st.data(), st.sampled_from("CF"), st.sampled_from(["<f8", ">i2", "u1"]))
def test_raw_reads_and_regions_match_numpy(data, order, dtype):
    shape = data.draw(shapes(shortest=1))
    values = np.asarray(sample(shape, dtype[-2:]), dtype, order=order)
    piece, direct, task, grain = (data.draw(st.integers(8, 300)) for _ in range(4))
    shared, access = {"PIECE": piece}, Access(gap=data.draw(st.integers(0, 40)))
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.multiple(pieces, **shared),
        mock.patch.object(pieces.pieces_of, "__defaults__", (access,)),
        mock.patch.multiple(raw, _SHORTEST_CALL=direct, _TASK=task, _GRAIN=grain, **shared),
        mock.patch.multiple(raw_sink, _UNIT=data.draw(st.integers(8, 300)), _GATHERED=100),
        mock.patch.object(raw_sink, "_SPACING", data.draw(st.sampled_from([1, 512]))),
        mock.patch.object(kernels, "compiled", kernels.compiled and data.draw(st.booleans())),
        mock.patch.object(source.tiles, "__defaults__", (64,)),
    ):
        np.save(path := Path(folder, "a.npy"), values)
        select = data.draw(selections(shape))
        assert_same(slabio.load(path, select=select).local, orthogonal(values, select))
        cells = orthogonal(np.arange(math.prod(shape)).reshape(shape), select)
        new = sample(cells.shape, dtype[-2:], seed=1)
        slabio.save(new, path, region=select)
        values.flat[cells.ravel()] = new.ravel()
        assert np.load(path).tobytes() == values.tobytes()


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("name", ["a.h5", "a.npy"])
def test_filling_by_bands_writes_at_most_three_times_the_size(folder, name, axis):
    values = sample((8, 16, 512), "f4")
    slabio.save(np.zeros_like(values), path := folder / name, "v")
    width = values.shape[axis] // 8
    with io_counters() as counted:
        for start in range(0, values.shape[axis], width):
            band = (slice(None),) * axis + (slice(start, start + width),)
            slabio.save(values[band], path, "v", region=band)
    # Each update also copies the first 4 KiB of the file, and up to 4 KiB of new bytes.
    assert 2 * values.nbytes < counted["wchar"] <= 3 * values.nbytes
    assert values.tobytes() in path.read_bytes()


def test_a_band_that_is_not_committed_is_taken_back(folder, monkeypatch):
    np.save(path := folder / "a.npy", sample((8, 16, 512), "f4"))
    before = path.read_bytes()

    def fail(_):
        assert np.all(np.load(path)[..., 5:9] == 7)
        raise OSError("no commit")

    monkeypatch.setattr(Stage, "commit", fail)
    with pytest.raises(OSError, match="no commit"):
        slabio.save(7, path, region=np.s_[..., 5:9])
    assert path.read_bytes() == before


@given(st.data())
def test_chunked_reads_and_regions_match_h5py(data):
    shape = data.draw(shapes(fewest=1, shortest=1, longest=7))
    chunks = tuple(data.draw(st.integers(1, n)) for n in shape)
    with tempfile.TemporaryDirectory() as folder:
        with h5py.File(path := Path(folder, "a.h5"), "w") as file:
            dataset = file.create_dataset(
                "v", shape, ">i4", chunks=chunks, compression=1, fillvalue=-5
            )
            dataset[: shape[0] // 2] = sample(shape, "i4")[: shape[0] // 2]
            values = dataset[...]
        select = data.draw(selections(shape))
        assert_same(slabio.load(path, select=select).local, orthogonal(values, select))
        cells = orthogonal(np.arange(math.prod(shape)).reshape(shape), select)
        slabio.save(-cells, path, region=select)
        values.flat[cells.ravel()] = -cells.ravel()
        with h5py.File(path) as file:
            np.testing.assert_array_equal(file["v"], values)


def test_rows_go_into_place_by_long_calls_and_through_a_buffer_by_short_ones():
    layout = RawLayout.packed(Grid.regular((4096, 1024), (4096, 1024)), np.dtype("f8"))
    for columns, longest in (range(1024), 2**24), (range(1023), pieces.PIECE - 8):
        placed = pieces.pieces_of(layout, (range(4096), columns), 2**24)
        assert {piece.size * len(piece.starts) for _, piece, _ in placed} == {longest}
