"""Slabs that cut across rows and chunks, with rounds and tasks so small that there are many."""

from unittest import mock

import h5py
import numpy as np
import pytest

import slabio
from slabio.engine.collective import fetching, reading, routing
from slabio.engine.native import kernels
from slabio.engine.strided import sink as raw_sink
from slabio.engine.strided.layout import RawLayout
from slabio.file_formats.hdf5.writer import ChunkSink
from slabio.geometry.grid import Grid
from slabio.geometry.index import whole
from slabio.parallel import exchange
from slabio.parallel.comm import steps_of
from tests.support import assert_holds, assert_same, from_all, on_root, sample

pytestmark = pytest.mark.collective


@pytest.fixture(autouse=True)
def small_rounds(monkeypatch):
    monkeypatch.setattr(reading, "ROUND_BYTES", 100_000)
    monkeypatch.setattr(exchange, "ROUND_BYTES", 70_000)
    monkeypatch.setattr(fetching, "ROUND_BYTES", 70_000)
    monkeypatch.setattr(raw_sink, "_UNIT", 20_000)
    monkeypatch.setattr(ChunkSink, "task_bytes", 1)


@pytest.mark.parametrize(
    ("shape", "dtype", "order", "split", "scatters"),
    [
        ((7, 11, 601), "<f8", "C", 2, True),
        ((61, 67, 9), "<f8", "C", 1, True),
        ((7, 11, 601), ">f8", "C", 2, False),
        ((601, 11, 7), "<f8", "F", 0, False),
        ((90, 101, 3), "<f8", "C", 2, False),
        ((40, 2, 601), "<f8", "C", (1, 2), None),
    ],
)
@pytest.mark.parametrize("compiled", [kernels.compiled, False])
def test_rows_are_read_once_and_dealt(folder, comm, shape, dtype, order, split, scatters, compiled):
    values, path = np.asarray(sample(shape), dtype, order), folder / "a.npy"
    on_root(lambda: np.save(path, values))
    with (
        mock.patch.object(kernels, "compiled", compiled),
        mock.patch.object(kernels, "scatter", wraps=kernels.scatter) as scatter,
    ):
        assert_holds(slabio.load(path, split=split), values)
    if scatters is not None:
        assert any(from_all(scatter.called)) == (scatters and comm.size > 1)


@pytest.mark.parametrize("chunks", [None, (2, 3, 601), (1, 5, 250), (4, 11, 400)])
@pytest.mark.parametrize("split", [2, (1, 2)])
def test_units_that_straddle_slabs_keep_their_values(folder, chunks, split):
    values, path = sample((7, 11, 601)), folder / "a.h5"

    def check():
        with h5py.File(path) as file:
            assert_same(file["v"][...], values)

    slabio.save(slabio.distribute(values, split), path, "v", chunks=chunks)
    on_root(check)
    rows, new = [6, 0, 3, 0], sample((4, 11, 601), seed=1)
    slabio.save(slabio.distribute(new, split), path, "v", region=(rows, ..., slice(None, None, -1)))
    values[rows] = new[..., ::-1]
    on_root(check)


@pytest.mark.parametrize(("split", "longest"), [(0, 8 * 40_000), (2, 40_000)])
def test_rounds_are_long_only_where_no_cell_travels(comm, split, longest):
    if comm.size == 1:
        pytest.skip("needs several ranks")
    values = sample((96, 5, 500))
    array, cells = slabio.distribute(values, split), whole(values.shape)
    slabs = routing.Slabs(array._partition, array.local, array.region)
    layout = RawLayout.packed(Grid.regular(values.shape, values.shape), values.dtype)
    rounds = routing.feed(
        steps_of(comm),
        slabs,
        raw_sink.RawSink(None, layout),
        routing.Placement(cells, cells),
        40_000,
    )
    sizes = [sum(block.nbytes for _, block in batch) for batch in rounds]
    assert longest / 2 < max(from_all(max(sizes))) <= longest
    assert sum(from_all(sum(sizes))) == values.nbytes
